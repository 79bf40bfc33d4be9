"""The negative binomial family, and the search for its second maximum near the Poisson's fit."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdev.arrays import Array, get_namespace, select_tree
from jaxdev.configuration import custom_jvp
from jaxdev.engine.strategy import SearchResult
from jaxdev.families.counts import CountFamily, CountStrategy
from jaxdev.likelihood.constraints import Constraint, positive
from jaxdev.likelihood.family import AuxValues, Family, Tails, validate_fixed_parameter
from jaxdev.likelihood.links import BaseLink
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics import samplers, streams, tails
from jaxdev.numerics.special import (
    define_tangents,
    log1p,
    log_near_one,
    log_poisson_peak,
    multiply_log,
    reciprocal,
    use_scalar_functions,
)
from jaxdev.solvers import newton

# With fewer effective rows, the search is repeated from the Poisson's fit.
_MIN_ROWS_PER_COEFFICIENT = 2.0
# The theta that gives almost the Poisson's fit, as a multiple of the large counts.
_POISSON_THETA_RATIO = 1e3
# From here on, the first term of Stirling's series is exact to rounding.
_MIN_STIRLING_THETA = 1e5
# The searches, in order. Unless theta is held first, it can decrease again before the coefficients
# have reached the Poisson's.
_INITIAL_STAGE, _HELD_THETA_STAGE, _FREE_THETA_STAGE = range(3)


@custom_jvp
def _compute_excess(y: Array, mean: Array, theta: Array) -> Array:
    """(y + theta) / (mean + theta) - 1."""
    return (y - mean) * reciprocal(mean + theta)


@custom_jvp
def _compute_log_sum_ratio(y: Array, mean: Array, theta: Array) -> Array:
    """log((y + theta) / (mean + theta))."""
    return log_near_one((y + theta) * reciprocal(mean + theta), _compute_excess(y, mean, theta))


def _compute_log_ratio(y: Array, mean: Array, log_mean: Array, theta: Array) -> Array:
    """log(y (mean + theta) / (mean (y + theta))), without the factor y where that is 0."""
    inverse = reciprocal(jnp.where(y > 0, mean * (y + theta), 1.0))
    ratio = jnp.where(y > 0, y * (mean + theta), 1.0) * inverse
    log_ratio = log_near_one(ratio, jnp.where(y > 0, theta * (y - mean), 0.0) * inverse)
    return jnp.where(y > 0, log_ratio, -log_mean - _compute_log_sum_ratio(y, mean, theta))


@custom_jvp
@jax.jit
def _compute_half_deviance(y: Array, mean: Array, log_mean: Array, theta: Array) -> Array:
    """Its two terms stay small whichever of the counts and theta is huge."""
    log_ratio = _compute_log_ratio(y, mean, log_mean, theta)
    return -multiply_log(y, -log_ratio) - theta * _compute_log_sum_ratio(y, mean, theta)


def _differentiate_in_y(tangent: Array, _: Array, y: Array, *others: Array) -> Array:
    log_ratio = _compute_log_ratio(y, *others)
    # At 0 this omits the derivative of y log y, as `log_poisson_peak` does.
    return tangent * jnp.where(y > 0, log_ratio, jnp.where(log_ratio < jnp.inf, log_ratio, 0.0) - 1)


def _differentiate_in_log_mean(
    tangent: Array, _: Array, y: Array, mean: Array, log_mean: Array, theta: Array
) -> Array:
    # A count of 0 allows a mean of 0, so its term in the mean takes the mean's own tangent.
    excess = jnp.where(y > 0, _compute_excess(y, mean, theta), y * reciprocal(mean + theta))
    return jnp.where((y == 0) & (log_mean == -jnp.inf), 0.0, -tangent) * (theta * excess)


# Autodiff of the formulas above would give a much larger program.
define_tangents(
    _compute_excess,
    lambda tangent, _, y, mean, theta: tangent * reciprocal(mean + theta),
    lambda tangent, _, y, mean, theta: (
        -tangent * reciprocal(mean + theta) * ((y + theta) * reciprocal(mean + theta))
    ),
    lambda tangent, excess, y, mean, theta: -tangent * reciprocal(mean + theta) * excess,
)
define_tangents(
    _compute_log_sum_ratio,
    lambda tangent, _, y, mean, theta: tangent * reciprocal(y + theta),
    lambda tangent, _, y, mean, theta: -tangent * reciprocal(mean + theta),
    lambda tangent, _, y, mean, theta: (
        -tangent * reciprocal(y + theta) * _compute_excess(y, mean, theta)
    ),
)
define_tangents(
    _compute_half_deviance,
    _differentiate_in_y,
    lambda tangent, _, y, mean, log_mean, theta: (
        jnp.where(y > 0, 0.0, tangent) * (theta * reciprocal(mean + theta))
    ),
    _differentiate_in_log_mean,
    lambda tangent, _, y, mean, log_mean, theta: (
        tangent * (_compute_excess(y, mean, theta) - _compute_log_sum_ratio(y, mean, theta))
    ),
)


class NegativeBinomial(CountFamily):
    """Counts of variance mean + mean^2 / theta. `theta` is estimated unless it is given.

    Standard errors hold theta at its estimate, as `glm.nb` does. On underdispersed counts theta
    grows until the fit is the Poisson's.
    """

    name = "negative_binomial"
    leaf_names = ("theta",)
    concave_links = ("log",)
    holds_aux_in_submodels = is_discrete = True
    theta: Array

    def __init__(self, theta: Array = None, link: str | BaseLink | None = None) -> None:
        super().__init__(link)
        self._set_fields(theta=validate_fixed_parameter(theta, "theta"))

    @property
    def auxiliary_parameters(self) -> dict[str, Constraint]:
        return {"theta": positive(10.0)} if self.theta is None else {}

    @property
    def small_sample_df(self) -> int:
        return 20 if self.theta is None else 0

    @property
    def has_estimated_theta(self) -> bool:
        return self.theta is None

    def fix_theta(self, theta: Array) -> Family:
        return type(self)(theta, self.link)

    def unnormalized_log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        if self.theta is None:
            return self._compute_theta_term(y, aux["theta"]) - self.deviance(y, eta, aux) / 2
        shrinkage = log1p(self.link.mean(eta) / self.theta)
        return multiply_log(y, self.link.log_mean(eta)) - (y + self.theta) * shrinkage

    def deviance(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        means = self.link.mean(eta), self.link.log_mean(eta)
        return 2 * _compute_half_deviance(y, *means, jnp.asarray(aux["theta"], float))

    @staticmethod
    def _compute_theta_term(y: Array, theta: Array) -> Array:
        """The part of the saturated log-likelihood that depends on theta."""
        with use_scalar_functions():
            theta_peak = log_poisson_peak(theta)
        excess = y * reciprocal(theta)
        log_ratio, peaks = log1p(excess), theta_peak - log_poisson_peak(y + theta)
        # As theta diverges, the rounding error of `peaks` would exceed the gain of a step.
        stirling_peaks = log_ratio / 2 - excess * reciprocal(y + theta) / 12
        return jnp.where(theta > _MIN_STIRLING_THETA, stirling_peaks, peaks) - log_ratio

    def saturated_log_prob(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        return weight * (log_poisson_peak(y) + self._compute_theta_term(y, aux["theta"]))

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        mean = self.link.mean(eta)
        return mean + mean * mean / aux["theta"]

    def get_fit_strategy(self) -> Any:
        return NegativeBinomialStrategy if self.theta is None else CountStrategy

    def is_boundary_case(self, other: Family) -> bool:
        return other.name == "poisson" and self.theta is None

    def compute_aux_statistics(self, y: Array, eta: Array) -> tuple[Array, ...]:
        mean = self.link.mean(eta)
        return jnp.square(y - mean) - y, mean * mean

    def initialize_aux(self, *means: Array) -> AuxValues:
        return {"theta": 1 / jnp.clip(means[0] / means[1], 0.01, 10.0)}

    def get_aux_limits(self, *means: Array) -> dict[str, tuple[Array, Array]]:
        # As theta grows the likelihood tends to the Poisson's, so it is bounded for any counts.
        return {name: (low, math.inf) for name, (low, _) in super().get_aux_limits(*means).items()}

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        # A weighted response is a rate: the mean of `weight` counts.
        gamma_draw = samplers.unit_gamma(streams.split(key, 0), weight * aux["theta"])
        rate = weight * self.link.mean(eta) * gamma_draw
        return samplers.poisson(streams.split(key, 1), rate) / weight

    def cdf(self, y: Array, mean: Array, weight: Array, dispersion: Array, aux: AuxValues) -> Tails:
        xp = get_namespace(y)
        exposure = self._get_exposure(weight)
        count, mean = xp.round(y * exposure), exposure * mean
        theta = xp.minimum(exposure * aux["theta"], 1e12)
        upper_tail, lower_tail = tails.compute_beta_tails(count + 1, theta, mean / (mean + theta))
        return xp.where(count < 0, 0.0, lower_tail), xp.where(count < 0, 1.0, upper_tail)

    def get_preceding_response(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        return y - 1 / self._get_exposure(weight)

    def _get_exposure(self, weight: Array) -> Array:
        """What converts `y` to a count. An estimated theta describes `y` itself as one count."""
        return 1.0 if self.theta is None else weight


class _Restarts(NamedTuple):
    best: newton.State
    next_start: newton.State
    free: Array
    stage: Array


def _sum_count_moments(obs: MaskedObservations) -> Array:
    counts = obs.weigh(obs.y)
    return jnp.stack([counts.sum(), counts @ counts, counts @ obs.y])


def _advance_stage(state: _Restarts, result: newton.State, sums: Array, free: Array) -> _Restarts:
    """The best result so far, and the start of the next search."""
    is_first, was_held = state.stage == _INITIAL_STAGE, state.stage == _HELD_THETA_STAGE
    # A search that failed might have reached a higher maximum.
    has_failed = (result.outcome == newton.Outcome.FAILED) & (result.evaluations > 0)
    is_better = ~was_held & (has_failed | (result.value < state.best.value - 1e-7))
    best = select_tree(is_first | is_better, result, state.best)
    log_theta = jnp.log(_POISSON_THETA_RATIO * sums[2] / sums[0])
    # Kish's effective number of rows.
    has_few_rows = sums[0] ** 2 / sums[1] < _MIN_ROWS_PER_COEFFICIENT * free[:-1].sum()
    may_improve = (best.outcome == newton.Outcome.OPTIMAL) & free[-1] & (best.point[-1] < log_theta)
    start = result.point.at[-1].set(log_theta)
    next_start = newton.initialize_state(start, start, jnp.inf, has_few_rows & may_improve)
    return _Restarts(best, next_start, free.at[-1].set(was_held), state.stage + 1)


class NegativeBinomialStrategy(CountStrategy):
    """Searches again from the Poisson's fit, where a second maximum could be higher.

    If a few rows hold most of the counts, a large theta fits those rows exactly, and a small one
    treats them as noise. Either maximum can be the higher.
    """

    def solve(self, state: newton.State, settings: newton.Settings) -> SearchResult:
        if self.config.optimizer is not None:
            return super().solve(state, settings)
        rows, sums = self.rows, self.rows.sum(_sum_count_moments)

        def run_stage(restarts: _Restarts) -> _Restarts:
            result = self.solve_local(restarts.next_start, settings._replace(free=restarts.free))
            return rows.call(_advance_stage, restarts, result, sums, settings.free)

        first = _Restarts(state, state, settings.free, _INITIAL_STAGE)
        last = rows.while_loop(lambda current: current.stage <= _FREE_THETA_STAGE, run_stage, first)
        return SearchResult(last.best)
