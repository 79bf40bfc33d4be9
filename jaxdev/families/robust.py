"""The Huber family, and the base of the robust location-scale families."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr, ndtri

from jaxdev.arrays import Array, get_namespace
from jaxdev.engine import termination
from jaxdev.engine.strategy import FitStrategy, SearchResult
from jaxdev.likelihood.constraints import Constraint, positive
from jaxdev.likelihood.family import (
    AuxValues,
    Family,
    Tails,
    compute_log_parameter,
    validate_fixed_parameter,
)
from jaxdev.likelihood.links import BaseLink
from jaxdev.likelihood.objective import compute_loss, split_point
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics import log_tails, streams, tails
from jaxdev.numerics.special import log, reciprocal, use_scalar_functions
from jaxdev.solvers import newton

# A scale below this fraction of a typical response is rounding error.
_MIN_RELATIVE_SCALE = 1e-13
# A residual is 0 below this multiple of a collapsed scale.
_ZERO_RESIDUAL_MULTIPLE = 100.0


def compute_symmetric_tails(z: Array, tail: Array) -> Tails:
    """Both tails at `z`, given the probability of exceeding its absolute value."""
    xp = get_namespace(z, tail)
    return xp.where(z < 0, tail, 1 - tail), xp.where(z < 0, 1 - tail, tail)


def _apply_random_sign(key: Array, magnitude: Array) -> Array:
    return jnp.where(streams.uniform(key, 1) < 0.5, -magnitude, magnitude)


class LocationScale(Family):
    """A density exp(-loss(z)) / scale times a constant, where z = (y - mean) / scale."""

    default_link = "identity"

    def compute_loss(self, z: Array, aux: AuxValues) -> Array:
        """The negative log-density of a standardised residual, less its value at 0."""
        raise NotImplementedError

    def compute_log_normalizer(self, aux: AuxValues) -> Array:
        """The log-density at z = 0."""
        raise NotImplementedError

    def compute_irls_weight(self, z: Array, aux: AuxValues) -> Array:
        """loss'(z) / z: the IRLS weights, whose least-squares problem majorises the loss."""
        raise NotImplementedError

    def log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        with use_scalar_functions():
            constant = self.compute_log_normalizer(aux) - compute_log_parameter(aux, "scale")
        return constant - self.deviance(y, eta, aux) / 2

    def deviance(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return 2 * self.compute_loss((y - self.link.mean(eta)) * reciprocal(aux["scale"]), aux)

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        """The squared scale, since the variance itself need not exist."""
        return jnp.ones_like(eta) * aux["scale"] ** 2

    def compute_information(self, eta: Array, aux: AuxValues) -> Array:
        """The curvature at a residual of 0, which is proportional to the expected one."""
        return self._compute_irls_curvature(0.0, eta, aux)

    def _compute_irls_curvature(self, z: Array, eta: Array, aux: AuxValues) -> Array:
        z_derivative = self.link.mean_derivative(eta) * reciprocal(aux["scale"])
        return self.compute_irls_weight(z, aux) * jnp.square(z_derivative)

    def modify_curvature(
        self, y: Array, eta: Array, aux: AuxValues, observed: Array, use_modified_hessian: Array
    ) -> Array:
        z = (y - self.link.mean(eta)) * reciprocal(aux["scale"])
        irls_curvature = self._compute_irls_curvature(z, eta, aux)
        positive_curvature = self.compute_positive_curvature(observed, irls_curvature)
        # Where every row of a group is in a linear tail, the observed curvature is 0.
        return jnp.where(use_modified_hessian, positive_curvature, observed + 1e-9 * irls_curvature)

    def compute_positive_curvature(self, observed: Array, irls_curvature: Array) -> Array:
        """A positive curvature, for where the Hessian is indefinite."""
        return irls_curvature

    def compute_aux_statistics(self, y: Array, eta: Array) -> tuple[Array, ...]:
        return abs(y - self.link.mean(eta)), log(jnp.where(y == 0, 1.0, abs(y))), 1.0 * (y != 0)

    def _compute_min_scale(self, *means: Array) -> Array:
        # A geometric mean, which is robust to one outlier.
        return _MIN_RELATIVE_SCALE * jnp.exp(means[1] / jnp.maximum(means[2], 1e-300))

    def initialize_aux(self, *means: Array) -> AuxValues:
        scale = jnp.maximum(means[0], self._compute_min_scale(*means) / 2)
        return super().initialize_aux() | {"scale": scale}

    def get_aux_limits(self, *means: Array) -> dict[str, tuple[Array, Array]]:
        return {"scale": (jnp.log(self._compute_min_scale(*means)), jnp.inf)}


class LocationScaleStrategy(FitStrategy[Any]):
    """Verifies that the scale is well above the rounding error of the means."""

    @staticmethod
    def sum_rounding_ratio(
        obs: MaskedObservations, eta: Array, aux: AuxValues, family: Any, error: Array, count: Array
    ) -> Array:
        sensitivity = abs(family.link.mean_derivative(eta)) / aux["scale"]
        return error * obs.mask(sensitivity).sum() / (termination.MAX_SCALE_ERROR * count)

    def verify_outcome(self, state: newton.State, settings: newton.Settings) -> newton.State:
        return self.verify_precision(state)


class Huber(LocationScale):
    """A Gaussian centre with Laplace tails from `k` scales out. `scale` is estimated."""

    name = "huber"
    leaf_names = ("k",)
    k: Array

    def __init__(self, k: Array = 1.345, link: str | BaseLink | None = None) -> None:
        if k is None:
            raise ValueError("Huber's `k` is not estimated. Compare a batch of values by AIC.")
        super().__init__(link)
        self._set_fields(k=validate_fixed_parameter(k, "k"))

    @property
    def auxiliary_parameters(self) -> dict[str, Constraint]:
        return {"scale": positive(1.0)}

    @property
    def reported_parameters(self) -> AuxValues:
        return {}

    def compute_loss(self, z: Array, aux: AuxValues) -> Array:
        return jnp.where(abs(z) <= self.k, z * z / 2, self.k * (abs(z) - self.k / 2))

    def compute_log_normalizer(self, aux: AuxValues) -> Array:
        center = math.sqrt(2 * math.pi) * jax.lax.erf(self.k / math.sqrt(2))
        return -log(center + 2 * jnp.exp(-(self.k**2) / 2) / self.k)

    def compute_irls_weight(self, z: Array, aux: AuxValues) -> Array:
        return self.k / jnp.maximum(abs(z), self.k)

    def get_fit_strategy(self) -> Any:
        return HuberStrategy

    def compute_positive_curvature(self, observed: Array, irls_curvature: Array) -> Array:
        # IRLS alone converges slowly along an edge where the scores of the tails almost cancel.
        return abs(observed) + 1e-3 * irls_curvature

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        # Invert the area under exp(-loss) beyond the draw, which is `tail` at k.
        k, tail = self.k, jnp.exp(-(self.k**2) / 2) / self.k
        area = streams.uniform(key) * jnp.exp(-self.compute_log_normalizer(aux)) / 2
        center = -ndtri(ndtr(-k) + jnp.maximum(area - tail, 0.0) / math.sqrt(2 * math.pi))
        magnitude = jnp.where(area < tail, k - log(area / tail) / k, center)
        z = _apply_random_sign(key, magnitude)
        return self.link.mean(eta) + aux["scale"] / jnp.sqrt(weight) * z

    def cdf(self, y: Array, mean: Array, weight: Array, dispersion: Array, aux: AuxValues) -> Tails:
        xp = get_namespace(y)
        k, z = aux["k"], (y - mean) / aux["scale"]

        def compute_tail_area(bound: Array) -> Array:
            center = tails.normal_cdf(-xp.minimum(bound, k)) - tails.normal_cdf(-k)
            return math.sqrt(2 * math.pi) * center + xp.exp(k * (k / 2 - xp.maximum(bound, k))) / k

        return compute_symmetric_tails(z, compute_tail_area(abs(z)) / (2 * compute_tail_area(0.0)))

    def log_tails(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Tails:
        k, z = self.k, (y - self.link.mean(eta)) / aux["scale"]
        size = jnp.where(z < 0, -z, z)
        center = ndtr(-jnp.where(size <= k, size, k)) - ndtr(-k)
        central = log(math.sqrt(2 * math.pi) * center + jnp.exp(-k * k / 2) / k)
        log_area = jnp.where(size <= k, central, k * (k / 2 - size) - jnp.log(k))
        return log_tails.reflect_tail(z >= 0, log_area + self.compute_log_normalizer(aux))


class HuberStrategy(LocationScaleStrategy):
    """The curvature is discontinuous, so every step needs a new Hessian and a line search."""

    allows_stale_hessian = False

    def solve(self, state: newton.State, settings: newton.Settings) -> SearchResult:
        state = self.solve_local(state, settings)
        value = self.rows.sum(compute_loss, state.point, self.family)
        return SearchResult(self.rows.call(newton.revert_ascent_step, state, value))

    def verify_outcome(self, state: newton.State, settings: newton.Settings) -> newton.State:
        # Rows of large weight can drive the scale to 0 although a light row has a residual.
        arguments = _count_nonzero_residuals, self.family, settings.lower_limit
        state = termination.reject_divergence_if_any(self.rows, state, *arguments)
        return self.verify_precision(state)


def _count_nonzero_residuals(
    obs: MaskedObservations, point: Array, family: Family, lower_limit: Array
) -> Array:
    """How many rows are not fitted exactly, if the log scale is below its `lower_limit`."""
    residual = obs.y - family.link.mean(split_point(obs, point)[0])
    tolerance = _ZERO_RESIDUAL_MULTIPLE * (jnp.exp(lower_limit[-1]) + 1e-13 * abs(obs.y))
    return obs.mask((abs(residual) > tolerance) & (point[-1] < lower_limit[-1])).sum()
