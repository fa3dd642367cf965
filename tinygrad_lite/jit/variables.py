"""The places in which Python holds a value, behind one way to read and to restore them."""

import contextlib
import functools
import keyword
from collections.abc import Callable
from typing import Any, NamedTuple

from tinygrad_lite.jit.conditions import Condition

MISSING = object()


class Variable(NamedTuple):
    """A place that holds one value, or MISSING. `shortcut` reads it more quickly, but may raise if it is gone."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], object]
    shortcut: Condition | None = None


def is_identifier(name: str) -> bool:
    """Whether a name can follow a dot in source code."""
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def entry_of(name: str, namespace: dict[str, Any], key: str) -> Variable:
    """A key of a dict, such as a module's globals."""

    def put(value: Any) -> None:
        namespace[key] = value
        if value is MISSING:
            del namespace[key]

    shortcut = ("{}[{}]", namespace, key) if key in namespace else ("{}.get({}, {})", namespace, key, MISSING)
    return Variable(name, functools.partial(namespace.get, key, MISSING), put, shortcut)


def member_of(kind: type, name: str) -> Variable:
    """What a class itself holds under a name."""
    getter = functools.partial(vars(kind).get, name, MISSING)  # `getattr` would run a descriptor.
    return Variable(f"{kind.__name__}.{name}", getter, functools.partial(setattr, kind, name))


def attribute_of(name: str, owner: Any, attribute: str) -> Variable:
    """An attribute that need not lie in a dict, such as a slot."""

    def get() -> Any:
        with contextlib.suppress(AttributeError, ValueError):
            return getattr(owner, attribute)
        return MISSING

    # A closure cell that is not yet filled raises ValueError, and so needs the slower getter.
    getter = get if get() is MISSING else functools.partial(getattr, owner, attribute, MISSING)
    shortcut = (f"{{}}.{attribute}", owner) if is_identifier(attribute) and getter is not get else None

    def put(value: Any) -> None:
        setattr(owner, attribute, value)
        if value is MISSING:
            delattr(owner, attribute)

    return Variable(name, getter, put, shortcut)
