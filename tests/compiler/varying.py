"""Compares polymorphic programs with eager code: `python -m tests.compiler.fuzz 2000 --varying`.

Each program is called with many shapes. Its operations suit any, and some do things with the extents in Python.
"""

import sys

import numpy as np
import pytest

import tinygrad_lite as tl
from tests.compiler import stress
from tests.compiler.operations import pick
from tinygrad_lite import nn
from tinygrad_lite.jit.function import Compiled
from tinygrad_lite.jit.shapes import ShapeHistory
from tinygrad_lite.ops.convolution import correlation

FIXED = [1, 2, 3, 4, 8, 17, 24]
VARYING = [2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 50]
LARGEST = 200_000


def _waves(*shape, dtype):
    """A constant of any shape."""
    return np.sin(np.arange(np.prod(shape, dtype=int))).reshape(shape).astype(dtype)


def _operation(rng, dtype):
    """A function of two values."""
    number, width, flag = int(rng.integers(6)), pick(rng, FIXED), bool(rng.integers(2))
    keys = [slice(1, None), slice(None, -1), slice(None, None, -1), slice(None, None, 2), slice(-3, None), -1, 0]
    key, order = pick(rng, [*keys, slice(2, 5), np.array([0, -1, 0])]), rng.permutation(6)

    def axis(a):
        return number % max(a.ndim, 1)

    def at(a):
        return (slice(None),) * axis(a) + (key,)

    def recurrence(a, _):
        mixing = _waves(a.shape[-1], a.shape[-1], dtype=a.dtype) / a.shape[-1]
        return tl.scan(lambda c, x: (np.tanh(c @ mixing + x), c), a[0] * 0.5, a, reverse=flag)[1]

    def convolution(a, _):
        images = a.reshape(len(a), 1, -1, a.shape[-1])
        taps = _waves(1, width, images.shape[2], 3, dtype=a.dtype) / images.shape[2]
        return correlation(images, taps, stride=(1 + flag,), dilation=(1,), padding=((1, 1),))[:, 0]

    table, filters = (nn.Parameter(_waves(*shape, dtype=dtype) / 9) for shape in [(200, 24), (1, width, 3, 3, 3)])

    def image_convolution(a, _):
        images = np.stack([a, a * 2, -a], axis=-3).reshape(-1, 1, 3, *a.shape[-2:])
        return correlation(images, filters, stride=(1, 1), dilation=(1, 1), padding=((1, 1), (1, 1)))[:, 0]

    return pick(
        rng,
        [
            lambda a, b: a + b,
            lambda a, b: a * b,
            lambda a, b: np.tanh(a),
            lambda a, b: a * _waves(*a.shape[axis(a) :], dtype=a.dtype),
            lambda a, b: a / len(a) + a.shape[-1] % 3,
            lambda a, b: a + (np.arange(a.shape[-1]) < a.shape[-1] // 2),
            lambda a, b: -a if len(a) % 5 == 0 else a,
            lambda a, b: np.where(np.tri(*a.shape[-2:], dtype=bool), a, 0),
            lambda a, b: a.mean(axis(a), keepdims=flag),
            lambda a, b: a - a.mean(),
            lambda a, b: a * a.sum(tuple(range(a.ndim - 1))) / a.size,
            lambda a, b: a.max(axis(a), keepdims=flag),
            lambda a, b: tl.softmax(a, axis(a)) * 1.0,
            lambda a, b: a @ _waves(a.shape[-1], width, dtype=a.dtype) / a.shape[-1],
            lambda a, b: a @ _waves(width, a.shape[-1], dtype=a.dtype).T / a.shape[-1],
            lambda a, b: a @ b.mT / a.shape[-1],
            lambda a, b: a.mT @ b / a.shape[-2],
            lambda a, b: a @ b / a.shape[-1],
            lambda a, b: nn.attention(a, b, b, causal=flag),
            lambda a, b: a.transpose([each for each in order if each < a.ndim]),
            lambda a, b: a.reshape(-1, a.shape[-1]),
            lambda a, b: a.reshape(len(a), -1),
            lambda a, b: a.reshape(*a.shape[:-1], 2, -1),
            lambda a, b: a.reshape(b.shape),
            lambda a, b: a[at(a)],
            lambda a, b: a[at(a)] * a[at(a)][..., ::-1],
            lambda a, b: a[len(a) // 2 :] + a[len(a) - 1],
            lambda a, b: a[np.arange(len(a))[::-1] // 2],
            lambda a, b: a.at[at(a)].set(1),
            lambda a, b: a.at[at(a)].add(b[at(a)]),
            lambda a, b: np.broadcast_to(a[..., None], (*a.shape, 3)),
            lambda a, b: np.concatenate([a, b], axis(a)),
            lambda a, b: np.stack([a, b], axis(a)),
            lambda a, b: np.pad(a, 1),
            lambda a, b: np.roll(a, 1, axis(a)),
            lambda a, b: np.lib.stride_tricks.sliding_window_view(a, 2, axis(a)).sum(-1),
            lambda a, b: np.cumsum(a, axis(a)) / a.shape[axis(a)],
            lambda a, b: np.sort(a, axis(a)),
            lambda a, b: a * (tl.random.random(a.shape) < 0.5),
            lambda a, b: tl.cond(np.ravel(b)[0] > 0.123, np.sin, lambda a: a * 2, a),
            lambda a, b: tl.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, np.sin(s[1])), (0, a))[1],
            recurrence,
            convolution,
            image_convolution,
            lambda a, b: a @ table[: a.shape[-1]],
            lambda a, b: a @ table[: len(a), : a.shape[-1]].T,
        ],
    )


class Program:
    """A random function of two arrays and a weight, with the arguments of its calls."""

    def __init__(self, rng):
        self.dtype, self.has_gradient = pick(rng, [np.float32, np.float64, np.float64]), rng.random() < 0.6
        axes = [pick(rng, [0, 0, 1, None, None]) for _ in range(rng.integers(1, 4))]
        axes[rng.integers(len(axes))] = 0
        fixed, self.calls = [pick(rng, FIXED) for _ in axes], []
        for _ in range(8):
            extents = [pick(rng, VARYING), pick(rng, VARYING)]
            shape = [extent if axis is None else extents[axis] for axis, extent in zip(axes, fixed, strict=True)]
            self.calls.append([rng.normal(size=shape).astype(self.dtype) for _ in range(2)])
        self.statements, examples = [], [list(map(tl.Tensor, call)) for call in self.calls]
        for _ in range(rng.integers(2, 12)):
            operation, places = (
                _operation(rng, self.dtype),
                [-1 - int(len(examples[0]) * rng.random() ** 3) for _ in range(2)],
            )
            try:
                results = [operation(*[values[place] for place in places]) for values in examples]
            except ValueError, IndexError, TypeError, ZeroDivisionError:
                continue  # The operands do not suit this operation.
            if all(0 < each.size <= LARGEST and each.ndim <= 5 for each in results):
                self.statements.append((operation, places))
                examples = [[*values, result] for values, result in zip(examples, results, strict=True)]

    def __call__(self, *arrays):
        def loss(values):
            for operation, places in self.statements:
                values = [*values, operation(*[values[place] for place in places])]
            return np.sin(values[-1]).sum() + (values[-2] * values[-2]).mean(), values[-2:]

        values = list(map(tl.Tensor, arrays))
        if not self.has_gradient:
            return loss(values)[1]
        gradients, results = tl.grad(loss, has_aux=True)(values)
        return [*results, *gradients]


def check_program(seed):
    """Returns the number of calls, and of the programs that were made for them."""
    rng = np.random.default_rng(seed)
    program = Program(rng)
    with pytest.MonkeyPatch.context() as monkeypatch, stress.on_threads(int(rng.integers(1, 4))):
        if rng.random() < 0.7:
            stress.treat_as_large(monkeypatch, pick(rng, [2, 2, 3, 4, 8]))
        if rng.random() < 0.6 and sys.platform != "win32":
            stress.fence(monkeypatch, at_end=bool(rng.integers(2)))
        history = ShapeHistory([(call[0].shape,) * 2 for call in program.calls])  # As if all had run eagerly.
        compiled = Compiled(program, history)
        for number, call in enumerate([*program.calls, *program.calls[:3]]):
            tl.seed(number)
            expected = program(*call)
            tl.seed(number)
            for found, wanted in zip(compiled(*call), expected, strict=True):
                scale = abs(wanted.numpy()).max() + 1
                tolerance = scale * (1e-4 if program.dtype is np.float32 else 1e-10)
                np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=0, atol=tolerance, strict=True)
    return len(program.calls), len(history.samples)
