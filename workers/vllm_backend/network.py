"""One stage of a vLLM model as functions that JAX can trace, with layers that call our blocks."""

import json
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import torch
import torchax
from jax.sharding import Mesh
from torchax.interop import jax_view, torch_view
from torchax.ops.mappings import j2t_dtype, t2j_dtype
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.models.transformers.moe import TransformersMoERunner
from vllm.sequence import IntermediateTensors

from workers.errors import CheckpointError
from workers.kernels.batch import Batch, Tensors, Weights
from workers.kernels.plain import Kernels
from workers.specs.backends import LocalArray
from workers.specs.config import ModelConfig
from workers.specs.layout import Layout, Placement, stage_parameters
from workers.specs.mixers import AttentionSpec
from workers.vllm_backend import internals
from workers.vllm_backend.sharded import ShardedBlocks
from workers.vllm_backend.weights import cut_of, layer_of


@dataclass
class Trace:
    """What our blocks need, and vLLM's code has no way to hand them."""

    blocks: ShardedBlocks
    padded: int  # The step's rows, with padding.
    rows: jax.Array  # And without.
    batch: Batch | None = None
    pools: Tensors = field(default_factory=dict)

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
            specs = config.blocks(AttentionSpec)
            spec = specs[layer]
            alike = [number for number in layers if specs[number].pool == spec.pool]
            module.forward = partial(_attend, module, spec, scales, alike.index(layer), len(alike))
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
    pool = trace.pools[spec.pool]
    mixed, trace.pools[spec.pool] = trace.blocks.attention(
        scales, (q, k, v), pool, trace.batch, depth * (len(pool) // layers), spec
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


class VllmNetwork:
    per_device = False

    def __init__(self, kernels: Kernels, layout: Layout, mesh: Mesh, layers: range) -> None:
        config = layout.config
        assert config.vllm is not None
        self._layout = layout
        self._blocks = partial(ShardedBlocks, kernels, layout, mesh, layers)
        self._is_first = layers.start == 0
        self._is_last = layers.stop == config.num_layers
        self.carried: Mapping[str, LocalArray] = {
            name: LocalArray(shape, layout.dtype, None)
            for name, shape in config.vllm.carried.items()
        }
        self.head_inputs = config.vllm.head_inputs
        torchax.default_env().override_op_definition(torch.promote_types, _promote_types)
        with self._explained():
            self._built = internals.Built(
                internals.read_config(json.loads(config.vllm.config)), layers
            )

        own = layout.placements(layers)
        by_name = {placed.parameter.name: placed for placed in own}
        placements = {placed.key: placed for placed in own}
        placements |= {alias: by_name[n] for alias, n in config.vllm.names.items() if n in by_name}
        _add_late_parameters(self._built.model, config.vllm.names.keys() & placements.keys())
        install(self._built.model, config, layers, placements)

        # The arrays that stand for the tensors which torchax computes with, by the tensor's id.
        self._places = list(_holders(self._built.model))
        tensors = [(place.name, place.table[place.leaf]) for place in self._places]
        weights = {id(t) for name, t in tensors if name in config.vllm.names}
        self._arrays = {
            id(tensor): (placements[name].key, tuple(tensor.shape))
            for name, tensor in tensors
            if name in placements and not placements[name].parameter.is_matrix
        }
        self.constants: dict[str, Any] = {}
        for name, tensor in tensors:
            if not (id(tensor) in weights or id(tensor) in self._arrays or tensor.is_meta):
                self._arrays[id(tensor)] = (name, tuple(tensor.shape))
                self.constants[name] = tensor.detach().numpy()

        at_end = stage_parameters(config, range(layers.stop, layers.stop)) if self._is_last else []
        self.head_keys = [key for each in at_end for key in by_name[each.name].arrays]
        self.head_keys += [name for name in self.constants if self.constants[name].size == 1]

    def layers(
        self, weights: Weights, caches: Tensors, inputs: Tensors, batch: Batch
    ) -> tuple[Tensors, Tensors]:
        blocks = self._blocks(weights, batch.adapters)
        trace = Trace(blocks, len(batch.token_ids), batch.num_tokens, batch, dict(caches))
        with self._tracing(trace, weights):
            before = None
            if not self._is_first:
                wide = {name: tensor.astype(jnp.float32) for name, tensor in inputs.items()}
                before = IntermediateTensors(torch_view(wide))
            ids = torch_view(batch.token_ids) if self._is_first else None
            result = self._built.model(ids, torch_view(batch.positions), before)
            outputs = jax_view({"hidden": result} if self._is_last else dict(result.items()))
        rounded = {name: tensor.astype(self._layout.dtype) for name, tensor in outputs.items()}
        return rounded, trace.pools

    def head(
        self, weights: Weights, hidden: jax.Array, rows: jax.Array, adapters: jax.Array
    ) -> jax.Array:
        blocks = self._blocks(weights, adapters)
        trace = Trace(blocks, len(hidden), rows)
        with self._tracing(trace, weights):
            logits = self._built.model.compute_logits(torch_view(hidden.astype(jnp.float32)))
            return cast(jax.Array, jax_view(logits))

    @contextmanager
    def _tracing(self, trace: Trace, weights: Weights) -> Iterator[None]:
        arrays = {
            number: torch_view(_shaped(weights[key], shape))
            for number, (key, shape) in self._arrays.items()
            if key in weights
        }
        token = TRACE.set(trace)
        try:
            with (
                self._explained(),
                self._built.running(),
                _bound(self._places, arrays),
                torchax.default_env(),
            ):
                yield
        finally:
            TRACE.reset(token)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Models and torchax raise whatever they like.
            name = self._layout.config.architecture
            cause = f"{type(error).__name__}: {str(error).strip()[:500]}"
            raise CheckpointError(f"vLLM's {name} cannot run under torchax: {cause}") from error


class _Holder(NamedTuple):
    """A place that refers to a tensor. A tensor may have several."""

    table: MutableMapping[str, Any]
    leaf: str
    name: str


def _holders(model: torch.nn.Module) -> Iterator[_Holder]:
    """Parameters, buffers, and tensors that are plain attributes of modules or of their routers."""
    for prefix, module in model.named_modules():
        router = getattr(getattr(module, "router", None), "__dict__", {})
        for table in (module._parameters, module._buffers, vars(module), router):
            for leaf, value in table.items():
                if isinstance(value, torch.Tensor):
                    yield _Holder(table, leaf, f"{prefix}.{leaf}".lstrip("."))


@contextmanager
def _bound(places: list[_Holder], replacements: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """Swaps a model's tensors for `replacements`, by their `id`, for the length of a trace.

    Every place gets its tensor back, so that nothing which the model keeps can leak a tracer.
    """
    before = [place.table[place.leaf] for place in places]
    for place, tensor in zip(places, before, strict=True):
        place.table[place.leaf] = replacements.get(id(tensor), tensor)
    try:
        yield
    finally:
        for place, tensor in zip(places, before, strict=True):
            place.table[place.leaf] = tensor


def _add_late_parameters(model: Any, names: Iterable[str]) -> None:
    """Adds the parameters, such as a head's bias, that vLLM makes only while it loads them."""
    for prefix, _, leaf in (name.rpartition(".") for name in names):
        with suppress(AttributeError):  # The module is on another stage.
            if getattr(module := model.get_submodule(prefix), leaf) is None:
                module.register_parameter(leaf, torch.nn.Parameter(torch.empty(1)))


def _promote_types(first: torch.dtype, second: torch.dtype) -> Any:
    return j2t_dtype(jnp.promote_types(t2j_dtype(first), t2j_dtype(second)))


def _shaped(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`array` in vLLM's shape. Vectors are left alone: vLLM pads a vocabulary's bias, we don't."""
    return array if len(shape) == 1 else array.reshape(shape)
