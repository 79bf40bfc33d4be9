import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from selection_reference import FORMULA, ReferenceSearch, simulate_experiment, simulate_regression

import jaxdev as jd
from jaxdev.selection.criteria import CandidateFits
from jaxdev.selection.submodel import Scope


def assert_path(selection, reference, criterion, direction, keep=()):
    terms, path = reference.run_stepwise(criterion, direction, keep)
    assert (selection.terms, list(selection.table().term[1:])) == (terms, path)
    assert_allclose(selection.score, reference.compute_score(terms, criterion), rtol=1e-8)


@pytest.mark.parametrize(("criterion", "direction"), [("aic", "backward"), ("aicc", "forward")])
def test_each_member_matches_the_reference_steps(rng, criterion, direction):
    X, _, y = simulate_regression(rng, (30,))
    weights, offset = rng.uniform(0.5, 2, (2, 30, 60))
    model = jd.Model(X, y, weights=weights, offset=offset)
    selection = jd.stepwise(model, criterion=criterion, direction=direction, keep="x6")
    for i, member in enumerate(selection):
        reference = ReferenceSearch.from_arrays(X[i], y[i], weights=weights[i], offset=offset[i])
        assert_path(member, reference, criterion, direction, ["x6"])
    assert_allclose(getattr(selection.fit, criterion), selection.score, rtol=1e-10)


def test_factors_are_single_terms_and_interactions_require_main_effects(rng):
    for _ in range(12):
        table, terms = simulate_experiment(rng)
        y = table["y"]
        assert_path(
            jd.stepwise(jd.Model.from_formula(FORMULA, table)),
            ReferenceSearch(terms, y),
            "aic",
            "both",
        )
    assert {"x", "z", "x:z"} <= set(
        jd.stepwise(jd.Model.from_formula(FORMULA, table), keep="z:x").terms
    )


def test_poisson_groups_match_the_reference_steps(rng):
    parts = [simulate_experiment(rng, n) for n in (120, 75, 99)]
    for table, _ in parts:
        table["y"] = rng.poisson(np.exp(1 + table["eta"]))
    data = pd.concat(pd.DataFrame(table).assign(site=site) for site, (table, _) in enumerate(parts))
    model = jd.Model.from_formula(FORMULA, data, "poisson", by="site")
    for direction in ("both", "forward"):
        selection = jd.stepwise(model, criterion="bic", direction=direction)
        by_pvalue = jd.stepwise(model, criterion="pvalue", direction=direction)
        for i, (table, terms) in enumerate(parts):
            reference = ReferenceSearch(terms, table["y"], sm.families.Poisson())
            assert_path(selection[i], reference, "bic", direction)
            assert by_pvalue[i].terms == reference.run_pvalue_stepwise(direction, dispersion=False)
    assert list(selection.table().index.unique("site")) == [0, 1, 2]


@pytest.mark.slow
def test_pvalues_come_from_f_tests_where_the_dispersion_is_estimated(rng):
    X, eta, y = simulate_regression(rng, (20,))
    selection = jd.stepwise(jd.Model(X, y), criterion="pvalue", alpha=0.1)
    for i, member in enumerate(selection):
        reference = ReferenceSearch.from_arrays(X[i], y[i])
        assert member.terms == reference.run_pvalue_stepwise("both", dispersion=True, alpha=0.1)
        current = frozenset(member.terms)
        assert_allclose(
            member.score,
            max(reference.compute_pvalue(current, current - {a}, dispersion=True) for a in current),
        )
    counts = 3 * rng.poisson(np.exp(eta[0]))
    selection = jd.stepwise(jd.Model(X[0], counts, "quasipoisson"), criterion="pvalue")
    reference = ReferenceSearch.from_arrays(X[0], counts, sm.families.Poisson())
    assert selection.terms == reference.run_pvalue_stepwise("both", dispersion=True)


def test_the_table_shows_each_step(rng):
    table, terms = simulate_experiment(rng)
    steps = jd.stepwise(jd.Model.from_formula(FORMULA, table)).table()
    reference, current = ReferenceSearch(terms, table["y"]), frozenset(terms)
    assert list(steps.action[:2]) == ["start", "drop"]
    for row in steps.itertuples():
        previous_rank, current = reference.fit(current)[2], current ^ {row.term} - {""}
        _, deviance, rank = reference.fit(current)
        assert (row.df, row.df_resid) == (abs(rank - previous_rank), 120 - rank)
        assert_allclose(
            [row.deviance, row.aic], [deviance, reference.compute_score(current, "aic")]
        )


@pytest.mark.slow
def test_aliased_collinear_and_exact_members_match_the_reference(rng):
    X, _, y = simulate_regression(rng, (7,))
    X[0, :, 3] = X[0, :, 0]
    X[1, :, 1] = 0.1
    X[2] = (10 + rng.random((60, 1))) ** np.array([1, 2, 3, 0, 0, 0]) * np.where(
        np.arange(6) < 3, 1, X[2]
    )
    X[3] *= [1e150, 1e-150, 1, 1, 1, 1]
    y[4] = 3 + X[4, :, 1] - X[4, :, 4]
    y[5] = 2.5
    X[6, 0, 0] = np.inf
    for direction in ("forward", "both"):
        with pytest.warns(jd.FitWarning, match="7 searches: 1 had invalid data"):
            selection = jd.stepwise(jd.Model(X, y), direction=direction)
        for i in range(4):
            assert_path(selection[i], ReferenceSearch.from_arrays(X[i], y[i]), "aic", direction)
        assert (selection[4].terms, selection[5].terms, selection[6].terms) == (
            ["x2", "x5"],
            [],
            [],
        )
        assert_array_equal(selection.score[4:], [-np.inf, -np.inf, np.nan])
        assert selection.status[6] == jd.Status.INVALID_DATA


@pytest.mark.slow
def test_completely_separated_candidates_are_skipped(rng):
    X, eta, _ = simulate_regression(rng, (3,))
    y = rng.random(eta.shape) < special.expit(2 * eta)
    y[1] = X[1, :, 3] > 0
    for direction in ("both", "forward"):
        with pytest.warns(jd.FitWarning, match="1 skipped"):
            selection = jd.stepwise(jd.Model(X, y, "binomial"), direction=direction)
        assert_array_equal(selection.skipped, [False, True, False])
        assert not selection.selected[1, 3]
        assert (selection.status == jd.Status.CONVERGED).all()
        assert_path(
            selection[2],
            ReferenceSearch.from_arrays(X[2], y[2], sm.families.Binomial()),
            "aic",
            direction,
        )


def test_forward_search_of_a_wide_design_stops_at_half_the_rows(rng):
    X = rng.normal(size=(24, 70))
    model = jd.Model(X, 3 * X[:, 5] - 3 * X[:, 60] + rng.normal(size=24))
    selection = jd.stepwise(model, direction="forward")
    assert (
        selection.terms
        == ReferenceSearch.from_arrays(X, model.data.y).run_stepwise(
            "aic", "forward", max_steps=11
        )[0]
    )
    assert selection.table().df_resid.iloc[-1] == 12
    with pytest.raises(ValueError, match=r"too few.*direction='forward'"):
        jd.stepwise(model)


def test_a_factor_requires_the_term_that_spans_its_constant(rng):
    a, b = np.tile(["p", "q"], 30), np.repeat(["u", "v", "w"], 20)
    data = {"a": a, "b": b, "y": 5.0 * (b == "v") + rng.normal(size=60)}
    scope = Scope.from_model(jd.Model.from_formula("y ~ 0 + a + b", data))
    assert_array_equal(scope.find_droppable(np.ones(2, bool)), [False, True])


def test_tall_data_are_streamed(rng):
    X, _, y = simulate_regression(rng, row_count=150_000)
    reference = ReferenceSearch.from_arrays(X, y)
    assert_path(jd.stepwise(jd.Model(X, y)), reference, "aic", "both")


@pytest.mark.slow
def test_jit_and_vmap_match_the_reference_steps(rng):
    X, eta, _ = simulate_regression(rng, (4,), column_count=3)
    y = rng.poisson(np.exp(eta))
    selection = jax.jit(jax.vmap(lambda X, y: jd.stepwise(jd.Model(X, y, "poisson"))))(X, y)
    for i, member in enumerate(selection):
        assert_path(
            member, ReferenceSearch.from_arrays(X[i], y[i], sm.families.Poisson()), "aic", "both"
        )


def test_new_rows_and_other_kept_terms_compile_nothing(rng, compilations):
    X, _, y = simulate_regression(rng)
    jd.stepwise(jd.Model(X, y))
    with compilations() as compiled:
        jd.stepwise(jd.Model(X[:50], y[:50]), keep=["x2"]).table()
    assert not compiled


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("poisson", {"criterion": "AIC"}, "Did you mean 'aic'"),
        ("poisson", {"direction": "up"}, "Unknown direction"),
        ("poisson", {"keep": ["x9"]}, "Unknown term 'x9'"),
        ("poisson", {"alpha": 5}, "between 0 and 1"),
        ("quasipoisson", {}, "no likelihood.*pvalue"),
    ],
)
def test_invalid_options_raise(family, options, message):
    with pytest.raises(ValueError, match=message):
        jd.stepwise(jd.Model(np.eye(5, 2), np.arange(5), family), **options)


def test_a_flat_psychometric_candidate_is_usable():
    assert CandidateFits.create(np.array(-9.0), 5.0, 2, jd.Status.FLAT.value, 0.0).is_usable
