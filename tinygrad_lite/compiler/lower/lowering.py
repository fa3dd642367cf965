"""From nodes to steps. Views become strides, and elementwise nodes join the kernel that uses them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_lite.compiler.ir import kernels
from tinygrad_lite.compiler.ir.buffers import Access, Slot, dense
from tinygrad_lite.compiler.ir.graph import INPUT, LITERAL, Graph, Node, Order
from tinygrad_lite.compiler.ir.kernels import Instruction, Kernel, copy, literal
from tinygrad_lite.compiler.ir.layouts import dense_like, memory_order, viewed
from tinygrad_lite.compiler.ir.steps import HostCall, Step
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.lower import inlining
from tinygrad_lite.compiler.lower.convolution import lower_correlation
from tinygrad_lite.compiler.lower.subnormals import needing_subnormals
from tinygrad_lite.compiler.trace import gathers
from tinygrad_lite.ops.arithmetic import cast
from tinygrad_lite.ops.checks import require_p
from tinygrad_lite.ops.convolution import valid_correlation
from tinygrad_lite.ops.indexing import gather, scatter_add, slice_p, slice_scatter
from tinygrad_lite.ops.primitive import Primitive, Shape
from tinygrad_lite.ops.products import matmul_p
from tinygrad_lite.ops.shapes import concatenate_p

_INDEX = np.dtype(np.int64)
# The bytes of a table that no longer fits in a core's own caches.
LARGE_TABLE = 2 * 1024 * 1024


class Lowering:
    """Collects `steps` as nodes are added, and the `slots` that they need: the graph's inputs, then its outputs."""

    def __init__(self, graph: Graph, target: Target, streamed: int) -> None:
        self.steps: list[Step] = []
        self.slots: list[Slot] = []
        self.places: dict[Node, Access] = {}
        self._target, self._owner = target, inlining.owners(graph)
        self._needing_subnormals = needing_subnormals(graph)
        self._streamed = graph.inputs[:streamed]
        self._members: dict[Node, list[Node]] = defaultdict(list)
        for node in graph.inputs:
            self.places[node] = self._slot(node, node.options["order"])

    def add(self, node: Node) -> None:
        """Compute a node, whose operands have been added."""
        if node in self._owner:
            for owner in self._owner[node]:
                self._members[owner].append(node)
        elif node.primitive not in (INPUT, LITERAL):
            start = len(self.steps)
            self.places[node] = self._computed(node) if node.size else dense(node.shape, node.dtype)
            self.set_underflow(start, node, *self._members[node])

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
        targets = {target.buffer for target, _ in changes if not target.loop_stride}
        sources = [self.place(value) for _, value in changes]
        sources = [
            self.copied(value.shape, source) if source.buffer in targets else source
            for source, (_, value) in zip(sources, changes, strict=True)
        ]
        for source, (target, value) in zip(sources, changes, strict=True):
            self.run(copy(value.shape, source, target))

    def place(self, node: Node) -> Access:
        """Where a node's value is."""
        if node not in self.places:  # A literal gets memory only if something needs its address.
            element = dense((), node.dtype)
            self.run(kernels.fill((), element, node.options["value"]))
            self.places[node] = element.with_strides([0] * len(node.shape))
        return self.places[node]

    def copied(self, shape: Shape, source: Access, order: Sequence[int] | None = None) -> Access:
        """A new array with the same contents, by default in the same layout."""
        dtype = source.buffer.dtype
        target = dense_like(shape, dtype, [source.strides]) if order is None else dense(shape, dtype, order)
        self.run(copy(shape, source, target))
        return target

    def run(self, kernel: Kernel) -> None:
        """Append a kernel, unless it has nothing to do."""
        if math.prod(kernel.shape):
            self.steps.append(kernel.without_unit_axes())

    def _computed(self, node: Node) -> Access:
        if node.primitive.kind == "view":
            return self._view(node)
        if inlining.is_elementwise(node):
            code = self._formula([*self._members[node], node], node, node.shape)
            models = [access.strides for access in kernels.accesses_of(code)]
            return self._stored(node.shape, code, dense_like(node.shape, node.dtype, models))
        if inlining.is_reduction(node):
            return self._reduction(node)
        rule = _RULES.get(node.primitive)
        has_arithmetic = node.dtype.kind != "b" and node.dtype != np.float16
        if rule is not None and (has_arithmetic or node.primitive in (gather, concatenate_p, require_p)):
            return rule(self, node, *node.operands, **node.options)
        result = dense(node.shape, node.dtype)
        self.steps.append(HostCall(node, tuple(map(self.place, node.operands)), result))
        return result

    def _view(self, node: Node) -> Access:
        place, shape = self.place(node.operands[0]), node.operands[0].shape
        view = viewed(place, shape, node.primitive, node.options)
        view = view or viewed(self.copied(shape, place, range(len(shape))), shape, node.primitive, node.options)
        assert view is not None
        return view

    def _reduction(self, node: Node) -> Access:
        (source,), axes = node.operands, node.options["axes"]
        terms = self._formula(self._members[node], source, source.shape)
        if source.dtype != node.dtype:
            terms.append(Instruction("cast", node.dtype, (len(terms) - 1,)))
        kept = [axis for axis in range(len(source.shape)) if axis not in axes]
        code = kernels.map_accesses(
            terms, lambda access: access.with_strides(access.strides[a] for a in (*kept, *axes))
        )
        outer, reduced = (tuple(source.shape[axis] for axis in group) for group in (kept, axes))
        result = dense_like(outer, node.dtype, [access.strides[: len(kept)] for access in kernels.accesses_of(code)])
        self.run(kernels.reduction(inlining.REDUCTIONS[node.primitive], outer, reduced, code, result))
        strides = dict(zip(kept, result.strides, strict=True))
        return result if node.shape == outer else result.with_strides(strides.get(a, 0) for a in range(len(node.shape)))

    def _lower_matmul(self, node: Node, a: Node, b: Node) -> Access:
        *batch, rows, columns = node.shape
        inner, result = a.shape[-1], dense(node.shape, node.dtype)
        left, right = self._spread(a, (*batch, rows, inner)), self._spread(b, (*batch, inner, columns))
        left = left.with_strides((*left.strides[:-1], 0, left.strides[-1]))
        right = right.with_strides((*right.strides[:-2], 0, right.strides[-1], right.strides[-2]))
        self.run(kernels.matmul(node.shape, (inner,), left, right, result))
        return result

    def _lower_correlation(self, node: Node, x: Node, kernel: Node, **options: Any) -> Access:
        steps, result = lower_correlation(node, self.place(x), self.place(kernel), self._target)
        self.steps += steps
        return result

    def _lower_require(self, node: Node, x: Node, valid: Node, **options: Any) -> Access:
        operands, passed = (self.place(x), self.place(valid)), dense((), valid.dtype)
        self.run(
            kernels.reduction("minimum", (), valid.shape, [Instruction("load", valid.dtype, (), operands[1])], passed)
        )
        self.steps.append(HostCall(node, operands, passed=passed))
        return operands[0]

    def _lower_concatenate(self, node: Node, *arrays: Node, axis: int) -> Access:
        result, start = dense_like(node.shape, node.dtype, [self.place(array).strides for array in arrays]), 0
        result.buffer.has_disjoint_writes = True
        for array in arrays:
            self.run(copy(array.shape, self.place(array), result._replace(offset=start * result.strides[axis])))
            start += array.shape[axis]
        return result

    def _lower_slice_scatter(self, node: Node, *values: Node, keys: Sequence[Any], shape: Shape) -> Access:
        result, covered = dense_like(shape, node.dtype, [self.place(values[0]).strides]), np.zeros(shape, bool)
        for key in keys:
            covered[key] = True
        count, total = int(np.count_nonzero(covered)), sum(value.size for value in values)
        # A margin of zeros, as around an image, is written once for all runs.
        result.buffer.has_disjoint_writes = count == total >= node.size / 8
        result.buffer.is_zeroed = result.buffer.has_disjoint_writes and count < node.size
        if not result.buffer.has_disjoint_writes:
            self.run(kernels.fill(shape, result))
        for value, key in zip(values, keys, strict=True):
            if value.size and (target := viewed(result, shape, slice_p, {"key": key})):
                self.run(copy(value.shape, self.place(value), target, "store" if count == total else "accumulate"))
        return result

    def _lower_gather(self, node: Node, x: Node, *indices: Node) -> Access:
        table, code = self.place(x), list[Instruction]()
        upcoming = list(map(_as_given, indices))
        if table.buffer.bytes >= LARGE_TABLE and x.primitive is INPUT and set(upcoming) <= set(self._streamed):
            later = [each._replace(buffer=replace(each.buffer, is_upcoming=True)) for each in self._picks(upcoming)]
            code.append(Instruction("prefetch", node.dtype, *_indexed(code, table, later)))
        code.append(Instruction("load", node.dtype, *_indexed(code, table, self._picks(indices))))
        return self._stored(node.shape, code, dense(node.shape, node.dtype))

    def _lower_scatter_add(self, node: Node, values: Node, *indices: Node, shape: Shape) -> Access:
        result = dense(shape, node.dtype)
        self.run(kernels.fill(shape, result))
        loops = np.broadcast_shapes(*[index.shape for index in indices]) + shape[len(indices) :]
        code: list[Instruction] = []
        offset, target = _indexed(code, result, self._picks(indices))
        code.append(Instruction("load", node.dtype, (), self._spread(values, loops)))
        code.append(Instruction("accumulate", node.dtype, (len(code) - 1, *offset), target))
        self.run(Kernel(loops, tuple(code)))
        return result

    def _picks(self, indices: Sequence[Node]) -> list[Access]:
        shape = np.broadcast_shapes(*[index.shape for index in indices])
        return [self._spread(index, shape) for index in indices]

    def _formula(self, members: list[Node], result: Node, shape: Shape) -> list[Instruction]:
        """Code that computes `members` from what is in memory, and ends with the value of `result`."""
        code: list[Instruction] = []
        places: dict[Node, int] = {}

        def value(node: Node) -> int:
            if node not in places:
                load = node.primitive is not LITERAL and Instruction("load", node.dtype, (), self._spread(node, shape))
                code.append(load or literal(node.options["value"]))
                places[node] = len(code) - 1
            return places[node]

        for member in members:
            code.append(
                Instruction(inlining.OPCODES[member.primitive], member.dtype, tuple(map(value, member.operands)))
            )
            places[member] = len(code) - 1
        value(result)
        return code

    def _stored(self, shape: Shape, code: list[Instruction], target: Access) -> Access:
        self.run(Kernel(shape, (*code, Instruction("store", target.buffer.dtype, (len(code) - 1,), target))))
        return target

    def _spread(self, node: Node, shape: Shape) -> Access:
        """A node's place in memory, broadcast to a shape."""
        place = self.place(node)
        own = [0 if extent == 1 else stride for extent, stride in zip(node.shape, place.strides, strict=True)]
        return place.with_strides([0] * (len(shape) - len(own)) + own)

    def _slot(self, node: Node, order: Order) -> Access:
        self.slots.append(Slot(node.shape, node.dtype, order))
        axes = range(len(node.shape))
        return dense(node.shape, node.dtype, axes if order == "C" else reversed(axes), len(self.slots) - 1)


_RULES: dict[Primitive, Callable[..., Access]] = {
    matmul_p: Lowering._lower_matmul,
    valid_correlation: Lowering._lower_correlation,
    require_p: Lowering._lower_require,
    concatenate_p: Lowering._lower_concatenate,
    slice_scatter: Lowering._lower_slice_scatter,
    gather: Lowering._lower_gather,
    scatter_add: Lowering._lower_scatter_add,
}


def _as_given(index: Node) -> Node:
    """Checked indices as they were before any check or widening."""
    index = gathers.unchecked(index)
    while index.primitive in (require_p, cast) and index.operands[0].dtype.kind in "iu":
        index = index.operands[0]
    return index


def _indexed(code: list[Instruction], array: Access, picks: Sequence[Access]) -> tuple[tuple[int], Access]:
    """Append code for the offset that some indices select. Returns its place, and the access to the remaining axes."""
    rest = array.strides[len(picks) :]
    code.append(literal(np.int64(0)))
    for index, stride in zip(picks, array.strides, strict=False):
        total = len(code) - 1
        code.append(Instruction("load", index.buffer.dtype, (), index.with_strides(index.strides + (0,) * len(rest))))
        code += [Instruction("cast", _INDEX, (total + 1,)), literal(np.int64(stride))]
        code += [
            Instruction("multiply", _INDEX, (total + 2, total + 3)),
            Instruction("add", _INDEX, (total, total + 4)),
        ]
    return (len(code) - 1,), array.with_strides((0,) * len(picks[0].strides) + rest)
