"""Values, gradients and strictness of the losses."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_lite as tl
from tinygrad_lite import losses
from tinygrad_lite.testing import fuzz_gradients

RANDOM = np.random.default_rng(0)
SCORES, NUMBERS = 2 * RANDOM.standard_normal((2, 5, 3))
CHANCES, SHARES = tl.sigmoid(SCORES), tl.softmax(NUMBERS)
LABELS = np.array([0, 2, 1, 1, 0])
ELEMENTWISE = [losses.mse, losses.mae, losses.huber, losses.binary_cross_entropy]
ELEMENTWISE += [losses.binary_cross_entropy_with_logits]


@pytest.fixture(params=[lambda function: function, tl.jit], ids=["eager", "compiled"])
def run(request):
    """Calls a function with arrays for arguments."""
    return lambda function, *arguments: request.param(function)(*map(tl.Tensor, arguments))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("name", "their_name", "prediction", "target", "options"),
    [
        ("mse", "mse_loss", SCORES, NUMBERS, {}),
        ("mae", "l1_loss", SCORES, NUMBERS, {}),
        ("huber", "huber_loss", SCORES, NUMBERS, {"delta": 1.5}),
        ("cross_entropy", "cross_entropy", SCORES, LABELS, {}),
        ("cross_entropy", "cross_entropy", SCORES, LABELS, {"label_smoothing": 0.2, "ignore_index": 1}),
        ("cross_entropy", "cross_entropy", SCORES, np.where(LABELS, LABELS, -100), {}),
        ("cross_entropy", "cross_entropy", SCORES, SHARES, {"label_smoothing": 0.2}),
        ("binary_cross_entropy", "binary_cross_entropy", CHANCES, SHARES, {}),
        ("binary_cross_entropy_with_logits", "binary_cross_entropy_with_logits", SCORES, SHARES, {}),
    ],
)
def test_values_and_gradients_are_pytorchs(name, their_name, prediction, target, options, reduction):
    torch = pytest.importorskip("torch")
    ours, theirs = tl.Tensor(prediction, requires_grad=True), torch.tensor(prediction, requires_grad=True)
    our_loss = getattr(losses, name)(ours, target, reduction=reduction, **options)
    their_loss = getattr(torch.nn.functional, their_name)(theirs, torch.tensor(target), reduction=reduction, **options)
    our_loss.sum().backward()
    their_loss.sum().backward()
    assert_allclose(our_loss.numpy(), their_loss.detach(), rtol=1e-12)
    assert_allclose(ours.grad.numpy(), theirs.grad, rtol=1e-10)


def test_kl_divergence_is_a_mean_over_rows():
    expected = (SHARES * np.log(SHARES / tl.softmax(SCORES))).sum(axis=1).mean()
    assert losses.kl_divergence(SCORES, SHARES).item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("loss", ELEMENTWISE)
def test_gradients_of_elementwise_losses(loss):
    prediction = (0.05, 0.95) if loss is losses.binary_cross_entropy else (-3, 3)
    fuzz_gradients(loss, "(n,k),(n,k)", domain=[prediction, (0.05, 0.95)])


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: losses.cross_entropy(x, tl.softmax(y), label_smoothing=0.1),
        lambda x, y: losses.cross_entropy(x, np.arange(len(y)) % 3, label_smoothing=0.1, ignore_index=1),
        lambda x, y: losses.cross_entropy(tl.softmax(x), np.arange(len(y)) % 3, reduction="none"),
        lambda x, y: losses.kl_divergence(x, tl.softmax(y)),
        lambda x, y: losses.binary_cross_entropy(tl.sigmoid(x), tl.sigmoid(y)),
        lambda x, y: losses.binary_cross_entropy(tl.softmax(x), tl.sigmoid(y)),
    ],
)
def test_gradients_of_losses_over_classes(loss):
    fuzz_gradients(loss, "(n,3),(n,3)")


def test_a_column_is_aligned_with_a_flat_array(run):
    assert run(losses.mse, [[1], [2], [3]], [1, 2, 3]).item() == 0
    assert run(losses.mse, [1, 2, 3], [[1], [2], [3]]).item() == 0


@pytest.mark.parametrize("loss", ELEMENTWISE)
def test_only_a_scalar_target_broadcasts(loss):
    assert loss(CHANCES, 1).item() == loss(CHANCES, np.ones((5, 3))).item()
    with pytest.raises(tl.ShapeError, match=r"\(5, 3\).*\(3,\)"):
        loss(CHANCES, np.ones(3))


@pytest.mark.parametrize(("loss", "expected"), [(losses.mse, 900), (losses.mae, 30), (losses.huber, 29.5)])
def test_bytes_do_not_wrap_around(run, loss, expected):
    assert run(loss, np.uint8([10]), np.uint8([40])).item() == expected


@pytest.mark.parametrize("squash", [tl.softmax, tl.log_softmax])
def test_softmax_and_sigmoid_are_never_applied_twice(run, squash):
    assert run(lambda x, y: losses.cross_entropy(squash(x), y), [[20.0, 0, 0]], [0]).item() < 1e-6


def test_logits_are_carried_through_a_reshape(run):
    loss = run(lambda x, y: losses.cross_entropy(tl.softmax(x).reshape(-1, 3), y), [[[200.0, 0, 0]]], [1])
    assert loss.item() == 200


@pytest.mark.parametrize(
    "loss",
    [
        losses.binary_cross_entropy_with_logits,
        lambda x, y: losses.binary_cross_entropy(tl.sigmoid(x), y),
        lambda x, y: losses.binary_cross_entropy_with_logits(tl.sigmoid(x), y),
    ],
)
@pytest.mark.parametrize(("logit", "value", "slope"), [(0.0, np.log(2), -0.5), (-60.0, 60, -1)])
def test_binary_cross_entropy_is_exact_at_any_logit(run, loss, logit, value, slope):
    results = run(tl.value_and_grad(loss), logit, 1.0)
    assert [result.item() for result in results] == pytest.approx([value, slope])


def test_certain_probabilities_cost_a_finite_amount(run):
    loss = partial(losses.binary_cross_entropy, reduction="none")
    assert run(loss, [0.0, 1, 0, 1], [0, 1, 1, 0]).numpy().tolist() == [0, 0, 100, 100]
    assert np.isfinite(run(tl.grad(lambda x, y: loss(x, y).sum()), [0.0, 1, 0, 1], [0, 1, 1, 0]).numpy()).all()


@pytest.mark.parametrize(
    ("loss", "target"),
    [(losses.cross_entropy, [0]), (losses.cross_entropy, [[1, 0]]), (losses.kl_divergence, [[1, 0]])],
)
def test_a_masked_class_adds_no_nan(run, loss, target):
    value, gradient = run(tl.value_and_grad(loss), [[0, -np.inf]], target)
    assert (value.item(), gradient.numpy().tolist()) == (0, [[0, 0]])


def test_a_batch_of_ignored_labels_costs_nothing(run):
    assert run(losses.cross_entropy, SCORES, np.full(5, -100)).item() == 0


@pytest.mark.parametrize(
    "labels", [LABELS.astype(np.uint8), LABELS * 1.0, LABELS[:, None], np.eye(3, dtype=bool)[LABELS]]
)
def test_labels_come_in_any_form(run, labels):
    expected = -tl.log_softmax(SCORES)[range(5), LABELS].mean()
    assert run(losses.cross_entropy, SCORES, labels).item() == pytest.approx(expected, rel=1e-12)


def test_byte_labels_may_be_fewer_than_the_classes(run):
    assert run(losses.cross_entropy, np.zeros((2, 300)), np.uint8([156, 255])).item() == pytest.approx(np.log(300))


@pytest.mark.parametrize("label", [4, -1, 1.5, 2**32])
def test_a_label_that_is_no_class_is_refused(run, label):
    with pytest.raises(tl.RangeError, match=f"Label {label} .* 0 to 3"):
        run(losses.cross_entropy, np.zeros((2, 4)), [0, label])


def test_logits_are_not_taken_for_probabilities(run):
    with pytest.raises(tl.RangeError, match=r"\[0, 1\].* 2.*binary_cross_entropy_with_logits"):
        run(losses.binary_cross_entropy, [0.5, 2], [0, 1])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: losses.cross_entropy(np.zeros((3, 1)), [0, 1, 0]), "binary_cross_entropy_with_logits"),
        (lambda: losses.cross_entropy(SCORES, [0, 1]), r"labels of shape \(5,\).*\(2,\)"),
        (lambda: losses.cross_entropy(SCORES, LABELS, label_smoothing=2), "label_smoothing"),
        (lambda: losses.kl_divergence(SCORES, np.log(SHARES)), r"\[0, 1\]"),
        (lambda: losses.binary_cross_entropy_with_logits([0.0], [-1]), r"Targets must lie in \[0, 1\]"),
        (lambda: losses.huber(SCORES, NUMBERS, delta=0), "delta"),
        (lambda: losses.mse(SCORES, NUMBERS, reduction="average"), "'mean', 'sum' or 'none'"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
