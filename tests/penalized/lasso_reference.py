"""The LASSO's optimality conditions in NumPy, and solutions by scikit-learn."""

import numpy as np
from scipy import special

# The derivative of a row's log-likelihood in its predictor, at unit weight and dispersion.
SCORES = {
    "gaussian": lambda y, eta: y - eta,
    "binomial": lambda y, eta: y - special.expit(eta),
    "poisson": lambda y, eta: y - np.exp(eta),
}


def make_correlated(rng, row_count, column_count, rho=0.6):
    """Columns that share one factor."""
    return np.sqrt(1 - rho) * rng.normal(size=(row_count, column_count)) + np.sqrt(
        rho
    ) * rng.normal(size=(row_count, 1))


def compute_scales(X, weights=None):
    centered = X - np.average(X, 0, weights)
    return np.sqrt(np.average(centered**2, 0, weights))


def compute_violation(
    X,
    y,
    score,
    lambdas,
    coef,
    *,
    weights=None,
    offset=0.0,
    l1_ratio=1.0,
    penalty_factor=None,
    standardize=True,
):
    """The largest violation of any condition, relative to lambda. `coef` has an intercept."""
    score = SCORES.get(score, score)
    lambdas, coef = np.reshape(lambdas, (-1, 1)), np.atleast_2d(coef)
    weights = np.ones(len(y)) if weights is None else weights
    factors = np.ones(X.shape[1]) if penalty_factor is None else np.asarray(penalty_factor)
    factors = factors / factors.mean()
    scales = compute_scales(X, weights) if standardize else np.ones(X.shape[1])
    scores = score(y, coef[:, :1] + coef[:, 1:] @ X.T + offset) * weights / weights.sum()
    slopes = coef[:, 1:] * scales
    gradient = scores @ ((X - np.average(X, 0, weights)) / scales) / lambdas
    gradient -= (1 - l1_ratio) * factors * slopes
    bound = l1_ratio * factors
    violations = np.where(
        slopes != 0, abs(gradient - bound * np.sign(slopes)), abs(gradient) - bound
    )
    return max(violations.max(), (abs(scores.sum(1, keepdims=True)) / lambdas).max())


def solve_with_sklearn(X, y, lambdas, l1_ratio=1.0):
    """Gaussian solutions on the data's scale, by coordinate descent."""
    from sklearn.linear_model import enet_path  # noqa: PLC0415 - slow to import

    mean, scale = X.mean(0), X.std(0)
    options = {"l1_ratio": l1_ratio, "alphas": lambdas, "tol": 1e-13, "max_iter": 10**6}
    slopes = enet_path((X - mean) / scale, y - y.mean(), **options)[1].T / scale
    return np.column_stack([y.mean() - slopes @ mean, slopes])
