"""Callbacks, which `fit` calls between epochs and steps."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tinygrad_lite.nn.module import Module
from tinygrad_lite.optim.base import Optimizer

__all__ = ["Callback", "EarlyStopping", "ReduceLROnPlateau"]

type CallbackLike = Callable[[int, dict[str, float]], Any]
_DIRECTIONS = {"min": ("loss", "mae", "mse", "error"), "max": ("accuracy", "r2", "score", "auc")}


class Callback:
    """Subclass this and define any of Keras's methods below. They can use `self.model` and `self.optimizer`.

    To stop training, set `self.model.stop_training = True`. A plain function `(epoch, logs)` is a callback too.
    """

    def start(self, model: Module, optimizer: Optimizer, names: list[str]) -> None:
        """Called first of all, with the names that the logs will have."""
        self.model, self.optimizer = model, optimizer

    def on_train_begin(self, logs: dict[str, float]) -> None:
        """Called before the first epoch, and before a checkpoint is loaded. The logs are empty."""

    def on_epoch_begin(self, epoch: int, logs: dict[str, float]) -> None:
        """Called before each epoch, counting from 0. The logs are empty."""

    def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
        """Called after each step of an epoch, counting from 0, with the loss and the built-in metrics so far."""

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        """Called after each epoch and its validation."""

    def __call__(self, epoch: int, logs: dict[str, float]) -> bool | None:
        """Called after `on_epoch_end`. Return True to stop training."""

    def finish(self) -> None:
        """Called after the last epoch, and at Ctrl-C."""

    def on_train_end(self, logs: dict[str, float]) -> None:
        """Called after every callback's `finish`, with the last epoch's logs."""

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """What a checkpoint must keep."""
        return {}

    def load_state_dict(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Continue from a checkpoint."""


class _Monitor(Callback):
    """Counts the epochs since a quantity last improved by more than `min_delta`."""

    def __init__(self, monitor: str | None, patience: int, min_delta: float, mode: str) -> None:
        if patience < 0 or min_delta < 0 or mode not in ("auto", *_DIRECTIONS):
            raise ValueError("patience and min_delta must be at least 0, and mode 'auto', 'min' or 'max'.")
        self.monitor, self.patience, self.min_delta, self.mode = monitor, patience, min_delta, mode

    def start(self, model: Module, optimizer: Optimizer, names: list[str]) -> None:
        super().start(model, optimizer, names)
        self._name = self.monitor or ("val_loss" if "val_loss" in names else "loss")
        if self._name not in names:
            raise ValueError(
                f"Cannot monitor {self._name!r}: the logs have {names}. Add that metric or validation data."
            )
        modes = [
            mode
            for mode, ends in _DIRECTIONS.items()
            if self.mode == mode or (self.mode == "auto" and self._name.endswith(ends))
        ]
        if not modes:
            raise ValueError(f"Is a higher {self._name!r} better? Pass mode='max' if so, else mode='min'.")
        self._sign = 1 if modes[0] == "min" else -1
        self._best, self._waited = math.inf, 0

    def _improves(self, logs: dict[str, float]) -> bool:
        value = self._sign * logs[self._name]
        improves = value < self._best - self.min_delta
        self._best, self._waited = (value, 0) if improves else (self._best, self._waited + 1)
        return improves

    def state_dict(self) -> dict[str, NDArray[Any]]:
        return {"best": np.array(self._best), "waited": np.array(self._waited)}

    def load_state_dict(self, state: Mapping[str, NDArray[Any]]) -> None:
        self._best, self._waited = float(state["best"]), int(state["waited"])


class EarlyStopping(_Monitor):
    """Stop after `patience` epochs without improvement. Early or not, end with the best epoch's weights.

    `monitor` is "val_loss" by default, or "loss" if there is no validation data. `best_epoch` counts from 0.
    """

    def __init__(
        self,
        monitor: str | None = None,
        *,
        patience: int = 10,
        min_delta: float = 0.0,
        mode: Literal["auto", "min", "max"] = "auto",
        restore_best_weights: bool = True,
    ) -> None:
        super().__init__(monitor, patience, min_delta, mode)
        self.restore_best_weights = restore_best_weights

    def start(self, model: Module, optimizer: Optimizer, names: list[str]) -> None:
        super().start(model, optimizer, names)
        self.best_epoch = -1
        self._weights: dict[str, NDArray[Any]] = {}

    def __call__(self, epoch: int, logs: dict[str, float]) -> bool:
        if self._improves(logs):
            self.best_epoch = epoch
            self._weights = self.model.state_dict() if self.restore_best_weights else {}
            return False
        return self._waited >= self.patience

    def finish(self) -> None:
        if self._weights:
            self.model.load_state_dict(self._weights)

    def state_dict(self) -> dict[str, NDArray[Any]]:
        weights = {f"weights.{name}": value for name, value in self._weights.items()}
        return super().state_dict() | {"best_epoch": np.array(self.best_epoch)} | weights

    def load_state_dict(self, state: Mapping[str, NDArray[Any]]) -> None:
        super().load_state_dict(state)
        self.best_epoch = int(state["best_epoch"])
        self._weights = {name.removeprefix("weights."): state[name] for name in state if name.startswith("weights.")}


class ReduceLROnPlateau(_Monitor):
    """Multiply the learning rate, or its schedule, by `factor` after `patience` epochs without improvement."""

    def __init__(
        self,
        monitor: str | None = None,
        *,
        factor: float = 0.1,
        patience: int = 10,
        min_delta: float = 0.0,
        mode: Literal["auto", "min", "max"] = "auto",
        min_lr: float = 0.0,
    ) -> None:
        if not 0 < factor < 1:
            raise ValueError(f"factor must lie between 0 and 1, not {factor}.")
        super().__init__(monitor, patience, min_delta, mode)
        self.factor, self.min_lr = factor, min_lr

    def __call__(self, epoch: int, logs: dict[str, float]) -> None:
        if not self._improves(logs) and self._waited >= self.patience:
            self._waited = 0
            for group in self.optimizer.param_groups:
                if group.lr > self.min_lr:
                    group.scale_lr(max(self.factor, self.min_lr / group.lr), floor=self.min_lr)


class CallbackList:
    """The callbacks of one run. Creating it calls their `start` and `on_train_begin`."""

    def __init__(
        self, given: Iterable[CallbackLike] | CallbackLike, model: Module, optimizer: Optimizer, names: list[str]
    ) -> None:
        self._all = [given] if callable(given) else list(given or ())
        for each in self._all:
            if not _is_callback(each):
                raise TypeError(
                    "A callback is a function (epoch, logs) or an instance of tl.callbacks.Callback, "
                    f"such as EarlyStopping(), not {each!r}."
                )
        self.stateful = [each for each in self._all if isinstance(each, Callback)]
        self.is_empty = not self._all
        self.may_change_anything = any(type(each) not in (EarlyStopping, ReduceLROnPlateau) for each in self._all)
        self._per_batch = [each for each in self.stateful if _defines(each, "on_train_batch_end")]
        self._model = model
        vars(model).pop("stop_training", None)  # An earlier run's.
        for each in self.stateful:
            _check_methods(each)
            each.start(model, optimizer, names)
        for each in self.stateful:
            each.on_train_begin({})

    @property
    def watch_batches(self) -> bool:
        """Whether any needs `end_batch`. If none does, one native call takes many steps."""
        return bool(self._per_batch)

    def begin_epoch(self, epoch: int) -> None:
        for each in self.stateful:
            each.on_epoch_begin(epoch, {})

    def end_batch(self, batch: int, logs: dict[str, float]) -> bool:
        """Run the callbacks, and return whether any asks to stop."""
        for each in self._per_batch:
            each.on_train_batch_end(batch, logs)
        return self._stop_requested()

    def end_epoch(self, epoch: int, logs: dict[str, float]) -> bool:
        """Run the callbacks, and return whether any asks to stop. Results other than True are ignored."""
        results = []
        for each in self._all:
            if isinstance(each, Callback):
                each.on_epoch_end(epoch, logs)
            results.append(each(epoch, logs))
        return self._stop_requested() or any(result is True or result is np.True_ for result in results)

    def finish(self, logs: dict[str, float]) -> None:
        for each in self.stateful:
            each.finish()
        for each in self.stateful:
            each.on_train_end(logs)

    def _stop_requested(self) -> bool:
        return bool(vars(self._model).get("stop_training"))


def monitored_quantities(callbacks: Iterable[Callback]) -> list[str]:
    """The direction and name of each monitored quantity, such as "min val_loss"."""
    return [f"{'min' if each._sign > 0 else 'max'} {each._name}" for each in callbacks if isinstance(each, _Monitor)]


def _defines(callback: Callback, method: str) -> bool:
    return getattr(getattr(callback, method), "__func__", None) is not getattr(Callback, method)


def _check_methods(callback: Callback) -> None:
    known = [name for name in vars(Callback) if name.startswith("on_")]
    for name in dir(callback):
        if name.startswith("on_") and name not in known and callable(getattr(callback, name)):
            raise TypeError(f"{type(callback).__name__}.{name} would never be called. Use one of: {', '.join(known)}.")


def _is_callback(candidate: Any) -> bool:
    try:
        inspect.signature(candidate).bind(0, {})
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        return True
    return not isinstance(candidate, type)
