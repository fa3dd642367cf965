"""Splits a call's arguments into run-time inputs and static arguments, which form the cache key."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.modes import recording
from tinygrad_lite.autograd.tensor import Tensor, is_leaf
from tinygrad_lite.jit.conditions import Condition, conjunction
from tinygrad_lite.jit.shapes import Shapes
from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.state import Cell, read

_COMPARED_BY_VALUE = {"builtins", "datetime", "decimal", "fractions", "numpy", "pathlib"}
_ARRAY_PROTOCOLS = "__dlpack__", "__arrow_c_array__", "__arrow_c_stream__"


class Call(NamedTuple):
    """Calls with equal `key`s can share a trace. `inputs` has the values for the leaves that are run-time inputs.

    Leaves of the `static` types are not among those: a Tensor is then state, and a NumPy integer selects a version.
    """

    kind: Hashable
    shapes: Shapes
    inputs: list[Value]
    leaves: list[Any]
    structure: trees.Structure
    static: tuple[type, ...]

    @property
    def key(self) -> Hashable:
        return self.kind, self.shapes


def describe_call(arguments: tuple[Any, ...], options: dict[str, Any], static: tuple[type, ...] = ()) -> Call:
    """Flatten the arguments of a call, and compute its cache key."""
    leaves, structure = trees.flatten((arguments, options), _is_number_list)
    leaves = [np.asarray(leaf) if _is_foreign_array(leaf) else leaf for leaf in leaves]
    key: list[Hashable] = [structure, recording.get()]
    inputs = []
    for leaf in leaves:
        if not is_input(leaf, static):
            key.append(_static_key(leaf))
        elif isinstance(leaf, Tensor):
            logits = leaf._logits
            inputs += [read(leaf)] if logits is None else [read(leaf), read(logits.values)]
            key.append((Tensor, leaf.dtype, leaf._node is None, is_leaf(leaf), logits and logits.kind))
        else:
            inputs.append(leaf)
            key.append(float if type(leaf) is float else (leaf.dtype, isinstance(leaf, np.generic)))
    return Call(tuple(key), tuple([getattr(each, "shape", ()) for each in inputs]), inputs, leaves, structure, static)


def recognizer(call: Call, conditions: list[Condition], refused: Set[Cell]) -> Callable[..., Any] | None:
    """The dispatch fast path: a function from arguments to run-time inputs, or to False if key or conditions differ.

    None unless the arguments are plain arrays, scalars, Tensors without a history, and constants such as a Module.
    """
    names = [f"argument{place}" for place in range(len(call.leaves))]
    if call.structure != trees.flatten((tuple(names), {}))[1] or not all(map(_is_plain, call.leaves)):
        return None
    checks: list[Condition] = [("{}() is {}", recording.get, recording.get())]
    inputs: list[str] = []
    for name, leaf in zip(names, call.leaves, strict=True):
        if type(leaf) in (np.ndarray, Tensor):
            checks.append((f"type({name}) is {{}}", type(leaf)))
            array = f"{name}._value" if type(leaf) is Tensor else name  # A Tensor's properties are slow.
            checks.append((f"{array}.shape == {{}} and {array}.dtype is {{}}", leaf.shape, leaf.dtype))
            inputs.append(f"{{0}}({name})" if type(leaf) is Tensor else name)
        elif _is_traced_scalar(leaf):
            checks.append((f"type({name}) is {{}}", type(leaf)))
            inputs.append(name)
        else:
            checks.append((f"{name} is {{}}", leaf))
        if type(leaf) is Tensor:
            checks.append((f"{name}._node is {name}._logits is None and {name}._is_leaf is {{}}", is_leaf(leaf)))
            checks.append((f"{name} not in {{}}", refused))
    if len(inputs) != len(call.inputs):
        return None
    return conjunction([*checks, *conditions, (f"[{', '.join(inputs)}]", read)], names)


def is_input(leaf: Any, static: tuple[type, ...] = ()) -> bool:
    """Whether a leaf is passed by value. A Tensor that gets a gradient is not: it is state, like a parameter."""
    if isinstance(leaf, Tensor):
        return not is_leaf(leaf) or not (Tensor in static or leaf.requires_grad or type(leaf) is not Tensor)
    return type(leaf) in (np.ndarray, np.memmap) or (_is_traced_scalar(leaf) and not isinstance(leaf, static))


def _is_traced_scalar(leaf: Any) -> bool:
    return type(leaf) is float or (isinstance(leaf, np.generic) and leaf.dtype.kind in "iuf")


def _is_foreign_array(leaf: Any) -> bool:
    """Whether a value is another library's array or table. One from pandas is not: its subscripts are labels."""
    kind = type(leaf)
    if issubclass(kind, (np.ndarray, np.generic, Tensor, float, int)) or hasattr(kind, "loc"):
        return False
    return hasattr(kind, "__array__") and any(hasattr(kind, protocol) for protocol in _ARRAY_PROTOCOLS)


def _is_plain(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return type(leaf) is Tensor and leaf._node is None and leaf._logits is None
    return type(leaf) is np.ndarray or _is_traced_scalar(leaf) or not (type(leaf) is list or is_input(leaf))


def _is_number_list(value: Any) -> bool:
    """Such a list may be given to NumPy as a whole, which could not be done with a list of traced values."""
    return type(value) is list and all(type(item) in (int, float, bool) or _is_number_list(item) for item in value)


def _static_key(leaf: Any) -> Any:
    """A key that is equal only for interchangeable arguments, which a class's own `==` does not promise."""
    kind = type(leaf)
    if kind is float or _is_number_list(leaf):
        return repr(leaf)
    if kind in (tuple, frozenset):
        return kind, *map(_static_key, leaf)
    if kind.__module__ == "builtins" and isinstance(leaf, Mapping):
        return kind, *map(_static_key, leaf.items())
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return kind, *[_static_key(getattr(leaf, field.name, None)) for field in dataclasses.fields(leaf)]
    if kind.__module__.partition(".")[0] in _COMPARED_BY_VALUE:
        with contextlib.suppress(TypeError, ValueError):  # It may not be hashable.
            return kind, hash(leaf), leaf
    return kind, id(leaf)  # Its version keeps it alive, so no other object can get this id.
