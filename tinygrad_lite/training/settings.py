"""A run's settings in a checkpoint: their initial values, to compare on resuming, and changes made by callbacks."""

import json
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from tinygrad_lite.autograd.tensor import Tensor, is_leaf
from tinygrad_lite.nn.module import Module
from tinygrad_lite.optim import schedules
from tinygrad_lite.optim.base import Optimizer
from tinygrad_lite.state import peek
from tinygrad_lite.training.scopes import MAX_ITEMS, Code, Scope, Scopes
from tinygrad_lite.training.tables import Array

# Values in JSON, by the path of their scope and their name in it.
type Serialized = dict[str, dict[str, Any]]

# Of a larger array, only so many elements are looked at after each epoch.
_MAX_ELEMENTS = 1 << 18
# The settings at the end of each optimizer's last run. After Ctrl-C they may match neither the initial nor the saved
# ones.
_final_settings: weakref.WeakKeyDictionary[Optimizer, Serialized] = weakref.WeakKeyDictionary()


class Settings:
    """The settings of one call of `fit`."""

    def __init__(self, model: Module, optimizer: Optimizer, loss: Callable[..., Any]) -> None:
        self._model, self._optimizer, self._loss = model, optimizer, loss
        scopes, self._start = self._find()
        self._initial = {path: values for path, values in self._start.items() if scopes[path].checked}
        self._changed: set[tuple[str, str]] = set()

    def saved(self) -> tuple[dict[str, Serialized], dict[str, Array]]:
        """The metadata for the checkpoint, and the arrays that it refers to."""
        scopes, now = self._find()
        self._changed |= {(path, name) for path, name, value in _items(now) if not _has(self._start, path, name, value)}
        changed: Serialized = {}
        arrays = {}
        for path, name, value in _items(now):
            if (path, name) in self._changed:
                changed.setdefault(path, {})[name] = value
                if isinstance(live := scopes[path].values[name], (np.ndarray, Tensor)):
                    arrays[f"{path}.{name}"] = live.numpy() if isinstance(live, Tensor) else live.copy()
        return {"initial": self._initial, "changed": changed}, arrays

    def differences(self, note: Mapping[str, Serialized]) -> list[str]:
        """The settings of this call that match neither the saved run's initial values nor its later ones."""
        accepted = note["initial"], note["changed"], _final_settings.get(self._optimizer, {})
        return [
            f"{path}.{name} was {_format(theirs)}, but is {_format(ours)}"
            for path, name, theirs in _items(note["initial"])
            for ours in [self._start.get(path, {}).get(name, theirs)]
            if not any(_has(each, path, name, ours) for each in accepted)
        ]

    def restorer(self, note: Mapping[str, Serialized], arrays: Mapping[str, Array]) -> Callable[[], None]:
        """A function that restores the saved settings. If that is impossible, this raises before anything changes."""
        scopes, now = self._find()
        wanted = {(path, name): value for path, name, value in _items(note["initial"]) if name in now.get(path, ())}
        wanted |= {(path, name): value for path, name, value in _items(note["changed"])}
        changes, replaced = [], list[str]()
        for (path, name), value in sorted(wanted.items()):
            if f"{path}.".startswith(tuple(replaced)):
                continue
            if not _has(now, path, name, value):
                replaced.append(f"{path}.{name}.")
            elif name not in ("frozen", "requires_grad"):  # Freezing a layer changes these in all that it holds.
                continue
            try:
                changes.append(_setter(scopes[path], name, _deserialize(value, arrays.get(f"{path}.{name}"))))
            except KeyError:
                raise ValueError(
                    f"That run changed {path}.{name} to {_format(value)}, which a file cannot hold. Make the same "
                    "change before you call fit, or have callbacks set only numbers, arrays and optim.schedules."
                ) from None

        def restore() -> None:
            for change in changes:
                change()
            self._initial, self._changed = note["initial"], {(path, name) for path, name, _ in _items(note["changed"])}

        return restore

    def record_final_settings(self) -> None:
        _final_settings[self._optimizer] = self._find()[1]

    def _find(self) -> tuple[Scopes, Serialized]:
        scopes = Scopes(self._model, self._optimizer, self._loss)
        serialized: Serialized = {}
        for path, scope in scopes.items():
            for name, value in scope.values.items():
                is_weight = isinstance(value, Tensor) and value in scopes.weights
                if not is_weight and (description := _serialize(value)) is not ...:
                    serialized.setdefault(path, {})[name] = description
        return scopes, serialized


def _items(serialized: Serialized) -> Iterator[tuple[str, str, Any]]:
    return ((path, name, value) for path, values in serialized.items() for name, value in values.items())


def _has(serialized: Serialized, path: str, name: str, value: Any) -> bool:
    found = serialized.get(path, {}).get(name, ...)
    return found is not ... and (found == value or json.dumps(found) == json.dumps(value))  # The text is for NaN.


def _serialize(value: Any, budget: int = MAX_ITEMS) -> Any:
    """A value in JSON, or `...` if it is no setting. Code gives only its name, and an array its checksum."""
    match value:
        case Enum():
            return {"name": str(value)}
        case Code():
            return {"name": f"{value.checksum:08x}"}
        case np.generic() if value.dtype.kind in "biuf" and value.itemsize <= 8:
            return {"scalar": value.item(), "dtype": value.dtype.name}
        case None | bool() | int() | float():
            return value
        case str() if len(value) <= MAX_ITEMS:
            return value
        case list() | tuple() if len(value) <= budget:
            items = [_serialize(item, budget // (len(value) + 1)) for item in value]
            return ... if ... in items else {"list" if isinstance(value, list) else "tuple": items}
        case np.ndarray() if value.dtype.kind in "biuf":
            sample = value if value.size <= _MAX_ELEMENTS else value.flat[:: value.size // _MAX_ELEMENTS + 1]
            return {"array": f"{value.dtype}{list(value.shape)} {zlib.crc32(np.asarray(sample).tobytes()):08x}"}
        case Tensor():
            # Not inside a list, which may hold weights.
            return _serialize(np.asarray(peek(value))) if is_leaf(value) and budget == MAX_ITEMS else ...
        case partial():
            return _serialize_partial(value)
    return {"name": getattr(value, "__name__", type(value).__name__)} if callable(value) else ...


def _serialize_partial(call: partial[Any]) -> Any:
    for name, formula in schedules.FORMULAS.items():
        if call.func is formula and (arguments := _serialize(call.args)) is not ...:
            return {"schedule": name, "arguments": arguments}
    arguments = [_format(_serialize(each)) for each in call.args]
    arguments += [f"{key}={_format(_serialize(each))}" for key, each in sorted(call.keywords.items())]
    return {"name": f"{_format(_serialize(call.func))}({', '.join(arguments)})"}


def _deserialize(description: Any, array: Array | None = None) -> Any:
    """The inverse of `_serialize`, or a KeyError if the description and the saved array are not enough."""
    match description:
        case {"scalar": value, "dtype": dtype}:
            return np.dtype(dtype).type(value)
        case {"list": items}:
            return list(map(_deserialize, items))
        case {"tuple": items}:
            return tuple(map(_deserialize, items))
        case {"schedule": name, "arguments": arguments}:
            return partial(schedules.FORMULAS[name], *_deserialize(arguments))
        case {"array": _} if array is not None:
            return array.copy()
        case dict():
            raise KeyError(description)
    return description


def _format(description: Any) -> str:
    match description:
        case {"list": items} | {"tuple": items}:
            return f"({', '.join(map(_format, items))})"
        case {"schedule": name, "arguments": arguments}:
            return name + _format(arguments)  # type: ignore[no-any-return]
        case {"name": text} | {"array": text} | {"scalar": text}:
            return str(text)
    return repr(description)


def _setter(scope: Scope, name: str, value: Any) -> Callable[[], object]:
    """A function that sets a value, in place if possible, since a callback may hold a reference to it."""
    old: Any = scope.values.get(name)
    if isinstance(old, Tensor):
        return partial(old.assign, value)
    if isinstance(old, list) and isinstance(value, list):
        return partial(old.__setitem__, slice(None), value)
    are_arrays = isinstance(old, np.ndarray) and isinstance(value, np.ndarray)
    if are_arrays and old.flags.writeable and (old.shape, old.dtype) == (value.shape, value.dtype):
        return partial(np.copyto, old, value)
    if scope.assign is None:
        raise KeyError(name)
    return partial(scope.assign, name, value)
