"""Quantile regression, as the asymmetric Laplace likelihood. The Laplace family is its median."""

from typing import Any

import jax.numpy as jnp

from jaxdev.arrays import Array, divide_safely, get_namespace
from jaxdev.engine.strategy import FitStrategy
from jaxdev.likelihood.family import (
    AuxValues,
    ExponentialDispersionFamily,
    Tails,
    validate_fixed_parameter,
)
from jaxdev.likelihood.links import BaseLink
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics import streams
from jaxdev.numerics.special import log
from jaxdev.solvers import newton
from jaxdev.solvers.interior_point import minimize_absolute_residuals

# A residual is 0 below this fraction of its terms.
_ZERO_RESIDUAL_FRACTION = 1e-10
# A quarter of the 5% critical value, from the second-order expansion of a sample quantile.
_CUSP_FACTOR = 0.49


class AsymmetricLaplace(ExponentialDispersionFamily):
    """The density 2 q (1 - q) exp(-(|r| + (2 q - 1) r) / scale) / scale of r = y - eta."""

    default_link = "identity"
    dispersion_name = "scale"
    is_smooth = False
    has_costly_rows = True
    q: Array

    @property
    def tilt(self) -> Array:
        """The slope that the loss adds to |r|."""
        return 2 * self.q - 1

    def deviance(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return 2 * (abs(y - eta) + self.tilt * (y - eta))

    def saturated_log_prob(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        return log(weight) - log(aux["dispersion"] / (2 * self.q * (1 - self.q)))

    def compute_information(self, eta: Array, aux: AuxValues) -> Array:
        return jnp.full_like(eta, 4 * self.q * (1 - self.q))

    def compute_weighted_information(self, eta: Array, weight: Array, aux: AuxValues) -> Array:
        return jnp.square(weight) * self.compute_information(eta, aux)

    def get_fit_strategy(self) -> Any:
        return LinearProgramStrategy

    def get_error_scale(self, dispersion: Array) -> Array:
        return dispersion

    def initialize_dispersion(self, mean_deviance: Array) -> Array:
        return mean_deviance / 2

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        rate = jnp.where(streams.uniform(key, 1) < 1 - self.q, -2 * self.q, 2 * (1 - self.q))
        return eta + log(streams.uniform(key)) / rate * dispersion / weight

    def cdf(self, y: Array, mean: Array, weight: Array, dispersion: Array, aux: AuxValues) -> Tails:
        xp, z = get_namespace(y), (y - mean) * weight / dispersion
        q: Array = aux.get("q", self.q)
        tail = xp.where(z < 0, q, 1 - q) * xp.exp(-abs(z) - (2 * q - 1) * z)
        return xp.where(z < 0, tail, 1 - tail), xp.where(z < 0, 1 - tail, tail)

    def quantile(
        self, q: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        lower, upper = log(q / self.q) / (1 - self.q), -log((1 - q) / (1 - self.q)) / self.q
        return eta + jnp.where(q < self.q, lower, upper) * dispersion / (2 * weight)


class Laplace(AsymmetricLaplace):
    """Least absolute deviations. `fit.aux["scale"]` is the mean absolute residual.

    Where several fits are equally good, the estimate lies between them, as a median does.
    """

    name = "laplace"
    q = 0.5

    def __init__(self, link: str | BaseLink | None = None) -> None:
        super().__init__(link)
        if self.link.name != "identity":
            raise ValueError(
                "The Laplace family takes only the identity link. Transform the response "
                "instead: the median commutes with any increasing function."
            )


class Quantile(AsymmetricLaplace):
    """Regression for the quantile `q`, which `predict` gives. An array `q` is a batch axis.

    >>> import jaxdev as jd
    >>> jd.glm("y ~ 1", {"y": [1.0, 2.0, 4.0, 8.0, 16.0]}, jd.Quantile([0.3, 0.9])).coef.round(6)
    array([[ 2.],
           [16.]])
    """

    name = "quantile"
    leaf_names = ("q",)

    def __init__(self, q: Array = 0.5) -> None:
        if q is None:
            raise ValueError("`q` is not estimated: it must be between 0 and 1, exclusive.")
        super().__init__()
        self._set_fields(q=validate_fixed_parameter(q, "q", 0.0, 1.0))

    @property
    def reported_parameters(self) -> AuxValues:
        return {}

    def compute_wald_inflation(self, nobs: Array, rank: Array) -> Array:
        # The density has a cusp, so the estimate's spread exceeds its limit by O(1 / sqrt(nobs)).
        ratio = divide_safely(1.0 * rank, nobs * self.q * (1 - self.q))
        return (1 + _CUSP_FACTOR * ratio**0.5) ** 2


class LinearProgramStrategy(FitStrategy[AsymmetricLaplace]):
    """Solves the linear programme of the tilted absolute deviations."""

    needs_all_rows = True

    def solve_local(self, state: newton.State, settings: newton.Settings) -> newton.State:
        return self.rows.sum(_solve_linear_program, state, settings, self.family)

    @staticmethod
    def compute_equations(obs: MaskedObservations, point: Array, family: Any) -> tuple[Array, ...]:
        """The rows that are fitted exactly stay so. `obs.offset` is the fitted predictor."""
        residual, magnitude = obs.y - obs.offset, abs(obs.y) + abs(obs.offset)
        log_sum = obs.mask(jnp.log(magnitude + abs(residual) + 1e-30)).sum()
        typical = jnp.exp(log_sum / obs.is_present.sum())
        is_exact = abs(residual) <= _ZERO_RESIDUAL_FRACTION * (magnitude + typical)
        weights = obs.mask(1.0 * (is_exact & (obs.frequency > 0)))
        return -obs.design.rmatvec(weights * residual), obs.design.compute_gram(weights)


def _solve_linear_program(
    obs: MaskedObservations,
    state: newton.State,
    settings: newton.Settings,
    family: AsymmetricLaplace,
) -> newton.State:
    problem = obs.design, obs.mask(obs.y - obs.offset), obs.weigh(1.0)
    return minimize_absolute_residuals(*problem, state, settings, family.tilt)
