"""What a network's outputs mean, under the names that scikit-learn gives to `out_activation_`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.metrics import r2_score

from tinygrad_lite import losses
from tinygrad_lite.ops.activations import linear, sigmoid, softmax
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.training.tables import Array


class Head(NamedTuple):
    """Functions of the last layer's raw outputs."""

    activation: Callable[[Value], Value]
    row_losses: Callable[[Value, Value], Value]
    score: Callable[[Array, Array, Array | None], float]


def _class_losses(outputs: Value, labels: Value) -> Value:
    return losses.cross_entropy(outputs, labels, reduction="none")


def _label_losses(outputs: Value, indicators: Value) -> Value:
    return losses.binary_cross_entropy_with_logits(outputs, indicators, reduction="none").sum(axis=1)


def _half_squared_errors(outputs: Value, targets: Value) -> Value:
    return 0.5 * losses.mse(outputs, targets, reduction="none").sum(axis=1)


def _half_poisson_deviances(outputs: Value, counts: Value) -> Value:
    logarithms = np.log(np.where(counts > 0, counts, 1))
    return (counts * (logarithms - outputs - 1) + np.exp(outputs)).sum(axis=1)


def _class_accuracy(outputs: Array, labels: Array, weights: Array | None) -> float:
    return float(np.average(outputs.argmax(axis=1) == labels, weights=weights))


def _label_accuracy(outputs: Array, indicators: Array, weights: Array | None) -> float:
    return float(np.average(((outputs > 0) == indicators).all(axis=1), weights=weights))


def _r_squared(predictions: Array, targets: Array, weights: Array | None) -> float:
    return float(r2_score(targets, predictions, sample_weight=weights)) if np.isfinite(predictions).all() else -np.inf


HEADS = {
    "softmax": Head(softmax, _class_losses, _class_accuracy),
    "logistic": Head(sigmoid, _label_losses, _label_accuracy),
    "identity": Head(linear, _half_squared_errors, _r_squared),
    "exp": Head(np.exp, _half_poisson_deviances, lambda outputs, *rest: _r_squared(np.exp(outputs), *rest)),
}
