"""Tests, intervals, sandwiches and the bootstrap of `jd.mle`, against a GLM's own answers."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxdev as jd

RNG = np.random.default_rng(0)
X = RNG.normal(size=60)
Y = RNG.poisson(np.exp(1 + 0.4 * X + 0.3 * RNG.normal(size=60))).astype(float)
DATA, CLUSTERS = {"x": X, "y": Y}, np.arange(60) % 12
INIT = {"rate": jd.positive(1.0), "slope": 0.0}
REFERENCE = sm.GLM(Y, sm.add_constant(X), sm.families.Poisson())


def compute_poisson_loglik(params, data):
    eta = jnp.log(params["rate"]) + params["slope"] * data["x"]
    return data["y"] * eta - jnp.exp(eta) - jax.scipy.special.gammaln(data["y"] + 1)


@pytest.fixture(scope="module")
def fit():
    return jd.mle(compute_poisson_loglik, INIT, DATA)


def test_pvalues_and_wald_tests(fit):
    expected = REFERENCE.fit()
    assert_allclose(fit.pvalues["slope"], expected.pvalues[1], rtol=1e-4)
    # 0 is not an interior value of a positive parameter.
    assert np.isnan(fit.pvalues["rate"])
    assert_allclose(fit.table().loc["slope", "statistic"], expected.tvalues[1], rtol=1e-5)
    assert "p-value" in fit.summary()
    statistic = ((expected.params[1] - 0.3) / expected.bse[1]) ** 2
    assert_allclose(jd.wald_test(fit, "slope = 0.3").statistic, statistic, rtol=1e-5)


def test_sandwiches_match_statsmodels(fit):
    assert_allclose(fit.robust().se["slope"], REFERENCE.fit(cov_type="HC0").bse[1], rtol=1e-5)
    clustered = fit.robust("HC1", CLUSTERS)
    expected = REFERENCE.fit(cov_type="cluster", cov_kwds={"groups": CLUSTERS})
    assert_allclose(clustered.se["slope"], expected.bse[1], rtol=1e-5)
    pvalue = 2 * stats.t.sf(abs(expected.tvalues[1]), 11)
    actual = clustered.pvalues["slope"], jd.wald_test(clustered, "slope = 0").pvalue
    assert_allclose(actual, pvalue, rtol=1e-4)
    with pytest.raises(ValueError, match="no leverage"):
        fit.robust("HC3")
    with pytest.raises(ValueError, match="robust covariance"):
        clustered.confint(method="profile")


def test_profiles_and_derived_quantities(fit):
    def compute_excess(slope):
        means = np.exp(slope * X) * Y.sum() / np.exp(slope * X).sum()
        return 2 * (fit.loglik - stats.poisson.logpmf(Y, means).sum()) - stats.chi2.ppf(0.95, 1)

    slope = fit.params["slope"]
    limits = [optimize.brentq(compute_excess, slope, slope + side) for side in (-1, 1)]
    assert_allclose(fit.confint(method="profile")["slope"], limits, rtol=1e-6)
    ratio = jd.derived(fit, lambda params: jnp.exp(params["slope"]), method="profile")
    assert_allclose(ratio.interval, np.exp(limits), rtol=1e-6)
    assert_allclose([ratio.estimate, ratio.se], np.exp(slope) * np.array([1, fit.se["slope"]]))


def test_vuong_test_pairs_the_rows_with_those_of_a_fit(fit):
    other = jd.fit(jd.Model(X[:, None] ** 2, Y, "poisson"))
    means = REFERENCE.fit().fittedvalues
    ratios = special.xlogy(Y, means / other.fitted) - means + other.fitted
    expected = np.sqrt(60) * ratios.mean() / ratios.std(ddof=1)
    assert_allclose(jd.vuong_test(fit, other).statistic, expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [None, CLUSTERS])
def test_the_bootstrap_equals_that_of_the_same_glm(fit, cluster):
    glm = jd.fit(jd.Model(X[:, None], Y, "poisson")).robust("HC0", cluster)
    actual, expected = (jd.bootstrap(f, draws=99) for f in (fit.robust("HC0", cluster), glm))
    assert_allclose(actual.replicates()["slope"], expected.replicates()[:, 1], rtol=1e-6)
    assert_allclose(actual.confint()["rate"], np.exp(expected.confint()[0]), rtol=1e-3)
    assert_allclose(actual.confint(method="bca")["slope"], expected.confint(method="bca")[1], 0.02)
    errors = actual.replicates(lambda f: f.se["slope"])
    assert_allclose(errors, expected.replicates(lambda f: f.se[1]), rtol=1e-5)
    assert actual.kind in repr(actual)
    assert "slope" in actual._repr_html_()


@pytest.mark.slow
def test_a_batch_and_jit_give_each_member_its_own_results(fit):
    def analyse(result):
        intervals = result.confint(method="profile")["slope"]
        resampled = jd.bootstrap(result, draws=19).confint()["slope"]
        return intervals, result.robust().pvalues["slope"], resampled

    data = {"x": X[None], "y": np.stack([Y, Y * np.nan])}
    with pytest.warns(jd.FitWarning, match="invalid"):
        fits = jd.mle(compute_poisson_loglik, INIT, data, batched=True)
    traced = jax.jit(lambda data: analyse(jd.mle(compute_poisson_loglik, INIT, data)))(DATA)
    for batched, jitted, expected in zip(analyse(fits), traced, analyse(fit), strict=True):
        assert_allclose([batched[0], jitted], [expected] * 2, rtol=1e-6)
        assert np.isnan(batched[1]).all()
    assert_allclose(fits[0].robust().se["slope"], fit.robust().se["slope"])
    assert fits.table().loc[(1, "slope"), "status"] == "INVALID_DATA"


def test_later_changes_to_the_data_have_no_effect(fit):
    data = {"x": X.copy(), "y": Y}
    other = jd.mle(compute_poisson_loglik, INIT, data)
    data["x"] *= 2
    assert_allclose(other.robust().cov, fit.robust().cov)


def test_what_needs_rows_or_the_function_is_refused(fit):
    total = jd.mle(lambda mean, y: -jnp.sum((y - mean) ** 2), 0.0, Y)
    for operation in (jd.bootstrap, type(total).robust, lambda f: jd.vuong_test(f, f)):
        with pytest.raises(ValueError, match="one value per row"):
            operation(total)
    with pytest.raises(ValueError, match="no sampler"):
        jd.bootstrap(fit, kind="parametric")
    loaded = pickle.loads(pickle.dumps(fit))
    assert jd.wald_test(loaded, "slope = 0").pvalue == jd.wald_test(fit, "slope = 0").pvalue
    with pytest.raises(ValueError, match="pickled"):
        loaded.robust()
