"""Compiled code equals eager code on random programs. TINYGRAD_LITE_PROGRAMS=20000 makes the search a long one."""

import os
import sys

import pytest

from tests.compiler import programs, stress
from tests.compiler.programs import check_program

COUNT, AT_ONCE = int(os.environ.get("TINYGRAD_LITE_PROGRAMS", 240)), 10


@pytest.mark.parametrize("first", range(0, COUNT, AT_ONCE))
def test_compiled_equals_eager(first, monkeypatch):
    kind = first // AT_ONCE
    if kind % 2:
        stress.treat_as_large(monkeypatch, cores=[2, 4, 3, 2, 6, 16, 1, 8, 5, 12][kind // 2 % 10])
    if kind % 4 == 3:  # Parallel regions need extents with common divisors.
        monkeypatch.setattr(programs, "EXTENTS", [1, 2, 4, 4, 6, 8, 12, 16, 34, 68])
    if kind % 3 and sys.platform != "win32":
        stress.fence(monkeypatch, at_end=kind % 3 == 1)
    for seed in range(first, first + AT_ONCE):
        check_program(seed)


@pytest.mark.parametrize("is_large", [False, True])
def test_compiled_equals_eager_on_each_processor(processor, is_large, monkeypatch):
    if is_large:
        stress.treat_as_large(monkeypatch)
    for seed in range(COUNT // 10):
        check_program(COUNT * (1 + is_large) + seed)
