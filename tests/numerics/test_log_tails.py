"""The log tails of the continuous families, and their derivatives, against mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxdev as jd
from jaxdev.families import as_family


def compute_normal_tails(y, mean, scale):
    return mp.ncdf((y - mean) / scale), mp.ncdf((mean - y) / scale)


def compute_gamma_tails(y, eta, shape):
    x = shape * y / mp.exp(eta)
    return mp.gammainc(shape, 0, x, regularized=True), mp.gammainc(shape, x, regularized=True)


def compute_inverse_gaussian_tails(y, eta, dispersion):
    factor, ratio = 1 / mp.sqrt(dispersion * y), y / mp.exp(eta)
    reflection = mp.exp(2 / (dispersion * mp.exp(eta))) * mp.ncdf(-factor * (ratio + 1))
    return mp.ncdf(factor * (ratio - 1)) + reflection, mp.ncdf(factor * (1 - ratio)) - reflection


def compute_beta_tails(y, eta, precision):
    a, b = precision / (1 + mp.exp(-eta)), precision / (1 + mp.exp(eta))
    return mp.betainc(a, b, 0, y, regularized=True), mp.betainc(b, a, 0, 1 - y, regularized=True)


def compute_t_tails(y, mean, scale, df):
    z = (y - mean) / scale
    tail = mp.betainc(df / 2, 0.5, 0, df / (df + z * z), regularized=True) / 2
    if abs(z) < 1:
        tail = (1 - mp.betainc(0.5, df / 2, 0, z * z / (df + z * z), regularized=True)) / 2
    return (tail, 1 - tail) if z < 0 else (1 - tail, tail)


def compute_huber_tails(y, mean, scale):
    k, z = mp.mpf(1.345), (y - mean) / scale

    def integrate(bound):
        center = mp.sqrt(2 * mp.pi) * (mp.ncdf(-min(bound, k)) - mp.ncdf(-k))
        return center + mp.exp(k * (k / 2 - max(bound, k))) / k

    tail = integrate(abs(z)) / (2 * integrate(0))
    return (tail, 1 - tail) if z < 0 else (1 - tail, tail)


def compute_weibull_tails(y, eta, scale):
    hazard = mp.exp((mp.log(y) - eta) / scale)
    return -mp.expm1(-hazard), mp.exp(-hazard)


REAL, POSITIVE = (
    [-1e4, -60.0, -1.0, 0.3, 0.3005, 2.0, 45.0, 1e4],
    [1e-40, 1e-3, 0.9, 2.5, 80.0, 1e4],
)
CASES = {
    "gaussian": (compute_normal_tails, REAL, [1.3]),
    "huber": (compute_huber_tails, REAL, [1.3]),
    "weibull": (compute_weibull_tails, POSITIVE, [0.7]),
    "inverse_gaussian": (compute_inverse_gaussian_tails, [1e-4, *POSITIVE[1:]], [0.7]),
    "gamma": (compute_gamma_tails, POSITIVE, [3.7]),
    "beta": (compute_beta_tails, [1e-90, 1e-3, 0.5, 0.6, 0.99, 1 - 1e-12], [41.3]),
    "student_t": (compute_t_tails, REAL, [1.3, 4.6]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_log_tails_and_two_derivatives_match_mpmath(name):
    compute_tails, responses, parameters = CASES[name]
    family, point = as_family(name, is_censored=True), np.array([0.3, *parameters])

    def compute_log_tails(point):
        aux = dict(zip(family.auxiliary_parameters, point[1:], strict=True))
        return jnp.stack(family.log_tails(np.array(responses), point[0], 1.0, 1.0, aux), 1)

    functions = compute_log_tails, jax.jacrev(compute_log_tails), jax.hessian(compute_log_tails)
    values, gradients, hessians = jax.jit(lambda at: [f(at) for f in functions])(point)
    units = np.eye(len(point), dtype=int)
    for row, side in np.ndindex(values.shape):

        def differentiate(orders, y=responses[row], side=side):
            def evaluate(*at):
                return mp.log(compute_tails(mp.mpf(y), *at)[side])

            with mp.workdps(40):
                return float(mp.diff(evaluate, point.tolist(), orders.tolist()))

        assert_allclose(values[row, side], differentiate(0 * units[0]), rtol=1e-11, atol=1e-15)
        assert_allclose(gradients[row, side], list(map(differentiate, units)), 1e-9, 1e-12)
        expected = [[differentiate(first + second) for first in units] for second in units]
        assert_allclose(hessians[row, side], expected, rtol=1e-7, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dispersion", "aux", "expected"),
    [
        (jd.Gamma(), 0.5, {}, stats.gamma(2, scale=np.e / 2)),
        (jd.InverseGaussian(), 0.5, {}, stats.invgauss(np.e / 2, scale=2)),
        (jd.Poisson(), 1.0, {}, stats.poisson(np.e)),
        (jd.StudentT(3.0), 1.0, {"scale": 2.0, "df": 3.0}, stats.t(3, 1, 2)),
        (jd.Weibull(), 1.0, {"scale": 0.5}, stats.weibull_min(2, scale=np.e)),
        (jd.LogLogistic(), 1.0, {"scale": 0.25}, stats.fisk(4, scale=np.e)),
        (jd.Quantile(0.2), 0.8, {}, stats.laplace_asymmetric(0.5, 1, 1)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_quantiles_match_scipy(family, dispersion, aux, expected):
    levels = np.array([1e-9, 0.01, 0.4, 0.5, 0.9, 1 - 1e-6])
    actual = jax.jit(family.quantile)(levels, np.ones(6), 1.0, dispersion, aux)
    assert_allclose(actual, expected.ppf(levels), rtol=1e-8)
