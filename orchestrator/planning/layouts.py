"""Picks the stages and their width, as far as the settings leave them open."""

from collections.abc import Iterator
from dataclasses import replace

from orchestrator.config.settings import Settings, UsageError
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.model import Model
from orchestrator.planning.planner import Plan, check_layout, draft_plan
from orchestrator.planning.tpus import SliceShape
from workers.errors import LayoutError

_MOST_SLICES = 256
_USEFUL_TOKENS = 8192  # A layout with less KV cache than this is taken only for want of a better.


def choose_layout(model: Model, settings: Settings, hardware: Hardware) -> Settings:
    """The settings with their layout filled in: the one on the fewest devices that fits.

    If none fits, it is the one that comes closest.
    """
    layouts = _possible(model, settings, hardware)
    if len(layouts) == 1 or not hardware.memory:
        return layouts[0]
    wanted = min(settings.kv_cache_tokens or _USEFUL_TOKENS, model.config.max_positions)
    tried: list[tuple[Plan, Settings]] = []
    for layout in layouts:
        plan = plan_on(model, layout, hardware)
        if plan.fits and plan.kv_cache_tokens >= min(wanted, settings.max_model_len or wanted):
            return layout
        tried.append((plan, layout))
    return min(tried, key=lambda each: (each[0].shortfall, -each[0].kv_cache_tokens))[1]


def plan_on(model: Model, layout: Settings, hardware: Hardware) -> Plan:
    return draft_plan(model, layout, hardware.platform, hardware.facts(layout))


def _possible(model: Model, settings: Settings, hardware: Hardware) -> list[Settings]:
    if hardware.tpu is None:
        if settings.slices is not None:
            raise UsageError("--slices needs --tpu, or a cluster that has TPUs")
        cuts = list(_over_hosts(settings, hardware))
    else:
        cuts = list(_over_slices(settings, hardware.tpu, hardware.slices))
    layouts, objections = [], []
    for cut in cuts:
        try:
            layout = replace(settings, **cut)  # type: ignore[arg-type]
            check_layout(model.config, layout)
            layouts.append(layout)
        except (LayoutError, UsageError) as error:
            objections.append(str(error))
    if not layouts:
        raise LayoutError(
            "no layout works here: " + "; and ".join([*dict.fromkeys(objections)][:2])
        )
    return layouts


def _cut(stages: int, width: int, host_devices: int) -> dict[str, int | str]:
    return {
        "pipeline_parallel_size": stages,
        "tensor_parallel_size": width,
        "devices_per_host": host_devices,
    }


def _over_hosts(settings: Settings, hardware: Hardware) -> Iterator[dict[str, int | str]]:
    on_gpu, most = hardware.platform == "gpu", max(hardware.nodes, default=1)
    if on_gpu and (settings.devices_per_host or 0) > most:
        raise LayoutError(
            f"--devices-per-host {settings.devices_per_host} is more than the {most} GPUs that "
            "the cluster's largest node has"
        )
    widths = [settings.tp_size]
    if on_gpu and settings.tensor_parallel_size is None and settings.devices_per_host is None:
        widths = [1 << power for power in range(most.bit_length())]
    found = []
    for width in widths:
        each = settings.devices_per_host or (min(width, most) if on_gpu else width)
        if width % each:
            raise LayoutError(
                f"--tensor-parallel-size {width} is no multiple of the {most} GPUs in a node; a "
                "stage is made of equal hosts, so give --devices-per-host"
            )
        room = hardware.room(each) * each // width // settings.data_parallel_size
        given = settings.pipeline_parallel_size
        for stages in [given] if given else range(1, max(room, 1) + 1):
            found.append((stages * width, stages, width, each))
    return (_cut(*cut[1:]) for cut in sorted(found))


def _over_slices(
    settings: Settings, shape: SliceShape, most: int
) -> Iterator[dict[str, int | str]]:
    """A stage is a whole slice or one host, and every slice is used in full."""
    if settings.devices_per_host not in (None, shape.host_devices):
        raise LayoutError(
            f"a host of {shape} has {shape.host_devices} devices, not --devices-per-host "
            f"{settings.devices_per_host}; one worker drives them all"
        )
    widths = [*dict.fromkeys([shape.devices, shape.host_devices])]
    if settings.tensor_parallel_size not in (None, *widths):
        raise LayoutError(
            f"--tensor-parallel-size {settings.tensor_parallel_size} would cut {shape} in a way "
            "that is not supported: its chips can be started as one group, or each host's alone. "
            f"Give {' or '.join(map(str, widths))}, or take a slice of another size."
        )
    widths = [settings.tp_size] if settings.tensor_parallel_size else widths
    replicas, found = settings.data_parallel_size, False
    for slices in [settings.slices] if settings.slices else range(1, _MOST_SLICES + 1):
        if found and slices > most:
            return
        for width in widths:
            stages, left = divmod(slices * shape.devices // width, replicas)
            if not left and settings.pipeline_parallel_size in (None, stages):
                found = True
                yield _cut(stages, width, shape.host_devices) | {
                    "tpu": str(shape),
                    "slices": slices,
                }
    if not found:
        wanted = f"{replicas} replica(s)"
        if settings.pipeline_parallel_size:
            wanted += f" of {settings.pipeline_parallel_size} stage(s)"
        some = f"{settings.slices} slice(s)" if settings.slices else "whole slices"
        ways = " or ".join(f"{shape.devices // width} of {width} devices" for width in widths)
        raise LayoutError(
            f"{wanted} cannot fill {some} of {shape}, each of which makes {ways} as stages. "
            "Slices are reserved whole; change -pp, -dp or --slices."
        )
