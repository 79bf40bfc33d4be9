"""Single fits against statsmodels, SciPy and closed forms."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxdev as jd

theirs, links = sm.families, sm.families.links
CASES = {
    "gaussian": (jd.Gaussian("log"), theirs.Gaussian(links.Log())),
    "binomial": (jd.Binomial("cloglog"), theirs.Binomial(links.CLogLog())),
    "poisson": (jd.Poisson("sqrt"), theirs.Poisson(links.Sqrt())),
    "gamma": (jd.Gamma(), theirs.Gamma(links.Log())),
    "inverse_gaussian": (jd.InverseGaussian(), theirs.InverseGaussian(links.Log())),
}


def compute_log_density(name, y, mean, weights, dispersion):
    phi = dispersion / weights
    return {
        "gaussian": lambda: stats.norm.logpdf(y, mean, np.sqrt(phi)),
        "binomial": lambda: stats.binom.logpmf(np.round(y * weights), weights, mean),
        "poisson": lambda: weights * stats.poisson.logpmf(y, mean),
        "gamma": lambda: stats.gamma.logpdf(y, 1 / phi, scale=mean * phi),
        "inverse_gaussian": lambda: stats.invgauss.logpdf(y, mean * phi, scale=1 / phi),
    }[name]()


def maximize_log_likelihood(name, y, mean, weights):
    """The log-likelihood at its best dispersion, and that dispersion."""
    best = optimize.minimize_scalar(
        lambda t: -compute_log_density(name, y, mean, weights, np.exp(t)).sum(),
        bounds=(-6, 4),
        options={"xatol": 1e-10},
    )
    return -best.fun, np.exp(best.x)


@pytest.mark.filterwarnings("ignore:The Sqrt link")
@pytest.mark.parametrize("name", CASES)
def test_every_attribute(name, rng):
    family, reference = CASES[name]
    X, weights, offset = rng.normal(size=(60, 2)), rng.integers(1, 9, 60), rng.random(60) / 5
    y = rng.gamma(5, np.exp(1.5 + 0.3 * X[:, 0]) / 5)
    y = {"poisson": np.round(y), "binomial": rng.binomial(weights, y / (y + 5)) / weights}.get(
        name, y
    )
    fit = jd.fit(jd.Model(X, y, family, weights=weights, offset=offset))
    full, null = (
        sm.GLM(y, design, reference, var_weights=weights, offset=offset).fit(
            tol=1e-13, tol_criterion="params"
        )
        for design in (sm.add_constant(X), np.ones((60, 1)))
    )
    assert fit.status is jd.Status.CONVERGED
    assert_allclose(fit.coef, full.params, rtol=1e-7, atol=1e-9)
    assert_allclose(fit.cov, full.cov_params(), rtol=1e-6)
    assert_allclose([fit.deviance, fit.null_deviance], [full.deviance, null.deviance], rtol=1e-9)
    assert_allclose(fit.dispersion, full.scale, rtol=1e-7)
    assert_allclose(fit.fitted, full.mu, rtol=1e-7)
    assert_allclose(fit.residuals(), full.resid_deviance, atol=1e-6)
    assert_allclose(fit.residuals("pearson"), full.resid_pearson, atol=1e-6)

    counts = name in ("binomial", "poisson")
    distribution = stats.norm() if counts else stats.t(57)
    assert_allclose(fit.pvalues, 2 * distribution.sf(abs(full.tvalues)), rtol=1e-4)
    lower = full.params - distribution.ppf(0.95) * full.bse
    assert_allclose(fit.confint(0.9, "wald")[:, 0], lower, rtol=1e-6)
    loglik, dispersion = maximize_log_likelihood(name, y, full.mu, weights)
    assert_allclose(
        [fit.loglik, fit.null_loglik],
        [loglik, maximize_log_likelihood(name, y, null.mu, weights)[0]],
        rtol=1e-9,
    )
    assert_allclose(
        fit.saturated_loglik, compute_log_density(name, y, y, weights, dispersion).sum(), rtol=1e-6
    )
    k = 3 if counts else 4
    assert (fit.n_params, fit.nobs, fit.rank, fit.df_resid, fit.df_null) == (k, 60, 3, 57, 59)
    penalties = [2 * k, 2 * k + 2 * k * (k + 1) / (59 - k), k * np.log(60)]
    assert_allclose([fit.aic, fit.aicc, fit.bic], np.array(penalties) - 2 * loglik, rtol=1e-9)


def test_the_worked_example():
    data = {"x": [0.2, 0.4, 0.6, 0.8, 1.0], "k": [10, 26, 73, 94, 97], "n": [100] * 5}
    fit = jd.glm("cbind(k, n - k) ~ x", data, "binomial")
    test, slope = jd.goodness_of_fit(fit, method="chi2"), jd.lr_test(jd.null_model(fit), fit)
    assert_allclose(fit.coef, [-4.080, 8.216], atol=5e-4)
    assert_allclose([test.statistic, test.df, test.pvalue], [3.6292, 3, 0.3044], atol=5e-5)
    assert_allclose(
        [fit.null_deviance, fit.aic, slope.statistic], [304.39, 27.87, 300.76], atol=5e-3
    )
    assert_allclose(jd.lr_test(fit, jd.saturated_model(fit)).pvalue, test.pvalue)
    assert "Residual deviance: 3.6292 on 3 df" in fit.summary()
    assert_allclose(fit.table().loc["x", ["coef", "se"]], [fit.coef[1], fit.se[1]])
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict({"x": [0.6]}), fit.fitted[2:3])


def test_a_quasi_family_scales_the_errors_and_has_no_likelihood(rng):
    X, y = rng.normal(size=(50, 2)), rng.negative_binomial(1, 0.1, 50)
    plain, quasi = (jd.fit(jd.Model(X, y, name)) for name in ("poisson", "quasipoisson"))
    dispersion = np.sum((y - plain.fitted) ** 2 / plain.fitted) / 47
    assert_allclose(quasi.se, plain.se * np.sqrt(dispersion), rtol=1e-7)
    assert np.isnan([quasi.loglik, quasi.aic, quasi.aicc, quasi.bic]).all()


def test_frequency_is_repetition_and_missing_rows_are_dropped(rng):
    X, y, count = rng.normal(size=(30, 2)), rng.gamma(2, size=30), rng.integers(0, 4, 30)
    X[count == 0], y[3], count[3] = np.inf, np.nan, 2
    counted = jd.fit(jd.Model(X, y, "gamma", frequency=count))
    rows = np.repeat(np.arange(30), count * ~np.isnan(y))
    repeated = jd.fit(jd.Model(X[rows], y[rows], "gamma"))
    for name in ("coef", "se", "loglik", "null_loglik", "bic", "nobs", "dispersion"):
        assert_allclose(getattr(counted, name), getattr(repeated, name), rtol=1e-7)
    assert "(1 dropped for missing values)" in counted.summary()


def test_units_and_order_do_not_matter(rng):
    X = rng.normal(size=(50, 2))
    y = rng.poisson(np.exp(1 + X[:, 0]))
    fit = jd.fit(jd.Model(X, y, "poisson"))
    for _ in range(20):
        scale, order = 10 ** rng.uniform(-190, 190, 2), rng.permutation(50)
        moved = jd.fit(jd.Model(((X + 1000) * scale)[order], y[order], "poisson"))
        assert_allclose(moved.coef[1:] * scale, fit.coef[1:], rtol=1e-7)
        assert_allclose(moved.se[1:] * scale, fit.se[1:], rtol=1e-7)


def is_separated(X, y):
    """Whether some direction improves a row and worsens none, by a linear programme."""
    signed = sm.add_constant(X) * (2 * y - 1)[:, None]
    return optimize.linprog(-signed.sum(0), -signed, np.zeros(len(y)), bounds=(-1, 1)).fun < -1e-7


@pytest.mark.parametrize("link", ["logit", "cloglog", "cauchit"])
@pytest.mark.slow
def test_separation_agrees_with_a_linear_programme_in_any_units(link, rng):
    X = np.stack([rng.normal(size=(150, 16)), np.tile(np.arange(16) < 3, (150, 1))], axis=-1)
    y = 1.0 * (rng.random((150, 16)) < special.expit(2 * X[..., 0]))
    with pytest.warns(jd.FitWarning, match="separated"):
        fits = jd.fit(jd.Model(X * 10 ** rng.uniform(-9, 9, (150, 1, 2)), y, jd.Binomial(link)))
    expected = [
        jd.Status.SEPARATED if is_separated(*pair) else jd.Status.CONVERGED
        for pair in zip(X, y, strict=True)
    ]
    assert fits.status.tolist() == expected


def test_a_maximum_on_the_domain_boundary():
    x = np.arange(8.0)
    y = np.array([0, 0, 0, 1, 4, 3, 8, 12])
    with pytest.warns(jd.FitWarning, match="boundary"):
        fit = jd.fit(jd.Model(x[:, None], y, jd.Poisson("identity")))
    assert fit.converged
    assert_allclose(fit.coef, [0, y.sum() / x.sum()], atol=1e-7)


def test_later_dependent_columns_are_aliased(rng):
    a, b = rng.normal(size=(2, 30))
    y = rng.poisson(3, 30)
    with pytest.warns(jd.FitWarning, match="aliased, and get NaN: x2"):
        fit = jd.fit(jd.Model(np.column_stack([a, 0.1 * a + 1e6]), y, "poisson"))
    assert_allclose(
        fit.coef, [*sm.GLM(y, sm.add_constant(a), theirs.Poisson()).fit().params, np.nan], rtol=1e-6
    )
    assert jd.fit(jd.Model(np.column_stack([a, a + 1e-8 * b]), y, "poisson")).rank == 3


def test_many_columns_with_one_aliased(rng):
    X, y = rng.normal(size=(120, 70)), rng.normal(size=120)
    X[:, 20] = X[:, :20].sum(1)
    with pytest.warns(jd.FitWarning, match="x21"):
        fit = jd.fit(jd.Model(X, y))
    exact = sm.OLS(y, sm.add_constant(np.delete(X, 20, 1))).fit()
    assert_allclose(np.delete([fit.coef, fit.se], 21, 1), [exact.params, exact.bse], rtol=1e-8)


def test_start_tol_and_max_iter(rng):
    X = rng.normal(size=(50, 2))
    model = jd.Model(X, rng.poisson(np.exp(2 * X[:, 0])), "poisson")
    fit = jd.fit(model)
    assert jd.fit(model, start=fit.coef).iterations == 1
    assert_allclose(jd.fit(model, start=[900, -40, 7]).coef, fit.coef, rtol=1e-7)
    assert_allclose(jd.fit(model, tol=1e-30).coef, fit.coef, rtol=1e-7)
    with pytest.warns(jd.FitWarning, match="did not converge"):
        early = jd.fit(model, max_iter=1)
    assert early.status is jd.Status.NOT_CONVERGED
    assert np.isnan(early.pvalues).all()


def test_a_link_option_raises_an_error_that_names_the_family():
    with pytest.raises(ValueError, match=r"jd.Binomial\(link='probit'\)"):
        jd.glm("y ~ 1", {"y": [0, 1]}, "binomial", link="probit")
