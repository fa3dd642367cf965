"""A function's graph at one point, from which its VJPs and JVPs are computed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd import engine
from tinygrad_lite.autograd.graph import Node, leaf, oldest_first
from tinygrad_lite.autograd.logits import LOST
from tinygrad_lite.autograd.modes import detecting_anomalies, differentiating, recording, set_mode
from tinygrad_lite.autograd.operands import FLOAT32, FLOAT64, PYTHON_NUMBERS, copy_as_array
from tinygrad_lite.autograd.results import Results, project
from tinygrad_lite.autograd.singularities import Masks, guarded, singular_leaves
from tinygrad_lite.autograd.tensor import Tensor, lifted, wrap
from tinygrad_lite.ops.arithmetic import cast
from tinygrad_lite.ops.primitive import Operand, Value, as_array, sum_by_key
from tinygrad_lite.state import read


class Linearization:
    """The graph of `function(argument)`, where the argument and the result are trees.

    Each leaf of the argument gets a node of its own, and gradients travel only through what was computed from those.
    That avoids perturbation confusion between nested derivatives, even when they are taken at the same Tensor.
    """

    def __init__(self, function: Callable[[Any], Any], argument: Any, has_aux: bool = False) -> None:
        leaves, self.input_structure = trees.flatten(argument)
        start = leaf()
        self.inputs = [_variable(each) for each in leaves]
        self._variables = [each._node for each in self.inputs]
        with set_mode(recording, True), set_mode(differentiating, True):
            result = function(trees.unflatten(self.input_structure, self.inputs))
        result, aux = _split_aux(result) if has_aux else (result, None)
        outputs, self.output_structure = trees.flatten(result)
        self.outputs = [_floating(each, "result") for each in outputs]
        self._roots = [each._node if isinstance(each, Tensor) else None for each in self.outputs]
        extras = [each._node for each in trees.flatten(aux)[0] if isinstance(each, Tensor)]
        self._within, self._outer = _dependents(self._variables, self._roots + extras, start)
        # Whether a parameter, or the variable of an enclosing transform, still needs a gradient from our results.
        self._connected = bool(self._outer) and recording.get()
        self._returns_tensors = self._connected or any(isinstance(each, Tensor) for each in leaves)
        self.value = trees.unflatten(self.output_structure, [self._detach_result(each) for each in self.outputs])
        self.aux = trees.map_leaves(lambda each: self._detach_result(each) if isinstance(each, Tensor) else each, aux)

    def vjp(self, cotangents: Sequence[Value]) -> list[Value]:
        """The cotangent of each input, given that of each output (None for zero)."""
        is_recorded = (self._connected and recording.get()) or any(isinstance(each, Tensor) for each in cotangents)
        seeds = sum_by_key(
            (root, lifted(cotangent) if is_recorded else cotangent)
            for root, cotangent in zip(self._roots, cotangents, strict=True)
            if root in self._within and cotangent is not None
        )
        found = engine.propagate(seeds, within=self._within, lift=self._lift if is_recorded else None)
        if is_recorded and self._connected:
            found = guarded(found, self._singular)
        gradients = [
            found[node] if node in found else np.zeros(variable.shape, variable.dtype)
            for node, variable in zip(self._variables, self.inputs, strict=True)
        ]
        return [lifted(each) if is_recorded else self._to_output(each) for each in gradients]

    def transposed(self) -> Linearization:
        """The linearization of `vjp`. Since `vjp` is linear, its own VJP is the JVP."""
        zeros = [np.zeros(each.shape, each.dtype) for each in self.outputs]
        transposed = Linearization(self.vjp, zeros)
        transposed._returns_tensors = self._returns_tensors
        return transposed

    def rounds_to_float32(self) -> bool:
        """Whether anything computed from the inputs has less than double precision."""
        return any(node.result is not None and node.result.dtype != FLOAT64 for node in self._within)

    @functools.cached_property
    def _singular(self) -> Masks:
        roots = [root for root in self._roots if root is not None and root in self._within]
        return singular_leaves(roots, self._within, self._outer)

    def _lift(self, value: Value, node: Node | None) -> Value:
        if type(value) is Results and node is not None:
            return Results({name: self._lift(each, project(node, name, each)) for name, each in value.items()})
        # Python numbers stay as they are, or they would widen float32.
        return value if type(value) in PYTHON_NUMBERS else wrap(value, node if self._connected else None)

    def _detach_result(self, value: Value) -> Value:
        """A value that the function computed, as the caller gets it."""
        if isinstance(value, Tensor):
            return value if self._connected else self._to_output(read(value))
        return self._to_output(value)

    def _to_output(self, value: Value) -> Value:
        if self._returns_tensors:
            return wrap(value)
        # A copy, because the graph still holds the array and SciPy writes to what it is given.
        return value if isinstance(value, Operand) else np.array(value, order="C")


def _floating(data: Any, role: str) -> Value:
    """A leaf of an argument or a result, with Python numbers as float64."""
    if isinstance(data, (int, float)) and not isinstance(data, bool):
        return np.array(data, FLOAT64)
    dtype = as_array(data).dtype
    if dtype.newbyteorder("=") not in (FLOAT32, FLOAT64):
        remedy = "leave it out of argnums" if role == "argument" else "return it beside the result with has_aux=True"
        raise TypeError(
            f"Only float32 and float64 have derivatives, but the function's {role} holds "
            f"{dtype if dtype.kind in 'biufc' else type(data).__name__}. Convert it to floats, or {remedy}."
        )
    return data if isinstance(data, Operand) else copy_as_array(data)


def _variable(data: Any) -> Tensor:
    """`data` under a fresh node, through which an enclosing derivative still reaches `data` itself."""
    data = _floating(data, "argument")
    if not isinstance(data, Tensor):
        # A traced Python float promotes weakly until it is cast.
        return wrap(data if isinstance(data, np.ndarray) else cast(data, dtype=data.dtype), leaf())
    value = read(data)
    is_linked = data._node is not None and recording.get()
    variable = wrap(value, Node(cast, [value], {"dtype": value.dtype}, [data._node], value) if is_linked else leaf())
    if data._logits is not None:
        _restore_logits(variable, data._logits.kind)
    return variable


def _restore_logits(probabilities: Tensor, kind: str) -> None:
    """Attach new logits, so that a loss does not normalise twice. The old ones would bypass the variable."""
    with set_mode(recording, True), set_mode(detecting_anomalies, False):
        logits = probabilities if kind == LOST else np.log(probabilities)
        if kind == "sigmoid":
            logits = logits - np.log1p(-probabilities)
    probabilities._remember_logits(kind, logits)


def _split_aux(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError("With has_aux=True the function must return a pair, (result, aux).")
    return result[0], result[1]


def _dependents(
    variables: Sequence[Node | None], roots: Sequence[Node | None], start: Node
) -> tuple[set[Any], set[Node]]:
    """The nodes on the way from the variables to the roots, and those that lead to any other that needs a gradient."""
    found, stack = set(), list(roots)
    while stack:
        node = stack.pop()
        if node is not None and node not in found:
            found.add(node)
            if node.age < start.age:  # What is older than the variables cannot depend on them.
                if node.is_freed:
                    raise RuntimeError(engine.FREED)
                stack.extend(node.parents)
    within, outer = set(variables), set[Node]()
    for node in oldest_first(found):
        if not within.isdisjoint(node.parents):
            within.add(node)
        # A newer leaf without a sink is our variable, or that of a transform that has ended within this one.
        if node.age > start.age or (node.primitive is None and node.sink) or not outer.isdisjoint(node.parents):
            outer.add(node)
    return within, outer
