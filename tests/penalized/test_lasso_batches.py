"""Batches, cross-validation, transformations and derivatives of LASSO paths."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from lasso_reference import compute_violation, make_correlated, solve_with_sklearn
from numpy.testing import assert_allclose, assert_array_equal

import jaxdev as jd

ROW_COUNT, COLUMN_COUNT = 80, 8


@pytest.fixture
def data(rng):
    X = make_correlated(rng, ROW_COUNT, COLUMN_COUNT)
    return X, X[:, :3] @ [2.0, -1.5, 1.0] + rng.normal(size=ROW_COUNT)


def test_grouped_paths_are_optimal_beside_an_invalid_member(rng):
    table = pd.DataFrame(
        {
            "site": np.repeat(["a", "b", "c"], [40, 70, 30]),
            "x": rng.normal(size=140),
            "kind": rng.choice(["u", "v", "w"], 140),
            "times": rng.integers(1, 4, 140),
        }
    )
    table["y"] = rng.poisson(np.exp(table.x + (table.kind == "w")))
    table.loc[139, "y"] = -1
    model = jd.Model.from_formula("y ~ x + kind", table, "poisson", frequency="times", by="site")
    with pytest.warns(jd.FitWarning, match="1 with invalid data"):
        paths = jd.lasso_path(model)
    assert (paths.status[2] == jd.Status.INVALID_DATA).all()
    assert np.isnan(paths.coef[2]).all()
    for k, site in enumerate("ab"):
        rows = table.loc[table.index.repeat(table.times)].query(f"site == '{site}'")
        X = np.column_stack([rows.x, rows.kind == "v", rows.kind == "w"])
        assert (
            compute_violation(X, rows.y.to_numpy(), "poisson", paths[k].lambdas, paths[k].coef)
            < 2e-8
        )
    assert_array_equal(paths.selected[..., 1], (abs(paths.coef[..., 2:]) > 0).any(-1))
    best = paths.best("aic")
    assert_array_equal(best.status, [0, 0, jd.Status.INVALID_DATA])
    assert best.table().index.names == ["site", "name"]


@pytest.mark.parametrize("fold_count", [7, 40])
def test_cross_validation_matches_a_loop(data, fold_count):
    X, y = data
    labels = np.arange(ROW_COUNT) % fold_count
    cv = jd.lasso_cv(jd.Model(X, y), folds=[f"fold {k}" for k in labels], lambda_min_ratio=0.01)
    errors = np.empty((ROW_COUNT, 100))
    for is_test in labels == np.arange(fold_count)[:, None]:
        coef = solve_with_sklearn(X[~is_test], y[~is_test], cv.lambdas)
        errors[is_test] = (y[is_test] - coef[:, :1] - coef[:, 1:] @ X[is_test].T).T ** 2
    # With under three rows a fold, each row is a group of its own.
    groups = labels if fold_count == 7 else np.arange(ROW_COUNT)
    means = pd.DataFrame(errors).groupby(groups).mean().to_numpy()
    mean = errors.mean(0)
    se = np.sqrt(np.average((means - mean) ** 2, 0, np.bincount(groups)) / groups.max())
    assert_allclose(cv.mean, mean, rtol=1e-8)
    assert_allclose(cv.se, se, rtol=1e-7)
    assert cv.lambda_min == cv.lambdas[mean.argmin()]
    assert cv.lambda_1se == cv.lambdas[mean <= (mean + se)[mean.argmin()]].max()
    assert_array_equal(cv.best("1se").coef, cv.path.coef[cv.lambdas == cv.lambda_1se][0])


def test_random_folds_follow_the_key_and_skip_missing_rows(data):
    X, y = data
    first, repeated, other = (jd.lasso_cv(jd.Model(X, y), key=key).mean for key in (1, 1, 2))
    assert_array_equal(first, repeated)
    assert (first != other).all()
    incomplete = jd.Model(np.insert(X, [3, 50], np.nan, 0), np.insert(y, [3, 50], 1e9))
    assert_allclose(jd.lasso_cv(incomplete, key=1).mean, first)
    with pytest.raises(ValueError, match="fill only 6 of the 10 folds"):
        jd.lasso_cv(jd.Model(X, np.where(np.arange(ROW_COUNT) < 6, y, np.nan)))


@pytest.mark.parametrize(
    "folds",
    [
        1,
        ROW_COUNT + 1,
        2.5,
        True,
        [0, 1],
        np.zeros(ROW_COUNT),
        np.append(np.arange(ROW_COUNT - 1), np.nan),
    ],
)
def test_invalid_folds_are_refused(data, folds):
    with pytest.raises(ValueError, match="`folds`"):
        jd.lasso_cv(jd.Model(*data), folds=folds)


def test_jit_and_vmap_report_invalid_options_by_status(data):
    X, y = data

    def solve_path(y, lam):
        path = jd.lasso_path(jd.Model(X, y), lambdas=jnp.stack([lam, 2 * lam]), l1_ratio=0.5)
        return path.coef, path.status

    coef, status = jax.jit(jax.vmap(solve_path))(np.stack([y, -y, y]), np.array([0.1, 0.3, -1.0]))
    assert_allclose(coef[0], solve_with_sklearn(X, y, [0.2, 0.1], 0.5), atol=1e-7)
    assert_allclose(coef[1], solve_with_sklearn(X, -y, [0.6, 0.3], 0.5), atol=1e-7)
    assert_array_equal(status[:, 0], [0, 0, jd.Status.INVALID_DATA])


def test_derivatives_match_finite_differences(data, rng):
    X, y = data
    counts = rng.poisson(np.exp(y / 4)) + 0.0
    inputs = {
        "X": X,
        "y": counts + 1,
        "factors": np.arange(COLUMN_COUNT) + 1.0,
        "ratio": np.float64(0.05),
        "l1_ratio": np.float64(0.7),
    }

    @jax.jit
    @jax.value_and_grad
    def compute_summary(inputs):
        path = jd.lasso_path(
            jd.Model(inputs["X"], inputs["y"], "poisson"),
            n_lambdas=2,
            lambda_min_ratio=inputs["ratio"],
            penalty_factor=inputs["factors"],
            l1_ratio=inputs["l1_ratio"],
            tol=1e-12,
        )
        return jnp.sin(path.coef[1]).sum() + path.deviance[1] / ROW_COUNT + path.lambdas[1]

    gradient = compute_summary(inputs)[1]
    for name, value in inputs.items():
        step = 1e-6 * rng.normal(size=np.shape(value))
        upper, lower = (
            compute_summary(inputs | {name: value + sign * step})[0] for sign in (1, -1)
        )
        assert_allclose(np.sum(gradient[name] * step), (upper - lower) / 2, rtol=1e-4)
