"""A fused LSTM cell. Its backward pass has two nodes; composed from ops, it would have thirteen.

The last axis of `x` holds the pre-activations of the four gates, and the VJPs send cotangents straight to it. The gates
are operands only so that they are computed once; their own VJP serves higher-order derivatives.
"""

from collections.abc import Sequence

import numpy as np

from tinygrad_lite.ops.activations import sigmoid_p
from tinygrad_lite.ops.chain_rule import chain
from tinygrad_lite.ops.primitive import DeferredGradient, Primitive, Shape, Value, sum_by_key
from tinygrad_lite.ops.shapes import concatenate_p

GATES = INPUT, FORGET, CANDIDATE, OUTPUT = range(4)


def lstm_step(x: Value, cell: Value) -> tuple[Value, Value]:
    """The next hidden state and cell state."""
    input_gate, forget, candidate, output = [gate(x, number=number) for number in GATES]
    cell = lstm_cell_state(x, input_gate, forget, candidate, cell)
    return lstm_hidden_state(x, output, cell), cell


def _gate(x: Value, number: int) -> Value:
    size = x.shape[-1] // 4
    return (np.tanh if number == CANDIDATE else sigmoid_p)(x[..., number * size : (number + 1) * size])


def _cell_state(x: Value, input_gate: Value, forget: Value, candidate: Value, cell: Value) -> Value:
    return forget * cell + input_gate * candidate


def _hidden_state(x: Value, output: Value, cell: Value) -> Value:
    return output * np.tanh(cell)


def _gate_derivative(y: Value, number: int) -> Value:
    return 1 - y * y if number == CANDIDATE else y * (1 - y)


def _gate_vjp(g: Value, y: Value, x: Value, number: int) -> Value:
    return DeferredGradient(_assemble, [chain(g, _gate_derivative(y, number))], [number])


def _cell_state_vjp(
    g: Value, y: Value, x: Value, input_gate: Value, forget: Value, candidate: Value, cell: Value
) -> list[Value]:
    slopes = (
        _gate_derivative(input_gate, INPUT) * candidate,
        _gate_derivative(forget, FORGET) * cell,
        _gate_derivative(candidate, CANDIDATE) * input_gate,
    )
    g_x = DeferredGradient(_assemble, [chain(g, slope) for slope in slopes], [INPUT, FORGET, CANDIDATE])
    return [g_x, None, None, None, chain(g, forget)]


def _hidden_state_vjp(g: Value, y: Value, x: Value, output: Value, cell: Value) -> list[Value]:
    return [
        DeferredGradient(_assemble, [chain(g, y * (1 - output))], [OUTPUT]),
        None,
        chain(g, output - y * np.tanh(cell)),
    ]


def _assemble(parts: Sequence[DeferredGradient], shape: Shape) -> Value:
    cotangents = sum_by_key([pair for part in parts for pair in zip(part.location, part.value, strict=True)])
    return concatenate_p(
        *[cotangents[n] if n in cotangents else np.zeros_like(parts[-1].value[-1]) for n in GATES], axis=len(shape) - 1
    )


gate = Primitive("gate", _gate, _gate_vjp, definition=_gate)
lstm_cell_state = Primitive("lstm_cell_state", _cell_state, joint_vjp=_cell_state_vjp, definition=_cell_state)
lstm_hidden_state = Primitive("lstm_hidden_state", _hidden_state, joint_vjp=_hidden_state_vjp, definition=_hidden_state)
