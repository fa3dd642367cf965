import numpy as np
import pytest
import scipy.special

import tinygrad_lite as tl
from tinygrad_lite.ops.primitive import PRIMITIVES, Primitive

X = np.array([[2.0, -1.0], [0.5, 3.0]], np.float32)


@pytest.mark.parametrize("kind", ["elementwise", "other"])
def test_a_primitive_gets_no_rule_from_its_name(kind):
    ours = dict(PRIMITIVES)
    cubes = [Primitive(name, lambda x: x**3, kind=kind) for name in ours]
    cubes += [Primitive(name, lambda x: x**3, kind=kind, listed=False) for name in ("row", "stack", "carry", "total")]
    assert ours == PRIMITIVES
    for found in tl.jit(lambda x: [cube(x) for cube in cubes])(X):
        np.testing.assert_array_equal(found, X**3, strict=True)


def test_a_ufunc_under_the_name_of_another_stays_itself():
    disguised = Primitive("sqrt", np.negative, kind="elementwise")
    np.testing.assert_array_equal(tl.jit(disguised)(X), -X)


def test_a_custom_gradient_gets_no_rule_from_its_name():
    @tl.custom_gradient
    def square(x):
        return x**3, lambda g: 3 * g * x**2

    np.testing.assert_array_equal(tl.jit(square)(tl.Tensor(X)).numpy(), X**3)


@pytest.mark.parametrize("scale", [scipy.special.xlogy, Primitive("scale", lambda x, k: x * k, listed=False)])
def test_python_numbers_do_not_widen_an_op_that_numpy_runs(scale):
    for found in tl.jit(lambda x, k: (scale(x, k), scale(x, 0.1)))(X, 0.1):
        np.testing.assert_array_equal(found, scale(X, 0.1), strict=True)
