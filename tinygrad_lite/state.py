"""Cells: the only places where values change.

Weights, gradients, optimizer moments and the random counter each live in a `Cell`. While a function is traced, reads
and writes go to the tracer instead, which so finds all state by use and changes none of it.

Python code never mutates an array in a cell; it puts a new one there. Native code does write in place, but only to a
*private* array, one that no Python code has seen. Reading a cell ends the privacy, so whatever was read stays as it is.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, Token
from threading import Thread, current_thread
from typing import Any, Protocol


class Mode[Setting]:
    """A context variable that holds only in the thread that set it, even where a thread inherits a context."""

    __slots__ = ("_default", "_variable", "is_set")

    def __init__(self, name: str, default: Setting) -> None:
        self._default = default
        self._variable: ContextVar[tuple[Thread, Setting] | None] = ContextVar(name, default=None)
        # None unless some thread has set it in this context. It is quicker than `get`, so every op asks it first.
        self.is_set: Callable[[], Any] = self._variable.get

    def get(self) -> Setting:
        found = self._variable.get()
        return self._default if found is None or found[0] is not current_thread() else found[1]

    def set(self, setting: Setting) -> Token[Any]:
        return self._variable.set((current_thread(), setting))

    def reset(self, token: Token[Any]) -> None:
        self._variable.reset(token)


class Loop(Protocol):
    """A loop that is being traced. See `compiler.loop`."""

    length: int

    def row(self, stack: Any) -> Any: ...

    def carry(self, initial: Any) -> Any: ...

    def varies(self, value: Any) -> bool: ...

    def close(self, pairs: Sequence[tuple[Any, Any]]) -> list[Any]: ...

    def stack(self, value: Any) -> Any: ...

    def abandon(self) -> None: ...


class Tracer(Protocol):
    """Stands in for the contents of cells while a function is traced."""

    def read(self, cell: Cell) -> Any: ...

    def write(self, cell: Cell, value: Any) -> None: ...

    def loop(self, length: int, reverse: bool) -> Loop | None:
        """A new loop, if there can be one here."""
        return None

    def rehearse(self, step: Callable[..., Any], run: Callable[[], object]) -> bool:
        """Call `run`, which calls `step`, and leave no change to any Python value. False if it tried to make one."""
        return False


class Revision:
    """`latest` is replaced whenever any cell changes, so that one comparison shows that none has."""

    __slots__ = ("latest",)

    def __init__(self) -> None:
        self.latest = object()


active_tracer: Mode[Tracer | None] = Mode("active_tracer", default=None)
revision = Revision()


@contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    """Send reads and writes to a tracer for the length of a `with` block."""
    token = active_tracer.set(tracer)
    try:
        yield
    finally:
        active_tracer.reset(token)


class Cell:
    """A replaceable array, or None."""

    __slots__ = ("_birthplace", "_private", "_value")

    def __init__(self, value: Any = None) -> None:
        self._value = value
        self._private = False
        # A cell made during a trace is a local variable of the traced function, not state.
        self._birthplace = active_tracer.get()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cell, (read(self),)


def read(cell: Cell) -> Any:
    """The cell's value, which will never change."""
    tracer = active_tracer.is_set() and active_tracer.get()
    if tracer is not None and tracer is not cell._birthplace:
        return tracer.read(cell)
    if cell._private:
        cell._private = False
        revision.latest = object()
    return cell._value


def write(cell: Cell, value: Any) -> None:
    """Replace the cell's value with one that nobody will mutate."""
    tracer = active_tracer.is_set() and active_tracer.get()
    if tracer is not None and tracer is not cell._birthplace:
        tracer.write(cell, value)
    else:
        store(cell, value)


def store(cell: Cell, value: Any, *, private: bool = False) -> None:
    """Replace the cell's real contents, whether or not a trace is under way."""
    cell._value = value
    cell._private = private
    revision.latest = object()


def peek(cell: Cell) -> Any:
    """The cell's real contents, which native code may yet overwrite."""
    return cell._value


def is_private(cell: Cell) -> bool:
    """Whether native code may write to the cell's array."""
    return cell._private
