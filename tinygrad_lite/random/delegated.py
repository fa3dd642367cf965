"""Distributions that NumPy samples, with a seed from the stream. Most need rejection sampling."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_lite.autograd.tensor import Tensor, as_tensor, wrap
from tinygrad_lite.errors import RangeError
from tinygrad_lite.ops.primitive import ArrayType, Primitive, Shape, Value, as_array
from tinygrad_lite.ops.shapes import as_shape
from tinygrad_lite.random.continuous import location_scale
from tinygrad_lite.random.stream import next_bits, sample_shape
from tinygrad_lite.state import read

# For each distribution of vectors, the position of the parameter that has their length.
_VECTOR_PARAMETERS = {"dirichlet": 0, "multinomial": 1, "multivariate_hypergeometric": 0}


def _draw(seed: Value, *parameters: Value, name: str, size: Shape | None, dtype: DTypeLike) -> Value:
    try:
        return np.asarray(getattr(np.random.default_rng(seed.item()), name)(*parameters, size), dtype)
    except ValueError as error:
        raise _refusal(name, error) from None


def _draw_type(seed: Value, *parameters: Value, name: str, size: Shape | None, dtype: DTypeLike) -> ArrayType:
    shapes, event = [each.shape for each in parameters], ()
    if (position := _VECTOR_PARAMETERS.get(name)) is not None:
        shapes[position], event = shapes[position][:-1], shapes[position][-1:]
    try:
        return (np.broadcast_shapes(*shapes) if size is None else size) + event, np.dtype(dtype)
    except ValueError as error:
        raise _refusal(name, error) from None


def _refusal(name: str, error: ValueError) -> RangeError:
    return RangeError(f"{name} cannot be drawn with these arguments: {error}")


draw = Primitive("draw", _draw, shape_rule=_draw_type, listed=False)


def sample_with_numpy(name: str, size: Any, *parameters: Value, dtype: DTypeLike = np.int64) -> Tensor:
    """Sample with the method `name` of NumPy's Generator. No gradient reaches the parameters."""
    values = [read(each) if isinstance(each, Tensor) else as_array(each) for each in parameters]
    return wrap(draw(next_bits(()), *values, name=name, size=None if size is None else as_shape(size), dtype=dtype))


def _sample_floats(name: str, size: Any, *parameters: Value, dtype: DTypeLike = np.float32) -> Tensor:
    for parameter in parameters:
        if isinstance(parameter, Tensor):
            parameter._refuse_to_drop_gradient(f"tl.random.{name} has no derivative for this parameter, so it")
    return as_tensor(sample_with_numpy(name, size, *parameters, dtype=np.float64), dtype)


def standard_gamma(shape: Value, size: Any = None, dtype: DTypeLike = np.float32) -> Tensor:
    """Gamma numbers with mean and variance `shape`."""
    return _sample_floats("standard_gamma", size, shape, dtype=dtype)


def gamma(shape: Value, scale: Value = 1.0, size: Any = None) -> Tensor:
    """Gamma numbers with mean `shape * scale`. Gradients reach `scale`."""
    return location_scale(lambda size: standard_gamma(shape, size), 0.0, scale, sample_shape(size, shape, scale))


def beta(a: Value, b: Value, size: Any = None) -> Tensor:
    """Beta samples, with a density in proportion to x^(a − 1) · (1 − x)^(b − 1)."""
    return _sample_floats("beta", size, a, b)


def chisquare(df: Value, size: Any = None) -> Tensor:
    """Chi-square samples: the sum of `df` squared normal numbers."""
    return _sample_floats("chisquare", size, df)


def dirichlet(alpha: Value, size: Any = None) -> Tensor:
    """Dirichlet samples: vectors of probabilities, in proportion to `alpha` on average."""
    return _sample_floats("dirichlet", size, alpha)


def f(dfnum: Value, dfden: Value, size: Any = None) -> Tensor:
    """F samples: the ratio of two chi-square numbers, each over its degrees of freedom."""
    return _sample_floats("f", size, dfnum, dfden)


def noncentral_chisquare(df: Value, nonc: Value, size: Any = None) -> Tensor:
    """`chisquare`, of normal numbers whose squared means add up to `nonc`."""
    return _sample_floats("noncentral_chisquare", size, df, nonc)


def noncentral_f(dfnum: Value, dfden: Value, nonc: Value, size: Any = None) -> Tensor:
    """`f`, with a noncentral numerator."""
    return _sample_floats("noncentral_f", size, dfnum, dfden, nonc)


def pareto(a: Value, size: Any = None) -> Tensor:
    """Pareto numbers of the second kind, which start at 0."""
    return _sample_floats("pareto", size, a)


def power(a: Value, size: Any = None) -> Tensor:
    """Samples in [0, 1] with the density a · x^(a − 1)."""
    return _sample_floats("power", size, a)


def standard_cauchy(size: Any = None) -> Tensor:
    """Cauchy samples: the ratio of two normal numbers."""
    return _sample_floats("standard_cauchy", size)


def standard_t(df: Value, size: Any = None) -> Tensor:
    """Student's t with `df` degrees of freedom."""
    return _sample_floats("standard_t", size, df)


def triangular(left: Value, mode: Value, right: Value, size: Any = None) -> Tensor:
    """Numbers whose density rises in a line from `left` to `mode` and falls to `right`."""
    return _sample_floats("triangular", size, left, mode, right)


def vonmises(mu: Value, kappa: Value, size: Any = None) -> Tensor:
    """Von Mises samples: angles with mode `mu` and concentration `kappa`."""
    return _sample_floats("vonmises", size, mu, kappa)


def wald(mean: Value, scale: Value, size: Any = None) -> Tensor:
    """Inverse Gaussian numbers."""
    return _sample_floats("wald", size, mean, scale)


def weibull(a: Value, size: Any = None) -> Tensor:
    """Weibull samples: exponential numbers to the power 1 / `a`."""
    return _sample_floats("weibull", size, a)


def geometric(p: Value, size: Any = None) -> Tensor:
    """The number of trials up to the first success."""
    return sample_with_numpy("geometric", size, p)


def hypergeometric(ngood: Value, nbad: Value, nsample: Value, size: Any = None) -> Tensor:
    """The number of good items in a sample without replacement."""
    return sample_with_numpy("hypergeometric", size, ngood, nbad, nsample)


def logseries(p: Value, size: Any = None) -> Tensor:
    """Positive integers k, with probability in proportion to p^k / k."""
    return sample_with_numpy("logseries", size, p)


def multinomial(n: Value, pvals: Value, size: Any = None) -> Tensor:
    """How often each outcome comes up in `n` trials."""
    return sample_with_numpy("multinomial", size, n, pvals)


def negative_binomial(n: Value, p: Value, size: Any = None) -> Tensor:
    """The number of failures before the `n`th success."""
    return sample_with_numpy("negative_binomial", size, n, p)


def poisson(lam: Value = 1.0, size: Any = None) -> Tensor:
    """Poisson samples with mean `lam`."""
    return sample_with_numpy("poisson", size, lam)


def zipf(a: Value, size: Any = None) -> Tensor:
    """Positive integers k, with probability in proportion to 1 / k^a."""
    return sample_with_numpy("zipf", size, a)


def multivariate_hypergeometric(colors: Value, nsample: Value, size: Any = None) -> Tensor:
    """How many items of each colour are in a sample without replacement."""
    return sample_with_numpy("multivariate_hypergeometric", size, colors, nsample)
