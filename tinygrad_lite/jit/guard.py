"""Guards: checks on the Python values that a trace read, which fail once the trace is stale."""

import contextlib
import functools
import keyword
import operator
import pickle
import random
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_lite import trees
from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.errors import Line, user_line
from tinygrad_lite.jit.conditions import Condition, conjunction
from tinygrad_lite.ops.primitive import Operand
from tinygrad_lite.state import peek

MISSING = object()
# Up to this many items of a container are checked one by one, which is quicker than starting a loop.
_FEW = 12

type Undo = Callable[[], object] | None


class Watch(NamedTuple):
    """The conditions that one location is unchanged, and a function that restores it if there is one."""

    name: str
    line: Line | None
    conditions: list[Condition]
    undo: Undo = None
    remove_traced: Undo = None

    def __str__(self) -> str:
        return f"`{self.name}`, used at {self.line or user_line()}"


class Guard:
    """Compares values by identity, and arrays by contents. Each is recorded before the trace can change it."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.line: Line | None = None  # The user's line that is being traced.
        self.line_counts: Counter[Line] = Counter()  # How often each of the user's lines has run.
        self.code: list[types.CodeType] = []  # What has run, apart from trusted code.
        self.package: str | None = None  # The installed package that this line has called into, if any.
        self.opaque: Watch | None = None  # The first value that was used but cannot be watched.
        self.change: Watch | None = None  # A value that differed when the trace ended.
        self.is_single_threaded = True  # No other thread ran during the trace, so every change is the trace's own.
        self._watches: dict[Hashable, Watch] = {}

    @property
    def conditions(self) -> list[Condition]:
        """The conditions of all watches."""
        return [condition for watch in self._watches.values() for condition in watch.conditions]

    def lasts(self, is_repeated: bool) -> bool:
        """Whether the trace is true of further calls. If `is_repeated`, nothing else changes an opaque value."""
        return not self.change and (is_repeated or not self.opaque)

    @functools.cached_property
    def holds(self) -> Callable[[], bool]:
        """Whether everything is as it was."""
        return conjunction(self.conditions)

    def share(self, other: Guard) -> None:
        """Take over another guard's watches if they are the same, since they hold copies of arrays and containers."""
        sources = [[condition[0] for condition in guard.conditions] for guard in (self, other)]
        if (
            not self.change
            and self._watches.keys() == other._watches.keys()
            and sources[0] == sources[1]
            and other.holds()
        ):
            self._watches, self.holds = other._watches, other.holds

    def close(self) -> None:
        """End the trace, and record in `change` a value that it has changed, if any."""
        if not self.holds():
            self.change = min(self._changed(), key=lambda watch: watch.undo is None, default=None)

    def undo(self) -> None:
        """Put back what the trace has changed. If other threads ran, only traced values are surely its own."""
        for watch in reversed(self._changed()):
            if (undo := watch.undo if self.is_single_threaded else watch.remove_traced) is not None:
                undo()

    def entry(self, name: str, container: Any, key: Hashable, value: Any) -> None:
        """Watch one item of a container, such as a global. It may be MISSING from a dict."""
        condition = ("{} not in {}", key, container) if value is MISSING else ("{}[{}] is {}", container, key, value)
        undo = functools.partial(_put_entry, container, key, value)
        remove = _if_traced(lambda: container.get(key) if type(container) is dict else None, undo)
        self._add((id(container), key, "item"), name, [condition], undo, remove)

    def attribute(self, name: str, owner: Any, key: str, is_inherited: bool = False) -> None:
        """Watch an attribute that can be read without running any code. It may be MISSING."""
        value = (get := functools.partial(get_attribute, owner, key))()
        is_identifier = value is not MISSING and key.isascii() and key.isidentifier() and not keyword.iskeyword(key)
        condition = (f"{{}}.{key} is {{}}", owner, value) if is_identifier else ("{}() is {}", get, value)
        undo = functools.partial(_put_attribute, owner, key, MISSING if is_inherited else value)
        self._add((id(owner), key), name, [condition], undo, _if_traced(get, undo))

    def member(self, kind: type, key: str) -> None:
        """Watch what a class has or inherits under a name."""
        base = next(base for base in kind.__mro__ if key in vars(base))
        name, member = f"{kind.__name__}.{key}", vars(base)[key]
        if type(member) in (types.FunctionType, property) or not hasattr(type(member), "__get__"):
            self.attribute(name, kind, key, is_inherited=base is not kind)
        else:
            self._add((id(base), key), name, [("{}[{}] is {}", vars(base), key, member)])

    def namespace(self, name: str, owner: Any, is_whole: bool) -> None:
        """Watch an object's class and which attributes it has. `is_whole` says that each of those is watched too."""
        attributes = getattr(owner, "__dict__", {})
        names = list(attributes)
        conditions: list[Condition] = [
            (f"type({{}}) is {{}} and len({{}}) == {len(names)}", owner, type(owner), attributes)
        ]
        if names and not is_whole:  # An attribute may have been deleted and another added, which would be the last.
            conditions.append(("next(reversed({})) is {}", attributes, names[-1]))

        def undo() -> None:
            for key in attributes.keys() - names:
                _put_attribute(owner, key, MISSING)

        self._add((id(owner), "names", None), name, conditions, undo)

    def items(self, name: str, container: Any, can_undo: bool = True) -> None:
        """Watch all the items of a container."""
        copy = list(container.items() if _is_mapping(container) else container)

        def undo() -> None:
            container.clear()
            (container.update if isinstance(container, (dict, set)) else container.extend)(copy)

        def remove_traced() -> None:
            for key, item in reversed(list(container.items() if _is_mapping(container) else enumerate(container))):
                if _is_traced(item) and isinstance(container, dict):
                    _put_entry(container, key, dict(copy).get(key, MISSING))
                elif _is_traced(item) and not isinstance(container, set):
                    del container[key]

        undo_functions = (undo, remove_traced) if can_undo else ()
        self._add((id(container), "items", None), name, list(_same_items(container)), *undo_functions)

    def contents(self, name: str, array: Any) -> None:
        """Watch the elements of an array."""
        plain = np.asarray(array)
        copy = plain.copy()
        self.result_of(name, array, _contents, functools.partial(np.copyto, plain, copy))

    def generator(self, name: str, generator: Any) -> None:
        """Watch the state of a random generator."""
        if isinstance(generator, np.random.Generator):
            undo = functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
        elif isinstance(generator, random.Random):
            undo = functools.partial(generator.setstate, generator.getstate())
        else:
            undo = functools.partial(generator.set_state, generator.get_state(legacy=False))
        self.result_of(name, generator, pickle.dumps, undo)

    def result_of(self, name: str, value: Any, read: Callable[[Any], Any], undo: Undo = None) -> None:
        """Watch the result of `read(value)`."""
        if (key := (id(value), read)) not in self._watches:
            self._add(key, name, [("{}({}) == {}", read, value, read(value))], undo)

    def variable(self, name: str, variable: Any, value: Any) -> None:
        """Watch a context variable."""
        undo = None if value is MISSING else functools.partial(variable.set, value)
        self._add(id(variable), name, [("{}({}) is {}", variable.get, MISSING, value)], undo)

    def mark_opaque(self, name: str) -> None:
        """Record a value that cannot be watched."""
        self.opaque = self.opaque or Watch(self.package or name, self.line, [])

    def _add(self, key: Hashable, name: str, conditions: list[Condition], *undo_functions: Undo) -> None:
        self._watches.setdefault(key, Watch(name, self.line, conditions, *undo_functions))

    def _changed(self) -> list[Watch]:
        return [watch for watch in self._watches.values() if not conjunction(watch.conditions)()]


def get_attribute(owner: Any, key: str) -> Any:
    """An attribute, or MISSING."""
    with contextlib.suppress(AttributeError, ValueError):  # An empty closure cell raises ValueError.
        return getattr(owner, key)
    return MISSING


def _is_traced(value: Any) -> bool:
    leaves = [peek(leaf) if isinstance(leaf, Tensor) else leaf for leaf in trees.flatten(value)[0]]
    return any(issubclass(type(leaf), Operand) for leaf in leaves)


def _if_traced(get: Callable[[], Any], undo: Callable[[], object]) -> Undo:
    return lambda: _is_traced(get()) and undo()


def _is_mapping(container: Any) -> bool:
    return isinstance(container, (dict, types.MappingProxyType))


def _same_items(container: Any) -> Iterable[Condition]:
    if type(container) is dict and len(container) <= _FEW:
        yield "[*{}] == {}", container, list(container)
        yield from [("{}[{}] is {}", container, key, item) for key, item in container.items()]
        return
    yield f"len({{}}) == {len(container)}", container
    if type(container) is list and len(container) <= _FEW:
        yield from [(f"{{}}[{index}] is {{}}", container, item) for index, item in enumerate(container)]
    else:
        views = [container.keys(), container.values()] if _is_mapping(container) else [container]
        yield from [("all(map({}, {}, {}))", operator.is_, view, list(view)) for view in views]


def _contents(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, np.asarray(array).tobytes()


def _put_entry(container: Any, key: Hashable, value: Any) -> None:
    if type(container) is not dict or isinstance(container.get(key), types.ModuleType):
        return  # An import cannot be taken back, and a list that was assigned to is watched as a whole.
    container[key] = value
    if value is MISSING:
        del container[key]


def _put_attribute(owner: Any, key: str, value: Any) -> None:
    base = type if isinstance(owner, type) else object  # The owner's own `__setattr__` might refuse.
    if isinstance(getattr(owner, "__dict__", {}).get(key), types.ModuleType):
        return
    with contextlib.suppress(AttributeError):
        base.__delattr__(owner, key) if value is MISSING else base.__setattr__(owner, key, value)
