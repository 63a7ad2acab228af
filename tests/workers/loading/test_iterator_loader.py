"""Weights from an iterator must give what the files give."""

import random
import shutil

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.fp8 import write_fp8
from tests.support.plans import mesh_of, plan
from workers.errors import CheckpointError
from workers.loading import targets
from workers.loading.loader import load_stage

NORM = "model.norm.weight"


def loaded(plans):
    """Each stage's arrays, as bytes, and its report."""
    results = (load_stage(each, mesh_of(each)) for each in plans)
    return [({k: np.asarray(a).tobytes() for k, a in w.items()}, report) for w, report in results]


def config_only(folder, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(folder / "config.json", tmp_path / "bare")
    return tmp_path / "bare"


def as_numpy(tensor):
    return tensor.float().numpy().astype(ml_dtypes.bfloat16)


def reusing_one_buffer(pairs):
    buffer = torch.empty(1 << 16, dtype=torch.bfloat16)
    for name, tensor in pairs:
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)
        buffer.fill_(7)


KINDS = {
    "numpy": lambda pairs: [(name, as_numpy(tensor)) for name, tensor in pairs],
    "jax": lambda pairs: {name: jnp.asarray(as_numpy(tensor)) for name, tensor in pairs},
    "strided torch": lambda pairs: [
        (n, t.transpose(0, -1).contiguous().transpose(0, -1).requires_grad_()) for n, t in pairs
    ],
    "one buffer": reusing_one_buffer,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("flags", [{}, {"platform": "tpu", "quantization": "int8"}], ids=str)
def test_any_order_gives_the_arrays_and_digests_of_the_files(tiny, tmp_path, kind, flags):
    folder = tiny("granitemoe", stored=torch.bfloat16)
    pairs, rng = list(load_file(folder / "model.safetensors").items()), random.Random(0)

    def factory():
        return KINDS[kind](rng.sample(pairs, len(pairs)))  # Another order for each stage.

    bare = config_only(folder, tmp_path)
    assert loaded(plan(bare, 2, 2, factory=factory, **flags)) == loaded(plan(folder, 2, 2, **flags))


@pytest.mark.parametrize("name", ["qwen2", "mixtral", "qwen3_moe", "granitemoe"])
def test_a_state_dict_gives_what_its_saved_files_do(tiny, tmp_path, name):
    """It has both tensors of a tied pair, and has experts stacked under other names."""
    factory = AutoModelForCausalLM.from_pretrained(tiny(name)).state_dict
    bare = config_only(tiny(name), tmp_path)
    assert loaded(plan(bare, 2, factory=factory)) == loaded(plan(tiny(name), 2))


def test_fp8_scales_may_come_before_or_after_their_weights(tiny, tmp_path):
    narrow, _ = write_fp8(tiny("qwen3_moe"), tmp_path, "small blocks")
    pairs = list(load_file(narrow / "model.safetensors").items())
    random.Random(0).shuffle(pairs)
    flags = {"width": 2, "dtype": "float32"}
    found = loaded(plan(config_only(narrow, tmp_path), factory=lambda: pairs, **flags))
    assert found == loaded(plan(narrow, **flags))


@pytest.mark.parametrize("flags", [{}, {"platform": "tpu", "quantization": "fp8"}], ids=str)
def test_thin_strips_give_the_same_arrays(tiny, monkeypatch, flags):
    plans = plan(tiny("qwen2"), width=3, **flags)
    whole = loaded(plans)
    monkeypatch.setattr(targets, "_STRIP_ELEMENTS", 1)
    assert loaded(plans) == whole


def test_a_factory_can_skip_what_the_host_does_not_need(tiny):
    tensors, given = load_file(tiny("granitemoe") / "model.safetensors"), []

    def factory(wanted):
        given.append([name for name in tensors if wanted(name)])
        return ((name, tensors[name]) for name in given[-1])

    assert loaded(plan(tiny("granitemoe"), 4, factory=factory)) == loaded(
        plan(tiny("granitemoe"), 4)
    )
    assert given[1] == [name for name in tensors if name.startswith("model.layers.1.")]


@pytest.mark.parametrize("name", ["qwen3", "granitemoe"])
def test_the_runai_streamer_gives_the_same(tiny, monkeypatch, name):
    monkeypatch.setenv("RUNAI_STREAMER_MEMORY_LIMIT", "300000")  # So that it reuses its buffer.
    folder = tiny(name, shard_size="200KB")
    plans = plan(folder, 2, load_format="runai_streamer")
    assert plans[0].factory is not None
    assert loaded(plans) == loaded(plan(folder, 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != NORM}, f"ended without {NORM}$"),
        (lambda t: [*t.items(), (NORM, t[NORM])], f"gave {NORM} twice"),
        (lambda t: t | {"model.extra": t[NORM]}, "gave model.extra, which is no tensor of this"),
        (lambda t: t | {NORM: t[NORM][1:]}, rf"{NORM} is \[71\], not \[72\]"),
        (lambda t: t | {NORM: np.ones(72)}, f"{NORM} is float64, not BF16 or F16 or F32"),
        (lambda t: t | {NORM: [1.0] * 72}, r"pairs, not \(str, list\)"),
        (lambda t: list(t), r"pairs, not \(str\)"),
        (lambda t: None, "must return an iterable, not NoneType"),
    ],
)
def test_faults_are_named(tiny, change, message):
    tensors = load_file(tiny("llama") / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        loaded(plan(tiny("llama"), factory=lambda: change(tensors)))
