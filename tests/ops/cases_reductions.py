"""Reductions, scans, statistics, sorting and sampled functions."""

import numpy as np
from hypothesis import strategies as st

from tests.ops.table import FLAG, POSITIVE, Case, a_mask, an_axis, an_axis_or_none, each, one_of, some_axes

REDUCING = {"axis": some_axes, "keepdims": FLAG}
ROWS = {"axis": one_of(-1, None), "keepdims": FLAG}
METHODS = one_of("linear", "lower", "higher", "nearest", "midpoint")


def skipping_nan(name, **options):
    def function(xp, a, **options):
        return getattr(xp, name)(with_nan(xp, a), **options)

    return Case(name, "#4", function, **{"torch": False, **options})


def with_nan(xp, a):
    """The first two elements of each row stay numbers, and any other above 1 becomes NaN."""
    return xp.where((a > 1) & (xp.arange(4) > 1), xp.nan, a)


def increasing(x):
    return np.cumsum(abs(x) + 0.5) - 3


def methods(xp, a):
    reductions = a.sum(0), a.mean(), a.max(0), a.min(-1), a.prod(0), a.var(), a.std(), a.cumsum(0), a.cumprod(1)
    return *reductions, a.argmax(0), a.argmin(), a.argsort(), a.any(), a.all(0)


CASES = [
    *each("sum count_nonzero", "*n", **REDUCING),
    *each("any all", torch=False, **REDUCING),
    Case("prod", "*n", **ROWS),
    *each("mean max min amax amin var", "#", **REDUCING),
    *each("ptp average", "#N", **REDUCING),
    *[Case(f"{name} of any rank", torch=False, **REDUCING) for name in ("sum", "prod")],
    Case("std", "#3", ties=False, ddof=one_of(0, 1), **ROWS),
    Case("var with a correction", "#3", correction=one_of(1, 0.5), torch=False, **ROWS),
    *[
        Case(
            f"{name} by its ddof",
            "#3 1",
            lambda xp, a, b, f=name: getattr(xp, f)(a + b, -1, ddof=b[0] / 3),
            ties=False,
            torch=False,
        )
        for name in ("var", "std")
    ],
    Case("var about a mean", "#3", lambda xp, a: xp.var(a, -1, mean=xp.mean(a, -1, keepdims=True)), torch=False),
    *[
        Case(f"{name} with where", where=a_mask, initial=one_of(1, -2), torch=False, **REDUCING)
        for name in ("sum", "prod", "max", "min")
    ],
    *[Case(f"{name} with where", "#3", where=np.arange(3) > 0, torch=False, **ROWS) for name in ("mean", "var", "all")],
    Case("weighted average", "NM NM", lambda xp, a, w, **o: xp.average(a, weights=w, **o), domain=(1, 3), **REDUCING),
    Case("average along an axis", "NM N", lambda xp, a, w: xp.average(a, 0, w, returned=True), domain=(1, 3)),
    Case("reduction methods", "N3", methods, ties=False),
    *each("cumsum cumprod", axis=an_axis_or_none),
    Case("cumprod of a long vector", "7", domain=(-1, 1)),
    *each("cumulative_sum cumulative_prod", "*n", axis=an_axis, include_initial=FLAG),
    *each("argmax argmin", "#", axis=an_axis_or_none, keepdims=FLAG),
    Case("sort", "*n", axis=an_axis_or_none),
    Case("sort descending", "*n", axis=an_axis_or_none, descending=True, torch=False),
    Case("argsort descending", "*n", axis=an_axis_or_none, stable=True, descending=True, torch=False),
    Case(
        "top_k",
        "#3",
        lambda xp, a, k, **options: xp.top_k(a, k, **options),
        k=one_of(2, 3, 0),
        axis=one_of(-1, None),
        mode=one_of("largest", "smallest"),
        ties=False,
        torch=False,
    ),
    Case("minmax", "#N", **REDUCING, torch=False),
    Case("minmax with bounds", "*n", axis=an_axis_or_none, initial=one_of((-1, 2), 0), torch=False),
    Case("partition descending", "*3", lambda xp, a: xp.partition(a, 0, descending=True)[..., 0], torch=False),
    Case("argsort", "*n", axis=an_axis_or_none, kind="stable"),
    Case("partition", "*3", lambda xp, a, k: xp.partition(a, k)[..., k], k=one_of(0, 1, -1), torch=False),
    Case("argpartition", "*3", lambda xp, a: xp.argpartition(a, 1)[..., 1], ties=False, torch=False),
    Case("searchsorted", "n *", prepare=lambda a, v: (np.sort(a), v), side=one_of("left", "right")),
    *each("nonzero flatnonzero argwhere", "*n", static=False),
    Case("median", "#N", **ROWS),
    Case("median over several axes", "#N", torch=False, **REDUCING),
    Case("quantile", "#N", q=one_of(0.3, 0.0, 1.0, [0.25, 0.8]), method=METHODS, torch=False, **REDUCING),
    Case("quantile by q", "N4 m", prepare=lambda a, q: (a, abs(q) / 4), axis=1, integers=False),
    Case("percentile", "#N", q=one_of(30.0, [10.0, 75.0]), torch=False, **REDUCING),
    Case("cov", "N3", rowvar=True, bias=FLAG),
    Case("cov of columns", "3N 3M", rowvar=False, ddof=one_of(None, 0), torch=False),
    Case("corrcoef", "N4", prepare=lambda a: [a + 8 * np.arange(4)]),
    skipping_nan("nansum", torch=lambda torch, a, **o: with_nan(torch, a).nansum(**o), **ROWS),
    skipping_nan("nanmean", torch=lambda torch, a, **o: with_nan(torch, a).nanmean(**o), **ROWS),
    *[skipping_nan(name, **ROWS) for name in ("nanprod", "nanvar", "nanmax", "nanmin", "nanargmax", "nanargmin")],
    skipping_nan("nanmedian", **ROWS),
    skipping_nan("nanquantile", q=one_of(0.3, 1.0, [0.25, 0.8]), method=METHODS, **ROWS),
    skipping_nan("nanpercentile", q=one_of(30.0, [10.0, 75.0]), **ROWS),
    skipping_nan("nanstd", ties=False, **ROWS),
    *[skipping_nan(name, axis=an_axis_or_none) for name in ("nancumsum", "nancumprod")],
    *each("add.reduce multiply.reduce logical_and.reduce logical_or.reduce", "n*", keepdims=FLAG),
    *each("maximum.reduce minimum.reduce fmax.reduce fmin.reduce", "N#", axis=an_axis),
    Case("logaddexp.reduce", "N#", integers=False),
    *each("add.accumulate multiply.accumulate", "*n", axis=an_axis),
    Case("maximum.accumulate", "5*", torch=lambda torch, a: a.cummax(0).values),
    Case("minimum.accumulate", "5*", torch=lambda torch, a: a.cummin(0).values),
    Case("logaddexp.accumulate", "5*", integers=False, torch=lambda torch, a: a.logcumsumexp(0)),
    *each("add.outer subtract.outer multiply.outer maximum.outer minimum.outer equal.outer", "* n"),
    *each("divide.outer power.outer hypot.outer", "* n", domain=(1, 3)),
    Case("diff", "*n", n=one_of(1, 2, 0), axis=an_axis),
    Case("diff with ends", "nm  nk", lambda xp, a, first, last: xp.diff(a, prepend=first, append=last)),
    Case("ediff1d", "* n ", integers=False),
    Case("trapezoid", "*N", dx=0.5, axis=an_axis, torch=lambda torch, y, dx, axis: torch.trapezoid(y, dx=dx, dim=axis)),
    Case("trapezoid over points", "Nm N", axis=0, torch=lambda torch, y, x, axis: torch.trapezoid(y, x, dim=axis)),
    Case("trapezoid over a grid", "mN mN", torch=lambda torch, y, x: torch.trapezoid(y, x)),
    Case("gradient", "34", axis=an_axis_or_none, edge_order=one_of(1, 2)),
    Case("gradient with a step", "4 ", domain=(1, 3), edge_order=one_of(1, 2), torch=False),
    Case(
        "gradient over points",
        "n4 4",
        prepare=lambda f, x: (f, 2 * increasing(x)),
        axis=1,
        edge_order=one_of(1, 2),
        torch=lambda torch, f, x, axis, edge_order: torch.gradient(f, spacing=[x], dim=axis, edge_order=edge_order),
    ),
    Case(
        "interp",
        "* N N",
        prepare=lambda x, xp, fp: (x, increasing(xp), fp),
        integers=False,
        left=one_of(None, 5.0),
        right=one_of(None, -5.0),
    ),
    Case("interp with a period", "* N N", prepare=lambda x, xp, fp: (4 * x, increasing(xp), fp), period=13, ties=False),
    Case("unwrap", "*4", axis=an_axis, period=one_of(2 * np.pi, 2.0), discont=one_of(None, 4.0), ties=False),
    *[
        Case(f"{name} {shapes}", shapes, mode=one_of("full", "same", "valid"), torch=False)
        for name in ("convolve", "correlate")
        for shapes in ("N M", "4 N", "N 4")
    ],
    *[Case(f"{name} in full", "4 N", mode="full") for name in ("convolve", "correlate")],
    Case("polyval", "n *"),
    *each("polyadd polysub", "N M"),
    Case("polyder", "4", m=st.integers(0, 3)),
    Case("polyint", "N", m=one_of(1, 2), k=one_of(None, 1.5, [1, 2])),
    Case(
        "polyfit",
        "4 4n 4",
        lambda xp, x, y, w, deg: xp.polyfit(x, y[:, 0] if y.shape[1] == 1 else y, deg, w=w),
        prepare=lambda x, y, w: (increasing(x), np.concatenate([y, w[:, None]], 1), w),
        domain=POSITIVE,
        deg=one_of(1, 0, 2),
        integers=False,
        torch=False,
    ),
]
