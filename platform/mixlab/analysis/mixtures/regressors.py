"""Regressors that predict a standardized score from a data mixture's shares."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Predictor = Callable[[Floats], Floats]
Regressor = Callable[[Floats, Floats], Predictor]

MAX_TUNING_ROWS = 512
MAX_PROCESS_ROWS = 2048


def ridge(shares: Floats, scores: Floats) -> Predictor:
    from sklearn.linear_model import RidgeCV

    predict: Predictor = RidgeCV(np.logspace(-6, 2, 9)).fit(shares, scores).predict
    return predict


def mixing_law(shares: Floats, scores: Floats) -> Predictor:
    """Fit the law c + k exp(t . r) of Ye et al. (arXiv 2403.16952).

    The shares r sum to 1, so t absorbs k.
    """
    from scipy.optimize import least_squares

    def law(fitted: Floats, rows: Floats) -> Floats:
        return np.asarray(fitted[0] + np.exp(np.minimum(rows @ fitted[1:], 30)))

    def errors(fitted: Floats) -> Floats:
        return law(fitted, shares) - scores

    def jacobian(fitted: Floats) -> Floats:
        rises = (law(fitted, shares) - fitted[0])[:, None] * shares
        return np.column_stack([np.ones(len(shares)), rises])

    floor = scores.min() - 1
    start = np.r_[floor, np.linalg.lstsq(shares, np.log(scores - floor), rcond=1e-6)[0]]
    best = least_squares(errors, start, jacobian, max_nfev=200).x
    return lambda rows: law(best, rows)


def gradient_boosting(shares: Floats, scores: Floats) -> Predictor:
    from sklearn.ensemble import GradientBoostingRegressor

    model = GradientBoostingRegressor(n_estimators=200, subsample=0.7, random_state=0)
    predict: Predictor = model.fit(shares, scores).predict
    return predict


def _kernel(shares: Floats, scores: Floats) -> Any:
    """Fit a Matern kernel with one length scale per source, by maximum marginal likelihood."""
    from scipy.optimize import minimize
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

    def optimizer(cost: Any, start: Floats, bounds: Any) -> tuple[Floats, float]:
        found = minimize(cost, start, jac=True, bounds=bounds, options={"maxfun": 30})
        return found.x, found.fun

    shape = Matern(np.full(shares.shape[1], 2.0), (0.05, 100), nu=2.5)
    kernel = ConstantKernel(3, (0.01, 1e4)) * shape + WhiteKernel(0.02, (1e-6, 2))
    process = GaussianProcessRegressor(kernel, optimizer=optimizer)
    with warnings.catch_warnings():  # An irrelevant source's length scale reaches its bound.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return process.fit(np.sqrt(shares[:MAX_TUNING_ROWS]), scores[:MAX_TUNING_ROWS]).kernel_


def gaussian_process(shares: Floats, scores: Floats, kernel: Any = None) -> Predictor:
    """Fit a Gaussian process to the shares' square roots, since the first percents matter most."""
    from sklearn.gaussian_process import GaussianProcessRegressor

    process = GaussianProcessRegressor(kernel or _kernel(shares, scores), optimizer=None)
    process.fit(np.sqrt(shares[:MAX_PROCESS_ROWS]), scores[:MAX_PROCESS_ROWS])
    return lambda rows: np.asarray(process.predict(np.sqrt(rows)))


def regressors(shares: Floats, scores: Floats) -> dict[str, tuple[Regressor, Regressor]]:
    """Return two variants of each regressor: one to cross-validate, and one to bootstrap.

    Fitting a kernel is slow. With ten or more rows per source it is fitted once for all folds,
    because its few parameters cannot then memorize the rows.
    """
    kernel = _kernel(shares, scores)

    def with_fixed_kernel(rows: Floats, values: Floats) -> Predictor:
        return gaussian_process(rows, values, kernel)

    many = len(shares) >= max(100, 10 * shares.shape[1])
    found: dict[str, tuple[Regressor, Regressor]]
    found = {fit.__name__: (fit, fit) for fit in (ridge, mixing_law, gradient_boosting)}
    return found | {
        "gaussian_process": (with_fixed_kernel if many else gaussian_process, with_fixed_kernel)
    }
