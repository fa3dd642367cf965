"""From nodes to steps: a view becomes strides, and any other node goes to the rule of its family, or to NumPy."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Access, Packing, Slot, dense
from tinygrad_lite.compiler.ir.graph import INPUT, LITERAL, PROJECT, Graph, Node, Order
from tinygrad_lite.compiler.ir.kernels import Kernel, copy
from tinygrad_lite.compiler.ir.layouts import memory_order
from tinygrad_lite.compiler.ir.steps import HostCall
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.ir.views import viewed
from tinygrad_lite.compiler.lower import inlining
from tinygrad_lite.compiler.lower.assembly import lower_concatenate, lower_slice_scatter
from tinygrad_lite.compiler.lower.builder import Rule, StepBuilder
from tinygrad_lite.compiler.lower.checks import lower_require
from tinygrad_lite.compiler.lower.convolution import lower_correlation
from tinygrad_lite.compiler.lower.elementwise import lower_elementwise, lower_reduction
from tinygrad_lite.compiler.lower.indexing import lower_gather, lower_last_written, lower_scatter_add, lower_update
from tinygrad_lite.compiler.lower.matmul import lower_matmul
from tinygrad_lite.compiler.lower.scans import lower_prefix_scan
from tinygrad_lite.compiler.lower.searching import lower_searchsorted
from tinygrad_lite.compiler.lower.subnormals import needing_subnormals
from tinygrad_lite.ops.checks import require_p
from tinygrad_lite.ops.convolution import valid_correlation
from tinygrad_lite.ops.indexing import gather, scatter_add, slice_scatter
from tinygrad_lite.ops.primitive import Primitive
from tinygrad_lite.ops.products import matmul_p
from tinygrad_lite.ops.rows import last_written
from tinygrad_lite.ops.scans import cumprod_p, cumsum_p
from tinygrad_lite.ops.shapes import concatenate_p
from tinygrad_lite.ops.sorting import searchsorted_p
from tinygrad_lite.ops.updates import update_add, update_set

_RULES_FOR_ANY_DTYPE: dict[Primitive, Rule] = {
    require_p: lower_require,
    concatenate_p: lower_concatenate,
    gather: lower_gather,
    update_set: lower_update,
    last_written: lower_last_written,
}
# These add or multiply, which kernels do not do on booleans or float16.
_RULES: dict[Primitive, Rule] = _RULES_FOR_ANY_DTYPE | {
    matmul_p: lower_matmul,
    valid_correlation: lower_correlation,
    slice_scatter: lower_slice_scatter,
    scatter_add: lower_scatter_add,
    update_add: lower_update,
    cumsum_p: lower_prefix_scan,
    cumprod_p: lower_prefix_scan,
    searchsorted_p: lower_searchsorted,
}


class Lowering(StepBuilder):
    """Lowers nodes one by one. `slots` are the arrays that the program needs: the graph's inputs, then its outputs."""

    def __init__(self, graph: Graph, target: Target, streamed: int) -> None:
        super().__init__(target, graph.inputs[:streamed])
        self.slots: list[Slot] = []
        self._owner = inlining.owners(graph)
        self._needing_subnormals = needing_subnormals(graph)
        self._inlined: dict[Node, list[Node]] = defaultdict(list)
        self._projections: dict[Node, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if node.primitive is PROJECT:
                self._projections[node.operands[0]].append(node)
        for node in graph.inputs:
            self.places[node] = self._slot(node, node.options["order"])
        for node in graph.weights:
            self.places[node].buffer.packing = Packing(node.options["number"], node.options["order"])

    def add(self, node: Node) -> None:
        """Compute a node, whose operands have been added."""
        if node in self._owner:
            for owner in self._owner[node]:
                self._inlined[owner].append(node)
        elif node.primitive.multiple_results:
            self.places |= self._host_call(node, self._projections[node])
        elif node.primitive not in (INPUT, LITERAL, PROJECT):
            start = len(self.steps)
            self.places[node] = self._computed(node) if node.size else dense(node.shape, node.dtype)
            self.set_underflow(start, node, *self._inlined[node])

    def set_underflow(self, start: int, *nodes: Node) -> None:
        """Have the steps from `start` on keep subnormals, if any of the nodes that they compute needs that."""
        if not self._needing_subnormals.isdisjoint(nodes):
            steps = self.steps[start:]
            self.steps[start:] = [replace(s, keeps_subnormals=True) if isinstance(s, Kernel) else s for s in steps]

    def add_output(self, node: Node) -> None:
        """Hand a node's value to the caller."""
        source = self.place(node)
        column_major = [axis for axis in memory_order(source.strides) if node.shape[axis] > 1]
        is_fortran = len(column_major) > 1 and column_major == sorted(column_major, reverse=True)
        self.run(copy(node.shape, source, self._slot(node, "F" if is_fortran and all(source.strides) else "C")))

    def overwrite(self, changes: Sequence[tuple[Access, Node]]) -> None:
        """Put values in places, all at once: one that lives in such a place, as in a swap, is saved first."""
        changes = [(target, value) for target, value in changes if target != self.place(value)]
        targets = {target.buffer for target, _ in changes if not target.loop_stride}
        sources = [self.place(value) for _, value in changes]
        sources = [
            self.copied(value.shape, source) if source.buffer in targets else source
            for source, (_, value) in zip(sources, changes, strict=True)
        ]
        for source, (target, value) in zip(sources, changes, strict=True):
            self.run(copy(value.shape, source, target))

    def _computed(self, node: Node) -> Access:
        if node.primitive.kind == "view":
            return self._view(node)
        if inlining.is_elementwise(node):
            return lower_elementwise(self, node, self._inlined[node])
        if inlining.is_reduction(node):
            return lower_reduction(self, node, self._inlined[node])
        has_arithmetic = node.dtype.kind != "b" and node.dtype != np.float16
        rule = (_RULES if has_arithmetic else _RULES_FOR_ANY_DTYPE).get(node.primitive)
        result = rule(self, node, *node.operands, **node.options) if rule else None
        return result or self._host_call(node, [node])[node]

    def _host_call(self, node: Node, results: Sequence[Node]) -> dict[Node, Access]:
        places = {each: dense(each.shape, each.dtype) for each in results}
        self.steps.append(HostCall(node, tuple(map(self.place, node.operands)), places))
        return places

    def _view(self, node: Node) -> Access:
        place, shape = self.place(node.operands[0]), node.operands[0].shape
        # A copy in the order of its axes has any shape.
        return viewed(place, node) or dense(node.shape, node.dtype)._replace(
            buffer=self.copied(shape, place, range(len(shape))).buffer
        )

    def _slot(self, node: Node, order: Order) -> Access:
        self.slots.append(Slot(node.shape, node.dtype, order))
        axes = range(len(node.shape))
        return dense(node.shape, node.dtype, axes if order == "C" else reversed(axes), len(self.slots) - 1)
