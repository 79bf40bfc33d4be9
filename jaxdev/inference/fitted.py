"""`FittedModel`: a model, its estimate, and the statistics that follow from the two."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxdev import arrays
from jaxdev.arrays import Array, as_result, get_namespace, index_members
from jaxdev.engine.problem import Estimate
from jaxdev.engine.status import Status, as_status, has_maximum
from jaxdev.execution import call_at_data
from jaxdev.inference import estimability, estimation
from jaxdev.inference.estimability import Condition, satisfies_conditions
from jaxdev.likelihood.family import Family
from jaxdev.model import Model
from jaxdev.numerics import tails
from jaxdev.views import View, Viewable

# A few small counts can be tied by chance, which makes Pearson's dispersion 0.
_MIN_DISPERSION = 0.1


class InformationCriteria:
    """AIC, AICc and BIC, from a subclass's `loglik`, `n_params` and `nobs`."""

    @property
    def loglik(self) -> Array:
        """The maximised log-likelihood, with all constants."""
        raise NotImplementedError

    @property
    def n_params(self) -> Array:
        """The number of estimated parameters, a scale included."""
        raise NotImplementedError

    @property
    def nobs(self) -> Array:
        """The number of observations."""
        raise NotImplementedError

    @property
    def aic(self) -> Array:
        """2 k - 2 loglik, with k = `n_params`."""
        return as_result(2 * self.n_params - 2 * self.loglik)

    @property
    def aicc(self) -> Array:
        """2 k n / (n - k - 1) - 2 loglik; infinite where n <= k + 1."""
        k, n, loglik = self.n_params, self.nobs, self.loglik
        xp = get_namespace(k, n, loglik)
        criterion = arrays.divide_safely(2.0 * k * n, n - k - 1, 0.0) - 2 * loglik
        return as_result(xp.where((n > k + 1) | xp.isnan(loglik), criterion, xp.inf))

    @property
    def bic(self) -> Array:
        """k log(n) - 2 loglik."""
        n = self.nobs
        xp = get_namespace(n)
        return as_result(self.n_params * xp.log(xp.where(n > 0, n, 1.0)) - 2 * self.loglik)


class BatchSequence:
    """A sequence along the first batch axis, from a subclass's `batch_shape` and `__getitem__`."""

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch; () for one model."""
        raise NotImplementedError

    def __getitem__(self, key: Any) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError("This is a single result, not a batch, so it has no length.")
        return self.batch_shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        # Without this, `bool` would call `__len__`, which raises for a single result.
        return True


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class FittedModel(InformationCriteria, Viewable, BatchSequence):
    """A model and its estimate: the input of inference. `Fit` adds the public methods."""

    model: Model
    estimate: Estimate
    #: The reason why this type of fit gives no p-values or intervals; empty if it does.
    withholding_reason: ClassVar[str] = ""
    is_firth: ClassVar[bool] = False

    @classmethod
    def get_robust_type(cls) -> Any:
        # The subclass of `RobustFittedModel` that has this class's methods, if there is one.
        return None

    def with_estimate(self, model: Model, estimate: Estimate) -> "FittedModel":
        """A fit of the same type and estimator to other data, with the model-based covariance."""
        return type(self)(model, estimate)

    @property
    def is_clustered(self) -> bool:
        return False

    def require_inference(self) -> None:
        """Raise a `ValueError` if p-values and intervals are withheld."""
        if self.withholding_reason:
            raise ValueError(self.withholding_reason)

    @property
    def names(self) -> list[str]:
        """The coefficients' names."""
        return self.model.names

    @property
    def family(self) -> Family:
        """The model's family."""
        return self.model.family

    @property
    def classes(self) -> list[Any] | None:
        """The classes of a categorical response, in the order of `predict`'s last axis."""
        return self.model.classes

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch; () for one fit."""
        return np.shape(self.estimate.status)

    @property
    def status(self) -> Array:
        """A `Status`, or an integer array of them."""
        return as_status(self.estimate.status)

    @property
    def converged(self) -> Array:
        """Whether `status` is `CONVERGED`."""
        return as_result(self.estimate.status == Status.CONVERGED.value)

    @property
    def iterations(self) -> Array:
        """The number of steps that led to the estimate."""
        return as_result(self.estimate.iterations)

    @property
    def coef(self) -> Array:
        """The coefficients, (..., p). An aliased column's is NaN."""
        return as_result(self.estimate.coef)

    @property
    def aux(self) -> dict[str, Array]:
        """The family's other parameters: maximum-likelihood estimates, and any that were fixed."""
        xp, parameters = get_namespace(self), self.family.reported_parameters
        fixed = {name: xp.broadcast_to(a, self.batch_shape) for name, a in parameters.items()}
        return {name: as_result(value) for name, value in (fixed | self.estimate.aux).items()}

    @property
    def dispersion(self) -> Array:
        """Pearson's estimate, or 1 in a family without a dispersion."""
        if self.family.has_dispersion:
            return as_result(arrays.divide_safely(self.estimate.pearson, self.df_resid))
        return as_result(0 * self.estimate.ml_dispersion + 1)

    @property
    def cov_root(self) -> Array:
        """R with `cov` = R R'. It keeps the digits that `cov` loses to collinear columns."""
        xp = get_namespace(self.estimate)
        root = self.estimate.inverse_cholesky_factor[..., : len(self.names), :]
        return as_result(root * xp.sqrt(self.dispersion)[..., None, None])

    @property
    def covariance_name(self) -> str:
        """The sandwich that errors, tests and intervals use; empty for the family's own."""
        return ""

    def _find_conditions(self, find: Callable[..., list[Condition]]) -> list[Condition]:
        """A fit with no irregular member has none, and its `cov_root` can stay on a GPU."""
        model, estimate = self.model, self.estimate
        if not arrays.is_traced(self):
            is_irregular = estimate.is_on_boundary | (estimate.status == Status.SEPARATED.value)
            if not (is_irregular.any() or model.find_aliased(estimate.coef).any()):
                return []
        return find(model, estimate, self.cov_root)

    @property
    @arrays.cache_method
    def row_space_conditions(self) -> list[Condition]:
        """What a design row, after a 1 for any implied intercept, must satisfy to be predicted."""
        return self._find_conditions(estimability.find_alias_conditions)

    @property
    def alias_conditions(self) -> list[Condition]:
        """What a linear function of the coefficients must satisfy to have an estimate."""
        if not self.family.has_implied_intercept:
            return self.row_space_conditions
        return jax.tree.map(lambda part: part[..., 1:, 1:], self.row_space_conditions)

    @property
    @arrays.cache_method
    def covariance_conditions(self) -> list[Condition]:
        """What a finite linear function must satisfy for `cov_root` to give its error."""
        return self._find_conditions(estimability.find_boundary_conditions)

    @property
    @arrays.cache_method
    def separation_conditions(self) -> list[Condition]:
        """What a linear function of the estimated coefficients must satisfy to be finite."""
        return self._find_conditions(estimability.find_separation_conditions)

    @property
    def wald_conditions(self) -> list[Condition]:
        """What a linear function of the estimated coefficients must satisfy to have an error."""
        return self.separation_conditions + self.covariance_conditions

    @property
    def _has_error(self) -> Array:
        return _find_finite_coefficients(self.estimate, self.covariance_conditions)

    @property
    def cov(self) -> Array:
        """The coefficients' covariance, (..., p, p); NaN where `se` is."""
        xp, root, has_error = get_namespace(self), self.cov_root, self._has_error
        cov = root @ xp.swapaxes(root, -1, -2)
        return as_result(xp.where(has_error[..., None] & has_error[..., None, :], cov, np.nan))

    def _compute_errors(self, mask: Array) -> Array:
        xp = get_namespace(self)
        variances = arrays.fetch(call_at_data(_compute_unit_variances, self.estimate))
        norms = xp.sqrt(xp.where(mask, variances, 1.0))
        if xp is np and ((norms < 1e-140) | (norms > 1e140)).any():
            root = self.estimate.inverse_cholesky_factor[..., : len(self.names), :]
            norms = np.hypot.reduce(root, axis=-1)
        return as_result(xp.where(mask, norms * xp.sqrt(self.dispersion)[..., None], np.nan))

    @property
    def se(self) -> Array:
        """The standard errors, (..., p).

        They are NaN in a fit that failed, and for a coefficient that is aliased, diverges under
        separation, or depends on a maximum on the boundary of the domain.
        """
        return self._compute_errors(self._has_error)

    @property
    def nominal_se(self) -> Array:
        """`se` without its validity conditions, as a step size for a profile."""
        return self._compute_errors(_find_estimated_coefficients(self.estimate))

    @property
    def _small_sample_df(self) -> Array:
        """The residual df where it is below the family's `small_sample_df`, and else infinity."""
        estimate, xp = self.estimate, get_namespace(self.estimate)
        # Weights multiply the log-likelihood, so for auxiliary parameters they count as rows.
        is_weighted = estimate.total_weight > estimate.nobs
        df = xp.where(is_weighted, estimate.total_weight, estimate.nobs) - estimate.rank
        return xp.where(df < self.family.small_sample_df, df, np.inf)

    @property
    def reference_df(self) -> Array:
        """The degrees of freedom of `statistics`; infinite for z values."""
        if self.family.small_sample_df:
            return as_result(self._small_sample_df)
        return self.df_resid if self.family.has_dispersion else np.float64(np.inf)

    @property
    def uses_t(self) -> bool:
        """Whether every member's Wald tests refer to t and F."""
        return self.family.has_dispersion

    @property
    def small_sample_dispersion(self) -> Array:
        """What tests and intervals multiply `cov` by.

        It is 1, except in a negative binomial fit with under 20 residual degrees of freedom and an
        estimated theta, where it is Pearson's dispersion, raised if the counts are very skewed.
        """
        if not self.family.small_sample_df:
            return np.float64(1.0)
        estimate, df, xp = self.estimate, self._small_sample_df, get_namespace(self.estimate)
        mean_weight = arrays.divide_safely(estimate.total_weight, estimate.nobs)
        minimum = _MIN_DISPERSION * xp.minimum(mean_weight, 1.0)
        # At an interior estimate of theta, Pearson's statistic is about the sample size. Skewness
        # can make it smaller than both that and the deviance, the lesser of which replaces it.
        statistic = xp.maximum(estimate.pearson, xp.minimum(estimate.deviance, df + estimate.rank))
        dispersion = xp.maximum(arrays.divide_safely(statistic, df), minimum)
        return as_result(xp.where(xp.isinf(df), 1.0, dispersion))

    @property
    def wald_dispersion(self) -> Array:
        """What Wald tests and intervals multiply `cov` by. Only `jd.Quantile` adds a factor."""
        inflation = self.family.compute_wald_inflation(self.estimate.nobs, self.estimate.rank)
        return self.small_sample_dispersion * inflation

    def compute_critical_value(self, level: Array) -> Array:
        """The half-width of a Wald interval at `level`, in standard errors, for each member."""
        critical_value = tails.critical_value(level, self.reference_df)
        dispersion = self.wald_dispersion
        return critical_value * get_namespace(dispersion).sqrt(dispersion)

    @property
    def statistics(self) -> Array:
        """`coef / se`, over the root of `wald_dispersion`: t values, or z values."""
        dispersion = self.wald_dispersion[..., None]
        with np.errstate(all="ignore"):
            return as_result(self.coef / (self.se * get_namespace(dispersion).sqrt(dispersion)))

    @property
    def pvalues(self) -> Array:
        """Two-sided Wald p-values, (..., p)."""
        self.require_inference()
        return as_result(tails.two_sided_tail(self.statistics, self.reference_df[..., None]))

    @property
    def nobs(self) -> Array:
        """The rows that count, each as often as its frequency says."""
        nobs = self.estimate.nobs
        return as_result(nobs.astype(np.int64) if self.model.data.frequency is None else nobs)

    @property
    def n_dropped(self) -> Array:
        """The rows dropped for missing values."""
        origin = self.model.layout.origin
        dropped_count = 0 if origin is None else origin.dropped_count
        return as_result(self.estimate.missing_count + dropped_count)

    @property
    def rank(self) -> Array:
        """The number of coefficients that are not aliased."""
        return as_result(self.estimate.rank)

    @property
    def df_resid(self) -> Array:
        """`nobs - rank`."""
        return as_result(self.nobs - self.rank)

    @property
    def df_null(self) -> Array:
        """The null model's residual degrees of freedom."""
        return as_result(self.nobs - len(estimation.find_intercept_indices(self.model)))

    @property
    def n_params(self) -> Array:
        """`rank` plus the estimated `aux`."""
        return as_result(self.rank + self.family.aux_count)

    @property
    def deviance(self) -> Array:
        """R's unscaled deviance: for the Gaussian, the residual sum of squares.

        A model without a saturated counterpart, such as a censored one, gives -2 `loglik`.
        """
        return as_result(self.estimate.deviance)

    @property
    def scaled_deviance(self) -> Array:
        """`2 * (saturated_loglik - loglik)`."""
        dispersion = self.estimate.ml_dispersion
        scaled = arrays.divide_safely(self.estimate.deviance, dispersion, 0.0) + 0 * dispersion
        return as_result(scaled if self.family.has_likelihood else scaled * np.nan)

    @property
    def loglik(self) -> Array:
        """The log-likelihood with all constants, maximised over `aux` too."""
        return as_result(self.estimate.saturated_loglik - self.scaled_deviance / 2)

    @property
    def saturated_loglik(self) -> Array:
        """The log-likelihood when each row's mean is its own best, with `aux` held at the fit's."""
        _require_deviance(self.family, "`saturated_loglik`")
        return as_result(self.estimate.saturated_loglik)

    @arrays.cache_method
    def _fit_null(self) -> tuple[Model, Estimate]:
        return estimation.fit_null(self.model, self.estimate)

    @arrays.cache_method
    def _fit_null_at_fixed_aux(self) -> tuple[Model, Estimate]:
        return estimation.fit_null(self.model, self.estimate, hold_aux=True)

    @property
    def null_loglik(self) -> Array:
        """The null model's log-likelihood, maximised over `aux` again."""
        null = FittedModel(*self._fit_null())
        return _mask_without_maximum(null.estimate.status, null.loglik)

    @property
    def has_null_deviance(self) -> bool:
        return self.family.has_deviance

    @property
    def null_deviance(self) -> Array:
        """The null model's deviance, with the auxiliary parameters held at the fit's."""
        _require_deviance(self.family, "`null_deviance`")
        # Thresholds are intercepts, which the null model estimates again.
        has_aux = self.family.auxiliary_parameters and not self.family.has_implied_intercept
        _, null = self._fit_null_at_fixed_aux() if has_aux else self._fit_null()
        return _mask_without_maximum(null.status, null.deviance)

    def __getitem__(self, key: Any) -> Self:
        """One member of a batch, or several, by NumPy's indexing."""
        return type(self)(self.model[key], index_members(self.estimate, self.batch_shape, key))


def _require_deviance(family: Family, operation: str) -> None:
    if not family.has_deviance:
        raise ValueError(
            f"{operation} needs a saturated model, which this {family.name} model does not have, "
            "so two deviances cannot be compared. Use `loglik`, `null_loglik` or jd.lr_test."
        )


def _compute_unit_variances(estimate: Estimate) -> Array:
    root = estimate.inverse_cholesky_factor[..., : estimate.coef.shape[-1], :]
    return get_namespace(root).einsum("...ij,...ij->...i", root, root)


def _mask_without_maximum(status: Array, values: Array) -> Array:
    return as_result(get_namespace(status, values).where(has_maximum(status), values, np.nan))


def _find_estimated_coefficients(estimate: Estimate) -> Array:
    return ~get_namespace(estimate).isnan(estimate.coef) & has_maximum(estimate.status)[..., None]


def _find_finite_coefficients(estimate: Estimate, conditions: list[Condition]) -> Array:
    is_valid = satisfies_conditions(conditions, np.eye(estimate.coef.shape[-1]))
    return _find_estimated_coefficients(estimate) & ~estimate.is_diverging & is_valid


def find_determined_coefficients(fit: FittedModel) -> Array:
    """The coefficients, (..., p), that are finite and do not depend on an aliased column."""
    return _find_finite_coefficients(fit.estimate, fit.alias_conditions)


def make_member_columns(fit: Any) -> dict[str, Array]:
    """Columns that name each member of a batched result: its group, or its position."""
    origin, shape = fit.model.layout.origin, fit.batch_shape
    if origin is not None and origin.groups is not None:
        groups = origin.groups.ravel().tolist()
        parts = [groups] if len(origin.by) == 1 else list(zip(*groups, strict=True))
        return dict(zip(origin.by, parts, strict=True))
    return make_position_columns(shape)


def make_position_columns(shape: tuple[int, ...]) -> dict[str, Array]:
    """Columns that give each member's position in a batch."""
    titles = ["member"] if len(shape) == 1 else [f"member_{axis}" for axis in range(len(shape))]
    return {title: axis.ravel() for title, axis in zip(titles, np.indices(shape), strict=True)}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Saturated(InformationCriteria, Viewable):
    """The model with one mean per observation, and the `aux` of the fit that it came from."""

    source: FittedModel

    @property
    def model(self) -> Model:
        """The model of the source fit."""
        return self.source.model

    @property
    def family(self) -> Family:
        """That model's family."""
        return self.source.family

    @property
    def status(self) -> Array:
        """The status of the source fit."""
        return self.source.status

    @property
    def loglik(self) -> Array:
        return self.source.saturated_loglik

    @property
    def nobs(self) -> Array:
        return self.source.nobs

    @property
    def n_params(self) -> Array:
        return as_result(self.nobs + self.family.aux_count)

    @property
    def deviance(self) -> Array:
        """Zero."""
        return as_result(0 * self.source.deviance)

    @property
    def df_resid(self) -> Array:
        """Zero."""
        return as_result(0 * self.nobs)

    def _create_view(self) -> View:
        title = f"Saturated model of the {self.model.description}"
        properties = {"Log-likelihood": self.loglik, "Parameters": self.n_params}
        if self.model.rank:
            return View.from_batch(title, properties)
        return View(title, properties=properties)

    def __repr__(self) -> str:
        return f"<Saturated model of {self.source!r}>"


def saturated_model(fit: FittedModel) -> Saturated:
    """The model in which each row's mean maximises its own likelihood, for `lr_test`."""
    _require_deviance(fit.family, "jd.saturated_model")
    if fit.family.is_categorical:
        raise ValueError(
            "jd.saturated_model would fit each row's class exactly, which tests nothing. Compare "
            "with a model that has a coefficient for each combination of the predictors."
        )
    return Saturated(fit)
