"""np.pad. Each mode extends one axis at a time, so the corners are made from the padding of earlier axes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tinygrad_lite.ops import reductions, sorting
from tinygrad_lite.ops.arithmetic import astype
from tinygrad_lite.ops.assembly import linspace
from tinygrad_lite.ops.gathers import flip, take
from tinygrad_lite.ops.primitive import Value, implements
from tinygrad_lite.ops.shapes import along, as_arrays, broadcast_to, concatenate, squeeze

type Widths = tuple[int, int]


@implements(np.pad)
def pad(array: Value, pad_width: Any, mode: str = "constant", **options: Any) -> Value:
    if mode not in _MODES:
        raise ValueError(f"pad on Tensors has the modes {', '.join(_MODES)}, but not {mode!r}.")
    extend, name, default = _MODES[mode]
    if unknown := options.keys() - {name}:
        raise ValueError(f"pad does not take {', '.join(sorted(unknown))} in mode {mode!r}.")
    settings = broadcast_to(as_arrays(options.get(name, default))[0], (array.ndim, 2))
    for axis, widths in enumerate(_as_widths(pad_width, array.ndim)):
        if any(widths):
            if array.shape[axis] == 0 and extend is not _constant:
                raise ValueError(f"pad cannot extend the empty axis {axis} in mode {mode!r}.")
            array = extend(array, axis, widths, settings[axis])
    return array


def _as_widths(pad_width: Any, rank: int) -> list[Widths]:
    if isinstance(pad_width, dict):
        by_axis = np.zeros((rank, 2), int)
        for axis, widths in pad_width.items():
            by_axis[axis] = widths
        pad_width = by_axis
    pairs = np.broadcast_to(np.asarray(pad_width), (rank, 2))
    if pairs.dtype.kind not in "iu" or (pairs < 0).any():
        raise ValueError(f"pad needs widths that are whole numbers and not negative, but got {pad_width}.")
    return [(before, after) for before, after in pairs.tolist()]


def _constant(a: Value, axis: int, widths: Widths, values: Value) -> Value:
    before, after = [
        broadcast_to(astype(value, a.dtype), (*a.shape[:axis], width, *a.shape[axis + 1 :]))
        for value, width in zip(values, widths, strict=True)
    ]
    return concatenate([before, a, after], axis)


def _ramp(a: Value, axis: int, widths: Widths, ends: Value) -> Value:
    before, after = [
        linspace(astype(end, a.dtype), squeeze(edge, axis), width, False, dtype=a.dtype, axis=axis)
        for end, edge, width in zip(ends, _edges(a, axis), widths, strict=True)
    ]
    return concatenate([before, a, flip(after, axis)], axis)


def _edges(a: Value, axis: int) -> tuple[Value, Value]:
    return a[along(axis, None, 1)], a[along(axis, -1)]


def _statistic(reduce: Callable[..., Value], a: Value, axis: int, widths: Widths, lengths: Value) -> Value:
    first, last = [a.shape[axis] if length is None else int(length) for length in lengths]
    if min(first, last) < 1:
        raise ValueError("pad needs a stat_length of at least 1.")
    values = [reduce(a[key], axis, keepdims=True) for key in (along(axis, None, first), along(axis, -last))]
    return _constant(a, axis, widths, values if a.dtype.kind == "f" else map(np.round, values))


def _repeat(mode: Any, a: Value, axis: int, widths: Widths, reflect_types: Value) -> Value:
    if reflect_types[0] not in ("even", "odd"):
        raise ValueError(f"reflect_type must be 'even' or 'odd', not '{reflect_types[0]}'.")
    if reflect_types[0] == "even" or a.shape[axis] == 1:
        return take(a, np.pad(np.arange(a.shape[axis]), widths, mode), axis)
    skipped, extent, added = int(mode == "reflect"), a.shape[axis], 0
    while added < max(widths):
        (first, last), backward = _edges(a, axis), flip(a, axis)
        length = a.shape[axis] - skipped
        before, after = 2 * first - backward[along(axis, None, length)], 2 * last - backward[along(axis, skipped)]
        a, added = concatenate([before, a, after], axis), added + length
    return a[along(axis, added - widths[0], added + extent + widths[1])]


# For each mode: how it extends an axis, and the name and default of its option.
_MODES: dict[str, tuple[Callable[[Value, int, Widths, Value], Value], str, Any]] = {
    "constant": (_constant, "constant_values", 0),
    "empty": (_constant, "", 0),
    "linear_ramp": (_ramp, "end_values", 0),
    "edge": (partial(_repeat, "edge"), "", "even"),
    "wrap": (partial(_repeat, "wrap"), "", "even"),
    "reflect": (partial(_repeat, "reflect"), "reflect_type", "even"),
    "symmetric": (partial(_repeat, "symmetric"), "reflect_type", "even"),
    "maximum": (partial(_statistic, reductions.max), "stat_length", None),
    "minimum": (partial(_statistic, reductions.min), "stat_length", None),
    "mean": (partial(_statistic, reductions.mean), "stat_length", None),
    "median": (partial(_statistic, sorting.median), "stat_length", None),
}
