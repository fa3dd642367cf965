import platform

import pytest

from tinygrad_lite.compiler import pipeline
from tinygrad_lite.compiler.ir import target
from tinygrad_lite.compiler.ir.steps import walk

SUBSETS = {"avx2": ("haswell", "+avx2,+fma"), "baseline": ("x86-64", "")}


@pytest.fixture(params=["host", *SUBSETS])
def processor(request, monkeypatch):
    """Runs a test with the host's instructions, and with each smaller set that the host can run."""
    if request.param != "host":
        host, (cpu, features) = target.host(), SUBSETS[request.param]
        if not host.is_x86 or not set(features.split(",")) <= {"", *host.features.split(",")}:
            pytest.skip(f"{platform.machine()} cannot run {request.param} code")
        monkeypatch.setattr(target, "host", lambda: target.Target(host.triple, cpu, features))


@pytest.fixture
def compiled_steps(monkeypatch):
    """A function that lists the steps, at any depth, of all programs that the test has compiled."""
    monkeypatch.setattr(pipeline, "_programs", type(pipeline._programs)())
    return lambda: [step for program in pipeline._programs.values() for step in walk(program.steps)]
