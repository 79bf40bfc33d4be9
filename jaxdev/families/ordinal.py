"""Ordered classes: the cumulative link model."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array
from jaxdev.engine.implied_intercept import INFINITE_THRESHOLD, is_infinite
from jaxdev.engine.strategy import FitStrategy, SearchResult
from jaxdev.families.categorical import Categorical
from jaxdev.likelihood.constraints import Constraint
from jaxdev.likelihood.family import AuxValues, ResponseMoments
from jaxdev.likelihood.links import BaseLink, Pair
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics.autodiff import compute_row_derivatives
from jaxdev.numerics.linalg import multiply_small
from jaxdev.numerics.special import log
from jaxdev.solvers import newton

_LINK_NAMES = ("logit", "probit", "cloglog", "loglog", "cauchit")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IncreasingConstraint(Constraint):
    """Values that never decrease: the running maximum of their coordinates.

    The likelihood stays concave in these coordinates. Where they cross, a class has probability 0,
    so the line search keeps them in order. An empty class's coordinate is held far out of order.
    """

    def decode_coordinate(self, coordinate: Array) -> Array:
        values = [coordinate[0]]
        for value in coordinate[1:]:
            values.append(jnp.where(value > values[-1], value, values[-1]))
        return jnp.stack(values)


class Ordinal(Categorical):
    """Responses coded 0 to `n_classes` - 1, with P(y <= k) = F(thresholds[k] - eta).

    `link` names F. The thresholds take the place of an intercept.

    >>> import jaxdev as jd
    >>> X, y = [[0.0]] * 4 + [[1.0]] * 4, [0, 0, 1, 2, 0, 1, 2, 2]
    >>> fit = jd.fit(jd.Model(X, y, "ordinal"))
    >>> print(fit.coef.round(3), fit.aux["thresholds"].round(3))
    [1.099] [0.    1.099]
    """

    name = "ordinal"
    mean_range = (0.0, 1.0)
    has_implied_intercept = True
    concave_links = _LINK_NAMES[:-1]

    def __init__(self, link: str | BaseLink | None = None, n_classes: int | None = None) -> None:
        super().__init__(n_classes, link)
        if self.link.name not in _LINK_NAMES:
            expected = ", ".join(_LINK_NAMES)
            raise ValueError(f"An ordinal `link` must be one of {expected}; got {self.link!r}.")

    @property
    def auxiliary_parameters(self) -> dict[str, Constraint]:
        codes = np.arange(1.0, self.n_classes or 2)
        return {"thresholds": IncreasingConstraint(np.log(codes / codes[::-1]))}

    def _compute_interval_log_prob(self, y: Array, lower: Array, upper: Array) -> Array:
        """log(F(upper) - F(lower)), where the classes at the ends have one limit only."""
        has_lower, has_upper = y >= 1, y <= (self.n_classes or 0) - 2
        log_below, log_not_below = self.link.log_probabilities(lower)
        log_not_above, log_above = self.link.log_probabilities(upper)
        # F(u) - F(l) = F(u) (1 - F(l)) (1 - odds(l) / odds(u)), which cancels in neither tail.
        log_odds_ratio = (log_below - log_not_below) - (log_not_above - log_above)
        log_odds_ratio = lower - upper if self.link.name == "logit" else log_odds_ratio
        is_interior = has_lower & has_upper
        gap = -jnp.expm1(jnp.where(is_interior, log_odds_ratio, -1.0))
        ends = jnp.where(has_lower, log_not_below, 0.0) + jnp.where(has_upper, log_not_above, 0.0)
        return ends + jnp.where(is_interior, log(gap), 0.0)

    def _get_limits(self, y: Array, eta: Array, thresholds: Array) -> Pair:
        """The thresholds below and above each class, less `eta`; 0 where there is none."""
        lower = upper = eta
        for code, threshold in enumerate(thresholds):
            lower = jnp.where(y == code + 1, threshold, lower)
            upper = jnp.where(y == code, threshold, upper)
        return lower - eta, upper - eta

    def log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return self._compute_interval_log_prob(y, *self._get_limits(y, eta, aux["thresholds"]))

    def compute_class_probabilities(self, eta: Array, aux: AuxValues) -> Array:
        return jnp.exp(self.log_prob(self.get_codes(jnp.ndim(eta)), eta, aux))

    def sum_derivatives(
        self, obs: MaskedObservations, eta: Array, coordinates: Array, is_exact: bool
    ) -> tuple[Array, Array, Array]:
        """A row involves two thresholds only, so their block of the Hessian is tridiagonal."""
        decode = self.auxiliary_parameters["thresholds"].decode_coordinate
        losses, scores, curvatures = compute_row_derivatives(
            lambda lower, upper: -self._compute_interval_log_prob(obs.y, lower, upper),
            *self._get_limits(obs.y, eta, decode(coordinates)),
        )
        (lower_lower, cross), (_, upper_upper) = (map(obs.weigh, line) for line in curvatures)
        scores, count = list(map(obs.weigh, scores)), len(coordinates)

        def route(lower: Array, upper: Array) -> list[Array]:
            """For each threshold, the terms of the rows that it bounds."""
            terms = (jnp.where(obs.y == k + 1, lower, 0.0) for k in range(count))
            return [jnp.where(obs.y == k, upper, term) for k, term in enumerate(terms)]

        weights = lower_lower + 2 * cross + upper_upper
        vectors = scores[0] + scores[1], *route(lower_lower + cross, upper_upper + cross)
        gram, sums = obs.design.compute_moments(weights, *vectors, use_float32=not is_exact)
        terms = *route(*scores), *route(lower_lower, upper_upper), *route(cross, 0.0)
        totals = obs.design.sum_rows([*terms, obs.weigh(losses)])
        gradient, diagonal, off_diagonal = totals[:-1].reshape(3, count)
        corner = jnp.diag(off_diagonal[:-1], 1)
        corner += corner.T + jnp.diag(diagonal)
        # Each threshold equals one coordinate, so this matrix holds only zeros and ones.
        jacobian = jax.jacfwd(decode)(coordinates).T
        border = -multiply_small(jacobian, sums[1:])
        corner = multiply_small(multiply_small(jacobian, corner), jacobian.T)
        hessian = jnp.block([[gram, border.T], [border, corner]])
        return totals[-1], jnp.append(-sums[0], multiply_small(jacobian, gradient)), hessian

    def initialize_mean(self, y: Array, weight: Array, average: Array) -> Array:
        return jnp.full_like(y, 0.5)

    def initialize_predictors(self, y: Array, weight: Array, moments: ResponseMoments) -> Array:
        """The standardised code, in units of the link's interquartile range."""
        variance = jnp.maximum(moments.mean_square - moments.mean**2, 0.1)
        quartiles = self.link.compute_predictor(jnp.array([0.25, 0.75]))
        return (y - moments.mean) * (0.8 * (quartiles[1] - quartiles[0]) / jnp.sqrt(variance))

    def compute_aux_statistics(self, y: Array, eta: Array) -> tuple[Array, ...]:
        return eta, *(1.0 * (y == code) for code in self.get_codes(0))

    def initialize_aux(self, *means: Array) -> AuxValues:
        """The thresholds of the class frequencies, which are the estimate without predictors."""
        fractions = jnp.stack(means[1:])
        is_below = np.tri(len(fractions) - 1, len(fractions), dtype=bool)
        below, above = ((mask * fractions).sum(1) for mask in (is_below, ~is_below))
        thresholds = means[0] + self.link.compute_predictor(jnp.minimum(below, 1 - 1e-15))
        thresholds = jnp.where(fractions[:-1] > 0, thresholds, -INFINITE_THRESHOLD)
        return {"thresholds": jnp.where(above > 0, thresholds, INFINITE_THRESHOLD)}

    def get_fit_strategy(self) -> Any:
        return OrdinalStrategy

    def __repr__(self) -> str:
        return f"Ordinal(link={self.link.name!r}, n_classes={self.n_classes})"


class OrdinalStrategy(FitStrategy[Ordinal]):
    """Holds the coordinate of each empty class at its limit, where `initialize_aux` has put it."""

    def run(
        self, state: newton.State, settings: newton.Settings, stride: int, gram: Array
    ) -> SearchResult:
        size = len(self.basis.is_kept)
        is_held = is_infinite(state.trial) & (np.arange(len(settings.free)) >= size)
        # The likelihood is concave in the thresholds, so their steps need no limit.
        free, max_step = settings.free & ~is_held, np.full(len(is_held), np.inf)
        result = super().run(state, settings._replace(free=free, max_step=max_step), stride, gram)
        return result._replace(free=free)
