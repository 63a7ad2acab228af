"""Damaged and unusual checkpoints. Inspecting one is all that happens before hosts are placed."""

import json

import pytest
import torch

from orchestrator.planning.model import inspect_model
from tests.support import plans
from tests.support.checkpoints import copy_of, edit_json, edit_tensors
from workers.errors import CheckpointError

INDEX = "model.safetensors.index.json"
NORM = "model.layers.0.input_layernorm.weight"


@pytest.fixture
def single(tiny, tmp_path):
    return copy_of(tiny("qwen3"), tmp_path)


@pytest.fixture
def sharded(tiny, tmp_path):
    return copy_of(tiny("qwen3", shard_size="200KB"), tmp_path)


def homes(folder):
    return json.loads((folder / INDEX).read_text())["weight_map"]


def refused(folder, message):
    with pytest.raises(CheckpointError, match=message):
        inspect_model(str(folder))


def assert_same_weights(folder, tiny):
    assert plans.fingerprint(plans.plan(folder)) == plans.fingerprint(plans.plan(tiny("qwen3")))


def test_the_index_wins_over_stale_copies(sharded, tiny):
    name = "model.layers.2.input_layernorm.weight"
    others = set(homes(sharded).values()) - {homes(sharded)[name]}
    assert min(others) < homes(sharded)[name] < max(others)
    for shard in others:
        edit_tensors(sharded / shard, lambda tensors: tensors.update({name: torch.zeros(72)}))
    assert_same_weights(sharded, tiny)


def test_a_missing_shard_is_named(sharded):
    shard = homes(sharded)[NORM]
    (sharded / shard).unlink()
    refused(sharded, f"missing: {shard}")


def test_a_tensor_missing_from_its_shard_is_named(sharded):
    edit_tensors(sharded / homes(sharded)[NORM], lambda tensors: tensors.pop(NORM))
    refused(sharded, f"puts {NORM} in .* missing")


def test_rotary_buffers_are_skipped(single, tiny):
    buffers = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(20, dtype=torch.float64),
        "model.rotary_emb.inv_freq": torch.ones(20),
    }
    edit_tensors(single / "model.safetensors", lambda tensors: tensors.update(buffers))
    assert_same_weights(single, tiny)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (NORM, None, "missing tensors: {}"),
        ("lm_head.weight", None, "missing tensors: {}"),
        ("model.layers.1.self_attn.q_proj.bias", torch.ones(240), "unexpected tensors: {}"),
        ("model.layers.4.mlp.up_proj.weight", torch.ones(101, 72), "unexpected tensors: {}"),
        (NORM, torch.ones(71), r"{} is \[71\], not \[72\]"),
        (NORM, torch.ones(72, dtype=torch.int8), "{} is I8"),
    ],
)
def test_tensors_that_contradict_the_config_are_named(single, name, tensor, message):
    edit_tensors(
        single / "model.safetensors",
        lambda tensors: tensors.pop(name) if tensor is None else tensors.update({name: tensor}),
    )
    refused(single, message.format(name))


@pytest.mark.parametrize("kind", ["single", "sharded"])
def test_a_consolidated_file_is_never_opened(kind, request, tiny):
    folder = request.getfixturevalue(kind)
    # A regular file of which every read fails.
    (folder / "consolidated.safetensors").symlink_to("/proc/self/mem")
    assert_same_weights(folder, tiny)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_an_lfs_pointer_is_called_that(single, file):
    (single / file).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    refused(single, f"{file} is a Git LFS pointer.*git lfs pull")


def test_a_cut_off_shard_gets_both_sizes(sharded):
    path = sharded / homes(sharded)[NORM]
    data = path.read_bytes()
    path.write_bytes(data[:-1000])
    refused(
        sharded, f"{path.name} is cut off: expected {len(data)} bytes, found {len(data) - 1000}"
    )
    for size in (100, 0):
        path.write_bytes(data[:size])
        refused(sharded, f"{path.name} is cut off: expected at least .* found {size}")


def test_other_files_in_place_of_weights(single):
    path = single / "model.safetensors"
    path.write_text("<html>Sign in to continue</html>")
    refused(single, "is not a safetensors file")
    path.write_bytes((12).to_bytes(8, "little") + b'{"a": [1,2]}')
    refused(single, "damaged header")
    path.rename(single / "pytorch_model.bin")
    refused(single, "pytorch_model.bin is a pickle")


def test_bad_configs_and_paths(single):
    edit_json(single / "generation_config.json", eos_token_id="two")
    refused(single, "generation_config.json.*eos_token_id")
    (single / "config.json").write_text("{")
    refused(single, "config.json is not valid JSON")
    refused(single / "config.json", "is a file")
    refused(single / "absent", "does not exist")
    (single / "config.json").unlink()
    refused(single, "has no config.json")


def test_a_config_saved_on_windows_is_read(single):
    expected = inspect_model(str(single)).config
    path = single / "config.json"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert inspect_model(str(single)).config == expected
