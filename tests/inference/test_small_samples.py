"""The size of the negative binomial's tests and intervals with few residual degrees of freedom."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxdev as jd

pytestmark = pytest.mark.filterwarnings("ignore::jaxdev.FitWarning")
GROUP = np.repeat([0.0, 1.0], 3)[:, None]


@pytest.mark.parametrize(("theta", "mean"), [(5, 100), (1, 30)])
@pytest.mark.slow
def test_defaults_hold_their_size_with_three_samples_per_group(theta, mean):
    counts = np.random.default_rng(4).negative_binomial(theta, theta / (theta + mean), (3000, 6))
    fits = jd.fit(jd.Model(GROUP, counts, "negative_binomial"))
    assert np.mean(2 * stats.norm.sf(abs(fits.coef / fits.se))[:, 1] < 0.05) > 0.13
    for pvalues in (fits.pvalues[:, 1], jd.lr_test(fits.null, fits).pvalue, jd.drop1(fits).pvalue):
        assert 0.035 < np.mean(pvalues < 0.05) < 0.07
    assert_allclose(jd.wald_test(fits, "x1").pvalue, fits.pvalues[:, 1])
    lower, upper = np.moveaxis(fits.predict_interval([[1.0]])[:, 0], -1, 0)
    assert 0.92 < np.mean((lower < mean) & (mean < upper)) < 0.97
    excludes_zero = fits[:100].confint()[:, 1].prod(-1) > 0
    assert (excludes_zero == (jd.drop1(fits).pvalue[:100] < 0.05)).all()


def test_adjustment_applies_below_twenty_degrees_of_freedom_only():
    """Weights multiply the log-likelihood, so they count as rows."""
    counts = [81, 140, 97, 160, 251, 133]
    weights = np.array([[1.0], [4.0]]) * np.ones(6)
    fits = jd.fit(jd.Model(GROUP, counts, "negative_binomial", weights=weights))
    z = abs(fits.coef / fits.se)
    dispersion = np.square(fits[0].residuals("pearson")).sum() / 4
    assert_allclose(fits.pvalues[0], 2 * stats.t.sf(z[0] / np.sqrt(dispersion), 4))
    assert_allclose(fits.pvalues[1], 2 * stats.norm.sf(z[1]))
    assert_allclose(jax.jit(lambda fit: fit.pvalues)(fits), fits.pvalues)
    chi2_test = jd.lr_test(fits.null, fits, method="chi2")
    assert_allclose(chi2_test.pvalue, stats.chi2.sf(chi2_test.statistic, 1))
    assert_allclose(jd.lr_test(fits.null, fits).pvalue[1], chi2_test.pvalue[1])


def test_tied_counts_are_not_significant():
    assert jd.fit(jd.Model(GROUP, [3, 3, 3, 4, 4, 4], "negative_binomial")).pvalues[1] > 0.05


def test_traced_fit_with_an_estimated_theta():
    counts = np.array([81.0, 140, 97, 160, 251, 133])

    def compute_pvalues(y):
        return jd.fit(jd.Model(GROUP, y, "negative_binomial")).pvalues

    assert jax.eval_shape(compute_pvalues, counts).shape == (2,)
