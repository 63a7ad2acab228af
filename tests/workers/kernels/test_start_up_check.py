"""The check that a host runs before it serves must notice a fault in any kernel that it uses."""

import re
from dataclasses import replace

import pytest

from tests.support.kernels import kernels_for, with_config
from workers.errors import ServingError
from workers.kernels.cpu import CpuKernels
from workers.runtime.kernel_check import check_kernels
from workers.specs.config import Experts
from workers.specs.quantization import FP8, Quantization, Rule, Scheme

EXPERTS = Experts(6, 2, 32, False, frozenset({0}))
RULES = (Rule(".*experts.*", Scheme(FP8, tile=16)), Rule(".*", Scheme("int8", activations=True)))


class Faulty(CpuKernels):
    def rotate(self, qkv, cos, sin, rows):
        return super().rotate(qkv, cos, -sin, rows)

    def matmul(self, x, weight, features, rows):
        if weight.scheme:
            weight = replace(weight, scales=weight.scales * 0 + weight.scales[0, 0])
        return super().matmul(x, weight, features, rows)

    def grouped_matmul(self, x, weight, features, routes, base):
        return super().grouped_matmul(x, weight, features, routes, base * 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_passes_sound_kernels_and_names_the_broken_ones_that_the_model_uses(dtype):
    sound, broken = kernels_for("portable", dtype), {"rotary"}
    if dtype == "bfloat16":
        sound = kernels_for("portable", dtype, "fp8", tie_word_embeddings=True)
        sound = with_config(sound, experts=EXPERTS, quantization=Quantization(rules=RULES))
        broken |= {"int8 matmul", f"{FP8} experts"}
    check_kernels(sound, 16)
    with pytest.raises(ServingError) as refusal:
        check_kernels(Faulty(sound.layout, "portable"), 16)
    assert set(re.findall(r"the ([\w ]+) kernel of", str(refusal.value))) == broken
