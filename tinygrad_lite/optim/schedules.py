"""Learning rates that change with the number of steps taken. Pass one as an optimizer's `lr`.

Any function of the step count that is written in NumPy, without `if`, is a schedule too.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.optim.group import Rate

__all__ = ["cosine", "exponential", "one_cycle", "step", "warmup"]

type Schedule = Callable[[Value], Value]


def step(lr: float, step_size: int, gamma: float = 0.1) -> Schedule:
    """`lr`, multiplied by `gamma` after every `step_size` steps."""
    return partial(_step, _nonnegative(lr, "lr"), _positive(step_size, "step_size"), _nonnegative(gamma, "gamma"))


def exponential(lr: float, gamma: float) -> Schedule:
    """`lr`, multiplied by `gamma` after each step."""
    return step(lr, 1, gamma)


def cosine(lr: float, steps: int, final_lr: float = 0.0) -> Schedule:
    """Half a cosine wave from `lr` down to `final_lr` over `steps`, and then `final_lr`."""
    return partial(_cosine, _nonnegative(lr, "lr"), _positive(steps, "steps"), _nonnegative(final_lr, "final_lr"))


def warmup(lr: Rate, steps: int) -> Schedule:
    """A linear warmup over `steps` to `lr`, which may be a schedule that starts where the warmup ends."""
    return partial(_warmup, lr if callable(lr) else _nonnegative(lr, "lr"), _positive(steps, "steps"))


def one_cycle(
    max_lr: float, steps: int, pct_start: float = 0.3, div_factor: float = 25.0, final_div_factor: float = 1e4
) -> Schedule:
    """The rate of PyTorch's OneCycleLR: up from `max_lr / div_factor`, then down to that over `final_div_factor`."""
    if not 1 < pct_start * steps < steps:
        raise ValueError(f"pct_start * steps must lie between 1 and steps, but is {pct_start * steps:g}.")
    peak, start = pct_start * steps - 1, _nonnegative(max_lr, "max_lr") / div_factor
    fall = partial(_cosine, max_lr, steps - 1 - peak, start / final_div_factor)
    return partial(_join, partial(_cosine, start, peak, max_lr), peak, fall)


def _step(lr: float, step_size: int, gamma: float, count: Value) -> Value:
    return lr * np.power(gamma, np.floor(count / step_size))


def _cosine(start: float, steps: float, end: float, count: Value) -> Value:
    return end + (start - end) * (1 + np.cos(math.pi * np.minimum(count / steps, 1))) / 2


def _warmup(lr: Rate, steps: int, count: Value) -> Value:
    return np.minimum((count + 1) / steps, 1) * (lr(np.maximum(count - steps, 0)) if callable(lr) else lr)


def _join(first: Schedule, switch: float, second: Schedule, count: Value) -> Value:
    return np.where(count <= switch, first(count), second(count - switch))


# Each schedule above is a partial of one of these. A checkpoint stores its key and arguments.
FORMULAS: dict[str, Callable[..., Value]] = {"step": _step, "cosine": _cosine, "warmup": _warmup, "then": _join}


def _nonnegative(number: float, name: str) -> float:
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, not {number}.")
    return number


def _positive(steps: int, name: str) -> int:
    if not steps > 0:
        raise ValueError(f"{name} must be positive, not {steps}.")
    return steps
