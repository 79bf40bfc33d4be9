"""Zero-inflated, hurdle, beta-binomial, ordinal and multinomial families, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxdev as jd
from jaxdev.design.assembly import assemble_rank_one
from jaxdev.design.block import BlockDesign, BlockSpec
from jaxdev.design.dense import DenseDesign, InPlaceDesign
from jaxdev.numerics import streams

pytestmark = pytest.mark.filterwarnings("ignore::jaxdev.FitWarning")
COUNTS = np.arange(300.0)
THRESHOLDS = np.array([-1.0, 0.2, 1.5])


def inflate(masses, zero):
    return (1 - zero) * masses + zero * (COUNTS == 0)


def truncate(masses, zero):
    return np.where(COUNTS == 0, zero, (1 - zero) * masses / masses[1:].sum())


def compute_negative_binomial_masses(mean, theta):
    return stats.nbinom.pmf(COUNTS, theta, theta / (theta + mean))


# The family, its predictor, its `aux`, and the probabilities of 0, 1, ...
DISTRIBUTIONS = {
    "zero-inflated Poisson": (
        jd.ZeroInflated("poisson"), np.log(3), {"zero": 0.3},
        inflate(stats.poisson.pmf(COUNTS, 3), 0.3),
    ),
    "zero-inflated binomial": (
        jd.ZeroInflated("binomial"), 0.0, {"zero": 0.3, "trials": 6.0},
        inflate(stats.binom.pmf(COUNTS, 6, 0.5), 0.3)[:7],
    ),
    "hurdle Poisson": (
        jd.Hurdle("poisson"), np.log(3), {"zero": 0.01},
        truncate(stats.poisson.pmf(COUNTS, 3), 0.01),
    ),
    "hurdle negative binomial": (
        jd.Hurdle("negative_binomial"), np.log(0.3), {"zero": 0.4, "theta": 0.5},
        truncate(compute_negative_binomial_masses(0.3, 0.5), 0.4),
    ),
    "beta-binomial": (
        jd.BetaBinomial(), special.logit(0.25), {"precision": 4.0, "trials": 9.0},
        stats.betabinom.pmf(COUNTS[:10], 9, 1, 3),
    ),
    "ordinal": (
        jd.Ordinal("cloglog", 4), 0.4, {"thresholds": THRESHOLDS},
        np.diff(stats.gumbel_l.cdf(THRESHOLDS - 0.4), prepend=0, append=1),
    ),
    "multinomial": (
        jd.Multinomial(4), THRESHOLDS[:, None], {}, special.softmax([0, *THRESHOLDS]),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distribution_matches_scipy(name):
    family, eta, aux, masses = DISTRIBUTIONS[name]
    trials, draw_count = aux.get("trials", 1.0), 20_000
    counts = COUNTS[: min(len(masses), 8)]

    @jax.jit
    def evaluate(y, keys):
        etas = eta + jnp.zeros(len(y))
        draws = family.sample(keys, eta + jnp.zeros(draw_count), 1.0, 1.0, aux)
        moments = family.mean(etas, aux)[0], family.variance(etas, aux)[0]
        return (
            family.log_prob(y, etas, aux),
            family.log_tails(y, etas, 1.0, 1.0, aux),
            moments,
            draws,
        )

    keys = streams.split(streams.make_root_key(0), np.arange(draw_count))
    log_prob, tails, moments, draws = evaluate(counts / trials, keys)
    expected, values = masses[: len(counts)], COUNTS[: len(masses)]
    np.testing.assert_allclose(np.exp(log_prob), expected, rtol=1e-10)
    np.testing.assert_allclose(np.exp(tails[0]), expected.cumsum(), rtol=1e-9)
    np.testing.assert_allclose(np.exp(tails[1]), 1 - expected.cumsum(), atol=1e-12)
    mean = masses @ values
    np.testing.assert_allclose(trials * np.array(moments), [mean, masses @ (values - mean) ** 2])
    frequencies = (np.asarray(draws)[:, None] == counts).mean(0)
    assert (abs(frequencies - expected) < 4 * np.sqrt(expected / draw_count) + 1e-4).all()


@pytest.mark.parametrize("precision", [1e-3, 1e6, 1e14])
def test_beta_binomial_density_is_accurate_at_extreme_precision(precision):
    k, n, p = 3, 10, 0.2
    rising = [
        np.log(precision * a + np.arange(m)).sum() for a, m in ((p, k), (1 - p, n - k), (1, n))
    ]
    expected = np.log(special.comb(n, k)) + rising[0] + rising[1] - rising[2]
    aux = {"precision": precision, "trials": float(n)}
    actual = jax.jit(jd.BetaBinomial().log_prob)(k / n, special.logit(p), aux)
    assert actual == pytest.approx(expected, abs=1e-11)


def test_truncated_negative_binomial_is_accurate_at_a_tiny_mean():
    log_prob = jax.jit(jd.Hurdle("negative_binomial").log_prob)
    actual = log_prob(1.0, -30.0, {"theta": 1e5, "zero": 0.5})
    assert actual == pytest.approx(np.log(0.5), abs=1e-10)


def simulate_design(row_count=120, seed=0):
    rng = np.random.default_rng(seed)
    return rng, rng.normal(size=(row_count, 2))


def assert_same_fit(actual, expected):
    size = len(expected.coef)
    np.testing.assert_allclose(actual.coef[:size], expected.coef, atol=1e-6)
    np.testing.assert_allclose(actual.se[:size], expected.se, rtol=1e-5)
    assert actual.loglik == pytest.approx(expected.loglik, abs=1e-6)


@pytest.mark.slow
def test_counts_without_excess_zeros_give_the_poisson_fit():
    rng, X = simulate_design()
    y = rng.binomial(3, 0.6 * special.expit(X[:, 0] + 2))
    poisson = jd.fit(jd.Model(X, y, "poisson"))
    fit = jd.fit(jd.Model(X, y, jd.ZeroInflated("poisson")))
    assert fit.status == jd.Status.CONVERGED
    assert fit.aux["zero"] == 0
    assert_same_fit(fit, poisson)
    test = jd.lr_test(poisson, fit)
    assert (test.method, test.pvalue) == ("chi2 mixture", 1.0)


@pytest.mark.slow
def test_zero_predictor_diverges_if_there_are_no_zeros():
    rng, X = simulate_design()
    y = 1 + rng.poisson(np.exp(X[:, 0] / 2))
    fit = jd.fit(jd.Model(X, y, jd.ZeroInflated("poisson"), designs={"zero": X[:, 1:]}))
    assert fit.status == jd.Status.SEPARATED
    assert_same_fit(fit, jd.fit(jd.Model(X, y, "poisson")))


@pytest.mark.slow
def test_hurdle_with_no_zeros_or_only_zeros():
    rng, X = simulate_design()
    y = rng.gamma(3, np.exp(X[:, 0] / 2))
    fits = jd.fit(jd.Model(X, np.stack([y, 0 * y]), jd.Hurdle("gamma")))
    gamma = jd.fit(jd.Model(X, y, "gamma"))
    assert fits.status.tolist() == [jd.Status.CONVERGED, jd.Status.SEPARATED]
    assert fits.aux["zero"].tolist() == [0, 1]
    np.testing.assert_allclose(fits.loglik, [gamma.loglik, 0], atol=1e-7)
    np.testing.assert_allclose(fits.coef[0], gamma.coef, atol=1e-7)
    assert np.isnan(fits.se[1]).all()


@pytest.mark.slow
def test_beta_binomial_without_overdispersion_gives_the_binomial_fit():
    _, X = simulate_design()
    y = np.round(12 * special.expit(X[:, 0]))
    binomial = jd.fit(jd.Model(X, y, "binomial", trials=12))
    fit = jd.fit(jd.Model(X, y, "beta_binomial", trials=12))
    assert fit.status == jd.Status.CONVERGED
    assert_same_fit(fit, binomial)
    assert jd.lr_test(binomial, fit).method == "chi2 mixture"


def simulate_classes(class_count=4):
    rng, X = simulate_design()
    latent = X[:, 0] + rng.logistic(size=len(X))
    return X, np.digitize(latent, np.linspace(-1.5, 1.5, class_count - 1))


def test_ordinal_fit_matches_scipy_on_uncentred_columns():
    X, y = simulate_classes()

    def compute_expected_loss(point):
        limits = np.r_[-np.inf, point[2:], np.inf]
        lower, upper = (special.expit(limits[y + k] - X @ point[:2]) for k in (0, 1))
        return -np.log(upper - lower).sum()

    start, options = [0, 0, -1, 0, 1], {"ftol": 1e-14}
    # SciPy's line search also tries thresholds that cross.
    with np.errstate(all="ignore"):
        best = optimize.minimize(compute_expected_loss, start, method="SLSQP", options=options)
    fit = jd.fit(jd.Model(X + 1e5, y, "ordinal"))
    np.testing.assert_allclose(fit.coef, best.x[:2], atol=1e-5)
    np.testing.assert_allclose(fit.aux["thresholds"] - 1e5 * fit.coef.sum(), best.x[2:], atol=1e-5)
    assert fit.loglik == pytest.approx(-best.fun, abs=1e-8)


@pytest.mark.slow
def test_empty_ordinal_classes_leave_the_other_estimates_unchanged():
    X, y = simulate_classes(3)
    expected = jd.fit(jd.Model(X, y, "ordinal"))
    codes = np.array([[0, 1, 3], [1, 2, 3], [0, 1, 2]])[:, y]
    fits = jd.fit(jd.Model(X, codes, jd.Ordinal(n_classes=4)))
    assert fits.status.tolist() == [jd.Status.CONVERGED] + [jd.Status.SEPARATED] * 2
    for index in range(3):
        assert_same_fit(fits[index], expected)
    np.testing.assert_allclose(fits[0].aux["thresholds"], expected.aux["thresholds"][[0, 1, 1]])


@pytest.mark.slow
def test_constant_column_is_aliased_with_the_thresholds():
    X, y = simulate_classes()
    fit = jd.fit(jd.Model(np.column_stack([np.full(len(X), 0.1), X]), y, "ordinal"))
    assert fit.status == jd.Status.CONVERGED
    np.testing.assert_allclose(fit.coef, [np.nan, *jd.fit(jd.Model(X, y, "ordinal")).coef])


@pytest.mark.slow
def test_multinomial_with_many_classes_fits_a_table_exactly():
    rng, class_count = np.random.default_rng(0), 30
    table = rng.integers(1, 20, (2, class_count))
    x, y = np.indices(table.shape).reshape(2, -1)
    fit = jd.fit(jd.Model(x[:, None], y, "multinomial", frequency=table.ravel()))
    log_odds, variances = np.log(table[:, 1:] / table[:, :1]), 1 / table[:, 1:] + 1 / table[:, :1]
    np.testing.assert_allclose(fit.coef[1::2], log_odds[1] - log_odds[0], atol=1e-7)
    np.testing.assert_allclose(fit.se[1::2] ** 2, variances.sum(0), rtol=1e-6)


def test_repeated_design_has_the_derivatives_of_separate_blocks():
    rng, X = simulate_design(20)
    specs, shift = [BlockSpec(0, 2, True)] * 3, np.array([0, 1, 2, 0, 0, 0, 0, 1, 2.0])
    terms = *rng.random((3, 3, len(X))), rng.random(len(X))

    def evaluate(design_type):
        design = BlockDesign.from_array(X, specs, design_type).mask_rows(np.ones(len(X), bool))
        design = design.transform(shift, None)
        return design.matvec(jnp.arange(9.0)), *assemble_rank_one(design, *terms)

    results = jax.jit(lambda: (evaluate(InPlaceDesign), evaluate(DenseDesign)))()
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.slow
def test_overdispersed_psychometric_fit_matches_scipy():
    rng, x = np.random.default_rng(1), np.repeat(np.linspace(-3, 3, 8), 4)
    p = 0.5 + 0.46 * special.expit(2 * x)
    k = rng.binomial(40, rng.beta(15 * p, 15 * (1 - p)))
    fit = jd.psychometric(x, k, 40, guess=0.5, lapse=jd.bounded(0.02, 0, 0.1), overdispersed=True)

    def compute_expected_loss(point):
        p = 0.5 + (0.5 - point[2]) * special.expit(point[0] + point[1] * x)
        return -stats.betabinom.logpmf(k, 40, point[3] * p, point[3] * (1 - p)).sum()

    bounds = [(None, None), (None, None), (0, 0.1), (1, None)]
    best = optimize.minimize(compute_expected_loss, [0, 2, 0.04, 15], bounds=bounds, tol=1e-14)
    assert fit.loglik == pytest.approx(-best.fun, abs=1e-6)
    assert fit.threshold() == pytest.approx(-best.x[0] / best.x[1], abs=1e-3)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: jd.ZeroInflated("gamma"), "use jd.Hurdle"),
        (lambda: jd.Hurdle("gaussian"), "positive responses"),
        (lambda: jd.Hurdle(jd.ZeroInflated("poisson")), "cannot wrap"),
        (lambda: jd.Ordinal("log"), "must be one of"),
        (lambda: jd.Model([[0.0], [1.0]], [0, 1], "beta_binomial"), "needs `trials`"),
        (lambda: jd.Model([[0.0], [1.0]], [0, 1.5], jd.Hurdle("poisson")), "whole count"),
    ],
)
def test_invalid_arguments_are_rejected(create, message):
    with pytest.raises(ValueError, match=message):
        create()
