"""Kinks, extremes and refusals, which drawn cases pass over."""

import math

import numpy as np
import pytest
from scipy import special

import tinygrad_lite as tl
from tests.ops.comparing import as_numpy, assert_same
from tinygrad_lite.testing import gradcheck

INF, NAN = np.inf, np.nan


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    return (lambda f: f) if request.param == "eager" else tl.jit


# A function, its input, and its value and gradient there.
KINKS = {
    "relu": (tl.relu, [0, -1], [0, 0], [0, 0]),
    "abs": (np.abs, [0, -1], [0, 1], [0, -1]),
    "tied maxima": (np.max, [4, 4, 1], 4, [0.5, 0.5, 0]),
    "maximum with itself": (lambda x: np.maximum(x, x), [2], [2], [1]),
    "norm of zeros": (np.linalg.norm, [0, 0, 0, 0], 0, [0, 0, 0, 0]),
    "3-norm of zeros": (lambda x: np.linalg.norm(x, 3), [0, 0], 0, [0, 0]),
    "std of a constant": (np.std, [0.1, 0.1, 0.1], 0, [0, 0, 0]),
    "hypot at the origin": (lambda x: np.hypot(x[0], x[1]), [0, 0], 0, [0, 0]),
    "arctan2 at the origin": (lambda x: np.arctan2(x[0], x[1]), [0, 0], 0, [0, 0]),
    "prod with a zero": (np.prod, [2, 0, 3], 0, [0, 6, 0]),
    "prod with two zeros": (np.prod, [0, 0, 3], 0, [0, 0, 0]),
    "prod with infinity": (np.prod, [2, INF, 3], INF, [INF, 6, INF]),
    "prod with NaN": (np.prod, [2, NAN, 3], NAN, [NAN, 6, NAN]),
    "cumprod with a zero": (np.cumprod, [2, 0, 3], [2, 0, 0], [1, 8, 0]),
    "powers of zero": (lambda x: x**0 + x**1 + x**2.5, [0], [1], [1]),
    "branch not taken": (lambda x: np.where(x > 0, np.sqrt(x), 3 * x), [-9, 4], [-27, 2], [3, 0.25]),
    "repeated picks": (lambda x: x[[0, 0, 2, 0]].sum(), [2, 5, 7], 13, [3, 0, 1]),
    "logsumexp of nothing": (tl.logsumexp, [-INF, -INF], -INF, [0, 0]),
    "logsumexp of one": (tl.logsumexp, [-INF, 2], 2, [0, 1]),
    "large logsumexp": (tl.logsumexp, [900, 900], 900 + math.log(2), [0.5, 0.5]),
    "logaddexp of nothing": (lambda x: np.logaddexp(x[0], x[1]), [-INF, -INF], -INF, [0, 0]),
    "large logaddexp": (lambda x: np.logaddexp(x[0], x[1]), [900, -900], 900, [1, 0]),
    "sigmoid": (tl.sigmoid, [-800, 0, 800], [0, 0.5, 1], [0, 0.25, 0]),
    "softplus": (tl.softplus, [-800, 0, 800], [0, math.log(2), 800], [0, 0.5, 1]),
    "gelu": (tl.gelu, [-INF, -1e30, 0, 1e30], [0, 0, 0, 1e30], [0, 0, 0.5, 1]),
    "gelu by tanh": (lambda x: tl.gelu(x, "tanh"), [-INF, -1e30, 0, 1e30], [0, 0, 0, 1e30], [0, 0, 0.5, 1]),
    "silu": (tl.silu, [-INF, 0, 800], [0, 0, 800], [0, 0.5, 1]),
    "sinc": (np.sinc, [0], [1], [0]),
    "median beside infinity": (np.median, [INF, 1, 2], 2, [0, 0, 1]),
    "nanmean": (np.nanmean, [1, NAN, 3], 2, [0.5, 0, 0.5]),
    "singular det": (np.linalg.det, [[1, 2], [2, 4]], 0, [[4, -2], [-2, 1]]),
    "repeated eigenvalues": (lambda a: np.linalg.eigvalsh(a).sum(), np.eye(2), 2, np.eye(2)),
    "repeated singular values": (lambda a: np.linalg.norm(a, "nuc"), np.eye(3, 2), 2, np.eye(3, 2)),
    "interp at its ends": (lambda x: np.interp(x, [0, 1], [2, 5]), [-INF, 0, 1, INF], [2, 2, 5, 5], [0, 3, 3, 0]),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", KINKS)
def test_value_and_gradient_at_an_edge(name, dtype, mode):
    f, x, value, gradient = KINKS[name]
    both = mode(lambda x: (f(x), tl.grad(lambda x: f(x).sum())(x)))
    for actual, expected in zip(both(tl.Tensor(x, dtype=dtype)), (value, gradient), strict=True):
        assert actual.dtype == dtype
        np.testing.assert_allclose(as_numpy(actual), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (np.linalg.det, np.zeros((3, 3))),
        (np.linalg.det, np.ones((3, 3))),
        (np.linalg.det, np.eye(3)),
        (np.prod, np.array([0.0, 0.0, 2.0, 0.0])),
        (np.prod, np.array([1.5, 0.0, 2.0, -3.0])),
        (np.cumprod, np.array([0.0, 3.0, 0.0, 2.0, 1.0])),
        (np.sinc, np.array([0.0, 1e-9, 0.5 / np.pi])),
    ],
)
def test_smooth_functions_are_right_to_third_order_where_formulas_divide_by_zero(f, x):
    gradcheck(f, x, order=3)


@pytest.mark.parametrize("f", [tl.relu, np.median, np.max, np.sort, tl.erf, tl.gelu, lambda x: np.clip(x, 0, 1)])
def test_nan_reaches_the_result(f, mode):
    assert np.isnan(mode(f)(tl.Tensor([NAN, -1, 2])).numpy()).any()


def test_argmax_finds_the_first_of_equals_and_nan_before_all(mode):
    x = np.array([[1, 3, 3], [2, NAN, NAN], [-INF, -INF, -INF]])
    for f in (np.argmax, np.argmin):
        assert mode(lambda x, f=f: f(x, 1))(tl.Tensor(x)).tolist() == f(x, 1).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_is_accurate_to_a_few_units_in_the_last_place(dtype, mode):
    x = np.concatenate([np.linspace(-7, 7, 20001), np.geomspace(1e-30, 1e30, 500), [INF, -INF]]).astype(dtype)
    expected = special.erf(x.astype(np.float64)).astype(dtype)
    np.testing.assert_array_max_ulp(mode(tl.erf)(tl.Tensor(x)).numpy(), expected, 5)


def test_quantiles_of_equal_values_are_that_value_exactly(mode):
    assert set(mode(np.quantile)(tl.Tensor(np.full(7, 0.1)), np.linspace(0, 1, 50)).tolist()) == {0.1}


def test_clip_takes_bounds_outside_the_dtype(mode):
    assert mode(lambda x: np.clip(x, -1, 300))(tl.Tensor(np.array([0, 255], np.uint8))).tolist() == [0, 255]


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    ("x", "expected"), [([1e-30, 1e-14, 1e30], 1e16), ([1e-30, 1e-20], 1e-20), ([1e30, 1e20], 1e20)]
)
def test_the_gradient_of_prod_survives_a_product_that_leaves_the_range(x, expected, mode):
    np.testing.assert_allclose(mode(tl.grad(np.prod))(tl.Tensor(x, dtype=np.float32))[0].item(), expected, rtol=1e-6)


@pytest.mark.parametrize(("shape", "axis"), [((7, 300), 0), ((2, 5, 20, 20), 1), ((0, 300), 0), ((18, 19, 20), 2)])
def test_cumsum_of_wide_slices_has_numpys_bits(shape, axis, mode):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    tensor = tl.Tensor(x)
    np.testing.assert_array_equal(mode(lambda x: x.cumsum(axis))(tensor).numpy(), x.cumsum(axis), strict=True)
    np.testing.assert_array_equal(tensor.numpy(), x)


def test_einsum_with_the_same_subscripts_follows_shapes_and_dtypes():
    for shape, dtype in [((2, 3), np.float32), ((2, 3), np.int64), ((2, 1), np.float64), ((4, 3), np.float32)]:
        a, b = np.ones(shape, dtype), np.arange(6, dtype=dtype).reshape(2, 3)
        actual = np.einsum("ij,kj->ik", tl.Tensor(a), b).numpy()
        np.testing.assert_array_equal(actual, np.einsum("ij,kj->ik", a, b), strict=True)


def test_variance_far_from_zero_does_not_cancel(mode):
    x = (1e6 + np.random.default_rng(0).normal(size=(5000, 2))).astype(np.float32)
    np.testing.assert_allclose(mode(lambda x: x.var(0))(tl.Tensor(x)).numpy(), x.astype(float).var(0), rtol=1e-5)


@pytest.mark.parametrize("axis", [None, -1])
def test_a_given_mean_may_add_axes_to_a_variance(axis, mode):
    x, mean = np.array([1.0, 2, 4, 8]), np.array([[1.0], [2.0]])
    ours = mode(lambda x: np.var(x, axis, mean=mean))(tl.Tensor(x))
    np.testing.assert_allclose(ours.numpy(), np.var(x, axis, mean=mean), strict=True)


@pytest.mark.parametrize("ddof", [0, 1.0])
def test_a_long_float16_variance_does_not_overflow(ddof):
    assert np.var(tl.Tensor(np.tile(np.float16([0, 4]), 40000)), ddof=ddof).item() == 4


def test_squares_that_overflow_warn_as_in_numpy():
    with pytest.warns(RuntimeWarning, match="overflow"):
        np.linalg.norm(tl.Tensor([1e30, 1.0]))


def _matrix_exponential(a):
    values, vectors = np.linalg.eigh(a)
    return (vectors * np.exp(values)) @ vectors.T


def _nearest_rotation(a):
    u, _, vh = np.linalg.svd(a)
    return u @ vh


@pytest.mark.parametrize(
    "f", [_matrix_exponential, _nearest_rotation, tl.grad(lambda a: (np.linalg.eigvalsh(a) ** 2).sum())]
)
def test_a_gradient_through_the_vectors_of_a_repeated_value_is_nan_and_not_a_wrong_zero(f, mode):
    assert np.isnan(as_numpy(mode(tl.grad(lambda a: f(a)[1, 0]))(np.eye(2)))[1, 0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("f", [_matrix_exponential, _nearest_rotation])
def test_values_that_differ_only_by_rounding_count_as_repeated(f, dtype, mode):
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4))).Q
    a = (basis * [1, 2, 2, 3] @ basis.T).astype(dtype)
    assert np.isnan(mode(tl.grad(lambda a: f(a)[1, 0]))(a)[1, 0])


def test_the_vector_of_a_singular_value_that_is_mere_rounding_has_no_gradient(mode):
    a = np.outer([0.1, 0.7, 0.3], [0.3, 0.9])
    assert np.isnan(mode(tl.grad(lambda a: np.linalg.svd(a, False).U[0, 1]))(a)).all()
    assert np.isfinite(mode(tl.grad(lambda a: np.linalg.svd(a, False).U[0, 0]))(a)).all()


@pytest.mark.parametrize(
    "f", [lambda a: np.linalg.eigh(a, "U"), np.linalg.eigh, lambda a: np.linalg.svd(a, hermitian=True)]
)
def test_vectors_have_numpys_signs(f, mode):
    a = np.random.default_rng(0).normal(size=(5, 4, 4))
    assert_same(mode(f)(tl.Tensor(a)), f(a), 1e-12)


@pytest.mark.parametrize("vector", [lambda a: np.linalg.eigh(a)[1][:, 2], lambda a: np.linalg.svd(a)[0][:, 0]])
def test_a_vector_has_its_gradient_although_other_values_repeat(vector):
    gradcheck(lambda a: vector(a)[:2] * vector(a)[2], np.diag([1.0, 1.0, 3.0]))


@pytest.mark.parametrize("f", [lambda x: x.astype(complex), lambda x: np.var(x, dtype=complex), lambda x: x * 1j])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_no_tensor_is_complex(f, requires_grad):
    with pytest.raises(TypeError, match="complex"):
        f(tl.Tensor([1.0, 2.0], requires_grad))


def test_a_long_float32_mean_stays_accurate(mode):
    x = tl.Tensor(np.full((1_000_000, 2), 0.1, np.float32))
    np.testing.assert_allclose(mode(lambda x: x.mean(0))(x).numpy(), 0.1, rtol=1e-5)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, k: np.append(x, k),
        lambda x, k: np.stack([x[0], k]),
        lambda x, k: np.dot(x, [1.0, 2.0, 3.0]) * k,
        lambda x, k: np.convolve(x, np.array([1, 2])),
        lambda x, k: np.clip(x, np.float64(0), k),
        lambda x, k: np.pad(x, 1, constant_values=k),
        lambda x, k: np.polyval([k, 2.0], x),
        lambda x, k: np.trapezoid(x, dx=k),
        lambda x, k: np.gradient(x, k),
        lambda x, k: np.linspace(x, k, 3),
        lambda x, k: np.quantile(x, k),
        lambda x, k: np.interp(k, [0, 1, 2], x),
        lambda x, k: np.average(x, weights=[1, 2, 3]),
        lambda x, k: np.einsum("i,", x, k),
        lambda x, k: np.select([x > 1], [x], k),
    ],
)
def test_scalars_lists_and_integers_do_not_widen_float32(f, mode):
    x = np.array([1, 2, 4], np.float32)
    result = mode(f)(tl.Tensor(x), 0.3)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result.numpy(), f(x, 0.3), rtol=1e-6)


def test_tensors_in_a_list_keep_their_gradients():
    gradcheck(lambda a, b, x: np.polyval([a, b, 1.0], x) + np.dot(x, [a, b]), 1.0, 2.0, np.array([3.0, 4.0]))


def test_lstsq_of_a_deficient_matrix_gives_the_shortest_solution():
    a, b = np.outer([1.0, 2, 3], [1, 1]), np.array([1.0, 0, 2])
    solution, residuals, rank, _ = np.linalg.lstsq(tl.Tensor(a), b)
    np.testing.assert_allclose(solution.numpy(), np.linalg.lstsq(a, b)[0])
    np.testing.assert_allclose(residuals.numpy(), [np.sum((a @ solution.numpy() - b) ** 2)])
    assert rank.item() == 1


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: np.sum(x, out=np.empty(())), TypeError, "out"),
        (lambda x: np.std(x, out=np.empty(())), TypeError, "out"),
        (lambda x: np.nanmean(x, out=np.empty(())), TypeError, "out"),
        (lambda x: np.clip(x, 0, 1, np.empty((2, 2))), TypeError, "np.clip"),
        (lambda x: np.sin(x, where=True), TypeError, "where"),
        (lambda x: np.einsum("ij", x, order="F"), TypeError, "order"),
        (lambda x: np.cumsum(x, dtype=complex), TypeError, "complex"),
        (lambda x: np.dot(x, [1j, 2]), TypeError, "complex"),
        (lambda x: np.nan_to_num(x, copy=False), TypeError, "in place"),
        (lambda x: np.linalg.eig(x), TypeError, "np.linalg.eig has no derivative"),
        (lambda x: np.quantile(x, 0.5, method="hazen"), ValueError, "hazen"),
        (lambda x: np.quantile(x, 1.5), ValueError, "1.5"),
        (lambda x: np.max(x, where=x > 0), ValueError, "initial"),
        (lambda x: np.average(x, weights=[1, 2]), ValueError, "weights"),
        (lambda x: np.average(x, 0, [1, -1]), ZeroDivisionError, "zero"),
        (lambda x: np.pad(x, 1, "edge", constant_values=1), ValueError, "constant_values"),
        (lambda x: np.pad(x, -1), ValueError, "negative"),
        (lambda x: np.take(x, [4]), IndexError, "4"),
        (lambda x: np.einsum("ij,jk", x), ValueError, "2 operands"),
        (lambda x: np.einsum("i", x), ValueError, r"\(2, 2\)"),
        (lambda x: np.einsum("ij->k", x), ValueError, "output"),
        (lambda x: np.einsum("ij,j", x, np.ones(3)), ValueError, "2 and 3"),
        (lambda x: np.cross(x, x), ValueError, "three"),
        (lambda x: np.linalg.qr(x, "raw"), ValueError, "raw"),
        (lambda x: np.linalg.norm(x, 3), ValueError, "3"),
        (lambda x: np.linalg.inv(x), np.linalg.LinAlgError, "Singular"),
        (lambda x: np.linalg.det(x[:1]), np.linalg.LinAlgError, "square"),
        (lambda x: np.linalg.cholesky(-x), np.linalg.LinAlgError, "positive definite"),
        (lambda x: tl.gelu(x, "sigmoid"), ValueError, "sigmoid"),
    ],
)
def test_what_is_not_supported_is_an_error_that_says_so(f, error, message):
    with pytest.raises(error, match=message):
        f(tl.Tensor(np.ones((2, 2)), requires_grad=True))


@pytest.mark.parametrize("shape", [(7, 40), (7, 5, 8)])
@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_the_gradient_of_a_large_gather_counts_each_repeat(shape, dtype):
    rng = np.random.default_rng(0)
    table, rows = tl.Tensor(np.zeros(shape), requires_grad=True), rng.integers(-7, 7, (5, 10))
    rows = (rows % 7 if dtype is np.uint64 else rows).astype(dtype)
    upstream, expected = rng.normal(size=rows.shape + shape[1:]), np.zeros(shape)
    table[rows].backward(upstream)
    np.add.at(expected, rows, upstream)
    np.testing.assert_array_equal(table.grad.numpy(), expected)
