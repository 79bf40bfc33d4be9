"""Results of the multinomial and of the Gaussian with a design for its scale."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxdev as jd
from jaxdev.inference import estimation

pytestmark = pytest.mark.filterwarnings("ignore::jaxdev.FitWarning")
RNG = np.random.default_rng(5)
X, Z, NEW = RNG.normal(size=(60, 2)), RNG.normal(size=(60, 1)), RNG.normal(size=(5, 2))
CLASSES = (np.c_[np.zeros(60), X] + RNG.gumbel(size=(2, 60, 3))).argmax(-1)
RESPONSE = 1 + X @ [1.0, -0.5] + np.exp(0.5 * Z[:, 0]) * RNG.normal(size=60)


def fit_multinomial(X, y, **options):
    return jd.fit(jd.Model(X, y, jd.Multinomial(3), **options))


def fit_reference(X, y):
    return sm.MNLogit(y, sm.add_constant(X)).fit(disp=False)


def fit_scale(X, Z, **options):
    return jd.fit(jd.Model(X, RESPONSE, designs={"scale": Z}, **options))


def assert_matches_reference(fit, y):
    expected = fit_reference(X, y)
    assert_allclose(
        fit.table(),
        np.stack(
            [
                a.T.ravel()
                for a in (expected.params, expected.bse, expected.tvalues, expected.pvalues)
            ],
            -1,
        ),
        rtol=1e-6,
    )
    assert_allclose(fit.fitted, expected.predict(), rtol=1e-6)
    assert_allclose(fit.predict(kind="link"), expected.fittedvalues, rtol=1e-6)
    assert_allclose(fit.predict(NEW), expected.predict(sm.add_constant(NEW)), rtol=1e-6)
    assert_allclose([fit.aic, fit.bic], [expected.aic, expected.bic])
    assert_allclose(fit.null_loglik, expected.llnull, rtol=1e-7)
    assert_allclose(fit.null_deviance - fit.deviance, expected.llr, rtol=1e-6)
    assert (fit.df_resid, fit.df_null - fit.df_resid) == (expected.df_resid, expected.df_model)


def test_multinomial_matches_statsmodels():
    fit = fit_multinomial(pd.DataFrame(X, columns=["a", "b"]), CLASSES[0])
    assert_matches_reference(pickle.loads(pickle.dumps(fit)), CLASSES[0])
    assert_allclose(fit.predict({"b": NEW[:, 1], "a": NEW[:, 0]}), fit.predict(NEW))
    assert fit.null.names == ["1~Intercept", "2~Intercept"]
    assert_allclose(fit.null.predict(NEW), [np.bincount(CLASSES[0]) / 60] * 5)
    assert f"{fit.null_deviance:.5g} on 58 df" in fit.summary()
    assert "2~b" in fit._repr_html_()
    assert "60 rows" in repr(fit)


def test_a_multinomial_batch_matches_its_members():
    fits = fit_multinomial(X, CLASSES)
    assert_matches_reference(fits[1], CLASSES[1])
    assert_allclose(fits.fitted[1], fits[1].fitted)
    assert_allclose(fits.predict(NEW, kind="link")[1], fits[1].predict(NEW, kind="link"))
    assert_allclose(fits.null_deviance[1], fits[1].null_deviance)
    assert_allclose(fits.table()["se"], fits.se.ravel())
    assert "2 of shape (2,)" in fits.summary()
    shapes = jax.eval_shape(lambda fits: (fits.predict(NEW), fits.null.coef), fits)
    assert [each.shape for each in shapes] == [(2, 5, 3), (2, 2)]


def test_the_null_model_of_a_large_design_omits_the_incomplete_rows(monkeypatch):
    monkeypatch.setattr(estimation, "_MAX_MASKED_REFIT_ENTRIES", 0)
    fit = fit_multinomial(np.r_[[[np.nan, 0.0]], X[1:]], CLASSES[0])
    counts = np.bincount(CLASSES[0, 1:])
    assert_allclose(fit.null_loglik, special.xlogy(counts, counts / 59).sum())
    assert np.isnan(fit.fitted[0]).all()


def test_multinomial_prediction_outside_the_row_space_is_nan():
    fit = fit_multinomial(np.c_[X[:, 0], 1 + 2 * X[:, 0]], CLASSES[0])
    expected = fit_reference(X[:, 0], CLASSES[0]).predict([1.0, 0.5])
    assert_allclose(fit.predict([[0.5, 2.0], [0.5, 3.0]]), [*expected, [np.nan] * 3], rtol=1e-6)


def test_a_class_that_one_level_lacks_leaves_the_other_errors():
    is_level = (np.arange(60) < 20) & (CLASSES[0] != 2)
    fit = fit_multinomial(np.c_[X[:, 0], is_level], CLASSES[0])
    assert fit.status == jd.Status.SEPARATED
    assert_array_equal(np.isnan(fit.se), np.arange(6) == 5)
    assert_allclose(fit.fitted[is_level, 2], 0, atol=1e-7)
    assert_allclose(jd.wald_test(fit, np.eye(6)[1:2]).pvalue, fit.pvalues[1])
    assert np.isnan(jd.wald_test(fit, np.eye(6)[4:]).pvalue)


def test_scale_model_gives_the_mean_of_new_rows_and_its_null_model():
    fit = fit_scale(X, Z, offset=Z[:, 0])
    mean = sm.add_constant(X) @ fit.coef[:3] + Z[:, 0]
    log_scale = sm.add_constant(Z) @ fit.coef[3:]
    assert_allclose(fit.loglik, stats.norm.logpdf(RESPONSE, mean, np.exp(log_scale)).sum())
    assert_allclose(fit.fitted, mean)
    assert_allclose(fit.predict(kind="link"), mean)
    assert_allclose(fit.predict(kind="scale"), np.exp(log_scale))
    assert_allclose(fit.predict(NEW, offset=2), sm.add_constant(NEW) @ fit.coef[:3] + 2)
    assert_allclose(fit.null_loglik, sm.OLS(RESPONSE - Z[:, 0], np.ones(60)).fit().llf)
    assert fit.df_null == 58
    assert "deviance" not in fit.summary()
    with pytest.raises(ValueError, match="cannot be compared"):
        _ = fit.null_deviance
    with pytest.raises(ValueError, match="lack the columns of `designs"):
        fit.predict(NEW, kind="scale", offset=0)


@pytest.mark.slow
def test_an_aliased_scale_column_affects_only_the_scale():
    """The scale's column is 0 in every row of the second member that counts."""
    column, frequency = np.arange(60)[:, None] < 10, np.arange(60) >= np.array([[0], [10]])
    fits = fit_scale(X, 1.0 * column, frequency=1.0 * frequency)
    assert not np.isnan(fits.predict(kind="link")).any()
    assert_array_equal(np.isnan(fits.predict(kind="scale")), ~frequency)
    expected = sm.OLS(RESPONSE[10:], sm.add_constant(X[10:])).fit()
    assert_allclose(fits.predict(NEW)[1], expected.predict(sm.add_constant(NEW)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (jd.Fit.residuals, "classes are not numbers"),
        (jd.Fit.leverage, "multinomial"),
        (jd.Fit.cooks_distance, "multinomial"),
        (jd.Fit.threshold, "multinomial"),
        (jd.Fit.slope_interval, "multinomial"),
        (jd.Fit.predict_quantile, "have no order"),
        (jd.saturated_model, "tests nothing"),
        (lambda fit: jd.fit(fit.model, firth=True), "needs a model with one linear predictor"),
    ],
)
def test_operations_without_a_meaning_are_refused(call, message):
    with pytest.raises(ValueError, match=f"(?i){message}"):
        call(fit_multinomial(X, CLASSES[0]))


def test_multinomial_intervals_are_those_of_the_log_odds():
    fit = fit_multinomial(X, CLASSES[0])

    def compute_log_odds(coef):
        logits = np.c_[np.zeros(5), sm.add_constant(NEW) @ coef.reshape(2, 3).T]
        return special.logit(special.softmax(logits, 1))

    steps = 1e-6 * np.eye(6)
    changes = [compute_log_odds(fit.coef + h) - compute_log_odds(fit.coef - h) for h in steps]
    se = np.sqrt(np.einsum("irk,ij,jrk->rk", changes, fit.cov, changes)) / 2e-6
    limits = compute_log_odds(fit.coef)[..., None] + se[..., None] * stats.norm.ppf([0.025, 0.975])
    assert_allclose(fit.predict_interval(NEW), special.expit(limits), rtol=1e-6)


def test_multinomial_prediction_refuses_an_offset():
    with pytest.raises(jd.DataError, match="takes no `offset`"):
        fit_multinomial(X, CLASSES[0]).predict(NEW, offset=1.0)
