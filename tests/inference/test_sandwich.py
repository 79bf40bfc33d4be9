"""Clustered covariances, and what a separated level or a leverage of 1 leaves of a sandwich."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats

import jaxdev as jd


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(5)
    cluster = np.repeat(np.arange(9), [1, 2, 3, 5, 6, 8, 9, 12, 14])
    frame = pd.DataFrame({"cluster": rng.permutation(cluster), "x": rng.normal(size=60)})
    frame["z"], frame["level"] = rng.normal(size=60), np.tile(list("abc"), 20)
    frame["y"] = rng.poisson(np.exp(1.5 + 0.3 * frame.x + rng.normal(0, 0.3, 9)[frame.cluster]))
    return frame


def compute_clustered_covariance(X, y, mean, cluster, power):
    """The Poisson's, by Bell and McCaffrey's definition."""
    design, residuals = X * np.sqrt(mean)[:, None], (y - mean) / np.sqrt(mean)
    bread, meat = np.linalg.inv(design.T @ design), 0.0
    for rows in (cluster == label for label in np.unique(cluster)):
        remainder = np.eye(rows.sum()) - design[rows] @ bread @ design[rows].T
        score = design[rows].T @ linalg.fractional_matrix_power(remainder, -power) @ residuals[rows]
        meat = meat + np.outer(score, score)
    return bread @ meat @ bread


@pytest.mark.parametrize(
    ("kind", "power", "factor"),
    [(None, 0, 9 / 8), ("HC1", 0, 9 / 8 * 59 / 57), ("HC2", 0.5, 1), ("HC3", 1, 1)],
)
def test_clustered_covariances_follow_their_definitions(data, kind, power, factor):
    fit = jd.glm("y ~ x + z", data, "poisson")
    X, y, cluster = np.c_[np.ones(60), data.x, data.z], data.y.to_numpy(), data.cluster.to_numpy()
    expected = factor * compute_clustered_covariance(X, y, fit.fitted, cluster, power)
    assert_allclose(fit.robust(kind, cluster=cluster).cov, expected, rtol=1e-8)


def test_clusters_of_one_row_give_the_unclustered_covariances(data):
    fit = jd.glm("y ~ x + z", data, "poisson")
    for kind in ("HC1", "HC2", "HC3"):
        assert_allclose(fit.robust(kind, cluster=np.arange(60)).cov, fit.robust(kind).cov)


def test_clustered_tests_refer_to_t_and_name_their_covariance(data):
    fit = jd.glm("y ~ x + z", data, "poisson").robust("HC2", cluster=data.cluster)
    assert_allclose(fit.pvalues, 2 * stats.t.sf(abs(fit.coef / fit.se), 8))
    assert_allclose(fit.confint()[:, 1], fit.coef + stats.t.ppf(0.975, 8) * fit.se)
    test, slope = jd.wald_test(fit, "x"), jd.derived(fit, lambda coef: coef[1])
    assert_allclose(test.pvalue, fit.pvalues[1])
    assert_allclose(slope.interval, fit.confint()[1])
    texts = [fit.summary(), *map(repr, (fit, fit.table(), test, slope))]
    texts += [result._repr_html_() for result in (fit, test, slope)]
    assert all("cluster-robust CR2" in text for text in texts)
    assert_array_equal(pickle.loads(pickle.dumps(fit)).pvalues, fit.pvalues)


def test_groups_frequencies_and_traces_keep_their_clusters(data):
    data = data.assign(repeats=np.arange(60) % 4, site=np.arange(60) >= 25)
    fits = jd.glm("y ~ x + z", data, "poisson", by="site", frequency="repeats")
    fits = fits.robust("HC2", cluster=data.cluster)
    site_rows = data[data.site]
    repeated = site_rows.loc[site_rows.index.repeat(site_rows.repeats)].reset_index()
    expected = jd.glm("y ~ x + z", repeated, "poisson").robust("HC2", cluster=repeated.cluster)
    assert_allclose(fits.pvalues[1], expected.pvalues, rtol=1e-7)
    assert_allclose(fits[1].pvalues, expected.pvalues, rtol=1e-7)
    assert len(fits[1].cluster_codes) == len(fits[1].fitted)
    traced = jax.jit(lambda fit: fit.robust("HC2", cluster=repeated.cluster))(expected.source)
    assert_allclose(traced.pvalues, expected.pvalues, rtol=1e-7)


def test_variance_that_is_zero_by_construction_is_nan(data):
    """Each level is a cluster, so the scores of the levels' means cancel."""
    fit = jd.glm("y ~ level", data, "poisson")
    with pytest.warns(jd.FitWarning, match="zero by construction"):
        robust = fit.robust(cluster=data.level)
    assert np.isnan(robust.se).all()
    assert np.isnan(robust.predict_interval({"level": ["b"]})).all()
    assert np.isnan(jd.wald_test(robust, [0, 1, -1]).pvalue)
    assert np.isnan(jd.derived(robust, lambda coef: coef[1]).se)


@pytest.mark.filterwarnings("ignore::jaxdev.FitWarning")
@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("cause", ["separation", "leverage"])
def test_degenerate_reference_level_makes_only_dependent_results_nan(data, cause, clustered):
    """Level a is the reference, so every coefficient but the slope depends on it."""
    if cause == "separation":
        data = data.assign(y=data.y * (data.level != "a"))
    else:
        data = data[(data.level != "a") | (data.index == 0)]
    other_rows = data[data.level != "a"]
    fit, expected = (
        jd.glm("y ~ x + level", rows, "poisson").robust(
            "HC3", rows.index % 8 if clustered else None
        )
        for rows in (data, other_rows)
    )
    assert_allclose(fit.se, [np.nan, expected.se[1], np.nan, np.nan], rtol=1e-6)
    new = {"x": 0.5, "level": ["b", "c"]}
    assert_allclose(fit.predict_interval(new), expected.predict_interval(new), rtol=1e-6)
    assert np.isnan(fit.predict_interval({"x": 0.5, "level": ["a"]})).all()
    contrasts = jd.derived(fit, lambda coef: jnp.stack([coef[3] - coef[2], coef[3]]))
    assert_allclose(contrasts.se, [expected.se[2], np.nan], rtol=1e-6)
    assert_allclose(jd.wald_test(fit, [0, 0, -1, 1]).pvalue, expected.pvalues[2], rtol=1e-6)


@pytest.mark.slow
def test_firth_scores_do_not_hide_a_zero_variance(data):
    fit = jd.glm("y ~ level", data, "poisson", firth=True)
    with pytest.warns(jd.FitWarning, match="leverage 1"):
        assert np.isnan(fit.robust(cluster=data.level).se).all()
