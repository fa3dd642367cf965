"""Snapshots of everything that training changes, for rolling back."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tinygrad_lite.nn.module import Module
from tinygrad_lite.optim.base import Optimizer
from tinygrad_lite.random import stream
from tinygrad_lite.state import Cell, is_private, peek, write


class TrainingState:
    """The modules and cells of a model and an optimizer. Finding them takes longer than an epoch of a small network."""

    def __init__(self, model: Module, optimizer: Optimizer | None) -> None:
        self.modules = model.modules()
        self.weights: list[Cell] = [tensor for _, tensor in model.named_tensors()]
        state = [] if optimizer is None else [*optimizer.parameters, *optimizer.cells().values()]
        self.cells = list(dict.fromkeys([*self.weights, *state, stream.counter, stream.origin]))


class Snapshot:
    """The model's weights and statistics, the optimizer's state and the random stream, as they are now."""

    def __init__(self, state: TrainingState) -> None:
        self._weights = state.weights
        # Native code updates private arrays in place. Copying one is cheaper than `read`, which would make that code
        # move to a new buffer.
        self._values = {cell: peek(cell).copy("K") if is_private(cell) else peek(cell) for cell in state.cells}

    def is_still_finite(self) -> bool:
        """Whether the weights that were finite then are finite now. A mask may hold infinities by design."""
        return all(np.isfinite(peek(c)).all() or not np.isfinite(self._values[c]).all() for c in self._weights)

    def restore(self) -> None:
        for cell, value in self._values.items():
            write(cell, value)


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
