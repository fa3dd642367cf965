"""Incremental copies of large tables, so that a snapshot costs the rows that have changed since the last one."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_lite.ops.rows import put_rows, take_rows
from tinygrad_lite.optim.selection import changed_rows
from tinygrad_lite.state import Cell, peek, store

# If more of the rows have changed, a pass over the whole array is quicker than a gather and a scatter.
_FEW_ROWS = 0.25
# Rows are gathered this many bytes at a time, which stay in the cache.
_BLOCK_BYTES = 256 * 1024


class Mirror:
    """`copies` of a table, which is the first of `cells`, and of the optimizer's state for its rows."""

    def __init__(self, cells: Sequence[Cell], flags: Cell) -> None:
        self._table, self._flags = cells[0], flags
        self.copies: dict[Cell, NDArray[Any]] = {cell: peek(cell).copy("K") for cell in cells}
        # A weak reference to whatever needs the copies as they are.
        self.user: Callable[[], object] = lambda: None
        self._clear_flags()

    def is_reusable(self) -> bool:
        return self.user() is None and all(peek(cell).dtype == copy.dtype for cell, copy in self.copies.items())

    def changed_blocks(self) -> list[NDArray[np.intp]] | None:
        """The rows in which the cells may differ from the copies. None if they are many, or unknown."""
        flags = peek(self._flags)
        if changed_rows(self._table) is None or any(peek(c) is not array() for c, array in self._arrays.items()):
            return None
        if (count := np.count_nonzero(flags)) > _FEW_ROWS * len(flags):
            return None
        return np.array_split(np.flatnonzero(flags), 1 + count * peek(self._table)[0].nbytes // _BLOCK_BYTES)

    def update(self) -> None:
        """Bring the copies up to date."""
        blocks = self.changed_blocks()
        for cell, copy in self.copies.items():
            if blocks is None:
                np.copyto(copy, peek(cell))
            for rows in blocks or ():
                put_rows(copy, rows, take_rows(peek(cell), rows))
        self._clear_flags()

    def _clear_flags(self) -> None:
        # They get a new array, by which any other mirror of the table sees that they are no longer its own.
        store(self._flags, np.zeros_like(peek(self._flags)), private=True)
        self._arrays = {cell: weakref.ref(peek(cell)) for cell in (self._flags, *self.copies)}
