"""Budgets each device's memory, and from that sizes the KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from orchestrator.config.settings import Settings
from workers.messages.startup import Platform, StepLimits
from workers.specs.backends import PANEL, ceil_div, total_bytes
from workers.specs.layers import ExpertsSpec
from workers.specs.layout import Layout
from workers.specs.lora import adapter_arrays, adapter_sites, output_places, padded_rank
from workers.specs.tables import NgramSpec, table_arrays

# A CPU host's memory is not ours alone. By default its pool gets this much, or this many tokens if
# that is more, and never over half of what is spare.
_CPU_POOL_BYTES = 1 << 30
_CPU_POOL_TOKENS = 8192
# The Pallas kernel keeps the page table in 1 MiB of scalar memory, along with other things.
_TPU_TABLE_ENTRIES = 1 << 17


@dataclass(frozen=True)
class StageMemory:
    """Bytes on each device of one stage."""

    usable: int
    weights: int
    scratch: int
    page: int  # 0 if all of its layers are recurrent.
    state: int  # All slots of recurrent state.
    # The next two are parts of `weights`.
    adapters: int = 0
    draft: int = 0
    slots: int = 0  # The page table, and on the last stage the penalties.

    @property
    def most_pages(self) -> int:
        return -self.excess(0) // max(self.page, 1)

    def excess(self, pages: int) -> int:
        fixed = self.weights + self.state + self.slots + self.scratch
        return fixed + pages * self.page - self.usable


def budget(
    layout: Layout,
    draft: Layout | None,
    settings: Settings,
    platform: Platform,
    split: Sequence[range],
    capacities: Sequence[int],
) -> tuple[StepLimits, list[StageMemory], str]:
    """The step limits, each stage's memory, and why the model does not fit, if it does not.

    The page count follows from capacities, not from free memory, so every start agrees.
    """
    on_cpu = platform == "cpu"
    tokens = settings.max_num_batched_tokens or (512 if on_cpu else 2048)
    seqs = min(settings.max_num_seqs or (64 if on_cpu else 256), tokens)
    context = settings.max_model_len or layout.config.max_positions
    page_size = PANEL
    while platform == "tpu" and seqs * ceil_div(context, page_size) > max(_TPU_TABLE_ENTRIES, seqs):
        page_size *= 2

    draft_tokens = settings.speculation.num_speculative_tokens if settings.speculation else 0
    slots, rank = settings.adapter_slots, settings.max_lora_rank
    limits = StepLimits(context, seqs, tokens, page_size, 1, draft_tokens, slots, rank)
    if layout.config.is_recurrent:
        back = max(
            (table.order - 1 for table in layout.config.blocks(NgramSpec).values()), default=0
        )
        limits = replace(limits, max_draft_tokens=0, state_slots=seqs, tokens_back=back)

    memory = [
        _stage_memory(layout, layers, limits, int(capacity * settings.gpu_memory_utilization))
        for layers, capacity in zip(split, capacities, strict=True)
    ]
    if draft is not None:
        last, own = memory[-1], _stage_memory(draft, draft.layers, replace(limits, adapter_slots=0))
        memory[-1] = replace(
            last,
            weights=last.weights + own.weights,
            # The target's tapped states and logits may outlive its step.
            scratch=last.scratch + own.scratch,
            page=last.page + own.page,
            draft=own.weights,
        )
    memory = _with_slots(memory, layout, limits)
    most = min(stage.most_pages for stage in memory)
    least = ceil_div(settings.kv_cache_tokens or settings.max_model_len or 1, page_size)
    fillable = seqs * ceil_div(context, page_size)
    # Without a prefix cache, there is no use for more than the requests can fill.
    pages = min(most, fillable) if limits.state_slots else most
    if settings.kv_cache_tokens or least > most:
        pages = least
    elif on_cpu:
        modest = min(
            _CPU_POOL_BYTES // settings.host_devices // max(stage.page, 1) for stage in memory
        )
        modest = max(modest, _CPU_POOL_TOKENS // page_size)
        pages = max(min(modest, ceil_div(most, 2), fillable), least)
    limits = replace(limits, max_model_len=min(context, pages * page_size), num_pages=pages)
    return limits, _with_slots(memory, layout, limits), _problem(settings, limits, memory)


def _with_slots(memory: list[StageMemory], layout: Layout, limits: StepLimits) -> list[StageMemory]:
    arrays = partial(limits.slot_arrays, layout.config.vocab_size)
    return [replace(m, slots=total_bytes(arrays(m is memory[-1]))) for m in memory]


def _stage_memory(
    layout: Layout, layers: range, limits: StepLimits, usable: int = 0
) -> StageMemory:
    config = layout.config
    slots = limits.adapter_slots
    tokens = limits.max_num_batched_tokens
    adapters = total_bytes(adapter_arrays(layout, layers, slots, limits.adapter_rank))
    scratch = _scratch_bytes(layout, layers, tokens, limits.max_logit_rows)
    scratch += 6 * tokens * len(config.taps) * config.hidden_size
    if slots:  # An adapter on its way into a slot, and a step's products with all slots.
        sites = (site for site in adapter_sites(config, layers) if site.parameter.layer is not None)
        widest = max((output_places(layout, site)[-1] for site in sites), default=0)
        thin = 3 * slots * padded_rank(limits.adapter_rank)
        scratch += adapters // slots + 4 * tokens * (2 * thin + widest)
    buffers = config.vllm.buffer_bytes if config.vllm else 0
    page = total_bytes(layout.caches(layers, 1, limits.page_size, 0))
    state = total_bytes(layout.caches(layers, 0, limits.page_size, limits.state_slots))
    weights = layout.weight_bytes(layers) + total_bytes(table_arrays(layout, layers))
    return StageMemory(usable, weights + buffers + adapters, scratch, page, state, adapters)


def _problem(settings: Settings, limits: StepLimits, memory: Sequence[StageMemory]) -> str:
    number, fullest = min(enumerate(memory), key=lambda each: each[1].most_pages)
    room = min(fullest.most_pages, limits.num_pages) * limits.page_size
    if fullest.most_pages < 1:
        number, fullest = max(enumerate(memory), key=lambda each: each[1].excess(1))
        state = f", {format_bytes(fullest.state)} for the state of --max-num-seqs requests"
        return (
            f"the model does not fit: each device of stage {number} needs "
            f"{format_bytes(fullest.weights)} for weights{state * bool(fullest.state)} and "
            f"{format_bytes(fullest.scratch + fullest.slots + fullest.page)} to work in, but may "
            f"use {format_bytes(fullest.usable)}"
        )
    if (settings.kv_cache_tokens or 0) > room:
        return (
            f"--kv-cache-tokens {settings.kv_cache_tokens} does not fit; there is room for {room}"
        )
    if (settings.max_model_len or 0) > room:
        return (
            f"--max-model-len {settings.max_model_len} is more than the KV cache holds, {room} "
            "tokens"
        )
    return ""


def _scratch_bytes(layout: Layout, layers: range, tokens: int, seqs: int) -> int:
    """A step's float32 temporaries, a little above what the TPU compiler finds.

    The layers are done with theirs before sampling begins. Hosts verify it by running a step.
    """
    hidden, of_token = layout.config.hidden_size, 0
    for spec in {*layout.config.layers[layers.start : layers.stop]}:
        own = spec.scratch(layout.sharding, hidden)
        if layout.config.quantization.quantizes_inputs:
            # Rows stay in float32 until they are quantized, which may copy them into other tiles.
            own += (1 + (spec.ffn.per_token if isinstance(spec.ffn, ExpertsSpec) else 1)) * hidden
        of_token = max(of_token, own)
    logits = seqs * layout.config.vocab_size if layers.stop == layout.config.num_layers else 0
    return 4 * max(tokens * of_token, 8 * logits + max(tokens * hidden, logits // 8))


def format_bytes(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def describe_weights(dtype: str, quantization: str) -> str:
    return f"{dtype} (quantization: {quantization})" if quantization else dtype
