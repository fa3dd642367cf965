import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "estimators.py"


@pytest.mark.long
def test_the_search_finds_an_accurate_network(tmp_path):
    result = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert float(re.search(r"held-out digits: ([\d.]+)%", result.stdout)[1]) > 96
