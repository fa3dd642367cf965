"""Milliseconds for `predict` on many rows, and microseconds for one row, beside the fastest set-up of each rival."""

import argparse

from benchmarks.harness import isolated, load_entrant, median_seconds, print_header, print_row, ratio
from benchmarks.jobs import JOBS

RIVALS = {"PyTorch": "pytorch:predict", "ONNX Runtime": "onnx_runtime:predict"}
ROWS = {
    "tabular": 100_000,
    "othello": 100_000,
    "mnist": 100_000,
    "wide": 20_000,
    "lenet": 20_000,
    "lstm": 4_000,
    "gpt": 2_000,
}
_CALLS = 1000


def seconds(entrant, job, rows, batches=((),)):
    """The time for all rows, at the best of some batch sizes."""
    make, x = load_entrant(entrant), job.data(rows)[0]
    return min(median_seconds(make(job, x, *batch), budget=0.3, least=3) for batch in batches)


def seconds_for_one_row(entrant, job):
    run = load_entrant(entrant)(job, job.data(1)[0])
    return median_seconds(lambda: [run() for _ in range(_CALLS)]) / _CALLS


def race(job, rows):
    """Our time, and each rival's."""
    batches = [(rows // 100,), (rows // 10,)] if len(job.shape) > 1 or rows < 10_000 else [(256,), (2048,), (rows,)]
    theirs = [isolated("benchmarks.inference:seconds", rival, job, rows, batches) for rival in RIVALS.values()]
    return isolated("benchmarks.inference:seconds", "ours:predict", job, rows), theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(ROWS), help=f"any of {', '.join(ROWS)}")
    print_header("Job", "Rows", "Ours", *RIVALS, "NumPy", "Ratio")
    for name in parser.parse_args().jobs:
        ours, theirs = race(JOBS[name], ROWS[name])
        times = [f"{1e3 * each:,.1f} ms" for each in (ours, *theirs)]
        print_row(name, f"{ROWS[name]:,}", *times, None, ratio(min(theirs), ours))
    entrants = "ours:call", *RIVALS.values(), "by_hand:predict"
    ours, *theirs = [isolated("benchmarks.inference:seconds_for_one_row", each, JOBS["othello"]) for each in entrants]
    print_row("othello, `tl.jit`", 1, *[f"{1e6 * each:.1f} µs" for each in (ours, *theirs)], ratio(min(theirs), ours))


if __name__ == "__main__":
    main()
