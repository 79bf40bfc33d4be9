"""Predictors for auxiliary parameters, censoring, and the survival and quantile families."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats as jax_stats
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_hess

import jaxdev as jd

ROW_COUNT = 120
slow = pytest.mark.slow
ignore_fit_warnings = pytest.mark.filterwarnings("ignore::jaxdev.FitWarning")

# The parameter, and SciPy's distribution at the first predictor and that parameter.
DISTRIBUTIONS = {
    "gaussian": ("scale", stats.norm),
    "gamma": ("shape", lambda eta, shape: stats.gamma(shape, scale=np.exp(eta) / shape)),
    "inverse_gaussian": ("dispersion", lambda eta, d: stats.invgauss(np.exp(eta) * d, scale=1 / d)),
    "beta": (
        "precision",
        lambda eta, p: stats.beta(p * special.expit(eta), p * special.expit(-eta)),
    ),
    "student_t": ("scale", lambda eta, scale: stats.t(4, eta, scale)),
    "weibull": ("scale", lambda eta, scale: stats.weibull_min(1 / scale, scale=np.exp(eta))),
    "lognormal": ("scale", lambda eta, scale: stats.lognorm(scale, scale=np.exp(eta))),
    "loglogistic": ("scale", lambda eta, scale: stats.fisk(1 / scale, scale=np.exp(eta))),
    "negative_binomial": ("theta", lambda eta, t: stats.nbinom(t, t / (t + np.exp(eta + 2)))),
}


def assert_is_maximum(fit, compute_loglik, point):
    """`point` holds the coefficients, then the logarithms of the other parameters."""
    assert fit.status is jd.Status.CONVERGED
    assert_allclose(fit.loglik, compute_loglik(point), rtol=1e-10)
    result = optimize.minimize(lambda at: -compute_loglik(at), point + 0.05, jac="3-point")
    assert_allclose(point, result.x, atol=1e-5)
    errors = np.sqrt(np.diag(np.linalg.inv(-approx_hess(point, compute_loglik))))
    assert_allclose(fit.se, errors[: len(fit.se)], rtol=1e-4)


def censor_responses(y):
    lower, upper = np.quantile(y, [0.15, 0.75])
    return np.clip(y, lower, upper), np.where(y > upper, 1, np.where(y < lower, -1, 0))


def sum_censored_loglik(distribution, y, censored):
    tails = np.where(censored > 0, distribution.logsf(y), distribution.logcdf(y))
    return np.where(censored == 0, distribution.logpdf(y), tails).sum()


@slow
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_predicted_parameter_matches_scipy(name, rng):
    (parameter, make_distribution), (x, z) = DISTRIBUTIONS[name], rng.normal(size=(2, ROW_COUNT))
    level = 1.0 if parameter in ("shape", "precision", "theta") else -0.7
    y = make_distribution(0.3 + x / 2, np.exp(level + z / 3)).rvs(random_state=rng)
    family, is_count = jd.StudentT(4) if name == "student_t" else name, parameter == "theta"
    offset = np.full(ROW_COUNT, 2.0 * is_count)
    fit = jd.fit(jd.Model(x[:, None], y, family, designs={parameter: z[:, None]}, offset=offset))

    def compute_loglik(coef):
        distribution = make_distribution(coef[0] + coef[1] * x, np.exp(coef[2] + coef[3] * z))
        return (distribution.logpmf if is_count else distribution.logpdf)(y).sum()

    assert_is_maximum(fit, compute_loglik, fit.coef)


@pytest.mark.parametrize(
    "name",
    [pytest.param(k, marks=() if k == "weibull" else slow) for k in list(DISTRIBUTIONS)[:-1]],
)
def test_censored_fit_matches_scipy(name, rng):
    (parameter, make_distribution), x = DISTRIBUTIONS[name], rng.normal(size=ROW_COUNT)
    value = 3.0 if parameter in ("shape", "precision") else 0.5
    y, censored = censor_responses(make_distribution(0.3 + x / 2, value).rvs(random_state=rng))
    family = jd.StudentT(4) if name == "student_t" else name
    fit = jd.fit(jd.Model(x[:, None], y, family, censored=censored))

    def compute_loglik(at):
        return sum_censored_loglik(make_distribution(at[0] + at[1] * x, np.exp(at[2])), y, censored)

    assert_is_maximum(fit, compute_loglik, np.append(fit.coef, np.log(fit.aux[parameter])))


@slow
@pytest.mark.parametrize(
    ("family", "parameter"),
    [("gaussian", "scale"), ("gamma", "shape"), ("tweedie", "dispersion"), ("huber", "scale")],
)
def test_constant_predictor_with_weights_equals_the_plain_fit(family, parameter, rng):
    X, weights = rng.normal(size=(ROW_COUNT, 1)), rng.uniform(0.5, 3, ROW_COUNT)
    y = rng.gamma(3, np.exp(X[:, 0] / 3)) * (
        rng.uniform(size=ROW_COUNT) > 0.2 * (family == "tweedie")
    )
    plain = jd.fit(jd.Model(X, y, family, weights=weights))
    fit = jd.fit(jd.Model(X, y, family, weights=weights, designs={parameter: X[:, :0]}))
    assert_allclose(fit.coef, [*plain.coef, np.log(plain.aux[parameter])], rtol=1e-6)
    assert_allclose(fit.loglik, plain.loglik, rtol=1e-10)


@slow
def test_gradient_of_a_censored_fit_with_a_scale_model_matches_finite_differences(rng):
    X = rng.normal(size=(ROW_COUNT, 2))
    y, censored = censor_responses(np.exp(X[:, 0]) * rng.weibull(2, ROW_COUNT))
    tangent = rng.normal(size=ROW_COUNT)

    def compute_results(step):
        options = {"censored": censored, "designs": {"scale": X[:, 1:]}}
        fit = jd.fit(jd.Model(X, y * jnp.exp(step * tangent), "weibull", **options))
        return jnp.hstack([fit.coef, fit.se, fit.loglik])

    expected = (compute_results(1e-5) - compute_results(-1e-5)) / 2e-5
    assert_allclose(jax.jit(jax.jacrev(compute_results))(0.0), expected, rtol=1e-5, atol=1e-8)


@slow
@ignore_fit_warnings
@pytest.mark.parametrize(
    ("family", "unit"), [("weibull", 1.0), ("gaussian", 1e-6), ("gaussian", 1e6)]
)
def test_censored_groups_are_separated_with_the_limiting_loglik(family, unit, rng):
    is_group = np.arange(ROW_COUNT) < 15
    X, y = np.column_stack([rng.normal(size=ROW_COUNT), is_group]), unit * rng.weibull(2, ROW_COUNT)
    is_last = y == y.max()
    censored = np.stack([is_group, np.ones(ROW_COUNT), -1 * is_group, ~is_last, 0 * y])
    frequency = np.vstack([np.ones((4, ROW_COUNT)), ~is_group])
    fits = jd.fit(jd.Model(X, y, family, censored=censored, frequency=frequency))
    assert (fits.status[:4] == jd.Status.SEPARATED).all()
    assert_allclose(fits.loglik[:4], [fits.loglik[4], 0, fits.loglik[4], np.inf], atol=1e-6)
    assert_allclose([fits.coef[0, :2], fits.se[0, :2]], [fits.coef[4, :2], fits.se[4, :2]], 1e-5)
    assert np.isnan([fits.se[0, 2], fits.se[2, 2], *fits.se[1], *fits.se[3]]).all()


@slow
@ignore_fit_warnings
@pytest.mark.parametrize("name", ["gaussian", "gamma", "weibull"])
def test_group_of_at_most_p_rows_with_its_own_scale_is_unbounded(name, rng):
    sizes = np.repeat([1, 2, 3, 12], 8)[:, None]
    X, is_group = rng.normal(size=(len(sizes), ROW_COUNT, 2)), np.arange(ROW_COUNT) < sizes
    y = rng.gamma(5, np.exp(X[..., 0] / 3))
    # The group is the reference level, beside a numeric column.
    designs = {DISTRIBUTIONS[name][0]: np.stack([~is_group, X[..., 1]], -1)}
    fits, is_small = jd.fit(jd.Model(X, y, name, designs=designs)), sizes[:, 0] <= 3
    assert (fits.status == np.where(is_small, jd.Status.SEPARATED, jd.Status.CONVERGED)).all()
    assert (np.isposinf(fits.loglik) == is_small).all()


@slow
def test_underdispersed_group_has_a_diverging_theta(rng):
    is_second = np.arange(ROW_COUNT) >= ROW_COUNT // 2
    y = np.where(is_second, rng.binomial(10, 0.6, ROW_COUNT), rng.geometric(0.2, ROW_COUNT) - 1)
    X = 1.0 * is_second[:, None]
    with pytest.warns(jd.FitWarning, match="separated"):
        fit = jd.fit(jd.Model(X, y, "negative_binomial", designs={"theta": X}))
    first = jd.fit(jd.Model(X[~is_second, :0], y[~is_second], "negative_binomial"))
    limit = first.loglik + stats.poisson.logpmf(y[is_second], y[is_second].mean()).sum()
    assert_allclose(fit.loglik, limit, atol=1e-6)
    assert np.isnan(fit.se).tolist() == [False, False, False, True]


def test_quantile_batch_solves_the_linear_programme(rng):
    X, y, weights = rng.normal(size=(40, 2)), rng.standard_t(2, 40), rng.uniform(1, 2, 40)
    levels, design = np.array([0.02, 0.3, 0.5, 0.95]), np.column_stack([np.ones(40), X])
    fits = jd.fit(jd.Model(X, y, jd.Quantile(levels), weights=weights))
    constraints, bounds = np.hstack([design, np.eye(40), -np.eye(40)]), [(None, None)] * 3
    for q, fit in zip(levels, fits, strict=True):
        costs = np.r_[0, 0, 0, q * weights, (1 - q) * weights]
        coef = optimize.linprog(costs, A_eq=constraints, b_eq=y, bounds=bounds + [(0, None)] * 80).x
        assert_allclose(fit.coef, coef[:3], rtol=1e-8)
        scale = fit.aux["scale"] / (2 * weights * np.sqrt(q * (1 - q)))
        noise = stats.laplace_asymmetric(np.sqrt(q / (1 - q)), design @ coef[:3], scale)
        assert_allclose(fit.loglik, noise.logpdf(y).sum(), rtol=1e-10)


@slow
def test_custom_family_with_columns_a_vector_and_censoring_matches_scipy(rng):
    x, mixing = rng.normal(size=ROW_COUNT), rng.uniform(size=ROW_COUNT)

    def compute_scale(mixing, scales):
        return scales[0] * mixing + scales[1] * (1 - mixing)

    family = jd.family(
        lambda y, mu, **k: jax_stats.norm.logpdf(y, mu, compute_scale(**k)),
        link="identity",
        aux={"scales": jd.positive([1.0, 1.0])},
        columns=["mixing"],
        mean=lambda mu, mixing, scales: mu + mixing,
        log_cdf=lambda y, mu, **k: jax_stats.norm.logcdf(y, mu, compute_scale(**k)),
    )
    y, censored = censor_responses(rng.normal(x, compute_scale(mixing, [0.5, 2.0])))
    fit = jd.fit(jd.Model(x[:, None], y, family, columns={"mixing": mixing}, censored=censored))

    def compute_loglik(at):
        distribution = stats.norm(at[0] + at[1] * x, compute_scale(mixing, np.exp(at[2:])))
        return sum_censored_loglik(distribution, y, censored)

    assert_is_maximum(fit, compute_loglik, np.append(fit.coef, np.log(fit.aux["scales"])))
    assert_allclose(fit.fitted, fit.coef[0] + fit.coef[1] * x + mixing)
    assert fit.n_params == 4


COLUMN = np.arange(6.0)[:, None]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("poisson", {"censored": np.zeros(6)}, "continuous family"),
        ("tweedie", {"censored": np.zeros(6)}, "continuous family"),
        ("quasipoisson", {"designs": {"dispersion": COLUMN}}, "no likelihood"),
        (jd.Weibull(1.0), {"designs": {"scale": COLUMN}}, "`scale` is fixed"),
        (jd.family(lambda y, mu: -y / mu), {"censored": np.zeros(6)}, "log_cdf="),
    ],
)
def test_impossible_combination_raises_a_clear_error(family, options, message):
    with pytest.raises(ValueError, match=message):
        jd.Model(COLUMN, np.arange(1.0, 7.0), family, **options)


@slow
@pytest.mark.parametrize("name", ["weibull", "lognormal", "loglogistic", "quantile"])
def test_wald_test_rejects_about_five_percent_of_true_models(name, rng):
    X = rng.normal(size=(200, 2))
    shape, eta = (1500, 200), X[:, 0] / 2
    if name == "quantile":
        y = eta + stats.laplace_asymmetric(np.sqrt(1 / 3)).rvs(shape, random_state=rng)
        model = jd.Model(X, y, jd.Quantile(0.25))
    else:
        times = DISTRIBUTIONS[name][1](eta, 0.7).rvs(shape, random_state=rng)
        limits = rng.exponential(3.0, shape)
        model = jd.Model(X, np.minimum(times, limits), name, censored=times > limits)
    rate = np.mean(jd.fit(model).pvalues[:, 2] < 0.05)
    assert 0.03 <= rate <= 0.07
