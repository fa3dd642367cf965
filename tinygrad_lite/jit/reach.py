"""Follows each access of a running trace to the values that it uses, and has the guard watch them.

An access with a known path watches that path and no more, so a trainer may keep a growing log beside its model. The
value at the end of a path *escapes*: any code may now get at it. A container that escapes is watched in full. An
object is not, since code has to name an attribute to read it; but a path from a computed value, as in `f().rate`,
must then be tried on every object that has escaped.
"""

import abc
import contextvars
import copyreg
import functools
import gc
import inspect
import itertools
import operator
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.errors import TraceError, user_line
from tinygrad_lite.jit import trust
from tinygrad_lite.jit.bytecode import Item, Path, Use
from tinygrad_lite.jit.function import Compiled
from tinygrad_lite.jit.guard import MISSING, Guard, get_attribute
from tinygrad_lite.ops.primitive import Operand
from tinygrad_lite.state import Cell

# An array that is larger is opaque: tracing again is quicker than comparing it, and needs no copy.
_LARGEST_ARRAY = 32 * 1024 * 1024
_METADATA = {"shape", "dtype", "ndim", "size", "itemsize", "nbytes", Use.LENGTH}
_form = operator.attrgetter("shape", "dtype")


class Reach:
    """The values that existed before a trace, as far as it has got at them. `is_strict` refuses opaque ones."""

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

    def settle(self) -> None:
        """Watch all that has escaped so far."""
        try:
            while self._queue:
                self._visit(*self._queue.popleft())
        finally:
            self._queue.clear()

    def has_function(self, code: types.CodeType) -> bool:
        """Whether a function with this code has been reached."""
        return id(code) in self._on_start

    def start(self, code: types.CodeType) -> None:
        """Take note of code that is about to run."""
        if id(code) not in self._started:
            self._started[id(code)] = code
            for action in self._on_start.get(id(code), ()):
                action()

    def escape(self, name: str, value: Any) -> None:
        """Take note of a value that code has got hold of."""
        if id(value) not in self.escaped and not _is_atom(value):
            self.escaped[id(value)] = name, value
            self._queue.append((name, value))

    def distrust(self, name: str) -> None:
        """Take note of something opaque."""
        self._guard.distrust(name)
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
            for base in _python_bases(kind) if path else ():  # It may inherit from a class that was there before.
                is_inherited = path[0] in vars(base) and type(vars(base)[str(path[0])]) not in trust.SLOTS
                if id(base) in self.escaped and (is_inherited or path[0] is Use.REFLECTION):
                    self._try(base.__name__, base, path)

    def read_computed(self, path: Path) -> None:
        """Follow a path from a value that could be anything."""
        for start, step in enumerate(path):
            if (isinstance(step, str) or step is Use.REFLECTION) and (rest := path[start:]) not in self._paths:
                self._paths.add(rest)
                if step == "__subclasses__" or (step in trust.REFLECTIVE and rest[1:] != (Use.CALL,)):
                    self.distrust(str(step))
                for name, owner in list(self._objects):
                    self._try(name, owner, rest)

    def _try(self, name: str, owner: Any, path: Path) -> None:
        """Follow a path if the object has what it asks for: `x.log()` cannot mean a list named `log`."""
        if path[0] is Use.REFLECTION:
            self._reflect(name, owner)
        elif isinstance(path[0], str) and (found := _look_up(owner, path[0])) is not MISSING:
            if path[1:] != (Use.CALL,) or callable(found) or hasattr(type(found), "__get__"):
                self._read(name, owner, path)

    def _read(self, name: str, value: Any, path: Path) -> None:
        step, kind = path[0] if path else None, type(value)
        if step is Use.IDENTITY or value is MISSING:
            pass
        elif kind in (np.ndarray, np.memmap) and step in _METADATA:
            self._guard.reading(name, value, _form)
        elif kind in trust.CONTAINERS and step is Use.LENGTH:
            self._guard.reading(name, value, len)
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
        """Follow a path from an attribute. False if that takes code, which then gets hold of the owner."""
        if (place := (id(owner), key)) not in self._first and not self._watch_attribute(name, owner, key, path):
            return False
        self._read_place(f"{name}.{key}", place, get_attribute(owner, key), path)
        return True

    def _watch_attribute(self, name: str, owner: Any, key: str, path: Path) -> bool:
        found = _look_up(owner, key)
        if found is MISSING or _is_atom(owner) or issubclass(type(owner), np.ndarray) and type(found) in trust.SLOTS:
            return False
        is_class = isinstance(owner, type)
        is_own = getattr(owner, "__dict__", {}).get(key, MISSING) is found
        if type(found) in trust.SLOTS and get_attribute(owner, key) is get_attribute(owner, key):
            self._guard.attribute(f"{name}.{key}", owner, key, get_attribute(owner, key))
            return True
        if (is_own and not is_class) or not hasattr(type(found), "__get__"):
            self._guard.attribute(f"{name}.{key}", owner, key, found, is_inherited=not is_own)
            return True
        kind = owner if is_class and any(key in vars(base) for base in owner.__mro__) else type(owner)
        if type(found) in trust.SLOTS:  # It makes a new value each time, as `__dict__` does for a class.
            self._read(f"{name}.{key}", get_attribute(owner, key), path)
        elif key in trust.REFLECTIVE and key.startswith("__") and type(found) in trust.ROUTINES and path != (Use.CALL,):
            self.distrust(key) if trust.is_native(kind) else self._reflect(name, owner)
        elif type(found) in trust.ROUTINES:
            self._read(f"{name}.{key}", found, path)
        else:
            self._read_member(kind, key, found)
        return False

    def _read_member(self, kind: type, key: str, member: Any) -> None:
        self._guard.member(kind, key)
        self.escape(f"{kind.__name__}.{key}", member)

    def _read_cell(self, name: str, cell: types.CellType, path: Path) -> None:
        value = get_attribute(cell, "cell_contents")
        self._guard.attribute(name, cell, "cell_contents", value)
        self._read_place(name, id(cell), value, path)

    def _reflect(self, name: str, owner: Any) -> None:
        """Watch every attribute. Of this library's modules and NumPy's, any that could be picked is pure."""
        self.escape(name, owner)
        if isinstance(owner, types.ModuleType) and trust.is_trusted(owner.__name__) and owner is not np.random:
            return
        kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
        members = [vars(base) for base in kinds if not trust.is_native(base) and not trust.is_trusted(base.__module__)]
        for key in list(itertools.chain(getattr(owner, "__dict__", ()), *members)):
            if not key.startswith(("__", "_abc_")):
                self._read(name, owner, (key,))

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._visit_tensor(name, value)
        elif issubclass(kind, (Operand, Cell)) or trust.is_output(value) or _is_only_cells(value):
            pass  # A traced value never changes, and the tracer finds the cells.
        elif value is copyreg.dispatch_table:
            pass  # Every copy consults it, and it lists the native classes of all packages.
        elif trust.is_consumed(kind):
            raise TraceError(
                f"Compiled code cannot take items from `{name}`. Take the item outside and pass it in, or draw from "
                f"tl.random.\n  at {user_line()}"
            )
        elif issubclass(kind, trust.GENERATORS):
            self._guard.generator(name, value)
        elif trust.is_impure(value) or not trust.is_known(kind):
            self.distrust(name)
        elif kind in trust.ROUTINES:
            self._visit_routine(name, value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind is Compiled:
            self.escape(name, value.__wrapped__)
        else:
            self._visit_parts(name, value)
            self._visit_object(name, value)

    def _visit_tensor(self, name: str, tensor: Tensor) -> None:
        self._guard.tensors.append(tensor)
        self._guard.attribute(f"{name}.requires_grad", tensor, "_node", tensor._node)
        if not trust.is_trusted(type(tensor).__module__):
            self._visit_object(name, tensor)

    def _visit_routine(self, name: str, routine: Any) -> None:
        owner = getattr(routine, "__self__", None)
        if routine is abc.get_cache_token:
            self._guard.reading(name, routine, operator.call)
        elif not trust.is_pure(routine) or routine.__name__ in (*trust.REFLECTIVE, "__subclasses__"):
            self.distrust(name)
        if not isinstance(owner, types.ModuleType):
            self.escape(name, owner)

    def _visit_parts(self, name: str, value: Any) -> None:
        """Watch what a value holds natively, beside its attributes."""
        kind = type(value)
        if kind is types.FunctionType:
            self._when_started(value.__code__, functools.partial(self._enter, value))
        elif kind is types.MethodType and isinstance(value.__self__, trust.GENERATORS):
            self.escape(name, value.__self__)
            return
        elif issubclass(kind, (*trust.CONTAINERS, types.MappingProxyType)):
            self._guard.items(name, value, can_undo=kind is not types.MappingProxyType)
            self._escape_items(name, value)
        elif issubclass(kind, trust.FROZEN_CONTAINERS):
            self._escape_items(name, value)
        elif issubclass(kind, (np.ndarray, np.void)):
            self._visit_array(name, value)
        elif issubclass(kind, weakref.ref):
            self._guard.reading(name, value, _is_dead)
            self.escape(name, weakref.ref.__call__(value))
        elif kind is contextvars.ContextVar:
            self._guard.variable(name, value, value.get(MISSING))
            self.escape(name, value.get(None))
        elif kind is trust.MEMOIZED:
            self._visit_cache(name, value)
        for part in itertools.chain.from_iterable(trust.PARTS.get(base, ()) for base in kind.__mro__):
            self.escape(name, getattr(value, part))

    def _escape_items(self, name: str, container: Any) -> None:
        is_mapping = hasattr(type(container), "keys")
        for key, item in list(container.items() if is_mapping else enumerate(container)):
            if not _is_atom(item):
                self.escape(f"{name}[{repr(key) if _is_atom(key) else '…'}]", item)
            self.escape(f"a key of {name}", key)

    def _visit_array(self, name: str, array: Any) -> None:
        if array.nbytes > _LARGEST_ARRAY:
            self._guard.distrust(name)  # Not even a strict trace need stop: reading an array leaves no mark.
        elif array.dtype.hasobject:
            self.distrust(name)
        else:
            self._guard.contents(name, array)

    def _visit_cache(self, name: str, function: Any) -> None:
        """Callers of an `lru_cache` share its results, and so may change them. Whatever it refers to may be one."""
        self.escape(name, function.__wrapped__)
        if trust.is_trusted(function.__module__):
            return
        self._guard.reading(name, function, lambda function: function.cache_info().misses)
        for part in gc.get_referents(function):
            if type(part) is not dict:
                self.escape(f"{name}()", part)
            elif part is not vars(function):  # It may be the cache's own table, which must never be put back.
                self._guard.items(name, part, can_undo=False)
                self._escape_items(name, part)

    def _visit_object(self, name: str, value: Any) -> None:
        kind = type(value)
        if not trust.is_native(kind):
            self.escape(kind.__name__, kind)
        elif not hasattr(value, "__dict__") or kind is types.MethodType:
            return
        if trust.is_trusted(kind.__module__) and not hasattr(value, "__dict__"):  # Such as a Primitive.
            for slot in vars(kind).get("__slots__", ()):
                self.escape(f"{name}.{slot}", getattr(value, slot, None))
            return
        self._add_object(name, value)
        attributes = dict(getattr(value, "__dict__", {}))
        # These have their attributes read by code whose lines are not followed.
        is_whole = kind is types.SimpleNamespace or (trust.is_trusted(kind.__module__) and kind is not np.memmap)
        if not issubclass(kind, tuple) and not (kind is types.FunctionType and _is_trusted_function(value)):
            self._guard.namespace(name, value, is_whole)
        for key, held in attributes.items():
            if is_whole or key in trust.trusted_names(kind) or (_is_module(value) and _holds_cells(held)):
                self._read(name, value, (key,))
            elif _is_module(value):
                self._when_started(kind.named_tensors.__code__, functools.partial(self._watch_bare, name, value, key))

    def _watch_bare(self, name: str, module: Any, key: str) -> None:
        """Parameters are found by walking all attributes, so one that has none must not come to have any."""
        self._guard.reading(f"{name}.{key}", module, lambda module: _holds_cells(vars(module).get(key)))

    def _add_object(self, name: str, value: Any) -> None:
        self._objects.append((name, value))
        for path in list(self._paths):
            self._try(name, value, path)

    def _visit_class(self, kind: type) -> None:
        if any(trust.is_native(base) and not trust.is_pure(base) for base in kind.__mro__):
            self.distrust(kind.__name__)
        if trust.is_native(kind):
            return
        self._add_object(kind.__name__, kind)
        self.escape(type(kind).__name__, type(kind))
        for base in kind.__mro__:
            if not trust.is_native(base) and not trust.is_trusted(base.__module__):
                self.escape(base.__name__, base)
        if not trust.is_trusted(kind.__module__):
            self._guard.namespace(kind.__name__, kind, is_whole=True)
        if isinstance(kind, abc.ABCMeta) and inspect.isabstract(kind) | (kind.__base__ in (object, abc.ABC)):
            self.escape(kind.__name__, abc.get_cache_token)  # It may adopt other classes.
        for owner, key, member in _implicit_members(kind):
            watch = functools.partial(self._read_member, owner, key, member)
            functions = [member] if type(member) is types.FunctionType else _accessors(member)
            for function in functions:
                self._when_started(function.__code__, watch)
            if not functions:
                watch()

    def _when_started(self, code: types.CodeType, action: Callable[[], None]) -> None:
        self._on_start[id(code)].append(action)
        if id(code) in self._started:
            action()

    def _enter(self, function: types.FunctionType) -> None:
        """Watch what a function brings to its frame. A notebook's autoreload replaces the code in place."""
        is_trusted = _is_trusted_function(function)
        for part in () if is_trusted else ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, part):
                self._read(function.__name__, function, (part,))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._cells[name].append(cell)
            for path in [()] if is_trusted else list(self._free_paths[name]):
                self._read_cell(name, cell, path)


def _look_up(owner: Any, key: str) -> Any:
    """An attribute as it is stored, or MISSING if there is none or code stands in the way."""
    kind = type(owner)
    if type(kind.__getattribute__) is not types.WrapperDescriptorType:
        return MISSING
    may_have = isinstance(owner, type) or hasattr(kind, key) or key in getattr(owner, "__dict__", ())
    return inspect.getattr_static(owner, key, MISSING) if may_have else MISSING


def _implicit_members(kind: type) -> Iterator[tuple[type, str, Any]]:
    """The members that Python or trusted code may use without a line that names them, each with where to look it up."""
    hidden: set[str] = set()
    for base in _python_bases(kind):
        for key, member in list(vars(base).items()):
            is_hook = key.startswith("__") and (callable(member) or hasattr(type(member), "__get__") or "array" in key)
            is_used = is_hook or key in trust.trusted_names(kind)
            if is_used and type(member) not in trust.SLOTS and key != "_abc_impl":
                yield base if key in hidden else kind, key, member
            hidden.add(key)


def _python_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not trust.is_native(base)]


def _accessors(member: Any) -> list[types.FunctionType]:
    """The Python functions behind a property, a static method or a class method."""
    parts = trust.PARTS[type(member)] if type(member) in (property, staticmethod, classmethod) else ()
    return [each for part in parts if type(each := getattr(member, part)) is types.FunctionType]


def _is_trusted_function(function: types.FunctionType) -> bool:
    return trust.is_trusted(function.__globals__.get("__name__"))  # `functools.wraps` copies `__module__`.


def _is_atom(value: Any) -> bool:
    """Whether a value cannot change. A subclass, such as an `IntEnum`, has attributes, and a record is a view."""
    kind = type(value)
    return issubclass(kind, trust.IMMUTABLE) and kind is not np.void and trust.is_native(kind)


def _has_item(container: Any, key: Any) -> bool:
    return key in container if type(container) is dict else type(key) is int and -len(container) <= key < len(container)


def _is_dead(reference: weakref.ref[Any]) -> bool:
    return weakref.ref.__call__(reference) is None


def _is_module(value: Any) -> bool:
    return "named_tensors" in trust.trusted_names(type(value))


def _holds_cells(value: Any, depth: int = 3) -> bool:
    """Whether a value is a Tensor that is trained or a Module, or a container that starts with some."""
    if isinstance(value, (dict, list, tuple)):
        items: Iterable[Any] = value.values() if isinstance(value, dict) else value
        return depth > 0 and any(_holds_cells(item, depth - 1) for item in itertools.islice(items, 8))
    return value.requires_grad if isinstance(value, Tensor) else _is_module(value)


def _is_only_cells(value: Any) -> bool:
    """Whether a value is one of the dicts in which the library keeps its own cells."""
    if type(value) is not dict:
        return False
    inner = [item.values() if type(item) is dict else [item] for item in value.values()]
    kinds = set(map(type, itertools.chain(*inner)))
    return bool(kinds) and all(issubclass(kind, Cell) and not issubclass(kind, Tensor) for kind in kinds)
