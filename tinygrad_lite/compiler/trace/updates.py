"""Turns `x + sparse` in a loop into updates of `x`, where `sparse` is zeros with a few values scattered among them.

That is how the gradient of `carry[i]` joins that of the carry. As an update, it costs the size of the values.
"""

from typing import NamedTuple

import numpy as np

from tinygrad_lite.compiler.ir.graph import Node
from tinygrad_lite.compiler.trace.symbolic import Symbolic
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.arithmetic import add
from tinygrad_lite.ops.indexing import Key, scatter_add, slice_scatter
from tinygrad_lite.ops.primitive import Shape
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
            for operands, key, axes in updates:
                total = a.recorder.node(update_add, (total, *operands), {"key": key, "axes": axes}, a.shape, a.dtype)
            return a.recorder.handle(total)
    return None


def _updates(node: Node, depth: int = 0) -> list[_Update]:
    """What adding a node amounts to, if it is sparse. Else nothing."""
    if (
        node.primitive is add
        and depth < TUNING.deepest_sparse_sum
        and all(each.shape == node.shape for each in node.operands)
    ):
        first, second = (_updates(each, depth + 1) for each in node.operands)
        return first and second and first + second
    if node.primitive is slice_scatter:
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
