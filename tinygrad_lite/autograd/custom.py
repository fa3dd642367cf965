"""`custom_gradient`: functions with a user-defined VJP, which may call any code."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.modes import recording
from tinygrad_lite.autograd.operands import FLOAT32, copy_as_array
from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops.primitive import ArrayType, Operand, Primitive, Value
from tinygrad_lite.state import active_tracer

type Backward = Callable[[Any], Any]

_OPERAND = object()  # Marks the place of an array among the other arguments.


def custom_gradient(function: Callable[..., tuple[Any, Backward]]) -> Callable[..., Any]:
    """Make a differentiable operation of a function that takes NumPy arrays and returns `(value, backward)`.

    `backward(g)` returns the gradient, or a tuple with one for each positional input (None where none is needed).
    Both work on copies. There are no higher derivatives. Under `tl.jit` the function is called again to get
    `backward`, so it must depend on its arguments alone.

    >>> @custom_gradient
    ... def cube(x):
    ...     return x**3, lambda g: 3 * x**2 * g
    >>> x = Tensor(2.0, requires_grad=True)
    >>> cube(x).backward()
    >>> x.grad
    Tensor(12.)
    """
    name = getattr(function, "__name__", type(function).__name__)
    label = f"custom {name}"
    gradient = Primitive(
        f"{label} backward",
        _backward,
        joint_vjp=_no_higher_derivative,
        multiple_results=True,
        shape_rule=_backward_types,
        listed=False,
    )
    primitive = Primitive(label, _forward, joint_vjp=functools.partial(_vjp, gradient), listed=False)

    @functools.wraps(function)
    def operation(*inputs: Any, **options: Any) -> Any:
        leaves, structure = trees.flatten((inputs, options))
        operands = [each for each in leaves if _is_array(each)]
        constants = tuple([_OPERAND if _is_array(each) else each for each in leaves])
        wanted = _differentiable_inputs(name, inputs, options)
        call = _Call(function, name, len(inputs), structure, constants, wanted, _is_float32(operands))
        return primitive(*operands, call=call, residuals=_Residuals() if active_tracer.get() is None else None)

    return operation


class _Residuals:
    """Holds the `backward` closure of an eager call until the backward pass."""

    backward: Backward


class _Call(NamedTuple):
    """All of a call but its arrays. `wanted` has the input and the operand number of each gradient that is needed."""

    function: Callable[..., Any]
    name: str
    input_count: int
    structure: trees.Structure
    constants: tuple[Any, ...]
    wanted: tuple[tuple[int, int], ...]
    is_float32: bool

    def run(self, arrays: Sequence[Value]) -> tuple[Any, Backward]:
        """Call the function on copies of the arrays."""
        copies = map(np.array, arrays)
        leaves = [next(copies) if each is _OPERAND else each for each in self.constants]
        inputs, options = trees.unflatten(self.structure, leaves)
        result = self.function(*inputs, **options)
        if not isinstance(result, tuple) or len(result) != 2 or not callable(result[1]):
            raise TypeError(f"{self.name} has a custom gradient, so it must return a pair, (value, backward).")
        if isinstance(result[0], (tuple, dict)):
            raise TypeError(f"{self.name} must return one array as its value. Stack or concatenate several.")
        return result


def _forward(*arrays: Value, call: _Call, residuals: _Residuals | None) -> Value:
    value, backward = call.run(arrays)
    if residuals is not None:
        residuals.backward = backward
    value = _to_array(value)
    if value.dtype.kind != "f" and call.wanted:
        raise TypeError(f"{call.name} returned {value.dtype}, which can have no gradient. Return floats.")
    return value.astype(FLOAT32, copy=False) if call.is_float32 and value.dtype.kind == "f" else value


def _backward(g: Value, y: Value, *arrays: Value, call: _Call, residuals: _Residuals | None) -> tuple[Value, ...]:
    """The wanted gradients."""
    gradients, count = (residuals or _recompute_residuals(y, arrays, call)).backward(np.array(g)), call.input_count
    if not isinstance(gradients, tuple) and not (isinstance(gradients, list) and count > 1):
        gradients = (gradients,)
    if len(gradients) != count:
        raise TypeError(
            f"The backward of {call.name} returned {len(gradients)} gradient(s) for {count} input(s). "
            "Return a tuple with one for each, with None for those that need none."
        )
    return tuple([_checked_gradient(gradients[i], arrays[number], call.name, i) for i, number in call.wanted])


def _backward_types(g: Value, y: Value, *arrays: Value, call: _Call, residuals: _Residuals | None) -> list[ArrayType]:
    return [(arrays[number].shape, arrays[number].dtype) for _, number in call.wanted]


def _recompute_residuals(y: Value, arrays: Sequence[Value], call: _Call) -> _Residuals:
    """Compiled code passes only arrays from forward to backward, so the closure has to be made again."""
    residuals = _Residuals()
    if not np.allclose(_forward(*arrays, call=call, residuals=residuals), y, atol=0, equal_nan=True):
        raise RuntimeError(f"{call.name} gave two values for one input. Pass its random numbers in as an argument.")
    return residuals


def _checked_gradient(gradient: Any, array: Value, name: str, index: int) -> Value:
    if gradient is None:
        raise TypeError(
            f"The backward of {name} returned None for input {index}, which requires a gradient. "
            "Return zeros if that is its gradient, or detach() the input."
        )
    gradient = _to_array(gradient).astype(array.dtype, copy=False)
    if gradient.shape != array.shape:
        raise ShapeError(
            f"The backward of {name} returned shape {gradient.shape} for input {index}, which has shape {array.shape}."
        )
    return gradient


def _to_array(data: Any) -> Value:
    """A result as an array of our own. A Tensor from the function's closure refuses, rather than lose its gradient."""
    return copy_as_array(np.asarray(data) if isinstance(data, Tensor) else data)


def _vjp(
    gradient: Primitive, g: Value, y: Value, *operands: Value, call: _Call, residuals: _Residuals | None
) -> list[Value]:
    numbers = [number for _, number in call.wanted]
    cotangents = dict(zip(numbers, gradient(g, y, *operands, call=call, residuals=residuals), strict=True))
    return [cotangents.get(number) for number in range(len(operands))]


def _no_higher_derivative(*values: Value, call: _Call, residuals: _Residuals | None) -> NoReturn:
    raise NotImplementedError(
        f"{call.name} has a custom gradient, which gives first derivatives in reverse mode only. "
        "For higher derivatives or jvp, write it with NumPy functions that Tensors support."
    )


def _differentiable_inputs(name: str, inputs: Sequence[Any], options: dict[str, Any]) -> tuple[tuple[int, int], ...]:
    nested = trees.flatten(([each for each in inputs if not isinstance(each, Tensor)], options))[0]
    if any(map(_has_graph, nested)):
        raise TypeError(
            f"{name} got a Tensor that requires a gradient by keyword or inside a container, where backward "
            "cannot return one for it. Pass it as a positional argument, or detach() it."
        )
    numbers = itertools.accumulate([sum(map(_is_array, trees.flatten(each)[0])) for each in inputs], initial=0)
    return tuple([pair for pair, each in zip(enumerate(numbers), inputs, strict=False) if _has_graph(each)])


def _has_graph(value: Any) -> bool:
    return isinstance(value, Tensor) and value._node is not None and recording.get()


def _is_array(value: Any) -> bool:
    return isinstance(value, Operand) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def _is_float32(operands: Sequence[Value]) -> bool:
    """Whether any other operation would give float32. SciPy's functions often widen it."""
    deciding = [each for each in operands if each.ndim or isinstance(each, Tensor) or each.dtype == FLOAT32]
    return {each.dtype for each in deciding if each.dtype.kind == "f"} == {FLOAT32}
