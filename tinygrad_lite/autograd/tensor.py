"""The Tensor: an array that records how it was computed."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_lite.autograd import anomaly, engine, logits, presence
from tinygrad_lite.autograd.conversions import Conversions
from tinygrad_lite.autograd.gradients import GradientCell, LookupLeaf, RowGradient, accumulate
from tinygrad_lite.autograd.graph import UNRECORDED, Node, leaf
from tinygrad_lite.autograd.modes import detecting_anomalies, recording
from tinygrad_lite.autograd.operands import (
    FLOAT32,
    FLOAT64,
    PYTHON_NUMBERS,
    check_dtype,
    copy_as_array,
    is_python_data,
    narrow_to_float32,
)
from tinygrad_lite.autograd.results import Results, project
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.ops import activations, arithmetic
from tinygrad_lite.ops.indexing import Key, gather, selects_all, slice_p
from tinygrad_lite.ops.primitive import Operand, Primitive, Shape, Value
from tinygrad_lite.ops.rows import lookup
from tinygrad_lite.state import Cell, Maybe, active_tracer, borrow, read, write

# A leaf of this many elements is a table: the gradient of up to this fraction of its rows is quicker kept as rows.
_SMALLEST_TABLE, _FEW_ROWS = 1 << 16, 0.25
_INDEXING = {gather, slice_p}


class Logits(NamedTuple):
    """What probabilities were computed from: the input of "sigmoid", or the logarithm of "softmax". See `logits`."""

    kind: str
    values: Tensor


class _UsedLogits(Logits):
    """Logits that a loss has used, so that its gradient bypasses the probabilities."""

    __slots__ = ()


def _augmented(operation: Callable[[Any, Any], Any]) -> Callable[[Tensor, Value], Tensor]:
    """`tensor += other`, which overwrites a leaf under `no_grad` and otherwise makes a new Tensor."""

    def method(self: Tensor, other: Value) -> Tensor:
        if self._is_leaf and not recording.get():
            return self.assign(operation(self, other))
        if self._is_leaf and self.requires_grad:
            raise RuntimeError("A leaf that requires a gradient can only be updated in place under tl.no_grad().")
        result: Tensor = operation(self, other)
        return result

    return method


class Tensor(Conversions):
    """An array that records the operations applied to it, so that `backward` can compute gradients.

    It owns a copy of `data`. Python floats become float32, and so do Python integers that need a gradient; arrays
    keep their dtype.

    >>> x = Tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    Tensor([2., 4.])
    """

    __slots__ = ("__weakref__", "_gradient", "_is_leaf", "_logits", "_node")
    _priority = 2
    _is_parameter = False
    _node: Node | None
    _gradient: GradientCell | None
    _logits: Logits | None
    _is_leaf: bool

    def __init__(self, data: Any, requires_grad: bool = False, dtype: DTypeLike | None = None) -> None:
        if isinstance(data, Tensor):
            data._refuse_to_drop_gradient("Tensor(tensor)")
            data = read(data)
        value = copy_as_array(data, dtype)
        if dtype is None and is_python_data(data) and (value.dtype.kind == "f" or requires_grad):
            value = value.astype(FLOAT32)
        Cell.__init__(self, value)
        self._node = self._logits = None
        self._gradient = GradientCell()
        self._is_leaf = True
        self.requires_grad = requires_grad

    @property
    def shape(self) -> Shape:
        """The extent of each axis."""
        return self._value.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self._value.dtype  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._value.ndim  # type: ignore[no-any-return]

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to or through this Tensor."""
        return self._node is not None and self._node is not UNRECORDED

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        if required == self.requires_grad:
            return
        if self.requires_grad and not self._is_leaf:
            raise RuntimeError("Only a leaf can stop requiring a gradient. Use detach() on a computed Tensor.")
        if required and self.dtype not in (FLOAT32, FLOAT64):
            raise TypeError(f"Only float32 and float64 have gradients, not {self.dtype}. Pass dtype=np.float32.")
        self._become_leaf()
        self._node = leaf(self._gradient) if required else None
        if required and self._value.size >= _SMALLEST_TABLE and self._birthplace is None:
            row_gradient(self)

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients from every `backward` since this was last set to None."""
        value = self._gradient and self._gradient.dense()
        return None if value is None else _Gradient(presence.value_of(value), gradient_cell(self))

    @grad.setter
    def grad(self, gradient: Value) -> None:
        cell = self._gradient or gradient_cell(self)
        if gradient is None:
            cell.clear()
        else:
            cell.replace(self._conformed(gradient, "The gradient"))

    def retain_grad(self) -> None:
        """Have `backward` fill `.grad` although this Tensor is not a leaf."""
        if self._node is None or not self.requires_grad:
            raise RuntimeError("retain_grad() needs a Tensor that requires a gradient.")
        if self._logits is not None and self._node.sink is None:
            if isinstance(self._logits, _UsedLogits):
                raise RuntimeError("Call retain_grad() before the loss, which has worked from this Tensor's logits.")
            self._remember_logits(self._logits.kind, logits.rerouted(self))
        shared = self._node.sink if isinstance(self._node.sink, GradientCell) else None
        self._node.sink = self._gradient = self._gradient or shared or GradientCell()

    def backward(self, gradient: Value = None, retain_graph: bool = False) -> None:
        """Add the gradient of this Tensor to the `.grad` of every leaf that it was computed from.

        A Tensor of several elements needs the upstream `gradient`. The graph is freed unless `retain_graph` is set.
        """
        if self._node is None:
            raise RuntimeError(
                "This Tensor has no graph: it was computed under no_grad, by tl.jit, "
                "or from Tensors that do not have requires_grad=True."
            )
        if gradient is not None:
            gradient = self._conformed(gradient, "The gradient")
        elif self._value.size == 1:
            gradient = np.array(1, self._value.dtype, ndmin=self._value.ndim)
        else:
            raise ShapeError(f"backward() on shape {self.shape} needs a gradient argument. Or call .sum() first.")
        tracer = active_tracer.is_set() and active_tracer.get()
        flags = {} if tracer is None else presence.propagate([(self._node, True)])
        # Both branches of a cond are traced, and each may need the graph.
        free = not retain_graph and (tracer is None or not tracer.is_in_region)
        accumulate(engine.propagate({self._node: gradient}, free), flags)

    def detach(self) -> Tensor:
        """The same values, cut off from the graph."""
        result = wrap(read(self))
        if self._logits is not None:
            result._logits = Logits(self._logits.kind, self._logits.values.detach())
        return result

    def assign(self, value: Value) -> Self:
        """Overwrite a leaf with values of the same shape, or with a scalar. Recorded graphs keep the old values."""
        if self.requires_grad and not self._is_leaf:
            raise RuntimeError("Only a leaf can be assigned to. For a computed Tensor, use .at[...].set(value).")
        value = self._conformed(value, "The value")
        if isinstance(value, np.ndarray) and isinstance(self._value, np.ndarray) and self._value.flags.fnc:
            value = np.asfortranarray(value)
        write(self, value)
        self._become_leaf()
        return self

    def _become_leaf(self) -> None:
        self._is_leaf, self._logits = True, None
        self._gradient = self._gradient or GradientCell()

    def _conformed(self, data: Value, role: str) -> Value:
        """`data` as an array that no caller can mutate, with this Tensor's shape and dtype."""
        value = read(data) if isinstance(data, Tensor) else copy_as_array(data)
        if value.dtype is self._value.dtype and value.shape == self._value.shape:
            return value
        if value.dtype.kind == "f" and self.dtype.kind != "f":
            raise TypeError(f"{role} is {value.dtype} and would be rounded to {self.dtype}. Convert it with .astype().")
        if value.shape not in ((), self.shape):
            raise ShapeError(f"{role} has shape {value.shape}, but the Tensor has shape {self.shape}.")
        value = arithmetic.astype(value, self.dtype)
        return value if value.shape == self.shape else np.broadcast_to(value, self.shape)

    def _apply(self, primitive: Primitive, operands: Sequence[Value], options: dict[str, Any]) -> Value:
        """Run a primitive on the operands' arrays, and record a node if a gradient may pass through it."""
        # Every operation passes through here, so the common case makes as few calls as it can.
        if primitive in _INDEXING and (rows := _rows_of_table(*operands, **options)) is not None:
            return look_up(operands[0], rows)
        tracer = active_tracer.is_set() and active_tracer.get()
        values, parents = [], []
        has_parent = has_logits = False
        for operand in operands:
            if isinstance(operand, Tensor):
                values.append(read(operand) if tracer is not None or operand._private else operand._value)
                parents.append(operand._node)
                if operand._node is not None:
                    has_parent = True
                if operand._logits is not None:
                    has_logits = True
            else:
                # The caller may refill an array before `backward` reads it.
                values.append(operand if type(operand) in PYTHON_NUMBERS else copy_as_array(operand, None, True))
                parents.append(None)

        # In a trace some values are symbolic, and need dispatch too.
        compute = primitive.forward if tracer is None else primitive
        try:
            result = compute(*values, **options) if options else compute(*values)
        except ValueError as error:
            raise _with_shapes(error, primitive, values) from None
        if primitive.multiple_results:
            return _wrap_results(primitive, values, options, parents, result)
        dtype = result.dtype
        if dtype is not FLOAT32:
            if dtype.kind != "f":
                check_dtype(dtype)
                has_parent = False  # Integers and booleans have no gradient.
            elif dtype == FLOAT64 and len(values) > 1 and (narrow := _narrowed(operands, values)):
                values, result = narrow, primitive(*narrow, **options)

        node = None
        if has_parent and primitive.differentiable and recording.get():
            is_unrecorded = UNRECORDED in parents and {*parents} <= {None, UNRECORDED}  # All come from compiled code.
            node = UNRECORDED if is_unrecorded else Node(primitive, values, options, parents, result)
        tensor = object.__new__(Tensor)  # As `wrap` does.
        tensor._value, tensor._node, tensor._birthplace = result, node, tracer
        tensor._gradient = tensor._logits = None
        tensor._private = tensor._is_leaf = False

        if has_logits and (replacement := logits.propagate(primitive, operands, options, tensor)) is not tensor:
            return replacement
        if detecting_anomalies.is_set() and detecting_anomalies.get():
            anomaly.check_result(primitive, values, result, node)
        return tensor

    def _adopt(self, value: Value) -> Tensor:
        return value if isinstance(value, Tensor) else Tensor(value)

    def _remember_logits(self, kind: str, logits: Value) -> None:
        self._logits = Logits(kind, wrap(read(logits), None if self._node is None else logits._node))

    def __repr__(self) -> str:
        value, name = read(self), type(self).__name__.replace("_Gradient", "Tensor")
        if isinstance(value, Operand):
            return f"{name}({value!r})"
        details = [np.array2string(np.asarray(value), separator=", ", prefix=name + "(")]
        if value.size == 0 or value.size > np.get_printoptions()["threshold"]:
            details.append(f"shape={self.shape}")
        if self.dtype.name not in ("float32", "int64", "bool"):
            details.append(f"dtype={self.dtype}")
        if self._node is not None and self.requires_grad:
            details.append("requires_grad=True" if self._is_leaf else f"op={self._node.primitive}")
        return f"{name}({', '.join(details)})"

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._is_leaf:
            self._refuse_to_drop_gradient("Copying or pickling a computed Tensor")
        kind = Tensor if isinstance(self, _Gradient) else type(self)
        arguments = kind, read(self), self._is_leaf and self.requires_grad
        if is_sparse(self):
            return _restore_sparse, (*arguments, gradient_cell(self).sparse())
        return _restore, (*arguments, self.grad)

    __iadd__ = _augmented(arithmetic.add)
    __isub__ = _augmented(arithmetic.subtract)
    __imul__ = _augmented(arithmetic.multiply)
    __itruediv__ = _augmented(arithmetic.divide)
    __ipow__ = _augmented(arithmetic.power)
    relu = activations.relu
    sigmoid = activations.sigmoid
    softmax = activations.softmax
    log_softmax = activations.log_softmax


class _Gradient(Tensor):
    """What `.grad` returns: assigning to it also changes the gradient that it was read from."""

    __slots__ = ("_contents", "_source")

    def __init__(self, value: Value, source: GradientCell) -> None:
        Cell.__init__(self, value)
        self._node = self._logits = self._gradient = None
        self._is_leaf = True
        self._source, self._contents = source, source.contents()

    def assign(self, value: Value) -> Self:
        is_current = all(map(operator.is_, self._source.contents(), self._contents))
        super().assign(value)
        if is_current:
            self._source.replace(read(self))
            self._contents = self._source.contents()
        return self


def wrap(value: Value, node: Node | None = None) -> Tensor:
    """A Tensor around a value that nobody will mutate, without the copy and the checks of the constructor."""
    tensor = object.__new__(Tensor)
    tensor._value = value
    tensor._node = node
    tensor._gradient = tensor._logits = None
    tensor._private = tensor._is_leaf = False
    tensor._birthplace = active_tracer.is_set() and active_tracer.get()
    return tensor


def _wrap_results(
    primitive: Primitive,
    values: Sequence[Value],
    options: dict[str, Any],
    parents: Sequence[Node | None],
    results: Sequence[Value],
) -> tuple[Tensor, ...]:
    """The end of `_apply` for multiple results: one node for the operation, and a projection of it for each Tensor."""
    node = None
    if any(parents) and primitive.differentiable and recording.get():
        is_unrecorded = {*parents} <= {None, UNRECORDED}
        node = UNRECORDED if is_unrecorded else Node(primitive, values, options, parents, Results(enumerate(results)))
    for result in results:
        check_dtype(result.dtype)
        if detecting_anomalies.get():
            anomaly.check_result(primitive, values, result, node)
    return tuple([wrap(result, project(node, position, result)) for position, result in enumerate(results)])


def lifted(value: Value) -> Tensor:
    """A Tensor as it is, and an array as a constant one."""
    return value if isinstance(value, Tensor) else wrap(value)


def as_tensor(data: Any, dtype: DTypeLike | None = None) -> Tensor:
    """`data` itself if it is a Tensor of this dtype, else a converted copy that keeps any gradient flowing."""
    if isinstance(data, Tensor):
        return data if dtype is None or data.dtype == dtype else data.astype(dtype)
    return wrap(copy_as_array(data, dtype) if type(data) is np.ndarray else read(Tensor(data, dtype=dtype)))


def is_leaf(tensor: Tensor) -> bool:
    """Whether a Tensor was constructed or assigned to, as opposed to computed."""
    return tensor._is_leaf


def gradient_cell(tensor: Tensor) -> GradientCell:
    """Where `.grad` is kept."""
    tensor._gradient = tensor._gradient or GradientCell()
    return tensor._gradient


def gradient_of(tensor: Tensor) -> Value:
    """The array in `.grad`, or in a trace a `Maybe`. None if there is none or the Tensor no longer requires one."""
    return None if tensor._node is None or tensor._gradient is None else tensor._gradient.dense()


def has_gradient(tensor: Tensor) -> bool:
    """Whether `.grad` is other than None, without making it dense."""
    return tensor._gradient is not None and tensor._gradient.is_present() is not False


def set_gradient(tensor: Tensor, gradient: Value, is_present: presence.Flag) -> None:
    """Set `.grad`, or make it None unless `is_present`, which may be traced."""
    gradient = tensor._conformed(wrap(gradient), "The gradient")
    gradient_cell(tensor).clear()
    write(gradient_cell(tensor), presence.flagged(gradient, is_present))


def row_gradient(table: Tensor) -> RowGradient:
    """Where the gradients of a leaf's lookups are kept. This makes the leaf a table."""
    cell = gradient_cell(table)
    cell.rows = cell.rows or RowGradient(table.shape)
    return cell.rows


def is_table(tensor: Tensor) -> bool:
    """Whether a Tensor keeps the gradients of its lookups as rows."""
    return tensor._gradient is not None and tensor._gradient.rows is not None


def is_sparse(tensor: Tensor) -> bool:
    """Whether optimizers update only the rows that were looked up."""
    return is_table(tensor) and row_gradient(tensor).is_sparse


def look_up(table: Tensor, indices: Value, padding: int | None = None) -> Tensor:
    """`table[indices]` for a table, at a cost that does not depend on its size. The row `padding` counts as unused."""
    node = table._node
    if node is not None and node.sink is not table._gradient:  # `testing` has put another node in its place.
        return gather(wrap(read(table), node), indices)  # type: ignore[no-any-return]
    # The graph keeps the table, which may change, but the VJP needs only its shape.
    stand_in = wrap(borrow(table), node and LookupLeaf(node, row_gradient(table)))
    return lookup(stand_in, indices, padding=padding)  # type: ignore[no-any-return]


def _rows_of_table(x: Value, *indices: Value, key: Key = ()) -> Value:
    """The indices of a gather or a slice, if it is to be a lookup of whole rows. Else None."""
    if not isinstance(x, Tensor) or not is_table(x):
        return None
    if indices:
        return indices[0] if len(indices) == 1 and (is_sparse(x) or indices[0].size <= _FEW_ROWS * len(x)) else None
    if not is_sparse(x) or type(key[0]) not in (int, slice) or not selects_all(key[1:]):
        return None
    return np.asarray(key[0]) if type(key[0]) is int else np.arange(*key[0].indices(len(x)))


def convert(tensor: Tensor, dtype: DTypeLike) -> None:
    """Change the dtype of a leaf and of its gradient in place."""
    gradient = tensor.grad
    write(tensor, arithmetic.astype(read(tensor), dtype))
    tensor.grad = gradient


def logits_of(tensor: Tensor, kind: str) -> Tensor | None:
    """The logits behind a result of "softmax" or "sigmoid", or None for any other Tensor."""
    if tensor._logits is None or tensor._logits.kind != kind:
        return None
    if kind != logits.LOST:
        tensor._logits = _UsedLogits(*tensor._logits)
    return tensor._logits.values


def _with_shapes(error: ValueError, primitive: Primitive, values: Sequence[Value]) -> ValueError:
    """NumPy's error with the op and the shapes added. A subclass of ValueError is left as it is."""
    if type(error) is not ValueError:
        return error
    shapes = " and ".join(str(np.shape(value)) for value in values)
    return ShapeError(f"{primitive.name} failed on {shapes}: {str(error).strip()}")


def _narrowed(operands: Sequence[Value], values: Sequence[Value]) -> list[Value] | None:
    """The values as float32, if a float64 result is only due to operands that must not widen it."""
    for operand in operands:
        if isinstance(operand, Tensor) and operand._value.dtype == FLOAT64:
            return None
    return narrow_to_float32(values, [is_python_data(each) or getattr(each, "ndim", None) == 0 for each in operands])


def _restore(kind: type[Tensor], value: Value, requires_grad: bool, gradient: Tensor | None) -> Tensor:
    tensor = object.__new__(kind)
    Tensor.__init__(tensor, value, requires_grad)
    tensor.grad = gradient
    return tensor


def _restore_sparse(kind: type[Tensor], value: Value, requires_grad: bool, rows: Maybe | None) -> Tensor:
    tensor = _restore(kind, value, requires_grad, None)
    row_gradient(tensor).is_sparse = True
    if rows is not None:
        gradient_cell(tensor).replace_rows(*rows)
    return tensor
