"""Compiled `fit` and `predict` equal eager ones on random models. TINYGRAD_LITE_PROGRAMS=20000 draws a thousand."""

import os
import sys

import pytest

from tests.compiler import stress
from tests.compiler.models import check_model

COUNT = int(os.environ.get("TINYGRAD_LITE_PROGRAMS", 240)) // 20


@pytest.mark.parametrize("seed", range(COUNT))
def test_compiled_training_equals_eager_training(seed, monkeypatch):
    stress.treat_as_large(monkeypatch, cores=[2, 4, 3, 8, 6][seed % 5])
    if seed % 4 > 1 and sys.platform != "win32":  # Fenced buffers share no memory, so half of the models go without.
        stress.fence(monkeypatch, at_end=seed % 8 < 4)
    check_model(seed)
