"""Zeros with a probability of their own, and positive responses from another family."""

from typing import Any

import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.families.restarts import RestartStrategy
from jaxdev.families.zero_modified import ZeroModified, get_zero_probabilities
from jaxdev.likelihood.family import AuxValues, Family, compute_log_complement
from jaxdev.likelihood.links import Pair
from jaxdev.numerics import samplers, streams
from jaxdev.numerics.special import log


def _compute_log_complement(log_probability: Array) -> Array:
    return log(-jnp.expm1(log_probability))


class Hurdle(ZeroModified):
    """A 0 with probability `zero`, and otherwise a response from `family` that is not 0.

    `family` is one of counts, which is truncated at 0, or one of positive measurements.

    >>> import jaxdev as jd
    >>> fit = jd.glm("y ~ 1", {"y": [0, 0, 0.5, 1.0, 1.5, 2.5, 3.0, 3.5]}, jd.Hurdle("gamma"))
    >>> print(fit.aux["zero"].round(3), fit.fitted[0].round(3))
    0.25 1.5
    """

    prefix = "hurdle"

    def __init__(self, family: str | Family | type[Family]) -> None:
        super().__init__(family)
        base = self.base
        is_positive = base.mean_range[0] == 0 and not base.has_boundary_responses
        if not (base.is_discrete or is_positive):
            raise ValueError(
                "Hurdle needs a family of counts, or of positive responses such as the gamma, "
                f"not {base.name}."
            )

    def combine_log_prob(self, base_log_prob: Any, y: Array, eta: Array, aux: AuxValues) -> Array:
        positive_term = base_log_prob(self._replace_zeros(y, 0.5), eta, aux)
        if self.is_discrete:
            log_zero_mass = self._compute_log_zero_mass(eta, aux)
            positive_term -= _compute_log_complement(jnp.where(y == 0, -1.0, log_zero_mass))
        hurdle_term = log(jnp.where(y == 0, *get_zero_probabilities(aux)))
        return hurdle_term + jnp.where(y == 0, 0.0, positive_term)

    def _compute_log_zero_mass(self, eta: Array, aux: AuxValues) -> Array:
        """log P(Y = 0) under the base family, with full relative accuracy as the mean vanishes."""
        if not self.is_discrete:
            return jnp.full_like(eta, -jnp.inf)
        arguments = jnp.zeros_like(eta), eta, aux
        if self.base.has_estimated_theta:
            # The density's terms in theta alone cancel only to rounding error.
            return -self.base.deviance(*arguments) / 2
        if self.base.has_direct_log_prob:
            return self.base.log_prob(*arguments)
        return aux.get("trials", 1.0) * self.base.unnormalized_log_prob(*arguments)

    def compute_log_factor(self, eta: Array, aux: AuxValues) -> Array:
        log_factor = compute_log_complement(aux, "zero")
        if not self.is_discrete:
            return log_factor
        return log_factor - _compute_log_complement(self._compute_log_zero_mass(eta, aux))

    def has_density(self, y: Array, aux: AuxValues) -> Array:
        return self.base.has_density(y, aux) & (y > 0)

    def get_fit_strategy(self) -> Any:
        has_precision = self.is_discrete and self.base.auxiliary_parameters
        return RestartStrategy if has_precision else None

    def is_boundary_case(self, other: Family) -> bool:
        return isinstance(other, Hurdle) and self.base.is_boundary_case(other.base)

    def get_preceding_response(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        if self.is_discrete:
            return super().get_preceding_response(y, weight, aux)
        return y - (y == 0)

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        is_zero = streams.uniform(streams.split(key, 1)) < aux["zero"]
        base, key, trials = self.base, streams.split(key, 0), aux.get("trials", 1.0)
        if not self.is_discrete:
            return jnp.where(is_zero, 0.0, base.sample(key, eta, weight, dispersion, aux))
        counts = samplers.positive_count(
            key,
            jnp.where(is_zero, jnp.nan, self._compute_log_zero_mass(eta, aux)),
            lambda key: base.sample(key, eta, 1.0, dispersion, aux),
            lambda count: base.log_prob(count / trials, eta, aux),
        )
        return jnp.where(weight == 1, jnp.where(is_zero, 0.0, counts), jnp.nan)

    def log_tails(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Pair:
        log_factor, log_zero = self.compute_log_factor(eta, aux), jnp.log(aux["zero"])
        arguments = eta, 1.0 if self.is_discrete else weight, dispersion, aux
        lower, upper = self.base.log_tails(jnp.where(y > 0, y, 1.0), *arguments)
        gap = jnp.minimum(self._compute_log_zero_mass(eta, aux) - lower, 0.0)
        lower = jnp.logaddexp(log_zero, log_factor + lower + _compute_log_complement(gap))
        upper += log_factor
        # The difference from the mass at 0 cancels where that is near 1.
        lower = jnp.where(upper < -1, jnp.log1p(-jnp.exp(upper)), lower)
        lower = jnp.where(y > 0, lower, jnp.where(y < 0, -jnp.inf, log_zero))
        upper_at_zero = jnp.where(y < 0, 0.0, compute_log_complement(aux, "zero"))
        return lower, jnp.where(y > 0, upper, upper_at_zero)
