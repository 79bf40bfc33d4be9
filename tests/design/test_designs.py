"""Every way to store a design gives NumPy's products, and the fits that rest on them are exact."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxdev as jd
from jaxdev.design.dense import DenseDesign, InPlaceDesign, select_fused_design


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("p", [1, 7, 9, 18])
def test_products_match_numpy(p, intercept, rng):
    X, row_mask = rng.normal(size=(23, p)), rng.random(23) < 0.8
    weights, vector = row_mask * rng.random((2, 23))
    size = p + intercept
    coef, shift = rng.normal(size=(2, size))
    shift[:intercept] = 0
    full = np.column_stack([np.ones((23, int(intercept))), X]) - shift
    expected = full.T * weights @ full, [vector @ full], row_mask * (full @ coef)

    for design_type in {DenseDesign, InPlaceDesign, select_fused_design(size)}:

        def compute_products(X, design_type=design_type):
            design = (
                design_type.from_array(X, intercept=intercept)
                .mask_rows(row_mask)
                .transform(shift, None)
            )
            design = design if design_type is InPlaceDesign else design.cache_products()
            return *design.compute_moments(weights, vector), row_mask * design.matvec(coef)

        for actual, exact in zip(jax.jit(compute_products)(X), expected, strict=True):
            assert_allclose(actual, exact, atol=1e-12, err_msg=design_type.__name__)


def test_a_column_of_zeros_is_aliased_without_more_compiling(rng, compilations):
    X = rng.normal(size=(5, 30, 2))
    Y = rng.poisson(3.0, size=(5, 30))
    jd.fit(jd.Model(X, Y, "poisson"))
    X[2, :, 0] = 0
    with compilations() as events, pytest.warns(jd.FitWarning, match="1 with aliased columns"):
        fits = jd.fit(jd.Model(X, Y, "poisson"))
    expected = sm.GLM(Y[2], sm.add_constant(X[2, :, 1]), family=sm.families.Poisson()).fit(
        tol=1e-13
    )
    assert not events
    assert fits.rank.tolist() == [3, 3, 2, 3, 3]
    assert_allclose(fits.coef[2], np.insert(expected.params, 1, np.nan), rtol=1e-8)
    assert_allclose(fits.se[2], np.insert(expected.bse, 1, np.nan), rtol=1e-6)


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_a_wide_fit_with_reused_hessians_is_exact_or_separated(rng):
    X = rng.normal(size=(20_000, 110))
    X[:, 0] = np.arange(len(X)) < 6
    y = (rng.logistic(size=len(X)) < X[:, 1:].sum(1) / 5).astype(float)
    y[:2] = 0, 1
    fit = jd.fit(jd.Model(X, y, "binomial"))
    design = sm.add_constant(X)
    mean = 1 / (1 + np.exp(-design @ fit.coef))
    cov = np.linalg.inv(design.T * (mean * (1 - mean)) @ design)
    assert_allclose(cov @ ((y - mean) @ design) / fit.se, 0, atol=1e-7)
    assert_allclose(fit.se, np.sqrt(np.diag(cov)), rtol=1e-6)

    y[:6] = 1
    with pytest.warns(jd.FitWarning, match="separated"):
        assert jd.fit(jd.Model(X, y, "binomial")).status == jd.Status.SEPARATED
