"""Searches from other starts for a maximum above the reported one: Student t and Firth."""

import numpy as np
from scipy import optimize

from soundness import densities
from soundness.arithmetic import DOUBLE, EXACT, Array, mp
from soundness.point import Point

_FIRTH_START_COUNT = 12
_STUDENT_T_START_COUNT = 40
_EM_STEP_COUNT = 60
_DF_GRID = (1.0, 2.0, 5.0)
# A search is taken to be at a maximum if its last step changed the scale by less than this factor.
_SCALE_TOLERANCE = 1e-4
# A smaller scale, as a multiple of the predictor's rounding error, has collapsed.
_MIN_SCALE = 1e4


def maximize_student_t(point: Point) -> float:
    """The best log-likelihood that EM reaches from exact fits to random subsets of rows.

    Each search holds df at a value of a grid. Those whose scale tends to 0 are left out.
    """
    rng, basis, (_, y, weights, offset) = np.random.default_rng(0), point.basis, point.problem
    (row_count, size), target = basis.shape, y - offset
    subsets = rng.random((_STUDENT_T_START_COUNT, row_count)).argsort(1).argsort(1) < size
    df = rng.choice(_DF_GRID, (_STUDENT_T_START_COUNT, 1))
    working_weights = subsets + 1e-9
    for step in range(_EM_STEP_COUNT):
        weighted = basis.T * working_weights[:, None]
        coordinates = np.linalg.pinv(weighted @ basis) @ (weighted @ target)[..., None]
        residual = target - coordinates[..., 0] @ basis.T
        if step == 0:
            is_exact = abs(residual) <= 1e-7 * np.ptp(target)
            max_exact_weight = max((is_exact @ weights).max(), np.sort(weights)[-size:].sum())
            if 2 * max_exact_weight >= (1 - 1e-9) * weights.sum():
                # If half of the weight is fitted exactly, the supremum is at a scale of 0.
                return -np.inf
            scale = np.median(abs(residual), 1, keepdims=True)
        previous = np.maximum(scale, point.rounding_error.max())
        working_weights = weights * (df + 1) / (df + np.square(residual / previous))
        scale = np.sqrt((working_weights * residual**2).sum(1, keepdims=True) / weights.sum())
    mean = densities.Mean(DOUBLE, "identity", y - residual)
    values = densities.student_t(DOUBLE, y, weights, mean, scale, df).sum(1, keepdims=True)
    is_maximum = abs(scale / previous - 1) < _SCALE_TOLERANCE
    is_maximum &= scale > _MIN_SCALE * point.rounding_error.max()
    return float(np.max(values, where=is_maximum, initial=-np.inf))


def evaluate_penalized(point: Point, eta: Array) -> tuple[float, Array]:
    """Firth's objective under a canonical link, up to a constant, and its gradient in `eta`."""
    _, y, weights, _ = point.problem
    mean = densities.Mean(DOUBLE, point.case.link, eta)
    is_logit = point.case.link == "logit"
    working_weights = weights * np.exp(mean.log + (mean.log_complement if is_logit else 0))
    if not np.isfinite(working_weights).all():
        return -np.inf, np.zeros(len(eta))
    # Householder's QR keeps the digits of light rows if the heavy ones come first.
    order = np.argsort(-working_weights)
    vectors, triangle = np.linalg.qr((np.sqrt(working_weights)[:, None] * point.basis)[order])
    leverages = np.square(vectors).sum(1)[np.argsort(order)]
    value = (
        point.case.density(DOUBLE, y, weights, mean).sum() + np.log(abs(np.diag(triangle))).sum()
    )
    adjustment = leverages * (0.5 - is_logit * mean.value)
    return value, weights * (y - mean.value) + adjustment


def compute_penalized(point: Point, eta: Array) -> float:
    """The value of `evaluate_penalized` in the point's arithmetic.

    After a start with huge coefficients, rounding has moved `eta` out of the design's span, where
    the likelihood can be higher than at any coefficients. The exact value projects it back.
    """
    if point.arithmetic is DOUBLE:
        return evaluate_penalized(point, eta)[0]
    if not np.isfinite(eta).all():
        return -np.inf
    basis, (y, weights, offset) = point.exact_basis, map(EXACT.convert, point.problem[1:])
    eta = offset + basis @ ((EXACT.convert(eta) - offset) @ basis)
    mean = densities.Mean(EXACT, point.case.link, eta)
    log_information = mean.log + (mean.log_complement if point.case.link == "logit" else 0)
    information = basis.T * (weights * EXACT.exp(log_information)) @ basis
    penalty = EXACT.log(mp.det(information.tolist())) / 2
    return float(point.case.density(EXACT, y, weights, mean).sum() + penalty)


def maximize_firth_locally(point: Point, eta: Array) -> float:
    """The highest penalised log-likelihood that BFGS reaches from the predictors `eta`."""

    def compute_loss(step: Array) -> tuple[float, Array]:
        value, gradient = evaluate_penalized(point, eta + point.basis @ step)
        return (-value, -gradient @ point.basis) if np.isfinite(value) else (1e300, 0 * step)

    step = optimize.minimize(compute_loss, np.zeros(point.basis.shape[1]), jac=True).x
    return compute_penalized(point, eta + point.basis @ step)


def maximize_firth(point: Point) -> float:
    """The best of searches from exact fits to random subsets of as many rows as coefficients."""
    rng, (_, y, weights, offset) = np.random.default_rng(0), point.problem
    values = []
    for _ in range(_FIRTH_START_COUNT):
        rows = rng.choice(len(y), point.basis.shape[1], replace=False)
        prior = rng.uniform(0.05, 0.5, len(y)) / weights
        target = np.log(y + prior) - (np.log(1 - y + prior) if point.case.link == "logit" else 0)
        coordinates = np.linalg.lstsq(point.basis[rows], (target - offset)[rows])[0]
        values.append(maximize_firth_locally(point, offset + point.basis @ coordinates))
    return np.fmax.reduce(values)
