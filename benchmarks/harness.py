"""Runs each measurement in a process of its own, so that no library's threads or memory disturb another's."""

import contextlib
import multiprocessing
import os
import pkgutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock


def isolated(function, *arguments):
    """Call "module:function" in a fresh process, which imports nothing else."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, function, arguments).result()


def in_turns(function, entrants, argument, rounds):
    """Each entrant's results of `isolated(function, entrant, argument)`. They take turns, as the machine drifts."""
    laps = [[isolated(function, entrant, argument) for entrant in entrants] for _ in range(rounds)]
    return dict(zip(entrants, zip(*laps, strict=True), strict=True))


def _call(function, arguments):
    return pkgutil.resolve_name(function)(*arguments)


@contextlib.contextmanager
def temporary_cache(with_jax=False):
    """Give the processes that start in this block one cache of machine code, which is empty at first."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"TINYGRAD_LITE_CACHE": os.path.join(folder, "tinygrad_lite")}
        if with_jax:
            variables["JAX_COMPILATION_CACHE_DIR"] = os.path.join(folder, "jax")
            variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        with mock.patch.dict(os.environ, variables):
            yield


def cold(function, *arguments):
    """`isolated`, with an empty cache."""
    with temporary_cache():
        return isolated(function, *arguments)


def warm(function, *arguments):
    """`isolated`, with the cache that the same call has left in an earlier process."""
    with temporary_cache(with_jax=True):
        isolated(function, *arguments)
        return isolated(function, *arguments)


def load_entrant(name):
    """The function "module:function" of `benchmarks.entrants`."""
    return pkgutil.resolve_name(f"benchmarks.entrants.{name}")


def timed(run):
    """The seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def peak_bytes():
    """The most memory that this process has held. Linux only."""
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def median_seconds(run, budget=1.0, least=5):
    """The median time of a call, after one to warm up, over `least` calls or more and `budget` seconds."""
    run()
    times, end = [], time.perf_counter() + budget
    while len(times) < least or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def print_header(*names):
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells):
    """A row of a Markdown table."""
    print("| " + " | ".join(map(_text, cells)) + " |", flush=True)


def ratio(theirs, ours):
    """How many times faster we are."""
    return f"{theirs / ours:.2f}×"


def _text(cell):
    if isinstance(cell, float):
        return f"{cell:,.0f}" if cell >= 100 else f"{cell:#.3g}"
    return "–" if cell is None else str(cell)
