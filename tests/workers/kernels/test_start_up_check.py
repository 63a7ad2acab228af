"""The check that a host runs before it serves must notice a fault in any kernel that it uses."""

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


class Backwards(CpuKernels):
    def rotate(self, qkv, cos, sin, rows):
        return super().rotate(qkv, cos, -sin, rows)


class OneScale(CpuKernels):
    def matmul(self, x, weight, features, rows):
        if weight.scheme:
            weight = replace(weight, scales=weight.scales * 0 + weight.scales[0, 0])
        return super().matmul(x, weight, features, rows)


class FirstLayer(CpuKernels):
    def grouped_matmul(self, x, weight, features, routes, base):
        return super().grouped_matmul(x, weight, features, routes, base * 0)


class Faulty(OneScale, FirstLayer):
    pass


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_names_a_broken_kernel_and_spares_those_that_the_model_does_not_use(dtype):
    layout = kernels_for("portable", dtype).layout
    check_kernels(Faulty(layout, "portable"), 16)
    with pytest.raises(ServingError, match=r"the rotary kernel .* disagrees"):
        check_kernels(Backwards(layout, "portable"), 16)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(CpuKernels, None), (OneScale, "int8 matmul"), (FirstLayer, f"{FP8} experts")],
)
def test_it_covers_the_schemes_and_experts_of_the_model(kind, name):
    sound = kernels_for("portable", "bfloat16", "fp8", tie_word_embeddings=True)
    layout = with_config(sound, experts=EXPERTS, quantization=Quantization(rules=RULES)).layout
    if name is None:
        return check_kernels(kind(layout, "portable"), 16)
    with pytest.raises(ServingError, match=f"the {name} kernel .* disagrees"):
        check_kernels(kind(layout, "portable"), 16)
