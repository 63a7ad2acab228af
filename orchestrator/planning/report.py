"""A plan as `sliceway plan` reports it. Its JSON has these fields."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from orchestrator.config.settings import Settings
from orchestrator.planning import estimates
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.layouts import plan_on
from orchestrator.planning.model import Model
from orchestrator.planning.planner import FP8_SAVES_NOTHING, Plan, switched_off
from orchestrator.planning.remedies import find_remedies
from workers.messages.startup import CompiledMemory
from workers.specs.layout import KvDType
from workers.specs.tables import table_bytes


@dataclass(frozen=True)
class StageReport:
    layers: tuple[int, int]  # The first, and one past the last.
    weight_bytes_per_device: int
    adapter_bytes_per_device: int  # These two are parts of the weights.
    draft_bytes_per_device: int
    kv_bytes_per_device: int
    state_bytes_per_device: int  # All slots of recurrent state.
    scratch_bytes_per_device: int  # An estimate.
    request_bytes_per_device: int  # A part of that: the page table, and any penalties.
    usable_bytes_per_device: int
    bytes_read_per_host: list[int]
    file_bytes_per_host: int
    table_bytes_on_disk: int  # On each host.
    compiled: CompiledMemory | None = None


@dataclass(frozen=True)
class KvChoice:
    """What one --kv-cache-dtype gives in this layout."""

    bytes_per_token: int  # On each device of the stage with the most layers.
    kv_cache_tokens: int


@dataclass(frozen=True)
class Report:
    model: str
    dtype: str
    quantization: str
    kv_cache_dtype: str  # The one that is used.
    device_kind: str
    device_bytes: int
    tpu: str | None
    slices: int | None
    data_parallel_size: int
    pipeline_parallel_size: int
    tensor_parallel_size: int
    devices_per_host: int
    expert_parallel: bool
    hosts: int
    fits: bool
    problem: str  # Why it does not fit.
    shortfall_bytes_per_device: int
    remedies: list[str]
    warnings: list[str]
    kv_cache_tokens: int  # In each replica.
    kv_cache_by_dtype: dict[str, KvChoice]
    max_model_len: int
    state_slots: int  # In each replica; 0 unless the model has recurrent layers.
    stages: list[StageReport]
    tokens_per_s_bound: estimates.ThroughputBound | None  # Only for TPUs.


def make_report(model: Model, layout: Settings, hardware: Hardware, plan: Plan) -> Report:
    first, ranks = plan.stages[0], range(layout.hosts_per_stage)
    stages = [
        StageReport(
            layers=(stage.layers.start, stage.layers.stop),
            weight_bytes_per_device=memory.weights,
            adapter_bytes_per_device=memory.adapters,
            draft_bytes_per_device=memory.draft,
            kv_bytes_per_device=memory.page * stage.limits.num_pages,
            state_bytes_per_device=memory.state,
            request_bytes_per_device=memory.slots,
            scratch_bytes_per_device=memory.scratch + memory.slots,
            usable_bytes_per_device=memory.usable,
            bytes_read_per_host=[
                estimates.bytes_read(stage, r, layout.host_devices) for r in ranks
            ],
            file_bytes_per_host=estimates.bytes_of_files(stage),
            table_bytes_on_disk=table_bytes(model.config, stage.layers)
            * stage.layout.tables_on_disk,
        )
        for stage, memory in zip(plan.stages, plan.memory, strict=True)
    ]
    warnings = switched_off(model.config, layout)
    context = layout.max_model_len or model.config.max_positions
    if plan.fits and first.limits.max_model_len < context:
        warnings.append(f"The KV cache holds less than the model's context of {context:,} tokens.")
    if first.layout.kv_dtype == "fp8" and not first.layout.sharding.kv_is_fp8:
        warnings.append(FP8_SAVES_NOTHING)
    if (saving := _saving_of_whole_experts(plan)) > 0.1:
        warnings.append(f"With --enable-expert-parallel, the weights would take {saving:.0%} less.")
    bound = None
    if plan.fits and hardware.tpu is not None:
        bound = estimates.throughput_bound(plan, layout, hardware.tpu.generation)
    report = Report(
        model=model.source.name,
        dtype=first.layout.dtype,
        quantization=model.config.quantization.label,
        kv_cache_dtype=first.layout.kv_label,
        device_kind=hardware.device_kind,
        device_bytes=hardware.facts(layout)[0][0].device_bytes,
        tpu=layout.tpu,
        slices=layout.slices,
        data_parallel_size=layout.data_parallel_size,
        pipeline_parallel_size=layout.stages,
        tensor_parallel_size=layout.tp_size,
        devices_per_host=layout.host_devices,
        expert_parallel=layout.enable_expert_parallel,
        hosts=layout.num_hosts,
        fits=plan.fits,
        problem=plan.problem,
        shortfall_bytes_per_device=plan.shortfall,
        remedies=[] if plan.fits else find_remedies(model, layout, hardware),
        warnings=warnings,
        kv_cache_tokens=plan.kv_cache_tokens,
        kv_cache_by_dtype={
            dtype: _kv_choice(plan_on(model, replace(layout, kv_cache_dtype=dtype), hardware))
            for dtype in get_args(KvDType)
        },
        max_model_len=first.limits.max_model_len if plan.fits else 0,
        state_slots=first.limits.state_slots,
        stages=stages,
        tokens_per_s_bound=bound,
    )
    return _refused(report, hardware.shortage(layout), "more hosts, or a smaller layout")


def _saving_of_whole_experts(plan: Plan) -> float:
    """Thin parts of experts are padded, and repeat the scales of the blocks that they cut."""
    layout, layers = plan.stages[0].layout, plan.stages[0].layers
    whole = replace(layout, expert_parallel=True)
    return 1 - whole.weight_bytes(layers) / layout.weight_bytes(layers)


def _kv_choice(plan: Plan) -> KvChoice:
    page = max(memory.page for memory in plan.memory)
    return KvChoice(page // plan.stages[0].limits.page_size, plan.kv_cache_tokens)


def with_compiled(report: Report, memories: Sequence[CompiledMemory]) -> Report:
    """What the compiler refuses does not fit, whatever the planner thought."""
    stages = [replace(s, compiled=m) for s, m in zip(report.stages, memories, strict=True)]
    refusals = (f"stage {n}: {m.refusal}" for n, m in enumerate(memories) if m.refusal)
    problem = next((f"the TPU compiler refuses {refusal}" for refusal in refusals), "")
    remedy = "a lower --gpu-memory-utilization or --max-num-batched-tokens"
    return _refused(replace(report, stages=stages), problem, remedy)


def _refused(report: Report, problem: str, remedy: str) -> Report:
    """For a problem other than the planner's own budget."""
    if not (problem and report.fits):
        return report
    return replace(
        report,
        fits=False,
        problem=problem,
        remedies=[remedy],
        kv_cache_tokens=0,
        max_model_len=0,
        tokens_per_s_bound=None,
    )
