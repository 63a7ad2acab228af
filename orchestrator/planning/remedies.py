"""For a model that does not fit, finds what would. Each remedy is checked by planning it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from orchestrator.config.settings import Settings, UsageError
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.layouts import choose_layout, plan_on
from orchestrator.planning.model import Model
from orchestrator.planning.planner import most_devices
from orchestrator.planning.tpus import GENERATIONS, Generation, SliceShape
from workers.errors import LayoutError
from workers.specs.layers import ExpertsSpec
from workers.specs.rules import quantized
from workers.specs.tables import NgramSpec

_MOST_SLICES = 32
_Attempt = tuple[str, Settings, Hardware]


def find_remedies(model: Model, layout: Settings, hardware: Hardware) -> list[str]:
    """Flags to use instead, each with the KV cache that they would give."""
    kinds: list[Iterable[_Attempt]] = []
    if layout.kv_cache_tokens or layout.max_model_len:
        unset = replace(layout, kv_cache_tokens=None, max_model_len=None)
        kinds.append([("without --kv-cache-tokens and --max-model-len", unset, hardware)])
    if layout.gpu_memory_utilization < 0.98:
        bolder = replace(layout, gpu_memory_utilization=0.98)
        kinds.append([("--gpu-memory-utilization 0.98", bolder, hardware)])
    if layout.dtype != "bfloat16" and "float32" in (layout.dtype, model.natural_dtype):
        kinds.append([("--dtype bfloat16", replace(layout, dtype="bfloat16"), hardware)])
    if model.config.blocks(ExpertsSpec) and not layout.enable_expert_parallel:
        whole = replace(layout, enable_expert_parallel=True)
        kinds.append([("--enable-expert-parallel", whole, hardware)])
    if model.config.blocks(NgramSpec) and layout.table_placement != "disk":
        kinds.append(
            [("--table-placement disk", replace(layout, table_placement="disk"), hardware)]
        )
    if model.config.is_recurrent:
        counts = (count for count in (128, 64, 32, 16, 8) if count < (layout.max_num_seqs or 256))
        kinds.append(
            (f"--max-num-seqs {n}", replace(layout, max_num_seqs=n), hardware) for n in counts
        )
    if hardware.tpu is None:
        kinds.append(_more_hosts(model, layout, hardware))
    else:
        kinds.append(_more_slices(layout, hardware.tpu))
    if hardware.platform != "gpu":
        own = hardware.tpu.generation if hardware.tpu else None
        generations = sorted(GENERATIONS.values(), key=lambda generation: generation is not own)
        kinds += (_one_slice_each(model, layout, generation) for generation in generations)
    # These come last, because they change the answers a little.
    if layout.kv_cache_dtype == "auto":
        kinds.append([("--kv-cache-dtype fp8", replace(layout, kv_cache_dtype="fp8"), hardware)])
    found = [_first_that_fits(model, attempts) for attempts in kinds]
    if not model.config.quantization.label:
        smaller = replace(model, config=quantized(model.config, "int8"))
        found.append(_first_that_fits(smaller, [("--quantization int8", layout, hardware)]))
    return [remedy for remedy in found if remedy]


def _first_that_fits(model: Model, attempts: Iterable[_Attempt]) -> str | None:
    for flags, settings, hardware in attempts:
        try:
            plan = plan_on(model, choose_layout(model, settings, hardware), hardware)
        except (LayoutError, UsageError):
            continue
        if plan.fits:
            return f"{flags}: a KV cache of {plan.kv_cache_tokens:,} tokens"
    return None


def _open(layout: Settings, slices: int, width: int) -> Settings:
    return replace(
        layout,
        pipeline_parallel_size=None,
        tensor_parallel_size=width,
        devices_per_host=None,
        max_steps_in_flight=None,
        slices=slices,
        tpu=None,
        device="auto",
        kernels="auto",
    )


def _more_slices(layout: Settings, shape: SliceShape) -> Iterator[_Attempt]:
    cut = "" if layout.tp_size == shape.devices else f" -tp {layout.tp_size}"
    cut += " --devices-per-host 8" * shape.one_host
    for slices in range((layout.slices or 1) + 1, _MOST_SLICES + 1):
        flags = f"--tpu {shape} --slices {slices}{cut}"
        yield flags, _open(layout, slices, layout.tp_size), Hardware.of_slices(shape)


def _one_slice_each(model: Model, layout: Settings, generation: Generation) -> Iterator[_Attempt]:
    """A slice for each replica."""
    replicas = layout.data_parallel_size
    for topology in generation.topologies:
        shape = SliceShape(generation, topology)
        if shape.devices > most_devices(model.config):
            return
        flags = f"--tpu {shape}" + (f" --slices {replicas}" if replicas > 1 else "")
        yield flags, _open(layout, replicas, shape.devices), Hardware.of_slices(shape)


def _more_hosts(model: Model, layout: Settings, hardware: Hardware) -> Iterator[_Attempt]:
    for stages in (1 << power for power in range(1, 8)):
        if layout.stages < stages <= model.config.num_layers:
            longer = replace(layout, pipeline_parallel_size=stages, max_steps_in_flight=None)
            hosts = longer.num_hosts
            more = replace(hardware, nodes=(max(hardware.nodes),) * hosts, machines=hosts)
            yield f"-pp {stages}, on {hosts} hosts like these", longer, more
