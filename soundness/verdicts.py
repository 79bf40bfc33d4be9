"""The verdict on each member of a fitted batch."""

import enum
from collections.abc import Iterator

import numpy as np

import jaxdev as jd
from soundness import densities, multistart, optimality, separation
from soundness.arithmetic import DOUBLE, EXACT
from soundness.cases import Case
from soundness.point import Answer, Point
from soundness.problems import Problems

#: The log-likelihood that may still be gained at a maximum, and at a limit under separation.
_MAX_GAIN, _MAX_LIMIT_GAIN = 1e-6, 1e-4
#: How far another local maximum may lie above the reported one.
_MAX_GLOBAL_GAIN = 1e-3
#: Added to those, as a fraction of the log-likelihood.
_RELATIVE_TOLERANCE = 1e-10


class Verdict(enum.Enum):
    """Those whose text starts with "wrong" are faults."""

    OPTIMAL = "converged"
    SEPARATED = "separated"
    FLAT = "flat"
    NOT_CONVERGED = "not converged"
    FALSE_INVALID = "wrong: called invalid"
    WRONG_ALIASING = "wrong: aliasing"
    OUTSIDE_DOMAIN = "wrong: outside the domain"
    NOT_MAXIMUM = "wrong: not a maximum"
    LOCAL_MAXIMUM = "wrong: below another maximum"
    WRONG_LOGLIK = "wrong: log-likelihood"
    MISSED_SEPARATION = "wrong: separation missed"
    FALSE_SEPARATION = "wrong: not separated"
    NOT_LIMIT = "wrong: not the limit"

    @property
    def is_wrong(self) -> bool:
        return self.value.startswith("wrong")


def _has_correct_aliasing(point: Point) -> bool:
    """Whether just those columns are dropped that earlier ones reproduce."""
    is_kept, columns = (
        point.is_kept,
        point.columns / (np.linalg.norm(point.columns, axis=0) + 1e-300),
    )
    if not is_kept[0] or is_kept.sum() > len(columns):
        return False
    basis, triangle = np.linalg.qr(columns[:, is_kept])
    dropped = columns[:, ~is_kept]
    residual_norms = np.linalg.norm(dropped - basis @ (basis.T @ dropped), axis=0)
    return bool((residual_norms < 1e-9).all() and (abs(np.diag(triangle)) > 1e-12).all())


def _compute_tolerance(point: Point, gain: float) -> float:
    return gain * optimality.get_loglik_unit(point) + _RELATIVE_TOLERANCE * abs(
        float(point.row_logliks.sum())
    )


def _is_stationary(point: Point, gain: float) -> bool:
    tolerance = _compute_tolerance(point, gain)
    if point.case.density is densities.binomial and -point.row_logliks.sum() <= tolerance:
        # No probability exceeds 1, and the derivatives here may have underflowed.
        return True
    if not optimality.compute_parameter_gain(point) <= tolerance + point.loglik_rounding_error:
        return False
    if optimality.estimate_coefficient_gain(point) <= tolerance:
        return True
    is_log_binomial = point.case.density is densities.binomial and point.case.link == "log"
    return (
        is_log_binomial
        and point.arithmetic is EXACT
        and optimality.bound_log_binomial_gain(point, tolerance / 100) <= tolerance
    )


def _has_correct_loglik(point: Point) -> bool:
    if not point.case.family.has_likelihood:
        return True
    error = abs(point.row_logliks.sum() - point.answer.loglik)
    return error <= _compute_tolerance(point, _MAX_GAIN) + point.loglik_rounding_error


def _check_converged(point: Point) -> Verdict:
    has_scale = point.case.family.has_dispersion or point.case.family.dispersion_name
    if has_scale and separation.is_perfect_fit(point) and not separation.is_separated(point):
        # The coefficients are exact, and the dispersion is rounding error.
        return Verdict.OPTIMAL
    if not np.isfinite(point.positive_curvature).all():
        return Verdict.OUTSIDE_DOMAIN
    if not _is_stationary(point, _MAX_GAIN) or optimality.is_saddle(point):
        return Verdict.NOT_MAXIMUM
    if (
        not separation.has_finite_certificate(point)
        and separation.is_separated(point)
        and separation.is_exactly_separated(point)
    ):
        return Verdict.MISSED_SEPARATION
    if point.case.density is densities.student_t:
        gain = multistart.maximize_student_t(point) - float(point.row_logliks.sum())
        if gain > _compute_tolerance(point, _MAX_GLOBAL_GAIN) + point.loglik_rounding_error:
            return Verdict.LOCAL_MAXIMUM
    return Verdict.OPTIMAL if _has_correct_loglik(point) else Verdict.WRONG_LOGLIK


def _check_firth(point: Point) -> Verdict:
    if point.answer.status != jd.Status.CONVERGED:
        return Verdict.FALSE_SEPARATION
    value = multistart.compute_penalized(point, point.eta) + point.loglik_rounding_error
    if not multistart.maximize_firth_locally(point, point.eta) <= value + _compute_tolerance(
        point, _MAX_GAIN
    ):
        return Verdict.NOT_MAXIMUM
    if multistart.maximize_firth(point) > value + _compute_tolerance(point, _MAX_GLOBAL_GAIN):
        return Verdict.LOCAL_MAXIMUM
    return Verdict.OPTIMAL if _has_correct_loglik(point) else Verdict.WRONG_LOGLIK


def _check_separated(point: Point) -> Verdict:
    family = point.case.family
    if family.has_direct_log_prob:
        # As many independent columns as rows can fit any response.
        is_saturated = point.is_kept.sum() == len(point.columns)
        return (
            Verdict.SEPARATED
            if is_saturated or separation.has_collapsed_scale(point)
            else Verdict.FALSE_SEPARATION
        )
    if point.answer.aux and not point.problem.y.any() and len(point.case.extreme_responses) == 1:
        # Zeros alone become certain as the mean or theta vanishes.
        is_limit = abs(point.answer.loglik) < _MAX_LIMIT_GAIN * point.problem.weights.mean()
        return Verdict.SEPARATED if is_limit else Verdict.NOT_LIMIT
    is_separated = separation.is_separated(point) or separation.has_saturated_rows(point)
    if is_separated and family.has_dispersion and separation.is_perfect_fit(point):
        return Verdict.SEPARATED
    if not (np.isfinite(point.positive_curvature).all() and _is_stationary(point, _MAX_LIMIT_GAIN)):
        return Verdict.NOT_LIMIT
    if is_separated:
        return Verdict.SEPARATED
    return Verdict.FLAT if separation.is_flat(point) else Verdict.FALSE_SEPARATION


def _check_point(point: Point) -> Verdict:
    status = point.answer.status
    if status == jd.Status.NOT_CONVERGED:
        return Verdict.NOT_CONVERGED
    if status == jd.Status.INVALID_DATA:
        return Verdict.FALSE_INVALID
    if not _has_correct_aliasing(point):
        return Verdict.WRONG_ALIASING
    if (optimality.compute_slack(point) < -point.rounding_error).any():
        return Verdict.OUTSIDE_DOMAIN
    if point.case.is_firth:
        return _check_firth(point)
    return _check_separated(point) if status == jd.Status.SEPARATED else _check_converged(point)


def check_answer(case: Case, problem: Problems, answer: Answer) -> Verdict:
    """The verdict in doubles; if that says the answer is wrong, the one in 60 digits."""
    with np.errstate(all="ignore"):
        verdict = _check_point(Point(case, problem, answer, DOUBLE))
        return _check_point(Point(case, problem, answer, EXACT)) if verdict.is_wrong else verdict


def extract_answers(fits: jd.Fit) -> Iterator[Answer]:
    """The members of a batch, or the one fit."""
    status, coef = np.asarray(fits.status), np.asarray(fits.coef)
    loglik, dispersion = np.broadcast_arrays(fits.loglik, fits.dispersion)
    aux = {name: np.asarray(values) for name, values in fits.aux.items()}
    for i in np.ndindex(status.shape):
        member_aux = {name: values[i if values.ndim else ()] for name, values in aux.items()}
        yield Answer(status[i], coef[i], member_aux, loglik[i], dispersion[i])
