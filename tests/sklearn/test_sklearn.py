"""The scikit-learn estimators, against scikit-learn and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit, logit
from sklearn import linear_model
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.model_selection import GridSearchCV, KFold, TimeSeriesSplit
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import check_estimator
from sklearn.utils.validation import check_is_fitted

import jaxdev as jd
from jaxdev.sklearn import (
    GLMClassifier,
    GLMRegressor,
    LassoClassifier,
    LassoCVClassifier,
    LassoCVRegressor,
    LassoRegressor,
)


@pytest.fixture
def X(rng):
    return rng.normal(size=(120, 5)) * [1, 2, 0.5, 1, 3] + [0, 1, 0, -2, 0]


@pytest.fixture
def y(X, rng):
    return X[:, 0] - X[:, 2] + rng.normal(size=len(X))


@pytest.mark.filterwarnings("ignore::jaxdev.FitWarning")
@pytest.mark.parametrize(
    "estimator",
    [GLMRegressor(), LassoRegressor(), LassoClassifier()]
    + [
        pytest.param(estimator, marks=pytest.mark.slow)
        for estimator in (
            GLMClassifier(),
            LassoCVRegressor(),
            LassoCVClassifier(),
            GLMRegressor("poisson"),
            GLMClassifier("probit"),
            LassoRegressor("gamma", l1_ratio=0.5),
        )
    ],
    ids=repr,
)
def test_estimators_pass_check_estimator(estimator):
    results = check_estimator(estimator, on_skip=None)
    skipped = {result["check_name"] for result in results if result["status"] != "passed"}
    assert len(results) > 40
    assert skipped <= {"check_array_api_input"}


@pytest.mark.parametrize("intercept", [True, False])
def test_poisson_with_exposure_matches_sklearn(X, rng, intercept):
    exposure = rng.uniform(0.1, 3, len(X))
    rate = rng.poisson(exposure * np.exp(X[:, 0] / 2)) / exposure
    estimator = GLMRegressor("poisson", fit_intercept=intercept).fit(X, rate, exposure)
    reference = linear_model.PoissonRegressor(
        alpha=0, fit_intercept=intercept, solver="newton-cholesky", tol=1e-12
    ).fit(X, rate, exposure)
    assert_allclose(estimator.coef_, reference.coef_, rtol=1e-7)
    assert_allclose(estimator.predict(X[:7]), reference.predict(X[:7]), rtol=1e-7)
    assert_allclose(
        clone(estimator).fit(X, rate, exposure * 1e-12).coef_, estimator.coef_, rtol=1e-7
    )


def test_an_estimated_scale_counts_weights_as_repeats(X, y, rng):
    counts = rng.integers(0, 4, len(y))
    repeated = sm.OLS(y.repeat(counts), sm.add_constant(X.repeat(counts, 0))).fit()
    assert_allclose(GLMRegressor().fit(X, y, counts).scale_, np.sqrt(repeated.ssr / counts.sum()))


@pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")
def test_several_classes_are_multinomial(X, y):
    labels = np.array(["low", "middle", "top"])[np.digitize(y, [-1, 1])]
    estimator = GLMClassifier().fit(X, labels)
    reference = linear_model.LogisticRegression(C=1e15, solver="newton-cg", tol=1e-12)
    reference.fit(X, labels)
    assert_allclose(estimator.predict_proba(X), reference.predict_proba(X), rtol=1e-6)
    assert_allclose(estimator.coef_, reference.coef_, atol=1e-6)
    assert_array_equal(estimator.predict(X), reference.predict(X))


@pytest.mark.slow
def test_separated_classes_are_fitted_against_the_rest(X):
    labels = np.digitize(X[:, 0], [-0.5, 0.5])
    with pytest.warns(jd.FitWarning, match="separated"):
        estimator = GLMClassifier().fit(X, labels)
    assert_allclose(estimator.coef_[0], GLMClassifier(firth=True).fit(X, labels == 0).coef_[0])


@pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")
def test_several_classes_can_be_one_against_the_rest(X, y):
    labels = np.array(["low", "middle", "top"])[np.digitize(y, [-1, 1])]
    estimator = GLMClassifier(multi_class="ovr").fit(X, labels)
    logistic = linear_model.LogisticRegression(C=1e15, solver="newton-cholesky", tol=1e-12)
    reference = OneVsRestClassifier(logistic).fit(X, labels)
    assert_allclose(estimator.predict_proba(X), reference.predict_proba(X), rtol=1e-7)
    assert_array_equal(estimator.predict(X), reference.predict(X))
    assert estimator.coef_.shape == (3, 5)


def test_an_asymmetric_link_decides_at_even_odds(X, y):
    estimator = GLMClassifier("cloglog").fit(X, y > 0)
    family = sm.families.Binomial(sm.families.links.CLogLog())
    expected = sm.GLM(y > 0, sm.add_constant(X), family).fit(tol=1e-14).fittedvalues
    assert_allclose(estimator.predict_proba(X)[:, 1], expected, rtol=1e-6)
    is_interior = (expected > 0.01) & (expected < 0.99)
    assert_allclose(
        estimator.decision_function(X[is_interior]), logit(expected[is_interior]), atol=1e-6
    )
    assert_array_equal(estimator.predict(X), expected > 0.5)


@pytest.mark.slow
def test_separated_classes_get_firths_estimate():
    X, y = np.repeat([[0.0], [1.0]], [4, 6], 0), np.repeat(["no", "yes"], [4, 6])
    with pytest.warns(jd.FitWarning, match="Firth"):
        fitted = GLMClassifier().fit(X, y)
    # In a two-by-two table, Firth's estimate adds a half to each cell.
    assert_allclose(fitted.predict_proba([[0], [1]])[:, 1], [0.5 / 5, 6.5 / 7])
    with pytest.warns(jd.FitWarning, match="separated"):
        limit = GLMClassifier(firth=False).fit(X, y)
    assert_allclose(limit.predict_proba([[0], [1]]), np.eye(2), atol=1e-7)
    assert limit.status_ == jd.Status.SEPARATED


def test_one_hot_columns_in_a_pipeline_keep_names_and_predict(X, y, rng):
    table = pd.DataFrame({"dose": X[:, 0], "ward": rng.choice(["east", "north", "west"], len(y))})
    encoder = make_column_transformer(
        (OneHotEncoder(sparse_output=False), ["ward"]),
        remainder="passthrough",
        verbose_feature_names_out=False,
    )
    estimator = make_pipeline(encoder, GLMRegressor()).set_output(transform="pandas")
    with pytest.warns(jd.FitWarning, match="get 0: ward_west"):
        estimator.fit(table, y)
    reference = make_pipeline(clone(encoder), linear_model.LinearRegression()).fit(table, y)
    assert_allclose(estimator.predict(table), reference.predict(table))
    assert list(estimator[-1].feature_names_in_) == ["ward_east", "ward_north", "ward_west", "dose"]
    with pytest.raises(ValueError, match="same order"):
        estimator[-1].predict(estimator[0].transform(table).iloc[:, ::-1])


def test_lasso_matches_sklearn(X, y, rng):
    weights, factors = rng.uniform(0, 2, len(y)), np.array([0.5, 1, 2, 1, 3])
    estimator = LassoRegressor(alpha=0.1, penalty_factor=factors, standardize=False).fit(
        X, y, weights
    )
    scales = factors / factors.mean()
    reference = linear_model.Lasso(0.1, tol=1e-14).fit(X / scales, y, weights)
    assert 0 < np.count_nonzero(estimator.coef_) < 5
    assert_allclose(estimator.coef_, reference.coef_ / scales, rtol=1e-7)
    assert_allclose(estimator.intercept_, reference.intercept_, rtol=1e-7)


def test_the_logistic_lasso_meets_its_optimality_conditions(X, y):
    fitted = LassoClassifier(alpha=0.05).fit(X, y > 0)
    coef, errors = fitted.coef_[0], (y > 0) - expit(X @ fitted.coef_[0] + fitted.intercept_)
    gradient = errors @ (X / X.std(0)) / len(y)
    assert 0 < np.count_nonzero(coef) < 5
    assert_allclose(gradient[coef != 0], 0.05 * np.sign(coef[coef != 0]), rtol=1e-6)
    assert (abs(gradient[coef == 0]) < 0.05).all()


def test_cross_validation_matches_sklearn(X, y):
    folds = KFold(4, shuffle=True, random_state=0)
    estimator = LassoCVRegressor(cv=folds, standardize=False).fit(X, y)
    reference = linear_model.LassoCV(cv=folds, tol=1e-14).fit(X, y)
    assert_allclose(estimator.alphas_, reference.alphas_)
    assert_allclose(estimator.cv_deviance_, reference.mse_path_.mean(1))
    assert_allclose(estimator.alpha_, reference.alpha_)
    assert_allclose(estimator.predict(X), reference.predict(X), rtol=1e-6)
    assert estimator.set_params(rule="1se").fit(X, y).alpha_ > reference.alpha_


def test_a_search_over_features_and_penalties_compiles_once(X, y, compilations):
    pipeline = make_pipeline(SelectKBest(f_regression, k=1), LassoRegressor())
    pipeline.fit(X, y).predict(X)
    grid = {"selectkbest__k": [1, 2, 4], "lassoregressor__alpha": [0.01, 1.0]}
    with compilations() as compiled_programs:
        search = GridSearchCV(pipeline, grid, cv=7).fit(X, y, lassoregressor__sample_weight=y**0)
    assert not compiled_programs
    assert search.best_params_["lassoregressor__alpha"] == 0.01


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (GLMRegressor("poison"), "Did you mean 'poisson'"),
        (GLMRegressor("gamma"), "`y`"),
        (GLMRegressor(jd.NegativeBinomial([1.0, 2.0])), "single numbers"),
        (GLMRegressor(jd.Psychometric(guess=0.5)), "jd.psychometric"),
        (GLMRegressor(jd.Psychometric(guess=jd.bounded(0.4, 0, 0.5))), "jd.psychometric"),
        (GLMRegressor("multinomial"), "one linear predictor"),
        (LassoRegressor(jd.Multinomial(3)), "one linear predictor"),
        (LassoCVRegressor("multinomial"), "one linear predictor"),
        (GLMClassifier("log"), "outside 0 to 1"),
        (GLMClassifier(firth="yes"), "`firth`"),
        (LassoRegressor(alpha=-1), "`alpha`"),
        (LassoRegressor(penalty_factor=[1, 2]), "each of the 5 features"),
        (LassoCVClassifier(cv=TimeSeriesSplit()), "GridSearchCV"),
        (LassoCVRegressor(rule="1SE"), "Did you mean '1se'"),
    ],
)
def test_errors_name_the_invalid_option(estimator, message, X, y):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, (y > 0).astype(int))


def test_refit_clears_earlier_attributes(rng):
    X = pd.DataFrame(rng.normal(size=(40, 2)), columns=["a", "b"])
    counts = rng.poisson(3, 40)
    estimator = GLMRegressor().fit(X, counts)
    expected = estimator.predict(X)
    estimator.set_params(family="poisson", fit_intercept=False)
    assert (estimator.predict(X) == expected).all()
    estimator.fit(X.to_numpy(), counts)
    assert vars(estimator).keys() == vars(clone(estimator).fit(X.to_numpy(), counts)).keys()
    with pytest.raises(ValueError, match="must be"):
        estimator.fit(X, -counts)
    with pytest.raises(NotFittedError):
        check_is_fitted(estimator)


def test_sparse_matrix_too_large_to_make_dense_is_refused():
    X = sparse.eye_array(10**6, format="csr")
    with pytest.raises(ValueError, match="made dense"):
        GLMRegressor().fit(X, np.arange(10**6))
