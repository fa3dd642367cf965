"""The training loop over epochs."""

import time
from contextlib import closing
from dataclasses import dataclass

from tinygrad_lite.training.callbacks import CallbackList
from tinygrad_lite.training.checkpoint import Checkpoint, RunState
from tinygrad_lite.training.data import ArrayData, Data
from tinygrad_lite.training.history import History
from tinygrad_lite.training.inference import Evaluator
from tinygrad_lite.training.progress import Progress, start_progress
from tinygrad_lite.training.strategy import Strategy, current_strategy
from tinygrad_lite.training.trainer import Trainer

# Short epochs are merged into native calls of about this long.
_SECONDS = 0.05


@dataclass
class Loop:
    """Trains, validates, calls back and saves, once an epoch."""

    trainer: Trainer
    data: Data
    batch_size: int
    shuffle: bool
    evaluator: Evaluator | None
    validation: Data | None
    callbacks: CallbackList
    checkpoint: Checkpoint

    def run(self, state: RunState, epochs: int, verbose: bool) -> History:
        """Continue from `state` until `epochs` are completed in all, or a callback stops training."""
        history, batches = state.history, self.data.count_batches(self.batch_size)
        runners = [self.trainer.runner, *([self.evaluator.runner] if self.evaluator else [])]
        for runner, saved in zip(runners, state.runners, strict=False):
            runner.restore(saved)
        try:
            with closing(start_progress(verbose, history.epochs, epochs, batches)) as progress:
                if not state.stopped and self._needs_no_python_between_epochs():
                    self._run_short_epochs(epochs, history, progress)
                while history.epochs < epochs and not state.stopped:
                    state.stopped = self._run_epoch(history, progress)
                    state.runners = [runner.state() for runner in runners]
                    self.checkpoint.save(state)
        except KeyboardInterrupt:
            self._finish(history)
            raise
        with self.checkpoint.finishing(state):
            self._finish(history)
        return history

    def _run_epoch(self, history: History, progress: Progress) -> bool:
        epoch, strategy = history.epochs, current_strategy.get()
        self.callbacks.begin_epoch(epoch)
        if self.callbacks.may_change_anything:
            strategy.synchronize()
            self.trainer.refresh()
        after_batch = self._end_batch if self.callbacks.watch_batches else None
        logs = self.trainer.run_epoch(epoch, self.data, self.batch_size, self.shuffle, progress, after_batch)
        history.compiled = self.trainer.runner.has_compiled
        logs = strategy.broadcast(logs | self._validate())
        history.record(logs)
        progress.end_epoch(epoch + 1, logs)
        return _synchronize_stop(self.callbacks.end_epoch(epoch, logs))

    def _needs_no_python_between_epochs(self) -> bool:
        is_alone = type(current_strategy.get()) is Strategy and type(self.checkpoint) is Checkpoint
        return is_alone and isinstance(self.data, ArrayData) and self.evaluator is None and self.callbacks.is_empty

    def _run_short_epochs(self, epochs: int, history: History, progress: Progress) -> None:
        """Merge as many epochs as the pace so far allows. Return early if they have to run one by one."""
        count = 1
        while (done := history.epochs) < epochs:
            start = time.perf_counter()
            if count <= 1:
                self._run_epoch(history, progress)  # Without callbacks, nothing asks to stop.
            elif not self._run_merged_epochs(count, history, progress):
                return  # If training has diverged, single epochs will show where.
            pace = (history.epochs - done) / max(time.perf_counter() - start, 1e-6)
            count = min(int(_SECONDS * pace), epochs - history.epochs)

    def _run_merged_epochs(self, most: int, history: History, progress: Progress) -> bool:
        assert isinstance(self.data, ArrayData)
        every_log = self.trainer.run_merged_epochs(most, self.data, self.batch_size, self.shuffle)
        for logs in every_log:
            history.record(logs)
            progress.advance(self.data.count_batches(self.batch_size), logs["loss"])
            progress.end_epoch(history.epochs, logs)
        return bool(every_log)

    def _end_batch(self, batch: int, logs: dict[str, float]) -> bool:
        stops = _synchronize_stop(self.callbacks.end_batch(batch, logs))
        self.trainer.runner.retrace(at_each_batch=True)
        return stops

    def _validate(self) -> dict[str, float]:
        if self.evaluator is None or self.validation is None:
            return {}
        if self.callbacks.may_change_anything:
            self.evaluator.refresh()
        self.evaluator.runner.compiles &= self.trainer.runner.compiles
        scores = self.evaluator(self.validation, avoids_blas=self.trainer.runner.is_parallel)
        return {f"val_{name}": value for name, value in scores.items()}

    def _finish(self, history: History) -> None:
        self.callbacks.finish({name: values[-1] for name, values in history.items() if values})


def _synchronize_stop(stops: bool) -> bool:
    """After callbacks have run, broadcast the first process's stop decision and state to all."""
    strategy = current_strategy.get()
    stops = strategy.broadcast(stops)
    strategy.synchronize()
    return stops
