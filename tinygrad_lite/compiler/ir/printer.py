"""The graph IR and the kernel IR as text."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_lite.compiler.ir import graph as ir
from tinygrad_lite.compiler.ir.buffers import Access, Buffer
from tinygrad_lite.compiler.ir.extents import is_static
from tinygrad_lite.compiler.ir.graph import Graph, Node
from tinygrad_lite.compiler.ir.kernels import WRITES, Instruction, Kernel
from tinygrad_lite.compiler.ir.steps import (
    AnySteps,
    Conditional,
    HostCall,
    MemoryPlan,
    Parallel,
    PrefixScan,
    Region,
    Stage,
    buffers_of,
)
from tinygrad_lite.compiler.ir.tiled import Tiled

type Lines = Iterator[str]


class Printer:
    """Gives the text of one program's stages. A value or a buffer keeps its name from one stage to the next."""

    def __init__(self) -> None:
        self._values: dict[Node, str] = {}
        self._temporaries: dict[Buffer, str] = {}

    def text(self, stage: Stage) -> str:
        if isinstance(stage, Graph):
            return "\n".join(self._graph(stage))
        steps, offsets = (stage.steps, stage.offsets) if isinstance(stage, MemoryPlan) else (stage, {})
        arena = [f"arena of {stage.arena_bytes} bytes"] if isinstance(stage, MemoryPlan) else []
        buffers = sorted(buffers_of(steps), key=lambda buffer: (buffer.slot is None, buffer.slot))
        declarations = [self._declaration(buffer, offsets.get(buffer)) for buffer in buffers]
        return "\n".join([*arena, *declarations, "", *self._steps(steps)])

    def _graph(self, graph: Graph) -> Lines:
        self._values = {node: f"v{number}" for number, node in enumerate(graph.nodes)}
        yield from self._statements(graph.body)
        yield from (f"update {self._values[old]} = {self._values[new]}" for old, new in graph.updates.items())
        yield f"return {', '.join(map(self._values.__getitem__, graph.outputs))}".rstrip()

    def _statements(self, body: Iterable[ir.Statement]) -> Lines:
        for each in body:
            if isinstance(each, Node):
                kind = "tuple" if each.primitive.multiple_results else f"{each.dtype}{list(each.shape)}"
                yield f"{self._values[each]}: {kind} = {each.primitive}({self._arguments(each)})"
                continue
            yield f"{type(each).__name__.lower()}({self._arguments(each)}):"
            yield from _indented(self._statements([*each.carries, *each.body]))
            yield from _indented(f"next {self._values[old]} = {self._values[new]}" for old, new in each.carries.items())
            yield from self._statements(each.results.values())

    def _arguments(self, statement: ir.Statement) -> str:
        options = [f"{name}={_option(value)}" for name, value in statement.options.items()]
        return ", ".join([*map(self._values.__getitem__, statement.operands), *options])

    def _name(self, buffer: Buffer) -> str:
        if buffer.slot is not None:
            return f"{'upcoming_' * buffer.is_upcoming}{'packed_' * buffer.is_prepacked}slot{buffer.slot}"
        return self._temporaries.setdefault(buffer, f"t{len(self._temporaries)}")

    def _declaration(self, buffer: Buffer, offsets: list[int] | None) -> str:
        notes = {
            f"{buffer.copies} private copies": buffer.copies > 1,
            "zeroed": buffer.is_zeroed,
            "disjoint writes": buffer.has_disjoint_writes,
            "undo log": buffer.is_log,
            f"at byte {' and '.join(map(str, offsets or ()))}": offsets,
        }
        return ", ".join([f"{self._name(buffer)}: {buffer.dtype}[{buffer.size}]", *filter(notes.get, notes)])

    def _steps(self, steps: AnySteps) -> Lines:
        for step in steps:
            match step:
                case Kernel():
                    yield from self._kernel(step)
                case Tiled():
                    yield from self._tiled(step)
                case PrefixScan():
                    yield f"{step} of {self._array(step.array)}"
                case HostCall():
                    yield self._host_call(step)
                case Region():
                    yield f"{self._heading(step)}:"
                    yield from _indented(self._steps(step.body))

    def _heading(self, region: Region[Any]) -> str:
        if isinstance(region, Parallel):
            strides = [f"{self._name(buffer)} += {n}" for buffer, n in region.shard_strides.items() if n]
            return f"{region} (each shard: {', '.join(strides)})" if strides else str(region)
        return f"{region} {self._element(region.condition, [])}" if isinstance(region, Conditional) else str(region)

    def _host_call(self, call: HostCall) -> str:
        text = f"NumPy {call.node.primitive}({', '.join(map(self._array, call.operands))})"
        if call.passed:
            return f"unless {self._element(call.passed, [])}: {text}"
        return f"{', '.join(map(self._array, call.results.values()))} = {text}"

    def _tiled(self, tiled: Tiled) -> Lines:
        notes = {
            f"tile {tiled.rows} x {tiled.columns} {tiled.style}": True,
            "columns outermost": tiled.columns_outermost,
            "prefetches the next panel": tiled.lookahead is not None,
            f"interleave {tiled.interleave}": tiled.interleave > 1,
            f"i{tiled.split} shared by up to {tiled.parts} threads": tiled.parts > 1,
        }
        yield from self._kernel(tiled.kernel, *filter(notes.get, notes))
        if tiled.prefetch:
            yield from _indented(self._kernel(tiled.prefetch.kernel, "a part before each tile"))

    def _kernel(self, kernel: Kernel, *notes: str) -> Lines:
        """Its axes are i0, i1, …, and the reduced ones k0, k1, …."""
        outer, inner = _axes("i", kernel.shape), _axes("k", kernel.reduced)
        heading = f"kernel({_loops(outer, kernel.shape)})"
        yield "; ".join([heading, *notes, *["keeps subnormals"] * kernel.keeps_subnormals]) + ":"
        if kernel.reduction:
            yield f"  reduce {kernel.reduction}({_loops(inner, kernel.reduced)}):"
            yield from _indented(_indented(self._code(kernel.terms, outer + inner)))
        yield from _indented(self._code(kernel.body, outer))

    def _code(self, code: Sequence[Instruction], axes: list[str]) -> Lines:
        for place, each in enumerate(code):
            operands = [f"%{operand}" for operand in each.operands]
            if each.touches_memory:
                computed = [] if each.computed_offset is None else [operands.pop()]
                operands.append(self._element(each.argument, axes, *computed))
            elif each.operation == "literal":
                operands.append(
                    str(np.frombuffer(each.argument, each.dtype)[0] if is_static(each.argument) else each.argument)
                )
            text = f"{each.operation} {', '.join(operands)}".rstrip()
            yield text if each.operation in (*WRITES, "prefetch") else f"%{place}: {each.dtype} = {text}"

    def _element(self, access: Access, axes: list[str], *computed: str) -> str:
        """Such as `t0[4 + 8*i0 + i1]`."""
        pairs = [(access.loop_stride, "iteration"), *zip(access.strides, axes, strict=False)]
        terms = [axis if stride == 1 else f"{stride}*{axis}" for stride, axis in pairs if stride]
        index = " + ".join([*[str(access.offset)] * bool(access.offset), *terms, *computed]).replace("+ -", "- ")
        copy = "" if access.copy is None else f".copy{access.copy}"
        return f"{self._name(access.buffer)}{copy}[{index or 0}]"

    def _array(self, access: Access) -> str:
        return self._element(access, _axes("i", access.strides))


def _indented(lines: Iterable[str]) -> Lines:
    return ("  " + line for line in lines)


def _axes(letter: str, shape: Sequence[int]) -> list[str]:
    return [f"{letter}{axis}" for axis in range(len(shape))]


def _loops(names: list[str], extents: Sequence[int]) -> str:
    return ", ".join(f"{name} < {extent}" for name, extent in zip(names, extents, strict=True))


def _option(value: object) -> str:
    """On one line, and without any address."""
    if isinstance(value, np.ndarray) and value.ndim:
        return f"{value.dtype}{list(value.shape)}"
    return getattr(value, "__name__", type(value).__name__) if callable(value) else " ".join(str(value).split())
