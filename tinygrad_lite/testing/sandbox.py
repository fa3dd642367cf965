"""Runs a function many times in float64 from the same state, and restores that state afterwards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tinygrad_lite.autograd.graph import Node
from tinygrad_lite.autograd.modes import detecting_anomalies, differentiating, set_mode
from tinygrad_lite.autograd.tensor import Tensor, is_leaf
from tinygrad_lite.state import Cell, Tracer, active_tracer, peek, read, store


class Sandbox(Tracer):
    """A tracer that finds state by use, as the compiler's does: weights, running statistics, the random stream."""

    def __init__(self) -> None:
        self._originals: dict[Cell, Any] = {}
        self._starts: dict[Cell, Any] = {}
        self._nodes: dict[Tensor, Node | None] = {}

    def read(self, cell: Cell) -> Any:
        self._track(cell)
        return peek(cell)

    def write(self, cell: Cell, value: Any) -> None:
        self._track(cell)
        store(cell, value)

    def parameters(self) -> list[Tensor]:
        """The leaves that require a gradient, among the Tensors used so far."""
        return [cell for cell in self._starts if isinstance(cell, Tensor) and is_leaf(cell) and cell.requires_grad]

    def rewind(self) -> None:
        """Put all state back to where the first run started."""
        for cell, value in self._starts.items():
            store(cell, value)

    def substitute(self, parameters: Sequence[Tensor], variables: Sequence[Tensor]) -> None:
        """Give each parameter the value and the graph node of a variable."""
        for parameter, variable in zip(parameters, variables, strict=True):
            self._nodes.setdefault(parameter, parameter._node)
            store(parameter, read(variable))
            parameter._node = variable._node

    def restore(self) -> None:
        """Undo everything."""
        for cell, value in self._originals.items():
            store(cell, value)
        for parameter, node in self._nodes.items():
            parameter._node = node

    def _track(self, cell: Cell) -> None:
        if cell in self._originals:
            return
        value = self._originals[cell] = peek(cell)
        # Stored as float64, not just converted when read, because layers cast their input to the dtype of their
        # weights.
        if isinstance(cell, Tensor) and cell.dtype.kind == "f":
            value = value.astype(np.float64)
        self._starts[cell] = value
        store(cell, value)


@contextmanager
def sandboxed() -> Iterator[Sandbox]:
    """Undo a `with` block's writes to cells when it ends. Compiled functions run eagerly within it."""
    sandbox = Sandbox()
    token = active_tracer.set(sandbox)
    try:
        with set_mode(differentiating, True), set_mode(detecting_anomalies, False), np.errstate(all="ignore"):
            yield sandbox
    finally:
        active_tracer.reset(token)
        sandbox.restore()
