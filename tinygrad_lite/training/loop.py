"""The epochs of one run, and what happens between them."""

from contextlib import closing
from dataclasses import dataclass

from tinygrad_lite.training.callbacks import Callbacks
from tinygrad_lite.training.checkpoint import Checkpoint, Position
from tinygrad_lite.training.data import Data
from tinygrad_lite.training.history import History
from tinygrad_lite.training.inference import Evaluator
from tinygrad_lite.training.progress import Progress, start_progress
from tinygrad_lite.training.strategy import current_team
from tinygrad_lite.training.trainer import Trainer


@dataclass
class Loop:
    """Trains, validates, calls back and saves, once an epoch."""

    trainer: Trainer
    data: Data
    batch_size: int
    shuffle: bool
    evaluator: Evaluator | None
    callbacks: Callbacks
    checkpoint: Checkpoint

    def run(self, position: Position, epochs: int, verbose: bool) -> History:
        """Go on from `position` until there have been `epochs` in all, or a callback says to stop."""
        history, batches = position.history, self.data.count_batches(self.batch_size)
        try:
            with closing(start_progress(verbose, history.epochs, epochs, batches)) as progress:
                while history.epochs < epochs and not position.stopped:
                    position.stopped = self._run_epoch(history, progress)
                    self.checkpoint.save(position)
        except KeyboardInterrupt:
            self._finish(history)
            raise
        with self.checkpoint.finishing(position):
            self._finish(history)
        return history

    def _run_epoch(self, history: History, progress: Progress) -> bool:
        epoch, team = history.epochs, current_team.get()
        self.callbacks.begin_epoch(epoch)
        if self.callbacks.may_change_anything:
            team.synchronize()
            self.trainer.refresh()
        after_batch = self._end_batch if self.callbacks.watch_batches else None
        logs = self.trainer.run_epoch(epoch, self.data, self.batch_size, self.shuffle, progress, after_batch)
        history.compiled = self.trainer.runner.compiles
        logs = team.agree(logs | self._validate())
        history.record(logs)
        progress.end_epoch(epoch + 1, logs)
        return _agreed(self.callbacks.end_epoch(epoch, logs))

    def _end_batch(self, batch: int, logs: dict[str, float]) -> bool:
        stops = _agreed(self.callbacks.end_batch(batch, logs))
        self.trainer.runner.retrace(at_each_batch=True)
        return stops

    def _validate(self) -> dict[str, float]:
        if self.evaluator is None:
            return {}
        if self.callbacks.may_change_anything:
            self.evaluator.refresh()
        self.evaluator.runner.compiles &= self.trainer.runner.compiles
        scores = self.evaluator(avoids_blas=self.trainer.runner.is_parallel)
        return {f"val_{name}": value for name, value in scores.items()}

    def _finish(self, history: History) -> None:
        self.callbacks.finish({name: values[-1] for name, values in history.items() if values})


def _agreed(stops: bool) -> bool:
    """After callbacks have run, what the first process decided and changed counts for all."""
    team = current_team.get()
    stops = team.agree(stops)
    team.synchronize()
    return stops
