"""Runs a function on symbolic arrays, and refuses it if compiled code could not do the same."""

import gc
import operator
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.graph import UNRECORDED
from tinygrad_lite.autograd.tensor import Logits, Tensor, is_leaf, wrap
from tinygrad_lite.compiler.graph import Graph, Node, hashable, order_of
from tinygrad_lite.compiler.loop import Loop
from tinygrad_lite.compiler.recorder import Array, Recorder
from tinygrad_lite.compiler.symbolic import Symbolic
from tinygrad_lite.errors import TraceError, user_line
from tinygrad_lite.jit.arguments import Call, is_input
from tinygrad_lite.jit.guard import Guard
from tinygrad_lite.jit.outside import outside_readings
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.state import Cell, peek, read, tracing

_IMMUTABLE = int, float, complex, str, bytes, range, slice, frozenset, np.generic, np.dtype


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
    found_empty: list[Cell]
    cleared: list[Cell]
    results: list[Result]
    structure: trees.Structure

    def summary(self) -> tuple[Any, ...]:
        """Equal for traces that do the same."""
        plain = [repr(r.detail) for r in self.results if isinstance(r.detail, (int, float, str, np.generic))]
        cells = [[id(cell) for cell in group] for group in (self.read, self.created, self.found_empty, self.cleared)]
        return self.graph.signature, hashable(self.constants), cells, plain, self.structure


def checked_trace(
    function: Callable[..., Any], call: Call, tensors_are_state: bool, recorder: type[Recorder] = Recorder
) -> tuple[Trace, Guard] | None:
    """A trace of a function that has no hidden state, and the guard that says how long the trace stays true.

    None if the function assigns to a Tensor that was passed by value.
    """
    guard = Guard([function, *[leaf for leaf in call.leaves if not is_input(leaf, tensors_are_state)]])
    try:
        return _trace_twice(function, call, guard, lambda: _Tracer(tensors_are_state, recorder()))
    except BaseException as error:
        guard.empty_caches()
        if not isinstance(error, _ArgumentAssigned):
            raise
    if tensors_are_state:
        raise TraceError(f"Only a leaf argument can be assigned to.\n  at {user_line()}")
    return None


def _trace_twice(
    function: Callable[..., Any], call: Call, guard: Guard, new_tracer: Callable[[], _Tracer]
) -> tuple[Trace, Guard]:
    """State that is out of reach, such as the clock, shows as a second trace that differs."""
    first, renewed = _trace_once(function, call, guard, new_tracer())
    if cached := set(renewed.tensors) - set(guard.tensors):  # Local variables in that trace, and state from now on.
        first, renewed = _trace_once(function, call, renewed, new_tracer())
        if not cached.isdisjoint([*first.updated, *first.created]):
            raise TraceError(f"A cached Tensor that changes must be made before the first call.\n  at {user_line()}")
    second, renewed = _trace_once(function, call, renewed, new_tracer())
    _check_nothing_hidden(first, second, renewed)
    return first, renewed


def _trace_once(function: Callable[..., Any], call: Call, guard: Guard, tracer: _Tracer) -> tuple[Trace, Guard]:
    """A trace, and a guard that also watches whatever it has left in caches."""
    undo = guard.undoer()
    if not guard.can_undo:
        raise _unrepeatable(undo())
    try:
        trace = tracer.trace(function, call)
    finally:
        change = undo()
    if change is not None:
        raise _unrepeatable(change)
    renewed = guard.renewed()
    for tensor in set(renewed.tensors) - set(guard.tensors):  # It would keep its tracer, and so traced values, alive.
        for cell in [tensor] if tensor._gradient is None else [tensor, tensor._gradient]:
            cell._birthplace = None
    tracer.check_nothing_kept([function, call, trace])
    return trace, renewed


def _check_nothing_hidden(first: Trace, second: Trace, guard: Guard) -> None:
    if first.summary() != second.summary():
        raise TraceError(
            "Two runs of the function did different things, so it depends on something hidden, such as a clock or a "
            f"counter. Pass that as an argument.\n  at {_first_difference(first, second)}"
        )
    for one, other in zip(first.results, second.results, strict=True):
        if one.detail is not other.detail and not isinstance(one.detail, _IMMUTABLE):
            raise TraceError(
                f"Compiled code cannot make a new {type(one.detail).__name__} at each call. Return arrays, Tensors, "
                f"numbers and text, alone or in a list, tuple or dict.\n  at {user_line()}"
            )
    if line := next(outside_readings(guard.user_code, {node.line for node in first.graph.nodes}), None):
        raise TraceError(
            "Compiled code cannot read a clock or make an unseeded generator. Pass the value as an argument, or draw "
            f"from tl.random.\n  at {line}"
        )


def _unrepeatable(change: str | None) -> TraceError:
    return TraceError(
        f"Compiled code cannot repeat a change to the Python value {change}\n"
        "Make the change outside the compiled function, keep the value in a Tensor, or draw from tl.random."
    )


class _Tracer:
    """Stands in for every cell that the function touches."""

    def __init__(self, tensors_are_state: bool, recorder: Recorder) -> None:
        self._tensors_are_state = tensors_are_state
        self._recorder = recorder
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

    def loop(self, step: Callable[..., Any], length: int, reverse: bool) -> tuple[Loop, Callable[[], object]] | None:
        guard = Guard([step])
        return (Loop(self._recorder, length, reverse), guard.undoer()) if guard.can_undo else None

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
        if self._recorder.survivors():
            gc.collect()  # They may only be waiting for the cycle collector.
        for value in _held_by([*roots, sys.modules]) if self._recorder.survivors() else ():
            if issubclass(type(value), Symbolic) and value.recorder is self._recorder:
                raise TraceError(
                    "A traced value was stored away, where later calls could not update it. Return it as an array or "
                    f"a Tensor, alone or in a list, tuple or dict.\n  It was computed at {value.node.line}"
                )

    def _run(self, function: Callable[..., Any], call: Call) -> Any:
        inputs = iter([self._recorder.input(value) for value in call.inputs])
        proxies = [self._proxy(leaf, inputs.__next__) for leaf in call.leaves]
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
        if not is_input(leaf, self._tensors_are_state):
            return leaf
        value = self._recorder.handle(next_input(), weak=type(leaf) is float)
        if not isinstance(leaf, Tensor):
            value.is_callers = not value.weak
            return value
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
        final = {c: self._recorder.symbolic(v).node for c in self._written if (v := self._values[c]) is not None}
        forms = {cell: (node.shape, node.dtype) for cell, node in self._inputs.items()}
        updates = {cell: node for cell, node in final.items() if forms.get(cell) == (node.shape, node.dtype)}
        created = {cell: node for cell, node in final.items() if cell not in updates}
        graph = self._recorder.finish(
            [*outputs, *created.values()], {self._inputs[cell]: node for cell, node in updates.items()}
        )
        return Trace(
            graph,
            {node.options["number"]: array for node, array in self._recorder.constants.items()},
            {cell: node.options["number"] for cell, node in self._inputs.items()},
            set(updates),
            {cell: slot for slot, cell in enumerate(created, len(graph.inputs) + len(outputs))},
            self._found_empty,
            cleared,
            results,
            structure,
        )


def _held_by(objects: list[Any]) -> Iterator[Any]:
    """Everything that the objects refer to, nearest first, except through frames, which a profiler may keep."""
    seen: set[int] = set()
    while objects:
        new = {id(each): each for each in objects if id(each) not in seen and type(each) is not types.FrameType}
        seen.update(new)
        yield from new.values()
        objects = list(filter(gc.is_tracked, gc.get_referents(*new.values())))


def _first_difference(first: Trace, second: Trace) -> object:
    def content(trace: Trace, node: Node) -> object:
        return node.primitive, node.shape, hashable([node.options, trace.constants.get(node.options.get("number", -1))])

    pairs = zip(first.graph.nodes, second.graph.nodes, strict=False)
    return next((a.line for a, b in pairs if content(first, a) != content(second, b)), user_line())
