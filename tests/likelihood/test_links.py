"""Links against 50-digit arithmetic, and custom links against built-in ones."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdev as jd
from jaxdev.likelihood.links import LINKS
from jaxdev.numerics.autodiff import compute_derivatives

mp.mp.dps = 50


LOG_MEANS = {
    "logit": lambda t: -mp.log1p(mp.exp(-t)),
    "probit": lambda t: mp.log(mp.ncdf(t)),
    "cloglog": lambda t: mp.log(-mp.expm1(-mp.exp(t))),
    "loglog": lambda t: -mp.exp(-t),
    "cauchit": lambda t: mp.log(0.5 + mp.atan(t) / mp.pi),
    "softplus": lambda t: mp.log(mp.log1p(mp.exp(t))),
}


@pytest.mark.parametrize("name", LOG_MEANS)
def test_log_mean_and_its_derivatives_far_into_the_tails(name):
    eta = np.array([-60.0, -21, -19, -4.7, -0.5, 0, 0.5, 3, 8])
    actual = jax.jit(lambda eta: compute_derivatives(LINKS[name].log_mean, eta))(eta)
    for order, values in enumerate(actual):
        exact = [float(mp.diff(LOG_MEANS[name], mp.mpf(t), order)) for t in eta]
        assert_allclose(values, exact, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("name", LINKS)
def test_built_in_and_custom_links_invert_their_means(name):
    mean, link = np.array([0.01, 0.3, 0.5, 0.9]), LINKS[name]
    custom = jd.Link(link.mean)
    own, searched = jax.jit(
        lambda m: (link.mean(link.compute_predictor(m)), custom.compute_predictor(m))
    )(mean)
    assert_allclose(own, mean, rtol=1e-12)
    assert_allclose(jax.jit(link.mean)(searched), mean, rtol=1e-9)


def test_a_custom_link_fits_like_the_equal_built_in(rng):
    X = rng.normal(size=(40, 2))
    y = rng.poisson(np.exp(1 + X[:, 0]))
    custom = jd.fit(jd.Model(X, y, jd.Poisson(jd.Link(jnp.exp2))))
    assert_allclose(custom.coef * np.log(2), jd.fit(jd.Model(X, y, "poisson")).coef, rtol=1e-7)
