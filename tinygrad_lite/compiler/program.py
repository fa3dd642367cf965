"""Puts the stages together."""

from collections import OrderedDict
from collections.abc import Hashable, Set
from dataclasses import replace
from typing import Any

from tinygrad_lite.compiler import memory, target
from tinygrad_lite.compiler.codegen import native
from tinygrad_lite.compiler.errands import with_errands, without_prefetches
from tinygrad_lite.compiler.fuse import fuse
from tinygrad_lite.compiler.graph import Graph
from tinygrad_lite.compiler.kernels import Buffer, Kernel, Repeat, Slot, Step, unnested
from tinygrad_lite.compiler.lower import lower
from tinygrad_lite.compiler.sharing import divisions, share
from tinygrad_lite.compiler.strands import stranded
from tinygrad_lite.compiler.tiling import Tiled, tile

CACHED_PROGRAMS = 128

_programs: OrderedDict[Hashable, Program] = OrderedDict()


def compile_graph(graph: Graph, streamed: int = 0) -> Program:
    """The program for a graph whose first `streamed` inputs will come in stacks. Equal graphs share one."""
    key = graph.signature, target.host(), streamed
    with native.lock:
        if key not in _programs:
            _programs[key] = Program(graph, target.host(), streamed)
            if len(_programs) > CACHED_PROGRAMS:
                _programs.popitem(last=False)
        _programs.move_to_end(key)
        return _programs[key]


def arrange(graph: Graph, processor: target.Target, streamed: int = 0) -> tuple[list[Any], list[Slot]]:
    """Every stage before code generation: the steps of a graph's program, and the arrays that it takes."""
    lowered, slots = lower(graph, processor, streamed)
    steps = fuse(lowered)
    if graph.updates or not streamed:  # Otherwise each thread will take whole batches.
        steps = stranded(steps, processor)
    return share(_tiled(steps, processor)), slots


def _tiled(steps: list[Step], processor: target.Target, steady: Set[Buffer] = frozenset()) -> list[Any]:
    tiled: list[Any] = []
    steps, errands = without_prefetches(steps)
    for step in steps:
        if isinstance(step, Repeat):
            tiled += _tiled_repeat(step, processor)
        else:
            tiled += tile(step, processor, steady) if isinstance(step, Kernel) else [step]
    return with_errands(tiled, errands)


def _tiled_repeat(repeat: Repeat, processor: target.Target) -> list[Any]:
    """Tiling copies operands into better layouts. For one that the loop does not change, once is enough."""
    original = set(repeat.writes)
    unchanged = set(repeat.reads) - original if repeat.count > 1 else set()
    steady = {buffer for buffer in unchanged if not repeat.shifts.get(buffer) and buffer.copies == 1}
    before: list[Any] = []
    within: list[Any] = []
    for step in _tiled(repeat.steps, processor._replace(cores=1) if repeat.parts > 1 else processor, steady):
        is_copy = original.isdisjoint(step.writes) and step.kernel.reduction is None and len(step.kernel.body) == 2
        is_steady = is_copy and steady.issuperset(step.reads) and not any(a.drift for a in step.kernel.accesses)
        (before if is_steady else within).append(step)
    for buffer in {buffer for step in within for buffer in step.writes} - original:
        buffer.copies = repeat.parts  # What tiling has added, each strand needs for itself.
    return [*before, replace(repeat, steps=within)]


def _cycles(steps: list[Any]) -> float:
    loops = sum(step.count * step.parts * _cycles(step.steps) for step in steps if isinstance(step, Repeat))
    return loops + sum(step.cycles for step in steps if isinstance(step, Tiled))


class Program:
    """Native code for a graph. It holds no data, so any number of runs can share it."""

    def __init__(self, graph: Graph, processor: target.Target, streamed: int) -> None:
        self.steps, self.slots = arrange(graph, processor, streamed)
        self.offsets, self.arena_bytes = memory.plan(self.steps, divisions(self.steps))
        kernels = [step for step in unnested(self.steps) if isinstance(step, Tiled)]
        kernels += [step.errand for step in kernels if step.errand]
        self.functions = dict(zip(map(id, kernels), native.compile_kernels(kernels, processor), strict=True))
        self.driver, self.cycles = native.driver(processor), _cycles(self.steps)
        self.is_shared = any(getattr(step, "parts", 1) > 1 for step in (*self.steps, *kernels))
