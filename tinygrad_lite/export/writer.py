"""Names the terms of a graph and turns them into an ONNX model. Only this file imports `onnx`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tinygrad_lite.export.terms import Term, topological_order

# Pinned, because onnx's defaults are its newest, which runtimes do not read yet.
OPSET, IR_VERSION = 18, 8
_SUBGRAPHS = {"Scan": ["body"], "Loop": ["body"], "If": ["then_branch", "else_branch"]}
_NOT_NODES = "Graph", "Input", "Constant", "Result"


def to_model(graph: Term, name: str) -> onnx.ModelProto:
    """The model for a "Graph" term."""
    terms = list(topological_order(graph, lambda term: term.inputs))
    stored = [term for term in terms if term.operator == "Constant"]
    if (size := sum(term.attributes["value"].nbytes for term in stored)) > onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError(f"An ONNX file holds 2 GB, but the weights take {size / 1e9:.1f} GB. Export it in parts.")
    writer = _Writer(terms)
    main = writer.graph(graph, name)
    main.initializer.extend(numpy_helper.from_array(term.attributes["value"], writer.names[term]) for term in stored)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(main, opset_imports=opsets, ir_version=IR_VERSION, producer_name="tinygrad_lite")


class _Writer:
    def __init__(self, terms: Sequence[Term]) -> None:
        self.names = _names(terms)

    def graph(self, graph: Term, name: str) -> onnx.GraphProto:
        inputs = [self._declaration(term) for term in graph.inputs if term.operator == "Input"]
        outputs = [self._declaration(term) for term in graph.inputs if term.operator == "Output"]
        return helper.make_graph(list(map(self._node, _nodes(graph))), name, inputs, outputs)

    def _declaration(self, term: Term) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.names[term], _attribute(term.dtype), term.shape)

    def _node(self, term: Term) -> onnx.NodeProto:
        name, inputs = self.names[term], [self.names[each] for each in term.inputs]
        if term.operator == "Output":
            return helper.make_node("Identity", inputs, [name])
        attributes = {key: _attribute(value) for key, value in term.attributes.items()}
        outputs = [f"{name}/{place}" for place in range(2)] if term.operator == "TopK" else [name]
        for key, graph in zip(reversed(_SUBGRAPHS.get(term.operator, ())), reversed(term.inputs), strict=False):
            attributes[key] = self.graph(graph, inputs.pop())
            count = len(attributes[key].output) - (term.operator == "Loop")  # Its body also returns the condition.
            outputs = [f"{name}/{place}" for place in range(count)]
        if message := attributes.pop("message", None):  # Runtimes report the name of a node that fails.
            name = f"{name}: {message}"
        return helper.make_node(term.operator, inputs, outputs, name, **attributes)


def _attribute(value: Any) -> Any:
    return helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value


def _names(terms: Sequence[Term]) -> dict[Term, str]:
    ends = {term.attributes.get("name") for term in terms[-1].inputs}
    names: dict[Term, str] = {}
    for number, term in enumerate(terms):
        name = term.attributes.get("name") or f"{term.operator}/{number}"
        if term.operator == "Result":
            name = f"{names[term.inputs[0]]}/{term.attributes['place']}"
        names[term] = f"{name}/weight" if term.operator == "Constant" and name in ends else name
    return names


def _nodes(graph: Term) -> list[Term]:
    """The terms that are a graph's own nodes, in order. It reads those of a lower depth from the graphs around it."""
    depth = graph.depth or 0
    inside = topological_order(graph, lambda term: [each for each in term.inputs if (each.depth or 0) >= depth])
    return [term for term in inside if term.depth == depth and term.operator not in _NOT_NODES]
