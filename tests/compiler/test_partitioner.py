"""Sharded programs equal eager code, and load the cores evenly, for any number of cores."""

import math

import numpy as np
import pytest

import tinygrad_lite as tl
from tests.compiler import stress
from tests.compiler.models import fitted
from tests.compiler.stress import on_threads
from tinygrad_lite import nn
from tinygrad_lite.compiler import pipeline
from tinygrad_lite.compiler.cores import sharding
from tinygrad_lite.compiler.ir.buffers import Slot, dense
from tinygrad_lite.compiler.ir.graph import Graph
from tinygrad_lite.compiler.ir.kernels import Instruction, Kernel, copy, fill, literal, matmul
from tinygrad_lite.compiler.ir.steps import If, Loop, Parallel, Region, While, walk
from tinygrad_lite.compiler.ir.target import host
from tinygrad_lite.compiler.parallel.regions import RegionBuilder
from tinygrad_lite.compiler.parallel.shards import shard
from tinygrad_lite.compiler.runtime.executor import Executor

FLOAT, INT, BOOL = map(np.dtype, (np.float64, np.int64, bool))
CORES = [*range(1, 17), 24, 64]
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


@pytest.mark.parametrize(
    ("cores", "name"), [*[(2, name) for name in MODELS], *zip(CORES[2:], [*MODELS] * 3, strict=False)]
)
def test_sharded_training_equals_eager_training(cores, name, compiled_steps):
    make, (rows, *shape) = MODELS[name]
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(3 * rows, *shape)), rng.integers(5, size=3 * rows)
    with sharding(cores):
        np.testing.assert_allclose(fitted(make, x, y, rows, True), fitted(make, x, y, rows, False), atol=1e-10)
    assert any(isinstance(step, Parallel) for step in compiled_steps())


def planned(steps, target, monkeypatch):
    """Puts handwritten steps through the passes that follow fusion."""
    monkeypatch.setattr(pipeline, "fuse", lambda _: steps)
    return pipeline.run_passes(Graph([], [], [], {}), target)[0]


def busiest_core(steps, cores):
    """The cycles of the core that has the most to do."""

    def cycles(step):
        if isinstance(step, Parallel):
            return math.ceil(step.shards / cores) * busiest_core(step.body, 1)
        if isinstance(step, Region):
            return step.count * busiest_core(step.body, cores)
        return step.cycles * step.largest_share(min(cores, step.parts))

    return sum(map(cycles, steps))


@pytest.mark.parametrize("rows", [1024, 960, 1021])
@pytest.mark.parametrize("cores", CORES[:16])
def test_work_is_balanced_whether_or_not_the_cores_divide_the_extents(cores, rows, monkeypatch):
    x, hidden, y = (dense((rows, 512), FLOAT, slot=slot) for slot in (0, None, 1))
    weight, gradient = (dense((512, 512), FLOAT, slot=slot) for slot in (2, 3))
    forward = [times_weight(rows, 512, x, weight, hidden), times_weight(rows, 512, hidden, weight, y)]
    backward = matmul((512, 512), (rows,), x.with_strides((1, 0, 512)), hidden.with_strides((0, 1, 512)), gradient)
    steps = planned([*forward, backward], host()._replace(cores=cores), monkeypatch).steps
    assert busiest_core(steps, 1) / busiest_core(steps, cores) > 0.75 * cores


@pytest.mark.parametrize(("cores", "rows", "shards"), [(3, 600, 3), (5, 1000, 5), (12, 1200, 12), (3, 1024, 8)])
def test_a_batch_goes_forward_and_back_in_one_region(cores, rows, shards):
    model = nn.MLP([64, 64, 64, 64, 1])
    with sharding(cores):
        plan = tl.jit(lambda x: model(x).sum().backward()).plan(np.ones((rows, 64), np.float32))
    regions = plan.split(f"parallel in {shards} shards")[1:]
    assert max(region.count("dot over") for region in regions) == plan.count("dot over") == 10


@pytest.mark.parametrize("cores", CORES)
def test_split_reductions_equal_eager_code_and_ignore_the_number_of_threads(cores):
    rng = np.random.default_rng(cores)
    arrays = [rng.normal(size=(rows, 24)).astype(np.float32) for rows in (40_320, 10_007)]

    def reductions(*arrays):
        return [each for x in arrays for each in (x.T @ x / len(x), x.mean(axis=0), x.max(axis=0), (x > 0).sum())]

    with sharding(cores):
        compiled = tl.jit(reductions)
        with on_threads(1):
            alone = compiled(*arrays)
        with on_threads(3):
            together = compiled(*arrays)
    for one, several, exact in zip(alone, together, reductions(*[x.astype(float) for x in arrays]), strict=True):
        np.testing.assert_allclose(one, exact, atol=2e-6)
        np.testing.assert_array_equal(several, one)


def test_a_kernel_that_reads_the_rows_of_another_shard_stays_out_of_the_region():
    x, y, z = (dense((8, 8), FLOAT) for _ in range(3))
    region = RegionBuilder(2)
    assert region.admit(shard(copy((8, 8), x, y), 0, 2))
    assert not region.admit(shard(copy((8, 8), y.with_strides((1, 8)), z), 0, 2))
    assert not region.admit(shard(copy((8, 7), y._replace(offset=2), z), 0, 2))
    assert region.admit(shard(copy((8, 7), y._replace(offset=1), z), 0, 2))


def times_weight(rows, width, x, weight, result):
    """`x @ weight`, for a square weight."""
    left, right = x.with_strides((width, 0, 1)), weight.with_strides((0, *weight.strides[::-1]))
    return matmul((rows, width), (width,), left, right, result)


def load(access, *offset):
    return Instruction("load", access.buffer.dtype, offset, access)


def scalar_update(counter, operation, number, result):
    dtype = result.buffer.dtype
    code = load(counter), literal(np.int64(number)), Instruction(operation, dtype, (0, 1))
    return Kernel((), (*code, Instruction("store", dtype, (2,), result)))


def run(steps, arrays, cores, monkeypatch):
    """Runs steps on an array for each slot, and returns them as they were sharded."""
    target = host()._replace(cores=cores)
    plan, slots = planned(steps, target, monkeypatch), [Slot(each.shape, each.dtype, "C") for each in arrays]
    executor = Executor(pipeline.generate_code(plan, slots, target))
    for slot, array in enumerate(arrays):
        executor.bind(slot, array)
    with on_threads(3):
        executor.once()
    return plan.steps


def nesting(steps):
    """The kinds of the regions around each parallel region."""
    return {
        (type(step), *inner) if not isinstance(step, Parallel) else ()
        for step in steps
        if isinstance(step, Region)
        for inner in ([()] if isinstance(step, Parallel) else nesting(step.body))
    }


@pytest.mark.parametrize("cores", [2, 3, 6, 16])
@pytest.mark.parametrize(("rows", "width"), [(480, 48), (2, 480)])
def test_nested_loops_and_branches_get_parallel_regions(cores, rows, width, monkeypatch):
    """While i < 3: twice x = x @ w.T @ w.T; if i is 1, x = x @ w; then x is written to row i of a tape."""
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(rows, width)), rng.normal(size=(width, width)) / width**0.5, np.zeros((3, rows, width))]
    expected, value = [], arrays[0]
    for number in range(3):
        value = value @ np.linalg.matrix_power(arrays[1].T, 4)
        expected.append(value := value @ arrays[1] if number == 1 else value)

    start, weight, tape = (dense(each.shape, FLOAT, slot=slot) for slot, each in enumerate(arrays))
    x, hidden, shape = dense((rows, width), FLOAT), dense((rows, width), FLOAT), (rows, width)
    i, goes_on, is_second, transposed = (
        dense((), INT),
        dense((), BOOL),
        dense((), BOOL),
        weight.with_strides((1, width)),
    )
    place = load(i.with_strides((0, 0))), literal(np.int64(rows * width)), Instruction("multiply", INT, (0, 1))
    body = [
        Loop([times_weight(*shape, x, transposed, hidden), times_weight(*shape, hidden, transposed, x)], 2),
        scalar_update(i, "equal", 1, is_second),
        If([times_weight(*shape, x, weight, hidden), copy(shape, hidden, x)], is_second),
        Kernel(shape, (*place, load(x), Instruction("store", FLOAT, (3, 2), tape.with_strides(x.strides)))),
        scalar_update(i, "add", 1, i),
        scalar_update(i, "less", 3, goes_on),
    ]
    stress.tune(monkeypatch, shard_cycles=2000)
    steps = [copy(shape, start, x), fill((), i), fill((), goes_on, 1), While(body, goes_on)]
    sharded = run(steps, arrays, cores, monkeypatch)
    np.testing.assert_allclose(arrays[2], expected, atol=1e-10)
    # Many rows go through the inner loop apart. With few, the weight is sharded in each iteration.
    assert nesting(sharded) >= {(While, If), (While,) if rows > 2 else (While, Loop)}


def test_a_kernel_is_sharded_under_forty_branches(monkeypatch):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(600, 64)), rng.normal(size=(64, 64)), np.zeros((600, 64)), np.array(True)]
    x, weight, y, condition = (dense(each.shape, each.dtype, slot=slot) for slot, each in enumerate(arrays))
    steps = [times_weight(600, 64, x, weight, y)]
    for _ in range(40):
        steps = [If(steps, condition)]
    assert nesting(run(steps, arrays, 3, monkeypatch)) == {(If,) * 40}
    np.testing.assert_allclose(arrays[2], arrays[0] @ arrays[1], atol=1e-12)


@pytest.mark.parametrize("cores", [2, 5])
def test_a_reduction_is_split_in_each_iteration_of_a_loop(cores, monkeypatch):
    arrays = [np.random.default_rng(0).normal(size=(3, 4000, 16)), np.zeros((3, 16, 16))]
    stack, grams = (dense(each.shape, FLOAT, slot=slot) for slot, each in enumerate(arrays))
    x, rows = dense((4000, 16), FLOAT), stack._replace(strides=(16, 1), loop_stride=4000 * 16)
    result = grams._replace(strides=(16, 1), loop_stride=256)
    gram = matmul((16, 16), (4000,), x.with_strides((1, 0, 16)), x.with_strides((0, 1, 16)), result)
    stress.tune(monkeypatch, shard_cycles=2000)
    sharded = run([Loop([copy((4000, 16), rows, x), gram], 3)], arrays, cores, monkeypatch)
    np.testing.assert_allclose(arrays[1], arrays[0].mT @ arrays[0], atol=1e-9)
    assert nesting(sharded) == {(Loop,)}
    assert {buffer.copies for step in walk(sharded) if isinstance(step, Parallel) for buffer in step.writes} == {cores}


def test_packing_is_hoisted_from_a_parallel_region_in_a_loop(monkeypatch):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(7, 256)), rng.normal(size=(256, 256)) / 16]
    expected = arrays[0] @ np.linalg.matrix_power(arrays[1].T, 4)
    (x, weight), hidden = (dense(a.shape, FLOAT, slot=slot) for slot, a in enumerate(arrays)), dense((7, 256), FLOAT)
    stress.tune(monkeypatch, shard_cycles=2000)
    body = [times_weight(7, 256, x, weight.with_strides((1, 256)), hidden), copy((7, 256), hidden, x)]
    *before, loop = run([Loop(body, 4)], arrays, 2, monkeypatch)
    np.testing.assert_allclose(arrays[0], expected, atol=1e-10)
    assert nesting([loop]) == {(Loop,)}
    assert weight.buffer in before[0].reads
    assert weight.buffer not in loop.reads


def test_stores_to_computed_places_keep_their_order(monkeypatch):
    arrays = [np.arange(200_000) % 7, np.arange(200_000.0), np.zeros(7)]
    index, values, table = (dense(each.shape, each.dtype, slot=slot) for slot, each in enumerate(arrays))
    store = Instruction("store", FLOAT, (1, 0), table.with_strides((0,)))
    (step,) = run([Kernel((200_000,), (load(index), load(values), store))], arrays, 4, monkeypatch)
    np.testing.assert_array_equal(np.sort(arrays[2]), arrays[1][-7:])
    assert step.parts == 1
