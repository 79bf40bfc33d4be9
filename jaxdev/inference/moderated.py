"""A test for batches of negative binomial fits that holds its size with a few samples each.

The likelihood-ratio test is liberal there because it treats a noisy, biased theta as known. Here
each member's p-value at a known theta is averaged over the posterior of theta: Cox and Reid's
adjusted likelihood, times a prior that is estimated from the whole batch. For Gaussian data the
same method gives the moderated t test.
"""

from dataclasses import replace

import numpy as np

from jaxdev.arrays import Array, PyTree, as_result, divide_safely, expand_batch_dims, is_traced
from jaxdev.engine.status import has_maximum
from jaxdev.execution.planning import map_partitions
from jaxdev.inference import comparability, estimation, members, prediction, row_statistics
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.hypothesis_tests import require_nested
from jaxdev.inference.pvalues import TestResult, make_chi2_result
from jaxdev.model.model import append_model_axis
from jaxdev.numerics import tails

# Values of log(1 / theta): those that are fitted, and those that a spline interpolates.
_KNOTS = np.linspace(-10.0, 4.0, 15)
_GRID = np.linspace(-10.0, 4.0, 141)
# Keeps the adjustment finite in a group of zeros, which has no information at any theta.
_ADDED_WEIGHT = 1e-4
_MIN_PRIOR_MEMBERS, _MAX_PRIOR_MEMBERS = 100, 2000
# The prior is a Student t of at least this scale, so that an outlying member keeps its own theta.
_PRIOR_DF, _MIN_PRIOR_SCALE = 8.0, 0.25


def _fit_at_knots(fit: FittedModel) -> FittedModel:
    model = append_model_axis(fit.model)
    theta = expand_batch_dims(np.exp(-_KNOTS), 0, model.rank)
    model = model.replace(family=fit.family.fix_theta(theta))
    return FittedModel(model, estimation.estimate_model(model))


def _evaluate_knots(small: FittedModel, big: FittedModel) -> tuple[Array, Array, Array]:
    """The statistic and the adjusted log-likelihood at each knot, and the mean count."""
    reduced, full = _fit_at_knots(small), _fit_at_knots(big)
    basis = row_statistics.compute_model_basis(append_model_axis(big.model))
    loglik = full.loglik - row_statistics.compute_log_determinant(full, basis, _ADDED_WEIGHT) / 2
    is_valid = has_maximum(reduced.estimate.status) & has_maximum(full.estimate.status)
    statistic = np.where(is_valid, np.maximum(reduced.deviance - full.deviance, 0.0), np.nan)
    counts = members.compute_frequencies(members.densify_groups(big.model).data)
    total = (counts * np.where(counts > 0, prediction.predict(big), 0.0)).sum(-1, keepdims=True)
    means = divide_safely(total, counts.sum(-1, keepdims=True))
    return statistic, np.broadcast_to(loglik, statistic.shape), means + 0 * statistic[..., :1]


def _normalize_log_weights(log_weights: Array) -> Array:
    shifted = log_weights - log_weights.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _compute_log_prior(parameters: Array, mean_ranks: Array) -> Array:
    """The prior on the grid. Its centre is a cubic in the `mean_ranks`, which are in (-1, 1)."""
    center = np.polynomial.legendre.legval(mean_ranks, parameters[1:])
    z = (_GRID - center[:, None]) / parameters[0]
    return _normalize_log_weights(-(_PRIOR_DF + 1) / 2 * np.log1p(z * z / _PRIOR_DF))


def _estimate_prior(loglik: Array, mean_ranks: Array) -> Array:
    """The prior's parameters, by maximum marginal likelihood."""
    from scipy import optimize  # noqa: PLC0415 - slow to import

    likelihood = np.exp(_normalize_log_weights(loglik))

    def compute_loss(parameters: Array) -> float:
        prior = np.exp(_compute_log_prior(parameters, mean_ranks))
        return -np.log((likelihood * prior).sum(-1)).mean()

    start = [1.0, np.median(likelihood @ _GRID), 0.0, 0.0, 0.0]
    bounds = [(_MIN_PRIOR_SCALE, 5.0), (_GRID[0], _GRID[-1]), *[(-8.0, 8.0)] * 3]
    return optimize.minimize(compute_loss, start, bounds=bounds, tol=1e-7).x


def _average_over_theta(statistic: Array, loglik: Array, means: Array, df: Array) -> PyTree:
    """The posterior mean of the statistic, and the logarithm of that of the p-value."""
    from scipy import interpolate, special, stats  # noqa: PLC0415 - slow to import

    spline = interpolate.CubicSpline(_KNOTS, np.eye(len(_KNOTS)))(_GRID).T
    informative, parameters = np.flatnonzero(means > 1e-6), None
    mean_ranks = 2 * stats.rankdata(np.log(means + 1e-6).round(6)) / (len(means) + 1) - 1
    if len(informative) >= _MIN_PRIOR_MEMBERS:
        order = np.lexsort((loglik[informative, -1], mean_ranks[informative]))
        subsample = informative[order][:: -(-len(informative) // _MAX_PRIOR_MEMBERS)]
        parameters = _estimate_prior(loglik[subsample] @ spline, mean_ranks[subsample])

    def average_chunk(chunk: slice) -> tuple[Array, Array]:
        if parameters is None:
            # Flat in the logarithm of the variance, as for an ordinary t test.
            log_prior = -np.log1p(np.exp(-_GRID) / (means[chunk, None] + 1e-6))
        else:
            log_prior = _compute_log_prior(parameters, mean_ranks[chunk])
        log_weights = _normalize_log_weights(loglik[chunk] @ spline + log_prior)
        ratios = np.maximum(np.expm1(np.log1p(statistic[chunk]) @ spline), 0.0)
        log_pvalues = tails.log_chi2_tail(ratios, df[chunk, None])
        log_pvalue = np.minimum(special.logsumexp(log_weights + log_pvalues, -1), 0.0)
        return (np.exp(log_weights) * ratios).sum(-1), log_pvalue

    return map_partitions(average_chunk, len(means), 8 * len(_GRID))


def moderated_test(small: FittedModel, big: FittedModel) -> TestResult:
    """Test nested negative binomial fits, allowing for the error in theta.

    From 100 members on, they share a prior for theta and its trend with the mean, so a member's
    p-value depends on the batch. The statistic is the likelihood ratio's posterior mean.
    """
    for fit in (small, big):
        if not comparability.require_testable(fit).family.has_estimated_theta:
            raise ValueError(
                "jd.moderated_test takes negative binomial fits whose theta is estimated, not "
                f"{fit.family!r}."
            )
    if is_traced(small, big):
        raise ValueError("jd.moderated_test estimates a prior from a batch, which jit cannot do.")
    is_valid = require_nested(small, big, "The moderated test") & (big.df_resid > 0)
    size = 4 * len(_KNOTS) * (len(big.names) + 3) ** 2 + members.get_max_row_count(big.model)
    ratios, loglik, means = members.map_member_chunks(
        _evaluate_knots, small, big, values_per_member=size
    )
    is_valid = is_valid & np.isfinite(ratios + loglik + means).all(-1)
    test = make_chi2_result("likelihood ratio", ratios[..., 0], big.rank - small.rank, is_valid)
    results = np.full((*np.shape(is_valid), 2), np.nan)
    if (mask := np.asarray(~np.isnan(test.statistic))).any():
        inputs = (a[mask] for a in (ratios, loglik, means[..., 0], np.asarray(test.df)))
        results[mask] = np.stack(_average_over_theta(*inputs), -1)
    statistic, log_pvalue = as_result(results[..., 0]), as_result(results[..., 1])
    return replace(test, statistic=statistic, log_pvalue=log_pvalue, method="moderated chi2")
