"""Every form of NumPy indexing, from two primitives: `slice_p` for views and `gather` for arrays of indices."""

import functools
import operator
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from tinygrad_lite.ops.primitive import ArrayType, DeferredGradient, Operand, Primitive, Shape, Value, as_array
from tinygrad_lite.ops.shapes import broadcast_to, concatenate, moveaxis, reshape_p, shape_only

type Key = tuple[Any, ...]
_PLAIN_BOUNDS = frozenset([int, NoneType])
_BASIC = _PLAIN_BOUNDS | {slice, EllipsisType}
_MANY_ELEMENTS = 1024


def _slice_scatter(*values: Value, keys: Sequence[Key], shape: Shape) -> Value:
    if shape[:1] == (len(keys),) and list(keys[::-1]) == [(row, ...) for row in range(len(keys))]:
        return np.array(values[::-1])  # The gradient of a loop over the rows, which needs neither zeros nor sums.
    first = values[0]
    # A large result takes the same layout, which makes the copy quick.
    result = np.zeros(shape, first.dtype) if first.size < _MANY_ELEMENTS else np.zeros_like(first, shape=shape)
    result[keys[0]] = first
    for number in range(1, len(keys)):
        result[keys[number]] += values[number]
    return result


def _scatter_add(values: Value, *indices: Value, shape: Shape) -> Value:
    result = np.zeros(shape, values.dtype)
    add_at(result, indices, values)
    return result


def add_at(array: Value, indices: tuple[Value, ...], values: Value) -> None:
    """`np.add.at` in less time, on a new array or a view of one."""
    if not any(map(np.ndim, indices)):  # Nothing can repeat.
        array[indices] += values
    elif array.ndim == 1 or np.size(values) < _MANY_ELEMENTS or not array.size:
        np.add.at(array, indices, values)
    else:  # NumPy's quick loop takes only single elements of a flat array, and is several times faster than the other.
        memory = (array if array.base is None else array.base).ravel("K")
        steps = [
            np.arange(n) * (stride // array.itemsize) for n, stride in zip(array.shape, array.strides, strict=True)
        ]
        rows = sum(map(operator.getitem, steps, indices), (array.ctypes.data - memory.ctypes.data) // array.itemsize)
        places: Value = functools.reduce(np.add.outer, steps[len(indices) :], rows)
        np.add.at(memory, places.ravel(), np.broadcast_to(values, places.shape).ravel())


def _assemble_slices(parts: Sequence[DeferredGradient], shape: Shape) -> Value:
    _, values, keys = zip(*parts, strict=True)
    return slice_scatter(*values, keys=keys, shape=shape)


def _assemble_gathers(parts: Sequence[DeferredGradient], shape: Shape) -> Value:
    """Add up the gradients of gathers, with one scatter for all that index the same number of axes."""
    if len(parts) == 1:
        return scatter_add(*_as_rows(parts[0]), shape=shape)
    totals = []
    for count in sorted({len(part.location) for part in parts}):
        columns = zip(*[_as_rows(part) for part in parts if len(part.location) == count], strict=True)
        operands = [column[0] if len(column) == 1 else concatenate(column) for column in columns]
        totals.append(scatter_add(*operands, shape=shape))
    return sum(totals[1:], totals[0])


def _as_rows(part: DeferredGradient) -> list[Value]:
    """A gather's gradient and its indices, each with one row for every index."""
    indices = part.location
    if len(indices) == 1 == indices[0].ndim:
        return [part.value, *indices]
    if len({index.shape for index in indices}) > 1:
        batch = index_shape(indices)
        indices = [broadcast_to(index, batch) for index in indices]
    rows, rank = indices[0].size, indices[0].ndim
    return [reshape_p(each, shape=(rows, *each.shape[rank:])) for each in (part.value, *indices)]


def _scattered_type(values: Value, *others: Value, shape: Shape, **options: Any) -> ArrayType:
    return shape, values.dtype


slice_p = Primitive(
    "slice", lambda x, key: x[key], lambda g, y, x, key: DeferredGradient(_assemble_slices, g, key), kind="view"
)
gather = Primitive(
    "gather",
    lambda x, *indices: x[indices],
    lambda g, y, x, *indices: DeferredGradient(_assemble_gathers, g, indices),
    shape_rule=lambda x, *indices: (index_shape(indices) + x.shape[len(indices) :], x.dtype),
)
# Zeros of the given shape, with each value added at its key.
slice_scatter = Primitive(
    "embed",
    _slice_scatter,
    joint_vjp=lambda g, y, *values, keys, shape: [g[key] for key in keys],
    shape_rule=_scattered_type,
)
scatter_add = Primitive(
    "scatter_add", _scatter_add, lambda g, y, values, *indices, shape: gather(g, *indices), shape_rule=_scattered_type
)


def index(x: Value, key: Any) -> Value:
    """`x[key]`, as NumPy understands it."""
    if type(key) is int:  # Each step of a loop over rows.
        return slice_p(x, key=(key, ...))
    if isinstance(key, list):
        key = _as_entry(key)
    if isinstance(key, (Operand, np.ndarray)) and x.shape and as_array(key).dtype.kind == "i":
        return gather(x, key)  # Gathering rows is too common to pay for the general case.
    entries = as_key(key)
    if is_basic(entries):
        return slice_p(x, key=entries)
    view_key, axes, indices = separate(entries, x.shape)
    picked, start = select(x, indices, view_key, axes), index_axis(entries, axes)
    batch = range(max(entry.ndim for entry in indices))
    return moveaxis(picked, batch, [start + axis for axis in batch]) if start else picked


def select(x: Value, indices: Sequence[Value], key: Key, axes: Shape) -> Value:
    """What `indices`, if there are any, gather along the `axes` of `x[key]`. Their own axes come first."""
    view = view_for_indices(x, key, axes)
    return gather(view, *indices) if indices else view


def view_for_indices(x: Value, key: Key, axes: Shape) -> Value:
    """`x[key]`, with `axes` moved to the front."""
    # Views that change nothing are skipped: their gradients would cost the size of `x`, however few are read.
    x = x if selects_all(key) else slice_p(x, key=key)
    return x if axes == tuple(range(len(axes))) else moveaxis(x, axes, range(len(axes)))


def selects_all(key: Key) -> bool:
    """Whether a basic key selects everything at any shape, unlike a slice that merely happens to be whole."""
    return all(entry in (..., slice(None)) for entry in key)


def index_axis(key: Key, axes: Shape) -> int:
    """Where the axes of the index arrays are in `x[key]`: in their place if they stand side by side, and else first."""
    advanced = [place for place, entry in enumerate(key) if not _selects_a_range(entry)]
    return axes[0] if advanced[-1] - advanced[0] < len(advanced) else 0


def index_shape(indices: Sequence[Value]) -> Shape:
    """The shape that index arrays broadcast to."""
    try:
        return tuple(np.broadcast_shapes(*[index.shape for index in indices]))
    except ValueError as error:
        raise IndexError(f"The index arrays do not broadcast together: {error}") from None


def as_key(key: Any) -> Key:
    """A tuple of integers, slices, None, arrays and one Ellipsis, which makes NumPy return views and never scalars."""
    entries = tuple(map(_as_entry, key if isinstance(key, tuple) else (key,)))
    return entries if EllipsisType in map(type, entries) else (*entries, ...)


def is_basic(key: Key) -> bool:
    """Whether a key selects a view."""
    return _BASIC.issuperset(map(type, key))


def _selects_a_range(entry: Any) -> bool:
    return entry is None or entry is ... or type(entry) is slice


def _as_entry(entry: Any) -> Any:
    if type(entry) is slice:
        bounds = entry.start, entry.stop, entry.step
        if _PLAIN_BOUNDS.issuperset(map(type, bounds)):
            return entry
        return slice(*[None if bound is None else operator.index(bound) for bound in bounds])
    if entry is None or entry is ... or type(entry) is int:
        return entry
    if isinstance(entry, np.integer):
        return int(entry)
    array = as_array(entry)
    if array.size == 0 and not isinstance(entry, (Operand, np.ndarray)):
        return array.astype(np.intp)
    if array.dtype.kind not in "biu":
        raise IndexError(f"Indices must be integers or booleans, not {array.dtype}. Convert them with .astype(int).")
    return array


def separate(key: Key, shape: Shape) -> tuple[Key, Shape, list[Value]]:
    """Split a key into a view, the axes of that view that arrays index, and those arrays."""
    spare = len(shape) - sum(map(_axes_used, key))
    if spare < 0:
        raise IndexError(f"Too many indices for an array of shape {shape}")
    view: list[Any] = []
    axes: list[int] = []
    indices: list[Value] = []
    for entry in key:
        if _selects_a_range(entry):
            view += [slice(None)] * spare if entry is ... else [entry]
            continue
        entry = as_array(entry)
        start = sum(earlier is not None for earlier in view)
        arrays = _positions(entry, shape[start : start + entry.ndim]) if entry.dtype == bool else [entry]
        axes += range(len(view), len(view) + len(arrays))
        view += [slice(None) if _axes_used(entry) else None] * len(arrays)
        indices += arrays
    return (*view, ...), tuple(axes), indices


def _axes_used(entry: Any) -> int:
    if entry is None or entry is ...:
        return 0
    return int(entry.ndim) if getattr(entry, "dtype", None) == np.bool_ else 1


def _positions(mask: Value, shape: Shape) -> list[Value]:
    shape_only(shape)[shape_only(mask.shape)]  # NumPy raises its own error for a mask of the wrong shape.
    return list(np.nonzero(np.atleast_1d(np.asarray(mask))))
