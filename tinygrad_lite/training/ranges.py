"""The range of the targets, with which the first step can reject a bad label in any row.

The number of classes is known only once the model has run. So the targets are summarized beforehand, and the summary is
checked against the shape of the prediction before the first update.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tinygrad_lite.errors import RangeError, ShapeError
from tinygrad_lite.ops.primitive import Shape
from tinygrad_lite.training.tables import Array, Table


class Entry(NamedTuple):
    value: float
    row: int


class TargetRange:
    """The minimum, the maximum and one non-integer entry of a table, leaving out those equal to `ignored`."""

    def __init__(self, table: Table, ignored: int | None) -> None:
        self._name, self._shape = table.name, table.shape
        entries = [entry for start, block in table.blocks() for entry in _extreme_entries(block, start, ignored)]
        fractions = [entry for entry in entries if entry.value != math.floor(entry.value)]
        ends = [choose(entries, key=lambda entry: entry.value) for choose in (min, max) if entries]
        self._entries = (*fractions[:1], *ends)

    def check_labels(self, classes: int) -> None:
        for value, row in self._entries:
            if not 0 <= value < classes or value != math.floor(value):
                raise RangeError(
                    f"Label {value} in row {row} of {self._name} is not a class: the prediction has {classes}, so "
                    f"labels must be 0 to {classes - 1}. Renumber them with np.unique(y, return_inverse=True), "
                    "or give the model more outputs."
                )

    def check_probabilities(self) -> None:
        for value, row in self._entries:
            if not 0 <= value <= 1:
                raise RangeError(
                    f"This loss needs targets in [0, 1], but {self._name} has {value} in row {row}. "
                    "Encode no and yes as 0 and 1."
                )

    def check_classes(self, prediction: Shape) -> None:
        """Check labels or class probabilities, whichever the shape says that they are."""
        if len(self._shape) == len(prediction) and self._shape[-1] == prediction[-1]:
            self.check_probabilities()
        elif len(self._shape) == len(prediction) - 1 or self._shape[len(prediction) - 1 :] == (1,):
            self.check_labels(prediction[-1])
        else:
            raise ShapeError(
                f"{self._name} has shape {self._shape}, but a batch's prediction has shape {prediction}. Give a label, "
                f"or {prediction[-1]} class probabilities, for each row of the prediction."
            )


class TargetCheck:
    """Checks the `ranges` of a call's data against predictions, and remembers the shapes of those for later calls."""

    def __init__(self, takes_labels: bool) -> None:
        self.ranges: list[TargetRange] = []
        self._takes_labels = takes_labels
        self._shapes: dict[Shape, Shape] = {}

    def __call__(self, prediction: Shape) -> None:
        self._shapes[len(prediction), *prediction[-1:]] = prediction
        for target_range in self.ranges:
            if not self._takes_labels:
                target_range.check_probabilities()
            elif len(prediction) > 1 and prediction[-1] > 1:  # Otherwise the loss gives a better error.
                target_range.check_classes(prediction)

    def passes_as_before(self) -> bool:
        """Whether the ranges suit every prediction so far."""
        try:
            for shape in list(self._shapes.values()):
                self(shape)
        except RangeError, ShapeError:
            return False
        return True


def _extreme_entries(block: Array, start: int, ignored: int | None) -> Iterator[Entry]:
    flat = block.ravel()
    places = np.arange(flat.size) if ignored is None else np.flatnonzero(flat != ignored)
    if not places.size:
        return
    values = flat[places]
    indices = [values.argmin(), values.argmax()]
    if values.dtype.kind == "f":
        indices.append((values != np.floor(values)).argmax())
    for index in indices:
        yield Entry(values[index].item(), start + int(places[index]) * len(block) // flat.size)
