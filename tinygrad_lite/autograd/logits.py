"""Propagates the logits that are attached to the results of `softmax` and `sigmoid`.

They pass through ops that only move data. After arithmetic among such results and constants they are `LOST`, which
tells a loss that it may have been given probabilities. They are dropped once any other Tensor, such as a weight, is an
operand.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_lite.ops import arithmetic, exponentials, indexing, products, reductions, shapes
from tinygrad_lite.ops.activations import softplus
from tinygrad_lite.ops.chain_rule import chain, chain_over, chain_p
from tinygrad_lite.ops.primitive import Primitive, Value

LOST = "lost"
_DATA_MOVEMENT = {arithmetic.cast, indexing.gather, shapes.concatenate_p}
_ARITHMETIC = {
    *(arithmetic.add, arithmetic.subtract, arithmetic.multiply, arithmetic.divide, chain_p, products.matmul_p),
    *(arithmetic.power, arithmetic.square, arithmetic.sqrt, arithmetic.absolute, indexing.slice_scatter),
    *(arithmetic.maximum, arithmetic.minimum, arithmetic.select, arithmetic.discard),
    *(reductions.sum_p, reductions.mean_p, reductions.max_p, reductions.min_p),
}
_BASES = {exponentials.log: math.e, exponentials.log2: 2, exponentials.log10: 10}


def propagate(primitive: Primitive, operands: Sequence[Value], options: dict[str, Any], result: Value) -> Value:
    """The `result` of an op of which some operands carry logits, with its own logits attached."""
    if primitive in _BASES and operands[0]._logits.kind != LOST:
        exact = _logarithm(operands[0])
        return exact if primitive is exponentials.log else exact / math.log(_BASES[primitive])
    only_moves = primitive.kind == "view" or primitive in _DATA_MOVEMENT
    if result.dtype.kind != "f" or not (only_moves or primitive in _ARITHMETIC):
        return result
    attached = [getattr(each, "_logits", None) for each in operands]
    moved = attached if primitive is shapes.concatenate_p else attached[:1]
    if only_moves and all(moved) and len(kinds := {info.kind for info in moved if info}) == 1 and kinds != {LOST}:
        logits = [each if info is None else info.values for each, info in zip(operands, attached, strict=True)]
        result._remember_logits(*kinds, primitive(*logits, **options))
    elif all(info or _is_constant(each) for each, info in zip(operands, attached, strict=True)):
        result._remember_logits(LOST, result)
    return result


def rerouted(probabilities: Value) -> Value:
    """The logits that a Tensor carries, such that their gradient passes through the Tensor itself."""
    kind, logits = probabilities._logits
    if kind == "sigmoid":
        return _logarithm(probabilities) - _known_log(1 - probabilities, -softplus(logits))
    return probabilities if kind == LOST else _logarithm(probabilities)


def _is_constant(value: Value) -> bool:
    """Whether an operand is no Tensor, or only a mask or a scale."""
    return bool(not hasattr(value, "_logits") or value.dtype.kind != "f" or value.size == 1)


def _logarithm(probabilities: Value) -> Value:
    kind, logits = probabilities._logits
    return _known_log(probabilities, logits if kind == "softmax" else -softplus(-logits))


def _is_tiny(x: Value) -> Value:
    """Where the derivatives of log(x) come close to overflowing."""
    return x < float(np.finfo(x.dtype).tiny) ** (1 / 3)


def _known(x: Value, logarithm: Value) -> Value:
    return logarithm


# log(x), whose value is given. The gradient goes to `x` as that of any logarithm does, unless `x` is too small for it.
_known_log = Primitive(
    "log",
    _known,
    lambda g, y, x, logarithm: chain_over(chain(g, ~_is_tiny(x)), x),
    lambda g, y, x, logarithm: chain(g, _is_tiny(x)),
    definition=_known,
    listed=False,
)
