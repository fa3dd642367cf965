"""Gathers: the bounds checks on their indices, and moving a matmul from the gathered rows to the table.

If far more rows are gathered than the table has, `table[index] @ matrix` is computed as `(table @ matrix)[index]`. The
two matmuls of its VJP shrink in the same way, once the gradients of equal indices are added up.
"""

from collections.abc import Iterator

import numpy as np

from tinygrad_lite.compiler.ir.graph import DType, Node
from tinygrad_lite.compiler.trace.symbolic import Symbolic
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.arithmetic import astype
from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.indexing import gather, scatter_add
from tinygrad_lite.ops.primitive import Shape, Value
from tinygrad_lite.ops.products import matmul_p
from tinygrad_lite.ops.shapes import reshape_p, transpose_p


def checked(index: Symbolic, extent: int) -> Value:
    """Indices that are within bounds and not negative."""
    index = astype(index, np.int64)
    message = f"index {{value}} is out of bounds for an axis with size {extent}"
    index = require(index, (index >= -extent) & (index < extent), message, IndexError)
    return np.where(index < 0, index + extent, index)


def unchecked(index: Node) -> Node:
    """What `checked` was given, as int64."""
    return index.operands[-1].operands[0]


def reorder_matmul(a: Symbolic, b: Symbolic) -> Value:
    """`a @ b`, if `a` is many gathered rows or their transpose. Else None."""
    if a.ndim != 2 or b.ndim != 2:
        return None
    if found := _lookup(a):
        return gather(found[0] @ b, found[1])
    if found := _lookup(a.T):
        table, index = found
        return _used_rows(table, index).T @ _sums_by_index(b, index, len(table))
    return None


def reorder_scatter(values: Symbolic, *indices: Symbolic, shape: Shape) -> Value:
    """A scatter of many rows of a matmul, as a matmul of their sums. Else None."""
    *views, source = _row_views(values.node)
    is_whole_rows = len(indices) == 1 and values.shape == (*indices[0].shape, *shape[1:]) and len(shape) == 2
    if not is_whole_rows or source.primitive is not matmul_p or len(source.shape) != 2:
        return None
    if not _is_worth_reordering(indices[0].node, shape, source.dtype):
        return None
    index, (a, b) = values.recorder.handle(unchecked(indices[0].node)), map(values.recorder.handle, source.operands)
    for view in views:
        is_permuted = view.primitive is transpose_p
        index = index.transpose(np.argsort(view.options["axes"][:-1])) if is_permuted else index
        index = index.reshape(view.operands[0].shape[:-1])
    return _used_rows(_sums_by_index(a, index, shape[0]) @ b, index)


def _lookup(rows: Symbolic) -> tuple[Symbolic, Symbolic] | None:
    """The table and the indices that a matrix was gathered with."""
    *views, source = _row_views(rows.node)
    if source.primitive is not gather or len(source.operands) != 2 or len(source.operands[0].shape) != 2:
        return None
    if not _is_worth_reordering(source.operands[1], source.operands[0].shape, source.dtype):
        return None
    table, index = map(rows.recorder.handle, (source.operands[0], unchecked(source.operands[1])))
    for view in reversed(views):
        is_permuted = view.primitive is transpose_p
        index = index.transpose(view.options["axes"][:-1]) if is_permuted else index.reshape(view.shape[:-1])
    return table, index


def _is_worth_reordering(index: Node, table: Shape, dtype: DType) -> bool:
    is_precise = dtype in (np.float32, np.float64)  # NumPy adds up a matmul of float16 in float32, but not a scatter.
    return is_precise and all(table) and index.size >= max(1, TUNING.gathers_per_table_row * table[0])


def _sums_by_index(rows: Symbolic, index: Symbolic, extent: int) -> Value:
    """For each of `extent` indices, the sum of the rows that have it."""
    terms = astype(rows, np.float64) if index.size > TUNING.longest_float32_scatter else rows
    return astype(scatter_add(terms, index, shape=(extent, rows.shape[1])), rows.dtype)


def _row_views(node: Node) -> Iterator[Node]:
    """A node, and in turn those that it is a view of, as long as the views only rearrange rows."""
    yield node
    keeps_rows = node.primitive is reshape_p and node.shape[-1:] == node.operands[0].shape[-1:]
    if keeps_rows or (node.primitive is transpose_p and node.options["axes"][-1] == len(node.shape) - 1):
        yield from _row_views(node.operands[0])


def _used_rows(table: Symbolic, index: Symbolic) -> Value:
    """Zeros for the rows that no index names, so that an infinity cannot pass to or from them."""
    counts = scatter_add(np.ones(index.shape, np.int64), index, shape=table.shape[:1])
    return np.where(counts[:, None] > 0, table, 0)
