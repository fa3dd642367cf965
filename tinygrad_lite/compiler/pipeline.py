"""The passes, in order: from a graph to a program of machine code."""

from collections import OrderedDict
from collections.abc import Hashable

from tinygrad_lite.compiler.codegen import native
from tinygrad_lite.compiler.ir import target
from tinygrad_lite.compiler.ir.buffers import Slot
from tinygrad_lite.compiler.ir.graph import Graph
from tinygrad_lite.compiler.ir.steps import PrefixScan, Step, walk
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.compiler.lower.control import lower
from tinygrad_lite.compiler.parallel.partitioner import partition
from tinygrad_lite.compiler.passes import memory
from tinygrad_lite.compiler.passes.fusion import fuse
from tinygrad_lite.compiler.passes.in_place import update_in_place
from tinygrad_lite.compiler.runtime.program import Program
from tinygrad_lite.compiler.tuning import TUNING

_programs: OrderedDict[Hashable, Program] = OrderedDict()


def compile_graph(graph: Graph, streamed: int = 0) -> Program:
    """The program for a graph whose first `streamed` inputs will come in stacks. Equal graphs share one."""
    key = graph.signature, target.host(), streamed
    with native.lock:
        if key not in _programs:
            _programs[key] = _compiled(graph, target.host(), streamed)
            if len(_programs) > TUNING.cached_programs:
                _programs.popitem(last=False)
        _programs.move_to_end(key)
        return _programs[key]


def arrange(graph: Graph, processor: Target, streamed: int = 0) -> tuple[list[Step[Tiled]], list[Slot]]:
    """Every pass before code generation: the steps of a graph's program, and the arrays that it takes."""
    steps, slots = lower(graph, processor, streamed)
    steps = update_in_place(steps)  # Before fusion, which would hide the copies within other kernels.
    steps = fuse(steps)
    return partition(steps, processor, has_independent_batches=bool(streamed and not graph.updates)), slots


def _compiled(graph: Graph, processor: Target, streamed: int) -> Program:
    steps, slots = arrange(graph, processor, streamed)
    offsets, arena_bytes = memory.plan(steps)
    kernels = [step for step in walk(steps) if isinstance(step, (Tiled, PrefixScan))]
    kernels += [kernel.prefetch for kernel in kernels if isinstance(kernel, Tiled) and kernel.prefetch]
    functions = dict(zip(map(id, kernels), native.compile_kernels(kernels, processor), strict=True))
    return Program(steps, slots, offsets, arena_bytes, functions, native.driver(processor))
