"""A family as a distribution: its density, moments, distribution function and sampler."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.likelihood.parameters import AuxValues, Parameterization
from jaxdev.likelihood.saturated import compute_max_log_prob
from jaxdev.numerics.autodiff import attach_implicit_derivative, compute_derivatives
from jaxdev.numerics.inversion import find_first_float

#: P(Y <= y) and P(Y > y), each with full relative accuracy, or their logarithms.
Tails = tuple[Array, Array]
# Rounding must not move a discrete quantile whose distribution function equals its level.
_DISCRETE_LOG_TOLERANCE = 1e-13
# Beyond this, successive integers are not distinct floats.
_MAX_COUNT = 2.0**53


def _divide_by_row_weight(values: Array, aux: AuxValues) -> Array:
    """The engine multiplies by `trials` and `weights`, which a density that reads them includes."""
    for name in ("trials", "weights"):
        values = values / aux[name] if name in aux else values
    return values


class Distribution(Parameterization):
    """The second layer of `Family`. Only `log_prob` is required."""

    #: The open interval of possible means.
    mean_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    #: Whether a response may lie on an end of `mean_range`, as a count of zero does.
    has_boundary_responses: ClassVar[bool] = False
    #: What `is_valid_response` demands, for error messages.
    support_description: ClassVar[str] = "finite"
    #: Whether every response is 0 or 1.
    is_binary: ClassVar[bool] = False
    #: Whether the responses lie on a lattice, whose step `get_preceding_response` gives.
    is_discrete: ClassVar[bool] = False
    #: Whether the responses are class codes, so that predictions have a class axis.
    is_categorical: ClassVar[bool] = False
    #: Whether the user wrote `mean`, which may then read the family's columns.
    has_custom_mean: ClassVar[bool] = False
    has_likelihood: ClassVar[bool] = True
    #: Whether the default `deviance` first tests if each row is likeliest at mean = y.
    may_peak_at_response: ClassVar[bool] = False

    # Density

    def log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        """The log-density of the row, with all constants. NaN or -inf outside the domain."""
        raise NotImplementedError

    def is_valid_response(self, y: Array) -> Array:
        """Whether a finite response is possible. It must work on NumPy arrays too."""
        low, high = self.mean_range
        return (y >= low) & (y <= high) if self.has_boundary_responses else (y > low) & (y < high)

    def unnormalized_log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        """What the solver maximises: `log_prob` per unit of weight, less any terms in `y` alone."""
        return _divide_by_row_weight(self.log_prob(y, eta, aux), aux)

    def weighted_log_prob(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        """The complete log-likelihood of one observation with this prior `weight`."""
        log_prob = self.log_prob(y, eta, aux)
        return log_prob if "weights" in aux else weight * log_prob

    @property
    def has_deviance(self) -> bool:
        """Whether a saturated model exists. With a predictor for a scale, none does."""
        return len(self.predictors) == 1 or self.is_categorical

    def deviance(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        """Twice the gap to the row's greatest log-likelihood, at unit weight and dispersion.

        Unless `has_deviance`, the gap is to 0, and may be negative.
        """
        has_maximum = self.has_deviance and not self.is_categorical
        maximum = compute_max_log_prob(self, y, eta, aux) if has_maximum else 0.0
        return 2 * _divide_by_row_weight(maximum - self.log_prob(y, eta, aux), aux)

    def saturated_log_prob(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        """The row's greatest log-likelihood at `aux["dispersion"]`, if `log_prob` is not direct."""
        raise NotImplementedError

    # Moments and information

    def mean(self, eta: Array, aux: AuxValues) -> Array:
        """The expected response, which by default the first predictor determines."""
        return self.link.mean(self.get_first_predictor(eta))

    def predict_response(self, eta: Array, aux: AuxValues) -> Array:
        """What `predict` and `fitted` give."""
        return self.mean(eta, aux)

    def mean_derivative(self, eta: Array, aux: AuxValues) -> Array:
        """The derivative of `mean` in `eta`."""
        return jax.jvp(lambda at: self.mean(at, aux), (eta,), (jnp.ones_like(eta),))[1]

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        """The variance at unit weight and dispersion, for Pearson's residuals.

        The default is exact in an exponential family, and otherwise has the right units.
        """
        return jnp.square(self.mean_derivative(eta, aux)) / self.compute_information(eta, aux)

    def compute_information(self, eta: Array, aux: AuxValues) -> Array:
        """The expected curvature in the first predictor: that at y = mean, for a linear score."""
        mean = self.mean(eta, aux)

        def compute_log_prob(first: Array) -> Array:
            at = first if len(self.predictors) == 1 else eta.at[0].set(first)
            return self.unnormalized_log_prob(mean, at, aux)

        return -compute_derivatives(compute_log_prob, self.get_first_predictor(eta))[2]

    def compute_weighted_information(self, eta: Array, weight: Array, aux: AuxValues) -> Array:
        """`compute_information` for a row whose dispersion is divided by `weight`."""
        return weight * self.compute_information(eta, aux)

    @property
    def has_working_weights(self) -> bool:
        """Whether `compute_information` is the information in a single predictor."""
        return len(self.predictors) == 1 and not self.is_categorical

    # Optional capabilities

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        """One draw per row, in the form that the model's `y` has. `key` is from `streams`."""
        raise NotImplementedError

    @property
    def can_sample(self) -> bool:
        """Whether `sample` is defined."""
        return type(self).sample is not Distribution.sample

    def cdf(self, y: Array, mean: Array, weight: Array, dispersion: Array, aux: AuxValues) -> Tails:
        """Both tail probabilities. The arguments are all NumPy arrays, or all tracers."""
        raise NotImplementedError

    @property
    def has_eager_cdf(self) -> bool:
        """Whether `cdf` is defined. A quasi family inherits one that does not apply to it."""
        return self.has_likelihood and type(self).cdf is not Distribution.cdf

    def log_tails(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Tails:
        """log P(Y <= y) and log P(Y > y). The default underflows, and may have no derivatives."""
        arguments = y, self.predict_response(eta, aux), weight, dispersion, aux
        lower, upper = jax.jit(self.cdf)(*arguments)
        return jnp.log(lower), jnp.log(upper)

    @property
    def has_log_tails(self) -> bool:
        """Whether `log_tails` has two derivatives and does not underflow, as censoring needs."""
        return type(self).log_tails is not Distribution.log_tails

    def censored_log_prob(self, y: Array, eta: Array, censored: Array, aux: AuxValues) -> Array:
        """`log_prob` where `censored` is 0; the upper tail where it is 1, and else the lower."""
        lower, upper = self.log_tails(y, eta, aux.get("weights", 1.0), 1.0, aux)
        tail = jnp.where(censored > 0, upper, lower)
        return jnp.where(censored == 0, self.log_prob(y, eta, aux), tail)

    @property
    def has_cdf(self) -> bool:
        """Whether `log_tails` and `quantile` are defined."""
        return self.has_eager_cdf or self.has_log_tails

    def get_preceding_response(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        """A response whose `cdf` is P(Y < y): the next lower one, if responses are discrete."""
        return y

    def quantile(
        self, q: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        """The least response whose distribution function is at least `q`."""
        is_upper = q > 0.5
        log_level = jnp.where(is_upper, jnp.log1p(-q), jnp.log(q))

        def compute_excess(y: Array, *arguments: Array) -> Array:
            """An increasing function of `y`, which is 0 at the quantile."""
            lower, upper = self.log_tails(y, *arguments)
            return jnp.where(is_upper, log_level - upper, lower - log_level)

        arguments = eta, weight, dispersion, aux
        constants, (low, high) = jax.lax.stop_gradient(arguments), self.mean_range
        zeros = jax.lax.stop_gradient(0 * (q + weight + dispersion + self.get_first_predictor(eta)))

        center = jax.lax.stop_gradient(self.link.mean(self.get_first_predictor(eta)))

        def is_reached(y: Array, tolerance: float = 0.0) -> Array:
            excess = jax.lax.stop_gradient(compute_excess(y, *constants))
            # The tails may be NaN outside the support.
            return jnp.where(jnp.isnan(excess), y > center, excess >= -tolerance)

        if self.is_discrete:
            step = zeros - self.get_preceding_response(zeros, constants[1], constants[3])
            index = find_first_float(
                lambda k: is_reached(jnp.floor(k) * step, _DISCRETE_LOG_TOLERANCE),
                zeros,
                zeros + _MAX_COUNT,
            )
            return jnp.floor(index) * step
        y = find_first_float(is_reached, zeros + low, zeros + high)
        _, slope = jax.jvp(lambda at: compute_excess(at, *constants), (y,), (jnp.ones_like(y),))
        # A quantile in an atom, such as that of exact zeros, is constant.
        slope = jax.lax.stop_gradient(jnp.where((y > low) & (slope > 0), slope, jnp.inf))
        excess = compute_excess(y, *arguments)
        excess = jnp.where(jnp.isfinite(excess), excess, 0.0)
        return attach_implicit_derivative(y, excess, lambda residual: residual / slope)
