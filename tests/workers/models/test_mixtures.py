"""Mixtures of experts, against transformers."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from orchestrator.planning.estimates import bytes_read
from tests.support.checkpoints import MIXTURES, copy_of, edit_json, edit_tensors
from tests.support.local import FEW_SHAPES, LocalPipeline
from tests.support.plans import fingerprint, plan
from workers.errors import CheckpointError, LayoutError
from workers.loading.targets import host_targets

pytestmark = pytest.mark.usefixtures("quick_compiles")

EXPERT_PARALLEL = {"enable_expert_parallel": True}


@pytest.mark.parametrize(
    "layout", [{}, {"width": 2}, {"width": 4, **EXPERT_PARALLEL}], ids=["alone", "parts", "whole"]
)
@pytest.mark.parametrize("name", MIXTURES)
def test_float32_matches_at_two_stages(tiny, name, layout):
    LocalPipeline(tiny(name), stages=2, **layout).assert_matches_reference()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"), [("qwen3_moe", EXPERT_PARALLEL), ("granitemoe", {})], ids=str
)
def test_scanned_layers_find_their_experts_in_the_stack(tiny, name, flags):
    pipeline = LocalPipeline(tiny(name), width=2, kernels="jax", platform="tpu", **flags)
    assert pipeline.plans[0].layout.layer_groups(range(4))[0].repeats >= 3
    pipeline.assert_matches_reference()


def test_no_token_is_dropped_when_all_choose_the_same_experts(tiny, tmp_path):
    def lean(tensors):
        """Every input is positive in feature 0, and the first two experts prefer that."""
        tensors["model.embed_tokens.weight"][:, 0] = 30
        for name, tensor in tensors.items():
            if name.endswith("post_attention_layernorm.weight"):
                tensor[0] = 1
            if name.endswith("block_sparse_moe.gate.weight"):
                tensor[:2, 0] = 1

    folder = copy_of(tiny("mixtral"), tmp_path)
    edit_tensors(folder / "model.safetensors", lean)
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    logits = model(torch.arange(45)[None], output_router_logits=True).router_logits
    assert {int(n) for layer in logits for n in layer.topk(2).indices.unique()} == {0, 1}
    LocalPipeline(folder, width=2, **EXPERT_PARALLEL).assert_matches_reference()


@pytest.mark.slow
def test_qwen_gates_are_normalized_on_request(tiny):
    folder = tiny("qwen3_moe", norm_topk_prob=True, decoder_sparse_step=2, mlp_only_layers=[])
    LocalPipeline(folder, kernels="jax", **FEW_SHAPES).assert_matches_reference()


@pytest.mark.parametrize("name", MIXTURES)
def test_stacked_experts_and_every_layout_have_one_fingerprint(tiny, tmp_path, name):
    model = AutoModelForCausalLM.from_pretrained(tiny(name))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any("gate_up_proj" in key for key in load_file(tmp_path / "model.safetensors"))
    layouts = [plan(tmp_path, width=3), plan(tiny(name), 2, 3, **EXPERT_PARALLEL)]
    assert {fingerprint(plans) for plans in layouts} == {fingerprint(plan(tiny(name)))}


def test_a_host_reads_only_its_experts(tiny):
    (stage,) = plan(tiny("qwen3_moe"), width=4, **EXPERT_PARALLEL)
    targets = host_targets(stage.layout, stage.layers, ranks=[2, 3])
    names = [target.tensor.name for target in targets]
    assert {name.split(".")[5] for name in names if ".experts." in name} == {"4", "5", "6", "7"}
    assert bytes_read(stage, 1, 2) == 4 * sum(target.region.size for target in targets)


def test_what_cannot_work_is_named(tiny, tmp_path):
    with pytest.raises(LayoutError, match="LlamaForCausalLM has no experts"):
        plan(tiny("llama"), **EXPERT_PARALLEL)
    with pytest.raises(LayoutError, match="4 is more than the model's 3 experts"):
        plan(tiny("mixtral", num_local_experts=3), width=4, **EXPERT_PARALLEL)

    folder = copy_of(tiny("mixtral"), tmp_path)
    lost = "model.layers.2.block_sparse_moe.experts.4.w3.weight"
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.pop(lost))
    with pytest.raises(CheckpointError, match=f"missing tensors: {lost}$"):
        plan(folder)
    edit_json(folder / "config.json", num_experts_per_tok=6)
    with pytest.raises(CheckpointError, match="cannot go to 6 of 5 experts"):
        plan(folder)
