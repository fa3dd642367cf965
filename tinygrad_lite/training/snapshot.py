"""Snapshots of everything that training changes, for rolling back."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tinygrad_lite.autograd.tensor import is_table
from tinygrad_lite.nn.module import Module
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.ops.rows import take_rows
from tinygrad_lite.optim.base import Optimizer
from tinygrad_lite.optim.selection import changed_rows
from tinygrad_lite.random import stream
from tinygrad_lite.state import Cell, is_private, peek, write
from tinygrad_lite.training.mirror import Mirror
from tinygrad_lite.training.pack import Pack

# They last from one `fit` to the next, as long as the optimizer does.
_mirrors = weakref.WeakKeyDictionary[Optimizer, dict[Cell, Mirror]]()


class TrainingState:
    """The modules and cells of a model and an optimizer. Finding them takes longer than an epoch of a small network."""

    def __init__(self, model: Module, optimizer: Optimizer | None) -> None:
        self.modules = model.modules()
        self.weights: list[Cell] = [tensor for _, tensor in model.named_tensors()]
        state = [] if optimizer is None else [*optimizer.parameters, *optimizer.cells().values()]
        self.cells = list(dict.fromkeys([*self.weights, *state, stream.counter, stream.origin]))
        self.pack: Pack | None = None
        self.mirrors = {} if optimizer is None else _mirrors.setdefault(optimizer, {})
        self.tables: dict[Cell, list[Cell]] = {}
        if optimizer is not None:
            self.tables = {table: optimizer._row_cells(table) for table in filter(is_table, optimizer.parameters)}


class Snapshot:
    """The model's weights and statistics, the optimizer's state and the random stream, as they are now."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._mirrors = {table: mirror for table in state.tables if (mirror := self._mirror(table))}
        mirrored = {cell: copy for mirror in self._mirrors.values() for cell, copy in mirror.copies.items()}
        if state.pack is None or not state.pack.is_current:
            state.pack = Pack(state.cells, state.weights)
        self._pack, self._packed = state.pack, state.pack.copy()
        # Native code updates private arrays in place. Copying one is cheaper than `read`, which would make that code
        # move to a new buffer.
        others = [cell for cell in self._pack.other_cells if cell not in mirrored]
        self._values = {cell: peek(cell).copy("K") if is_private(cell) else peek(cell) for cell in others} | mirrored

    def is_still_finite(self) -> bool:
        """Whether the weights that were finite then are finite now. A mask may hold infinities by design."""
        weights = self._pack.other_weights if self._pack.is_current and self._pack.is_finite() else self._state.weights
        changed = [cell for cell in weights if peek(cell) is not self._values.get(cell)]
        return all(self._is_finite(cell) or not np.isfinite(self._unpacked()[cell]).all() for cell in changed)

    def restore(self) -> None:
        for cell, value in self._unpacked().items():
            write(cell, value)
        self._state.mirrors.clear()  # Their copies now belong to the cells, and must never change.

    def _unpacked(self) -> dict[Cell, Value]:
        if self._packed:
            self._values, self._packed = self._values | dict(self._pack.unpack(self._packed)), b""
        return self._values

    def _mirror(self, table: Cell) -> Mirror | None:
        """An up-to-date mirror of a table, if its rows are being updated in place."""
        mirror = self._state.mirrors.pop(table, None)
        if (flags := changed_rows(table)) is None or not is_private(table):
            return None
        if mirror is not None and mirror.is_reusable():
            mirror.update()
        else:
            mirror = Mirror(self._state.tables[table], flags)
        self._state.mirrors[table], mirror.user = mirror, weakref.ref(self)
        return mirror

    def _is_finite(self, cell: Cell) -> bool:
        """Whether the part of a weight that may have changed is finite."""
        if cell in self._mirrors and (blocks := self._mirrors[cell].changed_blocks()) is not None:
            return all(np.isfinite(take_rows(peek(cell), rows)).all() for rows in blocks)
        return bool(np.isfinite(peek(cell)).all())


@contextmanager
def rollback_on_error(model: Module, optimizer: Optimizer | None) -> Iterator[None]:
    """Undo the changes of a `with` block if it raises."""
    snapshot, groups = Snapshot(TrainingState(model, optimizer)), len(optimizer.param_groups) if optimizer else 0
    try:
        yield
    except BaseException:
        snapshot.restore()
        if optimizer is not None:
            optimizer._truncate_groups(groups)
        raise
