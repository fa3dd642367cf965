"""MPI communicators, and failure handling: a rank that fails aborts the others, which would otherwise deadlock."""

import atexit
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from mpi4py import MPI
from mpi4py.util import pkl5
from threadpoolctl import ThreadpoolController

from tinygrad_lite.compiler.runtime.threads import get_num_threads

# Communicators of our own, so that these messages meet neither the user's nor each other.
world, _failures = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
# For weights, checkpoints and batches: before MPI 4, a plain broadcast of an object holds at most 2 GiB.
bulk = pkl5.Intracomm(world)
rank: int = world.rank
size: int = world.size

# How long a rank that has failed waits to see whether all the others do too.
_TIMEOUT_SECONDS = 2.0


def rendezvous(purpose: str) -> None:
    """A barrier that aborts the job if the ranks reach it for different purposes."""
    purposes = world.allgather(purpose)
    if len(set(purposes)) > 1:
        _abort(", and ".join(f"rank {purposes.index(each)} {each}" for each in dict.fromkeys(purposes)) + ".")


@contextmanager
def abort_unless_all_fail() -> Iterator[None]:
    """Let an error through if all ranks have one, so that it can be caught. Otherwise end the job."""
    try:
        yield
    except BaseException:
        if not _all_have_failed():
            _abort(f"rank {rank} failed.\n{traceback.format_exc()}")
        raise


def _all_have_failed() -> bool:
    barrier, deadline = _failures.Ibarrier(), time.monotonic() + _TIMEOUT_SECONDS
    while not barrier.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


def _abort(reason: str) -> NoReturn:
    sys.stdout.flush()
    print(f"Ending the job, because {reason}", file=sys.stderr, flush=True)
    time.sleep(0.2)  # The launcher drops output that it has not yet passed on.
    MPI.COMM_WORLD.Abort(1)


def _after_uncaught_error(*error: Any, report: Any = sys.excepthook) -> None:
    report(*error)
    if not MPI.Is_finalized():
        _abort(f"rank {rank} failed.")


def _at_exit() -> None:
    """`sys.exit` goes past the exception hook."""
    if not MPI.Is_finalized():
        rendezvous("has exited")


def _limit_threads() -> None:
    """Divide a machine's cores among its ranks, so that their threads do not oversubscribe it."""
    host = MPI.Get_processor_name(), os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    neighbours = world.allgather(host).count(host)
    if "OMP_NUM_THREADS" not in os.environ:
        threads = max(1, get_num_threads() // neighbours)
        os.environ["OMP_NUM_THREADS"] = str(threads)
        # A BLAS or OpenMP library reads the variable only as it loads, which NumPy's already has.
        for library in ThreadpoolController().lib_controllers:
            library.set_num_threads(min(threads, library.num_threads))


if size > 1:
    _limit_threads()
    sys.excepthook = _after_uncaught_error
    atexit.register(_at_exit)
