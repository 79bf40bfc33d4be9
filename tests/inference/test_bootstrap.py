"""The bootstrap, and the size and power of the tests that are verified by simulation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxdev as jd
from jaxdev.execution import planning
from jaxdev.inference import goodness_of_fit, members, resampling, simulation
from jaxdev.inference.resampling import compute_percentile_interval

pytestmark = pytest.mark.filterwarnings("ignore:Of .* fits:jaxdev.FitWarning")

X = np.linspace(-1.7, 1.7, 64)
SKEWED = np.random.default_rng(1).exponential(size=64)


def compute_rejections(y, family, **options):
    fits = jd.fit(jd.Model(X[:, None], y, family, **options))
    return jd.goodness_of_fit(fits, draws=99).pvalue <= 0.05


@pytest.mark.parametrize("trials", [pytest.param(1, marks=pytest.mark.slow), 2, 5, 50])
@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_size_and_power_for_binomial_data(trials, rng):
    curve = np.repeat([0.0, 2.0], [1500, 100])[:, None] * (1 - X**2)
    y = rng.binomial(trials, special.expit(1.2 * X - 0.5 + curve))
    is_rejected = compute_rejections(y, "binomial", trials=trials)
    assert 0.03 < is_rejected[:1500].mean() < 0.07
    assert is_rejected[1500:].mean() > 0.4


@pytest.mark.parametrize("mean", [0.5, 7.0, 50.0])
@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_size_and_power_for_counts(mean, rng):
    noise = np.r_[np.ones((1500, 64)), rng.gamma(mean, 1 / mean, (100, 64))]
    is_rejected = compute_rejections(rng.poisson(mean * np.exp(0.4 * X) * noise), "poisson")
    assert 0.03 < is_rejected[:1500].mean() < 0.07
    assert is_rejected[1500:].mean() > 0.6


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_requested_curvature_test_has_size_and_power(rng):
    y = rng.binomial(2, special.expit(X + np.repeat([0, 1], 800)[:, None] * (1 - X**2)))
    fits = jd.fit(jd.Model(X[:, None], y, "binomial", trials=2))
    is_rejected = jd.goodness_of_fit(fits, method="curvature", draws=99).pvalue <= 0.05
    assert 0.03 < is_rejected[:800].mean() < 0.07
    assert is_rejected[800:].mean() > 0.8


@pytest.mark.slow
def test_the_result_names_the_test_that_ran(rng):
    y = rng.poisson(np.repeat([[1.0], [500.0]], 800, 0) * np.ones(64))
    test = jd.goodness_of_fit(jd.fit(jd.Model(X[:, None], y, "poisson")), draws=99)
    assert (test.name, test.method) == ("deviance", "chi2 or bootstrap")
    assert_array_equal(test.draws, np.repeat([99, 0], 800))
    assert np.isin(test.pvalue[:800], np.arange(1, 101) / 100).all()


@pytest.mark.slow
def test_draws_get_their_minimum_deviance_even_if_separated():
    group = 1.0 * (X > 1.5)
    fit = jd.fit(jd.Model(group[:, None], np.resize([0, 0, 1, 0], 64), "poisson"))
    draws = fit.simulate(0, 40)
    means = np.where(group, *(draws[:, group == k].mean(1, keepdims=True) for k in (1, 0)))
    assert (means[:, -1] == 0).any()
    keys = members.make_member_keys(0, ())
    actual, _ = simulation.simulate_deviances(fit, keys, slice(0, 40))
    assert_allclose(actual, 2 * special.kl_div(draws, means).sum(1), atol=1e-7)


def test_a_statistic_of_one_fit_is_recognised_with_as_many_draws_as_rows():
    boot = jd.bootstrap(jd.fit(jd.Model(X[:, None], SKEWED)), draws=len(X))
    assert_allclose(boot.replicates(lambda f: f.fitted[0]), boot.refits.coef @ [1, X[0]])


def test_a_limit_at_the_largest_replicate_is_found_under_jit():
    values = np.where(np.tri(60), np.arange(60.0), np.nan)
    assert_array_equal(jax.jit(compute_percentile_interval)(values, 0.99)[:, 1], np.arange(60))


def test_a_row_that_was_not_drawn_fails_its_refit():
    fit = jd.fit(jd.Model(X[:, None], SKEWED))
    draws = np.tile(SKEWED, (99, 1))
    draws[5, 7] = np.nan
    refits = resampling.refit_draws(fit, simulation.replace_responses(fit.model, draws))
    assert_array_equal(np.flatnonzero(~refits.converged), [5])


def test_a_custom_family_of_zeros_and_ones_gets_the_curvature_test(rng):
    family = jd.family(lambda y, mu: jnp.log(jnp.where(y > 0, mu, 1 - mu)), link="logit")
    y = 1.0 * (rng.random(64) < special.expit(X))
    fit = jd.fit(jd.Model(X[:, None], y, family))
    reference = sm.GLM(y, np.vander(X, 2), sm.families.Binomial()).fit(tol=1e-13)
    expected = reference.score_test(exog_extra=np.c_[X**2, X**3])[1]
    assert_allclose(jd.goodness_of_fit(fit).pvalue, expected, rtol=1e-5)
    assert goodness_of_fit.has_binary_response(fit)


def test_an_estimated_dispersion_gets_the_curvature_test():
    fit = jd.fit(jd.Model(X[:, None], SKEWED))
    with pytest.raises(ValueError, match="estimates its dispersion"):
        jd.goodness_of_fit(fit, method="chi2")
    line, cubic = (sm.OLS(SKEWED, np.vander(X, size)).fit() for size in (2, 4))
    test, exact = jd.goodness_of_fit(fit), cubic.compare_f_test(line)
    assert (test.method, test.df) == ("F", (2, 60))
    assert_allclose([test.statistic, test.pvalue], exact[:2])
    assert_allclose(jd.goodness_of_fit(fit, method="bootstrap").pvalue, exact[1], atol=0.04)
    with pytest.raises(ValueError, match="no curvature left"):
        jd.goodness_of_fit(jd.fit(jd.Model(1.0 * (X[:, None] > 0), SKEWED)))


def test_bootstrap_likelihood_ratio_is_the_f_test_of_least_squares():
    fit = jd.fit(jd.Model(X[:, None], SKEWED))
    small = jd.null_model(fit)
    test = jd.lr_test(small, fit, method="bootstrap")
    assert (test.method, test.draws, test.failed) == ("bootstrap", 1999, 0)
    assert_allclose(test.pvalue, jd.f_test(small, fit).pvalue, atol=0.04)


def test_parametric_intervals_match_closed_forms():
    fit = jd.fit(jd.Model(X[:, None], SKEWED))
    boot = jd.bootstrap(fit, draws=19_999)
    assert_allclose((boot.confint().T - fit.coef) / fit.se, [[-1.96] * 2, [1.96] * 2], atol=0.06)
    # BCa is nearly exact for a variance, where the percentile interval is not.
    exact = fit.deviance / stats.chi2.ppf([0.975, 0.025], 62)
    assert_allclose(boot.confint(lambda f: f.dispersion, method="bca"), exact, rtol=0.02)
    assert not np.allclose(boot.confint(lambda f: f.dispersion), exact, rtol=0.04)


@pytest.mark.parametrize("method", ["percentile", "bca"])
def test_pairs_intervals_match_scipy(method):
    boot = jd.bootstrap(jd.fit(jd.Model(X[:, None], SKEWED)), kind="pairs", draws=19_999)

    def compute_intercept(x, y, axis):
        slope = ((x - x.mean(axis, keepdims=True)) * y).mean(axis) / x.var(axis)
        return y.mean(axis) - slope * x.mean(axis)

    reference = stats.bootstrap(
        (X, SKEWED), compute_intercept, paired=True, method=method, random_state=0
    )
    assert_allclose(boot.confint(method=method)[0], reference.confidence_interval, atol=0.02)


def test_statistics_may_be_written_for_one_fit_or_a_batch():
    boot = jd.bootstrap(jd.fit(jd.Model(X[:, None], SKEWED)), draws=99)
    expected = boot.fits.coef / boot.fits.coef.sum(-1, keepdims=True)
    assert_allclose(boot.replicates(lambda f: f.coef / f.coef.sum()), expected)
    assert_allclose(boot.confint(lambda f: f.coef[1]), boot.confint(lambda f: f.coef[..., 1]))


@pytest.mark.parametrize("kind", ["parametric", "pairs"])
def test_results_depend_on_the_key_and_the_observations_alone(kind, monkeypatch):
    def compute_coef(fit, draws=99, key=0):
        return jd.bootstrap(fit, kind=kind, draws=draws, key=key).refits.coef

    repeats = np.resize([2, 0, 1, 1], 64)
    fit = jd.fit(jd.Model(X.repeat(repeats)[:, None], SKEWED.repeat(repeats)))
    expected = compute_coef(fit)
    assert_allclose(compute_coef(fit, draws=19_999)[:99], expected)
    assert not np.allclose(compute_coef(fit, key=1), expected)
    assert_allclose(compute_coef(jd.fit(jd.Model(X[:, None], SKEWED, frequency=repeats))), expected)
    monkeypatch.setattr(planning, "_MAX_PARTITION_ELEMENTS", 8000)
    assert_allclose(compute_coef(fit), expected)


def test_failed_refits_are_counted_and_left_out():
    fit = jd.fit(jd.Model(np.arange(64)[:, None] < 2, SKEWED))
    with pytest.warns(jd.FitWarning, match="of 99 bootstrap refits failed"):
        boot = jd.bootstrap(fit, kind="pairs", draws=99)
    assert boot.failed == (boot.fits.model.data.frequency[:, :2].sum(1) == 0).sum() > 0
    assert np.isfinite(boot.confint()).all()


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_moderated_test_holds_its_size_with_three_samples_a_group(rng):
    group, is_changed = np.repeat([0.0, 1.0], 3), np.arange(4000)[:, None] < 400
    mean = np.exp(rng.normal(4, 1.5, (4000, 1)) + is_changed * group)
    theta = np.exp(rng.normal(2, 0.6, (4000, 1)))
    y = rng.negative_binomial(theta, theta / (theta + mean)).astype(float)
    y[-1, 0], y[-2], y[0, :3] = -1, 0, 0
    fits = jd.fit(jd.Model(group[:, None], y, "negative_binomial"))
    p = jd.moderated_test(jd.null_model(fits), fits).pvalue
    assert (jd.lr_test(jd.null_model(fits), fits, method="chi2").pvalue[400:] < 0.05).mean() > 0.1
    assert 0.035 < (p[400:] < 0.05).mean() < 0.065
    assert (p[:400] < 0.05).mean() > 0.6
    assert p[0] < 0.01
    assert_allclose(p[-2:], [1, np.nan], atol=1e-3)
