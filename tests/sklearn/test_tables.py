"""On real tables, scores are those of scikit-learn within the noise of the seed."""

import os
from pathlib import Path

import numpy as np
import pytest
from sklearn import neural_network

import tinygrad_lite.sklearn
from benchmarks.tables import TABLES, load

DATA = os.environ.get("TINYGRAD_LITE_DATA")


@pytest.mark.parametrize(
    "table", [pytest.param(name, marks=[pytest.mark.long] * (name != "digits")) for name in TABLES]
)
def test_scores(table):
    if table != "digits" and not DATA:
        pytest.skip("TINYGRAD_LITE_DATA does not name the folder with tabular/")
    x, x_test, y, y_test = load(table, Path(DATA or "."))

    def scores(module):
        kind = getattr(module, TABLES[table][0])
        return np.array([kind(max_iter=30, random_state=s).fit(x, y).score(x_test, y_test) for s in range(4)])

    ours, theirs = scores(tinygrad_lite.sklearn), scores(neural_network)
    assert abs(ours.mean() - theirs.mean()) < 2 * theirs.std(ddof=1)
