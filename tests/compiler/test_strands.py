"""Programs that threads take in strands, and what comes with them: memory of their own, errands and lookups."""

import mmap
import sys

import numpy as np
import pytest

import tinygrad_lite as tl
from tests.compiler import stress
from tinygrad_lite import losses, nn, optim
from tinygrad_lite.compiler import pipeline
from tinygrad_lite.compiler.ir import target
from tinygrad_lite.compiler.ir.buffers import dense
from tinygrad_lite.compiler.ir.kernels import copy
from tinygrad_lite.compiler.ir.steps import Parallel, walk
from tinygrad_lite.compiler.lower import indexing
from tinygrad_lite.compiler.parallel.cuts import Strand, cut
from tinygrad_lite.jit.function import Repeated

MODELS = {
    "many rows": (lambda: nn.MLP([40, 64, 32, 5]), (256, 40)),
    "a large weight": (lambda: nn.MLP([700, 96, 5]), (32, 700)),
    "batch statistics": (lambda: nn.Sequential(nn.Dense(40, 64), nn.BatchNorm(64), nn.Dense(64, 5)), (256, 40)),
    "dropout": (lambda: nn.Sequential(nn.Dense(40, 64), nn.LayerNorm(64), nn.Dropout(), nn.Dense(64, 5)), (256, 40)),
    "images": (
        lambda: nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.MaxPool2d(2), nn.Flatten(), nn.Dense(144, 5)),
        (64, 2, 12, 12),
    ),
    "attention": (
        lambda: nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32), nn.Flatten(), nn.Dense(192, 5)),
        (16, 12, 16),
    ),
}


@pytest.fixture(params=[2, 4])
def cores(request, monkeypatch):
    processor = target.host()._replace(cores=request.param)
    monkeypatch.setattr(target, "host", lambda: processor)
    monkeypatch.setattr(pipeline, "_programs", type(pipeline._programs)())


def compiled_steps():
    return [step for each in pipeline._programs.values() for step in each.steps]


def trained(make, x, y, batch_size, compile):
    tl.seed(0)
    model = make().astype(np.float64)
    options = {"batch_size": batch_size, "epochs": 2, "verbose": False, "compile": compile}
    tl.fit(model, x, y, loss=losses.cross_entropy, optimizer=optim.MomentumSGD(model.parameters()), **options)
    return np.concatenate(list(model.state_dict().values()), axis=None)


@pytest.mark.parametrize("name", MODELS)
def test_training_in_strands_equals_eager_training(name, cores):
    make, (rows, *shape) = MODELS[name]
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(3 * rows, *shape)), rng.integers(5, size=3 * rows)
    np.testing.assert_allclose(trained(make, x, y, rows, True), trained(make, x, y, rows, False), atol=1e-10)
    assert any(isinstance(step, Parallel) for step in compiled_steps())


def test_a_batch_goes_forward_and_back_in_one_handover(cores):
    model = nn.MLP([64, 64, 64, 64, 1])
    plan = tl.jit(lambda x: model(x).sum().backward()).plan(np.ones((512, 64), np.float32))
    assert max(part.count("dot over") for part in plan.split("shards")) == plan.count("dot over") == 10


def test_a_kernel_that_reads_the_rows_of_another_strand_is_left_out():
    x, y, z = (dense((8, 8), np.dtype(np.float32)) for _ in range(3))
    strand = Strand()
    assert strand.take(cut(copy((8, 8), x, y), 0, 2))
    assert not strand.take(cut(copy((8, 8), y.with_strides((1, 8)), z), 0, 2))
    assert not strand.take(cut(copy((8, 7), y._replace(offset=2), z), 0, 2))
    assert strand.take(cut(copy((8, 7), y._replace(offset=1), z), 0, 2))


@pytest.mark.parametrize("batch_size", [24, 256])
def test_rows_of_a_large_table_are_fetched_a_step_ahead(batch_size, cores):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6144, 100)), rng.integers(5, size=6144)
    found, expected = (trained(lambda: nn.MLP([100, 32, 5]), x, y, batch_size, mode) for mode in (True, False))
    np.testing.assert_allclose(found, expected, atol=1e-10)
    assert any(getattr(step, "prefetch", None) for step in walk(compiled_steps()))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_looking_ahead_stops_at_the_last_batch(monkeypatch):
    monkeypatch.setattr(indexing, "LARGE_TABLE", 0)
    stress.fence(monkeypatch, at_end=True)
    table, total = tl.Tensor(np.arange(40.0).reshape(10, 4)), tl.Tensor(np.zeros((4, 4)))
    step = Repeated(lambda rows: total.assign(total + table[rows].T @ (table[rows] + 1)).sum())
    stack = stress.executable.allocate((mmap.PAGESIZE // 64, 8), np.dtype(np.int64))
    stack[...] = np.arange(stack.size).reshape(stack.shape) % 10
    step.repeater(stack[0])([stack])
    picked = table.numpy()[stack.ravel()]
    np.testing.assert_array_equal(total.numpy(), picked.T @ (picked + 1))
    assert any(getattr(step, "prefetch", None) for step in walk(compiled_steps()))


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
def test_a_product_over_very_many_picked_rows_keeps_its_precision(dtype, picks):
    table, index, matrix = np.ones((2, 3), dtype), np.zeros(picks, int), np.full((picks, 2), 0.1, dtype)
    found = tl.jit(lambda table, index, matrix: table[index].T @ matrix)(table, index, matrix)
    np.testing.assert_allclose(found, np.full((3, 2), picks * float(matrix[0, 0]), dtype), rtol=1e-6)
