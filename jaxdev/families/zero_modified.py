"""What zero-inflated and hurdle families share: a base family with its own mass at 0."""

from typing import Any, ClassVar

import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.errors import DataError
from jaxdev.families.free_dispersion import with_free_dispersion
from jaxdev.families.lookup import find_family
from jaxdev.families.wrapper import FamilyWrapper
from jaxdev.likelihood.constraints import ClosedConstraint, Constraint
from jaxdev.likelihood.family import AuxValues, Family, ResponseMoments
from jaxdev.likelihood.links import LINKS, Pair

# A zero says little about the base family's mean, but the start needs every column's rows.
_ZERO_START_WEIGHT = 0.02
_MIN_START_PROBABILITY = 0.01


def get_zero_probabilities(aux: AuxValues) -> Pair:
    """`zero` and 1 - `zero`, each with full relative accuracy if `zero` has a predictor."""
    if "zero~" in aux:
        return LINKS["logit"].probabilities(aux["zero~"])
    return aux["zero"], 1 - aux["zero"]


class ZeroModified(FamilyWrapper):
    """A positive response has the base family's density, times `compute_log_factor`'s factor."""

    prefix: ClassVar[str]
    has_boundary_responses = True

    def __init__(self, family: str | Family | type[Family]) -> None:
        base = find_family(family)
        if base.is_categorical or "zero" in base.parameter_names or base.is_multimodal:
            raise ValueError(f"{type(self).__name__} cannot wrap {base!r}.")
        super().__init__(with_free_dispersion(base))

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.prefix}_{self.base.name}"

    @property
    def auxiliary_parameters(self) -> dict[str, Constraint]:
        return self.base.auxiliary_parameters | {"zero": ClosedConstraint(0.2, 0.0, 1.0)}

    @property
    def needs_trials(self) -> bool:
        return self.takes_trials

    def specialize_single_trials(self) -> Family:
        if not self.takes_trials:
            return self
        raise DataError(
            f"The {self.name} family needs `trials` or cbind(): in single trials, every zero "
            "could be a failure."
        )

    def get_predicted_strategy(self) -> Any:
        return self.get_fit_strategy()

    def combine_log_prob(self, base_log_prob: Any, y: Array, eta: Array, aux: AuxValues) -> Array:
        """The log-density, from a function `base_log_prob` that is exact at a response of 0."""
        raise NotImplementedError

    def compute_log_factor(self, eta: Array, aux: AuxValues) -> Array:
        """The log of a positive response's density, less that under the base family."""
        raise NotImplementedError

    def estimate_zero(self, zero_fraction: Array, base_zero_fraction: Array) -> Array:
        """A start for `zero`, from the observed fraction of zeros and the base family's."""
        return zero_fraction

    def log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return self.combine_log_prob(self.base.log_prob, y, eta, aux)

    def unnormalized_log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        if self.base.has_direct_log_prob:
            return super().unnormalized_log_prob(y, eta, aux)
        # The terms that these families omit are 0 at a count of 0.
        trials = aux.get("trials", 1.0)

        def base_log_prob(*arguments: Array) -> Array:
            return trials * self.base.unnormalized_log_prob(*arguments)

        return self.combine_log_prob(base_log_prob, y, eta, aux) / trials

    def is_valid_response(self, y: Array) -> Array:
        if self.is_discrete and not self.takes_trials:
            return self.base.is_valid_response(y) & (y == y.round())
        return self.base.is_valid_response(y) | (y == 0)

    @property
    def support_description(self) -> str:  # type: ignore[override]
        if self.takes_trials:
            return self.base.support_description
        return "a whole count" if self.is_discrete else f"0, or {self.base.support_description}"

    def _replace_zeros(self, y: Array, average: Array) -> Array:
        """Responses that the base family allows."""
        return y if self.is_discrete else jnp.where(y > 0, y, jnp.where(average > 0, average, 0.5))

    def initialize_mean(self, y: Array, weight: Array, average: Array) -> Array:
        return self.base.initialize_mean(self._replace_zeros(y, average), weight, average)

    def initialize_predictors(self, y: Array, weight: Array, moments: ResponseMoments) -> Array:
        return self.base.initialize_predictors(
            self._replace_zeros(y, moments.mean), weight, moments
        )

    def compute_start_weight(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        weight = self.base.compute_start_weight(self._replace_zeros(y, 0.5), eta, aux)
        return weight * jnp.where(y > 0, 1.0, _ZERO_START_WEIGHT)

    def compute_aux_statistics(self, y: Array, eta: Array) -> tuple[Array, ...]:
        statistics = self.base.compute_aux_statistics(self._replace_zeros(y, 0.5), eta)
        # The Poisson's mass at 0. The other families' start needs no more than a rough value.
        zero_mass = jnp.zeros_like(y) if self.takes_trials else jnp.exp(-abs(self.link.mean(eta)))
        return 1.0 * (y == 0), zero_mass, *(jnp.where(y > 0, term, 0.0) for term in statistics)

    @staticmethod
    def _get_base_means(means: tuple[Array, ...]) -> list[Array]:
        """The means of the base family's statistics over the positive rows."""
        return [mean / jnp.maximum(1 - means[0], 1e-12) for mean in means[2:]]

    def initialize_aux(self, *means: Array) -> AuxValues:
        zero = self.estimate_zero(*means[:2])
        zero = jnp.clip(zero, _MIN_START_PROBABILITY, 1 - _MIN_START_PROBABILITY)
        return self.base.initialize_aux(*self._get_base_means(means)) | {"zero": zero}

    def get_aux_limits(self, *means: Array) -> dict[str, Pair]:
        return self.base.get_aux_limits(*self._get_base_means(means))

    def mean(self, eta: Array, aux: AuxValues) -> Array:
        return jnp.exp(self.compute_log_factor(eta, aux)) * self.base.mean(eta, aux)

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        log_factor, mean = self.compute_log_factor(eta, aux), self.base.mean(eta, aux)
        between = -jnp.expm1(log_factor) * mean * mean * aux.get("trials", 1.0)
        return jnp.exp(log_factor) * (self.base.variance(eta, aux) + between)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base.user_family!r})"
