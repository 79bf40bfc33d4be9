"""Counts with structural zeros, and the search for their likelihood's highest maximum."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array
from jaxdev.families.restarts import Origin, ParameterIndex, Restart, RestartStrategy
from jaxdev.families.zero_modified import ZeroModified, get_zero_probabilities
from jaxdev.likelihood.family import AuxValues, Family, compute_log_complement
from jaxdev.likelihood.links import Pair
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics import streams
from jaxdev.numerics.special import log

# Values of `zero` that give the base family's fit, and from which a search can leave it.
_NEGLIGIBLE_ZERO, _SMALL_ZERO = 1e-10, 1e-3
# Log odds per standard deviation of the design, for each pair of opposite starts.
_STEEPNESS = (2.0, 4.0, 3.0, 8.0)
# Rows can only be summed, and a sum of this power is dominated by its largest term.
_SOFT_MAXIMUM_POWER = 32


class ZeroInflated(ZeroModified):
    """A structural zero with probability `zero`, and otherwise a count from `family`.

    Without excess zeros the estimate of `zero` is 0, and the fit is that of `family`.

    >>> import jaxdev as jd
    >>> y = [0, 0, 0, 0, 3, 4, 5, 6]
    >>> fit = jd.glm("y ~ 1", {"y": y}, jd.ZeroInflated("poisson"))
    >>> print(fit.aux["zero"].round(3))
    0.494
    """

    prefix = "zero_inflated"

    def __init__(self, family: str | Family | type[Family]) -> None:
        super().__init__(family)
        if not self.base.is_discrete:
            raise ValueError(
                f"ZeroInflated needs a family of counts, not {self.base.name}. For zeros among "
                "positive measurements, use jd.Hurdle."
            )

    def combine_log_prob(self, base_log_prob: Any, y: Array, eta: Array, aux: AuxValues) -> Array:
        zero, complement = get_zero_probabilities(aux)
        log_mass = base_log_prob(y, eta, aux)
        # This form needs one logarithm, and has finite derivatives where `zero` is 0.
        zero_mass = jnp.exp(jnp.where(y == 0, log_mass, 0.0))
        mixture = jnp.where(y == 0, zero, 0.0) + complement * zero_mass
        return log(mixture) + jnp.where(y == 0, 0.0, log_mass)

    def compute_log_factor(self, eta: Array, aux: AuxValues) -> Array:
        return compute_log_complement(aux, "zero")

    def estimate_zero(self, zero_fraction: Array, base_zero_fraction: Array) -> Array:
        return (zero_fraction - base_zero_fraction) / (1 - base_zero_fraction)

    def get_fit_strategy(self) -> Any:
        return ZeroInflatedStrategy

    def is_boundary_case(self, other: Family) -> bool:
        return other.name == self.base.name

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        counts = self.base.sample(streams.split(key, 0), eta, 1.0, dispersion, aux)
        is_structural = streams.uniform(streams.split(key, 1)) < aux["zero"]
        return jnp.where(weight == 1, jnp.where(is_structural, 0.0, counts), jnp.nan)

    def log_tails(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Pair:
        log_factor = self.compute_log_factor(eta, aux)
        lower, upper = self.base.log_tails(y, eta, 1.0, dispersion, aux)
        lower = jnp.logaddexp(jnp.log(aux["zero"]), log_factor + lower)
        return jnp.where(y < 0, -jnp.inf, lower), jnp.where(y < 0, 0.0, log_factor + upper)


class ZeroInflatedStrategy(RestartStrategy):
    """Searches also from the base family's fit, and from steep curves for `zero`.

    A zero can be structural or a small count. Zeros at an edge of the design can all be structural
    at no cost to the other rows, so a step function competes with the smooth maxima.
    """

    def list_restarts(self, parameters: ParameterIndex) -> list[Restart]:
        base_fit = parameters.set_constant(Origin.DEFAULT_START, "zero", _NEGLIGIBLE_ZERO)
        restarts = [
            *super().list_restarts(parameters),
            base_fit._replace(is_held=True),
            parameters.set_constant(Origin.HELD_RESULT, "zero", _SMALL_ZERO),
        ]
        if "zero" in self.family.auxiliary_parameters:
            return restarts
        mask = parameters.get_mask("zero")
        directions = _compute_directions(parameters, mask[: len(parameters.factor)])
        sums = self.rows.sum(_sum_projection_powers, directions)
        edges = sums ** (1 / _SOFT_MAXIMUM_POWER)
        for index, steepness in enumerate(np.repeat(_STEEPNESS, 2)):
            # The log odds are 0 at the farthest positive count in this direction.
            coef = steepness * (directions[index] - edges[index] * parameters.unit_coef)
            origin = Origin.BEST_RESULT if index // 2 % 2 else Origin.HELD_RESULT
            restarts.append(
                Restart(origin, parameters.pad_coefficients(coef), mask, is_unlimited=True)
            )
        # The best search may have run out of iterations on its way to a step function.
        return [*restarts, Restart(Origin.BEST_RESULT, 0.0 * mask, mask & False, is_unlimited=True)]


def _compute_directions(parameters: ParameterIndex, mask: Array) -> Array:
    """Opposite pairs of coefficients in `mask`, whose predictors have mean 0 and variance 1."""
    _, basis, summary = parameters.context
    is_slope = mask & (np.cumsum(mask) > basis.blocks[-1].has_intercept)
    vectors: Array = np.random.default_rng(0).normal(size=(len(_STEEPNESS), len(mask)))
    # The first two slopes get evenly spaced angles.
    angles, leading = np.pi * np.arange(len(vectors)) / len(vectors), np.flatnonzero(is_slope)[:2]
    vectors[:, leading] = (
        1.5 * np.stack([np.cos(angles + 0.1), np.sin(angles + 0.1)], 1)[:, : len(leading)]
    )
    vectors = jnp.where(is_slope & basis.is_kept, vectors, 0.0)
    norms = jnp.sqrt(jnp.square(vectors).sum(1, keepdims=True) / summary.row_count)
    directions = (vectors / jnp.maximum(norms, 1e-100)) @ parameters.factor.T
    return jnp.stack([directions, -directions], 1).reshape(-1, len(mask))


def _sum_projection_powers(obs: MaskedObservations, directions: Array) -> Array:
    design = obs.design.blocks[-1]
    projections = directions[:, obs.design.size - design.size :] @ design.to_matrix().T
    return jnp.maximum(projections, 0.0) ** _SOFT_MAXIMUM_POWER @ obs.mask(1.0 * (obs.y > 0))
