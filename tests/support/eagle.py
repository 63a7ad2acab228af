"""Random EAGLE-3 heads, in the two forms in which such heads are published."""

import json

import torch
from safetensors.torch import save_file


def write_eagle(
    folder,
    target,
    speculators=False,
    draft_vocab=None,
    embedding=False,
    qkv_bias=False,
    of_its_layer=(),
    **options,
):
    base = json.loads((target / "config.json").read_text())
    hidden, vocab, heads, kv_heads, size, mlp = (
        base["hidden_size"],
        base["vocab_size"],
        6,
        2,
        12,
        89,
    )
    layer = {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": size,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e4,
        **dict(of_its_layer),
    }
    own = {"draft_vocab_size": draft_vocab or vocab, **options}
    config = {"architectures": ["LlamaForCausalLMEagle3"], **layer, **own}
    if speculators:
        config = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
        config |= {"transformer_layer_config": layer, **own}

    of_layer = {
        "self_attn.q_proj": (heads * size, 2 * hidden),
        "self_attn.k_proj": (kv_heads * size, 2 * hidden),
        "self_attn.v_proj": (kv_heads * size, 2 * hidden),
        "self_attn.o_proj": (hidden, heads * size),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
        "hidden_norm": (hidden,),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    prefix = "layers.0" if speculators else "midlayer"
    shapes = {f"{prefix}.{name}": shape for name, shape in of_layer.items()}
    shapes |= {"fc": (hidden, 3 * hidden), "norm": (hidden,)}
    shapes |= {"lm_head": (draft_vocab or vocab, hidden)}
    shapes |= {"embed_tokens": (vocab, hidden)} if embedding else {}
    shapes |= {"input_norm": (3 * hidden,)} if options.get("norm_before_fc") else {}
    torch.manual_seed(1)
    tensors = {
        f"{name}.weight": 0.12 * torch.randn(shape) if shape[1:] else 1 + 0.3 * torch.randn(shape)
        for name, shape in shapes.items()
    }
    for name in ("q_proj", "k_proj", "v_proj") if qkv_bias else ():
        module = f"{prefix}.self_attn.{name}"
        tensors[f"{module}.bias"] = 0.3 * torch.randn(shapes[module][0])
    if draft_vocab:
        # Half keep their ids. They get the target's noise, so a hot draft of one is often right.
        same = draft_vocab // 2
        moved = same + torch.randperm(vocab - same)[: draft_vocab - same].sort().values
        kept = torch.cat([torch.arange(same), moved])
        tensors["d2t"] = kept - torch.arange(draft_vocab)
        tensors["t2d"] = torch.isin(torch.arange(vocab), kept)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder
