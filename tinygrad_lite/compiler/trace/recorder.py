"""Builds a graph from the operations applied to symbolic arrays."""

import functools
import math
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tinygrad_lite.compiler.ir.buffers import Array
from tinygrad_lite.compiler.ir.constants import is_sizable
from tinygrad_lite.compiler.ir.graph import (
    INPUT,
    LITERAL,
    PROJECT,
    ROW,
    TUPLE,
    DType,
    Graph,
    Node,
    Order,
    Region,
    Scan,
    Statement,
    While,
    hashable,
    order_of,
    walk,
    without_dead_code,
)
from tinygrad_lite.compiler.trace import promotion, simplify
from tinygrad_lite.compiler.trace.examples import Examples
from tinygrad_lite.compiler.trace.number import Number
from tinygrad_lite.compiler.trace.symbolic import Symbolic
from tinygrad_lite.compiler.trace.tapes import Tape, tape_for
from tinygrad_lite.errors import TraceError, user_line
from tinygrad_lite.ops.arithmetic import cast
from tinygrad_lite.ops.checks import require_p
from tinygrad_lite.ops.foreign import is_masked_array, refuse_foreign
from tinygrad_lite.ops.primitive import ArrayType, Primitive, Shape, Value, broadcast_shapes
from tinygrad_lite.ops.products import matmul_p
from tinygrad_lite.ops.reductions import sum_p
from tinygrad_lite.ops.shapes import broadcast_p


class Recorder:
    """One trace. Constants become inputs too, so that code is shared between functions that differ only in them."""

    def __init__(self, tape_capacities: Mapping[Hashable, int] | None = None) -> None:
        self._tape_capacities = tape_capacities or {}
        self.inputs: list[Node] = []
        self.constants: dict[Node, Array] = {}
        self.failure: TraceError | None = None  # Kept in case the traced function catches it.
        self.region: Region | None = None  # The innermost one that is being traced.
        self._body: list[Statement] = []
        self._finished = False
        self._nodes: dict[Hashable, Node] = {}
        self._constant_nodes: dict[Hashable, Node] = {}
        self._numbers: dict[Hashable, Node] = {}
        self._examples = Examples()
        self._handles: list[weakref.ref[Symbolic]] = []

    def input(self, example: Value, order: Order = "C", is_constant: bool = False) -> Node:
        """A new input, with the shape and dtype of `example`."""
        example = np.asarray(example)
        if example.dtype.kind not in "biuf" or example.itemsize > 8:
            self.refuse(f"Compiled code holds real numbers and booleans, not {example.dtype}. Convert the array first.")
        options = {"order": order, "number": len(self.inputs), "is_sizable": is_constant and is_sizable(example)}
        node = self.node(INPUT, (), options, example.shape, example.dtype.newbyteorder("="))
        self.inputs.append(node)
        self._examples.values[node] = example
        return node

    def handle(self, node: Node, weak: bool = False) -> Symbolic:
        """A symbolic array for a node or, if `weak`, a traced Python number."""
        handle = (Number if weak else Symbolic)(self, node)
        self._handles.append(weakref.ref(handle))
        return handle

    def symbolic(self, value: Value, dtype: DType | None = None) -> Symbolic:
        """Any value as a symbolic array of this trace."""
        if type(value) in (int, float):  # The same few come up again and again, as in the update of each parameter.
            if (key := (repr(value), dtype)) not in self._numbers:
                self._numbers[key] = self._converted(value, dtype).node
            return self.handle(self._numbers[key])
        if not isinstance(value, Symbolic):
            return self._converted(value, dtype)
        node = value.node
        if value.recorder is not self or self._finished:
            self.refuse(f"A traced value (from {node.line}) was stored away and used later. Return it instead.")
        if node.region is not None and node.region not in self._open_regions():
            self.refuse("A value from within a loop or a branch was stored away and used later. Return it instead.")
        return value if dtype is None or node.dtype == dtype else cast(value, dtype=dtype)

    def apply(self, primitive: Primitive, operands: Sequence[Value], options: dict[str, Any]) -> Value:
        """Record one operation, and return its symbolic result or a tuple of them."""
        refuse_foreign(*operands)
        if primitive.definition is not None:
            result = primitive.definition(*operands, **options)
            return tuple(map(self.symbolic, result)) if primitive.multiple_results else self.symbolic(result)
        if primitive.promotion is not None:
            arrays, dtype = promotion.promoted(self, primitive, operands, options)
            shape = broadcast_shapes(*[each.node.shape for each in arrays])
            return self.handle(self._operation(primitive, arrays, options, shape, dtype))
        if primitive.shape_rule is None and any(numbers := tuple(map(promotion.is_weak, operands))):
            primitive = _taking_numbers(primitive, numbers)
        arrays = simplify.prepared(primitive, list(map(self.symbolic, operands)), options)
        rule = primitive.shape_rule
        types = self._example_types(primitive, arrays, options) if rule is None else rule(*arrays, **options)
        if isinstance(types, list):
            results = self._operation(primitive, arrays, options, (), TUPLE)
            return tuple([self.handle(self.node(PROJECT, (results,), {"index": n}, *t)) for n, t in enumerate(types)])
        if primitive.kind == "view" and arrays[0].node.primitive is LITERAL:
            return self.handle(self.node(LITERAL, (), arrays[0].node.options, *types))
        return self.handle(self._operation(primitive, arrays, options, *types))

    def node(
        self, primitive: Primitive, operands: tuple[Node, ...], options: dict[str, Any], shape: Shape, dtype: DType
    ) -> Node:
        """A node, hoisted out of the regions that it does not depend on. An equal one is reused (CSE)."""
        region = self.region if operands else None
        while region and all(each.region is not region for each in operands) and _may_hoist(primitive, dtype, region):
            region = region.parent
        key = primitive, operands, hashable(options) if options else (), shape, dtype, region
        if (node := self._nodes.get(key)) is None:
            self._nodes[key] = node = Node(primitive, operands, options, shape, dtype, user_line(), region)
            self.body_of(region).append(node)
        return node

    def body_of(self, region: Region | None) -> list[Statement]:
        """The statements of a region, or of the function itself."""
        return self._body if region is None else region.body

    def tape(self, loop: Region) -> Tape:
        """The tape of a `While` whose body has been traced."""
        return tape_for(loop, self._tape_capacities)

    def refuse(self, reason: str) -> NoReturn:
        """Stop the trace with an error that names the user's line."""
        self.failure = TraceError(f"{reason}\n  at {user_line()}")
        raise self.failure

    def finish(self, outputs: list[Node], updates: dict[Node, Node], weights: Sequence[Node] = ()) -> Graph:
        """The graph that computes the outputs and updates, and keeps every run-time check."""
        self._finished = True
        self._examples.values.clear()
        self._nodes.clear()
        checks = [each for each in walk(self._body) if isinstance(each, Node) and each.primitive is require_p]
        roots = [*self.inputs, *outputs, *updates.values(), *checks]
        return Graph(without_dead_code(self._body, roots), self.inputs, outputs, updates, weights)

    def survivors(self) -> list[Node]:
        """The nodes of the symbolic arrays that something still refers to."""
        return [handle.node for reference in self._handles if (handle := reference()) is not None]

    def _open_regions(self) -> Iterator[Region]:
        region = self.region
        while region is not None:
            yield region
            region = region.parent

    def _operation(
        self, primitive: Primitive, operands: list[Symbolic], options: dict[str, Any], shape: Shape, dtype: DType
    ) -> Node:
        simpler = simplify.simplified(primitive, operands, options)
        if simpler is not None:
            return simpler.node
        return self.node(primitive, tuple([operand.node for operand in operands]), options, shape, dtype)

    def _converted(self, data: Any, dtype: DType | None) -> Symbolic:
        if is_masked_array(data):
            self.refuse("Compiled code cannot keep the mask of a masked array. Pass array.filled(value) instead.")
        with np.errstate(over="ignore"):
            return self._constant(np.asarray(data, dtype))

    def _constant(self, array: Array) -> Symbolic:
        core = _unbroadcast(array)
        if core.ndim == 0 and _is_literal(core):
            return self.handle(self.node(LITERAL, (), {"value": core[()]}, array.shape, array.dtype))
        key = hashable(core)
        if key not in self._constant_nodes:
            order = order_of(core)
            core = np.array(core, core.dtype.newbyteorder("="), order=order)
            self._constant_nodes[key] = node = self.input(core, order, is_constant=True)
            self.constants[node] = core
        handle = self.handle(self._constant_nodes[key])
        return handle if handle.shape == array.shape else broadcast_p(handle, shape=array.shape)

    def _example_types(
        self, primitive: Primitive, operands: list[Symbolic], options: dict[str, Any]
    ) -> ArrayType | list[ArrayType]:
        """What a shape rule would return, found by running the primitive."""
        example = self._examples.result(primitive, [operand.node for operand in operands], options)
        types = [(each.shape, each.dtype) for each in (example if primitive.multiple_results else [example])]
        for _, dtype in types:
            if dtype.kind not in "biuf":
                self.refuse(f"{primitive.name} returns {dtype}, but compiled code holds real numbers and booleans.")
        return types if primitive.multiple_results else types[0]


def _may_hoist(primitive: Primitive, dtype: DType, region: Region) -> bool:
    """Loop-invariant code motion. Where the body may never run, it moves only what cannot raise an error."""
    if isinstance(region, Scan):
        return primitive is not ROW
    cannot_raise = dtype.kind == "f" and (primitive.kind == "elementwise" or primitive in (matmul_p, sum_p))
    return primitive.kind == "view" or (isinstance(region, While) and cannot_raise)


@functools.lru_cache(maxsize=256)
def _taking_numbers(primitive: Primitive, numbers: tuple[bool, ...]) -> Primitive:
    """A host call gets arrays. This one passes the marked operands as Python numbers, which promote differently."""

    def forward(*arrays: Array, **options: Any) -> Value:
        operands = [each.item() if is_number else each for each, is_number in zip(arrays, numbers, strict=True)]
        return primitive.forward(*operands, **options)

    return Primitive(primitive.name, forward, multiple_results=primitive.multiple_results, listed=False)


def _unbroadcast(array: Array) -> Array:
    """The smallest array that broadcasts to this one, as far as that is cheap to see."""
    if array.ndim == 0 or array.size == 0:
        return array
    core: Array = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    first = np.asarray(core.flat[0])
    return first if core.tobytes() == first.tobytes() * core.size else core


def _is_literal(scalar: Array) -> bool:
    """Whether to write a scalar into the code: one like 0, 0.5 or -inf, which is unlikely to be a hyperparameter."""
    if scalar.dtype.kind != "f":
        return scalar.dtype.kind in "biu"
    value = float(scalar)
    return scalar.itemsize in (4, 8) and (not math.isfinite(value) or (abs(value) <= 4 and (2 * value).is_integer()))
