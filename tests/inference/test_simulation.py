"""Samplers against SciPy's distributions, and `Fit.simulate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

import jaxdev as jd
from jaxdev.numerics import samplers, streams

KEYS = streams.split(streams.make_root_key(1), np.arange(200_000))
poisson, binomial = jax.jit(samplers.poisson), jax.jit(samplers.binomial)
log_gamma, inverse_gaussian = jax.jit(samplers.log_gamma), jax.jit(samplers.inverse_gaussian)


def assert_distribution(draws, distribution):
    """A chi-square test on bins that reach far into both tails."""
    levels = np.r_[1e-4, 1e-3, np.linspace(0.01, 0.99, 99), 1 - 1e-3, 1 - 1e-4]
    edges = np.unique(distribution.ppf(levels))
    expected = np.diff(np.r_[0, distribution.cdf(edges), 1]) * len(draws)
    observed = np.bincount(np.searchsorted(edges, draws), minlength=len(expected))
    assert np.isfinite(draws).all()
    assert not observed[expected == 0].any()
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-4


@pytest.mark.parametrize("mean", [0.01, 0.5, 7.0, 39.9, 40.0, 333.3, 1e9])
def test_poisson_draws_follow_the_distribution(mean):
    assert_distribution(np.asarray(poisson(KEYS, mean)), stats.poisson(mean))


@pytest.mark.parametrize(
    ("trials", "p"),
    [(1, 0.3), (5, 0.9), (79, 0.5), (80, 0.5), (1000, 0.95), (1e9, 1e-8), (1e9, 0.4)],
)
def test_binomial_draws_follow_the_distribution(trials, p):
    draws = binomial(KEYS, float(trials), np.log(p), np.log1p(-p))
    assert_distribution(np.asarray(draws), stats.binom(int(trials), p))


@pytest.mark.parametrize("shape", [0.05, 0.9, 1.0, 4.0, 1e10])
def test_gamma_draws_follow_the_distribution(shape):
    assert_distribution(np.exp(log_gamma(KEYS, shape)), stats.gamma(shape))


@pytest.mark.parametrize("dispersion", [0.01, 1.0, 50.0])
def test_inverse_gaussian_draws_follow_the_distribution(dispersion):
    draws = np.asarray(inverse_gaussian(KEYS, 2.0, dispersion))
    assert_distribution(draws, stats.invgauss(2 * dispersion, scale=1 / dispersion))


def test_normal_draws_follow_the_distribution():
    assert_distribution(np.asarray(jax.jit(samplers.normal)(KEYS)), stats.norm())


def test_impossible_parameters_give_nan_and_limits_are_exact():
    means = np.resize([0.0, -1.0, np.nan, np.inf], len(KEYS))
    assert_array_equal(poisson(KEYS, means)[:4], [0, np.nan, np.nan, np.nan])
    assert (np.asarray(binomial(KEYS, 7.0, 0.0, -np.inf)) == 7).all()


def test_root_keys_accept_seeds_and_jax_keys_only():
    assert streams.make_root_key(5) == streams.make_root_key(jax.random.key(5))
    assert (
        streams.make_root_key(5)
        == streams.make_root_key(jax.random.PRNGKey(5))
        != streams.make_root_key(6)
    )
    for invalid_key in (0.5, "a", None, jax.random.split(jax.random.key(0))):
        with pytest.raises(ValueError, match="key"):
            streams.make_root_key(invalid_key)


@pytest.fixture(scope="module")
def fit():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(30, 2)), np.resize([1.0, 4.0], 30)
    y = rng.poisson(weights * np.exp(2 + X[:, 0])) / weights
    weights[3], y[4] = 0, np.nan
    return jd.fit(jd.Model(X, y, "poisson", weights=weights))


def test_draws_honour_weights_and_absent_rows(fit):
    draws = fit.simulate(0, 20_000)
    assert (draws[:, 3] == 0).all()
    assert np.isnan(draws[:, 4]).all()
    assert_allclose(draws.mean(0)[5:], fit.fitted[5:], rtol=0.03)
    assert_allclose(draws.var(0)[5:], fit.fitted[5:] / fit.model.data.weights[5:], rtol=0.06)
    assert abs(np.corrcoef(draws[:, 5:].T) - np.eye(25)).max() < 0.035


def test_draws_depend_on_the_key_alone(fit):
    draws = fit.simulate(0, 20_000)
    assert_array_equal(jax.jit(lambda key: fit.simulate(key, 3))(jax.random.key(0)), draws[:3])
    assert not np.array_equal(fit.simulate(jnp.asarray(1), 20_000), draws, equal_nan=True)


def test_groups_get_counts_of_their_own_trials():
    data = {"g": [0] * 4 + [1] * 6, "k": [1, 2, 3, 4] + [150, 160] * 3, "n": [5] * 4 + [200] * 6}
    draws = jd.glm("k ~ 1", data, "binomial", trials="n", by="g").simulate(0, 2000)
    assert draws.shape == (2, 2000, 6)
    assert np.isnan(draws[0, :, 4:]).all()
    assert_allclose(np.nanmean(draws, (1, 2)), [2.5, 155], rtol=0.02)


def compute_huber_cdf(y, k=1.345):
    grid = np.linspace(-40, 40, 400_001)
    density = np.exp(-special.huber(k, grid))
    area = integrate.cumulative_trapezoid(density, grid, initial=0)
    return np.interp((y - 0.4) / 0.3, grid, area / area[-1])


def compute_tweedie_cdf(y):
    rate, counts = np.sqrt(0.4) * 2 / (0.5 * 0.6), np.arange(1, 60)[:, None]
    sums = stats.poisson.pmf(counts, rate) * stats.gamma.cdf(y, counts, scale=0.4 / rate)
    return np.exp(-rate) + sums.sum(0)


# Each has mean 0.4, dispersion 0.6, and weight 2 unless its density has no weight.
DISTRIBUTIONS = [
    (jd.Gaussian(), {}, stats.norm(0.4, np.sqrt(0.3)).cdf),
    (jd.Binomial(), {}, lambda y: stats.binom.cdf(2 * y, 2, 0.4)),
    (jd.Poisson(), {}, lambda y: stats.poisson.cdf(2 * y, 0.8)),
    (jd.Gamma(), {}, stats.gamma(1 / 0.3, scale=0.12).cdf),
    (jd.InverseGaussian(), {}, stats.invgauss(0.12, scale=1 / 0.3).cdf),
    (jd.NegativeBinomial(0.5), {"theta": 0.5}, lambda y: stats.nbinom.cdf(2 * y, 1, 0.5 / 0.9)),
    (jd.Tweedie(), {"power": 1.5}, compute_tweedie_cdf),
    (jd.Beta(), {"precision": 2.0}, stats.beta(0.8, 1.2).cdf),
    (jd.Laplace(), {}, stats.laplace(0.4, 0.3).cdf),
    (jd.StudentT(), {"df": 3.0, "scale": 0.3}, stats.t(3, 0.4, 0.3).cdf),
    (jd.Huber(), {"k": 1.345, "scale": 0.3}, compute_huber_cdf),
]


@pytest.mark.parametrize(
    ("family", "aux", "cdf"), DISTRIBUTIONS, ids=lambda a: getattr(a, "name", "")
)
def test_each_family_draws_from_its_distribution(family, aux, cdf, rng):
    weight = 1.0 if family.has_direct_log_prob else 2.0

    def draw(keys):
        eta = jnp.full(len(keys), family.link.compute_predictor(jnp.asarray(0.4)))
        return family.sample(keys, eta, weight, 0.6, aux)

    y = np.asarray(jax.jit(draw)(KEYS[:20_000]))
    arguments = (np.full(len(y), 0.4), weight, 0.6, aux)
    lower_tail, upper_tail = family.cdf(y, *arguments)
    assert_allclose([lower_tail, 1 - upper_tail], [cdf(y)] * 2, atol=1e-7)
    left_limit = family.cdf(family.get_preceding_response(y, weight, aux), *arguments)[0]
    assert (
        stats.kstest(left_limit + rng.random(len(y)) * (lower_tail - left_limit), "uniform").pvalue
        > 1e-3
    )
