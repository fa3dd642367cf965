"""Traces a model's forward pass at any batch size, with names for its inputs, outputs and weights."""

import dis
from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.modes import no_grad
from tinygrad_lite.autograd.tensor import Tensor, as_tensor, wrap
from tinygrad_lite.compiler.ir.graph import Node
from tinygrad_lite.errors import ShapeError, TraceError, user_line
from tinygrad_lite.export.recorder import ExportRecorder
from tinygrad_lite.export.terms import Term, constant
from tinygrad_lite.export.translation import translate
from tinygrad_lite.jit.arguments import describe_call
from tinygrad_lite.jit.guard import Guard
from tinygrad_lite.jit.trace import Trace, checked_trace
from tinygrad_lite.nn.module import Module, in_mode
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.state import Cell, read
from tinygrad_lite.training.objective import forward


class Example:
    """A model's inputs, as `predict` takes them: tuples and dicts hold several arrays, and a list is one."""

    def __init__(self, example: Any) -> None:
        leaves, self._structure = trees.flatten(example, lambda value: type(value) is list)
        self.names = list(_paths(self._structure, "input"))
        self._arrays = [as_tensor(leaf).numpy() for leaf in leaves]
        self._are_tensors = [isinstance(leaf, Tensor) for leaf in leaves]
        lengths = {len(array) if array.ndim else 0 for array in self._arrays}
        if len(lengths) != 1 or 0 in lengths:
            raise ShapeError(
                "Each array in the example needs the batch as its first axis, with the same number of rows and at "
                f"least one, but the shapes are {[array.shape for array in self._arrays]}."
            )
        self.batch_size = lengths.pop()
        self.branch_points: set[int] = set()  # The sizes at which the traces so far might have gone another way.

    def resized(self, size: int) -> Any:
        """The inputs with `size` rows. Only their types matter, so one row stands for all."""
        arrays = [np.broadcast_to(array[:1], (size, *array.shape[1:])) for array in self._arrays]
        leaves = [wrap(array) if wanted else array for array, wanted in zip(arrays, self._are_tensors, strict=True)]
        return trees.unflatten(self._structure, leaves)


def graph_at(model: Module, example: Example, size: int) -> Term:
    """The model in evaluation mode, as ONNX terms for a batch of `size` rows."""

    def outputs_by_name(x: Any) -> dict[str, Value]:
        leaves, structure = trees.flatten(forward(model, x))
        named = zip(_paths(structure, "output"), leaves, strict=True)
        # A new Tensor, because the logits that a softmax carries would be one more output.
        return {name: wrap(read(as_tensor(leaf))) for name, leaf in named if leaf is not None}

    with no_grad(), in_mode(model.modules(), training=False):
        call = describe_call((example.resized(size),), {})
        traced = checked_trace(outputs_by_name, call, recorder=ExportRecorder)
    if traced is None:
        raise TraceError(f"An exported model cannot assign to its input. Return the new value.\n  at {user_line()}")
    trace = _checked(traced[0])
    example.branch_points |= _branch_points(traced[1])
    names = list(trees.unflatten(trace.structure, trace.results))
    return translate(trace.graph, example.names, names, _weights(model, trace))


def _branch_points(guard: Guard) -> set[int]:
    """The integers that the model's Python code may have compared the batch size with, and those just above them."""
    found: list[Any] = []
    for code in guard.code:
        instructions = list(dis.get_instructions(code))
        if any(each.opname.startswith("POP_JUMP_IF") for each in instructions):
            found += [each.argval for each in instructions if each.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    found += [value for condition in guard.conditions for value in condition] if found else []
    found += [item for each in found if type(each) in (tuple, frozenset) for item in each]
    return {each + above for each in found if type(each) is int and each > 0 for above in (0, 1)}


def _checked(trace: Trace) -> Trace:
    if changes := [*trace.graph.updates.values(), *trace.graph.outputs[len(trace.results) :]]:
        raise TraceError(
            "The model draws random numbers or changes its state in evaluation mode, which an ONNX file cannot "
            f"repeat. Do that only if self.training, or pass the values as an input.\n  at {changes[0].line}"
        )
    if not trace.results:
        raise TraceError("The model returns no arrays, so there is nothing to export. Does forward lack a return?")
    return trace


def _weights(model: Module, trace: Trace) -> dict[Node, Term]:
    """A tied weight goes by its first name, and a Tensor from outside the model by none."""
    names: dict[Cell, str] = {tensor: name for name, tensor in reversed(model.named_tensors())}
    inputs = trace.graph.inputs
    return {inputs[slot]: constant(np.asarray(read(cell)), names.get(cell)) for cell, slot in trace.read.items()}


def _paths(structure: trees.Structure, name: str) -> Iterator[str]:
    """A dotted name for each leaf."""
    if structure is None:
        yield name
        return
    kind, keys, subtrees = structure
    labels = getattr(kind, "_fields", keys)
    for index, subtree in enumerate(subtrees):
        yield from _paths(subtree, f"{name}.{labels[index] if labels else index}")
