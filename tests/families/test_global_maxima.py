"""Searches that must not stop early or at a local maximum: Firth, Student t, custom families."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxdev as jd
from soundness.__main__ import run_case
from soundness.cases import CASES
from soundness.problems import Problems, generate_problems
from soundness.verdicts import Verdict, check_answer, extract_answers


def compute_penalized_loglik(x, y, intercept, slope):
    """Firth's logistic objective for one predictor, at arrays of coefficients."""
    eta = np.asarray(intercept)[..., None] + np.asarray(slope)[..., None] * x
    weights = special.expit(eta) * special.expit(-eta) + 1e-300
    total = weights.sum(-1)
    centered = x - ((weights * x).sum(-1) / total)[..., None]
    penalty = np.log(total) + np.log((weights * centered**2).sum(-1))
    return (y * eta - np.logaddexp(0, eta)).sum(-1) + penalty / 2


def maximize_on_grid(objective, *axes):
    grid = np.meshgrid(*axes, indexing="ij")
    best = np.argmax(objective(*grid))
    start = [axis.ravel()[best] for axis in grid]
    options = {"xatol": 1e-9, "fatol": 1e-12}
    return -optimize.minimize(
        lambda b: -objective(*b), start, method="Nelder-Mead", options=options
    ).fun


def generate_skewed(count):
    rng = np.random.default_rng(5)
    x = rng.lognormal(0, 3, (count, 30))
    return x, 1.0 * (rng.random(x.shape) < special.expit(x - 1))


INTERCEPTS = np.linspace(-8, 4, 49)
SLOPES = np.outer([-1, 1], np.geomspace(1e-6, 50, 120)).ravel()


def test_firth_reaches_the_global_maximum_with_a_skewed_predictor():
    x, y = generate_skewed(16)
    fits = jd.fit(jd.Model(x[..., None], y, "binomial"), firth=True)
    assert fits.converged.all()
    for xs, ys, coef in zip(x, y, fits.coef, strict=True):
        expected = maximize_on_grid(
            lambda a, b, xs=xs, ys=ys: compute_penalized_loglik(xs, ys, a, b), INTERCEPTS, SLOPES
        )
        assert_allclose(compute_penalized_loglik(xs, ys, *coef), expected, atol=1e-7)


def test_firth_profile_maximizes_over_every_mode_of_the_other_coefficient():
    x, y = (part[0] for part in generate_skewed(1))
    fit = jd.fit(jd.Model(x[:, None], y, "binomial"), firth=True)
    best = compute_penalized_loglik(x, y, *fit.coef)

    def compute_statistic(intercept):
        profile = maximize_on_grid(lambda b: compute_penalized_loglik(x, y, intercept, b), SLOPES)
        return 2 * (best - profile)

    assert_allclose([compute_statistic(end) for end in fit.confint()[0]], 3.841459, rtol=1e-5)
    null = maximize_on_grid(lambda a: compute_penalized_loglik(x, y, a, 0.0), INTERCEPTS)
    assert_allclose(jd.drop1(fit)["statistic"], 2 * (best - null), rtol=1e-6)


@pytest.mark.slow
def test_firth_solves_the_adjusted_probit_score_with_a_skewed_predictor():
    x, y = generate_skewed(16)
    fits = jd.fit(jd.Model(x[..., None], y, jd.Binomial("probit")), firth=True)
    assert fits.converged.all()
    for xs, ys, coef in zip(x, y, fits.coef, strict=True):
        X = np.column_stack([np.ones(len(xs)), xs])
        eta = np.clip(X @ coef, -30, 30)
        up, down = (stats.norm.pdf(eta) / special.ndtr(sign * eta) for sign in (1, -1))
        leverages = np.square(np.linalg.qr(np.sqrt(up * down)[:, None] * X)[0]).sum(1)
        assert_allclose((ys * up - (1 - ys) * down - leverages * eta / 2) @ X, 0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("link", ["logit", "probit"])
def test_firth_derivatives_under_separation_match_differences(link, rng):
    X, direction = rng.normal(size=(2, 20, 2))

    def compute_results(step):
        model = jd.Model(X + step * direction, 1.0 * (X[:, 0] > 0), jd.Binomial(link))
        fit = jd.fit(model, firth=True)
        return jnp.concatenate([fit.coef, fit.se])

    expected = (compute_results(1e-5) - compute_results(-1e-5)) / 2e-5
    assert_allclose(jax.jacrev(compute_results)(0.0), expected, rtol=1e-5)


@pytest.mark.slow
def test_student_t_resists_clusters_of_high_leverage_in_twenty_columns(rng):
    X = rng.normal(size=(4, 200, 20))
    y = X.sum(-1) + 0.1 * rng.normal(size=(4, 200))
    outliers = X[:, ::4]
    outliers[0] += 4
    outliers[1] *= 8
    outliers[2, :, -1] += 8
    outliers[3] = 4 + 0.3 * outliers[3]
    y[:, ::4] = rng.normal(size=(4, 50)) * [[5], [1], [3], [0.3]]
    at_truth = stats.t.logpdf(y - X.sum(-1), 1, scale=0.13).sum(-1)
    assert (jd.fit(jd.Model(X, y, "student_t")).loglik > at_truth).all()


@pytest.mark.slow
def test_student_t_is_no_worse_than_a_start_that_no_subset_finds(rng):
    X = rng.normal(size=(200, 20))
    y = X.sum(1) + 1e-6 * rng.normal(size=200)
    y[:85] = 0.3 * rng.normal(size=85)
    fit = jd.fit(jd.Model(X, y, "student_t"), start=np.r_[0, np.ones(20)])
    assert fit.loglik > stats.t.logpdf(y - X.sum(1), 1, scale=3e-6).sum()


@pytest.mark.parametrize(
    ("count", "seed", "members"),
    [
        # The highest maximum has df = 1 and a scale that covers only half of the rows.
        (2174, 92, [53, 498, 2141]),
        # Two have maxima whose order changes between df = 1 and 1.003. The last has df near 2.
        pytest.param(30_000, 1000, [5401, 10053, 16604], marks=pytest.mark.slow),
        # The first has weights near 1e-6. In the others a collapsing scale outranks the maximum.
        pytest.param(30_000, 2000, [12385, 15511, 17145], marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_student_t_reaches_the_highest_maximum_with_few_rows(count, seed, members):
    case = CASES["student_t:identity"]
    problems = Problems(*(part[members] for part in generate_problems(case, count, seed)))
    for index, answer in enumerate(extract_answers(jd.fit(problems.build_model(case)))):
        assert check_answer(case, problems.get_member(index), answer) is Verdict.OPTIMAL


def compute_gumbel_log_prob(y, mu, variance):
    z = (y - mu) / jnp.sqrt(variance)
    return -z - jnp.exp(-z) - jnp.log(variance) / 2


def compute_exgaussian_log_prob(y, mu, sigma, tau):
    tail = jax.scipy.stats.norm.logcdf((y - mu) / sigma - sigma / tau)
    return (mu - y) / tau + (sigma / tau) ** 2 / 2 - jnp.log(tau) + tail


@pytest.mark.parametrize(
    ("log_prob", "names"),
    [(compute_gumbel_log_prob, ["variance"]), (compute_exgaussian_log_prob, ["sigma", "tau"])],
)
@pytest.mark.slow
def test_custom_family_converges_in_any_units(log_prob, names, rng):
    X = rng.normal(size=(120, 2))
    y = X @ [0.5, -0.3] + rng.gumbel(size=120)
    units = np.array([1, 1e-9, 1e-3, 1e3, 1e9])
    family = jd.family(log_prob, "identity", dict.fromkeys(names, jd.positive(1.0)))
    fits = jd.fit(jd.Model(X / units[:, None, None], y * units[:, None], family))
    assert fits.converged.all()
    for values in (
        fits.coef[:, 1] / units**2,
        fits.se[:, 1] / units**2,
        fits.deviance,
        fits.loglik + 120 * np.log(units),
        fits.null_loglik + 120 * np.log(units),
    ):
        assert_allclose(values, values[0], rtol=1e-6)
    exact = jd.Model(X / units[:, None, None], (1 + X.sum(1)) * units[:, None], family)
    if len(names) == 1:
        with pytest.warns(jd.FitWarning):
            assert (jd.fit(exact).status == jd.Status.SEPARATED).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["binomial:logit:firth", "poisson:log:firth"])
def test_firth_is_sound_on_hard_problems(name):
    assert set(run_case(CASES[name], 30, seed=0)) == {Verdict.OPTIMAL}


@pytest.mark.slow
def test_firth_reaches_a_maximum_that_is_no_neighbor_of_another():
    case = CASES["binomial:logit:firth"]
    problems = Problems(*(part[[413, 2062]] for part in generate_problems(case, 2174, 1709)))
    fits = jd.fit(problems.build_model(case), firth=True)
    for index, answer in enumerate(extract_answers(fits)):
        assert check_answer(case, problems.get_member(index), answer) is Verdict.OPTIMAL
