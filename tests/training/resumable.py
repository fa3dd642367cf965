"""A run with every kind of state. As a script, it kills itself at the nth call of a function: `PATH MOMENT N`."""

import itertools
import os
import signal
import sys

import tinygrad_lite as tl
from tests.training.runs import busy_network, fit
from tinygrad_lite import optim
from tinygrad_lite.training.callbacks import EarlyStopping, ReduceLROnPlateau
from tinygrad_lite.training.metrics import MetricTracker

MOMENTS = {
    "within an epoch": (MetricTracker, "add"),
    "while writing": (os, "fsync"),
    "before renaming": (os, "replace"),
}


def run(seed, path, epochs=60, **options):
    tl.seed(seed)
    model = busy_network()
    model[0].freeze()
    optimizer = optim.AdamW(model.parameters(), lr=optim.schedules.warmup(0.2, 5))
    callbacks = [
        ReduceLROnPlateau(patience=2, factor=0.5),
        EarlyStopping(patience=5),
        lambda epoch, logs: epoch == 1 and model[0].unfreeze(),
    ]
    options = {"validation_split": 0.25, "metrics": ["accuracy"], "checkpoint": path, "resume": True} | options
    history = fit(model, optimizer=optimizer, epochs=epochs, batch_size=12, callbacks=callbacks, **options)
    return history, model.state_dict(), optimizer.state_dict(), tl.random.random().item()


def die_at(owner, name, number):
    function, calls = getattr(owner, name), itertools.count(1)

    def fatal(*arguments):
        if next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)

    setattr(owner, name, fatal)


if __name__ == "__main__":
    die_at(*MOMENTS[sys.argv[2]], int(sys.argv[3]))
    run(0, sys.argv[1])
