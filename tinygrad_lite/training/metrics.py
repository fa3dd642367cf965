"""The loss and the metrics over a whole pass. None of them depends on how the rows were cut into batches."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_lite import losses, trees
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.training.data import Chunk
from tinygrad_lite.training.objective import BINARY, CATEGORICAL, Objective
from tinygrad_lite.training.tables import Array

type Metric = str | Callable[[Any, Any], float]
type Metrics = Sequence[Metric] | Mapping[str, Metric]


def named_metrics(metrics: Metrics | Metric | None) -> dict[str, Metric]:
    """Each metric under the name that it is reported by."""
    if isinstance(metrics, Mapping):
        named = dict(metrics)
    else:
        listed = [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics or ())
        named = {_name(metric): metric for metric in listed}
        if len(named) < len(listed):
            raise ValueError("Two metrics have the same name. Pass a dict from name to metric.")
    for name, metric in named.items():
        if name == "loss" or not (callable(metric) or metric in _BUILT_IN):
            raise ValueError(f"Unknown metric {name!r}. Pass a function (y_true, y_pred) or one of {list(_BUILT_IN)}.")
    return named


def _name(metric: Any) -> str:
    return metric if isinstance(metric, str) else getattr(getattr(metric, "func", metric), "__name__", "metric")


class _RunningSum:
    """A float64 sum over rows, added strictly in order so that its bits do not depend on the chunks either."""

    def __init__(self) -> None:
        self.value: Any = 0.0

    def add(self, rows: Array) -> None:
        running = rows.astype(np.float64)
        running[0] += self.value
        self.value = np.add.accumulate(running, out=running)[-1]


class MetricTracker:
    """Accumulates the loss and the metrics from the per-batch reports of one pass."""

    def __init__(self, objective: Objective, metrics: dict[str, Metric]) -> None:
        self._loss, self._count, self.batches = _RunningSum(), 0, 0
        self._metrics = {
            name: _BUILT_IN[metric](objective) if isinstance(metric, str) else _CustomMetric(metric)
            for name, metric in metrics.items()
        }

    @property
    def loss(self) -> float:
        return float(self._loss.value / (self._count or 1))

    def add(self, chunk: Chunk, report: dict[str, Any]) -> None:
        means, counts, (batches, rows) = report["loss"], report.get("count"), chunk.stacks[0].shape[:2]
        if batches == 1:  # For a source of batches, on which Python's floats are ten times as quick.
            count = rows if counts is None else counts.item()
            self._loss.value += means.item() * count
        else:
            count = batches * rows if counts is None else int(counts.sum())
            self._loss.add(means.astype(np.float64) * (rows if counts is None else counts))
        self._count += count
        if self._metrics:
            pair = chunk.targets, report.get("sigmoid", report.get("prediction"))
            target, prediction = trees.map_leaves(merge_batch_axes, pair)
            for metric in self._metrics.values():
                metric.add(target, prediction, "sigmoid" in report)
        self.batches += batches

    def results(self) -> dict[str, float]:
        return {"loss": self.loss} | {name: _number(name, metric.result()) for name, metric in self._metrics.items()}

    def running_results(self) -> dict[str, float]:
        """The results so far, without custom metrics, which would go through all earlier rows at each step."""
        totals = {name: metric for name, metric in self._metrics.items() if not isinstance(metric, _CustomMetric)}
        return {"loss": self.loss} | {name: metric.result() for name, metric in totals.items()}


def results_by_epoch(
    objective: Objective, metrics: dict[str, Metric], chunk: Chunk, report: dict[str, Any], epochs: int
) -> list[dict[str, float]]:
    """The results of each of several epochs, whose batches make up the chunk."""
    length = chunk.batches // epochs
    if not metrics:  # The same sums as a tracker's, for all epochs at once.
        means = report["loss"].astype(np.float64).reshape(epochs, length)
        counts = np.broadcast_to(report.get("count", chunk.batch_size), chunk.batches).reshape(epochs, length)
        totals = np.add.accumulate(means * counts, axis=1)[:, -1]
        return [{"loss": loss} for loss in (totals / np.maximum(counts.sum(axis=1), 1)).tolist()]
    trackers = [MetricTracker(objective, metrics) for _ in range(epochs)]
    for start, tracker in zip(range(0, chunk.batches, length), trackers, strict=True):
        part = trees.map_leaves(operator.itemgetter(slice(start, start + length)), report)
        tracker.add(chunk.slice_batches(start, start + length), part)
    return [tracker.results() for tracker in trackers]


def _number(name: str, result: Any) -> float:
    if result is None or np.size(result) != 1:
        raise TypeError(f"The metric {name!r} must return one number, such as a mean over rows, not {result!r:.60}.")
    return float(np.asarray(result).item())


def merge_batch_axes(stack: Array) -> Array:
    """The rows of all batches in one axis."""
    if stack.ndim < 2:
        raise ShapeError("The model must return one row of output for each row of input, but it returned a scalar.")
    return stack.reshape(stack.shape[0] * stack.shape[1], *stack.shape[2:])


def concatenated(parts: list[Any]) -> Any:
    """Trees of arrays, joined leaf by leaf."""
    columns = list(zip(*[trees.flatten(part)[0] for part in parts], strict=True))
    if any(array.shape[1:] != column[0].shape[1:] for column in columns for array in column):
        raise ShapeError("A function as a metric gets all rows in one array, so pad the batches to one shape.")
    return trees.unflatten(trees.flatten(parts[0])[1], [np.concatenate(column) for column in columns])


class _CustomMetric:
    """A user's metric, which gets the whole set."""

    def __init__(self, function: Callable[[Any, Any], float]) -> None:
        self._function = function
        self._pairs: list[tuple[Any, Any]] = []

    def add(self, target: Any, prediction: Any, is_sigmoid: bool) -> None:
        # A source may refill its arrays for the next batch.
        self._pairs.append((trees.map_leaves(np.array, target), prediction))

    def result(self) -> float:
        target, prediction = concatenated(self._pairs)
        if isinstance(target, np.ndarray) and getattr(prediction, "shape", None) == (*target.shape, 1):
            prediction = prediction[..., 0]  # Else `y_true - y_pred` would compare every row with every other.
        elif isinstance(prediction, np.ndarray) and getattr(target, "shape", None) == (*prediction.shape, 1):
            prediction = prediction[..., None]
        return self._function(target, prediction)


class _Accuracy:
    """Categorical or binary accuracy.

    If the loss does not tell whether outputs are classes, probabilities or logits, only the whole data set can. So the
    accuracy is counted under each interpretation.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._correct = dict.fromkeys(("classes", "probabilities", "logits"), 0)
        self._counts = dict(self._correct)
        self._has_classes, self._has_logits = True, False

    def add(self, target: Any, prediction: Any, is_sigmoid: bool) -> None:
        _check_single("accuracy", target, prediction)
        function = self._objective.function
        if target.size != prediction.size:
            self._add_classes(target, prediction)
        elif function in CATEGORICAL:
            self._add_classes(target.argmax(axis=-1), prediction)
        else:
            target, prediction = _aligned("accuracy", target, prediction)
            if abs(extreme := target.flat[abs(target).argmax()]) > 1:
                raise ValueError(
                    f"'accuracy' needs an output for each class, or yes-or-no targets, but one is {extreme:g}. "
                    "For amounts, use 'mae' or 'r2'."
                )
            self._has_classes = self._has_classes and function not in BINARY and _are_distributions(target)
            if self._has_classes:
                self._add_classes(target.argmax(axis=-1), prediction)
            self._has_logits = self._has_logits or (not is_sigmoid and self._are_logits(target, prediction))
            self._count("probabilities", (prediction > 0.5) == (target > 0.5))
            self._count("logits", (prediction > 0) == (target > 0.5))

    def result(self) -> float:
        interpretation = "classes" if self._has_classes else "logits" if self._has_logits else "probabilities"
        return self._correct[interpretation] / max(self._counts[interpretation], 1)

    def _add_classes(self, labels: Array, prediction: Array) -> None:
        labels, chosen = _aligned("accuracy", labels, prediction.argmax(axis=-1))
        ignored = self._objective.ignored_label
        self._count("classes", labels == chosen if ignored is None else (labels == chosen)[labels != ignored])

    def _are_logits(self, target: Array, prediction: Array) -> bool:
        if self._objective.function in BINARY:
            return self._objective.function is losses.binary_cross_entropy_with_logits
        leaves_unit_interval = not self._objective.is_built_in and (prediction.min() < 0 or prediction.max() > 1)
        return bool(leaves_unit_interval or target.min() < 0)

    def _count(self, interpretation: str, are_correct: Array) -> None:
        self._correct[interpretation] += int(np.count_nonzero(are_correct))
        self._counts[interpretation] += are_correct.size


def _are_distributions(target: Array) -> bool:
    """Whether each row spreads a total of 1 over several classes, as one-hot rows do."""
    return target.ndim > 1 and target.shape[-1] > 1 and bool((abs(target.sum(axis=-1) - 1) < 1e-3).all())


class _MeanAbsoluteError:
    def __init__(self, objective: Objective) -> None:
        self._errors, self._count = _RunningSum(), 0

    def add(self, target: Any, prediction: Any, is_sigmoid: bool) -> None:
        target, prediction = _aligned("mae", target, prediction)
        self._errors.add(abs(target.astype(np.float64) - prediction).ravel())
        self._count += target.size

    def result(self) -> float:
        return float(self._errors.value) / self._count


class _RSquared:
    """1 − Σ(y − ŷ)² / Σ(y − ȳ)², averaged over the outputs on the last axis, as in scikit-learn."""

    def __init__(self, objective: Objective) -> None:
        self._errors, self._offsets, self._squares, self._rows = _RunningSum(), _RunningSum(), _RunningSum(), 0

    def add(self, target: Any, prediction: Any, is_sigmoid: bool) -> None:
        target, prediction = _aligned("r2", target, prediction)
        columns = target.shape[-1] if target.ndim > 1 else 1
        target, prediction = target.astype(np.float64).reshape(-1, columns), prediction.reshape(-1, columns)
        if not self._rows:
            self._origin = target[0]  # Squares about a typical value do not cancel for data far from zero.
        if columns != len(self._origin):
            raise ShapeError(f"'r2' needs the outputs on the last axis, but got {len(self._origin)}, then {columns}.")
        self._errors.add((target - prediction) ** 2)
        self._offsets.add(target - self._origin)
        self._squares.add((target - self._origin) ** 2)
        self._rows += len(target)

    def result(self) -> float:
        errors, total_squares = self._errors.value, self._squares.value - self._offsets.value**2 / self._rows
        return float(
            np.mean(
                np.where(total_squares > 0, 1 - errors / np.where(total_squares > 0, total_squares, 1), errors == 0)
            )
        )


def _check_single(name: str, target: Any, prediction: Any) -> None:
    if not isinstance(target, np.ndarray) or not isinstance(prediction, np.ndarray):
        raise TypeError(f"The metric {name!r} needs one output and one target. For several, pass a function.")


def _aligned(name: str, target: Any, prediction: Any) -> tuple[Array, Array]:
    _check_single(name, target, prediction)
    if not losses.are_alignable(prediction.shape, target.shape):
        raise ShapeError(f"The metric {name!r} cannot compare rows of {prediction.shape[1:]} with {target.shape[1:]}.")
    return target.reshape(prediction.shape), prediction


_BUILT_IN: dict[str, Callable[[Objective], Any]] = {"accuracy": _Accuracy, "mae": _MeanAbsoluteError, "r2": _RSquared}
