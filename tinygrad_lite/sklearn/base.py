"""The base class of both estimators: their parameters and the fitting procedure."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn import neural_network
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, column_or_1d, validate_data

from tinygrad_lite.errors import positive_sizes
from tinygrad_lite.sklearn import lbfgs
from tinygrad_lite.sklearn.heads import HEADS
from tinygrad_lite.sklearn.network import ACTIVATIONS, Network, Rows, Weights
from tinygrad_lite.sklearn.stochastic import Batches, StochasticSolver, resolve_batch_size
from tinygrad_lite.training.tables import Array

# Adam squares gradients that grow with the square of the data, so float32 needs room for a fourth power.
_FLOAT32_LIMIT = 1e7


@dataclass(eq=False, repr=False, kw_only=True)
class BaseMLP(BaseEstimator):
    """A multilayer perceptron. Subclasses say how targets are encoded and predictions decoded."""

    solver: Literal["adam", "sgd", "lbfgs"] = "adam"
    alpha: float = 1e-4
    batch_size: int | Literal["auto"] = "auto"
    learning_rate: Literal["constant", "invscaling", "adaptive"] = "constant"
    learning_rate_init: float = 1e-3
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: int | np.random.RandomState | None = None
    tol: float = 1e-4
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    dropout: float = 0.0
    precision: Literal["auto", "float32", "float64"] = "auto"

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **neural_network.MLPClassifier._parameter_constraints,
        "activation": [StrOptions(set(ACTIVATIONS))],
        "dropout": [Interval(Real, 0, 1, closed="left")],
        "precision": [StrOptions({"auto", "float32", "float64"})],
    }

    def fit(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> Self:
        """Train on the rows of `X`: from fresh weights or, with `warm_start`, from those of the last fit."""
        self._validate_params()
        if self.solver == "lbfgs" and self.dropout:
            raise ValueError("lbfgs needs a cost that is not random. Use dropout with solver='adam' or 'sgd'.")
        rows = self._begin(X, y, sample_weight, is_first=not (self.warm_start and self.__sklearn_is_fitted__()))
        self._start_run(rows)
        with _explaining_divergence():
            (self._fit_lbfgs if self.solver == "lbfgs" else self._fit_stochastic)(rows)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        # Machine code does not pickle. The weights and the optimizer's state are all that `partial_fit` needs.
        return {name: None if name == "_descent" else value for name, value in super().__getstate__().items()}

    def _encode(self, y: Any, weights: Array | None, is_first: bool, classes: Any) -> tuple[Array, Array | None]:
        """The targets as the head takes them, and the weight of each row."""
        raise NotImplementedError

    def _describe_outputs(self, y: Array) -> tuple[str, int]:
        """The name of the head for these encoded targets, and the width of the last layer."""
        raise NotImplementedError

    def _check_stochastic(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError("lbfgs needs all rows at once. For partial_fit, use solver='adam' or 'sgd'.")
        return True

    def _partial_fit(self, X: Any, y: Any, sample_weight: ArrayLike | None, classes: Any = None) -> Self:
        if self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True. Score held-out rows between calls.")
        if is_first := not self.__sklearn_is_fitted__():
            self._validate_params()
        rows = self._begin(X, y, sample_weight, is_first, classes)
        if is_first:
            self._start_run(rows)
        solver = self._resume_solver(rows.x)
        # Calls of ever new sizes would each compile a program for one use.
        repeats = len(rows.y) == self._last_size and not issparse(rows.x)
        with _explaining_divergence():
            loss = solver.run_epoch(Batches(rows, self._dtype, self._generator), compiles=repeats)
        self._record_epoch(solver, loss, len(rows.y), None)
        self._save_state(solver, solver.network.weights())
        self._descent: StochasticSolver | None = None if issparse(rows.x) else solver
        self._last_size: int = len(rows.y)
        return self

    def _outputs(self, X: Any) -> Array:
        """The last layer's raw outputs."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", reset=False)
        return self._weights().outputs(X, self.activation)

    def _begin(self, X: Any, y: Any, sample_weight: ArrayLike | None, is_first: bool, classes: Any = None) -> Rows:
        """Check the data, and initialize the weights or check that they fit it."""
        if is_first and self.__sklearn_is_fitted__():
            del self.coefs_  # If this fit fails, old weights must not be read with new classes.
        rows = self._checked(X, y, sample_weight, is_first, classes)
        head, outputs = self._describe_outputs(rows.y)
        sizes = [rows.x.shape[1], *_hidden_sizes(self.hidden_layer_sizes), outputs]
        if is_first:
            self._initialize(sizes, rows.x.dtype)
        elif sizes != (earlier := [len(self.coefs_[0]), *map(len, self.intercepts_)]):
            raise ValueError(f"Layers of sizes {earlier} cannot go on as {sizes}. Call fit with warm_start=False.")
        self.out_activation_, self.n_outputs_, self.n_layers_, self.n_iter_ = head, outputs, len(sizes), 0
        return rows

    def _checked(self, X: Any, y: Any, sample_weight: ArrayLike | None, is_first: bool, classes: Any) -> Rows:
        floats = (np.float64, np.float32)
        X, y = validate_data(self, X, y, accept_sparse="csr", multi_output=True, dtype=floats, reset=is_first)
        if y.shape[1:] == (1,):
            y = column_or_1d(y, warn=True)
        weights = None if sample_weight is None else _check_sample_weight(sample_weight, X, ensure_non_negative=True)
        rows = Rows(X, *self._encode(y, weights, is_first, classes))
        if rows.weights is None or rows.weights.all():
            return rows
        if not rows.weights.any():
            raise ValueError("The weight of every row is zero. Give some a sample_weight and class_weight above zero.")
        return rows.select(np.flatnonzero(rows.weights))  # A batch of only weightless rows would have no mean.

    def _initialize(self, sizes: list[int], dtype: Any) -> None:
        generator = check_random_state(self.random_state)
        self.coefs_, self.intercepts_ = Weights.draw(sizes, self.activation, dtype, generator)
        self._splitter = copy.deepcopy(generator)
        self._generator = np.random.default_rng(generator.randint(2**63, dtype=np.int64))
        self._descent = None
        self.loss_curve_: list[float] = []
        self.t_, self._stalled_epochs = 0, 0
        self.best_loss_: float | None = None
        self.best_validation_score_: float | None = None
        self.validation_scores_: list[float] | None = None

    def _fit_lbfgs(self, rows: Rows) -> None:
        network = self._network(rows.x)
        self.loss_, self.n_iter_ = lbfgs.minimize(network, rows, self.max_iter, self.max_fun, self.tol)
        self._set_weights(network.weights())
        self._descent = None
        self._log(f"Iteration {self.n_iter_}, loss = {self.loss_:.8f}")

    def _fit_stochastic(self, rows: Rows) -> None:
        rows, held_out = self._split(rows) if self.early_stopping else (rows, None)
        if (solver := self._kept_solver(rows.x)) is not None:
            solver.restart()
        solver = solver or StochasticSolver(self._network(rows.x), self.get_params(deep=False))
        self._descent = None  # In case this run fails.
        data = Batches(rows, self._dtype, self._generator)
        try:
            for _ in range(self.max_iter):
                if self._record_epoch(solver, solver.run_epoch(data), len(data), held_out):
                    break
            else:
                message = f"Training was still improving after max_iter={self.max_iter} epochs. Raise it to converge."
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
        except KeyboardInterrupt:
            warnings.warn("Training was interrupted. The estimator keeps what it has learned.", stacklevel=3)
        self._save_state(solver, self._weights() if self.early_stopping else solver.network.weights())
        self._descent = solver if self.warm_start and not issparse(rows.x) else None

    def _split(self, rows: Rows) -> tuple[Rows, Rows]:
        """Rows to train on and to score. A warm start gets the same, or it would score rows that it has learned."""
        is_binary = self.out_activation_ == "logistic" and self.n_outputs_ == 1
        training, held_out = train_test_split(
            np.arange(len(rows.y)),
            test_size=self.validation_fraction,
            random_state=copy.deepcopy(self._splitter),
            stratify=rows.y if is_binary else None,
        )
        if len(held_out) < 2:
            raise ValueError("The validation set is too small to score. Raise validation_fraction, or add rows.")
        return rows.select(training), rows.select(held_out)

    def _record_epoch(self, solver: StochasticSolver, loss: float, row_count: int, held_out: Rows | None) -> bool:
        """Bring the attributes and the rate up to date, and say whether training has converged."""
        self.loss_, self.n_iter_, self.t_ = loss, self.n_iter_ + 1, self.t_ + row_count
        self.loss_curve_.append(loss)
        self._log(f"Iteration {self.n_iter_}, loss = {loss:.8f}")
        gain = self._gain_in_loss() if held_out is None else self._gain_in_score(solver.network.weights(), held_out)
        self._stalled_epochs = 0 if gain >= self.tol else self._stalled_epochs + 1
        if solver.adjust_rate(self.t_, is_stalled=self._stalled_epochs > self.n_iter_no_change):
            self._log(f"Progress has stalled, so the learning rate is now {solver.optimizer.lr:g}.")
            self._stalled_epochs = 0
        return self._stalled_epochs > self.n_iter_no_change

    def _gain_in_loss(self) -> float:
        best = np.inf if self.best_loss_ is None else self.best_loss_
        self.best_loss_ = min(best, self.loss_)
        return best - self.loss_

    def _gain_in_score(self, weights: Weights, held_out: Rows) -> float:
        """How much better than the best so far these weights score. The best are kept."""
        outputs = weights.outputs(held_out.x, self.activation)
        score = HEADS[self.out_activation_].score(outputs, held_out.y, held_out.weights)
        self._log(f"Validation score: {score:f}")
        best = -np.inf if self.best_validation_score_ is None else self.best_validation_score_
        self.validation_scores_ = [*(self.validation_scores_ or ()), score]
        if score > best:
            self.best_validation_score_ = score
            self._set_weights(weights)
        return score - best

    def _resume_solver(self, x: Any) -> StochasticSolver:
        """A solver in the state that the previous call left."""
        if (solver := self._kept_solver(x)) is None:
            self._validate_params()
            solver = StochasticSolver(self._network(x), self.get_params(deep=False))
            solver.resume(self._optimizer_state, with_rate=self._first_rate == self.learning_rate_init)
        return solver

    def _kept_solver(self, x: Any) -> StochasticSolver | None:
        """The previous call's solver if it still applies, because tracing a step takes longer than running it."""
        if (solver := self._descent) is None or issparse(x) or solver.network.dtype != self._dtype:
            return None
        if any(getattr(self, name) is not value for name, value in solver.settings.items() if name != "max_iter"):
            return None
        solver.network.load(self._weights())
        return solver

    def _save_state(self, solver: StochasticSolver, weights: Weights) -> None:
        self._set_weights(weights)
        self._optimizer_state, self._first_rate = solver.optimizer.state_dict(), self.learning_rate_init

    def _start_run(self, rows: Rows) -> None:
        """Choose the precision, and forget any earlier optimizer."""
        self._dtype = self._automatic_precision(rows) if self.precision == "auto" else self.precision
        self._last_size = 0
        self._optimizer_state, self._first_rate = {}, self.learning_rate_init

    def _automatic_precision(self, rows: Rows) -> str:
        """Float32 is twice as fast, and its rounding is lost in the noise of mini-batches."""
        if self.solver == "lbfgs":
            return "float64"  # Its line search compares losses that are nearly equal.
        is_noisy = len(rows.y) > resolve_batch_size(self.batch_size)
        return "float32" if is_noisy and rows.magnitude() < _FLOAT32_LIMIT else str(rows.x.dtype)

    def _set_weights(self, weights: Weights) -> None:
        self.coefs_, self.intercepts_ = weights.astype(self.coefs_[0].dtype)

    def _weights(self) -> Weights:
        return Weights(self.coefs_, self.intercepts_)

    def _network(self, x: Any) -> Network:
        weights = self._weights().astype(self._dtype)
        return Network(weights, x, self.activation, self.out_activation_, self.alpha, self.dropout)

    def _log(self, line: str) -> None:
        if self.verbose:
            print(line)


def _hidden_sizes(given: Any) -> list[int]:
    return positive_sizes("hidden_layer_sizes", *(given if np.iterable(given) else [given]))


@contextmanager
def _explaining_divergence() -> Iterator[None]:
    """Raise what scikit-learn's users catch, in the names of their parameters."""
    try:
        yield
    except FloatingPointError as error:
        raise ValueError(
            "Training produced non-finite values. Scale X (StandardScaler) and y, or lower learning_rate_init."
        ) from error
