"""Products with int8 and fp8 matrices, judged by NumPy in float64."""

import jax
import numpy as np
import pytest

from tests.support.kernels import kernels_for, live, only_native, place, random_matrix
from workers.specs.quantization import FP8, Scheme

rng = np.random.default_rng(0)
each_qtype = pytest.mark.parametrize("qtype", ["int8", FP8])


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


@each_qtype
@pytest.mark.parametrize(
    ("dtype", "rows", "inputs", "tiles", "features"),
    [
        ("float32", 1, 1, 1, 1),
        ("bfloat16", 7, 33, 3, 17),
        ("bfloat16", 3, 600, 1, 70),
        ("float32", 205, 516, 2, 200),
        ("bfloat16", 40, 256, 4, 90),
    ],
)
def test_matmul_and_lookup_of_any_shape(choice, qtype, dtype, rows, inputs, tiles, features):
    kernels = kernels_for(choice, dtype)
    weight, exact = random_matrix(kernels, (features, inputs), Scheme(qtype), tiles)
    x, ids = normal(rows, inputs).astype(dtype).astype(np.float32), rng.integers(features, size=5)

    @jax.jit
    def use(x, weight, ids):
        product = kernels.matmul(x, weight, features, live(rows))
        return product, kernels.take_rows(weight, ids, inputs)

    product, taken = use(x, weight, ids)
    # Qwix may round the scaled weights to the model's dtype.
    error = 0.02 if choice == "jax" and dtype == "bfloat16" else 1e-5
    np.testing.assert_allclose(product, x @ exact.T, atol=error * inputs**0.5)
    np.testing.assert_array_equal(taken, exact[ids].astype(np.float32))


@each_qtype
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_code_has_its_value(choice, qtype, dtype):
    """That includes fp8's subnormals, which threads that flush denormals must keep, and NaN."""
    only_native(choice)
    kernels, codes = kernels_for(choice, dtype), np.arange(256, dtype=np.uint8).view(qtype)
    values = np.stack([codes, codes[::-1]], axis=1)
    weight, exact = place(kernels, values, np.ones((1, 256), np.float32), Scheme(qtype))
    x, matmul = (
        np.tile(np.eye(2, dtype=np.float32), (150, 1)),
        jax.jit(kernels.matmul, static_argnums=2),
    )
    for rows in (1, 2, 300):
        found = np.asarray(matmul(x, weight, 256, live(rows)))
        np.testing.assert_array_equal(found[:rows], x[:rows] @ exact.T)


@each_qtype
def test_inputs_are_quantized_by_token_and_tile(choice, qtype):
    kernels = kernels_for(choice, "bfloat16")
    weight, exact = random_matrix(kernels, (40, 256), Scheme(qtype, activations=True), tiles=2)
    x = normal(5, 2, 128) * np.array([[1], [10]], np.float32)
    x[:, :, 0] = np.abs(x).max(axis=2) * 1.1  # A negative peak would lie between two codes.
    scales = np.abs(x).max(axis=2, keepdims=True) / np.float32(448 if qtype == FP8 else 127.5)
    codes = (x / scales).astype(FP8) if qtype == FP8 else np.rint(x / scales).clip(-128, 127)
    expected = (codes.astype(np.float64) * scales).reshape(5, -1) @ exact.T
    x[4, 0, 0] = np.nan
    found = jax.jit(kernels.matmul, static_argnums=2)(x.reshape(5, -1), weight, 40, live(5))
    np.testing.assert_allclose(found[:4], expected[:4], atol=1e-3)
    assert np.isnan(found[4]).all()


@each_qtype
@pytest.mark.parametrize(
    ("dtype", "tiles", "activations"),
    [("float32", 1, False), ("bfloat16", 1, False), ("bfloat16", 9, False), ("bfloat16", 9, True)],
)
def test_a_row_has_the_same_bits_in_any_batch(choice, qtype, dtype, tiles, activations):
    only_native(choice)
    kernels, x = kernels_for(choice, dtype), normal(200, 576)
    weight, _ = random_matrix(kernels, (300, 576), Scheme(qtype, activations), tiles)
    matmul = jax.jit(kernels.matmul, static_argnums=2)
    whole = np.asarray(matmul(x, weight, 300, live(200)))
    for count in (*range(1, 15), 97):
        part = matmul(np.roll(x, count, axis=0), weight, 300, live(count))
        np.testing.assert_array_equal(np.asarray(part)[:count], whole[-count:])
    np.testing.assert_array_equal(matmul(x[:1], weight, 300, live(1)), whole[:1])
