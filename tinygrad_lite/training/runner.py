"""Runs a step on each batch of a chunk: in one native call if it can, else eagerly."""

import functools
import operator
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.modes import detecting_anomalies
from tinygrad_lite.autograd.tensor import as_tensor
from tinygrad_lite.jit.repeated import Repeated, workload_of
from tinygrad_lite.jit.shapes import ShapeHistory, Shapes
from tinygrad_lite.state import Cell, active_tracer, peek, store
from tinygrad_lite.training.data import BatchSource, Chunk, Data
from tinygrad_lite.training.strategy import Strategy
from tinygrad_lite.training.tables import Gatherer
from tinygrad_lite.training.tiering import Demand, Guess, Tiering, Work, work_of

if TYPE_CHECKING:
    from tinygrad_lite.compiler.ir.workload import Workload

# A native call returns after about this long, for the progress bar and for Ctrl-C, or with this much output.
_SECONDS, _OUTPUT_BYTES = 0.05, 4 * 1024 * 1024


class Runner:
    """`step(x, y, weights)` gets Tensors and returns a tree of arrays. `compile` is as in `fit`.

    If the step had to run eagerly, `on_fallback` is called once with the reason. The `guess` is of what an eager
    step costs. The processes of the `strategy` must round alike, so they all run a shape as the first does.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        compile: bool | None,
        guess: Guess,
        on_fallback: Callable[[Exception], None] | None = None,
        strategy: Callable[[], Strategy] = Strategy,
    ) -> None:
        self.compiles = compile is not False and not detecting_anomalies.get()
        self.tiering, self._history = Tiering(), ShapeHistory()
        self._step, self._must_compile, self._on_fallback = step, compile is True, on_fallback
        self._guess, self._strategy = guess, strategy
        self._functions: dict[tuple[Any, ...], Repeated] = {}
        self._gatherers: dict[int, Gatherer] = {}
        self._latest: tuple[object, Repeated | None] = None, None  # The last native chunk's layout, and its function.
        self._upcoming, self._batches_per_call = Work(), 1

    def run(self, chunk: Chunk, is_regular: bool | None = False, expected: int = 0) -> Iterator[tuple[Chunk, Any]]:
        """Parts of the chunk in turn, each with the step's results stacked over its batches.

        `expected` more batches of its shape are known to follow. The first shapes of data that `is_regular` are
        compiled at once. With None they are when they come again.
        """
        done = 0
        # Native code would hide the step from an enclosing trace, and from anomaly detection.
        may_compile = self.compiles and active_tracer.get() is None and not detecting_anomalies.get()
        layout, function = self._latest
        if may_compile and function and chunk.layout is layout and chunk.batches == 1 and function.is_prepared():
            yield chunk, function.repeat(chunk.stacks)  # The shortcut for a source, whose batches come one by one.
            return
        is_native = may_compile and (self._must_compile or self._is_time_to_compile(chunk, is_regular, expected))
        if chunk.batches == 1:
            yield chunk, self._run_natively(chunk) if is_native else self._run_eagerly(chunk)
            return
        while done < chunk.batches:
            rest, is_native = chunk.slice_batches(done, done + self._batches_per_call), is_native and self.compiles
            start = time.perf_counter()
            results = self._run_natively(rest) if is_native else self._run_eagerly(rest)
            leaves = trees.flatten(results)[0]
            self._tune_batches_per_call(leaves, time.perf_counter() - start)
            yield chunk.slice_batches(done, done + len(leaves[0])), results
            done += len(leaves[0])

    def expect(self, data: Data) -> None:
        """Look ahead at the data of the next pass, if it is a list of batches of many shapes."""
        shapes = data.shapes if isinstance(data, BatchSource) and data.is_regular is False else None
        self._upcoming = work_of(shapes) if shapes else Work()
        for each in shapes or ():
            self._history.note(each)

    def workload(self, chunk: Chunk) -> Workload | None:
        """How large the step is for such batches, or None if it cannot be traced."""
        try:
            return workload_of(_on_leaves(self._step, chunk, _gatherers(chunk)), *[stack[0] for stack in chunk.stacks])
        except Exception:  # Running it will raise the error, if it is the user's.
            return None

    def is_compiled_for(self, chunk: Chunk) -> bool:
        """Whether such batches run as native code."""
        return self.compiles and (self._must_compile or _as_text(_shapes_of(chunk)) in self.tiering.compiled)

    @property
    def has_compiled(self) -> bool:
        """Whether any batches run as native code."""
        return self.compiles and (self._must_compile or bool(self.tiering.compiled))

    def state(self) -> dict[str, Any]:
        """What decides which code runs each batch from here on, and so how it rounds, as plain values."""
        return {"tiering": vars(self.tiering), "shapes": vars(self._history)}

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from another runner's `state`."""
        self.tiering, self._history = Tiering(**state["tiering"]), ShapeHistory.from_json(state["shapes"])
        self._functions, self._latest = {}, (None, None)

    @property
    def is_parallel(self) -> bool:
        """Whether the step has been compiled for several threads."""
        return any(function.is_parallel for function in self._functions.values())

    def retrace(self, at_each_batch: bool = False) -> None:
        """Forget the traces that used an opaque value, because code that may have changed it has run.

        If such code runs `at_each_batch`, eager steps are quicker than new traces.
        """
        for function in self._functions.values():
            if (reason := function.forget_opaque()) and at_each_batch and self.compiles and not self._must_compile:
                self._fall_back(reason)

    def reads(self, cell: Cell) -> bool:
        """Whether the step, as far as it has been compiled, reads a cell."""
        return any(function.reads(cell) for function in self._functions.values())

    def release_data(self) -> None:
        """Let go of the arrays that the step gathers rows from."""
        for gatherer in self._gatherers.values():
            store(gatherer.whole, np.empty(0, peek(gatherer.whole).dtype))
            for function in self._functions.values():
                function.release(gatherer.whole)

    def _is_time_to_compile(self, chunk: Chunk, is_regular: bool | None, expected: int) -> bool:
        if (shape := _as_text(_shapes_of(chunk))) in (tiering := self.tiering).compiled:
            return True
        demand = Demand(shape, chunk.elements, chunk.batches, chunk.batches + expected, self._upcoming)
        is_regular = shape in tiering.eager_batches if is_regular is None else is_regular
        self._history.note(_shapes_of(chunk))
        is_free = is_regular and tiering.is_among_first(shape)
        compiles = not tiering.is_full and (
            is_free or tiering.pays(demand, self._guess, lambda: self.workload(chunk), self._history)
        )
        if compiles := self._strategy().broadcast(compiles):
            tiering.count_compiled(shape, is_free)
        else:
            tiering.count_eager(demand)
        return compiles

    def _run_natively(self, chunk: Chunk) -> Any:
        try:
            self._latest = None, None
            (function := self._function_for(chunk)).prepare(chunk.stacks)
        except Exception as error:
            if self._must_compile:
                raise
            reason = error
        else:
            self._latest = chunk.layout, None if chunk.layout is None else function
            return function.repeat(chunk.stacks)
        # If the fault is the user's and not the compiler's, this raises it, with a traceback that makes sense.
        results = self._run_eagerly(chunk)
        self._fall_back(reason)
        return results

    def _function_for(self, chunk: Chunk) -> Repeated:
        key = chunk.structure, *[table and (table.shape, table.array.dtype) for table in chunk.sources]
        if key not in self._functions:
            gatherers = _gatherers(chunk)
            if gatherers:  # Such code is for data of one length, which may never come again. Only the latest is kept.
                self._functions = {old: function for old, function in self._functions.items() if len(old) == 1}
                self._gatherers = gatherers
            self._functions[key] = Repeated(_on_leaves(self._step, chunk, gatherers), self._history)
        for place, table in enumerate(chunk.sources):
            if table is not None and peek(whole := self._gatherers[place].whole) is not table.array:
                store(whole, table.array)
        return self._functions[key]

    def _fall_back(self, reason: Exception) -> None:
        self.compiles = False
        if self._on_fallback is not None:
            self._on_fallback(reason)

    def _run_eagerly(self, chunk: Chunk) -> Any:
        with np.errstate(over="ignore", invalid="ignore"):  # As in native code; `fit` itself reports divergence.
            results = _on_leaves(self._step, chunk, _gatherers(chunk))(*[stack[0] for stack in chunk.stacks])
        return trees.map_leaves(lambda result: np.asarray(result)[None], results)

    def _tune_batches_per_call(self, results: list[Any], seconds: float) -> None:
        factor = min(_SECONDS / max(seconds, 1e-6), _OUTPUT_BYTES / (1 + sum(each.nbytes for each in results)))
        self._batches_per_call = max(1, int(len(results[0]) * factor))


def _shapes_of(chunk: Chunk) -> Shapes:
    return tuple([stack.shape[1:] for stack in chunk.stacks])


_as_text = functools.lru_cache(str)


def _gatherers(chunk: Chunk) -> dict[int, Gatherer]:
    return {place: Gatherer(table) for place, table in enumerate(chunk.sources) if table is not None}


def _on_leaves(step: Callable[..., Any], chunk: Chunk, gatherers: dict[int, Gatherer]) -> Callable[..., Any]:
    structure, readers = chunk.structure, [gatherers.get(place, as_tensor) for place in range(len(chunk.stacks))]
    return lambda *leaves: step(*trees.unflatten(structure, map(operator.call, readers, leaves)))
