"""The Tweedie family, whose response is the sum of a Poisson number of gamma draws.

The density is a series over that number (Dunn and Smyth, 2005). At mean = y it depends on the
Poisson `rate` and the gamma `shape` only. Each loop runs only as long as some row needs it.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdev.arrays import Array, get_namespace, run_while_loop
from jaxdev.families.counts import CountFamily
from jaxdev.likelihood.family import AuxValues, Tails, validate_fixed_parameter
from jaxdev.likelihood.links import BaseLink
from jaxdev.numerics import samplers, streams, tails
from jaxdev.numerics.compatibility import prefer_short_program
from jaxdev.numerics.forward_mode import use_forward_derivatives
from jaxdev.numerics.special import count_divergence, log, log_poisson_peak

_MIN_UNIMODAL_POWER = 1.25
_MAX_CDF_TERMS = 5000
# While (1 + shape) * rate is below this, the terms are summed from the first, and none overflows.
_MAX_RECURRENCE_RATE = 200.0
_UNROLL_COUNT, _SHORT_UNROLL_COUNT = 12, 2
_MAX_RECURRENCE_TERMS = 30 * _UNROLL_COUNT
# Above it they are nearly Gaussian, and are summed from 9 standard deviations below their mode to
# 10 above.
_LATTICE_TERMS, _LATTICE_TERMS_BELOW_MODE, _LATTICE_TERMS_PER_DEVIATION = 30, 14, 1.5


class Tweedie(CountFamily):
    """Variance proportional to mean^power, with 1 < `power` < 2.

    `fit.aux["dispersion"]` is the maximum-likelihood dispersion.
    """

    name = "tweedie"
    leaf_names = ("power",)
    concave_links = ("log",)
    has_dispersion = True
    dispersion_name = "dispersion"
    has_closed_form_dispersion = False
    has_costly_rows = True
    finds_global_maximum = False
    power: Array

    def __init__(self, power: Array = 1.5, link: str | BaseLink | None = None) -> None:
        if power is None:
            raise ValueError("Tweedie's `power` is not estimated. Compare a batch of them by AIC.")
        super().__init__(link)
        self._set_fields(power=validate_fixed_parameter(power, "power", 1.0, 2.0))

    @property
    def reported_parameters(self) -> AuxValues:
        return {}

    @property
    def has_multimodal_dispersion(self) -> Array:
        # The gamma draws are then so alike that responses cluster at multiples of their mean.
        return self.power < _MIN_UNIMODAL_POWER

    def unnormalized_log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        log_mean, y_power, rate_power = self.link.log_mean(eta), 1 - self.power, 2 - self.power
        safe_log_mean = jnp.where((y == 0) & (log_mean < -700), 0.0, log_mean)
        response_term = y * jnp.exp(y_power * safe_log_mean) / y_power
        return response_term - jnp.exp(rate_power * log_mean) / rate_power

    def deviance(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        log_mean, y_power, rate_power = self.link.log_mean(eta), 1 - self.power, 2 - self.power
        log_y = log(jnp.where(y > 0, y, 1.0))
        ratio = jnp.where(y > 0, log_mean - log_y, 0.0)
        relative = jnp.expm1(rate_power * ratio) / rate_power - jnp.expm1(y_power * ratio) / y_power
        zero_term = jnp.exp(rate_power * log_mean) / rate_power
        return 2 * jnp.where(y > 0, jnp.exp(rate_power * log_y) * relative, zero_term)

    def saturated_log_prob(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        rate_power, log_y = 2 - self.power, log(jnp.where(y > 0, y, 1.0))
        log_rate = rate_power * log_y + log(weight / (rate_power * aux["dispersion"]))
        shape = jnp.asarray(rate_power / (self.power - 1))
        log_series = _compute_log_series(jnp.where(y > 0, log_rate, 0.0), shape)
        return jnp.where(y > 0, log_series - log_y, 0.0)

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        return jnp.exp(self.power * self.link.log_mean(eta))

    def initialize_mean(self, y: Array, weight: Array, average: Array) -> Array:
        return y + jnp.where(average > 0, average, 1.0) / 10

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        mean, rate_power = self.link.mean(eta), 2 - self.power
        rate = jnp.exp(rate_power * self.link.log_mean(eta)) * weight / (rate_power * dispersion)
        count = samplers.poisson(streams.split(key, 0), rate)
        size = samplers.unit_gamma(streams.split(key, 1), count * rate_power / (self.power - 1))
        return jnp.where(count == 0, 0.0, jnp.maximum(mean * count / rate * size, 1e-300))

    def cdf(self, y: Array, mean: Array, weight: Array, dispersion: Array, aux: AuxValues) -> Tails:
        """Gamma tails averaged over the Poisson number of draws, on a lattice of those numbers."""
        xp = get_namespace(y)
        special, power = tails.get_special_namespace(y), aux["power"]
        shape = (2 - power) / (power - 1)
        rate = mean ** (2 - power) * weight / ((2 - power) * dispersion)
        scaled_y = xp.maximum(y, 0) * rate * shape / mean
        # The terms lie between the prior mode of the count and its posterior mode given y.
        modes = rate, (rate * (scaled_y / shape) ** shape) ** (1 / (1 + shape))
        low, high = xp.minimum(*modes), xp.maximum(*modes)
        first = xp.maximum(xp.floor(low - 9 * xp.sqrt(low)), 1)
        stride = xp.maximum(xp.floor(xp.sqrt(first / (1 + shape)) / 2), 1)
        term_count = (high + 9 * xp.sqrt(high) + 20 - first) / stride
        is_summed = term_count <= _MAX_CDF_TERMS

        def is_running(carry: tuple[Array, ...]) -> Array:
            return (is_summed & (carry[0] + 1 <= term_count)).any()

        def add_term(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            k, lower, upper = carry
            count = first + k * stride
            mass = stride * xp.exp(special.xlogy(count, rate) - rate - special.gammaln(count + 1))
            lower_term, upper_term = tails.compute_gamma_tails(shape * count, scaled_y)
            return k + 1, lower + mass * lower_term, upper + mass * upper_term

        start = 0, xp.exp(-rate) + xp.zeros_like(first), xp.zeros_like(first)
        _, lower, upper = run_while_loop(is_running, add_term, start)
        total = xp.where(is_summed, lower + upper, np.nan)
        return xp.where(y < 0, 0.0, lower / total), xp.where(y < 0, 1.0, upper / total)

    def get_preceding_response(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        return get_namespace(y).where(y > 0, y, -1.0)


def _compute_log_term(draws: Array, rate: Array, log_rate: Array, shape: Array) -> Array:
    peaks = log_poisson_peak(draws) + log_poisson_peak(shape * draws) + log(shape * draws)
    return peaks - (1 + shape) * count_divergence(draws, rate, log_rate)


def _sum_by_recurrence(rate: Array, log_rate: Array, shape: Array, is_active: Array) -> Array:
    """Each term is the previous one times a power of the rate, and a ratio that all rows share."""
    unit_rate_terms = _compute_log_term(np.arange(1.0, _MAX_RECURRENCE_TERMS + 2), 1.0, 0.0, shape)
    ratios = jnp.exp(jnp.diff(unit_rate_terms))
    unroll_count = _SHORT_UNROLL_COUNT if prefer_short_program.value else _UNROLL_COUNT
    power = jnp.where(is_active, jnp.exp((1 + shape) * log_rate), 0.0)

    def is_running(carry: tuple[Array, ...]) -> Array:
        k, term, total = carry
        return (k < _MAX_RECURRENCE_TERMS) & (term > 1e-18 * total).any()

    def add_terms(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        k, term, total = carry
        for ratio in lax.dynamic_slice_in_dim(ratios, k, unroll_count):
            term = term * (power * ratio)
            total = total + term
        return k + unroll_count, term, total

    ones = jnp.ones_like(power)
    total = lax.while_loop(is_running, add_terms, (0, ones, ones))[2]
    return unit_rate_terms[0] + (1 + shape) * (log_rate + 1 - rate) + log(total)


def _sum_on_lattice(rate: Array, log_rate: Array, shape: Array, is_active: Array) -> Array:
    """For a wide, smooth peak, the sum on any lattice times its stride is the same to rounding."""
    mode, log_mode = lax.stop_gradient((rate, log_rate))
    deviation = lax.stop_gradient(jnp.sqrt(rate / (1 + shape)))
    stride = jnp.maximum(deviation / _LATTICE_TERMS_PER_DEVIATION, 1.0)
    first = jnp.maximum(jnp.round(mode) - _LATTICE_TERMS_BELOW_MODE * stride, 1.0)

    def add_term(k: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        # `log_term` is carried from the previous step, or XLA would recompute it for each
        # derivative. `zero` has the value 0, and the derivatives in the rate.
        log_term, previous_max, total = carry
        draws = first + k * stride
        maximum = lax.stop_gradient(jnp.maximum(previous_max, log_term))
        zero = (1 + shape) * (draws * (log_rate - log_mode) - (rate - mode))
        total = total * jnp.exp(previous_max - maximum) + jnp.exp(log_term - maximum + zero)
        return _compute_log_term(draws + stride, mode, log_mode, shape), maximum, total

    start = jnp.full_like(stride, -np.inf), jnp.full_like(stride, -1e300), jnp.zeros_like(stride)
    term_count = jnp.where(is_active.any(), _LATTICE_TERMS, -1)
    _, maximum, total = lax.fori_loop(-1, term_count, add_term, start)
    return maximum + log(stride * total)


@use_forward_derivatives
def _compute_log_series(log_rate: Array, shape: Array) -> Array:
    """The logarithm of y times the density. `shape` is a scalar."""
    rate = jnp.exp(log_rate)
    is_small = (1 + shape) * rate < _MAX_RECURRENCE_RATE
    recurrence_sum = _sum_by_recurrence(rate, log_rate, shape, is_small)
    return jnp.where(is_small, recurrence_sum, _sum_on_lattice(rate, log_rate, shape, ~is_small))
