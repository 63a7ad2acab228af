"""Checks that the hosts together loaded exactly the planned model, and fingerprints it."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from workers.checkpoint.reader import Region
from workers.errors import ServingError
from workers.loading.digests import MODULUS, order_digest
from workers.messages.startup import LoadReport, StagePlan
from workers.specs.layout import stage_parameters, stage_tensors


def agree(plans: Sequence[StagePlan], reports: Sequence[Mapping[str, LoadReport]]) -> str:
    """The weights fingerprint, which is the same for every layout and dtype.

    `reports` has, for each stage, each host's report by the host's name.
    """
    if draft := plans[-1].draft:  # Its hosts must agree too, but no output depends on it.
        agree([draft], [{host: r.draft for host, r in reports[-1].items() if r.draft}])
    # Two devices' regions of a tensor are either the same or apart, so each element counts once.
    seen: dict[tuple[str, Region], tuple[int, str]] = {}
    for stage, (plan, hosts) in enumerate(zip(plans, reports, strict=True)):
        _check_complete(stage, plan, hosts)
        for host, report in hosts.items():
            for tensor, region, checksum in report.pieces:
                expected, other = seen.setdefault((tensor, region), (checksum, host))
                if checksum != expected:
                    raise ServingError(
                        f"{host} and {other} read different values for {tensor}: their copies of "
                        "the checkpoint differ"
                    )

    sums: Counter[str] = Counter()
    for (tensor, _), (checksum, _) in seen.items():
        sums[tensor] += checksum
    lines = (f"{tensor} {total % MODULUS}" for tensor, total in sorted(sums.items()))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]


def _check_complete(stage: int, plan: StagePlan, hosts: Mapping[str, LoadReport]) -> None:
    config = plan.layout.config
    order = order_digest(stage_parameters(config, plan.layers))
    for host, report in hosts.items():
        if report.order_digest != order:
            raise ServingError(
                f"{host} loaded other tensors than planned, or in another order. Does it run the "
                "same version of Sliceway?"
            )
    loaded: Counter[str] = Counter()
    for name, region in {piece[:2] for report in hosts.values() for piece in report.pieces}:
        loaded[name] += region.size
    for tensor in stage_tensors(config, plan.layers):
        if loaded[tensor.name] != (size := math.prod(tensor.shape)):
            raise ServingError(
                f"stage {stage} loaded {loaded[tensor.name]} elements of {tensor.name}, which has "
                f"{size}"
            )
