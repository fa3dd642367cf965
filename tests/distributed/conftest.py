import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

LAUNCHER = Path(sysconfig.get_path("scripts"), "mpiexec")


@pytest.fixture(scope="session")
def mpiexec():
    """Runs Python on several ranks. A job that hangs is ended by the launcher, and fails its test."""
    if not LAUNCHER.exists():
        pytest.skip("This environment has no mpiexec. The mpich wheel brings one.")

    def run(*arguments, folder, ranks=2):
        command = [LAUNCHER, "-n", str(ranks), sys.executable, "-W", "error", *arguments]
        environment = os.environ | {"MPIEXEC_TIMEOUT": "120"}
        environment.pop("OMP_NUM_THREADS", None)
        result = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment)
        assert "TIMED OUT" not in result.stdout + result.stderr
        return result

    return run
