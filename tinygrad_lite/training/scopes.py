"""Finds the hyperparameters of a run among Python values, such as a dropout rate or a factor in the loss."""

import dataclasses
import dis
import operator
import sys
import types
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from tinygrad_lite.nn.module import Module
from tinygrad_lite.optim.base import Optimizer
from tinygrad_lite.optim.group import Group

# A longer container or text is data, not settings.
MAX_ITEMS = 1000
_MAX_DEPTH = 6
_LazyImport: Any = getattr(types, "LazyImportType", ())  # From Python 3.15.
# What `fit` itself sets in a model.
_BOOKKEEPING = ("training", "fitted_columns", "stop_training", "_split")


class Scope(NamedTuple):
    """Named values, and how to set one. Those that are `checked` must be the same when a run is resumed.

    A dict or a configuration object is not checked, since it may well hold the number of epochs too.
    """

    values: dict[str, Any]
    assign: Callable[[str, Any], object] | None
    checked: bool


class Scopes(dict[str, Scope]):
    """The scopes within reach of a model, an optimizer and a loss, by their paths."""

    def __init__(self, model: Module, optimizer: Optimizer, loss: Callable[..., Any]) -> None:
        modules = model.named_modules()
        self._seen = {id(module) for _, module in modules}
        # These count as the user's even if they are installed: the model's, the loss's and those with a namespace.
        parts = (*[type(module) for _, module in modules], getattr(loss, "func", loss))
        self._packages = {"argparse", "types", *map(_package, parts)}
        self._add("fit", Scope({"loss": loss}, None, True), 0)
        self._add("optimizer", Scope(_public(optimizer), partial(setattr, optimizer), True), 0)
        for number, group in enumerate(optimizer.param_groups):
            self._add(f"optimizer.param_groups.{number}", _of_group(group), 0)
        for name, module in modules:
            self._add_module(f"model.{name}".rstrip("."), module, True, 0)
        tensors = {f"optimizer.parameters.{number}": each for number, each in enumerate(optimizer.parameters)}
        inside = {f"model.{name}": tensor for name, tensor in model.named_tensors()}
        self.weights = {*tensors.values(), *inside.values()}
        for path, tensor in (tensors | inside).items():
            self[path] = Scope({"requires_grad": tensor.requires_grad}, partial(setattr, tensor), True)

    def _add(self, path: str, scope: Scope, depth: int) -> None:
        self[path] = scope
        for name, value in scope.values.items():
            self._visit(f"{path}.{name}", value, scope.checked, depth + 1)

    def _add_module(self, path: str, module: Module, checked: bool, depth: int) -> None:
        values = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
        self._add(path, Scope(values | {"frozen": module.frozen}, partial(_set_in_module, module), checked), depth)
        self._visit(f"{path}.forward", getattr(type(module), "forward", None), False, depth)

    def _visit(self, path: str, value: Any, checked: bool, depth: int) -> None:
        if value is None or isinstance(value, (int, float, str, type)) or id(value) in self._seen or depth > _MAX_DEPTH:
            return
        if callable(value) and (wrapped := getattr(value, "__dict__", {}).get("__wrapped__")) is not None:
            self._visit(f"{path}.__wrapped__", wrapped, checked, depth + 1)
        if isinstance(value, (partial, MethodType, list, tuple)):
            for name, part in _parts(value).items():
                self._visit(f"{path}.{name}", part, checked, depth + 1)
        elif isinstance(value, dict):
            self._seen.add(id(value))
            if len(value) <= MAX_ITEMS:
                self._add(path, _of_dict(value), depth)
        elif isinstance(value, Module):
            self._seen.add(id(value))
            self._add_module(path, value, checked, depth)
        elif isinstance(value, FunctionType):
            if self._is_user_code(value):
                self._seen.add(id(value))
                self._add(path, _of_function(value, checked), depth)
        elif hasattr(value, "__dict__") and (dataclasses.is_dataclass(value) or self._is_user_code(type(value))):
            self._seen.add(id(value))
            assign = partial(operator.setitem, vars(value))
            self._add(path, Scope(_public(value), assign, checked and callable(value)), depth)

    def _is_user_code(self, definition: type | FunctionType) -> bool:
        """Whether this is the user's code. The state of a library's objects, such as a logger, must not be restored."""
        package = _package(definition)
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        is_library = package in sys.stdlib_module_names or "site-packages" in file or "dist-packages" in file
        return package != "tinygrad_lite" and (package in self._packages or not is_library)


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _public(owner: object) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if not name.startswith("_")}


def _parts(value: partial[Any] | MethodType | list[Any] | tuple[Any, ...]) -> dict[Any, Any]:
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if isinstance(value, MethodType):
        return {"func": value.__func__, "self": value.__self__}
    return dict(enumerate(value)) if len(value) <= MAX_ITEMS else {}


def _set_in_module(module: Module, name: str, value: Any) -> None:
    if name != "frozen":
        setattr(module, name, value)
    elif module.frozen != value:
        (module.freeze if value else module.unfreeze)()


def _of_dict(items: dict[Any, Any]) -> Scope:
    keys = {str(key): key for key in items if isinstance(key, (str, int))}
    values = {name: items[key] for name, key in keys.items()}
    return Scope(values, lambda name, value: operator.setitem(items, keys.get(name, name), value), False)


def _of_group(group: Group) -> Scope:
    values = {name: value for name, value in _public(group).items() if name not in ("params", "cells", "schedule")}
    return Scope(values | {"lr": group.given_lr()}, partial(setattr, group), True)


def _of_function(function: FunctionType, checked: bool) -> Scope:
    """A function's defaults, globals and closure variables. Bytecode is compared only within a Python version."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    globals_ = [name for name in _global_names(function.__code__) if name in function.__globals__]
    values: dict[str, Any] = {"__defaults__": function.__defaults__}
    for name in (*globals_, *cells):
        with suppress(ValueError, ImportError):  # A variable has no value yet, or a lazy import fails.
            value = cells[name].cell_contents if name in cells else function.__globals__[name]
            values[name] = value.resolve() if isinstance(value, _LazyImport) else value
    values[f"code in Python {sys.version_info.major}.{sys.version_info.minor}"] = Code(_checksum(function.__code__))

    def assign(name: str, value: Any) -> None:
        if name in cells:
            cells[name].cell_contents = value
        elif name in globals_:
            function.__globals__[name] = value

    return Scope(values, assign, checked)


@lru_cache(maxsize=256)
def _global_names(code: CodeType) -> tuple[str, ...]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _global_names(each)]
    return tuple(dict.fromkeys(own + inner))


class Code(NamedTuple):
    """A checksum of a function's bytecode."""

    checksum: int


def _checksum(code: CodeType) -> int:
    # String constants are left out, so that editing a docstring or a message does not change the checksum.
    numbers = [
        _checksum(c) if isinstance(c, CodeType) else c for c in code.co_consts if isinstance(c, (CodeType, int, float))
    ]
    return zlib.crc32(code.co_code + repr((code.co_names, numbers)).encode())
