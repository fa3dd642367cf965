"""Lowers a whole graph: its statements in turn, each region to one step, and then its outputs and updates."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from tinygrad_lite.compiler.ir import graph as ir
from tinygrad_lite.compiler.ir.buffers import Access, Slot, dense
from tinygrad_lite.compiler.ir.graph import FINAL, ROW, STACK, Graph, Node, Statement
from tinygrad_lite.compiler.ir.kernels import Instruction, Kernel, copy, fill, map_accesses
from tinygrad_lite.compiler.ir.layouts import dense_like, memory_order, row
from tinygrad_lite.compiler.ir.steps import If, Loop, Step, While
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.lower.indexing import indexed
from tinygrad_lite.compiler.lower.lowering import Lowering
from tinygrad_lite.ops.indexing import slice_scatter
from tinygrad_lite.ops.reductions import LONGEST_PLAIN_SUM
from tinygrad_lite.ops.shapes import concatenate_p


def lower(graph: Graph, target: Target, streamed: int = 0) -> tuple[list[Step], list[Slot]]:
    """Steps that compute a graph when run in order, and the arrays that they need: its inputs, then its outputs."""
    lowering = Lowering(graph, target, streamed)
    for statement in graph.body:
        _add(lowering, statement)
    for node in graph.outputs:
        lowering.add_output(node)
    lowering.overwrite([(lowering.place(node), value) for node, value in graph.updates.items()])
    return lowering.steps, lowering.slots


def _add(lowering: Lowering, statement: Statement) -> None:
    match statement:
        case ir.Scan():
            _ScanLowering(lowering, statement).add()
        case ir.While():
            _WhileLowering(lowering, statement).add()
        case ir.Cond():
            _CondLowering(lowering, statement).add()
        case Node():
            lowering.add(statement)


class _RegionLowering[Kind: ir.Region]:
    """Each carry has a buffer, which is filled before the region and overwritten at the end of the body."""

    def __init__(self, lowering: Lowering, region: Kind) -> None:
        self._lowering, self._region = lowering, region
        self._before: list[Kernel] = []
        self._after: list[Kernel] = []
        self._exits: dict[Node, list[Node]] = defaultdict(list)
        for result in region.results.values():
            self._exits[result.operands[0]].append(result)

    def add(self) -> None:
        lowering, region = self._lowering, self._region
        outer_places = dict(lowering.places)  # A literal that the body stores is not there unless the body runs.
        self._enter()
        targets = {carry: self._carry(carry) for carry in region.carries}
        outer_steps, lowering.steps = lowering.steps, []
        self._add_body()
        changed = [carry for carry in targets if region.carries[carry] is not carry or targets[carry].loop_stride]
        lowering.overwrite([(targets[carry], region.carries[carry]) for carry in changed])
        body, lowering.steps = lowering.steps, outer_steps
        for kernel in self._before:
            lowering.run(kernel)
        lowering.steps.append(self._step(body))
        for kernel in self._after:
            lowering.run(kernel)
        finals = {node: self._final(targets[node.operands[0]]) for node in self._results(FINAL)}
        lowering.places = outer_places | {node: finals.get(node) or lowering.places[node] for node in self._results()}

    def _results(self, *kinds: object) -> list[Node]:
        return [node for node in self._region.results.values() if not kinds or node.primitive in kinds]

    def _enter(self) -> None:
        """Prepare the values from outside that the body uses."""

    def _carry(self, node: Node) -> Access:
        """Give a carry its initial value, and return the place for the next one."""
        lowering = self._lowering
        lowering.places[node] = place = lowering.copied(node.shape, lowering.place(node.operands[0]))
        return place

    def _final(self, target: Access) -> Access:
        return target

    def _add_body(self) -> None:
        raise NotImplementedError

    def _step(self, body: list[Step]) -> Step:
        raise NotImplementedError


class _CondLowering(_RegionLowering[ir.Cond]):
    def _enter(self) -> None:
        self._predicate = self._lowering.place(self._region.predicate)

    def _step(self, body: list[Step]) -> Step:
        return If(body, self._predicate)

    def _add_body(self) -> None:
        lowering = self._lowering
        # Until the body ends a carry equals its initial value. Reading the carry instead lets it be updated in place.
        lowering.places |= {carry.operands[0]: lowering.place(carry) for carry in self._region.carries}
        carried = {lowering.place(carry).buffer for carry in self._region.carries}
        for statement in self._region.body:
            _add(lowering, statement)
        for result in self._results(ir.YIELD):
            place = lowering.place(result.operands[0])
            lowering.places[result] = lowering.copied(result.shape, place) if place.buffer in carried else place


class _WhileLowering(_RegionLowering[ir.While]):
    """Rows and stacks are loads and stores at computed offsets."""

    def _step(self, body: list[Step]) -> Step:
        return While(body, self._lowering.place(*self._region.operands))

    def _add_body(self) -> None:
        for statement in self._region.body:
            if isinstance(statement, Node) and statement.primitive is ROW:
                self._lowering.places[statement] = self._load_row(statement, *statement.operands)
            else:
                _add(self._lowering, statement)
        for result in self._results(STACK):
            self._lowering.places[result] = self._store_row(result, *result.operands)

    def _load_row(self, node: Node, stack: Node, index: Node) -> Access:
        lowering, code = self._lowering, list[Instruction]()
        offset, source = indexed(code, lowering.place(stack), [lowering.place(index)])
        code.append(Instruction("load", node.dtype, offset, source))
        return lowering.stored(node.shape, code, dense_like(node.shape, node.dtype, [source.strides]))

    def _store_row(self, result: Node, value: Node, index: Node) -> Access:
        lowering = self._lowering
        source = lowering.place(value)
        stack, code = _new_stack(value, source, result.shape[0]), [Instruction("load", value.dtype, (), source)]
        offset, target = indexed(code, stack, [lowering.place(index)])
        lowering.run(Kernel(value.shape, (*code, Instruction("store", value.dtype, (0, *offset), target))))
        return stack


class _ScanLowering(_RegionLowering[ir.Scan]):
    """Rows and stacks are accesses with a loop stride, so they need no copy."""

    def _step(self, body: list[Step]) -> Step:
        return Loop(body, self._region.length)

    def _enter(self) -> None:
        """A loop stride refers to the innermost loop, so the rows of an enclosing one are copied."""
        lowering, inside = self._lowering, list(ir.walk([self._region]))
        used = [node for each in inside for node in ir.inputs_of(each)]
        for node in used:
            if node in lowering.places and (place := lowering.places[node]).loop_stride:
                lowering.places[node] = lowering.copied(node.shape, place)
        for each in self._region.body:
            if isinstance(each, Node) and each.primitive is ROW:
                lowering.places[each] = self._row(lowering.place(each.operands[0]))

    def _add_body(self) -> None:
        lowering = self._lowering
        for carry in self._region.carries:
            self._add_exits(carry)
        for statement in self._region.body:
            if statement not in lowering.places:
                _add(lowering, statement)
            for node in [statement] if isinstance(statement, Node) else statement.results.values():
                self._add_exits(node)

    def _add_exits(self, node: Node) -> None:
        lowering = self._lowering
        for result in self._exits[node]:
            if result.primitive is not FINAL and result not in lowering.places:
                start = len(lowering.steps)
                lowering.places[result] = self._stack(node) if result.primitive is STACK else self._total(node)
                lowering.set_underflow(start, result)

    def _row(self, stack: Access) -> Access:
        return row(stack, self._region.length, self._region.reverse)

    def _carry(self, node: Node) -> Access:
        if (result := self._region.results.get((STACK, node))) is None:
            return super()._carry(node)
        # With one more row, its stack holds the carry itself: each iteration reads one row and writes the next.
        lowering, initial = self._lowering, self._lowering.place(node.operands[0])
        history = _new_stack(node, initial, self._region.length + 1)
        lowering.places[result] = stack = history._replace(offset=history.strides[0] * self._region.reverse)
        lowering.places[node] = current = self._row(stack)
        lowering.run(copy(node.shape, initial, current._replace(loop_stride=0)))
        return current._replace(offset=current.offset + current.loop_stride)

    def _final(self, target: Access) -> Access:
        return target._replace(offset=target.offset + (self._region.length - 1) * target.loop_stride, loop_stride=0)

    def _stack(self, node: Node) -> Access:
        source, steps = self._lowering.place(node), self._lowering.steps
        stack = _new_stack(node, source, self._region.length)
        # Later readers use the row, so that the value is stored only once.
        self._lowering.places[node] = current = self._row(stack)
        is_assembled = node.primitive in (slice_scatter, concatenate_p) and source.buffer.has_disjoint_writes
        if not is_assembled or source == self._lowering.place(node.operands[0]):  # One piece may be the whole.
            self._lowering.run(copy(node.shape, source, current))
            return stack

        # Fusion cannot merge one copy into several producers, so the pieces are sent straight to the row.
        def moved(access: Access) -> Access:
            inside = current._replace(offset=current.offset + access.offset, strides=access.strides)
            return inside if access.buffer is source.buffer else access

        stack.buffer.has_disjoint_writes, stack.buffer.is_zeroed = True, source.buffer.is_zeroed
        steps[:] = [replace(s, body=map_accesses(s.body, moved)) if isinstance(s, Kernel) else s for s in steps]
        return stack

    def _total(self, node: Node) -> Access:
        source = self._lowering.place(node)
        wide = np.dtype(np.float64) if self._region.length > LONGEST_PLAIN_SUM else node.dtype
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
