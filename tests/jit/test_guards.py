"""Python state behind a trace: the result is right, or the error is clear."""

import collections
import dataclasses
import functools
import importlib
import itertools
import math
import operator
import os
import queue
import random
import sys
import threading
import time
import types
import weakref
from os import getenv

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.dummy import DummyRegressor
from sklearn.pipeline import make_pipeline

import tinygrad_lite as tl
from tinygrad_lite import nn
from tinygrad_lite.jit import function

FACTOR = 2


def scaled_by_global(x):
    return FACTOR * x


def test_a_closure_variable():
    k = 2
    compiled = tl.jit(lambda x: k * x)
    assert compiled(1.0) == 2
    k = 7
    assert compiled(1.0) == 7


def test_a_global_of_a_function_that_is_called(monkeypatch):
    compiled = tl.jit(lambda x: scaled_by_global(x))
    assert compiled(1.0) == 2
    monkeypatch.setitem(globals(), "FACTOR", 7)
    assert compiled(1.0) == 7


@dataclasses.dataclass(slots=True)
class Slotted:
    k: int = 2


class Settings:
    k = 2

    @property
    def derived(self):
        return self.k


class Decorator:
    def __init__(self):
        functools.update_wrapper(self, set_k)
        self.k = 2


class Scaled(nn.Parameter):
    k = 2


class Quantity:
    k = 2

    def __array__(self, dtype=None, copy=None):
        return np.zeros(1)


def make_class():
    """A class whose instances take a value from outside, which its `settings` can change."""
    settings = types.SimpleNamespace(value=2)

    class Made:
        def __init__(self):
            self.k = settings.value

    return types.SimpleNamespace(kind=Made, settings=settings)


def registered_class():
    made = make_class()
    return types.SimpleNamespace(kinds={"made": made.kind}, settings=made.settings)


def replace_constructor(holder):
    holder.kind.__init__ = set_k


def matched(holder):
    match holder:
        case object(k=value):
            return value


class Forwarding:
    def __init__(self):
        self.k = 2

    def __getattr__(self, name):
        return object.__getattribute__(self, name.lower())


class Number(float):
    k = 2


def fitted_pipeline():
    return make_pipeline(DummyRegressor()).fit([[0]], [2])


def reload(holder):
    holder.__code__ = (lambda: 7).__code__


def hide_first(holder):
    holder[0] = np.ma.masked


def set_k(holder):
    holder.k = 7


def set_first(holder):
    holder[0] = 7


HOLDERS = {
    "list": (lambda: [2], lambda holder: holder[0], set_first),
    "dict": (lambda: {0: 2}, lambda holder: holder[0], set_first),
    "nested": (lambda: ({"a": [2]},), lambda holder: holder[0]["a"][0], lambda holder: set_first(holder[0]["a"])),
    "length": (lambda: {1, 2}, len, lambda holder: holder.update(range(7))),
    "array": (lambda: np.array([2.0]), lambda holder: holder, set_first),
    "computed from an array": (lambda: np.array([2.0]), lambda holder: float(holder.mean()), set_first),
    "series": (lambda: pd.Series([2.0]), lambda holder: holder.to_numpy(), set_first),
    "tensor": (lambda: tl.Tensor(2.0), lambda holder: holder, lambda holder: holder.assign(7)),
    "namespace": (lambda: types.SimpleNamespace(k=2), lambda holder: holder.k, set_k),
    "slot": (Slotted, lambda holder: holder.k, set_k),
    "shadowed class attribute": (Settings, lambda holder: holder.derived, set_k),
    "class attribute": (lambda: type("Own", (Settings,), {})(), lambda holder: holder.k, lambda h: set_k(type(h))),
    "module": (lambda: types.ModuleType("settings"), lambda holder: getattr(holder, "k", 2), set_k),
    "reflection": (lambda: types.SimpleNamespace(k=2), lambda holder: sum(vars(holder).values()), set_k),
    "partial": (lambda: functools.partial(sum, [2]), lambda holder: holder(), lambda h: set_first(h.args[0])),
    "bound method": (lambda: {0: 2}.get, lambda holder: holder(0), lambda holder: set_first(holder.__self__)),
    "decorator": (Decorator, lambda holder: holder.k, set_k),
    "kind of Tensor": (lambda: Scaled(1.0), lambda holder: holder.k, set_k),
    "kind of array": (Quantity, lambda holder: holder.k, set_k),
    "constructor": (make_class, lambda holder: holder.kind().k, lambda holder: setattr(holder.settings, "value", 7)),
    "code": (lambda: lambda: 2, lambda holder: holder(), reload),
    "default": (lambda: lambda k=2: k, lambda holder: holder(), lambda holder: setattr(holder, "__defaults__", (7,))),
    "mask": (lambda: np.ma.array([-5.0, 7.0]), lambda holder: holder.sum(), hide_first),
    "sparse matrix": (lambda: scipy.sparse.coo_array([[2.0]]), lambda h: h.toarray(), lambda h: set_first(h.data)),
    "memoryview": (lambda: memoryview(bytearray([2])), lambda holder: holder[0], set_first),
    "labels": (lambda: pd.Series([2, 7]), lambda holder: holder[0], lambda holder: setattr(holder, "index", [1, 0])),
    "array of objects": (lambda: (np.array([Settings()]),), lambda holder: holder[0][0].k, lambda h: set_k(h[0][0])),
    "event": (threading.Event, lambda holder: 7 if holder.is_set() else 2, threading.Event.set),
    "class in a dict": (registered_class, lambda h: h.kinds["made"]().k, lambda h: setattr(h.settings, "value", 7)),
    "new constructor": (make_class, lambda holder: holder.kind().k, replace_constructor),
    "metaclass": (lambda: type("Meta", (type,), {"k": 2})("Own", (), {}), lambda h: h.k, lambda h: set_k(type(h))),
    "key": (lambda: {Settings(): 0}.keys(), lambda holder: max(holder).k, lambda holder: set_k(*holder)),
    "pattern": (lambda: types.SimpleNamespace(k=2), matched, set_k),
    "attrgetter": (lambda: types.SimpleNamespace(k=2), operator.attrgetter("k"), set_k),
    "forwarded attribute": (Forwarding, lambda holder: holder.K, set_k),
    "kind of number": (Number, lambda holder: holder.k, set_k),
    "local to a thread": (threading.local, lambda holder: getattr(holder, "k", 2), set_k),
    "weak set": (weakref.WeakSet, lambda holder: 7 if holder else 2, lambda holder: holder.add(Settings)),
    "special method": (lambda: [0, 0].__len__, lambda holder: holder(), lambda h: h.__self__.extend(range(5))),
    "attrs": (pd.Series, lambda holder: holder.attrs.get(0, 2), lambda holder: set_first(holder.attrs)),
    "pipeline": (fitted_pipeline, lambda holder: holder.predict([[0]]), lambda holder: holder.fit([[0]], [7])),
}


OPAQUE = {"series", "sparse matrix", "memoryview", "labels", "array of objects", "key", "attrgetter", "pipeline"}
OPAQUE |= {"local to a thread"}
may_be_opaque = pytest.mark.filterwarnings("ignore:tl.jit is tracing at every call")


@pytest.mark.parametrize("as_argument", [False, True])
@pytest.mark.parametrize("kind", [pytest.param(k, marks=[may_be_opaque] * (k in OPAQUE)) for k in HOLDERS])
def test_a_value_that_changes_in_its_holder(kind, as_argument):
    make, get, change = HOLDERS[kind]
    holder = make()
    if as_argument and kind == "computed from an array":
        holder = types.SimpleNamespace(mean=holder.mean, array=holder)
        change = lambda holder: set_first(holder.array)  # noqa: E731
    if as_argument and kind == "array of objects":
        holder = collections.deque(holder)  # Passed in a tuple, the array would be a run-time input.
    if as_argument:
        compiled = functools.partial(tl.jit(lambda holder, x: get(holder) * x), holder)
    else:
        compiled = tl.jit(lambda x: get(holder) * x)
    assert [compiled(tl.Tensor(1.0)).item() for _ in range(2)] == [2, 2]  # The second call takes the quick way.
    change(holder)
    assert compiled(tl.Tensor(1.0)).item() == 7


@may_be_opaque
def test_values_that_are_reached_indirectly(monkeypatch):
    values = {"k": 2}
    view, proxy, vectorized = values.values(), types.MappingProxyType(values), np.vectorize(lambda key: values[key])
    getters = lambda: sum(view), lambda: proxy["k"], lambda: vectorized("k"), lambda: globals()["FACTOR"]
    compiled = [tl.jit(lambda x, get=get: get() * x) for get in getters]
    assert [each(1.0) for each in compiled] == [2] * 4
    values["k"] = 7
    monkeypatch.setitem(globals(), "FACTOR", 7)
    assert [each(1.0) for each in compiled] == [7] * 4


@pytest.mark.parametrize(
    "wrap",
    [
        lambda get: functools.partial(np.frompyfunc(lambda _: get(), 1, 1), 0),
        lambda get: functools.partial(lambda table: table.copy()[0], collections.defaultdict(get)),
    ],
    ids=["frompyfunc", "defaultdict"],
)
@may_be_opaque
def test_a_function_that_native_code_calls(wrap):
    k = 2
    get = wrap(lambda: k)
    compiled = tl.jit(lambda x: get() * x)
    assert compiled(1.0) == 2
    k = 7
    assert compiled(1.0) == 7


@may_be_opaque
def test_a_weak_proxy():
    settings = Settings()
    proxy = weakref.proxy(settings)
    compiled = tl.jit(lambda x: proxy.k * x)
    assert compiled(1.0) == 2
    set_k(settings)
    assert compiled(1.0) == 7


def test_a_record_of_a_structured_array():
    record = np.array([(2.0,)], [("k", float)])[0]
    compiled = tl.jit(lambda x: record["k"] * x)
    assert compiled(1.0) == 2
    record["k"] = 7
    assert compiled(1.0) == 7


@pytest.mark.parametrize("source", [".settings", "lazy_package.settings"])
def test_a_module_that_the_function_is_the_first_to_import(source, tmp_path, monkeypatch):
    (package := tmp_path / "lazy_package").mkdir()
    (package / "__init__.py").write_text(f"def scale(x):\n    from {source} import k\n    return k * x")
    (package / "settings.py").write_text("k = 2")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        compiled = tl.jit(importlib.import_module("lazy_package").scale)
        assert compiled(1.0) == 2
        set_k(sys.modules["lazy_package.settings"])
        assert compiled(1.0) == 7
    finally:
        for name in ("lazy_package", "lazy_package.settings"):
            sys.modules.pop(name, None)


def test_the_dtype_of_a_tensor_that_is_not_read():
    layer = nn.Dense(1, 1)
    compiled = tl.jit(lambda x: x.astype(layer.weight.dtype))
    assert compiled(np.ones(1)).dtype == np.float32
    layer.astype(np.float64)
    assert compiled(np.ones(1)).dtype == np.float64


def test_arguments_that_are_equal_but_not_alike(traces):
    @dataclasses.dataclass(frozen=True)
    class Options:
        k: float = dataclasses.field(compare=False)

    class Named(str):
        pass

    first, second = Named("a"), Named("a")
    first.k, second.k = 2, 7
    compiled = tl.jit(lambda options, x: options.k * x)
    arguments = first, second, Options(2.0), Options(7.0), Options(7.0)
    assert [compiled(each, 1.0) for each in arguments] == [2, 7, 2, 7, 7]
    assert len(traces) == 4


def test_a_profiler_may_hold_frames():
    frames, earlier = [], sys.getprofile()
    sys.setprofile(lambda frame, *_: frame.f_code is scaled_by_global.__code__ and frames.append(frame))
    try:
        assert tl.jit(scaled_by_global)(1.0) == 2
    finally:
        sys.setprofile(earlier)
    assert frames


def filled_queue(items):
    waiting = queue.Queue()
    waiting.queue.extend(items)
    return waiting.get_nowait


@pytest.mark.parametrize(
    "make", [filled_queue, lambda items: functools.partial(next, iter(items)), lambda items: [*items][5::-1].pop]
)
def test_each_step_of_a_scan_takes_its_own_item(make):
    def total(x):
        take = make(range(20))
        return tl.scan(lambda carry, _: (carry + take(), None), x, length=6)[0]

    assert tl.jit(total)(tl.Tensor(0.0)).item() == 15


@pytest.mark.parametrize("get", [lambda *arguments: os.environ.get(*arguments), getenv])
def test_an_environment_variable(monkeypatch, get):
    compiled = tl.jit(lambda x: int(get("TEST_FACTOR", "2")) * x)
    assert compiled(1.0) == 2
    monkeypatch.setenv("TEST_FACTOR", "7")
    assert compiled(1.0) == 7


def test_modes_frozen_and_replaced_layers():
    model, x = nn.Sequential(nn.Dense(4, 50), nn.Dropout(), nn.Dense(50, 1)), np.ones((2, 4))

    def step(x):
        model.zero_grad()
        output = model(x)
        output.sum().backward()
        return output

    def replace():
        model[2] = nn.Dense(50, 3)

    compiled = tl.jit(step)
    changes = (
        model.train,
        model.eval,
        model[0].freeze,
        replace,
        model.unfreeze,
        lambda: model.astype(float),
        model.train,
    )
    for change in changes:
        change()
        outcomes = []
        for run in (compiled, step):
            tl.seed(1)
            outcomes.append([run(x), *[parameter.grad for parameter in model.parameters()]])
        for found, expected in zip(*outcomes, strict=True):
            assert (found is None) == (expected is None)
            if expected is not None:
                np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-6, strict=True)


def test_what_the_function_does_not_use_causes_no_new_trace(traces):
    class Agent(nn.Module):
        def __init__(self):
            self.layer, self.log, self.episodes = nn.Dense(2, 2), [], 0

        def forward(self, x):
            return self.layer(x)

    agent = Agent()
    compiled = tl.jit(agent)
    for mode in [True, False] * 3:
        agent.log.append(compiled(np.ones(2)))
        agent.episodes += 1
        agent.layer.weight.assign(0.5)
        agent.train(mode)
    assert len(traces) == 2


def test_the_number_of_versions_is_bounded(monkeypatch, traces):
    monkeypatch.setattr(function, "KEPT_CALLS", 3)
    compiled = tl.jit(lambda n: n)
    assert [compiled(n) for n in (0, 1, 2, 3, 3, 0)] == [0, 1, 2, 3, 3, 0]
    assert len(traces) == 5


def refusal(function):
    with pytest.raises(tl.TraceError) as caught:
        tl.jit(function)(tl.Tensor([1.0, 2.0]))
    return str(caught.value)


def test_a_layer_that_counts_its_calls_is_refused_and_left_as_it_was():
    class Counting(nn.Module):
        def __init__(self):
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    layer = Counting()
    assert "self.calls += 1" in refusal(layer)
    assert layer.calls == 0


@pytest.mark.parametrize(
    "draw", [np.random.rand, random.random, np.random.default_rng(0).random, random.Random().random]
)
def test_other_random_generators_are_refused(draw):
    assert "tl.random" in refusal(lambda x: x if draw() < 1e-9 else 2 * x)


def test_a_function_that_counts_in_an_attribute_of_its_own_is_refused():
    def counting(x):
        counting.calls = getattr(counting, "calls", 0) + 1
        return x

    assert "`counting.calls`" in refusal(counting)
    assert not vars(counting)


def test_a_refusal_puts_a_generator_back():
    generator = np.random.default_rng(0)
    refusal(lambda x: x * generator.random())
    assert generator.random() == np.random.default_rng(0).random()


def test_changes_to_containers_iterators_and_arrays_are_refused():
    log, counter, array = [], itertools.count(1), np.zeros(1)
    assert "`log`" in refusal(lambda x: log.append(x))
    assert "`counter`" in refusal(lambda x: x if next(counter) % 100 else 2 * x)
    assert "`array`" in refusal(lambda x: np.add.at(array, 0, 1))
    assert (log, next(counter), array[0]) == ([], 1, 0)
    with pytest.raises(tl.TraceError, match="list or dict that it is given"):
        tl.jit(lambda items: items.append(1))([np.ones(1)])


def test_a_clock_is_refused():
    assert "time.perf_counter_ns()" in refusal(lambda x: x + time.perf_counter_ns() % 1000 + time.perf_counter_ns())
    assert "clock" in refusal(lambda x: (x, time.perf_counter()))


def test_a_clock_or_a_fresh_generator_is_refused_even_if_it_only_picks_a_branch():
    assert "time.time()" in refusal(lambda x: 2 * x if time.time() > 0 else x)
    assert "default_rng()" in refusal(lambda x: x if np.random.default_rng().random() < 1e-12 else 2 * x)
    assert tl.jit(lambda x: x * np.random.default_rng(0).random())(1.0) == np.random.default_rng(0).random()


def test_a_clock_in_a_method_that_does_not_run_is_no_fault():
    class Timed(nn.Module):
        def forward(self, x):
            return 2 * x

        def train(self, mode=True):
            self.started = time.time()

    assert tl.jit(Timed())(1.0) == 2


@pytest.mark.parametrize("x", [np.ones(2), 1.0, tl.Tensor(1.0)], ids=["array", "float", "Tensor"])
def test_a_traced_value_is_an_instance_of_what_it_stands_for(x):
    def kinds(x):
        return [isinstance(x, kind) for kind in (np.ndarray, float, tl.Tensor)]

    assert tl.jit(kinds)(x) == kinds(x)


def test_the_mask_of_an_array_is_not_dropped():
    with pytest.raises(tl.TraceError, match="masked"):
        tl.jit(lambda x: x * np.ma.array([1.0, 2.0], mask=[True, False]))(np.ones(2))


def test_a_traced_value_that_is_stored_away_is_refused():
    assert "stored_by_test" in refusal(lambda x: setattr(sys, "stored_by_test", x * 2))
    assert not hasattr(sys, "stored_by_test")
    first = []
    assert "stored away" in refusal(lambda x: None if first else first.append(x * 2))
    assert first == []


def test_a_traced_value_within_a_returned_object_is_refused():
    assert "stored away" in refusal(lambda x: types.SimpleNamespace(value=x * 2))


def swallow_the_error(x):
    try:
        return x * x.sum().item()
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "line"),
    [
        (lambda x: x if x.sum() > 0 else -x, "x if x.sum() > 0"),
        (lambda x: math.exp(x.sum()), "math.exp"),
        (lambda x: x[x > 1], "x[x > 1]"),
        (lambda x: x.numpy(), "x.numpy()"),
        (lambda x: f"{x.sum():.2f}", ":.2f"),
        (lambda x: np.unique(x), "np.unique"),
        (swallow_the_error, "x.sum().item()"),
    ],
)
def test_needing_a_value_names_the_line(function, line):
    message = refusal(function)
    assert "test_guards.py, line" in message
    assert line in message


@pytest.mark.parametrize("name", ["add", "mod", "floordiv", "matmul", "and", "or", "xor", "lshift", "rshift"])
def test_changing_an_array_argument_in_place_is_refused(name):
    with pytest.raises(tl.TraceError, match="in place"):
        tl.jit(lambda x: getattr(operator, f"i{name}")(x, x))(np.ones((2, 2), int))


class Doubler:
    def scale(self, x):
        return 2 * x


class Tripler:
    def scale(self, x):
        return 3 * x


def test_a_new_class_and_an_attribute_that_hides_a_method_are_seen():
    owner, x = Doubler(), np.ones(1)
    owner.unused = None
    scale = tl.jit(lambda x: owner.scale(x) + 0)
    assert (scale(x), scale(x)) == (2, 2)
    owner.__class__ = Tripler
    assert (scale(x), scale(x)) == (3, 3)
    del owner.unused
    owner.scale = lambda x: 5 * x
    assert scale(x) == 5


def test_a_global_that_comes_to_hide_a_builtin_is_seen(monkeypatch):
    size, x = tl.jit(lambda x: abs(x)), -np.ones(1)
    assert (size(x), size(x)) == (1, 1)
    monkeypatch.setitem(globals(), "abs", lambda x: 7 * x)
    assert size(x) == -7


def assigns_a_new_global(x):
    global brand_new
    brand_new = 1
    return x


def test_a_change_that_settles_is_made_again_whenever_it_has_been_taken_back():
    compiled = tl.jit(assigns_a_new_global)
    for _ in range(3):
        assert (compiled(2.0), compiled(2.0)) == (2, 2)
        assert globals().pop("brand_new") == 1


def test_a_first_call_that_differs_from_the_rest():
    state = types.SimpleNamespace(is_first=True)

    def scale(x):
        factor, state.is_first = 7 if state.is_first else 2, False
        return factor * x

    compiled = tl.jit(scale)
    assert [compiled(1.0) for _ in range(3)] == [7, 2, 2]


def adds_in_place(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("function", "words"),
    [(adds_in_place, "in place"), (lambda x: (x, {1}), "a new set")],
)
def test_effects_that_would_happen_only_once_are_refused(function, words):
    with pytest.raises(tl.TraceError, match=words):
        tl.jit(function)(np.array(1.0))
