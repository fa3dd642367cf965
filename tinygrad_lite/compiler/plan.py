"""A program as text, with the time that each step takes."""

import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tinygrad_lite.compiler import memory
from tinygrad_lite.compiler.kernels import Repeat, unnested
from tinygrad_lite.compiler.run import Run

_SECONDS = 0.2


def timed_plan(run: Run) -> str:
    """The steps of a run's program, one a line. They are timed on copies of its arrays."""
    program, trial = run.program, Run(run.program, is_timed=True)
    for number, slot in enumerate(program.slots):
        trial.bind(number, memory.allocate(*slot))
    for bound in run.bound.keys() - {None}:
        trial.bound[bound][...] = run.bound[bound]
    trial.timings()
    samples: list[dict[int, float]] = []
    end = time.perf_counter() + _SECONDS
    while len(samples) < 3 or time.perf_counter() < end:
        samples.append(trial.timings())
    times = {id(step): 1e6 * statistics.median(s[id(step)] for s in samples) for step in unnested(program.steps)}
    header = f"{len(times)} steps take {sum(times.values()):,.1f} µs, of which about 0.5 µs each is the timing."
    return "\n".join([header, *_lines(program.steps, times)])


def _lines(steps: Sequence[Any], times: dict[int, float], indent: str = "") -> Iterator[str]:
    for step in steps:
        if isinstance(step, Repeat):
            loop = [f"repeat {step.count} times"] * (step.count > 1 or step.parts == 1)
            strands = [f"in {step.parts} strands that threads run at once (timed here in turn)"] * (step.parts > 1)
            yield f"{'':14}{', '.join(loop + strands)}:"
            yield from _lines(step.steps, times, "  ")
        else:
            yield f"{times[id(step)]:9,.1f} µs  {indent}{step}"
