"""The Gaussian, gamma, inverse Gaussian and beta families."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxdev.arrays import Array, get_namespace
from jaxdev.engine import barrier, termination
from jaxdev.engine.problem import FitContext
from jaxdev.engine.strategy import FitStrategy
from jaxdev.likelihood.constraints import Constraint, positive
from jaxdev.likelihood.family import (
    AUXILIARY_COORDINATE_RANGE,
    AuxValues,
    ExponentialDispersionFamily,
    Family,
    Tails,
    validate_fixed_parameter,
)
from jaxdev.likelihood.links import LINKS, BaseLink
from jaxdev.likelihood.objective import split_point
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics import log_tails, samplers, streams, tails
from jaxdev.numerics.special import (
    LOG_2PI,
    count_divergence,
    log,
    log_near_one,
    log_poisson_peak,
    use_scalar_functions,
)
from jaxdev.solvers import newton

# A smaller mean matters only through its logarithm, and its square would underflow in derivatives.
_MIN_LOG_MEAN = -230.0
# On the scale of the predictor.
_EXACT_FIT_TOLERANCE = 1e-3
# Stands for the responses up to 0 in a distribution function.
_MIN_POSITIVE_RESPONSE = 1e-200


class Gaussian(ExponentialDispersionFamily):
    """Normal noise. `fit.aux["scale"]` is the maximum-likelihood sigma."""

    name = "gaussian"
    default_link = canonical_link = "identity"
    has_dispersion = True
    dispersion_name = "scale"
    dispersion_exponent = 2

    @property
    def is_least_squares(self) -> bool:
        # A subclass may have another deviance.
        return type(self) is Gaussian and self.link.name == "identity"

    def deviance(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return jnp.square(y - self.link.mean(eta))

    def saturated_log_prob(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        return -0.5 * (LOG_2PI + log(aux["dispersion"]) - log(weight))

    def get_fit_strategy(self) -> Any:
        return LogGaussianStrategy if self.link.name == "log" else None

    @property
    def finds_global_maximum(self) -> bool:
        return self.has_canonical_link

    def convert_dispersion(self, dispersion: Array) -> Array:
        return jnp.sqrt(dispersion)

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        return self.link.mean(eta) + jnp.sqrt(dispersion / weight) * samplers.normal(key)

    def cdf(self, y: Array, mean: Array, weight: Array, dispersion: Array, aux: AuxValues) -> Tails:
        xp = get_namespace(y)
        z = (y - mean) * xp.sqrt(weight / dispersion)
        return tails.normal_cdf(z), tails.normal_cdf(-z)

    def log_tails(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Tails:
        z = (y - self.link.mean(eta)) * jnp.sqrt(weight / dispersion)
        return LINKS["probit"].log_probabilities(z)

    def quantile(
        self, q: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        return self.link.mean(eta) + jnp.sqrt(dispersion / weight) * jax.scipy.special.ndtri(q)


class LogGaussianStrategy(FitStrategy[Gaussian]):
    """Under the log link, a mean can tend to 0 only if some response is not positive."""

    def verify_outcome(self, state: newton.State, settings: newton.Settings) -> newton.State:
        is_all_positive = self.rows.sum(_count_nonpositive) == 0
        return self.rows.call(termination.reject_divergence, state, is_all_positive)


def _count_nonpositive(obs: MaskedObservations) -> Array:
    return obs.mask(obs.y <= 0).sum()


class PositiveFamily(ExponentialDispersionFamily):
    """A family of positive responses with a dispersion."""

    default_link = "log"
    mean_range = (0.0, math.inf)
    support_description = "positive"
    has_dispersion = True

    def get_fit_strategy(self) -> Any:
        return PositiveStrategy

    def confirm_divergence(self, coefficient_variance: Array) -> Array:
        # Positive responses always have a finite maximum.
        return False

    def initialize_mean(self, y: Array, weight: Array, average: Array) -> Array:
        # Under other links a tiny response would take all of the first step's weight.
        return y if self.link.name == "log" else jnp.maximum(y, average / 100)


class Gamma(PositiveFamily):
    """Variance proportional to mean^2. `fit.aux["shape"]` is the exact maximum-likelihood shape."""

    name = "gamma"
    canonical_link = "inverse"
    concave_links = ("log",)
    dispersion_name = "shape"
    dispersion_exponent = -1
    has_closed_form_dispersion = False

    def unnormalized_log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        log_mean = self.link.log_mean(eta)
        return -y * jnp.exp(-log_mean) - log_mean

    def deviance(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        log_mean = self.link.log_mean(eta)
        return 2 * count_divergence(1.0, y * jnp.exp(-log_mean), log(y) - log_mean)

    def saturated_log_prob(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        shape = weight / aux["dispersion"]
        return log_poisson_peak(shape) + log(shape) - log(y)

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        return self.link.mean(eta) ** 2

    def initialize_dispersion(self, mean_deviance: Array) -> Array:
        # The root of D / n = dispersion + dispersion^2 / 6, from Stirling's series.
        return 2 * mean_deviance / (1 + jnp.sqrt(1 + 2 * mean_deviance / 3))

    def convert_dispersion(self, dispersion: Array) -> Array:
        return 1 / dispersion

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        # A small shape can give a draw that underflows, and 0 is not a gamma response.
        draw = self.link.mean(eta) * samplers.unit_gamma(key, weight / dispersion)
        return jnp.maximum(draw, 1e-300)

    def cdf(self, y: Array, mean: Array, weight: Array, dispersion: Array, aux: AuxValues) -> Tails:
        shape = weight / dispersion
        return tails.compute_gamma_tails(shape, shape * y / mean)

    def log_tails(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Tails:
        shape = weight / dispersion
        x = shape * jnp.maximum(y, 0.0) * jnp.exp(-self.link.log_mean(eta))
        return log_tails.compute_gamma_log_tails(shape, x)


class InverseGaussian(PositiveFamily):
    """Variance proportional to mean^3. `fit.aux["dispersion"]` is the maximum-likelihood one."""

    name = "inverse_gaussian"
    canonical_link = "inverse_squared"
    dispersion_name = "dispersion"

    @property
    def finds_global_maximum(self) -> bool:
        return self.has_canonical_link

    def deviance(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return jnp.square(y * jnp.exp(-self.link.log_mean(eta)) - 1) / y

    def saturated_log_prob(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        return -0.5 * (LOG_2PI + log(aux["dispersion"]) - log(weight) + 3 * log(y))

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        return self.link.mean(eta) ** 3

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        return samplers.inverse_gaussian(key, self.link.mean(eta), dispersion / weight)

    def cdf(self, y: Array, mean: Array, weight: Array, dispersion: Array, aux: AuxValues) -> Tails:
        xp = get_namespace(y)
        factor = xp.sqrt(weight / (dispersion * y))
        z, reflected_z = factor * (y / mean - 1), factor * (y / mean + 1)
        reflection = xp.exp(-z * z / 2) * tails.compute_erfcx(reflected_z / math.sqrt(2)) / 2
        return tails.normal_cdf(z) + reflection, tails.normal_cdf(-z) - reflection

    def log_tails(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Tails:
        y = jnp.maximum(y, _MIN_POSITIVE_RESPONSE)
        factor, ratio = jnp.sqrt(weight / (dispersion * y)), y * jnp.exp(-self.link.log_mean(eta))
        return log_tails.compute_inverse_gaussian_log_tails(
            factor * (ratio - 1), factor * (ratio + 1)
        )


class PositiveStrategy(FitStrategy[PositiveFamily]):
    """Verifies that rounding does not dominate any predictor's distance from the boundary."""

    @staticmethod
    def sum_rounding_ratio(
        obs: MaskedObservations, eta: Array, aux: AuxValues, family: Any, error: Array, count: Array
    ) -> Array:
        # A sum of squares exceeds 1 for one tiny distance, but not for many ordinary ones.
        return obs.mask(jnp.square(error / (termination.MAX_GAP_ERROR * eta))).sum()

    def verify_outcome(self, state: newton.State, settings: newton.Settings) -> newton.State:
        return self.verify_precision(state) if barrier.has_natural_barrier(self.family) else state


class Beta(Family):
    """Variance mean (1 - mean) / (1 + precision). `precision` is estimated unless it is given."""

    name = "beta"
    default_link = "logit"
    leaf_names = ("precision",)
    mean_range = (0.0, 1.0)
    support_description = "strictly between 0 and 1"
    has_costly_rows = True
    precision: Array

    def __init__(self, precision: Array = None, link: str | BaseLink | None = None) -> None:
        super().__init__(link)
        self._set_fields(precision=validate_fixed_parameter(precision, "precision"))

    @property
    def auxiliary_parameters(self) -> dict[str, Constraint]:
        return {"precision": positive(1.0)} if self.precision is None else {}

    def log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        # The three log-gammas, with their large terms combined into one divergence.
        precision = aux["precision"]
        y, eta, _ = jnp.broadcast_arrays(y, eta, precision)
        # The terms of y and of 1 - y are stacked, so that they share their compiled code.
        log_means = jnp.stack(self.link.log_probabilities(eta))
        means, responses = jnp.exp(jnp.maximum(log_means, _MIN_LOG_MEAN)), jnp.stack([y, 1 - y])
        log_responses = log_near_one(responses, jnp.stack([y - 1, -y]))
        divergences = precision * count_divergence(means, responses, log_responses)
        terms = log_poisson_peak(precision * means) + log_means - log_responses - divergences
        with use_scalar_functions():
            constant = log(precision) - log_poisson_peak(precision)
        return terms[0] + terms[1] + constant

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        return jnp.exp(sum(self.link.log_probabilities(eta))) / (1 + aux["precision"])

    def compute_information(self, eta: Array, aux: AuxValues) -> Array:
        """That of a quasi-likelihood with this variance, which serves for starts and leverage."""
        return jnp.square(self.link.mean_derivative(eta)) / self.variance(eta, aux)

    def compute_aux_statistics(self, y: Array, eta: Array) -> tuple[Array, ...]:
        mean = self.link.mean(eta)
        return mean * (1 - mean), jnp.square(y - mean), log(y * (1 - y))

    def initialize_aux(self, *means: Array) -> AuxValues:
        return {"precision": jnp.clip(means[0] / means[1] - 1, 0.5, 1e15)}

    def get_aux_limits(self, *means: Array) -> dict[str, tuple[Array, Array]]:
        # Responses near 0 or 1 need a huge precision even if their predictors fit them poorly.
        return {"precision": (-AUXILIARY_COORDINATE_RANGE, AUXILIARY_COORDINATE_RANGE - means[2])}

    def get_fit_strategy(self) -> Any:
        return BetaStrategy

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        # This divides the variance by `weight`. Draws are NaN unless weight * (1 + precision) > 1.
        precision = aux["precision"] + (weight - 1) * (1 + aux["precision"])
        shapes = precision * jnp.exp(jnp.stack(self.link.log_probabilities(eta)))
        keys = jnp.stack([streams.split(key, 0), streams.split(key, 1)])
        first, second = samplers.log_gamma(keys, shapes)
        # A draw may round to 0 or 1, which are not beta responses.
        return jnp.clip(1 / (1 + jnp.exp(second - first)), 1e-300, 1 - 2.0**-53)

    def cdf(self, y: Array, mean: Array, weight: Array, dispersion: Array, aux: AuxValues) -> Tails:
        return tails.compute_beta_tails(aux["precision"] * mean, aux["precision"] * (1 - mean), y)

    def log_tails(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Tails:
        a, b = (aux["precision"] * mean for mean in self.link.probabilities(eta))
        return log_tails.compute_beta_log_tails(a, b, jnp.clip(y, 0.0, 1.0))


class BetaStrategy(FitStrategy[Beta]):
    """The precision diverges only if every row is fitted exactly."""

    def verify_outcome(self, state: newton.State, settings: newton.Settings) -> newton.State:
        rows, context = self.rows, self.context
        return termination.reject_divergence_if_any(rows, state, _count_inexact_rows, context)


def _count_inexact_rows(obs: MaskedObservations, point: Array, context: FitContext) -> Array:
    family, basis, summary = context
    residuals = split_point(obs, point)[0] - family.link.compute_predictor(obs.y)
    has_residual_df = summary.row_count > basis.is_kept.sum()
    return obs.mask(abs(residuals) > _EXACT_FIT_TOLERANCE).sum() * has_residual_df
