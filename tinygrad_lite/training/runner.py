"""Runs a step on each batch of a chunk: in one native call if it can, else eagerly."""

import operator
import time
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.modes import detecting_anomalies
from tinygrad_lite.autograd.tensor import as_tensor
from tinygrad_lite.jit.function import KEPT_CALLS, Repeated, workload_of
from tinygrad_lite.state import active_tracer
from tinygrad_lite.training.data import Chunk

if TYPE_CHECKING:
    from tinygrad_lite.compiler.ir.workload import Workload

# A native call returns after about this long, for the progress bar and for Ctrl-C, or with this much output.
_SECONDS, _OUTPUT_BYTES = 0.05, 4 * 1024 * 1024


class Runner:
    """`step(x, y, weights)` gets Tensors and returns a tree of arrays. `compile` is as in `fit`.

    If the step had to run eagerly, `on_fallback` is called once with the reason.
    """

    def __init__(
        self, step: Callable[..., Any], compile: bool | None, on_fallback: Callable[[Exception], None] | None = None
    ) -> None:
        self.compiles = compile is not False and not detecting_anomalies.get()
        self._step, self._must_compile, self._on_fallback = step, compile is True, on_fallback
        self._functions: dict[tuple[Any, ...], Repeated] = {}
        self._shapes: set[Hashable] = set()
        self._batches_per_call = 1

    def run(self, chunk: Chunk, eagerly: bool = False) -> Iterator[tuple[Chunk, Any]]:
        """Parts of the chunk in turn, each with the step's results stacked over its batches."""
        done = 0
        # Native code would hide the step from an enclosing trace, and from anomaly detection.
        eagerly = eagerly or active_tracer.get() is not None or detecting_anomalies.get()
        while done < chunk.batches:
            rest = chunk.slice_batches(done, done + self._batches_per_call)
            is_native = self.compiles and not eagerly and (self._must_compile or self._fits_in_cache(rest))
            results = self._run_natively(rest) if is_native else self._run_eagerly(rest)
            count = len(trees.flatten(results)[0][0])
            yield chunk.slice_batches(done, done + count), results
            done += count

    def workload(self, chunk: Chunk) -> Workload | None:
        """How large the step is for such batches, or None if it cannot be traced."""
        try:
            return workload_of(_on_leaves(self._step, chunk), *[stack[0] for stack in chunk.stacks])
        except Exception:  # Running it will raise the error, if it is the user's.
            return None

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

    def _fits_in_cache(self, chunk: Chunk) -> bool:
        """Batches of more shapes than `jit` keeps would each be compiled over and over, so the rest run eagerly."""
        shapes = tuple(stack.shape[1:] for stack in chunk.stacks)
        if len(self._shapes) < KEPT_CALLS:
            self._shapes.add(shapes)
        return shapes in self._shapes

    def _run_natively(self, chunk: Chunk) -> Any:
        if (key := chunk[1:]) not in self._functions:
            if any(chunk.sources):  # Code that gathers rows keeps its data alive, so only the latest is kept.
                self._functions = {old: function for old, function in self._functions.items() if not any(old[1])}
            self._functions[key] = Repeated(_on_leaves(self._step, chunk))
        try:
            repeat = self._functions[key].repeater(*[stack[0] for stack in chunk.stacks])
        except Exception as error:
            if self._must_compile:
                raise
            reason = error
        else:
            start = time.perf_counter()
            results = repeat(chunk.stacks)
            self._tune_batches_per_call(trees.flatten(results)[0], time.perf_counter() - start)
            return results
        # If the fault is the user's and not the compiler's, this raises it, with a traceback that makes sense.
        results = self._run_eagerly(chunk)
        self._fall_back(reason)
        return results

    def _fall_back(self, reason: Exception) -> None:
        self.compiles = False
        if self._on_fallback is not None:
            self._on_fallback(reason)

    def _run_eagerly(self, chunk: Chunk) -> Any:
        with np.errstate(over="ignore", invalid="ignore"):  # As in native code; `fit` itself reports divergence.
            results = _on_leaves(self._step, chunk)(*[stack[0] for stack in chunk.stacks])
        return trees.map_leaves(lambda result: np.asarray(result)[None], results)

    def _tune_batches_per_call(self, results: list[Any], seconds: float) -> None:
        factor = min(_SECONDS / max(seconds, 1e-6), _OUTPUT_BYTES / (1 + sum(each.nbytes for each in results)))
        self._batches_per_call = max(1, int(len(results[0]) * factor))


def _on_leaves(step: Callable[..., Any], chunk: Chunk) -> Callable[..., Any]:
    structure = chunk.structure
    readers = [as_tensor if table is None else table.gatherer() for table in chunk.sources]
    readers += [as_tensor] * (len(chunk.stacks) - len(readers))
    return lambda *leaves: step(*trees.unflatten(structure, map(operator.call, readers, leaves)))
