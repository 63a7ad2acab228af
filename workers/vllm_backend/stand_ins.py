"""Makes vLLM's linear layers, tables, attention and experts call our blocks."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from torchax.interop import jax_view, torch_view
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.models.transformers.moe import TransformersMoERunner

from workers.kernels.batch import Batch
from workers.specs.config import ModelConfig
from workers.specs.layout import Placement
from workers.specs.mixers import AttentionSpec
from workers.vllm_backend.sharded import ShardedBlocks
from workers.vllm_backend.weights import cut_of, layer_of


@dataclass
class Trace:
    """What our blocks need, and vLLM's code has no way to hand them."""

    blocks: ShardedBlocks
    padded: int  # The step's rows, with padding.
    rows: jax.Array  # And without.
    batch: Batch | None = None
    pool: Any = None

    def live(self, x: jax.Array) -> jax.Array:
        return self.rows if len(x) == self.padded else jnp.array([len(x)])


TRACE: ContextVar[Trace] = ContextVar("trace")


def install(
    model: Any, config: ModelConfig, layers: range, placements: Mapping[str, Placement]
) -> None:
    """Patches `model`. `placements` has, by vLLM's names, only the weights of this stage."""
    for name, module in model.named_modules():
        layer = layer_of(name)
        if cut_of(name, module, config.vocab_size):
            module.quant_method = _Matrix(name, placements.get(f"{name}.weight"))
        elif isinstance(module, Attention) and layer is not None:
            scales = [
                placed for key in ("k", "v") if (placed := placements.get(f"{layer}.{key}_scale"))
            ]
            spec = config.blocks(AttentionSpec)[layer]
            module.forward = partial(
                _attend, module, spec, scales, layer - layers.start, len(layers)
            )
        elif isinstance(module, MoERunner):
            own = [placements[f"{name}.routed_experts.{leaf}_weight"] for leaf in ("w13", "w2")]
            _install_experts(module, own)


@dataclass(frozen=True)
class _Matrix:
    """Takes the place of vLLM's method of quantization, through which a layer uses its weight."""

    name: str
    placed: Placement | None

    def apply(self, layer: Any, x: Any, bias: Any = None) -> Any:
        trace = TRACE.get()
        flat = jax_view(x).reshape(-1, x.shape[-1]).astype(jnp.float32)
        y = trace.blocks.linear(self._held(), flat, trace.live(flat))
        y = y if bias is None else y + jax_view(bias)[: y.shape[1]]
        return torch_view(y.reshape(*x.shape[:-1], -1))

    def embedding(self, layer: Any, ids: Any) -> Any:
        rows = TRACE.get().blocks.embed(self._held(), jax_view(ids).ravel())
        return torch_view(rows.reshape(*ids.shape, -1))

    def _held(self) -> Placement:
        if self.placed is None:
            raise LookupError(f"it uses {self.name} on a stage that does not hold it")
        return self.placed


def _attend(
    module: Any,
    spec: AttentionSpec,
    scales: list[Placement],
    depth: int,
    layers: int,
    query: Any,
    key: Any,
    value: Any,
) -> Any:
    trace = TRACE.get()
    assert trace.batch is not None
    q, k, v = (jax_view(x).reshape(trace.padded, -1, spec.head_dim) for x in (query, key, value))
    if module.impl.scale != spec.scale:  # All layers are described with the first one's.
        q = q * (module.impl.scale / spec.scale)
    page = depth * (len(trace.pool) // layers)
    mixed, trace.pool = trace.blocks.attention(
        scales, (q, k, v), trace.pool, trace.batch, page, spec
    )
    return torch_view(mixed.reshape(trace.padded, -1))


def _install_experts(runner: Any, placements: list[Placement]) -> None:
    """Runs the routed experts on our blocks. The model still routes, and runs shared experts."""
    router = runner.router
    biased = router.e_score_correction_bias is not None
    if biased and not (router.use_grouped_topk or router.custom_routing_function):
        # Only with groups does this router heed the bias of a softmax.
        router.use_grouped_topk = True
        router.num_expert_group = router.topk_group = 1

    def mix(x: Any, logits: Any, shared_inputs: Any, *unused: Any) -> Any:
        if runner.gate is not None:
            logits, _ = runner.gate(x)
        gates, chosen = jax_view(router._compute_routing(x, logits, None))
        trace = TRACE.get()
        flat = jax_view(x)
        routed = torch_view(trace.blocks.experts(placements, flat, chosen, gates, trace.live(flat)))
        shared = runner.shared_experts
        return routed if shared is None else (shared._layer(shared_inputs), routed)

    def with_choices(x: Any, chosen: Any, gates: Any, **unused: Any) -> Any:
        runner._moe_state.topk_ids = chosen
        try:
            return runner._forward_super(x, gates)
        finally:
            runner._moe_state.topk_ids = None

    runner._forward_entry = mix
    if isinstance(runner, TransformersMoERunner):
        runner.forward = with_choices  # Its own goes through a custom operator.
