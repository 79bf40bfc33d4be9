"""Traced tails and quantiles against 60-digit arithmetic, and against SciPy's eager ones."""

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxdev as jd
from jaxdev.numerics import tails

# SciPy's lower tail of the gamma loses digits beyond these.
DFS = [0.3, 1, 2, 5, 19.5, 200, 1e4, 1e5]
PROBABILITIES = np.array([1e-200, 1e-30, 1e-6, 0.01, 0.05, 0.3, 0.5, 0.7, 0.99, 1 - 1e-9])


def make_grid(*axes):
    return [axis.ravel() for axis in np.meshgrid(*axes)]


def integrate_log_tail(statistic, df1, df2):
    """log P(F > statistic) for a statistic above 1, by quadrature in log(F)."""
    with mp.workdps(60):
        a, b, start = mp.mpf(df1) / 2, min(mp.mpf(df2) / 2, mp.mpf(10) ** 30), mp.log(statistic)

        def compute_log_density(u):
            return a * (u + mp.log(a / b)) - (a + b) * mp.log1p(a / b * mp.exp(u))

        peak = compute_log_density(start)
        log_beta = mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)
        gradient = (a + b) / (1 + b / a / statistic) - a
        width = 1 / (gradient + mp.sqrt(min(a, b)))
        knots = [start + width * k for k in (0, 1, 4, 16, 64, 256)]
        area = mp.quad(lambda u: mp.exp(compute_log_density(u) - peak), knots, maxdegree=4)
        return float(peak - log_beta + mp.log(area))


@pytest.mark.slow
def test_log_f_tail_matches_mpmath():
    cases = [
        *[(3.84, 1, np.inf), (1.0001, 1e7, np.inf), (1.000001, 1e11, np.inf), (4e3, 3, np.inf)],
        *[(4.0, 1, 1e9), (1e9, 3, 200), (900.0, 7, 1e6), (1.001, 1e6, 3e6), (1e200, 2.5, 3)],
    ]
    expected = [integrate_log_tail(*case) for case in cases]
    actual = jax.jit(tails.log_f_tail)(*np.transpose(cases))
    # Rounding the statistic changes the tail by about sqrt(df1) units in the last place.
    assert np.all(
        abs(actual / np.array(expected) - 1) < 5e-14 + 3e-16 * np.array(cases)[:, 1] ** 0.5
    )


def test_gamma_tails_at_a_large_shape_match_mpmath():
    a, x = 5e6, 4986601.0
    with mp.workdps(40):
        series = mp.hyp1f1(1, a + 1, x, maxterms=10**6)
        expected = float(mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * series)
    assert_allclose(jax.jit(tails.compute_gamma_tails)(a, x), [expected, 1 - expected], rtol=1e-12)


def test_traced_erfcx_matches_scipy():
    x = np.array([0, 0.5, 9.99, 10.01, 26.6, 1e9])
    assert_allclose(jax.jit(tails.compute_erfcx)(x), tails.compute_erfcx(x), rtol=2e-14)


def test_traced_tails_match_scipy():
    p, df = make_grid(PROBABILITIES, DFS)
    x = stats.chi2.isf(p, df)
    assert_allclose(jax.jit(tails.log_chi2_tail)(x, df), tails.log_chi2_tail(x, df), rtol=1e-12)
    t, df = make_grid([0, 1e-3, 0.5, 1.7, -2, 6, 30], [*DFS, np.inf])
    assert_allclose(jax.jit(tails.two_sided_tail)(t, df), tails.two_sided_tail(t, df), rtol=1e-12)
    f, *dfs = make_grid([0, 1e-3, 0.9, 1, 1.1, 3, 1e4, np.inf], DFS[:6], [*DFS[:7], np.inf])
    expected = tails.log_f_tail(f, *dfs)
    assert_allclose(jax.jit(tails.log_f_tail)(f, *dfs), expected, rtol=1e-11, atol=1e-300)


def test_traced_quantiles_match_scipy():
    p, df = make_grid(PROBABILITIES, DFS)
    assert_allclose(jax.jit(tails.chi2_quantile)(p, df), tails.chi2_quantile(p, df), rtol=1e-12)
    assert_allclose(jax.jit(tails.normal_quantile)(p), stats.norm.ppf(p), rtol=1e-14)
    level, df = make_grid([0, 0.01, 0.5, 0.95, 0.999, 1 - 1e-12, 1], [*DFS, np.inf])
    expected = stats.t.isf((1 - level) / 2, df)
    assert_allclose(jax.jit(tails.critical_value)(level, df), expected, rtol=1e-12, atol=1e-16)


@pytest.mark.parametrize("function", [tails.log_chi2_tail, tails.critical_value])
def test_invalid_members_are_nan_and_leave_the_others_unchanged(function):
    x = np.array([0.9, np.nan, 0.9, 0.9, 0.9, 0.9, 1e300])
    df = np.array([3, 3, np.nan, 0, -1, 1e300, 1e300])
    actual = jax.jit(function)(x, df)
    assert np.isnan(actual[1:5]).all()
    assert_array_equal(actual[0], jax.jit(function)(np.full(7, 0.9), np.full(7, 3.0))[0])


@pytest.mark.slow
def test_derivatives_in_the_degrees_of_freedom_and_of_second_order():
    def compute_tail(x, df):
        return mp.log(mp.gammainc(df / 2, x / 2, regularized=True))

    gradient = jax.jit(jax.grad(tails.log_chi2_tail, (0, 1)))(7.0, 4.0)
    second = jax.jit(jax.hessian(tails.log_chi2_tail))(7.0, 4.0)
    expected = [float(mp.diff(compute_tail, (7, 4), order)) for order in ((1, 0), (0, 1), (2, 0))]
    assert_allclose([*gradient, second], expected, rtol=1e-10)
    gradient = jax.jit(jax.grad(tails.two_sided_tail))(2.0, 1e9)
    assert_allclose(gradient, -2 * stats.t.pdf(2.0, 1e9), rtol=1e-12)


RESPONSES = {
    "gaussian": lambda y: y,
    "binomial": lambda y: 1.0 * (y > 2),
    "poisson": np.floor,
    "negative_binomial": np.floor,
    "gamma": lambda y: y,
    "inverse_gaussian": lambda y: y,
    "tweedie": lambda y: y * (y > 1),
    "beta": lambda y: y / (1 + y),
    "laplace": lambda y: y,
    "huber": lambda y: y,
    "student_t": lambda y: y,
}


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[] if name == "poisson" else pytest.mark.slow) for name in RESPONSES],
)
def test_traced_inference_has_no_callback_and_matches_the_eager_one(family, rng):
    X, y = rng.normal(size=(40, 2)), RESPONSES[family](rng.gamma(2.0, 1.5, 40))
    fit = jd.fit(jd.Model(X, y, family))

    def analyse(fit):
        return fit.pvalues, fit.confint(), fit.predict_interval(), fit.residuals("quantile", key=1)

    lowered = jax.jit(analyse).lower(fit)
    assert "callback" not in lowered.as_text()
    for actual, expected in zip(lowered.compile()(fit), analyse(fit), strict=True):
        assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)
