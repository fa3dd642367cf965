"""A row of the table, and the measurement that most rows share."""

import time
from typing import NamedTuple

import numpy as np

from benchmarks.harness import cold, load_entrant, median_seconds, ratio, timed

HEADER = "Work", "Ours", "Rival", "Theirs", "Ratio"
UNITS = {"s": 1, "ms": 1e3, "µs": 1e6, "MB": 1e-6}


class Row(NamedTuple):
    """`ours` and `theirs` are seconds or bytes, to be shown in `unit`."""

    work: str
    ours: float
    rival: str
    theirs: float
    unit: str

    def cells(self):
        ours, theirs = (f"{each * UNITS[self.unit]:,.1f} {self.unit}" for each in (self.ours, self.theirs))
        comparison = f"{self.ours / self.theirs - 1:+.0%}" if self.unit == "MB" else ratio(self.theirs, self.ours)
        return self.work, ours, self.rival, theirs, comparison


class Timing(NamedTuple):
    """Seconds for an entrant's first run and for a later one, and the result of the first."""

    first: float
    later: float
    result: object


def measure(entrant, job, warm_up=0, **options):
    """An entrant's `Timing`, in a process of its own with an empty cache."""
    return cold("benchmarks.cliffs.rows:time_runs", entrant, job, warm_up, options)


def time_runs(entrant, job, warm_up, options):
    run = load_entrant(entrant)(job, **options)
    first, result = timed(run)
    end = time.perf_counter() + warm_up
    while time.perf_counter() < end:
        run()
    return Timing(first, median_seconds(run, least=3), result)


def check(ours, theirs, tolerance=1e-3):
    """Raise unless two entrants' results agree, relative to the largest element."""
    np.testing.assert_allclose(
        ours.result, theirs.result, atol=tolerance * np.abs(theirs.result).max(), equal_nan=False
    )
