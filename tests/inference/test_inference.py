"""Tests, tables, intervals, sandwiches and diagnostics, against statsmodels and closed forms.

Most models here have two columns, so that they share their compiled code.
"""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats
from statsmodels.stats.multitest import multipletests

import jaxdev as jd
from jaxdev.inference import constrained_refit, profile
from jaxdev.numerics import tails

RNG = np.random.default_rng(4)
X = RNG.normal(size=(60, 2))
DESIGN = sm.add_constant(X)
COUNTS = RNG.poisson(np.exp(1 + X @ [0.4, 0.1])).astype(float)
GAUSSIAN_Y = 1 + X @ [0.5, 0.2] + RNG.normal(size=60)
ALIASED_X = np.c_[X[:, 0], np.zeros(60)]


def fit_first_column(y, family):
    """The fit of the first column alone."""
    with pytest.warns(jd.FitWarning, match="aliased"):
        return jd.fit(jd.Model(ALIASED_X, y, family))


def fit_statsmodels(columns, y=COUNTS, **options):
    return sm.GLM(y, columns, sm.families.Poisson(), **options).fit(tol=1e-13)


@pytest.fixture(scope="module")
def fit():
    return jd.fit(jd.Model(X, COUNTS, "poisson"))


@pytest.fixture(scope="module")
def least_squares():
    return jd.fit(jd.Model(X, GAUSSIAN_Y))


def test_likelihood_ratio_score_and_wald_match_statsmodels(fit):
    small, reference, reference_small = (
        fit_first_column(COUNTS, "poisson"),
        fit_statsmodels(DESIGN),
        fit_statsmodels(DESIGN[:, :2]),
    )
    ratio = jd.lr_test(small, fit)
    assert_allclose(ratio.statistic, reference_small.deviance - reference.deviance)
    assert_allclose(ratio.pvalue, stats.chi2.sf(ratio.statistic, 1))
    assert_allclose(jd.f_test(small, fit).pvalue, ratio.pvalue)
    rao = reference_small.score_test(exog_extra=X[:, 1:])
    assert_allclose(jd.score_test(small, fit.model).statistic, rao[0], rtol=1e-6)
    wald = reference.wald_test("x1 = 2 * x2, const = 1", scalar=True)
    for constraints in (
        "x1 = 2e0 * x2, Intercept = 1",
        ["x1 = 2*x2", "2*x1 = 4*x2", "Intercept=1"],
    ):
        test = jd.wald_test(fit, constraints)
        assert_allclose([test.statistic, test.df], [wald.statistic, 2], rtol=1e-6)
    assert np.isnan(jd.wald_test(small, "x2 = 0").pvalue)


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ("x3 = 0", "Unknown coefficient"),
        ("x1 * x2 = 0", "linear"),
        ("x1 = 0, x1 = 1", "contradict"),
        ([[1, 0]], "3 finite columns"),
    ],
)
def test_invalid_constraints_are_refused(fit, constraints, message):
    with pytest.raises(ValueError, match=message):
        jd.wald_test(fit, constraints)


def test_least_squares_gets_its_exact_tests(least_squares):
    fit, reference = least_squares, sm.OLS(GAUSSIAN_Y, DESIGN).fit()
    for test in (jd.f_test(jd.null_model(fit), fit), jd.wald_test(fit, "x1, x2")):
        assert_allclose(
            [test.statistic, test.pvalue], [reference.fvalue, reference.f_pvalue], rtol=1e-8
        )
    assert_allclose(jd.drop1(fit)["pvalue"], reference.pvalues[1:])
    assert_allclose(fit.confint(), reference.conf_int())
    assert_allclose(fit.predict_interval(X[:4]), reference.get_prediction(DESIGN[:4]).conf_int())
    assert np.isnan(jd.lr_test(fit, jd.saturated_model(fit)).pvalue)


def test_tables_match_statsmodels(fit):
    deviances = [
        fit_statsmodels(DESIGN[:, columns]).deviance for columns in ([0], [0, 1], [0, 1, 2], [0, 2])
    ]
    assert_allclose(jd.anova(fit)["deviance"], -np.diff(deviances[:3]))
    assert_allclose(jd.drop1(fit).loc["x1", "statistic"], deviances[3] - deviances[2])
    table = jd.compare({"full": fit, "null": jd.null_model(fit)})
    odds = np.exp((fit_statsmodels(DESIGN[:, :1]).aic - fit_statsmodels(DESIGN).aic) / 2)
    assert_allclose(table["weight_aic"], [odds / (1 + odds), 1 / (1 + odds)])


@pytest.mark.parametrize("name", ["gaussian", "poisson"])
def test_terms_of_several_columns_are_dropped_whole(name):
    table = pd.DataFrame({"y": COUNTS, "year": 2000 + X[:, 0], "g": np.tile(list("abc"), 20)})
    family = {"gaussian": sm.families.Gaussian(), "poisson": sm.families.Poisson()}[name]
    neither, year, g, both = (
        sm.GLM.from_formula(f"y ~ {terms}", table, family=family).fit(tol=1e-13).deviance
        for terms in ("1", "year", "g", "year + g")
    )
    fit = jd.glm("y ~ year + g", table, name)
    assert_allclose(jd.drop1(fit)["deviance"], [g - both, year - both], rtol=1e-9)
    assert_allclose(jd.anova(fit)["deviance"], [neither - year, year - both], rtol=1e-9)
    assert jd.drop1(fit)["df"].tolist() == [1, 2]


def test_models_must_be_nested_and_share_their_rows(fit, least_squares):
    small = fit_first_column(COUNTS, "poisson")
    rotated = jd.fit(jd.Model(X @ [[1, 2], [3, -1]] + 2020, COUNTS, "poisson"))
    assert_allclose(jd.lr_test(small, rotated).statistic, jd.lr_test(small, fit).statistic)
    other = jd.fit(jd.Model(X**3, COUNTS, "poisson"))
    shuffled = jd.fit(jd.Model(X, COUNTS[::-1], "poisson"))
    for test in (jd.lr_test, jd.f_test, jd.score_test):
        for pair, message in [
            ((small, other), "not nested"),
            ((fit, small), "more parameters"),
            ((small, shuffled), "responses differ"),
            ((small, jd.fit(jd.Model(X, COUNTS))), "not nested"),
        ]:
            with pytest.raises(ValueError, match=message):
                test(*pair)
    with pytest.raises(ValueError, match="different rows"):
        jd.compare({"a": fit, "b": least_squares})
    with pytest.raises(ValueError, match="are nested"):
        jd.vuong_test(fit, small)
    log_ratios = stats.poisson.logpmf(COUNTS, fit.fitted) - stats.poisson.logpmf(
        COUNTS, other.fitted
    )
    vuong = jd.vuong_test(fit, other)
    assert_allclose(vuong.statistic, stats.ttest_1samp(log_ratios, 0).statistic)
    assert_allclose(vuong.pvalue, 2 * stats.norm.sf(abs(vuong.statistic)))


def test_a_failed_fit_gives_nan(fit):
    with pytest.warns(jd.FitWarning, match="did not converge"):
        failed = jd.fit(fit.model, max_iter=1, start=[9, 0, 0])
    values = [
        jd.lr_test(jd.null_model(fit), failed).pvalue,
        jd.wald_test(failed, "x1").pvalue,
        jd.goodness_of_fit(failed).pvalue,
        jd.drop1(failed)["pvalue"],
        jd.derived(failed, lambda coef: coef[1]).interval,
        failed.confint(),
        failed.predict_interval(X),
        failed.robust().se,
        failed.leverage(),
        failed.residuals("quantile"),
    ]
    assert all(np.isnan(value).all() for value in values)
    assert_array_equal(jd.compare({"a": fit, "b": failed})["weight_aic"], [1, np.nan])


@pytest.mark.parametrize(("f", "df1", "df2"), [(3.0, 2, 9), (1e9, 3, 200), (900.0, 7, 10**6)])
def test_f_tail_stays_finite(f, df1, df2):
    x = mpmath.mpf(df2) / (df2 + df1 * f)
    a, b = df2 / 2, df1 / 2
    series = mpmath.nsum(
        lambda k: mpmath.rf(1 - b, k) / mpmath.rf(a + 1, k) * (x / (x - 1)) ** k, [0, 30]
    )
    exact = mpmath.log(x**a * (1 - x) ** (b - 1) / (a * mpmath.beta(a, b)) * series)
    expected = stats.f.logsf(f, df1, df2) if f < 10 else float(exact)
    assert_allclose(tails.log_f_tail(f, df1, df2), expected, rtol=1e-9)


@pytest.mark.parametrize("method", ["bh", "holm", "bonferroni"])
def test_adjusted_pvalues_match_statsmodels(method, rng):
    p = rng.random(40).round(2) ** 3
    expected = multipletests(p, method=method.replace("bh", "fdr_bh"))[1]
    p, expected = (np.insert(a, [3, 9], np.nan).reshape(6, 7) for a in (p, expected))
    assert_allclose(jd.adjust_pvalues(p, method), expected)
    assert_allclose(jax.jit(jd.adjust_pvalues, static_argnums=1)(p, method), expected)


def test_profile_ends_raise_the_deviance_by_the_critical_value(fit):
    for column, limits in enumerate(fit.confint(0.9)):
        for limit in limits:
            constrained = fit_statsmodels(
                np.delete(DESIGN, column, 1), offset=limit * DESIGN[:, column]
            )
            assert_allclose(constrained.deviance - fit.deviance, stats.chi2.ppf(0.9, 1), rtol=1e-7)


@pytest.mark.parametrize("obstacle", ["a better optimum", "a fit that fails"])
def test_profile_search_continues_past_an_obstacle(obstacle):
    def evaluate(distance, warm_start, _):
        if obstacle == "a better optimum":
            statistic = distance * (distance - 30) / 100
        else:
            statistic = np.where(abs(distance - 1) < 1e-3, np.nan, (distance / 15) ** 2)
        return profile.ProfilePoint(
            distance, profile.compute_root_deviance(statistic), distance, warm_start
        )

    limit = profile.find_profile_limit(
        2.0, evaluate, profile.ProfilePoint(0, 0, 0, np.zeros((1, 1))), np.ones(1)
    )
    assert_allclose(limit, 40 if obstacle == "a better optimum" else 30)


def test_unconverged_fast_path_falls_back_to_a_refit(fit, monkeypatch):
    expected = fit.confint(), jd.drop1(fit)["deviance"]
    monkeypatch.setattr(constrained_refit, "_GRADIENT_TOLERANCE", -1.0)
    assert_allclose(fit.confint(), expected[0], rtol=1e-8)
    assert_allclose(jd.drop1(fit)["deviance"], expected[1], rtol=1e-9)


def test_clipped_link_is_not_taken_for_a_maximum():
    fit = jd.fit(jd.Model(X, COUNTS > 2, jd.Binomial("cloglog")))
    factor = constrained_refit.get_whitening_factor(fit)
    normals, _ = constrained_refit.normalize_constraints(factor, fit.coef)
    held_mask, start = np.array([[False, True, False]]), np.array([[1000.0, 0.0, 0.0]])
    assert np.isnan(constrained_refit.solve_constrained(fit, normals, held_mask, start)[1])


def test_uncentered_and_collinear_columns_keep_their_digits():
    integers = np.round(X * 64)
    ill_conditioned = np.c_[integers[:, 0] + 2.0**30, integers[:, 0] + integers[:, 1] / 2**16]
    fit, reference = (
        jd.fit(jd.Model(ill_conditioned, GAUSSIAN_Y)),
        sm.OLS(GAUSSIAN_Y, sm.add_constant(integers)).fit(),
    )
    assert_allclose(fit.leverage(), reference.get_influence().hat_matrix_diag, rtol=1e-7)
    assert_allclose(jd.drop1(fit)["statistic"].iloc[1], reference.tvalues[2] ** 2, rtol=1e-7)


def test_a_group_of_zeros_has_a_one_sided_interval():
    design, y = np.repeat([[0.0, 0], [1, 0], [0, 1]], 20, 0) * 1e-4, np.r_[COUNTS[:40], [0] * 20]
    with pytest.warns(jd.FitWarning, match="separated"):
        interval = jd.fit(jd.Model(design, y, "poisson")).confint() * 1e-4
    upper = np.log(np.expm1(stats.chi2.ppf(0.95, 1) / (2 * y[:20].sum())))
    assert_allclose(interval[2], [-np.inf, upper], rtol=1e-6)
    assert np.isfinite(interval[:2]).all()


def test_derived_ratio_has_fiellers_interval(least_squares):
    fit = least_squares
    (a, b, _), cov, t = fit.coef, fit.cov, stats.t.ppf(0.975, 57)
    result = jd.derived(fit, lambda coef: coef[0] / coef[1], method="profile")
    fieller = np.roots(
        [b * b, -2 * a * b, a * a] - t**2 * np.r_[cov[1, 1], -2 * cov[0, 1], cov[0, 0]]
    )
    assert_allclose(result.interval, np.sort(fieller), rtol=1e-6)
    gradient = np.array([1 / b, -a / b**2, 0])
    assert_allclose(result.se, np.sqrt(gradient @ cov @ gradient))


def test_derived_scale_has_its_exact_interval(least_squares):
    result = jd.derived(least_squares, lambda _, scale: scale, method="profile")
    assert_allclose(result.se, result.estimate / np.sqrt(2 * 60))
    ratios = (result.estimate / result.interval) ** 2
    assert_allclose(ratios - 1 - np.log(ratios), np.log1p(stats.f.ppf(0.95, 1, 57) / 57), rtol=1e-6)
    with pytest.raises(TypeError, match=r"jax\.numpy"):
        jd.derived(least_squares, lambda coef: np.exp(coef[1]))


@pytest.mark.parametrize("kind", ["HC0", "HC1", "HC2", "HC3"])
def test_sandwiches_match_statsmodels(least_squares, kind):
    reference = sm.OLS(GAUSSIAN_Y, DESIGN).fit(cov_type=kind)
    assert_allclose(least_squares.robust(kind).cov, reference.cov_params())


def test_clustered_covariance_matches_statsmodels(fit):
    labels = np.arange(60) % 7
    options = {"groups": labels, "use_correction": False}
    reference = sm.GLM(COUNTS, DESIGN, sm.families.Poisson()).fit(
        cov_type="cluster", cov_kwds=options
    )
    robust = fit.robust(cluster=[f"site {k}" for k in labels])
    assert_allclose(robust.cov, reference.cov_params() * 7 / 6, rtol=1e-5)
    assert_array_equal(robust.confint(), robust.confint(method="wald"))
    assert np.isnan(jd.wald_test(fit.robust(cluster=labels < 3), "x1, x2").pvalue)
    with pytest.raises(ValueError, match="robust covariance"):
        jd.drop1(robust)
    with pytest.raises(jd.DataError, match="60 rows"):
        fit.robust(cluster=labels[1:])


def test_a_row_of_full_leverage_makes_only_its_own_error_nan():
    fit = jd.fit(jd.Model(np.c_[X[:, 0], np.arange(60) == 0], GAUSSIAN_Y))
    with pytest.warns(jd.FitWarning, match="leverage 1"):
        se = fit.robust().se
    assert_allclose(se, [*sm.OLS(GAUSSIAN_Y[1:], DESIGN[1:, :2]).fit().HC3_se, np.nan])


def test_diagnostics_match_statsmodels(fit):
    reference = fit_statsmodels(DESIGN).get_influence()
    assert_allclose(fit.leverage(), reference.hat_matrix_diag, rtol=1e-6)
    assert_allclose(fit.cooks_distance(), reference.cooks_distance[0], rtol=1e-6)
    level = stats.norm.cdf(fit.residuals("quantile", key=2))
    low, high = (stats.poisson.cdf(COUNTS - k, fit.fitted) for k in (1, 0))
    assert stats.kstest((level - low) / (high - low), "uniform").pvalue > 0.01
    assert ((low < level) & (level < high)).all()


@pytest.mark.slow
def test_firth_maximises_the_penalized_likelihood_under_separation():
    y = 1.0 * (X[:, 0] > 0.2)

    def compute_loss(coef):
        p = special.expit(DESIGN @ coef)
        penalty = np.linalg.slogdet(DESIGN.T * p * (1 - p) @ DESIGN)[1] / 2
        return np.logaddexp(0, (1 - 2 * y) * (DESIGN @ coef)).sum() - penalty

    fit = jd.fit(jd.Model(X, y, "binomial"), firth=True)
    assert fit.converged
    assert_allclose(optimize.approx_fprime(fit.coef, compute_loss, 1e-7), 0, atol=1e-6)
    assert_allclose(fit.loglik, stats.bernoulli.logpmf(y, fit.fitted).sum())
    limit = fit.confint()[1, 0]
    constrained = optimize.minimize(
        lambda free_coef: compute_loss([free_coef[0], limit, free_coef[1]]), [0, 0]
    )
    assert_allclose(
        2 * (constrained.fun - compute_loss(fit.coef)), stats.chi2.ppf(0.95, 1), rtol=1e-6
    )
    with pytest.raises(ValueError, match="Firth"):
        jd.fit(jd.Model(X, GAUSSIAN_Y), firth=True)


def test_groups_match_single_fits_and_an_invalid_one_is_nan():
    data = pd.DataFrame({"y": COUNTS, "a": X[:, 0], "b": X[:, 1]})
    data["g"] = np.repeat(["p", "q", "r"], [31, 24, 5])
    data.loc[58, "y"], data.loc[2, "b"] = -1, np.nan
    with pytest.warns(jd.FitWarning, match="invalid"):
        fits = jd.glm("y ~ a + b", data, "poisson", by="g")
    single = jd.glm("y ~ a + b", data[data.g == "p"], "poisson")
    for result in (
        jd.Fit.confint,
        lambda f: jd.lr_test(jd.null_model(f), f).pvalue,
        lambda f: f.robust(cluster=np.arange(60 if f.batch_shape else 31) % 5).se,
        lambda f: f.cooks_distance(),
    ):
        batch = result(fits)
        assert_allclose(batch[0], result(single), rtol=1e-6)
        assert np.isnan(batch[2]).all()
    assert_allclose(jd.drop1(fits).loc["p"], jd.drop1(single))


@pytest.mark.slow
def test_a_group_that_lost_all_its_rows_is_like_any_invalid_one():
    data = pd.DataFrame({"y": GAUSSIAN_Y, "a": X[:, 0], "b": X[:, 1], "g": np.arange(60) % 2})
    data.loc[data.g == 1, "a"] = np.nan
    with pytest.warns(jd.FitWarning, match="invalid"):
        empty = jd.glm("y ~ a + b", data, by="g")[1]
    assert np.isnan(jd.goodness_of_fit(empty).pvalue)
    assert np.isnan(jd.bootstrap(empty, draws=9, kind="pairs").confint()).all()
    with pytest.raises(jd.DataError, match="two clusters"):
        empty.robust(cluster=np.arange(60) % 5)


@pytest.fixture(scope="module")
def grouped_fits():
    """Two groups of one size, of which the first lacks a level."""
    data = pd.DataFrame({"y": COUNTS, "a": X[:, 0], "g": np.repeat(["p", "q"], 30)})
    data["side"] = np.where(np.arange(60) < 45, "left", "right")
    with pytest.warns(jd.FitWarning, match="aliased"):
        return jd.glm("y ~ a + side", data, "poisson", by="g")


def test_different_groups_of_one_table_are_different_rows(grouped_fits):
    with pytest.raises(ValueError, match="different rows"):
        jd.compare({"a": grouped_fits, "b": grouped_fits[::-1]})
    assert (jd.compare({"a": grouped_fits[1:], "b": grouped_fits[1:]})["delta_aic"] == 0).all()


def test_an_empty_batch_has_results_but_no_further_analysis(grouped_fits):
    for fits in (grouped_fits, jd.fit(jd.Model(X, COUNTS[None], "poisson"))):
        empty_fits = fits[~fits.converged]
        assert len(empty_fits.table()) == len(empty_fits.fitted) == 0
        for operation in (jd.null_model, jd.Fit.robust, jd.Fit.leverage, jd.bootstrap, jd.stepwise):
            with pytest.raises(jd.DataError, match="batch is empty"):
                operation(empty_fits)


def test_resampled_groups_predict_nothing_for_a_level_that_they_lack(grouped_fits):
    new = {"a": 0.0, "side": ["left", "right"]}
    boot = jd.bootstrap(grouped_fits, draws=9)
    limits = boot.confint(lambda f: f.predict(new))
    assert_array_equal(np.isnan(limits).any(-1), np.isnan(grouped_fits.predict(new)))
    assert "another meaning" not in boot.fits.summary()


def test_a_condition_without_responses_has_no_threshold():
    second = np.arange(60) >= 45
    y = np.where(second, np.nan, GAUSSIAN_Y > 1)
    with pytest.warns(jd.FitWarning, match="aliased"):
        fit = jd.fit(jd.Model(np.c_[X[:, 0], second], y, "binomial"))
    assert_array_equal(np.isnan(fit.threshold(0.5, {"x2": [0, 1]})), [False, True])


def test_too_few_draws_to_condition_on_give_the_plain_bootstrap(fit):
    test = jd.goodness_of_fit(fit, method="bootstrap", draws=9)
    larger = (jd.bootstrap(fit, draws=9).fits.deviance >= fit.deviance).sum()
    assert_allclose(test.pvalue, (1 + larger) / 10)


@pytest.mark.slow
def test_moderated_test_counts_rows_as_the_fit_does():
    def compute_pvalue(x, y, **options):
        fit = jd.fit(jd.Model(np.array(x)[:, None], y, "negative_binomial", **options))
        return jd.moderated_test(jd.null_model(fit), fit).pvalue

    repeated = compute_pvalue([0, 0, 0, 0, 1, 1], [0, 1, 1, 1, 4, 9])
    with_frequency = compute_pvalue(
        [0, 0, 1, 1, 5, 3], [0, 1, 4, 9, 2, np.nan], frequency=[1, 3, 1, 1, 0, 1]
    )
    assert_allclose(with_frequency, repeated, rtol=1e-6)


def test_results_of_mle_are_tested_and_compared(fit):
    def log_lik(rate, y):
        return y * jnp.log(rate) - rate - jax.lax.lgamma(y + 1)

    constant, null = jd.mle(log_lik, jd.positive(1.0), COUNTS), jd.null_model(fit)
    assert_allclose(jd.lr_test(constant, fit).pvalue, jd.lr_test(null, fit).pvalue, rtol=1e-6)
    assert_allclose(jd.compare({"mle": constant, "null": null})["weight_aic"], 0.5)


def test_traced_tests_match_eager_ones(fit):
    def compute_pvalues(fit):
        return jd.lr_test(null, fit).pvalue, jd.wald_test(fit.robust(), "x1 = x2").pvalue

    null = jd.null_model(fit)
    assert_allclose(jax.jit(compute_pvalues)(fit), compute_pvalues(fit))
