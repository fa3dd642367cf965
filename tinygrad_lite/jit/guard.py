"""A snapshot of the Python values within a function's reach, which shows when a trace of it has gone stale."""

import dis
import functools
import operator
import pickle
import random
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from tinygrad_lite.errors import Line, user_line
from tinygrad_lite.jit.caches import is_cache, is_cached_property, remembered
from tinygrad_lite.jit.classes import unpatched
from tinygrad_lite.jit.conditions import Condition, conjunction
from tinygrad_lite.jit.reach import Reach
from tinygrad_lite.jit.variables import member_of

# Up to this many items of a container are checked one by one, which is quicker than starting a loop.
_FEW = 12


class Guard:
    """Values are compared by identity, and arrays by their contents."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._roots = list(roots)  # Some are known only by their ids, which must not be reused.
        self._reach = reach = Reach(self._roots)
        self._values = [variable.get() for variable in reach.variables]
        self._contents = [_contents(array) for _, array in reach.arrays]
        self._names = [set(vars(owner)) for _, owner in reach.namespaces]
        self._members = {kind: dict(vars(kind)) for kind in reach.own_classes}
        self.conditions = list(self._conditions())
        self.user_code, self.tensors = reach.user_code, reach.tensors
        self._check: Callable[[], bool] | None = None
        self.can_undo = not reach.iterators  # What is taken from an iterator cannot be put back.

    def holds(self) -> bool:
        """Whether everything is as it was."""
        self._check = self._check or conjunction(self.conditions)
        return self._check()

    def renewed(self) -> Guard:
        """This guard, or a new one if caches may have filled since, whose contents must be watched too."""
        return self if not self._reach.memoized and self.holds() else Guard(self._roots)

    def empty_caches(self) -> None:
        """Remove the cached properties that have filled since, which may hold traced values."""
        for (_, owner), names in zip(self._reach.namespaces, self._names, strict=True):
            for name in vars(owner).keys() - names:
                if is_cached_property(owner, name):
                    del vars(owner)[name]

    def _conditions(self) -> Iterator[Condition]:
        reach = self._reach
        for variable, value in zip(reach.variables, self._values, strict=True):
            source, *own = variable.shortcut or ("{}()", variable.get)
            yield f"{source} is {{}}", *own, value
        for _, container in reach.containers:
            yield from _same_items(container)
        for _, owner in reach.namespaces:
            yield f"len({{}}) == {len(vars(owner))} and type({{}}) is {{}}", vars(owner), owner, type(owner)
            if vars(owner) and not str(type(owner).__module__).startswith("tinygrad_lite"):
                # One name may have been traded for another, which would be the last. Ours are all watched anyway.
                yield "next(reversed({})) is {}", vars(owner), next(reversed(vars(owner)))
        for (_, array), contents in zip(reach.arrays, self._contents, strict=True):
            yield "{}({}) == {}", _contents, array, contents
        yield from unpatched(self._members)
        for reading in reach.readings:
            yield "{}() == {}", reading, reading()
        for function in reach.memoized:  # It may remember more, but what it has dropped may come out differently.
            results = {id(result): result for result in remembered(function)}
            yield "{}.keys() <= set(map(id, {}({})))", results, remembered, function

    def undoer(self) -> Callable[[], str | None]:
        """A function that puts back what has changed since now, and describes the first such change."""
        undoers = list(self._undoers())

        def undo() -> str | None:
            changed = [name for name, undo_one in undoers if undo_one()] + self._reach.iterators
            return self._describe(changed[0]) if changed else None

        return undo

    def _undoers(self) -> Iterator[tuple[str, Callable[[], bool]]]:
        reach = self._reach
        for variable, value in zip(reach.variables, self._values, strict=True):
            yield variable.name, functools.partial(_undo_variable, variable.get, variable.set, value)
        for name, container in reach.containers:
            yield name, functools.partial(_undo_container, container, container.copy())
        for (name, owner), names in zip(reach.namespaces, self._names, strict=True):
            yield name, functools.partial(_undo_additions, owner, names)
        for (name, array), contents in zip(reach.arrays, self._contents, strict=True):
            yield name, functools.partial(_undo_array, array, contents)
        for kind, members in self._members.items():
            yield kind.__name__, functools.partial(_undo_additions, kind, set(members))
            for name, value in members.items():
                variable = member_of(kind, name)
                yield variable.name, functools.partial(_undo_variable, variable.get, variable.set, value)
        for name, generator in reach.generators:
            get, put = _state_accessors(generator)
            yield name, functools.partial(_undo_generator, get, put, get())

    def _describe(self, name: str) -> str:
        """The name, and the line that most likely changes it: one that stores to it, else one that mentions it."""
        word = re.findall(r"[A-Za-z_]\w*", re.sub(r"\[.*?\]", "", name))[-1]
        mentions = [
            (not each.opname.startswith("STORE"), Line(code.co_filename, each.positions.lineno or 0))
            for code in self.user_code
            for each in dis.get_instructions(code)
            if each.argval == word and each.positions is not None and each.positions.lineno
        ]
        return f"`{name}`, at {min(mentions, key=operator.itemgetter(0))[1] if mentions else user_line()}"


def _same_items(container: Any) -> Iterator[Condition]:
    if type(container) is dict and len(container) <= _FEW:
        yield "[*{}] == {}", container, list(container)
        yield from [("{}[{}] is {}", container, key, item) for key, item in container.items()]
        return
    yield f"len({{}}) == {len(container)}", container
    if type(container) is list and len(container) <= _FEW:
        yield from [(f"{{}}[{place}] is {{}}", container, item) for place, item in enumerate(container)]
    else:
        yield from [("all(map({}, {}, {}))", operator.is_, view, list(view)) for view in _views(container)]


def _views(container: Any) -> list[Iterable[Any]]:
    return [container.keys(), container.values()] if isinstance(container, dict) else [container]


def _contents(value: Any) -> tuple[Any, ...]:
    array = np.asarray(value)
    return array.shape, array.dtype, repr(array.tolist()) if array.dtype.hasobject else array.tobytes()


def _undo_variable(get: Callable[[], Any], put: Callable[[Any], object], value: Any) -> bool:
    changed = get() is not value
    if changed:
        put(value)
    return changed


def _undo_container(container: Any, copy: Any) -> bool:
    if len(container) == len(copy) and all(map(operator.is_, chain(*_views(container)), chain(*_views(copy)))):
        return False
    if isinstance(container, set) and container == copy:  # A copy of a set may be in another order.
        return False
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(copy)
    return True


def _undo_additions(owner: Any, names: set[str]) -> bool:
    added = [name for name in vars(owner) if name not in names and not is_cache(owner, name)]
    for name in added:
        delattr(owner, name)
    return bool(added)


def _undo_array(array: Any, contents: tuple[Any, ...]) -> bool:
    changed = _contents(array) != contents
    if changed and isinstance(array, np.ndarray) and isinstance(contents[2], bytes) and array.shape == contents[0]:
        array[...] = np.frombuffer(contents[2], array.dtype).reshape(array.shape)
    return changed


def _state_accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if isinstance(generator, random.SystemRandom):
        return generator.random, id  # It has no state to compare, so it always counts as changed.
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


def _undo_generator(get: Callable[[], Any], put: Callable[[Any], object], state: Any) -> bool:
    changed = pickle.dumps(get()) != pickle.dumps(state)
    if changed:
        put(state)
    return changed
