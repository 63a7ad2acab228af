"""Products with int8 and fp8 matrices, judged by NumPy in float64."""

import jax
import numpy as np
import pytest

from tests.support.kernels import kernels_for, live, only_native, place, random_matrix
from workers.specs.backends import FP8
from workers.specs.quantization import Scheme

rng = np.random.default_rng(0)
each_qtype = pytest.mark.parametrize("qtype", ["int8", FP8])
each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def matmul_of(kernels):
    return jax.jit(kernels.matmul, static_argnums=2)


@each_qtype
@pytest.mark.parametrize(
    ("dtype", "inputs", "tiles", "features"),
    [
        ("float32", 1, 1, 1),
        ("bfloat16", 33, 3, 17),
        ("float32", 519, 1, 200),
        ("bfloat16", 600, 2, 90),
    ],
)
def test_matmul_and_lookup_of_any_shape(choice, qtype, dtype, inputs, tiles, features):
    kernels = kernels_for(choice, dtype)
    weight, exact = random_matrix(kernels, (features, inputs), Scheme(qtype), tiles)
    x, ids = normal(205, inputs).astype(dtype).astype(np.float32), rng.integers(features, size=5)

    @jax.jit
    def use(x, weight, ids, rows):
        return kernels.matmul(x, weight, features, rows), kernels.take_rows(weight, ids, inputs)

    # Qwix may round the scaled weights to bf16; the int8 kernel keeps 15 bits of the inputs.
    error = 1e-5 if dtype == "float32" else 0.02 if choice == "jax" else 3e-4
    for rows in (1, 3, 205):
        product, taken = jax.device_get(use(x, weight, ids, live(rows)))
        np.testing.assert_allclose(product[:rows], x[:rows] @ exact.T, atol=error * inputs**0.5)
    np.testing.assert_array_equal(taken, exact[ids].astype(np.float32))


@each_qtype
@each_dtype
def test_every_code_has_its_value(choice, qtype, dtype):
    """That includes fp8's subnormals, which threads that flush denormals must keep, and NaN."""
    only_native(choice)
    kernels, codes = kernels_for(choice, dtype), np.arange(256, dtype=np.uint8).view(qtype)
    values = np.stack([codes, codes[::-1]], axis=1)
    weight, exact = place(kernels, values, np.ones((1, 256), np.float32), Scheme(qtype))
    x, matmul = np.tile(np.eye(2, dtype=np.float32), (150, 1)), matmul_of(kernels)
    for rows in (1, 2, 300):
        found = np.asarray(matmul(x, weight, 256, live(rows)))
        np.testing.assert_array_equal(found[:rows], x[:rows] @ exact.T)


@each_dtype
def test_int8_sums_neither_overflow_nor_hide_nan(choice, dtype):
    only_native(choice)
    kernels, values = kernels_for(choice, dtype), np.full((1, 1024), -128, np.int8)
    weight, exact = place(kernels, values, np.ones((1, 1), np.float32), Scheme("int8"))
    # Some round up to a power of two, which int16 cannot hold.
    levels = [0, 1e-20, 1e30, 32767, -32767, 32767.49, 32767.5, -32767.99, 1, 1, 1]
    x = np.float32(levels)[:, None].repeat(1024, axis=1)
    x[-3:, 700] = np.nan, -np.nan, np.inf
    found = np.asarray(matmul_of(kernels)(x, weight, 1, live(len(x))))
    error = 1e-6 if dtype == "float32" else 2**-15
    np.testing.assert_allclose(found[:-3], x[:-3] @ exact.T, rtol=error)
    assert np.isnan(found[-3:]).all()


@each_qtype
def test_inputs_are_quantized_by_token_and_tile(choice, qtype):
    kernels = kernels_for(choice, "bfloat16")
    weight, exact = random_matrix(kernels, (40, 256), Scheme(qtype, activations=True), tiles=2)
    x = normal(64, 2, 128) * np.float32([[0.1], [1]])
    x[:, :, 0] = np.abs(x).max(axis=2) * 1.1  # A negative peak would lie between two codes.
    scales = x[:, :, :1] / np.float32(448 if qtype == FP8 else 127.5)
    codes = (x / scales).astype(FP8) if qtype == FP8 else np.rint(x / scales).clip(-128, 127)
    expected = (codes.astype(np.float64) * scales).reshape(64, -1) @ exact.T
    x[4, 0, 0] = np.nan
    x, matmul = x.reshape(64, -1), matmul_of(kernels)
    found = np.asarray(matmul(x, weight, 40, live(64)))
    np.testing.assert_allclose(found[:4], expected[:4], atol=5e-3)
    assert np.isnan(found[4]).all()
    if choice != "jax":
        # XLA quantizes, and must do so alike for every size of batch.
        np.testing.assert_array_equal(matmul(x[-1:], weight, 40, live(1)), found[-1:])


@each_qtype
@pytest.mark.parametrize(("dtype", "tiles"), [("float32", 9), ("bfloat16", 1)])
def test_a_row_has_the_same_bits_in_any_batch(choice, qtype, dtype, tiles):
    only_native(choice)
    kernels, x = kernels_for(choice, dtype), normal(200, 576)
    weight, _ = random_matrix(kernels, (300, 576), Scheme(qtype), tiles)
    matmul = matmul_of(kernels)
    whole = np.asarray(matmul(x, weight, 300, live(200)))
    for count in (*range(1, 15), 97):
        part = matmul(np.roll(x, count, axis=0), weight, 300, live(count))
        np.testing.assert_array_equal(np.asarray(part)[:count], whole[-count:])
