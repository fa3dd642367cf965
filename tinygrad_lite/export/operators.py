"""The ONNX operators for each primitive. A rule is called as `rule(node, *terms of its operands, **options)`.

Rules branch on options and dtypes but not on extents, so that they give the same operators at every batch size.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_lite.compiler.ir.graph import Node
from tinygrad_lite.export.terms import Term, apply, checked, constant, reshape, result
from tinygrad_lite.ops import (
    activations,
    arithmetic,
    checks,
    convolution,
    exponentials,
    gathers,
    indexing,
    linalg,
    logic,
    products,
    reductions,
    rounding,
    scans,
    shapes,
    sorting,
    special,
    trigonometry,
    updates,
)
from tinygrad_lite.ops.convolution import Padding
from tinygrad_lite.ops.indexing import Key, index_shape
from tinygrad_lite.ops.primitive import Primitive, Shape
from tinygrad_lite.ops.shapes import shape_only

type Rule = Callable[..., Term]
CONSTANT = Primitive("constant", lambda value: value, listed=False)
_FAR, _EXACT = np.iinfo(np.int64).max, 2**53

# Sigmoid is left to its definition, since runtimes lose all its digits in the lower tail.
_RENAMED = {
    activations.relu_p: "Relu",
    arithmetic.absolute: "Abs",
    arithmetic.add: "Add",
    arithmetic.divide: "Div",
    arithmetic.maximum: "Max",
    arithmetic.minimum: "Min",
    arithmetic.multiply: "Mul",
    arithmetic.negative: "Neg",
    arithmetic.select: "Where",
    arithmetic.sqrt: "Sqrt",
    arithmetic.subtract: "Sub",
    exponentials.exp: "Exp",
    exponentials.log: "Log",
    exponentials.tanh: "Tanh",
    linalg.det_p: "Det",
    logic.equal: "Equal",
    logic.greater: "Greater",
    logic.greater_equal: "GreaterOrEqual",
    logic.less: "Less",
    logic.less_equal: "LessOrEqual",
    products.matmul_p: "MatMul",
    rounding.ceil: "Ceil",
    rounding.floor: "Floor",
    rounding.remainder: "Mod",
    rounding.rint: "Round",
    rounding.sign: "Sign",
    special.erf_p: "Erf",
    trigonometry.arccos: "Acos",
    trigonometry.arccosh: "Acosh",
    trigonometry.arcsin: "Asin",
    trigonometry.arcsinh: "Asinh",
    trigonometry.arctan: "Atan",
    trigonometry.arctanh: "Atanh",
    trigonometry.cos: "Cos",
    trigonometry.cosh: "Cosh",
    trigonometry.sin: "Sin",
    trigonometry.sinh: "Sinh",
    trigonometry.tan: "Tan",
}


def _renamed(operator: str) -> Rule:
    return lambda node, *operands: apply(operator, *operands)


def _bitwise(operator: str) -> Rule:
    return lambda node, *operands: apply(operator if node.dtype == bool else f"Bitwise{operator}", *operands)


def _reduction(operator: str) -> Rule:
    return lambda node, x, axes, keepdims: apply(operator, x, axes, keepdims=int(keepdims)) if axes else x


def _sum(node: Node, x: Term, axes: Shape, keepdims: bool) -> Term:
    """ONNX Runtime's ReduceSum rounds integers as float64 would. Its CumSum does not."""
    if node.dtype.kind == "f":
        return _reduction("ReduceSum")(node, x, axes, keepdims)
    for axis in axes:
        running = apply("CumSum", _pad(x, axis, len(node.operands[0].shape), 1, 0), axis)
        x = apply("Gather", running, [-1], axis=axis)
    return apply("Squeeze", x, axes) if axes and not keepdims else x


def _extreme(operator: str) -> Rule:
    """A runtime's reduction may pass over a NaN. The sum of absolute values does not, and bounds any other result."""

    def rule(node: Node, x: Term, axes: Shape, keepdims: bool) -> Term:
        found, bound = [_reduction(each)(node, x, axes, keepdims) for each in (f"Reduce{operator}", "ReduceL1")]
        if node.dtype.kind != "f" or not axes:
            return found
        return apply(operator, found, apply("Neg", bound) if operator == "Max" else bound)

    return rule


def _checked_exact(node: Node, x: Term) -> Term:
    """ONNX Runtime computes integer powers and products in float64, so the file refuses those that may be inexact."""
    if node.dtype.kind == "f":
        return x
    inexact = apply("Or", apply("GreaterOrEqual", x, _EXACT), apply("LessOrEqual", x, -_EXACT))
    return checked(x, _count(inexact), "An integer power or product must stay below 2**53")


def _power(node: Node, a: Term, b: Term) -> Term:
    if node.dtype.kind == "i":
        b = checked(b, _count(apply("Less", b, 0)), "An integer cannot be raised to a negative power")
    return _checked_exact(node, apply("Pow", a, b))


def _floor_divide(node: Node, a: Term, b: Term) -> Term:
    """Div rounds towards zero, which is one too high wherever its remainder is not that of Mod."""
    quotient = apply("Div", a, b)
    is_floor = apply("Equal", apply("Sub", a, apply("Mul", quotient, b)), apply("Mod", a, b))
    return apply("Sub", quotient, apply("Cast", apply("Not", is_floor), to=node.dtype))


def _transpose(node: Node, x: Term, axes: Shape) -> Term:
    return x if list(axes) == sorted(axes) else apply("Transpose", x, perm=axes)


def _slices(key: Key, rank: int) -> dict[int, slice]:
    """The slice that a key takes of each axis that it does not take whole."""
    entries = [entry for entry in key if entry is not None]
    if ... in entries:
        place = entries.index(...)
        entries[place : place + 1] = [slice(None)] * (rank - len(entries) + 1)
    ranges = [entry if isinstance(entry, slice) else slice(entry, entry + 1 or None) for entry in entries]
    return {axis: entry for axis, entry in enumerate(ranges) if entry != slice(None)}


def _bounds(entry: slice, extent: int) -> tuple[int, int, int]:
    """Open ends stay open, so that they hold at any batch size."""
    step = entry.step or 1
    start, stop = (0, _FAR) if step > 0 else (-1, -_FAR)
    if step < 0 and (entry.start or 0) < -extent:  # ONNX would move this start onto the first element.
        return 0, 0, step
    return start if entry.start is None else entry.start, stop if entry.stop is None else entry.stop, step


def _sliced(x: Term, shape: Shape, key: Key) -> Term:
    if slices := _slices(key, len(shape)):
        starts, stops, steps = zip(*[_bounds(entry, shape[axis]) for axis, entry in slices.items()], strict=True)
        x = apply("Slice", x, starts, stops, list(slices), steps)
    return (
        x
        if all(entry is ... or isinstance(entry, slice) for entry in key)
        else reshape(x, shape_only(shape)[key].shape)
    )


def _embed(node: Node, *values: Term, keys: Sequence[Key], shape: Shape) -> Term:
    parts = [_zero_padded(value, key, shape) for value, key in zip(values, keys, strict=True)]
    return functools.reduce(functools.partial(apply, "Add"), parts)


def _zero_padded(x: Term, key: Key, shape: Shape) -> Term:
    places = {axis: range(shape[axis])[entry] for axis, entry in _slices(key, len(shape)).items()}
    x = reshape(x, [len(places.get(axis, range(extent))) for axis, extent in enumerate(shape)])
    for axis, taken in places.items():
        if taken.step == 1:
            x = _pad(x, axis, len(shape), taken.start, shape[axis] - taken.start - len(taken))
        else:  # The gaps all read one appended zero.
            sources = np.full(shape[axis], len(taken), np.int64)
            sources[list(taken)] = np.arange(len(taken))
            x = apply("Gather", _pad(x, axis, len(shape), 0, 1), sources, axis=axis)
    return x


def _pad(x: Term, axis: int, rank: int, before: int, after: int) -> Term:
    return apply("Pad", x, [count * (each == axis) for count in (before, after) for each in range(rank)])


def _windows(node: Node, x: Term, length: int, axis: int) -> Term:
    picked = apply("Gather", x, np.add.outer(np.arange(node.shape[axis]), np.arange(length)), axis=axis)
    return _transpose(node, picked, (*range(axis + 1), *range(axis + 2, len(node.shape)), axis + 1))


def _gathered(x: Term, indices: Sequence[Term], batch: Shape) -> Term:
    if len(indices) == 1:
        return apply("Gather", x, *indices)
    columns = [apply("Unsqueeze", apply("Expand", index, batch), [-1]) for index in indices]
    return apply("GatherND", x, apply("Concat", *columns, axis=-1))


def _scatter_add(node: Node, values: Term, *indices: Term, shape: Shape) -> Term:
    """Adds to the rows of a matrix. Unlike ScatterND, which threads share, this is safe for repeated indices."""
    batch, rest = index_shape(node.operands[1:]), shape[len(indices) :]
    row = indices[0]
    for index, extent in zip(indices[1:], shape[1:], strict=False):
        row = apply("Add", apply("Mul", row, extent), index)
    matrix = math.prod(batch), math.prod(rest)
    rows = apply("Expand", reshape(row, (matrix[0], 1)), matrix)
    zeros = apply("Expand", np.zeros((), node.dtype), (math.prod(shape[: len(indices)]), matrix[1]))
    return reshape(apply("ScatterElements", zeros, rows, reshape(values, matrix), reduction="add"), shape)


def _update_set(node: Node, x: Term, values: Term, *indices: Term, key: Key, axes: Shape) -> Term:
    positions, values = _positions(node, indices, key, axes), reshape(values, [-1])
    if indices:  # ONNX leaves open which of repeated indices wins, so each of them is given the value of the last.
        numbers = apply("Range", 0, node.operands[1].size, 1)
        last = apply("ScatterElements", apply("Expand", -1, [node.size]), positions, numbers, reduction="max")
        values = apply("Gather", values, apply("Gather", last, positions))
    return reshape(apply("ScatterElements", reshape(x, [-1]), positions, values), node.shape)


def _update_add(node: Node, x: Term, values: Term, *indices: Term, key: Key, axes: Shape) -> Term:
    positions, values = _positions(node, indices, key, axes), reshape(values, [-1])
    return reshape(apply("ScatterElements", reshape(x, [-1]), positions, values, reduction="add"), node.shape)


def _positions(update: Node, indices: Sequence[Term], key: Key, axes: Shape) -> Term:
    """For each value of an update, its place in the flattened array."""
    view = _sliced(reshape(apply("Range", 0, update.size, 1), update.shape), update.shape, key)
    rest = [axis for axis in range(shape_only(update.shape)[key].ndim) if axis not in axes]
    view = _transpose(update, view, (*axes, *rest))
    return reshape(_gathered(view, indices, index_shape(update.operands[2:])) if indices else view, [-1])


def _require(node: Node, x: Term, valid: Term, message: str, error: type[Exception]) -> Term:
    return checked(x, _count(apply("Not", valid)), "The model refuses a value, such as an index out of range")


def _count(mask: Term) -> Term:
    return apply("ReduceSum", reshape(apply("Cast", mask, to=np.dtype(np.int64)), [-1]))


def _argsort(node: Node, x: Term, axis: int) -> Term:
    return result(apply("TopK", x, [node.shape[axis]], axis=axis, largest=0), 1)


def _convolution(node: Node, x: Term, kernel: Term, stride: Shape, dilation: Shape, padding: Padding = ()) -> Term:
    (batch, groups, channels, *space), (_, outputs, _, *taps) = [operand.shape for operand in node.operands]
    x, kernel = reshape(x, (batch, groups * channels, *space)), reshape(kernel, (groups * outputs, channels, *taps))
    pads = [pair[side] for side in (0, 1) for pair in padding or [(0, 0)] * len(space)]
    options: dict[str, Any] = {"kernel_shape": taps, "strides": stride, "dilations": dilation, "pads": pads}
    convolved = apply("Conv", x, kernel, group=groups, **options)
    convolved.shape = batch, groups * outputs, *node.shape[3:]
    return reshape(convolved, node.shape)


# Rules for primitives that compute with their operands, which must therefore be floats or 64-bit integers.
ARITHMETIC: dict[Primitive, Rule] = {
    **{primitive: _renamed(operator) for primitive, operator in _RENAMED.items()},
    rounding.fmod: lambda node, a, b: apply("Mod", a, b, fmod=1),
    rounding.floor_divide: _floor_divide,
    arithmetic.power: _power,
    reductions.sum_p: _sum,
    reductions.max_p: _extreme("Max"),
    reductions.min_p: _extreme("Min"),
    scans.prod_p: lambda node, x: _checked_exact(node, apply("ReduceProd", x, [-1], keepdims=0)),
    scans.cumsum_p: lambda node, x, axis: apply("CumSum", x, axis),
    sorting.argsort_p: _argsort,
    indexing.slice_scatter: _embed,
    indexing.scatter_add: _scatter_add,
    updates.update_set: _update_set,
    updates.update_add: _update_add,
    convolution.correlation: _convolution,
    convolution.valid_correlation: _convolution,
}
RULES: dict[Primitive, Rule] = {
    **ARITHMETIC,
    CONSTANT: lambda node, value: constant(value),
    arithmetic.cast: lambda node, x, dtype: apply("Cast", x, to=node.dtype),
    logic.bitwise_and: _bitwise("And"),
    logic.bitwise_or: _bitwise("Or"),
    logic.bitwise_xor: _bitwise("Xor"),
    logic.invert: _bitwise("Not"),
    shapes.reshape_p: lambda node, x, shape: reshape(x, node.shape),
    shapes.transpose_p: _transpose,
    shapes.broadcast_p: lambda node, x, shape: apply("Expand", x, node.shape),
    indexing.slice_p: lambda node, x, key: _sliced(x, node.operands[0].shape, key),
    gathers.windows: _windows,
    shapes.concatenate_p: lambda node, *parts, axis: apply("Concat", *parts, axis=axis),
    indexing.gather: lambda node, x, *indices: _gathered(x, indices, index_shape(node.operands[1:])),
    checks.require_p: _require,
}
