"""Fully connected layers, `Sequential` and `MLP`."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_lite.autograd.tensor import as_tensor
from tinygrad_lite.errors import ShapeError, positive_sizes
from tinygrad_lite.nn import init
from tinygrad_lite.nn.module import Module, Parameter
from tinygrad_lite.ops import activations
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.ops.products import affine

type Activation = str | Callable[[Any], Any] | None

_RECTIFIERS = {name: getattr(activations, name) for name in ("relu", "leaky_relu", "elu", "gelu", "silu", "softplus")}
_OTHERS = {name: getattr(activations, name) for name in ("linear", "sigmoid", "softmax", "log_softmax")}
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {**_RECTIFIERS, **_OTHERS, "tanh": np.tanh}


class Dense(Module):
    """`activation(x @ weight.T + bias)`, over the last axis of `x`. The weight has shape `(out, in)`.

    `activation` is a function or its name. By default the weights get He initialization before a rectifier and Glorot
    initialization otherwise, and the bias is zero.

    >>> Dense(3, 2, activation="relu")(np.ones((5, 3))).shape
    (5, 2)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: Activation = None,
        bias: bool = True,
        *,
        initializer: init.Initializer | None = None,
    ) -> None:
        self.in_features, self.out_features = positive_sizes("Dense", in_features, out_features)
        self.activation = resolve_activation(activation)
        if initializer is None:
            initializer = init.he_uniform if self.activation in _RECTIFIERS.values() else init.glorot_uniform
        # Column-major, so that `weight.T` is contiguous, which is the faster layout for the matmul.
        self.weight = Parameter(np.zeros((out_features, in_features), np.float32, order="F"))
        self.weight.assign(initializer(self.weight.shape))
        self.bias = Parameter(init.zeros((out_features,))) if bias else None

    def forward(self, x: Value) -> Any:
        x = as_tensor(x, self.weight.dtype)
        if x.shape[-1:] != self.weight.shape[1:]:
            remedy = " For a single feature, add an axis with x[..., None]." if self.in_features == 1 else ""
            raise ShapeError(
                f"matmul with a weight of shape {self.weight.shape} needs {self.weight.shape[1]} features "
                f"on the last axis, but the input has shape {x.shape}.{remedy}"
            )
        return self.activation(affine(x, self.weight, self.bias))

    def _describe(self) -> str:
        return f"{self.in_features}, {self.out_features}, activation={_name(self.activation)!r}"


class Sequential(Module):
    """Modules and plain functions, applied one after another. It can be indexed, sliced and iterated."""

    def __init__(self, *steps: Callable[[Any], Any]) -> None:
        self.steps = list(steps)
        for step in steps:
            if not callable(step) or isinstance(step, type):
                raise TypeError(
                    f"Steps are Modules or functions, as in Sequential(Dense(2, 3), tl.relu), not {step!r}."
                )

    def forward(self, x: Any) -> Any:
        for step in self.steps:
            try:
                x = step(x)
            except (TypeError, ValueError) as error:
                if isinstance(x, tuple):
                    error.add_note(
                        f"{_name(step)} was given a tuple, such as a recurrent layer's outputs and state. "
                        "Put a step before it that picks one part: lambda result: result[0]."
                    )
                raise
        return x

    def append(self, step: Callable[[Any], Any]) -> None:
        """Add a step at the end."""
        self.steps.append(step)

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.steps[index]) if isinstance(index, slice) else self.steps[index]

    def __setitem__(self, index: int, step: Callable[[Any], Any]) -> None:
        self.steps[index] = step

    def __iter__(self) -> Iterator[Any]:
        return iter(self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def _attributes(self) -> Mapping[str, Any]:
        # Steps go by their bare numbers, as in PyTorch: "0.weight".
        others = {name: value for name, value in vars(self).items() if name != "steps"}
        return {str(number): step for number, step in enumerate(self.steps)} | others

    def _describe(self) -> str:
        return ", ".join(f"{at}: {_name(step)}" for at, step in enumerate(self.steps) if not isinstance(step, Module))


class MLP(Sequential):
    """A multilayer perceptron: Dense layers between the given `sizes`, from input to output.

    >>> len(MLP([64, 128, 10]))
    2
    """

    def __init__(self, sizes: Sequence[int], activation: Activation = "relu", output_activation: Activation = None):
        if len(sizes) < 2:
            raise ValueError(f"MLP needs at least an input size and an output size, but got {list(sizes)}.")
        hidden = [Dense(inputs, outputs, activation) for inputs, outputs in itertools.pairwise(sizes[:-1])]
        super().__init__(*hidden, Dense(sizes[-2], sizes[-1], output_activation))


def _name(function: Callable[[Any], Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def resolve_activation(activation: Activation) -> Callable[[Any], Any]:
    """The function that an `activation` argument stands for."""
    if isinstance(activation, type):
        raise TypeError(f"An activation is a name, a function or a Module, not the class {activation.__name__}.")
    if callable(activation):
        return activation
    name = "linear" if activation is None else str(activation).lower()
    if name not in ACTIVATIONS:
        raise ValueError(f"Unknown activation {activation!r}. Pass a function or one of: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]
