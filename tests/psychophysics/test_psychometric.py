"""Psychometric fits, against a dense grid, SciPy and simulation."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from psychometric_reference import compute_curve, compute_loglik, maximize, maximize_on_grid
from scipy import special, stats

import jaxdev as jd

LAPSE = jd.bounded(0.02, 0.0, 0.1)
RATES = {"guess": 0.5, "lapse": LAPSE}
X = np.linspace(-3, 3, 8)
K = np.array([26.0, 20, 26, 33, 38, 39, 38, 39])
UNBOUNDED, RATE_BOUNDS = (None, None), (0, 0.1)
CRITICAL = stats.chi2.ppf(0.95, 1) / 2
ignore_batch_warnings = pytest.mark.filterwarnings("ignore:Of .* fits:jaxdev.FitWarning")


@pytest.fixture(scope="module")
def fit():
    return jd.psychometric(X, K, 40, **RATES)


def simulate_observers(rng, count, trials):
    slope, midpoint = np.exp(rng.normal(0.3, 0.5, (count, 1))), rng.normal(0, 0.8, (count, 1))
    probability = compute_curve(slope * (X - midpoint), 0.5, rng.uniform(0, 0.08, (count, 1)))
    return rng.binomial(trials, probability).astype(float)


@ignore_batch_warnings
@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_no_point_of_a_dense_grid_is_better(rng):
    trials = rng.choice([4, 10, 20, 40, 100], (3000, 1)) * np.ones(8, int)
    counts = simulate_observers(rng, 3000, trials)
    fits = jd.psychometric(X, counts, trials, **RATES)
    assert (fits.loglik > maximize_on_grid(X, counts, trials, 0.5, 0.1) - 1e-6).all()
    lapse = fits.aux["lapse"][:, None]
    probability = compute_curve(fits.coef[:, :1] + fits.coef[:, 1:] * X, 0.5, lapse)
    assert_allclose(fits.loglik, compute_loglik(counts, trials, probability), atol=1e-6)
    assert set(fits.status) == {jd.Status.CONVERGED, jd.Status.SEPARATED, jd.Status.FLAT}
    assert np.array_equal(np.isfinite(fits.threshold(0.75)), fits.converged)
    assert {0.0, 0.1} <= set(fits.aux["lapse"][fits.converged])


def test_estimate_and_expected_information_match_scipy(fit):
    def compute_probability(a, b, lapse):
        return compute_curve(a + b * X, 0.5, lapse)

    best, at = maximize(
        lambda *at: compute_loglik(K, 40, compute_probability(*at)),
        [[1, 2, 0.03]],
        [UNBOUNDED, UNBOUNDED, RATE_BOUNDS],
    )
    assert_allclose([fit.loglik, *fit.coef, fit.aux["lapse"]], [best, *at], rtol=1e-5)
    slopes = np.array(
        [
            (compute_probability(*at + h) - compute_probability(*at - h)) / 2e-6
            for h in 1e-6 * np.eye(3)
        ]
    )
    information = (
        slopes * 40 / (compute_probability(*at) * (1 - compute_probability(*at))) @ slopes.T
    )
    assert_allclose(fit.cov, np.linalg.inv(information)[:2, :2], rtol=1e-4)
    assert_allclose(fit.fitted, compute_probability(*at), rtol=1e-6)
    assert fit.n_params == 3


def test_threshold_and_slope_lie_on_the_curve(fit):
    levels = np.array([0.6, 0.75, 0.9])
    thresholds = fit.threshold(levels)
    assert_allclose(fit.predict(thresholds), levels)
    difference = fit.predict(thresholds + 1e-6) - fit.predict(thresholds - 1e-6)
    assert_allclose(fit.slope(levels), difference / 2e-6, rtol=1e-6)
    assert_allclose(fit.threshold(), -fit.coef[0] / fit.coef[1])


@pytest.mark.parametrize("counts", [K, np.array([22.0, 20, 24, 29, 35, 39, 40, 40])])
@pytest.mark.slow
def test_profile_interval_ends_at_the_critical_likelihood_ratio(counts):
    fit = jd.psychometric(X, counts, 40, **RATES)
    for end in fit.threshold_interval(0.8):

        def compute_pinned_loglik(b, lapse, end=end):
            z = special.logit(0.3 / (0.5 - lapse)) + b * (X - end)
            return compute_loglik(counts, 40, compute_curve(z, 0.5, lapse))

        best, _ = maximize(compute_pinned_loglik, [[1, 0.01], [3, 0.07]], [UNBOUNDED, RATE_BOUNDS])
        assert_allclose(fit.loglik - best, CRITICAL, atol=1e-4)


@pytest.mark.slow
def test_bootstrap_interval_is_close_to_the_profile(fit):
    actual = fit.threshold_interval(0.8, method="bootstrap")
    assert_allclose(actual, fit.threshold_interval(0.8), atol=0.15)


@pytest.mark.parametrize(
    ("counts", "status", "word"),
    [
        ([19, 20, 18, 20, 39, 38, 39, 39], jd.Status.SEPARATED, "separated"),
        ([40] * 8, jd.Status.SEPARATED, "separated"),
        ([29, 30, 28, 31, 30, 29, 31, 31], jd.Status.FLAT, "flat"),
        ([30] * 8, jd.Status.FLAT, "flat"),
    ],
)
def test_steps_and_flat_data_have_no_threshold(counts, status, word):
    with pytest.warns(jd.FitWarning, match=word):
        fit = jd.psychometric(X, counts, 40, **RATES)
    assert fit.status == status
    assert np.isnan(fit.threshold())
    assert fit.loglik > maximize_on_grid(X, np.array([counts]), 40, 0.5, 0.1)[0] - 1e-6


@pytest.mark.slow
def test_ragged_observers_and_single_trials_give_the_same_fit(fit):
    trials = np.repeat(X[:6], 40), (np.arange(40) < K[:6, None]).ravel()
    fits = jd.psychometric(
        [X, X[:6], trials[0]], [K, K[:6], trials[1]], [[40] * 8, [40] * 6, [1] * 240], **RATES
    )
    assert_allclose(fits.coef[0], fit.coef, rtol=1e-6)
    assert_allclose(fits.coef[2], fits.coef[1], rtol=1e-6)


def test_weibull_with_fixed_rates_matches_scipy():
    x = np.exp(X / 2)
    fit = jd.psychometric(x, K, 40, sigmoid="weibull", guess=0.5, lapse=0.03)

    def compute_probability(scale, shape, x=x):
        return 0.5 + 0.47 * stats.weibull_min.cdf(x, shape, scale=scale)

    best, at = maximize(
        lambda *at: compute_loglik(K, 40, compute_probability(*at)), [[1, 2]], [(0.01, None)] * 2
    )
    assert_allclose(fit.loglik, best, rtol=1e-8)
    assert_allclose(compute_probability(*at, fit.threshold(0.8)), 0.8, rtol=1e-6)
    density = 0.47 * stats.weibull_min.pdf(fit.threshold(0.8), at[1], scale=at[0])
    assert_allclose(fit.slope(0.8), density, rtol=1e-5)
    assert_allclose(
        fit.predict([0.5, 2.0]), compute_probability(*at, np.array([0.5, 2.0])), rtol=1e-6
    )


@pytest.mark.slow
def test_conditions_share_a_slope_and_a_lapse_rate(fit):
    counts = np.append(K, [21, 19, 22, 23, 30, 36, 38, 39])
    data = pd.DataFrame({"x": np.tile(np.exp(X), 2), "k": counts, "task": np.repeat(["a", "b"], 8)})
    family, shifted = jd.Psychometric(**RATES), np.repeat([0, 1], 8)
    shared = jd.glm("k ~ log(x) + task", data, family, trials=40)

    def compute_shared_loglik(a, b, shift, lapse):
        return compute_loglik(
            counts, 40, compute_curve(a + b * np.tile(X, 2) + shift * shifted, 0.5, lapse)
        )

    best, (a, b, shift, _) = maximize(
        compute_shared_loglik, [[1, 2, -2, 0.03]], [UNBOUNDED, UNBOUNDED, UNBOUNDED, RATE_BOUNDS]
    )
    assert_allclose(shared.loglik, best, rtol=1e-8)
    midpoints = shared.threshold(at={"task": ["a", "b"]})
    assert_allclose(midpoints, np.exp([-a / b, -(a + shift) / b]), rtol=1e-5)

    separate = jd.glm("k ~ log(x)", data, family, trials=40, by="task")
    assert_allclose(separate.loglik[0], fit.loglik)
    test = jd.lr_test(shared, separate)
    assert test.df == 2
    assert_allclose(test.pvalue, stats.chi2.sf(2 * (separate.loglik.sum() - best), 2), rtol=1e-5)
    with pytest.raises(ValueError, match="Pass at="):
        shared.threshold(0.75)
    with pytest.raises(ValueError, match="different rows"):
        jd.lr_test(jd.glm("k ~ log(x) + task", data[1:], family, trials=40), separate)


@ignore_batch_warnings
@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_goodness_of_fit_holds_its_size_with_few_trials(rng):
    counts = rng.binomial(5, compute_curve(1.3 * X, 0.5, 0.03), (1024, 8))
    fits = jd.psychometric(X, counts, np.full(counts.shape, 5), **RATES)
    assert 0.03 < np.mean(jd.goodness_of_fit(fits, draws=59).pvalue <= 0.05) < 0.07


@pytest.mark.slow
def test_a_group_without_the_first_condition_has_an_interval_for_its_own():
    first = pd.DataFrame({"x": X, "k": K, "task": "b", "who": 1})
    data = pd.concat([first, first.assign(who=2), first.assign(who=2, task="a")])
    with pytest.warns(jd.FitWarning, match="aliased"):
        fits = jd.glm("k ~ x + task", data, "binomial", trials=40, by="who")
    ends = fits.threshold_interval(0.8, at={"task": ["a", "b"]}, method="delta")[0]
    reference = sm.GLM(np.c_[K, 40 - np.array(K)], sm.add_constant(X), sm.families.Binomial()).fit()
    midpoint = (np.log(4) - reference.params[0]) / reference.params[1]
    se = np.sqrt([1, midpoint] @ reference.cov_params() @ [1, midpoint]) / reference.params[1]
    assert_allclose(ends, [[np.nan] * 2, stats.norm.interval(0.95, midpoint, se)], rtol=1e-5)


def test_threshold_of_a_binomial_fit():
    data = {"x": [0.2, 0.4, 0.6, 0.8, 1.0], "k": [10, 26, 73, 94, 97]}
    assert_allclose(
        jd.glm("k ~ x", data, "binomial", trials=100).threshold(0.5), 4.080 / 8.216, 1e-3
    )
    with pytest.raises(ValueError, match="straight line"):
        jd.glm("k ~ I(x**2)", data, "binomial", trials=100).threshold(0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.threshold(0.4), "never reaches 0.4"),
        (lambda fit: fit.slope(0.99), "never reaches 0.99"),
        (lambda fit: fit.threshold(75), "probability between 0 and 1"),
        (lambda _: jd.psychometric(X, K, 40, sigmoid="weibull"), "cannot be negative"),
        (lambda _: jd.psychometric(X, K, 30), "33 of 30 trials"),
        (lambda _: jd.psychometric([X, X[:3]], [K, K[:4]], 40), "does not match"),
        (lambda _: jd.psychometric(X, ["hit", "miss"] * 4), "text such as 'hit'"),
        (lambda _: jd.psychometric(X, pd.Series(["wrong", "right"] * 4)), "what a success is"),
        (lambda _: jd.psychometric(X, K), "pass the trials as `n`"),
        (lambda _: jd.psychometric(X, K / 40, 40), "holds proportions"),
        (lambda _: jd.Psychometric("weibull"), "gumbel in log x"),
        (lambda _: jd.Psychometric(guess=0.5, lapse=0.5), "no room"),
        (lambda _: jd.Psychometric(lapse=jd.positive(0.1)), "between 0 and 1"),
    ],
)
def test_errors_name_the_cause(fit, call, message):
    with pytest.raises(ValueError, match=message):
        call(fit)


def test_separated_level_affects_only_its_own_threshold():
    successes = [2, 7, 13, 18, 1, 4, 9, 15, 0, 0, 0, 0]
    table = pd.DataFrame({"x": [1, 2, 3, 4] * 3, "g": np.repeat(list("abc"), 4), "k": successes})
    with pytest.warns(jd.FitWarning):
        fit = jd.glm("k ~ x + g", table, "binomial", trials=20)
    intercept, slope, shift = jd.glm("k ~ x + g", table[:8], "binomial", trials=20).coef
    expected = [-intercept / slope, -(intercept + shift) / slope, np.nan]
    assert_allclose(fit.threshold(0.5, at={"g": list("abc")}), expected, rtol=1e-6)
