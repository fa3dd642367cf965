"""Cells: the only places where values change.

Weights, gradients, optimizer moments and the random counter each live in a `Cell`. While a function is traced, reads
and writes go to the tracer instead, which so finds all state by use and changes none of it.

Python code puts a new array in a cell. Native code, and an eager update of a table's rows, do write in place, but only
to a *private* array, one that nothing else uses. Reading a cell ends the privacy, so whatever was read stays as it is.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, Token
from threading import local
from typing import Any, Literal, NamedTuple, Protocol

# Its `__dict__` identifies the current thread. Unlike a thread's number, that is never reused.
_per_thread = local()


class Mode[Setting]:
    """A context variable that holds only in the thread that set it, even where a thread inherits a context."""

    __slots__ = ("_default", "_variable", "is_set")

    def __init__(self, name: str, default: Setting) -> None:
        self._default = default
        self._variable: ContextVar[tuple[object, Setting] | None] = ContextVar(name, default=None)
        # None unless some thread has set it in this context. It is quicker than `get`, so every op asks it first.
        self.is_set: Callable[[], Any] = self._variable.get

    def get(self) -> Setting:
        found = self._variable.get()
        return self._default if found is None or found[0] is not _per_thread.__dict__ else found[1]

    def set(self, setting: Setting) -> Token[Any]:
        return self._variable.set((_per_thread.__dict__, setting))

    def reset(self, token: Token[Any]) -> None:
        self._variable.reset(token)


class Trips(NamedTuple):
    """How often the body of a traced region runs, and in which direction.

    `count` is an int for a "scan" and a traced boolean for a "cond". For a "while" it is a traced integer, with the
    `tape` that has as many rows, or None if the loop's first carry is its condition.
    """

    kind: Literal["scan", "while", "cond"]
    count: Any = None
    reverse: bool = False
    tape: Any = None


class RegionBuilder(Protocol):
    """A loop or a branch that is being traced. After `close`, its `trips` has a count."""

    trips: Trips

    def row(self, stack: Any) -> Any:
        """This iteration's row of an array."""

    def carry(self, initial: Any) -> Any:
        """A value that each iteration hands on to the next."""

    def varies(self, value: Any) -> bool:
        """Whether a value is computed in the body, as opposed to before it."""

    def close(self, pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
        """End the body, after which each carry takes the value beside it. Returns the carries' last values."""

    def stack(self, value: Any) -> Any:
        """After `close`, a value at every iteration: the inverse of `row`."""

    def abandon(self) -> None:
        """Forget the body, with the checks that it would have made."""


class Maybe(NamedTuple):
    """A gradient that is None unless a traced branch or loop runs. `value` is zero where `is_present` is false."""

    value: Any
    is_present: Any


class Tracer(Protocol):
    """Stands in for the contents of cells while a function is traced."""

    # Whether the traced code is in a region, where it may be traced several times or never run.
    is_in_region: bool = False
    # Whether a branch or a while loop is among those regions.
    is_in_dynamic_region: bool = False

    def read(self, cell: Cell) -> Any: ...

    def write(self, cell: Cell, value: Any) -> None: ...

    def open_region(self, trips: Trips) -> RegionBuilder | None:
        """A new region, or None if this tracer works on real values."""
        return None

    def run_pure(self, body: Callable[..., Any], run: Callable[[], object]) -> str | None:
        """Call `run`, which calls `body`, and undo any change to a Python value. Returns what is wrong, if any."""
        run()
        return None


class Revision:
    """`latest` is replaced whenever any cell changes, so that one comparison shows that none has."""

    __slots__ = ("latest",)

    def __init__(self) -> None:
        self.latest = object()


active_tracer: Mode[Tracer | None] = Mode("active_tracer", default=None)
revision = Revision()


@contextmanager
def tracing(tracer: Tracer | None) -> Iterator[None]:
    """Send reads and writes to a tracer for the length of a `with` block."""
    token = active_tracer.set(tracer)
    try:
        yield
    finally:
        active_tracer.reset(token)


class Cell:
    """A replaceable array, or None."""

    __slots__ = ("_birthplace", "_changed_rows", "_private", "_value")
    _changed_rows: Cell | None  # Usually unset. See `optim.selection.changed_rows`.

    def __init__(self, value: Any = None) -> None:
        self._value = value
        self._private = False
        # A cell made during a trace is a local variable of the traced function, not state.
        self._birthplace = active_tracer.get()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cell, (read(self),)


class DataCell(Cell):
    """A cell whose array is the user's, who may change it between calls. So native code never reads a copy of it."""

    __slots__ = ()


def read(cell: Cell) -> Any:
    """The cell's value, which will never change."""
    tracer = active_tracer.is_set() and active_tracer.get()
    if tracer is not None and tracer is not cell._birthplace:
        return tracer.read(cell)
    if cell._private:
        cell._private = False
        revision.latest = object()
    return cell._value


def borrow(cell: Cell) -> Any:
    """The cell's value, to copy from at once. Unlike `read`, this leaves the next update free to be in place."""
    return cell._value if active_tracer.get() is None else read(cell)


def write(cell: Cell, value: Any) -> None:
    """Replace the cell's value with one that nobody will mutate."""
    tracer = active_tracer.is_set() and active_tracer.get()
    if tracer is not None and tracer is not cell._birthplace:
        cell._changed_rows = None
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
