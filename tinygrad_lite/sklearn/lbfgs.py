"""The solver "lbfgs": SciPy's minimiser on a compiled objective and gradient."""

import warnings
from typing import Any

import numpy as np
import scipy.optimize
from scipy.sparse import issparse
from sklearn.exceptions import ConvergenceWarning

from tinygrad_lite.autograd.modes import recording, set_mode
from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.jit.function import jit
from tinygrad_lite.sklearn.network import Network, Rows
from tinygrad_lite.training.tables import Array

# SciPy also stops once the objective falls by less than this in a step.
_SMALLEST_GAIN = 1e7 * np.finfo(np.float64).eps
# A column whose largest value lies in this range is left as it is, and so takes scikit-learn's path.
_WELL_SCALED = 0.5, 32.0


def minimize(network: Network, rows: Rows, max_iter: int, max_fun: int, tol: float) -> tuple[float, int]:
    """Leave the network at a minimum over all rows, and return the objective there and the number of iterations."""
    parameters = network.parameters()
    ends = np.cumsum([parameter.size for parameter in parameters])
    inputs, targets = rows.inputs_and_targets(network.dtype)
    x, y = Tensor(inputs), [Tensor(each) for each in targets]
    scales = np.ones(ends[-1])
    scales[: ends[0]] = np.tile(_column_scales(rows, network.alpha.item()), len(parameters[0]))

    def move_to(point: Array) -> None:
        for parameter, values in zip(parameters, np.split(point / scales, ends[:-1]), strict=True):
            parameter.assign(values.reshape(parameter.shape))

    @jit
    def differentiate() -> tuple[Tensor, Tensor]:
        network.zero_grad()
        objective = network.objective(network(x), y)
        objective.backward()
        return objective, _flat([parameter.grad for parameter in parameters])

    def value_and_gradient(point: Array) -> tuple[float, Array]:
        move_to(point)
        with set_mode(recording, True):
            objective, gradient = differentiate()
        return objective.item(), gradient.numpy() / scales

    # Near a minimum the gain goes as the square of the gradient, so this keeps a small `tol` from being overruled.
    options = {"maxiter": max_iter, "maxfun": max_fun, "gtol": tol, "ftol": min(_SMALLEST_GAIN, tol**2)}
    start = _flat(parameters).numpy() * scales
    result = scipy.optimize.minimize(value_and_gradient, start, method="L-BFGS-B", jac=True, options=options)
    if not np.isfinite(result.fun):
        raise FloatingPointError("The cost is not finite.")
    if not result.success:
        message = f"lbfgs did not converge in {result.nit} iterations ({result.message}). Raise max_iter or scale X."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    move_to(result.x)
    return network.reported_objective(network(x), y).item(), min(result.nit, max_iter)


def _column_scales(rows: Rows, alpha: float) -> Array:
    """A diagonal preconditioner for the first layer. Without it, the weights of small columns would seem converged."""
    largest, smallest = [each.toarray().ravel() if issparse(each) else each for each in (rows.x.max(0), rows.x.min(0))]
    sizes = np.hypot(np.maximum(largest, -smallest), np.sqrt(alpha / len(rows.y)))  # The penalty adds curvature too.
    is_kept = (sizes == 0) | (sizes == np.clip(sizes, *_WELL_SCALED))
    return np.asarray(np.where(is_kept, 1, sizes), np.float64)


def _flat(tensors: list[Any]) -> Any:
    return np.concatenate([tensor.ravel() for tensor in tensors])
