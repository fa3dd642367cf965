"""What else users wait for or pay: the import, the first call, memory, and sharing the cores with other processes."""

import importlib
import itertools
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import (
    cold,
    isolated,
    load_entrant,
    median_seconds,
    peak_bytes,
    print_header,
    print_row,
    ratio,
    timed,
    warm,
)
from benchmarks.jobs import JOBS


def import_seconds(module):
    return median_seconds(lambda: subprocess.run([sys.executable, "-c", f"import {module}"], check=True), budget=2)


def first_call(entrant, job):
    return timed(load_entrant(entrant)(job._replace(steps=1)))[0]


def megabytes(entrant, job):
    """The peak of the whole process, less the data."""
    load_entrant(entrant)(job)()
    return (peak_bytes() - sum(array.nbytes for array in job.data())) / 1e6


def train(job, threads):
    """Seconds for a few fits, and the share of a core that the process uses when it is idle afterwards."""
    importlib.import_module("tinygrad_lite").set_num_threads(threads)
    run = importlib.import_module("benchmarks.entrants.ours").fit(job)
    start = time.perf_counter()
    for _ in range(5):
        run()
    seconds, used = time.perf_counter() - start, time.process_time()
    time.sleep(0.5)
    return seconds, (time.process_time() - used) / 0.5


def crowded(threads):
    """Twice as many training processes as there are cores."""
    count = 2 * os.cpu_count()
    with ThreadPoolExecutor(count) as pool:
        results = pool.map(lambda _: isolated("benchmarks.overheads:train", JOBS["othello"], threads), range(count))
    return list(map(max, zip(*results, strict=True)))


def main():
    print_header("What", "Ours", "Compared with", "Ratio")
    ours, theirs = (1e3 * import_seconds(module) for module in ("tinygrad_lite", "numpy"))
    print_row("Import", f"{ours:.0f} ms", f"NumPy {theirs:.0f} ms", f"+{ours - theirs:.0f} ms")
    for name, cache in itertools.product(("tabular", "lenet", "lstm", "gpt"), (cold, warm)):
        ours, theirs = (
            statistics.median(cache("benchmarks.overheads:first_call", entrant, JOBS[name]) for _ in range(3))
            for entrant in ("ours:jit", "jax_optax:jit")
        )
        print_row(
            f"First call, {name}, {cache.__name__} cache", f"{ours:.2f} s", f"JAX {theirs:.2f} s", ratio(theirs, ours)
        )
    for name in ("mnist", "gpt"):
        job = JOBS[name]
        ours, theirs = (cold("benchmarks.overheads:megabytes", each, job) for each in ("ours:fit", "pytorch:eager"))
        print_row(f"Peak memory, {name}", f"{ours:.0f} MB", f"PyTorch {theirs:.0f} MB", ratio(theirs, ours))
    (ours, idle), (alone, _) = crowded(os.cpu_count()), crowded(1)
    print_row("Two processes a core, othello", f"{ours:.2f} s", f"one thread each {alone:.2f} s", ratio(alone, ours))
    print_row("CPU used when idle", f"{idle:.2%}", None, None)


if __name__ == "__main__":
    main()
