"""The classes of the targets, and the weights that `class_weight` gives them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tinygrad_lite.training.tables import Array, Table

type ClassWeight = Mapping[Any, float] | str | None


def class_labels(targets: Table) -> Array | None:
    """Each row's class, if the targets are whole numbers, booleans or one-hot rows."""
    if len(targets.shape) > 2:
        return None
    return _labels(targets, is_one_hot=targets.shape[1:] not in ((), (1,)))


def _labels(targets: Table, is_one_hot: bool) -> Array | None:
    """The classes, without the last axis if that is one-hot or of length 1. None if the targets are no such thing."""
    drops_axis = is_one_hot or targets.shape[1:][-1:] == (1,)
    labels = np.empty(targets.shape[:-1] if drops_axis else targets.shape, np.int64)
    for start, block in targets.blocks():
        if block.dtype.kind == "f" and ((block != np.floor(block)) | (abs(block) > 2**53)).any():
            return None
        if is_one_hot and ((block < 0).any() or (block.sum(axis=-1) != 1).any()):
            return None
        labels[start : start + len(block)] = (
            block.argmax(axis=-1) if is_one_hot else block.reshape(-1, *labels.shape[1:])
        )
    return labels


class ClassWeights:
    """Gives each label a weight. "balanced" gives each class the same total; a dict's default is 1.

    The targets' values cannot distinguish one-hot rows from label sequences with a single 1. The model's output can,
    since it has one more axis than a label sequence: `output_rank(x)` gives its rank. `is_binary` says that the loss
    treats each output as a binary label.
    """

    def __init__(
        self,
        given: Mapping[Any, float] | str,
        ignored: int | None,
        is_binary: bool,
        output_rank: Callable[[Any], int],
    ) -> None:
        if not isinstance(given, Mapping) and not (isinstance(given, str) and given == "balanced"):
            raise ValueError(f"class_weight must be 'balanced' or a dict from label to weight, not {given!r}.")
        self._weights = dict(given) if isinstance(given, Mapping) else {}
        for label, weight in self._weights.items():
            if isinstance(label, str) or label != int(label) or not 0 <= weight < np.inf:
                raise ValueError(
                    f"class_weight maps whole-number labels to weights of 0 or more, not {label!r} to {weight}."
                )
        self.is_balanced = isinstance(given, str)
        self._ignored, self._is_binary, self._output_rank = ignored, is_binary, output_rank
        self._rank: int | None = None

    def of(self, targets: list[Table], example: Callable[[], Any], rows: Array | None) -> Array:
        """The weight of each label. "balanced" counts classes among `rows`. `example` gives the inputs of a batch."""
        labels = _labels(targets[0], self._is_one_hot(targets[0].shape, example)) if len(targets) == 1 else None
        if labels is None:
            raise ValueError("class_weight needs one target, of labels or one-hot rows. Otherwise use sample_weight.")
        by_class = self._balanced(labels if rows is None else labels[rows]) if self.is_balanced else self._weights
        weights = np.ones(labels.shape)
        for label, weight in by_class.items():
            weights[labels == label] = weight
        return weights

    def _is_one_hot(self, shape: tuple[int, ...], example: Callable[[], Any]) -> bool:
        if len(shape) == 1 or shape[-1] == 1:
            return False
        self._rank = self._rank or self._output_rank(example())
        # Binary outputs are separate labels, unless there is one output for each weighted class.
        names_outputs = shape[-1] == 2 or max(self._weights, default=0) > 1
        return self._rank <= len(shape) and (names_outputs or not self._is_binary)

    def _balanced(self, labels: Array) -> dict[int, float]:
        classes, counts = np.unique(
            labels if self._ignored is None else labels[labels != self._ignored], return_counts=True
        )
        return dict(zip(classes.tolist(), counts.sum() / (len(classes) * counts), strict=True))
