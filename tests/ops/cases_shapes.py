"""Rearranging, joining, indexing and padding."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays, basic_indices, integer_array_indices

from tests.ops.table import FLAG, Case, a_mask, an_axis, an_axis_or_none, each, one_of, some_axes
from tinygrad_lite.ops.convolution import correlation

OFFSETS = one_of(0, 1, -1, 2, -4)
WIDTHS = one_of(1, (2, 0), ((0, 1), (3, 2)), ((4, 0), (0, 0)))


def of_list(name, shapes, **options):
    return Case(name, shapes, lambda xp, *inputs, **options: getattr(xp, name)(list(inputs), **options), **options)


def basic_keys(a, *others):
    return basic_indices(a.shape, allow_newaxis=True)


def array_keys(a, *others):
    return integer_array_indices(a.shape, result_shape=one_of((3,), (2, 2), (0,), ()))


def mixed_keys(a, *others):
    """Keys for shape (3, 2, 3) that mix arrays with slices, integers, masks and new axes."""
    entries = one_of([1, 1], slice(None), -1, slice(None, None, -1), [[0], [-1]], slice(1, None))
    masks = one_of((..., [True, False, True]), (1, [False, True]), ([0, 2], ..., [True, False, True]), True, (0, False))
    keys = st.lists(entries, min_size=1, max_size=3).flatmap(
        lambda key: st.builds(
            lambda place, extra: (*key[:place], *extra, *key[place:]), st.integers(0, 3), one_of((), (None,), (...,))
        )
    )
    return keys | masks


def assigned(a, value, key):
    result = a.copy()
    result[key] = value * np.cos(np.arange(result[key].size, dtype=a.dtype)).reshape(result[key].shape)
    return result


def added(a, value, key):
    result = a.copy()
    np.add.at(result, key, value * np.cos(np.arange(result[key].size, dtype=a.dtype)).reshape(result[key].shape))
    return result


def update(method, reference, name, shapes, keys):
    def function(xp, a, value, key):
        shape = np.empty(a.shape)[key].shape
        return getattr(a.at[key], method)(value * np.cos(np.arange(np.prod(shape), dtype=a.dtype)).reshape(shape))

    return Case(
        f"{method} at {name}", shapes + " ", function, reference=reference, torch=False, integers=False, key=keys
    )


def positions(a, *others):
    return arrays(int, one_of((3,), (), (2, 2), (0,)), elements=st.integers(-min(a.shape), min(a.shape) - 1))


def array_methods(xp, a):
    rearranged = a.T, a.reshape(-1, 1), a.reshape((1, -1)), a.transpose(1, 0), a.flatten(), a.ravel(), a.squeeze()
    return *rearranged, a.swapaxes(0, 1), a.take([0, 0], 1), a.repeat(2, 0), a.diagonal(), a.trace(), list(a)


KEYS = [("a basic key", "*n", basic_keys), ("arrays", "N#", array_keys), ("a mixed key", "323", mixed_keys)]
KEYS += [("a mask", "*n", a_mask)]

CASES = [
    *[
        Case(f"index by {name}", shapes, lambda xp, a, key: a[key], key=keys, torch=False)
        for name, shapes, keys in KEYS
    ],
    Case(
        "index in several ways", "33", lambda xp, a: (a[1], a[:, 1:], a[[0, 0, 2]], a[[0, 1], [2, 2]], a[None, ..., 0])
    ),
    Case("index by a computed mask", "*n", lambda xp, a: a[a > 0], static=False, ties=False),
    Case("index by computed positions", "Nm N", lambda xp, a, b: a[xp.argsort(b)], ties=False),
    *[update(method, reference, *key) for method, reference in (("set", assigned), ("add", added)) for key in KEYS],
    Case(
        "reshape",
        "nmk",
        lambda xp, a, order: xp.reshape(a, a.shape[::-1], order=order),
        order=one_of("C", "F"),
        torch=False,
    ),
    Case("array methods", "NM", array_methods),
    *each("ravel squeeze atleast_1d atleast_2d atleast_3d"),
    Case("atleast_2d of several", "* n"),
    Case("transpose", "*n", axes=lambda a: st.none() | st.permutations(range(a.ndim))),
    *each("matrix_transpose linalg.matrix_transpose", "*nm"),
    Case("swapaxes", "*n", axis1=an_axis, axis2=an_axis),
    Case("moveaxis", "*n", source=an_axis, destination=an_axis),
    Case("rollaxis", "*n", axis=an_axis, start=an_axis, torch=False),
    Case("expand_dims", axis=one_of(0, -1, (0, -1))),
    Case("broadcast_to", "1n", shape=lambda a: one_of((2, 3, a.shape[1]), (0, a.shape[1]))),
    Case("broadcast_arrays", "* * *"),
    of_list("concatenate", "nk mk 1k", axis=one_of(0, -2, None)),
    of_list("stack", "nm nm", axis=one_of(0, 1, -1)),
    of_list("vstack", "nk k"),
    of_list("hstack", "kn km"),
    of_list("dstack", "nm nmk"),
    of_list("column_stack", "n nk"),
    Case("hstack of numbers", " n", lambda xp, a, b: xp.hstack([a, 1, b, [a, 2]]), torch=False),
    Case("append", "nk mk", axis=one_of(None, 0)),
    Case("block", "NM NK 1M K", lambda xp, a, b, c, d: xp.block([[a, b], [c, d]]), torch=False),
    *[
        Case(name, shapes, lambda xp, a, cuts, name=name: getattr(xp, name)(a, cuts), cuts=one_of(2, [1, 3], [0]))
        for name, shapes in (
            ("split", "4n"),
            ("array_split", "3n"),
            ("vsplit", "4n"),
            ("hsplit", "n4"),
            ("dsplit", "n14"),
        )
    ],
    Case("unstack", "N#", axis=an_axis, torch=lambda torch, a, axis: a.unbind(axis)),
    Case("take", "N#", indices=positions, axis=an_axis_or_none),
    Case("take out of range", "N#", indices=[7, -5, 1], axis=an_axis, mode=one_of("wrap", "clip"), torch=False),
    Case("take_along_axis", "N3", lambda xp, a, i: xp.take_along_axis(a, xp.asarray(i), 1), i=one_of([[0, 2, 2, 1]])),
    Case("compress", "3n", lambda xp, a: xp.compress([True, False, True], a, 0), torch=False),
    Case("extract", "*", lambda xp, a, mask: xp.extract(mask, a), mask=a_mask, torch=False),
    Case("delete", "33", obj=one_of(1, [0, -1], slice(1, None)), axis=an_axis_or_none),
    Case("insert", "3n n", lambda xp, a, b, at: xp.insert(a, at, b, 0), at=one_of(1, [0, 3], [2]), torch=False),
    Case("repeat", repeats=one_of(2, 0, 1), axis=an_axis_or_none),
    Case("repeat unevenly", "n3", repeats=[2, 0, 1], axis=1),
    Case("tile", reps=one_of(2, (2, 1), (1, 0, 2), ())),
    Case("resize", new_shape=one_of((2, 4), 1, 0), torch=False),
    Case("roll", "*n", shift=one_of(1, -4, 0), axis=some_axes),
    Case("flip", axis=some_axes),
    *each("flipud fliplr", "nm*"),
    Case("rot90", "nmk", k=st.integers(-2, 5), axes=one_of((0, 1), (2, 0))),
    Case(
        "apply_along_axis",
        "N#",
        lambda xp, a, axis: xp.apply_along_axis(lambda v: xp.outer(v, v), axis, a),
        axis=an_axis,
        torch=False,
    ),
    Case(
        "lib.stride_tricks.sliding_window_view",
        "n4",
        window_shape=one_of(2, 3, 1, 4),
        axis=1,
        torch=lambda torch, a, window_shape, axis: a.unfold(axis, window_shape, 1),
    ),
    Case("lib.stride_tricks.sliding_window_view of two axes", "34", window_shape=one_of((2, 2), (1, 3))),
    *each("diag diagflat", "n", k=OFFSETS),
    Case("diag of a matrix", "nm", k=OFFSETS),
    *each("diagonal trace", "nmk", offset=OFFSETS, axis1=one_of(0, -1), axis2=1),
    *each("linalg.diagonal linalg.trace", "*nm", offset=OFFSETS, torch=False),
    *each("tril triu", "*nm", k=OFFSETS),
    Case("meshgrid", "n m 2", indexing=one_of("xy", "ij"), sparse=FLAG),
    Case("linspace", "* *", num=one_of(4, 1, 0), endpoint=FLAG, axis=one_of(0, -1), torch=False),
    Case("linspace with its step", " ", num=3, endpoint=FLAG, retstep=True, torch=False),
    Case("logspace", "* *", num=3, base=one_of(10.0, 2.0), axis=one_of(0, -1), domain=(-1, 1), torch=False),
    Case("geomspace", "* *", num=one_of(4, 1), endpoint=FLAG, domain=(1, 4), torch=False),
    Case("vander", "n", N=one_of(None, 4, 0), increasing=FLAG, torch=False),
    Case("pad with zeros", "nm", pad_width=WIDTHS, torch=False),
    Case("pad with values", "nm 2", lambda xp, a, v, w: xp.pad(a, w, constant_values=v), w=WIDTHS, torch=False),
    *[Case(f"pad {mode}", "NM", pad_width=WIDTHS, mode=mode, torch=False) for mode in ("edge", "wrap")],
    Case("pad linear_ramp", "NM", pad_width=WIDTHS, mode="linear_ramp", end_values=(1, -2), torch=False),
    *[
        Case(f"pad {mode}", "NM", pad_width=WIDTHS, mode=mode, reflect_type=one_of("even", "odd"), torch=False)
        for mode in ("reflect", "symmetric")
    ],
    *[
        Case(f"pad {mode}", "NM", pad_width=WIDTHS, mode=mode, stat_length=one_of(None, 2, (1, 2)), torch=False)
        for mode in ("mean", "median", "maximum", "minimum")
    ],
    *[
        Case(
            f"pad as {theirs}",
            "N3",
            lambda xp, a, mode=ours: xp.pad(a, ((0, 0), (2, 1)), mode),
            torch=lambda torch, a, mode=theirs: torch.nn.functional.pad(a, (2, 1), mode),
        )
        for ours, theirs in (
            ("constant", "constant"),
            ("reflect", "reflect"),
            ("edge", "replicate"),
            ("wrap", "circular"),
        )
    ],
]

CASES += [
    Case(
        "correlation",
        "N1C5 1OC2",
        lambda xp, x, kernel, **options: correlation(x, kernel, **options),
        reference=lambda x, kernel, stride, dilation, padding: np.einsum(
            "ngcpk,gock->ngop",
            np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0),) * 3 + padding), dilation[0] + 1, -1)[
                ..., :: stride[0], :: dilation[0]
            ],
            kernel,
        ),
        stride=one_of((1,), (2,)),
        dilation=one_of((1,), (2,)),
        padding=one_of(((0, 0),), ((2, 1),)),
        torch=False,
    )
]
