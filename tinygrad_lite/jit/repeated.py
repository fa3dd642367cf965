"""A compiled function that makes many calls in one native call, as `fit` and `predict` need."""

import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from tinygrad_lite.autograd.modes import recording
from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.errors import TapeOverflow, TraceError
from tinygrad_lite.jit.arguments import describe_call
from tinygrad_lite.jit.function import Compiled, complaint
from tinygrad_lite.jit.shapes import ShapeHistory
from tinygrad_lite.state import Cell, DataCell

if TYPE_CHECKING:
    from tinygrad_lite.compiler.ir.workload import Workload
    from tinygrad_lite.jit.executable import Executable
    from tinygrad_lite.jit.guard import Guard


class Repeated(Compiled[..., Any]):
    """A function whose arguments come in stacks, with a row for each call."""

    _is_streamed = True

    def __init__(self, function: Callable[..., Any], history: ShapeHistory | None = None) -> None:
        super().__init__(function, history)
        # The latest version for each kind of stacks, which is quicker to find than by `describe_call`.
        self._by_kind: weakref.WeakValueDictionary[Hashable, Executable] = weakref.WeakValueDictionary()
        self._prepared: Executable | None = None
        self._opaque: Guard | None = None  # That of a version which used an opaque value.

    def prepare(self, stacks: list[NDArray[Any]]) -> None:
        """Find or compile the version for such stacks, which `repeat` then runs."""
        if self._complaint:
            raise TraceError(self._complaint)
        kind = recording.get(), *[(stack.shape[1:], stack.dtype) for stack in stacks]
        executable = self._by_kind.get(kind)
        if executable is None or not executable.is_current():
            executable = self._by_kind[kind] = self._prepare(tuple([stack[0] for stack in stacks]), {})[0]
            if executable.guard.opaque and self._opaque is None:
                self._opaque = executable.guard
        self._prepared = executable

    def is_prepared(self) -> bool:
        """Whether the version from the latest `prepare` may run again."""
        return self._prepared is not None and self._prepared.is_current()

    def repeat(self, stacks: list[NDArray[Any]]) -> Any:
        """Natively make the calls for the first rows of the stacks: at least one, and usually all."""
        assert self._prepared is not None
        try:
            return self._prepared.repeat(stacks)
        except TapeOverflow as overflow:
            self._grow_tape(overflow, self._prepared.guard)
        self.prepare(stacks)
        return self.repeat(stacks)

    def forget(self) -> None:
        self._by_kind.clear()
        self._prepared = self._opaque = None
        super().forget()

    def release(self, cell: DataCell) -> None:
        """Let go of the array that a cell held before its latest change."""
        for executable in self._executables():
            executable.state.release(cell)

    def reads(self, cell: Cell) -> bool:
        """Whether any version reads a cell."""
        return any(cell in executable.trace.read for executable in self._executables())

    def forget_opaque(self) -> TraceError | None:
        """Drop the versions that used an opaque value, because other code has run. If there were any, says why."""
        if (guard := self._opaque) is None:
            return None
        self.forget()
        return TraceError(complaint(guard))

    def _complain(self, guard: Guard) -> None:
        """The trace has had its effects, so it is run first, and the next call is refused."""
        self._complaint = complaint(guard)

    @property
    def is_parallel(self) -> bool:
        """Whether any version divides a call among threads."""
        return any(each.program.is_parallel for each in self._executables())


def workload_of(function: Callable[..., Any], *example: NDArray[Any]) -> Workload:
    """How large a function is for such arguments. It is traced, but not compiled."""
    from tinygrad_lite.compiler.ir.workload import measure  # noqa: PLC0415
    from tinygrad_lite.jit.trace import checked_trace  # noqa: PLC0415

    traced = checked_trace(function, describe_call(example, {}, (Tensor,)))
    assert traced is not None
    trace, guard = traced
    if guard.change:
        guard.undo()
    return measure(trace.graph, len(example))
