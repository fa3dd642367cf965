"""A fused LSTM cell. Its backward pass is one VJP; composed from ops, it would be thirteen."""

import numpy as np

from tinygrad_lite.ops.activations import sigmoid_p
from tinygrad_lite.ops.chain_rule import chain
from tinygrad_lite.ops.primitive import ByPosition, Primitive, Value
from tinygrad_lite.ops.shapes import concatenate_p

GATES = INPUT, FORGET, CANDIDATE, OUTPUT = range(4)
CELL, HIDDEN = 4, 5


def lstm_step(x: Value, cell: Value) -> tuple[Value, Value]:
    """The next hidden state and cell state. The last axis of `x` holds the pre-activations of the four gates."""
    results = lstm_cell(x, cell)
    return results[HIDDEN], results[CELL]


def _lstm_cell(x: Value, cell: Value) -> tuple[Value, ...]:
    size = x.shape[-1] // 4
    gates = [(np.tanh if n == CANDIDATE else sigmoid_p)(x[..., n * size : (n + 1) * size]) for n in GATES]
    cell = gates[FORGET] * cell + gates[INPUT] * gates[CANDIDATE]
    return *gates, cell, gates[OUTPUT] * np.tanh(cell)


def _lstm_cell_vjp(g: ByPosition, y: ByPosition, x: Value, cell: Value) -> list[Value]:
    def slope(n: int) -> Value:
        return 1 - y[n] * y[n] if n == CANDIDATE else y[n] * (1 - y[n])

    g_hidden = g[HIDDEN] if HIDDEN in g else np.zeros_like(y[HIDDEN])
    g_output = chain(g_hidden, y[HIDDEN] * (1 - y[OUTPUT]))
    g_cell = chain(g_hidden, y[OUTPUT] - y[HIDDEN] * np.tanh(y[CELL]))
    g_cell = g[CELL] + g_cell if CELL in g else g_cell
    slopes = slope(INPUT) * y[CANDIDATE], slope(FORGET) * cell, slope(CANDIDATE) * y[INPUT]
    g_x = [*[chain(g_cell, each) for each in slopes], g_output]
    g_x = [each + chain(g[n], slope(n)) if n in g else each for n, each in enumerate(g_x)]
    return [concatenate_p(*g_x, axis=x.ndim - 1), chain(g_cell, y[FORGET])]


# The gates are results so that the VJP need not compute them again. They get cotangents only in higher derivatives.
lstm_cell = Primitive("lstm_cell", _lstm_cell, joint_vjp=_lstm_cell_vjp, multiple_results=True, definition=_lstm_cell)
