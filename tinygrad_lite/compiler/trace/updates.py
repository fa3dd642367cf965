"""Turns `x + sparse` in a loop into updates of `x`, where `sparse` is zeros with a few values scattered among them.

That is how the gradient of `carry[i]` joins that of the carry. As an update, it costs the size of the values. For the
same reason a sparse result, such as the gradient of `table[i]`, leaves a branch or a scan as its values and indices.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tinygrad_lite.compiler.ir.graph import FINAL, LITERAL, Cond, DType, Node
from tinygrad_lite.compiler.trace.symbolic import Symbolic
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.arithmetic import add
from tinygrad_lite.ops.indexing import Key, index_shape, scatter_add, slice_scatter
from tinygrad_lite.ops.primitive import Shape, Value
from tinygrad_lite.ops.shapes import transpose_p
from tinygrad_lite.ops.updates import update_add

_WHOLE = (...,)


class _Update(NamedTuple):
    """The arguments of `update_add` after the array: the values and their checked indices, and the options."""

    operands: tuple[Node, ...]
    key: Key = _WHOLE
    axes: Shape = ()


def add_as_updates(a: Symbolic, b: Symbolic) -> Symbolic | None:
    """`a + b`, if one of them changes in a loop and the other is sparse. Else None."""
    if a.shape != b.shape or a.node.region is None or b.node.region is None:
        return None
    for total, sparse in (a.node, b.node), (b.node, a.node):
        if (updates := _updates(sparse)) and not _updates(total):
            return _applied(a.recorder.handle(total), updates)
    return None


def sparse_final(initial: Symbolic, following: Node, branch: Cond) -> Callable[[], Symbolic] | None:
    """If a branch replaces zeros by a sparse value, a function that rebuilds that value once the branch is closed."""

    def final(node: Node) -> Node:
        """Zeros if the branch does not run, which as an update add nothing."""
        carry = branch.carry(_zeros(initial.recorder.handle(node), node.dtype).node)
        branch.carries[carry] = node
        return branch.result(FINAL, carry)

    updates = _updates(following) if _is_zero(initial.node) else []
    updates = [each._replace(operands=tuple(map(final, each.operands))) for each in updates]
    return partial(_applied, initial, updates) if updates else None


def sparse_total(value: Symbolic, length: int, stack: Callable[[Node], Value]) -> Value:
    """The sum of a value over the iterations of a scan, or None unless it is sparse. `stack` stacks a node."""

    def joined(update: _Update) -> _Update:
        values, *indices = map(stack, update.operands)
        if not indices:
            return update._replace(operands=(values.sum(axis=0).astype(dtype).node,))
        batch = len(values), *index_shape(update.operands[1:])
        columns: list[Value] = [np.broadcast_to(each.T, batch[::-1]).T.reshape(-1) for each in indices]
        values = values.reshape(-1, *values.shape[len(batch) :]).astype(dtype)
        return update._replace(operands=tuple([each.node for each in (values, *columns)]))

    if not (updates := _updates(value.node)):
        return None
    rows = length * sum(math.prod(index_shape(each.operands[1:])) for each in updates)
    dtype = np.dtype(np.float64) if rows > TUNING.longest_float32_scatter else value.dtype
    return _applied(_zeros(value, dtype), list(map(joined, updates))).astype(value.dtype)


def _zeros(like: Symbolic, dtype: DType) -> Symbolic:
    return like.recorder.symbolic(np.broadcast_to(np.zeros((), dtype), like.shape))


def _is_zero(node: Node) -> bool:
    return node.primitive is LITERAL and bool(node.options["value"] == 0)


def _applied(x: Symbolic, updates: list[_Update]) -> Symbolic:
    total = x.node
    for operands, key, axes in updates:
        total = x.recorder.node(update_add, (total, *operands), {"key": key, "axes": axes}, x.shape, x.dtype)
    return x.recorder.handle(total)


def _updates(node: Node, depth: int = 0) -> list[_Update]:
    """What adding a node amounts to, if it is sparse. Else nothing."""
    if (
        node.primitive is add
        and depth < TUNING.deepest_sparse_sum
        and all(each.shape == node.shape for each in node.operands)
    ):
        terms = [_updates(each, depth + 1) for each in node.operands if not _is_zero(each)]
        return [update for term in terms for update in term] if all(terms) else []
    if node.primitive is update_add:
        updates, base = list[_Update](), node
        while base.primitive is update_add:
            updates.insert(0, _Update(base.operands[1:], **base.options))
            base = base.operands[0]
        if not _is_zero(base):
            return []
    elif node.primitive is slice_scatter:
        pairs = zip(node.operands, node.options["keys"], strict=True)
        updates = [_scatter(value)._replace(key=key) for value, key in pairs]
    else:
        updates = [_scatter(node)]
    return updates if sum(each.operands[0].size for each in updates) < node.size * TUNING.sparse_fraction else []


def _scatter(node: Node) -> _Update:
    """One update that adds a node: only its values if it is a scatter, along any axes, and else all of it."""
    is_moved = node.primitive is transpose_p
    source = node.operands[0] if is_moved else node
    order = np.argsort(node.options["axes"]).tolist() if is_moved else list(range(len(node.shape)))
    count = len(source.operands) - 1
    if source.primitive is not scatter_add or order[count:] != sorted(order[count:]):
        return _Update((node,))
    return _Update(source.operands, axes=tuple(order[:count]))
