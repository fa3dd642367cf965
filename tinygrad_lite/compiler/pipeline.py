"""The passes, in order: from a graph to a program of machine code."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace

from tinygrad_lite.compiler.codegen import native
from tinygrad_lite.compiler.ir import target
from tinygrad_lite.compiler.ir.buffers import Slot
from tinygrad_lite.compiler.ir.graph import Graph
from tinygrad_lite.compiler.ir.printer import Printer
from tinygrad_lite.compiler.ir.steps import HostCall, MemoryPlan, PrefixScan, Stage, Step, walk
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.compiler.lower.control import lower
from tinygrad_lite.compiler.parallel.partitioner import partition
from tinygrad_lite.compiler.parallel.privatization import privatize
from tinygrad_lite.compiler.parallel.reductions import split_long_sums
from tinygrad_lite.compiler.parallel.worksharing import workshare
from tinygrad_lite.compiler.passes import memory
from tinygrad_lite.compiler.passes.fusion import fuse
from tinygrad_lite.compiler.passes.in_place import update_in_place
from tinygrad_lite.compiler.passes.prepacking import prepack
from tinygrad_lite.compiler.passes.scheduling import tile_all
from tinygrad_lite.compiler.runtime import plans
from tinygrad_lite.compiler.runtime.program import Program
from tinygrad_lite.compiler.trace.polymorphism import Instance
from tinygrad_lite.compiler.tuning import TUNING

# It is shown the name of each pass, and the IR after it.
type Observer = Callable[[str, Stage], None]

# These see every program that is compiled, whose plan is then never taken from the disk. Tests add the verifier.
observers: list[Observer] = []
_programs: OrderedDict[Hashable, Program] = OrderedDict()


def run_passes(graph: Graph, processor: Target, streamed: int = 0, *more: Observer) -> tuple[MemoryPlan, list[Slot]]:
    """Every pass before code generation. Returns the steps with their memory, and the arrays that they take."""

    def after[IR: Stage](name: str, ir: IR) -> IR:
        for observe in (*observers, *more):
            observe(name, ir)
        return ir

    steps, slots = lower(after("graph", graph), processor, streamed)
    steps = after("lower", steps)
    # Before fusion, which would hide the copies within other kernels.
    steps = after("update_in_place", update_in_place(steps))
    # Before sharding and tiling, which weigh the cost of whole kernels.
    steps = after("fuse", fuse(steps))
    # After fusion, which two kernels for one matmul would hinder. Before sharding, so that shards share one copy.
    steps = after("prepack", prepack(steps, processor))
    # Threads that take whole batches need no parallel regions.
    steps = after("partition", partition(steps, processor, has_independent_batches=streamed > 0 and not graph.updates))
    # Once all regions are known, since every use of a buffer must be sharded alike.
    steps = after("privatize", privatize(steps))
    # After sharding, which may have made a sum short enough.
    steps = after("split_long_sums", split_long_sums(steps, processor))
    # Tiles and packed operands are sized for the final shapes of the kernels.
    tiled = after("tile", tile_all(steps, processor))
    # Tiles are the units that threads share.
    tiled = after("workshare", workshare(tiled, processor))
    # Last, since passes add buffers and reorder steps.
    return after("plan_memory", memory.plan(tiled)), slots


def compile_graph(graph: Graph, streamed: int = 0) -> Program:
    """The program for a graph whose first `streamed` inputs will come in stacks. Equal graphs share one."""
    key = graph.signature, target.host(), streamed
    with native.lock:
        if key not in _programs:
            make = functools.partial(run_passes, graph, target.host(), streamed)
            plan = make() if observers else plans.cached(graph, (target.host(), streamed), make)
            _programs[key] = generate_code(*plan, target.host())
            if len(_programs) > TUNING.cached_programs:
                _programs.popitem(last=False)
        _programs.move_to_end(key)
        return _programs[key]


def generate_code(plan: MemoryPlan, slots: list[Slot], processor: Target) -> Program:
    """The program with machine code for each of its kernels."""
    kernels = _kernels(plan.steps)
    functions = dict(zip(map(id, kernels), native.compile_kernels(kernels, processor), strict=True))
    return Program(plan.steps, slots, plan.offsets, plan.arena_bytes, functions, native.driver(processor))


def specialize(program: Program, instance: Instance) -> Program:
    """A polymorphic program with its memory planned for one instance. The steps and the machine code are shared."""
    plan = memory.plan(program.steps, instance.sizes)
    for observe in observers:
        observe("specialize", plan)
    slots = [slot._replace(shape=tuple(map(plan.sizes, slot.shape))) for slot in program.slots]
    options = {call: instance.nodes[call.node].options for call in walk(plan.steps) if isinstance(call, HostCall)}
    return replace(
        program, slots=slots, offsets=plan.offsets, arena_bytes=plan.arena_bytes, sizes=plan.sizes, options=options
    )


def stage_texts(graph: Graph, streamed: int = 0) -> dict[str, str]:
    """The text of the IR after each pass, by its name, and last the LLVM IR of the kernels."""
    texts, printer, processor = dict[str, str](), Printer(), target.host()
    plan, _ = run_passes(graph, processor, streamed, lambda name, ir: texts.update({name: printer.text(ir)}))
    return texts | {"llvm": native.kernel_source(_kernels(plan.steps), processor)}


def _kernels(steps: list[Step[Tiled]]) -> list[Tiled | PrefixScan]:
    kernels = [step for step in walk(steps) if isinstance(step, (Tiled, PrefixScan))]
    return kernels + [kernel.prefetch for kernel in kernels if isinstance(kernel, Tiled) and kernel.prefetch]
