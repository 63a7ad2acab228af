"""Kernels for a made-up model, to call directly."""

from workers.kernels.choice import choose_kernels
from workers.specs.architectures import translate_config
from workers.specs.layout import Layout

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA_3_70B = LLAMA | {
    "vocab_size": 128_256,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000.0,
    "torch_dtype": "bfloat16",
}
LLAMA_3_8B = LLAMA_3_70B | {"hidden_size": 4096, "intermediate_size": 14_336}
LLAMA_3_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_3_405B = LLAMA_3_70B | {"hidden_size": 16_384, "intermediate_size": 53_248}
LLAMA_3_405B |= {"num_hidden_layers": 126, "num_attention_heads": 128}


def kernels_for(choice, dtype="float32", **config):
    """`choice` is an instruction set, "jax" or "tpu"."""
    style = {"jax": "plain", "tpu": "tpu"}.get(choice, "native")
    layout = Layout(translate_config(LLAMA | config), dtype, 1, style)
    return choose_kernels(layout, "auto" if choice == "tpu" else choice)
