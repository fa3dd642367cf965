"""Our functions take NumPy's arguments, so a release of NumPy that adds one fails here."""

import inspect

import numpy as np
import pytest

import tinygrad_lite as tl
from tests.ops.comparing import assert_same
from tinygrad_lite.ops.primitive import OVERRIDES
from tinygrad_lite.ops.signatures import HINT_ARGUMENTS, positional_names

# As in docs/functions.md.
UNSUPPORTED = {
    "corrcoef": {"dtype"},
    "cov": {"fweights", "aweights", "dtype"},
    "polyfit": {"full", "cov"},
    "sliding_window_view": {"writeable"},
    **{name: {"initial", "where"} for name in ("nanmax", "nanmin")},
    **{name: {"weights"} for name in ("quantile", "percentile", "nanquantile", "nanpercentile")},
}
FUNCTIONS = [each for each in OVERRIDES if not isinstance(getattr(each, "__self__", each), np.ufunc)]


def test_names_positions_and_defaults_are_numpys():
    for function in FUNCTIONS:
        name, ours, theirs = function.__name__, inspect.signature(OVERRIDES[function]), inspect.signature(function)
        named = {
            key: each
            for key, each in theirs.parameters.items()
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        }
        if not any(each.kind == each.VAR_KEYWORD for each in ours.parameters.values()):
            assert set(named) - {*ours.parameters, *HINT_ARGUMENTS, "out", "casting"} == UNSUPPORTED.get(name, set()), (
                name
            )
        for our_name, their_name in zip(positional_names(ours), positional_names(theirs), strict=False):
            assert our_name == their_name or their_name not in named, name
        for key in named.keys() & ours.parameters.keys():
            default = named[key].default
            is_open = repr(default) == "<no value>" or ours.parameters[key].default is None
            assert is_open or ours.parameters[key].default == default, (name, key)


@pytest.mark.parametrize("mode", [lambda f: f, tl.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.reshape(x, -1, copy=True) + x.reshape(-1, copy=False),
        lambda x: np.sum(x, 0, None, None, True),
        lambda x: np.copy(a=x, order="F") + np.real(val=x) + np.zeros_like(x, None, "C", subok=False, device="cpu"),
        lambda x: np.median(x + 0, 1, overwrite_input=True),
        lambda x: np.stack([x, x], casting="same_kind"),
        lambda x: np.partition(x, 0, descending=True)[:, 0] + np.partition(x, 0, -1, "introselect")[:, 0],
        lambda x: np.sort(x, descending=True),
        lambda x: np.top_k(x, 2),
        lambda x: x.argsort(stable=True, descending=True),
        lambda x: np.argsort(x > 0, stable=True, descending=True),
        lambda x: np.argsort(np.where(x > 0, 127, -128).astype(np.int8), stable=True, descending=True),
    ],
)
def test_calls_give_numpys_results(f, mode):
    x = np.array([[1, np.nan, 3], [-2, 5, 0]])
    assert_same(mode(f)(tl.Tensor(x)), f(x), 0)


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: np.stack([x, x], casting="no"), TypeError, "casting"),
        (lambda x: np.zeros_like(x, device="gpu"), TypeError, "device"),
        (lambda x: np.sort(x, order="name"), TypeError, "order"),
        (lambda x: np.top_k(x, 3), ValueError, "k=3"),
        (lambda x: np.top_k(x, 1, mode="top"), ValueError, "largest"),
    ],
)
def test_an_argument_that_would_have_an_effect_is_not_ignored(f, error, message):
    with pytest.raises(error, match=message):
        f(tl.Tensor([1.0, 2.0]))
