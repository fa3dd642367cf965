"""The optimizers. In each formula g is the gradient, η the learning rate, and all state is kept per element."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_lite.ops.primitive import Value
from tinygrad_lite.optim.base import Optimizer, Parameters, State, elementwise
from tinygrad_lite.optim.group import Group, Rate


class SGD(Optimizer):
    """w ← w − ηg, on mini-batches. With `momentum` α: Δ ← αΔ − ηg and w ← w + Δ.

    `nesterov` steps by αΔ − ηg instead, and `dampening` weakens g by that fraction after the first step.
    """

    def __init__(
        self,
        parameters: Parameters,
        lr: Rate = 0.01,
        momentum: float = 0.0,
        dampening: float = 0.0,
        *,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise ValueError("nesterov=True needs a momentum above 0 and no dampening.")
        super().__init__(
            parameters, lr, momentum=momentum, dampening=dampening, nesterov=nesterov, **_checked_options(options)
        )

    def initial_state(self, weight: NDArray[Any], group: Group) -> State:
        return {"velocity": np.zeros_like(weight), "started": 0.0} if group.momentum else {}

    @elementwise
    def update(self, weight: Value, gradient: Value, state: State, group: Group) -> Value:
        if not state and not group.momentum:
            return gradient * -group.rate + weight  # In this order NumPy adds in place, which saves an array.
        rate = group.rate
        if group.dampening:
            rate, state["started"] = rate * (1 - group.dampening * state["started"]), 1.0
        descent = rate * gradient
        state["velocity"] = group.momentum * state["velocity"] - descent
        return weight + (group.momentum * state["velocity"] - descent if group.nesterov else state["velocity"])

    def _ignores_zeros(self, group: Group) -> bool:
        # A velocity is still cleared after its momentum has been set to 0.
        return not group.momentum and not self._state[group.params[0]]


class GradientDescent(SGD):
    """w ← w − ηg. `fit` takes one step for the whole data set."""

    full_batch = True


class MomentumSGD(SGD):
    """`SGD` with a momentum of 0.9 unless told otherwise."""

    def __init__(self, parameters: Parameters, lr: Rate = 0.01, momentum: float = 0.9, **options: Any) -> None:
        super().__init__(parameters, lr, momentum, **options)


class AdaGrad(Optimizer):
    """h ← h + g² and w ← w − ηg / (√h + ε). After t steps, η is divided by 1 + t · `lr_decay`."""

    def __init__(
        self,
        parameters: Parameters,
        lr: Rate = 0.01,
        lr_decay: float = 0.0,
        *,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        **options: Any,
    ) -> None:
        settings: dict[str, Any] = {
            "lr_decay": lr_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
        }
        super().__init__(parameters, lr, **settings, **_checked_options(options))

    def initial_state(self, weight: NDArray[Any], group: Group) -> State:
        return {"squares": np.full_like(weight, group.initial_accumulator_value), "steps": 0.0}

    @elementwise
    def update(self, weight: Value, gradient: Value, state: State, group: Group) -> Value:
        rate = group.rate / (1 + state["steps"] * group.lr_decay)
        state["steps"] = state["steps"] + 1
        state["squares"] = state["squares"] + gradient * gradient
        return weight - rate * gradient / (np.sqrt(state["squares"]) + group.eps)

    def _ignores_zeros(self, group: Group) -> bool:
        return bool(group.eps > 0)  # Else an unused element is 0 / 0.


class RMSprop(Optimizer):
    """h ← αh + (1 − α)g² and w ← w − ηg / (√h + ε).

    `centered` subtracts the square of the mean gradient from h, and `momentum` works as in `SGD`.
    """

    def __init__(
        self,
        parameters: Parameters,
        lr: Rate = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        *,
        momentum: float = 0.0,
        centered: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            parameters, lr, alpha=alpha, eps=eps, momentum=momentum, centered=centered, **_checked_options(options)
        )

    def initial_state(self, weight: NDArray[Any], group: Group) -> State:
        wanted = {"mean_square": True, "mean": group.centered, "velocity": group.momentum}
        return {name: np.zeros_like(weight) for name, is_wanted in wanted.items() if is_wanted}

    @elementwise
    def update(self, weight: Value, gradient: Value, state: State, group: Group) -> Value:
        second_moment = state["mean_square"] = _moving_average(state["mean_square"], gradient * gradient, group.alpha)
        if group.centered:
            state["mean"] = _moving_average(state["mean"], gradient, group.alpha)
            second_moment = np.maximum(
                second_moment - state["mean"] * state["mean"], 0
            )  # Rounding can take it below zero.
        descent = group.rate * gradient / (np.sqrt(second_moment) + group.eps)
        if not group.momentum:
            return weight - descent
        state["velocity"] = group.momentum * state["velocity"] - descent
        return weight + state["velocity"]


class Adam(Optimizer):
    """m ← β₁m + (1 − β₁)g, v ← β₂v + (1 − β₂)g² and w ← w − η m̂ / (√v̂ + ε), where a hat divides by 1 − βᵗ.

    `amsgrad` uses the largest v so far.
    """

    def __init__(
        self,
        parameters: Parameters,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            parameters, lr, betas=tuple(map(float, betas)), eps=eps, amsgrad=amsgrad, **_checked_options(options)
        )

    def initial_state(self, weight: NDArray[Any], group: Group) -> State:
        moments = ["mean", "mean_square", *(["largest_mean_square"] if group.amsgrad else [])]
        # βᵗ is a running product, which costs a small network far less than a power at every step.
        return {name: np.zeros_like(weight) for name in moments} | {"beta1_power": 1.0, "beta2_power": 1.0}

    @elementwise
    def update(self, weight: Value, gradient: Value, state: State, group: Group) -> Value:
        beta1, beta2 = group.betas
        state["beta1_power"], state["beta2_power"] = state["beta1_power"] * beta1, state["beta2_power"] * beta2
        state["mean"] = _moving_average(state["mean"], gradient, beta1)
        second_moment = state["mean_square"] = _moving_average(state["mean_square"], gradient * gradient, beta2)
        if group.amsgrad:
            second_moment = state["largest_mean_square"] = np.maximum(state["largest_mean_square"], second_moment)
        # Both corrections are folded into scalars, which leaves one division for each element.
        root = (1 - state["beta2_power"]) ** 0.5
        rate = group.rate * root / (1 - state["beta1_power"])
        return weight - rate * state["mean"] / (np.sqrt(second_moment) + group.eps * root)


class AdamW(Adam):
    """`Adam` with decay applied to the weights directly, w ← (1 − ηλ)w, and not through the gradient."""

    def __init__(self, parameters: Parameters, *arguments: Any, weight_decay: float = 0.01, **options: Any) -> None:
        super().__init__(parameters, *arguments, weight_decay=weight_decay, **options)

    @elementwise
    def decay(self, weight: Value, gradient: Value, group: Group) -> tuple[Value, Value]:
        return (1 - group.rate * group.weight_decay) * weight, gradient


def _moving_average(average: Value, sample: Value, decay: float) -> Value:
    return decay * average + (1 - decay) * sample


def _checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """Reject unknown options, which `Optimizer` itself would take for new settings."""
    if unknown := options.keys() - {"weight_decay", "clip_norm", "maximize"}:
        raise TypeError(f"This optimizer has no argument {', '.join(sorted(unknown))}. See its help() for the names.")
    return options
