"""How far a host's peak memory rises above the placed weights while it loads a 4 GB checkpoint.

    .venv/bin/python benchmarks/load_memory.py [--url URL_OF_FOLDER] FOLDER

It writes a shallow and a deep checkpoint into FOLDER, and loads each in several ways, every time in
a new process. With --url, at which a server with ranges offers FOLDER, it streams them too.
"""

import argparse
import json
import math
import multiprocessing
import random
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from orchestrator.config.settings import Settings
from orchestrator.planning.model import inspect_model
from orchestrator.planning.planner import make_plan
from workers.messages.startup import HostFacts
from workers.specs.architectures import translate_config
from workers.specs.layout import stage_tensors

LLAMA = {"architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16", "head_dim": 128}
LLAMA |= {"num_attention_heads": 16, "num_key_value_heads": 4}
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
SHAPES = {"5 layers": (5, 4096, 14_336, 128_256), "112 layers": (112, 1024, 4096, 32_000)}
WAYS: dict[str, dict[str, Any]] = {
    "Files": {},
    "Files, int8": {"quantization": "int8"},
    "Shuffled iterator": {},
    "Run:ai streamer": {"load_format": "runai_streamer"},
}


def shapes_of(folder: Path) -> dict[str, tuple[int, ...]]:
    config = translate_config(json.loads((folder / "config.json").read_text()))
    return {t.name: t.shape for t in stage_tensors(config, range(config.num_layers))}


def tensors(folder: Path) -> Iterator[tuple[str, Any]]:
    shapes = list(shapes_of(folder).items())
    random.Random(0).shuffle(shapes)
    return ((name, np.full(shape, 0.01, ml_dtypes.bfloat16)) for name, shape in shapes)


def write(folder: Path, sizes: tuple[int, ...]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(LLAMA | dict(zip(SIZES, sizes, strict=True))))
    if not (folder / "model.safetensors").exists():
        save_file(dict(tensors(folder)), folder / "model.safetensors")


def memory(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def excess(model: str, way: str) -> int:
    import jax

    from workers.loading.device_arrays import stage_mesh
    from workers.loading.loader import load_stage

    if way == "Run:ai streamer":
        import runai_model_streamer  # noqa: F401  (it brings torch, whose code is no part of a load)

    settings, mesh = Settings(**WAYS.get(way, {})), stage_mesh(jax.devices("cpu")[:1])
    factory = (lambda: tensors(Path(model))) if way == "Shuffled iterator" else None
    host = HostFacts(0, "cpu", 64 << 30, has_native_kernels=True)
    (plan,) = make_plan(inspect_model(model, settings, factory), settings, "cpu", [[host]])
    before = memory("VmRSS")
    weights, _ = load_stage(plan, mesh)
    return memory("VmHWM") - before - sum(array.nbytes for array in weights.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--url")
    args = parser.parse_args()
    ways = [*WAYS, *["Streamed"] * bool(args.url)]
    print("| MB | Checkpoint | Largest tensor |", " | ".join(ways), "|")
    print("|---" * (3 + len(ways)) + "|")
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        for name, sizes in SHAPES.items():
            folder = args.folder / name.replace(" ", "-")
            pool.submit(write, folder, sizes).result()
            stored = [2 * math.prod(shape) for shape in shapes_of(folder).values()]
            cells = [sum(stored), max(stored)]
            for way in ways:
                model = f"{args.url}/{folder.name}" if way == "Streamed" else str(folder)
                cells.append(pool.submit(excess, model, way).result())
            print(
                f"| {name} |", " | ".join(f"{cell / 1e6:,.0f}" for cell in cells), "|", flush=True
            )


if __name__ == "__main__":
    main()
