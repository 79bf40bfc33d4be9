"""Accelerated failure time families: log(y) = eta + scale * error, as in R's `survreg`."""

import math
from typing import ClassVar

import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.likelihood.constraints import Constraint, positive
from jaxdev.likelihood.family import (
    AuxValues,
    Family,
    Tails,
    compute_log_parameter,
    validate_fixed_parameter,
)
from jaxdev.likelihood.links import LINKS, BaseLink
from jaxdev.numerics import streams
from jaxdev.numerics.special import LOG_2PI, log, log_abs_gamma, reciprocal

# A smaller scale is the rounding error of log(y).
_MIN_SCALE = 1e-14


class LogLocationScale(Family):
    """Positive times. `predict` gives exp(eta), and `scale` is estimated unless it is given."""

    default_link = "log"
    leaf_names = ("scale",)
    mean_range = (0.0, math.inf)
    support_description = "a positive time"
    has_general_limits = True
    #: The link whose inverse is the error's distribution function.
    error_link: ClassVar[BaseLink]
    #: The error's variance, and its Fisher information for a shift.
    error_variance: ClassVar[float]
    error_information: ClassVar[float]
    scale: Array

    def __init__(self, scale: Array = None) -> None:
        super().__init__()
        self._set_fields(scale=validate_fixed_parameter(scale, "scale"))

    def compute_error_log_prob(self, z: Array) -> Array:
        """The error's log-density, which is greatest at 0."""
        raise NotImplementedError

    def compute_log_moment(self, power: Array) -> Array:
        """log E[exp(power * error)]; infinite where that moment does not exist."""
        raise NotImplementedError

    @property
    def auxiliary_parameters(self) -> dict[str, Constraint]:
        return {"scale": positive(1.0)} if self.scale is None else {}

    def _standardize(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return (log(y) - eta) * reciprocal(jnp.asarray(aux["scale"], float))

    def log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        log_jacobian = compute_log_parameter(aux, "scale") + log(y)
        return self.compute_error_log_prob(self._standardize(y, eta, aux)) - log_jacobian

    def deviance(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        log_prob = self.compute_error_log_prob(self._standardize(y, eta, aux))
        return 2 * (self.compute_error_log_prob(jnp.zeros(())) - log_prob)

    def predict_response(self, eta: Array, aux: AuxValues) -> Array:
        return jnp.exp(eta)

    def mean(self, eta: Array, aux: AuxValues) -> Array:
        return jnp.exp(eta + self.compute_log_moment(jnp.asarray(aux["scale"])))

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        first, second = (self.compute_log_moment(k * jnp.asarray(aux["scale"])) for k in (1, 2))
        variance = jnp.exp(2 * (eta + first)) * jnp.expm1(second - 2 * first)
        return jnp.where(second == jnp.inf, jnp.inf, variance)

    def compute_information(self, eta: Array, aux: AuxValues) -> Array:
        return jnp.full_like(eta, self.error_information) / aux["scale"] ** 2

    def compute_aux_statistics(self, y: Array, eta: Array) -> tuple[Array, ...]:
        return (jnp.square(log(y) - eta),)

    def initialize_aux(self, *means: Array) -> AuxValues:
        return {"scale": jnp.maximum(jnp.sqrt(means[0] / self.error_variance), _MIN_SCALE / 2)}

    def get_aux_limits(self, *means: Array) -> dict[str, tuple[Array, Array]]:
        return {"scale": (math.log(_MIN_SCALE), math.inf)}

    def log_tails(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Tails:
        lower, upper = self.error_link.log_probabilities(self._standardize(y, eta, aux))
        return jnp.where(y <= 0, -jnp.inf, lower), jnp.where(y <= 0, 0.0, upper)

    def quantile(
        self, q: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        return jnp.exp(eta + aux["scale"] * self.error_link.compute_predictor(jnp.asarray(q)))

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        # A weight counts observations, so it leaves the distribution of one unchanged.
        draw = self.quantile(streams.uniform(key), eta, weight, dispersion, aux)
        return jnp.clip(draw, 1e-300, 1e300)

    def __repr__(self) -> str:
        return super().__repr__().replace(", link='log'", "")


class Weibull(LogLocationScale):
    """A minimum extreme value error. The shape is 1 / `scale`, so `scale=1` is the exponential."""

    name = "weibull"
    error_link = LINKS["cloglog"]
    error_variance, error_information = math.pi**2 / 6, 1.0

    def compute_error_log_prob(self, z: Array) -> Array:
        return z + self.error_link.log_probabilities(z)[1]

    def compute_log_moment(self, power: Array) -> Array:
        return log_abs_gamma(1 + power)


class LogNormal(LogLocationScale):
    """A standard normal error, so that exp(eta) is the median."""

    name = "lognormal"
    error_link = LINKS["probit"]
    error_variance, error_information = 1.0, 1.0

    def compute_error_log_prob(self, z: Array) -> Array:
        return -(z * z + LOG_2PI) / 2

    def compute_log_moment(self, power: Array) -> Array:
        return power * power / 2


class LogLogistic(LogLocationScale):
    """A standard logistic error, so that exp(eta) is the median."""

    name = "loglogistic"
    error_link = LINKS["logit"]
    error_variance, error_information = math.pi**2 / 3, 1 / 3

    def compute_error_log_prob(self, z: Array) -> Array:
        return sum(self.error_link.log_probabilities(z))

    def compute_log_moment(self, power: Array) -> Array:
        return jnp.where(power < 1, -log(jnp.sinc(jnp.where(power < 1, power, 0.5))), jnp.inf)
