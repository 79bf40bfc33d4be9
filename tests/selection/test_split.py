"""The fit of a selected model, and inference by data splitting."""

from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from selection_reference import FORMULA, simulate_experiment, simulate_regression

import jaxdev as jd


def make_fixed_selector(*names, parts=None):
    """A selector that ignores the data."""

    def select(model):
        if parts is not None:
            parts.append(model)
        mask = np.isin(model.terms, names)
        return SimpleNamespace(selected=np.broadcast_to(mask, (*model.batch_shape, len(mask))))

    return select


@pytest.fixture
def selection(rng):
    X, _, y = simulate_regression(rng)
    X[:5, 1] = np.nan
    # Noise that no column explains.
    design = sm.add_constant(X[5:])
    y[5:] = sm.OLS(y[5:], design).fit().resid + X[5:, 0] - X[5:, 2]
    return jd.stepwise(jd.Model(X, y))


def test_one_fit_has_only_the_selected_columns_on_the_same_rows(selection):
    X, y = selection.model.data[:2]
    fit, expected = selection.naive_fit, sm.OLS(y[5:], sm.add_constant(X[5:, [0, 2]])).fit()
    assert (fit.names, fit.nobs) == (["Intercept", "x1", "x3"], 55)
    assert_allclose([fit.coef, fit.pvalues], [expected.params, expected.pvalues], atol=1e-15)
    assert_allclose([fit.predict(X[5:]), fit.predict(X[5:, [0, 2]])], [expected.fittedvalues] * 2)


def test_the_fit_withholds_pvalues_and_intervals(selection):
    fit = selection.fit
    assert_array_equal(fit.coef, selection.naive_fit.coef)
    assert "split_inference" in fit.summary()
    assert "P(>" not in fit.summary()
    assert list(fit.table()) == ["coef", "se"]
    for call in (
        lambda: fit.pvalues,
        fit.confint,
        fit.robust,
        lambda: fit.predict_interval(np.zeros((1, 6)), 0.95),
        lambda: jd.f_test(jd.null_model(fit), fit),
        lambda: jd.wald_test(fit, "x1 = 0"),
        lambda: jd.drop1(fit),
        lambda: jd.derived(fit, sum),
        lambda: jd.bootstrap(fit),
        lambda: jax.tree.map(np.array, fit).pvalues,
    ):
        with pytest.raises(ValueError, match="split_inference"):
            call()


def test_a_formula_fit_predicts_from_the_selected_columns_alone(rng):
    table = pd.DataFrame(simulate_experiment(rng)[0])
    table["y"] = 3 * (table.g == "b") + smf.ols(FORMULA, table).fit().resid
    fit = jd.stepwise(jd.Model.from_formula(FORMULA, table)).fit
    assert "y ~ g\n" in fit.summary()
    assert_allclose(fit.predict(table[["g"]]), 3 * (table.g == "b"), atol=1e-12)


@pytest.mark.slow
def test_splitting_restores_coverage_on_pure_noise(rng):
    X, y = rng.normal(size=(1500, 100, 6)), rng.normal(size=(1500, 100))
    model = jd.Model(X, y, frequency=1)

    def compute_coverage(fit):
        low, high = np.moveaxis(fit.confint(method="wald")[:, 1:], -1, 0)
        return ((low < 0) & (high > 0)).sum() / np.isfinite(low).sum()

    selection = jd.stepwise(model)
    assert_array_equal(np.isfinite(selection.fit.coef[:, 1:]), selection.selected)
    assert not selection.fit.model.find_aliased(selection.fit.coef).any()
    assert 0.63 < compute_coverage(selection.naive_fit) < 0.72
    assert 0.93 < compute_coverage(jd.split_inference(model, jd.stepwise)) < 0.97
    with pytest.raises(ValueError, match="withheld"):
        selection.fit[0].confint()


def test_the_parts_are_disjoint_and_depend_on_the_key(rng):
    X, _, y = simulate_regression(rng)
    parts = []
    fits = [
        jd.split_inference(
            jd.Model(X, y), make_fixed_selector("x1", "x3", parts=parts), fraction=0.3, key=key
        )
        for key in (1, jax.random.key(1), 2)
    ]
    is_inference_row = parts[0].data.frequency == 0
    assert is_inference_row.sum() == fits[0].nobs == 42
    expected = sm.OLS(y[is_inference_row], sm.add_constant(X[is_inference_row][:, [0, 2]])).fit()
    assert_allclose(fits[0].pvalues, expected.pvalues)
    assert fits[0].deviance == fits[1].deviance != fits[2].deviance


def test_frequencies_are_split_binomially(rng):
    X, _, y = simulate_regression(rng)
    frequency, parts = rng.integers(0, 200, 60), []
    fit = jd.split_inference(
        jd.Model(X, y, frequency=frequency), make_fixed_selector("x1", "x3", parts=parts)
    )
    assert_array_equal(parts[0].data.frequency + fit.model.data.frequency, frequency)
    assert (abs(parts[0].data.frequency - frequency / 2) <= 2 * np.sqrt(frequency)).all()


def test_rare_levels_are_always_left_for_inference(rng):
    g = np.tile(["a", "d", "d", *["b", "c"] * 18, "b"], 2)
    table = pd.DataFrame({"g": g, "site": np.repeat([1, 2], 40)})
    table["y"] = 10.0 * (table.g == "c") + rng.normal(size=80)
    model = jd.Model.from_formula("y ~ g", table, by="site")
    for key in range(8):
        fit = jd.split_inference(model, make_fixed_selector("g"), key=key)
        assert_array_equal(fit.nobs, [20, 20])
        assert np.isfinite(fit.se).all()
        assert_allclose(fit.coef[:, 0], table.y[g == "a"])


@pytest.mark.slow
def test_jit_and_vmap_match_eager_splits(rng):
    X, _, y = simulate_regression(rng)

    def infer(key):
        return jd.split_inference(jd.Model(X, y), make_fixed_selector("x1", "x3"), key=key).coef

    keys = jax.random.split(jax.random.key(5), 2)
    traced_coef = np.asarray(jax.jit(jax.vmap(infer))(keys))
    assert_allclose(traced_coef[:, [0, 1, 3]], [infer(key) for key in keys])
    assert np.isnan(traced_coef[:, [2, 4, 5, 6]]).all()


def test_the_lasso_can_select(rng):
    X, _, y = simulate_regression(rng)
    solutions = []

    def select(part):
        solutions.append(jd.lasso_path(part).best("bic"))
        return solutions[0]

    fit = jd.split_inference(jd.Model(X, y + 2 * X[:, 4]), select)
    assert fit.names[1:] == solutions[0].terms
    assert "x5" in fit.names


def test_invalid_selectors_and_fractions_raise(rng):
    model = jd.Model(*simulate_regression(rng)[::2])
    with pytest.raises(TypeError, match="function"):
        jd.split_inference(model, "stepwise")
    with pytest.raises(TypeError, match="`selected`"):
        jd.split_inference(model, lambda model: model)
    with pytest.raises(ValueError, match="between 0 and 1"):
        jd.split_inference(model, jd.stepwise, fraction=1)
    with pytest.raises(jd.DataError, match="without any rows"):
        jd.split_inference(model, jd.stepwise, fraction=0.001)


@pytest.mark.parametrize("name", ["best_subset", "split_inference"])
def test_models_with_several_predictors_are_refused(rng, name):
    X, _, y = simulate_regression(rng)
    args = [jd.stepwise] if name == "split_inference" else []
    for model in (
        jd.Model(X, np.arange(60) % 3, "multinomial"),
        jd.Model(X, y, designs={"scale": X}),
    ):
        with pytest.raises(ValueError, match=f"jd.{name} needs a model with one linear predictor"):
            getattr(jd, name)(model, *args)
