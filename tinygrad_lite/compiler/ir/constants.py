"""What a graph records about the value of a constant, though its program takes any."""

import numpy as np

# Even the square root of a float32 subnormal is smaller than this.
_SMALLEST_SIZABLE = float(np.finfo(np.float32).tiny) ** 0.5


def is_sizable(constant: np.ndarray | np.generic) -> bool:
    """Whether a constant is a scalar that dwarfs any subnormal, as the epsilon of a denominator does."""
    return constant.ndim == 0 and abs(float(constant)) >= _SMALLEST_SIZABLE
