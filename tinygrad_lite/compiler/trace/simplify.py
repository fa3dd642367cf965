"""Rewrite rules, tried on each operation as it is recorded.

A rule gets symbolic operands and returns an equal but simpler value, or None. The recorder itself eliminates common
subexpressions and dead code.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_lite.compiler.ir.graph import LITERAL, ROW, STACK, TOTAL, DType, Node, Scan
from tinygrad_lite.compiler.ir.operations import is_native
from tinygrad_lite.compiler.trace import gathers
from tinygrad_lite.compiler.trace.branches import select_as_carry
from tinygrad_lite.compiler.trace.sorting import rank_sort
from tinygrad_lite.compiler.trace.symbolic import Symbolic
from tinygrad_lite.compiler.trace.updates import add_as_updates, sparse_total
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.arithmetic import add, astype, cast, maximum, multiply, power, reciprocal, select, square
from tinygrad_lite.ops.convolution import valid_correlation
from tinygrad_lite.ops.indexing import gather, scatter_add, selects_all, slice_p, slice_scatter, view_for_indices
from tinygrad_lite.ops.primitive import Primitive, Shape, Value
from tinygrad_lite.ops.products import matmul_p
from tinygrad_lite.ops.reductions import sum_p
from tinygrad_lite.ops.rows import last_written
from tinygrad_lite.ops.scans import prod_p
from tinygrad_lite.ops.shapes import broadcast_p, concatenate_p, reshape_p, shape_only, transpose_p
from tinygrad_lite.ops.sorting import argsort_p
from tinygrad_lite.ops.updates import update_add, update_set

_CONTRACTIONS = matmul_p, valid_correlation


def prepared(primitive: Primitive, operands: list[Symbolic], options: dict[str, Any]) -> list[Symbolic]:
    """The operands with NumPy's implicit steps made explicit: promotion, and checks on indices."""
    if primitive in (*_CONTRACTIONS, concatenate_p):
        dtype = np.result_type(*[operand.dtype for operand in operands])
        return [astype(operand, dtype) for operand in operands]
    if primitive in (gather, scatter_add, last_written) and all(index.size for index in operands[1:]):
        shape = options.get("shape", operands[0].shape)
        return [operands[0], *map(gathers.checked, operands[1:], shape)]
    if primitive in (update_set, update_add) and all(index.size for index in operands[2:]):
        shape = view_for_indices(shape_only(operands[0].shape), **options).shape
        return [*operands[:2], *map(gathers.checked, operands[2:], shape)]
    return operands


def simplified(primitive: Primitive, operands: Sequence[Symbolic], options: dict[str, Any]) -> Symbolic | None:
    """A simpler value that equals the operation's result, or None."""
    rule = _RULES.get(primitive)
    return None if rule is None else rule(*operands, **options)


def _literal(x: Symbolic) -> Any:
    return x.node.options["value"] if x.node.primitive is LITERAL and not x.shape else None


def _operands(x: Symbolic) -> list[Symbolic]:
    return list(map(x.recorder.handle, x.node.operands))


def _cast(x: Symbolic, dtype: DType) -> Value:
    return x if x.dtype == dtype else None


def _multiply(a: Symbolic, b: Symbolic) -> Value:
    return a if _literal(b) == 1 else b if _literal(a) == 1 else None


def _maximum(a: Symbolic, b: Symbolic) -> Value:
    """With its zero first, ReLU is one instruction. The order matters only at -0.0, which a biased sum never is."""
    is_biased_sum = a.node.primitive is add and any(_is_contraction(each) for each in a.node.operands)
    return maximum(b, a) if is_biased_sum and _literal(b) == 0 and not np.signbit(_literal(b)) else None


def _is_contraction(node: Node) -> bool:
    return _is_contraction(node.operands[0]) if node.primitive.kind == "view" else node.primitive in _CONTRACTIONS


def _power(base: Symbolic, exponent: Symbolic) -> Value:
    value = _literal(exponent)
    if value in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [base] * int(value))
    if base.dtype.kind != "f":
        return None
    if value in (-1, -2):  # The reciprocal comes first, since the square may overflow where the result does not vanish.
        return _power(1 / base, base.recorder.symbolic(-value))
    if value == -0.5:  # Unlike a root, this power is positive at -0.0 and defined at -inf.
        return np.where(base == -np.inf, 0, abs(1 / np.sqrt(base)))
    if value is None and exponent.size == 1:
        return _power_or_root(base, exponent)
    return np.sqrt(base) if value == 0.5 else None


def _power_or_root(base: Symbolic, exponent: Symbolic) -> Value:
    """NumPy takes the square root whenever a single exponent is 0.5. That differs from `pow` at -0.0 and -inf."""
    if not is_native("power", [base.dtype] * 2, base.dtype, base.size):
        return None
    shape = np.broadcast_shapes(base.shape, exponent.shape)
    raised = base.recorder.node(power, (base.node, exponent.node), {}, shape, base.dtype)
    return np.where(exponent == 0.5, np.sqrt(base), base.recorder.handle(raised))


def _reshape(x: Symbolic, shape: Shape) -> Value:
    if x.node.primitive is reshape_p:
        return reshape_p(*_operands(x), shape=shape)
    return x if x.shape == shape else None


def _transpose(x: Symbolic, axes: Shape) -> Value:
    if x.node.primitive is transpose_p:
        return transpose_p(*_operands(x), axes=tuple([x.node.options["axes"][axis] for axis in axes]))
    return x if axes == tuple(range(x.ndim)) else None


def _broadcast(x: Symbolic, shape: Shape) -> Value:
    return x if x.shape == shape else None


def _slice(x: Symbolic, key: tuple[Any, ...]) -> Value:
    """A slice that is whole only at this shape stays, so that the graphs for other shapes are alike."""
    return x if selects_all(key) else None


def _prod(x: Symbolic) -> Value:
    """The last of the cumulative products, which multiplies in NumPy's order. NumPy widens float16 on the way."""
    return x.cumprod(-1)[..., -1] if 0 < x.size <= TUNING.largest_native_prod and x.dtype != np.float16 else None


def _slice_scatter(*values: Symbolic, keys: Sequence[tuple[Any, ...]], shape: Shape) -> Value:
    return values[0] if len(values) == 1 and values[0].shape == shape and selects_all(keys[0]) else None


def stacked(value: Symbolic, length: int, *index: Node) -> Value:
    """A value of a loop at each of its iterations, along a new first axis."""
    node = value.node
    assert node.region is not None
    if node.primitive is transpose_p:
        return stacked(_operands(value)[0], length, *index).transpose(0, *[axis + 1 for axis in node.options["axes"]])
    if node.primitive is ROW:
        return _operands(value)[0]
    return value.recorder.handle(node.region.result(STACK, node, *index, rows=(length,)))


def _sum(x: Symbolic, axes: Shape, keepdims: bool) -> Value:
    """A sum over the iterations of a scan needs no stack."""
    if axes != (0,) or keepdims or x.dtype.char not in "fd":
        return None
    if x.node.primitive is transpose_p and x.node.operands[0].primitive is STACK and x.node.options["axes"][0] == 0:
        return _operands(x)[0].sum(axis=0).transpose([axis - 1 for axis in x.node.options["axes"][1:]])
    if x.node.primitive is not STACK or not isinstance(scan := x.node.operands[0].region, Scan):
        return None
    (value,) = _operands(x)
    terms = _operands(value)
    if value.node.primitive is matmul_p and value.ndim == 2 and all(each.node.region is scan for each in terms):
        # One long matmul after the loop is quicker than a short one in every iteration.
        left, right = [stacked(factor, len(x)) for factor in terms]
        return np.tensordot(left, right, ((0, 2), (0, 1)))
    if value.node.primitive is sum_p and len(x) * terms[0].size <= TUNING.largest_stacked_for_sum:
        # So is one long sum, such as a bias's gradient, and the rows of a batch then stay apart within the loop.
        axes = (0, *[axis + 1 for axis in value.node.options["axes"]])
        return stacked(terms[0], len(x)).sum(axis=axes).reshape(value.shape)

    def stack(node: Node) -> Value:
        each = x.recorder.handle(node)
        return stacked(each, len(x)) if node.region is scan else np.broadcast_to(each, (len(x), *node.shape))

    total = sparse_total(value, len(x), stack)
    return x.recorder.handle(scan.result(TOTAL, value.node)) if total is None else total


_RULES: dict[Primitive, Callable[..., Symbolic | None]] = {
    cast: _cast,
    add: add_as_updates,
    reciprocal: lambda x: 1 / x if x.dtype.kind == "f" else None,
    argsort_p: rank_sort,
    prod_p: _prod,
    select: select_as_carry,
    multiply: _multiply,
    maximum: _maximum,
    square: lambda x: x * x,
    power: _power,
    reshape_p: _reshape,
    transpose_p: _transpose,
    broadcast_p: _broadcast,
    slice_p: _slice,
    matmul_p: gathers.reorder_matmul,
    scatter_add: gathers.reorder_scatter,
    slice_scatter: _slice_scatter,
    sum_p: _sum,
}
