"""Compiled attention of one query over a cache: the eager result, at the cost of the blocks that are visible."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_lite as tl
from tests.compiler.stress import tune
from tests.nn.twins import normal
from tinygrad_lite import nn
from tinygrad_lite.compiler.cores import sharding


def attend(q, k, v, mask):
    return nn.attention(q, k, v, mask)


def assert_equals_eager(compiled, *arguments):
    assert_allclose(compiled(*arguments).numpy(), attend(*arguments).numpy(), atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("queries", "keys", "mask"),
    [((), (64,), ()), ((2, 3), (2, 3, 5), (2, 1, 1)), ((2, 3), (2, 1, 40), (1,)), ((3,), (2, 3, 101), (2, 3, 1))],
)
def test_any_mask_gives_the_eager_result(queries, keys, mask):
    q, k, v = normal(*queries, 1, 4), normal(*keys, 4), normal(*keys, 3)
    compiled, slots = tl.jit(attend), np.arange(keys[-1])
    for start, stop in (0, 0), (0, 1), (0, 32), (0, 33), (35, 70), (0, 200):
        ends = stop - np.arange(np.prod(mask, dtype=int)).reshape(*mask, 1)
        assert_equals_eager(compiled, q, k, v, (start <= slots) & (slots < ends))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("flaw", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_counts_only_where_it_is_visible(flaw):
    compiled = tl.jit(attend)
    for which, row in (0, 0), (1, 3), (1, 20), (1, 68), (2, 3), (2, 20), (2, 68):
        arrays = [normal(2, 1, 4), normal(2, 70, 4), normal(2, 70, 4)]
        arrays[which][0, row, 1] = flaw
        for filled in 0, 10, 70:
            assert_equals_eager(compiled, *arrays, np.arange(70) < filled)


def test_the_query_gets_its_gradient_despite_hidden_nan():
    q, k, v, mask = normal(2, 1, 4), normal(2, 100, 4), normal(2, 100, 4), np.arange(100) < 40
    k[:, 40:] = v[:, 40:] = np.nan
    gradient = tl.grad(lambda *arguments: (attend(*arguments) ** 2).sum())
    assert_allclose(tl.jit(gradient)(q, k, v, mask), gradient(q, k, v, mask), atol=1e-12, equal_nan=False)


def test_a_mask_that_does_not_fit_is_refused():
    with pytest.raises(tl.ShapeError, match="does not fit"):
        tl.jit(attend)(normal(1, 4), normal(64, 4), normal(64, 4), np.ones((2, 64), bool))


def test_a_decoding_step_touches_the_cache_only_in_branches_and_is_traced_once(traces, monkeypatch):
    tune(monkeypatch, shard_cycles=2000)
    ours, theirs = (tl.Tensor(np.zeros((8, 256, 6))) for _ in range(2))

    def step(cache, position, x):
        cache.assign(cache.at[:, position].set(x))
        return nn.attention(x[:, None], cache, cache, np.arange(256) <= position)

    compiled = tl.jit(lambda position, x: step(ours, position, x))
    with sharding(2):
        for position, x in zip(np.arange(40), normal(40, 8, 6), strict=True):
            assert_allclose(compiled(position, x).numpy(), step(theirs, position, x).numpy(), atol=1e-12)
        assert len(traces) == 1
        lines = [line.strip() for line in compiled.plan(position, x).splitlines()]
    start = lines.index("repeat 8 times:")
    assert lines[start - 1].startswith("parallel in 2 shards")
    assert lines[start + 1] == "if:"
    assert not any("12288" in line or "8, 256" in line for line in lines)
