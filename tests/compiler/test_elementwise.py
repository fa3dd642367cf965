import itertools

import numpy as np
import pytest

import tinygrad_lite as tl
from tinygrad_lite.compiler.codegen import elementwise
from tinygrad_lite.compiler.codegen.approximations import LARGEST_ANGLE
from tinygrad_lite.compiler.ir import target
from tinygrad_lite.compiler.ir.operations import KINDS, LIBRARY, is_native
from tinygrad_lite.ops.primitive import PRIMITIVES

DTYPES = [np.bool_, np.int8, np.uint8, np.int32, np.int64, np.uint64, np.float32, np.float64]
APPROXIMATED = [np.exp, np.expm1, np.log, np.log1p, np.tanh, np.sin, np.cos]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 100.0, -1e30, np.inf, -np.inf, np.nan]


def edge_values(dtype):
    if np.dtype(dtype).kind == "f":
        limits = np.finfo(dtype)
        return np.array([*SPECIAL, limits.max, -limits.tiny, limits.smallest_subnormal], dtype)
    if dtype is np.bool_:
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 7, 64, limits.max, limits.min, limits.min + 1, max(limits.min, -1)], dtype)


def assert_agree(found, expected, name, is_rounded, has_signs=True):
    assert found.dtype == expected.dtype, name
    if is_rounded and found.dtype.kind == "f":
        limits = np.finfo(found.dtype)
        np.testing.assert_allclose(found, expected, 4 * limits.eps, 2 * limits.smallest_subnormal, err_msg=name)
    else:
        np.testing.assert_array_equal(found, expected, err_msg=name)
    if has_signs:
        np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]), err_msg=name)


def native_ufuncs(dtype):
    for name, primitive in PRIMITIVES.items():
        ufunc = getattr(np, name, None)
        is_ufunc = primitive.kind == "elementwise" and isinstance(ufunc, np.ufunc)
        if is_ufunc and is_native(name, [np.dtype(dtype)] * ufunc.nin, np.dtype(dtype), 1):
            yield ufunc


@pytest.mark.parametrize("dtype", DTYPES)
@np.errstate(all="ignore")
def test_every_native_operation_matches_numpy_on_edge_values(dtype, processor):
    a, b = np.array(list(itertools.product(edge_values(dtype), repeat=2)), dtype).T
    ufuncs = list(native_ufuncs(dtype))

    def apply_all(a, b):
        return [ufunc(*(a, b)[: ufunc.nin]) for ufunc in ufuncs]

    for ufunc, found, expected in zip(ufuncs, tl.jit(apply_all)(a, b), apply_all(a, b), strict=True):
        is_rounded = ufunc in APPROXIMATED or ufunc.__name__ in LIBRARY
        # Which of 0.0 and -0.0 is NumPy's maximum depends on the processor.
        has_signs = ufunc not in (np.maximum, np.minimum) or target.host().is_x86
        assert_agree(found, expected, ufunc.__name__, is_rounded, has_signs)


@pytest.mark.parametrize("dtype", DTYPES)
@np.errstate(all="ignore")
def test_every_rewrite_matches_numpy_on_edge_values(dtype):
    constants = [0, 1, 2, 3, 4, 0.5, -0.5, -1.0, -2.0, -0.0]
    x = edge_values(dtype)

    def apply_all(x, half):
        results = {f"power {each}": x**each for each in constants} | {f"times {each}": x * each for each in constants}
        return results | {"square": np.square(x), "power at run time": x**half}

    found = tl.jit(apply_all)(x, 0.5)
    for name, expected in apply_all(x, 0.5).items():
        assert_agree(found[name], expected, name, is_rounded=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_relu_gives_a_positive_zero(dtype, processor):
    found = tl.jit(lambda x: np.exp(-1 / tl.relu(-x)))(np.array([0, -0.0, np.nan], dtype))
    np.testing.assert_array_equal(found, [0, 0, np.nan])


@pytest.mark.parametrize("source", [*DTYPES, np.float16])
def test_casts_match_numpy(source, processor):
    x = np.array([0, 1, 2.75, 100, 127] * 4).astype(source)
    targets = [*DTYPES, np.float16]
    for found, dtype in zip(tl.jit(lambda x: [x.astype(each) for each in targets])(x), targets, strict=True):
        np.testing.assert_array_equal(found, x.astype(dtype), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", APPROXIMATED)
@np.errstate(all="ignore")
def test_approximations_are_within_three_ulp_over_the_whole_range(function, dtype, processor):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    any_bits = np.frombuffer(rng.bytes(200_000 * limits.bits // 8), dtype)
    scales = [np.log(limits.max) * 1.05, 20, 2, 0.01]
    x = np.concatenate([any_bits, *[rng.uniform(-scale, scale, 50_000).astype(dtype) for scale in scales]])
    exact = function(x.astype(np.longdouble))
    found, rounded = tl.jit(function)(x), exact.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    normal = finite & (abs(rounded) > 4 * limits.tiny)
    assert (abs(found - exact) / np.spacing(abs(rounded)))[normal].max() <= 3
    assert abs(found - exact)[finite & ~normal].max(initial=0) <= 4 * limits.tiny


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [np.sin, np.cos])
def test_sines_are_within_three_ulp_at_their_zeros_and_peaks(function, dtype, processor):
    quarter_turns = np.arange(LARGEST_ANGLE, dtype=np.longdouble)  # These reach well beyond the largest angle.
    x = (quarter_turns * np.arccos(np.longdouble(0))).astype(dtype)
    exact = function(x.astype(np.longdouble))
    assert (abs(tl.jit(function)(x) - exact) / np.spacing(abs(exact.astype(dtype)))).max() <= 3


def test_a_sine_keeps_the_sign_of_zero_and_ignores_its_neighbours():
    x, sine = -np.linspace(0, 9, 64), tl.jit(np.sin)
    among_huge = np.where(np.arange(64) % 2, 1e30, x)
    assert np.signbit(sine(x)[0])
    np.testing.assert_array_equal(sine(among_huge)[::2], sine(x)[::2])


@pytest.mark.parametrize("divisor", [-7, -1, 0, 1, 8])
@np.errstate(all="ignore")
def test_division_by_a_constant_matches_numpy(divisor, processor):
    x = np.concatenate([edge_values(np.int64), np.arange(-20, 20)])
    np.testing.assert_array_equal(tl.jit(lambda x: divmod(x, divisor))(x), divmod(x, divisor))


@pytest.mark.parametrize("function", [np.sin, np.cos, lambda x: x.astype(int) // 3, lambda x: x.astype(int) % 3])
def test_large_arrays_need_no_numpy(function):
    assert "NumPy" not in tl.jit(function).plan(np.ones(1000))


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.uint64])
def test_comparison_with_an_integer_outside_the_dtype(dtype):
    def compare(x):
        bounds = -1, -100, 300, 2**63, 2**64, -(2**63) - 1
        return [each for bound in bounds for each in (x > bound, x == bound, np.less_equal(bound, x))]

    np.testing.assert_array_equal(tl.jit(compare)(edge_values(dtype)), compare(edge_values(dtype)))


def test_relu_after_a_product_has_no_negative_zero():
    x, bias = np.array([[-0.0], [-1.0], [np.nan]]), np.array([-0.0, 0.0])
    found = tl.jit(lambda x, bias: 1 / tl.relu(x @ np.ones((1, 2)) + bias))(x, bias)
    np.testing.assert_array_equal(found, [[np.inf] * 2, [np.inf] * 2, [np.nan] * 2])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint64])
@pytest.mark.parametrize("mode", ["wrap", "clip"])
def test_take_brings_indices_of_any_dtype_into_range(mode, dtype):
    table, indices = np.arange(300.0), np.array([0, 7, 127, -1, -128]).astype(dtype)
    expected = np.take(table, indices, mode=mode)
    np.testing.assert_array_equal(tl.jit(lambda *both: np.take(*both, mode=mode))(table, indices), expected)
    np.testing.assert_array_equal(np.take(tl.Tensor(table), indices, mode=mode).numpy(), expected)


def test_traced_arrays_promote_as_numpy_does():
    x, whole = np.ones(2, np.float32), np.array([2**24 + 1, 0])
    for function in (lambda x, whole: np.concatenate([x, whole]), lambda x, whole: np.stack([x, x]) @ whole):
        np.testing.assert_array_equal(tl.jit(function)(x, whole), function(x, whole), strict=True)
    assert tl.jit(lambda x, k: np.result_type(x, k))(tl.Tensor(x), 0.5) == np.float32


def test_the_floating_point_mode_is_restored():
    tl.jit(lambda x: x * x)(np.ones(3))
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_each_native_operation_has_an_emitter():
    assert {(name, kind) for name, kinds in KINDS.items() for kind in kinds} == elementwise._EMITTERS.keys()
