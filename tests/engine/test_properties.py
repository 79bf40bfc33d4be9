"""Changes to a problem that must not change its answer, over several kinds of family."""

import jax
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose

import jaxdev as jd

# One of each search: Newton's, with `aux`, with a scale, from several starts, and the LP.
FAMILIES = ["poisson", "negative_binomial", "huber", "student_t", "laplace"]


def make_data(name, rng, rows=40):
    X = rng.normal(size=(rows, 2))
    eta = 1.5 + X @ [0.5, -0.3]
    if name in ("poisson", "negative_binomial"):
        return X, 1.0 * rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, rows))
    return X, eta + rng.standard_t(2, rows)


def fit(X, y, family, **options):
    return jd.fit(jd.Model(X, y, family, **options))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_units_and_order_of_columns_and_rows_do_not_matter(name, rng):
    for _ in range(10):
        X, y = make_data(name, rng)
        rows, scale = rng.permutation(40), rng.choice([-1, 1], 2) * 10 ** rng.uniform(-9, 9, 2)
        plain, moved = fit(X, y, name), fit(((X + 50) * scale)[rows, ::-1], y[rows], name)
        assert_allclose(moved.coef[:0:-1] * scale, plain.coef[1:], rtol=1e-6)
        assert_allclose(moved.se[:0:-1] * abs(scale), plain.se[1:], rtol=1e-6)
        assert_allclose(moved.loglik, plain.loglik, rtol=1e-9)


@pytest.mark.parametrize("name", ["huber", "student_t", "laplace"])
def test_the_units_of_the_response_scale_the_fit(name, rng):
    for unit in 10 ** rng.uniform(-12, 12, 10):
        X, y = make_data(name, rng)
        plain, moved = fit(X, y, name), fit(X, y * unit, name)
        assert_allclose(moved.coef / unit, plain.coef, rtol=1e-6)
        assert_allclose(moved.loglik + 40 * np.log(unit), plain.loglik, rtol=1e-9)


@pytest.mark.parametrize("name", ["poisson", "huber"])
def test_integer_weights_equal_repeated_rows(name, rng):
    for _ in range(10):
        (X, y), weights = make_data(name, rng), rng.integers(0, 5, 40)
        rows = np.repeat(np.arange(40), weights)
        weighted, repeated = fit(X, y, name, weights=weights), fit(X[rows], y[rows], name)
        for result in ("coef", "se", "loglik", "deviance"):
            assert_allclose(getattr(weighted, result), getattr(repeated, result), rtol=1e-6)


def test_a_traced_batch_with_a_scale_equals_an_eager_loop(rng):
    X, Y = map(np.stack, zip(*(make_data("laplace", rng) for _ in range(5)), strict=True))
    traced = jax.jit(lambda X, Y: fit(X, Y, "laplace"))(X, Y)
    for i in range(5):
        single = fit(X[i], Y[i], "laplace")
        for result in ("coef", "se", "loglik", "status"):
            assert_allclose(getattr(traced, result)[i], getattr(single, result), rtol=1e-8)


def test_a_custom_family_with_a_scale_equals_the_built_in(rng):
    def log_prob(y, mu, scale):
        return stats.norm.logpdf(y, mu, scale)

    family = jd.family(log_prob, "identity", {"scale": jd.positive(1.0)})
    for unit in 10 ** rng.uniform(-3, 3, 10):
        X, y = make_data("gaussian", rng)
        custom, own = fit(X, y * unit, family), fit(X, y * unit, "gaussian")
        assert_allclose(custom.coef, own.coef, rtol=1e-7)
        assert_allclose([custom.aux["scale"], custom.aic], [own.aux["scale"], own.aic], rtol=1e-8)
        # The built-in divides the squares by the residual degrees of freedom.
        assert_allclose(custom.se, own.se * np.sqrt(37 / 40), rtol=1e-7)
