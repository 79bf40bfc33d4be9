"""Predictions, quantiles and intervals of models with several parameters, against SciPy."""

import functools
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxdev as jd

RNG = np.random.default_rng(3)
DATA = pd.DataFrame({"x": RNG.normal(size=120), "z": RNG.normal(size=120)})
DATA["y"] = 1 + DATA.x + np.exp(DATA.z / 2) * RNG.normal(size=120)
DATA["count"] = RNG.poisson(np.exp(1 + DATA.x / 2)) * (RNG.logistic(size=120) > DATA.z - 1)
DATA["grade"] = 10 * np.digitize(DATA.x + RNG.logistic(size=120), [-1, 1]) + 10
DATA["time"], DATA["event"] = np.exp(DATA.x) * RNG.weibull(2, 120), RNG.random(120) < 0.7
DATA["k"], DATA["g"] = RNG.binomial(7, special.expit(DATA.x)), np.arange(120) % 2
NEW = DATA[:4]
X, Z = (np.c_[np.ones(4), NEW[name]] for name in "xz")


@functools.cache
def fit_scale():
    return jd.glm("y ~ x", DATA, formulas={"scale": "~ z"})


@functools.cache
def fit_ordinal():
    return jd.glm("grade ~ x", DATA, "ordinal")


def compute_delta_limits(function, point, cov):
    """Wald limits of `function(point)`, by central differences."""
    steps = 1e-6 * np.eye(len(point))
    jacobian = np.stack([function(point + h) - function(point - h) for h in steps], -1) / 2e-6
    se = np.sqrt(np.einsum("...i,ij,...j->...", jacobian, cov, jacobian))
    return function(point)[..., None] + stats.norm.ppf([0.025, 0.975]) * se[..., None]


def test_a_scale_model_predicts_its_normal_distribution():
    fit = pickle.loads(pickle.dumps(fit_scale()))
    mean, scale = X @ fit.coef[:2], np.exp(Z @ fit.coef[2:])
    assert_allclose(fit.predict(NEW, kind="scale"), scale)
    assert_allclose(fit.predict(kind="link")[:4], mean)
    assert_allclose(
        fit.predict_quantile(NEW, [0.1, 0.8]).T, stats.norm.ppf([[0.1], [0.8]], mean, scale)
    )
    assert_allclose(fit.predict_cdf(NEW, [[0.0], [2.0]]), stats.norm.cdf([[0], [2]], mean, scale))
    assert_allclose(fit.predict_cdf()[:4], stats.norm.cdf(NEW.y, mean, scale))
    assert_allclose(fit.residuals("pearson")[:4], (NEW.y - mean) / scale)
    limits = compute_delta_limits(lambda b: Z @ b[2:], fit.coef, fit.cov)
    assert_allclose(fit.predict_interval(NEW, kind="scale"), np.exp(limits))
    assert fit.aux == {}
    assert "scale ~ z" in fit.summary()


def test_new_rows_need_only_the_variables_of_the_prediction():
    fit = fit_scale()
    assert_allclose(fit.predict(NEW[["x"]]), fit.fitted[:4])
    assert_allclose(fit.predict(NEW[["z"]], kind="scale"), fit.predict(NEW, kind="scale"))
    limits = compute_delta_limits(lambda b: X @ b[:2], fit.coef, fit.cov)
    assert_allclose(fit.predict_interval(NEW[["x"]]), limits)
    for call in (fit.predict_quantile, functools.partial(fit.predict, kind="scale")):
        with pytest.raises(jd.DataError, match=r"Unknown column 'z'.* '~ z' needs it"):
            call(NEW[["x"]])
    with pytest.raises(ValueError, match="choices are: response, link, scale"):
        fit.predict(kind="shape")
    with pytest.raises(ValueError, match="`q` must lie between 0 and 1"):
        fit.predict_quantile(NEW, 95)


@pytest.mark.slow
def test_an_offset_of_a_parameter_shifts_its_coefficient():
    fit = jd.glm("y ~ x", DATA, formulas={"scale": "~ z + offset(z / 4)"})
    assert_allclose(fit.coef + np.array([0, 0, 0, 0.25]), fit_scale().coef, rtol=1e-6)
    assert_allclose(fit.predict(NEW, kind="scale"), fit_scale().predict(NEW, kind="scale"), 1e-6)


@pytest.mark.slow
def test_groups_predict_as_their_separate_fits():
    fits = jd.glm("y ~ x", DATA, formulas={"scale": "~ z"}, by="g")
    single = jd.glm("y ~ x", DATA[DATA.g == 1], formulas={"scale": "~ z"})
    for name in ("predict", "predict_interval", "predict_quantile"):
        assert_allclose(getattr(fits, name)(NEW)[1], getattr(single, name)(NEW), rtol=1e-6)
    assert_allclose(fits.predict_cdf()[1], single.predict_cdf(), rtol=1e-6)
    assert_allclose(fits[1].predict(kind="scale"), single.predict(kind="scale"), rtol=1e-6)


@pytest.mark.slow
def test_a_zero_inflated_mean_depends_on_both_designs():
    model = jd.Model(
        DATA[["x"]], DATA["count"], jd.ZeroInflated("poisson"), designs={"zero": DATA[["z"]]}
    )
    fit, options = jd.fit(model), {"designs": {"zero": Z[:, 1:]}}
    rate, zero = np.exp(X @ fit.coef[:2]), special.expit(Z @ fit.coef[2:])
    assert_allclose(fit.predict(NEW, **options), rate * (1 - zero))
    limits = compute_delta_limits(
        lambda b: X @ b[:2] + special.log_expit(-Z @ b[2:]), fit.coef, fit.cov
    )
    assert_allclose(fit.predict_interval(NEW, **options), np.exp(limits))
    y = np.array([[-1], [0], [2.5], [np.inf]])
    expected = (y >= 0) * zero + (1 - zero) * stats.poisson.cdf(y, rate)
    assert_allclose(fit.predict_cdf(NEW, y, **options), expected)
    expected = stats.poisson.ppf((0.9 - zero) / (1 - zero), rate)
    assert_array_equal(fit.predict_quantile(NEW, 0.9, **options), expected)
    with pytest.raises(jd.DataError, match=r"lack the columns of `designs\['zero'\]`"):
        fit.predict(NEW)


def test_an_ordinal_fit_predicts_its_classes():
    fit = fit_ordinal()
    cdf = special.expit(np.append(fit.aux["thresholds"], np.inf) - X[:, 1:] * fit.coef)
    assert fit.classes == [10, 20, 30]
    assert_allclose(fit.predict(NEW), np.diff(cdf, prepend=0))
    assert_allclose(fit.predict_cdf(NEW, [[5], [20], [25]]), [0 * cdf[:, 0], cdf[:, 1], cdf[:, 1]])
    assert_array_equal(fit.predict_quantile(NEW), 10 + 10 * (cdf < 0.5).sum(1))
    counts = DATA.grade.value_counts()
    assert_allclose(fit.null_deviance, -2 * special.xlogy(counts, counts / 120).sum())
    assert "thresholds[10|20]" in fit.summary()
    with pytest.raises(ValueError, match="classes are not numbers"):
        fit.residuals()


@pytest.mark.slow
def test_ordinal_intervals_allow_for_the_thresholds():
    from statsmodels.miscmodels.ordinal_model import OrderedModel  # noqa: PLC0415

    model = OrderedModel(DATA.grade.to_numpy(), DATA[["x"]].to_numpy(), distr="logit")
    expected = model.fit(method="newton", disp=False)
    limits = compute_delta_limits(
        lambda b: special.logit(model.predict(b, X[:, 1:])), expected.params, expected.cov_params()
    )
    assert_allclose(fit_ordinal().predict_interval(NEW), special.expit(limits), rtol=1e-4)


@pytest.mark.slow
def test_a_survival_fit_predicts_the_uncensored_distribution():
    fit = jd.glm("Surv(time, event) ~ x", DATA, "weibull")
    expected = stats.weibull_min(1 / fit.aux["scale"], scale=np.exp(X @ fit.coef))
    assert_allclose(fit.predict(NEW[["x"]]), np.exp(X @ fit.coef))
    assert_allclose(fit.predict_quantile(NEW[["x"]], 0.3), expected.ppf(0.3))
    assert_allclose(fit.predict_cdf(NEW, [[0], [1.5]]), expected.cdf([[0], [1.5]]))
    limits = compute_delta_limits(lambda b: X @ b, fit.coef, fit.cov)
    assert_allclose(fit.predict_interval(NEW), np.exp(limits))
    assert f"{(~DATA.event).sum()} on the right" in fit.summary()
    with pytest.raises(ValueError, match="only a bound"):
        fit.residuals("response")


@pytest.mark.slow
def test_binomial_quantiles_are_counts_of_the_new_trials():
    fit = jd.glm("cbind(k, 7 - k) ~ x", DATA, "binomial")
    p = fit.predict(NEW)
    assert_array_equal(fit.predict_quantile(NEW, 0.7, trials=20), stats.binom.ppf(0.7, 20, p))
    assert_allclose(fit.predict_cdf(NEW, 11.5, trials=20), stats.binom.cdf(11, 20, p))
    assert_array_equal(fit.predict_quantile(q=0.7)[:4], stats.binom.ppf(0.7, 7, p))
    with pytest.raises(jd.DataError, match="pass `trials=`"):
        fit.predict_quantile(NEW)


@pytest.mark.slow
def test_predictions_have_the_batch_axes_in_a_trace():
    def predict_all(y):
        fits = jd.fit(jd.Model(DATA[["x"]], y, designs={"scale": DATA[["z"]]}))
        new, options = X[:, 1:], {"designs": {"scale": Z[:, 1:]}}
        quantiles = fits.predict_quantile(new, np.array([0.1, 0.5, 0.9]), **options)
        return quantiles, fits.predict_cdf(new, 0.0, **options), fits.predict_interval(new)

    shapes = jax.eval_shape(predict_all, np.zeros((2, 120)))
    assert [each.shape for each in shapes] == [(2, 4, 3), (2, 4), (2, 4, 2)]


@pytest.mark.slow
def test_a_column_that_the_thresholds_reproduce_limits_the_predictions():
    with pytest.warns(jd.FitWarning, match="shifted"):
        fit = jd.glm("grade ~ x + shifted", DATA.assign(shifted=DATA.x + 3), "ordinal")
    predictions = fit.predict(NEW.assign(shifted=NEW.x + np.array([3, 3, 3, 0])))
    assert_allclose(predictions[:3], fit_ordinal().predict(NEW[:3]), rtol=1e-6)
    assert np.isnan(predictions[3]).all()
