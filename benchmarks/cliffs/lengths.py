"""Sequences whose length differs from batch to batch."""

import statistics
import time
from functools import partial

import numpy as np

from benchmarks.cliffs.rows import Row, Timing, check, measure
from benchmarks.harness import cold, load_entrant, peak_bytes, timed
from benchmarks.jobs import Job, bidirectional, encoder, transformer

TRANSFORMER = Job(transformer(1000, 128, 64, 4, 2), (), 32, 0).varying(range(10, 90, 2))
BILSTM = Job(bidirectional(100, 64), (), 32, 0).varying(range(10, 90, 2))
MINILM = Job(encoder(30_522, 512, 384, 12, 6), (), 1, 0).varying(np.resize(range(6, 76, 2), 60))
LONG = Job(transformer(100, 256, 64, 4, 2), (), 16, 0).varying(range(157, 257))
# `predict` moves to native code over its first seconds.
WARM_UP_SECONDS = 4


def time_epochs(job):
    """A first `fit` of one epoch, and the median epoch of a longer one."""
    fit, ends = load_entrant("ours:fit_batches")(job), []
    first, _ = timed(fit)
    fit(epochs=8, callbacks=[lambda epoch, logs: ends.append(time.perf_counter())])
    return Timing(first, statistics.median(np.diff(ends)), None)


def _first_and_later(name, ours, theirs, run):
    yield Row(f"`{name}`, first {run}, cold cache", ours.first, "PyTorch", theirs.first, "ms")
    yield Row(f"`{name}`, later {run}", ours.later, "PyTorch", theirs.later, "ms")


def train(job):
    theirs = measure("pytorch:eager", job)
    yield from _first_and_later("fit", cold("benchmarks.cliffs.lengths:time_epochs", job), theirs, "epoch")
    check(ours := measure("ours:jit", job), theirs, tolerance=1e-2)  # Adam magnifies rounding errors.
    yield from _first_and_later("tl.jit", ours, theirs, "epoch")


def serve(job):
    """One call for each batch."""
    theirs = measure("pytorch:serve", job)
    for name, entrant in (("predict", "ours:serve"), ("tl.jit", "ours:serve_jit")):
        check(ours := measure(entrant, job, warm_up=WARM_UP_SECONDS), theirs)
        yield from _first_and_later(name, ours, theirs, f"{job.steps} calls")


def peak_of(entrant, job):
    run = load_entrant(entrant)(job)
    run()
    run()
    return peak_bytes()


def memory(job):
    """Two epochs, against as many steps of the longest length."""
    for name, entrant in (("fit", "ours:fit_batches"), ("tl.jit", "ours:jit")):
        all_lengths, longest = (
            cold("benchmarks.cliffs.lengths:peak_of", entrant, each) for each in (job, job._replace(lengths=()))
        )
        yield Row(f"`{name}`, peak over {job.steps} lengths", all_lengths, "The longest alone", longest, "MB")


ROWS = {
    "transformer": partial(train, TRANSFORMER),
    "bilstm": partial(train, BILSTM),
    "minilm": partial(serve, MINILM),
    "memory": partial(memory, LONG),
}
