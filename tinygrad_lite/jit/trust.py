"""Allowlists of the code, types and native callables whose behaviour a guard can check. All else is opaque."""

import builtins
import collections
import contextvars
import functools
import importlib
import io
import operator
import os
import queue
import random
import re
import string.templatelib
import sys
import sysconfig
import threading
import time
import types
import typing
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

# Their code keeps no state that a trace could depend on, so its lines need not be followed.
_TRUSTED_PACKAGES = {"tinygrad_lite", "numpy", "abc", "re", "typing"}
# Their native functions and classes depend on their arguments alone, but for those in `_IMPURE`.
_PURE_MODULES = _TRUSTED_PACKAGES | {"builtins", "math", "cmath", "operator", "itertools", "functools", "collections"}
_PURE_MODULES |= {"bisect", "heapq", "random", "string", "struct", "types", "warnings", "weakref"}
_IMPURE = [
    *(eval, exec, globals, locals, input, breakpoint, __import__, importlib.import_module),
    *(operator.attrgetter, operator.methodcaller, vars(type)["__subclasses__"]),
    *(np.load, np.loadtxt, np.genfromtxt, np.fromfile, np.fromregex, np.lib.format.open_memmap, np.datetime64),
]
_INSTALLED = tuple(os.path.join(sysconfig.get_path(each), "") for each in ("stdlib", "purelib", "platlib"))

# Native callables that read attributes which no line names. They are followed only where a line calls them itself.
REFLECTIVE = {"getattr", "hasattr", "setattr", "delattr", "vars", "dir", "format", "format_map"}
REFLECTIVE |= {"__getattribute__", "__setattr__", "__delattr__", "__getstate__", "__reduce__", "__reduce_ex__"}

_SCALARS = {types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range}
IMMUTABLE = *_SCALARS, np.generic, np.dtype
CONTAINERS = dict, list, set, collections.deque
GENERATORS = np.random.Generator, np.random.RandomState, random.Random
FROZEN_CONTAINERS: tuple[type, ...] = tuple, frozenset, getattr(builtins, "frozendict", tuple)
MEMOIZED = type(functools.cache(abs))
ROUTINES = (
    *(types.BuiltinFunctionType, types.MethodWrapperType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.ClassMethodDescriptorType, np.ufunc, type(np.sum), type(np.random.default_rng)),
)
SLOTS = types.MemberDescriptorType, types.GetSetDescriptorType

# Native kinds that hold nothing but these attributes.
PARTS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    collections.defaultdict: ("default_factory",),
    string.templatelib.Template: ("values",),
}
_INERT = (
    *(object, type, types.ModuleType, types.FunctionType, types.SimpleNamespace, types.CodeType, types.CellType),
    *(types.MethodType, types.NotImplementedType, types.GenericAlias, types.UnionType, typing.Generic, re.Pattern),
    *(typing.TypeVar, typing.TypeAliasType, threading.Lock, type(threading.RLock())),
    *(collections.OrderedDict, weakref.ref),
    *(contextvars.ContextVar, types.MappingProxyType, np.ndarray, MEMOIZED),
    *(getattr(types, "LazyImportType", object), getattr(builtins, "sentinel", object)),  # New in Python 3.15.
)
_KNOWN = {*_INERT, *IMMUTABLE, *CONTAINERS, *FROZEN_CONTAINERS, *PARTS, *ROUTINES, *SLOTS}

_CLOCKS = {"time", "monotonic", "perf_counter", "process_time", "thread_time", "now", "utcnow", "today", "urandom"}
_LOGGING = {"debug", "info", "warning", "error", "exception", "critical", "log"}


def is_trusted(module: object) -> bool:
    """Whether the module of this name belongs to this library, or to another whose lines are not followed."""
    return str(module).partition(".")[0] in _TRUSTED_PACKAGES


def is_installed(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of the standard library, of an installed package or of generated code."""
    return str(namespace.get("__file__")).startswith(_INSTALLED) or namespace.get("__name__") not in sys.modules


def per_class[Result](function: Callable[[type], Result]) -> Callable[[type], Result]:
    """Memoize a function of a class, without keeping the class alive."""
    cache: weakref.WeakKeyDictionary[type, Result] = weakref.WeakKeyDictionary()
    return lambda kind: cache[kind] if kind in cache else cache.setdefault(kind, function(kind))


@per_class
def is_native(kind: type) -> bool:
    """Whether a class is not written in Python, so that its instances may hold more than their attributes."""
    return getattr(vars(kind).get("__new__"), "__self__", None) is kind or any(
        type(member) in (*ROUTINES, types.GetSetDescriptorType) and getattr(member, "__objclass__", None) is kind
        for name, member in vars(kind).items()
        if name not in ("__dict__", "__weakref__")
    )


def is_atom(value: Any) -> bool:
    """Whether a value cannot change. A subclass, such as an `IntEnum`, has attributes, and a record is a view."""
    kind = type(value)
    return kind in _SCALARS or (issubclass(kind, IMMUTABLE) and kind is not np.void and is_native(kind))


def is_opaque(value: Any) -> bool:
    """Whether a value holds, or as a callable reads, more than a guard can see."""
    kind = type(value)
    if any(value is each for each in _IMPURE):
        return True
    if issubclass(kind, type):
        return any(is_native(base) and not _is_pure(base) for base in value.__mro__)
    if kind in ROUTINES:
        return not _is_pure(value) or value.__name__ in (*REFLECTIVE, "__subclasses__")
    if issubclass(kind, (np.ndarray, np.void)) and value.dtype.hasobject:
        return True
    natives = [base for base in kind.__mro__ if base not in _KNOWN and is_native(base)]
    # A named tuple's fields and the entries of an `lru_cache` have types without public names.
    return not issubclass(kind, IMMUTABLE) and any(
        base.__module__ not in ("collections", "functools") for base in natives
    )


def _is_pure(native: Any) -> bool:
    """Whether a native function or class reads nothing but its arguments, and the object that it is bound to."""
    if type(native) is np.ufunc:  # `np.frompyfunc` makes one that hides a function, and has only a loop for objects.
        return any("O" not in loop for loop in native.types)
    if native is time.sleep or native is np.random.default_rng or native in _KNOWN:
        return True
    module = str(getattr(getattr(native, "__objclass__", native), "__module__", None) or "builtins")
    is_global_stream = (
        module.startswith("numpy.random") and not isinstance(native, type) and "." not in native.__qualname__
    )
    return re.split(r"[._]", module.lstrip("_"))[0] in _PURE_MODULES and not is_global_stream


def is_consumable(kind: type) -> bool:
    """Whether using a value consumes it, as with an iterator, which can be neither guarded nor undone.

    Weak proxies are excluded: they define `__next__` whatever they refer to.
    """
    is_stream = issubclass(kind, (Iterator, queue.Queue, queue.SimpleQueue, random.SystemRandom))
    return is_stream and not issubclass(kind, (io.IOBase, *weakref.ProxyTypes))


def is_clock(function: Any) -> bool:
    """Whether a callable reads a clock or the system's entropy."""
    return type(function) is types.BuiltinFunctionType and function.__name__.removesuffix("_ns") in _CLOCKS


def is_output(value: object) -> bool:
    """Whether this is a function or a stream that only writes output, which happens while tracing and not later."""
    is_sink = issubclass(type(value), io.IOBase) and not value.closed and not value.readable()  # type: ignore[attr-defined]
    # By name, since importing `logging` would slow a first call.
    if type(value) is types.FunctionType and value.__globals__.get("__name__") == "logging":
        return value.__qualname__.removeprefix("Logger.") in _LOGGING
    return is_sink or any(value is each for each in (print, warnings.warn, sys.stdout, sys.stderr))
