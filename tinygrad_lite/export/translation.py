"""Translates a traced graph, with its loops, into ONNX terms for one batch size."""

from collections.abc import Mapping, Sequence

from tinygrad_lite.compiler.ir.graph import ADVANCE, CARRY, COUNTER, FINAL, INPUT, STACK, Graph, Node
from tinygrad_lite.errors import TraceError
from tinygrad_lite.export.operators import RULES
from tinygrad_lite.export.terms import Term, apply, result


def translate(graph: Graph, inputs: Sequence[str], outputs: Sequence[str], weights: Mapping[Node, Term]) -> Term:
    """A "Graph" term. `inputs` names the graph's first inputs, and `weights` has the terms for the others."""
    arguments = {node: _end("Input", node, name=name) for node, name in zip(graph.inputs, inputs, strict=False)}
    terms = {**arguments, **weights}
    for node in graph.nodes:
        if node.primitive in (FINAL, STACK) and node not in terms:
            terms |= _scan(node.operands[0].loop, graph.nodes, terms)
        elif node.primitive not in (INPUT, FINAL, STACK):
            terms[node] = _translated(node, [terms[operand] for operand in node.operands])
        term = terms[node]
        term.shape, term.dtype, term.line = node.shape, node.dtype, term.line or node.line
    results = [_end("Output", node, terms[node], name=name) for node, name in zip(graph.outputs, outputs, strict=True)]
    return apply("Graph", *arguments.values(), *results)


def _translated(node: Node, operands: list[Term]) -> Term:
    if node.primitive in (COUNTER, CARRY):
        return _end("Input", node, carry=node.options["number"] if node.primitive is CARRY else None)
    if node.primitive is ADVANCE:
        return _end("Output", node, operands[1])
    if node.primitive not in RULES:
        raise TraceError(
            f"{node.primitive.name} cannot be exported to ONNX. Write it with other operations, or compute it outside "
            f"the model.\n  at {node.line}"
        )
    return RULES[node.primitive](node, *operands, **node.options)


def _scan(counter: Node | None, nodes: list[Node], terms: Mapping[Node, Term]) -> dict[Node, Term]:
    """The terms for all that leaves a loop. The Scan runs over the numbers of the steps, with which rows are read."""
    assert counter is not None
    advances = [node for node in nodes if node.primitive is ADVANCE and node.loop is counter]
    exits = [node for node in nodes if node.primitive in (FINAL, STACK) and node.operands[0].loop is counter]
    carries = [advance.operands[0] for advance in advances]
    stacked = [node.operands[0] for node in exits if node.primitive is STACK]
    body = [terms[node] for node in (*carries, counter, *advances)] + [_end("Output", n, terms[n]) for n in stacked]
    direction = int(counter.options["reverse"])
    scan = apply(
        "Scan",
        *[terms[carry.operands[0]] for carry in carries],
        apply("Range", 0, counter.options["length"], 1),
        apply("Graph", *body),
        num_scan_inputs=1,
        scan_input_directions=[direction],
        scan_output_directions=[direction] * len(stacked) or None,
    )
    return {node: result(scan, [*advances, *stacked].index(node.operands[0])) for node in exits}


def _end(operator: str, node: Node, *inputs: Term, **attributes: object) -> Term:
    """An input or output of a graph, with the type of `node`."""
    return Term(operator, inputs, attributes, node.shape, node.dtype, node.line)
