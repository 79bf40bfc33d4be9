"""Special functions against 50-digit arithmetic."""

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxdev.numerics import special
from jaxdev.numerics.autodiff import compute_derivatives
from jaxdev.numerics.compatibility import prefer_short_program

mp.mp.dps = 50


@pytest.fixture(autouse=True, params=[False, True], ids=["long_job", "short_job"])
def select_logarithm(request):
    """On an old JAX, long and short jobs compute logarithms differently."""
    with prefer_short_program(request.param):
        yield


def test_log1p_of_a_quotient_is_accurate_beside_a_large_factor():
    df, squares = 3e7, np.linspace(0.1, 4, 40)
    actual = jax.jit(lambda df, squares: df * special.log1p(squares / df))(df, squares)
    assert_allclose(actual, df * np.log1p(squares / df), rtol=1e-14)


def test_logarithms(rng):
    x = np.append(np.exp(rng.uniform(-700, 700, 5000)), 1 + rng.normal(size=5000) * 1e-6)
    assert_allclose(jax.jit(special.log)(x), np.log(x), rtol=1e-15)
    x = np.append(-np.exp(rng.uniform(-300, 0, 5000)), np.exp(rng.uniform(-300, 20, 5000)))
    assert_allclose(jax.jit(special.log1p)(x), np.log1p(x), rtol=1e-15)
    edges = jax.jit(special.log)(np.array([0, -1, np.inf, np.nan]))
    assert_allclose(edges, [-np.inf, np.nan, np.inf, np.nan])


def test_poisson_peak():
    x = np.array([1e-9, 0.3, 1, 7, 9.999, 10, 55.5, 1e6, 1e15])
    exact = [float(v * mp.log(v) - v - mp.loggamma(v + 1)) for v in map(mp.mpf, x)]
    assert_allclose(special.log_poisson_peak(x), exact, rtol=1e-14, atol=2e-14)


def test_poisson_peak_derivatives_keep_full_accuracy_at_large_arguments():
    x = np.array([1.1e5, 3e8, 7e14])
    actual = jax.jit(lambda x: compute_derivatives(special.log_poisson_peak, x))(x)[1:]
    expected = [(mp.log(v) - mp.psi(0, v + 1), 1 / v - mp.psi(1, v + 1)) for v in map(mp.mpf, x)]
    assert_allclose(actual, np.array(expected, float).T, rtol=5e-16)


def test_log_gamma_and_its_derivatives():
    x = np.array([1e-6, 0.3, 1, 9.999, 10, 1e6])
    for order, values in enumerate(
        jax.jit(lambda x: compute_derivatives(special.log_abs_gamma, x))(x)
    ):
        exact = [float(mp.diff(mp.loggamma, mp.mpf(v), order)) for v in x]
        assert_allclose(values, exact, rtol=1e-13, atol=2e-14)
