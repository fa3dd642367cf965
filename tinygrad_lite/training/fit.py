"""`fit`: checks its arguments and puts a run together from them."""

from collections.abc import Iterable
from typing import Any

from tinygrad_lite.nn.module import Module
from tinygrad_lite.optim.base import Optimizer
from tinygrad_lite.random import stream
from tinygrad_lite.state import read
from tinygrad_lite.training.callbacks import Callbacks, Listener
from tinygrad_lite.training.checkpoint import Checkpoint, Position
from tinygrad_lite.training.data import Arrays, ClassWeight, Data, as_data, check_column_order
from tinygrad_lite.training.files import FilePath
from tinygrad_lite.training.history import History
from tinygrad_lite.training.inference import Evaluator, checked_model
from tinygrad_lite.training.loop import Loop
from tinygrad_lite.training.metrics import Metrics, named_metrics
from tinygrad_lite.training.objective import Loss, Objective
from tinygrad_lite.training.passes import checked_count
from tinygrad_lite.training.trainer import Trainer
from tinygrad_lite.training.validation import as_validation, check_alike


def fit(
    model: Module,
    x: Any,
    y: Any = None,
    *,
    loss: Loss | str,
    optimizer: Optimizer,
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool = True,
    validation_data: Any = None,
    validation_split: float = 0.0,
    metrics: Metrics = (),
    sample_weight: Any = None,
    class_weight: ClassWeight = None,
    callbacks: Iterable[Listener] | Listener = (),
    checkpoint: FilePath | None = None,
    resume: bool | None = None,
    verbose: bool = True,
    compile: bool | None = None,
) -> History:
    """Train a model, as native code if it can be compiled, and return the loss and metrics of each epoch.

    Args:
        x, y: Arrays, lists, frames or memory maps; a tuple for several. Without `y`, a source of `(x, y)` batches.
        loss: `f(prediction, target)`, which returns a scalar or one value a row.
        batch_size: 32 by default, or all rows for `GradientDescent`. Each row is used once an epoch.
        validation_data: `(x, y)` or a source of batches.
        validation_split: Instead, hold out this fraction: at random and stratified, or the tail if not `shuffle`.
        metrics: "accuracy", "mae", "r2", or functions `(y_true, y_pred)`. A dict also names them.
        sample_weight, class_weight: The loss becomes Σwℓ / n. `class_weight` is a dict or "balanced".
        callbacks: Called as `(epoch, logs)` after each epoch. One that returns True stops training.
        checkpoint: A file to save the run to after each epoch. If it exists, `resume` says whether to continue.
        compile: None compiles if it can and otherwise says why not, True insists, and False runs eagerly.
    """
    model, epochs = checked_model(model), checked_count(epochs, "epochs", least=0)
    objective, named = Objective(loss), named_metrics(metrics)
    trainer = Trainer(model, optimizer, objective, named, compile)
    data = as_data(x, y, sample_weight, passes=epochs)
    validation = as_validation(validation_data, validation_split, epochs)
    check_alike(data, validation, objective)
    objective.expect(data, validation)

    prefixes = ["", "val_"] if validation is not None or validation_split else [""]
    names = [prefix + name for prefix in prefixes for name in ("loss", *named)]
    listeners = Callbacks(callbacks, model, optimizer, names)
    file = Checkpoint(checkpoint, resume, model, optimizer, listeners.stateful, names)
    position = file.begin(Position(History({name: [] for name in names})))
    check_column_order(data.columns, model.fitted_columns)

    if validation_split:
        # Not a fresh draw, or a second call would validate on rows that the first has trained on.
        data, validation = data.split(validation_split, read(stream.origin).item() if shuffle else None)
    data = data.weighted(class_weight, objective.ignored_label)
    rows = _batch_size(batch_size, data, optimizer)
    evaluator = None if validation is None else Evaluator(model, validation, objective, named, None, epochs, rows)
    loop = Loop(trainer, data, rows, shuffle, evaluator, listeners, file)
    return loop.run(position, epochs, verbose)


def _batch_size(batch_size: int | None, data: Data, optimizer: Optimizer) -> int:
    if batch_size is None:
        return len(data) if optimizer.full_batch and isinstance(data, Arrays) else 32
    if not isinstance(data, Arrays):
        raise ValueError("batch_size needs arrays. A source of batches chooses its own rows.")
    return checked_count(batch_size, "batch_size")
