"""Custom families, `jd.mle` and the other solvers."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose

import jaxdev as jd


def poisson_log_prob(y, mu):
    return stats.poisson.logpmf(y, mu)


def simulate_counts(rng):
    X = rng.normal(size=(60, 2))
    return X, rng.poisson(np.exp(X[:, 0]) * rng.gamma(2, 0.5, 60))


def test_a_custom_poisson_equals_the_built_in(rng):
    X, y = simulate_counts(rng)
    family = jd.family(poisson_log_prob, sample=jax.random.poisson)
    custom_fit, expected = (jd.fit(jd.Model(X, y, f)) for f in (family, "poisson"))
    for name in ("coef", "se", "pvalues", "aic", "deviance", "null_deviance", "saturated_loglik"):
        assert_allclose(getattr(custom_fit, name), getattr(expected, name), rtol=1e-7)
    assert_allclose(pickle.loads(pickle.dumps(custom_fit)).fitted, expected.fitted, rtol=1e-7)
    for kind in ("deviance", "pearson"):
        assert_allclose(custom_fit.residuals(kind), expected.residuals(kind), atol=1e-7)
    assert_allclose(custom_fit.simulate(0, 2000).mean(0), expected.fitted, rtol=0.1, atol=0.05)
    with pytest.raises(jd.DataError, match=r"not finite at the start.*row 4"):
        jd.fit(jd.Model(X, np.where(np.arange(60) == 4, -1, y), family))


SCALE_FACTOR = 2.0


def scaled_log_prob(y, mu, scale, df):
    return stats.t.logpdf(y, df, mu, SCALE_FACTOR * scale)


def test_a_custom_family_is_pickled_with_its_density(monkeypatch):
    aux = {"scale": jd.positive(2.0), "df": 4}
    family = jd.family(scaled_log_prob, "identity", aux, sample=sample_student_t)
    serialized = pickle.dumps(family)
    assert pickle.loads(serialized) == family
    monkeypatch.setitem(globals(), "SCALE_FACTOR", 3.0)
    assert copy.deepcopy(family) == family
    with pytest.raises(pickle.UnpicklingError, match="not the density that was pickled"):
        pickle.loads(serialized)


def sample_student_t(key, mu, scale, df):
    return mu + scale * jax.random.t(key, df)


def test_the_saturated_mean_need_not_be_the_response(rng):
    X = rng.normal(size=(60, 2))
    y = rng.lognormal(X[:, 0], 0.7)

    def lognormal_log_prob(y, mu, sigma):
        return stats.norm.logpdf(jnp.log(y), jnp.log(mu) - sigma**2 / 2, sigma) - jnp.log(y)

    fit = jd.fit(jd.Model(X, y, jd.family(lognormal_log_prob, aux={"sigma": jd.positive(30.0)})))
    log_fit = jd.fit(jd.Model(X, np.log(y)))
    assert_allclose(
        [*fit.coef[1:], fit.aux["sigma"]], [*log_fit.coef[1:], log_fit.aux["scale"]], rtol=1e-7
    )
    assert_allclose([fit.loglik, fit.deviance], [log_fit.loglik - np.log(y).sum(), 60])


@pytest.mark.parametrize(
    ("log_prob", "message"),
    [
        (lambda y, mu: jnp.stack([y, mu]), r"one number for one row, but returns shape \(2,\)"),
        (lambda y, mu: np.log(mu), "jax.numpy"),
        (lambda y, mu, shape: mu, r"function of \(y, mu\)"),
        (lambda y, mu: y > mu, "real"),
    ],
)
def test_invalid_log_densities_raise_a_clear_error(log_prob, message):
    with pytest.raises(ValueError, match=message):
        jd.family(log_prob)


@pytest.mark.parametrize("solver", ["lbfgs", optax.adam(0.05)], ids=["lbfgs", "adam"])
@pytest.mark.slow
def test_other_solvers_match_newton_or_report_nonconvergence(solver, rng):
    X, y = simulate_counts(rng)
    model = jd.Model(X * [1e-4, 1e5], y, "negative_binomial")
    fit, newton_fit = jd.fit(model, solver=solver), jd.fit(model)
    assert_allclose(
        [*fit.coef, *fit.se, fit.aux["theta"]],
        [*newton_fit.coef, *newton_fit.se, newton_fit.aux["theta"]],
        rtol=1e-6,
    )
    with pytest.warns(jd.FitWarning, match="did not converge"):
        assert not jd.fit(model, solver=solver, max_iter=2).converged


def normal_log_lik(params, y):
    return stats.norm.logpdf(y, params["mean"][0], params["sd"])


START = {"mean": np.zeros(1), "sd": jd.positive(1.0)}


@pytest.mark.parametrize("solver", [None, "lbfgs"])
def test_mle_of_a_normal_sample_matches_the_closed_form(solver, rng):
    y = rng.normal(50, 7, size=40)
    fit = jd.mle(normal_log_lik, START, y, solver=solver)
    assert fit.status is jd.Status.CONVERGED
    assert_allclose([*fit.params["mean"], fit.params["sd"]], [y.mean(), y.std()], rtol=1e-8)
    assert_allclose([*fit.se["mean"], fit.se["sd"]], y.std() / np.sqrt([40, 80]), rtol=1e-7)
    assert_allclose(fit.bic, 40 * np.log(2 * np.pi * np.e * y.var()) + 2 * np.log(40))
    assert_allclose(
        fit.confint()["sd"], y.std() * np.exp(np.array([-1, 1]) * 1.959964 / np.sqrt(80)), rtol=1e-6
    )
    assert "mean[0]" in fit.summary()


def test_mle_batches_mark_only_their_invalid_members(rng):
    Y = rng.normal(size=(700, 40))
    Y[3, 0], Y[4] = np.nan, 2.0
    with pytest.warns(jd.FitWarning, match="1 with invalid data"):
        fits = jd.mle(normal_log_lik, START, Y, batched=True)
    assert (fits[3].status, fits[4].converged) == (jd.Status.INVALID_DATA, False)
    assert_allclose(fits.params["sd"][5:], Y[5:].std(1), rtol=1e-7)
    with pytest.raises(jd.DataError, match="not finite at the start"):
        jd.mle(normal_log_lik, START, Y[3])


def test_mle_uses_the_current_values_of_closure_variables():
    def log_lik(mean, _):
        return -((y - mean - shift) ** 2)

    for y, shift in [(np.array([1.0, 3.0]), 0.0), (np.array([5.0, 9.0]), 0.0), (np.ones(2), 1e-9)]:
        assert_allclose(jd.mle(log_lik, 0.0).params, y.mean() - shift, rtol=1e-13)


def test_mle_does_not_report_convergence_under_collinearity_or_separation():
    def log_lik(coef, data):
        return jax.nn.log_sigmoid(data["sign"] * (data["X"] @ coef))

    x = np.array([-2.0, -1, 1, 2]) * 1e4
    cases = [
        (np.column_stack([x, x]), [1, -1, 1, 1], jd.Status.NOT_CONVERGED),
        (np.column_stack([x, np.ones(4)]), [-1, -1, 1, 1], jd.Status.SEPARATED),
    ]
    for X, sign, status in cases:
        with pytest.warns(jd.FitWarning):
            fit = jd.mle(log_lik, np.zeros(2), {"X": X, "sign": sign})
        assert fit.status is status
        assert np.isnan(fit.se).all()
