"""Finds the type of a result that has no shape rule, by computing it from example values."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_lite.compiler.ir.graph import Node
from tinygrad_lite.ops.creation import placeholder
from tinygrad_lite.ops.primitive import Primitive, Value
from tinygrad_lite.ops.quiet import quietly
from tinygrad_lite.state import Cell, Tracer, active_tracer, read, tracing, write


class Examples:
    """`values` starts with the inputs that the function was first called with, and is filled on demand."""

    def __init__(self) -> None:
        self.values: dict[Node, Value] = {}

    @quietly
    def result(self, primitive: Primitive, operands: Sequence[Node], options: dict[str, Any]) -> Value:
        """An example of `primitive(*operands, **options)`."""
        try:
            return _run(primitive, list(map(self._value, operands)), options)
        except Exception:
            # The values may be ones that a branch guards against. If they are not, the error comes at run time.
            with contextlib.suppress(Exception):
                return _run(primitive, [placeholder(each.shape, each.dtype) for each in operands], options)
            raise

    def _value(self, root: Node) -> Value:
        stack = [root]
        while stack:
            if (node := stack.pop()) in self.values:
                continue
            if missing := [each for each in node.operands if each not in self.values]:
                stack += [node, *missing]
            else:
                value = self.result(node.primitive, node.operands, node.options)
                self.values[node] = value if node.primitive.multiple_results else np.broadcast_to(value, node.shape)
        return self.values[root]


class _WithoutRegions(Tracer):
    """Lets the loops in a `custom_gradient` run on real values, as they will at run time. State stays traced."""

    def __init__(self) -> None:
        self._outer = active_tracer.get()

    def read(self, cell: Cell) -> Value:
        with tracing(self._outer):
            return read(cell)

    def write(self, cell: Cell, value: Value) -> None:
        with tracing(self._outer):
            write(cell, value)


def _run(primitive: Primitive, operands: Sequence[Value], options: dict[str, Any]) -> Value:
    with tracing(_WithoutRegions()):
        result = primitive.forward(*operands, **options)
    return tuple(map(np.asarray, result)) if primitive.multiple_results else np.asarray(result)
