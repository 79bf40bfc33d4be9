"""LASSO paths and stepwise selection with several predictors, thresholds or per-row columns."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxdev as jd

ROW_COUNT = 150
RNG = np.random.default_rng(7)
X = RNG.normal(size=(ROW_COUNT, 3)) * [1, 5, 0.2] + [0, 40, 0]
SIGNAL, Z = X[:, 0] + (X[:, 1] - 40) / 10, X[:, [0, 2]]
CLASSES = np.digitize(SIGNAL + RNG.logistic(size=ROW_COUNT), [-1, 1])
VALUES = SIGNAL + np.exp(X[:, 0] / 2) * RNG.normal(size=ROW_COUNT)
LIFETIMES = np.exp(SIGNAL / 2) * RNG.weibull(2, ROW_COUNT)
TIMES, IS_CENSORED = np.minimum(LIFETIMES, 1.5), LIFETIMES > 1.5
COUNTS = RNG.poisson(np.exp(1 + SIGNAL / 3)) * (RNG.random(ROW_COUNT) > special.expit(X[:, 0] - 1))


def predict_linear(design, coef):
    return coef[0] + design @ coef[1:]


def compute_multinomial(coef, aux):
    logits = np.stack([np.zeros(ROW_COUNT), *(predict_linear(X, b) for b in np.split(coef, 2))], 1)
    return special.log_softmax(logits, 1)[np.arange(ROW_COUNT), CLASSES]


def compute_ordinal(coef, aux):
    limits = np.r_[-np.inf, aux, np.inf][CLASSES + np.arange(2)[:, None]] - X @ coef
    return np.log(np.diff(special.expit(limits), axis=0)[0])


def compute_gaussian(coef, aux):
    scale = np.exp(predict_linear(Z, coef[4:]))
    return stats.norm.logpdf(VALUES, predict_linear(X, coef[:4]), scale)


def compute_weibull(coef, aux):
    distribution = stats.weibull_min(1 / aux[0], scale=np.exp(predict_linear(X, coef)))
    return np.where(IS_CENSORED, distribution.logsf(TIMES), distribution.logpdf(TIMES))


def compute_zero_inflated(coef, aux):
    zero = special.expit(predict_linear(Z, coef[4:])) if len(coef) > 4 else aux[0]
    counts = stats.poisson.pmf(COUNTS, np.exp(predict_linear(X, coef[:4])))
    return np.log(zero * (COUNTS == 0) + (1 - zero) * counts)


class Case(NamedTuple):
    make_model: Callable
    compute_row_logliks: Callable
    #: Each coefficient's column's standard deviation; 0 for an intercept.
    scales: np.ndarray


MAIN_SCALES = np.r_[0, X.std(0)]
BOTH_SCALES = np.r_[MAIN_SCALES, 0, Z.std(0)]
CASES = {
    "multinomial": Case(
        lambda **options: jd.Model(X, CLASSES, "multinomial", **options),
        compute_multinomial,
        np.tile(MAIN_SCALES, 2),
    ),
    "ordinal": Case(
        lambda **options: jd.Model(X, CLASSES, "ordinal", **options), compute_ordinal, X.std(0)
    ),
    "scale": Case(
        lambda **options: jd.Model(X, VALUES, designs={"scale": Z}, **options),
        compute_gaussian,
        BOTH_SCALES,
    ),
    "censored": Case(
        lambda **options: jd.Model(X, TIMES, "weibull", censored=1 * IS_CENSORED, **options),
        compute_weibull,
        MAIN_SCALES,
    ),
    "constant zeros": Case(
        lambda **options: jd.Model(X, COUNTS, jd.ZeroInflated("poisson"), **options),
        compute_zero_inflated,
        MAIN_SCALES,
    ),
    "predicted zeros": Case(
        lambda **options: jd.Model(
            X, COUNTS, jd.ZeroInflated("poisson"), designs={"zero": Z}, **options
        ),
        compute_zero_inflated,
        BOTH_SCALES,
    ),
}
ALL_CASES = pytest.mark.parametrize(
    "name", [pytest.param(k, marks=() if k == "multinomial" else pytest.mark.slow) for k in CASES]
)


def get_aux(solution):
    return np.concatenate([[], *map(np.ravel, solution.aux.values())])


def differentiate(function, point):
    steps = 1e-6 * np.eye(len(point))
    return np.array([function(point + step) - function(point - step) for step in steps]) / 2e-6


@ALL_CASES
def test_solutions_meet_the_optimality_conditions(name):
    make_model, compute_row_logliks, scales = CASES[name]
    path = jd.lasso_path(make_model(), n_lambdas=8, lambda_min_ratio=0.01)
    assert path.converged.all()
    assert path.df[0] == 0 < path.df[1]
    for index, (lam, coef) in enumerate(zip(path.lambdas, path.coef, strict=True)):
        aux = np.concatenate([[], *(np.ravel(values[index]) for values in path.aux.values())])
        assert_allclose(path.loglik[index], compute_row_logliks(coef, aux).sum(), rtol=1e-10)
        scores = differentiate(
            lambda point: compute_row_logliks(*np.split(point, [len(scales)])).mean(),
            np.r_[coef, aux],
        )
        bounds, signs = np.r_[lam * scales, 0 * aux], np.sign(np.r_[coef, aux])
        assert_allclose(scores[signs != 0], (bounds * signs)[signs != 0], atol=1e-4)
        assert (abs(scores) <= bounds + 1e-4).all()
    assert_allclose(path.bound, abs(path.coef) @ scales)


@pytest.mark.slow
@ALL_CASES
def test_cross_validation_scores_each_fold_at_its_own_solution(name):
    make_model, compute_row_logliks, _ = CASES[name]
    folds, lambdas = np.arange(ROW_COUNT) % 2, [0.05, 0.01]
    losses = np.empty(ROW_COUNT)
    for fold in (0, 1):
        model = make_model(frequency=1.0 * (folds != fold))
        solution = jd.lasso_path(model, lambdas=lambdas).at(0.01)
        losses[folds == fold] = (
            -2 * compute_row_logliks(solution.coef, get_aux(solution))[folds == fold]
        )
    cv = jd.lasso_cv(make_model(), folds=folds, lambdas=lambdas)
    assert_allclose(cv.mean[1], losses.mean(), rtol=1e-5)


@pytest.mark.slow
@ALL_CASES
def test_the_unpenalised_solution_is_the_fit(name):
    model = CASES[name].make_model()
    fit, path = jd.fit(model), jd.lasso_path(model, lambdas=[0.05, 1e-9])
    assert_allclose(path.predict()[1], fit.predict(), rtol=1e-4)
    assert_allclose(path.aic[1], fit.aic)
    relaxed = path.at(1e-6).relaxed()
    assert_allclose(relaxed.coef, fit.coef, rtol=1e-5)
    assert_allclose(get_aux(relaxed), get_aux(fit), rtol=1e-5)


@pytest.mark.slow
def test_multinomial_derivative_in_lambda_matches_finite_differences():
    model = CASES["multinomial"].make_model()

    def compute_coef(lam):
        return jd.lasso_path(model, lambdas=lam[None], tol=1e-12).coef[0]

    differentiate = jax.jit(lambda lam: jax.jvp(compute_coef, (lam,), (1.0,)))
    upper, lower = (differentiate(0.02 + step)[0] for step in (1e-6, -1e-6))
    assert_allclose(differentiate(0.02)[1], (upper - lower) / 2e-6, rtol=1e-4, atol=1e-6)


@ALL_CASES
def test_stepwise_ends_where_no_dropped_term_lowers_the_aic(name):
    model = CASES[name].make_model()
    selection = jd.stepwise(model, direction="backward")
    fit = selection.fit
    assert "x1" in selection.terms
    coef = np.zeros(len(model.names))
    coef[np.isin(model.names, fit.names)] = fit.coef
    loglik = CASES[name].compute_row_logliks(coef, get_aux(fit)).sum()
    assert_allclose(selection.score, 2 * (len(fit.coef) + len(get_aux(fit)) - loglik))
    table = jd.drop1(jd.fit(fit.model))
    assert (table["statistic"] > 2 * table["df"]).all()
