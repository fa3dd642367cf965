"""A compiled function returns what the function would, and has the same effects."""

import collections
import gc
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_lite as tl
from tests.compiler import stress
from tinygrad_lite import losses, nn, optim
from tinygrad_lite.compiler import pipeline
from tinygrad_lite.compiler.codegen import native
from tinygrad_lite.jit import function as compiling
from tinygrad_lite.jit import trace
from tinygrad_lite.state import Cell, read, write

in_both_modes = pytest.mark.parametrize("prepare", [lambda function: function, tl.jit], ids=["eager", "compiled"])


def make_step(model, optimizer, loss=losses.mse):
    def step(x, y):
        optimizer.zero_grad()
        value = loss(model(x), y)
        value.backward()
        optimizer.step()
        return value

    return step


def test_a_step_has_the_effects_of_the_eager_step():
    x, y = np.random.default_rng(0).normal(size=(2, 20, 12, 4))
    outcomes = []
    for wrapper in (lambda step: step, tl.jit):
        tl.seed(1)
        model = nn.Sequential(nn.Dense(4, 9, "tanh"), nn.BatchNorm(9), nn.Dropout(0.3), nn.Dense(9, 4)).astype(float)
        optimizer = optim.Adam(model.parameters(), clip_norm=1.0)
        step = wrapper(make_step(model, optimizer))
        values = [step(*batch).item() for batch in zip(x, y, strict=True)]
        gradients = [parameter.grad.numpy() for parameter in model.parameters()]
        state = [*model.state_dict().values(), *optimizer.state_dict().values()]
        outcomes.append([values, *gradients, *state, tl.random.random(3).numpy()])
    for eager, compiled in zip(*outcomes, strict=True):
        np.testing.assert_allclose(compiled, eager, rtol=1e-10, atol=1e-13)


@in_both_modes
def test_a_new_rate_takes_effect_without_recompiling(prepare, monkeypatch):
    weight = nn.Parameter(1.0)
    optimizer = optim.SGD([weight], lr=0.1)

    @prepare
    def step():
        optimizer.zero_grad()
        (1 * weight).backward()
        optimizer.step()

    for _ in range(3):
        step()
    monkeypatch.setattr(native, "compile_kernels", None)
    optimizer.lr = 0.01
    for _ in range(2):
        step()
    assert weight.item() == pytest.approx(0.68)


@in_both_modes
def test_gradients_that_are_never_cleared_add_up(prepare):
    weight = nn.Parameter([1.0, 2.0])
    accumulate = prepare(lambda x: (weight * x).sum().backward())
    accumulate(3.0)
    first = weight.grad
    accumulate(4.0)
    accumulate(5.0)
    assert (first.tolist(), weight.grad.tolist()) == ([3, 3], [12, 12])
    weight.grad = None
    accumulate(1.0)
    assert weight.grad.tolist() == [1, 1]


def test_a_long_chain_needs_no_recursion():
    x, limit = nn.Parameter(0.0), sys.getrecursionlimit()
    total = tl.jit(lambda: (total := sum([1] * 50_000, x), total.backward())[0])()
    assert (total.item(), x.grad.item(), sys.getrecursionlimit()) == (50_000, 1, limit)


def test_a_weight_does_not_follow_its_source_array():
    source = np.array([3.0])
    weight = nn.Parameter(source)
    differentiate = tl.jit(lambda: (weight * weight).backward())
    differentiate()
    source[:], weight.grad = 5, None
    differentiate()
    assert weight.grad.item() == 6


def test_machine_code_is_freed_with_its_last_version(monkeypatch):
    stress.tune(monkeypatch, cached_programs=1)
    monkeypatch.setattr(pipeline, "_programs", collections.OrderedDict())
    monkeypatch.setattr(native, "_functions", weakref.WeakValueDictionary())
    monkeypatch.setattr(compiling, "KEPT_CALLS", 2)
    double, libraries = tl.jit(lambda x: 2 * x), weakref.WeakSet()
    for size in range(2, 9):
        double(np.ones(size))
        libraries.update(kernel.library for kernel in native._functions.values())
    gc.collect()
    assert len(libraries) == 2


def test_dropout_draws_new_masks_and_repeats_them_after_reseeding():
    layer, x = nn.Dropout(), np.ones(64, np.float32)
    compiled, runs = tl.jit(layer), []
    for function in (compiled, compiled, layer):
        tl.seed(3)
        runs.append([tuple(function(x).tolist()) for _ in range(5)])
    assert len(set(runs[0])) == 5
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize("size", [3, 100_000])
def test_results_belong_to_the_caller(size):
    double = tl.jit(lambda x: (2 * x, x))
    inputs = [np.full(size, float(number)) for number in range(5)]
    results = [double(x) for x in inputs]
    for x in inputs:
        x[...] = -1
    assert [(a[-1], b[-1]) for a, b in results] == [(2 * number, number) for number in range(5)]


def test_values_read_before_a_compiled_step_stay_as_they_were():
    weight = nn.Parameter([3.0])
    grow = tl.jit(lambda: [weight.assign(weight + 1)][:0])
    grow()
    square, view, detached = weight * weight, weight[:1], weight.detach()
    grow()
    grow()
    square.backward()
    assert (weight.item(), view.item(), detached.item(), weight.grad.item()) == (6, 4, 4, 8)


def test_two_compiled_functions_and_eager_code_share_state():
    weight = nn.Parameter(np.asfortranarray(np.zeros((2, 3))))
    grow, total = tl.jit(lambda: weight.assign(weight + 1)), tl.jit(lambda: weight.sum())
    seen = []
    for _ in range(3):
        grow()
        seen.append(total().item())
        grow()
        seen.append(total().item())
        weight.assign(weight.numpy() * 2)
    assert seen == [6, 12, 30, 36, 78, 84]


def test_state_can_be_swapped_and_transposed_in_place():
    a, b = tl.Tensor(np.arange(400.0).reshape(20, 20)), tl.Tensor(np.zeros((20, 20)))

    @tl.jit
    def shuffle():
        old = a.detach()
        a.assign(b)
        b.assign(old.T + old[::-1])

    start = a.numpy()
    shuffle()
    shuffle()
    np.testing.assert_array_equal(a.numpy(), start.T + start[::-1])
    assert not b.numpy().any()


def test_each_kind_of_result_keeps_its_kind():
    pair = collections.namedtuple("pair", "first second")

    def function(array, tensor, number, name):
        return {"pair": pair(array * 2, tensor * number), "sum": array.sum(), "number": number / 2, name: [None, 3]}

    arguments = np.ones(2, np.float32), tl.Tensor([1.0]), 0.3
    found, expected = tl.jit(function)(*arguments, name="x"), function(*arguments, name="x")
    assert repr(found) == repr(expected)


def test_floats_are_inputs_and_other_arguments_select_a_version(monkeypatch):
    scale = tl.jit(lambda x, factor, power: tl.Tensor(factor) * x**power)
    x = np.array([2, 3], np.float32)
    assert scale(x, 0.5, 2).tolist() == [2, 4.5]
    assert scale(x, 0.5, 3).tolist() == [4, 13.5]
    monkeypatch.setattr(trace, "checked_trace", None)
    assert repr(scale(x, 2.0, 2)) == "Tensor([ 8., 18.])"


def test_a_model_takes_lists_and_any_layout():
    model = nn.MLP([2, 3, 1])
    compiled, x = tl.jit(model), np.arange(8.0).reshape(2, 4).T
    for data in (x, x.tolist(), x[::-1], x.astype(">f4"), x.astype(np.float16), x.astype(np.uint8), tl.Tensor(x)):
        np.testing.assert_allclose(compiled(data).numpy(), model(data).numpy(), rtol=1e-5)


def test_tensor_arguments_get_gradients_and_can_be_assigned_to():
    differentiate, increment = tl.jit(lambda x: (x * x).sum().backward()), tl.jit(lambda x: x.assign(x + 1))
    for value in (2.0, 3.0):
        x, plain = tl.Tensor([value], requires_grad=True), tl.Tensor([value])
        differentiate(x)
        increment(plain)
        assert (x.grad.item(), plain.item()) == (2 * value, value + 1)


def test_an_argument_that_is_also_state_sees_the_change():
    state = tl.Tensor([1.0])

    @tl.jit
    def function(x):
        state.assign(state + 1)
        return x * 1

    assert [function(x).item() for x in (tl.Tensor([7.0]), state, tl.Tensor([7.0]))] == [7, 3, 7]


def test_probabilities_keep_their_logits_across_the_boundary():
    logits = tl.Tensor([[20.0, 0.0, 0.0]])
    assert losses.cross_entropy(tl.jit(tl.softmax)(logits), [0]).item() < 1e-6
    assert tl.jit(losses.cross_entropy)(tl.softmax(logits), np.array([0])).item() < 1e-6


def test_no_gradient_is_lost_through_a_result():
    model, other = nn.Dense(2, 1), nn.Parameter(1.0)
    result = tl.jit(model)(np.ones(2))
    assert not result.requires_grad
    for loss in (result, result.sum() * 2, result * other):
        with pytest.raises(RuntimeError, match=r"tl\.jit carry no graph"):
            loss.backward()
    (result.detach() * other).backward()
    assert other.grad.item() == result.item()


def test_compiled_functions_nest_and_differentiate():
    square = tl.jit(lambda x: x * x)
    assert tl.jit(lambda x: square(x) + 1)(3.0) == 10
    assert tl.grad(square)(3.0) == 6


def test_a_method_is_compiled_for_each_instance():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @tl.jit
        def apply(self, x):
            return self.factor * x

    assert [Scaler(factor).apply(1.0) for factor in (2, 3)] == [2, 3]


def test_a_compiled_model_pickles():
    compiled = tl.jit(nn.Dense(2, 1))
    assert pickle.loads(pickle.dumps(compiled))(np.ones(2)).item() == compiled(np.ones(2)).item()


@pytest.mark.parametrize("label", [4, -1])
def test_a_refused_step_changes_nothing(label):
    model = nn.Sequential(nn.Dense(3, 4), nn.BatchNorm(4))
    optimizer = optim.Adam(model.parameters())
    step, x = tl.jit(make_step(model, optimizer, losses.cross_entropy)), np.eye(3)
    step(x, np.array([0, 1, 3]))
    before = model.state_dict() | optimizer.state_dict()
    with pytest.raises(ValueError, match=f"Label {label} .* 0 to 3"):
        step(x, np.array([0, label, 3]))
    np.testing.assert_equal(model.state_dict() | optimizer.state_dict(), before)


def test_indices_are_checked_even_if_the_result_is_unused():
    table = tl.Tensor([1.0, 2.0, 3.0])
    pick, ignore = tl.jit(lambda index: table[index]), tl.jit(lambda index: [table[index]][:0])
    assert pick(np.array([-3, 2])).tolist() == [1, 3]
    for function, index in ((pick, 3), (pick, -4), (pick, 2**40), (ignore, 3)):
        with pytest.raises(IndexError, match=f"index {index} is out of bounds"):
            function(np.array([0, index]))


def test_two_threads_call_one_function():
    model = nn.MLP([40, 50, 3])
    compiled, inputs = tl.jit(model), list(np.random.default_rng(0).normal(size=(200, 30, 40)))
    with ThreadPoolExecutor(2) as pool:
        results = [result.numpy() for result in pool.map(compiled, inputs)]
    np.testing.assert_array_equal(results, [compiled(x).numpy() for x in inputs])


@pytest.mark.filterwarnings("ignore:tl.jit is tracing at every call")
def test_one_thread_traces_while_another_computes():
    weight, turn = nn.Parameter([2.0]), threading.Barrier(2, timeout=60)

    def traced(x):
        doubled = weight * x
        turn.wait()
        turn.wait()
        return doubled

    with ThreadPoolExecutor(1) as pool:
        compiled = pool.submit(tl.jit(traced), 3.0)
        turn.wait()
        (weight * weight).sum().backward()
        turn.wait()
    assert (compiled.result().item(), weight.grad.item()) == (6, 4)


def test_state_may_change_its_dtype_and_shape():
    cell = Cell(np.ones(3, np.float32))
    grow = tl.jit(lambda: write(cell, np.tile(read(cell).astype(np.float64) + 1, 2)))
    grow(), grow()
    np.testing.assert_array_equal(read(cell), np.full(12, 3.0), strict=True)


def test_an_element_picked_at_run_time_is_not_mistaken_for_the_first():
    assert tl.jit(lambda x, k: x[0] + x[k])(np.array([1.0, 2.0, 4.0]), np.array(2)) == 5


@pytest.mark.parametrize("kind", [np.int64, np.int32, np.uint8, np.array])
def test_a_numpy_integer_is_a_run_time_value(kind, traces):
    pick = tl.jit(lambda x, index: (x[index], index + 1))
    for index in map(kind, range(5)):
        picked, following = pick(np.arange(5.0), index)
        assert (picked, following, following.dtype) == (index, index + 1, index.dtype)
    assert len(traces) == 1


def test_a_numpy_integer_that_is_needed_as_a_size_selects_a_version():
    head = tl.jit(lambda x, n: x[:n] * n)
    assert [head(np.ones(5), n).tolist() for n in np.array([2, 3, 2])] == [[2, 2], [3, 3, 3], [2, 2]]
