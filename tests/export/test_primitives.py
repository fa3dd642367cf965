"""Each primitive either has a case here or is refused by name."""

import re
from functools import partial

import numpy as np
import pytest

import tinygrad_lite as tl
from tests.export.drawing import Function, tensors
from tests.export.running import run
from tinygrad_lite.export.recorder import ExportRecorder
from tinygrad_lite.ops.arithmetic import stop_gradient
from tinygrad_lite.ops.chain_rule import chain, chain_over
from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.convolution import correlation, valid_correlation
from tinygrad_lite.ops.lstm import lstm_step
from tinygrad_lite.ops.primitive import PRIMITIVES, Primitive
from tinygrad_lite.ops.products import affine
from tinygrad_lite.ops.scans import product_of_others

REFUSED = {"cholesky", "cofactors", "correlate", "eigh", "inv", "pinv", "qr", "slogdet", "solve", "svd"}
ELEMENTWISE = [name for name, primitive in PRIMITIVES.items() if primitive.kind == "elementwise"]
UFUNCS = [getattr(np, name) for name in ELEMENTWISE if name not in ("where", "cast")]
EDGES = np.array([0.0, -0.0, 2**-30, 0.5, -0.5, 1, -1, 2.5, -2.5, np.inf, -np.inf, np.nan], np.float32)
KERNEL = np.arange(12, dtype=np.float32).reshape(1, 2, 3, 2)


def whole(x, dtype=np.int64):
    return (3 * x).astype(dtype)


# `x` is (batch, 3, 4).
CASES = {
    "where": lambda x: (np.where(x > 0, x, 2.0), np.where(x > 0, x > 1, x < -1)),
    "cast": lambda x: (whole(x, np.int8), x.astype(np.float64), whole(x).astype(bool)),
    "chain": lambda x: chain(x, x + 1),
    "chain_over": lambda x: chain_over(x, x * x + 1),
    "stop_gradient": stop_gradient,
    "erf": tl.erf,
    **dict.fromkeys(["gelu", "normal_cdf"], tl.gelu),
    "relu": lambda x: (tl.relu(x), tl.relu(whole(x))),
    "sigmoid": lambda x: tl.sigmoid(30 * x),
    "softplus": lambda x: tl.softplus(30 * x),
    "softmax": lambda x: tl.softmax(np.where(x > 0, x, -np.inf), axis=1),
    "log_softmax": lambda x: tl.log_softmax(x, axis=(0, 2)),
    "require": lambda x: require(x, x < 100, "too large"),
    "reshape": lambda x: (x.reshape(-1, 6), x.ravel(), x[:, :0].reshape(len(x), 4, 0), x[0, 0, :1].reshape(())),
    "transpose": lambda x: (x.T, x.swapaxes(0, 1), x.sum().T),
    "broadcast_to": lambda x: (np.broadcast_to(x[:, :1], (2, *x.shape)), np.broadcast_to(x[:1], x.shape)),
    "slice": lambda x: (x[:, 1], x[-1], x[::-1, None, 1:, ::-2], x[..., -1], x[1:], x[:, -9::-1], x[:, 5:], x[:2]),
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x, 2, axis=1),
    "concatenate": lambda x: (np.concatenate([x, 2 * x]), np.concatenate([x, whole(x)], -1), np.stack([x, x], 1)),
    "sum": lambda x: (x.sum(), x.sum((0, 2), keepdims=True), x.sum(()), (x > 0).sum(1), (x > 1).any(2)),
    "max": lambda x: (x.max(), x.max(1), (x > 1).max(2)),
    "min": lambda x: (x.min(0), whole(x, np.int16).min((1, 2), keepdims=True)),
    "argmax": lambda x: (x.argmax(), whole(x).argmax(2), x.argmax(0)),
    "argmin": lambda x: x.argmin(1, keepdims=True),
    "argsort": lambda x: (np.argsort(whole(x), 1), np.sort(x), np.argsort(x, 0)),
    "searchsorted": lambda x: [np.searchsorted(np.arange(-2, 3), whole(x), side) for side in ("left", "right")],
    "prod": lambda x: (x.prod(1), whole(x).prod(2)),
    "product_of_others": lambda x: product_of_others(tl.relu(x)),
    "centered": lambda x: (x.var(1), x.std((0, 2), keepdims=True)),
    "mean_square": lambda x: x.var((0, 1), ddof=1),
    "root_of_squares": lambda x: (np.linalg.norm(x), np.linalg.norm(tl.relu(x), axis=1, keepdims=True)),
    "roll": lambda x: (np.roll(x, 1, 1), np.roll(x, (-5, 0), (2, 1))),
    "cumsum": lambda x: (x.cumsum(0), x.cumsum(), (x > 0).cumsum(2)),
    "cumprod": lambda x: x.cumprod(2),
    "gather": lambda x: (x[:, [2, -1, 0]], x[:, [[0], [2]], [1, -1]], x[np.arange(len(x)), x[:, :, 0].argmax(1)]),
    "embed": lambda x: (np.pad(x, 1), tl.grad(lambda y: (y[:, ::-2, 1::2] ** 2).sum())(x)),
    "scatter_add": lambda x: tl.grad(lambda y: (y[:, [0, 0, 1], [1, 1, 3]] ** 2).sum())(x),
    "update_set": lambda x: (
        x.at[np.arange(len(x)), x[:, 0].argmax(1) % 3].set(2 * x[:, 0]),
        x.at[:, -1].set(7).at[0].set(x[-1]),
        x.at[:, 1:, [[3, 0], [-1, 0]]].set(x[:, :2].reshape(-1, 2, 2, 2)),
        (x > 0).at[:, [1, 1]].set(x[:, :2] > 1),
        tl.grad(lambda y: (x.at[:, [0, 2, 0]].set(y) ** 2).sum())(x),
    ),
    "update_add": lambda x: (x.at[:, [0, 2, 0]].add(x), x.at[:, ::-2, 1::2].add(x[:, :2, :2]), x.at[:, :0].add(1)),
    "matmul": lambda x: (x @ x.mT, x @ x[0, 0], whole(x) @ whole(x).mT, np.einsum("bij,cij->bc", x, x)),
    "affine": lambda x: affine(x, x[0], x[0, :, 0]),
    "mean": lambda x: (x.mean(), x.mean(0), x.mean((1, 2), keepdims=True)),
    "lstm_cell": lambda x: lstm_step(x, x[..., :1]),
    "det": lambda x: np.linalg.det(x[..., :3]),
    "correlation": lambda x: correlation(x[:, None], KERNEL, stride=(2,), dilation=(1,), padding=((2, 1),)),
    "valid_correlation": lambda x: valid_correlation(x[:, None], KERNEL, stride=(1,), dilation=(2,)),
}


def test_no_primitive_is_left_out():
    covered = {*CASES, *REFUSED, *[ufunc.__name__ for ufunc in UFUNCS]}
    assert covered == set(PRIMITIVES)


@pytest.mark.parametrize("name", CASES)
def test_primitive(check, monkeypatch, name):
    used, apply = set(), ExportRecorder.apply
    monkeypatch.setattr(ExportRecorder, "apply", lambda self, op, *rest: used.add(op.name) or apply(self, op, *rest))
    check(Function(CASES[name]), tensors(3, 4))
    assert name in used


def accepting(dtype):
    """The ufuncs that compute in a dtype, without turning it into floats."""
    return [each for each in UFUNCS if any(types.startswith(np.dtype(dtype).char * each.nin) for types in each.types)]


def on_all_pairs(ufunc, values):
    model = Function(lambda x: ufunc(x) if ufunc.nin == 1 else ufunc(x[:, :, None], x[:, None, :]))
    return model, lambda size: np.tile(values, (size, 1))


@pytest.mark.parametrize("ufunc", accepting(np.float32), ids=lambda ufunc: ufunc.__name__)
def test_ufunc_on_floats_and_their_edge_cases(check, ufunc):
    check(*on_all_pairs(ufunc, EDGES), sizes=[2])


@pytest.mark.parametrize("ufunc", accepting(np.int8), ids=lambda ufunc: ufunc.__name__)
def test_ufunc_on_integers(check, ufunc):
    counts = ufunc in (np.power, np.left_shift, np.right_shift)
    check(*on_all_pairs(ufunc, np.array([0, 1, 3, 7] if counts else [-100, -7, -1, 2, 3, 100], np.int8)), sizes=[2])


@pytest.mark.parametrize("ufunc", accepting(bool), ids=lambda ufunc: ufunc.__name__)
def test_ufunc_on_booleans(check, ufunc):
    check(*on_all_pairs(ufunc, np.array([False, True])), sizes=[2])


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_search_puts_nan_last(check, side):
    ordered = tl.Tensor(np.sort(EDGES))
    check(Function(lambda x: np.searchsorted(ordered, x, side)), lambda size: np.tile(EDGES, (size, 1)), sizes=[2])


def test_broadcasting_to_nothing(check):
    check(Function(lambda x: np.pad(x, [(0, 0), (0, 2)], "maximum")), tensors(3))
    check(Function(lambda x: np.pad(x[0], (0, 2), "maximum")), tensors(3))


@pytest.mark.parametrize("function", [np.expm1, np.log1p])
def test_small_values_keep_their_digits(check, function):
    check(Function(lambda x: 1e9 * function(1e-9 * x)), tensors(3))


def exported(path, function, x):
    tl.export_onnx(path, Function(function), tl.Tensor(x))
    return run(path, x)[0]


TAILS = {
    "sigmoid": (tl.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "silu": (tl.silu, lambda x: x / (1 + np.exp(-x))),
    "softplus": (tl.softplus, lambda x: np.logaddexp(0, x)),
    "log of sigmoid": (lambda x: np.log(tl.sigmoid(x)), lambda x: -np.logaddexp(0, -x)),
    "softmax": (lambda x: tl.softmax(np.stack([x, 0 * x]), 0)[0], lambda x: 1 / (1 + np.exp(-x))),
    "tanh near zero": (lambda x: np.tanh(np.exp(x)), lambda x: np.tanh(np.exp(x))),
    "gelu": (lambda x: tl.gelu(x / 10, "tanh"), lambda x: tl.gelu(x / 10, "tanh")),
}


@pytest.mark.parametrize("name", TAILS)
def test_tails_keep_their_digits(path, name):
    (function, exact), x = TAILS[name], np.array([-80, -50, -20, -17, -10, 0], np.float32)
    np.testing.assert_allclose(exported(path, function, x), exact(x.astype(np.float64)), rtol=2e-5)


@pytest.mark.parametrize("function", [np.max, np.min, np.argmax, np.argmin])
def test_an_extreme_does_not_pass_over_nan(path, function):
    x = np.array([[1, np.nan, 0], [np.nan, 1, 0], [0, 1, np.nan], [np.inf, -np.inf, 0], [3e38, 3e38, 0]], np.float32)
    np.testing.assert_array_equal(exported(path, partial(function, axis=1), x), function(x, axis=1), strict=True)


LARGE = np.array([[1, -1, 3, -70, 31, 63, 64, 2**53 + 1, -(2**62) - 3, 2**63 - 1]])


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.uint8])
@pytest.mark.parametrize("ufunc", [np.left_shift, np.right_shift, np.floor_divide, np.remainder])
def test_large_integers_are_exact(path, ufunc, dtype):
    def function(x):
        x = x.astype(dtype)
        return ufunc(x[:, :, None], x[:, None, :] | 1 if ufunc in (np.floor_divide, np.remainder) else x[:, None, :])

    np.testing.assert_array_equal(exported(path, function, LARGE), function(LARGE), strict=True)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_sum_of_large_integers_is_exact(path, axis):
    x = np.array([[2**53 + 1, 2], [2**60, -(2**60) + 1]])
    np.testing.assert_array_equal(exported(path, partial(np.sum, axis=axis), x), x.sum(axis), strict=True)


@pytest.mark.parametrize(
    ("function", "exact", "refused"),
    [
        (lambda x: x[:, 0] ** x[:, 1], [3, 33], [3, 39]),
        (lambda x: x[:, 0] ** x[:, 1], [-3, 33], [2, -1]),
        (lambda x: x.prod(axis=1), [2**26 + 1, -(2**26) - 1], [2**30 + 1, -(2**30) - 1]),
    ],
)
def test_an_integer_power_or_product_is_exact_or_refused(path, function, exact, refused):
    assert exported(path, function, np.array([exact])) == function(np.array([exact]))
    with pytest.raises(Exception, match="reshape"):
        run(path, np.array([refused]))


@pytest.mark.parametrize("name", ["square", "relu", "erf", "sum", "where", "cumsum", "row", "constant"])
@pytest.mark.parametrize("kind", ["elementwise", "other"])
def test_a_primitive_gets_no_rule_from_its_name(path, name, kind):
    def cube(x):
        return x**3

    x, listed = np.array([2, -3], np.float32), name in PRIMITIVES
    defined = Primitive(name, cube, kind=kind, definition=cube, listed=listed)
    np.testing.assert_array_equal(exported(path, defined, x), [8, -27])
    with pytest.raises(tl.TraceError, match=f"{name} cannot be exported"):
        exported(path, Primitive(name, cube, kind=kind, listed=listed), x)


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_a_refused_primitive_is_named_with_its_line(path, name):
    functions = {
        "cofactors": lambda a: PRIMITIVES["cofactors"](a),
        "correlate": lambda a: np.correlate(a[0, 0], a[0, 1]),
        "solve": lambda a: np.linalg.solve(a, a),
    }
    model = Function(functions.get(name, lambda a: getattr(np.linalg, name)(a)))
    with pytest.raises(tl.TraceError, match=rf"^{name} cannot be exported.*\n  at {re.escape(__file__)}.*lambda a:"):
        tl.export_onnx(path, model, np.eye(2)[None])


@pytest.mark.parametrize(
    "function",
    [
        lambda a: tl.scan(lambda a, _: (np.linalg.qr(a).R, None), a, length=2)[0],
        lambda a: tl.cond(a.sum() > 0, lambda a: np.linalg.qr(a).R, np.negative, a),
        lambda a: tl.while_loop(lambda a: a.sum() > 1, lambda a: np.linalg.qr(a).R / 2, a),
    ],
)
def test_a_primitive_with_multiple_results_is_named_within_control_flow(path, function):
    with pytest.raises(tl.TraceError, match=r"^qr cannot be exported"):
        tl.export_onnx(path, Function(function), np.eye(2)[None])
