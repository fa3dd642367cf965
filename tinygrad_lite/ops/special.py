"""The error function, which NumPy lacks, and the normal CDF."""

import math

import numpy as np

from tinygrad_lite.ops.arithmetic import as_inexact, astype
from tinygrad_lite.ops.chain_rule import chain
from tinygrad_lite.ops.primitive import Primitive, Value
from tinygrad_lite.ops.temporaries import blocked

# Least-squares fits to log(1 - erf(x)) / x, highest power first, weighted so that the relative error of erf is even.
# They hold up to 4 and 6, where erf has rounded to 1, and give it to within 3 units in the last place.
# fmt: off
_FLOAT32_COEFFICIENTS = (
    -4.06104488e-05, 0.000380224521, -0.00124950713, -0.00020869026, 0.0193235968, -0.102814932, -0.636616448,
    -1.12837921,
)
_FLOAT64_COEFFICIENTS = (
    1.2114635969993588e-14, -3.2183519597896915e-13, 2.1750727581665857e-12, 3.024267473464316e-11,
    -7.958181333046351e-10, 8.749157286935569e-09, -6.169765629311403e-08, 3.083861306864741e-07,
    -1.1196288218448977e-06, 2.8448240596041488e-06, -4.074435577482853e-06, -2.3058711996565493e-06,
    2.8958463052488073e-05, -6.408219294297056e-05, -2.6043772092567836e-05, 0.000590174282793406,
    -0.0016962164901532849, 0.0002091960846833401, 0.01912844688890222, -0.10277260329669005, -0.6366197723676716,
    -1.1283791670955123,
)
# fmt: on


def _log_erfc(x: Value) -> Value:
    """log(1 - erf(|x|)), in float32 or float64."""
    coefficients, limit = (_FLOAT32_COEFFICIENTS, 4.0) if x.dtype == np.float32 else (_FLOAT64_COEFFICIENTS, 6.0)
    size = np.minimum(abs(x), limit)
    logarithm = size * coefficients[0]
    for coefficient in coefficients[1:]:
        logarithm = (logarithm + coefficient) * size
    return logarithm


@blocked
def _erf(x: Value) -> Value:
    if x.dtype == np.float16:
        return astype(_erf(astype(x, np.float32)), np.float16)
    return np.expm1(_log_erfc(x)) * -np.sign(x)


def _normal_cdf(x: Value) -> Value:
    return 0.5 + 0.5 * erf_p(x * math.sqrt(0.5))


@blocked
def _eager_normal_cdf(x: Value) -> Value:
    """Adding 0.5 discards the digits that `expm1` would keep, and NumPy's `exp` is several times faster."""
    if x.dtype == np.float16:
        return _normal_cdf(x)
    return 0.5 + (0.5 - 0.5 * np.exp(_log_erfc(x * math.sqrt(0.5)))) * np.sign(x)


def normal_density(x: Value) -> Value:
    """The density of the standard normal distribution."""
    return np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


erf_p = Primitive("erf", _erf, lambda g, y, x: chain(g, np.exp(-x * x) * (2 / math.sqrt(math.pi))), definition=_erf)
# As one node, it keeps three large arrays out of the graph of each GELU.
normal_cdf = Primitive(
    "normal_cdf",
    _eager_normal_cdf,
    lambda g, y, x: chain(g, normal_density(x)),
    definition=_normal_cdf,
)


def erf(x: Value) -> Value:
    """2 / √π times the integral of exp(-t²) from 0 to `x`."""
    return erf_p(as_inexact(x))
