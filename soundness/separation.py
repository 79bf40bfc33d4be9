"""Proofs that a likelihood has a finite maximum, or has none."""

from fractions import Fraction

import numpy as np
from scipy import optimize

from soundness import densities
from soundness.arithmetic import Array
from soundness.point import Point

_LIMIT_TOLERANCE = 1e-7


def has_recession_direction(point: Point, signs: Array) -> bool:
    """Whether some predictors can move with their `signs` while those of sign 0 stay fixed."""
    if not signs.any():
        return False
    signed = point.basis * np.where(signs == 0, 1, signs)[:, None]
    limits = optimize.LinearConstraint(signed, 0, np.where(signs == 0, 0, np.inf))
    best = optimize.milp(-signed.sum(0), constraints=limits, bounds=optimize.Bounds(-1, 1))
    return best.success and best.fun < -1e-4


def get_recession_signs(point: Point) -> Array:
    """The direction in which each row's likelihood increases monotonically, or 0."""
    case, y = point.case, point.problem.y
    asymptotes = [
        response for response in case.extreme_responses if response not in case.boundaries
    ]
    return sum(((2 * response - 1) * (y == response) for response in asymptotes), np.zeros(len(y)))


def has_saturated_rows(point: Point) -> bool:
    """Whether the fit is a limit in which some rows' means saturate at a bounded loss.

    A psychometric curve can tend to a step, and a Gaussian mean under a link to 0.
    """
    if point.case.density is densities.psychometric:
        return has_recession_direction(
            point, 1.0 * (point.mean > 1 - _LIMIT_TOLERANCE) - (point.mean < _LIMIT_TOLERANCE)
        )
    is_zero = abs(point.mean) < _LIMIT_TOLERANCE * abs(point.problem.y).max()
    signs = is_zero * (np.sign(point.eta) if point.case.link == "inverse" else -1.0)
    has_asymptote = point.case.density is densities.gaussian and point.case.link != "identity"
    return has_asymptote and has_recession_direction(point, signs)


def is_flat(point: Point) -> bool:
    """Whether the information is singular to rounding, so that the maximum is a ridge."""
    sqrt_weights = np.sqrt(abs(point.derivatives[1]))[:, None]
    columns = point.basis
    if point.case.density is densities.psychometric:
        # The derivatives of the probability in the coefficients and in the estimated rates.
        derivative = np.abs(point.compute_means(point.eta + 1e-3) - point.mean) / 1e-3
        rates = {"guess": 1 - point.mean, "lapse": point.mean}
        estimated = [rates[name] for name in point.case.family.auxiliary_parameters]
        columns = np.column_stack([columns * derivative[:, None], *estimated])
        sqrt_weights = np.sqrt(point.problem.weights)[:, None]
    sizes = np.linalg.svd(columns * sqrt_weights, compute_uv=False)
    return len(sizes) < columns.shape[1] or sizes[-1] < 1e-4 * sizes[0]


def is_separated(point: Point) -> bool:
    """Whether along some direction the likelihood of some rows increases, and of none decreases."""
    return has_recession_direction(point, get_recession_signs(point))


def has_finite_certificate(point: Point) -> bool:
    """Whether scores with the recession signs are orthogonal to the design (Stiemke's lemma)."""
    signs = get_recession_signs(point)
    if not signs.any():
        return True
    scores = point.derivatives[0] / np.sqrt(point.positive_curvature)
    balanced = scores - point.directions @ (scores @ point.directions)
    has_full_rank = point.directions.shape == point.basis.shape
    return has_full_rank and bool((signs * balanced > 1e-6 * abs(scores).max())[signs != 0].all())


def _is_exact(point: Point, residual: Array) -> Array:
    y, mean_error = (
        point.problem.y,
        abs(point.compute_means(point.eta + 1e3 * point.rounding_error) - point.mean),
    )
    return abs(residual) <= mean_error + 1e-11 * (abs(y) + (abs(y).mean() or 1.0))


def is_perfect_fit(point: Point) -> bool:
    """Whether every row is fitted exactly."""
    return bool(_is_exact(point, point.problem.y - point.mean).all())


def has_collapsed_scale(point: Point) -> bool:
    """Whether so many rows can be fitted exactly that the likelihood grows as the scale shrinks."""
    if point.case.density is not densities.student_t:
        return is_perfect_fit(point)
    residual, weights = point.problem.y - point.mean, point.problem.weights
    is_close = abs(residual) < 1e-2 * point.answer.aux["scale"]
    refitted = (
        residual - point.basis @ np.linalg.lstsq(point.basis[is_close], residual[is_close])[0]
    )
    is_exact = _is_exact(point, residual) | (is_close & _is_exact(point, refitted))
    # At 1 degree of freedom, an exact row gains what any other row loses.
    return weights @ is_exact >= weights.sum() / 2 * (1 - 1e-12)


def is_exactly_separated(point: Point) -> bool:
    """`is_separated` in fractions, for data that rounding has moved just off a separating plane.

    Separation rules out multipliers, at least 1 in rows of non-zero sign, that balance the rows.
    The first phase of the simplex method, with Bland's rule, looks for them.
    """
    signs = get_recession_signs(point).astype(int)
    rows = np.frompyfunc(Fraction, 1, 1)(point.columns[:, point.is_kept])
    signed, fixed = rows[signs != 0] * signs[signs != 0, None], rows[signs == 0]
    table = np.vstack([signed, fixed, -fixed, -signed.sum(0)]).T
    table[table[:, -1] < 0] *= -1
    basic = list(range(-len(table), 0))
    while (entering := np.flatnonzero(table[np.less(basic, 0), :-1].sum(0) > 0)).size:
        column = table[:, entering[0]].copy()
        leaving = min(
            np.flatnonzero(column > 0), key=lambda i: (table[i, -1] / column[i], basic[i])
        )
        pivot_row = table[leaving] / column[leaving]
        table -= np.outer(column, pivot_row)
        table[leaving], basic[leaving] = pivot_row, entering[0]
    return table[np.less(basic, 0), -1].sum() > 0
