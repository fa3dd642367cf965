"""Microseconds a training step, and how many times faster we are than the fastest rival of each kind."""

import argparse
import os
import statistics

from benchmarks.harness import in_turns, load_entrant, median_seconds, print_header, print_row, ratio
from benchmarks.jobs import EPOCHS, JOBS

ENTRANTS = {
    "fit": "ours:fit",
    "tl.jit": "ours:jit",
    "eager": "ours:eager",
    "JAX scan": "jax_optax:scan",
    "JAX jit": "jax_optax:jit",
    "PyTorch": "pytorch:eager",
    "torch.compile": "pytorch:compiled",
}
# Each of our interfaces, and the rivals that do the same job.
CONTESTS = {
    "fit": ["JAX scan", "JAX jit", "PyTorch", "torch.compile"],
    "tl.jit": ["JAX jit", "PyTorch", "torch.compile"],
    "eager": ["PyTorch"],
}
AVX2 = {
    "BENCHMARK_AVX2": "1",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def microseconds(entrant, job):
    if entrant not in ("fit", "JAX scan"):  # These loop in Python, so a few hundred steps say enough.
        job = job._replace(steps=min(job.steps, 400))
    run = load_entrant(ENTRANTS[entrant])(job)
    return median_seconds(run, least=3) / (job.steps * (EPOCHS if entrant == "fit" else 1)) * 1e6


def race(job, skipped=(), rounds=1):
    """The time of each entrant, and the ratio of each contest that is left. Entrants take turns, round after round."""
    entrants = [name for name in ENTRANTS if name not in skipped]
    laps = in_turns("benchmarks.training:microseconds", entrants, job, rounds)
    times = {name: statistics.median(laps[name]) for name in entrants}
    rivals = {ours: [times[name] for name in names if name in times] for ours, names in CONTESTS.items()}
    return times, {ours: min(theirs) / times[ours] for ours, theirs in rivals.items() if theirs and ours in times}


def add_skip(parser):
    parser.add_argument("--skip", nargs="+", default=[], choices=ENTRANTS, help="torch.compile needs a C++ compiler")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--avx2", action="store_true", help="ask every library to use no wider instructions")
    parser.add_argument("--rounds", type=int, default=3, help="each time is the median of this many processes")
    add_skip(parser)
    arguments = parser.parse_args()
    if arguments.avx2:
        os.environ.update(AVX2)
    print_header("Job", *ENTRANTS, *[f"{name} ratio" for name in CONTESTS])
    for name in arguments.jobs:
        times, ratios = race(JOBS[name], arguments.skip, arguments.rounds)
        print_row(name, *map(times.get, ENTRANTS), *[ratio(ratios[c], 1) if c in ratios else None for c in CONTESTS])


if __name__ == "__main__":
    main()
