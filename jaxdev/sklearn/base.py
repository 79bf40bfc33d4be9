"""scikit-learn's estimator protocol: input validation, fitted attributes and predictions."""

import contextlib
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxdev.arrays import Array
from jaxdev.errors import DataError
from jaxdev.execution import Block, Members, Rows, StaticFunction, map_members
from jaxdev.execution.planning import pad_column_count
from jaxdev.families import as_family
from jaxdev.families.counts import Binomial
from jaxdev.inference.new_rows import has_plain_mean
from jaxdev.likelihood.family import Family
from jaxdev.memory import require_memory
from jaxdev.model import Model

#: One response's results by attribute. "coef_" has the intercept first.
Attributes = dict[str, Any]
_INPUT_OPTIONS = {"accept_sparse": "csr", "dtype": np.float64}


def _convert_sample_weight(sample_weight: Any, row_count: int) -> Array:
    """How often each row counts. It is never None, so weights need no code of their own."""
    if sample_weight is None:
        return np.ones(row_count)
    if np.ndim(sample_weight := np.asarray(sample_weight)) == 0:
        sample_weight = np.full(row_count, sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise DataError(f"`sample_weight` has shape {weights.shape}, but `X` has {row_count} rows.")
    if weights.min() < 0 or weights.max() == 0:
        raise DataError("`sample_weight` must not be negative, nor zero in every row.")
    # Weights with a mean below 1 are proportions, and as counts they would leave too few rows.
    return weights / min(weights[weights > 0].mean(), 1.0)


@dataclass(frozen=True)
class TrainingData:
    """Validated data. Columns of zeros pad `X`, so that searches over features compile once."""

    X: Array
    #: The response, or each row's class as a number.
    y: Array
    frequency: Array
    family: Family
    intercept: bool
    features: list[str]

    @classmethod
    def from_data(cls, estimator: Any, X: Any, y: Array, frequency: Array) -> Self:
        """The data that `estimator` has just validated, with its `family_`."""
        if not isinstance(intercept := estimator.fit_intercept, bool | np.bool_):
            raise ValueError(f"`fit_intercept` must be True or False, not {intercept!r}.")
        row_count, column_count = X.shape
        if hasattr(X, "toarray"):
            # The dense matrix and one working copy, of 8 bytes an entry.
            require_memory(
                16 * row_count * column_count,
                f"A sparse `X` of {row_count:,} x {column_count:,}, made dense for fitting,",
                "Select fewer features first, or use an estimator for sparse data.",
            )
            X = X.toarray()
        if padding := pad_column_count(row_count, column_count) - column_count:
            X = np.pad(X, ((0, 0), (0, padding)))
        features = getattr(estimator, "feature_names_in_", [f"x{k}" for k in range(column_count)])
        return cls(X, y, frequency, estimator.family_, bool(intercept), list(features))

    @property
    def padding_count(self) -> int:
        """The number of columns of zeros."""
        return int(self.X.shape[1]) - len(self.features)

    def make_model(self, y: Array) -> Model:
        """The model of one response."""
        model = Model(self.X, y, self.family, frequency=self.frequency, intercept=self.intercept)
        if model.rank:
            raise ValueError("The parameters of an estimator's family must be single numbers.")
        return model

    def remove_padding(self, coef: Array) -> Array:
        """The intercept, 0 if there is none, and the slopes of the features."""
        coef = coef if self.intercept else np.append(0.0, coef)
        return np.array(coef[: 1 + len(self.features)])


def _compute_mean(block: Block, family: Family) -> Array:
    return family.link.mean(block.columns)


def _compute_log_probabilities(block: Block, family: Family) -> tuple[Array, Array]:
    return family.link.log_probabilities(block.columns)


def _map_rows(rows: Rows, family: Family, function: StaticFunction) -> Any:
    return rows.collect(function, family)


# A dataclass has the constructor that scikit-learn requires: one that only stores its arguments.
@dataclass(eq=False, repr=False, kw_only=True)
class LinearEstimator(BaseEstimator):
    """An estimator whose predictions are a link of `X @ coef_.T + intercept_`."""

    fit_intercept: bool = True

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. A `sample_weight` of k counts as k copies of its row.

        Nothing of an earlier fit is kept, and after an error the estimator is not fitted.
        """
        self._clear_fitted_attributes()
        try:
            return self._fit_data(X, y, sample_weight)
        except BaseException:
            self._clear_fitted_attributes()
            raise

    def _clear_fitted_attributes(self) -> None:
        for name in [name for name in vars(self) if name.endswith("_") and name[0] != "_"]:
            delattr(self, name)

    def _fit_data(self, X: Any, y: Any, sample_weight: Any) -> Self:
        """Validate the data, and set the fitted attributes."""
        raise NotImplementedError

    def _fit_response(self, data: TrainingData, y: Array) -> Attributes:
        """The fit of one response."""
        raise NotImplementedError

    def _fit_responses(self, data: TrainingData, responses: list[Array]) -> list[Attributes]:
        # Sequentially, since a batch would need another compilation.
        return [self._fit_response(data, y) for y in responses]

    def _set_attributes(self, attributes: Attributes) -> Self:
        coef = attributes["coef_"]
        self.__dict__.update(attributes, intercept_=coef[..., 0][()], coef_=coef[..., 1:])
        return self

    def _compute_predictors(self, X: Any) -> Array:
        check_is_fitted(self, "coef_")
        return (
            validate_data(self, X, reset=False, **_INPUT_OPTIONS) @ self.coef_.T + self.intercept_
        )

    def _apply_link(self, function: Any, X: Any) -> Array:
        """`function` of the predictors. `map_members` pads them, so few lengths compile."""
        eta = self._compute_predictors(X)
        members = Members(np.ravel(eta), self.family_, None, 0)
        values = map_members(_map_rows, members, StaticFunction(function), per_row=True)
        return np.array(values).reshape(np.shape(values)[:-1] + eta.shape)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


@dataclass(eq=False, repr=False, kw_only=True)
class Regressor(RegressorMixin, LinearEstimator):
    """A model of any family."""

    family: str | Family = field(default="gaussian", kw_only=False)

    def _fit_data(self, X: Any, y: Any, sample_weight: Any) -> Self:
        X, y = validate_data(self, X, y, y_numeric=True, **_INPUT_OPTIONS)
        self.family_ = family = as_family(self.family)
        if len(family.predictors) != 1 or family.is_categorical:
            raise ValueError(
                f"{type(self).__name__} needs a family with one linear predictor and a numeric "
                f"response, which {family!r} is not. Use jd.fit, or a classifier for classes."
            )
        if not has_plain_mean(family) and not family.rate_ranges:
            raise ValueError(
                f"{type(self).__name__} predicts from the linear predictor alone, but the mean of "
                f"{family!r} depends on other parameters. Use jd.fit."
            )
        if family.rate_ranges and (family.fixed_parameters or family.auxiliary_parameters):
            raise ValueError("No estimator has a guess or a lapse rate. Use jd.psychometric.")
        data = TrainingData.from_data(self, X, y, _convert_sample_weight(sample_weight, len(y)))
        return self._set_attributes(*self._fit_responses(data, [y]))

    def predict(self, X: Any) -> Array:
        """The mean response of each row."""
        return self._apply_link(_compute_mean, X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # An unknown family is for `fit` to report.
        with contextlib.suppress(ValueError):
            tags.target_tags.positive_only = as_family(self.family).mean_range[0] >= 0
        return tags


@dataclass(eq=False, repr=False, kw_only=True)
class Classifier(ClassifierMixin, LinearEstimator):
    """A binomial model of two classes, or one for each of several against the rest."""

    link: Any = field(default="logit", kw_only=False)

    def _fit_data(self, X: Any, y: Any, sample_weight: Any) -> Self:
        X, y = validate_data(self, X, y, **_INPUT_OPTIONS)
        check_classification_targets(y)
        self.family_: Family = Binomial(link=self.link)
        if self.family_.has_finite_bounds and self.family_.link.mean_range is not None:
            raise ValueError(
                f"The {self.link!r} link can predict a probability outside 0 to 1. A classifier "
                "takes logit, probit, cloglog, loglog or cauchit."
            )
        frequency = _convert_sample_weight(sample_weight, len(y))
        self.classes_ = np.unique(y[frequency > 0])
        if len(self.classes_) < 2:
            raise DataError(f"The rows that count hold only one class: {self.classes_[0]}.")
        return self._fit_classes(
            TrainingData.from_data(self, X, np.unique_inverse(y)[1], frequency), y
        )

    def _fit_classes(self, data: TrainingData, y: Array) -> Self:
        successes = self.classes_[1:] if len(self.classes_) == 2 else self.classes_
        results = self._fit_responses(data, [y == label for label in successes])
        attributes = {name: np.array([row[name] for row in results]) for name in results[0]}
        return self._set_attributes(attributes)

    def decision_function(self, X: Any) -> Array:
        """The log odds of the second class, (rows,), or of each against the rest, (rows, k).

        The multinomial model gives the logits of its softmax.
        """
        check_is_fitted(self, "coef_")
        if self.family_.is_categorical:
            return self._compute_predictors(X)
        log_odds = np.subtract(*self._apply_link(_compute_log_probabilities, X))
        return log_odds[:, 0] if len(self.classes_) == 2 else log_odds

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithms of `predict_proba`, which stay finite where that underflows."""
        check_is_fitted(self, "coef_")
        if self.family_.is_categorical:
            return log_softmax(self._compute_predictors(X), 1)
        success, failure = self._apply_link(_compute_log_probabilities, X)
        return np.hstack([failure, success]) if len(self.classes_) == 2 else log_softmax(success, 1)

    def predict_proba(self, X: Any) -> Array:
        """Each class's probability, (rows, classes). Several are rescaled to sum to 1."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> Array:
        """The most probable class of each row."""
        log_odds = self.decision_function(X)
        indices = log_odds.argmax(1) if log_odds.ndim == 2 else (log_odds > 0).astype(int)
        return self.classes_[indices]
