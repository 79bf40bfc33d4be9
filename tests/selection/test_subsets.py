import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from selection_reference import FORMULA, ReferenceSearch, simulate_experiment, simulate_regression

import jaxdev as jd
from jaxdev.selection import branch_and_bound, subsets


def assert_exact(selection, reference, criterion, **options):
    rows, table = reference.list_best_subsets(criterion, **options), selection.table()
    scores = np.array([score for score, _ in rows])
    assert list(table.terms) == [" + ".join(terms) or "1" for _, terms in rows]
    assert_allclose(table[criterion], scores, rtol=1e-8)
    relative_likelihood = np.exp((scores.min() - scores) / 2)
    assert_allclose(table.weight, relative_likelihood / relative_likelihood.sum(), atol=1e-6)
    assert selection.terms == rows[scores.round(7).argmin()][1]
    assert_allclose(selection.score, scores.min(), rtol=1e-8)


@pytest.fixture(params=["enumeration", "branch and bound"])
def method(request, monkeypatch):
    if request.param == "branch and bound":
        monkeypatch.setattr(subsets, "_MAX_ELIMINATION_TERMS", 0)
        monkeypatch.setattr(branch_and_bound, "_MAX_FRONTIER_ELEMENTS", 500)


@pytest.mark.usefixtures("method")
def test_ill_conditioned_members_match_brute_force(rng):
    X, _, y = simulate_regression(rng, (24,), row_count=40, column_count=8)
    weights = rng.uniform(0.5, 2, (24, 40))
    X[0, :, 3] = X[0, :, 0]
    X[1, :, 1] = 0.1
    X[2, :, :3] = (10 + rng.random((40, 1))) ** np.array([1, 2, 3])
    X[3, :, 7] = X[3, :, 0] - X[3, :, 2]
    y[4] = X[4].sum(1) + 1e-5 * y[4]
    y[-2] = 3 + X[-2, :, 1] - X[-2, :, 4]
    y[-1, 0] = np.inf
    with pytest.warns(jd.FitWarning, match="1 had invalid data"):
        selection = jd.best_subset(jd.Model(X, y, weights=weights))
    for i in range(22):
        assert_exact(
            selection[i], ReferenceSearch.from_arrays(X[i], y[i], weights=weights[i]), "aic"
        )
    assert (selection[-2].terms, selection[-1].terms) == (["x2", "x5"], [])
    assert_array_equal(selection.score[-2:], [-np.inf, np.nan])


@pytest.mark.parametrize("per_size", [1, 3])
def test_factors_interactions_and_size_limits_match_brute_force(rng, per_size):
    options = {"max_size": 5, "keep": ["w"], "per_size": per_size}
    for _ in range(8):
        table, terms = simulate_experiment(rng)
        selection = jd.best_subset(
            jd.Model.from_formula(FORMULA, table), criterion="aicc", **options
        )
        assert_exact(selection, ReferenceSearch(terms, table["y"]), "aicc", **options)


def test_poisson_subsets_match_brute_force(rng, monkeypatch):
    monkeypatch.setattr(subsets, "_MAX_UNSCREENED_SUBSETS", 0)
    table, terms = simulate_experiment(rng)
    table["y"] = rng.poisson(np.exp(1 + table["eta"]))
    selection = jd.best_subset(
        jd.Model.from_formula(FORMULA, table, "poisson"), criterion="bic", per_size=2
    )
    assert_exact(
        selection, ReferenceSearch(terms, table["y"], sm.families.Poisson()), "bic", per_size=2
    )


def test_families_with_local_maxima_give_no_bounds():
    for family in jd.families.Tweedie(1.05), jd.families.Gaussian(link="log"):
        assert not family.finds_global_maximum
    for family in jd.families.Poisson(), jd.families.Gaussian():
        assert family.finds_global_maximum


def test_a_search_of_thirty_terms_is_exact(rng):
    # With orthogonal columns, the best subset of each size holds the largest effects.
    columns = np.linalg.qr(np.column_stack([np.ones(100), rng.normal(size=(100, 30))]))[0][:, 1:]
    y = columns @ rng.normal(0, 3, 30) + rng.normal(size=100)
    order = np.argsort(-abs(y @ columns))
    table = jd.best_subset(jd.Model(columns, y)).table()
    assert list(table.terms[1:]) == [
        " + ".join(f"x{k + 1}" for k in sorted(order[:size])) for size in range(1, 31)
    ]

    X, _, y = simulate_regression(rng, row_count=100, column_count=30)
    selection = jd.best_subset(jd.Model(X, y))
    rows = ReferenceSearch.from_arrays(X, y).list_best_subsets("aic", max_size=3)
    assert_allclose(selection.table().aic[:4], [score for score, _ in rows])
    assert (
        selection.score
        <= ReferenceSearch.from_arrays(X, y).compute_score(selection.terms, "aic") + 1e-8
    )


def test_pruning_is_exact_with_correlated_columns(rng):
    X = rng.normal(size=(100, 40, 12)).cumsum(-1)
    y = X[..., ::4].sum(-1) + 4 * rng.normal(size=(100, 40))
    selection = jd.best_subset(jd.Model(X, y, intercept=False), per_size=2)
    masks = np.arange(2**12)[:, None] >> np.arange(12) & 1
    table, sizes = selection.table(), masks.sum(1)
    for i in range(0, 100, 5):
        gram = np.where(masks[:, None] & masks[..., None], X[i].T @ X[i], np.eye(12))
        coef = np.linalg.solve(gram, (masks * (y[i] @ X[i]))[..., None])[..., 0]
        rss = np.square(y[i] - coef @ X[i].T).sum(1)
        assert_array_equal(selection.selected[i], masks[(40 * np.log(rss) + 2 * sizes).argmin()])
        best = np.concatenate([np.sort(rss[sizes == size])[:2] for size in range(13)])
        assert_allclose(table.deviance[i], best)


def test_reaching_the_node_limit_warns(rng, monkeypatch):
    X, _, y = simulate_regression(rng, row_count=100, column_count=30)
    selection = jd.best_subset(jd.Model(X, y))
    monkeypatch.setattr(branch_and_bound, "_MAX_NODES", 20)
    with pytest.warns(jd.FitWarning, match="node limit"):
        selection.table()
    with pytest.warns(jd.FitWarning, match="did not converge"):
        assert jd.best_subset(jd.Model(X, y)).status == jd.Status.NOT_CONVERGED


def test_constant_columns_do_not_lengthen_the_search(rng, monkeypatch):
    monkeypatch.setattr(branch_and_bound, "_MAX_NODES", 2**12)
    # Small chunks also split the fits of the nodes.
    monkeypatch.setattr("jaxdev.execution.planning._MAX_PARTITION_ELEMENTS", 2 * 31**2)
    X, _, y = simulate_regression(rng, column_count=5)
    X[:, 4] = X[:, 0]
    selection = jd.best_subset(jd.Model(np.pad(X, ((0, 0), (0, 25))), y))
    unpadded = jd.best_subset(jd.Model(X, y))
    assert selection.status == jd.Status.CONVERGED
    assert selection.terms == unpadded.terms
    assert_allclose(selection.score, unpadded.score)


def test_groups_with_fewer_rows_than_columns_match_brute_force(rng):
    X, _, y = simulate_regression(rng, row_count=3008, column_count=17)
    table = {f"x{k + 1}": column for k, column in enumerate(X.T)}
    formula = "y ~ " + " + ".join(table)
    model = jd.Model.from_formula(formula, table | {"y": y, "g": np.arange(3008) >= 8}, by="g")
    selection = jd.best_subset(model, max_size=2)
    for member, rows in zip(selection, (slice(8), slice(8, None)), strict=True):
        best = min(
            ReferenceSearch.from_arrays(X[rows], y[rows]).list_best_subsets("aic", max_size=2)
        )
        assert member.terms == best[1]


def test_small_subsets_of_a_wide_design_match_brute_force(rng):
    X, _, y = simulate_regression(rng, row_count=24, column_count=45)
    X[3, 44] = np.nan
    reference = ReferenceSearch.from_arrays(np.delete(X, 3, 0), np.delete(y, 3))
    assert_exact(jd.best_subset(jd.Model(X, y), max_size=2), reference, "aic", max_size=2)


def test_jit_and_vmap_match_brute_force(rng):
    X, _, y = simulate_regression(rng, (4,), column_count=3)
    X[0, :, 2] = X[0, :, 0]
    selection = jax.jit(jax.vmap(lambda X, y: jd.best_subset(jd.Model(X, y, intercept=False))))(
        X, y
    )
    for i, member in enumerate(selection):
        assert_exact(member, ReferenceSearch.from_arrays(X[i], y[i], intercept=False), "aic")


@pytest.mark.parametrize(
    ("family", "n_terms", "options", "message"),
    [
        ("gaussian", 41, {}, "max_size.*jd.stepwise or jd.lasso_path"),
        ("poisson", 21, {}, "20 terms"),
        ("poisson", 3, {"criterion": "pvalue"}, "Unknown criterion"),
        ("poisson", 3, {"max_size": 1, "keep": ["x1", "x2"]}, "counts the 2 terms"),
        ("poisson", 3, {"max_size": 1.5}, "whole number"),
        ("quasipoisson", 3, {}, "no likelihood"),
    ],
)
def test_invalid_options_raise_before_compiling(compilations, family, n_terms, options, message):
    with compilations() as compiled, pytest.raises(ValueError, match=message):
        jd.best_subset(jd.Model(np.eye(50, n_terms), np.arange(50), family), **options)
    assert not compiled
