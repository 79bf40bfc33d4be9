"""The `Family` protocol: a `Distribution`, and what the engine and inference ask of it."""

import math
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.likelihood.distribution import Distribution, Tails
from jaxdev.likelihood.parameters import (
    AuxValues,
    ColumnSpec,
    PredictorSpec,
    compute_log_complement,
    compute_log_parameter,
    format_parameter,
    validate_fixed_parameter,
)

__all__ = [
    "AUXILIARY_COORDINATE_RANGE", "AuxValues", "ColumnSpec", "ExponentialDispersionFamily",
    "Family", "PredictorSpec", "ResponseMoments", "Tails", "compute_log_complement",
    "compute_log_parameter", "format_parameter", "validate_fixed_parameter",
]  # fmt: skip

# In a logarithmic coordinate this is 14 orders of magnitude, beyond which rounding dominates.
AUXILIARY_COORDINATE_RANGE = 32.0


class ResponseMoments(NamedTuple):
    """Weighted moments of one member's responses."""

    mean: Array
    mean_square: Array


class Family(Distribution):
    """One row's distribution, as a function of its linear predictor `eta`.

    A subclass declares `predictors`, `auxiliary_parameters` and `columns` where it has more than
    a mean, and supplies `log_prob`, `is_valid_response` and a start. Every other member has a
    default or is optional, and autodiff supplies the derivatives. Methods work elementwise; with
    several predictors, `eta` has them on its first axis. A value in `aux` may differ by row.

    The declarations are in `parameters.py`, and the distribution's methods in `distribution.py`.
    """

    #: Whether auxiliary parameters, such as thresholds, take the role of the intercept.
    has_implied_intercept: ClassVar[bool] = False
    #: Whether the column `censored` says which responses are only bounds.
    is_censored: ClassVar[bool] = False
    #: Whether the mean is a probability of success that lies between two asymptotes.
    has_success_curve: ClassVar[bool] = False
    #: Whether `pin_curve` is defined.
    can_pin_curve: ClassVar[bool] = False
    #: Whether the variance equals the mean, so that the deviance's first-order bias is known.
    has_poisson_variance: ClassVar[bool] = False
    #: Whether analyses of deviance hold `aux` at the full model's estimate, as MASS does theta.
    holds_aux_in_submodels: ClassVar[bool] = False
    #: Whether `transform_design` takes the logarithm of the user's predictors.
    has_log_design: ClassVar[bool] = False
    #: Whether the user wrote the density, so that nothing is known of its special cases.
    is_custom: ClassVar[bool] = False
    #: Whether `log_prob` defines the family. Otherwise see `ExponentialDispersionFamily`.
    has_direct_log_prob: ClassVar[bool] = True
    #: Whether standard errors use Pearson's estimate of a dispersion.
    has_dispersion: ClassVar[bool] = False
    #: The dispersion is that parameter to this power.
    dispersion_exponent: ClassVar[int] = 1
    #: Whether `initialize_dispersion` is that estimate already.
    has_closed_form_dispersion: ClassVar[bool] = True
    #: Whether the covariance uses the observed information of all parameters jointly.
    uses_observed_information: ClassVar[bool] = True
    #: Whether it uses the expected information of all parameters jointly.
    uses_joint_information: ClassVar[bool] = False
    #: The link under which the observed and the expected information are equal.
    canonical_link: ClassVar[str | None] = None
    #: Other links under which the log-likelihood is concave in the coefficients.
    concave_links: ClassVar[tuple[str, ...]] = ()
    #: Whether the log-likelihood has two derivatives in `eta` almost everywhere, and no kinks.
    is_smooth: ClassVar[bool] = True
    #: Whether the likelihood often has several local maxima.
    is_multimodal: ClassVar[bool] = False
    #: Whether a fit spends far longer on the row terms than on their products with the design.
    has_costly_rows: ClassVar[bool] = False

    @property
    def user_family(self) -> "Family":
        """The family without the censoring and the predictors that a model has added."""
        return self

    # Start

    def initialize_mean(self, y: Array, weight: Array, average: Array) -> Array:
        """A mean near `y` and inside the domain."""
        return y

    def initialize_predictors(self, y: Array, weight: Array, moments: ResponseMoments) -> Array:
        """An `eta` near `y`. Its regression on the design gives the starting coefficients."""
        return self.link.compute_predictor(self.initialize_mean(y, weight, moments.mean))

    def compute_start_weight(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        """A row's weight in that regression."""
        is_single = len(self.predictors) == 1
        return self.compute_information(eta, aux) if is_single else jnp.ones_like(y)

    def compute_aux_statistics(self, y: Array, eta: Array) -> tuple[Array, ...]:
        """Values whose means over the rows, at the start, are the next two methods' `means`."""
        return ()

    def initialize_aux(self, *means: Array) -> AuxValues:
        """Starts for the auxiliary parameters."""
        return {name: constraint.init for name, constraint in self.auxiliary_parameters.items()}

    def get_aux_limits(self, *means: Array) -> dict[str, tuple[Array, Array]]:
        """Coordinates beyond which a likelihood that still increases is unbounded."""
        width = AUXILIARY_COORDINATE_RANGE
        starts = {
            name: constraint.encode_value(constraint.init)
            for name, constraint in self.auxiliary_parameters.items()
            if constraint.is_bounded
        }
        return {name: (jnp.min(a) - width, jnp.max(a) + width) for name, a in starts.items()}

    def initialize_dispersion(self, mean_deviance: Array) -> Array:
        """The dispersion's maximum-likelihood estimate, or a start for it."""
        return mean_deviance

    # Standard errors

    def get_error_scale(self, dispersion: Array) -> Array:
        """What multiplies the standard errors, given the maximum-likelihood dispersion."""
        return 1.0

    def compute_wald_inflation(self, nobs: Array, rank: Array) -> Array:
        """What Wald tests and intervals multiply the asymptotic covariance by."""
        return 1.0

    def convert_dispersion(self, dispersion: Array) -> Array:
        """The dispersion in the form that `dispersion_name` names."""
        return dispersion

    @property
    def small_sample_df(self) -> int:
        """The residual df below which tests use Pearson's dispersion, and refer to t or F."""
        return 0

    # Optimisation

    def get_fit_strategy(self) -> Any:
        """A subclass of `engine.strategy.FitStrategy`; None for Newton's method from one start."""
        return None

    def get_predicted_strategy(self) -> Any:
        """The strategy once some auxiliary parameters have predictors; None for the general one."""
        return None

    def sum_derivatives(
        self, obs: Any, eta: Array, coordinates: Array, is_exact: bool
    ) -> tuple[Array, Array, Array] | None:
        """A block's objective, gradient and Hessian, where row-wise autodiff would cost more."""
        return None

    @property
    def has_general_limits(self) -> bool:
        """Whether a predictor can diverge other than by a response on an end of `mean_range`."""
        return len(self.predictors) > 1 or self.is_categorical

    def has_density(self, y: Array, aux: AuxValues) -> Array:
        """Whether a row's likelihood is a density, which a vanishing scale can make unbounded."""
        return not (self.is_discrete or self.is_categorical)

    def modify_curvature(
        self, y: Array, eta: Array, aux: AuxValues, observed: Array, use_modified_hessian: Array
    ) -> Array:
        """The curvature for a search direction: the `observed` one, or a positive substitute."""
        if self.has_canonical_link:
            return observed
        return jnp.where(use_modified_hessian, abs(observed), observed)

    def confirm_divergence(self, coefficient_variance: Array) -> Array:
        """Whether a search that ended as unbounded shows separation, and not a failure."""
        return True

    @property
    def has_canonical_link(self) -> bool:
        """Whether the observed and the expected information are equal."""
        return self.link.name == self.canonical_link

    @property
    def is_log_concave(self) -> bool:
        """Whether, with `aux` held, the log-likelihood is smooth, finite and concave."""
        is_known = self.has_canonical_link or self.link.name in self.concave_links
        return is_known and self.is_smooth and not (self.has_finite_bounds or self.is_multimodal)

    @property
    def finds_global_maximum(self) -> bool:
        """Whether a converged fit's likelihood is an upper bound on those of its submodels."""
        return not self.is_multimodal and self.link.name != "cauchit"

    @property
    def has_multimodal_dispersion(self) -> Array:
        """Whether the dispersion can have several maxima; None if it never can."""
        return None

    @property
    def is_least_squares(self) -> bool:
        """Whether the deviance is a sum of squares that is quadratic in the coefficients."""
        return False

    @property
    def has_finite_bounds(self) -> bool:
        """Whether a finite predictor can leave the domain."""
        low, high = self.link.mean_range or (-math.inf, math.inf)
        is_wider = low < self.mean_range[0] or high > self.mean_range[1]
        return self.link.needs_positive_predictor or is_wider

    @property
    def has_two_bounds(self) -> bool:
        """Whether a finite predictor can leave the domain on both sides."""
        return self.takes_trials and self.link.name == "identity"

    @property
    def may_have_pole(self) -> bool:
        """Whether the mean may pass through infinity with the domain on both sides."""
        is_inverse = self.link.name == "inverse" and not self.has_finite_bounds
        return self.link.mean_range is None or is_inverse

    # Optional capabilities

    def compute_validation_loss(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        """The deviance of a held-out row, which a family may bound."""
        return self.deviance(y, eta, aux)

    @property
    def rate_ranges(self) -> list[tuple[Array, Array]]:
        """For a binomial curve, the possible guess rates and lapse rates as (low, high) pairs."""
        return []

    def get_asymptotes(self, aux: AuxValues) -> tuple[Array, Array]:
        """The infimum and the supremum of the mean."""
        return self.mean_range

    def pin_curve(self, level: Array) -> "Family":
        """The family whose mean at `eta` = 0 is `level`; NaN is halfway between the asymptotes."""
        raise NotImplementedError

    @property
    def has_estimated_theta(self) -> bool:
        """Whether the variance is mean + mean^2 / theta, with an estimated theta."""
        return False

    def fix_theta(self, theta: Array) -> "Family":
        """The family with `theta` fixed, if `has_estimated_theta`."""
        raise NotImplementedError

    def is_boundary_case(self, other: "Family") -> bool:
        """Whether `other` is this family with an estimated parameter on an end of its range."""
        return False

    # Specialisation to the data

    def transform_design(self, X: Array) -> Array:
        """The model's columns for an array of predictors that the user gave."""
        return X

    def specialize_to_response(self, y: Array) -> "Family":
        """The family with any structure that the responses decide, such as a class count."""
        return self

    def specialize_single_trials(self) -> "Family":
        """The family to compute with when the model has neither trials nor weights."""
        return self


class ExponentialDispersionFamily(Family):
    """A log-likelihood `saturated_log_prob - weight * deviance / (2 * dispersion)`.

    A subclass supplies those two methods in place of `log_prob`. This form stays accurate where
    the textbook terms are huge. The dispersion is estimated after the coefficients.
    """

    has_direct_log_prob = False
    uses_observed_information = False

    def log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return self.weighted_log_prob(y, eta, 1.0, 1.0, aux)

    def unnormalized_log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return -self.deviance(y, eta, aux) / 2

    def weighted_log_prob(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        deviance = weight * aux.get("trials", 1.0) * self.deviance(y, eta, aux)
        saturated = self.saturated_log_prob(y, weight, aux | {"dispersion": dispersion})
        return saturated - deviance / (2 * dispersion)

    def deviance(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        raise NotImplementedError

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        return jnp.ones_like(eta)
