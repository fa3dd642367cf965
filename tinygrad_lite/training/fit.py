"""`fit`: checks its arguments and sets up the training loop."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from tinygrad_lite.compiler.cores import sharding
from tinygrad_lite.nn.module import Module
from tinygrad_lite.optim.base import Optimizer
from tinygrad_lite.training.callbacks import CallbackLike, CallbackList
from tinygrad_lite.training.checkpoint import Checkpoint, CheckpointFile, RunState
from tinygrad_lite.training.data import ArrayData, Data, as_data
from tinygrad_lite.training.files import FilePath
from tinygrad_lite.training.history import History
from tinygrad_lite.training.inference import Evaluator, cached_evaluator, checked_model, output_rank, precision_of
from tinygrad_lite.training.labels import ClassWeight, ClassWeights
from tinygrad_lite.training.loop import Loop
from tinygrad_lite.training.metrics import Metrics, named_metrics
from tinygrad_lite.training.objective import BINARY, Loss, Objective
from tinygrad_lite.training.passes import checked_count
from tinygrad_lite.training.split import splitting
from tinygrad_lite.training.trainer import cached_trainer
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
    callbacks: Iterable[CallbackLike] | CallbackLike = (),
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
        callbacks: `Callback` objects, or functions `(epoch, logs)` for after each epoch, which return True to stop.
        checkpoint: A file to save the run to after each epoch. If it exists, `resume` says whether to continue.
        compile: None compiles if it can and otherwise says why not, True insists, and False runs eagerly.
    """
    model, epochs = checked_model(model), checked_count(epochs, "epochs", least=0)
    named = named_metrics(metrics)
    with ExitStack() as stack:
        # A checkpoint's run starts afresh, as it would in the process that resumes it.
        settings = batch_size if checkpoint is None else object()
        trainer = stack.enter_context(cached_trainer(model, optimizer, Objective(loss), named, compile, settings))
        objective, precision = trainer.objective, precision_of(trainer.inventory.state.modules)
        data = as_data(x, y, sample_weight, passes=epochs, precision=precision)
        validation = as_validation(validation_data, validation_split, epochs, precision)
        check_alike(data, validation, objective)
        objective.expect(data, validation)
        rows, class_weights = _batch_size(batch_size, data, optimizer), _class_weights(class_weight, model, objective)
        if resume and checkpoint is None:
            raise ValueError("resume=True needs checkpoint=path.")

        prefixes = ["", "val_"] if validation is not None or validation_split else [""]
        names = [prefix + name for prefix in prefixes for name in ("loss", *named)]
        callback_list, file = CallbackList(callbacks, model, optimizer, names), Checkpoint()
        if checkpoint is not None:
            setup = {
                "logs": names,
                "data": data.fingerprint(),
                "validation_data": None if validation is None else validation.fingerprint(),
                "validation_split": float(validation_split),
                "batch_size": rows,
                "shuffle": bool(shuffle),
                "class_weight": _to_json(class_weight),
            }
            file = CheckpointFile(checkpoint, resume, model, optimizer, objective.loss, callback_list.stateful, setup)
        state = file.begin(RunState(History({name: [] for name in names})))

        stack.callback(file.close)
        stack.enter_context(sharding(state.shards))
        if validation_split:
            data, validation = stack.enter_context(splitting(model, optimizer, data, validation_split, shuffle))
        evaluator = None
        if validation is not None:
            make = partial(Evaluator, model, objective, named, None, epochs, rows)
            cached = cached_evaluator(
                model, "validate", (id(trainer.runner), epochs, rows), make, named, owners=[trainer.runner]
            )
            evaluator = stack.enter_context(cached)
        loop = Loop(trainer, data.weighted(class_weights), rows, shuffle, evaluator, validation, callback_list, file)
        return loop.run(state, epochs, verbose)


def _class_weights(given: ClassWeight, model: Module, objective: Objective) -> ClassWeights | None:
    if given is None:
        return None
    return ClassWeights(given, objective.ignored_label, objective.function in BINARY, partial(output_rank, model))


def _to_json(class_weight: ClassWeight) -> dict[str, float] | str | None:
    if isinstance(class_weight, Mapping):
        return {str(int(label)): float(weight) for label, weight in class_weight.items()}
    return class_weight


def _batch_size(batch_size: int | None, data: Data, optimizer: Optimizer) -> int:
    if batch_size is None:
        return len(data) if optimizer.full_batch and isinstance(data, ArrayData) else 32
    if not isinstance(data, ArrayData):
        raise ValueError("batch_size needs arrays. A source of batches chooses its own rows.")
    return checked_count(batch_size, "batch_size")
