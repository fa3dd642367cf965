"""Lowers an elementwise operation or a reduction to one kernel, which also computes the nodes inlined into it."""

from collections.abc import Sequence

from tinygrad_lite.compiler.ir.buffers import Access
from tinygrad_lite.compiler.ir.graph import LITERAL, Node
from tinygrad_lite.compiler.ir.kernels import Instruction, accesses_of, literal, map_accesses, reduction
from tinygrad_lite.compiler.ir.layouts import dense_like
from tinygrad_lite.compiler.ir.operations import OPCODES
from tinygrad_lite.compiler.lower.builder import StepBuilder
from tinygrad_lite.compiler.lower.inlining import REDUCTIONS


def lower_elementwise(builder: StepBuilder, node: Node, inlined: Sequence[Node]) -> Access:
    """The result takes the layout of the first operand that is not broadcast."""
    code = _expression(builder, [*inlined, node], node)
    models = [access.strides for access in accesses_of(code)]
    return builder.stored(node.shape, code, dense_like(node.shape, node.dtype, models))


def lower_reduction(builder: StepBuilder, node: Node, inlined: Sequence[Node]) -> Access:
    """The kernel's loops go over the kept axes, and then over the reduced ones."""
    (source,), axes = node.operands, node.options["axes"]
    terms = _expression(builder, inlined, source)
    if source.dtype != node.dtype:
        terms.append(Instruction("cast", node.dtype, (len(terms) - 1,)))
    kept = [axis for axis in range(len(source.shape)) if axis not in axes]
    code = map_accesses(terms, lambda access: access.with_strides(access.strides[a] for a in (*kept, *axes)))
    outer, reduced = (tuple(source.shape[axis] for axis in group) for group in (kept, axes))
    result = dense_like(outer, node.dtype, [access.strides[: len(kept)] for access in accesses_of(code)])
    builder.run(reduction(REDUCTIONS[node.primitive], outer, reduced, code, result))
    strides = dict(zip(kept, result.strides, strict=True))
    return result if node.shape == outer else result.with_strides(strides.get(a, 0) for a in range(len(node.shape)))


def _expression(builder: StepBuilder, nodes: Sequence[Node], result: Node) -> list[Instruction]:
    """Code that computes `nodes` from what is in memory, and ends with the value of `result`."""
    code: list[Instruction] = []
    places: dict[Node, int] = {}

    def value(node: Node) -> int:
        if node not in places:
            places[node] = len(code)
            if node.primitive is LITERAL:
                code.append(literal(node.options["value"]))
            else:
                code.append(Instruction("load", node.dtype, (), builder.broadcast(node, result.shape)))
        return places[node]

    for node in nodes:
        code.append(Instruction(OPCODES[node.primitive], node.dtype, tuple(map(value, node.operands))))
        places[node] = len(code) - 1
    value(result)
    return code
