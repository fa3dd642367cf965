"""The distribution strategy of `fit`."""

from collections.abc import Callable
from typing import Any

from tinygrad_lite.state import Mode
from tinygrad_lite.training.objective import Objective, forward


class Strategy:
    """The single-process strategy. `tinygrad_lite.distributed` has a data-parallel subclass."""

    writes_files = True

    def backpropagate(
        self, model: Callable[..., Any], objective: Objective, batch: tuple[Any, Any, Any], with_prediction: bool
    ) -> dict[str, Any]:
        """Run the forward and backward passes on a batch `(x, y, weights)`, and return its report."""
        x, y, weights = batch
        prediction = forward(model, x)
        loss = objective(prediction, y, weights)
        loss.backward()
        return objective.report(loss, prediction, y, with_prediction)

    def broadcast[T](self, value: T) -> T:
        """The first process's value."""
        return value

    def synchronize(self) -> None:
        """Give every process the weights, optimizer state and random stream of the first."""


current_strategy = Mode("current_strategy", default=Strategy())
