"""Mixtures of experts, against transformers."""

import pytest

from tests.support.checkpoints import MIXTURES
from tests.support.local import LocalPipeline


@pytest.mark.parametrize("name", MIXTURES)
def test_plain(tiny, name):
    LocalPipeline(
        tiny(name),
        2,
        2,
        kernels="jax",
        enable_expert_parallel=True,
        max_num_seqs=2,
        max_num_batched_tokens=8,
    ).assert_matches_reference()


@pytest.mark.parametrize("name", MIXTURES)
def test_tpu(tiny, name):
    LocalPipeline(tiny(name), 1, 2, kernels="jax", platform="tpu").assert_matches_reference()
