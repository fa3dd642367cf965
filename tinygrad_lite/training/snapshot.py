"""Snapshots of everything that training changes, for rolling back."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tinygrad_lite.autograd.tensor import is_table
from tinygrad_lite.nn.module import Module
from tinygrad_lite.ops.primitive import Value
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
        self.tables = (
            {} if optimizer is None else {p: optimizer._row_cells(p) for p in optimizer.parameters if is_table(p)}
        )


class Snapshot:
    """The model's weights and statistics, the optimizer's state and the random stream, as they are now."""

    def __init__(self, state: TrainingState) -> None:
        self._weights, self._mirrors = state.weights, dict[Cell, Mirror]()
        self._values: dict[Cell, Value] = {}
        for table, cells in state.tables.items():
            if (flags := changed_rows(table)) is not None and is_private(table):
                self._mirrors[table] = state.mirrors[table] = mirror = _mirror(state.mirrors.get(table), cells, flags)
                mirror.user = weakref.ref(self)
                self._values |= mirror.copies
            else:
                state.mirrors.pop(table, None)
        # Native code updates private arrays in place. Copying one is cheaper than `read`, which would make that code
        # move to a new buffer.
        self._pack = state.pack = (
            state.pack if state.pack and state.pack.is_current else Pack(state.cells, state.weights)
        )
        self._packed = self._pack.copy()
        others = [cell for cell in self._pack.other_cells if cell not in self._values]
        self._values |= {cell: peek(cell).copy("K") if is_private(cell) else peek(cell) for cell in others}

    def is_still_finite(self) -> bool:
        """Whether the weights that were finite then are finite now. A mask may hold infinities by design."""
        weights = self._pack.other_weights if self._pack.is_current and self._pack.is_finite() else self._weights
        return all(np.isfinite(self._changed(c)).all() or not np.isfinite(self._unpacked()[c]).all() for c in weights)

    def _unpacked(self) -> dict[Cell, Value]:
        if self._packed:
            self._values, self._packed = self._values | dict(self._pack.unpack(self._packed)), b""
        return self._values

    def _changed(self, cell: Cell) -> Value:
        """The part of a cell's array that may have changed."""
        if peek(cell) is self._values.get(cell):
            return ()
        rows = self._mirrors[cell].changed_rows() if cell in self._mirrors else None
        return peek(cell) if rows is None else peek(cell)[rows]

    def restore(self) -> None:
        for cell, value in self._unpacked().items():
            write(cell, value)


def _mirror(latest: Mirror | None, cells: list[Cell], flags: Cell) -> Mirror:
    """The latest mirror brought up to date, if no snapshot needs it any more, and else a new one."""
    return latest if latest is not None and latest.user() is None and latest.update() else Mirror(cells, flags)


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
