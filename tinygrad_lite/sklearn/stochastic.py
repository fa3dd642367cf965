"""The solvers "adam" and "sgd": the library's trainer and optimizers, set up from an estimator's parameters."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from tinygrad_lite import optim
from tinygrad_lite.random import stream
from tinygrad_lite.sklearn.network import Network, Rows
from tinygrad_lite.state import read, write
from tinygrad_lite.training.data import ArrayData, Chunk
from tinygrad_lite.training.objective import Objective
from tinygrad_lite.training.progress import Progress
from tinygrad_lite.training.tables import Array
from tinygrad_lite.training.trainer import Trainer

_AUTOMATIC_BATCH_SIZE = 200
# With learning_rate="adaptive", each plateau divides the rate by the first until it is down to the second.
_RATE_DIVISOR, _LEAST_RATE = 5, 1e-6

_stream_lock = threading.Lock()


class Batches(ArrayData):
    """Rows that are shuffled by an estimator's own generator, so that fits in several threads need not take turns."""

    def __init__(self, rows: Rows, dtype: str, generator: np.random.Generator) -> None:
        super().__init__(*rows.inputs_and_targets(dtype))
        self.generator = generator

    def chunks(self, batch_size: int, shuffle: bool = False) -> Iterator[Chunk]:
        self._rows = self.generator.permutation(len(self)) if shuffle and len(self) > batch_size else None
        return super().chunks(batch_size)


class StochasticSolver:
    """A network with its optimizer and its compiled step. `settings` are the estimator's parameters."""

    def __init__(self, network: Network, settings: dict[str, Any]) -> None:
        self.network, self.settings = network, settings
        self.optimizer = _optimizer(network, settings)
        self._rule = settings["learning_rate"] if settings["solver"] == "sgd" else "constant"
        self._trainer = Trainer(network, self.optimizer, Objective(network.reported_objective), {}, compile=None)

    def resume(self, state: dict[str, Array], *, with_rate: bool) -> None:
        """Go on from the state of an earlier optimizer, unless that was of another kind."""
        if state.keys() == self.optimizer.cells().keys():
            self.optimizer.load_state_dict(state)
        if not with_rate:
            self.optimizer.lr = self.settings["learning_rate_init"]

    def restart(self) -> None:
        """Give the optimizer the state of a new one."""
        self.optimizer.load_state_dict(_optimizer(self.network, self.settings).state_dict())

    def run_epoch(self, data: Batches, compiles: bool = True) -> float:
        """Take a step for each batch, and return the mean loss."""
        size = resolve_batch_size(self.settings["batch_size"])
        self._trainer.runner.compiles = compiles
        with _private_stream(data.generator) if self.settings["dropout"] else nullcontext():
            return self._trainer.run_epoch(0, data, size, bool(self.settings["shuffle"]), Progress())["loss"]

    def adjust_rate(self, rows_seen: int, is_stalled: bool) -> bool:
        """Set the learning rate of the next epoch, and return whether it was reduced because of a plateau."""
        if self._rule == "invscaling":
            self.optimizer.lr = self.settings["learning_rate_init"] / (rows_seen + 1) ** self.settings["power_t"]
        slows_down = is_stalled and self._rule == "adaptive" and self.optimizer.lr > _LEAST_RATE
        if slows_down:
            self.optimizer.lr = self.optimizer.lr / _RATE_DIVISOR
        return slows_down


def resolve_batch_size(batch_size: int | str) -> int:
    return _AUTOMATIC_BATCH_SIZE if batch_size == "auto" else int(batch_size)


def _optimizer(network: Network, settings: dict[str, Any]) -> optim.Optimizer:
    parameters, rate, momentum = network.parameters(), settings["learning_rate_init"], settings["momentum"]
    if settings["solver"] == "adam":
        return optim.Adam(parameters, rate, (settings["beta_1"], settings["beta_2"]), settings["epsilon"])
    return optim.SGD(parameters, rate, momentum, nesterov=bool(settings["nesterovs_momentum"] and momentum))


@contextmanager
def _private_stream(generator: np.random.Generator) -> Iterator[None]:
    """Give dropout its own random stream, and restore the global one afterwards. Threads take turns with it."""
    with _stream_lock:
        saved = read(stream.counter)
        write(stream.counter, stream.initial_counter(int(generator.integers(2**63))))
        try:
            yield
        finally:
            write(stream.counter, saved)
