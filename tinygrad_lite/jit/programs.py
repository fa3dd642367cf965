"""Finds the program for a trace: a static one for the first shapes, and then one for all shapes that are alike."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tinygrad_lite.compiler.ir import target
from tinygrad_lite.compiler.ir.extents import StaticExtentError
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.pipeline import compile_graph, generate_code, run_passes, specialize
from tinygrad_lite.compiler.runtime.program import Program
from tinygrad_lite.compiler.trace.matching import Sample, match
from tinygrad_lite.compiler.trace.polymorphism import Instance, PolymorphicGraph
from tinygrad_lite.jit.arguments import Call
from tinygrad_lite.jit.guard import Guard
from tinygrad_lite.jit.shapes import ShapeHistory, Shapes
from tinygrad_lite.jit.trace import Trace
from tinygrad_lite.ops.creation import placeholder

type Tracer = Callable[[Call], tuple[Trace, Guard] | None]
# A polymorphic program is kept for this many kinds of call, and states of the Python values that it depends on.
_KEPT = 8


class _Polymorphic(NamedTuple):
    """What some samples gave for a `kind` of call while `guard` held: a graph and its program, or nothing."""

    kind: Hashable
    processor: Target
    guard: Guard
    compiled: tuple[PolymorphicGraph, Program] | None


class Programs:
    """The programs of one function. Which a trace gets depends on `history`, and not on what is compiled already."""

    def __init__(self, history: ShapeHistory) -> None:
        self._history = history
        self._polymorphic: dict[tuple[Shapes, ...], list[_Polymorphic]] = {}

    def find(
        self, call: Call, trace: Trace, guard: Guard, tracer: Tracer | None, streamed: int
    ) -> tuple[Trace, Program]:
        """A program for a call's trace, and the trace with that program's slots.

        Without a `tracer` the function must not be run again, as for other shapes.
        """
        history, search = self._history, _Search(call, trace, guard, tracer, streamed)
        history.note(call.shapes)
        for samples in history.samples:
            if samples == (call.shapes,):
                return trace, compile_graph(trace.graph, streamed)
            if len(samples) > 1 and (found := search.among(self._polymorphic.setdefault(samples, []), samples)):
                return found
        traces = search.traces((call.shapes, *history.companions(call.shapes)))
        made = search.generalize(list(traces.values()))
        if found := search.instantiate(made):
            self._polymorphic[tuple(traces)] = [made]
        history.samples.append(tuple(traces) if found else (call.shapes,))
        return found or (trace, compile_graph(trace.graph, streamed))


class _Search(NamedTuple):
    """The search for a polymorphic program for one call."""

    call: Call
    trace: Trace
    guard: Guard
    tracer: Tracer | None
    streamed: int

    def among(self, kept: list[_Polymorphic], samples: tuple[Shapes, ...]) -> tuple[Trace, Program] | None:
        """The instance of a kept program. If the function has changed since, the samples are traced anew."""
        usable = [each for each in kept if each.processor == target.host()]
        if found := next(filter(None, map(self.instantiate, usable)), None):
            return found
        is_up_to_date = any(each.kind == self.call.kind and each.guard.holds() for each in usable)
        if is_up_to_date or not self.tracer or list(map(len, samples[0])) != list(map(len, self.call.shapes)):
            return None
        kept[:] = [self.generalize(list(self.traces(samples).values())), *kept][:_KEPT]
        return self.instantiate(kept[0])

    def traces(self, wanted: Sequence[Shapes]) -> dict[Shapes, Sample]:
        """The traces at those of some shapes that give a graph like that of the first."""
        found = {shapes: sample for shapes in wanted if (sample := self._sample(shapes))}
        if len(found) < 2:
            return found
        first = next(iter(found.values()))
        return {shapes: each for shapes, each in found.items() if match(first, each) or match(each, first)}

    def generalize(self, samples: list[Sample]) -> _Polymorphic:
        """The one program for some samples."""
        compiled = None
        if len(samples) > 1:
            # In the graph with the most nodes, the fewest constants have coincided.
            template = max(samples, key=lambda each: len(each.graph.nodes))
            samples = sorted(samples, key=lambda each: -sum(node.size for node in each.variables))
            graph = PolymorphicGraph(template, [(each, found) for each in samples if (found := match(template, each))])
            with contextlib.suppress(StaticExtentError):
                compiled = graph, generate_code(*run_passes(graph.graph, target.host(), self.streamed), target.host())
        return _Polymorphic(self.call.kind, target.host(), self.guard, compiled)

    def instantiate(self, polymorphic: _Polymorphic) -> tuple[Trace, Program] | None:
        """The call's trace and program, if the polymorphic program covers it."""
        if polymorphic.compiled is None:
            return None
        graph, program = polymorphic.compiled
        instance = graph.instance(Sample(self.trace.graph, self.trace.constants))
        return instance and (_renumbered(self.trace, graph, instance), specialize(program, instance))

    def _sample(self, shapes: Shapes) -> Sample | None:
        if shapes == self.call.shapes:
            return Sample(self.trace.graph, self.trace.constants)
        inputs = [
            placeholder(new, old.dtype) if new else old for new, old in zip(shapes, self.call.inputs, strict=True)
        ]
        traced, held = None, self.guard.holds()
        with contextlib.suppress(Exception):  # Nobody has asked for these shapes with these other arguments.
            traced = self.tracer and self.tracer(self.call._replace(inputs=inputs))
        if traced and traced[1].change:
            traced[1].undo()
        if held and traced and traced[1].is_single_threaded and not self.guard.holds():
            self.guard.undo()  # The function keeps something, such as a mask, for its latest shape.
        return traced and Sample(traced[0].graph, traced[0].constants)


def _renumbered(trace: Trace, graph: PolymorphicGraph, instance: Instance) -> Trace:
    shift = len(graph.graph.inputs) - len(trace.graph.inputs)
    return replace(
        trace,
        graph=graph.graph,
        constants=instance.constants,
        read={cell: instance.slots[slot] for cell, slot in trace.read.items()},
        created={cell: slot + shift for cell, slot in trace.created.items()},
        optional={cell: slot + shift for cell, slot in trace.optional.items()},
    )
