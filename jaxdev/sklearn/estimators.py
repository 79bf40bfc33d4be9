"""The unpenalised, penalised and cross-validated estimators."""

import itertools
import numbers
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import check_cv

from jaxdev.arrays import Array
from jaxdev.engine.problem import Estimate
from jaxdev.engine.status import Status, describe_problems, emit_fit_warning, has_maximum
from jaxdev.errors import DataError, abbreviate_list, require_choice
from jaxdev.families.multinomial import Multinomial
from jaxdev.inference.estimation import estimate_firth, estimate_model
from jaxdev.model import Model
from jaxdev.model.inputs import read_numbers
from jaxdev.penalized import LassoSolution, lasso_cv, lasso_path
from jaxdev.results.fit import validate_solver_limits
from jaxdev.sklearn.base import Attributes, Classifier, LinearEstimator, Regressor, TrainingData


@dataclass(eq=False, repr=False, kw_only=True)
class _Unpenalized(LinearEstimator):
    tol: float | None = None
    max_iter: int | None = None

    def _estimate_model(self, model: Model, limits: dict[str, Any]) -> Estimate:
        return estimate_model(model, **limits)

    def _fit_response(self, data: TrainingData, y: Array) -> Attributes:
        return self._read_estimate(data, self._estimate_model(*self._prepare_fit(data, y)))

    def _prepare_fit(self, data: TrainingData, y: Array) -> tuple[Model, dict[str, Any]]:
        """The model without its padding columns, and the solver's limits."""
        model = data.make_model(y)
        is_feature = model.layout.coefficient_columns < len(data.features)
        tol, max_iter = validate_solver_limits(self.tol, self.max_iter)
        return model.replace(included_mask=is_feature), {"tol": tol, "max_iter": max_iter}

    def _read_estimate(self, data: TrainingData, fit: Estimate) -> Attributes:
        if fit.status == Status.INVALID_DATA:
            raise DataError(f"The likelihood of {data.family!r} is not finite on these data.")
        emit_fit_warning(describe_problems(fit.status, np.zeros(0, bool), []))
        rows = np.reshape(fit.coef, (-1, data.X.shape[1] + data.intercept))
        coef = np.array([data.remove_padding(row) for row in rows])
        if aliased := list(itertools.compress(data.features, np.isnan(coef[0, 1:]))):
            names = abbreviate_list(aliased)
            emit_fit_warning(f"Features that depend on earlier ones get 0: {names}.")
        return {
            "coef_": np.nan_to_num(coef if len(coef) > 1 else coef[0]),
            "status_": Status(int(fit.status)),
            # A start that is already the optimum, as in least squares, is the first iteration.
            "n_iter_": max(int(fit.iterations), 1),
            **{f"{name}_": float(value) for name, value in fit.aux.items()},
        }


@dataclass(eq=False, repr=False, kw_only=True)
class GLMRegressor(_Unpenalized, Regressor):
    """A generalised linear model of any `family`; `tol` and `max_iter` are those of `jd.fit`.

    Fitting sets `coef_`, `intercept_`, `status_`, `n_iter_` and the family's estimated parameters,
    such as `theta_`. A feature that earlier ones reproduce gets 0, with a `FitWarning`.

    >>> from jaxdev.sklearn import GLMRegressor
    >>> GLMRegressor().fit([[0], [0], [1], [1]], [1, 3, 7, 9]).predict([[0], [2]]).round(6)
    array([ 2., 14.])
    """


@dataclass(eq=False, repr=False, kw_only=True)
class GLMClassifier(_Unpenalized, Classifier):
    """Logistic regression without a penalty, or the binomial model of another `link`.

    Several classes get the multinomial model, whose rows of `coef_` sum to 0. With another `link`,
    `firth=True` or `multi_class="ovr"`, each class is fitted against the rest instead.

    Separated classes have no maximum-likelihood estimate. `firth="auto"` then takes Firth's, which
    is finite, for each class against the rest, with a `FitWarning`; True always takes it, and False
    never does. Fitting sets `classes_`, `coef_` and `intercept_`, and `status_` and `n_iter_` with
    an entry for each model. `family_` says which model it was.
    """

    firth: bool | str = "auto"
    multi_class: str = "auto"

    def _fit_classes(self, data: TrainingData, y: Array) -> Self:
        require_choice("multi_class", self.multi_class, ["auto", "ovr"])
        if self.firth not in (True, False, "auto"):
            raise ValueError(f'`firth` must be True, False or "auto", not {self.firth!r}.')
        is_multinomial = self.multi_class == "auto" and self.link == "logit"
        if len(self.classes_) == 2 or not is_multinomial or self.firth not in (False, "auto"):
            return super()._fit_classes(data, y)
        joint = replace(data, family=Multinomial(len(self.classes_)))
        # A class that is not among `classes_` occurs only in rows that do not count.
        model, limits = self._prepare_fit(joint, np.searchsorted(self.classes_[:-1], y))
        fit = estimate_model(model, **limits)
        if self.firth and fit.status == Status.SEPARATED:
            emit_fit_warning(
                "The classes are separated, so the multinomial likelihood has no finite maximum. "
                "Each class is fitted against the rest instead, by Firth's estimate if need be."
            )
            return super()._fit_classes(data, y)
        attributes = self._read_estimate(joint, fit)
        coef = np.pad(attributes.pop("coef_"), ((1, 0), (0, 0)))
        attributes = {name: np.array([value]) for name, value in attributes.items()}
        self.family_ = joint.family
        return self._set_attributes(attributes | {"coef_": coef - coef.mean(0)})

    def _estimate_model(self, model: Model, limits: dict[str, Any]) -> Estimate:
        if self.firth in (False, "auto"):
            fit = estimate_model(model, **limits)
            if not self.firth or fit.status != Status.SEPARATED:
                return fit
            emit_fit_warning(
                "The classes are separated, so the likelihood has no finite maximum. Firth's "
                "estimate is used instead; firth=True asks for it without this warning."
            )
        return estimate_firth(model, **limits)


@dataclass(eq=False, repr=False, kw_only=True)
class _Penalized(LinearEstimator):
    """What the estimators share whether their `alpha` is given or chosen."""

    l1_ratio: float = 1.0
    penalty_factor: Any = None
    standardize: bool = True
    tol: float | None = None

    def _make_path_options(self, data: TrainingData) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("l1_ratio", "standardize", "tol")}
        if self.penalty_factor is None:
            return options
        factors = read_numbers(self.penalty_factor, "penalty_factor")
        if factors.shape != (len(data.features),):
            raise ValueError(
                f"`penalty_factor` has shape {factors.shape}, but needs one entry for each of the "
                f"{len(data.features)} features."
            )
        # Factors are rescaled by their mean, which the padding must therefore keep.
        return options | {"penalty_factor": np.pad(factors, (0, data.padding_count), "mean")}

    def _get_attributes(self, data: TrainingData, fit: LassoSolution) -> Attributes:
        if not has_maximum(fit.status):
            raise ValueError(
                f"No penalised solution was found for {data.family!r}. Try a larger `alpha` "
                "or another link."
            )
        return {
            "coef_": data.remove_padding(fit.coef),
            "status_": fit.status,
            **{f"{name}_": float(fit.aux[name]) for name in data.family.auxiliary_parameters},
        }

    def _fit_response(self, data: TrainingData, y: Array) -> Attributes:
        if not isinstance(self.alpha, numbers.Real) or not 0 <= float(self.alpha) < np.inf:
            raise ValueError(f"`alpha` must be a number that is zero or more, not {self.alpha!r}.")
        path = lasso_path(data.make_model(y), lambdas=[self.alpha], **self._make_path_options(data))
        return self._get_attributes(data, path.lowest(np.zeros(1)))


@dataclass(eq=False, repr=False, kw_only=True)
class LassoRegressor(_Penalized, Regressor):
    """The LASSO or elastic net of any smooth `family`, at the lambda `alpha`.

    The objective and the other options are those of `jd.lasso_path`. With `standardize=False` the
    Gaussian's is that of scikit-learn's `ElasticNet`. Fitting sets `coef_`, `intercept_`,
    `status_` and the parameters that are estimated with them, such as `theta_`.
    """

    alpha: float = 0.01


@dataclass(eq=False, repr=False, kw_only=True)
class LassoClassifier(_Penalized, Classifier):
    """Penalised logistic regression, or that of another `link`, with `LassoRegressor`'s options.

    Fitting sets `classes_`, and `coef_`, `intercept_` and `status_` with a row per binomial model.
    """

    alpha: float = 0.01


@dataclass(eq=False, repr=False, kw_only=True)
class _CrossValidated(_Penalized):
    alphas: Any = 100
    alpha_min_ratio: float = 1e-3
    cv: Any = 5
    rule: str = "min"

    def _make_fold_labels(self, data: TrainingData) -> Array:
        """The fold in which `cv` leaves out each row."""
        splitter = check_cv(self.cv, data.y, classifier=is_classifier(self))
        rows = np.arange(len(data.y))
        splits = [(rows[a], rows[b]) for a, b in splitter.split(data.X, data.y)]
        tests = [test for _, test in splits]
        unions = [np.concatenate(parts) for parts in (*splits, tests)] if splits else [rows[:0]]
        if not all(np.array_equal(np.sort(union), rows) for union in unions):
            raise ValueError(
                "`cv` must leave out every row exactly once, and train on all the others, as "
                "KFold does. For other splits, search over `alpha` with GridSearchCV."
            )
        return np.repeat(np.arange(len(tests)), list(map(len, tests)))[np.argsort(unions[-1])]

    def _fit_responses(self, data: TrainingData, responses: list[Array]) -> list[Attributes]:
        require_choice("rule", self.rule, ["min", "1se"])
        grid = {"lambdas": self.alphas}
        if isinstance(self.alphas, numbers.Integral):
            grid = {"n_lambdas": self.alphas, "lambda_min_ratio": self.alpha_min_ratio}
        options = {"folds": self._make_fold_labels(data), **grid, **self._make_path_options(data)}
        results = []
        for y in responses:
            cv = lasso_cv(data.make_model(y), **options)
            best = cv.best(self.rule)
            curve = {"alphas_": cv.lambdas, "cv_deviance_": cv.mean, "cv_se_": cv.se}
            results.append(self._get_attributes(data, best) | {"alpha_": best.lam} | curve)
        return results


@dataclass(eq=False, repr=False, kw_only=True)
class LassoCVRegressor(_CrossValidated, Regressor):
    """`LassoRegressor` at the `alpha` that `jd.lasso_cv` chooses, by the `rule` "min" or "1se".

    `alphas` is a list, or how many to try between the one at which the first slope enters and
    `alpha_min_ratio` of that. `cv` is a count, a splitter or a list of splits, and must leave out
    every row once. Fitting also sets `alpha_`, `alphas_`, `cv_deviance_` and `cv_se_`.
    """


@dataclass(eq=False, repr=False, kw_only=True)
class LassoCVClassifier(_CrossValidated, Classifier):
    """`LassoClassifier` with the options of `LassoCVRegressor`.

    A count of folds is stratified. Of several classes, each gets its own `alpha_`.
    """
