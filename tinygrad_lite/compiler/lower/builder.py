"""What every lowering rule works with: the steps so far, and where each node's value is."""

import math
from collections.abc import Callable, Sequence

from tinygrad_lite.compiler.ir.buffers import Access, dense
from tinygrad_lite.compiler.ir.graph import Node
from tinygrad_lite.compiler.ir.kernels import Instruction, Kernel, copy, fill
from tinygrad_lite.compiler.ir.layouts import dense_like
from tinygrad_lite.compiler.ir.steps import Step
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.ir.views import broadcast
from tinygrad_lite.ops.primitive import Shape

# Called as `rule(builder, node, *operands, **options)`. It returns where the result is, or None for a host call.
type Rule = Callable[..., Access | None]


class StepBuilder:
    """Collects `steps`. The `streamed` inputs come in stacks, of which each run of the program takes the next array."""

    def __init__(self, target: Target, streamed: Sequence[Node]) -> None:
        self.target, self.streamed = target, streamed
        self.steps: list[Step] = []
        self.places: dict[Node, Access] = {}

    def run(self, kernel: Kernel) -> None:
        """Append a kernel, unless it has nothing to do."""
        if math.prod(kernel.shape):
            self.steps.append(kernel.without_unit_axes())

    def place(self, node: Node) -> Access:
        """Where a node's value is."""
        if node not in self.places:  # A literal gets memory only if something needs its address.
            element = dense((), node.dtype)
            self.run(fill((), element, node.options["value"]))
            self.places[node] = element.with_strides([0] * len(node.shape))
        return self.places[node]

    def broadcast(self, node: Node, shape: Shape) -> Access:
        """Where a node's value is, broadcast to a shape."""
        return broadcast(self.place(node), node.shape, shape)

    def copied(self, shape: Shape, source: Access, order: Sequence[int] | None = None) -> Access:
        """A new array with the same contents, by default in the same layout."""
        dtype = source.buffer.dtype
        target = dense_like(shape, dtype, [source.strides]) if order is None else dense(shape, dtype, order)
        self.run(copy(shape, source, target))
        return target

    def stored(self, shape: Shape, code: Sequence[Instruction], target: Access) -> Access:
        """`target`, filled with the value of the last instruction at each point."""
        self.run(Kernel(shape, (*code, Instruction("store", target.buffer.dtype, (len(code) - 1,), target))))
        return target
