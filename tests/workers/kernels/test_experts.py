"""Routing and the grouped matmul, judged by a token-by-token mixture in float64."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from tests.support.kernels import kernels_for, live, only_native, random_matrix
from workers.kernels.batch import Routes
from workers.specs.backends import FP8
from workers.specs.layers import ExpertsSpec, SigmoidRouter
from workers.specs.quantization import Scheme

INPUTS, FEATURES, BASE = 96, 75, 2  # The stack begins with another layer's experts.
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def mixture(choice, dtype="float32", count=7, per_token=3, normalize=True, devices=1):
    """The kernels, and the experts to run with them."""
    kernels = kernels_for(choice, dtype)
    sharding = replace(kernels.sharding, tp_size=devices, expert_parallel=True)
    return replace(kernels, sharding=sharding), ExpertsSpec(count, per_token, 32, normalize)


def stack_for(kernels, experts, scheme=None):
    held = kernels.sharding.experts(experts.count)
    return random_matrix(kernels, (BASE + held, FEATURES, INPUTS), scheme, 2)


def mix(kernels, experts, x, logits, weight, rows, first=0, base=BASE):
    routes = kernels.route(logits, experts, first, rows)
    y = kernels.grouped_matmul(kernels.dispatch(x, routes), weight, FEATURES, routes, base)
    return kernels.combine(y, routes, rows), routes


@pytest.mark.parametrize(
    ("dtype", "scheme", "options"),
    [
        ("float32", None, {}),
        ("bfloat16", None, {"count": 32, "per_token": 8, "normalize": False}),
        ("float32", Scheme("int8"), {"devices": 2}),
        ("float32", Scheme(FP8), {"count": 2, "per_token": 2}),
    ],
)
def test_each_token_meets_its_own_experts(choice, dtype, scheme, options):
    kernels, experts = mixture(choice, dtype, **options)
    each = kernels.sharding.experts(experts.count)
    (weight, exact), first = (
        stack_for(kernels, experts, scheme),
        each * (kernels.sharding.tp_size - 1),
    )
    x = normal(128, INPUTS).astype(dtype).astype(np.float32)
    logits = normal(128, experts.count).round(1)  # Among equals, the lower number wins.
    logits[0] = np.resize([-0.0, 0.0], experts.count)
    logits[:, -1] += 9  # Every token wants this one, and none is dropped.
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, : experts.per_token]
    weights = np.exp(logits.astype(np.float64))
    gates = np.take_along_axis(weights, chosen, axis=1)
    gates /= (gates if experts.normalize else weights).sum(axis=1, keepdims=True)
    expected = np.zeros((128, FEATURES))
    for token, n in np.argwhere(chosen >= first):
        expected[token] += gates[token, n] * exact[BASE + chosen[token, n] - first] @ x[token]

    run = jax.jit(partial(mix, kernels, experts))
    for rows in (120, 1, 0):
        x[rows:], logits[rows:] = np.nan, np.nan
        found, routes = jax.device_get(run(x, logits, weight, live(rows), first))
        np.testing.assert_allclose(found[:rows], expected[:rows], atol=1e-4)
        held = [np.argwhere(chosen[:rows] == first + n)[:, 0] for n in range(each)]
        assert routes.sizes.tolist() == [len(tokens) for tokens in held]
        np.testing.assert_array_equal(routes.tokens[: routes.rows[0]], np.concatenate(held))


@pytest.mark.parametrize("normalize", [True, False])
def test_logits_that_are_not_finite_spoil_their_own_token_only(choice, normalize):
    kernels, experts = mixture(choice, normalize=normalize)
    logits = normal(8, 7)
    logits[0], logits[1], logits[2, 0], logits[3, 6] = np.nan, -np.inf, np.nan, -np.nan
    logits[4, 3], logits[5, 1:] = np.inf, -np.inf
    run = jax.jit(partial(mix, kernels, experts))
    found, routes = jax.device_get(
        run(normal(8, INPUTS), logits, stack_for(kernels, experts)[0], live(8))
    )
    assert np.isnan(found[:5]).all()
    assert np.isfinite(found[5:]).all()
    assert sorted(routes.places.ravel()) == list(range(8 * 3))


@pytest.mark.parametrize(
    ("dtype", "scheme"),
    [("bfloat16", None), ("bfloat16", Scheme("int8")), ("float32", Scheme(FP8))],
)
def test_a_token_has_the_same_bits_in_any_batch(choice, dtype, scheme):
    only_native(choice)
    kernels, experts = mixture(choice, dtype, count=19, per_token=8, normalize=scheme is None)
    x, logits, (weight, _) = (
        normal(300, INPUTS),
        normal(300, 19),
        stack_for(kernels, experts, scheme),
    )
    run = jax.jit(partial(mix, kernels, experts))
    whole = np.asarray(run(x, logits, weight, live(300))[0])
    for count in (1, 2, 5, 13, 97):
        part, _ = run(np.roll(x, count, 0), np.roll(logits, count, 0), weight, live(count))
        np.testing.assert_array_equal(np.asarray(part)[:count], whole[-count:])


def test_routes_that_lead_outside_an_array_are_refused():
    (kernels, experts), x = mixture("portable"), normal(1, INPUTS)
    wild = np.array([0, 1, 3], np.int32)
    routes = Routes(wild, wild[None], normal(1, 3), np.zeros(7, np.int32), live(3))
    weight, _ = stack_for(kernels, experts)
    for message, call in {
        "outside the batch": lambda: kernels.dispatch(x, routes),
        "outside the experts' rows": lambda: kernels.combine(normal(3, 5), routes, live(1)),
        "outside their stack": lambda: kernels.grouped_matmul(x, weight, 5, routes, BASE + 1),
    }.items():
        with pytest.raises(Exception, match=message):
            jax.block_until_ready(call())


@pytest.mark.parametrize(("groups", "top_groups", "normalize"), [(1, 1, False), (5, 2, True)])
def test_a_sigmoid_router_chooses_with_its_bias_and_weighs_without(
    choice, groups, top_groups, normalize
):
    kernels, router = kernels_for(choice), SigmoidRouter(groups, top_groups, 2.5)
    experts = ExpertsSpec(35, 4, 32, normalize, sigmoid=router)
    logits, bias, scales = normal(40, 35), normal(35) / 4 - 2, 1 + normal(35) / 9
    logits[39, 7] = np.nan
    route = jax.jit(lambda *given: kernels.route(given[0], experts, 0, live(40), *given[1:]))
    routes = jax.device_get(route(logits, bias, scales))

    scores = 1 / (1 + np.exp(-logits[:39].astype(np.float64)))
    merits = (scores + bias).reshape(39, groups, -1)
    sums = np.sort(merits)[..., -2:].sum(axis=2)
    merits[sums < np.sort(sums)[:, -top_groups, None]] = -np.inf
    chosen = np.argsort(-merits.reshape(39, 35))[:, :4]
    gates = np.take_along_axis(scores, chosen, axis=1)
    gates *= 2.5 * scales[chosen] / (gates.sum(axis=1, keepdims=True) if normalize else 1)
    np.testing.assert_array_equal(np.repeat(range(35), routes.sizes)[routes.places[:39]], chosen)
    np.testing.assert_allclose(routes.gates[:39], gates, rtol=1e-5)
    assert np.isnan(routes.gates[39]).all()
