"""Incremental copies of large tables, so that a snapshot costs the rows that have changed since the last one."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_lite.optim.selection import changed_rows
from tinygrad_lite.state import Cell, peek, store

# If more of the rows have changed, a copy of the whole array is quicker than a gather and a scatter.
_FEW_ROWS = 0.2


class Mirror:
    """`copies` of a table, which is the first of `cells`, and of the optimizer's state for its rows."""

    def __init__(self, cells: Sequence[Cell], flags: Cell) -> None:
        self._table, self._flags = cells[0], flags
        self.user: Callable[[], object] = lambda: None  # A weak reference to whatever needs the copies as they are.
        self.copies: dict[Cell, NDArray[Any]] = {cell: peek(cell).copy("K") for cell in cells}
        self._clear_flags()

    def changed_rows(self) -> NDArray[np.intp] | slice | None:
        """The rows in which the cells may differ from the copies, or None if anything may have happened to them."""
        is_tracked = changed_rows(self._table) and all(peek(cell) is array() for cell, array in self._arrays.items())
        if not is_tracked:
            return None
        flags = peek(self._flags)
        return np.flatnonzero(flags) if np.count_nonzero(flags) <= _FEW_ROWS * len(flags) else slice(None)

    def update(self) -> bool:
        """Bring the copies up to date, unless that takes a new mirror."""
        if (rows := self.changed_rows()) is None:
            return False
        for cell, copy in self.copies.items():
            copy[rows] = peek(cell)[rows]
        self._clear_flags()
        return True

    def _clear_flags(self) -> None:
        # They get a new array, by which any other mirror of the table sees that they are no longer its own.
        store(self._flags, np.zeros_like(peek(self._flags)), private=True)
        self._arrays = {cell: weakref.ref(peek(cell)) for cell in (self._flags, *self.copies)}
