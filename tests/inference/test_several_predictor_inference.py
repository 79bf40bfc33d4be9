"""Inference for models with several linear predictors: what works, and what is refused."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

import jaxdev as jd

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 2))
CLASSES = np.argmax(np.c_[np.zeros(80), X] + RNG.gumbel(size=(80, 3)), 1)
Y = X[:, 0] + np.exp(X[:, 1] / 2) * RNG.normal(size=80)


def fit_gaussian(mean_design, scale_design=None, y=Y):
    designs = None if scale_design is None else {"scale": scale_design}
    return jd.fit(jd.Model(mean_design, y, "gaussian", designs=designs))


@pytest.fixture(scope="module")
def multinomial():
    return jd.fit(jd.Model(X, CLASSES, "multinomial"))


def test_multinomial_inference_matches_statsmodels(multinomial):
    reference = sm.MNLogit(CLASSES, sm.add_constant(X)).fit(disp=False)
    null = jd.null_model(multinomial)
    test = jd.lr_test(null, multinomial)
    assert_allclose([test.statistic, test.df], [reference.llr, 4], rtol=1e-6)
    assert_allclose(jd.compare({"a": multinomial, "b": null})["aic"]["a"], reference.aic)
    intervals = multinomial.confint(method="wald")
    assert_allclose(intervals, reference.conf_int().reshape(-1, 2), rtol=1e-4)
    assert_allclose(jd.wald_test(multinomial, "2~x1 = 0").pvalue, reference.pvalues[1, 1], 1e-4)


def test_constant_scale_is_nested_in_a_scale_predictor():
    small, big = fit_gaussian(X[:, :1]), fit_gaussian(2 * X[:, :1] + 1, X[:, 1:])
    scales = np.exp(big.coef[2] + big.coef[3] * X[:, 1])
    expected = 2 * (stats.norm.logpdf(Y, big.fitted, scales).sum() - small.loglik)
    test = jd.lr_test(small, big)
    assert_allclose([test.statistic, test.df], [expected, 1])


def test_each_predictor_must_be_nested():
    big = fit_gaussian(X[:, :1], X)
    assert jd.lr_test(fit_gaussian(X[:, :1], X[:, 1:]), big).df == 1
    for small in (fit_gaussian(X[:, 1:]), fit_gaussian(X[:, :1], X[:, 1:] ** 2)):
        with pytest.raises(ValueError, match="not nested"):
            jd.lr_test(small, big)
    with pytest.raises(ValueError, match="responses differ"):
        jd.lr_test(fit_gaussian(X[:, :1], y=Y[::-1]), big)


def test_what_has_no_meaning_is_refused(multinomial):
    null, small, big = jd.null_model(multinomial), fit_gaussian(X), fit_gaussian(X, X[:, 1:])
    refusals = {
        "negative binomial fits": lambda: jd.moderated_test(null, multinomial),
        "different scales": lambda: jd.f_test(small, big),
        "deviance cannot test": lambda: jd.goodness_of_fit(multinomial, method="chi2"),
        "tests nothing": lambda: jd.lr_test(null, jd.saturated_model(multinomial)),
        "no leverage": lambda: big.robust("HC3"),
    }
    for pattern, operation in refusals.items():
        with pytest.raises(ValueError, match=pattern):
            operation()


@pytest.mark.slow
def test_score_test_of_a_constant_scale():
    small, big = fit_gaussian(X[:, :1]), fit_gaussian(X[:, :1], X[:, 1:])

    def compute_loglik(point):
        means, log_scales = point[0] + point[1] * X[:, 0], point[2] + point[3] * X[:, 1]
        return stats.norm.logpdf(Y, means, np.exp(log_scales)).sum()

    point = np.array([*small.coef, np.log(small.aux["scale"]), 0.0])
    score = approx_fprime(point, compute_loglik, 1e-5, centered=True)
    expected = score @ np.linalg.solve(-approx_hess3(point, compute_loglik, 1e-3), score)
    test = jd.score_test(small, big)
    assert_allclose([test.statistic, test.df], [expected, 1], rtol=1e-4)


@pytest.mark.slow
def test_a_collapsed_scale_gives_no_test():
    with pytest.warns(jd.FitWarning):
        collapsed = fit_gaussian(X[:, :1], np.eye(80, 1))
    assert np.isnan(jd.lr_test(fit_gaussian(X[:, :1]), collapsed).pvalue)
    assert jd.drop1(collapsed)["pvalue"].isna().all()


@pytest.mark.slow
def test_different_censoring_is_different_data():
    plain, flags = fit_gaussian(X[:, :1]), 1.0 * (Y > 1)
    first, second = (jd.fit(jd.Model(X, Y, censored=each)) for each in (flags, 0 * flags))
    assert jd.lr_test(plain, second).df == 1
    for other in (plain, second):
        with pytest.raises(ValueError, match="censoring"):
            jd.compare({"a": first, "b": other})


@pytest.mark.slow
def test_an_offset_in_a_parameter_formula_counts_for_nesting():
    def fit_scale(formula):
        data = {"y": Y, "a": X[:, 0], "b": X[:, 1]}
        return jd.glm("y ~ a", data, formulas={"scale": formula})

    small = fit_scale("~ offset(b / 2)")
    assert jd.lr_test(small, fit_scale("~ b")).df == 1
    with pytest.raises(ValueError, match="not nested"):
        jd.lr_test(small, fit_scale("~ a"))
