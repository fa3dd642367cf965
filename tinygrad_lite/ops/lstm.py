"""A step of a long short-term memory. Its gradient passes through two nodes; composed, it would pass through thirteen.

The last axis of `x` holds the inputs of four gates side by side. Gradients go straight to it. The gates come along only
so that they are computed once, and their own derivative serves higher orders.
"""

from collections.abc import Sequence

import numpy as np

from tinygrad_lite.ops.activations import sigmoid_p
from tinygrad_lite.ops.chain_rule import chain
from tinygrad_lite.ops.primitive import DeferredGradient, Primitive, Shape, Value, sum_by_key
from tinygrad_lite.ops.shapes import concatenate_p

GATES = WRITE, FORGET, NEW, OUTPUT = range(4)


def lstm_step(x: Value, cell: Value) -> tuple[Value, Value]:
    """The next hidden state and cell state."""
    write, forget, new, output = [gate(x, number=number) for number in GATES]
    cell = lstm_cell_state(x, write, forget, new, cell)
    return lstm_hidden_state(x, output, cell), cell


def _gate(x: Value, number: int) -> Value:
    size = x.shape[-1] // 4
    return (np.tanh if number == NEW else sigmoid_p)(x[..., number * size : (number + 1) * size])


def _remember(x: Value, write: Value, forget: Value, new: Value, cell: Value) -> Value:
    return forget * cell + write * new


def _recall(x: Value, output: Value, cell: Value) -> Value:
    return output * np.tanh(cell)


def _slope(y: Value, number: int) -> Value:
    return 1 - y * y if number == NEW else y * (1 - y)


def _through_gate(g: Value, y: Value, x: Value, number: int) -> Value:
    return DeferredGradient(_assemble, [chain(g, _slope(y, number))], [number])


def _through_remember(
    g: Value, y: Value, x: Value, write: Value, forget: Value, new: Value, cell: Value
) -> list[Value]:
    slopes = _slope(write, WRITE) * new, _slope(forget, FORGET) * cell, _slope(new, NEW) * write
    by_inputs = DeferredGradient(_assemble, [chain(g, slope) for slope in slopes], [WRITE, FORGET, NEW])
    return [by_inputs, None, None, None, chain(g, forget)]


def _through_recall(g: Value, y: Value, x: Value, output: Value, cell: Value) -> list[Value]:
    return [
        DeferredGradient(_assemble, [chain(g, y * (1 - output))], [OUTPUT]),
        None,
        chain(g, output - y * np.tanh(cell)),
    ]


def _assemble(parts: Sequence[DeferredGradient], shape: Shape) -> Value:
    shares = sum_by_key([pair for part in parts for pair in zip(part.location, part.value, strict=True)])
    return concatenate_p(
        *[shares[n] if n in shares else np.zeros_like(parts[-1].value[-1]) for n in GATES], axis=len(shape) - 1
    )


gate = Primitive("gate", _gate, _through_gate, definition=_gate)
lstm_cell_state = Primitive("lstm_cell_state", _remember, joint_derivative=_through_remember, definition=_remember)
lstm_hidden_state = Primitive("lstm_hidden_state", _recall, joint_derivative=_through_recall, definition=_recall)
