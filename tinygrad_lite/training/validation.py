"""Validation data, checked before the first step so that no epoch is spent on a run that must fail."""

from typing import Any

from tinygrad_lite import losses
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.training.data import ArrayData, Data, Precision, as_data
from tinygrad_lite.training.objective import Objective
from tinygrad_lite.training.tables import Table


def as_validation(data: Any, split: float, passes: int, precision: Precision) -> Data | None:
    """What was given as `validation_data`."""
    if not 0 <= split < 1:
        raise ValueError(f"validation_split must be a fraction from 0 up to 1, not {split}.")
    if data is None:
        return None
    if split:
        raise ValueError("Pass validation_data or validation_split, not both.")
    is_pair = isinstance(data, tuple) or (isinstance(data, list) and len(data) == 2 and hasattr(data[0], "shape"))
    if is_pair and len(data) != 2:
        raise ValueError("validation_data must be (x, y). Validation is unweighted.")
    x, y = data if is_pair else (data, None)
    return as_data(x, y, role="validation ", passes=passes, precision=precision)


def check_alike(data: Data, validation: Data | None, objective: Objective) -> None:
    """Refuse validation arrays that a model which fits the training arrays could not use."""
    if not isinstance(data, ArrayData) or not isinstance(validation, ArrayData):
        return
    validation.check_columns(data.columns)
    if len(data.inputs) != len(validation.inputs) or any(map(_features_differ, data.inputs, validation.inputs)):
        raise _mismatch("x", data.inputs, validation.inputs)
    # Sequences may be longer in validation, and `cross_entropy` takes both labels and one-hot rows.
    has_same_rows = all(a.shape[1:] == b.shape[1:] for a, b in zip(data.inputs, validation.inputs, strict=True))
    is_comparable = has_same_rows and objective.function is not losses.cross_entropy
    if len(data.targets) != len(validation.targets) or (
        is_comparable and any(map(_rows_differ, data.targets, validation.targets))
    ):
        raise _mismatch("y", data.targets, validation.targets)


def _features_differ(first: Table, second: Table) -> bool:
    are_measurements = first.dtype.kind == "f" and len(first.shape) == 2
    return len(first.shape) != len(second.shape) or (are_measurements and first.shape[1] != second.shape[1])


def _rows_differ(first: Table, second: Table) -> bool:
    return not losses.are_alignable(first.shape[1:], second.shape[1:])


def _mismatch(name: str, training: list[Table], validation: list[Table]) -> ShapeError:
    ours, theirs = (" and ".join(str(table.shape) for table in tables) for tables in (training, validation))
    return ShapeError(f"validation {name} has shape {theirs}, but {name} has {ours}. Prepare both in the same way.")
