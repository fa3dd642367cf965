"""Recurrent layers. Sequences are `(batch, steps, features)`."""

import math
from typing import Any, ClassVar

import numpy as np

from tinygrad_lite import random
from tinygrad_lite.autograd.control.scan import scan
from tinygrad_lite.autograd.discarding import is_known_finite
from tinygrad_lite.autograd.tensor import Tensor, as_tensor
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.nn.layers import Dropout
from tinygrad_lite.nn.module import Module, Parameter
from tinygrad_lite.ops.activations import relu, sigmoid_p
from tinygrad_lite.ops.lstm import lstm_scan, lstm_step
from tinygrad_lite.ops.primitive import Shape, Value
from tinygrad_lite.ops.products import affine

# The hidden state, and in an LSTM the cell state after it.
type State = tuple[Any, ...]


def check_batch_first(batch_first: bool) -> None:
    """PyTorch's argument is accepted, but only with the value that holds here."""
    if not batch_first:
        raise ValueError("Sequences are always batch-first. Pass x.swapaxes(0, 1) instead of batch_first=False.")


class _Recurrent(Module):
    """The base of the recurrent layers: it handles layers, directions and states, and a subclass supplies the cell."""

    gates: ClassVar[int]
    merges_biases: ClassVar[bool] = True
    proj_size = 0

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        check_batch_first(batch_first)
        if min(input_size, hidden_size, num_layers) < 1:
            raise ValueError(f"Sizes must be positive, but got {input_size}, {hidden_size} and {num_layers} layers.")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bidirectional, self.dropout = bidirectional, Dropout(dropout)
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._init_parameters(
                    suffix, self._state_sizes()[0] * (1 + bidirectional) if layer else input_size, bias
                )

    def forward(self, x: Value, hx: Any = None) -> tuple[Any, Any]:
        """The last layer's outputs, and each layer's and direction's final state, which is how `hx` is given too."""
        x = as_tensor(x, vars(self)["weight_ih_l0"].dtype)
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size or x.shape[-2] == 0:
            raise ShapeError(f"the input must be (batch, steps, {self.input_size}) with steps > 0, not {x.shape}.")
        starts = zip(*self._initial_state(hx, x.shape[:-2], x.dtype), strict=True)
        x, finals = np.moveaxis(x, -2, 0), []
        for layer in range(self.num_layers):
            # Masks are drawn with the batch first, so that a row gets the same one in a shard of the batch.
            x = self.dropout(x.swapaxes(0, -2)).swapaxes(0, -2) if layer else x
            runs = [self._run_direction(suffix, x, next(starts)) for suffix in self._suffixes(layer)]
            finals += [final for final, _ in runs]
            x = np.concatenate([outputs for _, outputs in runs], -1) if self.bidirectional else runs[0][1]
        state = tuple([np.stack(each) for each in zip(*finals, strict=True)])
        return np.moveaxis(x, 0, -2), state if len(state) > 1 else state[0]

    def _step(self, input_gates: Any, state: State, weight: Tensor, bias: Tensor | None) -> State:
        raise NotImplementedError

    def _state_sizes(self) -> Shape:
        return (self.hidden_size,)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"l{layer}", f"l{layer}_reverse"][: 1 + self.bidirectional]

    def _init_parameters(self, suffix: str, inputs: int, bias: bool) -> None:
        rows, bound = self.gates * self.hidden_size, 1 / math.sqrt(self.hidden_size)
        shapes: dict[str, Shape] = {"weight_ih": (rows, inputs), "weight_hh": (rows, self._state_sizes()[0])}
        if bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if self.proj_size:
            shapes["weight_hr"] = self.proj_size, self.hidden_size
        for name, shape in shapes.items():
            # Drawn transposed, so that weights are column-major as in Dense.
            setattr(self, f"{name}_{suffix}", Parameter(random.uniform(-bound, bound, shape[::-1]).T))

    def _initial_state(self, given: Any, batch: Shape, dtype: np.dtype[Any]) -> list[Tensor]:
        shapes = [(self.num_layers * (1 + self.bidirectional), *batch, size) for size in self._state_sizes()]
        if given is None:
            return [as_tensor(np.broadcast_to(np.zeros((), dtype), shape)) for shape in shapes]
        parts = [as_tensor(each, dtype) for each in (given if isinstance(given, (tuple, list)) else [given])]
        if (found := [part.shape for part in parts]) != shapes:
            wanted = f"a pair (h, c) of shapes {shapes}" if len(shapes) > 1 else f"one array of shape {shapes[0]}"
            raise ShapeError(f"the initial state must be {wanted}, with the layers before the batch, not {found}.")
        return parts

    def _run_direction(self, suffix: str, x: Any, start: State) -> tuple[State, Any]:
        weight_ih, weight_hh = getattr(self, f"weight_ih_{suffix}"), getattr(self, f"weight_hh_{suffix}")
        biases = {name: getattr(self, f"bias_{name}_{suffix}", None) for name in ("ih", "hh")}

        if biases["hh"] is not None and self.merges_biases:  # Add the two biases once, outside the loop.
            biases = {"ih": biases["ih"] + biases["hh"], "hh": None}

        # The inputs of all steps are known beforehand, so their projection is one large matmul.
        return self._scan(suffix, affine(x, weight_ih, biases["ih"]), start, weight_hh, biases["hh"])

    def _scan(self, suffix: str, inputs: Any, start: State, weight: Tensor, bias: Tensor | None) -> tuple[State, Any]:
        def step(state: State, input_gates: Any) -> tuple[State, Any]:
            state = self._step(input_gates, state, weight, bias)
            if self.proj_size:
                state = state[0] @ getattr(self, f"weight_hr_{suffix}").T, *state[1:]
            return state, state[0]

        return scan(step, start, inputs, reverse=suffix.endswith("reverse"))

    def _split_gates(self, values: Any) -> list[Any]:
        size = self.hidden_size
        return [values[..., gate * size : (gate + 1) * size] for gate in range(self.gates)]

    def _describe(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}"


class RNN(_Recurrent):
    """h ← tanh(Wx + b + Uh + c), or with `nonlinearity="relu"`. The other arguments are those of `LSTM`."""

    gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}.")
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        self.nonlinearity = nonlinearity

    def _step(self, input_gates: Any, state: State, weight: Tensor, bias: Tensor | None) -> State:
        return ((np.tanh if self.nonlinearity == "tanh" else relu)(affine(state[0], weight, input_gates)),)


class GRU(_Recurrent):
    """A gated recurrent unit, with its gates in the order reset, update, new. The arguments are those of `LSTM`."""

    gates, merges_biases = 3, False

    def _step(self, input_gates: Any, state: State, weight: Tensor, bias: Tensor | None) -> State:
        inputs, hidden = self._split_gates(input_gates), self._split_gates(affine(state[0], weight, bias))
        reset, update = sigmoid_p(inputs[0] + hidden[0]), sigmoid_p(inputs[1] + hidden[1])
        new = np.tanh(inputs[2] + reset * hidden[2])
        return (new + update * (state[0] - new),)


class LSTM(_Recurrent):
    """Long short-term memory, with its gates in the order input, forget, cell, output.

    `dropout` acts between layers. States are `(num_layers · directions, batch, hidden_size)`. With `proj_size`, one
    more matrix narrows the hidden state, and so the outputs, to that size.

    >>> outputs, (hidden, cell) = LSTM(3, 8, bidirectional=True)(np.ones((2, 5, 3)))
    >>> outputs.shape, hidden.shape
    ((2, 5, 16), (2, 2, 8))
    """

    gates = 4

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        if proj_size and not 0 < proj_size < hidden_size:
            raise ValueError(f"proj_size must be less than hidden_size, {hidden_size}, or 0 for none, not {proj_size}.")
        self.proj_size = proj_size
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)

    def _state_sizes(self) -> Shape:
        return self.proj_size or self.hidden_size, self.hidden_size

    def _step(self, input_gates: Any, state: State, weight: Tensor, bias: Tensor | None) -> State:
        return lstm_step(affine(state[0], weight, input_gates), state[1])

    def _scan(self, suffix: str, inputs: Any, start: State, weight: Tensor, bias: Tensor | None) -> tuple[State, Any]:
        # A trace needs a loop that the compiler sees, and a NaN needs the masks in `autograd.discarding`.
        if self.proj_size or inputs.ndim != 3 or not all(map(is_known_finite, (inputs, *start, weight))):
            return super()._scan(suffix, inputs, start, weight, bias)
        return lstm_scan(inputs, start[0], start[1], weight, reverse=suffix.endswith("reverse"))
