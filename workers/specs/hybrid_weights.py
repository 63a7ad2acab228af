"""The weights of Qwen4Exp. Its tables are not among them; see tables.py.

A name with [n] is the nth run of rows of a stored tensor. A convolution counts as a vector, with
each channel's taps side by side.
"""

from collections.abc import Iterator
from dataclasses import replace

from workers.specs.config import Hybrid, ModelConfig, Tables
from workers.specs.parameters import Describer
from workers.specs.tensors import Axis, Features, Heads, Parameter

TABLE_MODULE = "ple.ple_embedding.ngram_embedding"


def attention_heads(config: ModelConfig) -> tuple[Heads, Heads]:
    """Those of the queries, and those of the keys or the values."""
    kv, size = config.num_kv_heads, config.head_dim
    return Heads(config.num_heads, size, kv), Heads(kv, size, kv, shared=True)


def hybrid_layer(config: ModelConfig, hybrid: Hybrid, layer: int) -> Iterator[Parameter]:
    own = Describer(config, layer)
    if hybrid.tables and layer in hybrid.tables.rows_by_layer:
        yield from _table_block(own, hybrid, hybrid.tables)
    yield from mixer(own, hybrid, "attention", "attn_hyper_connection")
    yield from _delta_net(own, hybrid) if hybrid.recurrent[layer] else _attention(own, hybrid)
    yield from mixer(own, hybrid, "mlp", "mlp_hyper_connection")
    yield from own.mixture()
    yield from own.mlp("mlp.shared_expert", "shared_")
    gate = {"mlp.shared_expert_gate": Features(1)}
    yield from own.linear("shared_gate", gate, Axis.HIDDEN, delicate=True)


def mixer(own: Describer, hybrid: Hybrid, name: str, module: str) -> Iterator[Parameter]:
    """Every device has all of it: to share it out would cost two more sums across devices."""
    streams, rank = Features(hybrid.streams * own.config.hidden_size), Features(hybrid.mix_rank)
    yield own.norm(f"{name}_norm", f"{module}.hc_norm", streams)
    yield from own.linear(f"{name}_mix_down", {f"{module}.input_mix_weight_down": rank}, streams)
    yield from own.linear(f"{name}_mix_up", {f"{module}.input_mix_weight_up": streams}, rank)
    if own.layer is not None:
        shares = {f"{module}.block_inject_weight": Features(hybrid.streams)}
        yield from own.linear(f"{name}_inject", shares, streams, delicate=True)


def _delta_net(own: Describer, hybrid: Hybrid) -> Iterator[Parameter]:
    net, module = hybrid.delta_net, "linear_attn"
    qkv, one_each = net.qkv, replace(net.values, each=1)
    inputs = {f"{module}.in_proj_qkv[{n}]": heads for n, heads in enumerate(qkv)}
    yield from own.linear("qkvz", inputs | {f"{module}.in_proj_z": net.values}, Axis.HIDDEN)
    rates = dict.fromkeys((f"{module}.in_proj_b", f"{module}.in_proj_a"), one_each)
    yield from own.linear("rates", rates, Axis.HIDDEN, delicate=True)
    taps = (replace(heads, each=heads.each * net.taps) for heads in qkv)
    yield own.vector("taps", {f"{module}.conv1d[{n}].weight": h for n, h in enumerate(taps)})
    yield own.vector("decay", {f"{module}.A_log": one_each, f"{module}.dt_bias": one_each})
    yield own.norm("value_norm", f"{module}.norm", Features(net.values.each))
    yield from own.linear("out", {f"{module}.out_proj": Axis.HIDDEN}, net.values)


def _attention(own: Describer, hybrid: Hybrid) -> Iterator[Parameter]:
    config, indexer = own.config, hybrid.indexer
    queries, keys = attention_heads(config)
    gated = replace(queries, each=2 * queries.each)  # Each query is followed by its gate.
    qkv = {"self_attn.q_proj": gated, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    yield from own.linear("qkv", qkv, Axis.HIDDEN, config.qkv_bias)
    index = {"self_attn.indexer.index_qk_proj": Features((indexer.heads + 1) * indexer.head_dim)}
    yield from own.linear("index", index, Axis.HIDDEN, delicate=True)
    for kind in "qk":
        yield own.norm(f"{kind}_norm", f"self_attn.{kind}_norm", Features(config.head_dim))
        module = f"self_attn.indexer.{kind}_layernorm"
        yield own.norm(f"index_{kind}_norm", module, Features(indexer.head_dim))
    yield from own.linear("out", {"self_attn.o_proj": Axis.HIDDEN}, queries, config.out_bias)


def _table_block(own: Describer, hybrid: Hybrid, tables: Tables) -> Iterator[Parameter]:
    streams = Features(hybrid.streams * own.config.hidden_size)
    if tables.is_fp8:
        yield own.vector("table_scale", {f"{TABLE_MODULE}.weight_scale": Features(1)})
    outputs = {"ple.key_proj": streams, "ple.value_proj": Features(own.config.hidden_size)}
    yield from own.linear("table_kv", outputs, Features(tables.heads * tables.width))
    for kind in ("key", "query", "conv"):
        yield own.norm(f"table_{kind}_norm", f"ple.norm_{kind}", streams)
    yield own.vector("table_taps", {"ple.conv1d.weight": Features(streams.count * tables.taps)})
