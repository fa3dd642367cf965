"""Which gradients exist, when that depends on a traced branch or loop.

Eagerly, a parameter that only an untaken branch uses keeps `.grad = None`, so optimizers leave it and its state alone.
Compiled code computes zeros for it. To do as eager code does, it also computes a flag that says whether the backward
pass would have got there, and keeps the two as a `Maybe`.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from tinygrad_lite.autograd.graph import Node, ancestry
from tinygrad_lite.autograd.results import project_p
from tinygrad_lite.ops.primitive import Operand, Primitive, Value
from tinygrad_lite.state import Maybe

# A Python bool, or a traced boolean scalar.
type Flag = Any
# For the primitives that may not pass a cotangent on: the flags of their operands, from those of their results.
RULES: dict[Primitive, Callable[..., list[Flag]]] = {}


def propagate(
    seeds: Iterable[tuple[Node | None, Flag]], lift: Callable[[Value, Node | None], Value] | None = None
) -> dict[Node | None, Flag]:
    """The backward pass with flags for cotangents, and `or` for their sum. `lift` is that of `engine.propagate`."""
    flags: dict[Node | None, Flag] = {}
    by_result: dict[Node | None, dict[Hashable, Flag]] = defaultdict(dict)
    _merge(flags, seeds)
    for node in [each for each in reversed(ancestry(*filter(None, flags))) if each.parents]:
        passed = [flags[node]] * len(node.parents)
        if node.primitive is project_p:
            _merge(by_result[node.parents[0]], [(node.options["name"], flags[node])])
        elif node.primitive in RULES:
            values = [node.result, *node.operands]
            values = values if lift is None else list(map(lift, values, [node, *node.parents]))
            passed = RULES[node.primitive](by_result[node], *values, **node.options)
        _merge(flags, zip(node.parents, passed, strict=True))
    return flags


def either(a: Flag, b: Flag) -> Flag:
    """`a or b`, which stays a Python bool where it can."""
    return a if a is True or b is False or a is b else b if b is True or a is False else a | b


def accumulated(earlier: Value, gradient: Value, is_present: Flag) -> Value:
    """The sum of a gradient that may be absent and an earlier one, which may be None or a `Maybe`."""
    if type(earlier) is Maybe:
        gradient, is_present = earlier.value + gradient, either(earlier.is_present, is_present)
    elif earlier is not None:
        return earlier + gradient
    return gradient if is_present is True else Maybe(gradient, is_present)


def flag_of(gradient: Value) -> Flag:
    """Whether a gradient, which may be None or a `Maybe`, is present."""
    return gradient.is_present if type(gradient) is Maybe else gradient is not None


def flagged(gradient: Value, is_present: Flag) -> Value:
    """A gradient that is None unless `is_present`. That takes a `Maybe` if the flag is traced."""
    return Maybe(gradient, is_present) if isinstance(is_present, Operand) else gradient if is_present else None


def value_of(gradient: Value) -> Value:
    """The array of a gradient that may be a `Maybe`."""
    return gradient.value if type(gradient) is Maybe else gradient


def as_maybe(gradient: Value, like: Value) -> Maybe:
    """Any gradient as a `Maybe`. For None, `like` gives the shape and dtype."""
    if gradient is None:
        return Maybe(np.broadcast_to(np.zeros((), value_of(like).dtype), value_of(like).shape), np.False_)
    return gradient if type(gradient) is Maybe else Maybe(gradient, np.True_)


def _merge[Key](flags: dict[Key, Flag], more: Iterable[tuple[Key, Flag]]) -> None:
    for key, flag in more:
        if key is not None:
            flags[key] = either(flags.get(key, False), flag)
