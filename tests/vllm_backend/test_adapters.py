"""LoRA adapters and speculation on vLLM's models."""

import pytest

from tests.support.adapters import ATTENTION, KINDS, assert_batch_matches
from tests.support.eagle import write_eagle
from tests.support.local import LocalPipeline
from tests.support.plans import plan
from tests.support.spec_decode import speculating
from workers.errors import CheckpointError

ALL = {"target_modules": "all-linear"}


def test_three_adapters_and_the_base_model_share_a_batch(tiny, lora):
    """Gemma scales its embedding, and ties its head to it."""
    base = tiny("gemma2")
    pipeline = LocalPipeline(base, 2, 2, enable_lora=True)
    assert_batch_matches(pipeline, [lora(base, kind) for kind in KINDS])


@pytest.mark.parametrize(
    ("name", "stages", "width", "config"),
    [
        ("phi3", 3, 2, ALL),  # One module holds several of our matrices.
        ("gpt2", 1, 1, {"target_modules": ["c_attn", "c_proj", "c_fc", "wte", "lm_head"]}),
        ("gpt_neox", 1, 2, ALL),
        ("olmoe", 1, 1, {"target_modules": ATTENTION}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_names_and_shapes(tiny, lora, name, stages, width, config):
    pipeline = LocalPipeline(tiny(name), stages, width, enable_lora=True, **speculating())
    assert_batch_matches(pipeline, [lora(tiny(name), **config)])


def test_one_of_vllms_models_drafts_for_another(tiny):
    LocalPipeline(tiny("olmo2"), 2, **speculating(tiny("gemma2"))).assert_matches_reference()


def test_an_eagle_head_needs_one_of_our_own_models(tiny, tmp_path):
    with pytest.raises(CheckpointError, match="only Sliceway's own models"):
        plan(tiny("olmo2"), **speculating(write_eagle(tmp_path, tiny("olmo2"))))
