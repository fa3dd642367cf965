"""One epoch of training."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from tinygrad_lite.autograd.modes import recording, set_mode
from tinygrad_lite.errors import DivergenceError, RangeError, user_line
from tinygrad_lite.nn.module import Module, in_mode
from tinygrad_lite.optim.base import Optimizer
from tinygrad_lite.training.data import BatchSource, Chunk, Data
from tinygrad_lite.training.frames import check_column_order
from tinygrad_lite.training.metrics import Metric, MetricTracker
from tinygrad_lite.training.objective import Objective
from tinygrad_lite.training.progress import Progress
from tinygrad_lite.training.runner import Runner
from tinygrad_lite.training.snapshot import Snapshot, TrainingState
from tinygrad_lite.training.strategy import current_strategy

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
        check_optimizer_matches(model, optimizer)
        with_prediction, parameters = bool(metrics), model.parameters()

        def clear_gradients() -> None:
            for parameter in parameters:
                parameter.grad = None
            optimizer.zero_grad()

        def step(x: Any, y: Any, weights: Any) -> dict[str, Any]:
            clear_gradients()
            report = current_strategy.get().backpropagate(model, objective, (x, y, weights), with_prediction)
            if all(parameter.grad is None for parameter in optimizer.parameters):
                raise ValueError("The loss depends on none of the optimizer's parameters, so nothing would be learned.")
            optimizer.step()
            clear_gradients()  # Gradients that do not outlive the step never have to be stored.
            return report

        self._model, self._optimizer, self._objective, self._metrics = model, optimizer, objective, metrics
        self._parameters, self._clear_gradients = parameters, clear_gradients
        self._state = TrainingState(model, optimizer)
        self.runner = Runner(step, compile, _warn_of_fallback, strategy=current_strategy.get)

    def refresh(self) -> None:
        """Find the parameters again and drop stale traces, because user code may have changed the model."""
        self._parameters[:] = self._model.parameters()
        self._state = TrainingState(self._model, self._optimizer)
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
        snapshot, tracker = Snapshot(self._state), MetricTracker(self._objective, self._metrics)
        earlier_columns = self._model.fitted_columns
        try:
            with set_mode(recording, True), in_mode(self._state.modules, training=True):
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

    def _chunks(self, data: Data, batch_size: int, shuffle: bool) -> Iterator[Chunk]:
        for chunk in data.chunks(batch_size, shuffle):
            # A source shows its columns with its first batch. Noting them after a step would cost a second trace.
            if self._model.fitted_columns != data.columns:
                check_column_order(data.columns, self._model.fitted_columns)
                self._model.fitted_columns = data.columns
            if isinstance(data, BatchSource):
                self.runner.retrace(at_each_batch=True)
            yield chunk

    def _take_steps(
        self, chunks: Iterator[Chunk], is_regular: bool | None, tracker: MetricTracker, progress: Progress
    ) -> None:
        for chunk in chunks:
            for part, report in self.runner.run(chunk, is_regular):
                tracker.add(part, report)
                progress.advance(part.batches, tracker.loss)
            # Not within a chunk, whose parts depend on the clock: all processes must stop at the same step.
            if not math.isfinite(tracker.loss):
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


def _one_by_one(chunks: Iterator[Chunk], tracker: MetricTracker, after_batch: AfterBatch) -> Iterator[Chunk]:
    """Each batch as a chunk of its own. By the time that the next is asked for, the tracker has its report."""
    for chunk in chunks:
        for batch in range(chunk.batches):
            yield chunk.slice_batches(batch, batch + 1)
            if after_batch(tracker.batches - 1, tracker.running_results()):
                return


def check_optimizer_matches(model: Module, optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be one such as optim.Adam(model.parameters()), not {optimizer!r}.")
    shared = set(model.parameters()) & set(optimizer.parameters)
    if not shared:
        raise ValueError("The optimizer holds none of this model's parameters. Make it from model.parameters().")
    if not any(parameter.requires_grad for parameter in optimizer.parameters):
        raise ValueError("All of the optimizer's parameters are frozen. Call unfreeze() on the layers to train.")


def _warn_of_fallback(reason: Exception) -> None:
    line = user_line()
    message = f"fit runs eagerly, and so more slowly, because the step cannot be compiled. {reason}"
    warnings.warn_explicit(message, UserWarning, line.file, line.number)
