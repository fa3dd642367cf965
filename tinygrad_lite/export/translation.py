"""Translates a traced graph, with its loops, into ONNX terms for one batch size."""

from collections.abc import Mapping, Sequence

import numpy as np

from tinygrad_lite.compiler.ir.graph import FINAL, INPUT, ROW, STACK, Graph, Node, Scan, Statement
from tinygrad_lite.errors import TraceError
from tinygrad_lite.export.operators import RULES
from tinygrad_lite.export.terms import Term, apply, placed, result


def translate(graph: Graph, inputs: Sequence[str], outputs: Sequence[str], weights: Mapping[Node, Term]) -> Term:
    """A "Graph" term. `inputs` names the graph's first inputs, and `weights` has the terms for the others."""
    arguments = {node: _end("Input", node, name=name) for node, name in zip(graph.inputs, inputs, strict=False)}
    terms = {node: placed(term, 0) for node, term in {**arguments, **weights}.items()}
    _add(graph.body, terms, None, 0)
    results = [_end("Output", node, terms[node], name=name) for node, name in zip(graph.outputs, outputs, strict=True)]
    return placed(apply("Graph", *arguments.values(), *results), 0)


def _add(body: Sequence[Statement], terms: dict[Node, Term], counter: Term | None, depth: int) -> None:
    for node in body:
        if isinstance(node, Scan):
            _add_scan(node, terms, depth)
        elif not isinstance(node, Node):
            raise TraceError("cond and while_loop cannot be exported to ONNX.")
        elif node.primitive is ROW:
            terms[node] = _typed(apply("Gather", terms[node.operands[0]], counter), node)
        elif node.primitive is not INPUT:
            terms[node] = _typed(_translated(node, [terms[operand] for operand in node.operands]), node)
        else:
            _typed(terms[node], node)
        if isinstance(node, Node):
            placed(terms[node], depth)


def _typed(term: Term, node: Node) -> Term:
    term.shape, term.dtype, term.line = node.shape, node.dtype, term.line or node.line
    return term


def _translated(node: Node, operands: list[Term]) -> Term:
    if node.primitive not in RULES:
        raise TraceError(
            f"{node.primitive.name} cannot be exported to ONNX. Write it with other operations, or compute it outside "
            f"the model.\n  at {node.line}"
        )
    return RULES[node.primitive](node, *operands, **node.options)


def _add_scan(loop: Scan, terms: dict[Node, Term], depth: int) -> None:
    """The Scan runs over the numbers of the steps, with which rows are read."""
    counter = Term("Input", (), {"carry": None}, (), np.dtype(np.int64))
    terms |= {carry: _end("Input", carry, carry=number) for number, carry in enumerate(loop.carries)}
    placed(apply("Graph", counter, *[terms[carry] for carry in loop.carries]), depth + 1)
    _add(loop.body, terms, counter, depth + 1)
    stacked = [value for kind, value in loop.results if kind is STACK]
    outputs = [_end("Output", node, terms[node]) for node in (*loop.carries.values(), *stacked)]
    direction = int(loop.reverse)
    scan = apply(
        "Scan",
        *[terms[carry.operands[0]] for carry in loop.carries],
        apply("Range", 0, loop.length, 1),
        placed(apply("Graph", *[terms[carry] for carry in loop.carries], counter, *outputs), depth + 1),
        num_scan_inputs=1,
        scan_input_directions=[direction],
        scan_output_directions=[direction] * len(stacked) or None,
    )
    keys = [(FINAL, carry) for carry in loop.carries] + [(STACK, value) for value in stacked]
    terms |= {node: placed(_typed(result(scan, keys.index(key)), node), depth) for key, node in loop.results.items()}


def _end(operator: str, node: Node, *inputs: Term, **attributes: object) -> Term:
    """An input or output of a graph, with the type of `node`."""
    return Term(operator, inputs, attributes, node.shape, node.dtype, node.line)
