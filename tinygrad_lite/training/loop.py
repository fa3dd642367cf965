"""The epochs of one run, and what happens between them."""

from contextlib import closing
from dataclasses import dataclass

from tinygrad_lite.training.callbacks import Callbacks
from tinygrad_lite.training.checkpoint import Checkpoint, Position
from tinygrad_lite.training.data import Data
from tinygrad_lite.training.history import History
from tinygrad_lite.training.inference import Evaluator
from tinygrad_lite.training.progress import Progress, start_progress
from tinygrad_lite.training.team import current_team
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
        self.checkpoint.replace_earlier_run(position)
        try:
            with closing(start_progress(verbose, history.epochs, epochs, batches)) as progress:
                while history.epochs < epochs and not position.stopped:
                    position.stopped = self._run_epoch(history, progress)
                    self.checkpoint.save(position)
        except KeyboardInterrupt:
            self.callbacks.finish()
            raise
        self.callbacks.finish()
        return history

    def _run_epoch(self, history: History, progress: Progress) -> bool:
        epoch, team = history.epochs, current_team.get()
        logs = self.trainer.run_epoch(epoch, self.data, self.batch_size, self.shuffle, progress)
        history.compiled = self.trainer.runner.compiles
        if self.evaluator is not None:
            self.evaluator.runner.compiles &= history.compiled
            scores = self.evaluator(avoids_blas=self.trainer.runner.is_shared)
            logs |= {f"val_{name}": value for name, value in scores.items()}
        logs = team.agree(logs)
        history.record(logs)
        progress.end_epoch(epoch + 1, logs)
        stops = team.agree(self.callbacks(epoch, logs))
        team.synchronize()
        if self.callbacks.may_change_anything:
            self.trainer.refresh()
            if self.evaluator is not None:
                self.evaluator.refresh()
        return stops
