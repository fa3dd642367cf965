"""Thread autotuning: measures, while a program runs, whether it is quicker on all threads or on one.

That depends on what the cores share, which on a virtual machine changes from minute to minute. Results are the same
either way, so now and then a few steps are taken the other way, and the quicker one is kept.
"""

from typing import Literal, NamedTuple

from tinygrad_lite.compiler.tuning import TUNING


class Phase(NamedTuple):
    """`length` steps, on one thread if `is_serial` and else on all. A warm-up fills the caches and is not measured."""

    kind: Literal["start", "usual", "warm-up", "trial"] = "start"
    is_serial: bool = False
    length: int = 3
    usual_seconds: float = 0.0

    def following(self, seconds: float) -> Phase:
        """The next phase, given the time of a step in this one."""
        if self.kind == "start":
            return Phase("usual", self.is_serial, 16)
        if self.kind == "warm-up":
            return self._replace(kind="trial", length=3)
        if self.kind == "usual" and (self.is_serial or seconds < TUNING.surely_parallel_seconds):
            return Phase("warm-up", not self.is_serial, 2, seconds)
        stays = self.kind == "usual" or seconds < TUNING.trial_margin * self.usual_seconds
        length = max(TUNING.steps_between_trials, int(TUNING.seconds_between_trials / max(seconds, 1e-7)))
        return Phase("usual", self.is_serial == stays, length)


class ThreadTuner:
    """Says how to run next: `steps` steps, at least one, on the threads of `phase`."""

    def __init__(self) -> None:
        self.phase = Phase()
        self.steps, self._seconds = self.phase.length, 0.0

    def record(self, steps: int, seconds: float) -> None:
        """Note the time that some of those steps took."""
        self._seconds += seconds
        if steps < self.steps:
            self.steps -= steps
        else:
            self.phase = self.phase.following(self._seconds / self.phase.length)
            self.steps, self._seconds = self.phase.length, 0.0
