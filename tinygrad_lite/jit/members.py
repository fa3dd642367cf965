"""Static attribute lookup, and the members that Python or trusted code may use without naming them in user code."""

import annotationlib
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.jit import trust
from tinygrad_lite.jit.guard import MISSING
from tinygrad_lite.state import Cell


def look_up(owner: Any, key: str) -> Any:
    """An attribute as it is stored, or MISSING if there is none or the class overrides `__getattribute__`."""
    kind = type(owner)
    if type(kind.__getattribute__) is not types.WrapperDescriptorType:
        return MISSING
    may_have = isinstance(owner, type) or hasattr(kind, key) or key in getattr(owner, "__dict__", ())
    return inspect.getattr_static(owner, key, MISSING) if may_have else MISSING


def is_descriptor(member: Any) -> bool:
    """Whether reading this member of a class gives something else."""
    return hasattr(type(member), "__get__")


def python_bases(kind: type) -> list[type]:
    """A class and those that it inherits from, as far as they are written in Python."""
    return [base for base in kind.__mro__ if not trust.is_native(base)]


@trust.per_class
def trusted_names(kind: type) -> frozenset[str]:
    """The attributes that a class's trusted bases define, and so may read in code that is not monitored."""
    names: set[str] = set()
    for base in kind.__mro__:
        if trust.is_trusted(base.__module__):
            annotations = annotationlib.get_annotations(base, format=annotationlib.Format.STRING)
            names.update(vars(base), annotations, vars(base).get("__static_attributes__", ()))
    return frozenset(name for name in names if not name.startswith(("__", "_abc_")))


def implicit_members(kind: type) -> Iterator[tuple[type, str, Any]]:
    """The members that Python or trusted code may use implicitly, each with the class on which to look it up."""
    shadowed: set[str] = set()
    for base in python_bases(kind):
        for key, member in list(vars(base).items()):
            is_hook = key.startswith("__") and (callable(member) or is_descriptor(member) or "array" in key)
            is_cached = key == "__subclasshook__"  # `abc` asks it once for each class, in eager code too.
            if (is_hook or key in trusted_names(kind)) and type(member) not in trust.SLOTS and not is_cached:
                yield base if key in shadowed else kind, key, member
            shadowed.add(key)


def functions_of(member: Any) -> list[types.FunctionType]:
    """The Python functions behind a method or a property."""
    parts = trust.PARTS[type(member)] if type(member) in (property, staticmethod, classmethod) else ()
    return [each for each in (member, *[getattr(member, part) for part in parts]) if type(each) is types.FunctionType]


def is_module(value: Any) -> bool:
    """Whether a value is an `nn.Module`, which finds its parameters by walking all its attributes."""
    return "named_tensors" in trusted_names(type(value))


def holds_parameters(value: Any, depth: int = 3) -> bool:
    """Whether a value is a Tensor that is trained or a Module, or a container that starts with some."""
    if isinstance(value, (dict, list, tuple)):
        items: Iterable[Any] = value.values() if isinstance(value, dict) else value
        return depth > 0 and any(holds_parameters(item, depth - 1) for item in itertools.islice(items, 8))
    return value.requires_grad if isinstance(value, Tensor) else is_module(value)


def holds_only_cells(value: Any) -> bool:
    """Whether a value is one of the dicts in which the library keeps its own cells, such as an optimizer's state."""
    if type(value) is not dict:
        return False
    inner = [item.values() if type(item) is dict else [item] for item in value.values()]
    kinds = set(map(type, itertools.chain(*inner)))
    return bool(kinds) and all(issubclass(kind, Cell) and not issubclass(kind, Tensor) for kind in kinds)
