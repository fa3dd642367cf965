import dataclasses
import re
import signal
import threading

import numpy as np
import pytest

import tinygrad_lite as tl
from tinygrad_lite import losses, nn, optim, trees
from tinygrad_lite.testing import gradcheck

RNG = np.random.default_rng(0)
W, H, XS = RNG.normal(size=(4, 4)) / 2, RNG.normal(size=(3, 4)), RNG.normal(size=(6, 3, 4))
BOTH_WAYS = pytest.mark.parametrize("wrap", [tl.jit, lambda function: function], ids=["compiled", "eager"])


def assert_same(found, expected):
    (found, structure), (expected, wanted) = trees.flatten(found), trees.flatten(expected)
    assert structure == wanted
    for one, other in zip(found, expected, strict=True):
        assert (one is None) == (other is None)
        if one is not None:
            with tl.no_grad():
                np.testing.assert_allclose(np.asarray(one), np.asarray(other), rtol=1e-8, atol=1e-11, strict=True)


def repeat(count, body, carry):
    return tl.while_loop(lambda state: state[0] < count, lambda state: (state[0] + 1, body(state[1])), (0, carry))[1]


def branch(w, h, xs):
    out = tl.cond(h.sum() > 0, lambda h: {"y": np.tanh(h @ w)}, lambda h: {"y": np.sin(h) * xs[0]}, h)
    return (out["y"] ** 2).sum()


def identity_branch(w, h, xs):
    first = tl.cond(h.sum() > 0, lambda h: h, lambda h: np.sin(h @ w), h)
    return (tl.cond(h.sum() > 0, lambda: np.cos(first) * xs[1], lambda: first) ** 3).sum()


def branch_to_a_number(w, h, xs):
    return tl.cond(h.sum() > 0, lambda: 0.5, lambda: np.sin(h @ w.T).sum()) * (xs**2).mean()


def branch_in_branch(w, h, xs):
    def inner(h):
        return tl.cond(h[0, 0] * h.sum() > 0, lambda: np.exp(h @ w), lambda: h * h * xs[2])

    return tl.cond(h.sum() > 0, inner, lambda h: inner(np.sin(h)), h).var()


def until_small(w, h, xs):
    return tl.while_loop(lambda h: (h * h).sum() > 0.5, lambda h: 0.5 * np.tanh(h @ w.T + xs[0] * h), h).sum()


def no_iterations(w, h, xs):
    return (tl.while_loop(lambda h: h.sum() > 100, lambda h: np.log(h @ w), h) ** 2 * xs).sum()


def carry_that_the_body_discards(w, h, xs):
    return (repeat((h.sum() > 0) * 2, lambda _: np.ones((3, 4)), h @ w) ** 2 * xs).sum()


def indexed_by_the_counter(w, h, xs):
    def body(state):
        return {"n": state["n"] + 1, "total": state["total"] + np.sin(xs[state["n"]] @ np.exp(w)).sum() * h[0, 0]}

    return tl.while_loop(lambda state: state["n"] < 3 + (h.sum() > 0), body, {"n": 0, "total": 0.0})["total"] ** 2


def branch_in_scan(w, h, xs):
    def step(h, x):
        h = tl.cond(x.sum() > 0, lambda: np.tanh(h @ w + x), lambda: h * np.cos(x))
        return h, h.sum()

    last, sums = tl.scan(step, h, xs, reverse=True)
    return last.sum() * sums[2]


def branch_in_while(w, h, xs):
    return repeat(4, lambda h: tl.cond(h.sum() > 0, lambda: np.sin(h @ w) - 0.3, lambda: h * xs[3] + 1), h).var()


def while_in_branch(w, h, xs):
    return tl.cond(h.sum() > 0, until_small, lambda w, h, xs: (h @ w * xs).var(), w, h, xs)


def while_in_scan(w, h, xs):
    def step(h, x):
        h = repeat((x[0] > 0).sum(), lambda h: np.tanh(h @ w + x), h)
        return h, h

    return tl.scan(step, h, xs)[1].var()


def scan_in_while(w, h, xs):
    return repeat(3, lambda h: tl.scan(lambda h, x: (np.tanh(h @ w + x), h), h, xs)[1].mean(0), h).var()


def while_in_while(w, h, xs):
    return repeat(3, lambda g: repeat((g[0] > 0).sum(), lambda h: np.sin(h @ w + g * xs[0]), g) + 0.1, h).var()


def three_scans_deep(w, h, xs):
    def rows(total, x):
        def cells(total, row):
            return tl.scan(lambda total, cell: (np.sin(total + cell * x[0] @ w), total), total, row, reverse=True)

        total, history = tl.scan(cells, total, x)
        return total, history.sum(1)

    return tl.scan(rows, h[0], xs)[1].var()


def gradient_inside(w, h, xs):
    force = tl.grad(lambda position: until_small(w, position, xs))
    return repeat(2, lambda position: position + 0.3 * force(position), h).var()


def updates_its_carry(w, h, xs):
    def body(state):
        n, out = state
        return n + 1, tl.cond(xs[n].sum() > 0, lambda: out.at[n].set(np.sin(out[n - 1] @ w + h)), lambda: out)

    return (tl.while_loop(lambda state: state[0] < 5, body, (0, xs))[1] ** 2).sum()


PROGRAMS = [
    *(branch, identity_branch, branch_to_a_number, branch_in_branch, until_small, no_iterations),
    *(indexed_by_the_counter, branch_in_scan, branch_in_while, while_in_branch, while_in_scan, scan_in_while),
    *(while_in_while, three_scans_deep, gradient_inside, updates_its_carry, carry_that_the_body_discards),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients(program):
    gradcheck(program, W, H, XS)


def derivative(function):
    return lambda *inputs: sum(np.sin(g).sum() for g in tl.grad(function, (0, 1, 2))(*inputs))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("program", PROGRAMS)
def test_compiled_equals_eager_on_both_sides_of_each_branch(program, order, traces):
    function = tl.value_and_grad(program if order == 1 else derivative(program), (0, 1, 2))
    compiled = tl.jit(function)
    for sign in (1, -1):
        assert_same(compiled(W, sign * H, sign * XS), function(W, sign * H, sign * XS))
    assert len(traces) == 1


def newton_root(a):
    return tl.while_loop(lambda x: abs(x * x - a) > 1e-13 * a, lambda x: (x + a / x) / 2, a)


def test_derivatives_of_any_order_and_forward_mode():
    function = newton_root
    for expected in (2, 1 / 4, -1 / 32, 3 / 256):
        assert float(tl.jit(function)(np.float64(4))) == pytest.approx(expected)
        function = tl.grad(function)
    assert tl.jit(lambda a: tl.jvp(newton_root, (a,), (1.0,))[1])(np.float64(4)) == pytest.approx(1 / 4)
    hessian = tl.hessian(lambda x: newton_root(x[0] * x[1]))
    assert_same(tl.jit(hessian)(np.array([2.0, 3.0])), hessian(np.array([2.0, 3.0])))


def test_the_tape_grows_and_state_changes_once(traces):
    calls, rate = tl.Tensor(0), nn.Parameter(np.float64(1e-5))

    @tl.jit
    def slope(count):
        calls.assign(calls + 1)
        return tl.grad(lambda x: repeat(count, lambda y: y * (1 + x), x * 0 + 1))(rate.detach())

    for number, count in enumerate([3, 0, 100_000, 150_000, 7], 1):
        assert slope(np.array(count)).item() == pytest.approx(count * (1 + 1e-5) ** (count - 1))
        assert calls.item() == number
    assert len(traces) == 2


def test_a_nested_tape_grows_too():
    def total(x, counts):
        return tl.scan(lambda y, count: (repeat(count, lambda y: np.sin(y) + x, y), None), x, counts)[0]

    second, counts = tl.grad(tl.grad(total)), np.array([2, 40, 0, 300])
    assert_same(tl.jit(second)(np.float64(0.01), counts), second(np.float64(0.01), counts))
    assert "while" in tl.jit(second).plan(np.float64(0.01), counts)


def test_the_first_tape_allows_for_the_loops_within():
    def total(x, count):
        return repeat(count, lambda y: tl.scan(lambda y, _: (np.sin(y) + x, None), y, length=500)[0], x).sum()

    planned = list(tl.jit(tl.grad(total)).stages(np.ones(256), np.array(2)).values())[-2]
    assert int(re.search(r"arena of (\d+) bytes", planned)[1]) < 2**27


@BOTH_WAYS
def test_a_branch_may_set_the_learning_rate(wrap):
    optimizer = optim.SGD([nn.Parameter(W)], lr=0.5)

    @wrap
    def scale(factor):
        tl.cond(factor != 0, lambda: setattr(optimizer, "lr", optimizer.lr * factor), lambda: None)

    scale(0.5)
    scale(0.0)
    with pytest.raises(ValueError, match=r"lr must be .* not -0\.25"):
        scale(-1.0)
    assert optimizer.lr == 0.25


@BOTH_WAYS
def test_carries_rows_and_results_keep_their_values_when_state_is_assigned(wrap):
    state = tl.Tensor(np.array([1.0, 2.0]))

    def doubling(result):
        state.assign(state * 2)
        return result

    @wrap
    def step(count):
        chosen = tl.cond(count > 0, lambda: state, lambda: -state)
        carried = repeat(count, lambda carry: doubling(carry) + 1, state)
        return chosen, carried, tl.scan(lambda _, row: (None, (doubling(row), state)), None, state)[1]

    chosen, carried, (rows, states) = step(np.array(1))
    assert (chosen.tolist(), carried.tolist()) == ([1, 2], [2, 3])
    assert (rows.tolist(), states.tolist()) == ([2, 4], [[4, 8], [8, 16]])


def test_retaining_the_gradient_of_a_parameter_that_was_passed_through():
    w = nn.Parameter(np.ones(2))
    result = tl.cond(True, lambda: w, lambda: -w)
    result.retain_grad()
    result.sum().backward()
    assert w.grad.tolist() == result.grad.tolist() == [1, 1]


def test_a_dataclass_is_refused_as_a_carry():
    with pytest.raises(TypeError, match=r"not in a State\. Make it a NamedTuple"):
        repeat(1, lambda state: state, dataclasses.make_dataclass("State", ["x"])(1.0))


def test_the_plan_does_not_depend_on_trip_counts():
    def plan(outer, inner):
        def function(x):
            return tl.scan(
                lambda x, _: (repeat(inner, np.sin, tl.scan(step, x, length=inner)[0]), None), x, length=outer
            )[0]

        def step(x, _):
            return np.cos(x), None

        return tl.jit(tl.grad(function)).plan(np.float64(1)).count("\n")

    assert plan(3, 4) == plan(100, 200) < 60


@BOTH_WAYS
def test_the_other_branch_leaves_no_trace(wrap):
    table, calls = tl.Tensor([1.0, 2.0]), tl.Tensor(0)

    def dangerous(x, index):
        calls.assign(calls + 1)
        return np.sqrt(x) * table[index] * np.linalg.cholesky(x * np.eye(2))[0, 0] / tl.random.random()

    function = wrap(tl.value_and_grad(lambda x, index: tl.cond(x > 0, dangerous, lambda x, _: 3 * x, x, index)))
    tl.seed(0)
    assert_same(function(np.float64(-2), np.array(7)), (np.float64(-6), np.float64(3)))
    after = tl.random.random()
    tl.seed(0)
    assert (calls.item(), after.item()) == (0, tl.random.random().item())
    with pytest.raises(IndexError, match="index 7"):
        function(np.float64(2), np.array(7))


@BOTH_WAYS
def test_a_constant_index_is_checked_only_in_the_branch_that_runs(wrap):
    slope = wrap(tl.grad(lambda x: tl.cond(x[0] > 0, lambda: x[5], lambda: x[1] ** 2)))
    assert_same(slope(np.array([-1.0, 3.0])), np.array([0.0, 6.0]))
    with pytest.raises(IndexError, match="index 5"):
        slope(np.array([1.0, 3.0]))


@BOTH_WAYS
def test_a_body_may_change_the_dict_that_it_is_given_and_order_its_keys_freely(wrap):
    def double(pair):
        pair["a"] = 2 * pair["a"]
        return pair

    def function(x):
        pair = tl.cond(x > 0, double, lambda pair: {"b": pair["a"], "a": pair["b"]}, {"a": x, "b": 5.0})
        pair = repeat(1, lambda pair: {"b": pair["b"] + 1, "a": pair["a"]}, pair)
        return tl.scan(lambda pair, _: ({"b": pair["b"], "a": pair["a"] + 1}, None), pair, length=2)[0]

    assert list(map(wrap(function), (1.0, -1.0))) == [{"a": 4, "b": 6}, {"a": 7, "b": 0}]


def test_nan_that_only_the_other_branch_uses_reaches_no_gradient():
    def loss(w, x):
        h = x @ w
        return tl.cond(np.isfinite(h).all(), lambda: (h @ w).sum(), lambda: 0.0) + (w * w).sum()

    assert_same(tl.jit(tl.grad(loss))(W, H * np.nan), 2 * W)


def trained(wrap, make_step):
    tl.seed(0)
    layers = [nn.Sequential(nn.BatchNorm(4), nn.Dense(4, 4), nn.Dropout(0.2)).astype(np.float64) for _ in range(2)]
    model = nn.Sequential(*layers)
    optimizer = optim.AdamW(model.parameters(), lr=0.01, clip_norm=1.0)
    step, history = wrap(make_step(*layers, optimizer)), []
    for number, x in enumerate(XS):
        history.append((step(x, np.array(number)), [each.grad for each in model.parameters()]))
    return history, model.state_dict(), optimizer.state_dict(), tl.random.random()


def experts(first, second, optimizer):
    def step(x, number):
        optimizer.zero_grad()
        loss = losses.mse(tl.cond(number % 3 == 0, first, second, x), x)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def varying_depth(first, second, optimizer):
    def step(x, number):
        optimizer.zero_grad(set_to_none=False)
        losses.mse(repeat(number % 3, second, first(x)), x).backward()
        optimizer.step()

    return step


def experts_in_a_scan(first, second, optimizer):
    def step(x, number):
        def layer(h, depth):
            return tl.cond(depth > number, first, second, h), None

        losses.mse(tl.scan(layer, x, np.arange(3))[0], x).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def accumulation(first, second, optimizer):
    def update():
        optimizer.step()
        optimizer.zero_grad()

    def step(x, number):
        losses.mse(second(first(x)), x).backward()
        tl.cond(number % 2 == 1, update, lambda: None)

    return step


def backward_in_either_branch(first, second, optimizer):
    def step(x, number):
        optimizer.zero_grad()
        h = first(x)
        tl.cond(number < 2, lambda: losses.mse(h, x).backward(), lambda: losses.mse(second(h), x).backward())
        optimizer.step()

    return step


def training_in_a_while_loop(first, second, optimizer):
    def step(x, number):
        return repeat(number % 3, lambda _: experts(first, second, optimizer)(x, number // 2), 0.0) * np.ones(())

    return step


@pytest.mark.parametrize(
    "make_step",
    [experts, varying_depth, experts_in_a_scan, accumulation, backward_in_either_branch, training_in_a_while_loop],
)
def test_training_is_as_in_eager_code_where_a_parameter_may_get_no_gradient(make_step):
    assert_same(trained(tl.jit, make_step), trained(lambda function: function, make_step))


@BOTH_WAYS
@pytest.mark.parametrize("length", [6, 7])
def test_the_start_of_a_scan_that_the_loss_does_not_reach_gets_no_gradient(wrap, length):
    first, second, discarded = (nn.Parameter(np.ones(2)) for _ in range(3))

    def step():
        last, _ = tl.scan(lambda c, _: ((c[1], c[0], 2 * c[0]), None), (first, second, discarded), length=length)
        (last[0] + last[2].detach()).sum().backward()

    wrap(step)()
    assert [each.grad is None for each in (first, second, discarded)] == [length == 7, length == 6, True]


class Adaptive(nn.Module):
    def __init__(self):
        self.first, self.rare = nn.Dense(4, 4), nn.Dense(4, 4)

    def forward(self, x):
        h = tl.cond(x.sum() > 1, self.rare, lambda x: x, x)
        return tl.scan(lambda h, count: (repeat(count, lambda h: np.tanh(self.first(h)), h), None), h, (x[0] > 0) * 20)[
            0
        ]


def test_fit_compiles_a_model_with_control_flow():
    def weights(compile):
        tl.seed(0)
        model, x = Adaptive().astype(np.float64), XS.reshape(-1, 4)
        optimizer = optim.Adam(model.parameters(), lr=0.01)
        tl.fit(
            model, x, x, loss=losses.mse, optimizer=optimizer, epochs=3, batch_size=3, compile=compile, verbose=False
        )
        return model.state_dict()

    assert_same(weights(True), weights(False))


@BOTH_WAYS
def test_probabilities_keep_their_logits_through_a_branch(wrap):
    logits, labels = tl.Tensor([[200.0, 0.0]]), np.array([1])
    loss = wrap(lambda p: losses.cross_entropy(tl.cond(p, tl.softmax, lambda z: tl.softmax(z / 2), logits), labels))
    assert (loss(np.array(True)).item(), loss(np.array(False)).item()) == (200, 100)


@BOTH_WAYS
def test_a_python_number_takes_the_dtype_that_it_meets(wrap):
    x = tl.Tensor([1.0, 2.0])
    total, exact = wrap(lambda x: repeat(3, lambda pair: (pair[0] + x.sum(), pair[1] + 0.1), (0, 0.0)))(x)
    assert (total.item(), total.dtype, exact) == (9, np.float32, 0.1 + 0.1 + 0.1)


@BOTH_WAYS
def test_a_scan_may_have_no_steps(wrap):
    calls, table = tl.Tensor(0), tl.Tensor([1.0])

    def step(h, x):
        calls.assign(calls + 1)
        return h @ W, {"y": tl.while_loop(lambda y: y[0, 0] < 1e9, lambda y: y, x.T) * table[calls - 1], "none": None}

    last, ys = wrap(lambda h, xs: tl.scan(step, h, xs))(H, XS[:0])
    assert_same((last, ys), (H, {"y": np.zeros((0, 4, 3)), "none": None}))
    assert calls.item() == 0


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_ends_an_endless_loop_and_changes_nothing():
    calls = tl.Tensor(0)

    @tl.jit
    def halve(x):
        calls.assign(calls + 1)
        return tl.while_loop(lambda x: x > 1, lambda x: x / 2, x)

    assert halve(np.float64(8)).item() == 1
    threading.Timer(0.2, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        halve(np.float64(np.inf))
    assert (halve(np.float64(3)).item(), calls.item()) == (0.75, 2)


def appends(x):
    seen = []
    return tl.cond(x.sum() > 0, lambda: seen.append(1), lambda: None)


def leaks(x):
    def body():
        raise StopIteration(np.sin(x))

    try:
        tl.cond(x.sum() > 0, body, body)
    except StopIteration as stop:
        return stop.value


def backward_through_the_carry(x):
    return repeat(2, lambda y: (y.sum().backward(), y * 2)[1], tl.Tensor(x, requires_grad=True))


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, tl.TraceError, r"(?s)tl.cond\(p, f, g, x\).*tl.while_loop\(p, f, x\)"),
        (lambda x: tl.cond(x > 0, np.sin, np.cos, x), tl.ShapeError, r"single boolean, but has shape \(3, 4\)"),
        (lambda x: tl.cond(x.sum() > 0, x, -x), TypeError, "two functions"),
        (lambda x: tl.cond(x.sum() > 0, np.sum, np.sin, x), tl.TraceError, r"float64\[\] and float64\[3, 4\]"),
        (lambda x: tl.cond(x.sum() > 0, lambda: (x, x), lambda: x), tl.TraceError, "nested alike"),
        (lambda x: tl.while_loop(lambda x: None, np.sin, x), TypeError, "must be a boolean"),
        (lambda x: tl.while_loop(np.any, lambda x: (x, x), x), TypeError, "nested as init"),
        (lambda x: tl.while_loop(np.any, lambda x: x[1:], x), tl.TraceError, r"float64\[3, 4\] to float64\[2, 4\]"),
        (appends, tl.TraceError, "A branch of cond changes the Python value `seen`"),
        (leaks, tl.TraceError, "from within a loop or a branch"),
        (backward_through_the_carry, tl.TraceError, r"detach\(\) on the carry"),
    ],
)
def test_misuse(function, error, words):
    with pytest.raises(error, match=words):
        tl.jit(function)(H)
