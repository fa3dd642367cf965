"""The compiled function that `tl.jit` returns."""

import functools
import itertools
import os
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_lite.autograd.modes import detecting_anomalies, differentiating
from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.errors import TapeOverflow, TraceError
from tinygrad_lite.jit.arguments import Call, describe_call
from tinygrad_lite.jit.recompilation import Recompilations
from tinygrad_lite.jit.shapes import ShapeHistory
from tinygrad_lite.state import active_tracer

if TYPE_CHECKING:
    from tinygrad_lite.jit.binding import SharedMemory
    from tinygrad_lite.jit.executable import Executable
    from tinygrad_lite.jit.guard import Guard
    from tinygrad_lite.jit.programs import Programs
    from tinygrad_lite.jit.trace import Trace


# How many kinds of call are remembered, and how many states of the Python values within reach for each.
KEPT_CALLS, KEPT_STATES = 256, 4
# Each version has its own constants, such as a causal mask. Beyond so many bytes of them, only a few kinds are kept.
_CONSTANT_BYTES, _FEWEST_CALLS = 128 * 1024 * 1024, 8
# The number of arguments of the latest call, the function that recognises its like, and the one that then runs.
_NOTHING_YET: tuple[int, Callable[..., Any], Callable[..., Any]] = -1, bool, bool
_OURS = (os.path.dirname(__file__),)
_living: weakref.WeakSet[Compiled[..., Any]] = weakref.WeakSet()


def jit[**Parameters, Returned](function: Callable[Parameters, Returned]) -> Compiled[Parameters, Returned]:
    """Compile a function or a Module to native code, when it is first called with each kind of arguments.

    A call returns what `function` would, and has the same effects on parameters, gradients, optimizer state, running
    statistics and `tl.random`. What cannot be reproduced raises `TraceError`. Arrays, Tensors, floats and NumPy
    integers are run-time inputs; other arguments select a compiled version. Results carry no graph.

    >>> jit(lambda x: (x * x).sum())(Tensor([1.0, 2.0]))
    Tensor(5.)
    """
    if not callable(function):
        raise TypeError(f"tl.jit takes a function or a Module, not {type(function).__name__}.")
    return Compiled(function)


class Compiled[**Parameters, Returned]:
    """A function with its compiled versions. Calls from several threads take turns."""

    _is_streamed = False

    def __init__(self, function: Callable[Parameters, Returned], history: ShapeHistory | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._versions: dict[Hashable, list[Executable]] = {}
        self._history, self._recompilations = history or ShapeHistory(), Recompilations()
        self._programs: Programs | None = None
        self._memory: SharedMemory | None = None
        self._static: tuple[type, ...] = ()
        self._complaint = ""  # Why traces do not last, once that has been said.
        self._has_warned_of_loop = False
        self._tape_capacities: dict[Hashable, int] = {}
        self._lock = threading.RLock()
        self._latest = _NOTHING_YET
        _living.add(self)

    def __call__(self, *arguments: Parameters.args, **options: Parameters.kwargs) -> Returned:
        is_any_mode_set = active_tracer.is_set() or differentiating.is_set() or detecting_anomalies.is_set()
        if is_any_mode_set and (active_tracer.get() is not None or differentiating.get() or detecting_anomalies.get()):
            return self._function(*arguments, **options)
        with self._lock:
            count, recognize, run = self._latest
            if options or len(arguments) != count or (inputs := recognize(*arguments)) is False:
                run, inputs = self._look_up(arguments, options)
            try:
                return run(inputs)  # type: ignore[no-any-return]
            except TapeOverflow as overflow:
                self._grow_tape(overflow, run.__self__.guard)  # type: ignore[attr-defined]
            return self(*arguments, **options)

    def plan(self, *arguments: Parameters.args, **options: Parameters.kwargs) -> str:
        """The kernels and NumPy calls that a call with these arguments runs, with their times. No state changes."""
        with self._lock:
            executable, call = self._prepare(arguments, options)
            if executable.guard.change:
                executable.guard.undo()
            try:
                return executable.plan(call.inputs)
            except TapeOverflow as overflow:
                self._grow_tape(overflow, executable.guard)
            return self.plan(*arguments, **options)

    def stages(self, *arguments: Parameters.args, **options: Parameters.kwargs) -> dict[str, str]:
        """The program for these arguments as text, after each stage from "graph" to "llvm". No state changes."""
        with self._lock:
            executable, _ = self._prepare(arguments, options)
            if executable.guard.change:
                executable.guard.undo()
            return executable.stages()

    def forget(self) -> None:
        """Trace again at the next call. Machine code is kept, and reused if the graph is the same."""
        self._versions.clear()
        self._memory = None
        self._latest = _NOTHING_YET

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """As a decorator it has taken the name by which the function would be pickled, so it goes by that itself."""
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Compiled, (self._function,))

    def _grow_tape(self, overflow: TapeOverflow, guard: Guard) -> None:
        """Prepare to make a call again, from the start, with room for twice as many iterations as it needed."""
        self._tape_capacities[overflow.loop] = 2 * overflow.trip_count
        if guard.change:
            guard.undo()
        self.forget()

    def _look_up(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Callable[..., Any], list[Any]]:
        """The slow way to a version and its inputs. It leaves a quick way for the next call of the same kind."""
        executable, call = self._prepare(arguments, options)
        if executable.is_reusable and (recognize := executable.recognizer(call)) is not None:
            self._latest = len(arguments), recognize, executable.run
        return executable.run, call.inputs

    def _prepare(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Executable, Call]:
        call = describe_call(arguments, options, self._static)
        try:
            executable = self._find(call) or self._compile(call)
        except TraceError:
            if np.integer in self._static or not any(isinstance(leaf, np.integer) for leaf in call.leaves):
                raise
            # The function may need the integer's value, as a size. If this fails too, nothing has changed.
            call = describe_call(arguments, options, (*self._static, np.integer))
            executable, self._static = self._compile(call), call.static
        if executable is None or (Tensor not in self._static and _overwrites_an_input(executable, call)):
            self._static += (Tensor,)
            return self._prepare(arguments, options)
        return executable, call

    def _find(self, call: Call) -> Executable | None:
        for executable in self._versions.get(call.key, ()):
            if executable.is_current():
                return executable
        return None

    def _compile(self, call: Call) -> Executable | None:
        # The compiler and llvmlite take longer to load than all the rest, so they wait until they are needed.
        from tinygrad_lite.compiler.trace.recorder import Recorder  # noqa: PLC0415
        from tinygrad_lite.jit.binding import SharedMemory  # noqa: PLC0415
        from tinygrad_lite.jit.executable import Executable  # noqa: PLC0415
        from tinygrad_lite.jit.programs import Programs  # noqa: PLC0415
        from tinygrad_lite.jit.trace import checked_trace  # noqa: PLC0415
        from tinygrad_lite.jit.unrolling import long_loop_advice  # noqa: PLC0415

        def trace_of(call: Call) -> tuple[Trace, Guard] | None:
            recorder = functools.partial(Recorder, self._tape_capacities)
            return checked_trace(self._function, call, recorder, self._is_streamed)

        if (traced := trace_of(call)) is None:
            return None
        trace, guard = traced
        if latest := next(reversed(self._versions.values()), None):
            guard.share(latest[0].guard)
        if not self._has_warned_of_loop and (advice := long_loop_advice(trace.graph, guard.line_counts)):
            self._has_warned_of_loop = True
            warnings.warn(advice, RuntimeWarning, skip_file_prefixes=_OURS)
        programs = self._programs = self._programs or Programs(self._history)
        memory = self._memory = self._memory or SharedMemory()
        # A function that is traced at each call has effects, which it must have once.
        tracer = trace_of if guard.lasts(self._is_streamed) else None
        trace, program = programs.find(call, trace, guard, tracer, len(call.inputs) * self._is_streamed)
        self._keep(call, executable := Executable(trace, guard, program, memory, len(call.inputs), self._is_streamed))
        return executable

    def _keep(self, call: Call, executable: Executable) -> None:
        earlier, guard = self._versions.pop(call.key, []), executable.guard
        reusable = [each for each in earlier if each.is_reusable]
        self._versions[call.key] = [executable, *reusable][:KEPT_STATES]
        while self._keeps_too_many():
            del self._versions[oldest := next(iter(self._versions))]
            self._recompilations.note_dropped(oldest)
        if not (earlier or self._is_streamed) and (advice := self._recompilations.advice(call, len(self._versions))):
            warnings.warn(advice, RuntimeWarning, skip_file_prefixes=_OURS)
        # One change may be a cache that has filled, after which the next trace will last.
        if not executable.is_reusable and not self._complaint and (earlier != reusable or not guard.change):
            self._complain(guard)

    def _executables(self) -> Iterator[Executable]:
        return itertools.chain.from_iterable(self._versions.values())

    def _keeps_too_many(self) -> bool:
        is_heavy = sum(each.constant_bytes for each in self._executables()) > _CONSTANT_BYTES
        return len(self._versions) > (_FEWEST_CALLS if is_heavy else KEPT_CALLS)

    def _complain(self, guard: Guard) -> None:
        self._complaint = complaint(guard)
        warnings.warn(f"tl.jit is tracing at every call. {self._complaint}", RuntimeWarning, skip_file_prefixes=_OURS)


def complaint(guard: Guard) -> str:
    """Why a trace does not last, and the remedy."""
    if guard.change:
        return (
            f"The function, or another thread, keeps changing {guard.change}\n"
            "Make the change outside the compiled function, and pass the value in."
        )
    return (
        f"No check could show a change to {guard.opaque}\n"
        "Read it outside the compiled function and pass in arrays or numbers, or keep large data in a Tensor."
    )


def _abandon_calls() -> None:
    """A call that another thread was making at a fork never ends in the child, and has left its version midway."""
    for function in _living:
        if function._lock.acquire(blocking=False):
            function._lock.release()
        else:
            function._lock = threading.RLock()
            function.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_calls)


def _overwrites_an_input(executable: Executable, call: Call) -> bool:
    """Whether a Tensor argument is also state that the function changes, so that it cannot be passed by value."""
    return any(
        leaf in executable.state.written and not leaf.requires_grad for leaf in call.leaves if type(leaf) is Tensor
    )
