"""Modes hold in one thread, and in one task of that thread."""

import asyncio
import contextvars
import threading

import numpy as np
import pytest

import tinygrad_lite as tl


def in_thread_that_inherits(function):
    """As every thread starts under `-X thread_inherit_context=1`."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), context=contextvars.copy_context())
    thread.start()
    thread.join()
    return results[0]


@pytest.fixture
def w():
    return tl.Tensor([3.0], requires_grad=True)


def test_no_grad_is_not_inherited(w, run):
    with tl.no_grad():
        in_thread_that_inherits(lambda: run(lambda: (w * w).sum().backward()))
        assert not (w * w).requires_grad
    assert w.grad.tolist() == [6]


def test_anomaly_detection_is_not_inherited(w):
    with tl.detect_anomaly():
        assert np.isnan(in_thread_that_inherits(lambda: np.sqrt(-w)).item())


def test_a_trace_is_not_inherited(w):
    with pytest.warns(RuntimeWarning, match="tracing at every call"):  # No guard can follow another thread.
        assert tl.jit(lambda x: x * in_thread_that_inherits(w.item))(2.0) == 6


def test_no_grad_in_one_task_leaves_the_others_alone(w):
    async def evaluate():
        with tl.no_grad():
            await asyncio.sleep(0)
            return (w * w).requires_grad

    async def train():
        return (w * w).requires_grad

    async def both():
        return await asyncio.gather(evaluate(), train())

    assert asyncio.run(both()) == [False, True]
