"""The binomial and Poisson families, and their quasi-likelihood forms."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp

from jaxdev.arrays import Array, get_namespace
from jaxdev.engine import termination
from jaxdev.engine.strategy import FitStrategy
from jaxdev.execution import Rows
from jaxdev.likelihood.family import AuxValues, ColumnSpec, ExponentialDispersionFamily, Family
from jaxdev.likelihood.links import Pair
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics import samplers, streams, tails
from jaxdev.numerics.special import count_divergence, log_poisson_peak, multiply_log
from jaxdev.solvers import newton

# cv.glmnet keeps predicted probabilities this far from 0 and 1.
_MIN_PROBABILITY = 1e-5
# Rows can only be summed, and a sum of this power is dominated by the smallest count.
_SOFT_MINIMUM_POWER = -8
# The response unit, as a fraction of the smallest positive count.
_UNIT_FRACTION = 0.1


def _get_trials(weight: Array, aux: AuxValues) -> Array:
    """As in R, the weight of a proportion is its number of trials."""
    return aux.get("trials", weight)


class Binomial(ExponentialDispersionFamily):
    """Successes in trials. Its methods see the proportion, with the trials in the weight."""

    name = "binomial"
    default_link = "logit"
    canonical_link: ClassVar[str | None] = "logit"
    mean_range = (0.0, 1.0)
    has_success_curve = is_discrete = True
    has_boundary_responses = True
    support_description = "between 0 and 1, or a count of successes up to its `trials`"
    columns = (ColumnSpec("trials", 1.0),)
    concave_links = ("probit", "cloglog", "loglog")

    def log_probabilities(self, eta: Array, aux: AuxValues) -> Pair:
        """The logarithms of the probabilities of success and of failure."""
        return self.link.log_probabilities(eta)

    def unnormalized_log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        log_p, log_q = self.log_probabilities(eta, aux)
        if self.has_finite_bounds:
            return multiply_log(y, log_p) + multiply_log(1 - y, log_q)
        # Without the guard against log(0), no derivative needs the logarithms.
        return y * log_p + (1 - y) * log_q

    def deviance(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        log_p, log_q = self.log_probabilities(eta, aux)
        success_term = count_divergence(y, jnp.exp(log_p), log_p)
        return 2 * (success_term + count_divergence(1 - y, jnp.exp(log_q), log_q))

    def saturated_log_prob(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        trials, repetitions = (aux["trials"], weight) if "trials" in aux else (weight, 1.0)
        log_peaks = log_poisson_peak(trials * y) + log_poisson_peak(trials * (1 - y))
        return repetitions * jnp.where((y > 0) & (y < 1), log_peaks - log_poisson_peak(trials), 0.0)

    @property
    def rate_ranges(self) -> list[tuple[Array, Array]]:
        return [(0.0, 0.0)] * 2 if self.has_likelihood else []

    def compute_validation_loss(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        mean = jnp.clip(self.mean(eta, aux), _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        return (Bernoulli if self.is_binary else Binomial)("identity").deviance(y, mean, {})

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        return jnp.exp(sum(self.log_probabilities(eta, aux)))

    def initialize_mean(self, y: Array, weight: Array, average: Array) -> Array:
        trials = jnp.clip(weight, 1.0, 1e6)
        return (trials * y + 0.5) / (trials + 1)

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        trials = weight * aux.get("trials", 1.0)
        trials = jnp.where(abs(trials - jnp.round(trials)) <= 1e-3, jnp.round(trials), jnp.nan)
        successes = samplers.binomial(key, trials, *self.log_probabilities(eta, aux))
        # A weighted count is the mean of `weight` counts, so its variance is divided by `weight`.
        return successes / (weight if "trials" in aux else trials)

    def cdf(self, y: Array, mean: Array, weight: Array, dispersion: Array, aux: AuxValues) -> Pair:
        xp = get_namespace(y)
        trials = xp.round(_get_trials(weight, aux))
        count = xp.round(y * trials)
        is_interior, edge_cdf = (count >= 0) & (count < trials), xp.where(count < 0, 0.0, 1.0)
        upper_tail, lower_tail = tails.compute_beta_tails(count + 1, trials - count, mean)
        lower_tail = xp.where(is_interior, lower_tail, edge_cdf)
        return lower_tail, xp.where(is_interior, upper_tail, 1 - edge_cdf)

    def get_preceding_response(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        return y - 1 / _get_trials(weight, aux)

    def specialize_single_trials(self) -> Family:
        return Bernoulli(self.link) if self.has_likelihood else self


class Bernoulli(Binomial):
    """The binomial of one trial, whose saturated log-likelihood is 0."""

    support_description = "0 or 1; counts need `trials` or cbind(), and proportions need `weights`"
    is_binary = True

    def deviance(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return -2 * self.unnormalized_log_prob(y, eta, aux)

    def saturated_log_prob(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        return jnp.zeros_like(y)

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        return jnp.where(streams.uniform(key) < self.mean(eta, aux), 1.0, 0.0)

    def is_valid_response(self, y: Array) -> Array:
        return (y == 0) | (y == 1)


class QuasiBinomial(Binomial):
    """The binomial's estimates with Pearson's dispersion. There is no likelihood, and no AIC."""

    name = "quasibinomial"
    has_likelihood = False
    has_dispersion = True


class CountFamily(ExponentialDispersionFamily):
    """A family of responses that are zero or more."""

    default_link = "log"
    mean_range = (0.0, math.inf)
    has_boundary_responses = True
    support_description = "zero or more"

    def get_fit_strategy(self) -> Any:
        return CountStrategy

    def initialize_mean(self, y: Array, weight: Array, average: Array) -> Array:
        # The shift gives a zero a positive mean, and is small if the average response is.
        prior = jnp.where(average > 0, jnp.minimum(average, 1.0), 1.0)
        return y + prior / 2


class Poisson(CountFamily):
    """Counts whose variance is their mean."""

    name = "poisson"
    canonical_link = "log"
    has_poisson_variance = is_discrete = True

    def unnormalized_log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return multiply_log(y, self.link.log_mean(eta)) - self.link.mean(eta)

    def deviance(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return 2 * count_divergence(y, self.link.mean(eta), self.link.log_mean(eta))

    def saturated_log_prob(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        return weight * log_poisson_peak(y)

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        return self.link.mean(eta)

    def get_fit_strategy(self) -> Any:
        has_unit = not self.has_dispersion and self.link.name == "log"
        return LogPoissonStrategy if has_unit else CountStrategy

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        # A weighted response is a rate, whose variance is the mean over the weight.
        return samplers.poisson(key, weight * self.link.mean(eta)) / weight

    def cdf(self, y: Array, mean: Array, weight: Array, dispersion: Array, aux: AuxValues) -> Pair:
        xp = get_namespace(y)
        count = xp.round(y * weight)
        upper_tail, lower_tail = tails.compute_gamma_tails(count + 1, weight * mean)
        return xp.where(count < 0, 0.0, lower_tail), xp.where(count < 0, 1.0, upper_tail)

    def get_preceding_response(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        return y - 1 / weight


class QuasiPoisson(Poisson):
    """The Poisson's estimates with Pearson's dispersion. There is no likelihood, and no AIC."""

    name = "quasipoisson"
    has_poisson_variance = False
    has_likelihood = False
    has_dispersion = True


class CountStrategy(FitStrategy[Any]):
    """The default search, for predictors whose rounding error is measured in absolute terms."""

    @staticmethod
    def sum_rounding_ratio(
        obs: MaskedObservations, eta: Array, aux: AuxValues, family: Any, error: Array, count: Array
    ) -> Array:
        return error * obs.mask(1.0).sum() / (termination.MAX_GAP_ERROR * count)


class LogPoissonStrategy(CountStrategy):
    """Measures a separated fit's tolerances in a unit that is below every positive count.

    With counts of a million, rounding hides the gradient of a diverging mean long before that mean
    is small in absolute terms. Dividing all counts by a constant changes only the intercept, so the
    search may start and end in any such unit.
    """

    @staticmethod
    def find_response_unit(rows: Rows, family: Any) -> Array:
        """Exactly 1, unless there are zeros and all other counts exceed 10."""
        return rows.call(_compute_unit, *rows.sum(_sum_powers))

    @staticmethod
    def get_start_rows(rows: Rows, response_unit: Array | None) -> Rows:
        return rows if response_unit is None else rows.map(_replace_zeros, response_unit)

    def verify_outcome(self, state: newton.State, settings: newton.Settings) -> newton.State:
        return self.verify_precision(super().verify_outcome(state, settings))


def _sum_powers(obs: MaskedObservations) -> tuple[Array, Array]:
    is_positive = obs.y > 0
    powers = jnp.where(is_positive, jnp.maximum(obs.y, 1.0) ** _SOFT_MINIMUM_POWER, 0.0)
    return obs.mask(powers).sum(), obs.mask(jnp.where(is_positive, 0.0, 1.0)).sum()


def _compute_unit(power_sum: Array, zero_count: Array) -> Array:
    unit = _UNIT_FRACTION * power_sum ** (1 / _SOFT_MINIMUM_POWER)
    return jnp.where((zero_count > 0) & (power_sum > 0), jnp.maximum(unit, 1.0), 1.0)


def _replace_zeros(obs: MaskedObservations, unit: Array) -> MaskedObservations:
    """`obs` with responses from which a zero's mean starts at about half of `unit`."""
    return obs._replace(y=jnp.maximum(obs.y, (unit - 1) / 2))
