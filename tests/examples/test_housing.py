import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]
DATA = os.environ.get("TINYGRAD_LITE_DATA")


def run(folder, *arguments):
    command = [sys.executable, ROOT / "examples" / "housing.py", *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "Agg"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=folder)


def errors(result):
    """Our test error and scikit-learn's."""
    assert result.returncode == 0, result.stderr
    assert "compiled: True" in result.stdout
    found = dict(re.findall(r"Test RMSE of (\S+): \$([\d,]+)", result.stdout))
    return [int(found[name].replace(",", "")) for name in ("tinygrad_lite", "scikit-learn")]


@pytest.mark.skipif(not DATA, reason="TINYGRAD_LITE_DATA does not name the folder with tabular/housing.csv")
@pytest.mark.parametrize("seed", ["0", "1"])
@pytest.mark.long
def test_the_error_is_no_worse_than_scikit_learns(tmp_path, seed):
    data = Path(DATA).resolve() / "tabular" / "housing.csv"
    result = run(tmp_path, "--data", data, "--plot", "losses.png", "--seed", seed)
    ours, theirs = errors(result)
    assert ours <= theirs < pd.read_csv(data)["median_house_value"].std() / 2
    stopped, limit = re.search(r"Stopped after (\d+) of (\d+)", result.stdout).groups()
    assert int(stopped) < int(limit)
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")


def test_it_learns_from_the_text_column_despite_missing_values(tmp_path):
    random = np.random.default_rng(0)
    counts = ["total_rooms", "total_bedrooms", "population", "households"]
    frame = pd.DataFrame(random.uniform(100, 1000, (1000, 4)), columns=counts)
    frame.loc[::10, "total_bedrooms"] = np.nan
    frame["ocean_proximity"] = random.choice(["INLAND", "NEAR BAY"], len(frame))
    frame["median_house_value"] = np.where(frame["ocean_proximity"] == "INLAND", 100_000, 300_000)
    frame.to_csv(tmp_path / "housing.csv", index=False)
    ours, _ = errors(run(tmp_path))
    assert ours < frame["median_house_value"].std() / 10


def test_a_missing_file_says_where_to_get_it(tmp_path):
    result = run(tmp_path, "--data", "absent.csv")
    assert result.returncode == 1
    assert result.stderr.startswith("There is no file absent.csv. Download https://")


def test_another_table_is_refused(tmp_path):
    (tmp_path / "housing.csv").write_text("price,rooms\n1,2\n")
    result = run(tmp_path)
    assert result.returncode == 1
    assert "lacks the comma-separated columns median_house_value" in result.stderr
