"""The Weibull at a stimulus of 0, against SciPy on the exact likelihood."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxdev as jd
from jaxdev import plot

STIMULUS = np.array([0, 1, 2, 3, 5, 8.0])
SUCCESSES = np.array([6, 9, 15, 27, 41, 49])
GUESS = jd.bounded(0.1, 0.0, 0.5)


def compute_loss(threshold, slope, guess):
    probability = 1 - (1 - guess) * 0.5 ** ((STIMULUS / threshold) ** slope)
    return -stats.binom.logpmf(SUCCESSES, 50, probability).sum()


def minimize_loss(loss, start):
    options = {"xatol": 1e-9, "fatol": 1e-12}
    return optimize.minimize(loss, start, method="Nelder-Mead", options=options)


@pytest.fixture(scope="module")
def fit():
    return jd.psychometric(STIMULUS, SUCCESSES, 50, sigmoid="weibull", guess=GUESS)


def test_catch_trials_inform_the_guess_rate(fit):
    expected = minimize_loss(lambda point: compute_loss(*point), [3, 2, 0.1])
    assert_allclose([fit.threshold(), fit.coef[1], fit.aux["guess"]], expected.x, rtol=1e-6)
    assert_allclose(fit.loglik, -expected.fun, rtol=1e-10)
    assert_allclose([fit.fitted[0], *fit.predict([0.0])], fit.aux["guess"], rtol=1e-14)


def test_a_plateau_above_the_catch_trials_has_no_threshold():
    with pytest.warns(jd.FitWarning, match="flat"):
        flat = jd.psychometric(
            STIMULUS, [6, 33, 32, 31, 30, 29], 50, sigmoid="weibull", guess=GUESS
        )
    assert np.isnan(flat.threshold())


def test_false_alarms_need_a_guess_rate():
    with pytest.raises(jd.DataError, match=r"Row 0 .* equals `guess`"):
        jd.psychometric(STIMULUS, SUCCESSES, 50, sigmoid="weibull")


@pytest.mark.slow
def test_profile_interval_with_catch_trials(fit):
    for end in fit.threshold_interval():
        loss = minimize_loss(lambda point, end=end: compute_loss(end, *point), [2, 0.1]).fun
        assert_allclose(2 * (loss + fit.loglik), stats.chi2.ppf(0.95, 1), rtol=1e-5)


@pytest.mark.slow
def test_the_plot_reaches_the_catch_trials(fit):
    ax = plot.psychometric(fit, level=None)
    assert_allclose(ax.lines[0].get_xydata()[0], [0, fit.aux["guess"]])


def test_the_interval_at_zero_is_that_of_the_guess_rate(fit):
    # The delta method on the log odds, from finite differences of the exact probabilities.
    assert_allclose(fit.predict_interval([0.0]), [[0.05782756, 0.222214]], rtol=1e-6)
