"""Views: where the elements lie that a slice, a reshape and their kin select."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tinygrad_lite.compiler.ir.buffers import Access
from tinygrad_lite.compiler.ir.graph import Node
from tinygrad_lite.ops.gathers import windows
from tinygrad_lite.ops.indexing import Key, slice_p
from tinygrad_lite.ops.primitive import Primitive, Shape
from tinygrad_lite.ops.shapes import broadcast_p, reshape_p, transpose_p


class Range(NamedTuple):
    """What a slice selects along an axis of some extent."""

    start: int
    step: int
    length: int


class ResolvedKey(tuple[Range | int | None, ...]):
    """A key without implicit parts: a `Range` or a nonnegative index for each axis, and None for a new one."""


def resolved(key: Key, shape: Shape) -> ResolvedKey:
    """What a key means for an array of this shape."""
    if isinstance(key, ResolvedKey):
        return key
    key = key if ... in key else (*key, ...)
    place, skipped = key.index(...), len(shape) - (len(key) - 1 - key.count(None))
    extents = iter(shape)

    def entry(each: Any) -> Range | int | None:
        if each is None:
            return None
        chosen = range(next(extents))[each]
        return Range(chosen.start, chosen.step, len(chosen)) if isinstance(chosen, range) else chosen

    return ResolvedKey(map(entry, (*key[:place], *[slice(None)] * skipped, *key[place + 1 :])))


def sliced(array: Access, shape: Shape, key: Key) -> tuple[Access, Shape]:
    """Where `array[key]` lies, and its shape."""
    offset, strides, axes = array.offset, iter(array.strides), list[tuple[int, int]]()
    for entry in resolved(key, shape):
        stride = 0 if entry is None else next(strides)
        if isinstance(entry, Range):
            offset += entry.start * stride
            axes.append((entry.step * stride, entry.length))
        elif entry is None:
            axes.append((0, 1))
        else:
            offset += entry * stride
    return array._replace(offset=offset).with_strides([stride for stride, _ in axes]), tuple([n for _, n in axes])


def viewed(array: Access, node: Node) -> Access | None:
    """Where a view lies, given its operand's place. None for a reshape that needs a copy."""
    return _RULES[node.primitive](array, node.operands[0].shape, node)


def broadcast(array: Access, own: Shape, shape: Shape) -> Access:
    """Where an array lies once it is broadcast from its own shape to another."""
    strides = [0 if extent == 1 else stride for extent, stride in zip(own, array.strides, strict=True)]
    return array.with_strides([0] * (len(shape) - len(own)) + strides)


def _reshaped(array: Access, shape: Shape, node: Node) -> Access | None:
    """From the last axis on, each new axis takes its elements from a run of old ones that are evenly spaced."""
    old = [(extent, stride) for extent, stride in zip(shape, array.strides, strict=True) if extent != 1]
    left, stride, strides = 1, old[-1][1] if old else 1, []
    for extent in reversed(node.shape):
        while left % extent:
            if not old or (left != 1 and old[-1][1] != left * stride):
                return None
            length, step = old.pop()
            left, stride = left * length, step if left == 1 else stride
        strides.append(stride)
        left, stride = left // extent, stride * extent
    return array.with_strides(reversed(strides))


_RULES: dict[Primitive, Callable[[Access, Shape, Node], Access | None]] = {
    slice_p: lambda array, shape, node: sliced(array, shape, node.options["key"])[0],
    reshape_p: _reshaped,
    transpose_p: lambda array, shape, node: array.with_strides([array.strides[a] for a in node.options["axes"]]),
    broadcast_p: lambda array, shape, node: broadcast(array, shape, node.shape),
    windows: lambda array, shape, node: array.with_strides([*array.strides, array.strides[node.options["axis"]]]),
}
