"""The partitioner: decides how a program's work is sharded, for any number of cores.

It prefers the coarsest parallelism, which has the fewest fork-joins and keeps each array in one core's cache:

1. Independent batches. Each thread runs the whole program on its own batches.
2. A parallel region around a loop, or around a run of kernels. All its shards have one size and share their machine
   code, so their number must divide the extents. It may exceed the number of cores: three cores take eight shards in
   three rounds.
3. Worksharing. Threads divide the tiles of a single kernel, whatever its extents.

Regions may split sums, so they are laid out for `Target.cores`. The other two leave every bit of a result as it is, and
adapt to the threads that run.
"""

from collections.abc import Callable

from tinygrad_lite.compiler.ir.kernels import Kernel
from tinygrad_lite.compiler.ir.steps import Loop, Region, Step
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.parallel import costs, regions
from tinygrad_lite.compiler.tuning import TUNING


def partition(steps: list[Step], target: Target, *, has_independent_batches: bool = False) -> list[Step]:
    """The steps with parallel regions, if there are cores for them and whole batches would not serve better."""
    return steps if target.cores == 1 or has_independent_batches else _with_regions(steps, target)


def _with_regions(steps: list[Step], target: Target) -> list[Step]:
    """The steps with parallel regions where they pay, at any depth."""
    steps = [_with_inner_regions(step, target) if isinstance(step, Region) else step for step in steps]
    kernels = [(step.extents, costs.serial_cycles([step], target)) for step in steps if isinstance(step, Kernel)]
    work = sum(cycles for _, cycles in kernels)

    def sharded(count: int) -> list[Step] | None:
        divisible = sum(cycles for extents, cycles in kernels if any(extent % count == 0 for extent in extents))
        return regions.around_runs(steps, count, target) if divisible >= TUNING.divisible_fraction * work else None

    return _quickest(steps, sharded, work, target)


def _with_inner_regions(region: Region, target: Target) -> Step:
    """A branch or loop with regions in its body, or a loop within a region."""
    inside = region.with_body(_with_regions(region.body, target))
    if not isinstance(region, Loop):
        return inside
    work = costs.serial_cycles([region], target)
    return _quickest([inside], lambda count: regions.around_loop(region, count), work, target)[0]


def _quickest(
    default: list[Step], sharded: Callable[[int], list[Step] | None], work: float, target: Target
) -> list[Step]:
    """The quickest of `default` and of `sharded(count)`, for the best balanced counts that give a plan."""
    plans: dict[int, tuple[float, list[Step]]] = {}
    for count in costs.shard_counts(work, target.cores):
        at_best = work * costs.largest_share(count, target.cores)
        if len(plans) == TUNING.compared_plans or any(cycles < at_best for cycles, _ in plans.values()):
            break
        # A multiple of a count that is at least as well balanced would only add overhead.
        if all(count % other for other in plans) and (plan := sharded(count)):
            if count == target.cores == 2:
                return plan  # Two halves are never beaten by enough to repay the time for comparing.
            plans[count] = costs.parallel_cycles(plan, target), plan
    if not plans:
        return default
    return min((costs.parallel_cycles(default, target), default), *plans.values(), key=lambda each: each[0])[1]
