"""Gathers from tables: prefetching the next batch's rows, and multiplying a table before its rows are gathered."""

import mmap
import sys

import numpy as np
import pytest

import tinygrad_lite as tl
from tests.compiler import stress
from tests.compiler.models import fitted
from tinygrad_lite import nn
from tinygrad_lite.compiler.cores import sharding
from tinygrad_lite.jit.repeated import Repeated


@pytest.mark.parametrize("cores", [2, 4])
@pytest.mark.parametrize("batch_size", [24, 256])
def test_rows_of_a_large_table_are_fetched_a_step_ahead(batch_size, cores, compiled_steps):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6144, 100)), rng.integers(5, size=6144)
    with sharding(cores):
        found, expected = (fitted(lambda: nn.MLP([100, 32, 5]), x, y, batch_size, mode) for mode in (True, False))
    np.testing.assert_allclose(found, expected, atol=1e-10)
    assert any(getattr(step, "prefetch", None) for step in compiled_steps())


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_looking_ahead_stops_at_the_last_batch(monkeypatch, compiled_steps):
    stress.tune(monkeypatch, prefetched_table_bytes=0)
    stress.fence(monkeypatch, at_end=True)
    table, total = tl.Tensor(np.arange(40.0).reshape(10, 4)), tl.Tensor(np.zeros((4, 4)))
    step = Repeated(lambda rows: total.assign(total + table[rows].T @ (table[rows] + 1)).sum())
    stack = stress.binding.allocate((mmap.PAGESIZE // 64, 8), np.dtype(np.int64))
    stack[...] = np.arange(stack.size).reshape(stack.shape) % 10
    step.prepare([stack])
    step.repeat([stack])
    picked = table.numpy()[stack.ravel()]
    np.testing.assert_array_equal(total.numpy(), picked.T @ (picked + 1))
    assert any(getattr(step, "prefetch", None) for step in compiled_steps())


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_a_long_gather_prefetches_rows_ahead(monkeypatch):
    stress.tune(monkeypatch, prefetched_table_bytes=0)
    stress.fence(monkeypatch, at_end=True)
    table, rows = tl.Tensor(np.arange(160.0).reshape(10, 16)), np.random.default_rng(0).integers(-10, 10, (7, 10))
    gather = tl.jit(lambda rows: table[rows.T] + 1)
    np.testing.assert_array_equal(gather(rows).numpy(), table.numpy()[rows.T] + 1)
    assert "prefetch" in gather.stages(rows)["tile"]


@pytest.mark.parametrize("flaw", [0, np.inf, np.nan])
def test_a_small_table_is_multiplied_before_its_rows_are_picked(flaw):
    rng = np.random.default_rng(0)
    table, matrix, index = rng.normal(size=(6, 5)), rng.normal(size=(5, 7)), rng.choice([0, 1, -1, 4], (9, 11))
    table[2] += flaw  # No index names this row.

    def gradients(table, matrix, index):
        return tl.grad(lambda both: np.sin(both[0][index].swapaxes(0, 1) @ both[1]).sum())((table, matrix))

    compiled = tl.jit(gradients)
    for found, expected in zip(compiled(table, matrix, index), gradients(table, matrix, index), strict=True):
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected), atol=1e-12, equal_nan=False)
    assert not [
        line for line in compiled.plan(table, matrix, index).splitlines() if "dot" in line and "99" in line[14:]
    ]
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        compiled(table, matrix, np.full((9, 11), 6))


@pytest.mark.parametrize(("dtype", "picks"), [(np.float16, 6000), (np.float32, 1_000_000)])
def test_a_matmul_over_very_many_picked_rows_keeps_its_precision(dtype, picks):
    table, index, matrix = np.ones((2, 3), dtype), np.zeros(picks, int), np.full((picks, 2), 0.1, dtype)
    found = tl.jit(lambda table, index, matrix: table[index].T @ matrix)(table, index, matrix)
    np.testing.assert_allclose(found, np.full((3, 2), picks * float(matrix[0, 0]), dtype), rtol=1e-6)
