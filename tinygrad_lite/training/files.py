"""Models in safetensors files, which hold numbers and text and never code."""

import glob
import json
import os
import stat
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.errors import CheckpointError
from tinygrad_lite.nn.module import Module
from tinygrad_lite.optim.base import Optimizer
from tinygrad_lite.random import stream
from tinygrad_lite.state import read, write
from tinygrad_lite.training.inference import checked_model
from tinygrad_lite.training.snapshot import rollback_on_error
from tinygrad_lite.training.split import Split, keep_split, split_of
from tinygrad_lite.training.tables import Array

FORMAT_VERSION = 2
type FilePath = str | os.PathLike[str]
# Weights go by their own names, so that PyTorch can read them. All else goes under this prefix.
_PREFIX = "tinygrad_lite/"
# A partial file that has not been written to for this long is not part of a save in another thread or process.
_ABANDONED_SECONDS = 600
_HEADER_ROOM = 4 * 1024 * 1024
_RANDOM = {"counter": stream.counter, "origin": stream.origin}
_INTEGER_DTYPES = {f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "BOOL": "?", **_INTEGER_DTYPES}


class Contents:
    """The arrays of a file, and its metadata (`notes`), which is anything that JSON can hold."""

    def __init__(self, arrays: dict[str, Array], notes: dict[str, Any]) -> None:
        self.arrays, self.notes = arrays, notes

    @classmethod
    def of(cls, model: Module, optimizer: Optimizer | None) -> Contents:
        contents = cls(checked_model(model).state_dict(), {"format": FORMAT_VERSION, "columns": model.fitted_columns})
        contents.notes["split"] = None if (split := split_of(model)) is None else split._asdict()
        if optimizer is not None:
            contents.notes["optimizer"] = type(optimizer).__name__
            contents.add_section("optimizer", optimizer.state_dict())
            contents.add_section(
                "outside", {name: each.numpy() for name, each in _external_parameters(model, optimizer).items()}
            )
            contents.add_section("random", {name: read(cell) for name, cell in _RANDOM.items()})
        return contents

    def add_section(self, section: str, arrays: Mapping[str, Array]) -> None:
        self.arrays |= {f"{_PREFIX}{section}/{name}": array for name, array in arrays.items()}

    def section(self, section: str) -> dict[str, Array]:
        prefix = f"{_PREFIX}{section}/"
        return {name.removeprefix(prefix): array for name, array in self.arrays.items() if name.startswith(prefix)}

    def weights(self) -> dict[str, Array]:
        return {name: array for name, array in self.arrays.items() if not name.startswith(_PREFIX)}

    def check_optimizer(self, optimizer: Optimizer) -> None:
        if (saved := self.notes.get("optimizer")) != type(optimizer).__name__:
            raise ValueError(f"It holds the state of {saved or 'no optimizer'}, not of {type(optimizer).__name__}.")

    def load_into(self, model: Module, optimizer: Optimizer | None) -> None:
        model.load_state_dict(self.weights())
        if optimizer is not None:
            self.check_optimizer(optimizer)
            optimizer.load_state_dict(self.section("optimizer"))
            outside = _external_parameters(model, optimizer)
            for name, value in self.section("outside").items():
                outside[name].assign(value)
            for name, cell in _RANDOM.items():
                write(cell, self.section("random")[name].astype(np.uint64).reshape(1))
        keep_split(model, self._split())
        model.fitted_columns = self.notes.get("columns")

    def _split(self) -> Split | None:
        if self.notes.get("format") == 1:  # Its split followed from where the random stream began.
            origin = self.section("random").get("origin")
            return Split(None if origin is None else origin.item())
        return Split(**self.notes["split"]) if self.notes.get("split") else None

    def save(self, path: FilePath) -> None:
        """Write the file, atomically."""
        from safetensors.numpy import save  # noqa: PLC0415  # Loaded on first use, to keep our own import quick.

        # safetensors writes raw memory, so it would scramble any array that is not in C order.
        arrays = {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        _require_memory(2 * sum(array.nbytes for array in arrays.values()))
        texts = {name: json.dumps(note) for name, note in self.notes.items()}
        texts["checksum"] = json.dumps(_checksum(arrays, texts))
        write_atomically(path, save(arrays, {_PREFIX + name: text for name, text in texts.items()}))


def _external_parameters(model: Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """The optimizer's parameters that the model does not hold, such as those of a loss, by their numbers."""
    inside = {tensor for _, tensor in model.named_tensors()}
    return {str(number): each for number, each in enumerate(optimizer.parameters) if each not in inside}


def _checksum(arrays: Mapping[str, Array], texts: Mapping[str, str]) -> int:
    """A CRC of the contents rather than the bytes, since another program may reorder the header."""
    checksum = zlib.crc32(json.dumps(sorted(texts.items())).encode())
    for name, array in sorted(arrays.items()):
        dtype = array.dtype.newbyteorder("<")
        checksum = zlib.crc32(json.dumps([name, dtype.str, array.shape]).encode(), checksum)
        checksum = zlib.crc32(array.astype(dtype, copy=False).ravel().data, checksum)
    return checksum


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
        with open(partial, "xb", opener=lambda name, flags: _open_like(target, name, flags)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _open_like(old: Path, name: str, flags: int) -> int:
    """Create a file with the owner and permissions of the one that it will replace, before any data is written."""
    if not old.exists() or os.name != "posix":
        return os.open(name, flags, 0o666)
    status, descriptor = old.stat(), os.open(name, flags, 0o600)
    for owner in (-1, status.st_uid):  # Only root may give a file away, and some file systems have no owners or modes.
        with suppress(OSError):
            os.fchown(descriptor, owner, status.st_gid)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
    return descriptor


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
        with rollback_on_error(model, optimizer):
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
    texts = {key.removeprefix(_PREFIX): text for key, text in metadata.items() if key.startswith(_PREFIX)}
    if (version := texts.get("format", "1")) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(f"It has format {version}, not {FORMAT_VERSION}. Upgrade tinygrad_lite.")
    arrays = {name: _as_array(name, entry) for name, entry in entries}
    checksum = texts.pop("checksum", None)
    if (checksum or version != "1") and checksum != json.dumps(_checksum(arrays, texts)):
        raise ValueError("It is damaged, or was edited: its contents do not match its checksum. Use another copy.")
    upcast = {name: _upcast_half(arrays[name], entry["dtype"]) for name, entry in entries}
    return Contents(upcast, {name: json.loads(text) for name, text in texts.items()})


def _require_memory(size: int) -> None:
    """Raise MemoryError now, since safetensors ends the process if it finds no room for its copies."""
    np.empty(size + _HEADER_ROOM, np.uint8)


def _why_unreadable(data: bytes, error: Exception) -> str:
    # A safetensors header opens with a brace after eight bytes of length, which may be any bytes.
    if data.startswith((b"\x80", b"PK")) and data[8:9] != b"{":
        return "It looks like a pickle or a zip file, which could run code. Save it as safetensors."
    return f"It is cut short, or not safetensors ({error})." if data else "It is empty."


def _as_array(name: str, entry: Mapping[str, Any]) -> Array:
    if (kind := entry["dtype"]) not in _DTYPES:
        raise ValueError(f"{name} is stored as {kind}. Convert it to float32 and save it again.")
    return np.frombuffer(entry["data"], _DTYPES[kind]).reshape(entry["shape"])


def _upcast_half(array: Array, kind: str) -> Array:
    if kind == "BF16":  # NumPy lacks this type, which is the upper half of a float32.
        return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32) if kind == "F16" else array
