"""Budgets each device's memory, and from that sizes the KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.settings import Settings
from workers.errors import LayoutError
from workers.messages import Platform, StepLimits
from workers.specs.layout import PANEL, Layout, ceil_div
from workers.specs.weights import Axis

# A CPU host's memory is not ours alone. By default its pool gets this much, or this many tokens if
# that is more, and never over half of what is spare.
_CPU_POOL_BYTES = 1 << 30
_CPU_POOL_TOKENS = 8192
# The Pallas kernel keeps the page table in 1 MiB of scalar memory, along with other things.
_TPU_TABLE_ENTRIES = 1 << 17


@dataclass(frozen=True)
class _Budget:
    """Bytes on each device of one stage."""

    spare: int
    page: int


def plan_limits(
    layout: Layout,
    settings: Settings,
    platform: Platform,
    split: Sequence[range],
    capacities: Sequence[int],
) -> StepLimits:
    """The page count follows from capacities, not from free memory, so every start agrees."""
    on_cpu = platform == "cpu"
    tokens = settings.max_num_batched_tokens or (512 if on_cpu else 2048)
    seqs = min(settings.max_num_seqs or (64 if on_cpu else 256), tokens)
    context = settings.max_model_len or layout.config.max_positions
    page_size = PANEL
    while platform == "tpu" and seqs * ceil_div(context, page_size) > max(_TPU_TABLE_ENTRIES, seqs):
        page_size *= 2

    budgets = []
    for stage, (layers, capacity) in enumerate(zip(split, capacities, strict=True)):
        usable = int(capacity * settings.gpu_memory_utilization)
        weights, scratch = layout.weight_bytes(layers), _scratch_bytes(layout, layers, tokens, seqs)
        page = layout.kv_pool(len(layers), page_size).nbytes
        if weights + scratch + page > usable:
            raise LayoutError(
                f"the model does not fit: each device of stage {stage} needs "
                f"{format_bytes(weights)} for weights and {format_bytes(scratch + page)} to work "
                f"in, but may use {format_bytes(usable)}. Use more hosts, with a larger -pp or -tp."
            )
        budgets.append(_Budget(usable - weights - scratch, page))

    most = min(budget.spare // budget.page for budget in budgets)
    if settings.kv_cache_tokens:
        pages = ceil_div(settings.kv_cache_tokens, page_size)
        if pages > most:
            raise LayoutError(
                f"--kv-cache-tokens {settings.kv_cache_tokens} does not fit; there is room for "
                f"{most * page_size}"
            )
    elif on_cpu:
        modest = min(_CPU_POOL_BYTES // settings.host_devices // budget.page for budget in budgets)
        modest = max(modest, _CPU_POOL_TOKENS // page_size)
        pages = min(modest, ceil_div(most, 2), seqs * ceil_div(context, page_size))
        pages = min(max(pages, ceil_div(settings.max_model_len or 0, page_size)), most)
    else:
        pages = most

    if settings.max_model_len and context > pages * page_size:
        raise LayoutError(
            f"--max-model-len {context} is more than the KV cache holds, {pages * page_size} "
            "tokens. Lower it, or make room with --kv-cache-tokens or more hosts."
        )
    return StepLimits(min(context, pages * page_size), seqs, tokens, page_size, pages)


def _scratch_bytes(layout: Layout, layers: range, tokens: int, seqs: int) -> int:
    """A generous estimate of a step's float32 temporaries. Hosts verify it by running a step."""
    widths = 4 * layout.size(Axis.HIDDEN) + 3 * layout.size(Axis.MLP) + 4 * layout.size(Axis.QUERY)
    logits = 5 * seqs * layout.config.vocab_size if layers.stop == layout.config.num_layers else 0
    return 4 * (tokens * widths + logits)


def format_bytes(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
