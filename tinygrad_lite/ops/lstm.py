"""A fused LSTM cell. Its backward pass is one VJP; composed from ops, it would be thirteen."""

from collections.abc import Iterable, Iterator

import numpy as np

from tinygrad_lite.ops.activations import sigmoid_p
from tinygrad_lite.ops.chain_rule import chain
from tinygrad_lite.ops.primitive import ByPosition, Primitive, Value, sum_by_key
from tinygrad_lite.ops.products import affine_p, matmul_p
from tinygrad_lite.ops.shapes import concatenate_p

GATES = INPUT, FORGET, CANDIDATE, OUTPUT = range(4)
RESULTS = *_, CELL, HIDDEN = range(6)


def lstm_step(x: Value, cell: Value) -> tuple[Value, Value]:
    """The next hidden state and cell state. The last axis of `x` holds the pre-activations of the four gates."""
    results = lstm_cell(x, cell)
    return results[HIDDEN], results[CELL]


def _lstm_cell(x: Value, cell: Value) -> tuple[Value, ...]:
    size = x.shape[-1] // 4
    gates = [(np.tanh if n == CANDIDATE else sigmoid_p)(x[..., n * size : (n + 1) * size]) for n in GATES]
    cell = gates[FORGET] * cell + gates[INPUT] * gates[CANDIDATE]
    return *gates, cell, gates[OUTPUT] * np.tanh(cell)


def _slope(y: ByPosition, gate: int) -> Value:
    return 1 - y[gate] * y[gate] if gate == CANDIDATE else y[gate] * (1 - y[gate])


def _partials(y: ByPosition, cell: Value) -> Iterator[Value]:
    """The derivatives of the new hidden state and cell state, in the order in which `_step_vjp` needs them."""
    yield y[HIDDEN] * (1 - y[OUTPUT])
    yield y[OUTPUT] - y[HIDDEN] * np.tanh(y[CELL])
    yield from (_slope(y, INPUT) * y[CANDIDATE], _slope(y, FORGET) * cell, _slope(y, CANDIDATE) * y[INPUT])
    yield y[FORGET]


def _step_vjp(g: ByPosition, y: ByPosition, partials: Iterable[Value]) -> list[Value]:
    by_output, by_new_cell, *by_gates, by_cell = partials
    g_hidden = g[HIDDEN] if HIDDEN in g else np.zeros_like(by_output)
    g_output, g_cell = chain(g_hidden, by_output), chain(g_hidden, by_new_cell)
    g_cell = g[CELL] + g_cell if CELL in g else g_cell
    g_x = [*[chain(g_cell, each) for each in by_gates], g_output]
    g_x = [each + chain(g[n], _slope(y, n)) if n in g else each for n, each in enumerate(g_x)]
    return [concatenate_p(*g_x, axis=g_cell.ndim - 1), chain(g_cell, by_cell)]


# The gates are results so that the VJP need not compute them again. They get cotangents only in higher derivatives.
lstm_cell = Primitive(
    "lstm_cell",
    _lstm_cell,
    joint_vjp=lambda g, y, x, cell: _step_vjp(g, y, _partials(y, cell)),
    multiple_results=True,
    definition=_lstm_cell,
)


def lstm_scan(
    inputs: Value, hidden: Value, cell: Value, weight: Value, reverse: bool
) -> tuple[tuple[Value, Value], Value]:
    """`scan` of `lstm_step(hidden @ weight.T + x, cell)` over `inputs`, for eager code, with a batch axis."""
    results, last = _lstm_scan_p(inputs, hidden, cell, weight, reverse=reverse), 0 if reverse else -1
    return (results[HIDDEN][last], results[CELL][last]), results[HIDDEN]


def _lstm_scan(inputs: Value, hidden: Value, cell: Value, weight: Value, reverse: bool) -> tuple[Value, ...]:
    stacks = tuple([np.empty((len(inputs), *cell.shape), np.result_type(inputs, cell, weight)) for _ in RESULTS])
    for t in range(len(inputs))[:: -1 if reverse else 1]:
        *_, cell, hidden = results = _lstm_cell(affine_p(hidden, weight, inputs[t]), cell)
        for stack, result in zip(stacks, results, strict=True):
            stack[t] = result
    return stacks


def _lstm_scan_vjp(
    g: ByPosition, y: ByPosition, inputs: Value, hidden: Value, cell: Value, weight: Value, reverse: bool
) -> list[Value]:
    def before(first: Value, after: Value) -> Value:
        """A state before each step."""
        return np.concatenate([after[1:], first[None]] if reverse else [first[None], after[:-1]])

    partials = list(_partials(y, before(cell, y[CELL])))  # They need no cotangent, so all steps get theirs at once.
    carried: ByPosition = {}
    g_steps = {}
    for t in range(len(inputs))[:: 1 if reverse else -1]:
        g_step = sum_by_key([*carried.items(), *[(n, each[t]) for n, each in g.items()]])
        g_steps[t], g_cell = _step_vjp(g_step, {n: y[n][t] for n in g}, [each[t] for each in partials])
        carried = {HIDDEN: matmul_p(g_steps[t], weight), CELL: g_cell}
    g_inputs = np.stack([g_steps[t] for t in range(len(inputs))])
    g_weight = np.tensordot(before(hidden, y[HIDDEN]), g_inputs, ((0, 1), (0, 1))).T
    return [g_inputs, carried[HIDDEN], carried[CELL], g_weight]


# One node in place of several for each step, whose bookkeeping takes a quarter of the time at the usual sizes.
_lstm_scan_p = Primitive("lstm", _lstm_scan, joint_vjp=_lstm_scan_vjp, multiple_results=True, listed=False)
