"""`jd.mle` in comparisons and under transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxdev as jd
from jaxdev.execution.closures import trace_real_function
from jaxdev.results.mle_padding import find_padded_program

X, W, Y, Z = np.random.default_rng(0).normal(size=(4, 20))


def fit_mean(data, key="y", **options):
    return jd.mle(lambda b, d: -((d[key] - b) ** 2) / 2, 0.0, data, **options)


def fit_line(data, x="x", **options):
    return jd.mle(
        lambda b, d: -((d["y"] - b[0] - b[1] * d[x]) ** 2) / 2, np.zeros(2), data, **options
    )


def compare_fits(*fits):
    return jd.compare(dict(enumerate(fits)))


def compute_statistic(y):
    return np.corrcoef(X, y)[0, 1] ** 2 * y.var() * len(y)


def test_comparisons_accept_subsets_and_other_predictors():
    big = fit_line({"x": X, "y": Y})
    for small in (fit_mean({"y": Y}), fit_mean({"x": X, "y": Y}), fit_mean((Y,), 0)):
        assert_allclose(jd.lr_test(small, big).statistic, compute_statistic(Y))
    assert len(compare_fits(big, fit_line({"w": W, "y": Y}, "w"))) == 2


def test_comparisons_reject_other_responses():
    y = Y.copy()
    edited = fit_mean({"x": X, "y": y})
    y[3] += 1e-9
    big = fit_line({"x": X, "y": y})
    swapped = fit_mean({"x": y, "y": X})
    for small in (edited, swapped, fit_mean({"y": Z}), fit_mean((Z,), 0), fit_mean({"y": y[::-1]})):
        for compare in (jd.lr_test, compare_fits):
            with pytest.raises(ValueError, match="their data differ"):
                compare(small, big)


def test_comparisons_of_designs_and_closures():
    def fit_design(design, y):
        start = np.zeros(design.shape[1])
        return jd.mle(lambda b, d: -((d[1] - d[0] @ b) ** 2) / 2, start, (design, y))

    first, second = np.c_[X, W], np.c_[X, W**2]
    assert len(compare_fits(fit_design(first, Y), fit_design(second, Y))) == 2
    closure = jd.mle(lambda b, _: -((Z - b) ** 2) / 2, 0.0)
    for other in (fit_design(first, Z), closure):
        with pytest.raises(ValueError, match="their data differ"):
            compare_fits(other, fit_design(first, Y))


def test_a_fit_is_compared_by_its_response():
    fit = jd.fit(jd.Model(X[:, None], Y))
    assert len(compare_fits(fit, fit_mean({"y": Y}))) == 2
    with pytest.raises(ValueError, match="their data differ"):
        jd.lr_test(fit_mean({"x": X, "y": Z}), fit)


def test_batches_are_compared_by_member():
    responses = np.stack([Y, Z])
    small = fit_mean({"y": responses}, batched=True)
    big = fit_line({"x": X[None], "y": responses}, batched=True)
    assert_allclose(jd.lr_test(small, big).statistic, list(map(compute_statistic, responses)))
    assert_allclose(jd.lr_test(small[1], big[1]).statistic, compute_statistic(Z))
    with pytest.raises(ValueError, match="their data differ"):
        jd.lr_test(small[::-1], big)
    pvalues = jax.jit(lambda a, b: jd.lr_test(a, b).pvalue)(small[np.array([0, 0])], big)
    assert np.isnan(pvalues).tolist() == [False, True]


def test_a_member_without_a_maximum_has_nan_derivatives():
    def fit_log_odds(y):
        return jd.mle(lambda b, y: y * b - jax.nn.softplus(b), 0.0, y, batched=True).params

    y = np.array([[1.0, 0.0], [1.0, 1.0]])
    for differentiate in (jax.jacrev, jax.jacfwd):
        jacobian = jax.jit(differentiate(fit_log_odds))(y)
        assert_allclose(jacobian, [[[2, 2], [0, 0]], [[0, 0], [np.nan, np.nan]]])


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_fusions_that_xla_miscompiles(rng):
    design, response = rng.normal(size=(20_000, 3)) + 1, rng.normal(size=(2, 20_000))

    def log_lik(B, data):
        X, Y = data
        norms = jnp.sqrt((X * X).sum(1, keepdims=True))
        return -((Y - B @ X.T) ** 2).sum() / 2 + (X / norms / norms).sum()

    actual = jax.jit(lambda data: jd.mle(log_lik, np.zeros((2, 3)), data))((design, response))
    coef, squares = np.linalg.lstsq(design, response.T)[:2]
    constant = (design / (design**2).sum(1, keepdims=True)).sum()
    assert_allclose(actual.loglik, constant - squares.sum() / 2, rtol=1e-12)
    assert_allclose(actual.params, coef.T, atol=1e-12)


def test_a_closed_over_response_is_compared_when_data_is_a_design():
    def fit_design(design, y):
        return jd.mle(lambda b, X: -((y - X @ b) ** 2) / 2, np.zeros(2), design)

    first, second = np.c_[X, W], np.c_[X, W**2]
    assert len(compare_fits(fit_design(first, Y), fit_design(second, Y))) == 2
    with pytest.raises(ValueError, match="their data differ"):
        compare_fits(fit_design(first, Y), fit_design(first, Z))


def test_a_new_row_count_compiles_nothing(rng, compilations):
    def log_lik(b, data):
        slopes = b[2] * jnp.arange(2)
        eta = data["X"] @ b[:2] + slopes[data["group"]] * data["X"][:, 0]
        return jnp.where(data["y"], eta, 0.0) - jax.nn.softplus(eta)

    def fit_rows(row_count):
        X, group = rng.normal(size=(row_count, 2)), np.arange(row_count) % 2
        data = {"X": X, "group": group, "y": rng.random(row_count) < 0.5}
        fit = jd.mle(log_lik, np.zeros(3), data)
        expected = sm.Logit(data["y"], np.c_[X, group * X[:, 0]]).fit(disp=False)
        assert_allclose([fit.params, fit.se], [expected.params, expected.bse], rtol=1e-7)
        assert_allclose([fit.loglik, fit.bic], [expected.llf, expected.bic], rtol=1e-12)

    fit_rows(50)
    with compilations() as events:
        fit_rows(73)
    assert not events


def raise_unless_twenty_rows(y):
    assert len(y) == 20
    return y


@pytest.mark.parametrize(
    "transform",
    [
        lambda y: y - y.mean(),
        lambda y: y / len(y),
        lambda y: y if len(y) < 100 else -y,
        lambda y: y * y[-1],
        lambda y: y[::-1] * y,
        lambda y: y * W,
        lambda y: y * np.linspace(0, 1, len(y)),
        lambda y: y * y[jnp.argsort(y)],
        lambda y: y * y[jnp.where(y > 0, -1, 0)],
        lambda y: (y[:, None] * y).max(0),
        lambda y: jnp.stack([y, y**2]).reshape(-1, 2)[:, 0],
        lambda y: y * jax.lax.dynamic_slice(jnp.arange(300.0), [200], y.shape),
        jax.nn.softmax,
        jnp.cumsum,
        raise_unless_twenty_rows,
    ],
)
def test_a_likelihood_that_is_not_row_wise_is_not_padded(transform):
    def log_lik(b, y):
        return -((transform(y) - b) ** 2)

    types = jax.ShapeDtypeStruct((), float), jax.ShapeDtypeStruct(Y.shape, float)
    program, _ = trace_real_function(log_lik, "log_lik", *types)
    assert find_padded_program(log_lik, program, types, 1) is None
