"""The processes that share a run of `fit`."""

from collections.abc import Callable
from typing import Any

from tinygrad_lite.state import Mode
from tinygrad_lite.training.objective import Objective, forward


class Strategy:
    """One process on its own. `tinygrad_lite.distributed` has a subclass for several."""

    writes_files = True

    def backpropagate(
        self, model: Callable[..., Any], objective: Objective, batch: tuple[Any, Any, Any], with_prediction: bool
    ) -> dict[str, Any]:
        """Give the parameters the gradients of a batch `(x, y, weights)`, and return the report on it."""
        x, y, weights = batch
        prediction = forward(model, x)
        loss = objective(prediction, y, weights)
        loss.backward()
        return objective.report(loss, prediction, y, with_prediction)

    def agree[Decision](self, decision: Decision) -> Decision:
        """What the first process has found or decided."""
        return decision

    def synchronize(self) -> None:
        """Give every process the weights, optimizer state and random stream of the first."""


current_team = Mode("current_team", default=Strategy())
