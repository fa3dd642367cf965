import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_lite as tl
from tests.compiler.operations import random_array
from tinygrad_lite.compiler.ir.costs import matmul_tile

extents = st.integers(0, 20) | st.integers(21, 150)


def test_products_are_exact_at_every_size_and_layout(processor):
    @given(extents, extents, extents, st.sampled_from([(), (3,), (2, 2)]), st.integers(0, 1000))
    def check(rows, inner, columns, batch, seed):
        rng = np.random.default_rng(seed)
        dtype = [np.float32, np.float32, np.float64, np.int32][seed % 4]
        a, b = random_array(rng, (*batch, rows, inner), dtype), random_array(rng, (*batch[1:], inner, columns), dtype)

        def products(a, b):
            return a @ b, np.maximum(b.mT @ a.mT + 1, 0), (a.mT.copy().mT @ b.mT.copy().mT).mT * 2

        for found, expected in zip(tl.jit(products)(a, b), products(a, b), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)

    check()


@pytest.mark.parametrize("shape", [(300, 700, 530), (70, 5000, 9), (3, 9000, 130), (1000, 40, 1100)])
def test_large_products(shape, processor):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, part).astype(np.float32) for part in (shape[:2], shape[1:]))
    found = tl.jit(lambda a, b, c: (a @ b, a @ c.T))(a, b, np.ascontiguousarray(b.T))
    np.testing.assert_array_equal(found, [a @ b] * 2)


def test_long_float32_sums_do_not_drift():
    x = np.full((1_000_000, 2), 0.1, np.float32)
    means = tl.jit(lambda x: (x.mean(axis=0), x.mean(), x.T @ np.ones_like(x) / len(x)))(x)
    for mean in means:
        np.testing.assert_allclose(mean, 0.1, rtol=5e-5)


@given(st.integers(1, 100), st.integers(1, 100), st.sampled_from([16, 32]))
def test_a_tile_fits_in_the_registers(rows, vectors, registers):
    height, width = matmul_tile(rows, vectors, registers)
    assert 1 <= height <= rows
    assert 1 <= width <= vectors
    assert height * width + width + 1 <= registers
