"""Compares a server with transformers on torch, on small models with a large one's proportions.

    .venv/bin/python benchmarks/frontier.py [--models NAME ...] [--rounds N]
    .venv/bin/python benchmarks/frontier.py --window

The weights are random. The server is timed over HTTP, and transformers in this process, with all
clients' prompts in one batch. They take turns, so that drift in the machine's speed hits both
alike. The slower of torch's two dtypes is timed only once.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from servers import serving
from workloads import WARM_UP, Workload, fresh_prompt, tokens_per_second

_SHARED = {"vocab_size": 20_480, "max_position_embeddings": 16_384, "eos_token_id": 1}
# Qwen3.5-397B and DeepSeek-V3, with an eighth of each width and of the heads, and with four layers.
# A head's size, the number of experts and the routing are the published ones.
_QWEN = {"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 1}
_QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 8}
_QWEN |= {"num_experts": 512, "num_experts_per_tok": 10}
_QWEN |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
_DEEPSEEK = {"hidden_size": 896, "num_attention_heads": 16, "num_key_value_heads": 16}
_DEEPSEEK |= {"q_lora_rank": 192, "kv_lora_rank": 64, "first_k_dense_replace": 1}
_DEEPSEEK |= {"intermediate_size": 2304, "moe_intermediate_size": 256}
MODELS = {
    "qwen3.5-moe": ("qwen3_5_moe_text", _QWEN),
    "deepseek-v3": ("deepseek_v3", _DEEPSEEK),
    # Here attention has about five times its real share of the work.
    "deepseek-v3-whole-latent": ("deepseek_v3", _DEEPSEEK | {"kv_lora_rank": 512}),
}
# Gemma 4's five layers with a window of 1,024 to each one without, and its ratio of their caches.
_WINDOWED = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6}
_WINDOWED |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
_WINDOWED |= {"global_head_dim": 128, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
_WINDOWED |= {"sliding_window": 1024, "hidden_size_per_layer_input": 0}
LOADS = {
    "Decode, 1 client": Workload(1, 1, new_tokens=48),
    "Decode, 8 clients": Workload(8, 8, new_tokens=48),
    "Prefill, 1 client": Workload(1, 2, prompt_tokens=512, new_tokens=1),
    "Prefill, 8 clients": Workload(8, 8, prompt_tokens=512, new_tokens=1),
}


def write_model(folder: str, name: str, sizes: dict[str, Any]) -> int:
    config = transformers.AutoConfig.for_model(name, **_SHARED | {"num_hidden_layers": 4} | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return int(model.num_parameters())


@torch.inference_mode()
def torch_rate(model: Any, load: Workload) -> float:
    began = time.perf_counter()
    for _ in range(load.requests // load.clients):
        ids = torch.tensor([fresh_prompt(load.prompt_tokens) for _ in range(load.clients)])
        counts = {"min_new_tokens": load.new_tokens, "max_new_tokens": load.new_tokens}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **counts)
    return load.counted_tokens / (time.perf_counter() - began)


def compare(folder: str, name: str, rounds: int) -> None:
    print(f"\n{name}: {write_model(folder, *MODELS[name]) / 1e9:.2f}B parameters")
    dtypes = (torch.bfloat16, torch.float32)
    peers = [transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=d) for d in dtypes]
    print("| Workload | Sliceway | torch, bf16 | torch, float32 | Ratio to the better |")
    print("|---|---|---|---|---|")
    with serving(folder, "--served-model-name", name) as server:
        tokens_per_second(server.url, name, WARM_UP)
        for peer in peers:
            torch_rate(peer, WARM_UP)
        for title, load in LOADS.items():
            first = [torch_rate(peer, load) for peer in peers]
            better = first.index(max(first))
            ours = [tokens_per_second(server.url, name, load)]
            theirs = [first[better]]
            for _ in range(rounds - 1):
                theirs.append(torch_rate(peers[better], load))
                ours.append(tokens_per_second(server.url, name, load))
            first[better] = median(theirs)
            rates = " | ".join(f"{each:,.0f}" for each in (median(ours), *first))
            ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
            print(f"| {title} | {rates} | {ratio:.2f} |", flush=True)


def count_window_pages(folder: str) -> None:
    write_model(folder, "gemma4_text", _WINDOWED)
    with serving(folder, "--kv-cache-tokens", "16384") as server:
        stream = server.client.stream(fresh_prompt(8000), max_tokens=4000, ignore_eos=True)
        next(iter(stream))
        kv = server.client.status().kv
    whole = 8000 // kv.page_size
    print(f"At 8,000 tokens it holds {kv.used_pages} pages of {whole}: {kv.used_pages / whole:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--window", action="store_true", help="count a window model's pages instead"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.window:
            count_window_pages(folder)
        for name in () if args.window else args.models:
            compare(str(Path(folder, name)), name, args.rounds)


if __name__ == "__main__":
    main()
