"""A program as text, with the time that each step takes."""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from tinygrad_lite.compiler.ir.steps import Parallel, Region, Step, walk
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.compiler.runtime.executor import Executor
from tinygrad_lite.compiler.tuning import TUNING
from tinygrad_lite.ops.aligned import allocate


def timed_plan(run: Executor) -> str:
    """The steps of a run's program, one a line. They are timed on copies of its arrays."""
    program, trial = run.program, Executor(run.program, is_timed=True)
    for number, slot in enumerate(program.slots):
        trial.bind(number, allocate(*slot))
    for bound in run.bound.keys() - program.packings:
        trial.bound[bound][...] = run.bound[bound]
    for packing in program.packings:
        trial.bind(packing, run.bound[packing])
    trial.timings()
    samples: list[dict[int, float]] = []
    end = time.perf_counter() + TUNING.profile_seconds
    while len(samples) < 3 or time.perf_counter() < end:
        samples.append(trial.timings())
    leaves = [step for step in walk(program.steps) if not isinstance(step, Region)]
    times = {id(step): 1e6 * float(np.median([sample[id(step)] for sample in samples])) for step in leaves}
    header = f"{len(times)} steps take {sum(times.values()):,.1f} µs, of which about 0.5 µs each is the timing."
    return "\n".join([header, *_lines(program.steps, times)])


def _lines(steps: Sequence[Step[Tiled]], times: dict[int, float], indent: str = "") -> Iterator[str]:
    for step in steps:
        if isinstance(step, Region):
            yield f"{'':14}{indent}{step}{' (timed here in turn)' * isinstance(step, Parallel)}:"
            yield from _lines(step.body, times, indent + "  ")
        else:
            yield f"{times[id(step)]:9,.1f} µs  {indent}{step}"
