"""Paths of single models. Tests share their shapes, since each new one is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lasso_reference import compute_scales, compute_violation, make_correlated, solve_with_sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxdev as jd
from jaxdev.design.gram import PanelDesign

ROW_COUNT, COLUMN_COUNT = 80, 8


@pytest.fixture
def data(rng):
    X = make_correlated(rng, ROW_COUNT, COLUMN_COUNT) * rng.uniform(
        0.5, 20, COLUMN_COUNT
    ) + rng.normal(size=COLUMN_COUNT)
    return X, 3 + (X / X.std(0))[:, :3] @ [2.0, -1.5, 1.0] + rng.normal(size=ROW_COUNT)


def test_gaussian_path_matches_coordinate_descent(data):
    X, y = data
    path = jd.lasso_path(jd.Model(X, y))
    lambda_max = abs((y - y.mean()) @ X / X.std(0)).max() / ROW_COUNT
    assert_allclose(path.lambdas, lambda_max * np.geomspace(1, 1e-4, 100), rtol=1e-12)
    expected = solve_with_sklearn(X, y, path.lambdas[1:])
    assert_allclose(path.coef[1:], expected, atol=1e-9)
    assert_array_equal(path.coef[1:] == 0, expected == 0)
    assert path.df[0] == 0
    assert path.converged.all()
    assert_allclose(path.predict(X[:5]), path.coef[:, :1] + path.coef[:, 1:] @ X[:5].T)
    assert_allclose(path.deviance, ((y - path.predict()) ** 2).sum(1))


@pytest.mark.parametrize("seed", range(25))
def test_paths_of_degenerate_designs_are_optimal(seed):
    rng = np.random.default_rng(seed)
    row_count = rng.choice([4, 7, 30, 200])
    X = make_correlated(rng, row_count, COLUMN_COUNT, rng.choice([0, 0.9, 0.9999]))
    if seed % 3 == 0:
        X = np.round(3 * X) + np.eye(row_count, COLUMN_COUNT) / 2
    if seed % 2:
        X[:, 5], X[:, 6] = -X[:, 0], X[:, 1] + X[:, 2]
    y = X @ rng.normal(size=COLUMN_COUNT) + rng.normal(size=row_count)
    factors = np.append(rng.choice([0.0, 1.0]), rng.choice([0.5, 1.0, 1.0, 3.0], COLUMN_COUNT - 1))
    options = {"penalty_factor": factors, "standardize": bool(seed % 5)}
    path = jd.lasso_path(jd.Model(X, y), **options)
    assert path.converged.all()
    assert compute_violation(X, y, "gaussian", path.lambdas, path.coef, **options) < 1e-6
    assert path.df.max() < row_count


def test_units_and_constant_columns_change_nothing(data):
    X, y = data
    X[:, -1] = 0.1
    reference = jd.lasso_path(jd.Model(X, y))
    units = 10.0 ** np.array([-180, 180, 0, 9, -9, 0, 0, 0])
    shifted = jd.lasso_path(jd.Model(X * units + np.eye(COLUMN_COUNT)[2] * 1e7, y + 1e7))
    assert_allclose(shifted.coef[:, 1:] * units, reference.coef[:, 1:], atol=1e-7)
    assert not reference.coef[:, -1].any()


def test_deviance_is_accurate_in_a_nearly_perfect_fit(data, rng):
    X = data[0]
    y = X[:, 0] + 1e-7 * rng.normal(size=ROW_COUNT)
    path = jd.lasso_path(jd.Model(X, y), lambda_min_ratio=1e-9)
    assert_allclose(path.deviance, ((y - path.predict()) ** 2).sum(1), rtol=1e-6)


def test_constant_response_gives_the_intercept(data):
    path = jd.lasso_path(jd.Model(data[0], np.full(ROW_COUNT, 0.1)))
    assert path.converged.all()
    assert_allclose(path.coef, np.tile(np.eye(COLUMN_COUNT + 1)[0] / 10, (100, 1)), rtol=1e-14)


def test_at_is_exact_for_any_lambda_or_bound(data):
    X, y = data
    path = jd.lasso_path(jd.Model(X, y), lambda_min_ratio=0.3)
    for lam in (50.0, 0.7, 0.0123):
        assert_allclose(path.at(lam=lam).coef, solve_with_sklearn(X, y, [lam])[0], atol=1e-9)
    least_squares = np.linalg.lstsq(np.column_stack([np.ones(ROW_COUNT), X]), y)[0]
    assert_allclose(path.at(lam=0).coef, least_squares, rtol=1e-9)
    for bound in (0.01, 1.0, 4.0):
        solution = path.at(bound=bound)
        assert_allclose(abs(solution.coef[1:]) @ compute_scales(X), bound, rtol=1e-9)
        assert compute_violation(X, y, "gaussian", solution.lam, solution.coef) < 1e-8
    assert path.at(bound=0).df == 0
    assert_allclose(path.at(bound=1e3).coef, least_squares, rtol=1e-9)


def test_bound_that_unpenalized_columns_exceed_has_no_solution(data):
    path = jd.lasso_path(jd.Model(*data), penalty_factor=np.arange(COLUMN_COUNT))
    with pytest.warns(jd.FitWarning, match="bound"):
        solution = path.at(bound=path.bound[0] / 2)
    assert solution.status == jd.Status.NOT_CONVERGED
    assert np.isnan(solution.coef).all()


def test_criteria_and_relaxed_refit_match_least_squares(data):
    X, y = data
    path = jd.lasso_path(jd.Model(X, y))
    loglik = stats.norm.logpdf(y, path.predict(), np.sqrt(path.deviance / ROW_COUNT)[:, None]).sum(
        1
    )
    k = path.df + 2
    assert_allclose(path.loglik, loglik)
    assert_allclose(path.aicc, 2 * k * ROW_COUNT / (ROW_COUNT - k - 1) - 2 * loglik)
    best = path.best("bic")
    assert best.lam == path.lambdas[np.argmin(k * np.log(ROW_COUNT) - 2 * loglik)]
    assert best.terms == [f"x{k + 1}" for k in np.flatnonzero(best.coef[1:])]
    is_selected, relaxed = best.coef != 0, best.relaxed()
    design = np.column_stack([np.ones(ROW_COUNT), X])[:, is_selected]
    assert_allclose(relaxed.coef[is_selected], np.linalg.lstsq(design, y)[0])
    assert not relaxed.coef[~is_selected].any()
    assert path.table().shape == (100, 8)
    assert_array_equal(best.table()["coef"], best.coef)
    assert "100 of 100" in repr(path)


@pytest.fixture
def wide_data(rng):
    X = make_correlated(rng, 60, 700, 0.3)
    return X, X[:, :3] @ [3.0, -3.0, 2.0] + rng.normal(size=60)


def test_wide_path_is_optimal_and_best_excludes_saturated_solutions(wide_data):
    X, y = wide_data
    path = jd.lasso_path(jd.Model(X, y), lambda_min_ratio=1e-4)
    assert compute_violation(X, y, "gaussian", path.lambdas, path.coef) < 1e-7
    assert path.df[-1] == 59
    assert np.argmin(path.bic) > 90
    for criterion in ("aic", "aicc", "bic"):
        assert path.best(criterion).selected[:3].all()
        assert path.best(criterion).df < 30
    default = jd.lasso_path(jd.Model(X, y)).lambdas
    assert_allclose(default[-1] / default[0], 1e-2)


def test_wide_path_converges_from_far_below_lambda_max(wide_data):
    path = jd.lasso_path(jd.Model(*wide_data), lambdas=np.geomspace(1e-5, 1e-6, 100))
    assert path.converged.all()
    assert compute_violation(*wide_data, "gaussian", path.lambdas, path.coef) < 1e-6


@pytest.mark.parametrize("is_signed", [False, True])
def test_tiled_gram_matrix_matches_the_dense_product(rng, is_signed):
    X, weights = rng.normal(size=(601, 259)), rng.random(601) - is_signed / 2
    actual = jax.jit(lambda X, w: PanelDesign(X, is_signed=is_signed).compute_gram(w))(X, weights)
    assert_allclose(actual, X.T * weights @ X, atol=1e-10)


def test_wide_elastic_net_and_ridge_paths_are_optimal(wide_data):
    X, y = wide_data
    for l1_ratio in (0.5, 0.0):
        path = jd.lasso_path(jd.Model(X, y), l1_ratio=l1_ratio, n_lambdas=8)
        assert (
            compute_violation(X, y, "gaussian", path.lambdas, path.coef, l1_ratio=l1_ratio) < 2e-8
        )
    Z = (X - X.mean(0)) / X.std(0)
    ridge = Z.T @ np.linalg.solve(Z @ Z.T + 60 * path.lambdas[-1] * np.eye(60), y - y.mean())
    assert_allclose(path.coef[-1, 1:] * X.std(0), ridge, atol=1e-7)


def solve_binomial_path(X, successes, trials=1, weights=1.0, offset=0.0, **options):
    model = jd.Model(X, successes, "binomial", trials=trials, weights=weights, offset=offset)
    return jd.lasso_path(model, l1_ratio=options.pop("l1_ratio", 0.999), **options)


@pytest.mark.parametrize("seed", range(12))
def test_binomial_path_is_optimal_with_trials_weights_and_offsets(seed):
    rng = np.random.default_rng(seed)
    X, offset = (
        make_correlated(rng, ROW_COUNT, COLUMN_COUNT, rng.choice([0.2, 0.99])),
        rng.normal(size=ROW_COUNT),
    )
    trials, weights = rng.integers(1, 6, ROW_COUNT), rng.choice([0.0, 0.5, 4.0], ROW_COUNT)
    successes = rng.binomial(trials, special.expit(offset + X[:, 0] * seed / 2 - X[:, 1]))
    options = {
        "l1_ratio": (0.0, 0.3, 0.9)[seed % 3],
        "penalty_factor": np.roll(range(COLUMN_COUNT), seed),
    }
    path = solve_binomial_path(X, successes, trials, weights, offset, **options)
    assert path.converged.all()
    options |= {"weights": weights * trials, "offset": offset}
    assert (
        compute_violation(X, successes / trials, "binomial", path.lambdas, path.coef, **options)
        < 2e-8
    )


def test_separable_data_have_solutions_until_lambda_is_zero(data):
    X = data[0]
    y = 1.0 * (X[:, 0] > np.median(X[:, 0]))
    with pytest.warns(jd.FitWarning, match="From lambda = 0 on"):
        path = solve_binomial_path(X, y, lambdas=np.append(np.geomspace(1, 1e-7, 99), 0))
    assert_array_equal(path.status, [jd.Status.CONVERGED] * 99 + [jd.Status.SEPARATED])
    assert (
        compute_violation(X, y, "binomial", path.lambdas[:-1], path.coef[:-1], l1_ratio=0.999)
        < 1e-5
    )


def test_separation_by_unpenalized_columns_is_reported(data, rng):
    X, y = data[0], rng.integers(0, 2, ROW_COUNT)
    X[:, 0] = y * (np.arange(ROW_COUNT) < 20)
    with pytest.warns(jd.FitWarning, match="not penalised"):
        path = solve_binomial_path(X, y, penalty_factor=np.arange(COLUMN_COUNT) > 0)
    assert (path.status == jd.Status.SEPARATED).all()
    with pytest.warns(jd.FitWarning):
        path = solve_binomial_path(X, np.ones(ROW_COUNT))
    assert (path.status == jd.Status.SEPARATED).all()
    assert not path.df.any()


@pytest.mark.slow
def test_cross_validation_with_a_guess_rate_uses_the_binomial_deviance(data, rng):
    X, folds = data[0], np.arange(ROW_COUNT) % 2
    k = rng.binomial(20, 0.5 + special.expit(data[1] - 3) / 2)
    model = jd.Model(X, k, jd.Psychometric(guess=0.5), trials=20)
    # No slope enters, so each half is predicted by the other's proportion of successes.
    proportion = np.array([k[1::2].mean(), k[::2].mean()])[folds] / 20
    deviance = 2 * (stats.binom.logpmf(k, 20, k / 20) - stats.binom.logpmf(k, 20, proportion))
    assert_allclose(jd.lasso_cv(model, folds=folds, lambdas=[9.0]).mean, deviance.mean() / 20)


def test_nonconvex_custom_family_without_intercept_is_stationary(data, rng):
    X = data[0] / data[0].std(0)
    X, y = X - X.mean(0), rng.standard_t(2, ROW_COUNT)
    y += 2 * X[:, 0]
    family = jd.family(lambda y, mu: -1.5 * jnp.log1p((y - mu) ** 2 / 2), link="identity")
    path = jd.lasso_path(jd.Model(X, y, family, intercept=False))
    residuals = y - path.coef @ X.T
    gradient = 3 * residuals / (2 + residuals**2) @ X / ROW_COUNT / path.lambdas[:, None]
    assert_allclose(gradient[path.coef != 0], np.sign(path.coef[path.coef != 0]), atol=2e-8)
    assert abs(gradient).max() < 1 + 2e-8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lambdas": [1, -1]}, "`lambdas` must be finite and zero or more, but holds -1"),
        ({"lambdas": [np.nan]}, "`lambdas` must be finite"),
        ({"lambdas": []}, "empty"),
        ({"lambdas": np.ones((2, 3))}, "must be one vector"),
        ({"lambdas": [1], "lambda_min_ratio": 0.1}, "not both"),
        ({"n_lambdas": 0}, "`n_lambdas`"),
        ({"lambda_min_ratio": 1}, "strictly between"),
        ({"l1_ratio": 1.5}, "`l1_ratio`"),
        ({"penalty_factor": [1, 2]}, "each of the 8 columns"),
        ({"penalty_factor": [np.inf] * COLUMN_COUNT}, "`penalty_factor` must be finite"),
        ({"penalty_factor": [0] * COLUMN_COUNT}, "nothing is penalised"),
        ({"standardize": "yes"}, "True or False"),
        ({"tol": 0}, "`tol`"),
    ],
)
def test_invalid_options_are_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        jd.lasso_path(jd.Model(*data), **options)


def test_invalid_models_and_method_arguments_are_refused(data):
    X, y = data
    path = jd.lasso_path(jd.Model(X, y))
    for options in ({}, {"lam": 1, "bound": 1}, {"lam": -1}, {"bound": np.inf}, {"lam": [1, 2]}):
        with pytest.raises(ValueError, match=r"`lam`|`bound`"):
            path.at(**options)
    with pytest.raises(ValueError, match="Unknown criterion"):
        path.best("cp")
    with pytest.raises(ValueError, match="smooth"):
        jd.lasso_path(jd.Model(X, y, "laplace"))
    with pytest.raises(ValueError, match="rates as numbers"):
        jd.lasso_path(jd.Model(X, y > 3, jd.Psychometric(lapse=jd.bounded(0.02, 0, 0.1))))
    with pytest.raises(ValueError, match="no columns"):
        jd.lasso_path(jd.Model(X[:, :0], y))
    with pytest.raises(TypeError, match=r"jd\.Model"):
        jd.lasso_path(X)
