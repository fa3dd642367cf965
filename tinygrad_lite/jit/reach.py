"""Finds the Python values that a function can get at: through its closure, its globals and their attributes.

An attribute counts only if some code within reach mentions its name. So a trainer may keep a growing log or a replay
buffer beside its model without being traced again at every step.
"""

import abc
import argparse
import array
import contextvars
import functools
import io
import itertools
import logging
import operator
import os
import queue
import random
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.jit.caches import MEMOIZED, is_derived, remembered
from tinygrad_lite.jit.mentions import Mentions, global_names, nested, uses
from tinygrad_lite.jit.variables import MISSING, Variable, attribute_of, entry_of, is_identifier, member_of
from tinygrad_lite.jit.wrappers import wrapped
from tinygrad_lite.ops.primitive import Operand
from tinygrad_lite.state import Cell

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype)
_CONTAINERS = (dict, list, set, deque, tuple, frozenset)
_BUFFERS = (bytearray, memoryview, array.array)
_RECORDS = (types.SimpleNamespace, argparse.Namespace)
_CONSUMED = (Iterator, queue.Queue, queue.SimpleQueue)
# Objects from these packages, such as a sparse matrix or a fitted scaler, compute from the arrays that they hold.
_NUMERICAL = {"numpy", "scipy", "sklearn"}
_NUMERICAL_PARTS = (np.ndarray, np.generic, int, float, types.FunctionType)
# Code from these packages is taken to keep no state of its own that a trace depends on.
_TRUSTED = sys.stdlib_module_names | _NUMERICAL | {"tinygrad_lite", "pandas"}


class Reach:
    """What can be reached from some roots, sorted by how a change to it shows. Each thing comes with its name."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.variables: list[Variable] = []
        self.containers: list[tuple[str, Any]] = []
        self.namespaces: list[tuple[str, Any]] = []  # Only their set of names matters.
        self.arrays: list[tuple[str, Any]] = []
        self.generators: list[tuple[str, Any]] = [("random", random), ("np.random", np.random)]
        self.memoized: list[Any] = []  # Functions under `lru_cache`.
        self.readings: set[Callable[[], Any]] = set()  # What they return is compared, but never put back.
        self.iterators: list[str] = []
        self.tensors: list[Tensor] = []
        self.user_code: list[types.CodeType] = []
        self.own_classes: list[type] = []  # The library's, which are watched as wholes.
        self._mentions = Mentions()
        self._user_packages: set[str] = set()
        self._classes: dict[int, type] = {}
        self._own_modules: list[types.ModuleType] = []
        self._records: list[Any] = []
        self._searched: set[int] = set()  # The classes whose subclasses are watched.
        self._seen: dict[int, Any] = {}
        self._queue = deque((getattr(root, "__name__", type(root).__name__), root) for root in roots)
        self._unnamed: list[tuple[str, Variable, bool]] = []
        self._user_packages |= {_package(getattr(root, "__module__", None)) for _, root in self._queue} - _TRUSTED
        self._walk()

    def _walk(self) -> None:
        while self._queue:
            while self._queue:
                name, value = self._queue.popleft()
                if not _is_atom(value) and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(name, value)
            self._reconsider()

    def _reconsider(self) -> None:
        """Take up what was passed over, as far as the code found since then may use it."""
        mentions, waiting, self._unnamed = self._mentions, self._unnamed, []
        if mentions.spells or (mentions.compares and self._may_compare_records()):
            mentions.names.update(*map(vars, self._records))
        for offer in waiting:
            self._offer(*offer)
        for module in self._own_modules:
            for name in mentions.user_names & vars(module).keys():
                if isinstance(value := vars(module)[name], (type, types.ModuleType)) and _is_ours(value):
                    self._enqueue_new(name, value)
        for kind in self._classes.values():
            if mentions.constructs and self._is_users(kind.__module__):
                self._enqueue_new(kind.__name__, kind)
            if "__subclasses__" in mentions.names and (_is_ours(kind) or self._is_users(kind.__module__)):
                self._watch_subclasses(kind)

    def _enqueue_new(self, name: str, value: Any) -> None:
        if id(value) not in self._seen:
            self._queue.append((name, value))

    def _may_compare_records(self) -> bool:
        """`==` reads all attributes of two namespaces, in code that is not followed. One may be made on the spot."""
        makers = {"SimpleNamespace", "Namespace", "copy", "deepcopy"}
        may_make = self._mentions.constructs or not makers.isdisjoint(self._mentions.user_names)
        return len(self._records) > 1 or may_make or any(id(kind) in self._seen for kind in _RECORDS)

    def _watch_subclasses(self, kind: type) -> None:
        if id(kind) not in self._searched:
            self._searched.add(id(kind))
            subclasses: Callable[[], list[type]] = functools.partial(type.__subclasses__, kind)
            self.readings.add(subclasses)
            self._queue.extend((each.__name__, each) for each in subclasses())

    def _visit(self, name: str, value: Any) -> None:
        if type(value) in weakref.ProxyTypes:  # Only a bound method gives away what a proxy stands for.
            self._queue.append((name, getattr(value.__repr__, "__self__", None)))
        elif isinstance(value, Tensor):
            self.tensors.append(value)
            self.variables.append(attribute_of(f"{name}.requires_grad", value, "_node"))
            self._visit_if_users(name, value)
        elif isinstance(value, Operand):
            pass  # A traced value never changes.
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
            self._visit_constructor(value)
        elif isinstance(value, types.ModuleType):
            self._visit_module(name, value)
        elif isinstance(value, (np.random.Generator, np.random.RandomState, random.Random)):
            self.generators.append((name, value))
        elif isinstance(value, _BUFFERS) or hasattr(type(value), "__array__"):
            self._visit_array(name, value)
        elif isinstance(value, _CONSUMED) and not isinstance(value, io.IOBase):
            self.iterators.append(name)
        elif isinstance(value, (operator.attrgetter, operator.methodcaller)):
            self._mentions.reflects = True
        elif isinstance(value, MEMOIZED):
            self._visit_memoized(name, value)
        elif not _is_only_cells(value):
            if isinstance(value, _CONTAINERS):
                self._visit_container(name, value)
            if type(value) not in _CONTAINERS:
                self._queue.extend((name, each) for each in wrapped(value))
                self._visit_object(name, value)

    def _visit_module(self, name: str, module: types.ModuleType) -> None:
        if _is_ours(module):
            self._own_modules.append(module)
        elif _package(module.__name__) not in _TRUSTED - {"os"}:
            self._offer_all(name, vars(module), module)

    def _visit_array(self, name: str, value: Any) -> None:
        self.arrays.append((name, value))
        if isinstance(value, np.ndarray) and hasattr(value, "mask"):
            self._watch(attribute_of(f"{name}.mask", value, "_mask"))
        if isinstance(value, np.ndarray) and value.dtype == object:
            self._queue.extend((name, item) for item in value.flat)
        if hasattr(type(value), "axes"):  # The labels of a frame never change, but may be replaced.
            self.variables += [attribute_of(f"{name}.{labels}", value, labels) for labels in ("index", "columns")]
            self._queue.append((f"{name}.attrs", getattr(value, "attrs", None)))
        self._visit_if_users(name, value)

    def _visit_memoized(self, name: str, function: Any) -> None:
        """Callers share a remembered result, so one of them may change it."""
        self._queue.append((name, function.__wrapped__))
        if self._is_users(function.__module__):
            self.memoized.append(function)
            self._queue.extend((f"{name}()", each) for each in remembered(function))

    def _visit_if_users(self, name: str, value: Any) -> None:
        """A user's own kind of array or Tensor may have attributes beside its elements."""
        if self._is_users(type(value).__module__):
            self._visit_object(name, value)

    def _visit_function(self, function: types.FunctionType) -> None:
        codes = list(nested(function.__code__))
        names = {name for code in codes for name in code.co_names}
        self._mentions.names |= names
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if is_derived(function, name):
                self.readings.add(abc.get_cache_token)  # Dispatch also depends on what abstract classes have adopted.
            else:
                self._watch(attribute_of(name, cell, "cell_contents"))
        if function is os.getenv:
            self._queue.append(("os.environ", os.environ))
        if not self._is_users(function.__globals__.get("__name__")):
            return
        self.user_code += codes
        for code in codes:
            self._mentions.read(code)
        for name in names & function.__globals__.keys() | global_names(codes):
            self._watch(entry_of(name, function.__globals__, name))
        if uses(codes, "IMPORT_NAME"):  # Then its modules are not globals.
            self._visit_imports(names, function.__globals__.get("__package__") or "")
        if function.__name__ in names.union(function.__code__.co_freevars):  # It may give itself new attributes.
            self.namespaces.append((function.__name__, function))
        for part in ("__code__", "__defaults__", "__kwdefaults__"):  # A notebook's autoreload replaces them in place.
            if getattr(function, part):
                self._watch(attribute_of(f"{function.__name__}.{part}", function, part))
        self._offer_all(function.__name__, vars(function), function)

    def _visit_imports(self, names: set[str], package: str) -> None:
        """The modules that these names may stand for, as they are or relative to a package or one of its parents."""
        parents = list(itertools.accumulate(package.split("."), "{}.{}".format))
        for name in {*names, *parents, *map(".".join, itertools.product(parents, names))}:
            if name in sys.modules:
                self._queue.append((name, sys.modules[name]))
            elif not name.startswith("."):
                self.readings.add(functools.partial(sys.modules.get, name))  # The trace may be the first to import it.

    def _visit_class(self, kind: type) -> None:
        if id(kind) in self._classes:
            return
        self._classes[id(kind)] = kind
        for other in (*kind.__bases__, type(kind)):
            self._visit_class(other)
        if _is_ours(kind):
            self._visit_own_class(kind)
        elif self._is_users(kind.__module__):
            for name in vars(kind).keys() - {"__init__", "__dict__", "__weakref__", "__doc__", "__annotations__"}:
                if not is_derived(kind, name):
                    self._offer(name, member_of(kind, name))
            self.namespaces.append((kind.__name__, kind))
            if isinstance(kind, abc.ABCMeta):
                self.readings.add(abc.get_cache_token)

    def _visit_own_class(self, kind: type) -> None:
        """Our own methods keep no state, but what a user has put in their place may."""
        for member in vars(kind).values():
            self._mentions.names.update(getattr(getattr(member, "__code__", None), "co_names", ()))
        if issubclass(kind, tuple):  # Python writes the methods of a named tuple.
            return
        self.own_classes.append(kind)
        for name, member in vars(kind).items():
            for part in wrapped(member) or [member]:
                # `functools.wraps` copies `__module__`, so only its globals tell whose a function is.
                home = getattr(part, "__globals__", {}).get("__name__")
                if _package(home) not in _TRUSTED and (callable(part) or not name.startswith("__")):
                    self._queue.append((f"{kind.__name__}.{name}", part))

    def _visit_constructor(self, kind: type) -> None:
        """A class that is held may be called. Not so that of any instance, as a constructor names every attribute."""
        for base in kind.__mro__:
            if "__init__" in vars(base) and self._is_users(base.__module__):
                self._watch(member_of(base, "__init__"))

    def _visit_container(self, name: str, container: Any) -> None:
        if not isinstance(container, (tuple, frozenset)):
            self.containers.append((name, container))
        items = container.items() if isinstance(container, dict) else enumerate(container)
        self._queue.extend((f"{name}[{_label(key)}]", item) for key, item in items if not _is_atom(item))
        if isinstance(container, dict):
            self._queue.extend((f"a key of {name}", key) for key in container if not _is_atom(key))

    def _visit_object(self, name: str, value: Any) -> None:
        kind = type(value)
        self._visit_class(kind)
        if isinstance(value, _RECORDS):
            self._records.append(value)
        elif isinstance(value, types.BuiltinMethodType):
            self._mentions.read_builtin(value)
        elif isinstance(value, classmethod):  # It is handed the class.
            self._mentions.constructs = True
        elif isinstance(value, logging.Logger):
            self.readings.add(value.getEffectiveLevel)
        attributes = getattr(value, "__dict__", None)
        if isinstance(value, contextvars.ContextVar):
            self._watch(Variable(name, functools.partial(value.get, MISSING), value.set))
        elif isinstance(value, threading.Event):  # Another thread may have set it, so that is never undone.
            self._watch(Variable(name, value.is_set, bool))
        elif isinstance(attributes, dict) and "__wrapped__" in attributes and not self._is_users(kind.__module__):
            self._queue.append((name, attributes["__wrapped__"]))
        elif isinstance(attributes, dict):
            self._offer_all(name, attributes, value)
        for base in kind.__mro__:
            for slot, member in (
                vars(base).items() if "__slots__" in vars(base) and self._is_users(base.__module__) else ()
            ):
                if isinstance(member, types.MemberDescriptorType):
                    self._offer(slot, attribute_of(f"{name}.{slot}", value, slot))

    def _is_users(self, module: str | None) -> bool:
        """Whether to follow a module's code. Of installed packages, only those that build on this library are."""
        package, namespace = _package(module), getattr(sys.modules.get(str(module)), "__dict__", {})
        if package not in _TRUSTED and package not in self._user_packages:
            # The package is asked, since native modules and made-up ones, as in PyTorch, have no file of their own.
            is_installed = "-packages" in str(getattr(sys.modules.get(package), "__spec__", None))
            if not is_installed or any(map(_is_ours, list(namespace.values()))):
                self._user_packages.add(package)
        return package in self._user_packages

    def _offer_all(self, name: str, attributes: dict[str, Any], owner: Any) -> None:
        module = owner.__name__ if isinstance(owner, types.ModuleType) else type(owner).__module__
        is_plain = self._is_users(module) or _package(module) in ("types", "argparse", "builtins", "_thread")
        # These read their own attributes in code that is not followed.
        everything = isinstance(owner, (Mapping, Sequence, Set)) or _package(module) in ("tinygrad_lite", "sklearn")
        if (is_plain and module != "builtins") or everything:
            self.namespaces.append((name, owner))
        for attribute, value in list(attributes.items()):
            variable = entry_of(f"{name}.{attribute}", attributes, attribute)
            if not hasattr(type(owner), attribute) and is_identifier(attribute):
                variable = variable._replace(shortcut=(f"{{}}.{attribute}", owner))
            is_data = _package(module) in _NUMERICAL and isinstance(value, _NUMERICAL_PARTS)
            if everything or is_data or _holds_cells(value):  # Parameters are found by walking, whatever their names.
                self._watch(variable)
            elif not attribute.startswith("__") and not is_derived(owner, attribute):
                self._offer(attribute, variable, is_plain)

    def _offer(self, attribute: str, variable: Variable, is_plain: bool = True) -> None:
        if (self._mentions.reflects and is_plain) or attribute in self._mentions.names or attribute.startswith("__"):
            self._watch(variable)
        else:
            self._unnamed.append((attribute, variable, is_plain))

    def _watch(self, variable: Variable) -> None:
        self.variables.append(variable)
        if variable.name != "__class__":  # That is there for `super()`, and does not make the class one that is called.
            self._queue.append((variable.name, variable.get()))


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def _is_atom(value: Any) -> bool:
    """Whether a value cannot change. A subclass, such as an `IntEnum`, has attributes, and a record is a view."""
    return isinstance(value, _ATOMS) and not hasattr(value, "__dict__") and not isinstance(value, np.void)


def _is_ours(value: Any) -> bool:
    if isinstance(value, (type, types.FunctionType)):
        return _package(value.__module__) == "tinygrad_lite"
    return isinstance(value, types.ModuleType) and _package(value.__name__) == "tinygrad_lite"


def _holds_cells(value: Any, depth: int = 3) -> bool:
    """Whether a value is a leaf Tensor or a Module, or a container that starts with some."""
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and any(_holds_cells(item, depth - 1) for item, _ in zip(items, range(8), strict=False))
    return value.requires_grad if isinstance(value, Tensor) else hasattr(type(value), "named_parameters")


def _is_only_cells(value: Any) -> bool:
    """Whether a value is a cell, or one of the dicts in which the library keeps its own. The tracer finds those."""
    if type(value) is dict:
        inner = [item.values() if type(item) is dict else [item] for item in value.values()]
        kinds = set(map(type, itertools.chain(*inner)))
        return bool(kinds) and all(issubclass(kind, Cell) and not issubclass(kind, Tensor) for kind in kinds)
    return isinstance(value, Cell)


def _label(key: Any) -> str:
    return repr(key) if isinstance(key, _ATOMS) else "…"
