"""Lowers a whole graph: its nodes in turn, each loop as one `Repeat`, and then its outputs and updates."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Access, Slot, dense
from tinygrad_lite.compiler.ir.graph import ADVANCE, CARRY, EXITS, FINAL, ROW, STACK, TOTAL, Graph, Node
from tinygrad_lite.compiler.ir.kernels import Instruction, Kernel, copy, fill, map_accesses
from tinygrad_lite.compiler.ir.layouts import dense_like, memory_order, row
from tinygrad_lite.compiler.ir.steps import Loop, Step
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.lower.lowering import Lowering
from tinygrad_lite.ops.indexing import slice_scatter
from tinygrad_lite.ops.reductions import LONGEST_PLAIN_SUM
from tinygrad_lite.ops.shapes import concatenate_p


def lower(graph: Graph, target: Target, streamed: int = 0) -> tuple[list[Step], list[Slot]]:
    """Steps that compute a graph when run in order, and the arrays that they need: its inputs, then its outputs."""
    lowering = Lowering(graph, target, streamed)
    bodies, exits = defaultdict(list), defaultdict(list)
    for node in graph.nodes:
        if node.loop is not None:
            bodies[node.loop].append(node)
        elif node.primitive in EXITS:
            exits[node.operands[0]].append(node)
    for node in graph.nodes:
        if node.loop is None and node.primitive not in EXITS:
            lowering.add(node)
        elif node.loop is not None and node is bodies[node.loop][-1]:  # All that the loop needs has come before.
            _LoopLowering(lowering, exits, **node.loop.options).add(bodies[node.loop][1:])
    for node in graph.outputs:
        lowering.add_output(node)
    lowering.overwrite([(lowering.place(node), value) for node, value in graph.updates.items()])
    return lowering.steps, lowering.slots


class _LoopLowering:
    def __init__(self, lowering: Lowering, exits: dict[Node, list[Node]], length: int, reverse: bool, number: int):
        self._lowering, self._exits, self._length, self._reverse = lowering, exits, length, reverse
        self._before: list[Kernel] = []
        self._after: list[Kernel] = []

    def add(self, body: list[Node]) -> None:
        lowering = self._lowering
        following = {node: self._carry(node) for node in body if node.primitive is CARRY}
        rows = {n: row(lowering.place(n.operands[0]), self._length, self._reverse) for n in body if n.primitive is ROW}
        advances = [node for node in body if node.primitive is ADVANCE]
        lowering.places |= rows | {node: following[node.operands[0]] for node in advances}
        outside, lowering.steps = lowering.steps, []
        rules = {FINAL: self._final, STACK: self._stack, TOTAL: self._total}
        for node in body:
            if node not in lowering.places:
                lowering.add(node)
            for result in self._exits[node]:
                if result not in lowering.places:
                    start = len(lowering.steps)
                    lowering.places[result] = rules[result.primitive](node)
                    lowering.set_underflow(start, result)
        lowering.overwrite([(lowering.place(node), node.operands[1]) for node in advances])
        repeat, lowering.steps = Loop(lowering.steps, self._length), outside
        for kernel in self._before:
            lowering.run(kernel)
        lowering.steps.append(repeat)
        for kernel in self._after:
            lowering.run(kernel)

    def _carry(self, node: Node) -> Access:
        """Give a carry its first value, and return the place for the next one."""
        lowering, initial = self._lowering, self._lowering.place(node.operands[0])
        stacked = [result for result in self._exits[node] if result.primitive is STACK]
        if not stacked:
            lowering.places[node] = lowering.copied(node.shape, initial)
            return lowering.place(node)
        # With one more row, its stack holds the carry itself: each step reads one row and writes the next.
        history = _new_stack(node, initial, self._length + 1)
        lowering.places[stacked[0]] = stack = history._replace(offset=history.strides[0] * self._reverse)
        lowering.places[node] = current = row(stack, self._length, self._reverse)
        lowering.run(copy(node.shape, initial, current._replace(loop_stride=0)))
        return current._replace(offset=current.offset + current.loop_stride)

    def _final(self, advanced: Node) -> Access:
        place = self._lowering.place(advanced)
        return place._replace(offset=place.offset + (self._length - 1) * place.loop_stride, loop_stride=0)

    def _stack(self, node: Node) -> Access:
        source = self._lowering.place(node)
        stack = _new_stack(node, source, self._length)
        # Later readers use the row, so that the value is stored only once.
        self._lowering.places[node] = current = row(stack, self._length, self._reverse)
        if node.primitive not in (slice_scatter, concatenate_p) or not source.buffer.has_disjoint_writes:
            self._lowering.run(copy(node.shape, source, current))
            return stack

        # Fusion cannot merge one copy into several producers, so the pieces are sent straight to the row.
        def moved(access: Access) -> Access:
            inside = current._replace(offset=current.offset + access.offset, strides=access.strides)
            return inside if access.buffer is source.buffer else access

        stack.buffer.has_disjoint_writes, stack.buffer.is_zeroed, steps = (
            True,
            source.buffer.is_zeroed,
            self._lowering.steps,
        )
        steps[:] = [replace(s, body=map_accesses(s.body, moved)) if isinstance(s, Kernel) else s for s in steps]
        return stack

    def _total(self, node: Node) -> Access:
        source = self._lowering.place(node)
        wide = np.dtype(np.float64) if self._length > LONGEST_PLAIN_SUM else node.dtype
        running, total = (dense_like(node.shape, dtype, [source.strides]) for dtype in (wide, node.dtype))
        self._before.append(fill(node.shape, running))
        terms = [Instruction("load", each.buffer.dtype, (), each) for each in (source, running)]
        added = Instruction("cast", wide, (0,)), Instruction("add", wide, (1, 2))
        self._lowering.run(Kernel(node.shape, (*terms, *added, Instruction("store", wide, (3,), running))))
        narrowed = Instruction("cast", node.dtype, (0,)), Instruction("store", node.dtype, (1,), total)
        self._after.append(Kernel(node.shape, (terms[1], *narrowed)))
        return total


def _new_stack(node: Node, like: Access, length: int) -> Access:
    order = memory_order(dense_like(node.shape, node.dtype, [like.strides]).strides)
    return dense((length, *node.shape), node.dtype, [0, *[axis + 1 for axis in order]])
