"""`jd.fit`, `jd.glm` and their result, `Fit`."""

import inspect
import numbers
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import jax
import numpy as np

from jaxdev.arrays import Array, cache_method, get_namespace, is_traced, require_concrete
from jaxdev.engine.driver import DEFAULT_MAX_ITER, DEFAULT_TOL
from jaxdev.engine.status import Status, emit_fit_warning, mark_estimate
from jaxdev.engine.strategy import get_strategy_type
from jaxdev.errors import describe_unknown_name, require_count
from jaxdev.execution import check_mesh
from jaxdev.inference import (
    estimation,
    prediction,
    prediction_intervals,
    predictive,
    profile,
    row_statistics,
    simulation,
    thresholds,
)
from jaxdev.inference.fitted import FittedModel, make_member_columns
from jaxdev.inference.sandwich import RobustFittedModel, make_robust_fit
from jaxdev.likelihood.family import Family
from jaxdev.model import Model, inputs
from jaxdev.model.model import get_caller_scope
from jaxdev.results import display
from jaxdev.solvers.optax_adapter import OPTAX_MAX_ITER, as_optimizer
from jaxdev.views import View, truncate_text

if TYPE_CHECKING:
    import pandas as pd


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Fit(FittedModel):
    """A fitted model, or a batch of them, with the conventions of R's `glm`.

    Every array has the batch axes first. Outside a JAX transformation they are read-only NumPy
    arrays. What needs another pass over the data (`fitted`, the null model) is computed on use.
    """

    @classmethod
    def get_robust_type(cls) -> Any:
        return RobustFit

    @property
    @cache_method
    def null(self) -> "Fit":
        """The fit of the intercept and offset alone; see `jd.null_model`."""
        return Fit(*self._fit_null())

    @property
    def fitted(self) -> Array:
        """`predict()`: the fitted means, (..., n); probabilities for the binomial."""
        return self.predict()

    def predict(
        self,
        new: Any = None,
        *,
        kind: str = "response",
        offset: Any = None,
        designs: Any = None,
        columns: Any = None,
        trials: Any = None,
    ) -> Array:
        """Means (`kind="response"`), linear predictors (`"link"`) or a parameter, as (..., rows).

        `new` is a table for a formula model, and else an array like `X`; None stands for the
        fitted rows. `offset` replaces the model's whole offset. Missing values give NaN, and
        so does a row outside the row space of a design with aliased columns.

        A survival family gives exp(eta), and a categorical one probabilities, (..., rows, classes).
        `"link"` is the main formula's predictor: for a multinomial, (..., rows, classes - 1).
        `designs`, `columns` and `trials` are as in `Model`, where the result depends on them.
        """
        options = {"offset": offset, "designs": designs, "columns": columns, "trials": trials}
        return prediction.predict(self, new, kind, **options)

    def predict_interval(
        self,
        new: Any = None,
        level: float = 0.95,
        *,
        kind: str = "response",
        offset: Any = None,
        designs: Any = None,
        columns: Any = None,
        trials: Any = None,
    ) -> Array:
        """Intervals for `predict`, along a last axis of length 2: Wald's, through the link.

        A mean that depends on other parameters takes the delta method, on the log or logit scale
        if it is bounded. `kind` may name a parameter that has a linear predictor.
        """
        options = {"offset": offset, "designs": designs, "columns": columns, "trials": trials}
        return prediction_intervals.predict_interval(self, new, level, kind, **options)

    def predict_quantile(self, new: Any = None, q: Any = 0.5, **options: Any) -> Array:
        """The `q` quantiles of the response, (..., rows, *shape of `q`), in the form of `y`.

        The distribution is that of `simulate`, so it ignores the estimates' errors. The options
        are `predict`'s `offset`, `designs`, `columns` and `trials`, and `weights`.
        """
        return predictive.predict_quantile(self, new, q, **options)

    def predict_cdf(self, new: Any = None, y: Any = None, **options: Any) -> Array:
        """P(Y <= `y`), (..., rows), with the options of `predict_quantile`.

        `y` is one value or (..., rows); by default, the fitted rows' responses. So `times[:, None]`
        gives (times, rows), and one minus the result is a survival curve for each row.
        """
        return predictive.predict_cdf(self, new, y, **options)

    def residuals(self, kind: str = "deviance", *, key: Any = 0) -> Array:
        """`"deviance"`, `"pearson"`, `"response"` or `"quantile"` residuals, as (..., n).

        The first two carry the weights but not the frequency, and are 0 in absent rows. Quantile
        residuals are standard normal under a true model; `key` randomises those of counts.
        """
        if kind == "quantile":
            return row_statistics.compute_quantile_residuals(self, key)
        return prediction.compute_residuals(self, kind)

    def leverage(self) -> Array:
        """The diagonal of the hat matrix, (..., n); with `frequency`, that of one repeat."""
        return row_statistics.compute_leverages(self)

    def cooks_distance(self) -> Array:
        """Each row's influence on the coefficients, (..., n), by R's one-step formula."""
        return row_statistics.compute_cooks_distance(self)

    def robust(self, kind: str | None = None, cluster: Any = None) -> "Fit":
        """This fit with a sandwich covariance, `"HC0"` to `"HC3"` (the default).

        With `cluster`, a label for each row, the default is `"HC0"` of the G clusters' scores times
        G / (G - 1), `"HC2"` and `"HC3"` give CR2 and CR3, and tests refer to t on G - 1. A model
        without leverages, such as one with several predictors, takes `"HC0"` by default too.
        """
        return cast("Fit", make_robust_fit(self, kind, cluster))

    def simulate(self, key: Any, draws: int = 1) -> Array:
        """New responses from the fitted distribution, (..., draws, n), in the form that `y` has.

        They depend on `key` alone. Absent rows hold 0; dropped rows and failed fits hold NaN.
        A censored fit draws uncensored responses.
        """
        return simulation.simulate(self, key, draws)

    def confint(self, level: float = 0.95, method: str | None = None) -> Array:
        """`"profile"` likelihood or `"wald"` intervals for the coefficients, (..., p, 2).

        The default is the profile, which is one-sided under separation; a robust fit has only
        Wald's. Both use t where `pvalues` do.
        """
        return profile.compute_confint(self, level, method)

    def threshold(self, p: Any = None, at: Any = None, *, stimulus: str | None = None) -> Array:
        """The stimulus at which a psychometric or binomial fit's probability is `p`.

        Without `p`, it is halfway between the asymptotes. `at` is a table of the other predictors,
        such as `{"condition": ["a", "b"]}`. The shape is (..., rows of `at`, *shape of `p`), and
        members that did not converge, or do not reach `p`, are NaN.
        """
        return thresholds.compute_estimate(self, "threshold", p, at, stimulus)

    def slope(self, p: Any = None, at: Any = None, *, stimulus: str | None = None) -> Array:
        """The derivative of the probability in the stimulus, at `threshold(p, at)`."""
        return thresholds.compute_estimate(self, "slope", p, at, stimulus)

    def threshold_interval(self, p: Any = None, at: Any = None, **options: Any) -> Array:
        """Intervals for `threshold`, along a last axis of length 2.

        The options are `level` (0.95), `method` (`"profile"`, `"bootstrap"` or `"delta"`), the
        parametric bootstrap's `draws` (1,999) and `key` (0), and `stimulus`.
        """
        return thresholds.compute_interval(self, "threshold", p, at, **options)

    def slope_interval(self, p: Any = None, at: Any = None, **options: Any) -> Array:
        """Intervals for `slope`, with the options of `threshold_interval`."""
        return thresholds.compute_interval(self, "slope", p, at, **options)

    def summary(self) -> str:
        """The coefficients and the measures of fit, as text. A batch is summarised."""
        return display.format_view(self._create_view())

    def table(self) -> "pd.DataFrame":
        """One row per coefficient, and in a batch per member and coefficient."""
        import pandas as pd  # noqa: PLC0415 - slow to import

        require_concrete("A table", self.estimate)
        columns = {"coef": self.coef, "se": self.se}
        if not self.withholding_reason:
            columns |= {"statistic": self.statistics, "pvalue": self.pvalues}
        frame = pd.DataFrame({title: np.ravel(values) for title, values in columns.items()})
        frame.columns.name = self.covariance_name or None
        if not self.batch_shape:
            return frame.set_axis(pd.Index(self.names, name="name"))
        size, status = len(self.names), np.ravel(self.status)
        status_names = pd.Index([code.name for code in Status])
        frame["status"] = pd.Categorical.from_codes(np.repeat(status, size), status_names)
        member_columns = make_member_columns(self)
        labels = {title: pd.Index(values).repeat(size) for title, values in member_columns.items()}
        name_codes = np.tile(np.arange(size), len(status))
        names = pd.Categorical.from_codes(name_codes, pd.Index(self.names))
        index = pd.MultiIndex.from_arrays([*labels.values(), names], names=[*labels, "name"])
        return frame.set_axis(index)

    def _create_view(self) -> View:
        return display.make_view(self)

    def __repr__(self) -> str:
        if is_traced(self) or not hasattr(self.estimate.status, "shape"):
            return "<Fit: traced>"
        if self.batch_shape:
            state = f"batch {self.batch_shape}, {self.converged.sum():,} converged"
        else:
            name = "deviance" if self.family.has_deviance else "loglik"
            state = f"{self.nobs:.10g} rows, {name} {getattr(self, name):.5g}, {self.status.name}"
        covariance = self.covariance_name and f"; {self.covariance_name}"
        return f"<Fit: {truncate_text(self.model.description, 100)}; {state}{covariance}>"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class FirthFit(Fit):
    """A `Fit` at Firth's estimate. `loglik` and `deviance` carry no penalty."""

    is_firth = True


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class RobustFit(RobustFittedModel, Fit):
    """A `Fit` whose `cov`, and all that follows from it, is a sandwich."""

    source: Fit


def null_model(fit: Fit) -> Fit:
    """The fit with only the intercept, offset and weights, on the same rows.

    Without an intercept, its predictor is the offset.
    """
    return fit.null


def fit(
    model: Model,
    *,
    start: Any = None,
    solver: Any = None,
    tol: float | None = None,
    max_iter: int | None = None,
    firth: bool = False,
    mesh: Any = None,
) -> Fit:
    """Fit a model, or every member of a batch, by maximum likelihood.

    `start` holds coefficients, (..., p). The search stops when the Newton decrement, about twice
    the log-likelihood still to gain, is below `tol` (1e-8), and then takes one last step. It takes
    at most `max_iter` steps: 200, or 10,000 if `solver` is `"lbfgs"` or an optax optimizer.
    `firth` gives Firth's bias-reduced estimate, which is finite under separation. A JAX `mesh`
    shares the members of a batch among its devices.

    `jax.grad`, `jacfwd` and `jacrev` pass through the fit, to the data and to fixed parameters.

    A fit that is separated, has aliased columns or did not converge warns with `FitWarning`, once
    for a whole batch. Under `jit` and `vmap` only `status` says so.

    >>> import jaxdev as jd
    >>> model = jd.Model([[0.0], [0.0], [1.0], [1.0]], [1, 3, 7, 9], "poisson")
    >>> jd.fit(model).fitted.round(6)
    array([2., 2., 8., 8.])
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"jd.fit takes a jd.Model, not {type(model).__name__}. For a formula, use jd.glm."
        )
    optimizer = as_optimizer(solver, len(model.names) + model.family.coordinate_count)
    if solver is not None and not model.family.is_smooth:
        raise ValueError(
            f"The {model.family.name} likelihood has kinks, on which no gradient method can "
            "converge. Leave `solver` at None, which finds the exact optimum."
        )
    if optimizer is not None and (message := get_strategy_type(model.family).optimizer_error):
        raise ValueError(message)
    tol, max_iter = validate_solver_limits(tol, max_iter, optimizer)
    check_mesh(mesh)
    estimation.require_identifiable(model)
    coef = _validate_start(start, model)
    options = {"coef": coef, "tol": tol, "max_iter": max_iter, "mesh": mesh}
    if not firth:
        estimate = estimation.estimate_model(model, optimizer=optimizer, **options)
    elif optimizer is None:
        estimate = estimation.estimate_firth(model, **options)
    else:
        raise ValueError("Firth's estimate has its own solver. Leave `solver` at None.")
    result = (FirthFit if firth else Fit)(model, mark_estimate(estimate))
    if not is_traced(estimate):
        if model.rank == 0 and estimate.status == Status.INVALID_DATA:
            estimation.require_finite_density(model)
        emit_fit_warning(display.describe_fit(result))
    return result


def glm(formula: str, data: Any, family: str | Family = "gaussian", **options: Any) -> Fit:
    """`Model.from_formula`, then `fit`, with the options of both.

    >>> import jaxdev as jd
    >>> data = {"x": [0.2, 0.4, 0.6, 0.8, 1.0], "k": [10, 26, 73, 94, 97]}
    >>> jd.glm("k ~ x", data, "binomial", trials=100).coef.round(3)
    array([-4.08 ,  8.216])
    """
    if "link" in options:
        raise ValueError(
            'The link belongs to the family. In place of "binomial", say, pass '
            f"jd.Binomial(link={options['link']!r})."
        )
    for name in options.keys() - _MODEL_OPTIONS - _FIT_OPTIONS:
        known_names = sorted(_MODEL_OPTIONS | _FIT_OPTIONS)
        raise ValueError(describe_unknown_name("option", name, known_names))
    fit_options = {name: options.pop(name) for name in _FIT_OPTIONS & options.keys()}
    if options.get("scope") is None:
        options["scope"] = get_caller_scope()
    return fit(Model.from_formula(formula, data, family, **options), **fit_options)


_MODEL_OPTIONS = set(inspect.getfullargspec(inspect.unwrap(Model.from_formula)).kwonlyargs)
_FIT_OPTIONS = set(inspect.getfullargspec(fit).kwonlyargs)


def validate_solver_limits(tol: Any, max_iter: Any, optimizer: Any = None) -> tuple[Array, Array]:
    """`tol` and `max_iter` with their defaults filled in."""
    tol = DEFAULT_TOL if tol is None else tol
    if max_iter is None:
        max_iter = DEFAULT_MAX_ITER if optimizer is None else OPTAX_MAX_ITER
    if not is_traced(tol):
        if not isinstance(tol, numbers.Real) or not 0 < float(tol) < np.inf:
            raise ValueError(f"`tol` must be a positive number, not {tol!r}.")
        tol = float(tol)
    if not is_traced(max_iter):
        max_iter = min(require_count("max_iter", max_iter), 10**8)
    return tol, max_iter


def _validate_start(start: Any, model: Model) -> Array | None:
    if start is None:
        return None
    start, expected = inputs.read_numbers(start, "start"), (*model.batch_shape, len(model.names))
    size_pairs = zip(start.shape[::-1], expected[::-1], strict=False)
    can_broadcast = start.ndim <= len(expected) and all(a in (1, b) for a, b in size_pairs)
    if not can_broadcast or start.shape[-1:] != expected[-1:]:
        raise ValueError(
            f"`start` has shape {start.shape}, but must broadcast to {expected}: one value for "
            "each coefficient, the intercept included."
        )
    xp = get_namespace(start)
    if xp is np and np.isinf(start).any():
        raise ValueError("`start` must be finite.")
    # An earlier fit's coefficients are NaN where aliased.
    return xp.where(xp.isnan(start), 0.0, start)
