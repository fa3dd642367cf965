"""Guards for the contents of built-in and extension types: containers, arrays, bound methods and caches."""

import abc
import contextvars
import copyreg
import gc
import itertools
import operator
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_lite.jit import trust
from tinygrad_lite.jit.guard import MISSING, Guard

# An array that is larger is opaque: tracing again is quicker than comparing it, and needs no copy.
_LARGEST_ARRAY = 32 * 1024 * 1024


def watch_parts(guard: Guard, name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Have the guard watch what a value of a known kind holds, and yield those parts with their names."""
    kind = type(value)
    if value is copyreg.dispatch_table:  # Every copy consults it, and it lists the native classes of all packages.
        return
    if value is abc.get_cache_token:  # It changes when a virtual subclass is registered.
        guard.result_of(name, value, operator.call)
    elif kind in trust.ROUTINES or kind is types.MethodType:
        yield from _bound_parts(name, value)
    elif issubclass(kind, (*trust.CONTAINERS, types.MappingProxyType)):
        guard.items(name, value, can_undo=kind is not types.MappingProxyType)
        yield from _items(name, value)
    elif issubclass(kind, trust.FROZEN_CONTAINERS):
        yield from _items(name, value)
    elif issubclass(kind, (np.ndarray, np.void)):
        guard.mark_opaque(name) if value.nbytes > _LARGEST_ARRAY else guard.contents(name, value)
    elif issubclass(kind, weakref.ref):
        guard.result_of(name, value, lambda reference: weakref.ref.__call__(reference) is None)
        yield name, weakref.ref.__call__(value)
    elif kind is contextvars.ContextVar:
        guard.variable(name, value, value.get(MISSING))
        yield name, value.get(None)
    elif kind is trust.MEMOIZED and not trust.is_trusted(value.__module__):
        yield from _cached(guard, name, value)
    for base in kind.__mro__:
        yield from [(name, getattr(value, part)) for part in trust.PARTS.get(base, ())]


def _bound_parts(name: str, routine: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(owner := getattr(routine, "__self__", None), types.ModuleType):
        yield name, owner
    if not isinstance(owner, trust.GENERATORS):  # Its state shows all that its methods do.
        yield name, getattr(routine, "__func__", None)


def _items(name: str, container: Any) -> Iterator[tuple[str, Any]]:
    pairs = list(container.items() if hasattr(type(container), "keys") else enumerate(container))
    for key, item in itertools.filterfalse(lambda pair: all(map(trust.is_atom, pair)), pairs):
        yield f"{name}[{repr(key) if trust.is_atom(key) else '…'}]", item
        yield f"a key of {name}", key


def _cached(guard: Guard, name: str, function: Any) -> Iterator[tuple[str, Any]]:
    """Callers of an `lru_cache` share its results, and so may change them. Anything that it refers to may be one."""
    guard.result_of(name, function, lambda function: function.cache_info().misses)
    for part in gc.get_referents(function):
        if type(part) is not dict:
            yield f"{name}()", part
        elif part is not vars(function):  # It may be the cache's own table, which must never be put back.
            guard.items(name, part, can_undo=False)
            yield from _items(name, part)
