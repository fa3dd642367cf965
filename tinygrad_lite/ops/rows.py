"""Row-sparse arrays, such as the gradient of `table[indices]`, which is zero but for the rows that were used."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_lite.ops.arithmetic import astype
from tinygrad_lite.ops.indexing import add_at, gather, scatter_add
from tinygrad_lite.ops.primitive import DeferredGradient, Primitive, Shape, Value
from tinygrad_lite.ops.shape_rules import like_first
from tinygrad_lite.ops.updates import update_set

# The index of an entry that uses no row. Its value is zero, so it may be scattered like any other, onto the last row.
NO_ROW = -1


class Rows(NamedTuple):
    """The sum of `values[i]` at row `indices[i]`. Indices may repeat, and may be `NO_ROW`.

    In the *masked* form, `values` is the whole array and `indices` has a boolean for each row. That costs the size of
    the table, but keeps its shape when more is added to it.
    """

    indices: Value
    values: Value

    @classmethod
    def none(cls, shape: Shape, dtype: np.dtype[np.generic]) -> Rows:
        """Zeros that use no row, in the masked form."""
        return cls(np.broadcast_to(False, shape[:1]), np.broadcast_to(np.zeros((), dtype), shape))

    @property
    def is_masked(self) -> bool:
        return bool(self.indices.dtype == np.bool_)

    def dense(self, shape: Shape) -> Value:
        """The whole array."""
        return self.values if self.is_masked else scatter_add(self.values, self.indices, shape=shape)

    def is_used(self, count: int) -> Value:
        """For each entry, whether the row that it would be scattered onto is used. The table has `count` rows."""
        return (self.indices != NO_ROW) | np.any(self.indices == count - 1)

    def only_if(self, condition: Value) -> Rows:
        """These entries where a boolean holds, and else ones that use no row."""
        if condition is True:
            return self
        index = self.indices & condition if self.is_masked else np.where(condition, self.indices, NO_ROW)
        return Rows(index, where_rows(condition, self.values, 0))

    def added_to(self, other: Rows) -> Rows:
        """The sum with one in the masked form."""
        values = other.values + self.dense(other.values.shape)
        if self.is_masked:
            return Rows(other.indices | self.indices, values)
        is_used = self.is_used(len(values)) | gather(other.indices, self.indices)
        return Rows(set_rows(other.indices, self.indices, is_used), values)


def total(terms: Sequence[Rows]) -> Rows:
    """The sum of some terms, which is in the masked form only if one of them is."""
    masked, listed = [each for each in terms if each.is_masked], [each for each in terms if not each.is_masked]
    if len(listed) > 1:
        listed = [Rows(*map(np.concatenate, zip(*listed, strict=True)))]
    result, *others = masked + listed
    for each in others:
        result = each.added_to(result)
    return result


def as_masked(rows: Rows, shape: Shape) -> Rows:
    """The same array in the masked form."""
    if rows.is_masked:
        return rows
    return Rows(set_rows(np.broadcast_to(False, shape[:1]), rows.indices, rows.is_used(shape[0])), rows.dense(shape))


def padded(rows: Rows, length: int) -> Rows:
    """The same array with more entries, which use no row."""
    padding = [(0, length - len(rows.indices))] + [(0, 0)] * (rows.values.ndim - 1)
    return Rows(np.pad(rows.indices, padding[:1], constant_values=NO_ROW), np.pad(rows.values, padding))


def where_rows(condition: Value, a: Value, b: Value) -> Value:
    """`np.where`, with one boolean for each row of `a`, or one for all."""
    return np.where(condition.reshape(-1, *[1] * (a.ndim - 1)) if np.ndim(condition) else condition, a, b)


def set_rows(x: Value, index: Value, values: Value) -> Value:
    """`x.at[index].set(values)`, for any kind of value."""
    return update_set(x, values, index, key=(...,), axes=(0,))


def take_rows(array: NDArray[Any], index: Value) -> Value:
    """A copy of `array[index]`. `take` is twice as quick, but would first copy all of an array in another layout."""
    return array.take(index, 0) if array.flags.c_contiguous else array[np.asarray(index)]


def put_rows(array: NDArray[Any], index: NDArray[Any], rows: NDArray[Any]) -> None:
    """`array[index] = rows`. NumPy does that in less time if each row is one element."""
    if array.flags.c_contiguous and rows.flags.c_contiguous and rows.dtype == array.dtype and rows.size:
        row = np.dtype((np.void, array[0].nbytes))
        array.reshape(-1).view(row).put(index, rows.reshape(-1).view(row))
    else:
        array[index] = rows


def without_repeats(rows: Rows) -> Rows:
    """One entry for each row that is used. Its number depends on values, so this is for eager code only."""
    used, first, places = np.unique(rows.indices, return_index=True, return_inverse=True)
    sums, repeats = take_rows(rows.values, first), np.flatnonzero(first[places] != np.arange(len(places)))
    add_at(sums, (places[repeats],), take_rows(rows.values, repeats))
    start = np.searchsorted(used, 0)
    return Rows(used[start:], sums[start:])


def deferred(rows: Rows) -> DeferredGradient:
    """A cotangent that the engine leaves row-sparse."""
    return DeferredGradient(_assemble, rows.values, rows.indices)


def _assemble(terms: Sequence[DeferredGradient], shape: Shape) -> Rows:
    return total([Rows(each.location, each.value) for each in terms])


def _lookup_vjp(g: Value, y: Value, table: Value, index: Value, padding: int | None) -> DeferredGradient:
    index = astype(index, np.int64).reshape(-1)
    rows = Rows(np.where(index < 0, index + len(table), index), g.reshape(len(index), *table.shape[1:]))
    return deferred(rows if padding is None else rows.only_if(index != padding))


def _last_written(values: Value, index: Value, shape: Shape) -> Value:
    _, last, inverse = np.unique(index[::-1] % shape[0], return_index=True, return_inverse=True)
    return values[::-1][last][inverse[::-1]]


# `table[index]`, with `Rows` for a gradient. These leave out the row `padding`.
lookup = Primitive(
    "lookup",
    lambda table, index, padding: take_rows(table, index),
    _lookup_vjp,
    definition=lambda table, index, padding: gather(table, index),
    listed=False,
)
# `np.empty(shape).at[index].set(values)[index]` for vectors, at a cost that does not depend on `shape`.
last_written = Primitive("last_written", _last_written, shape_rule=like_first, listed=False)
