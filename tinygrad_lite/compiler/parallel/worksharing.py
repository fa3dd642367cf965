"""Worksharing: threads divide the tiles of a kernel that is in no region, along one axis of its result.

Moving data between cores costs about as much as computing on it, so an axis is preferred along which each thread keeps
the part of each array that it had before.
"""

from tinygrad_lite.compiler.ir.steps import Loop, Parallel, Region, Step
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.compiler.parallel.costs import Spans, best_split
from tinygrad_lite.compiler.tuning import TUNING


def workshare(steps: list[Step[Tiled]], target: Target) -> list[Step[Tiled]]:
    """The steps with their kernels' `split` and `parts` set."""
    split, saved = _in_steady_state(steps, {}, max(target.cores, 2))
    return split if saved > TUNING.fork_join_cycles else steps


def _in_steady_state(steps: list[Step[Tiled]], spans: Spans, cores: int) -> tuple[list[Step[Tiled]], float]:
    """Programs and loops run again and again, so they find their arrays where they left them."""
    _split_all(steps, spans, cores, is_warm_up=True)
    return _split_all(steps, spans, cores, is_warm_up=False)


def _split_all(steps: list[Step[Tiled]], spans: Spans, cores: int, is_warm_up: bool) -> tuple[list[Step[Tiled]], float]:
    """The steps, each split as suits the ones before it, and the cycles that this saves."""
    split, saved = [], 0.0
    for step in steps:
        if isinstance(step, Parallel):
            spans |= {b: stride * step.shards for b, stride in step.shard_strides.items() if b not in step.shared}
        elif isinstance(step, Region) and is_warm_up:  # Going twice here too would take exponential time.
            _split_all(step.body, spans, cores, is_warm_up)
        elif isinstance(step, Region):
            body, each_time = _in_steady_state(step.body, spans, cores)
            saved += (step.count if isinstance(step, Loop) else 1) * max(each_time, 0)
            step = step.with_body(body) if each_time > 0 else step
        elif isinstance(step, Tiled):
            step, cycles = best_split(step, spans, cores)
            saved += step.cycles - cycles
            used, written = {each.buffer: step.span(each) for each in step.kernel.accesses}, step.writes
            spans |= {b: span for b, span in used.items() if b in written or (span and b.slot is not None)}
        split.append(step)
    return split, saved
