"""Compiled functions among threads, forks and Ctrl-C."""

import itertools
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_lite as tl
from tinygrad_lite import nn


def is_interrupted(call, lines):
    """Make a call, with Ctrl-C after this many lines of the code that binds and runs a program."""
    remaining, earlier = itertools.count(lines, -1), sys.gettrace()

    def watch(frame, event, _):
        if event == "line" and next(remaining) == 0:
            raise KeyboardInterrupt
        return (
            watch
            if frame.f_code.co_filename.endswith(
                ("executable.py", "binding.py", "executor.py", "workspace.py", "state.py")
            )
            else None
        )

    sys.settrace(watch)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


@pytest.mark.parametrize("is_first_call", [False, True])
def test_ctrl_c_at_any_line_leaves_the_function_right(is_first_call):
    weight, factor, x = nn.Parameter([0.0, 0.0]), tl.Tensor([0.0, 0.0]), np.array([2, 1], np.float32)

    @tl.jit
    def step(x):
        weight.grad = factor * x
        weight.assign(weight + factor * np.hypot(x[::-1], 0))  # NumPy computes this, midway through the program.
        return weight * 1

    for lines in itertools.count():
        step.forget()
        step._prepare((x,), {}) if is_first_call else step(x)
        weight.assign(10)
        factor.assign(lines)
        if not is_interrupted(lambda: step(x), lines):
            break
        before = weight.numpy()
        assert before.tolist() in ([10, 10], [10 + lines, 10 + 2 * lines])
        assert step(x).tolist() == weight.tolist() == np.add(before, [lines, 2 * lines]).tolist()
        assert weight.grad.tolist() == [2 * lines, lines]
    assert lines > 50


@pytest.mark.skipif(sys.platform != "linux", reason="Forking with threads is unsafe elsewhere.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_while_another_thread_is_within_the_call():
    turn = threading.Barrier(2, timeout=60)

    @tl.custom_gradient
    def pause(x):
        if x[0] < 0:
            turn.wait()
            turn.wait()
        return x, lambda g: g

    double = tl.jit(lambda x: 2 * pause(x + 0.5))
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(int(double(np.array([3.0]))[0])))
    double(np.array([1.0]))
    with ThreadPoolExecutor(1) as pool:
        paused = pool.submit(double, np.array([-1.0]))
        turn.wait()
        child.start()
        turn.wait()
    child.join(60)
    child.kill()
    assert (child.exitcode, paused.result()[0]) == (7, -1)


@pytest.mark.parametrize("size", [2, 300])
def test_the_floating_point_mode_is_put_back(size):
    square = tl.jit(lambda x, index: (x @ x)[index])
    x, smallest = np.ones((size, size)), np.array([5e-324])
    square(x, np.array([0]))
    assert (smallest * 2).view(np.int64) == 2
    with pytest.raises(IndexError):
        square(x, np.array([size]))
    assert (smallest * 2).view(np.int64) == 2
