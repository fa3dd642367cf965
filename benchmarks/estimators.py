"""Our estimators beside scikit-learn's at default settings, and a whole process that learns the digits."""

import argparse
import importlib
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning

from benchmarks.harness import isolated, median_seconds, print_header, print_row, ratio, temporary_cache
from benchmarks.tables import TABLES, load

LIBRARIES = ("tinygrad_lite.sklearn", "sklearn.neural_network")
# Both read the digits from a file, so that ours does not import scikit-learn for them.
READ = "import sys, numpy as np; data = np.load(sys.argv[1]); x, y = data['x'], data['y']\n"
SCRIPTS = (
    """import tinygrad_lite as tl
model = tl.nn.MLP([64, 64, 10])
optimizer = tl.optim.Adam(model.parameters())
tl.fit(model, x, y, loss=tl.losses.cross_entropy, optimizer=optimizer, epochs=30, batch_size=32, verbose=False)""",
    """from sklearn.neural_network import MLPClassifier
MLPClassifier((64,), batch_size=32, max_iter=30, n_iter_no_change=30).fit(x, y)""",
)


class Figures(NamedTuple):
    """Seconds for an epoch, for the first fit of the process and for a prediction, and each seed's score."""

    epoch: float
    first_fit: float
    predict: float
    scores: list[float]


def measure(library, table, arguments):
    warnings.simplefilter("ignore", ConvergenceWarning)
    kind = getattr(importlib.import_module(library), TABLES[table][0])
    x, x_test, y, y_test = load(table, arguments.data, arguments.dtype)
    fits, epochs, scores = [], [], []
    for seed in range(arguments.seeds):
        start = time.perf_counter()
        estimator = kind(solver=arguments.solver, random_state=seed).fit(x, y)
        fits.append(time.perf_counter() - start)
        epochs.append(fits[-1] / estimator.n_iter_)
        scores.append(estimator.score(x_test, y_test))
    predict = median_seconds(lambda: estimator.predict(x_test), 0.2)
    return Figures(statistics.median(epochs[1:]), fits[0], predict, scores)


def _pair(ours, theirs):
    return f"{ours:.3g} / {theirs:.3g}", ratio(theirs, ours)


def compare_estimators(arguments):
    names = "Epoch, ms", "First fit, cold cache, s", "Warm cache, s", "Predict, ms"
    print_header("Table", *[cell for name in names for cell in (name, "Ratio")], "Score")
    for table in arguments.tables:
        with temporary_cache():  # Our first process fills it for the second.
            ours, theirs, again = (
                isolated("benchmarks.estimators:measure", each, table, arguments) for each in (*LIBRARIES, LIBRARIES[0])
            )
        cells = [
            *_pair(1e3 * ours.epoch, 1e3 * theirs.epoch),
            *_pair(ours.first_fit, theirs.first_fit),
            *_pair(again.first_fit, theirs.first_fit),
            *_pair(1e3 * ours.predict, 1e3 * theirs.predict),
        ]
        scores = [f"{np.mean(each.scores):.3f} ± {np.std(each.scores, ddof=1):.3f}" for each in (ours, theirs)]
        print_row(table, *cells, " / ".join(scores))


def compare_processes():
    images, labels = load_digits(return_X_y=True)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder) / "digits.npz", x=(images / 16).astype(np.float32), y=labels)
        ours, theirs = (
            partial(subprocess.run, [sys.executable, "-W", "ignore", "-c", READ + script, file], check=True)
            for script in SCRIPTS
        )
        times = {"cold": median_seconds(temporary_cache()(ours))}
        with temporary_cache():
            times["warm"], their_time = median_seconds(ours), median_seconds(theirs)
    print_header("Whole process", "tl.fit, s", "scikit-learn, s", "Ratio")
    for cache, our_time in times.items():
        work = f"digits, 64-64-10, 30 epochs of batch 32, {cache} cache"
        print_row(work, our_time, their_time, ratio(their_time, our_time))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds tabular/")
    parser.add_argument("--solver", default="adam", choices=["adam", "sgd", "lbfgs"])
    parser.add_argument("--dtype", default="float64", choices=["float64", "float32"], help="that of the features")
    parser.add_argument("--seeds", type=int, default=3, help="at least 2: the first fit compiles, the rest time epochs")
    arguments = parser.parse_args()
    if arguments.seeds < 2 or not set(arguments.tables) <= TABLES.keys():
        parser.error(f"--seeds must be at least 2, and the tables among {', '.join(TABLES)}.")
    print("Each pair is ours / scikit-learn's.\n")
    compare_estimators(arguments)
    print()
    compare_processes()


if __name__ == "__main__":
    main()
