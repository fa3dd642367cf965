"""The VJP of a pure function at one point, compared with finite differences."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_lite.autograd.linearization import Linearization
from tinygrad_lite.autograd.modes import no_grad
from tinygrad_lite.autograd.tensor import Tensor, wrap
from tinygrad_lite.testing.differences import MARGIN, Verdict, check_derivative

type Array = NDArray[np.float64]
# A function without effects, from float64 Tensors to a list of values.
type PureFunction = Callable[..., Sequence[Any]]

ABSOLUTE_TOLERANCE = 1e-10
EPSILON, FLOAT32_EPSILON = float(np.finfo(np.float64).eps), float(np.finfo(np.float32).eps)


class Comparison:
    """The VJP of a function at a point with random cotangents, to be checked one element at a time."""

    def __init__(self, function: PureFunction, point: list[Array], generator: np.random.Generator) -> None:
        self.function, self.point = function, point
        outputs = self._evaluate(point)
        self._outputs = _flatten(outputs)
        if not np.array_equal(self._outputs, _flatten(self._evaluate(point)), equal_nan=True):
            raise ValueError("The function gives two results for one input. Draw random numbers from tl.random.")
        self.finite = np.isfinite(self._outputs)
        # Away from zero, so that no output escapes the check.
        self.cotangents = [
            np.where(np.isfinite(each), generator.uniform(0.5, 1.5, each.shape), 0)
            * generator.choice([-1, 1], each.shape)
            for each in outputs
        ]
        self._weights = _flatten(self.cotangents)
        self._sizes = np.where(self.finite, abs(self._weights * self._outputs), 0)
        call = self._linearize(point)
        self.gradients: list[Array] = call.vjp(self.cotangents)
        self._epsilon = FLOAT32_EPSILON if call.rounds_to_float32() else EPSILON
        gradients = _flatten(self.gradients)
        steepest = abs(gradients[np.isfinite(gradients)]).max(initial=0)
        scale = min(max(steepest, self._sizes.max(initial=0)), 1)  # Or any gradient of a tiny function would pass.
        self._floor = ABSOLUTE_TOLERANCE * scale + 100 * self._epsilon * steepest

    def elements(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Every pair of an input's number and an index into it."""
        return ((argnum, index) for argnum, value in enumerate(self.point) for index in np.ndindex(value.shape))

    def verdict(self, argnum: int, index: tuple[int, ...]) -> Verdict:
        derivative, position = float(self.gradients[argnum][index]), float(self.point[argnum][index])
        if not math.isfinite(position) or not (math.isfinite(derivative) or self.finite.all()):
            return Verdict(None, math.nan)
        verdict = check_derivative(
            derivative, functools.partial(self._difference, argnum, index), position, self._floor
        )
        if verdict.is_right is False and abs(derivative - verdict.slope) < MARGIN * self._noise[argnum][index]:
            return Verdict(None, verdict.slope)
        return verdict

    def describe_mismatch(self, derivative: float, slope: float) -> str:
        """Both values, for an error message. For a scalar function the cotangent is divided out."""
        scale, note = (self._weights[0], "") if self._weights.size == 1 else (1, " under a random upstream gradient")
        return f"backward gives {derivative / scale:.9g}, but finite differences give {slope / scale:.9g}{note}"

    @functools.cached_property
    def _noise(self) -> list[Array]:
        """The rounding error of the gradients themselves, seen by changing the last digits of the inputs."""
        points = [[each * (1 + units * self._epsilon) for each in self.point] for units in (-61, -17, -5, 7, 23, 53)]
        samples = [self._linearize(point).vjp(self.cotangents) for point in points]
        return [np.ptp(each, axis=0) for each in zip(self.gradients, *samples, strict=True)]

    def _linearize(self, point: list[Array]) -> Linearization:
        with no_grad():
            return Linearization(lambda variables: self.function(*variables), point)

    def _difference(self, argnum: int, index: tuple[int, ...], offset: float) -> tuple[float, float]:
        point = self.point.copy()
        point[argnum] = np.array(point[argnum])
        point[argnum][index] += offset
        try:
            # Subtracting before summing keeps the rounding of untouched outputs out, whatever their number.
            changes = np.where(self.finite, _flatten(self._evaluate(point)) - self._outputs, 0)
        except ValueError, ArithmeticError:  # The step left the function's domain.
            return math.nan, math.nan
        if not changes.any():  # Either flat, or rounded to float32 somewhere inside.
            return 0, FLOAT32_EPSILON * float(self._sizes.max(initial=1))
        return float(self._weights @ changes), self._epsilon * float(self._sizes[changes != 0].sum())

    def _evaluate(self, point: list[Array]) -> list[Array]:
        return [as_float64(each) for each in self.function(*map(wrap, point))]


def at_nearby_point(here: Comparison, generator: np.random.Generator) -> Comparison:
    """The comparison at a point a little further from zero, or the same one if the function refuses that point."""
    shifts = [generator.uniform(1e-4, 2e-4, each.shape) * np.maximum(abs(each), 1) for each in here.point]
    point = [np.asarray(each + np.copysign(shift, each)) for each, shift in zip(here.point, shifts, strict=True)]
    try:
        there = Comparison(here.function, point, generator)
    except ValueError, ArithmeticError:
        return here
    return there if there.finite.sum() >= here.finite.sum() else here


def as_float64(value: Any) -> Array:
    """A copy of a Tensor's or an array's values, in double precision."""
    return np.array(value.numpy() if isinstance(value, Tensor) else value, np.float64)


def _flatten(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.empty(0), *arrays], axis=None)
