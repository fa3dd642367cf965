"""The thread pool of compiled code, and the mailboxes through which the driver hands work to its workers.

Workers are native threads that never enter Python. See `codegen.driver` for what they do.
"""

import ctypes
import operator
import os
import sys
import threading
from typing import Any

import numpy as np

from tinygrad_lite.compiler.codegen.opcodes import ACQUIRE, HEADER, LINE_WORDS, LOCK, PART, RELEASE, THREADS, YIELD
from tinygrad_lite.compiler.cores import usable_cores

MOST_THREADS = 64

_memory = np.zeros((MOST_THREADS + 1) * LINE_WORDS, np.int64)
pool = _memory[-_memory.ctypes.data % (8 * LINE_WORDS) // 8 :][: MOST_THREADS * LINE_WORDS].reshape(-1, LINE_WORDS)
_empty_header = np.zeros(LINE_WORDS, np.int64)
POOL, NO_POOL = pool.ctypes.data, _empty_header.ctypes.data
_lock = threading.Lock()


class ThreadCount:
    """How many threads are wanted, and whether that many are running."""

    requested: int | None = None
    is_running = False


def get_num_threads() -> int:
    """How many threads compiled code may use: by default `OMP_NUM_THREADS`, at most the cores that it can use."""
    if ThreadCount.requested is not None:
        return ThreadCount.requested
    available = usable_cores()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(available, MOST_THREADS, int(asked) if asked.isdecimal() and int(asked) else available)


def set_num_threads(count: int) -> None:
    """Set how many threads compiled code may use. Its results are the same, bit for bit, with any number."""
    if not 1 <= operator.index(count) <= MOST_THREADS:
        raise ValueError(f"The number of threads must be from 1 to {MOST_THREADS}, not {count}.")
    ThreadCount.requested, ThreadCount.is_running = int(count), False


def start(work: int, owner: object) -> None:
    """Have the wanted number of threads run the native function `work(mailbox)`, which belongs to `owner`."""
    with _lock:
        system = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
        functions = ctypes.pythonapi.PyThread_acquire_lock, ctypes.pythonapi.PyThread_release_lock, system
        pool[0, [ACQUIRE, RELEASE, YIELD]] = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions]
        count = get_num_threads()
        for part, mailbox in enumerate(pool[1:count], 1):
            if not mailbox[LOCK]:
                for needed in (owner, _memory, _empty_header):  # Workers outlive the interpreter, and so must these.
                    _call("Py_IncRef", id(needed))
                mailbox[[LOCK, HEADER, PART]] = _call("PyThread_allocate_lock"), POOL, part
                _call("PyThread_acquire_lock", int(mailbox[LOCK]), 1)
                _call("PyThread_start_new_thread", work, mailbox.ctypes.data)  # If it fails, the driver does its part.
        pool[0, THREADS], ThreadCount.is_running = count, True


def _call(name: str, *arguments: int) -> Any:
    """A function of Python's C interface, which has threads and locks for every system."""
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * len(arguments))((name, ctypes.pythonapi))(*arguments)


def _forget_threads() -> None:
    global _lock
    pool[:], ThreadCount.is_running, _lock = 0, False, threading.Lock()


if hasattr(os, "register_at_fork"):  # Threads do not survive a fork.
    os.register_at_fork(after_in_child=_forget_threads)
