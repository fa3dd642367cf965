"""Random NumPy programs, for comparing compiled code with eager code."""

import contextlib

import numpy as np

import tinygrad_lite as tl
from tinygrad_lite.ops.convolution import correlation

EXTENTS = [0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 17, 33, 70]
DTYPES = [np.float32] * 4 + [np.float64] * 3 + [np.int32, np.int64, np.uint8, np.bool_]
LARGEST = 20_000
# These round differently in the two modes, so they come last, where no comparison can magnify that.
ENDINGS = [
    tl.relu,
    tl.sigmoid,
    tl.gelu,
    lambda x: np.tanh(x * 1.0),
    lambda x: tl.softmax(x, x.ndim - 1 if x.ndim else None),
]


def random_array(rng, shape, dtype, special=False):
    """Small multiples of a quarter, on which most arithmetic is exact, in any memory layout."""
    values = rng.integers(-8, 9, shape) / (4 if np.dtype(dtype).kind == "f" else 1)
    array = np.asarray(abs(values) if dtype is np.uint8 else values > 0 if dtype is np.bool_ else values).astype(dtype)
    if special and array.dtype.kind == "f":
        array = np.where(rng.random(shape) < 0.1, rng.choice([np.nan, np.inf, -np.inf], shape), array).astype(dtype)
    layout = rng.integers(3) if array.ndim else 0
    return np.asfortranarray(array) if layout == 1 else np.repeat(array, 2, -1)[..., ::-2] if layout == 2 else array


def pick(rng, options):
    return options[rng.integers(len(options))]


def _axes(rng, x):
    return pick(rng, [None, tuple(axis for axis in range(x.ndim) if rng.random() < 0.5)])


def _key(rng, x):
    def entry(extent):
        ends = rng.integers(-extent - 1, extent + 2, 2).tolist()
        choices = [slice(None), slice(*ends), slice(None, None, pick(rng, [-1, 2, -3]))]
        if extent:
            choices += [int(rng.integers(-extent, extent)), rng.integers(-extent, extent, pick(rng, [3, (2, 1), 19]))]
        return pick(rng, choices)

    return tuple(entry(extent) for extent in x.shape[: rng.integers(x.ndim + 1)])


def _reshaped(rng, x):
    factor = pick(rng, [1, 2, 3, 4])
    return pick(rng, [(x.size,), (factor, x.size // factor), (x.size // factor, 1, factor), x.shape[::-1]])


def _operation(rng, x):
    """A function of two values, with its options drawn to suit the first."""
    axes, keepdims, key, shape = _axes(rng, x), bool(rng.integers(2)), _key(rng, x), _reshaped(rng, x)
    order, dtype, scalar = rng.permutation(x.ndim).tolist(), pick(rng, DTYPES[:-2]), pick(rng, [2, -1, 0.25, 8.0])
    weights = random_array(rng, (*x.shape[-1:], pick(rng, EXTENTS)), np.float32)
    row, axis = random_array(rng, x.shape[rng.integers(x.ndim + 1) :], pick(rng, DTYPES)), int(rng.integers(-1, 1))
    taps = random_array(rng, (1, pick(rng, [1, 3, 20]), x.shape[1] if x.ndim == 3 else 1, 2), np.float32)
    mixing = random_array(rng, x.shape[-1:] * 2, np.float32) / 4
    picks = rng.integers(-1, 2, (pick(rng, EXTENTS), 3))
    sliding = {"stride": (pick(rng, [1, 2]),), "dilation": (pick(rng, [1, 2]),), "padding": ((2, 1),)}
    return pick(
        rng,
        [
            lambda a, b: a + b,
            lambda a, b: a - b,
            lambda a, b: a * b,
            lambda a, b: a + row,
            lambda a, b: a * row,
            lambda a, b: a * scalar,
            lambda a, b: np.maximum(a, b),
            lambda a, b: np.minimum(a, scalar),
            lambda a, b: np.where(a > b, a, b * 2),
            lambda a, b: (a <= b) ^ (a != 1),
            lambda a, b: abs(a),
            lambda a, b: tl.relu(a),
            lambda a, b: a // 2 + a % 2,
            lambda a, b: np.where(abs(a) < 100, a, 0).astype(dtype),
            lambda a, b: a.sum(axis=axes, keepdims=keepdims),
            lambda a, b: a.max(axis=axes, keepdims=keepdims),
            lambda a, b: a - a.min(axis=axes, keepdims=True),
            lambda a, b: a @ weights,
            lambda a, b: a @ weights,
            lambda a, b: a.reshape(-1, a.shape[-1])[picks].swapaxes(0, 1) @ weights,
            lambda a, b: a @ b,
            lambda a, b: a @ b.mT,
            lambda a, b: a.mT @ b,
            lambda a, b: a.transpose(order),
            lambda a, b: a.reshape(shape),
            lambda a, b: a[key],
            lambda a, b: a[..., None],
            lambda a, b: np.broadcast_to(a, (3, *a.shape)),
            lambda a, b: np.concatenate([a, b, a], axis),
            lambda a, b: np.stack([a, b], axis),
            lambda a, b: a.at[key].add(1),
            lambda a, b: np.pad(a, 1),
            lambda a, b: np.concatenate(np.array_split(a, 3, axis)[::-1], axis),
            lambda a, b: correlation(a.reshape(len(a), 1, taps.shape[2], -1) * 0.5, taps, **sliding),
            lambda a, b: tl.scan(lambda c, x: (c * 0.5 + x, c), b[0] * 1.0, a * 1.0, reverse=keepdims)[1],
            lambda a, b: tl.scan(lambda c, x: (np.clip(c @ mixing + x, -2, 2), c), a * 1.0, np.stack([a, b, a]) * 1.0)[
                1
            ],
            lambda a, b: tl.scan(lambda c, _: (c[::-1] * 0.5 + b, c.sum(-1)), a * 1.0, length=3)[keepdims],
            lambda a, b: tl.scan(lambda c, x: (np.maximum(c, x) * 0.5, None), a[0] * 1.0, b * 1.0)[0],
        ],
    )


def random_program(seed):
    """A function that returns values and their gradients, and arguments for it."""
    rng = np.random.default_rng(seed)
    shape = tuple(pick(rng, EXTENTS) for _ in range(rng.integers(4)))
    special = rng.random() < 0.2
    arguments = [random_array(rng, shape[rng.integers(2) * i :], pick(rng, DTYPES), special) for i in range(3)]
    arguments[2] = pick(rng, [arguments[2], arguments[2], arguments[0]])
    values, steps = [tl.Tensor(argument) for argument in arguments], []
    for _ in range(rng.integers(2, 24)):
        first, second = (int(len(values) * rng.random() ** 0.5) for _ in range(2))
        operation = _operation(rng, values[first])
        try:
            value = operation(values[first], values[second])
        except ValueError, TypeError, IndexError, OverflowError:
            continue  # The operands do not suit this operation.
        if value.size <= LARGEST and value.ndim <= 5:
            values.append(value)
            steps.append((operation, first, second))
    kept = {len(values) - 1, *rng.integers(len(values), size=2).tolist()}
    ending = pick(rng, ENDINGS)

    def program(*arrays):
        inputs = [tl.Tensor(array, requires_grad=array.dtype.kind == "f" and not special) for array in arrays]
        values = list(inputs)
        for operation, first, second in steps:
            values.append(operation(values[first], values[second]))
        outputs = [values[place] for place in sorted(kept)]
        outputs.append(ending(outputs[-1]))
        if losses := [output.sum() for output in outputs if output.requires_grad]:
            sum(losses).backward()
        return [*outputs, *[each.grad for each in inputs if each.grad is not None]]

    return program, arguments


@contextlib.contextmanager
def on_threads(count):
    usual = tl.get_num_threads()
    tl.set_num_threads(count)
    try:
        yield
    finally:
        tl.set_num_threads(usual)


@np.errstate(all="ignore")
def check_program(seed):
    program, arguments = random_program(seed)
    compiled = tl.jit(program)
    with on_threads(1):
        alone = [each.numpy() for each in compiled(*arguments)]
    with on_threads(3):
        shared = [each.numpy() for each in compiled(*arguments)]
    for eager, one, several in zip(program(*arguments), alone, shared, strict=True):
        assert_close(one, eager.numpy())
        np.testing.assert_array_equal(several, one)


def assert_close(found, expected):
    """Equal but for the rounding of sums in another order, which is relative to the largest value in play."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected)
    else:
        scale = abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5 * scale)
