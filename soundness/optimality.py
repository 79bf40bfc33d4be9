"""The log-likelihood that can still be gained near a reported maximum."""

import numpy as np
from scipy import optimize

from soundness import densities
from soundness.arithmetic import EXACT, Array, mp
from soundness.cases import MAX_RATE
from soundness.point import Point

_PROBE_STEPS = np.outer([-1, 1], [1e-5, 1e-4, 1e-3, 1e-2, 0.1, 0.5]).reshape(-1, 1)
_MAX_BARRIER_ITERATIONS = 500


def compute_slack(point: Point) -> Array:
    """Each row's distance from each boundary, (boundaries, rows); negative outside the domain."""
    gaps = [inward * (point.eta - boundary) for boundary, inward in point.case.boundaries.values()]
    return np.reshape(gaps, (-1, len(point.eta)))


def estimate_coefficient_gain(point: Point) -> float:
    """Half the Newton decrement; with boundaries, the Karush-Kuhn-Tucker duality gap.

    The rounding error of the coefficients is subtracted in each direction separately, so that the
    error in a direction of high curvature cannot mask a gain in one of low curvature.
    """
    if point.case.density is densities.laplace:
        return _compute_laplace_gain(point) - point.loglik_rounding_error
    whiten = point.directions.T / np.sqrt(point.positive_curvature)
    score = whiten @ point.derivatives[0]
    score_error = abs(point.directions.T) @ (
        np.sqrt(point.positive_curvature) * point.rounding_error
    )

    def compute_gain(score: Array) -> float:
        return np.square(np.maximum(abs(score) - score_error, 0)).sum() / 2

    free_gain = compute_gain(score)
    if not point.case.boundaries or not np.isfinite(free_gain):
        return free_gain
    normals = np.hstack([inward * whiten for _, inward in point.case.boundaries.values()])
    gaps = np.maximum(compute_slack(point) - point.rounding_error, 0).ravel()
    # Any non-negative multipliers give a bound. The last row penalises those of inactive rows.
    system = np.vstack([normals, 1e3 * gaps / np.sqrt(get_loglik_unit(point))])
    norms = np.maximum(np.linalg.norm(normals, axis=0), 1e-100 * system[-1]) + 1e-300
    multipliers = optimize.nnls(system / norms, np.append(-score, 0), maxiter=1000)[0] / norms
    return min(free_gain, compute_gain(score + normals @ multipliers) + multipliers @ gaps)


def bound_log_binomial_gain(point: Point, tolerance: float) -> float:
    """An upper bound, within `tolerance`, on the gain in a binomial model with the log link.

    The quadratic model of `estimate_coefficient_gain` is poor where rows have no curvature. This
    maximises the concave likelihood itself under the same constraints, by a barrier method in 60
    digits. The barrier log(slack / (1 + slack)) is bounded above, so it also suits separated data.
    """
    basis, eta = point.exact_basis, EXACT.convert(point.eta)
    y, weights = EXACT.convert(point.problem.y), EXACT.convert(point.problem.weights)
    upper = eta + EXACT.convert(np.maximum(-point.eta - point.rounding_error, 0))
    failures = weights * (1 - y)

    def compute_objective(slack: Array, barrier_weight: Array) -> Array:
        mean = densities.Mean(EXACT, "log", upper - slack)
        barrier = EXACT.log(slack) - EXACT.log1p(slack)
        return (densities.binomial(EXACT, y, weights, mean) + barrier_weight * barrier).sum()

    slack, barrier_weight = upper - eta + 1, weights.max()
    for _ in range(_MAX_BARRIER_ITERATIONS):
        odds = np.where(y < 1, 1 / EXACT.expm1(np.where(y < 1, slack - upper, 1)), 0)
        multipliers = barrier_weight / (slack * (1 + slack))
        gradient = (weights * y - failures * odds - multipliers) @ basis
        curvature = failures * odds * (1 + odds) + multipliers * (1 / slack + 1 / (1 + slack))
        hessian = mp.matrix((basis.T * (curvature + 1e-45 * curvature.max()) @ basis).tolist())
        step = np.array(list(mp.lu_solve(hessian, list(gradient))))
        decrement, shift = gradient @ step, basis @ step
        if decrement < 1e-6 * barrier_weight:
            # The duality gap is the sum of multipliers * slack, each below `barrier_weight`.
            duality_gap = (len(y) + 1) * barrier_weight
            if duality_gap <= tolerance:
                return float(compute_objective(slack, 0) + duality_gap - point.row_logliks.sum())
            barrier_weight /= 30
            continue
        step_size = 0.99 / max((shift / slack).max(), 0.99)
        value = compute_objective(slack, barrier_weight)
        while compute_objective(slack - step_size * shift, barrier_weight) < value:
            step_size /= 2
        slack = slack - step_size * shift
    return np.inf


def _compute_laplace_gain(point: Point) -> float:
    """The gain from minimising the absolute residuals by a linear programme."""
    basis, weights = point.basis, point.problem.weights
    residual, (n, p) = point.problem.y - point.eta, basis.shape
    size = weights @ abs(residual) / weights.sum()
    best = optimize.linprog(
        np.concatenate([np.zeros(p), weights, weights]) / weights.mean(),
        A_eq=np.hstack([basis, np.eye(n), -np.eye(n)]),
        b_eq=residual / size,
        bounds=[(None, None)] * p + [(0, None)] * (2 * n),
    )
    return float((point.compute_row_logliks(size * basis @ best.x[:p]) - point.row_logliks).sum())


def compute_parameter_gain(point: Point) -> float:
    """The most that is gained by moving one estimated parameter, by steps of many lengths."""
    gains = [0.0]
    for name, value in point.answer.aux.items():
        if name not in ("guess", "lapse"):
            candidates = np.maximum(value * np.exp(_PROBE_STEPS), 1.0 if name == "df" else 0.0)
        elif name in point.case.family.auxiliary_parameters:
            candidates = np.clip(value + _PROBE_STEPS / 100, 0, MAX_RATE)
        else:
            continue
        gains.append(
            (point.compute_row_logliks(**{name: candidates}) - point.row_logliks)
            .sum(1)
            .astype(float)
            .max()
        )
    return np.max(gains)


def is_saddle(point: Point) -> bool:
    """Whether the log-likelihood curves upwards along some change of the coefficients."""
    if point.case.boundaries or point.case.density is densities.laplace:
        return False
    signs = point.derivatives[1] / point.positive_curvature
    return not np.linalg.eigvalsh(point.directions.T * signs @ point.directions)[0] > -1e-3


def get_loglik_unit(point: Point) -> float:
    """The unit of log-likelihood in tolerances, so that tiny weights cannot mask a poor fit."""
    family, weights = point.case.family, point.problem.weights
    if not family.has_likelihood:
        return max(np.nan_to_num(point.answer.dispersion), 1e-6 * weights.mean())
    return 1.0 if family.dispersion_name else weights.mean()
