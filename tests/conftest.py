"""Every run draws the same cases, unless `--hypothesis-profile=thorough` asks for a wide, fresh search."""

import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import tinygrad_lite as tl
from tinygrad_lite.compiler import pipeline
from tinygrad_lite.compiler.ir.verifier import verify
from tinygrad_lite.jit import trace

untimed = settings(deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("quick", untimed, max_examples=20, derandomize=True)
settings.register_profile("thorough", untimed, max_examples=500, derandomize=False, print_blob=True)


def pytest_configure(config):
    # A background job inherits an ignored Ctrl-C, with which the tests that interrupt a loop would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    settings.load_profile(config.getoption("--hypothesis-profile") or "quick")
    pipeline.observers.append(verify)
    if not hasattr(config, "workerinput"):  # Workers inherit the folder, as do the processes that tests start.
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ["TINYGRAD_LITE_CACHE"] = cache.name
        # The threads of NumPy's and PyTorch's libraries spin, and so crawl when other workers have the cores.
        os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")


@pytest.fixture(scope="session", autouse=True)
def cached_bytecode(tmp_path_factory):
    """Many tests start a process, which without bytecode takes seconds to compile the modules that it imports."""
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        os.environ.setdefault("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))


@pytest.fixture(autouse=True)
def seeded():
    tl.seed(0)


@pytest.fixture
def traces(monkeypatch):
    """A list that gains an item whenever a function is traced."""
    made, original = [], trace.checked_trace

    def counted(*arguments, **options):
        made.append(1)
        return original(*arguments, **options)

    monkeypatch.setattr(trace, "checked_trace", counted)
    return made
