"""What a person sees, and Ctrl-C."""

import os
import re
import signal
import sys
import types

import numpy as np
import pytest

import tinygrad_lite as tl
from tests.training.runs import LABELS, X, busy_network, fit, is_finite, seeded_network
from tinygrad_lite import nn, optim
from tinygrad_lite.training import runner, tiering
from tinygrad_lite.training.data import ArrayData
from tinygrad_lite.training.objective import values_of

OPTIONS = {"epochs": 2, "validation_split": 0.25, "verbose": True, "compile": False}


def test_without_a_terminal_there_is_a_plain_line_an_epoch(capsys):
    history = fit(seeded_network(), **OPTIONS)
    pairs = enumerate(zip(history["loss"], history["val_loss"], strict=True), start=1)
    assert capsys.readouterr() == ("".join(f"epoch {n}/2  loss={a:.4g} val_loss={b:.4g}\n" for n, (a, b) in pairs), "")


def test_silence(capsys):
    fit(seeded_network(), **OPTIONS | {"verbose": False})
    assert capsys.readouterr() == ("", "")


def assert_is_a_finished_bar(text, history):
    last = text.strip().split("\r")[-1]
    assert re.match(r"epoch 2/2 100%\|.+\|", last)
    assert f"loss={history['loss'][-1]:.4g} val_loss={history['val_loss'][-1]:.4g}" in last


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    termios = pytest.importorskip("termios")
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with open(screen, "rb", buffering=0) as shown, open(terminal, "w", encoding="utf-8") as stream:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            history = fit(seeded_network(), **OPTIONS)
        text = b""
        while not text.endswith(b"\n"):
            text += shown.read(4096)
    assert_is_a_finished_bar(text.decode(), history)
    assert capsys.readouterr().out == ""


def test_a_notebook_gets_a_bar_that_is_not_red(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    history = fit(seeded_network(), **OPTIONS)
    output, errors = capsys.readouterr()
    assert_is_a_finished_bar(output, history)
    assert errors == ""


def test_ctrl_c_keeps_what_was_learned_and_training_can_go_on(compile):
    class Interrupted:
        def __iter__(self):
            yield from [(X, LABELS)] * 3
            signal.raise_signal(signal.SIGINT)
            yield X, LABELS

    model = busy_network().eval()
    optimizer = optim.Adam(model.parameters(), lr=0.05)
    with pytest.raises(KeyboardInterrupt):
        fit(model, Interrupted(), None, optimizer=optimizer, compile=compile)
    assert optimizer.state_dict()["steps"] == 3
    assert is_finite(model) and not model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    fit(model, optimizer=optimizer, epochs=10, compile=compile)
    assert (tl.predict(model, X).argmax(axis=1) == LABELS).mean() > 0.8


@pytest.mark.parametrize("step_seconds", [1e-4, 0.01, 0.5])
def test_native_code_returns_in_time_for_ctrl_c(monkeypatch, step_seconds):
    """Python sees a signal only between native calls. The clock is simulated, and advanced by the steps."""
    steps = tl.Tensor(0)
    monkeypatch.setattr(runner, "time", types.SimpleNamespace(perf_counter=lambda: steps.item() * step_seconds))
    counting = runner.Runner(lambda x, y, weights: values_of(steps.assign(steps + 1)), True, tiering.Guess(0, 0))
    chunks = ArrayData(np.zeros((round(3 / step_seconds), 1), np.float32)).chunks(1)
    calls = [part.batches for chunk in chunks for part, _ in counting.run(chunk)]
    assert sum(calls) == steps.item() == round(3 / step_seconds)
    assert 0.02 < max(calls) * step_seconds < 1


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no interval timers")
def test_a_signal_stops_a_long_compiled_run():
    def interrupt_soon(epoch, logs):
        if epoch == 0:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)

    model, x = nn.MLP([3, 256, 256, 3]), np.resize(X, (8192, 3))
    earlier = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(model, x, x.argmax(axis=1), epochs=1000, callbacks=interrupt_soon, compile=True)
    finally:
        signal.signal(signal.SIGVTALRM, earlier)
    assert (tl.predict(model, X).argmax(axis=1) == LABELS).mean() > 0.9
