"""LoRA adapters against PEFT."""

import pytest

from orchestrator.scheduling.request import Request
from tests.support import reference
from tests.support.adapters import ATTENTION, KINDS, assert_batch_matches
from tests.support.local import FEW_SHAPES, LocalPipeline
from workers.messages.steps import Sampling

pytestmark = pytest.mark.usefixtures("quick_compiles")

LORA = {"enable_lora": True}


@pytest.mark.parametrize(
    ("name", "stages", "width", "flags"),
    [
        ("llama", 1, 1, {}),
        ("qwen2", 1, 1, {"max_lora_rank": 40}),  # One table for both ends.
        ("qwen2", 2, 1, {"max_loras": 2, "max_cpu_loras": 2}),
        ("qwen3", 3, 1, {}),
        ("llama", 1, 2, {}),
        ("mistral", 2, 2, {}),  # More devices than KV heads.
        ("qwen2", 1, 2, {"platform": "tpu", "kernels": "jax", "max_num_seqs": 4}),
    ],
    ids=str,
)
def test_three_adapters_and_the_base_model_share_a_batch(tiny, lora, name, stages, width, flags):
    pipeline = LocalPipeline(tiny(name), stages, width, **LORA, **flags)
    assert_batch_matches(pipeline, [lora(tiny(name), kind) for kind in KINDS])


def test_plain_jax_matches_on_a_mixture_of_experts(tiny, lora):
    base = tiny("granitemoe")
    pipeline = LocalPipeline(base, kernels="jax", **LORA, **FEW_SHAPES)
    assert_batch_matches(pipeline, [lora(base, target_modules=[*ATTENTION, "embed_tokens"])])


@pytest.fixture(scope="module")
def narrow(tiny):
    return LocalPipeline(tiny(), dtype="bfloat16", max_loras=2, **LORA)


def request(adapter, length=40):
    (prompt,) = reference.prompts([length])
    return Request(prompt, Sampling(1.0, seed=3, logprobs=2), 8, adapter=adapter)


def test_in_bfloat16_neither_the_batch_nor_the_slots_change_a_bit(tiny, lora, narrow):
    adapters = [None, *(narrow.adapter(lora(tiny(), kind)) for kind in KINDS)]
    together = narrow.run([request(adapter) for adapter in adapters])
    for adapter, expected in zip(adapters, together, strict=True):
        narrow.restart()
        assert narrow.run([request(adapter)]) == [expected]
    assert LocalPipeline(tiny(), dtype="bfloat16").run([request(None)]) == together[:1]


def test_prefixes_are_shared_by_an_adapters_content(tiny, lora, narrow):
    narrow.restart()
    folders = [lora(tiny(), "patterned"), lora(tiny(), "patterned", seed=1)]
    requests = [request(f and narrow.adapter(f)) for f in (None, *folders, folders[0], None)]
    for each in requests:
        narrow.run([each])
    assert [each.num_cached_tokens for each in requests] == [0, 0, 0, 32, 32]
