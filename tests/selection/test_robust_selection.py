"""Selection and data splitting with a robust covariance, and searches that exceed memory."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxdev as jd

CLUSTERS = np.repeat(np.arange(16), 4)


@pytest.fixture(scope="module")
def data():
    """`z` and `level` are constant within a cluster, and have no effect."""
    rng = np.random.default_rng(1)
    z, effect = rng.normal(size=(2, 16))[:, CLUSTERS]
    x, noise = rng.normal(size=(2, 64))
    level = np.array(list("abc"))[CLUSTERS % 3]
    return pd.DataFrame({"x": x, "z": z, "level": level, "y": x + effect + 0.1 * noise})


def fit_clustered(terms, data, kind=None):
    return jd.glm(f"y ~ {' + '.join(terms)}", data).robust(kind, CLUSTERS)


def compute_pvalue(terms, term, data, kind):
    fit = fit_clustered(terms, data, kind)
    return jd.wald_test(fit, [name for name in fit.names if name.startswith(term)]).pvalue


@pytest.mark.parametrize("kind", [None, pytest.param("HC2", marks=pytest.mark.slow)])
def test_stepwise_follows_the_robust_wald_tests(data, kind):
    terms = ["x", "z", "level"]
    fit = fit_clustered(terms, data, kind)
    assert jd.stepwise(fit.source).terms != ["x"]
    selection = pickle.loads(pickle.dumps(jd.stepwise(fit)))
    assert selection.terms == jd.stepwise(fit, direction="forward").terms == ["x"]
    for step in selection.table()[1:].itertuples():
        pvalues = {term: compute_pvalue(terms, term, data, kind) for term in terms}
        assert step.term == max(pvalues, key=pvalues.get)
        assert_allclose(step.pvalue, pvalues[step.term])
        terms.remove(step.term)
    expected = fit_clustered(["x"], data, kind)
    assert_allclose(selection.naive_fit.pvalues, expected.pvalues)
    assert_allclose(selection.fit.se, expected.se)
    assert "cluster" in repr(selection)
    with pytest.raises(ValueError, match="withheld"):
        selection.fit.confint()


@pytest.mark.parametrize(("criterion", "penalty"), [("aic", 2), ("bic", np.log(64))])
def test_information_criteria_set_the_level(criterion, penalty):
    X, Y = np.random.default_rng(0).normal(size=(2, 64, 64))
    fits = jd.fit(jd.Model(X[:, :1], Y)).robust(cluster=CLUSTERS)
    selected = jd.stepwise(fits, criterion=criterion).selected[:, 0]
    assert selected.any()
    assert_array_equal(selected, fits.pvalues[:, 1] < stats.chi2.sf(penalty, 1))


def test_split_keeps_clusters_whole(data):
    parts = []

    def select(part):
        parts.append(part)
        return jd.stepwise(part)

    fit = jd.split_inference(fit_clustered(["x", "z", "level"], data), select)
    is_selecting = parts[0].data.frequency > 0
    assert sorted(is_selecting.reshape(16, 4).sum(1)) == [0] * 8 + [4] * 8
    assert "cluster" in repr(jd.stepwise(parts[0]))
    expected = jd.glm(f"y ~ {' + '.join(fit.model.terms)}", data[~is_selecting])
    assert_allclose(fit.pvalues, expected.robust(cluster=CLUSTERS[~is_selecting]).pvalues)


@pytest.mark.slow
def test_groups_and_traces_select_as_single_fits_do(data):
    fits = jd.glm("y ~ x + z", data.assign(g=CLUSTERS % 2), by="g").robust(cluster=CLUSTERS)
    selection, split = jd.stepwise(fits), jd.split_inference(fits, jd.stepwise)
    assert_allclose(selection[1].naive_fit.se, jd.stepwise(fits[1]).naive_fit.se)
    assert_allclose(split.se[1, 0], jd.split_inference(fits[1], jd.stepwise).se[0])
    traced = jax.jit(lambda fit: jd.split_inference(fit, jd.stepwise).se)(fits[1])
    assert_allclose(traced, split.se[1])


def test_best_subset_refuses_a_robust_fit(data):
    with pytest.raises(ValueError, match="robust covariance"):
        jd.best_subset(fit_clustered(["x"], data))


def test_searches_that_exceed_memory_are_refused():
    X = np.random.default_rng(0).normal(size=(64, 8))
    with pytest.raises(ValueError, match="per_size"):
        jd.best_subset(jd.Model(X, X[:, 0], "gaussian"), per_size=10**12)
    batch = jd.Model(np.tile(X, (10**3, 1, 1, 1))[..., :4, :], np.ones((10**6, 4)))
    with pytest.raises(ValueError, match="memory"):
        jd.stepwise(batch, direction="forward")
