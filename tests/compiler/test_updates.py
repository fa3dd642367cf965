"""`x.at[key]` in compiled code: NumPy's results, at the cost of the values, and no trace of a step that raises."""

import math

import numpy as np
import pytest

import tinygrad_lite as tl
from tests.compiler.stress import treat_as_large, tune
from tinygrad_lite.compiler import pipeline
from tinygrad_lite.compiler.ir.steps import Region, walk
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.jit import programs as jit_programs
from tinygrad_lite.ops.checks import require

SHAPE = 3, 2, 64, 5
SIZE = math.prod(SHAPE)
START = np.arange(SIZE, dtype=np.float32).reshape(SHAPE)


@pytest.fixture
def programs(monkeypatch):
    """Those that are compiled during a test."""
    found = []

    def compile_graph(*arguments):
        found.append(pipeline.compile_graph(*arguments))
        return found[-1]

    monkeypatch.setattr(jit_programs, "compile_graph", compile_graph)
    return found


def whole_writes(steps, size=SIZE):
    """How many kernels write at least half as many elements as the array has."""
    return sum(isinstance(step, Tiled) and math.prod(step.kernel.shape) >= size / 2 for step in walk(steps))


def in_regions(program):
    return [step for step in program.steps if isinstance(step, Region)]


def assert_same(found, expected):
    for ours, theirs in zip(*[tl.trees.flatten(each)[0] for each in (found, expected)], strict=True):
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


def run_both(step, *calls, start=START):
    """Check `step(state, *arguments)` against eager code. The state is read only at the end, so it stays in place."""
    ours, theirs = tl.Tensor(start), tl.Tensor(start)
    compiled = tl.jit(lambda *arguments: step(ours, *arguments))
    for arguments in calls:
        try:
            expected, before = None, theirs.numpy()
            expected = step(theirs, *arguments)
        except (IndexError, tl.RangeError) as error:
            theirs.assign(before)
            with pytest.raises(type(error)):
                compiled(*arguments)
        else:
            assert_same(compiled(*arguments), expected)
    assert_same(ours, theirs)


def after(c, new, result=None):
    c.assign(new)
    return result


IN_PLACE = {
    "an integer": lambda c, i: after(c, c.at[:, :, 7].set(i)),
    "a traced scalar": lambda c, i: after(c, c.at[:, :, i].set(i)),
    "repeated indices": lambda c, i: after(c, c.at[1:, :, np.stack([i, -1, i]), ::-2].set(START[0, 0, :3, :3])),
    "a sum": lambda c, i: after(c, c.at[0, :, np.stack([i, i, 2])].add(i)),
    "a chain": lambda c, i: after(c, c.at[0, 0, i].set(1).at[:, 0, i].add(2).at[..., 3, 1].set(i)),
    "a read after": lambda c, i: c.assign(c.at[:, :, i].set(i)).max(2),
    "a read before": lambda c, i: after(c, c.at[:, :, i].set(c[:, :, i - 1] + c.max())),
    "a later read of the old value": lambda c, i: after(c, c.at[:, :, i].set(-1), c.min(2) + c[:, :, i]),
    "a view of the old value": lambda c, i: after(c, new := c.at[:, :, i].add(1), new[:, :, 3] * c[:, :, 3]),
    "a swap": lambda c, i: after(c, c.at[:, :, 0].set(c[:, :, 1]).at[:, :, 1].set(c[:, :, 0])),
    "an overlap": lambda c, i: after(c, c.at[:, :, 1:9].set(c[:, :, :8])),
    "a branch": lambda c, i: after(c, tl.cond(i > 0, lambda c: c.at[:, :, i].set(i), lambda c: c, c)),
    "both branches": lambda c, i: after(c, tl.cond(i > 1, lambda: c.at[:, :, i].set(i), lambda: c.at[:, :, 0].add(i))),
    "a branch that assigns": lambda c, i: tl.cond(i > 0, lambda: after(c, c.at[:, :, i].add(i)), lambda: None),
    "a transpose": lambda c, i: after(c, c.T.at[:, i].set(i).T),
    "a reshape": lambda c, i: after(c, c.ravel().at[i].set(i).reshape(SHAPE)),
}
COPYING = {
    "both values are read": lambda c, i: after(c, new := c.at[:, :, i].set(-1), (new - c).sum(2)),
    "the old value is returned": lambda c, i: after(c, c.at[:, :, i].set(-1), c * 1) * 1,
    "the new value is returned": lambda c, i: c.assign(c.at[:, :, i].add(i)) * 1,
    "the state is kept": lambda c, i: c.at[:, :, i].set(-1).min(2),
    "two updates of one value": lambda c, i: after(c, c.at[:, :, i].add(1), c.at[:, :, i + 1].set(-1).min(2)),
    "a shift": lambda c, i: after(c, c.at[:, :, 1:].set(c[:, :, :-1])),
}
POSITIONS = [(np.array(i),) for i in (3, -2, 64, 3, 0)]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", IN_PLACE)
def test_state_is_updated_in_place(programs, name, order):
    run_both(IN_PLACE[name], *POSITIONS, start=np.asarray(START, order=order))
    assert whole_writes(programs[0].steps) == 0 or (name, order) == ("a reshape", "F")


@pytest.mark.parametrize("name", COPYING)
def test_a_value_that_is_still_needed_is_kept(name):
    run_both(COPYING[name], *POSITIONS)


def test_an_argument_is_copied_once(programs):
    x = START.copy()
    found = tl.jit(lambda x, i: x.at[:, :, i].set(-1).at[0, 0, i].add(3))(x, np.array(4))
    assert_same([found, x], [tl.Tensor(x).at[:, :, 4].set(-1).at[0, 0, 4].add(3), START])
    assert whole_writes(programs[0].steps) == 1


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("width", [(), (3,)])
def test_of_many_repeated_indices_the_last_wins(monkeypatch, processor, dtype, width):
    treat_as_large(monkeypatch)
    generator = np.random.default_rng(0)
    index, values = generator.integers(-9, 9, (300, 200)).T, generator.integers(0, 3, (200, 300, *width)).astype(dtype)
    x, expected = np.zeros((9, *width), dtype), np.zeros((9, *width), dtype)
    expected[index.ravel()] = values.reshape(-1, *width)
    assert_same(tl.jit(lambda x, i, v: x.at[i].set(v))(x, index, values), expected)
    assert_same(tl.Tensor(x, dtype=dtype).at[index].set(values), expected)


@tl.custom_gradient
def refusing_negatives(x):
    if (x < 0).any():
        raise tl.RangeError("negative")
    return x, lambda g: g


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("check", [lambda x: require(x, x >= 0, "negative"), refusing_negatives])
def test_an_error_after_the_update_takes_it_back(processor, programs, check, order):
    def step(c, i, v):
        c.assign(c.at[:, :, np.stack([i, 5, i])].add(v).at[0, :, 4:7].set(v).at[:, 1, i].set(v))
        c.assign(c.at[2, 0, 0].set(check(c[:, :, i]).sum()))

    calls = [(np.array(i), np.float32(v)) for i, v in [(4, 1), (5, -1), (6, -2), (70, 1), (4, 3), (0, -1)]]
    run_both(step, *calls, start=np.asarray(START, order=order))
    assert whole_writes(programs[0].steps) == 0


@pytest.mark.parametrize(("length", "copies"), [(4, 0), (40, 2)])
def test_an_error_in_a_loop_takes_back_its_earlier_steps(programs, length, copies):
    def step(c, positions):
        def body(total, i):
            return total + c.assign(c.at[:, :, i].add(1))[0, 0, i - 1], None

        return tl.scan(body, tl.Tensor(0.0), positions)[0]

    fine = np.arange(length) % 3
    run_both(step, (fine,), (np.append(fine[1:], 99),), (fine,))
    assert whole_writes(programs[0].steps) == copies
    assert whole_writes(in_regions(programs[0])) == 0


@pytest.mark.parametrize("method", ["set", "add"])
def test_a_carry_and_its_gradient_are_updated_in_place(programs, method):
    def loss(x, values, positions):
        def body(carry, row):
            i, value = row
            return getattr(carry.at[:, :, i], method)(value + carry[:, :, i - 1] * 2), carry[0, 1, 2] - carry[
                i % 3, 0, 0
            ] + carry[1][:, i].sum()

        last, seen = tl.scan(body, x, (positions, values))
        return (last[:, :, :8] ** 2).sum() + seen.sum()

    arguments = tl.Tensor(START % 3), tl.Tensor(np.ones((6, 5), np.float32)), np.array([1, 2, 2, 0, -1, 3])
    both = tl.value_and_grad(loss, (0, 1))
    assert_same(tl.jit(both)(*arguments), both(*arguments))
    assert len(in_regions(programs[0])) == 2
    assert whole_writes(in_regions(programs[0])) == 0


LOOKUPS = {
    "plain": lambda table, i, h: h + table[1, 0, i],
    "several": lambda table, i, h: h + table[:, 1, i + np.arange(2)].sum((0, 1)) * table[0, 0, 3] + table[i % 3, 0, i],
    "branch": lambda table, i, h: tl.cond(i > 1, lambda: h + table[1, 0, i], lambda: h - table[2, 1, i + 1]),
    "branches": lambda table, i, h: tl.cond(
        i > 0, lambda: tl.cond(i < 64, lambda: h + table[0, 0, i % 99] * table[0, 1, 0], lambda: h), lambda: -h
    ),
    "scan": lambda table, i, h: tl.scan(lambda h, j: (h + table[j, 0, i], None), h, np.arange(2))[0],
}


@pytest.mark.parametrize("loop", ["scan", "while_loop"])
@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_the_gradient_of_a_lookup_in_a_loop_costs_its_rows(programs, lookup, loop):
    def loss(table, rows):
        h = np.ones(5, np.float32)
        if loop == "scan":
            return tl.scan(lambda h, i: (lookup(table, i, h), None), h, rows)[0].sum()
        return tl.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, lookup(table, rows[s[0]], s[1])), (0, h))[1].sum()

    arguments = tl.Tensor(START % 3), tl.Tensor([2, 0, 2, -1])
    assert_same(tl.jit(tl.grad(loss))(*arguments), tl.grad(loss)(*arguments))
    assert whole_writes(in_regions(programs[0])) == 0


def test_many_lookups_of_one_row_in_a_scan_add_up_accurately():
    def loss(table, rows):
        return tl.scan(lambda total, i: (total + table[i].sum() * 0.1, None), np.float32(0), rows)[0]

    gradient = tl.jit(tl.grad(loss))(np.ones(1000, np.float32), np.zeros((2000, 50), int))
    assert gradient[0].item() == pytest.approx(10_000, rel=1e-6)


def test_the_carry_of_a_while_loop_is_updated_in_place(programs):
    def step(c, n):
        c.assign(tl.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1].at[:, :, s[0]].add(1)), (n * 0, c))[1])

    run_both(step, *[(np.array(n),) for n in (3, 65, 0, 64)])
    assert whole_writes(in_regions(programs[0])) == 0


def test_tracing_an_update_costs_nothing_for_the_size_of_the_array():
    huge = 1 << 40

    def function(i):
        x = np.broadcast_to(i, (huge, 2))
        return x.at[np.stack([i, i])].set(1).at[5:7].add(2).shape

    assert tl.jit(function)(np.array(3)) == (huge, 2)


def random_step(generator):
    """Updates, reads and checks of two states and of their earlier values, some in loops and branches."""
    choices = generator.integers(0, 1 << 30, (generator.integers(2, 8), 5)).tolist()

    def act(arrays, seen, i, kind, first, second, place, other):
        x, y = arrays[-1 - first % 3 % len(arrays)], arrays[second % len(arrays)]
        keys = [i, place % 4, other % 4, (i + 1) % 4, slice(2, 0, -1), np.stack([i, 1, i])]
        key, value = keys[place % 6], y[keys[other % 4]]

        def body(pair, j):
            inner = list(pair)
            for shift in range(2):
                act(inner, [], j, kind >> 10 + shift, first >> shift, second >> shift, other, place)
            return inner[-1], inner[second % len(inner)]

        match kind % 9:
            case 0 | 1:
                arrays.append(x.at[key].set(value))
            case 2:
                arrays.append(x.at[key].add(value + 1))
            case 3:
                seen.append(value if place % 2 else y.max(0))
            case 4:
                require(value, value.sum() % 5 + np.zeros(3, int) > 0, "a multiple of five")
            case 5:
                arrays.append(x + y if place % 2 else x.cumsum(other % 2) + np.sort(y))
            case 6:
                pair, rows = tl.scan(lambda pair, j: (pair := body(pair, j), pair[0][j]), (x, y), np.stack([i, 2, i]))
                arrays += pair
                seen.append(rows)
            case 7:
                otherwise = (lambda pair: body(pair[::-1], i)) if other % 3 == 0 else lambda pair: pair
                arrays += tl.cond(i % 2 == place % 2, lambda pair: body(pair, i), otherwise, (x, y))
            case 8:
                start = i * 0, (x, y)
                arrays += tl.while_loop(lambda s: s[0] < i % 3, lambda s: (s[0] + 1, body(s[1], s[0])), start)[1]

    def step(a, b, i):
        arrays, seen = [b * 1, a * 1], []
        for each in choices:
            act(arrays, seen, i, *each)
        a.assign(arrays[-1])
        b.assign(arrays[choices[0][1] % len(arrays)])
        return seen

    return step


@pytest.mark.parametrize("seed", range(24))
def test_random_updates(monkeypatch, seed):
    if seed % 2:
        treat_as_large(monkeypatch, cores=2 + seed % 3)
    generator = np.random.default_rng(seed)
    step, start = random_step(generator), generator.integers(0, 100, (2, 64, 3))
    ours, theirs = ([tl.Tensor(each) for each in start] for _ in range(2))
    compiled = tl.jit(lambda i: step(*ours, i))
    for i in map(np.array, [0, 1, 3, 64, -1, 2]):
        try:
            expected = step(*theirs, i)
        except (IndexError, tl.RangeError) as error:
            with pytest.raises(type(error)):
                compiled(i)
        else:
            assert_same(compiled(i), expected)
    assert_same(ours, theirs)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("key", [np.s_[::-2, :, [[1], [-1], [1]]], np.s_[[0, 0], 1:, [3, 3], None], np.s_[[2, 2, -3]]])
def test_many_values_are_added_as_numpy_adds_them(key, order):
    x = np.arange(3 * 50 * 4 * 30.0).reshape(3, 50, 4, 30).copy(order)
    values, expected = x[key] % 7, x.copy()
    np.add.at(expected, key, values)
    assert_same(tl.Tensor(x, dtype=x.dtype).at[key].add(values), expected)
    assert_same(tl.jit(lambda x, values: x.at[key].add(values))(x, values), expected)


def test_the_part_that_is_saved_before_an_update_may_be_the_whole_array(monkeypatch):
    tune(monkeypatch, largest_saved_fraction=1)
    assert tl.jit(lambda x: x.at[0].set(5) + x)(np.ones(3)).tolist() == [6, 2, 2]
