"""The verdict on a fit with several parameters in each row, from searches of the checker's own."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, optimize, special

import jaxdev as jd
from soundness import joint_cases
from soundness.arithmetic import Array
from soundness.joint_cases import CLASS_COUNT, JointCase, JointProblems
from soundness.point import EPSILON, Answer
from soundness.verdicts import Verdict

#: The log-likelihood that may be gained near a maximum, and from another start.
_MAX_GAIN, _MAX_GLOBAL_GAIN = 1e-5, 1e-3
_STEP = 1e-5
#: A curvature below this, in an orthonormal basis, has vanished.
_FLAT_CURVATURE = 1e-6


@dataclass
class JointPoint:
    """The log-likelihood about an answer. A constant parameter is a predictor with one column."""

    case: JointCase
    problem: JointProblems
    answer: Answer

    @cached_property
    def blocks(self) -> list[tuple[Array, Array]]:
        """Each parameter's columns and coefficients, in the order of the density's arguments."""
        (X, Z, y, *_), family = self.problem, self.case.family
        ones, coef = np.ones((len(y), 1)), self.answer.coef
        X = X if family.has_implied_intercept else np.hstack([ones, X])
        main_size = len(family.predictors) * X.shape[1]
        blocks = [(X, part) for part in coef[:main_size].reshape(-1, X.shape[1])]
        for name in family.auxiliary_parameters:
            if name == self.case.predicted:
                blocks.append((np.hstack([ones, Z]), coef[main_size:]))
                continue
            encode = {"zero": special.logit, "thresholds": np.asarray}.get(name, np.log)
            values = np.atleast_1d(encode(self.answer.aux[name]))
            blocks += [(ones, np.clip([value], -1e17, 1e17)) for value in values]
        return [(columns[:, ~np.isnan(part)], part[~np.isnan(part)]) for columns, part in blocks]

    @cached_property
    def etas(self) -> Array:
        return np.array([X.astype(np.longdouble) @ coef for X, coef in self.blocks], float)

    @cached_property
    def bases(self) -> list[Array]:
        """Orthonormal bases of the parameters' columns, centred where a constant is free."""
        bases = []
        for columns, _ in self.blocks:
            is_constant = np.ptp(columns, axis=0) == 0
            bases.append(np.linalg.qr(columns - ~is_constant * np.median(columns, 0))[0])
        return bases

    @cached_property
    def basis(self) -> Array:
        return linalg.block_diag(*self.bases)

    def compute_row_logliks(self, etas: Array) -> Array:
        _, _, y, frequency, trials = self.problem
        return frequency * self.case.density(y, trials, *etas)

    def compute_scores(self, etas: Array) -> Array:
        steps = _STEP * np.eye(len(etas))[..., None]
        ups, downs = ([self.compute_row_logliks(etas + s * a) for a in steps] for s in (1, -1))
        return np.nan_to_num((np.array(ups) - downs) / (2 * _STEP))

    @cached_property
    def loglik(self) -> float:
        return self.compute_row_logliks(self.etas).sum()

    @cached_property
    def rounding_error(self) -> float:
        """How far the last digits of the coefficients can move the log-likelihood."""
        sizes = np.array([abs(columns) @ abs(coef) for columns, coef in self.blocks])
        errors = 8 * EPSILON * sizes * abs(self.compute_scores(self.etas))
        return errors.sum() + 1e-9 * abs(self.loglik)

    def maximize_from(self, etas: Array) -> float:
        """The log-likelihood that BFGS reaches from these predictors."""

        def compute_loss(step: Array) -> tuple[float, Array]:
            moved = etas + (self.basis @ step).reshape(etas.shape)
            value, scores = self.compute_row_logliks(moved).sum(), self.compute_scores(moved)
            return (
                (-value, -scores.ravel() @ self.basis) if np.isfinite(value) else (1e300, 0 * step)
            )

        start = np.zeros(self.basis.shape[1])
        return -optimize.minimize(compute_loss, start, jac=True, options={"maxiter": 100}).fun

    def list_starts(self) -> list[Array]:
        """The starts of glmmTMB and pscl, roughly: zeros, and regressions for the two parts."""
        y, zeros = self.problem.y, np.zeros_like(self.etas)
        if self.problem.trials is not None:
            return [zeros]
        regressions = zeros.copy()
        for index, target in {0: np.log(y + 0.5 * y.mean()), -1: 4.0 * (y == 0) - 2}.items():
            regressions[index] = self.bases[index] @ (target @ self.bases[index])
        return [zeros, regressions]

    def is_flat(self) -> bool:
        """Whether the rows' curvatures leave some direction of the parameters undetermined."""
        columns = []
        for direction in self.basis.T:
            step = 1e-2 * direction.reshape(self.etas.shape)
            change = self.compute_scores(self.etas - step) - self.compute_scores(self.etas + step)
            columns.append(change.ravel() @ self.basis / 2e-2)
        curvatures = np.linalg.eigvalsh(np.array(columns) + np.transpose(columns)) / 2
        return bool(curvatures[0] < _FLAT_CURVATURE * max(curvatures[-1], 1.0))

    def are_classes_separated(self) -> bool:
        """Whether some direction raises one row's probability and lowers none."""
        y, count = self.problem.y.astype(int), len(self.etas)
        rows = self.basis.reshape(count, len(y), -1)
        if self.case.density is joint_cases.multinomial:
            logits = np.concatenate([0 * rows[:1], rows])
            margins = (logits[y, np.arange(len(y))] - logits).reshape(-1, rows.shape[-1])
        elif y.min() > 0 or y.max() < CLASS_COUNT - 1:
            return True
        else:
            # The thresholds about an empty class move together.
            codes, gaps = np.unique(y), rows[1:] - rows[0]
            pairs = itertools.pairwise(codes)
            margins = np.vstack([np.vstack([gaps[a][y == a], -gaps[a][y == b]]) for a, b in pairs])
        limits = optimize.LinearConstraint(margins, 0, np.inf)
        best = optimize.milp(-margins.sum(0), constraints=limits, bounds=optimize.Bounds(-1, 1))
        return bool(best.success and best.fun < -1e-4)


def _check_point(point: JointPoint) -> Verdict:
    answer, is_separated = point.answer, point.answer.status == jd.Status.SEPARATED
    if answer.loglik == np.inf:
        # The shape of a gamma diverges only if every positive response is fitted exactly.
        y = point.problem.y
        is_exact = abs(np.log(y[y > 0]) - point.etas[0][y > 0]).max() < 1e-6
        return Verdict.SEPARATED if is_separated and is_exact else Verdict.FALSE_SEPARATION
    tolerance = _MAX_GAIN * point.problem.frequency.mean() + point.rounding_error
    if not abs(point.loglik - answer.loglik) <= tolerance:
        return Verdict.WRONG_LOGLIK
    # A constant on its bound starts near it, so that it can leave.
    is_constant = np.array([[columns.shape[1] == 1] for columns, _ in point.blocks])
    is_categorical = point.case.family.is_categorical
    start = np.where(is_constant & (not is_categorical), np.clip(point.etas, -12, 12), point.etas)
    if max(map(point.maximize_from, (point.etas, start))) > point.loglik + 10 * tolerance:
        return Verdict.NOT_LIMIT if is_separated else Verdict.NOT_MAXIMUM
    if is_categorical:
        if point.are_classes_separated():
            return Verdict.SEPARATED if is_separated else Verdict.MISSED_SEPARATION
    elif max(map(point.maximize_from, point.list_starts())) > point.loglik + _MAX_GLOBAL_GAIN:
        return Verdict.LOCAL_MAXIMUM
    if not is_separated:
        return Verdict.OPTIMAL
    if not point.is_flat():
        return Verdict.FALSE_SEPARATION
    return Verdict.FLAT if is_categorical else Verdict.SEPARATED


def check_joint_answer(case: JointCase, problem: JointProblems, answer: Answer) -> Verdict:
    """The verdict on one member."""
    if answer.status == jd.Status.NOT_CONVERGED:
        return Verdict.NOT_CONVERGED
    if answer.status == jd.Status.INVALID_DATA:
        return Verdict.FALSE_INVALID
    with np.errstate(all="ignore"):
        return _check_point(JointPoint(case, problem, answer))
