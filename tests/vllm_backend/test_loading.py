"""Our loader's features, for models that vLLM describes."""

import random
import shutil

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from orchestrator.planning.estimates import bytes_read
from orchestrator.scheduling.request import Request
from tests.support.checkpoints import copy_of, edit_tensors
from tests.support.fp8 import is_projection, write_fp8
from tests.support.local import LocalPipeline
from tests.support.plans import fingerprint, mesh_of, plan
from tests.support.range_server import RangeServer
from tests.workers.loading.test_iterator_loader import config_only, loaded
from tests.workers.models.test_quantized import with_rounded_weights
from workers.errors import CheckpointError
from workers.loading.loader import load_stage
from workers.messages.steps import Sampling
from workers.specs.quantization import Scheme


def test_the_fingerprint_is_the_same_for_every_layout(tiny):
    ours = fingerprint(plan(tiny("qwen2")))
    assert fingerprint(plan(tiny("qwen2"), 2, 2, model_impl="vllm")) == ours
    for name in ("gpt2", "qwen2_moe"):
        assert fingerprint(plan(tiny(name), 3, 3)) == fingerprint(plan(tiny(name)))


def test_a_stage_builds_and_reads_only_its_own_layers(tiny):
    pipeline = LocalPipeline(tiny("phi3"), stages=4)
    for number, (stage, runner) in enumerate(zip(pipeline.plans, pipeline.runners, strict=True)):
        weights, report = load_stage(stage, mesh_of(stage))
        built = dict(runner.programs.network._built.model.named_parameters())
        for names in (built, [piece.tensor for piece in report.pieces]):
            assert {name.split(".")[2] for name in names if ".layers." in name} == {str(number)}
        assert report.bytes_read == bytes_read(stage, 0, 1)
        assert sum(a.nbytes for a in weights.values()) == stage.layout.weight_bytes(stage.layers)


@pytest.mark.parametrize("name", ["phi3", "gpt2"])
def test_fused_and_transposed_tensors_load_alike_from_every_source(tiny, name):
    folder = tiny(name)
    pairs = list(load_file(folder / "model.safetensors").items())
    random.Random(0).shuffle(pairs)
    expected = loaded(plan(folder, 2, 2))
    assert loaded(plan(folder, 2, 2, factory=lambda: pairs)) == expected
    with RangeServer(folder) as server:
        for (arrays, report), own in zip(loaded(plan(server.url, 2, 2)), expected, strict=True):
            assert (arrays, report.pieces) == (own[0], own[1].pieces)


def test_a_state_dict_needs_only_the_config(tiny, tmp_path):
    factory = AutoModelForCausalLM.from_pretrained(tiny("qwen2_moe")).state_dict
    found = loaded(plan(config_only(tiny("qwen2_moe"), tmp_path), factory=factory))
    assert found[0][0] == loaded(plan(tiny("qwen2_moe")))[0][0]


def test_dummy_weights_give_one_model_in_any_layout(tiny, tmp_path):
    shutil.copy(tiny("gemma2") / "config.json", tmp_path)
    one, many = (
        LocalPipeline(tmp_path, *layout, load_format="dummy").run([Request([5, 6], Sampling(), 8)])
        for layout in ((1, 1), (2, 2))
    )
    assert one == many
    assert len(one[0].token_ids) == 8


def test_int8_gives_the_model_with_rounded_weights(tiny, tmp_path):
    folder = tiny("olmoe")
    twin = with_rounded_weights(folder, tmp_path, lambda n: is_projection(n) and Scheme("int8"))
    LocalPipeline(folder, width=2, quantization="int8").assert_matches_reference(twin)


def test_the_scales_of_a_fused_fp8_tensor_are_cut_with_it(tiny, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96}
    narrow, wide = write_fp8(tiny("phi3", **sizes), tmp_path, "small blocks")
    LocalPipeline(narrow, width=2, dtype="float32").assert_matches_reference(wide)
    narrow, _ = write_fp8(tiny("phi3"), tmp_path / "odd", "small blocks")
    with pytest.raises(CheckpointError, match="cut through its blocks of fp8"):
        plan(narrow)


def test_faults_of_a_checkpoint_are_named(tiny, tmp_path):
    folder, lost = copy_of(tiny("gemma2"), tmp_path), "model.layers.1.self_attn.k_proj.weight"
    edit_tensors(folder / "model.safetensors", lambda t: t.update(extra=t.pop(lost)))
    with pytest.raises(CheckpointError, match=r"Gemma2ForCausalLM: .*'extra'"):
        plan(folder)
    edit_tensors(folder / "model.safetensors", lambda t: t.pop("extra"))
    with pytest.raises(CheckpointError, match=r"lacks tensors for .*layers.1.self_attn.qkv_proj"):
        plan(folder)


def test_a_stored_head_is_ignored_only_if_it_is_tied(tiny, tmp_path):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    folder = copy_of(tiny("gemma2"), tmp_path)
    edit_tensors(folder / "model.safetensors", add_head)
    assert fingerprint(plan(folder, 2)) == fingerprint(plan(tiny("gemma2")))
    with pytest.raises(CheckpointError, match=r"CohereForCausalLM would ignore lm_head\.weight"):
        plan(tiny("cohere", tie_word_embeddings=False))
