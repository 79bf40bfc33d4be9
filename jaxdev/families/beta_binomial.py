"""Successes in trials whose probability varies between rows."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.errors import DataError
from jaxdev.families.counts import Binomial
from jaxdev.families.psychometric.overdispersed import OverdispersedCurveStrategy
from jaxdev.families.restarts import RestartStrategy
from jaxdev.families.wrapper import FamilyWrapper
from jaxdev.likelihood.constraints import Constraint, positive
from jaxdev.likelihood.family import AuxValues, Family
from jaxdev.likelihood.links import BaseLink, Pair
from jaxdev.numerics import samplers, streams
from jaxdev.numerics.special import log1p, log_poisson_peak, reciprocal

# A smaller shape matters only through its logarithm, and its square would underflow in derivatives.
_MIN_LOG_SHAPE = -150.0


def _compute_log_rising_ratio(count: Array, log_shape: Array) -> Array:
    """log(a (a + 1) ... (a + count - 1) / a^count) for the shape a. It tends to 0 as a grows."""
    bounded = jnp.maximum(log_shape, _MIN_LOG_SHAPE)
    shape = jnp.exp(bounded)
    peaks = log_poisson_peak(shape) - log_poisson_peak(count + shape)
    value = (count + shape - 1) * log1p(count * reciprocal(shape)) - count + peaks
    return jnp.where(count > 0, value + (count - 1) * (bounded - log_shape), 0.0)


class BetaBinomial(FamilyWrapper):
    """A binomial whose probability is a beta draw for each row, with alpha + beta = `precision`.

    Without overdispersion `precision` grows until the fit is the binomial's. `curve` is a
    `jd.Psychometric` that gives the mean probability in place of a link.

    >>> import jaxdev as jd
    >>> fit = jd.glm("k ~ 1", {"k": [0, 1, 2, 8, 9, 10]}, "beta_binomial", trials=10)
    >>> print(fit.aux["precision"].round(2))
    0.84
    """

    name = "beta_binomial"
    needs_trials = has_costly_rows = True
    is_discrete = has_success_curve = True
    base: Binomial

    def __init__(self, link: str | BaseLink | None = None, *, curve: Family | None = None) -> None:
        if curve is not None and not (isinstance(curve, Binomial) and curve.has_likelihood):
            raise ValueError(f"`curve` must be a jd.Psychometric, not {curve!r}.")
        if curve is not None and link is not None:
            raise ValueError("Give `link` or `curve`, not both: a curve has its own sigmoid.")
        super().__init__(Binomial(link) if curve is None else curve)

    @property
    def auxiliary_parameters(self) -> dict[str, Constraint]:
        return self.base.auxiliary_parameters | {"precision": positive(10.0)}

    def specialize_single_trials(self) -> Family:
        raise DataError(
            "The beta_binomial family needs `trials` or cbind(): single trials say nothing of "
            "its `precision`."
        )

    def _compute_log_shapes(self, eta: Array, aux: AuxValues) -> Array:
        """log(alpha) and log(beta), stacked so that they share their compiled code."""
        log_precision = jnp.log(aux["precision"])
        return jnp.stack([a + log_precision for a in self.base.log_probabilities(eta, aux)])

    def _compute_binomial_gap(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        """The log-density, less the binomial's."""
        y, eta, trials, _ = jnp.broadcast_arrays(y, eta, aux["trials"], aux["precision"])
        successes = jnp.round(y * trials)
        counts = jnp.stack([successes, trials - successes])
        terms = _compute_log_rising_ratio(counts, self._compute_log_shapes(eta, aux))
        return terms[0] + terms[1] - _compute_log_rising_ratio(trials, jnp.log(aux["precision"]))

    def log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return self.base.log_prob(y, eta, aux) + self._compute_binomial_gap(y, eta, aux)

    def unnormalized_log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        gap = self._compute_binomial_gap(y, eta, aux) / aux["trials"]
        return self.base.unnormalized_log_prob(y, eta, aux) + gap

    def _compute_inflation(self, aux: AuxValues) -> Array:
        """The ratio of the variance to the binomial's."""
        return 1 + (aux.get("trials", 1.0) - 1) / (1 + aux["precision"])

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        return self.base.variance(eta, aux) * self._compute_inflation(aux)

    def compute_start_weight(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return self.base.compute_start_weight(y, eta, aux) / self._compute_inflation(aux)

    def initialize_aux(self, *means: Array) -> AuxValues:
        return {name: bounds.init for name, bounds in self.auxiliary_parameters.items()}

    def get_aux_limits(self, *means: Array) -> dict[str, Pair]:
        # The likelihood is that of a binomial at one end, and of single trials at the other.
        return {"precision": (-math.inf, math.inf)}

    def get_fit_strategy(self) -> Any:
        return OverdispersedCurveStrategy if self.is_multimodal else RestartStrategy

    def get_predicted_strategy(self) -> Any:
        return None if self.is_multimodal else RestartStrategy

    def get_asymptotes(self, aux: AuxValues) -> Pair:
        return self.base.get_asymptotes(aux)

    def is_boundary_case(self, other: Family) -> bool:
        if isinstance(other, BetaBinomial):
            return self.base.is_boundary_case(other.base)
        return other.name == self.base.name

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        keys = jnp.stack([streams.split(key, 0), streams.split(key, 1)])
        log_shapes = self._compute_log_shapes(jnp.broadcast_to(eta, key.shape), aux)
        first, second = samplers.log_gamma(keys, jnp.exp(jnp.maximum(log_shapes, _MIN_LOG_SHAPE)))
        log_probabilities = jax.nn.log_sigmoid(first - second), jax.nn.log_sigmoid(second - first)
        counts = samplers.binomial(streams.split(key, 2), aux["trials"], *log_probabilities)
        return jnp.where(weight == 1, counts, jnp.nan)

    def log_tails(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Pair:
        """Both tails as sums of the probabilities, each of which follows from the one before."""
        y, eta, trials, _ = jnp.broadcast_arrays(y, eta, aux.get("trials", 1.0), aux["precision"])
        alpha, beta = jnp.exp(jnp.maximum(self._compute_log_shapes(eta, aux), _MIN_LOG_SHAPE))
        count = jnp.floor(y * trials + 1e-6)

        def add_term(k: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            log_mass, lower, upper = carry
            lower = jnp.where(
                k <= jnp.minimum(count, trials), jnp.logaddexp(lower, log_mass), lower
            )
            upper = jnp.where((k > count) & (k <= trials), jnp.logaddexp(upper, log_mass), upper)
            ratio = (trials - k) * (k + alpha) / ((k + 1) * (trials - k - 1 + beta))
            return log_mass + jnp.log(jnp.where(k < trials, ratio, 1.0)), lower, upper

        zeros = jnp.zeros_like(eta)
        max_trials = jnp.where(jnp.isfinite(trials), trials, 0).max().astype(int)
        start = zeros, zeros - jnp.inf, zeros - jnp.inf
        _, lower, upper = jax.lax.fori_loop(0, max_trials + 1, add_term, start)
        total = jnp.logaddexp(lower, upper)
        return lower - total, upper - total

    def __repr__(self) -> str:
        if type(self.base) is Binomial:
            return f"BetaBinomial(link={self.link.name!r})"
        return f"BetaBinomial(curve={self.base!r})"
