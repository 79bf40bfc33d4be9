"""Batches against loops, eager calls against traced ones, and bounds on memory and compilation."""

import tracemalloc

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import jaxdev as jd
from jaxdev.execution import workers

RESULTS = ("coef", "se", "loglik", "deviance", "nobs", "rank", "status")


def generate_counts(rng, member_count, row_count=30, *, is_shared=False):
    X = rng.normal(size=(row_count, 2) if is_shared else (member_count, row_count, 2))
    return X, rng.poisson(np.exp(1 + X[..., 0] / 2), size=(member_count, row_count)).astype(float)


def fit_poisson(X, y):
    return jd.fit(jd.Model(X, y, "poisson"))


def assert_same_results(actual, expected, names=RESULTS):
    for name in names:
        assert_allclose(
            getattr(actual, name), getattr(expected, name), rtol=1e-7, atol=1e-8, err_msg=name
        )


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.slow
def test_several_dispatch_batches_equal_a_loop(is_shared, rng):
    X, Y = generate_counts(rng, 4321, is_shared=is_shared)
    Y[7, :4] = np.nan
    fits = fit_poisson(X, Y)
    for i in (0, 7, 2047, 2048, 4320):
        single = fit_poisson(X if is_shared else X[i], Y[i])
        assert_same_results(fits[i], single, (*RESULTS, "null_deviance", "fitted"))
        assert_allclose(fits.residuals()[i], single.residuals(), atol=1e-7)
        assert_allclose(fits.null_loglik[i], single.null_loglik)


@pytest.mark.parametrize("is_shared", [False, True])
def test_invalid_members_leave_other_members_bitwise_unchanged(is_shared, rng):
    X, Y = generate_counts(rng, 4321, is_shared=is_shared)
    clean = fit_poisson(X, Y)
    Y[1, 0], Y[2, 5], Y[3], Y[4] = -1, np.inf, np.nan, 0
    with pytest.warns(jd.FitWarning, match="1 separated, 3 with invalid data") as caught:
        fits = fit_poisson(X, Y)
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert np.isnan(
        [fits.coef[1:4, 0], fits.aic[1:4], fits.null_deviance[1:4], fits.fitted[1:4, 0]]
    ).all()
    for name in RESULTS:
        assert_array_equal(getattr(fits, name)[5:], getattr(clean, name)[5:])


@pytest.mark.filterwarnings("ignore::jaxdev.FitWarning")
def test_rank_of_a_shared_design_uses_each_members_rows(rng):
    X, Y = generate_counts(rng, 4321, is_shared=True)
    X[:, 1] = np.arange(30) < 3
    X[-1] = 1e200
    Y[1:, -1] = np.nan
    Y[2, :3] = np.nan
    fits = fit_poisson(X, Y)
    assert fits.rank[1:3].tolist() == [3, 2]
    for i in (1, 2):
        assert_same_results(fits[i], fit_poisson(X, Y[i]))


def test_batch_axes_broadcast_and_index(rng):
    X, Y = rng.normal(size=(3, 1, 30, 2)), rng.poisson(4, size=(4, 30))
    fits = fit_poisson(X, Y)
    assert fits.coef.shape == (3, 4, 3)
    assert_same_results(fits[2, 1], fit_poisson(X[2, 0], Y[1]))
    assert_array_equal(fits[:, -1].aic, fits.aic[:, -1])
    assert fits[fits.coef[..., 1] > 0].batch_shape == (np.sum(fits.coef[..., 1] > 0),)
    assert fits.table().loc[(2, 1, "x1"), "coef"] == fits.coef[2, 1, 1]
    assert len(fits.summary().splitlines()) < 12


@pytest.mark.slow
def test_jit_and_vmap_equal_eager_calls(rng):
    X, Y = generate_counts(rng, 300)
    Y[1], Y[2, 0], X[3, :, 1] = 0, -1, X[3, :, 0]
    with pytest.warns(jd.FitWarning):
        eager = fit_poisson(X, Y)

    @jax.jit
    @jax.vmap
    def fit_traced(X, y):
        result = fit_poisson(X, y)
        return result, result.pvalues, result.aicc, result.null_deviance

    result, *derived = fit_traced(X, Y)
    assert_array_equal(result.status, eager.status)
    assert_same_results(result[2:], eager[2:])
    for actual, expected in zip(
        derived, (eager.pvalues, eager.aicc, eager.null_deviance), strict=True
    ):
        assert_allclose(actual[2:], expected[2:], rtol=1e-5)


def test_a_model_passes_into_jit(rng):
    X, Y = generate_counts(rng, 1)
    model = jd.Model(X[0], Y[0], "poisson")
    assert_same_results(jax.jit(jd.fit)(model), jd.fit(model))


def test_new_row_counts_and_batch_sizes_do_not_recompile(rng, compilations):
    X, Y = generate_counts(rng, 4400, row_count=32)
    fit_poisson(X[0], Y[0]).summary()
    fit_poisson(X, Y)
    with compilations() as compiled:
        for row_count in (9, 31, 200):
            fit_poisson(*(part[0] for part in generate_counts(rng, 1, row_count))).summary()
        fit_poisson(X[:3000, :27], Y[:3000, :27])
    assert not compiled
    with compilations() as compiled:
        jax.jit(lambda x: x + 1)(1.0)
    assert compiled


def test_a_batch_does_not_copy_its_input(rng, monkeypatch):
    # Each thread has a buffer, so the bound depends on their number.
    monkeypatch.setattr(workers, "get_core_count", lambda: 2)
    X, Y = generate_counts(rng, 100_000)
    fit_poisson(X[:5000], Y[:5000])
    tracemalloc.start()
    fits = fit_poisson(X, Y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes
    X *= 2
    with pytest.raises(jd.DataError, match="has been changed"):
        fits.predict()


def test_small_inputs_are_safe_from_later_changes(rng):
    X, Y = generate_counts(rng, 1)
    result = fit_poisson(X[0], Y[0])
    expected = result.fitted
    X[:] = 0
    assert_array_equal(result.fitted, expected)


def test_a_long_job_shows_progress(rng, capsys, monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    monkeypatch.setattr(workers, "PROGRESS_DELAY_SECONDS", 0.0)
    fit_poisson(*generate_counts(rng, 5000))
    assert "models" in capsys.readouterr().err


@pytest.mark.parametrize("variant", ["none", "a rare level", "a missing value"])
def test_a_tall_fit_is_streamed_to_the_same_answer(variant, rng):
    X = rng.normal(size=(250_001, 16)).astype(np.float32)
    X[:, 5] += 30
    if variant == "a missing value":
        X[-1, 2] = np.nan
    if variant == "a rare level":
        X[:, 3] = np.arange(len(X)) % 70_000 == 1
    y = rng.poisson(np.exp(1 + X[:, 0] / 2)).astype(float)
    y[-1] = np.nan
    result = fit_poisson(X, y)
    design = sm.add_constant(X[:-1].astype(float))
    mean = np.exp(design @ result.coef)
    cov = np.linalg.inv(design.T * mean @ design)
    assert_allclose(cov @ ((y[:-1] - mean) @ design) / result.se, 0, atol=1e-6)
    assert_allclose(result.se, np.sqrt(np.diag(cov)), rtol=1e-9)
    assert_allclose(result.fitted[:-1], mean, rtol=1e-12)
    assert result.nobs == 250_000


@pytest.mark.slow
def test_sums_of_long_predictions_are_right_under_jit(rng):
    """JAX 0.10.2 miscomputes at these sizes, if the design reaches a product untransposed."""
    X, y = rng.normal(size=(17_001, 3)), rng.normal(size=(2, 30))
    fits = jd.fit(jd.Model(X[:30], y, intercept=False))
    intervals = jax.jit(lambda fits, X: fits.predict_interval(X))(fits, X)
    assert_allclose(intervals, fits.predict_interval(X), atol=1e-10)

    path = jd.lasso_path(jd.Model(X[:30], y[0], intercept=False), lambdas=[0.1, 0.03, 0.01])
    squares = jax.jit(lambda path, X: (path.predict(X) ** 2).sum(1))(path, X)
    assert_allclose(squares, ((path.coef @ X.T) ** 2).sum(1))
