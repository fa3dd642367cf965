"""Runs each measurement in a process of its own, so that no library's threads or memory disturb another's."""

import multiprocessing
import pkgutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor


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
