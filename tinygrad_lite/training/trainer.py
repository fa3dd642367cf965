"""One epoch of training."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from tinygrad_lite.autograd.modes import detecting_anomalies, recording, set_mode
from tinygrad_lite.autograd.tensor import Tensor, has_gradient
from tinygrad_lite.errors import DivergenceError, RangeError, user_line
from tinygrad_lite.nn.module import Module, in_mode
from tinygrad_lite.optim.base import Optimizer
from tinygrad_lite.random import stream
from tinygrad_lite.training.cache import alias_of, borrowed
from tinygrad_lite.training.data import ArrayData, BatchSource, Chunk, Data
from tinygrad_lite.training.frames import check_column_order
from tinygrad_lite.training.inventory import Inventory
from tinygrad_lite.training.metrics import Metric, MetricTracker, concatenated, results_by_epoch
from tinygrad_lite.training.objective import Objective
from tinygrad_lite.training.progress import Progress
from tinygrad_lite.training.runner import Runner
from tinygrad_lite.training.snapshot import Snapshot
from tinygrad_lite.training.strategy import current_strategy
from tinygrad_lite.training.tiering import guess_for

# Gets the number of a batch and the logs so far, and returns whether the epoch is to end there.
type AfterBatch = Callable[[int, dict[str, float]], bool]


class Trainer:
    """Takes a step for each batch, and goes back to the start of the epoch if training diverges."""

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer,
        objective: Objective,
        metrics: dict[str, Metric],
        compile: bool | None,
    ) -> None:
        self.inventory = Inventory(model, optimizer)
        with_prediction, parameters = bool(metrics), self.inventory.parameters

        def clear_gradients() -> None:
            for parameter in parameters:
                parameter.grad = None
            optimizer.zero_grad()

        def step(x: Any, y: Any, weights: Any) -> dict[str, Any]:
            clear_gradients()
            report = current_strategy.get().backpropagate(model, objective, (x, y, weights), with_prediction)
            if not any(map(has_gradient, optimizer.parameters)):
                raise ValueError("The loss depends on none of the optimizer's parameters, so nothing would be learned.")
            optimizer.step()
            clear_gradients()  # Gradients that do not outlive the step never have to be stored.
            return report

        self._model, self._optimizer, self.objective, self._metrics = model, optimizer, objective, metrics
        self._clear_gradients = clear_gradients
        self._new_runner = partial(
            Runner, step, compile, guess_for(model), _warn_of_fallback, strategy=current_strategy.get
        )
        self.runner = self._new_runner()

    def restart(self, metrics: dict[str, Metric]) -> None:
        """Prepare for another call of `fit`. What kept the step from compiling may have been mended since."""
        self._metrics = metrics
        if not self.runner.compiles or self.runner.tiering.is_full:
            self.runner = self._new_runner()
        self.refresh()

    def refresh(self) -> None:
        """Find the parameters again and drop stale traces, because user code may have changed the model."""
        self.inventory.refresh()
        self.runner.retrace()

    def run_epoch(
        self,
        epoch: int,
        data: Data,
        batch_size: int,
        shuffle: bool,
        progress: Progress,
        after_batch: AfterBatch | None = None,
    ) -> dict[str, float]:
        """Train for one epoch. Return the loss and the metrics, with each row scored at the step that used it."""
        snapshot, tracker = Snapshot(self.inventory.state), MetricTracker(self.objective, self._metrics)
        earlier_columns = self._model.fitted_columns
        if after_batch and isinstance(data, BatchSource):
            data.is_lazy = True  # The callback may change the batches to come.
        self.runner.expect(data)
        try:
            with self._training():
                chunks = self._chunks(data, batch_size, shuffle)
                chunks = _one_by_one(chunks, tracker, after_batch) if after_batch else chunks
                self._take_steps(chunks, data.is_regular, tracker, progress)
        except BaseException as error:
            self._recover(error, snapshot, tracker.batches, data)
            raise
        finally:
            if not tracker.batches:
                self._model.fitted_columns = earlier_columns
        if not math.isfinite(tracker.loss):
            self._diverge(epoch, "the loss", snapshot)
        if not snapshot.is_still_finite():
            self._diverge(epoch, "a weight", snapshot)
        return tracker.results()

    def run_merged_epochs(self, most: int, data: ArrayData, batch_size: int, shuffle: bool) -> list[dict[str, float]]:
        """Train for up to `most` epochs as one chunk, and return the logs that `run_epoch` would have.

        If they cannot be merged, or anything goes wrong, nothing has changed and there are no logs.
        """
        count, rows = min(most, data.count_mergeable_epochs(batch_size)), min(batch_size, len(data))
        # Each shuffle draws from the random stream where the steps before it have left off.
        takes_turns = shuffle and len(data) > rows and self.runner.reads(stream.counter)
        has_user_metric = any(map(callable, self._metrics.values()))
        if count < 2 or takes_turns or has_user_metric or not self.runner.is_compiled_for(data.last(rows)):
            return []
        snapshot, logs = Snapshot(self.inventory.state), []
        try:
            chunk = data.merged_epochs(count, batch_size, shuffle)
            with self._training():
                report = concatenated([report for _, report in self.runner.run(chunk)])
            logs = results_by_epoch(self.objective, self._metrics, chunk, report, count)
        except RangeError, IndexError:
            pass
        except BaseException as error:
            self._recover(error, snapshot, count, data)
            raise
        if logs and all(math.isfinite(each["loss"]) for each in logs) and snapshot.is_still_finite():
            return logs
        snapshot.restore()
        return []

    @contextmanager
    def _training(self) -> Iterator[None]:
        with set_mode(recording, True), in_mode(self.inventory.state.modules, training=True):
            yield

    def _chunks(self, data: Data, batch_size: int, shuffle: bool) -> Iterator[Chunk]:
        for chunk in data.chunks(batch_size, shuffle):
            # A source shows its columns with its first batch. Noting them after a step would cost a second trace.
            if self._model.fitted_columns != data.columns:
                check_column_order(data.columns, self._model.fitted_columns)
                self._model.fitted_columns = data.columns
            if data.is_lazy:
                self.runner.retrace(at_each_batch=True)
            yield chunk

    def _take_steps(
        self, chunks: Iterator[Chunk], is_regular: bool | None, tracker: MetricTracker, progress: Progress
    ) -> None:
        for chunk in chunks:
            for part, report in self.runner.run(chunk, is_regular):
                tracker.add(part, report)
                progress.advance(part.batches, loss := tracker.loss)
            # Not within a chunk, whose parts depend on the clock: all processes must stop at the same step.
            if not math.isfinite(loss):
                return

    def _recover(self, error: BaseException, snapshot: Snapshot, batches: int, data: Data) -> None:
        """Leave a usable model. What was learned before Ctrl-C or a failing source is kept."""
        self._clear_gradients()
        if not batches or isinstance(error, RangeError) or not snapshot.is_still_finite():
            snapshot.restore()
        if isinstance(error, RangeError) and isinstance(data, BatchSource):
            error.add_note(f"This is in batch {batches} of the source. The weights are as before this epoch.")

    def _diverge(self, epoch: int, what: str, snapshot: Snapshot) -> NoReturn:
        rate = self._optimizer.lr
        snapshot.restore()
        raise DivergenceError(
            f"Training diverged in epoch {epoch + 1}: {what} is no longer finite at a learning rate of {rate:g}. "
            "The weights from before that epoch are restored. Lower lr, scale the data or set clip_norm; "
            "tl.detect_anomaly() finds the op at fault."
        )


@contextmanager
def cached_trainer(
    model: Module,
    optimizer: Optimizer,
    objective: Objective,
    metrics: dict[str, Metric],
    compile: bool | None,
    settings: object,
) -> Iterator[Trainer]:
    """The trainer of the model's last `fit` if that had the same step and equal `settings`, or else a new one."""
    _check_is_optimizer(optimizer)
    owners = optimizer, current_strategy.get()
    key = *map(id, owners), type(optimizer), objective.key, bool(metrics), compile, detecting_anomalies.get(), settings
    make = lambda: Trainer(model, alias_of(optimizer), objective, metrics, compile)  # noqa: E731
    with borrowed(model, "fit", key, make, owners) as trainer:
        trainer.restart(metrics)
        check_optimizer_matches(trainer.inventory.parameters, optimizer)
        yield trainer
        trainer.runner.release_data()


def _one_by_one(chunks: Iterator[Chunk], tracker: MetricTracker, after_batch: AfterBatch) -> Iterator[Chunk]:
    """Each batch as a chunk of its own. By the time that the next is asked for, the tracker has its report."""
    for chunk in chunks:
        for batch in range(chunk.batches):
            yield chunk.slice_batches(batch, batch + 1)
            if after_batch(tracker.batches - 1, tracker.running_results()):
                return


def _check_is_optimizer(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be one such as optim.Adam(model.parameters()), not {optimizer!r}.")


def check_optimizer_matches(parameters: list[Tensor], optimizer: Optimizer) -> None:
    _check_is_optimizer(optimizer)
    if set(parameters).isdisjoint(optimizer.parameters):
        raise ValueError("The optimizer holds none of this model's parameters. Make it from model.parameters().")
    if not any(parameter.requires_grad for parameter in optimizer.parameters):
        raise ValueError("All of the optimizer's parameters are frozen. Call unfreeze() on the layers to train.")


def _warn_of_fallback(reason: Exception) -> None:
    line = user_line()
    message = f"fit runs eagerly, and so more slowly, because the step cannot be compiled. {reason}"
    warnings.warn_explicit(message, UserWarning, line.file, line.number)
