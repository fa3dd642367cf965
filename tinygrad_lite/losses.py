"""Loss functions, composed from ops.

Each is `loss(prediction, target, *, reduction="mean")`, with "mean", "sum" or "none". A target has the shape of the
prediction, except that `(n,)` and `(n, 1)` are aligned and a scalar stands for every element.
"""

from typing import Any, Literal

import numpy as np

from tinygrad_lite.autograd.logits import LOST
from tinygrad_lite.autograd.tensor import Tensor, as_tensor, is_leaf, logits_of
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.activations import as_floating, log_softmax, softplus
from tinygrad_lite.ops.arithmetic import select, square
from tinygrad_lite.ops.chain_rule import chain
from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.labels import take_labeled
from tinygrad_lite.ops.primitive import Shape, Value
from tinygrad_lite.ops.quiet import quietly

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "huber",
    "kl_divergence",
    "mae",
    "mse",
]

type Reduction = Literal["mean", "sum", "none"]
# The label that `cross_entropy` skips unless it is told another.
IGNORED = -100
# How far rounding, or a small number added before a logarithm, may take probabilities beyond [0, 1].
_TOLERANCE = 1e-4


def mse(prediction: Value, target: Value, *, reduction: Reduction = "mean") -> Tensor:
    """Squared error, (prediction − target)².

    >>> mse([[1.0], [2.0]], [1.0, 4.0])
    Tensor(2.)
    """
    prediction, target = _align(prediction, target)
    return _reduce(square(prediction - target), reduction)


def mae(prediction: Value, target: Value, *, reduction: Reduction = "mean") -> Tensor:
    """Absolute error, |prediction − target|."""
    prediction, target = _align(prediction, target)
    return _reduce(abs(prediction - target), reduction)


def huber(prediction: Value, target: Value, *, delta: float = 1.0, reduction: Reduction = "mean") -> Tensor:
    """Half the squared error up to an error of `delta`, and a straight line beyond."""
    if not delta > 0:
        raise ValueError(f"delta must be positive, not {delta}.")
    prediction, target = _align(prediction, target)
    error = prediction - target
    return _reduce(select(abs(error) <= delta, 0.5 * error**2, delta * (abs(error) - 0.5 * delta)), reduction)


def cross_entropy(
    prediction: Value,
    target: Value,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int = IGNORED,
    reduction: Reduction = "mean",
) -> Tensor:
    """−Σ target · log softmax(prediction), over the last axis.

    `prediction` holds logits, or is the result of `softmax`. `target` holds class labels, or has the shape of the
    prediction and holds class probabilities. `label_smoothing` spreads that fraction of it evenly over the classes.
    Labels equal to `ignore_index` cost nothing and are left out of the mean.

    >>> cross_entropy([[0.0, 0.0]], [1])
    Tensor(0.6931472)
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must lie in [0, 1], not {label_smoothing}.")
    log_probs, target = _log_probabilities(prediction), as_tensor(target)
    if target.shape == log_probs.shape:
        weights = _checked_probabilities(as_tensor(target, log_probs.dtype), "Class probabilities")
        losses, kept = -_weighted(log_probs, weights).sum(axis=-1), None
    else:
        labels, kept = _checked_labels(target, log_probs.shape, ignore_index)
        losses = -take_labeled(log_probs, labels)
    if label_smoothing:
        uniform = log_probs.mean(axis=-1)
        losses = (1 - label_smoothing) * losses - label_smoothing * (
            uniform if kept is None else select(kept, uniform, 0)
        )
    if kept is None or reduction != "mean":
        return _reduce(losses, reduction)
    return _reduce(losses, "sum") / np.maximum(kept.sum(), 1).astype(losses.dtype)  # type: ignore[no-any-return]


def kl_divergence(prediction: Value, target: Value, *, reduction: Reduction = "mean") -> Tensor:
    """Σ target · (log target − log softmax(prediction)), over the last axis, with probabilities in `target`.

    As in `cross_entropy`, `prediction` holds logits or log-probabilities, or is the result of `softmax`.
    """
    log_probs = _log_probabilities(prediction)
    target = as_tensor(target, log_probs.dtype)
    if target.shape != log_probs.shape:
        raise ShapeError(f"The prediction has shape {log_probs.shape}, but the target has shape {target.shape}.")
    target = _checked_probabilities(target, "Target probabilities")
    return _reduce(_weighted(target, np.log(select(target == 0, 1, target)) - log_probs).sum(axis=-1), reduction)


def binary_cross_entropy(prediction: Value, target: Value, *, reduction: Reduction = "mean") -> Tensor:
    """−target · log(prediction) − (1 − target) · log(1 − prediction), for probabilities.

    The result of `sigmoid` is computed from its logits, which is exact at any magnitude. For other probabilities each
    logarithm stops at −100, as in PyTorch, so that a confident mistake costs a finite amount.
    """
    prediction, target = _align(prediction, target)
    if logits_of(prediction, "sigmoid") is not None:
        return binary_cross_entropy_with_logits(prediction, target, reduction=reduction)
    target = _checked_probabilities(target, "Targets")
    prediction = _checked_probabilities(prediction, "Predictions", " For logits, use binary_cross_entropy_with_logits.")
    log_probs = logits_of(prediction, "softmax")
    log_p = np.maximum(np.log(prediction), -100) if log_probs is None else log_probs
    return _reduce(-_weighted(target, log_p) - (1 - target) * np.maximum(np.log1p(-prediction), -100), reduction)


def binary_cross_entropy_with_logits(prediction: Value, target: Value, *, reduction: Reduction = "mean") -> Tensor:
    """The binary cross-entropy of sigmoid(prediction). For a result of `sigmoid`, its logits are used."""
    prediction, target = _align(prediction, target)
    if logits_of(prediction, "softmax") is not None:
        return binary_cross_entropy(prediction, target, reduction=reduction)
    target = _checked_probabilities(target, "Targets")
    carried = logits_of(prediction, "sigmoid")
    logits = prediction if carried is None else carried
    if logits_of(logits, LOST) is not None:
        logits = _reject_probabilities(
            _in_unit_interval(logits), logits, "Use binary_cross_entropy", "tl.sigmoid(prediction)"
        )
    return _reduce(_weighted(target, softplus(-logits)) + _weighted(1 - target, softplus(logits)), reduction)


def are_alignable(first: Shape, second: Shape) -> bool:
    """Whether two shapes are equal but for a last axis of length 1."""
    return first in (second, (*second, 1)) or second == (*first, 1)


@quietly
def _weighted(a: Value, b: Value) -> Value:
    """`a * b`, where a weight of zero cancels an infinite loss."""
    return chain(a, b)


def _align(prediction: Value, target: Value) -> tuple[Tensor, Tensor]:
    """Both as floats of one dtype and shape. Broadcasting would silently compare every row with every other."""
    prediction = as_floating(as_tensor(prediction))
    target = as_tensor(target, prediction.dtype)
    if target.shape in ((), prediction.shape):
        return prediction, target
    if are_alignable(prediction.shape, target.shape):
        return prediction, target.reshape(prediction.shape)
    raise ShapeError(f"The prediction has shape {prediction.shape}, but the target has shape {target.shape}.")


def _log_probabilities(prediction: Value) -> Tensor:
    is_data = not isinstance(prediction, Tensor) or (is_leaf(prediction) and not prediction.requires_grad)
    given = as_tensor(prediction)
    prediction = as_floating(given)
    if prediction.ndim == 0 or prediction.shape[-1] < 2:
        raise ShapeError(
            f"This loss needs two or more classes on the last axis, but the prediction has shape "
            f"{prediction.shape}. For a single output, use binary_cross_entropy_with_logits."
        )
    # Normalising again changes nothing after a softmax over the last axis, and is needed after anything else.
    logits = logits_of(prediction, "softmax")
    if (before_sigmoid := logits_of(prediction, "sigmoid")) is not None:
        logits = before_sigmoid
    remedies = "Pass np.log(prediction)", "tl.log_softmax(prediction)"
    if logits_of(prediction, LOST) is not None:
        logits = _reject_probabilities(_in_unit_interval(prediction), prediction, *remedies)
    elif is_data and logits is None and given.dtype.kind == "f":
        logits = _reject_probabilities(_are_distributions(prediction), prediction, *remedies)
    return log_softmax(prediction if logits is None else logits)  # type: ignore[no-any-return]


def _in_unit_interval(values: Tensor) -> Value:
    return ((values >= -_TOLERANCE) & (values <= 1 + _TOLERANCE)).all()


@quietly
def _are_distributions(values: Tensor) -> Value:
    tolerance = max(_TOLERANCE, 2 * float(np.finfo(values.dtype).eps))
    return _in_unit_interval(values) & (abs(values.sum(axis=-1) - 1) <= tolerance).all()


def _reject_probabilities(are_probabilities: Value, logits: Tensor, remedy: str, alternative: str) -> Any:
    """Raise if the supposed logits are probabilities, which would get a second softmax or sigmoid."""
    message = (
        "This loss takes logits, but the prediction looks like probabilities, and does not carry the logits that they "
        f"were made from. {remedy}. If the values are logits after all, pass {alternative}."
    )
    return require(logits, np.broadcast_to(~are_probabilities, logits.shape), message)


def _checked_labels(target: Tensor, shape: Shape, ignored: int) -> tuple[Tensor, Tensor]:
    """A checked class label for each row of a prediction of `shape` (-1 if it is ignored), and which ones count."""
    rows, classes = shape[:-1], shape[-1]
    if target.shape not in ((), rows, (*rows, 1)):
        raise ShapeError(
            f"The prediction has shape {shape}, so the target must be labels of shape {rows} "
            f"or probabilities of shape {shape}, but it has shape {target.shape}."
        )
    labels: Any = target.detach().reshape(rows) if target.shape else np.broadcast_to(target.detach(), rows)
    valid, kept = (labels >= 0) & (labels < classes), labels != ignored
    if labels.dtype.kind == "f":
        valid = valid & (labels == np.floor(labels))
    message = f"Label {{value}} is not a class: the prediction has {classes}, so labels must be 0 to {classes - 1}."
    return select(kept, require(labels, valid | ~kept, message).astype(np.int32), -1), kept


def _checked_probabilities(values: Tensor, role: str, remedy: str = "") -> Tensor:
    # NaN passes, so that a diverged model is reported as that.
    valid = ~((values < 0) | (values > 1))
    return require(values, valid, f"{role} must lie in [0, 1], but one is {{value}}.{remedy}")  # type: ignore[no-any-return]


def _reduce(losses: Value, reduction: Reduction) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    result: Tensor = losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()
    return result
