"""Regression tests on hard problems, verified by the `soundness` checker."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxdev as jd
from soundness.arithmetic import EXACT
from soundness.cases import CASES
from soundness.optimality import bound_log_binomial_gain
from soundness.point import Answer, Point
from soundness.problems import Problems, generate_problems, perturb_starts
from soundness.verdicts import Verdict, check_answer, extract_answers

pytestmark = pytest.mark.filterwarnings("ignore::jaxdev.FitWarning")


def get_hard_problems(name, *members, count=2800, seed=0):
    problems = generate_problems(CASES[name], count, seed)
    return [problems.get_member(index) for index in members]


def fit_and_check(name, problem, **options):
    fit = jd.fit(problem.build_model(CASES[name]), **options)
    return fit, check_answer(CASES[name], problem, next(extract_answers(fit)))


@pytest.mark.parametrize(
    ("name", "members"),
    [
        # A barrier that made the Hessian singular, and a last step that left the domain.
        ("binomial:log", (68, 226, 310, 1436)),
        # A start on the boundary, and offsets that leave a narrow feasible region.
        ("binomial:identity", (1226, 1233, 4, 22)),
        # Directions along which the scores of the tail rows almost cancel.
        ("huber:identity", (39, 430, 740, 1785)),
    ],
)
def test_hard_maxima_are_found(name, members):
    for problem in get_hard_problems(name, *members):
        fit, verdict = fit_and_check(name, problem)
        assert verdict is Verdict.OPTIMAL
        assert name != "binomial:log" or fit.fitted.max() <= 1


MAXIMUM, LIMIT = {Verdict.OPTIMAL}, {Verdict.SEPARATED}
NO_LIMIT = {Verdict.OPTIMAL, Verdict.NOT_CONVERGED}
NO_MAXIMUM = {Verdict.SEPARATED, Verdict.NOT_CONVERGED}
# The case, the count and seed of its batch, the member, and the expected verdicts.
FAULTS = {
    "the last step along a ridge is an ascent": ("huber:identity", (2857, 0), 1248, MAXIMUM),
    "rounding hides the last gains": ("huber:identity", (2857, 0), 750, MAXIMUM),
    "the scale is rounding error": ("student_t:identity", (2857, 0), 1338, LIMIT),
    "a collapsed scale outranks a maximum": ("student_t:identity", (2857, 0), 555, MAXIMUM),
    "rounding hides a low-weight residual": ("huber:identity:warm", (2272, 2), 838, NO_LIMIT),
    "a mean underflows": ("beta:cloglog", (2857, 0), 173, MAXIMUM),
    "one mean vanishes beside huge ones": ("poisson:softplus", (2273, 1), 293, LIMIT),
    "a plateau resembles a limit": ("inverse_gaussian:log", (2273, 1), 1585, NO_LIMIT),
    "tiny weights resemble separation": ("psychometric:probit", (2272, 1), 86, MAXIMUM),
    "a nearly constant curve ranks first": ("psychometric:probit", (2272, 1), 173, NO_LIMIT),
    "a shallow maximum resembles a step": ("psychometric:logit", (2272, 27), 1433, MAXIMUM),
    "vanished means resemble a limit": ("gaussian:log:warm", (2272, 27), 1003, NO_LIMIT),
    "slow progress resembles divergence": (
        "negative_binomial:log:warm",
        (2272, 27),
        1498,
        NO_LIMIT,
    ),
    "a huge theta resembles a limit": ("negative_binomial:log:warm", (2272, 27), 2160, NO_LIMIT),
    "the design's rounding stops divergence": ("negative_binomial:log", (2273, 27), 1245, LIMIT),
    "a huge precision resembles a limit": ("beta:cloglog", (2273, 1), 1992, MAXIMUM),
    "a remote maximum resembles a limit": ("binomial:cauchit", (2273, 2), 1497, NO_LIMIT),
    "a mean is lost in rounding": ("gamma:identity", (2273, 3), 1739, NO_LIMIT),
    "steady progress resembles a limit": ("negative_binomial:log:warm", (2272, 41), 604, NO_LIMIT),
    "a scale is lost in rounding": ("huber:identity:warm", (2272, 41), 1291, NO_LIMIT),
    "an outlier widens the boundary margin": ("poisson:identity:warm", (2272, 41), 2141, MAXIMUM),
    "the boundary margin biases a limit": ("binomial:log:warm", (2272, 41), 1801, NO_MAXIMUM),
    "a perfect fit terminates early": ("gaussian:log:warm", (2272, 42), 675, MAXIMUM),
    "large weights' rounding stops divergence": ("binomial:log", (2273, 51), 1771, NO_MAXIMUM),
    "a shallow maximum resembles a collapse": ("student_t:identity", (2273, 51), 501, NO_LIMIT),
    "a stall at a bound resembles a step": ("psychometric:probit", (2272, 60), 1581, NO_LIMIT),
    "a low weight bounds the precision": ("beta:cloglog", (2273, 54), 1062, NO_LIMIT),
    "a limit is lost in rounding": ("binomial:cauchit", (2273, 53), 2172, NO_MAXIMUM),
    "an outlier's margin biases other rows": ("poisson:identity", (2273, 52), 121, NO_LIMIT),
    "a tiny mean's rounding ends the search": ("gamma:identity", (2273, 55), 1289, NO_LIMIT),
    "a high-weight zero resembles a limit": ("poisson:softplus", (2273, 74), 2071, NO_LIMIT),
    "the barrier biases huge means": ("poisson:identity:warm", (2272, 2), 151, MAXIMUM),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_each_regression_gets_an_expected_verdict(fault):
    name, (count, seed), member, expected_verdicts = FAULTS[fault]
    (problem,) = get_hard_problems(name, member, count=count, seed=seed)
    fit, verdict = fit_and_check(name, problem)
    assert verdict in expected_verdicts
    if CASES[name].has_start:
        start = perturb_starts(np.tile(fit.coef, (count, 1)), seed)[member]
        assert fit_and_check(name, problem, start=start)[1] in expected_verdicts


@pytest.mark.parametrize(
    ("seed", "member"),
    [
        (1, 355),
        # A free theta falls back to the lower maximum.
        pytest.param(103, 690, marks=pytest.mark.slow),
        # The fast path reaches its evaluation limit before the Poisson fit.
        pytest.param(124, 2066, marks=pytest.mark.slow),
    ],
)
def test_a_negative_binomial_is_never_worse_than_the_poisson(seed, member):
    """A row or two hold nearly all counts, and a lower maximum lies at a theta of 3 to 15."""
    (problem,) = get_hard_problems("negative_binomial:log", member, count=2273, seed=seed)
    fit, verdict = fit_and_check("negative_binomial:log", problem)
    assert verdict is Verdict.OPTIMAL
    assert fit.loglik > fit_and_check("poisson:log", problem)[0].loglik - 1e-6


def test_a_diverged_start_is_still_separated():
    (problem,) = get_hard_problems("poisson:log", 94)
    start = 3 * jd.fit(problem.build_model(CASES["poisson:log"]), start=np.zeros(4)).coef
    assert fit_and_check("poisson:log", problem, start=start)[1] is Verdict.SEPARATED


def test_all_zero_tweedie_responses_are_separated_with_zero_loglik(rng):
    fit = jd.fit(jd.Model(rng.normal(size=(20, 2)), np.zeros(20), "tweedie"))
    assert fit.status is jd.Status.SEPARATED
    assert abs(fit.loglik) < 1e-9


def test_the_checker_rejects_wrong_answers():
    """Two groups of counts, whose maximum is at the logarithms of their means."""
    x, y = np.array([[0.0], [0], [1], [1]]), np.array([1.0, 3, 0, 8])
    finite = Problems(x, y, np.ones(4), np.zeros(4))
    separated = finite._replace(y=y * (1 - x[:, 0]))

    def get_verdict(problem, status, slope, error=0.0):
        coef = np.array([np.log(2), slope])
        loglik = stats.poisson.logpmf(problem.y, np.exp(coef[0] + slope * x[:, 0])).sum()
        answer = Answer(status, coef, {}, loglik + error, 1.0)
        return check_answer(CASES["poisson:log"], problem, answer)

    converged, unbounded = jd.Status.CONVERGED, jd.Status.SEPARATED
    assert get_verdict(finite, converged, np.log(2)) is Verdict.OPTIMAL
    assert get_verdict(finite, converged, np.log(2) + 1e-3) is Verdict.NOT_MAXIMUM
    assert get_verdict(finite, converged, np.log(2), 1e-5) is Verdict.WRONG_LOGLIK
    assert get_verdict(finite, unbounded, np.log(2)) is Verdict.FALSE_SEPARATION
    assert get_verdict(separated, unbounded, -30.0) is Verdict.SEPARATED
    assert get_verdict(separated, unbounded, -5.0) is Verdict.NOT_LIMIT
    assert get_verdict(separated, converged, -30.0) is Verdict.MISSED_SEPARATION


def test_the_checker_ignores_firth_maxima_outside_the_span_of_the_design():
    """A singular subset gives coefficients near 1e14, whose rounding fits every row."""
    case = CASES["poisson:log:firth"]
    (problem,) = get_hard_problems(case.name, 1384, count=2173, seed=92)
    fit, verdict = fit_and_check(case.name, problem, firth=True)
    assert verdict is Verdict.OPTIMAL
    answer = next(extract_answers(fit))
    shifted = answer._replace(coef=answer.coef + np.array([1e-3, 0, 0, 0]))
    assert check_answer(case, problem, shifted) is Verdict.NOT_MAXIMUM


def test_the_checker_accepts_a_limit_whose_gain_the_quadratic_model_overstates():
    """With nearly collinear columns the estimate of the gain is 812, and the exact bound 2e-7."""
    case = CASES["binomial:log:warm"]
    (problem,) = get_hard_problems(case.name, 5, count=2174, seed=604)
    coef = [11.713169103433835, -1.2026151398031315e-05, -35143308802.12806, 11720569814613.79]
    answer = Answer(jd.Status.SEPARATED, np.array(coef), {}, -5.371541213359622, 1.0)
    assert check_answer(case, problem, answer) is Verdict.SEPARATED


@pytest.mark.parametrize("status", [jd.Status.CONVERGED, jd.Status.SEPARATED])
@pytest.mark.parametrize("intercept", [-0.1, -1e-7])
def test_the_log_binomial_bound_equals_the_known_gain(status, intercept):
    """One group has only successes. The other has one in two trials, or none if separated."""
    is_separated = status is jd.Status.SEPARATED
    x, y = np.array([[0.0], [0], [1], [1]]), np.array([1.0, 1, 0, 1 - is_separated])
    coef = np.array([intercept, -2000.0 if is_separated else -1.0])
    problem, answer = Problems(x, y, np.ones(4), np.zeros(4)), Answer(status, coef, {}, 0.0, 1.0)
    point = Point(CASES["binomial:log"], problem, answer, EXACT)
    expected = (0.0 if is_separated else np.log(0.25)) - float(point.row_logliks.sum())
    assert -1e-12 < bound_log_binomial_gain(point, 1e-9) - expected < 1e-9
    is_limit = is_separated and intercept > -1e-4
    assert check_answer(point.case, problem, answer).is_wrong != is_limit


@pytest.mark.parametrize(
    "link", [jd.Link(jax.nn.sigmoid), pytest.param("softplus", marks=pytest.mark.slow)]
)
def test_predictors_may_cross_zero_where_the_boundary_is_elsewhere(link):
    """An aliased column sends the fit to the fallback path. Two groups have their own means."""
    x = np.repeat([0.0, 1.0], 10)
    y = np.r_[np.arange(10) < 2, np.arange(10) < 8]
    fit = jd.fit(jd.Model(np.c_[x, x], y, jd.Binomial(link)))
    assert fit.converged
    np.testing.assert_allclose(fit.fitted, 0.2 + 0.6 * x, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("family", [jd.Gaussian, jd.Huber])
def test_a_start_beyond_a_pole_does_not_end_below_the_null_model(family, rng):
    X = rng.standard_t(5, size=(1500, 25, 2))
    y = rng.gamma(2, np.exp(0.1 + np.tanh(X[..., 0])) / 2)
    fits, constants = (jd.fit(jd.Model(x, y, family(link="inverse"))) for x in (X, 0 * X))
    assert fits.converged.mean() > 0.99
    assert (fits.loglik > constants.loglik)[fits.converged].all()


@pytest.mark.slow
def test_rounding_summed_over_many_rows_does_not_prevent_convergence(rng):
    year = rng.uniform(1990, 2010, 600_000)
    scaled = (year - 2000) / 10
    y = rng.gamma(3, 1 / (1 + scaled**3 / 5) / 3)
    raw, centered = (
        jd.fit(jd.Model(np.c_[x, x**2, x**3], y, jd.Gamma("inverse"))) for x in (year, scaled)
    )
    assert raw.converged
    np.testing.assert_allclose(raw.fitted, centered.fitted, rtol=1e-6)


@pytest.mark.slow
def test_exact_fits_of_a_custom_family_are_separated():
    """With as many coefficients as rows, the Weibull's shape has no finite estimate."""
    case = CASES["custom:log"]
    with pytest.warns(jd.FitWarning):
        fits = jd.fit(generate_problems(case, 300, 92).build_model(case))
    assert np.mean(fits.status[fits.df_resid == 0] == jd.Status.SEPARATED) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "member"),
    [("beta:cloglog", 448), ("gamma:identity", 1733), ("poisson:identity:warm", 1732)],
    ids=["clipped start", "singular Hessian", "offset that cancels"],
)
def test_convergence_is_not_reported_short_of_the_maximum(name, member):
    (problem,) = get_hard_problems(name, member, count=2174, seed=5113)
    assert not fit_and_check(name, problem)[1].is_wrong
