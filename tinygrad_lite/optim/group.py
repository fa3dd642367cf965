"""Parameters that share their settings."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.ops.checks import require
from tinygrad_lite.ops.primitive import Operand, Value, as_array, as_number
from tinygrad_lite.state import Cell, read, write

# A number, or a function from the number of steps taken to a number.
type Rate = float | Callable[[Value], Value]

_BELOW_ONE = ("momentum", "dampening", "alpha", "betas")
_NONNEGATIVE = ("eps", "weight_decay", "lr_decay", "initial_accumulator_value")


class Group:
    """`params` and their settings, as attributes and, as in PyTorch, as items: `group["lr"] = 0.01`."""

    rate: Value
    weight_decay: float
    maximize: bool

    def __init__(self, params: list[Tensor], steps: Cell, settings: Mapping[str, Any]) -> None:
        self._steps = steps
        self._flat = Cell()  # Caches the `FlatParameters`. It is a cell so that `tl.jit` does not guard it.
        # The rate is a cell times the schedule, so that compiled code sees a new number without being compiled again.
        self.schedule: Callable[[Value], Value] | None = None
        self.cells = {"scale": Cell(np.float64(1)), "scheduled": Cell(np.False_), "floor": Cell(np.float64(0))}
        for name, value in {**settings, "params": params}.items():
            self[name] = value
        self.params = params

    @property
    def lr(self) -> float:
        """The rate of the next step."""
        return self._current_rate()  # type: ignore[no-any-return]

    @lr.setter
    def lr(self, rate: Rate) -> None:
        if callable(rate):
            self.schedule = rate
        write(self.cells["scale"], np.float64(1) if callable(rate) else _checked_rate(rate))
        write(self.cells["scheduled"], np.bool_(callable(rate)))
        write(self.cells["floor"], np.float64(0))

    def given_lr(self) -> Rate:
        """The number or the schedule, as `lr` would be set to it."""
        return self.schedule if self.schedule and read(self.cells["scheduled"]) else float(read(self.cells["scale"]))

    def scale_lr(self, factor: float, floor: float = 0.0) -> None:
        """Multiply the rate, or the whole schedule, which from now on goes no lower than `floor`."""
        write(self.cells["scale"], read(self.cells["scale"]) * factor)
        write(self.cells["floor"], np.float64(floor))

    def at_this_step(self) -> Group:
        """A copy of the settings, with the current learning rate as `rate`."""
        settings = object.__new__(Group)
        vars(settings).update(vars(self), rate=self._current_rate())
        return settings

    def _current_rate(self) -> Value:
        scale = read(self.cells["scale"])
        if self.schedule is None:
            return as_number(scale)
        factor = np.where(read(self.cells["scheduled"]), self.schedule(as_number(read(self._steps))), 1)
        return as_number(np.maximum(scale * factor, read(self.cells["floor"])))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This optimizer has no setting {name!r}.")

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __setitem__(self, name: str, value: Any) -> None:
        numbers = np.ravel(value) if name in (*_BELOW_ONE, *_NONNEGATIVE) else ()
        limit = 1 if name in _BELOW_ONE else math.inf
        if not all(0 <= number < limit for number in numbers):
            raise ValueError(f"{name} must be at least 0{' and less than 1' if limit == 1 else ''}, not {value}.")
        # A NumPy float64 would widen float32 updates.
        setattr(self, name, value.item() if isinstance(value, np.generic) else value)


def _checked_rate(rate: Value) -> Value:
    """A rate as a float64 scalar. One that is traced is checked at run time."""
    message = "lr must be a schedule or a finite number of at least 0, not {value}."
    value = read(rate) if isinstance(rate, Tensor) else rate
    if isinstance(value, Operand):
        value = as_array(value).reshape(()).astype(np.float64)
        return require(value, (value >= 0) & np.isfinite(value), message, ValueError)
    if not (value >= 0 and math.isfinite(value)):
        raise ValueError(message.format(value=value))
    return np.float64(value)
