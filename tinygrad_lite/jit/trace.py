"""Runs a function on symbolic arrays, and refuses it if compiled code could not do the same."""

import gc
import operator
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.graph import UNRECORDED
from tinygrad_lite.autograd.presence import value_of
from tinygrad_lite.autograd.tensor import Logits, Tensor, is_leaf, wrap
from tinygrad_lite.compiler.ir.buffers import Array
from tinygrad_lite.compiler.ir.graph import Graph, Node, hashable, order_of
from tinygrad_lite.compiler.trace.recorder import Recorder
from tinygrad_lite.compiler.trace.regions import open_region
from tinygrad_lite.compiler.trace.symbolic import Symbolic
from tinygrad_lite.errors import TraceError, user_line
from tinygrad_lite.jit.arguments import Call, is_input
from tinygrad_lite.jit.guard import Guard
from tinygrad_lite.jit.observer import Observer, TypeCallError
from tinygrad_lite.jit.trust import IMMUTABLE
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.state import Cell, Maybe, RegionBuilder, Tracer, Trips, peek, read, tracing

_IMMUTABLE = *IMMUTABLE, slice, frozenset, type
_REMEDY = "Compiled code would do that once, however often it runs. Return the value, or keep it in a Tensor."


class _ArgumentAssigned(Exception):
    """The function overwrites a Tensor that it was given, which must therefore be traced as state."""


class Result(NamedTuple):
    """How to make one leaf of the function's result. `detail` is a Python value, or the kind of carried logits."""

    kind: Literal["python", "array", "scalar", "number", "tensor", "tensor without its graph"]
    detail: Any = None


@dataclass
class Trace:
    """A graph, and where its slots come from and go to. The arguments are its first inputs."""

    graph: Graph
    constants: dict[int, Array]
    read: dict[Cell, int]
    updated: set[Cell]  # Those of `read` that are overwritten in place.
    created: dict[Cell, int]  # Cells that are given a new array.
    optional: dict[Cell, int]  # Cells that end as None unless the flag in a slot is true.
    found_empty: list[Cell]
    cleared: list[Cell]
    results: list[Result]
    structure: trees.Structure

    def summary(self) -> tuple[Any, ...]:
        """Equal for traces that do the same."""
        plain = [repr(r.detail) for r in self.results if isinstance(r.detail, (int, float, str, np.generic))]
        groups = self.read, self.created, self.optional, self.found_empty, self.cleared
        cells = [[id(cell) for cell in group] for group in groups]
        return self.graph.signature, hashable(self.constants), cells, plain, self.structure


def checked_trace(
    function: Callable[..., Any],
    call: Call,
    recorder: Callable[[], Recorder] = Recorder,
    is_repeated: bool = False,
) -> tuple[Trace, Guard] | None:
    """A trace of a function, and the guard that says how long the trace stays true.

    If the guard has seen a change, the trace is true of this call alone. So it is if the guard has met an opaque
    value, unless `is_repeated` promises that only the function itself could change that.

    None if the function assigns to a Tensor that was passed by value.
    """
    attempts: list[_Attempt] = []

    def attempt() -> _Attempt:
        attempts.append(_Attempt(function, call, _Tracer(recorder())))
        try:
            return attempts[-1].run()
        except TypeCallError:
            if is_repeated or float not in map(type, call.leaves):
                raise
        attempts.pop().guard.undo()
        attempts.append(_Attempt(function, call, _Tracer(recorder(), traces_floats=False)))
        attempts[-1].run().guard.mark_opaque("a float argument, since type() is used in place of isinstance")
        return attempts[-1]

    try:
        chosen = _settled(attempt, is_repeated)
        for each in attempts:
            each.check()
        return chosen.trace, chosen.guard
    except BaseException as error:
        for each in reversed(attempts):
            each.guard.undo()
        if not isinstance(error, _ArgumentAssigned):
            raise
    if Tensor in call.static:
        raise TraceError(f"Only a leaf argument can be assigned to.\n  at {user_line()}")
    return None


def _settled(attempt: Callable[[], _Attempt], is_repeated: bool) -> _Attempt:
    """One trace, or two if the first leaves a doubt: a change may be a cache that fills, or a counter."""
    first = attempt()
    is_doubtful = is_repeated if first.guard.opaque else first.guard.change is not None
    if not is_doubtful or (first.guard.change and not first.guard.is_single_threaded):
        return first
    second = attempt()
    for tensor in second.guard.tensors:  # One that was cached is state from now on, and must not keep its tracer alive.
        for cell in [tensor] if tensor._gradient is None else [tensor, tensor._gradient]:
            cell._birthplace = None
    if (change := second.guard.change) and change.undo and second.guard.is_single_threaded:
        raise TraceError(
            f"Compiled code cannot repeat a change to the Python value {change}\n"
            "Make the change outside the compiled function, keep the value in a Tensor, or draw from tl.random."
        )
    if first.trace.summary() == second.trace.summary():
        return second
    if first.guard.change is None:
        raise TraceError(
            f"Two runs of the function did different things, so it changes {first.guard.opaque}\n"
            "Make the change outside the compiled function, or draw from tl.random."
        )
    return first


class _Attempt:
    """One run of a function, under a tracer and an observer."""

    def __init__(self, function: Callable[..., Any], call: Call, tracer: _Tracer) -> None:
        self._function, self._call, self._tracer, self.guard = function, call, tracer, Guard()

    def run(self) -> Self:
        constants = [leaf for leaf in self._call.leaves if not is_input(leaf, self._call.static)]
        observer = Observer(self.guard)
        self.trace = observer.run(lambda: self._tracer.trace(self._function, self._call), [self._function, *constants])
        details = [result.detail for result in self.trace.results if not isinstance(result.detail, _IMMUTABLE)]
        self._new = [each for each in details if id(each) not in observer.reach.escaped]
        return self

    def check(self) -> None:
        """Refuse what the run has made that compiled code could not make again."""
        self._tracer.check_nothing_kept([self._function, self._call, self.trace])
        if self._new and not (self.guard.change or self.guard.opaque):
            raise TraceError(
                f"Compiled code cannot make a new {type(self._new[0]).__name__} at each call. Return arrays, Tensors, "
                f"numbers and text, alone or in a list, tuple or dict.\n  at {user_line()}"
            )


class _Tracer(Tracer):
    """Stands in for every cell that the function touches."""

    def __init__(self, recorder: Recorder, traces_floats: bool = True) -> None:
        self._recorder, self._traces_floats = recorder, traces_floats
        self._values: dict[Cell, Value] = {}
        self._inputs: dict[Cell, Node] = {}
        self._found_empty: list[Cell] = []
        self._written: dict[Cell, None] = {}

    def read(self, cell: Cell) -> Value:
        if cell not in self._values:
            if (value := peek(cell)) is None:
                self._found_empty.append(cell)
            else:
                self._inputs[cell] = self._recorder.input(value, order_of(np.asarray(value)))
            self._values[cell] = None if value is None else self._recorder.handle(self._inputs[cell])
        return self._values[cell]

    def write(self, cell: Cell, value: Value) -> None:
        if isinstance(cell, Tensor) and value.dtype != cell.dtype:
            self._recorder.refuse("Compiled code cannot change the dtype of a parameter. Call astype outside it.")
        self._values[cell] = value
        self._written[cell] = None

    def open_region(self, trips: Trips) -> RegionBuilder:
        return open_region(self._recorder, trips)

    def run_pure(self, body: Callable[..., Any], run: Callable[[], object]) -> str | None:
        guard = Guard()
        observer = Observer(guard, is_strict=True)
        try:
            observer.run(run, [body])
        except TraceError as error:
            if error is not observer.error:
                raise
        finally:
            if guard.change and (guard.is_single_threaded or not guard.change.undo):
                guard.undo()
        if guard.change and guard.change.undo and not guard.is_single_threaded:
            raise TraceError(f"A loop or a branch, or another thread, has changed {guard.change}\n{_REMEDY}")
        if guard.change:
            return f"changes the Python value {guard.change}\n{_REMEDY}"
        return None if observer.error is None else f"cannot be compiled. {observer.error}\nRead that value outside it."

    def trace(self, function: Callable[..., Any], call: Call) -> Trace:
        try:
            with tracing(self):
                leaves, structure = trees.flatten(self._run(function, call))
                outputs: list[Node] = []
                results = [self._result(leaf, outputs) for leaf in leaves]
                return self._finish(outputs, results, structure)
        except Exception:
            if self._recorder.failure is None:
                raise
        finally:
            self._values.clear()
        raise self._recorder.failure

    def check_nothing_kept(self, roots: list[Any]) -> None:
        """Refuse a traced value that the program could get at later, from these roots or from any module."""
        # They may only be waiting for the cycle collector. The young generations are quick to collect, and usually do.
        for generation in (1, 2):
            if self._recorder.survivors():
                gc.collect(generation)
        for value in _held_by([*roots, sys.modules]) if self._recorder.survivors() else ():
            if issubclass(type(value), Symbolic) and value.recorder is self._recorder:
                raise TraceError(
                    "A traced value was stored away, where later calls could not update it. Return it as an array or "
                    f"a Tensor, alone or in a list, tuple or dict.\n  It was computed at {value.node.line}"
                )

    def _run(self, function: Callable[..., Any], call: Call) -> Any:
        inputs = iter([self._recorder.input(value) for value in call.inputs])
        proxies = [self._proxy(leaf, inputs.__next__) if is_input(leaf, call.static) else leaf for leaf in call.leaves]
        tensors = [
            (each, read(each))
            for each, leaf in zip(proxies, call.leaves, strict=True)
            if each is not leaf and isinstance(each, Tensor)
        ]
        arguments, options = tree = trees.unflatten(call.structure, proxies)
        result = function(*arguments, **options)
        if self._recorder.failure is not None:
            raise self._recorder.failure
        if any(read(tensor) is not value for tensor, value in tensors):
            raise _ArgumentAssigned
        leaves, structure = trees.flatten(tree, lambda value: any(value is each for each in call.leaves))
        if structure != call.structure or not all(map(operator.is_, leaves, proxies)):
            raise TraceError(f"Compiled code cannot change a list or dict that it is given.\n  at {user_line()}")
        return result

    def _proxy(self, leaf: Any, next_input: Callable[[], Node]) -> Any:
        value = self._recorder.handle(next_input(), weak=type(leaf) is float)
        if not isinstance(leaf, Tensor):
            value.is_callers = isinstance(leaf, np.ndarray)
            return leaf if value.weak and not self._traces_floats else value
        tensor = Tensor(value) if is_leaf(leaf) else wrap(value, None if leaf._node is None else UNRECORDED)
        if leaf._logits is not None:
            tensor._logits = Logits(leaf._logits.kind, wrap(self._recorder.handle(next_input()), tensor._node))
        return tensor

    def _result(self, leaf: Any, outputs: list[Node]) -> Result:
        if isinstance(leaf, Tensor):
            carried = [] if leaf._logits is None else [leaf._logits.values]
            outputs += [self._recorder.symbolic(read(tensor)).node for tensor in (leaf, *carried)]
            kind = None if leaf._logits is None else leaf._logits.kind
            return Result("tensor" if leaf._node is None else "tensor without its graph", kind)
        if not isinstance(leaf, (Symbolic, np.ndarray)):
            return Result("python", leaf)
        value = self._recorder.symbolic(leaf)
        outputs.append(value.node)
        return Result("number" if value.weak else "array" if value.shape else "scalar")

    def _finish(self, outputs: list[Node], results: list[Result], structure: trees.Structure) -> Trace:
        cleared = [cell for cell in self._written if self._values[cell] is None]
        values = {cell: value for cell in self._written if (value := self._values[cell]) is not None}
        final = {cell: self._recorder.symbolic(value_of(value)).node for cell, value in values.items()}
        flags = {c: self._recorder.symbolic(v.is_present).node for c, v in values.items() if type(v) is Maybe}
        forms = {cell: (node.shape, node.dtype) for cell, node in self._inputs.items()}
        updates = {cell: node for cell, node in final.items() if forms.get(cell) == (node.shape, node.dtype)}
        created = {cell: node for cell, node in final.items() if cell not in updates}
        graph = self._recorder.finish(
            [*outputs, *created.values(), *flags.values()],
            {self._inputs[cell]: node for cell, node in updates.items()},
            self._inference_weights(),
        )
        return Trace(
            graph,
            {node.options["number"]: array for node, array in self._recorder.constants.items()},
            {cell: node.options["number"] for cell, node in self._inputs.items()},
            set(updates),
            {cell: slot for slot, cell in enumerate(created, len(graph.inputs) + len(outputs))},
            {cell: slot for slot, cell in enumerate(flags, len(graph.inputs) + len(outputs) + len(created))},
            self._found_empty,
            cleared,
            results,
            structure,
        )

    def _inference_weights(self) -> list[Node]:
        """The inputs that are parameters, unless the function trains: then they will have changed by its next call."""
        weights = [cell for cell in self._inputs if isinstance(cell, Tensor) and cell._is_parameter]
        trains = any(each in self._written or each._gradient in self._written for each in weights)
        return [] if trains else [self._inputs[each] for each in weights]


def _held_by(objects: list[Any]) -> Iterator[Any]:
    """Everything that the objects refer to, nearest first, except through frames, which a profiler may keep."""
    seen: set[int] = set()
    while objects:
        new = {id(each): each for each in objects if id(each) not in seen and type(each) is not types.FrameType}
        seen.update(new)
        yield from new.values()
        objects = list(filter(gc.is_tracked, gc.get_referents(*new.values())))
