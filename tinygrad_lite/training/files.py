"""Models in safetensors files, which hold numbers and text and never code."""

import glob
import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_lite.errors import CheckpointError
from tinygrad_lite.nn.module import Module
from tinygrad_lite.optim.base import Optimizer
from tinygrad_lite.random import stream
from tinygrad_lite.state import read, write
from tinygrad_lite.training.inference import checked_model
from tinygrad_lite.training.snapshot import all_or_nothing
from tinygrad_lite.training.tables import Array

FORMAT_VERSION = 1
type FilePath = str | os.PathLike[str]
# Weights go by their own names, so that PyTorch can read them. All else goes under this prefix.
_OURS = "tinygrad_lite/"
# A partial file that has not been written to for this long is not part of a save in another thread or process.
_ABANDONED_SECONDS = 600
_HEADER_ROOM = 4 * 1024 * 1024
_RANDOM = {"counter": stream.counter, "origin": stream.origin}
_WHOLE_DTYPES = {f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "BOOL": "?", **_WHOLE_DTYPES}


class Contents:
    """The arrays of a file, and its notes, which are anything that JSON can hold."""

    def __init__(self, arrays: dict[str, Array], notes: dict[str, Any]) -> None:
        self.arrays, self.notes = arrays, notes

    @classmethod
    def of(cls, model: Module, optimizer: Optimizer | None) -> Contents:
        contents = cls(checked_model(model).state_dict(), {"format": FORMAT_VERSION, "columns": model.fitted_columns})
        if optimizer is not None:
            contents.notes["optimizer"] = type(optimizer).__name__
            contents.add_section("optimizer", optimizer.state_dict())
            contents.add_section("random", {name: read(cell) for name, cell in _RANDOM.items()})
        return contents

    def add_section(self, section: str, arrays: Mapping[str, Array]) -> None:
        self.arrays |= {f"{_OURS}{section}/{name}": array for name, array in arrays.items()}

    def section(self, section: str) -> dict[str, Array]:
        prefix = f"{_OURS}{section}/"
        return {name.removeprefix(prefix): array for name, array in self.arrays.items() if name.startswith(prefix)}

    def load_into(self, model: Module, optimizer: Optimizer | None) -> None:
        model.load_state_dict({name: array for name, array in self.arrays.items() if not name.startswith(_OURS)})
        if optimizer is not None:
            if (saved := self.notes.get("optimizer")) != type(optimizer).__name__:
                raise ValueError(f"It holds the state of {saved or 'no optimizer'}, not of {type(optimizer).__name__}.")
            optimizer.load_state_dict(self.section("optimizer"))
            for name, cell in _RANDOM.items():
                write(cell, self.section("random")[name].astype(np.uint64).reshape(1))
        model.fitted_columns = self.notes.get("columns")

    def save(self, path: FilePath) -> None:
        """Write the file, atomically."""
        from safetensors.numpy import save  # noqa: PLC0415  # Loaded on first use, to keep our own import quick.

        # safetensors writes raw memory, so it would scramble any array that is not in C order.
        arrays = {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        _require_memory(2 * sum(array.nbytes for array in arrays.values()))
        write_atomically(path, save(arrays, {_OURS + name: json.dumps(note) for name, note in self.notes.items()}))


def save(path: FilePath, model: Module, optimizer: Optimizer | None = None) -> None:
    """Write the model to a safetensors file, atomically. With an optimizer, its state and the random stream go too."""
    if isinstance(path, Module):
        raise TypeError("The path comes first: tl.save(path, model).")
    remove_partial_files(path, idle_seconds=_ABANDONED_SECONDS)
    Contents.of(model, optimizer).save(path)


def write_atomically(path: FilePath, data: bytes) -> None:
    """Write a whole new file beside the old one, and only then put it in its place."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(path: FilePath, idle_seconds: float) -> None:
    """Remove what killed processes left of their saves to `path`."""
    target = Path(path).resolve()
    for partial in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(FileNotFoundError):  # A save that was under way has finished.
            if abs(time.time() - partial.stat().st_mtime) >= idle_seconds:
                partial.unlink()


def load(path: FilePath, model: Module, optimizer: Optimizer | None = None) -> None:
    """Load a file from `save`, or PyTorch's weights for the same structure, into an existing model.

    Float16 and bfloat16 are read as float32. Either everything is loaded or, with a `CheckpointError`, nothing is.
    """
    if isinstance(path, Module):
        raise TypeError("The path comes first: tl.load(path, model).")
    with loading(path, checked_model(model), optimizer) as contents:
        contents.load_into(model, optimizer)


@contextmanager
def loading(path: FilePath, model: Module, optimizer: Optimizer | None) -> Iterator[Contents]:
    """A file's contents, for a `with` block that is undone if they turn out not to fit."""
    try:
        with all_or_nothing(model, optimizer):
            yield _read(path)
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"Cannot load {os.fspath(path)}. {error}") from error
    except KeyError as error:
        raise CheckpointError(f"Cannot load {os.fspath(path)}. It is damaged: {error} is missing.") from error


def _read(path: FilePath) -> Contents:
    import safetensors  # noqa: PLC0415  # Loaded on first use, to keep our own import quick.

    # One reading serves for the arrays and the notes, in case a running `fit` replaces the file meanwhile.
    data = Path(path).read_bytes()
    _require_memory(len(data))
    try:
        entries = safetensors.deserialize(data)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise ValueError(_why_unreadable(data, error)) from error
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    notes = {key.removeprefix(_OURS): json.loads(text) for key, text in metadata.items() if key.startswith(_OURS)}
    if notes.get("format", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(f"It has format {notes['format']}, not {FORMAT_VERSION}. Upgrade tinygrad_lite.")
    return Contents({name: _as_array(name, entry) for name, entry in entries}, notes)


def _require_memory(size: int) -> None:
    """Raise MemoryError now, since safetensors ends the process if it finds no room for its copies."""
    np.empty(size + _HEADER_ROOM, np.uint8)


def _why_unreadable(data: bytes, error: Exception) -> str:
    # A safetensors header opens with a brace after eight bytes of length, which may be any bytes.
    if data.startswith((b"\x80", b"PK")) and data[8:9] != b"{":
        return "It looks like a pickle or a zip file, which could run code. Save it as safetensors."
    return f"It is cut short, or not safetensors ({error})." if data else "It is empty."


def _as_array(name: str, entry: Mapping[str, Any]) -> Array:
    """An array from its bytes, with half precision widened to float32."""
    if (kind := entry["dtype"]) not in _DTYPES:
        raise ValueError(f"{name} is stored as {kind}. Convert it to float32 and save it again.")
    array = np.frombuffer(entry["data"], _DTYPES[kind])
    if kind == "BF16":  # NumPy lacks this type, which is the upper half of a float32.
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32 if kind == "F16" else array.dtype, copy=False).reshape(entry["shape"])
