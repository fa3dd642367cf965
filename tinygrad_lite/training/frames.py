"""Checks on the labels of data frames. Rows and columns are matched by position, so conflicting labels raise."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

# The names of the columns of each input and then of each target, or None for one that is not a frame.
type Columns = list[list[str] | None]


def named_columns(data: Any, name: str) -> list[tuple[Any, Any]] | None:
    """The label and the values of each column, if this is a frame."""
    if not hasattr(type(data), "columns"):
        return None
    if hasattr(data, "items"):  # pandas, whose labels may repeat. narwhals would refuse those.
        return list(data.items())
    import narwhals  # noqa: PLC0415  # Loaded on first use, to keep our own import quick.

    frame = narwhals.from_native(data, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        raise TypeError(f"{name} is a lazy frame. Pass .collect() of it, or a source of batches.")
    if not isinstance(frame, narwhals.DataFrame):  # Such as a batch of Arrow records.
        frame = narwhals.from_arrow(data, backend="pyarrow")
    return [(column.name, column.to_native()) for column in frame.iter_columns()]


def with_missing_values(column: Any) -> Any:
    """Convert an Arrow array with nulls to objects. Its own conversion turns a null category into another category."""
    has_nulls = hasattr(column, "to_pylist") and hasattr(column, "null_count") and column.null_count
    return np.array(column.to_pylist(), object) if has_nulls else column


def index_of(data: Any) -> Any:
    """The row labels of a pandas frame or Series, or None."""
    return data.index if hasattr(type(data), "iloc") else None


def check_indexes(indexes: Mapping[str, Any]) -> None:
    """Refuse the same row labels in different orders. Unrelated labels say nothing about which rows belong together."""
    for (first, ours), (second, theirs) in itertools.combinations(indexes.items(), 2):
        if not ours.equals(theirs) and ours.isin(theirs).all() and theirs.isin(ours).all():
            raise ValueError(
                f"The indexes of {first} and {second} have the same labels in different orders. To pair the rows by "
                f"label, pass .loc[index] of {second}, with the index of {first}. "
                "To pair them by position, pass .to_numpy() of it."
            )


def check_columns(columns: Columns, expected: Columns | None) -> None:
    """Refuse frames whose columns are not those that the model was fitted on, in that order."""
    for found, wanted in zip(columns, expected or (), strict=False):
        if found is not None and wanted is not None and found != wanted:
            missing, extra = [c for c in wanted if c not in found], [c for c in found if c not in wanted]
            fault = f"missing {missing}, unexpected {extra}" if missing or extra else f"the order is {found}"
            raise ValueError(
                f"The columns differ from those in fit: {fault}. Select them with frame[{wanted}], "
                "or pass frame.to_numpy() to go by position."
            )


def check_column_order(columns: Columns, earlier: Columns | None) -> None:
    """Targets, and inputs for further training, may have other names. The same name in another place is a mistake."""
    for found, wanted in zip(columns, earlier or (), strict=False):
        known = set(wanted or ())
        if any(name != other and name in known for name, other in zip(found or (), wanted or (), strict=False)):
            check_columns([found], [wanted])
