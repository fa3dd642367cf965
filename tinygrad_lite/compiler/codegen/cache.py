"""The cache on disk, of object code and of plans.

A key is a hash of everything that a function's machine code depends on, so no entry can go stale. LLVM is quicker on
one module than on many, so an entry holds all the functions that were compiled together, and has a hard link for the
key of each. Whatever goes wrong with a file only means that its functions are compiled again.
"""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tinygrad_lite.compiler.tuning import TUNING

# Eviction touches no other file. One that is `partial` is being written, or its writer was killed.
_OUR_NAMES = re.compile(r"tl_[0-9a-f]{64}\.(code|partial)")
_CHECKSUM_BYTES = 32
_DISK_BLOCK_BYTES = 4096


class Entry(NamedTuple):
    """An object file, which defines a symbol for each of `keys`, or the plan for one key."""

    keys: list[str]
    contents: bytes


def key_of(*ingredients: str) -> str:
    """A hash that can name both a symbol and a file."""
    return "tl_" + hashlib.sha256("\0".join(ingredients).encode()).hexdigest()


def load(keys: Iterable[str]) -> list[Entry]:
    """Entries for as many of the keys as have one."""
    entries, found = list[Entry](), set[str]()
    if (folder := private_folder()) is not None:
        for key in keys:
            if key not in found and (entry := _read(folder / f"{key}.code")) and key in entry.keys:
                entries.append(entry)
                found.update(entry.keys)
    return entries


def store(entry: Entry) -> None:
    """Keep an entry for later processes, if that is possible. Readers see all of it or none."""
    if (folder := private_folder()) is None:
        return
    contents = " ".join(entry.keys).encode() + b"\n" + entry.contents
    checksum = hashlib.sha256(contents).digest()
    with contextlib.suppress(OSError):
        first, *others = (folder / f"{key}.code" for key in entry.keys)
        _write(first, checksum + contents)
        for path in others:
            path.unlink(missing_ok=True)
            path.hardlink_to(first)
    # Listing the folder is slow, so the checksum serves as a die, to do so once for so many bytes on average.
    if int.from_bytes(checksum) % TUNING.bytes_between_evictions < len(contents) + _DISK_BLOCK_BYTES:
        with contextlib.suppress(OSError):
            _evict(folder)


def private_folder() -> Path | None:
    """The cache's folder, made if need be. None if the cache is off or others could put code there."""
    try:
        name = os.environ.get("TINYGRAD_LITE_CACHE")
        if name == "":
            return None
        folder = Path(name or _default_folder()).expanduser()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if _is_private(folder.stat()) else None
    except OSError, RuntimeError:  # The second says that the user has no home.
        return None


def _default_folder() -> str:
    import platformdirs  # noqa: PLC0415

    return platformdirs.user_cache_dir("tinygrad_lite", appauthor=False)


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can write a file. Windows has no such bits, and keeps a user's own folders private."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _read(path: Path) -> Entry | None:
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, contents = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if hashlib.sha256(contents).digest() != checksum:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by this time.
    keys, _, code = contents.partition(b"\n")
    return Entry(keys.decode().split(), code)


def _write(path: Path, contents: bytes) -> None:
    partial = path.with_name(f"tl_{os.urandom(32).hex()}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(contents)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _evict(folder: Path) -> None:
    """Delete the least recently used entries, until the rest are within the limit."""
    statuses: dict[Path, os.stat_result] = {}
    for name in filter(_OUR_NAMES.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):  # Another process may be evicting too.
            statuses[folder / name] = (folder / name).lstat()
    total = 0.0
    for path, status in sorted(statuses.items(), key=lambda item: -item[1].st_mtime_ns):
        total += max(status.st_size, _DISK_BLOCK_BYTES) / max(status.st_nlink, 1)
        if total > TUNING.disk_cache_bytes:
            with contextlib.suppress(OSError):
                path.unlink()
