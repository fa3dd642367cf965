"""Finite differences with error estimates."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

# How much a function changes when its variable moves by an offset, and the rounding error of that change.
type Difference = Callable[[float], tuple[float, float]]

RELATIVE_TOLERANCE = 1e-5
# By how many times its own uncertainty an estimate must miss a derivative to refute it.
MARGIN = 4


class Estimate(NamedTuple):
    """A numerical derivative. Kinks, jumps, curvature and rounding all raise its uncertainty."""

    slope: float
    uncertainty: float


class Verdict(NamedTuple):
    """Whether a derivative is right (None where differences cannot tell), and the numerical one."""

    is_right: bool | None
    slope: float


def check_derivative(derivative: float, difference: Difference, position: float, floor: float) -> Verdict:
    """Compare a derivative at `position` with central differences. Errors under `floor` do not count."""
    tolerance = RELATIVE_TOLERANCE * abs(derivative) + floor if math.isfinite(derivative) else floor
    step = 2.0**-17 * max(abs(position), 1)
    slope = (difference(step)[0] - difference(-step)[0]) / (2 * step)
    if abs(slope - derivative) <= tolerance:
        return Verdict(True, slope)
    # No one step suits every function, so try them all before blaming the derivative.
    estimates = []
    for step in _steps(position):
        estimate = _estimate(difference, step)
        if abs(estimate.slope - derivative) <= tolerance and estimate.uncertainty <= 10 * tolerance:
            return Verdict(True, estimate.slope)
        estimates.append(estimate)
    slope, uncertainty = _best(estimates)
    if not math.isfinite(derivative):
        # Right at a singularity, and wrong wherever the function plainly has a slope.
        return Verdict(False if uncertainty < 1e-4 * (1 + abs(slope)) else None, slope)
    error = abs(slope - derivative)
    # With tiny steps a float32 result looks exactly flat. So do not fail if a larger step supports the derivative.
    is_disputed = any(abs(each.slope - derivative) + MARGIN * each.uncertainty < error / 3 for each in estimates)
    return Verdict(False if error > tolerance + MARGIN * uncertainty and not is_disputed else None, slope)


def _steps(position: float) -> list[float]:
    """Steps from a tenth of the position's size down to where rounding takes over."""
    size = abs(position)
    largest = 0.1 * max(size, 1)
    smallest = max(min(1e-8, 1e-5 * size) if size > 1e-12 else 1e-8, 1e-12 * size)
    return [largest / 10**power for power in range(round(math.log10(largest / smallest)) + 1)]


def _estimate(difference: Difference, step: float) -> Estimate:
    (far_left, left, right, far_right), roundings = zip(*[difference(k * step) for k in (-2, -1, 1, 2)], strict=True)
    near, far = (right - left) / (2 * step), (far_right - far_left) / (4 * step)
    # The fourth difference vanishes on smooth functions, but at a kink it is the jump in the slope.
    kink = (2 * (right + left) - (far_right + far_left) / 2) / step
    return Estimate(near + (near - far) / 3, abs(near - far) + abs(kink) + max(roundings) / step)


def _best(estimates: list[Estimate]) -> Estimate:
    """The most certain estimate. Coarse rounding can look smooth, so each must also agree with the step before."""
    candidates = [
        Estimate(fine.slope, fine.uncertainty + abs(fine.slope - coarse.slope))
        for coarse, fine in itertools.pairwise(estimates)
    ]
    finite = [each for each in candidates if math.isfinite(each.uncertainty)]
    return min(finite, key=lambda each: each.uncertainty, default=Estimate(math.nan, math.inf))
