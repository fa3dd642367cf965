"""Saves a run of `fit` after each epoch, so that it can continue as if it had never stopped."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_lite.compiler.cores import shard_count
from tinygrad_lite.nn.module import Module
from tinygrad_lite.optim.base import Optimizer
from tinygrad_lite.training.callbacks import Callback, monitored_quantities
from tinygrad_lite.training.files import Contents, FilePath, loading, remove_partial_files
from tinygrad_lite.training.history import History
from tinygrad_lite.training.settings import Settings
from tinygrad_lite.training.strategy import current_strategy

_MOST_DIFFERENCES = 6


@dataclass
class RunState:
    """The progress of a run. It keeps its `shards` and the state of its `runners`, which affect rounding."""

    history: History
    stopped: bool = False
    shards: int = field(default_factory=shard_count)
    runners: list[dict[str, Any]] = field(default_factory=list)


class Checkpoint:
    """The null checkpoint: a run starts afresh, and nothing is saved."""

    def begin(self, fresh: RunState) -> RunState:
        """The state to start from."""
        return fresh

    def save(self, state: RunState) -> None:
        """Called after each epoch."""

    @contextmanager
    def finishing(self, state: RunState) -> Iterator[None]:
        """For a block in which callbacks may replace the last epoch's weights."""
        yield

    def close(self) -> None:
        """The run has ended, for whatever reason."""


class CheckpointFile(Checkpoint):
    """The file of one run. `setup` describes the data and the arguments of `fit`, which a resumed run must share."""

    def __init__(
        self,
        path: FilePath,
        resume: bool | None,
        model: Module,
        optimizer: Optimizer,
        loss: Callable[..., Any],
        callbacks: Sequence[Callback],
        setup: dict[str, Any],
    ) -> None:
        self._path, self._resumes = Path(path), resume
        self._model, self._optimizer, self._callbacks = model, optimizer, callbacks
        self._settings = Settings(model, optimizer, loss)
        self._setup = setup | {
            "layers": [type(module).__name__ for module in model.modules()],
            "callbacks": [type(each).__name__ for each in callbacks],
            "monitors": monitored_quantities(callbacks),
        }
        self._first_groups = len(optimizer.param_groups)

    def begin(self, fresh: RunState) -> RunState:
        """Resume from the file if it exists and `resume` is true. Otherwise it is kept until an epoch is saved."""
        path = self._path
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise OSError(f"Cannot write a checkpoint to {path}. Pass the path of a file in a writable folder.")
        if path.exists() and self._resumes is None:
            raise FileExistsError(
                f"{path} exists. Pass resume=True to continue from it, or resume=False to start over."
            )
        remove_partial_files(path, idle_seconds=0)  # The path belongs to this run, so nobody else is writing them.
        return self._resume() if self._resumes and path.exists() else fresh

    def save(self, state: RunState) -> None:
        if current_strategy.get().writes_files:
            self._contents(state).save(self._path)

    @contextmanager
    def finishing(self, state: RunState) -> Iterator[None]:
        """Save both sets of weights: `tl.load` gives those that `fit` ends with, and resuming uses the last epoch's."""
        if not (self._callbacks and state.history.epochs and current_strategy.get().writes_files):
            yield
            return
        contents = self._contents(state)
        yield
        last, final = contents.weights(), self._model.state_dict()
        if last.keys() == final.keys() and not all(np.array_equal(last[name], final[name]) for name in last):
            contents.arrays |= final
            contents.add_section("last", last)
            contents.save(self._path)

    def close(self) -> None:
        self._settings.record_final_settings()

    def _contents(self, state: RunState) -> Contents:
        contents = Contents.of(self._model, self._optimizer)
        settings, arrays = self._settings.saved()
        contents.notes["fit"] = vars(state) | {
            "compiled": state.history.compiled,
            "setup": self._setup,
            "settings": settings,
            "groups": self._groups(),
            "first_groups": self._first_groups,
        }
        contents.add_section("settings", arrays)
        for number, callback in enumerate(self._callbacks):
            contents.add_section(f"callback.{number}", callback.state_dict())
        return contents

    def _resume(self) -> RunState:
        with loading(self._path, self._model, self._optimizer) as contents:
            if "fit" not in contents.notes:
                raise ValueError("It was written by tl.save, not by fit. Read it with tl.load, and use another path.")
            run = contents.notes["fit"]
            contents.check_optimizer(self._optimizer)
            self._check(run)
            settings = run.get("settings", {"initial": {}, "changed": {}})
            self._add_groups(run.get("groups", ()), settings["changed"])
            restore_settings = self._settings.restorer(settings, contents.section("settings"))
            for number, callback in enumerate(self._callbacks):
                callback.load_state_dict(contents.section(f"callback.{number}"))
            history = History(run["history"])
            history.compiled = run["compiled"]
            contents.arrays |= contents.section("last")
            self._model.load_state_dict(contents.weights())  # Fails on a mismatch before any setting changes.
            restore_settings()
            contents.load_into(self._model, self._optimizer)
        if "frozen" in run:
            _freeze_only(set(run["frozen"]), self._model)
        self._first_groups = run.get("first_groups", self._first_groups)
        return RunState(history, run["stopped"], run.get("shards", shard_count()), run.get("runners", []))

    def _check(self, run: dict[str, Any]) -> None:
        """Reject the checkpoint of a different run. Format 1 records only the layers, callbacks and logs."""
        current, saved_setup = dict(self._setup), dict(run["setup"])
        if "settings" in run:
            current["parameter groups"] = self._groups()
            saved_setup["parameter groups"] = run["groups"][: max(run["first_groups"], len(self._groups()))]
        else:
            current["layers"] = [f"{type(module).__name__}({module._describe()})" for module in self._model.modules()]
        differences = [
            f"its {part}: {value}, not {current[part]}" for part, value in saved_setup.items() if value != current[part]
        ]
        differences += self._settings.differences(run["settings"]) if "settings" in run else []
        if differences:
            raise ValueError(
                f"It is from a different model or run: {'; '.join(differences[:_MOST_DIFFERENCES])}. To continue that "
                "run, call fit as it did. To train its weights in a new way, tl.load it and pass another checkpoint."
            )

    def _groups(self) -> list[list[str | None]]:
        """The parameters of each group, by their names in the model."""
        names = {tensor: name for name, tensor in self._model.named_tensors()}
        return [[names.get(parameter) for parameter in group.params] for group in self._optimizer.param_groups]

    def _add_groups(self, groups: Sequence[list[str]], settings: dict[str, dict[str, Any]]) -> None:
        """Recreate the groups that a callback added, with their settings, since momentum decides the initial state."""
        tensors, known = dict(self._model.named_tensors()), len(self._optimizer.param_groups)
        for number, names in enumerate(groups[known:], known):
            if not tensors.keys() >= set(names):
                raise ValueError(f"That run added parameter group {number}, from outside the model. Add it before fit.")
            saved = settings[f"optimizer.param_groups.{number}"]
            numbers = {name: value for name, value in saved.items() if isinstance(value, (int, float))}
            given = {name: numbers[name] for name in numbers.keys() & self._optimizer._defaults.keys()}
            self._optimizer.add_param_group({"params": [tensors[name] for name in names], **given})


def _freeze_only(names: set[str], model: Module) -> None:
    """Freeze exactly the named modules. This is the only change by a callback that format 1 records."""
    for name, module in model.named_modules():
        if module.frozen != (name in names):
            (module.unfreeze if module.frozen else module.freeze)()
