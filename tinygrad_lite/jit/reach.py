"""Escape analysis for a running trace: follows each access to the values that it reads, and adds guards for them.

An access with a known path watches that path and no more, so a trainer may keep a growing log beside its model. The
value at the end of a path *escapes*: any code may now get at it. A container that escapes is watched in full. An
object is not, since code has to name an attribute to read it; but a path from a computed value, as in `f().rate`,
must then be tried on every object that has escaped.
"""

import abc
import functools
import itertools
import operator
import types
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.errors import TraceError, user_line
from tinygrad_lite.jit import members, trust
from tinygrad_lite.jit.bytecode import Item, Path, Use
from tinygrad_lite.jit.function import Compiled
from tinygrad_lite.jit.guard import MISSING, Guard, get_attribute
from tinygrad_lite.jit.natives import watch_parts
from tinygrad_lite.ops.primitive import Operand
from tinygrad_lite.state import Cell

_METADATA = {"shape", "dtype", "ndim", "size", "itemsize", "nbytes", Use.LENGTH}
_shape_and_dtype = operator.attrgetter("shape", "dtype")


class Reach:
    """The values that existed before a trace and that it has reached so far. With `is_strict`, opaque ones raise."""

    def __init__(self, guard: Guard, is_strict: bool) -> None:
        self._guard, self._is_strict = guard, is_strict
        self.escaped: dict[int, tuple[str, Any]] = {}
        self._queue: deque[tuple[str, Any]] = deque()
        self._first: dict[Hashable, Any] = {}  # What each place held when it was first read.
        self._objects: list[tuple[str, Any]] = []
        self._paths: set[Path] = set()  # Those from computed values.
        self._cells: dict[str, list[types.CellType]] = defaultdict(list)
        self._free_paths: dict[str, set[Path]] = defaultdict(set)
        self._started: dict[int, types.CodeType] = {}
        self._on_start: dict[int, list[Callable[[], None]]] = defaultdict(list)

    def visit_escaped(self) -> None:
        """Watch all that has escaped so far."""
        try:
            while self._queue:
                self._visit(*self._queue.popleft())
        finally:
            self._queue.clear()

    def close(self) -> None:
        """Drop the actions that still wait. They refer to this object, and so would keep it for the cycle collector."""
        self._on_start.clear()

    def has_function(self, code: types.CodeType) -> bool:
        """Whether a function with this code has been reached."""
        return id(code) in self._on_start

    def start(self, code: types.CodeType) -> None:
        """Run the actions that wait for this code to start."""
        if id(code) not in self._started:
            self._started[id(code)] = code
            for action in self._on_start.get(id(code), ()):
                action()

    def escape(self, name: str, value: Any) -> None:
        """Mark a value as escaped, and queue it to be guarded."""
        if id(value) not in self.escaped and not trust.is_atom(value):
            self.escaped[id(value)] = name, value
            self._queue.append((name, value))

    def mark_opaque(self, name: str) -> None:
        """Record a value that cannot be guarded."""
        self._guard.mark_opaque(name)
        if self._is_strict:
            raise TraceError(f"Compiled code cannot watch {self._guard.opaque}")

    def read_entry(self, name: str, container: Any, key: Hashable, path: Path) -> Any:
        """Follow a path from an item that exists, or from any item of a dict. Returns the item, or MISSING."""
        value = container.get(key, MISSING) if isinstance(container, dict) else container[key]
        if (place := (id(container), Item(key))) not in self._first:
            self._guard.entry(name, container, key, value)
        self._read_place(name, place, value, path)
        return value

    def read_free(self, name: str, path: Path) -> None:
        """Follow a path from a closure variable. A frame does not show its cells, so it may be any of that name."""
        if path not in self._free_paths[name]:
            self._free_paths[name].add(path)
            for cell in list(self._cells[name]):
                self._read_cell(name, cell, path)

    def read_local(self, value: Any, path: Path) -> None:
        """Follow a path from a value that the trace holds. It has either escaped, or was made by the trace."""
        kind = type(value)
        if id(value) in self.escaped:
            self._read(self.escaped[id(value)][0], value, path)
        elif trust.is_native(kind) and kind not in (np.ndarray, *trust.IMMUTABLE):  # It may be a proxy.
            self.read_computed(path)
        else:
            self.read_computed(path[1:])
            for base in (
                members.python_bases(kind) if path else ()
            ):  # It may inherit from a class that was there before.
                is_inherited = path[0] in vars(base) and type(vars(base)[str(path[0])]) not in trust.SLOTS
                if id(base) in self.escaped and (is_inherited or path[0] is Use.REFLECTION):
                    self._read_if_present(base.__name__, base, path)

    def read_computed(self, path: Path) -> None:
        """Follow a path from a value that could be anything."""
        for start, step in enumerate(path):
            if (isinstance(step, str) or step is Use.REFLECTION) and (rest := path[start:]) not in self._paths:
                self._paths.add(rest)
                if step == "__subclasses__" or (step in trust.REFLECTIVE and rest[1:] != (Use.CALL,)):
                    self.mark_opaque(str(step))
                for name, owner in list(self._objects):
                    self._read_if_present(name, owner, rest)

    def _read_if_present(self, name: str, owner: Any, path: Path) -> None:
        """Follow a path if the object has what it asks for: `x.log()` cannot mean a list named `log`."""
        found = members.look_up(owner, path[0]) if isinstance(path[0], str) else None
        is_applicable = path[1:] != (Use.CALL,) or callable(found) or members.is_descriptor(found)
        if found is not MISSING and is_applicable:
            self._read(name, owner, path)

    def _read(self, name: str, value: Any, path: Path) -> None:
        step, kind = path[0] if path else None, type(value)
        if step is Use.IDENTITY or value is MISSING:
            pass
        elif kind in (np.ndarray, np.memmap) and step in _METADATA:
            self._guard.result_of(name, value, _shape_and_dtype)
        elif kind in trust.CONTAINERS and step is Use.LENGTH:
            self._guard.result_of(name, value, len)
        elif kind in (dict, list, tuple) and isinstance(step, Item) and _has_item(value, step.key):
            self.read_entry(f"{name}[{step.key!r}]", value, step.key, path[1:])
        elif step is Use.REFLECTION:
            self._reflect(name, value)
        elif step is Use.CALL and kind in trust.ROUTINES and value.__name__ in trust.REFLECTIVE:
            self.escape(name, getattr(value, "__self__", None))  # The observer will see what it is called on.
        elif not (isinstance(step, str) and self._read_attribute(name, value, step, path[1:])):
            self.escape(name, value)
            self.read_computed(path[1:])

    def _read_place(self, name: str, place: Hashable, value: Any, path: Path) -> None:
        first = self._first.setdefault(place, value)
        self._read(name, first, path)
        if value is not first:  # The trace has put something else there, which it has made or which has escaped.
            self.read_computed(path)

    def _read_attribute(self, name: str, owner: Any, key: str, path: Path) -> bool:
        """Follow a path from an attribute. False if reading it runs code, to which the owner then escapes."""
        if (place := (id(owner), key)) not in self._first and not self._watch_attribute(name, owner, key, path):
            return False
        self._read_place(f"{name}.{key}", place, get_attribute(owner, key), path)
        return True

    def _watch_attribute(self, name: str, owner: Any, key: str, path: Path) -> bool:
        found, is_class = members.look_up(owner, key), isinstance(owner, type)
        if found is MISSING or trust.is_atom(owner) or (isinstance(owner, np.ndarray) and type(found) in trust.SLOTS):
            return False
        is_slot, is_own = type(found) in trust.SLOTS, getattr(owner, "__dict__", {}).get(key, MISSING) is found
        if is_slot and get_attribute(owner, key) is not get_attribute(owner, key):  # As with `__dict__` of a class.
            self._read(f"{name}.{key}", get_attribute(owner, key), path)
        elif is_slot or (is_own and not is_class) or not members.is_descriptor(found):
            self._guard.attribute(f"{name}.{key}", owner, key, is_inherited=not (is_slot or is_own))
            return True
        elif type(found) not in trust.ROUTINES:
            is_member = is_class and any(key in vars(base) for base in owner.__mro__)
            self._read_member(owner if is_member else type(owner), key, found)
        elif key.startswith("__") and key in trust.REFLECTIVE and not (is_class and trust.is_native(owner)):
            self._reflect(name, owner)
        else:
            self._read(f"{name}.{key}", found, path)
        return False

    def _read_member(self, kind: type, key: str, member: Any) -> None:
        self._guard.member(kind, key)
        self.escape(f"{kind.__name__}.{key}", member)

    def _read_cell(self, name: str, cell: types.CellType, path: Path) -> None:
        self._guard.attribute(name, cell, "cell_contents")
        self._read_place(name, id(cell), get_attribute(cell, "cell_contents"), path)

    def _reflect(self, name: str, owner: Any) -> None:
        """Watch every attribute, for `getattr` with a computed name. Those of a trusted module need no guard."""
        self.escape(name, owner)
        if isinstance(owner, types.ModuleType) and trust.is_trusted(owner.__name__) and owner is not np.random:
            return
        bases = members.python_bases(owner if isinstance(owner, type) else type(owner))
        inherited = [vars(base) for base in bases if not trust.is_trusted(base.__module__)]
        for key in list(itertools.chain(getattr(owner, "__dict__", ()), *inherited)):
            if not key.startswith(("__", "_abc_")):
                self._read(name, owner, (key,))

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._visit_tensor(name, value)
        elif issubclass(kind, (Operand, Cell)) or members.holds_only_cells(value) or trust.is_output(value):
            pass  # A traced value never changes, and the tracer finds the cells.
        elif trust.is_consumable(kind):
            raise TraceError(
                f"Compiled code cannot take items from `{name}`. Take the item outside and pass it in, or draw from "
                f"tl.random.\n  at {user_line()}"
            )
        elif issubclass(kind, trust.GENERATORS):
            self._guard.generator(name, value)
        elif trust.is_opaque(value):
            self.mark_opaque(name)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind is Compiled:
            self.escape(name, value.__wrapped__)
        else:
            for part in watch_parts(self._guard, name, value):
                self.escape(*part)
            if kind is types.FunctionType:
                self._when_started(value.__code__, functools.partial(self._watch_function, value))
            if kind in (types.FunctionType, types.ModuleType, types.SimpleNamespace) or not trust.is_native(kind):
                self._visit_object(name, value)

    def _visit_tensor(self, name: str, tensor: Tensor) -> None:
        self._guard.tensors.append(tensor)
        self._guard.attribute(f"{name}.requires_grad", tensor, "_node")
        if not trust.is_trusted(type(tensor).__module__):
            self._visit_object(name, tensor)

    def _visit_object(self, name: str, value: Any) -> None:
        kind = type(value)
        self.escape(kind.__name__, kind)
        self._add_object(name, value)
        # These have all their attributes read by code whose lines are not followed.
        is_whole = kind is types.SimpleNamespace or (trust.is_trusted(kind.__module__) and kind is not np.memmap)
        if not (kind is types.FunctionType and trust.is_trusted(value.__globals__.get("__name__"))):
            self._guard.namespace(name, value, is_whole)
        for key in list(getattr(value, "__dict__", vars(kind).get("__slots__", ()) if is_whole else ())):
            if is_whole or key in members.trusted_names(kind):
                self._read(name, value, (key,))
            elif members.is_module(value):
                self._when_started(
                    kind.named_tensors.__code__, functools.partial(self._watch_for_parameters, name, value, key)
                )
                if members.holds_parameters(vars(value)[key]):
                    self._read(name, value, (key,))

    def _watch_for_parameters(self, name: str, module: Any, key: str) -> None:
        """Guard that an attribute which holds no parameters does not gain any."""
        if not members.holds_parameters(vars(module).get(key)):
            self._guard.result_of(f"{name}.{key}", module, lambda it: members.holds_parameters(vars(it).get(key)))

    def _add_object(self, name: str, value: Any) -> None:
        self._objects.append((name, value))
        for path in list(self._paths):
            self._read_if_present(name, value, path)

    def _visit_class(self, kind: type) -> None:
        if trust.is_native(kind):
            return
        self._add_object(kind.__name__, kind)
        if not trust.is_trusted(kind.__module__):
            self._guard.namespace(kind.__name__, kind, is_whole=True)
        for other in (type(kind), *[base for base in kind.__mro__ if not trust.is_trusted(base.__module__)]):
            self.escape(other.__name__, other)
        if isinstance(kind, abc.ABCMeta):
            self.escape(kind.__name__, abc.get_cache_token)
        for owner, key, member in members.implicit_members(kind):
            read = functools.partial(self._read_member, owner, key, member)
            for function in (functions := members.functions_of(member)):
                self._when_started(function.__code__, read)
            if not functions:
                read()

    def _when_started(self, code: types.CodeType, action: Callable[[], None]) -> None:
        self._on_start[id(code)].append(action)
        if id(code) in self._started:
            action()

    def _watch_function(self, function: types.FunctionType) -> None:
        """Watch a function's code, defaults and closure. A notebook's autoreload replaces the code in place."""
        is_trusted = trust.is_trusted(function.__globals__.get("__name__"))  # `functools.wraps` copies `__module__`.
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, part) and not is_trusted:
                self._read(function.__name__, function, (part,))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._cells[name].append(cell)
            for path in [()] if is_trusted else list(self._free_paths[name]):
                self._read_cell(name, cell, path)


def _has_item(container: Any, key: Any) -> bool:
    return key in container if type(container) is dict else type(key) is int and -len(container) <= key < len(container)
