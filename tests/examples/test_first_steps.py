"""The short examples reach their figures, as native code."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = os.environ.get("TINYGRAD_LITE_DATA")


def run(name, folder, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "Agg"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=folder)


def output(name, folder, *arguments):
    result = run(name, folder, *arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_quickstart(tmp_path):
    found = re.search(r"held-out digits: ([\d.]+)% \(compiled: True\)", output("quickstart.py", tmp_path))
    assert float(found[1]) >= 96


def test_xor(tmp_path):
    text = output("xor.py", tmp_path)
    assert re.findall(r"\d xor \d = \d", text) == [f"{a} xor {b} = {a ^ b}" for a in (0, 1) for b in (0, 1)]
    assert "compiled: True" in text


@pytest.mark.parametrize("options", [["--seeds", "1"], pytest.param([], marks=pytest.mark.long)], ids=str)
def test_optimizers(tmp_path, options):
    text = output("optimizers.py", tmp_path, *options)
    rows = re.findall(r"^(sum|product) +\w+ +(\S+) +\S+ +True$", text, re.MULTILINE)
    assert len(rows) == 12
    assert [(task, error) for task, error in rows if not float(error) < {"sum": 0.001, "product": 0.02}[task]] == []
    assert (tmp_path / "optimizers.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not DATA, reason="TINYGRAD_LITE_DATA does not name the folder that holds mnist/")
@pytest.mark.long
def test_mnist(tmp_path):
    text = output("mnist.py", tmp_path, "--data", Path(DATA).resolve() / "mnist")
    assert "compiled: True" in text
    assert float(re.search(r"Test accuracy: ([\d.]+)%", text)[1]) >= 97.5


def test_mnist_says_where_to_get_its_files(tmp_path):
    result = run("mnist.py", tmp_path, "--data", "absent")
    assert result.returncode == 1
    assert re.match(r"(?s)absent lacks train-images-idx3-ubyte\.gz.*https://", result.stderr)
