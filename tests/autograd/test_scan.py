import numpy as np
import pytest

import tinygrad_lite as tl
from tinygrad_lite import losses, nn, optim, trees
from tinygrad_lite.compiler.ir import target
from tinygrad_lite.testing import gradcheck

RNG = np.random.default_rng(0)
W, H, XS = RNG.normal(size=(4, 4)) / 2, RNG.normal(size=(3, 4)), RNG.normal(size=(6, 3, 4))


def recurrence(w, h, xs, reverse=False):
    def step(h, x):
        h = np.tanh(h @ w.T + x * w[0])
        return h, {"state": h, "size": (h * h).sum(), "nothing": None}

    last, ys = tl.scan(step, h, xs, reverse=reverse)
    return last.sum() + (ys["state"] * XS).sum() + ys["size"][2]


def swapping(w, h, xs):
    (a, b), ys = tl.scan(lambda pair, x: ((pair[1], np.sin(pair[0]) * x), pair[0].T), (h, h @ w), xs)
    return (a * b).sum() + ys.max()


def from_a_number(w, h, xs):
    total, ys = tl.scan(lambda total, x: (0.5 * total + x @ w, np.cumsum(x, 0)), 0.1, xs, reverse=True)
    return (total * h).sum() + (ys * XS).sum()


def counting(w, h, xs):
    def step(carry, _):
        count, time, h = carry
        return (count + 1, time + 0.1, np.cos(h * time) + xs[count] @ w), w

    (count, time, h), ys = tl.scan(step, (0, 0.3, h), length=5)
    return h.sum() * count * time + ys.sum()


def nested(w, h, xs):
    def outer(h, x):
        inner, _ = tl.scan(lambda row, other: (np.tanh(row @ w + other), None), h[0], x)
        return h * 0.5 + inner, inner

    return tl.scan(outer, h, xs)[1].std()


def with_a_gradient_inside(w, h, xs):
    force = tl.grad(lambda position: np.cos(position @ w).sum())
    return tl.scan(lambda position, x: (position + 0.1 * force(position) + x, None), h, xs)[0].var()


def with_a_python_counter(w, h, xs):
    seen = []

    def step(h, x):
        seen.append(None)
        return np.tanh(h @ w + x * (len(seen) == 5)), None

    return tl.scan(step, h, xs)[0].sum()


def backward(w, h, xs):
    return recurrence(w, h, xs, reverse=True)


PROGRAMS = [recurrence, backward, swapping, from_a_number, counting, nested, with_a_gradient_inside]


def assert_same(found, expected):
    for one, other in zip(trees.flatten(found)[0], trees.flatten(expected)[0], strict=True):
        with tl.no_grad():
            np.testing.assert_allclose(np.asarray(one), np.asarray(other), rtol=1e-9, atol=1e-12, strict=True)


def test_it_is_the_python_loop():
    h, states = H, []
    for x in XS[::-1]:
        h = np.tanh(h @ W + x)
        states.insert(0, h)
    assert_same(tl.scan(lambda h, x: (np.tanh(h @ W + x),) * 2, H, XS, reverse=True), (h, np.stack(states)))


@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients(program):
    gradcheck(program, W, H, XS)


@pytest.mark.parametrize("program", [*PROGRAMS, with_a_python_counter])
def test_compiled_equals_eager_to_second_order(program):
    def first(*inputs):
        return tl.value_and_grad(program, (0, 1, 2))(*inputs)

    def second(*inputs):
        return tl.grad(lambda *x: sum((g * g).sum() for g in first(*x)[1]), (0, 1, 2))(*inputs)

    for function in (first, second):
        assert_same(tl.jit(function)(W, H, XS), function(W, H, XS))


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_stays_a_loop(program):
    assert "repeat" in tl.jit(tl.grad(program)).plan(W, H, XS)


def test_the_code_does_not_grow_with_the_length(monkeypatch):
    one_core = target.host()._replace(cores=1)  # How work is dealt out to threads does depend on its size.
    monkeypatch.setattr(target, "host", lambda: one_core)
    model = nn.LSTM(3, 5, num_layers=2, bidirectional=True)

    def step(x):
        model.zero_grad()
        model(x)[0].sum().backward()

    short, long = (tl.jit(step).plan(np.ones((2, length, 3))).count("\n") for length in (300, 1000))
    assert long == short < 400


def test_state_and_randomness_are_carried_through_a_compiled_loop():
    def train(wrap):
        tl.seed(0)
        model = nn.Sequential(nn.Dense(4, 8), nn.BatchNorm(8), nn.Dropout(0.3), nn.Dense(8, 4)).astype(np.float64)
        optimizer = optim.Adam(model.parameters(), lr=0.01)

        def step(_, x):
            optimizer.zero_grad()
            loss = losses.mse(model(x), x)
            loss.backward()
            optimizer.step()
            return None, loss.detach()

        epoch = wrap(lambda xs: tl.scan(step, None, xs)[1])
        return epoch(XS), epoch(XS), model[0].weight, model[1].running_var, model[3].bias.grad, tl.random.random()

    assert_same(train(tl.jit), train(lambda function: function))


@pytest.mark.parametrize("wrap", [tl.jit, lambda function: function])
def test_what_feeds_only_an_unused_carry_gets_no_gradient(wrap):
    used, unused = nn.Parameter(2.0), nn.Parameter(3.0)
    wrap(lambda: tl.scan(lambda c, _: ((c[0] * used, c[1] * unused), None), (used, used), length=4)[0][0].backward())()
    assert (used.grad.item(), unused.grad) == (80, None)


def test_an_error_late_in_a_loop_leaves_the_function_usable():
    table = tl.Tensor([1.0, 2.0, 4.0])
    total = tl.jit(lambda picks: tl.scan(lambda total, pick: (total + table[pick], None), table[0], picks)[0])
    with pytest.raises(IndexError, match="index 7"):
        total(np.array([0, 1, 7, 2]))
    assert total(np.array([0, 1, 2, 2])).item() == 12


def test_a_long_sum_over_the_steps_does_not_drift():
    slope = tl.jit(tl.grad(lambda w, xs: tl.scan(lambda _, x: (None, w * x), None, xs)[1].sum()))
    assert slope(np.ones(2, np.float32), np.full((200_000, 2), 0.1, np.float32)) == pytest.approx(20_000, rel=1e-6)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((lambda c, x: c, 0.0, XS), TypeError, "pair"),
        ((lambda c, x: ((c, c), x), 0.0, XS), TypeError, "nested as init"),
        ((lambda c, x: (c, x), 0.0, (XS, H)), tl.ShapeError, r"\(6, 3, 4\), \(3, 4\)"),
        ((lambda c, x: (c, x), 0.0), tl.ShapeError, "length is None"),
        ((lambda c, x: (c, x), 0.0, None, -1), tl.ShapeError, "length is -1"),
    ],
)
def test_misuse(arguments, error, words):
    with pytest.raises(error, match=words):
        tl.scan(*arguments)


def test_a_long_python_loop_gets_one_warning_that_names_scan():
    @tl.jit
    def total(xs):
        result = 0
        for n in range(1500):
            result = result + xs[n] * n
        return result

    with pytest.warns(RuntimeWarning, match=r"(?s)tl\.scan.*xs\[n\] \* n") as caught:
        assert [total(np.ones(size, np.int64)) for size in (1500, 1501)] == [sum(range(1500))] * 2
    assert len(caught) == 1
