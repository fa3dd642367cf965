"""Random arrays, and random operations on them."""

import numpy as np

import tinygrad_lite as tl
from tinygrad_lite.ops.convolution import correlation

WHOLE = [np.int32, np.int64, np.uint8, np.bool_]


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


def random_operation(rng, x, extents, floats):
    """A function of two values, with its options drawn to suit the first."""
    axes, keepdims, key, shape = _axes(rng, x), bool(rng.integers(2)), _key(rng, x), _reshaped(rng, x)
    order, scalar, axis = rng.permutation(x.ndim).tolist(), pick(rng, [2, -1, 0.25, 8.0]), int(rng.integers(-1, 1))
    dtype = pick(rng, [*floats * 2, np.int32, np.int64])
    weights = random_array(rng, (*x.shape[-1:], pick(rng, extents)), floats[0])
    row = random_array(rng, x.shape[rng.integers(x.ndim + 1) :], pick(rng, [*floats * 3, *WHOLE]))
    taps = random_array(rng, (1, pick(rng, [1, 3, 20]), x.shape[1] if x.ndim == 3 else 1, 2), floats[0])
    mixing = random_array(rng, x.shape[-1:] * 2, floats[0]) / 4
    picks = rng.integers(-1, 2, (pick(rng, extents), 3))
    side = pick(rng, ["left", "right"])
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
            lambda a, b: np.cumsum(a, axis),
            lambda a, b: np.cumprod(np.where(a > 1, -1, np.where(a < -1, a, 1)), axis),
            lambda a, b: np.sort(a, axis),
            lambda a, b: np.argsort(a, axis, kind="stable"),
            lambda a, b: np.searchsorted(np.sort(b.ravel()[:20]), a, side),
            lambda a, b: a + np.floor(tl.random.random(a.shape) * 4),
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


def fitted(value, like):
    """The elements of a value, repeated or cut short, in the shape and dtype of another."""
    if value.dtype.kind == "f" and like.dtype.kind != "f":
        value = np.where(abs(value) < 100, value, 0).astype(np.int32)
    if not value.size:
        return tl.Tensor(np.ones(like.shape, like.dtype))
    if value.shape != like.shape[like.ndim - value.ndim :]:
        key = slice(like.size) if like.size <= value.size else np.arange(like.size) % value.size
        value = value.ravel()[key].reshape(like.shape)
    return np.broadcast_to(value.astype(like.dtype), like.shape)


def rounded(value):
    """Small multiples of a quarter again, so that a loop stays exact. Gradients pass straight through the rounding."""
    if value.dtype.kind != "f":
        return value
    value = np.clip(value, -4, 4)
    return value + (np.floor(value * 4) / 4 - value).detach()


def random_update(rng, x):
    """A function that sets or adds to a part of an array like `x`, given it, a value, and an index of any size."""
    key, method, kind = _key(rng, x), pick(rng, ["set", "add"]), rng.integers(4) if x.size and x.ndim else 0
    if kind == 0:
        x[key]  # A key that does not suit must raise now, and not in a branch that only a later call takes.

    def update(array, value, index):
        if kind == 0:
            where = key
        elif kind == 1:
            where = ..., (index + np.array([0, 1, 0])) % array.shape[-1]
        else:
            where = index % len(array)
        return getattr(array.at[where], method)(fitted(value, array[where]))

    return update
