"""Picks the pipeline and tensor parallel sizes, as far as the settings leave them open."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from orchestrator.config.settings import Settings, UsageError
from orchestrator.planning.hardware import Hardware, SliceShape
from orchestrator.planning.model import Model
from orchestrator.planning.planner import Plan, check_layout, plan_for_hosts
from workers.errors import LayoutError

_MOST_SLICES = 256
_Cut = tuple[int, int, int, dict[str, Any]]  # -pp, -tp, --devices-per-host, and other settings.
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
    return plan_for_hosts(model, layout, hardware.platform, hardware.facts(layout))


def _possible(model: Model, settings: Settings, hardware: Hardware) -> list[Settings]:
    if hardware.tpu is not None:
        cuts = _over_slices(settings, hardware.tpu, hardware.slices)
    elif settings.slices is not None:
        raise UsageError("--slices needs --tpu, or a cluster that has TPUs")
    else:
        cuts = _over_hosts(settings, hardware)
    layouts, objections = [], []
    for stages, tp_size, host_devices, more in cuts:
        try:
            layout = replace(
                settings,
                pipeline_parallel_size=stages,
                tensor_parallel_size=tp_size,
                devices_per_host=host_devices,
                **more,
            )
            check_layout(model.config, layout)
            layouts.append(layout)
        except (LayoutError, UsageError) as error:
            objections.append(str(error))
    if not layouts:
        raise LayoutError(
            "no layout works here: " + "; and ".join([*dict.fromkeys(objections)][:2])
        )
    return layouts


def _over_hosts(settings: Settings, hardware: Hardware) -> Iterator[_Cut]:
    """The cuts of CPU or GPU hosts, from the fewest devices on."""
    on_gpu = hardware.platform == "gpu"
    most = max(hardware.nodes, default=1)
    if on_gpu and (settings.devices_per_host or 0) > most:
        raise LayoutError(
            f"--devices-per-host {settings.devices_per_host} is more than the {most} GPUs that "
            "the cluster's largest node has"
        )
    tp_sizes = [settings.tp_size]
    if on_gpu and settings.tensor_parallel_size is None and settings.devices_per_host is None:
        tp_sizes = [1 << power for power in range(most.bit_length())]
    cuts: list[_Cut] = []
    for tp_size in tp_sizes:
        each = settings.devices_per_host or (min(tp_size, most) if on_gpu else tp_size)
        if tp_size % each:
            raise LayoutError(
                f"--tensor-parallel-size {tp_size} is no multiple of the {most} GPUs in a node; a "
                "stage is made of equal hosts, so give --devices-per-host"
            )
        room = hardware.room(each) * each // tp_size // settings.data_parallel_size
        given = settings.pipeline_parallel_size
        for stages in [given] if given else range(1, max(room, 1) + 1):
            cuts.append((stages, tp_size, each, {}))
    yield from sorted(cuts, key=lambda cut: (cut[0] * cut[1], cut[0]))


def _over_slices(settings: Settings, shape: SliceShape, most: int) -> Iterator[_Cut]:
    """The cuts of TPU slices. A stage is a whole slice or one host, and slices are used in full."""
    if settings.devices_per_host not in (None, shape.host_devices):
        raise LayoutError(
            f"a host of {shape} has {shape.host_devices} devices, not --devices-per-host "
            f"{settings.devices_per_host}; one worker drives them all"
        )
    tp_sizes = [*dict.fromkeys([shape.devices, shape.host_devices])]
    if settings.tensor_parallel_size not in (None, *tp_sizes):
        raise LayoutError(
            f"--tensor-parallel-size {settings.tensor_parallel_size} would cut {shape} in a way "
            "that is not supported: its chips can be started as one group, or each host's alone. "
            f"Give {' or '.join(map(str, tp_sizes))}, or take a slice of another size."
        )
    tp_sizes = [settings.tp_size] if settings.tensor_parallel_size else tp_sizes
    replicas = settings.data_parallel_size
    found = False
    for slices in [settings.slices] if settings.slices else range(1, _MOST_SLICES + 1):
        if found and slices > most:
            return
        for tp_size in tp_sizes:
            stages, left = divmod(slices * shape.devices // tp_size, replicas)
            if not left and settings.pipeline_parallel_size in (None, stages):
                found = True
                yield stages, tp_size, shape.host_devices, {"tpu": str(shape), "slices": slices}
    if not found:
        wanted = f"{replicas} replica(s)"
        if settings.pipeline_parallel_size:
            wanted += f" of {settings.pipeline_parallel_size} stage(s)"
        some = f"{settings.slices} slice(s)" if settings.slices else "whole slices"
        ways = " or ".join(f"{shape.devices // tp} of {tp} devices" for tp in tp_sizes)
        raise LayoutError(
            f"{wanted} cannot fill {some} of {shape}, each of which makes {ways} as stages. "
            "Slices are reserved whole; change -pp, -dp or --slices."
        )
