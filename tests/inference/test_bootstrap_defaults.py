"""Bootstrap statistics, weights, units, clusters and limits under default settings."""

import math
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jaxdev as jd

pytestmark = pytest.mark.filterwarnings("ignore::jaxdev.FitWarning")

ROW_COUNT = 64
X, NOISE = np.random.default_rng(0).normal(size=(2, ROW_COUNT, 1))
NOISE = NOISE[:, 0]
WEIGHTS = np.resize([2.0, 5.0], ROW_COUNT)
CLUSTERS = np.repeat(np.arange(16), np.resize([3, 5], 16))
CLUSTERED_Y = X[:, 0] + NOISE[CLUSTERS] + 0.3 * NOISE


def branch_on_slope(fit):
    return fit.coef[0] if fit.coef[1] > 0.2 else 0.0


@pytest.mark.parametrize("draws", [99, 1999])
def test_statistic_sees_one_refit(draws):
    boot = jd.bootstrap(jd.fit(jd.Model(X, NOISE)), draws=draws)
    coef = boot.refits.coef
    is_largest = boot.replicates(lambda fit: fit.coef[..., 1] >= fit.coef.max())
    assert_array_equal(is_largest, coef[:, 1] >= coef[:, 0])
    assert_array_equal(boot.replicates(branch_on_slope), (coef[:, 1] > 0.2) * coef[:, 0])
    generator = np.random.default_rng(0)
    assert len(np.unique(boot.replicates(lambda fit: generator.random()))) == draws


def test_statistic_is_nan_where_it_raises():
    boot = jd.bootstrap(jd.fit(jd.Model(X, NOISE)), draws=99)
    cutoff = boot.fit.coef[1] - 0.05
    with pytest.warns(jd.FitWarning, match="where it raised"):
        values = boot.replicates(lambda fit: math.sqrt(fit.coef[1] - cutoff))
    assert_array_equal(np.isnan(values), boot.refits.coef[:, 1] < cutoff)
    with pytest.raises(ValueError, match="coefficient"):
        boot.replicates(lambda fit: jd.wald_test(fit, "unknown").pvalue)


def test_traced_statistic_sees_one_refit():
    boot = jd.bootstrap(jd.fit(jd.Model(X, NOISE)), draws=99)
    actual = jax.jit(lambda boot: boot.replicates(lambda fit: fit.coef / fit.coef.sum()))(boot)
    assert_allclose(actual, boot.refits.coef / boot.refits.coef.sum(1, keepdims=True))
    with pytest.raises(ValueError, match="must be traceable"):
        jax.jit(lambda boot: boot.replicates(branch_on_slope))(boot)


def make_weighted_model(name):
    rng, mean = np.random.default_rng(1), np.exp(2 + X[:, 0] / 2)
    counts = rng.negative_binomial(3, 3 / (3 + mean))
    if name == "binomial":
        y = rng.binomial(6, special.expit(X[:, 0]))
        return jd.Model(X, y, name, trials=6, weights=WEIGHTS / 2)
    if name == "fractional":
        return jd.Model(X, counts, "negative_binomial", weights=WEIGHTS + 0.3)
    responses = {"negative_binomial": counts, "beta": special.expit(NOISE / 2), "huber": NOISE}
    # Gamma's two estimates of the dispersion differ on lognormal data.
    return jd.Model(X, responses.get(name, np.exp(1.5 * NOISE)), name, weights=WEIGHTS)


@pytest.mark.parametrize(
    "name",
    [
        "binomial",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("fractional", "negative_binomial", "beta", "huber", "gamma")
        ),
    ],
)
@pytest.mark.slow
def test_weighted_draws_have_the_variance_of_the_fit(name):
    fit = jd.fit(make_weighted_model(name))
    assert_allclose(np.std(jd.bootstrap(fit).replicates(), axis=0), fit.se, rtol=0.12)
    variances = fit.simulate(0, 1999).var(0) / (36 if name == "binomial" else 1)
    if name == "huber":
        assert_allclose(variances[::2].mean() / variances[1::2].mean(), 2.5, rtol=0.05)
        return
    expected = fit.dispersion * (fit.residuals("response") / fit.residuals("pearson")) ** 2
    assert_allclose(np.mean(variances / expected), 1, rtol=0.05)


@pytest.mark.slow
def test_weighted_likelihood_ratio_is_that_of_repeated_rows():
    y = np.resize([2, 8, 5, 3, 7, 1, 5, 6, 7], ROW_COUNT)

    def compute_pvalue(**options):
        fits = (
            jd.fit(jd.Model(X, y, name, **options)) for name in ("poisson", "negative_binomial")
        )
        return jd.lr_test(*fits, method="bootstrap", draws=99).pvalue

    expected = compute_pvalue(frequency=WEIGHTS)
    assert 0.02 < expected < 0.9
    assert compute_pvalue(weights=WEIGHTS) == expected


def test_weights_without_a_distribution_are_refused():
    fit = jd.fit(jd.Model(X, 1.0 * (NOISE > 0), "binomial", trials=6, weights=WEIGHTS / 7))
    with pytest.raises(ValueError, match="whole numbers"):
        fit.simulate(0)


@pytest.mark.slow
def test_fractional_powers_of_a_density_are_refused():
    fit = jd.fit(jd.Model(X, special.expit(NOISE), "beta", weights=WEIGHTS / 70))
    with pytest.raises(ValueError, match="whole weights"):
        jd.bootstrap(fit)
    with pytest.raises(ValueError, match="no distribution"):
        fit.simulate(0)


@pytest.mark.parametrize("kind", ["parametric", "pairs"])
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_intervals_do_not_depend_on_units(kind, scale):
    def compute_intervals(x_unit, y_unit):
        fit = jd.fit(jd.Model(X * x_unit, np.exp(NOISE) * y_unit))
        boot = jd.bootstrap(fit, kind=kind, draws=99)
        limits = boot.confint(lambda f: np.r_[f.coef, f.dispersion], level=0.8, method="bca")
        return limits / np.array([y_unit, y_unit / x_unit, y_unit**2])[:, None]

    expected = compute_intervals(1, 1)
    assert_allclose(compute_intervals(scale, 1), expected, rtol=1e-7)
    assert_allclose(compute_intervals(1, scale), expected, rtol=1e-7)


def test_ties_with_the_original_do_not_depend_on_rounding():
    boot = jd.bootstrap(jd.fit(jd.Model(X[:, :0], 1.0 * (NOISE > 0))), kind="pairs", draws=99)
    expected = boot.confint(lambda f: np.round(f.coef * ROW_COUNT), method="bca") / ROW_COUNT
    assert_allclose(boot.confint(method="bca"), expected)


@pytest.mark.parametrize("kind", [None, pytest.param("HC3", marks=pytest.mark.slow)])
def test_cluster_refits_equal_fits_of_repeated_clusters(kind):
    fit = jd.fit(jd.Model(X, CLUSTERED_Y)).robust(kind, CLUSTERS)
    boot = pickle.loads(pickle.dumps(jd.bootstrap(fit, draws=99)))
    assert "cluster" in repr(boot)
    frequency = boot.fits.model.data.frequency[3].astype(int)
    drawn = [np.flatnonzero(k == CLUSTERS) for k in range(16)]
    drawn = [rows for rows in drawn for _ in range(frequency[rows[0]])]
    assert len(drawn) == 16
    rows, labels = np.concatenate(drawn), np.repeat(np.arange(16), list(map(len, drawn)))
    expected = jd.fit(jd.Model(X[rows], CLUSTERED_Y[rows])).robust(kind, labels)
    assert_allclose(boot.replicates()[3], expected.coef)
    assert_allclose(boot.replicates(lambda f: f.pvalues)[3], expected.pvalues, rtol=1e-6)
    assert np.isfinite(boot.confint(method="bca", level=0.8)).all()


@pytest.mark.slow
def test_groups_resample_their_own_clusters():
    data = pd.DataFrame({"x": X[:, 0], "y": CLUSTERED_Y, "g": CLUSTERS % 2, "f": WEIGHTS})
    fits = jd.glm("y ~ x", data, by="g", frequency="f").robust(cluster=CLUSTERS)
    boot, single = jd.bootstrap(fits, draws=99), jd.bootstrap(fits[0], draws=99)
    assert_allclose(boot.replicates(lambda f: f.se)[0], single.replicates(lambda f: f.se))
    assert_allclose(boot.confint(method="bca")[0], single.confint(method="bca"))


def test_robust_fits_are_not_simulated_by_default():
    fit = jd.fit(jd.Model(X, CLUSTERED_Y))
    assert jd.bootstrap(fit.robust(), draws=99).kind == "pairs"
    with pytest.raises(ValueError, match="ignore the clusters"):
        jd.bootstrap(fit.robust(cluster=CLUSTERS), kind="parametric")
    with pytest.raises(ValueError, match="robust covariance"):
        jd.goodness_of_fit(fit.robust(cluster=CLUSTERS))


@pytest.mark.slow
def test_singleton_reference_level_makes_only_dependent_results_nan():
    data = {"x": X[:, 0], "level": ["a"] + ["b", "c", "c"] * 21, "y": NOISE}
    boot = jd.bootstrap(jd.glm("y ~ x + level", data), kind="pairs", draws=99)
    is_absent = boot.fits.model.data.frequency[:, 0] == 0
    assert_array_equal(np.isnan(boot.replicates()), is_absent[:, None] & [True, False, True, True])
    assert_array_equal(boot.replicates(lambda f: f.coef), boot.replicates())
    assert_array_equal(np.isnan(boot.replicates(lambda f: f.se)), np.isnan(boot.replicates()))
    assert np.isfinite(boot.replicates(lambda f: f.predict({"x": [0.0], "level": ["b"]}))).all()
    assert_array_equal(np.isnan(boot.confint()[:, 0]), [True, False, True, True])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["parametric", "pairs"])
def test_separated_level_makes_only_dependent_results_nan(kind):
    is_other = np.arange(ROW_COUNT) >= 12
    y = np.random.default_rng(2).poisson(np.exp(1 + X[:, 0] / 2)) * is_other
    fit = jd.fit(jd.Model(np.c_[X, is_other], y, "poisson"))
    boot = jd.bootstrap(fit, kind=kind, draws=99)
    values = boot.replicates(lambda f: [*f.coef, f.coef[0] + f.coef[2], np.exp(f.coef[0])])
    assert_array_equal(np.isnan(values).mean(0), [1, 0, 1, 0, 1])
    assert_allclose(values[:, 1].std(), fit.se[1], rtol=0.3)
    assert_array_equal(np.isnan(boot.confint(method="bca")[:, 0]), [True, False, True])


def test_too_many_draws_are_refused():
    fit = jd.fit(jd.Model(X, NOISE))
    for call in (
        lambda draws: fit.simulate(0, draws),
        lambda draws: jd.bootstrap(fit, draws=draws),
        lambda draws: jd.goodness_of_fit(fit, method="bootstrap", draws=draws),
        lambda draws: jd.lr_test(jd.null_model(fit), fit, method="bootstrap", draws=draws),
    ):
        with pytest.raises(ValueError, match="fewer `draws`"):
            call(10**12)
