"""Primitives that return a tuple: eager and compiled, to any order, and within control flow."""

import numpy as np
import pytest

import tinygrad_lite as tl
from tests.ops.comparing import assert_same, gradients
from tinygrad_lite.ops.primitive import Primitive
from tinygrad_lite.testing import gradcheck

X = np.array([[0.9, -0.4], [0.3, 1.7]])


def forward(x):
    return np.sin(x), np.cos(x), np.sum(x > 0)


def vjp(g, y, x):
    return g.get(0, 0) * y[1] - g.get(1, 0) * y[0]


def types(x):
    return [(x.shape, x.dtype), (x.shape, x.dtype), ((), np.dtype(np.intp))]


def sincos_with(**options):
    return Primitive("sincos", forward, vjp, multiple_results=True, listed=False, **options)


def factors(x):
    values, vectors = np.linalg.eigh(x @ x.T)
    return vectors**2 * np.log1p(values), np.linalg.qr(x).R, np.linalg.slogdet(x).sign


FUNCTIONS = {
    "by example": sincos_with(),
    "shape rule": sincos_with(shape_rule=types),
    "definition": sincos_with(definition=forward),
    "factors": factors,
}


def mixed(f, x):
    a, b, count = f(x)
    return x + a * b * count / 8


def in_scan(f, x):
    return tl.scan(lambda carry, row: (mixed(f, carry) + row, f(carry)[1] * f(x)[0]), x, x)


def in_cond(f, x):
    return [tl.cond(x.sum() > limit, lambda x: mixed(f, x), lambda x: f(x)[1], x) for limit in (0, 9)]


def in_while_loop(f, x):
    return tl.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, mixed(f, c[1]) + f(x)[0] / 4), (0, x))[1]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_to_third_order(name):
    gradcheck(lambda x: mixed(FUNCTIONS[name], x), X, order=3)


@pytest.mark.parametrize(
    ("context", "name"),
    [
        (mixed, "definition"),
        *[(each, n) for each in (in_scan, in_cond, in_while_loop) for n in ("by example", "factors")],
    ],
)
def test_compiled_values_and_two_orders_of_gradients_equal_eager_ones(context, name):
    def function(x):
        return context(FUNCTIONS[name], x)

    def everything(x):
        return function(x), gradients(function, x), gradients(lambda x: gradients(function, x), x)

    assert_same(tl.jit(everything)(tl.Tensor(X)), everything(tl.Tensor(X)), 1e-9)


def test_a_compiled_backward_pass_through_a_branch():
    x = tl.Tensor(X, requires_grad=True)
    tl.jit(lambda: tl.cond(x.sum() > 0, lambda: FUNCTIONS["shape rule"](x)[0].sum(), x.sum).backward())()
    np.testing.assert_allclose(x.grad.numpy(), np.cos(X))


def test_one_host_call_gives_all_results():
    calls = []
    counted = Primitive(
        "counted", lambda x: calls.append(0) or forward(x), multiple_results=True, shape_rule=types, listed=False
    )
    assert_same(tl.jit(counted)(X), forward(X), 0)
    assert len(calls) == 1


def test_only_float_results_of_a_recorded_value_require_a_gradient():
    x, sincos = tl.Tensor(X, requires_grad=True), FUNCTIONS["shape rule"]
    assert [each.requires_grad for each in sincos(x)] == [True, True, False]
    assert not any(each.requires_grad for each in sincos(tl.jit(lambda x: 2 * x)(x)))
    with tl.no_grad():
        assert not any(each.requires_grad for each in sincos(x))


def test_a_drawing_has_a_box_for_the_operation_and_for_each_result_used():
    u, s, _ = np.linalg.svd(tl.Tensor(X, requires_grad=True))
    drawing = tl.draw(u * s)
    assert (drawing.count('"svd"'), drawing.count('"result')) == (1, 2)


def test_an_anomaly_names_the_operation_that_produced_it():
    x = tl.Tensor(np.eye(2), requires_grad=True)
    with pytest.raises(FloatingPointError, match=f"eigh produced NaN.*{__name__.split('.')[-1]}"), tl.detect_anomaly():
        np.linalg.eigh(x).eigenvectors.sum().backward()
    with pytest.raises(FloatingPointError, match="sqrt produced"), tl.detect_anomaly():
        np.sqrt(np.linalg.slogdet(x).logabsdet).backward()
