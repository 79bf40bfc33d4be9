"""Predictions and errors that aliasing, separation or a boundary maximum leave unsupported."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdev as jd
from jaxdev import memory

pytestmark = pytest.mark.filterwarnings("ignore::jaxdev.FitWarning")
RNG = np.random.default_rng(11)
BASE, COUNTS = RNG.normal(size=(40, 2)), RNG.poisson(4.0, 40)


@pytest.mark.parametrize(("scale", "shift"), [(1.0, 0.0), (1e-9, 0.0), (1e9, 0.0), (100.0, 1.7e9)])
def test_prediction_outside_the_row_space_is_nan_in_any_units(scale, shift):
    def build_design(base, error=0.0):
        first = shift + scale * base[:, 0]
        return np.c_[first, base[:, 1], first + scale * (2 * base[:, 1] + error)]

    fit = jd.fit(jd.Model(build_design(BASE), COUNTS, "poisson"))
    expected = jd.fit(jd.Model(build_design(BASE)[:, :2], COUNTS, "poisson"))
    new = build_design(3 * BASE[:4], np.array([0, 0, 0.05, -2]))
    assert_allclose(fit.fitted, expected.fitted, rtol=1e-7)
    assert_allclose(fit.predict(new), [*expected.predict(new[:2, :2]), np.nan, np.nan], rtol=1e-7)
    assert_array_equal(np.isnan(fit.predict_interval(new)).all(-1), [False, False, True, True])


def test_each_member_has_its_own_row_space_also_under_vmap():
    """The second member gives no weight to the rows of the last column's level."""
    X = np.c_[BASE, np.arange(40) < 5]
    weights = np.stack([np.ones(40), 1 - X[:, 2]])
    fits = jd.fit(jd.Model(X, COUNTS, "poisson", weights=weights))
    assert_array_equal(np.isnan(fits.fitted), weights == 0)
    assert_array_equal(np.isnan(fits.residuals("response")), weights == 0)
    assert_allclose(jax.jit(lambda fit: fit.predict(X[3:7]))(fits), fits.fitted[:, 3:7])


def test_separated_level_leaves_the_other_errors():
    X = np.c_[BASE, np.arange(40) < 5]
    fit = jd.fit(jd.Model(X, COUNTS * (1 - X[:, 2]), "poisson"))
    expected = jd.fit(jd.Model(BASE[5:], COUNTS[5:], "poisson"))
    assert fit.status == jd.Status.SEPARATED
    assert_allclose(fit.pvalues, [*expected.pvalues, np.nan], rtol=1e-6)
    assert_allclose(jd.wald_test(fit, "x1, x2").pvalue, jd.wald_test(expected, "x1, x2").pvalue)
    assert_array_equal(np.isfinite(fit.confint()[3]), [False, True])


def test_boundary_maximum_invalidates_the_errors_that_depend_on_it():
    """Group c has only zeros, so its mean lies on the boundary. The others' are unaffected."""
    data = {"g": np.repeat(list("abc"), 4), "y": [3, 5, 2, 6, 9, 7, 12, 8, 0, 0, 0, 0]}
    with pytest.warns(jd.FitWarning, match="boundary.*profile"):
        fit = jd.glm("y ~ g", data, jd.Poisson(link="identity"))
    assert fit.status == jd.Status.CONVERGED
    assert_allclose(fit.se, [np.sqrt(4 / 4), np.sqrt((4 + 9) / 4), np.nan], rtol=1e-6)
    intervals = fit.predict_interval({"g": list("abc")})
    assert_array_equal(np.isnan(intervals).all(-1), [False, False, True])
    assert np.isnan(jd.derived(fit, lambda coef: coef[0] + coef[2]).se)
    assert np.isfinite(fit.confint()).all()


def test_fit_that_is_too_wide_or_too_large_is_refused(monkeypatch):
    with pytest.raises(jd.DataError, match="30,000 columns but only 100 rows"):
        jd.fit(jd.Model(np.ones((100, 30_000)), np.ones(100)))
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 2**30)
    responses = np.broadcast_to(COUNTS, (10**8, 40))
    with pytest.raises(jd.DataError, match=r"100,000,000 models needs about .* GiB"):
        jd.fit(jd.Model(BASE, responses, "poisson"))


@pytest.mark.slow
def test_derivatives_in_degrees_of_freedom_and_in_a_zero_weight():
    def compute_results(step):
        frequency = (np.arange(40) > 0) + step
        fit = jd.fit(jd.Model(BASE, COUNTS, frequency=frequency))
        return jnp.stack([fit.coef[1], fit.pvalues[1], fit.confint(0.9 + step, "wald")[1, 0]])

    expected = (4 * compute_results(1e-5) - compute_results(2e-5) - 3 * compute_results(0.0)) / 2e-5
    assert_allclose(jax.jvp(compute_results, (0.0,), (1.0,))[1], expected, rtol=1e-6)


@pytest.mark.parametrize("is_reference", [False, True])
def test_separated_level_leaves_the_profile_of_a_function(is_reference):
    is_separated = np.arange(40) < 5
    X = np.c_[BASE, is_separated != is_reference]
    fit = jd.fit(jd.Model(X, COUNTS * ~is_separated, "poisson"))
    actual = jd.derived(fit, lambda coef: coef[1:], method="profile").interval
    assert_allclose(actual[:2], fit.confint()[1:3], rtol=1e-5)
    assert np.isnan(actual[2]).all()


def test_zero_variance_is_nan_under_extreme_overdispersion():
    """The reference level is one cluster, whose score for the intercept is 0."""
    is_other = np.arange(40) >= 5
    X, cluster = np.c_[BASE * is_other[:, None], is_other], np.arange(40) // 5
    expected = jd.fit(jd.Model(X, COUNTS, "poisson")).robust(cluster=cluster).se
    assert_array_equal(np.isnan(expected), [True, False, False, False])
    for scale in 10.0 ** np.arange(6, 14):
        fit = jd.fit(jd.Model(X, scale * COUNTS, "poisson"))
        assert_allclose(fit.robust(cluster=cluster).se, expected, rtol=1e-6)


@pytest.mark.parametrize("is_reference", [False, True])
def test_separated_level_beside_large_counts(is_reference):
    is_separated = np.arange(40) < 5
    X, y = np.c_[BASE, is_separated != is_reference], COUNTS * ~is_separated
    expected = jd.fit(jd.Model(BASE[5:], COUNTS[5:], "poisson")).robust("HC0")
    for scale in 10.0 ** np.arange(2, 14):
        fit = jd.fit(jd.Model(X, scale * y, "poisson")).robust("HC0")
        assert fit.status == jd.Status.SEPARATED
        assert_allclose(fit.coef[1:3], expected.coef[1:], rtol=1e-7)
        assert_allclose(fit.se[1:3], expected.se[1:], rtol=1e-7)
        intervals = fit.predict_interval(X)
        assert np.isnan(intervals[:5]).all()
        assert_allclose(intervals[5:], scale * expected.predict_interval(), rtol=1e-6)
        # With one small count the search may fail, but it must not return a wrong estimate.
        counts = np.append(scale * y[:-1], 1.0)
        fit = jd.fit(jd.Model(X, counts, "poisson"))
        if fit.status != jd.Status.NOT_CONVERGED:
            reduced = jd.fit(jd.Model(BASE[5:], counts[5:], "poisson"))
            assert_allclose(fit.coef[1:3], reduced.coef[1:], rtol=1e-3)


def test_score_test_refuses_a_design_that_is_too_wide():
    small = jd.fit(jd.Model(BASE, COUNTS, "poisson"))
    with pytest.raises(jd.DataError, match="30,002 columns"):
        jd.score_test(small, jd.Model(np.c_[BASE, np.ones((40, 30_000))], COUNTS, "poisson"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_separated_level_leaves_the_other_derivatives(family):
    """The reference level is separated, so the intercept and the last coefficient diverge."""
    is_kept = np.arange(40) >= 5
    y = is_kept * (COUNTS if family == "poisson" else COUNTS > 3)

    def compute_results(X, *rest, rows=slice(None)):
        fit = jd.fit(jd.Model(jnp.column_stack([X, *rest])[rows], y[rows], family))
        return jnp.stack([fit.coef[1], fit.se[2], fit.pvalues[1], fit.loglik])

    expected = jax.jacrev(compute_results)(BASE, rows=slice(5, None))
    assert_allclose(jax.jacrev(compute_results)(BASE, is_kept), expected, atol=1e-7)


def test_traced_comparison_of_different_rows_is_nan():
    """The second member has another response, and the third lacks another row."""
    small_X, big_X = np.stack([BASE * [1, 0]] * 3), np.stack([BASE] * 3)
    small_X[2, 0, 0] = big_X[2, 1, 0] = np.nan
    small = jd.fit(jd.Model(small_X, [COUNTS, COUNTS[::-1], COUNTS], "poisson"))
    big = jd.fit(jd.Model(big_X, COUNTS, "poisson"))
    expected = [jd.lr_test(small[0], big[0]).pvalue, np.nan, np.nan]
    assert_allclose(jax.jit(lambda *fits: jd.lr_test(*fits).pvalue)(small, big), expected)
