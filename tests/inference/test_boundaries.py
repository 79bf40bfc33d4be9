"""Nesting across wrappers, parameters on their bounds, and thresholds with a lapse formula."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxdev as jd
from jaxdev.families import as_family
from jaxdev.inference.comparability import count_boundary_parameters

RNG = np.random.default_rng(0)
X, Z = RNG.normal(size=(2, 200))
DATA = {"x": X, "z": Z, "y": RNG.poisson(np.exp(1 + 0.4 * X)) * (RNG.random(200) > 0.05)}
POISSON, OVERDISPERSED = jd.ZeroInflated("poisson"), jd.ZeroInflated("negative_binomial")


@pytest.mark.parametrize(
    ("small", "big", "expected"),
    [
        ("poisson", POISSON, 1),
        ("poisson", OVERDISPERSED, 2),
        (POISSON, OVERDISPERSED, 1),
        (POISSON, POISSON, 0),
        (jd.Poisson(link="sqrt"), POISSON, None),
        ("negative_binomial", POISSON, None),
        (POISSON, "negative_binomial", None),
        ("poisson", jd.Hurdle("poisson"), None),
        (POISSON, jd.Hurdle("poisson"), None),
        (jd.Hurdle("poisson"), jd.Hurdle("negative_binomial"), 1),
        (jd.Hurdle("gamma"), jd.Hurdle("gamma"), 0),
        (
            jd.ZeroInflated(jd.NegativeBinomial(2.0)),
            jd.ZeroInflated(jd.NegativeBinomial(3.0)),
            None,
        ),
        ("binomial", "beta_binomial", 1),
        (jd.Quantile(0.3), jd.Quantile(0.4), None),
        ("weibull", "lognormal", None),
    ],
)
def test_nesting_of_families(small, big, expected):
    assert count_boundary_parameters(as_family(small), as_family(big)) == expected


@pytest.mark.slow
def test_no_excess_zeros_is_tested_by_a_mixture():
    test = jd.lr_test(jd.glm("y ~ x", DATA, "poisson"), jd.glm("y ~ x", DATA, POISSON))
    assert (test.method, test.df) == ("chi2 mixture", 1)
    assert_allclose(test.pvalue, stats.chi2.sf(test.statistic, 1) / 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* bootstrap refits failed")
def test_slopes_that_the_null_does_not_identify_get_the_bootstrap():
    small, big = (
        jd.glm("y ~ x", DATA, "poisson"),
        jd.glm("y ~ x", DATA, POISSON, formulas={"zero": "~ z"}),
    )
    test = jd.lr_test(small, big, draws=19)
    assert (test.method, test.draws + test.failed) == ("bootstrap", 19)
    assert test.failed <= 1
    assert jd.lr_test(small, big, method="chi2").method == "chi2"
    with pytest.raises(ValueError, match="not nested for a score test"):
        jd.score_test(small, big)


@pytest.mark.slow
def test_thresholds_use_the_lapse_rate_of_each_condition(rng):
    x, is_tired = np.tile(np.linspace(-4, 6, 11), 2), np.repeat([0, 1], 11)
    p = 0.5 + (0.47 - 0.06 * is_tired) * special.expit(2 * x)
    data = {"x": x, "state": np.array(["fresh", "tired"])[is_tired], "k": rng.binomial(400, p)}
    family = jd.Psychometric("logistic", guess=0.5, lapse=jd.bounded(0.02, 0, 0.2))
    fit = jd.glm("k ~ x", data, family, trials=400, formulas={"lapse": "~ state"})
    at = {"state": ["fresh", "tired"]}
    thresholds = fit.threshold([0.8, 0.94], at)
    assert np.isnan(thresholds).tolist() == [[False, False], [False, True]]
    assert_allclose(fit.predict(at | {"x": thresholds[:, 0]}), 0.8)
    delta, profile = (fit.threshold_interval(0.8, at, method=name) for name in ("delta", "profile"))
    assert_allclose(profile, delta, atol=0.02)
    assert_allclose(delta.mean(-1), thresholds[:, 0])
