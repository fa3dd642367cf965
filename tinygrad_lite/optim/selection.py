"""The rows of a table that a step updates. The optimizer's ordinary rule runs between a gather and a scatter."""

from typing import NamedTuple

import numpy as np

from tinygrad_lite.ops.aligned import aligned_copy
from tinygrad_lite.ops.indexing import scatter_add
from tinygrad_lite.ops.primitive import Shape, Value
from tinygrad_lite.ops.rows import as_masked, last_written, lookup, put_rows, set_rows, where_rows, without_repeats
from tinygrad_lite.state import Cell, Maybe, active_tracer, borrow, is_private, peek, read, store, tracing, write

# A smaller table is copied in about the time that it would take to find its changed rows.
_SMALLEST_TRACKED_BYTES = 1 << 20


class Selection(NamedTuple):
    """The `indices` of some rows, or None for all. Only those that `is_used` marks take new values.

    Compiled code cannot drop repeats, since its shapes are fixed. So only the last entry for a row is used, and as the
    last write wins, the others have no effect. `is_present` says whether the table has a gradient at all.
    """

    indices: Value
    is_used: Value
    is_present: Value = True
    hides_unused: bool = False

    def read(self, cell: Cell) -> Value:
        return read(cell) if self.indices is None else lookup(borrow(cell), self.indices, padding=None)

    def shown(self, rows: Value) -> Value:
        """What the rule gets. If it may take a sum or a norm, the entries that are not used must not add to that."""
        return where_rows(self.is_used, rows, rows.dtype.type(0)) if self.hides_unused else rows

    def write(self, cell: Cell, old: Value, new: Value) -> None:
        """Overwrite what was read as `old`."""
        rows = new if self.is_used is True else where_rows(self.is_used, new, old)
        if self.indices is None:
            write(cell, rows)
        else:
            _write_rows(cell, self.indices, rows)

    def mark(self, table: Cell) -> None:
        """Note the rows among the table's `changed_rows`, which spare a snapshot the others."""
        if self.indices is not None and (changed := changed_rows(table)) is not None:
            _write_rows(changed, self.indices, np.broadcast_to(True, self.indices.shape))


def coalesced(gradient: Maybe, shape: Shape, is_elementwise: bool) -> tuple[Selection, Value]:
    """The rows that some `Rows` use, and their gradients with repeats added up. Entries that are not used get zeros."""
    rows, is_present = gradient
    # Any rule that is not elementwise gets just what it would in compiled code.
    if is_elementwise and not rows.is_masked and active_tracer.get() is None:
        indices, sums = without_repeats(rows)
        return Selection(indices, True), sums
    if rows.is_masked or len(rows.indices) >= shape[0]:
        is_used, sums = as_masked(rows, shape)
        return Selection(None, is_used, is_present, not is_elementwise), sums
    entries = np.arange(len(rows.indices), dtype=np.int32)
    last = last_written(entries, rows.indices, shape=shape[:1])
    is_used, sums = (last == entries) & rows.is_used(shape[0]), scatter_add(rows.values, last, shape=rows.values.shape)
    return Selection(rows.indices, is_used, is_present, not is_elementwise), sums


def changed_rows(table: Cell) -> Cell | None:
    """A flag for each row, which every update of that row sets.

    None for a small table, and from the time that compiled code may overwrite the table in another way.
    """
    if not hasattr(table, "_changed_rows"):
        with tracing(None):
            is_large = peek(table).nbytes >= _SMALLEST_TRACKED_BYTES
            table._changed_rows = Cell(np.zeros(len(peek(table)), bool)) if is_large else None
    return table._changed_rows


def _write_rows(cell: Cell, indices: Value, rows: Value) -> None:
    if (tracer := active_tracer.get()) is not None:
        tracer.write(cell, set_rows(read(cell), indices, rows))
        return
    array = peek(cell) if is_private(cell) else aligned_copy(peek(cell))
    put_rows(array, indices, rows)
    store(cell, array, private=True)
