"""What is not used costs nothing, what cannot be watched is traced again, and other threads are left alone."""

import collections
import contextlib
import dataclasses
import gc
import importlib.util
import itertools
import logging
import pickle
import subprocess
import sys
import threading
import time
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest

import tinygrad_lite as tl
from tinygrad_lite import losses, nn, optim

X = np.ones((8, 1), np.float32)


def fit(model, **options):
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    return tl.fit(model, X, X, loss=losses.mse, optimizer=optimizer, batch_size=2, verbose=False, **options)


def grouping(_):
    frame = pd.DataFrame({"key": [0], "k": [2.0]})
    groups = frame.groupby("key")

    def change():
        frame.loc[0, "k"] = 7.0

    return lambda: groups["k"].sum().item(), change


def renamed_columns(_):
    frame = pl.DataFrame({"k": [2.0], "other": [7.0]})
    return lambda: frame["k"][0], lambda: setattr(frame, "columns", ["other", "k"])


def text_file(folder, read=lambda path: float(path.read_text())):
    (path := folder / "k.txt").write_text("2")
    return lambda: read(path), lambda: path.write_text("7")


def file_for_numpy(folder):
    return text_file(folder, lambda _, name=str(folder / "k.txt"): np.loadtxt(name))


def open_file(folder):
    (path := folder / "k.txt").write_text("2")
    stream = path.open("rb", buffering=0)
    return lambda: stream.seek(0) + int(stream.read()), lambda: path.write_text("7"), stream


@pytest.mark.parametrize("make", [grouping, renamed_columns, text_file, file_for_numpy, open_file])
def test_an_opaque_value_is_read_at_every_call_with_one_warning(make, tmp_path):
    get, change, *streams = make(tmp_path)
    compiled = tl.jit(lambda x: get() * x)
    with pytest.warns(RuntimeWarning, match=r"(?s)test_observation.py, line.*pass in") as caught:
        assert (compiled(1.0), compiled(1.0)) == (2, 2)
        change()
        assert compiled(1.0) == 7
    assert len(caught) == 1
    assert caught[0].filename == __file__
    for stream in streams:
        stream.close()


def test_an_opaque_effect_happens_once_for_each_call(tmp_path):
    def note(x):
        with open(tmp_path / "log", "a") as log:
            log.write(".")
        return x

    compiled = tl.jit(note)
    with pytest.warns(RuntimeWarning):
        compiled(1.0), compiled(1.0), compiled(1.0)
    assert (tmp_path / "log").read_text() == "..."


def test_fit_stays_compiled_with_an_opaque_value_and_sees_a_callback_change_it(tmp_path, traces):
    def trained(**options):
        get, change = grouping(tmp_path)
        tl.seed(0)
        model = nn.Dense(1, 1, activation=lambda x: get() * x)
        return fit(model, epochs=2, callbacks=[lambda *_: change()], **options), model.weight.item()

    (history, weight), (_, expected) = trained(), trained(compile=False)
    assert history.compiled
    assert len(traces) == 2
    assert weight == pytest.approx(expected)


def test_a_source_of_batches_may_change_an_opaque_value(tmp_path):
    get, change = grouping(tmp_path)

    def batches():
        yield X, 2 * X
        change()
        yield X, 7 * X

    assert tl.evaluate(nn.Sequential(lambda x: get() * x), batches(), loss="mse")["loss"] == 0


def test_predict_reads_an_opaque_value_again(tmp_path):
    get, change = text_file(tmp_path)
    model, rows = nn.Sequential(lambda x: get() * x), np.ones((10_000, 1), np.float32)
    assert np.all(tl.predict(model, rows) == 2)
    change()
    assert np.all(tl.predict(model, rows) == 7)


def test_a_module_that_is_named_like_one_of_pythons(tmp_path, monkeypatch):
    (tmp_path / "profiling.py").write_text("k = 2\ndef scale(x): return k * x")
    spec = importlib.util.spec_from_file_location("profiling", tmp_path / "profiling.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "profiling", module)
    spec.loader.exec_module(module)
    compiled = tl.jit(lambda x: module.scale(x))
    assert compiled(1.0) == 2
    module.k = 7
    assert compiled(1.0) == 7


def test_a_clock_is_refused_in_a_helper_that_computes_nothing():
    def is_late():
        return time.time() < 0

    with pytest.raises(tl.TraceError, match=r"time\.time\(\)"):
        tl.jit(lambda x: x if is_late() else 2 * x)(1.0)


@dataclasses.dataclass
class Configuration:
    width: int = 4
    scale: float = 0.5
    is_timed: bool = False


class Trainer:
    width: int

    def __init__(self):
        self.config, self.model = Configuration(), nn.MLP([1, 4, 1])
        self.optimizer = optim.Adam(self.model.parameters())
        self.batches, self.steps, self.log, self.state = itertools.count(), 0, [], {"weight": 1.0, "epoch": 0}
        self.rng, self.logger = np.random.default_rng(0), logging.getLogger("trainer")

    def step(self, x):
        with contextlib.nullcontext():
            self.logger.warning("tracing")
            loss = losses.mse(self.model(x), (x * self.config.scale + 1).log()) * self.state["weight"]
        if self.config.is_timed:
            self.log.append(time.time())
        print(getattr(self, "title", "step"), len(self.model.parameters()))
        loss.backward()
        self.optimizer.step()
        self.model.zero_grad()
        return loss


def test_a_trainer_with_logs_counters_and_iterators_compiles_once(traces):
    trainer = Trainer()
    step = tl.jit(trainer.step)
    for _ in range(4):
        trainer.log.append(step(tl.Tensor(X)))
        trainer.steps = trainer.state["epoch"] = next(trainer.batches)
        trainer.rng.random()
    assert len(traces) == 1
    trainer.state["weight"] = 0.0
    assert step(tl.Tensor(X)).item() == 0


def test_a_named_tuple_of_the_user_does_not_make_those_of_the_library_opaque(traces):
    pair = collections.namedtuple("pair", "start limit")

    def doubled(x):
        given = pair(x, 3)
        given = given._replace(start=x[0]) if x.ndim else given
        return tl.while_loop(lambda y: y < given.limit, lambda y: 2 * y, given.start)

    slope = tl.jit(tl.grad(doubled))
    assert (slope(np.float64(1)), slope(np.float64(2)), len(traces)) == (4, 2, 1)


def test_a_layer_that_is_added_to_an_attribute_that_no_line_names():
    class Growing(nn.Module):
        def __init__(self):
            self.weight, self.heads = nn.Parameter(2.0), []

    model = Growing()
    total = tl.jit(lambda: sum(model.parameters()))
    assert total().item() == 2
    model.heads.append(nn.Parameter(5.0))
    assert total().item() == 7


@pytest.mark.parametrize("width", [lambda data: data.rows.shape[1], lambda data: len(data.rows) // 10_000])
def test_the_shape_of_a_large_array_is_watched_without_its_contents(width, tmp_path, traces):
    data = Configuration()
    data.rows = np.memmap(tmp_path / "rows", np.float64, "w+", shape=(500_000, 50))
    compiled = tl.jit(lambda x: x * width(data))
    tl.jit(lambda x: x * 1)(1.0)  # The compiler is loaded.
    tracemalloc.start()
    assert (compiled(1.0), compiled(1.0)) == (50, 50)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < data.rows.nbytes / 20
    assert len(traces) == 2
    data.rows = np.ones((70_000, 7))
    assert compiled(1.0) == 7


class Reading(nn.Module):
    """It lets another thread count in the middle of each call."""

    def __init__(self, counts):
        self.counts, self.weight = counts, nn.Parameter(1.0)
        self.asked, self.answered = threading.Lock(), threading.Lock()
        self.asked.acquire(), self.answered.acquire()

    def forward(self, x):
        scale = self.counts.get("scale")
        self.asked.release()
        self.answered.acquire()
        return scale * self.weight * x


@contextlib.contextmanager
def counting_beside(model):
    total, is_done = [], False

    def count():
        while model.asked.acquire() and not is_done:
            model.counts["calls"] += 1
            total.append(1)
            model.answered.release()

    thread = threading.Thread(target=count)
    thread.start()
    try:
        yield
    finally:
        is_done = True
        model.asked.release()
        thread.join()
    assert model.counts["calls"] == len(total) > 0


def test_what_another_thread_counts_during_a_trace_is_kept():
    model = Reading({"scale": 2, "calls": 0})
    with counting_beside(model):
        assert np.all(tl.predict(model, np.ones((10_000, 1), np.float32)) == 2)
        compiled = tl.jit(model)
        with pytest.warns(RuntimeWarning, match="another thread"):
            assert [compiled(1.0).item() for _ in range(3)] == [2, 2, 2]


def test_fit_takes_each_step_once_while_another_thread_counts():
    model, eager = Reading({"scale": 2, "calls": 0}), nn.Sequential(nn.Dense(1, 1, bias=False), lambda x: 2 * x)
    eager[0].weight.assign(1.0)
    with counting_beside(model), warnings.catch_warnings(action="ignore"):
        fit(model, epochs=2)
    fit(eager, epochs=2)
    assert model.counts["calls"] == 8
    assert model.weight.item() == pytest.approx(eager[0].weight.item())


def test_no_traced_value_is_left_behind_while_another_thread_runs():
    class Remembering(Reading):
        def forward(self, x):
            self.last = output = super().forward(x)
            self.log.append(output)
            self.counts["output"] = output
            return output

    model = Remembering({"scale": 2, "calls": 0})
    model.log, model.last = [], 0
    with counting_beside(model), pytest.raises(tl.TraceError, match="stored away"):
        tl.jit(model)(1.0)
    assert (model.log, model.last, list(model.counts)) == ([], 0, ["scale", "calls"])


def test_a_trace_leaves_the_interpreter_as_it_was():
    with pytest.raises(tl.TraceError):
        tl.jit(lambda x: time.time())(1.0)
    assert gc.isenabled()
    assert not any(
        sys.monitoring.get_events(tool) for tool in range(6) if sys.monitoring.get_tool(tool) == "tinygrad_lite"
    )


@tl.jit
def decorated(x):
    return 2 * x


def test_a_decorated_function_is_pickled_by_its_name():
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_the_arrays_of_other_libraries_are_run_time_inputs(traces):
    torch = pytest.importorskip("torch")
    compiled = tl.jit(lambda x: 2 * x)
    for k in (1.0, 3.0):
        for argument in (torch.full((2, 1), k, dtype=torch.float64), pl.DataFrame({"a": [k, k]})):
            np.testing.assert_array_equal(compiled(argument), np.full((2, 1), 2 * k), strict=True)
    assert len(traces) == 1


LAZY = """
{lazy}import numpy as np
{lazy}import tinygrad_lite as tl
{lazy}from math import sqrt
{lazy}from tinygrad_lite import nn, optim

def scale(x):
    return np.cumsum(np.tanh(x)) * sqrt(4)

compiled = tl.jit(scale)
print(compiled(tl.Tensor([0.0, 50.0])).tolist(), compiled(tl.Tensor([50.0, 50.0])).tolist())
model, x = nn.Dense(1, 1), np.ones((4, 1))
print(tl.fit(model, x, x, loss="mse", optimizer=optim.Adam(model.parameters()), verbose=False).compiled)
"""


@pytest.mark.skipif(sys.version_info < (3, 15), reason="Imports cannot be lazy.")
@pytest.mark.parametrize(("lazy", "options"), [("lazy ", []), ("", ["-X", "lazy_imports=all"])])
def test_lazy_imports(lazy, options):
    command = [sys.executable, "-W", "error", *options, "-c", LAZY.format(lazy=lazy)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "[0.0, 2.0] [2.0, 4.0]\nTrue\n", result.stderr
