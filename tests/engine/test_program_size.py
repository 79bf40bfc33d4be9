"""Compile time follows the number of programs and their equation counts, so both are bounded."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxdev as jd
from jaxdev.execution import jaxprs

# Both paths of a traced fit, with every call inlined, plus a tenth.
MAX_EQUATION_COUNTS = {
    "gaussian": 3200,
    "binomial": 4900,
    "poisson": 6300,
    "gamma": 7900,
    "inverse_gaussian": 5000,
    "negative_binomial": 24800,
    "tweedie": 16700,
    "beta": 21000,
    "laplace": 1900,
    "student_t": 8800,
    "huber": 5400,
}


@pytest.mark.slow
@pytest.mark.parametrize("family", MAX_EQUATION_COUNTS)
def test_equation_count_is_bounded(family):
    jaxpr = jax.make_jaxpr(lambda X, y: jd.fit(jd.Model(X, y, family)).coef)(
        np.ones((50, 3)), np.ones(50)
    )
    names = jaxprs.collect(jaxpr, list_names)
    assert 1000 < len(names) <= MAX_EQUATION_COUNTS[family]


def list_names(operation):
    return [operation.name]


def test_adding_columns_to_a_small_model_compiles_nothing(rng, compilations):
    X, y = rng.normal(size=(80, 15)), rng.poisson(3.0, 80)
    jd.fit(jd.Model(X[:, :1], y, "poisson")).summary()
    for column_count in (0, 2, 7, 15):
        with compilations() as events:
            fit = jd.fit(jd.Model(X[:, :column_count], y, "poisson"))
            fit.summary()
        design = np.column_stack([np.ones(80), X[:, :column_count]])
        expected = sm.GLM(y, design, sm.families.Poisson()).fit(tol=1e-13)
        assert not events
        assert_allclose([fit.coef, fit.se], [expected.params, expected.bse], rtol=1e-6)
