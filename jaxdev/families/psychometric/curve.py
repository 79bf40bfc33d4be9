"""The likelihood of a binomial whose probability runs from `guess` to 1 - `lapse`."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, is_traced
from jaxdev.families.counts import Binomial
from jaxdev.likelihood.constraints import ClosedConstraint, Constraint
from jaxdev.likelihood.family import AuxValues, Family
from jaxdev.likelihood.links import Pair
from jaxdev.numerics.special import log

RATE_NAMES = ("guess", "lapse")
# Keeps derivatives finite where a rate is 0 and the sigmoid has underflowed.
MIN_PROBABILITY = 1e-100
# Stands for log(0) in a Weibull's design. At any slope above 0.003 the sigmoid is then within
# `_SATURATED_TAIL` of its asymptote, and the arithmetic stays finite.
LOG_ZERO = -1e4
_SATURATED_TAIL = 1e-10
# The least variance of a diverging coefficient, relative to its variance at the start.
_DIVERGING_VARIANCE = 1e8


class PsychometricCurve(Binomial):
    """The likelihood of `Psychometric`, apart from its construction and its search."""

    name = "psychometric"
    canonical_link = None
    leaf_names: ClassVar[tuple[str, ...]] = RATE_NAMES
    uses_joint_information = True
    is_multimodal = True
    has_costly_rows = True
    #: Whether the curve is constrained to pass through a given probability.
    is_pinned: ClassVar[bool] = False
    sigmoid: str
    #: The rates that are fixed; None for those that are estimated.
    guess: Array
    lapse: Array
    _estimated_rates: tuple[tuple[str, ClosedConstraint], ...]
    #: The rates that are known to be 0, for which the link's log-probabilities are more accurate.
    _zero_rates: tuple[str, ...]

    @property
    def auxiliary_parameters(self) -> dict[str, Constraint]:
        return dict(self._estimated_rates)

    @property
    def rate_ranges(self) -> list[tuple[Array, Array]]:
        ranges = {name: (rate, rate) for name, rate in self.fixed_parameters.items()}
        ranges |= {
            name: (constraint.low, constraint.high) for name, constraint in self._estimated_rates
        }
        return [ranges[name] for name in RATE_NAMES]

    def is_boundary_case(self, other: Family) -> bool:
        rates = (
            dict.fromkeys(RATE_NAMES, 0.0) if other.name == "binomial" else other.fixed_parameters
        )
        return any(
            np.all(np.isin(rates[name], (constraint.low, constraint.high)))
            for name, constraint in self._estimated_rates
            if name in rates and not is_traced(rates[name])
        )

    def confirm_divergence(self, coefficient_variance: Array) -> Array:
        # A search can also stall near a rate's bound, where the curve is well determined.
        return ~(coefficient_variance < _DIVERGING_VARIANCE)

    def get_aux_limits(self, *means: Array) -> dict[str, tuple[Array, Array]]:
        return {}

    def merge_rates(self, estimated: Array) -> AuxValues:
        """Both rates, given the values of those that are estimated."""
        return self.fixed_parameters | dict(zip(self.auxiliary_parameters, estimated, strict=True))

    def get_asymptotes(self, aux: AuxValues) -> Pair:
        return aux["guess"], 1 - aux["lapse"]

    def log_probabilities(self, eta: Array, aux: AuxValues) -> Pair:
        amplitude = 1 - aux["guess"] - aux["lapse"]
        fractions = self.link.probabilities(eta)
        log_p, log_q = (
            log(jnp.asarray(amplitude)) + self.link.log_probabilities(eta)[side]
            if name in self._zero_rates
            else log(aux[name] + amplitude * fractions[side] + MIN_PROBABILITY)
            for side, name in enumerate(RATE_NAMES)
        )
        return log_p, log_q

    def observed_log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        """`unnormalized_log_prob` for an observed `y` only, which with single trials is 0 or 1."""
        return self.unnormalized_log_prob(y, eta, aux)

    def mean(self, eta: Array, aux: AuxValues) -> Array:
        low, high = self.get_asymptotes(aux)
        return low + (high - low) * self.link.mean(eta)

    def compute_information(self, eta: Array, aux: AuxValues) -> Array:
        return jnp.square(self.mean_derivative(eta, aux)) / self.variance(eta, aux)

    def initialize_mean(self, y: Array, weight: Array, average: Array) -> Array:
        low, high = self.get_asymptotes(self.fixed_parameters | self.initialize_aux())
        return super().initialize_mean(jnp.clip((y - low) / (high - low), 0, 1), weight, average)

    def find_unsaturated_zeros(self, X: Array, eta: Array) -> Array:
        """A Weibull's rows of stimulus 0 at which the curve is not on an asymptote.

        Its slope then tends to 0, and the curve to a step between 0 and the other stimuli.
        """
        if self.sigmoid != "weibull":
            return False
        return (X == LOG_ZERO).any(-1) & (
            jnp.minimum(*self.link.probabilities(eta)) > _SATURATED_TAIL
        )
