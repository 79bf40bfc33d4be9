"""Every family through every verb: a result that SciPy confirms, or a refusal that says why.

To add a verb, write a function of a `Reference`, and register it with the cases that it refuses.
"""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from family_reference import CASES, ROW_COUNT, Reference
from numpy.testing import assert_allclose
from scipy import stats

import jaxdev as jd

#: Each verb's check, and by a pattern of the error message, the cases that it refuses.
VERBS = {}
CRITICAL_VALUE = stats.chi2.ppf(0.95, 1)
CENSORED = {name for name, case in CASES.items() if case.is_censored}
CUSTOM = {name for name in CASES if name.startswith("custom")}
CATEGORICAL, NONSMOOTH = {"multinomial", "ordinal"}, {"laplace", "quantile"}
WITHOUT_DEVIANCE = CENSORED | {name for name, case in CASES.items() if case.predicted}
WITHOUT_DEVIANCE |= {"zero_inflated", "hurdle", "hurdle_gamma", "beta_binomial"}
QUICK = {("multinomial", "drop1"), ("multinomial", "wald_test")}

get_reference = functools.cache(lambda name: Reference(CASES[name]))


def register_verb(**refusals):
    """Underscores in the keys of `refusals` stand for spaces."""

    def register(check):
        patterns = {key.replace("_", " "): names for key, names in refusals.items()}
        VERBS[check.__name__.removeprefix("check_")] = check, patterns
        return check

    return register


def assert_matches(reference, actual, expected, is_approximate=False):
    is_approximate |= reference.case.is_approximate
    assert_allclose(actual, expected, rtol=0.3 if is_approximate else 5e-4)


def compute_quadratic_form(vector, matrix):
    return vector @ np.linalg.solve(matrix, vector)


@register_verb()
def check_compare(reference):
    points = reference.point, reference.get_point(reference.small_fit)
    assert reference.compute_gain(points[0]) < 1e-5
    sizes = len(points[0]) - np.array([0, reference.case.main_count])
    table = jd.compare({"big": reference.fit, "small": reference.small_fit})
    assert_allclose(
        table["aic"], 2 * sizes - 2 * np.array(list(map(reference.compute_loglik, points)))
    )


@register_verb()
def check_lr_test(reference):
    test, indices = jd.lr_test(reference.small_fit, reference.fit), reference.get_indices("b")
    assert_allclose(
        test.statistic,
        reference.compute_ratio(indices),
        rtol=0.01 * reference.case.is_approximate + 1e-4,
    )
    assert_allclose(test.pvalue, stats.chi2.sf(test.statistic, len(indices)))


@register_verb()
def check_drop1(reference):
    table = jd.drop1(reference.fit)
    for term in table.index:
        indices = reference.get_indices(term.split("~")[-1])
        assert table.loc[term, "df"] == len(indices)
        if term != "a":
            assert_matches(
                reference, table.loc[term, "statistic"], reference.compute_ratio(indices)
            )
    assert len(table) == 2 + bool(reference.case.predicted)


@register_verb()
def check_anova(reference):
    indices = reference.get_indices("b") + reference.get_indices("z")
    actual = jd.anova(reference.fit)["statistic"].iloc[1:].sum()
    assert_matches(reference, actual, reference.compute_ratio(indices))


@register_verb()
def check_wald_test(reference):
    fit, indices = reference.fit, reference.get_indices("b")
    actual = jd.wald_test(fit, [f"{fit.names[k]} = 0" for k in indices]).statistic
    if fit.family.is_smooth:
        information = reference.compute_information(reference.point)
    else:
        # The expected information of a slope is that of the location times X'X.
        design = reference.data[["a", "b"]].to_numpy()
        variance = np.square(reference.compute_scores(reference.point)[:, 0]).mean()
        information = np.diag([1.0, *variance * (design**2).sum(0), 1.0])
    cov = np.linalg.inv(information)[np.ix_(indices, indices)]
    assert_matches(reference, actual, compute_quadratic_form(fit.coef[indices], cov))


@register_verb()
def check_score_test(reference):
    fit, point = reference.fit, reference.get_point(reference.small_fit)
    test, scores = jd.score_test(reference.small_fit, fit.model), reference.compute_scores(point)
    information = (
        reference.compute_information(point) if fit.family.is_smooth else scores.T @ scores
    )
    if fit.family.name == "inverse_gaussian":
        # Rao's test uses the expected information, which here is far from the observed one.
        distribution = reference.make_distribution(point)
        design = np.c_[np.ones(ROW_COUNT), reference.data[["a", "b"]]]
        information = design.T * (distribution.mean() ** 2 / distribution.var()) @ design
        scores = scores[:, :3]
    uses_expectation = fit.family.has_working_weights and not fit.model.data.columns
    expected = compute_quadratic_form(scores.sum(0), information)
    assert_matches(reference, test.statistic, expected, uses_expectation)
    assert test.df == reference.case.main_count


@register_verb()
def check_vuong_test(reference):
    fits = reference.small_fit, jd.fit(reference.make_model("b"))
    ratios = np.subtract(*(reference.compute_logliks(reference.get_point(fit)) for fit in fits))
    expected = np.sqrt(ROW_COUNT) * ratios.mean() / ratios.std(ddof=1)
    assert_allclose(jd.vuong_test(*fits).statistic, expected)
    with pytest.raises(ValueError, match="are nested"):
        jd.vuong_test(reference.small_fit, reference.fit)


@register_verb()
def check_confint(reference):
    for limit in reference.fit.confint()[-1]:
        ratio = reference.compute_ratio([len(reference.fit.names) - 1], limit)
        assert_matches(reference, ratio, CRITICAL_VALUE)


@register_verb()
def check_derived(reference):
    fit = reference.fit
    names = list(reference.constants)
    # The last parameter of all, on its own scale.
    result = jd.derived(fit, lambda coef, **aux: jnp.ravel(aux[names[-1]] if names else coef)[-1])
    if not fit.family.is_smooth:
        assert_allclose(result.se, result.estimate / np.sqrt(ROW_COUNT), rtol=1e-5)
        return
    se = np.sqrt(np.linalg.inv(reference.compute_information(reference.point))[-1, -1])
    value = result.estimate
    derivatives = {"thresholds": 1.0, "zero": value * (1 - value)}
    assert_matches(reference, result.se, se * (derivatives.get(names[-1], value) if names else 1))


@register_verb(not_smooth=NONSMOOTH)
def check_derived_profile(reference):
    index = len(reference.fit.names) - 1
    result = jd.derived(reference.fit, lambda coef: jnp.exp(coef[index]), method="profile")
    for limit in np.log(result.interval):
        assert_matches(reference, reference.compute_ratio([index], limit), CRITICAL_VALUE)


@register_verb(no_curvature=NONSMOOTH)
def check_robust(reference):
    fit, point, clusters = reference.fit, reference.point, np.arange(ROW_COUNT) // 4
    influences = np.linalg.solve(
        reference.compute_information(point), reference.compute_scores(point).T
    )
    influences = influences[: len(fit.names)]
    assert_matches(reference, fit.robust("HC0").se, np.linalg.norm(influences, axis=1))
    sums = influences.reshape(len(influences), -1, 4).sum(2)
    expected = np.linalg.norm(sums, axis=1) * np.sqrt(50 / 49)
    assert_matches(reference, fit.robust(cluster=clusters).se, expected)


@register_verb(no_hat_matrix=WITHOUT_DEVIANCE | CATEGORICAL)
def check_leverage(reference):
    assert_allclose(reference.fit.leverage().sum(), 3)


@register_verb(distribution_function=CUSTOM)
def check_quantile_residuals(reference):
    levels, censored = (
        stats.norm.cdf(reference.fit.residuals("quantile")),
        reference.data["censored"],
    )
    lower, upper = reference.compute_tails(reference.data["y"].to_numpy())
    lower, upper = np.where(censored < 0, 0, lower), np.where(censored > 0, 1, upper)
    # Pearson's dispersion differs from the maximum-likelihood one.
    tolerance = 0.02 if reference.fit.family.has_dispersion else 1e-7
    assert np.all((levels > lower - tolerance) & (levels < upper + tolerance))
    is_wide = upper - lower > 1e-4
    if is_wide.any():
        assert (
            stats.kstest((levels - lower)[is_wide] / (upper - lower)[is_wide], "uniform").pvalue
            > 1e-3
        )


@register_verb(no_sampler=CUSTOM)
def check_simulate(reference):
    lower, upper = reference.compute_tails(reference.fit.simulate(0, draws=20))
    levels = lower + np.random.default_rng(0).uniform(size=lower.shape) * (upper - lower)
    assert stats.kstest(levels.ravel(), "uniform").pvalue > 1e-3


@register_verb()
def check_pairs_bootstrap(reference):
    result = jd.bootstrap(reference.fit, kind="pairs", draws=20)
    refit = result.fits[3]
    frequency = refit.model.data.frequency
    assert (frequency.sum(), frequency.min()) == (ROW_COUNT, 0)
    assert reference.compute_gain(reference.get_point(refit), frequency=frequency) < 1e-5
    assert np.isfinite(result.confint(method="bca")).all()


@register_verb(no_sampler=CUSTOM, no_parametric_bootstrap=CENSORED)
def check_parametric_bootstrap(reference):
    refit = jd.bootstrap(reference.fit, kind="parametric", draws=20).fits[3]
    assert not np.array_equal(refit.model.data.y, reference.data["y"])
    assert reference.compute_gain(reference.get_point(refit), y=refit.model.data.y) < 1e-5


@register_verb()
def check_goodness_of_fit(reference):
    fit, data = reference.fit, reference.data.copy()
    test = jd.goodness_of_fit(fit, method="curvature", draws=20)
    etas = fit.predict(kind="link").reshape(ROW_COUNT, -1)[:, : reference.case.main_count]
    columns = [data["a"] ** 2, data["b"] ** 2, *etas.T**2, *etas.T**3]
    names = [f"c{k}" for k in range(len(columns))]
    data[names] = np.column_stack(columns)
    expected = jd.score_test(fit, reference.make_model(" + ".join(["a", "b", *names]), data))
    if test.name == "curvature score":
        assert_allclose([test.statistic, test.df], [expected.statistic, expected.df], rtol=1e-5)
    assert abs(test.pvalue - expected.pvalue) < 0.3


@pytest.mark.parametrize(
    ("name", "verb"),
    [
        pytest.param(name, verb, marks=[pytest.mark.slow] * ((name, verb) not in QUICK))
        for name in CASES
        for verb in VERBS
    ],
)
def test_a_verb_is_right_or_refuses(name, verb):
    check, refusals = VERBS[verb]
    if patterns := [pattern for pattern, names in refusals.items() if name in names]:
        with pytest.raises(ValueError, match=patterns[0]):
            check(get_reference(name))
    else:
        check(get_reference(name))
