"""LASSO paths of families whose auxiliary parameters are estimated, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from lasso_reference import compute_violation
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import jaxdev as jd

ROW_COUNT, COLUMN_COUNT = 80, 8


def compute_tobit_log_prob(y, mu, sigma):
    return jnp.where(y > 0, norm.logpdf(y, mu, sigma), norm.logcdf(-mu / sigma))


def compute_huber_logliks(y, eta, scale, k=1.345):
    area = np.sqrt(2 * np.pi) * special.erf(k / np.sqrt(2)) + 2 * np.exp(-(k**2) / 2) / k
    return -special.huber(k, (y - eta) / scale) - np.log(area * scale)


LOGLIKS = {
    "negative_binomial": lambda y, eta, theta: stats.nbinom.logpmf(
        y, theta, theta / (theta + np.exp(eta))
    ),
    "beta": lambda y, eta, precision: stats.beta.logpdf(
        y, precision * special.expit(eta), precision * special.expit(-eta)
    ),
    "huber": compute_huber_logliks,
    "student_t": lambda y, eta, scale, df: stats.t.logpdf(y, df, eta, scale),
    "tobit": lambda y, eta, sigma: np.where(
        y > 0, stats.norm.logpdf(y, eta, sigma), stats.norm.logcdf(-eta / sigma)
    ),
}
FAMILY_NAMES = ["huber"] + [
    pytest.param(name, marks=pytest.mark.slow) for name in LOGLIKS if name != "huber"
]


def make_data(name, noise=1.0, shape=(ROW_COUNT, COLUMN_COUNT), seed=1):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=shape)
    eta, family = 2 * X[:, 0] - X[:, 1], name
    if name == "negative_binomial":
        y = rng.poisson(rng.gamma(5, np.exp(2 + eta / 2) / 5)).astype(float)
    elif name == "beta":
        y = rng.beta(20 * special.expit(eta / 2), 20 * special.expit(-eta / 2))
    elif name == "tobit":
        y = np.maximum(eta + noise * rng.normal(size=len(X)), 0)
        family = jd.family(compute_tobit_log_prob, "identity", {"sigma": jd.positive(1.0)})
    else:
        y = eta + noise * rng.standard_t(3, len(X))
    return X, y, family


def minimize_objective(name, X, y, lam, coef, aux):
    """SciPy's local minimum from this start, with each slope as a difference of two parts."""
    scales, size = X.std(0), X.shape[1]

    def get_coef(point):
        return np.append(point[0], (point[1 : size + 1] - point[size + 1 : 2 * size + 1]) / scales)

    def compute_objective(point):
        coef, values = get_coef(point), np.exp(point[2 * size + 1 :])
        logliks = LOGLIKS[name](y, coef[0] + X @ coef[1:], **dict(zip(aux, values, strict=True)))
        return lam * point[1 : 2 * size + 1].sum() - logliks.mean()

    slopes = coef[1:] * scales
    start = np.r_[coef[0], slopes.clip(0), (-slopes).clip(0), np.log(list(aux.values()))]
    bounds = [(None, None)] + [(0, None)] * (2 * size) + [(-9, 9)] * len(aux)
    options = {"ftol": 1e-15, "gtol": 1e-10}
    result = optimize.minimize(
        compute_objective, start, jac="3-point", method="L-BFGS-B", bounds=bounds, options=options
    )
    return get_coef(result.x), np.exp(result.x[2 * size + 1 :]), result.fun


def assert_jointly_optimal(name, X, y, solution):
    eta, aux, step = solution.coef[0] + X @ solution.coef[1:], solution.aux, 1e-5

    def compute_score(y, eta):
        upper, lower = (LOGLIKS[name](y, eta + change, **aux) for change in (step, -step))
        return (upper - lower) / (2 * step)

    assert compute_violation(X, y, compute_score, solution.lam, solution.coef) < 1e-5
    for key, value in aux.items():
        upper, lower = (
            LOGLIKS[name](y, eta, **aux | {key: value * np.exp(change)}) for change in (step, -step)
        )
        assert abs((upper - lower).mean() / (2 * step)) < 1e-6
    assert_allclose(solution.loglik, LOGLIKS[name](y, eta, **aux).sum(), rtol=1e-10)


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_path_matches_scipy_and_ends_at_the_maximum_likelihood_fit(name):
    X, y, family = make_data(name)
    path = jd.lasso_path(jd.Model(X, y, family), lambda_min_ratio=1e-8)
    assert path.converged.all()
    assert path.df[0] == 0 < path.df[1]
    assert_array_equal(path.n_params, path.df + 1 + len(path.aux))
    start = np.append(path.coef[0, 0], np.zeros(COLUMN_COUNT)), dict.fromkeys(path.aux, 2.0)
    for index, lam in [(8, path.lambdas[8]), (20, path.lambdas[20]), (-1, 0.0)]:
        coef, aux, _ = minimize_objective(name, X, y, lam, *start)
        assert_allclose(path.coef[index], coef, atol=1e-5)
        assert_allclose([values[index] for values in path.aux.values()], aux, rtol=1e-4)


def test_solutions_off_the_path_are_jointly_optimal():
    X, y, family = make_data("huber")
    path = jd.lasso_path(jd.Model(X, y, family))
    assert_allclose(path.at(lam=path.lambdas[1]).coef, path.coef[1], atol=1e-6)
    assert_jointly_optimal("huber", X, y, path.at(lam=0.7 * path.lambdas[3]))


def test_first_lambda_is_where_the_null_solution_stops_being_the_minimum():
    X, y, family = make_data("huber", noise=0.5)
    path = jd.lasso_path(jd.Model(X, y, family))
    null_objective, start = -path.loglik[0] / ROW_COUNT, (path.coef[1], {"scale": 0.5})
    objective = minimize_objective("huber", X, y, path.lambdas[0], *start)[2]
    assert_allclose(objective, null_objective, atol=1e-8)
    assert path.at(lam=path.lambdas[0] * 0.9999).bound > 1
    assert (path.lambdas * path.bound - path.loglik / ROW_COUNT <= null_objective + 1e-12).all()


def test_bound_inside_the_jump_gives_the_constrained_maximum():
    X, y, family = make_data("huber", noise=0.5)
    path = jd.lasso_path(jd.Model(X, y, family))
    for bound in (path.bound[1] / 2, path.bound[30]):
        solution = path.at(bound=bound)
        assert_allclose(solution.bound, bound, rtol=1e-8)
        assert_jointly_optimal("huber", X, y, solution)
    assert_allclose(solution.lam, path.lambdas[30], rtol=1e-5)
    assert_allclose(path.at(bound=100.0).coef, path.at(lam=0).coef, atol=1e-7)


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_strong_signal_has_sparse_solutions_in_any_units(unit):
    X, y, family = make_data("huber", noise=0.01)
    path = jd.lasso_path(jd.Model(X, y * unit, family))
    assert path.at(lam=path.lambdas[1]).terms == ["x1", "x2"]
    reference = jd.lasso_path(jd.Model(X, y, family))
    assert_allclose(path.coef / unit, reference.coef, atol=1e-7)


@pytest.mark.slow
def test_theta_at_infinity_gives_the_poisson_path():
    X = make_data("huber")[0]
    y = np.round(np.exp(2 + X[:, 0]))
    path = jd.lasso_path(jd.Model(X, y, "negative_binomial"))
    assert path.converged.all()
    assert path.aux["theta"][0] < 5
    assert path.aux["theta"][20:].min() > 1e8
    assert compute_violation(X, y, "poisson", path.lambdas[20:], path.coef[20:]) < 1e-5


@pytest.mark.slow
def test_student_t_path_ends_at_the_best_maximum():
    X, y, family = make_data("student_t", noise=0.1)
    X[:12, 0] += 8
    model = jd.Model(X, y, family)
    fit, path = jd.fit(model), jd.lasso_path(model)
    assert_allclose(fit.coef[1], 2, atol=0.1)
    assert_allclose(path.coef[-1], fit.coef, atol=1e-3)
    relaxed = path.at(lam=0).relaxed()
    assert_allclose(relaxed.loglik, fit.loglik)
    assert_allclose(relaxed.aux["scale"], fit.aux["scale"], rtol=1e-6)


@pytest.mark.slow
def test_wide_data_keep_a_usable_path_when_the_scale_collapses():
    X, y, family = make_data("huber", noise=0.3, shape=(50, 120))
    with pytest.warns(jd.FitWarning, match="no minimum|a fold is separated"):
        cv = jd.lasso_cv(jd.Model(X, y, family), folds=5)
    path = cv.path
    assert_array_equal(np.unique(path.status), [jd.Status.CONVERGED, jd.Status.SEPARATED])
    assert path.aux["scale"].min() > 1e-3
    for best in (cv.best("1se"), path.best("bic")):
        assert best.selected[:2].all()
        assert best.df < 15
    with pytest.warns(jd.FitWarning, match="no minimum"):
        assert_allclose(path.at(lam=path.lambdas[60]).coef, path.coef[60], atol=1e-6)


@pytest.mark.slow
def test_cross_validation_uses_the_held_out_log_likelihood():
    X, y, family = make_data("negative_binomial")
    labels = np.arange(ROW_COUNT) % 4
    cv = jd.lasso_cv(jd.Model(X, y, family), folds=labels)
    losses = []
    for is_test in labels == np.arange(4)[:, None]:
        path = jd.lasso_path(jd.Model(X[~is_test], y[~is_test], family), lambdas=cv.lambdas)
        eta, theta = path.predict(X[is_test], kind="link"), path.aux["theta"][:, None]
        losses.append(-2 * LOGLIKS[family](y[is_test], eta, theta).mean(1))
    assert_allclose(cv.mean, np.mean(losses, 0), rtol=1e-6)
    assert_allclose(cv.se, stats.sem(losses), rtol=1e-5)


@pytest.mark.slow
def test_batch_members_match_single_paths_beside_an_invalid_one():
    X, y, family = make_data("huber")
    responses = np.stack([y, make_data("huber", noise=0.1)[1], np.full(ROW_COUNT, np.nan)])
    with pytest.warns(jd.FitWarning, match="1 with invalid data"):
        paths = jd.lasso_path(jd.Model(X, responses, family))
    assert np.isnan(paths.aux["scale"][2]).all()
    for index in range(2):
        path = jd.lasso_path(jd.Model(X, responses[index], family))
        assert_allclose(paths[index].coef, path.coef, atol=1e-7)
        assert_allclose(paths.best().aux["scale"][index], path.best().aux["scale"], rtol=1e-6)


@pytest.mark.slow
def test_derivatives_with_auxiliary_parameters_match_finite_differences():
    X, y, family = make_data("huber")
    direction = np.random.default_rng(0).normal(size=ROW_COUNT)

    def compute_results(step, y):
        model = jd.Model(X, y + step * direction, family)
        path = jd.lasso_path(model, n_lambdas=2, lambda_min_ratio=0.2, tol=1e-12)
        return jnp.stack([path.lambdas[1], path.coef[1, 1], path.aux["scale"][1], path.loglik[1]])

    differentiate = jax.jit(
        lambda step, y: jax.jvp(lambda s: compute_results(s, y), (step,), (1.0,))
    )
    # The second response has a path that jumps at its first lambda.
    for response in (y + 3 * direction[::-1], make_data("huber", noise=0.3)[1]):
        upper, lower = (differentiate(step, response)[0] for step in (1e-5, -1e-5))
        assert_allclose(differentiate(0.0, response)[1], (upper - lower) / 2e-5, rtol=1e-4)


def test_exact_fit_is_reported_as_separated():
    X = make_data("huber")[0]
    for slope in (0.0, 2.0):
        with pytest.warns(jd.FitWarning):
            path = jd.lasso_path(jd.Model(X, 2.5 + slope * X[:, 0], "huber"))
        assert (path.status[1:] == jd.Status.SEPARATED).all()
        assert_allclose(path.coef[-1], [2.5, slope] + [0] * (COLUMN_COUNT - 1), atol=1e-3)
