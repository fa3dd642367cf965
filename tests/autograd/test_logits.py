"""Probabilities keep their logits, or are refused where logits are expected."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_lite as tl
from tinygrad_lite import losses
from tinygrad_lite.testing import gradcheck

SCORES, LABELS = np.array([[4.0, 0, 0], [0, 4, 0]]), np.array([0, 1])
LOSS = np.log1p(2 * np.exp(-4))
MOVES = [
    lambda p: p[[0, 1]],
    lambda p: p[np.array([True, True])],
    lambda p: np.concatenate([p[:1], p[1:]]),
    lambda p: np.stack(list(p)),
    lambda p: np.tile(p, (2, 1))[2:].copy(),
    lambda p: tl.scan(lambda carry, row: (carry, row), None, np.repeat(p, 3, 0))[1][::3],
]
ARITHMETIC = [
    lambda p: p * 1,
    lambda p: p + 1e-7,
    lambda p: np.clip(p, 1e-7, 1),
    lambda p: np.stack([p, p]).mean(0),
    lambda p: np.where([[True], [False]], p, p),
    lambda p: (p @ np.eye(3))[[0, 1]],
    lambda p: tl.scan(lambda carry, row: (carry, row * 1), None, p)[1],
]


@pytest.mark.parametrize("move", MOVES)
def test_moved_probabilities_give_the_same_loss_and_gradient(move, differentiate):
    value, gradient = differentiate(lambda x: losses.cross_entropy(move(tl.softmax(x)), LABELS), SCORES)
    assert_allclose(value, LOSS)
    assert_allclose(gradient, (tl.softmax(SCORES) - np.eye(2, 3)) / 2)
    value, _ = differentiate(lambda x: losses.binary_cross_entropy_with_logits(move(tl.sigmoid(x)), 0), 50 * SCORES)
    assert_allclose(value, (400 + 4 * np.log(2)) / 6)


@pytest.mark.parametrize("change", ARITHMETIC)
def test_probabilities_that_lost_their_logits_are_refused(change, run):
    with pytest.raises(tl.RangeError, match=r"np\.log\(prediction\)"):
        run(lambda x: losses.cross_entropy(change(tl.softmax(x)), LABELS), tl.Tensor(SCORES))
    with pytest.raises(tl.RangeError, match="Use binary_cross_entropy"):
        run(lambda x: losses.binary_cross_entropy_with_logits(change(tl.sigmoid(x)), 0), tl.Tensor(SCORES))
    loss = run(lambda x: losses.cross_entropy(np.log(change(tl.softmax(x))), LABELS), tl.Tensor(SCORES))
    assert_allclose(loss.item(), LOSS, rtol=1e-4)


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, tl.Tensor])
@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.kl_divergence])
def test_plain_probabilities_are_refused(loss, form, run):
    with pytest.raises(tl.RangeError, match="looks like probabilities"):
        run(loss, form(tl.softmax(SCORES)), np.eye(2, 3))


@pytest.mark.parametrize(
    "logits", [lambda x: 30 * tl.sigmoid(x), lambda x: x / 8 * tl.sigmoid(x), lambda x: (x / 4).detach()]
)
def test_logits_that_were_made_with_a_sigmoid_or_are_small_are_still_logits(logits, run):
    expected = -np.diag(tl.log_softmax(logits(tl.Tensor(SCORES)).numpy())).mean()
    assert_allclose(run(lambda x: losses.cross_entropy(logits(x), LABELS), tl.Tensor(SCORES)).item(), expected)


@pytest.mark.parametrize(("log", "scale"), [(np.log, 1), (np.log2, np.log(2)), (np.log10, np.log(10))])
def test_the_logarithm_of_probabilities_is_exact(log, scale, differentiate):
    value, gradient = differentiate(lambda x: log(tl.softmax(x)[[1]]) * scale, [200.0, 0.0])
    assert_allclose([*value, *gradient], [-200, -1, 1], rtol=1e-6)
    assert_allclose(
        differentiate(lambda x: log(tl.sigmoid(x)) * scale, [-200.0, 0]), [[-200, -np.log(2)], [1, 0.5]], rtol=1e-6
    )
    gradcheck(lambda x: log(tl.softmax(x)) + log(tl.sigmoid(x)), np.array([-300.0, 0, 1]), order=2)


@pytest.mark.parametrize(
    ("squash", "loss", "expected"),
    [
        (tl.sigmoid, lambda p: losses.binary_cross_entropy(p, [1, 0], reduction="sum"), [-2, 2]),
        (tl.softmax, lambda p: losses.cross_entropy(p, 0), [-1, 1]),
        (tl.softmax, lambda p: -np.log(p[0]), [-2, 0]),
    ],
)
def test_probabilities_retain_their_gradient(squash, loss, expected):
    x = tl.Tensor([0.0, 0.0], requires_grad=True)
    (p := squash(x)).retain_grad()
    loss(p).backward()
    assert_allclose([p.grad.numpy(), x.grad.numpy()], [expected, [-0.5, 0.5]])


def test_it_is_too_late_to_retain_a_gradient_that_a_loss_passes_by():
    losses.cross_entropy(p := tl.softmax(tl.Tensor([0.0, 0.0], requires_grad=True)), 0)
    with pytest.raises(RuntimeError, match="before the loss"):
        p.retain_grad()
