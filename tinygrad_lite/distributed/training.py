"""`fit` on every rank. It checks that all have the same arguments, and only rank 0 prints and saves."""

import contextlib
import functools
import inspect
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sized
from pathlib import Path
from typing import Any

from tinygrad_lite.distributed.job import abort_unless_all_fail, bulk, rank, rendezvous, size, world
from tinygrad_lite.distributed.strategy import DataParallel
from tinygrad_lite.state import peek
from tinygrad_lite.training import fit as single_process
from tinygrad_lite.training.data import ArrayData, as_data
from tinygrad_lite.training.files import FilePath
from tinygrad_lite.training.history import History
from tinygrad_lite.training.inference import checked_model
from tinygrad_lite.training.snapshot import TrainingState
from tinygrad_lite.training.strategy import current_strategy
from tinygrad_lite.training.trainer import check_optimizer_matches

# The arguments that decide which steps are taken, and so which messages a rank expects.
_SETTINGS = ("epochs", "batch_size", "shuffle", "validation_split", "class_weight", "resume")


def _on_all_ranks[**Arguments](train: Callable[Arguments, History]) -> Callable[Arguments, History]:
    @functools.wraps(train, assigned=())
    def fit(*arguments: Arguments.args, **options: Arguments.kwargs) -> History:
        """`tl.fit`, with the rows of each batch sharded over the ranks.

        Every rank passes the same arguments, with all of the data. All start from the first rank's weights and random
        stream, and end with the same weights. `batch_size` counts the rows of all ranks together.
        """
        if size == 1:
            return train(*arguments, **options)
        rendezvous("has called fit")
        with abort_unless_all_fail():
            call = inspect.signature(train).bind(*arguments, **options)
            call.apply_defaults()
            return _fit_data_parallel(train, call.arguments)

    return fit


fit = _on_all_ranks(single_process.fit)


def _fit_data_parallel(train: Callable[..., History], call: dict[str, Any]) -> History:
    check_optimizer_matches(checked_model(call["model"]).parameters(), call["optimizer"])
    _check_same_arguments(call)
    if call["y"] is None:
        call["x"] = (_SizedBroadcastBatches if isinstance(call["x"], Sized) else _BroadcastBatches)(call["x"])
    strategy = DataParallel(call["model"], call["optimizer"])
    strategy.synchronize()
    if call["y"] is not None:
        strategy.probe(ArrayData(call["x"], precision=None), call["batch_size"])
    with contextlib.ExitStack() as stack:
        stack.callback(current_strategy.reset, current_strategy.set(strategy))
        call["checkpoint"] = stack.enter_context(_broadcast_checkpoint(call["checkpoint"], call["resume"]))
        if rank:
            call["verbose"] = False
            stack.enter_context(contextlib.redirect_stdout(None))
        history = train(**call)
    # Callbacks may have restored weights. This is also a barrier until the last checkpoint is saved.
    strategy.synchronize()
    return history


def _check_same_arguments(call: dict[str, Any]) -> None:
    data = as_data(call["x"], call["y"], call["sample_weight"], passes=call["epochs"])
    cells = TrainingState(call["model"], call["optimizer"]).cells
    ours = {
        **{name: repr(call[name]) for name in _SETTINGS},
        "whether there is a checkpoint or a metric": (call["checkpoint"] is None, not call["metrics"]),
        "the model or the optimizer": [(peek(cell).shape, peek(cell).dtype) for cell in cells],
        "the data": data.fingerprint() if isinstance(data, ArrayData) else None,
    }
    first, *others = world.allgather(ours)
    for number, theirs in enumerate(others, 1):
        if differences := [name for name in first if first[name] != theirs[name]]:
            raise ValueError(
                f"Ranks 0 and {number} differ in {' and '.join(differences)}. Give every rank the same arguments and "
                "all of the data, seeding whatever prepares it: fit shares out the rows itself."
            )


@contextlib.contextmanager
def _broadcast_checkpoint(path: FilePath | None, resume: bool | None) -> Iterator[FilePath | None]:
    """The checkpoint or, on other ranks, a temporary copy to resume from. They need not share a disk."""
    contents = bulk.bcast(_contents(path, resume) if rank == 0 else None)
    if rank == 0 or path is None:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, Path(path).name)
        if contents is not None:
            copy.write_bytes(contents)
        yield copy


def _contents(path: FilePath | None, resume: bool | None) -> bytes | None:
    """None if there is no file. Of one that is not resumed from, only its existence matters."""
    if path is None or not Path(path).is_file():
        return None
    return Path(path).read_bytes() if resume else b""


class _BroadcastBatches:
    """The first rank's source of batches. The others' might shuffle or augment in another way."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        batches: Iterable[Any] = self._source if rank == 0 else ()
        wrapped = ([batch] for batch in batches)  # So that no batch is taken for the None that ends the epoch.
        while message := bulk.bcast(next(wrapped, None)):
            yield message[0]


class _SizedBroadcastBatches(_BroadcastBatches):
    def __len__(self) -> int:
        return len(self._source)
