"""Serves a small Qwen4Exp whose n-gram table has 8 GB, from disk and from memory.

    .venv/bin/python benchmarks/tables.py FOLDER [--gigabytes N] [--rounds N]

It writes the checkpoints into FOLDER, unless they are there. That must be on a disk, and the
machine needs memory for the table twice. Cold means that the table was dropped from the page cache,
and warm that it is locked there.
"""

import argparse
import ctypes
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from servers import Server, serving
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding
from workloads import Workload, tokens_per_second

from orchestrator.planning.model import inspect_model
from workers.specs.tables import table_shards
from workers.tables.row_store import RowStore, Segment

HEADS, WIDTH, SHARDS = 16, 160, 128  # As in the released model.
MODULE = "model.layers.1.ple.ple_embedding"
CONFIG = {
    "vocab_size": 32_000,
    "hidden_size": 768,
    "num_hidden_layers": 4,
    "eos_token_id": 2,
    "num_attention_heads": 8,
    "head_dim": 64,
    "hc_lowrank": 96,
    "output_gate_type": "sigmoid",
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "num_experts": 16,
    "ple_layer_ids": [2],
    "ple_embed_dim": HEADS * WIDTH,
    "split_ngram_parts": SHARDS,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
WORKLOADS = {
    "1 client": Workload(1, 1, new_tokens=96),
    "8 clients": Workload(8, 8, new_tokens=48),
    "Prefill": Workload(1, 1, prompt_tokens=2048, new_tokens=1),
}


def write_checkpoint(folder: Path, table_bytes: float) -> None:
    small = transformers.Qwen4ExpTextConfig(**CONFIG, ngram_vocab_size_base=100)
    transformers.Qwen4ExpForCausalLM(small).bfloat16().save_pretrained(folder)
    weights = {
        k: v for k, v in load_file(folder / "model.safetensors").items() if "shard_" not in k
    }
    (folder / "model.safetensors").unlink()
    small.ngram_vocab_size_base = int(table_bytes / HEADS / WIDTH)
    small.save_pretrained(folder)
    with torch.device("meta"):
        table = Qwen4ExpTextNGramEmbedding(small, HEADS * WIDTH, 1)
    weights[f"{MODULE}.ngram_heads_vocab_sizes"] = torch.tensor(table.head_vocab_sizes)
    weights[f"{MODULE}.ngram_heads_offsets"] = torch.tensor(table.head_offsets)
    weights[f"{MODULE}.ngram_embedding.weight_scale"] = torch.tensor([0.02])
    save_file(weights, folder / "base.safetensors")
    homes = dict.fromkeys(weights, "base.safetensors")
    rows = torch.randn(table.ngram_embedding.num_embeddings // SHARDS, WIDTH)
    rows = rows.to(torch.float8_e4m3fn).view(torch.uint8)
    for number in range(SHARDS):
        name = f"{MODULE}.ngram_embedding.shard_{number}.weight"
        homes[name] = f"table-{number}.safetensors"
        save_file({name: rows.roll(number, 0).view(torch.float8_e4m3fn)}, folder / homes[name])
    os.sync()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def table_files(folder: Path) -> list[Path]:
    return list(folder.glob("table-*"))


def make_cold(folder: Path) -> None:
    for path in table_files(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def warm(folder: Path) -> Iterator[None]:
    """Pages that are merely read may be reclaimed long before memory is short, so lock them."""
    libc = ctypes.CDLL(None)
    maps = [np.memmap(path, np.uint8, "r") for path in table_files(folder)]
    for each in maps:
        if libc.mlock(ctypes.c_void_p(each.ctypes.data), ctypes.c_size_t(each.nbytes)):
            raise SystemExit("cannot lock the table in memory: raise `ulimit -l`")
    yield


def cached_megabytes(folder: Path) -> float:
    command = ["fincore", "--bytes", "--noheadings", "--output", "RES", *table_files(folder)]
    return sum(map(int, subprocess.check_output(command, timeout=600).split())) / 1e6


def peak_megabytes(server: Server) -> float:
    status = Path(f"/proc/{server.client.status().workers[0].pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def compare_lookups(folder: Path, rounds: int) -> None:
    """The rows of 512 tokens, by our store and by indexing NumPy's maps of the same files."""
    checkpoint = inspect_model(str(folder)).checkpoint
    assert checkpoint is not None
    shards = table_shards(checkpoint.tensors, 1).values()
    segments = [Segment(folder / shard.file, shard.offset, shard.shape[0]) for shard in shards]
    each = segments[0].rows

    def plain() -> Callable[[np.ndarray], np.ndarray]:
        maps = [np.memmap(path, np.uint8, "r", at, (rows, WIDTH)) for path, at, rows in segments]
        return lambda ids: np.vstack([m[ids[ids // each == n] % each] for n, m in enumerate(maps)])

    def ours() -> Callable[[np.ndarray], np.ndarray]:
        return RowStore(segments, WIDTH).read

    def compare(title: str, prepare: Callable[[], None]) -> None:
        times: list[list[float]] = [[], []]
        for _ in range(rounds):
            ids = np.sort(np.random.default_rng().integers(0, each * SHARDS, 512 * HEADS))
            found = []
            for taken, opener in zip(times, (ours, plain), strict=True):
                prepare()
                read, began = opener(), time.perf_counter()
                found.append(read(ids))
                taken.append((time.perf_counter() - began) / len(ids) * 1e6)
                del read  # A page that is mapped cannot be dropped.
            if not np.array_equal(*found):
                raise SystemExit("the two ways read different rows")
        print(f"A {title} row: {median(times[0]):.1f} µs, against {median(times[1]):.1f} µs")

    compare("cold", lambda: make_cold(folder))
    with warm(folder):
        compare("warm", lambda: None)


def rate(server: Server, load: Workload) -> float:
    return tokens_per_second(server.url, "model", load)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    large, small = args.folder / f"{args.gigabytes:g}", args.folder / "small"
    for folder, size in ((large, args.gigabytes * 1e9), (small, 1e6)):
        if not (folder / "model.safetensors.index.json").exists():
            write_checkpoint(folder, size)
    flags = ("--served-model-name", "model", "--max-num-seqs", "8", "--max-model-len", "4096")

    with serving(str(small), *flags) as base:
        for load in WORKLOADS.values():
            rate(base, load)
        base_peak = peak_megabytes(base)
    make_cold(large)
    with serving(str(large), *flags) as disk:
        print(f"Of the table, start-up read {cached_megabytes(large):.0f} MB")
        cold = {title: rate(disk, load) for title, load in WORKLOADS.items()}
        with serving(str(large), *flags, "--table-placement", "device") as memory, warm(large):
            print(f"Warm, the page cache has {cached_megabytes(large):.0f} MB of it")
            print("| Workload | In memory | Warm | Ratio | Cold |", "|---" * 5 + "|", sep="\n")
            for title, load in WORKLOADS.items():
                rounds = [(rate(memory, load), rate(disk, load)) for _ in range(args.rounds)]
                held, read = map(median, zip(*rounds, strict=True))
                ratio = median(b / a for a, b in rounds)
                print(f"| {title} | {held:,.0f} | {read:,.0f} | {ratio:.2f} | {cold[title]:,.0f} |")
            peaks = [base_peak, peak_megabytes(disk), peak_megabytes(memory)]
        print("The worker's peak MB with a tiny table, on disk, in memory:", *map(round, peaks))
    compare_lookups(large, args.rounds)


if __name__ == "__main__":
    main()
