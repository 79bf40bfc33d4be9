"""The overdispersed and robust families, against SciPy's densities and optimisers."""

import jax
import mpmath as mp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats
from statsmodels.tools.numdiff import approx_hess

import jaxdev as jd


def compute_huber_loss(z, k=1.345):
    return special.huber(k, z)


def compute_tweedie_log_density(y, mean, dispersion, power=1.5):
    shape, rate = (2 - power) / (power - 1), mean ** (2 - power) / (dispersion * (2 - power))
    draws = np.arange(1, 400)[:, None]
    sizes = stats.gamma.logpdf(np.maximum(y, 1e-9), draws * shape, scale=mean / (rate * shape))
    return np.where(y > 0, special.logsumexp(stats.poisson.logpmf(draws, rate) + sizes, 0), -rate)


HUBER_AREA = integrate.quad(
    lambda z: np.exp(-compute_huber_loss(z)), -60, 60, points=[-1.345, 1.345]
)[0]
LOG_DENSITIES = {
    "negative_binomial": lambda y, eta, theta: stats.nbinom.logpmf(
        y, theta, theta / (theta + np.exp(eta))
    ),
    "tweedie": lambda y, eta, dispersion: compute_tweedie_log_density(y, np.exp(eta), dispersion),
    "beta": lambda y, eta, precision: stats.beta.logpdf(
        y, special.expit(eta) * precision, special.expit(-eta) * precision
    ),
    "student_t": lambda y, eta, scale, df: stats.t.logpdf(y, df, eta, scale),
    "huber": lambda y, eta, scale: (
        -compute_huber_loss((y - eta) / scale) - np.log(scale * HUBER_AREA)
    ),
}


def draw_responses(name, rng, eta):
    return {
        "negative_binomial": lambda: rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, eta.shape)),
        "tweedie": lambda: rng.gamma(rng.poisson(np.exp(eta / 2)), np.exp(eta / 2)),
        "beta": lambda: rng.beta(8 * special.expit(eta), 8 * special.expit(-eta)),
    }.get(name, lambda: eta + rng.standard_t(2.5, eta.shape))()


@pytest.mark.parametrize("name", LOG_DENSITIES)
def test_the_estimate_maximizes_the_density(name, rng):
    X = rng.normal(size=(90, 2))
    y = draw_responses(name, rng, 0.7 + X[:, 0] / 2)
    fit = jd.fit(jd.Model(X, y, name))
    design, names = sm.add_constant(X), list(fit.aux)

    def compute_loglik(point, design=design):
        size = design.shape[1]
        aux = dict(zip(names, np.exp(point[size:]), strict=True))
        return LOG_DENSITIES[name](y, design @ point[:size], **aux).sum()

    point = np.append(fit.coef, np.log(list(fit.aux.values())))
    best = optimize.minimize(
        lambda at: -compute_loglik(at), point + 0.2, method="BFGS", jac="3-point"
    )
    null = optimize.minimize(
        lambda at: -compute_loglik(at, design[:, :1]), np.delete(point, [1, 2]), jac="3-point"
    )
    assert fit.converged
    assert_allclose(point, best.x, atol=1e-5)
    assert_allclose([fit.loglik, fit.null_loglik], [-best.fun, -null.fun], rtol=1e-9)
    assert fit.n_params == len(point)
    if fit.family.uses_observed_information:
        assert_allclose(
            fit.cov, np.linalg.inv(-approx_hess(point, compute_loglik))[:3, :3], rtol=1e-3
        )

    def maximize_row_log_density(value):
        def compute_loss(eta):
            return -LOG_DENSITIES[name](value, eta, **fit.aux).sum()

        return -optimize.minimize_scalar(
            compute_loss, bounds=(-60, 60) if name != "beta" else (-9, 9), options={"xatol": 1e-9}
        ).fun

    assert_allclose(fit.saturated_loglik, sum(map(maximize_row_log_density, y)), rtol=1e-7)
    assert_allclose(np.sum(fit.residuals() ** 2), fit.deviance)


def test_theta_and_df_at_infinity_give_the_limiting_fits(rng):
    X = rng.normal(size=(90, 2))
    counts = np.round(np.exp(3 + X[:, 0] / 2))
    light_tailed = X[:, 0] + rng.uniform(size=90)
    for y, name, limit, parameter in [
        (counts, "negative_binomial", "poisson", "theta"),
        (light_tailed, "student_t", "gaussian", "df"),
    ]:
        fit, expected = jd.fit(jd.Model(X, y, name)), jd.fit(jd.Model(X, y, limit))
        assert fit.converged
        assert fit.aux[parameter] > 1e7
        assert_allclose(fit.coef, expected.coef, atol=1e-8)
        assert_allclose(fit.loglik, expected.loglik, atol=1e-7)


def test_the_tweedie_series_is_accurate_at_any_power_and_number_of_draws():
    dispersion = 1 / np.geomspace(1e-3, 240, 60)

    @jax.jit
    def compute_saturated(power, dispersion):
        return jd.Tweedie(power).saturated_log_prob(np.ones(60), 1.0, {"dispersion": dispersion})

    for power in (1.01, 1.2, 1.5, 1.9, 1.999):
        scaled_dispersion = dispersion / (2 - power)
        expected = compute_tweedie_log_density(np.ones(60), 1.0, scaled_dispersion, power)
        assert_allclose(
            compute_saturated(power, scaled_dispersion), expected, rtol=1e-9, atol=1e-10
        )


@pytest.mark.slow
def test_a_tweedie_near_the_poisson_finds_its_best_dispersion(rng):
    X = rng.normal(size=(30, 25, 3))
    draws = rng.poisson(np.exp(0.3 * X.sum(-1)))
    Y = np.where(draws > 0, rng.gamma(49 * np.maximum(draws, 1), 1 / 49), 0.0)
    fits = jd.fit(jd.Model(X, Y, jd.Tweedie(1.02)))
    for y, mean, loglik in zip(Y, fits.fitted, fits.loglik, strict=True):
        grid_logliks = [
            compute_tweedie_log_density(y, mean, phi, 1.02).sum()
            for phi in np.arange(0.5, 1.5, 0.1)
        ]
        assert loglik >= max(grid_logliks) - 1e-8


@pytest.mark.parametrize("name", ["negative_binomial", "tweedie"])
def test_a_group_of_zeros_is_separated(name, rng):
    X = np.column_stack([np.arange(90) < 10, rng.normal(size=90)])
    y = draw_responses(name, rng, np.ones(90)) * (1 - X[:, 0])
    with pytest.warns(jd.FitWarning, match="separated"):
        fit = jd.fit(jd.Model(X, y, name))
    assert_allclose(fit.fitted[:10], 0, atol=1e-9)
    with pytest.warns(jd.FitWarning, match="aliased"):
        expected = jd.fit(jd.Model(X[10:], y[10:], name))
    assert_allclose([fit.coef[2], fit.loglik], [expected.coef[2], expected.loglik], rtol=1e-7)


@pytest.mark.filterwarnings("ignore::jaxdev.FitWarning")
@pytest.mark.parametrize("name", ["laplace", "student_t", "huber", "beta"])
def test_a_perfect_fit_has_the_exact_coefficients(name, rng):
    X = rng.normal(size=(90, 2))
    eta = 0.3 + X @ [0.5, -1]
    fit = jd.fit(jd.Model(X, special.expit(eta) if name == "beta" else eta, name))
    assert fit.status in (jd.Status.CONVERGED, jd.Status.SEPARATED)
    assert_allclose(fit.coef, [0.3, 0.5, -1], rtol=1e-10)
    assert fit.loglik > 1000


def test_fixed_parameters_may_differ_between_members(rng):
    X, theta = rng.normal(size=(90, 2)), np.array([0.3, 2.0, np.inf])
    y = draw_responses("negative_binomial", rng, 1 + X[:, 0])
    fits = jd.fit(jd.Model(X, y, jd.NegativeBinomial(theta)))
    families = [
        *(sm.families.NegativeBinomial(alpha=1 / t) for t in theta[:2]),
        sm.families.Poisson(),
    ]
    for fit, family in zip(fits, families, strict=True):
        expected = sm.GLM(y, sm.add_constant(X), family).fit(tol=1e-13, tol_criterion="params")
        assert_allclose(
            [*fit.coef, *fit.se, fit.aic],
            [*expected.params, *expected.bse, expected.aic],
            rtol=1e-6,
        )


def solve_linear_program(X, y, weights):
    design, n = sm.add_constant(X), len(y)
    cost = np.concatenate([np.zeros(design.shape[1]), weights, weights])
    bounds = [(None, None)] * design.shape[1] + [(0, None)] * (2 * n)
    return optimize.linprog(
        cost, A_eq=np.hstack([design, np.eye(n), -np.eye(n)]), b_eq=y, bounds=bounds
    )


def test_laplace_reaches_the_linear_program_optimum_with_and_without_ties(rng):
    X, Y = rng.normal(size=(80, 30, 2)), rng.standard_cauchy(size=(80, 30))
    weights = rng.integers(0, 4, (80, 30))
    X[40:], Y[40:] = np.round(X[40:]), np.round(Y[40:])
    fits = jd.fit(jd.Model(X, Y, "laplace", weights=weights))
    expected = [solve_linear_program(*member) for member in zip(X, Y, weights, strict=True)]
    assert_allclose(fits.deviance, [2 * best.fun for best in expected], rtol=1e-11)
    assert_allclose(fits.coef[:40], [best.x[:3] for best in expected[:40]], atol=1e-9)
    fit, is_present = fits[0], weights[0] > 0
    scales = fit.aux["scale"] / weights[0][is_present]
    assert_allclose(
        fit.loglik, stats.laplace.logpdf(Y[0][is_present], fit.fitted[is_present], scales).sum()
    )
    scaled = sm.add_constant(X[0])[is_present] / scales[:, None]
    assert_allclose(fit.cov, np.linalg.inv(scaled.T @ scaled))


def test_one_extreme_response_does_not_change_a_laplace_fit(rng):
    X, y = rng.normal(size=(90, 2)), rng.normal(size=90)
    moderate_fit, extreme_fit = (
        jd.fit(jd.Model(X, np.append(y[:-1], last), "laplace")) for last in (50, 1e12)
    )
    assert_allclose(extreme_fit.coef, moderate_fit.coef, atol=1e-9)


def test_student_t_resists_a_cluster_of_outliers_with_leverage(rng):
    for _ in range(10):
        X = rng.normal(size=(90, 2))
        y = X @ [2, -1] + rng.normal(size=90) / 10
        X[:20, 0], y[:20] = X[:20, 0] + 8, y[:20] - 30
        assert_allclose(jd.fit(jd.Model(X, y, "student_t")).coef, [0, 2, -1], atol=0.1)


@pytest.mark.parametrize(
    ("call_api", "message"),
    [
        (lambda: jd.NegativeBinomial(theta=-1), "`theta` must be a number that is positive"),
        (lambda: jd.StudentT(df=np.nan), "`df`"),
        (lambda: jd.Tweedie(2.5), "between 1 and 2"),
        (lambda: jd.Laplace("log"), "identity"),
        (lambda: jd.bounded(2, 0, 1), "strictly between"),
        (lambda: jd.Model([[1], [2]], [0.5, 1], "beta"), "strictly between 0 and 1"),
        (lambda: jd.fit(jd.Model([[1], [2]], [0.5, 1], "laplace"), solver="lbfgs"), "kinks"),
    ],
)
def test_invalid_family_arguments_raise_a_clear_error(call_api, message):
    with pytest.raises(ValueError, match=message):
        call_api()


def test_negative_binomial_is_accurate_as_theta_diverges():
    y, theta = np.array([0.0, 0.0, 3.0, 3.0]), np.array([2e5, 3e10, 2e5, 3e10])
    actual = jax.jit(jd.NegativeBinomial().log_prob)(y, np.full(4, -20.0), {"theta": theta})
    with mp.workdps(50):
        expected = [
            mp.log(mp.binomial(k + t - 1, k) / t**k) - 20 * k - (k + t) * mp.log1p(mp.exp(-20) / t)
            for k, t in zip(map(mp.mpf, y), map(mp.mpf, theta), strict=True)
        ]
    assert_allclose(actual, np.array(expected, float), rtol=0, atol=3e-14)


@pytest.mark.parametrize("count", [0.0, 3.0])
def test_negative_binomial_derivative_rules_match_mpmath(count):
    def compute_expected(y, eta, theta):
        constant = mp.loggamma(y + theta) - mp.loggamma(theta) - mp.loggamma(y + 1)
        return (
            constant + y * eta + theta * mp.log(theta) - (y + theta) * mp.log(mp.exp(eta) + theta)
        )

    def compute_actual(point):
        return jd.NegativeBinomial().log_prob(point[0], point[1], {"theta": point[2]})

    point, orders = np.array([count, 0.4, 2.5]), np.eye(3, dtype=int)
    derivatives = jax.jit(lambda x: (jax.grad(compute_actual)(x), jax.hessian(compute_actual)(x)))
    with mp.workdps(30):
        gradient = [mp.diff(compute_expected, point, order) for order in orders]
        hessian = [[mp.diff(compute_expected, point, a + b) for a in orders] for b in orders]
    for actual, expected in zip(derivatives(point), (gradient, hessian), strict=True):
        assert_allclose(actual, np.array(expected, float), rtol=1e-12)
