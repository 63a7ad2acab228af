"""What all replicas share, and keep for the server's life: the hosts, the plan and the weights."""

import asyncio
import logging
from collections.abc import Sequence

from orchestrator.cluster.agreement import agree
from orchestrator.cluster.placement.pool import HostPool
from orchestrator.cluster.worker_group import WorkerHandle
from orchestrator.config.settings import Settings
from orchestrator.planning.estimates import plan_speculation
from orchestrator.planning.memory import describe_weights, format_bytes
from orchestrator.planning.model import Model
from orchestrator.planning.planner import FP8_SAVES_NOTHING, make_plan, switched_off
from orchestrator.scheduling.batch_builder import SchedulerConfig
from orchestrator.scheduling.speculation import Speculation
from workers.errors import CheckpointError
from workers.messages.startup import StagePlan
from workers.specs.backends import PLAIN, TPU
from workers.specs.tables import table_bytes

logger = logging.getLogger(__name__)

# Enough rows to keep a CPU's matmuls efficient. An accelerator runs a whole step in less time.
_CPU_MIXED_PREFILL_TOKENS = 64

Stages = Sequence[Sequence[WorkerHandle]]


class Deployment:
    """The first pipeline to get that far fixes the plan and the fingerprint for all later ones."""

    def __init__(self, model: Model, settings: Settings, hosts: HostPool) -> None:
        self.model, self.settings, self.hosts = model, settings, hosts
        self.plans: list[StagePlan] = []  # It is filled in place.
        self.fingerprint = ""

    def plan_for(self, stages: Stages) -> list[StagePlan]:
        if not self.plans:
            facts = [[worker.facts for worker in stage if worker.facts] for stage in stages]
            self.plans[:] = make_plan(self.model, self.settings, self.hosts.platform, facts)
            _log_plan(self.plans, self.settings, facts[0][0].device_kind)
        return self.plans

    def scheduler_config(self, stages: Stages) -> SchedulerConfig:
        settings, on_cpu = self.settings, self.hosts.platform == "cpu"
        groups = settings.decode_groups
        run_ahead = settings.steps_in_flight > groups
        if on_cpu and settings.max_steps_in_flight is None:
            # Stages that share cores cannot work at once, and each step reads their weights anew.
            groups = len({stage[0].host.address for stage in stages})
        mixed = settings.max_mixed_prefill_tokens or (_CPU_MIXED_PREFILL_TOKENS if on_cpu else None)
        return SchedulerConfig(groups, run_ahead, mixed)

    def speculation(self) -> Speculation | None:
        return plan_speculation(self.settings, self.plans[-1], self.hosts.platform)

    async def check_weights(self, stages: Stages) -> None:
        reports = [{m.name: m.load for m in stage if m.load} for stage in stages]
        # With thousands of experts it takes a second, and other replicas are serving.
        found = await asyncio.to_thread(agree, self.plans, reports)
        if not self.fingerprint:
            self.fingerprint = found
            logger.info("The hosts agree on the weights, fingerprint %s", found)
        elif found != self.fingerprint:
            raise CheckpointError(
                f"the weights just loaded have the fingerprint {found}, not {self.fingerprint}: "
                "the checkpoint has changed, or some host has another copy"
            )


def _log_plan(plans: list[StagePlan], settings: Settings, device_kind: str) -> None:
    layout, limits = plans[0].layout, plans[0].limits
    if settings.tpu is not None and layout.backend != TPU:
        logger.warning(
            "This is a rehearsal: %s slices are reserved, but CPUs compute", settings.tpu
        )
    weights = describe_weights(layout.dtype, layout.config.quantization.label)
    for stage, plan in enumerate(plans):
        logger.info(
            "Stage %d: layers %d-%d on %d x %s, %s of weights each, in %s",
            *(stage, plan.layers[0], plan.layers[-1], layout.tp_size, device_kind),
            *(format_bytes(layout.weight_bytes(plan.layers)), weights),
        )
    if draft := plans[-1].draft:
        size = format_bytes(draft.layout.weight_bytes(draft.layers))
        logger.info("The last stage also has the draft, %s on each device", size)
    logger.info(
        "KV cache: %d tokens in %s; context: %d tokens",
        *(limits.num_pages * limits.page_size, layout.kv_label, limits.max_model_len),
    )
    if tables := table_bytes(layout.config, layout.layers):
        where = "on disk" if layout.tables_on_disk else "on the devices"
        logger.info("N-gram tables: %s, %s", format_bytes(tables), where)
    for message in switched_off(layout.config, settings):
        logger.warning(message)
    if layout.kv_dtype == "fp8" and not layout.sharding.kv_is_fp8:
        logger.warning(FP8_SAVES_NOTHING)
    if settings.max_model_len is None and limits.max_model_len < layout.config.max_positions:
        logger.warning(
            "The KV cache holds less than the model's context of %d tokens; see --kv-cache-tokens",
            layout.config.max_positions,
        )
    if device_kind == "cpu" and layout.backend == PLAIN and settings.kernels == "auto":
        logger.warning(
            "The CPU kernels are missing on some host, so plain JAX runs, which is much slower. "
            "Install Sliceway again with a C++ compiler at hand."
        )
