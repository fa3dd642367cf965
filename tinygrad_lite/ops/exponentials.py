"""Exponentials and logarithms."""

import math

import numpy as np

from tinygrad_lite.ops.chain_rule import chain, chain_over
from tinygrad_lite.ops.primitive import Value, from_ufunc


def _logaddexp_weight(own: Value, other: Value, exponential: np.ufunc) -> Value:
    """The fraction of exponential(own) + exponential(other) that is due to `own`."""
    # Equal infinities have no difference. As in logsumexp, -inf then gets nothing.
    difference = np.where(np.isinf(own) & (own == other), -np.minimum(own, 0), other - own)
    return 1 / (1 + exponential(difference))


exp = from_ufunc(np.exp, lambda g, y, x: chain(g, y), quiet=True)
# y + 1 would round to zero long before exp(x) does.
expm1 = from_ufunc(np.expm1, lambda g, y, x: chain(g, np.exp(x)), quiet=True)
log = from_ufunc(np.log, lambda g, y, x: chain_over(g, x), quiet=True)
log1p = from_ufunc(np.log1p, lambda g, y, x: chain_over(g, 1 + x), quiet=True)
tanh = from_ufunc(np.tanh, lambda g, y, x: chain(g, 1 - y * y))
exp2 = from_ufunc(np.exp2, lambda g, y, x: chain(g, y * math.log(2)), quiet=True)
log2 = from_ufunc(np.log2, lambda g, y, x: chain(g, math.log2(math.e) / x), quiet=True)
log10 = from_ufunc(np.log10, lambda g, y, x: chain(g, math.log10(math.e) / x), quiet=True)
logaddexp = from_ufunc(
    np.logaddexp,
    lambda g, y, a, b: chain(g, _logaddexp_weight(a, b, np.exp)),
    lambda g, y, a, b: chain(g, _logaddexp_weight(b, a, np.exp)),
    quiet=True,
)
logaddexp2 = from_ufunc(
    np.logaddexp2,
    lambda g, y, a, b: chain(g, _logaddexp_weight(a, b, np.exp2)),
    lambda g, y, a, b: chain(g, _logaddexp_weight(b, a, np.exp2)),
    quiet=True,
)
