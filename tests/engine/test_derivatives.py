"""Derivatives of fits against central differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy.stats import chi2, f, norm, t

import jaxdev as jd
from jaxdev.numerics import tails


def custom(shape):
    return jd.family(lambda y, mu: stats.gamma.logpdf(y, shape, scale=mu / shape), "softplus")


# Each takes a number near 1.5, for a fixed parameter if it has one.
FAMILIES = {
    "gaussian": lambda _: jd.Gaussian("log"),
    "binomial": lambda _: jd.Binomial("probit"),
    "poisson": lambda _: jd.Poisson("identity"),
    "gamma": lambda _: jd.Gamma(),
    "inverse_gaussian": lambda _: jd.InverseGaussian("inverse"),
    "quasipoisson": lambda _: jd.QuasiPoisson("sqrt"),
    "negative_binomial": lambda _: jd.NegativeBinomial(),
    "tweedie": jd.Tweedie,
    "beta": lambda _: jd.Beta(link="cloglog"),
    "laplace": lambda _: jd.Laplace(),
    "student_t": jd.StudentT,
    "huber": jd.Huber,
    "custom": custom,
}
SLOW_TO_COMPILE = {"beta", "huber", "negative_binomial", "tweedie", "custom"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW_TO_COMPILE)) for n in FAMILIES]
)
def test_reverse_mode_in_every_input(name, rng):
    X = rng.normal(size=(40, 2))
    y = rng.gamma(3, np.exp(1 + X[:, 0] / 5))
    y = y / (y + 8) if name in ("binomial", "beta") else y
    inputs = (X, y, rng.uniform(1, 2, 40), rng.uniform(0, 0.01, 40), np.array(1.5))
    direction = tuple(rng.normal(size=a.shape) * np.minimum(abs(a), 1) for a in inputs)
    mix = rng.normal(size=8)

    def compute_statistic(X, y, weights, offset, parameter):
        fit = jd.fit(jd.Model(X, y, FAMILIES[name](parameter), weights=weights, offset=offset))
        criterion = fit.aicc if fit.family.has_likelihood else fit.dispersion
        return mix @ jnp.hstack([fit.coef, fit.se, fit.deviance / 100, criterion / 100])

    value_and_grad = jax.jit(jax.value_and_grad(compute_statistic, range(5)))
    slope = sum(np.vdot(g, d) for g, d in zip(value_and_grad(*inputs)[1], direction, strict=True))
    up, down = (
        value_and_grad(*(a + h * d for a, d in zip(inputs, direction, strict=True)))[0]
        for h in (1e-6, -1e-6)
    )
    assert_allclose(slope, (up - down) / 2e-6, rtol=2e-5)


def test_forward_mode_and_second_derivatives_of_a_closed_form():
    y = np.array([0.0, 2, 7, 3])

    def log_rate(y):
        return jd.fit(jd.Model(np.empty((4, 0)), y, "poisson")).coef[0]

    first, second = jax.jit(lambda y: (jax.jacfwd(log_rate)(y), jax.hessian(log_rate)(y)))(y)
    assert_allclose(first, 1 / 12)
    assert_allclose(second, -1 / 144)


@pytest.mark.parametrize(
    ("tail", "df", "slope"),
    [
        (tails.two_sided_tail, [7], lambda x: -2 * t.pdf(x, 7)),
        (tails.two_sided_tail, [np.inf], lambda x: -2 * norm.pdf(x)),
        (tails.log_chi2_tail, [3], lambda x: -chi2.pdf(x, 3) / chi2.sf(x, 3)),
        (tails.log_f_tail, [2, 9], lambda x: -f.pdf(x, 2, 9) / f.sf(x, 2, 9)),
    ],
)
def test_a_p_value_derivative_is_minus_the_density(tail, df, slope):
    x = np.array([0.1, 2.0, 15.0, np.nan])
    found = jax.jit(jax.grad(lambda x: tail(x, *df).sum()))(x)
    assert_allclose(found, np.nan_to_num(slope(x)), rtol=1e-12)


def test_an_unknown_derivative_is_not_zero(rng):
    X = rng.normal(size=(20, 2))
    score = jax.jit(jax.grad(lambda y: jd.stepwise(jd.Model(X, y)).score))
    assert np.isnan(score(X[:, 0] + rng.normal(size=20))).all()


def test_failed_members_do_not_affect_other_gradients(rng):
    X, Y = rng.normal(size=(20, 2)), rng.poisson(3, size=(5, 20)).astype(float)
    bad = Y.copy()
    bad[0, 0], bad[1], bad[2, :] = np.inf, 0, np.nan
    Y[3, 5] = bad[3, 5] = np.nan

    @jax.jit
    @jax.grad
    def gradient(data):
        fits = jd.fit(jd.Model(*data, "poisson"))
        return (fits.coef**2 + fits.pvalues + fits.aic[:, None])[3:].sum()

    for actual, expected in zip(gradient((X, bad)), gradient((X, Y)), strict=True):
        assert_allclose(actual, expected, equal_nan=False)


def test_mle_is_differentiable_in_its_data_and_its_closure(rng):
    y = rng.gamma(2, size=30)

    def rate(y, exposure):
        def log_lik(rate, y):
            return jnp.log(rate * exposure) - rate * exposure * y

        fit = jd.mle(log_lik, jd.positive(1.0), y)
        return jnp.stack([fit.params, fit.se, fit.loglik])

    def exact(y, exposure):
        rate = 1 / (y.mean() * exposure)
        return jnp.stack([rate, rate / np.sqrt(30), -30 * (jnp.log(y.mean()) + 1)])

    actual, expected = (jax.jit(jax.jacrev(f, (0, 1)))(y, 2.0) for f in (rate, exact))
    for a, b in zip(actual, expected, strict=True):
        assert_allclose(a, b, rtol=1e-7, atol=1e-8)
