"""The library's exceptions, and helpers for error messages and argument checks."""

import functools
import importlib
import linecache
import sys
from collections.abc import Hashable
from numbers import Integral
from types import ModuleType
from typing import NamedTuple


class ShapeError(ValueError):
    """An operation was given arrays whose shapes do not fit. Within a model, the message also names the layer."""

    _layer: tuple[int, str] | None = None
    _path = ""

    def _add_layer(self, layer: object, names: dict[int, str]) -> None:
        """Record a layer that the error propagates out of. `names` maps the ids of its sublayers to dotted names."""
        self._layer = self._layer or (id(layer), type(layer).__name__)
        self._path = names.get(self._layer[0], self._path)

    def __str__(self) -> str:
        if self._layer is None:
            return super().__str__()
        place = f"layer {self._path} ({self._layer[1]})" if self._path else self._layer[1]
        return f"In {place}: {super().__str__()}"


class RangeError(ValueError):
    """A label or a probability is outside the range that it must lie in."""


class TraceError(RuntimeError):
    """A function does something that compiled code could not reproduce."""


class TapeOverflow(Exception):
    """A compiled `while_loop` ran longer than its tape. `tl.jit` handles this, and users never see it."""

    def __init__(self, loop: Hashable, trip_count: int) -> None:
        self.loop, self.trip_count = loop, trip_count


class DivergenceError(FloatingPointError):
    """Training made the loss or a weight infinite or NaN."""


class CheckpointError(ValueError):
    """A file cannot be loaded into this model."""


class Line(NamedTuple):
    """A line of source code."""

    file: str
    number: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.number).strip()
        return f"{self.file}, line {self.number}" + (f": {source}" if source else "")


def user_line() -> Line:
    """The innermost line on the call stack that belongs to neither this library nor NumPy."""
    frame = sys._getframe(1)
    while _is_internal(frame.f_globals.get("__name__", "")) and (caller := frame.f_back):
        frame = caller
    return _line(frame.f_code.co_filename, frame.f_lineno)


_line = functools.lru_cache(Line)  # A trace asks for the same few lines, once for each node.


@functools.cache
def _is_internal(module: str) -> bool:
    return module.partition(".")[0] in ("tinygrad_lite", "numpy", "contextlib")


def positive_sizes(owner: str, *sizes: object) -> list[int]:
    """The sizes as Python integers, if each is a whole number above 0."""
    whole = [int(size) for size in sizes if isinstance(size, Integral) and int(size) > 0]
    if len(whole) < len(sizes):
        raise ValueError(f"{owner} needs positive whole sizes, but got {' and '.join(map(repr, sizes))}.")
    return whole


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = f"This needs {module}. In the tinygrad_lite folder, run: pip install '.[{extra}]'"
        raise ImportError(message) from error
