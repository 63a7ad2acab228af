"""The plan: a pure function of the checkpoint's headers, the settings and the hosts."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from orchestrator.config.settings import Settings
from orchestrator.planning.memory import StageMemory, budget
from orchestrator.planning.model import Model
from workers.errors import LayoutError
from workers.messages.startup import HostFacts, Platform, StagePlan
from workers.specs.backends import NATIVE, PLAIN, TPU, KernelBackend, total_bytes
from workers.specs.config import ModelConfig
from workers.specs.layers import ExpertsSpec
from workers.specs.layout import Layout, stage_parameters
from workers.specs.mixers import AttentionSpec, DeltaNetSpec, SparseAttentionSpec
from workers.specs.tables import table_arrays, table_bytes

_LARGE_TABLE_BYTES = 1 << 30
_ATTENDING = (AttentionSpec, SparseAttentionSpec)
_Cost = Callable[[int, range], float]  # Of giving a stage these layers.

FP8_SAVES_NOTHING = (
    "The KV cache is not in fp8, which would save nothing here: each device has one KV head, and "
    "the TPU kernel packs fp8 heads in pairs. Use a smaller -tp and more stages."
)


@dataclass(frozen=True)
class Plan:
    """A replica's stages and their memory. If it does not fit, its KV pool is the least allowed."""

    stages: list[StagePlan]
    memory: list[StageMemory]
    problem: str

    @property
    def fits(self) -> bool:
        return not self.problem

    @property
    def shortfall(self) -> int:
        """The bytes that each device of the fullest stage lacks."""
        return max(0, *(m.excess(self.stages[0].limits.num_pages) for m in self.memory))

    @property
    def kv_cache_tokens(self) -> int:
        limits = self.stages[0].limits
        return limits.num_pages * limits.page_size if self.fits else 0

    def require_fit(self) -> None:
        if not self.fits:
            raise LayoutError(f"{self.problem}. `sliceway plan` shows what would fit.")


def most_devices(config: ModelConfig) -> int:
    """The widest that a stage can be: a device for each query head."""
    heads = [
        layer.mixer.num_heads for layer in config.layers if isinstance(layer.mixer, _ATTENDING)
    ]
    return min(heads or [net.values.count for net in config.blocks(DeltaNetSpec).values()])


def check_layout(config: ModelConfig, settings: Settings) -> None:
    """Refuses what cannot work on any hardware, before a host is asked for."""
    if settings.stages > config.num_layers:
        raise LayoutError(
            f"--pipeline-parallel-size {settings.stages} is more than the model's "
            f"{config.num_layers} layers; each stage needs at least one"
        )
    if settings.stages > 1 and config.vllm is not None and not config.vllm.carried:
        raise LayoutError(f"vLLM's {config.architecture} cannot be cut into pipeline stages")
    if settings.tp_size > (heads := most_devices(config)):
        raise LayoutError(
            f"--tensor-parallel-size {settings.tp_size} is more than the model's "
            f"{heads} attention heads; use more stages instead"
        )
    experts = min((each.count for each in config.blocks(ExpertsSpec).values()), default=0)
    if settings.enable_expert_parallel and not experts:
        raise LayoutError(f"--enable-expert-parallel: {config.architecture} has no experts")
    if settings.enable_expert_parallel and settings.tp_size > experts:
        raise LayoutError(
            f"--tensor-parallel-size {settings.tp_size} is more than the model's "
            f"{experts} experts; leave out --enable-expert-parallel"
        )
    wanted = settings.speculation and settings.speculation.draft_tensor_parallel_size
    if wanted and settings.tensor_parallel_size not in (None, wanted):
        raise LayoutError(
            f"draft_tensor_parallel_size is {wanted}, but a draft runs on all {settings.tp_size} "
            "devices of the last stage; leave it out"
        )
    if (settings.max_model_len or 0) > config.max_positions:
        raise LayoutError(
            f"--max-model-len {settings.max_model_len} is more than the model's "
            f"{config.max_positions} positions"
        )


def make_plan(
    model: Model, settings: Settings, platform: Platform, stages: Sequence[Sequence[HostFacts]]
) -> list[StagePlan]:
    """The stages' plans, given the hosts of each. Raises `LayoutError` if they do not fit."""
    plan = plan_for_hosts(model, settings, platform, stages)
    plan.require_fit()
    return plan.stages


def plan_for_hosts(
    model: Model, settings: Settings, platform: Platform, stages: Sequence[Sequence[HostFacts]]
) -> Plan:
    """The plan for these hosts, whether or not it fits."""
    check_layout(model.config, settings)
    native = all(host.has_native_kernels for hosts in stages for host in hosts)
    layout = Layout(
        model.config,
        model.dtype(settings),
        settings.tp_size,
        _backend(settings, platform, native),
        settings.kv_cache_dtype,
        settings.enable_expert_parallel,
        _tables_on_disk(model.config, settings),
    )
    capacities = [min(host.device_bytes for host in hosts) for hosts in stages]
    draft = None
    if model.draft:
        draft = replace(layout, config=model.draft.config, expert_parallel=False)
    split = split_layers(layout, capacities, draft.weight_bytes(draft.layers) if draft else 0)
    limits, memory, problem = budget(layout, draft, settings, platform, split, capacities)
    planned = [
        StagePlan(
            layout, layers, limits, model.checkpoint, model.factory, None, settings.table_cache_dir
        )
        for layers in split
    ]
    if model.draft and draft:
        own = replace(limits, adapter_slots=0)
        beside = StagePlan(draft, draft.layers, own, model.draft.checkpoint, model.draft.factory)
        planned[-1] = replace(planned[-1], draft=beside)
    return Plan(planned, memory, problem)


def split_layers(layout: Layout, capacities: Sequence[int], draft_bytes: int = 0) -> list[range]:
    """The split whose fullest stage holds the least weight for its memory.

    The embedding counts on the first stage, and the output head and any draft on the last. Of the
    splits that are equally good by that measure, it is the most even one.
    """
    layers, stages = layout.config.num_layers, len(capacities)
    layer_bytes = [0] * layers
    for parameter in stage_parameters(layout.config, range(layers)):
        if parameter.layer is not None:
            layer_bytes[parameter.layer] += parameter.nbytes(layout.sharding)
    for layer in range(layers):
        layer_bytes[layer] += total_bytes(table_arrays(layout, range(layer, layer + 1)))
    before = [0, *accumulate(layer_bytes)]
    ends = [0] * stages
    ends[0] += layout.weight_bytes(range(0))
    ends[-1] += layout.weight_bytes(range(layers, layers)) + draft_bytes

    def fullness(stage: int, own: range) -> float:
        return (before[own.stop] - before[own.start] + ends[stage]) / capacities[stage]

    bound, _ = _cheapest(layers, stages, fullness, max)

    def unevenness(stage: int, own: range) -> float:
        full = fullness(stage, own)
        return full * full * capacities[stage] if full <= bound else math.inf

    return _cheapest(layers, stages, unevenness, operator.add)[1]


def _cheapest(
    layers: int, stages: int, cost: _Cost, combine: Callable[[float, float], float]
) -> tuple[float, list[range]]:
    # By the number of layers handed out so far: the least cost, and the split that has it.
    best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}
    for stage in range(stages):
        following = {}
        for stop in range(stage + 1, layers - (stages - stage - 1) + 1):
            total, start = min(
                (combine(so_far, cost(stage, range(start, stop))), start)
                for start, (so_far, _) in best.items()
                if start < stop
            )
            following[stop] = (total, [*best[start][1], range(start, stop)])
        best = following
    return best[layers]


def switched_off(config: ModelConfig, settings: Settings) -> list[str]:
    """Messages for what the settings ask for, and this model has to go without."""
    if not config.is_recurrent:
        return []
    reasons = {
        "Prefix caching is off: pages alone do not hold a prefix": settings.enable_prefix_caching,
        "Speculation is off: draft tokens cannot be taken back": settings.speculation,
    }
    return [f"{reason} in a model with recurrent layers." for reason, on in reasons.items() if on]


def _tables_on_disk(config: ModelConfig, settings: Settings) -> bool:
    size = table_bytes(config, range(config.num_layers))
    if size and settings.table_placement != "auto":
        return settings.table_placement == "disk"
    return size >= _LARGE_TABLE_BYTES


def _backend(settings: Settings, platform: Platform, native: bool) -> KernelBackend:
    if settings.kernels not in ("auto", "jax") and not native:
        raise LayoutError(
            f"--kernels {settings.kernels} needs CPU hosts on which Sliceway was installed with a "
            "C++ compiler at hand"
        )
    if platform == "tpu":
        return TPU
    return NATIVE if native and settings.kernels != "jax" else PLAIN
