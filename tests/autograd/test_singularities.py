"""Higher derivatives through a root or a norm at 0 are right or refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_lite as tl
from tinygrad_lite.testing import gradcheck

norm, ZEROS, ONES = np.linalg.norm, np.zeros(2), np.ones(2)


def matern(distance):
    scaled = 5**0.5 * distance
    return (1 + scaled + scaled**2 / 3) * np.exp(-scaled)


def in_a_loop(f):
    return lambda w: tl.scan(lambda total, _: (total + f(w), None), w.sum() * 0, length=4)[0]


SMOOTH = {
    "norm": lambda w: norm(w) ** 2,
    "two norms": lambda w: norm(w) * norm(2 * w),
    "sqrt": lambda w: matern(np.sqrt(w @ w)),
    "power": lambda w: matern(np.sum(w**2) ** 0.5),
    "abs": lambda w: matern(abs(w[0] - w[1])),
    "std": lambda w: np.std(w) ** 2,
    "hypot": lambda w: np.cos(np.hypot(*w)),
    "arccos": lambda w: np.arccos(np.cos(w[0])) ** 2,
    "kept branch": lambda w: np.where(w[0] < 1, norm(w) ** 2, 0),
    "abs in a branch": lambda w: tl.cond(w[1] < 1, abs, np.sin, w[0]) ** 2,
    "abs in a loop": lambda w: tl.scan(lambda _, x: (None, abs(x)), None, w)[1][0] ** 2,
    "loop": in_a_loop(lambda w: norm(w) ** 2),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_the_gradient_is_given_and_the_hessian_refused(name, run):
    assert_allclose(run(tl.grad(SMOOTH[name]), ZEROS), 0)
    with pytest.raises(tl.RangeError, match=r"higher derivative.*without the root"):
        run(tl.hessian(SMOOTH[name]), ZEROS)
    gradcheck(SMOOTH[name], ZEROS, order=2)


@pytest.mark.parametrize(
    "second",
    [
        lambda f: tl.grad(lambda y: tl.grad(lambda x: f(x - y))(ZEROS)[0]),
        lambda f: lambda w: tl.jvp(tl.grad(f), (w,), (ONES,)),
        lambda f: tl.grad(lambda w: tl.jvp(f, (w,), (ONES,))[1]),
        lambda f: lambda w: tl.jvp(lambda w: tl.jvp(f, (w,), (ONES,))[1], (w,), (ONES,)),
    ],
    ids=["mixed", "forward over reverse", "reverse over forward", "forward over forward"],
)
def test_every_way_to_a_second_derivative_is_refused(second, run):
    with pytest.raises(tl.RangeError, match="higher derivative"):
        run(second(lambda w: matern(norm(w))), ZEROS)


def test_a_gradient_that_could_be_differentiated_is_refused_only_when_it_is():
    w = tl.Tensor(ZEROS, requires_grad=True)
    gradient = tl.grad(SMOOTH["norm"])(w)
    assert gradient.tolist() == [0, 0]
    with pytest.raises(tl.RangeError, match="higher derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda w: np.where(w > 0, np.sqrt(w), w**2).sum(), [2, -0.25]),
        (lambda w: np.where(w[:, None] > 0, np.tanh(np.sqrt(w)[:, None] @ np.zeros((1, 3))), 0).sum(), [0, 0]),
        (lambda w: np.sqrt(w)[1], [0, -0.25]),
        (lambda w: norm(w, np.inf) ** 2, [0, 2]),
        (lambda w: (np.unwrap(w) ** 2).sum(), [2, 2]),
        (lambda w: (np.sqrt(w) * [0, 1]).sum(), [0, -0.25]),
        (lambda w: (np.maximum(np.sqrt(w), 0.5) ** 4).sum(), [0, 2]),
        (lambda w: np.sqrt(tl.relu(2 * w - 1)).sum(), [0, -1]),
        (lambda w: (w**2).sum() + 0.1 * abs(w).sum(), [2, 2]),
        (lambda w: (norm(np.array([[0.0], [3.0]]) / w[1], axis=1) ** 2).sum(), [0, 54]),
        (in_a_loop(lambda w: np.where(w > 0, np.sqrt(w), w**2).sum()), [8, -1]),
    ],
)
def test_a_singular_point_that_has_no_effect_adds_nothing(f, expected, run):
    assert_allclose(run(tl.hessian(f), np.array([0.0, 1.0])), np.diag(expected), atol=1e-12)


def test_rows_of_a_gradient_may_be_discarded_afterwards(run):
    def penalty(x):
        slopes = tl.grad(lambda x: (norm(x, axis=1) ** 2).sum())(x)
        return np.where(x.any(axis=1, keepdims=True), slopes, 0).sum()

    assert_allclose(run(tl.grad(penalty), np.array([ZEROS, ONES])), [[0, 0], [2, 2]])
