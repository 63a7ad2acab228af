"""Speculation changes how many steps an output takes, and nothing else."""

from dataclasses import replace

import pytest

from orchestrator.config.settings import Settings, UsageError
from orchestrator.planning.model import inspect_model
from orchestrator.scheduling.request import Request
from tests.support import reference
from tests.support.checkpoints import copy_of, edit_json, edit_tensors
from tests.support.eagle import write_eagle
from tests.support.local import LocalPipeline
from tests.support.plans import fingerprint, plan
from tests.support.spec_decode import assert_same_as_without, speculating
from workers.errors import CheckpointError
from workers.messages.steps import Sampling

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture(scope="module")
def drafts(tiny, tmp_path_factory):
    eagle = write_eagle(tmp_path_factory.mktemp("eagle"), tiny(), draft_vocab=200)
    return {"ngram": None, "draft_model": tiny("qwen2", num_attention_heads=2), "eagle3": eagle}


@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3"])
def test_the_same_tokens_with_and_without(tiny, drafts, method, stages):
    assert_same_as_without(LocalPipeline(tiny(), stages, **speculating(drafts[method])))


def test_together_with_an_adapter(tiny, lora):
    pipeline = LocalPipeline(tiny(), 2, enable_lora=True, **speculating(tiny()))
    assert_same_as_without(pipeline, pipeline.adapter(lora(tiny(), "everything")))


@pytest.mark.parametrize(("method", "width"), [("draft_model", 4), ("eagle3", 2)])
def test_a_draft_on_a_wide_stage(tiny, drafts, method, width):
    """The draft model has fewer heads than there are devices."""
    LocalPipeline(tiny(), 1, width, **speculating(drafts[method])).assert_matches_reference()


@pytest.fixture(scope="module")
def twins(tiny):
    """A model that drafts for itself is always right, unless its pages are wrong."""
    return LocalPipeline(tiny(), 2, **speculating(tiny(), disable_by_batch_size=1))


def assert_always_right(answer):
    assert 0 < answer.num_drafted == len(answer.token_ids) - answer.steps


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_draft_draws_with_the_targets_noise(twins, temperature):
    twins.restart()
    (answer,) = twins.run([Request(reference.prompts()[2], Sampling(temperature, seed=9), 41)])
    assert_always_right(answer)
    assert answer.steps == 11


def test_a_draft_catches_up_after_a_full_batch_and_leaves_whole_pages(twins):
    twins.restart()
    prompts = reference.prompts([3, 5, 7, 9, 11, 13])
    *others, last = twins.run(
        [Request(p, Sampling(), 70 if p is prompts[-1] else 25) for p in prompts]
    )
    assert last.steps > 30  # It went without draft tokens while the others ran.
    assert_always_right(last)
    again = Request([*prompts[2], *others[2].token_ids, 9], Sampling(), 20)
    assert_always_right(twins.run([again])[0])
    assert again.num_cached_tokens == 16


def test_preemption(twins):
    twins.restart(replace(twins.plans[0].limits, num_pages=5, max_model_len=80))
    prompts = reference.prompts([20, 30])
    answers = twins.run([Request(prompt, Sampling(), 50) for prompt in prompts])
    assert twins.scheduler.preemptions
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.token_ids == reference.greedy(twins.folder, prompt, 50)
        assert_always_right(answer)


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_a_draft_is_planned_but_is_no_part_of_the_models_identity(tiny, drafts, method):
    flags = speculating(drafts[method])
    plain, both = plan(tiny(), 2), plan(tiny(), 2, **flags)
    assert [stage.draft is not None for stage in both] == [False, True]
    assert len(both[1].layers) < len(plain[1].layers)
    assert fingerprint(both) == fingerprint(plain)
    digests = {inspect_model(str(tiny()), Settings(**own)).config_digest for own in (flags, {})}
    assert len(digests) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ngram", "not JSON"),
        ('{"method": "ngram"}', "num_speculative_tokens"),
        ('{"num_speculative_tokens": 2}', '"method": "ngram"'),
        ('{"method": "medusa", "num_speculative_tokens": 2}', "medusa.*The methods are"),
        ('{"method": "eagle3", "num_speculative_tokens": 2}', 'needs a "model"'),
        ('{"model": "x", "num_speculative_tokens": 2, "revision": "a"}', "revision.*The keys are"),
        ('{"method": "ngram", "num_speculative_tokens": 0}', ">= 1"),
    ],
)
def test_bad_settings(text, message):
    with pytest.raises(UsageError, match=f"--speculative-config: .*{message}"):
        Settings(speculative_config=text)


def test_drafts_that_do_not_fit_the_model(tiny, drafts, tmp_path):
    def refused(message, draft, target=None, **keys):
        with pytest.raises(CheckpointError, match=f"the draft {draft}: .*{message}"):
            plan(target or tiny(), **speculating(draft, **keys))

    refused("share a tokenizer", tiny(vocab_size=300))
    refused("is an EAGLE-3 head", drafts["eagle3"], method="draft_model")
    refused("for a model of width 72", drafts["eagle3"], tiny(hidden_size=48))
    head = copy_of(drafts["eagle3"], tmp_path)
    edit_tensors(head / "model.safetensors", lambda tensors: tensors.pop("d2t"))
    refused("missing tensors: d2t", head)
    edit_json(head / "config.json", eagle_aux_hidden_state_layer_ids=[1, 2, 9])
    refused(r"reads the layers \[1, 2, 9\], and the model has 4", head)
