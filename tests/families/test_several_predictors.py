"""Families with several linear predictors: the multinomial, and the Gaussian with a scale model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_hess

import jaxdev as jd
from jaxdev.likelihood.family import PredictorSpec
from jaxdev.likelihood.links import LINKS

# Most tests use one shape, so that they share compiled programs.
ROW_COUNT = 150
NAMES = ["multinomial", "gaussian"]
parametrize_families = pytest.mark.parametrize("name", NAMES)
ignore_fit_warnings = pytest.mark.filterwarnings("ignore::jaxdev.FitWarning")


def simulate_data(name, rng, shape=(ROW_COUNT,)):
    X = rng.normal(size=(*shape, 2))
    if name == "gaussian":
        return X, 1 + X @ [2, -1] + np.exp(0.5 * X[..., 1] - 0.3) * rng.normal(size=shape)
    logits = [0, 0.3, -0.2] + X @ [[0, 1, -0.5], [0, 0.4, 0.8]]
    return X, (logits + rng.gumbel(size=logits.shape)).argmax(-1).astype(float)


def fit_model(name, X, y, **options):
    """Three classes, or a Gaussian whose log scale is linear in the last column of `X`."""
    if name == "gaussian":
        return jd.fit(jd.Model(X, y, name, designs={"scale": X[..., -1:]}, **options))
    return jd.fit(jd.Model(X, y, jd.Multinomial(3), **options))


def maximize_with_scipy(compute_loglik, size):
    """The coefficients, standard errors and log-likelihood at the maximum."""
    result = optimize.minimize(lambda coef: -compute_loglik(coef), np.zeros(size), jac="3-point")
    return (
        result.x,
        np.sqrt(np.diag(np.linalg.inv(-approx_hess(result.x, compute_loglik)))),
        -result.fun,
    )


def assert_matches_scipy(fit, compute_loglik):
    coef, se, loglik = maximize_with_scipy(compute_loglik, len(fit.coef))
    assert fit.status is jd.Status.CONVERGED
    assert_allclose(fit.coef, coef, atol=1e-6)
    assert_allclose(fit.se, se, rtol=1e-5)
    assert_allclose([fit.loglik, fit.aic], [loglik, 2 * (len(coef) - loglik)], rtol=1e-11)


def assert_matches_statsmodels(fit, design, y):
    expected = sm.MNLogit(y, design).fit(disp=False, tol=1e-12)
    assert fit.status is jd.Status.CONVERGED
    assert_allclose(fit.coef, expected.params.T.ravel(), rtol=1e-8)
    assert_allclose(fit.se, expected.bse.T.ravel(), rtol=1e-8)
    assert_allclose([fit.loglik, fit.aic, fit.bic], [expected.llf, expected.aic, expected.bic])
    assert_allclose(fit.fitted, expected.predict(), rtol=1e-8)


def assert_same_fit(fit, expected):
    assert fit.status == expected.status == jd.Status.CONVERGED
    for attribute in ("coef", "se", "loglik", "bic", "nobs"):
        assert_allclose(getattr(fit, attribute), getattr(expected, attribute), rtol=1e-8)


def make_gaussian_loglik(design, scale_column, y):
    def compute_loglik(coef):
        scale = np.exp(coef[-2] + coef[-1] * scale_column)
        return stats.norm.logpdf(y, design @ coef[:-2], scale).sum()

    return compute_loglik


def test_multinomial_matches_statsmodels_and_scipy(rng):
    X, y = simulate_data("multinomial", rng)
    fit, design = jd.fit(jd.Model(X, y, "multinomial")), sm.add_constant(X)

    def compute_loglik(coef):
        logits = np.pad(design @ coef.reshape(2, 3).T, ((0, 0), (1, 0)))
        return special.log_softmax(logits, 1)[np.arange(len(y)), y.astype(int)].sum()

    assert_matches_statsmodels(fit, design, y)
    assert_matches_scipy(fit, compute_loglik)


def test_gaussian_scale_matches_scipy(rng):
    X, y = simulate_data("gaussian", rng)
    fit, design = fit_model("gaussian", X, y), sm.add_constant(X)
    assert_matches_scipy(fit, make_gaussian_loglik(design, X[:, 1], y))
    assert_allclose(fit.fitted, design @ fit.coef[:3])


@pytest.mark.slow
@parametrize_families
def test_null_loglik_has_an_intercept_for_each_predictor(name, rng):
    X, y = simulate_data(name, rng)
    if name == "gaussian":
        expected = stats.norm.logpdf(y, y.mean(), y.std()).sum()
    else:
        expected = -len(y) * stats.entropy(np.bincount(y.astype(int)))
    assert_allclose(fit_model(name, X, y).null_loglik, expected, rtol=1e-10)


@pytest.mark.parametrize("name", ["multinomial", pytest.param("gaussian", marks=pytest.mark.slow)])
def test_batch_equals_loop_and_marks_only_the_invalid_member(name, rng):
    X, y = simulate_data(name, rng, (4, ROW_COUNT))
    y[2, 5] = np.inf if name == "gaussian" else 1.5
    with pytest.warns(jd.FitWarning, match="1 with invalid data"):
        fits = fit_model(name, X, y)
    assert fits[2].status is jd.Status.INVALID_DATA
    assert np.isnan([*fits.coef[2], *fits.se[2], fits.loglik[2]]).all()
    for index in (0, 1, 3):
        assert_same_fit(fits[index], fit_model(name, X[index], y[index]))


@pytest.mark.slow
@parametrize_families
def test_batch_with_a_shared_design_equals_loop(name, rng):
    X, y = simulate_data(name, rng)
    responses = rng.permuted(np.tile(y, (70, 1)), axis=1)
    responses[1, :9] = np.nan
    fits = fit_model(name, X, responses)
    for index in (0, 1, 69):
        assert_same_fit(fits[index], fit_model(name, X, responses[index]))


@pytest.mark.slow
@parametrize_families
def test_frequency_equals_repeated_rows(name, rng):
    X, y = simulate_data(name, rng)
    # The total is `ROW_COUNT`.
    frequency = rng.multinomial(ROW_COUNT, np.full(ROW_COUNT, 1 / ROW_COUNT))
    expected = fit_model(name, X.repeat(frequency, 0), y.repeat(frequency))
    assert_same_fit(fit_model(name, X, y, frequency=frequency), expected)


@parametrize_families
def test_missing_rows_are_dropped(name, rng):
    X, y = simulate_data(name, rng)
    X[3, 0] = X[8, 1] = y[20] = np.nan
    is_complete = ~np.isnan(X.sum(1) + y)
    fit, design = fit_model(name, X, y), sm.add_constant(X[is_complete])
    assert fit.nobs == ROW_COUNT - 3
    if name == "gaussian":
        assert_matches_scipy(fit, make_gaussian_loglik(design, design[:, 2], y[is_complete]))
    else:
        expected = sm.MNLogit(y[is_complete], design).fit(disp=False, tol=1e-12)
        assert_allclose([*fit.coef, fit.loglik], [*expected.params.T.ravel(), expected.llf])


@pytest.mark.slow
@parametrize_families
def test_aliased_column_is_nan_in_each_predictor_that_uses_it(name, rng):
    X, y = simulate_data(name, rng)
    with pytest.warns(jd.FitWarning, match="aliased"):
        fit = fit_model(name, np.insert(X, 1, 3 - 2 * X[:, 0], axis=1), y)
    expected, aliased = fit_model(name, X, y), [2] if name == "gaussian" else [2, 6]
    assert_array_equal(np.flatnonzero(np.isnan(fit.coef)), aliased)
    assert_allclose(np.delete(fit.coef, aliased), expected.coef, rtol=1e-8)
    assert_allclose(np.delete(fit.se, aliased), expected.se, rtol=1e-8)
    assert_allclose([fit.loglik, fit.aic], [expected.loglik, expected.aic])


@parametrize_families
@pytest.mark.parametrize(("unit", "origin"), [([1e-8, 1e9], 0), ([1, 1e3], [1e6, 1.7e9])])
def test_column_units_and_origins_only_reparametrize_the_fit(name, unit, origin, rng):
    X, y = simulate_data(name, rng)
    fit, expected = fit_model(name, X * unit + origin, y), fit_model(name, X, y)
    slopes = [1, 2, 4] if name == "gaussian" else [1, 2, 4, 5]
    units = [*unit, unit[1]] if name == "gaussian" else unit * 2
    assert fit.status is jd.Status.CONVERGED
    assert_allclose(fit.coef[slopes] * units, expected.coef[slopes], rtol=1e-7)
    assert_allclose(fit.se[slopes] * units, expected.se[slopes], rtol=1e-7)
    assert_allclose(fit.loglik, expected.loglik, rtol=1e-9)


@pytest.mark.parametrize(
    ("origin", "signal", "noise"),
    [
        (1e9, 0, 1),
        (1e9, 1e6, 1),
        (0, 1, 1e-6),
        (0, 1, 1e-9),
        (0, 0, 1e-30),
        (0, 0, 1e30),
        (1e9, 1e9, 1e3),
    ],
)
def test_response_units_and_origins_only_reparametrize_the_fit(origin, signal, noise, rng):
    X, y = simulate_data("gaussian", rng)
    fit = fit_model("gaussian", X, origin + signal * X[:, 0] + noise * y)
    expected = fit_model("gaussian", X, y)
    shift, unit = np.array([origin, signal, 0, np.log(noise), 0]), [noise] * 3 + [1, 1]
    assert fit.status is jd.Status.CONVERGED
    # A response of 1e9 is rounded to 1e-7.
    assert_allclose((fit.coef - shift) / unit, expected.coef, atol=1e-6)
    assert_allclose(fit.se / unit, expected.se, rtol=1e-6)
    assert_allclose(fit.loglik + ROW_COUNT * np.log(noise), expected.loglik, atol=1e-4)


@pytest.mark.slow
@parametrize_families
def test_no_intercept_applies_to_the_design_x_only(name, rng):
    X, y = simulate_data(name, rng)
    fit = fit_model(name, X, y, intercept=False)
    if name == "gaussian":
        assert_matches_scipy(fit, make_gaussian_loglik(X, X[:, 1], y))
    else:
        assert_matches_statsmodels(fit, X, y)


@pytest.mark.slow
def test_offset_shifts_the_mean_and_not_the_scale(rng):
    X, y = simulate_data("gaussian", rng)
    offset = 1e4 * rng.normal(size=ROW_COUNT)
    fit, expected = fit_model("gaussian", X, y + offset, offset=offset), fit_model("gaussian", X, y)
    assert_same_fit(fit, expected)
    assert_allclose(fit.fitted - offset, expected.fitted, atol=1e-8)


@pytest.mark.slow
@parametrize_families
def test_jit_of_vmap_equals_eager_fits(name, rng):
    X, y = simulate_data(name, rng, (3, ROW_COUNT))

    def compute_results(X, y):
        fit = fit_model(name, X, y)
        return jnp.hstack([fit.coef, fit.se, fit.loglik, fit.status])

    expected = [compute_results(*member) for member in zip(X, y, strict=True)]
    assert_allclose(jax.jit(jax.vmap(compute_results))(X, y), expected, rtol=1e-8)


@pytest.mark.slow
@parametrize_families
def test_grad_matches_finite_differences(name, rng):
    X, y = simulate_data(name, rng)
    X_tangent, y_tangent = rng.normal(size=X.shape), rng.normal(size=y.shape) * (name == "gaussian")

    def compute_results(step):
        fit = fit_model(name, X + step * X_tangent, y + step * y_tangent)
        return jnp.hstack([fit.coef, fit.se, fit.loglik])

    expected = (compute_results(1e-5) - compute_results(-1e-5)) / 2e-5
    assert_allclose(jax.jit(jax.jacrev(compute_results))(0.0), expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("empty_class", [0, 1, 2])
def test_empty_class_is_separated_with_the_limiting_loglik(empty_class, rng):
    X, y = simulate_data("multinomial", rng)
    is_upper = y > 0
    codes = np.delete([0.0, 1.0, 2.0], empty_class)
    with pytest.warns(jd.FitWarning, match="separated"):
        fit = fit_model("multinomial", X, codes[is_upper.astype(int)])
    expected = sm.Logit(is_upper, sm.add_constant(X)).fit(disp=False)
    assert fit.status is jd.Status.SEPARATED
    assert_allclose(fit.loglik, expected.llf, rtol=1e-8)
    assert_allclose(fit.fitted[:, empty_class], 0, atol=1e-8)


@pytest.mark.parametrize("kind", ["complete", "one class", "one level", "one row"])
def test_separating_column_is_separated(kind, rng):
    X, y = simulate_data("multinomial", rng)
    X[:, 0] = {
        "complete": y + rng.uniform(0, 0.9, ROW_COUNT),
        "one class": abs(X[:, 0]) * np.where(y == 2, 1, -1),
        "one level": (y != 1) & (X[:, 0] > 0.5),
        "one row": np.arange(ROW_COUNT) == 7,
    }[kind]
    with pytest.warns(jd.FitWarning, match="separated"):
        fit = fit_model("multinomial", X, y)
    assert fit.status is jd.Status.SEPARATED
    assert np.isnan(fit.se[[1, 4]]).any()


@ignore_fit_warnings
@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
@pytest.mark.slow
def test_scale_that_collapses_on_one_row_is_never_converged(unit, rng):
    for row in range(12):
        X, y = simulate_data("gaussian", rng)
        indicator, y = np.eye(ROW_COUNT)[:, [row]], unit * (y - row % 2 * y[row])
        # Without the indicator in the mean's design, there is usually a local maximum too.
        for design in (X, np.hstack([X[:, :1], indicator])):
            fit = jd.fit(jd.Model(design, y, "gaussian", designs={"scale": indicator}))
            assert fit.status in (jd.Status.NOT_CONVERGED, jd.Status.SEPARATED)


@ignore_fit_warnings
def test_scale_that_collapses_on_an_exactly_fitted_group_is_never_converged(rng):
    for size in range(2, 12):
        X, y = simulate_data("gaussian", rng)
        X[:, 1], X[:size, 0], y[:size] = np.arange(ROW_COUNT) < size, 0.5, y[0]
        assert fit_model("gaussian", X, y).status in (jd.Status.NOT_CONVERGED, jd.Status.SEPARATED)


@ignore_fit_warnings
@pytest.mark.parametrize("coef", [[0, 0, 0], [3, 0, 0], [0.3, 0.5, -1]])
def test_exact_fit_of_all_rows_is_never_converged(coef, rng):
    X = rng.normal(size=(ROW_COUNT, 2))
    assert fit_model("gaussian", X, sm.add_constant(X) @ coef).status != jd.Status.CONVERGED


@pytest.mark.slow
@parametrize_families
def test_tall_fit_equals_the_fit_of_its_distinct_rows(name, rng):
    X, y = simulate_data(name, rng)
    rows = rng.integers(ROW_COUNT, size=300_000)
    expected = fit_model(name, X, y, frequency=np.bincount(rows))
    assert_same_fit(fit_model(name, X[rows], y[rows]), expected)


COLUMN, CODES = np.arange(6.0)[:, None], np.arange(6.0) % 3
SCALE = {"scale": COLUMN}


@pytest.mark.parametrize(
    ("y", "family", "options", "message"),
    [
        (CODES * 0, "multinomial", {}, "class"),
        ([0, 1, 2, 0, 1, 0.5], "multinomial", {}, "class code from 0 to 2.*row 5"),
        ([0, 1, 2, 0, -1, 0], "multinomial", {}, "class code from 0 to 2.*row 4"),
        ([0, 1, 2, 400, 1, 0], "multinomial", {}, "at most 100 classes.*row 3"),
        (CODES + 1, jd.Multinomial(3), {}, "class code from 0 to 2.*row 2"),
        (CODES, "multinomial", {"offset": CODES}, "takes no `offset`"),
        (CODES, "multinomial", {"trials": CODES}, "`trials` belong to the binomial"),
        (CODES, "poisson", {"designs": SCALE}, "not a parameter of the poisson family"),
        (CODES, "gaussian", {"designs": {"sigma": COLUMN}}, "`sigma`.*Choose from: scale"),
        (CODES, "gaussian", {"designs": COLUMN}, "`designs` must map"),
        (CODES, "gaussian", {"designs": {"scale": COLUMN[:5]}}, "has 5 rows"),
        (CODES, "gaussian", {"designs": {"scale": COLUMN + np.inf}}, "`scale~x1` must be finite"),
    ],
)
def test_invalid_input_raises_a_clear_error(y, family, options, message):
    with pytest.raises(ValueError, match=message):
        jd.Model(COLUMN, y, family, **options)


@pytest.mark.parametrize("y", [CODES + 1, CODES % 2 + 1, np.where(CODES == 0, np.nan, CODES)])
def test_an_inferred_class_count_requires_the_code_zero(y):
    with pytest.raises(jd.DataError, match=r"code 0 never occurs in `y`.*1 to K"):
        jd.Model(COLUMN, y, "multinomial")
    assert jd.Model(COLUMN, y, jd.Multinomial(4)).family.n_classes == 4


def test_the_code_zero_may_be_absent_from_some_members_of_a_batch():
    assert jd.Model(COLUMN, np.stack([CODES, CODES + 1]), "multinomial").family.n_classes == 4


def test_class_count_must_be_known_and_in_range():
    with pytest.raises(ValueError, match="between 2 and 100"):
        jd.Multinomial(1)
    with pytest.raises(ValueError, match="n_classes"):
        jax.eval_shape(lambda y: jd.Model(COLUMN, y, "multinomial"), CODES)


class GammaWithShape(jd.Family):
    """A new family with only the required members."""

    name = "gamma_with_shape"
    default_link = "log"
    predictors = (PredictorSpec("mean", LINKS["log"]), PredictorSpec("shape", LINKS["log"], True))

    def log_prob(self, y, eta, aux):
        return jax.scipy.stats.gamma.logpdf(y, jnp.exp(eta[1]), scale=jnp.exp(eta[0] - eta[1]))

    def is_valid_response(self, y):
        return y > 0

    def initialize_predictors(self, y, weight, moments):
        return jnp.stack([jnp.log(y), jnp.zeros_like(y)])


def test_family_with_only_the_required_members_fits(rng):
    X, Z = rng.normal(size=(2, ROW_COUNT, 1))
    y = rng.gamma(np.exp(1 + Z[:, 0] / 2), np.exp(X[:, 0] - Z[:, 0] / 2))

    def compute_loglik(coef):
        mean, shape = np.exp(coef[0] + coef[1] * X[:, 0]), np.exp(coef[2] + coef[3] * Z[:, 0])
        return stats.gamma.logpdf(y, shape, scale=mean / shape).sum()

    fit = jd.fit(jd.Model(X, y, GammaWithShape(), designs={"shape": Z}))
    assert fit.names == ["Intercept", "x1", "shape~Intercept", "shape~x1"]
    assert_matches_scipy(fit, compute_loglik)
    assert_allclose(fit.fitted, np.exp(fit.coef[0] + fit.coef[1] * X[:, 0]))
