"""How many cores this process can keep busy, and how many its programs are laid out for."""

import ctypes
import functools
import math
import operator
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_shards = ContextVar("shards", default=os.cpu_count() or 1)


def shard_count() -> int:
    """How many cores programs are laid out for: by default the machine's, however many threads then run them.

    It decides where sums are split, and is all that the bits of a result take from the number of cores.
    """
    return _shards.get()


@contextmanager
def sharding(count: int) -> Iterator[None]:
    """Within the block, compiled functions give the bits that they would on a machine with this `shard_count`."""
    if operator.index(count) < 1:
        raise ValueError(f"The number of shards must be at least 1, not {count}.")
    with _shards.set(int(count)):
        yield


def usable_cores() -> int:
    """The CPUs open to this process, within any quota and without efficiency cores, which would hold up the rest."""
    return int(min(os.process_cpu_count() or 1, _system_limit()))


@functools.cache
def _system_limit() -> float:
    return performance_cores() if sys.platform == "darwin" else cpu_quota(Path("/"))


def performance_cores() -> float:
    """The number of a Mac's fastest cores, or infinity if it does not say."""
    count, size = ctypes.c_int32(), ctypes.c_size_t(4)
    name = b"hw.perflevel0.logicalcpu"
    failed = ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
    return math.inf if failed else count.value


def cpu_quota(root: Path) -> float:
    """The tightest quota of this process's Linux cgroup and its ancestors, in whole CPUs, or infinity."""
    quota = math.inf
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):  # Version 2 has one hierarchy, and names no controller.
            # In a container the group itself may be mounted as the root, which is the last of its parents.
            for each in (path := Path(group.lstrip("/")), *path.parents):
                quota = min(quota, _quota_of(root / "sys/fs/cgroup" / ("cpu" if controllers else "") / each))
    return quota


def _quota_of(group: Path) -> float:
    match " ".join(_text(group / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")).split():
        case [time, period] if time.isdecimal():  # No limit is "max" or -1.
            return math.ceil(int(time) / int(period))
    return math.inf


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:
        return ""
