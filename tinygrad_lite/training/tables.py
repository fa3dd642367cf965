"""One array or data frame as a user gave it: checked up front, and converted only a few rows at a time."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_lite.autograd.tensor import Tensor, as_tensor, wrap
from tinygrad_lite.ops.foreign import is_masked_array
from tinygrad_lite.state import DataCell, read
from tinygrad_lite.training import frames

type Array = NDArray[Any]
type Rows = slice | NDArray[np.intp]

_CHECKED_AT_ONCE = _BLOCK_BYTES = 1 << 18
_LARGE_TABLE, _LARGE_BATCH = 4 * 1024 * 1024, 2048
_ENCODE = "Encode it as numbers: pd.get_dummies for features, np.unique(y, return_inverse=True) for labels."


class Table:
    """Rows of numbers. `columns` has the names if they came as a frame, and `index` pandas' row labels."""

    def __init__(self, data: Any, name: str) -> None:
        self.name = name
        self.columns: tuple[str, ...] | None = None
        self.index = frames.index_of(data)
        # Column by column, because joining columns of several dtypes would copy the whole frame.
        if (named := frames.named_columns(data, name)) is not None:
            if not named:
                raise ValueError(f"{name} has no columns.")
            self.columns = tuple(str(label) for label, _ in named)
            self._parts = [_numeric(values, f"Column {label!r} of {name}") for label, values in named]
            if nested := [label for label, part in zip(self.columns, self._parts, strict=True) if part.ndim > 1]:
                raise ValueError(f"Column {nested[0]!r} of {name} holds arrays. Pass it by itself, as a Series.")
            self.shape: tuple[int, ...] = (len(data), len(named))
        else:
            self._parts = [_numeric(data, name)]
            self.shape = self._parts[0].shape
        self.dtype = _working_dtype(np.result_type(*self._parts))
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def take(self, rows: Rows) -> Array:
        """Some rows, as a contiguous array."""
        first = _rows(self._parts[0], rows)
        if self.columns is None:
            return np.ascontiguousarray(first, self.dtype)
        taken = np.empty((len(first), len(self._parts)), self.dtype)
        for number, part in enumerate(self._parts):
            taken[:, number] = _rows(part, rows) if number else first
        return taken

    @property
    def is_zero_copy(self) -> bool:
        """Whether `take` of a slice copies nothing."""
        return self.columns is None and self._parts[0].flags.c_contiguous and self._parts[0].dtype == self.dtype

    def is_worth_gathering(self, batch_size: int) -> bool:
        """Whether a step should gather its own rows. That saves a copy, but specializes its code to this length."""
        array = self._parts[0]
        is_plain = self.columns is None and array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
        is_large = array.nbytes >= _LARGE_TABLE and batch_size * self.row_bytes >= _LARGE_BATCH
        return is_plain and is_large and array.dtype.char not in "eg"

    @property
    def array(self) -> Array:
        """The data as it was given, unless it is a frame."""
        return self._parts[0]

    def blocks(self) -> Iterator[tuple[int, Array]]:
        """All rows, a few at a time, each block with the number of its first row."""
        step = max(1, _BLOCK_BYTES // max(1, self.row_bytes))
        return ((start, self.take(slice(start, start + step))) for start in range(0, len(self), step))

    def check_finite(self, precision: type[np.floating] = np.float64) -> None:
        """Raise at a NaN, an infinity or a number that `precision` would make one, naming its row and column."""
        for number, part in enumerate(self._parts):
            step = max(1, _CHECKED_AT_ONCE // max(1, math.prod(part.shape[1:])))
            for start in range(0, len(part) if part.dtype.kind == "f" else 0, step):
                if not is_finite(block := part[start : start + step], precision):
                    row, *rest = map(int, np.argwhere(~(abs(block) <= np.finfo(precision).max))[0])
                    column = repr(self.columns[number]) if self.columns else ", ".join(map(str, rest))
                    place = f"in row {start + row}{column and ', column '}{column}"
                    raise ValueError(f"{self.name} has {_describe_nonfinite(block[row, *rest], place, precision)}")


class Gatherer:
    """`Table.take` as a gather op, which compiled code runs on the data in place. Like data may replace `whole`."""

    def __init__(self, table: Table) -> None:
        self.whole, self._dtype = DataCell(table.array), table.dtype

    def __call__(self, rows: Any) -> Tensor:
        return as_tensor(wrap(read(self.whole))[rows], self._dtype)


def is_finite(block: Array, precision: type[np.floating]) -> bool:
    """Whether all floats are finite in a precision. On a batch, `all`, `min` and `max` would take thrice as long."""
    if block.itemsize <= 4 or (block.itemsize == 8 and precision is np.float64):
        return 0 not in np.isfinite(block).tobytes()
    limit = np.finfo(precision).max
    return not block.size or bool(-limit <= block.flat[block.argmin()] and block.flat[block.argmax()] <= limit)


def _describe_nonfinite(value: np.floating, place: str, precision: type[np.floating]) -> str:
    if np.isfinite(value):
        return (
            f"{value} {place}, which is too large for a model in {precision.__name__}. "
            "Scale the data, or call model.astype(np.float64)."
        )
    kind = "NaN" if np.isnan(value) else "infinity"
    return f"{kind} {place}. Drop such rows, or fill in the values (fillna, np.nan_to_num)."


def _rows(array: Array, rows: Rows) -> Array:
    # `take` is several times quicker than indexing, but would first copy an array that is not contiguous.
    is_quick = not isinstance(rows, slice) and array.flags.c_contiguous and array.flags.aligned
    return array.take(rows, axis=0) if is_quick else array[rows]  # type: ignore[arg-type]


def _working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Integers stay integers, for embeddings, but widen so that arithmetic on pixels does not wrap around."""
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return dtype if dtype.kind == "b" else np.dtype(np.int32 if dtype.itemsize == 1 else np.int64)


def _numeric(data: Any, name: str) -> Array:
    if hasattr(data, "toarray"):
        raise TypeError(f"{name} is a sparse matrix. Pass .toarray() of it, or a source of dense batches.")
    if is_masked_array(data):
        data = np.ma.filled(data.astype(float), np.nan) if np.ma.is_masked(data) else data.data
    data = frames.with_missing_values(data)
    try:
        array = data.numpy() if isinstance(data, Tensor) else np.asarray(data)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length{_uneven_row(data)}. Pad or cut them to one.") from error
    if array.ndim == 0:
        raise TypeError(f"{name} must be an array, a list or a frame with a row for each example, not {data!r:.60}.")
    if array.dtype.kind in "OUST":
        return _from_objects(np.asarray(data, object), name)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} holds {array.dtype}, not real numbers. Convert it, such as dates to elapsed days.")
    is_beyond_int64 = array.dtype.kind == "u" and array.itemsize == 8 and array.max(initial=0) >= 2**63
    return array.astype(np.float64) if is_beyond_int64 else array


def _from_objects(objects: Array, name: str) -> Array:
    """Numbers that are held as Python objects. None and pandas' NA become NaN, which is then reported as missing."""
    values = []
    for place, item in np.ndenumerate(objects):
        if isinstance(item, (str, bytes)):
            raise ValueError(f"{name} holds {_describe_text(objects)}")
        if np.ndim(item):
            return _numeric(objects.tolist(), name)
        is_missing = item is None or type(item).__name__ == "NAType"
        if not is_missing and not hasattr(item, "__float__"):
            raise TypeError(f"{name} holds {item!r:.40} in row {place[0]}, which is not a number. {_ENCODE}")
        values.append(math.nan if is_missing else item if isinstance(item, (int, np.integer)) else float(item))
    return np.array(values).reshape(objects.shape)


def _describe_text(objects: Array) -> str:
    """One stray cell makes a reader keep a whole column of numbers as text. That cell is the one to name."""
    every = ((place, item) for place, item in np.ndenumerate(objects) if isinstance(item, (str, bytes)))
    texts = list(itertools.islice(every, _CHECKED_AT_ONCE))
    place, item = next((each for each in texts if not _is_numeric_text(each[1])), texts[0])
    column = f", column {place[1]}" if len(place) == 2 else ""
    has_numbers = any(_is_numeric_text(text) for _, text in texts)
    remedy = " If it is meant to be numbers, mend such cells and convert it: pd.to_numeric." if has_numbers else ""
    return f"text, such as {item!r:.40} in row {place[0]}{column}. {_ENCODE}{remedy}"


def _is_numeric_text(text: str | bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _uneven_row(data: Any) -> str:
    lengths = [len(row) if hasattr(row, "__len__") else 1 for row in data]
    uneven = [
        f": row {row} has {n} values and row 0 has {lengths[0]}" for row, n in enumerate(lengths) if n != lengths[0]
    ]
    return uneven[0] if uneven else ""
