"""Cumulative sums and products, searches and small sorts: native, and equal to NumPy's to the bit."""

import numpy as np
import pytest

import tinygrad_lite as tl

DTYPES = [bool, np.int8, np.uint16, np.int32, np.int64, np.uint64, np.float16, np.float32, np.float64]


def sample(shape, dtype, seed=0):
    """Numbers with many ties, and with the edge cases of their dtype."""
    generator, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        edges = [np.nan, np.inf, -np.inf, 0.0, -0.0, np.finfo(dtype).smallest_subnormal]
        pool = np.array([*edges, *generator.normal(size=30)], dtype)
    else:
        edges = [] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max - 1]
        pool = np.array([*edges, *range(5)], dtype)
    return generator.choice(pool, shape)


def check(function, *arrays):
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    for ours, theirs in zip(tl.jit(function)(*arrays), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        np.testing.assert_array_equal(np.signbit(ours) & (ours == 0), np.signbit(theirs) & (theirs == 0))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 5, 70), (1, 2), (2, 0), ()])
def test_cumulative_sums_and_products(dtype, shape):
    def function(x):
        return [scan(x, axis) for scan in (np.cumsum, np.cumprod) for axis in (None, *range(x.ndim))]

    check(function, sample(shape, dtype))


def test_scans_of_views(processor):
    def function(x):
        views = x.T, x[::-1, 1::2], np.broadcast_to(x[0], (3, 37)), np.broadcast_to(x[0, 0], (4, 2))
        return [*[view.cumsum(axis) for view in views for axis in (0, 1)], x.cumsum(1, np.int8), x.prod(0), x]

    check(function, np.random.default_rng(0).normal(size=(6, 37)).astype(np.float32))


def test_a_cumulative_product_passes_through_subnormals():
    check(lambda x: [x.cumprod(), x.prod()], np.array([1e-30, 1e-10, 1e30], np.float32))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(128,), (3, 17, 2), (1, 1), (2, 0)])
def test_sorts(dtype, shape):
    def function(x):
        orders = [np.argsort(x, axis, stable=True) for axis in (None, *range(x.ndim))]
        return [*orders, np.sort(x, 0, stable=True), np.argsort(x, stable=True, descending=True)]

    check(function, sample(shape, dtype))


@pytest.mark.parametrize("dtypes", [*zip(DTYPES, DTYPES, strict=True), (np.int8, np.float32), (np.uint64, np.int64)])
def test_searches(dtypes):
    def function(table, values):
        tables = table, table[:0], table[7:8], table[::-1][::-3]
        return [np.searchsorted(each, values, side) for each in tables for side in ("left", "right")]

    check(function, np.sort(sample(45, dtypes[0])), sample((3, 19), dtypes[1], seed=1))


def test_a_search_for_one_value_or_none(processor):
    table = np.arange(1000.0)
    check(lambda a, v: [np.searchsorted(a, each) for each in (v[0], v[:0], v, 7.5)], table, table[::37] - 0.5)


@pytest.mark.parametrize(("shape", "side"), [((2, 2), "left"), ((), "left"), ((2,), "middle")])
def test_a_search_refuses_what_numpy_refuses(shape, side):
    with pytest.raises(ValueError, match=r"too deep|too small depth|side"):
        tl.jit(lambda a: np.searchsorted(a, 1.0, side))(np.ones(shape))


def test_a_loop_that_uses_them_stays_native():
    def step(weights, draw):
        totals = weights.cumsum()
        pick = np.searchsorted(totals, draw * totals[-1])
        kept = np.reciprocal(np.sort(weights).cumprod() + np.median(weights) + weights.prod())
        return kept.at[pick].add(np.top_k(weights, 2)[0].sum()), (pick, weights.argmax())

    def function(weights, draws):
        return tl.scan(step, weights, draws)

    arguments = tl.Tensor(np.linspace(0.5, 1, 9)), np.linspace(0.1, 0.9, 5)
    compiled = tl.jit(function)
    for ours, theirs in zip(*[tl.trees.flatten(f(*arguments))[0] for f in (compiled, function)], strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-12)
    assert "NumPy" not in compiled.plan(*arguments)
