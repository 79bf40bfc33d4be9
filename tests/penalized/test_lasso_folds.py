"""Folds of repeated rows and clusters, undefined derivatives, and memory limits of the LASSO."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdev as jd
from jaxdev.numerics import streams
from jaxdev.penalized.cv import Fold, count_test_repeats

ROW_COUNT, COLUMN_COUNT = 80, 8


@pytest.fixture
def data(rng):
    X = rng.normal(size=(ROW_COUNT, COLUMN_COUNT))
    return X, 2 * X[:, 0] - X[:, 1] + rng.normal(size=ROW_COUNT)


@pytest.mark.parametrize("row_count", [9, ROW_COUNT])
@pytest.mark.slow
def test_frequency_gives_the_curve_of_repeated_rows(data, rng, row_count):
    X, y = (values[:row_count] for values in data)
    frequency = rng.integers(0, 4, row_count) + 15 * (row_count < 10)
    actual = jd.lasso_cv(jd.Model(X, y, frequency=frequency), key=3)
    expected = jd.lasso_cv(jd.Model(X.repeat(frequency, 0), y.repeat(frequency)), key=3)
    assert_allclose(actual.mean, expected.mean, rtol=1e-6)
    assert_allclose(actual.se, expected.se, rtol=1e-6)


def test_large_frequencies_split_into_balanced_hypergeometric_folds():
    counts = np.array([1e12, 0, 3e6, 400, 1])

    def count_repeats(key, fold_index):
        fold = Fold(key, fold_index, jnp.asarray(3))
        return count_test_repeats(jnp.asarray(counts), None, fold, has_frequency=True)

    keys = streams.split(streams.make_root_key(0), np.arange(500))
    folds = jax.jit(jax.vmap(jax.vmap(count_repeats, (None, 0)), (0, None)))(keys, np.arange(3))
    assert_array_equal(folds.sum(1), np.tile(counts, (500, 1)))
    assert np.ptp(folds.sum(2)) <= 1
    variance = counts * (2 / 9) * (1 - counts / counts.sum())
    assert_allclose(np.std(folds, 0), np.tile(np.sqrt(variance), (3, 1)), rtol=0.15)
    assert (abs(np.mean(folds, 0) - counts / 3) <= 4 * np.sqrt(variance / 500)).all()


def test_count_of_folds_keeps_clusters_whole(data):
    clusters = np.arange(ROW_COUNT) % 10
    fit = jd.fit(jd.Model(*data)).robust(cluster=clusters)
    # With a fold for each cluster, the assignment is the same whatever the key.
    actual, expected = jd.lasso_cv(fit, key=5), jd.lasso_cv(fit, folds=clusters)
    assert_allclose(actual.mean, expected.mean)
    assert_allclose(actual.se, expected.se)
    with pytest.warns(jd.FitWarning, match="split 10 of the fit's clusters"):
        jd.lasso_cv(fit, folds=np.arange(ROW_COUNT) // 8)


@pytest.mark.parametrize("options", [{"n_lambdas": 10**12}, {"folds": 10**12}])
def test_jobs_too_large_for_memory_are_refused(data, options):
    with pytest.raises(ValueError, match="GiB of memory"):
        jd.lasso_cv(jd.Model(*data, frequency=np.full(ROW_COUNT, 1e12)), **options)


@pytest.mark.slow
def test_first_derivatives_are_exact_and_second_derivatives_are_nan(data):
    X, y = data
    model = jd.Model(X, np.exp(y / 8), jd.Gamma(link="log"))

    def compute_results(lam):
        path = jd.lasso_path(model, lambdas=lam[None], tol=1e-12)
        return jnp.concatenate([path.loglik, path.coef[:, 1], *path.aux.values()])

    differentiate = jax.jacrev(compute_results)
    upper, lower = (compute_results(np.array(0.05 + step)) for step in (1e-6, -1e-6))
    first, second = jax.jit(lambda lam: jax.jvp(differentiate, (lam,), (1.0,)))(0.05)
    assert_allclose(first, (upper - lower) / 2e-6, rtol=1e-5)
    assert np.isnan(second).all()
    assert np.isnan(jax.jit(jax.grad(lambda lam: differentiate(lam)[1]))(0.05))


@pytest.mark.slow
def test_cross_validation_and_bound_derivatives_match_finite_differences(data, rng):
    X, y = data
    direction, frequency = rng.normal(size=ROW_COUNT), rng.integers(1, 4, ROW_COUNT)

    def compute_results(step):
        model = jd.Model(X, y + step * direction, frequency=frequency + step * direction[::-1])
        cv = jd.lasso_cv(model, folds=3, n_lambdas=3, lambda_min_ratio=0.05)
        bounded = cv.path.at(bound=1.5 + step)
        return jnp.concatenate([cv.mean, cv.se, cv.lambdas, bounded.coef, bounded.lam[None]])

    differentiate = jax.jit(lambda step: jax.jvp(compute_results, (step,), (1.0,)))
    upper, lower = (differentiate(step)[0] for step in (1e-5, -1e-5))
    assert_allclose(differentiate(0.0)[1], (upper - lower) / 2e-5, rtol=1e-4, atol=1e-8)


@pytest.mark.slow
def test_only_the_separated_solution_has_a_nan_derivative(data):
    X = data[0]

    def compute_slopes(offset):
        model = jd.Model(X, X[:, 0] > 0, "binomial", offset=offset * X[:, 0])
        return jd.lasso_path(model, lambdas=[0.1, 0.0]).coef[:, 1]

    derivatives = jax.jit(jax.jacrev(compute_slopes))(0.2)
    assert_allclose(derivatives, [-1, np.nan])


@pytest.mark.slow
def test_gradient_with_an_estimated_theta_matches_finite_differences(data, rng):
    X, y = data
    counts = rng.negative_binomial(2, 2 / (2 + np.exp(1 + y / 4)))
    direction = rng.normal(size=ROW_COUNT)

    def compute_result(step):
        model = jd.Model(X, counts, "negative_binomial", offset=step * direction)
        path = jd.lasso_path(model, n_lambdas=2, lambda_min_ratio=0.1, tol=1e-12)
        return jnp.sin(path.coef[1]).sum() + path.lambdas.sum() + path.aux["theta"].sum()

    differentiate = jax.jit(jax.value_and_grad(compute_result))
    upper, lower = (differentiate(step)[0] for step in (1e-5, -1e-5))
    assert_allclose(differentiate(0.0)[1], (upper - lower) / 2e-5, rtol=1e-4)
