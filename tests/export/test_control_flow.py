"""`cond`, `while_loop` and nested `scan` become If, Loop and Scan."""

import numpy as np
import pytest

import tinygrad_lite as tl
from tests.autograd import test_control_flow as programs
from tests.autograd.test_control_flow import repeat
from tests.export.drawing import Function, nodes, tensors
from tests.export.running import onnxruntime, run

W, TABLE = tl.Tensor(programs.W.astype(np.float32)), tl.Tensor([1.0, 2.0, 4.0])


def regions(graph):
    """The control flow of a graph as text, such as "Loop(If(, Scan()))"."""
    return " ".join(
        f"{node.op_type}({', '.join(regions(each.g) for each in node.attribute if each.HasField('g'))})"
        for node in graph.node
        if node.op_type in ("If", "Loop", "Scan")
    )


def check_both_signs(check, function):
    """Runs `function(w, h, xs)` on inputs and on their negations, which take the other branches."""
    signs = iter([1, 1, -1, 1, -1])

    def draw(size):
        sign = next(signs)
        return sign * tensors(4)(size), sign * tensors(6, 4)(size)

    return check(Function(lambda h, xs: function(W, h, xs.swapaxes(0, 1))), draw, sizes=(1, 1, 5, 5))


STRUCTURES = {
    "branch": "If(, )",
    "identity_branch": "If(, ) If(, )",
    "branch_to_a_number": "If(, )",
    "branch_in_branch": "If(If(, ), If(, ))",
    "until_small": "Loop()",
    "no_iterations": "Loop()",
    "indexed_by_the_counter": "Loop()",
    "branch_in_scan": "Scan(If(, ))",
    "branch_in_while": "Loop(If(, ))",
    "while_in_branch": "If(, Loop())",
    "while_in_scan": "Scan(Loop())",
    "scan_in_while": "Loop(Scan())",
    "while_in_while": "Loop(Loop())",
    "updates_its_carry": "Loop(If(, ))",
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_each_region_becomes_one_operator(check, name):
    assert regions(check_both_signs(check, getattr(programs, name)).graph) == STRUCTURES[name]


@pytest.mark.parametrize(
    "name",
    ["identity_branch", "no_iterations", "branch_in_while", "while_in_branch", "while_in_scan", "while_in_while"],
)
def test_gradients(check, name):
    check_both_signs(check, tl.grad(getattr(programs, name), (0, 1, 2)))


def test_an_if_else_returns_its_result_directly(check):
    graph = check(Function(lambda x: tl.cond(x.sum() > 0, np.sin, np.cos, x)), tensors(3)).graph
    [branches] = [node.attribute for node in graph.node if node.op_type == "If"]
    found = {each.name: (each.g.node[0].op_type, len(each.g.output)) for each in branches}
    assert found == {"then_branch": ("Sin", 1), "else_branch": ("Cos", 1)}
    assert "Where" not in [node.op_type for node in nodes(graph)]


def three_scans(x):
    def cell(total, value):
        return np.sin(total + value), total

    def row(total, values):
        return tl.scan(cell, total, values, reverse=True)

    return tl.scan(lambda total, rows: tl.scan(row, total, rows), x[:, 0, 0, 0], np.moveaxis(x, 0, -1))


def test_three_scans_deep(check):
    assert regions(check(Function(three_scans), tensors(2, 3, 4)).graph) == "Scan(Scan(Scan()))"


def count(x):
    return (x[0] > 0).sum()


def carries_numbers(x):
    total, tenths, power = repeat(count(x), lambda c: (c[0] + x.sum(), c[1] + 0.1, c[2] * 2), (0, 0.0, 1))
    return x + total, x * tenths, power


def assigns(x):
    total = tl.Tensor(x * 0)
    tl.cond(x.sum() > 0, lambda: total.assign(total + x), lambda: total.assign(total - 1))
    return total


def follows_the_batch(y):
    return y / len(y) + np.arange(len(y), dtype=np.float32)[:, None] + y.mean(0) + np.ones(y.shape, np.float32)


def updates(state):
    n, y = state
    return n + 1, y.at[:, n].set(y[:, n - 1] * 2).at[np.arange(len(y)), y.argmax(1)].add(1).at[:, :2].add(0.5)


def sorts(y):
    return np.sort(np.cumsum(y, 1), 1) / 4 + np.searchsorted(np.sort(y[0]), y + 0.01).astype(np.float32) / 8


CASES = {
    "numbers as carries": carries_numbers,
    "numbers from branches": lambda x: x * tl.cond(x.sum() > 0, lambda: 0.5, lambda: 2.0),
    "booleans and short integers": lambda x: tl.cond(
        x.sum() > 0, lambda: (x > 0, (x * 9).astype(np.int8)), lambda: (x < 1, x.astype(np.int8))
    ),
    "a negated predicate": lambda x: tl.cond(~(x.sum() > 0), np.sin, np.cos, x),
    "branches that return what they capture": lambda x: tl.cond(x.sum() > 0, lambda: (x, W), lambda: (-x, W.T)),
    "a result that is used twice": lambda x: tl.cond(x.sum() > 0, lambda: (np.sin(x),) * 2, lambda: (x, np.cos(x))),
    "a constant predicate": lambda x: tl.cond(TABLE.sum() > 0, np.sin, np.cos, x),
    "unused results": lambda x: repeat(count(x), lambda c: (c[0] + 1, np.sin(c[1])), (x, x))[1],
    "carries that swap or stay": lambda x: repeat(count(x), lambda c: (c[1], c[0], c[2], x), (x, -x, x * 2, x * 3)),
    "a loop that stops at once": lambda x: tl.while_loop(lambda y: y.sum() > 1e9, np.log, x),
    "a scan without steps": lambda x: tl.scan(lambda y, row: (y + 1, y * row[:, None]), x, x.T[:0]),
    "an inner scan without steps": lambda x: repeat(2, lambda y: tl.scan(lambda z, _: (-z, z), y + 1, length=0)[0], x),
    "a Tensor that branches assign to": assigns,
    "batch constants in a loop": lambda x: repeat(count(x), follows_the_batch, x) / 8,
    "batch constants in a branch": lambda x: tl.cond(x.sum() > 0, follows_the_batch, np.zeros_like, x),
    "as many iterations as rows": lambda x: repeat(len(x), np.sin, x),
    "updates": lambda x: tl.while_loop(lambda state: state[0] < count(x), updates, (0, x)),
    "updates in a scan": lambda x: tl.scan(lambda y, n: (updates((n, y))[1], None), x, np.arange(3)),
    "sorts": lambda x: repeat(count(x), sorts, x),
    "sorts in a scan": lambda x: tl.scan(lambda y, _: (sorts(y), np.argsort(y, 1)), x, length=3),
}


@pytest.mark.parametrize("name", CASES)
def test_equals_eager_code(check, name):
    check(Function(CASES[name]), tensors(4), sizes=range(1, 7))


def test_weights_that_bodies_capture_keep_their_names(check):
    model = programs.Adaptive()
    names = [each.name for each in check(model, tensors(4)).graph.initializer]
    assert all(names.count(name) == 1 for name in model.state_dict())


def lookups(index):
    return np.sqrt(TABLE[index] - 2).sum()


def checks_only(index):
    TABLE[index]


GUARDED = {
    "branch": lambda go, index: tl.cond(go, lookups, lambda _: 0.0, index),
    "loop": lambda go, index: repeat(go * 2, lambda total: total + lookups(index), 0.0),
    "scan in a branch": lambda go, index: tl.cond(
        go, lambda: tl.scan(lambda total, _: (total + lookups(index), None), TABLE[0], length=2)[0], lambda: 0.0
    ),
    "branch without results": lambda go, index: tl.cond(go, checks_only, lambda _: None, index),
    "loop without results": lambda go, index: repeat(go * 2, lambda _: checks_only(index), None),
    "scan without results": lambda go, index: tl.scan(
        lambda _, n: (checks_only(index * go * n), None), None, np.arange(2)
    ),
    "index that is out of range when traced": lambda go, index: tl.cond(go, lambda: TABLE[7], lambda: TABLE[0] * 0),
    "constant index": lambda go, index: tl.cond(go, lambda: lookups(tl.Tensor(7)), lambda: 0.0),
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_check_is_made_only_if_its_body_runs(path, name):
    model = Function(lambda go, index: (index + 1, GUARDED[name](go[0], index)))
    no, index = np.zeros(2, bool), np.array([0, 7])
    tl.export_onnx(path, model, (no, index))
    assert [each.tolist() for each in run(path, no, index)] in ([[1, 8]], [[1, 8], 0])
    with pytest.raises(Exception, match="index out of range" if onnxruntime else "reshape"):
        run(path, ~no, index)


def test_a_gradient_needs_no_bound_on_the_iterations(path):
    slope = tl.grad(lambda rate, steps: repeat(steps[0], lambda y: y * (1 + rate), rate * 0 + 1).sum())
    rate = np.array([1e-5, 2e-5])
    tl.export_onnx(path, Function(slope), (rate, np.ones(2, int)))
    for steps in 0, 1, 20_000:
        np.testing.assert_allclose(run(path, rate, np.full(2, steps))[0], steps * (1 + rate) ** (steps - 1))


def test_nan_in_the_other_branch_reaches_no_gradient(check):
    def loss(x):
        return tl.cond(x.min() > 0, lambda: np.sqrt(x) * np.log(x), lambda: x * x).sum()

    check(Function(tl.grad(loss)), tensors(4))


def test_tapes_of_different_lengths_from_a_branch_in_a_scan(check):
    def step(h, row):
        def loop():
            return repeat((row[0] > 0).sum(), lambda h: np.where(h > 0, np.sin(h + row), h * row), h)

        return tl.cond(row[0, 0] > 0, loop, lambda: h * row), None

    check(Function(tl.grad(lambda x: tl.scan(step, x[:, 0], x.swapaxes(0, 1), reverse=True)[0].sum())), tensors(6, 4))


def test_a_second_derivative_through_a_while_loop(check):
    second = tl.grad(lambda a: tl.grad(lambda a: repeat(count(a), lambda y: np.sin(y * a), a).sum())(a).sum())
    check(Function(second), tensors(4))


def test_a_derivative_that_needs_the_length_of_a_tape_is_refused(path):
    function = tl.grad(lambda x: repeat(count(x), np.sin, x).sum())
    for _ in range(2):
        function = tl.grad(lambda x, inner=function: (inner(x) ** 2).sum())
    with pytest.raises(tl.TraceError, match=r"derivative of a while_loop.*\n  at .*test_control_flow.py"):
        tl.export_onnx(path, Function(function), tensors(4)(2))
    assert not path.exists()


def test_an_operation_without_a_rule_is_refused_within_a_body(path):
    model = Function(lambda x: tl.cond(x.sum() > 0, lambda: x @ np.linalg.inv(x.T @ x), lambda: x))
    with pytest.raises(tl.TraceError, match=r"cannot be exported to ONNX.*\n  at .*test_control_flow.py"):
        tl.export_onnx(path, model, tensors(1)(2))
