"""The reference log-likelihood and its derivatives at one reported fit."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

import jaxdev as jd
from soundness import densities
from soundness.arithmetic import EXACT, Arithmetic, Array
from soundness.cases import Case
from soundness.problems import Problems

EPSILON = np.finfo(float).eps


class Answer(NamedTuple):
    """What jaxdev reported for one problem."""

    status: int
    coef: Array
    aux: dict[str, float]
    loglik: float
    dispersion: float


@dataclass
class Point:
    """The log-likelihood about an answer. Derivatives are finite differences, row by row."""

    case: Case
    problem: Problems
    answer: Answer
    arithmetic: Arithmetic

    @cached_property
    def columns(self) -> Array:
        return np.column_stack([np.ones(len(self.problem.y)), self.problem.X])

    @cached_property
    def is_kept(self) -> Array:
        return ~np.isnan(self.answer.coef)

    @cached_property
    def centered(self) -> Array:
        """The columns that have coefficients, centred without rounding."""
        shift = np.append(0.0, np.median(self.problem.X, 0))
        return (self.columns - shift)[:, self.is_kept]

    @cached_property
    def basis(self) -> Array:
        return np.linalg.qr(self.centered)[0]

    @cached_property
    def exact_basis(self) -> Array:
        """`basis` in 60 digits. In doubles it leaves the span of nearly collinear columns."""
        basis = EXACT.convert(self.columns[:, self.is_kept])
        for index in range(basis.shape[1]):
            previous = basis[:, :index]
            residual = basis[:, index] - previous @ (basis[:, index] @ previous)
            basis[:, index] = residual / (residual @ residual) ** 0.5
        return basis

    @cached_property
    def _terms(self) -> Array:
        products = (
            self.columns[:, self.is_kept].astype(np.longdouble) * self.answer.coef[self.is_kept]
        )
        return np.column_stack([products, self.problem.offset])

    @cached_property
    def eta(self) -> Array:
        return self._terms.sum(1).astype(float)

    @cached_property
    def rounding_error(self) -> Array:
        """How far the predictor moves when the coefficients change in their last digits."""
        sizes = abs(self._terms).sum(1).astype(float)
        return 8 * EPSILON * (sizes + sizes.mean())

    @cached_property
    def mean(self) -> Array:
        return self.compute_means(self.eta)

    def compute_means(self, eta: Array) -> Array:
        return densities.Mean(
            self.arithmetic, self.case.link, self.arithmetic.convert(eta)
        ).value.astype(float)

    def compute_row_logliks(self, shift: Array = 0.0, **aux_overrides: Array) -> Array:
        """Each row's log-likelihood, with the predictor moved or parameters changed."""
        convert, (_, y, weights, _) = self.arithmetic.convert, self.problem
        aux = {name: convert(value) for name, value in (self.answer.aux | aux_overrides).items()}
        mean = densities.Mean(self.arithmetic, self.case.link, convert(self.eta) + convert(shift))
        return self.case.density(self.arithmetic, convert(y), convert(weights), mean, **aux)

    @cached_property
    def row_logliks(self) -> Array:
        return self.compute_row_logliks()

    @cached_property
    def predictor_unit(self) -> Array:
        """For each row, a change of the predictor over which its curvature changes."""
        case, eta, y = self.case, self.eta, self.problem.y
        if case.link == "identity" and "scale" in self.answer.aux:
            return np.full(len(y), self.answer.aux["scale"])
        if case.boundaries:
            distances = [
                np.where(y == response, np.inf, abs(eta - boundary))
                for response, (boundary, _) in case.boundaries.items()
            ]
            return np.minimum(np.min(distances, 0), 1 + abs(eta) * (case.link != "log"))
        if case.link in ("identity", "inverse", "inverse_squared"):
            return abs(eta)
        if case.link in ("cauchit", "softplus"):
            return 1 + abs(eta)
        return np.full(
            len(y), 1 / self.answer.aux["shape"] if case.density is densities.weibull else 1.0
        )

    @cached_property
    def derivatives(self) -> tuple[Array, Array]:
        """Each row's score and negative second derivative."""
        step = self.arithmetic.step * 2 ** np.floor(np.log2(self.predictor_unit))
        down_twice, down, up, up_twice = (
            self.compute_row_logliks(np.outer([-2, -1, 1, 2], step)) - self.row_logliks
        )
        score = (8 * (up - down) - (up_twice - down_twice)).astype(float) / (12 * step)
        return score, -(up + down).astype(float) / step**2

    @cached_property
    def positive_curvature(self) -> Array:
        """A positive substitute for each row's curvature, which may be 0 or negative."""
        score, curvature = self.derivatives
        return np.maximum(abs(curvature), 1e-3 * abs(score) / self.predictor_unit) + 1e-300

    @cached_property
    def loglik_rounding_error(self) -> float:
        """How far `rounding_error` can move the log-likelihood."""
        if self.case.density is densities.laplace:
            return self.problem.weights @ self.rounding_error / self.answer.aux["scale"]
        return (
            self.positive_curvature * self.rounding_error + abs(self.derivatives[0])
        ) @ self.rounding_error

    @cached_property
    def directions(self) -> Array:
        """An orthonormal basis of the design, in the metric of `positive_curvature`.

        Under separation it omits the diverging directions.
        """
        vectors, sizes, _ = np.linalg.svd(
            self.basis * self.positive_curvature[:, None] ** 0.5, False
        )
        is_limit = self.answer.status == jd.Status.SEPARATED and not self.case.boundaries
        return vectors[:, sizes > (1e-6 if is_limit else 1e-15) * sizes[0]]
