"""Failure belongs to each result of a study."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxdev as jd
from jaxdev import plot

GROUP = np.repeat([0.0, 1.0], 2)[:, None]


def run_study(generate, analyse, replicates=60, **options):
    with pytest.warns(jd.FitWarning, match="some have failed results") as caught:
        study = jd.study(generate, analyse, {}, replicates=replicates, **options)
    assert len(caught) == 1
    return study


def draw_normal(key):
    return jax.random.normal(key, (3,))


def halve_until_small(value):
    return lax.while_loop(lambda s: s[0] > 0.1, lambda s: (s[0] / 2, s[1] + 1), (value, 0))[1]


#: Functions of three square roots, with the indices of those whose NaN must fail the result.
NAN_CASES = {
    "comparison": (lambda r: r[0] < 1, [0]),
    "indexed": (lambda r: (r < 1)[1], [1]),
    "gathered": (lambda r: (r < 1)[jnp.array([2, 0])].sum(), [0, 2]),
    "arithmetic": (lambda r: 1.0 - 2 * (r[0] < 1).astype(float), [0]),
    "where": (lambda r: jnp.where(r[2] < 1, 1.0, 0.0), [2]),
    "jit": (lambda r: jax.jit(lambda a: a < 1)(r)[0], [0]),
    "unequal": (lambda r: (r[:2] != 0).sum(), [0, 1]),
    "truncated": (lambda r: r.astype(int)[1], [1]),
    "argmin": (lambda r: r.argmin(), [0, 1, 2]),
    "joined": (lambda r: (r[0] < 1) | (r[1] < 1), [0, 1]),
    "scattered": (lambda r: (r < 1).at[0].set(True)[:2].all(), [1]),
    "accumulated": (lambda r: jnp.cumsum(r < 1)[1], [0, 1]),
    "product": (lambda r: (jnp.outer(r < 1, jnp.ones(2)) @ jnp.ones(2))[1], [1]),
    "sorted": (lambda r: jnp.sort(1.0 * (r < 1))[0], [0, 1, 2]),
    "binned": (lambda r: jnp.searchsorted(jnp.array([0.5, 1.0]), r[0]), [0]),
    "drawn": (lambda r: jax.random.bernoulli(jax.random.key(0), r / 3)[2], [2]),
    "mapped": (lambda r: lax.map(lambda a: a < 1, r)[1], [1]),
    "carried": (lambda r: lax.fori_loop(0, 2, lambda k, n: n + (r[k] < 1), 0), [0, 1]),
    "branch": (lambda r: lax.cond(r[0] < 1, lambda: 1.0, lambda: 1.0 * (r[0] > 2)), [0]),
    "loop": (lambda r: halve_until_small(r[0]), [0]),
    "batched_loop": (lambda r: jax.vmap(halve_until_small)(r)[1], [1]),
    "tested": (lambda r: jnp.isnan(r).sum(), []),
    "replaced": (lambda r: jnp.nan_to_num(r)[0] < 1, []),
    "guarded_where": (lambda r: jnp.where(jnp.isnan(r), False, r < 1).sum(), []),
    "guarded_and": (lambda r: (jnp.isfinite(r) & (r < 1)).sum(), []),
    "guarded_or": (lambda r: (jnp.isnan(r) | (r < 1)).sum(), []),
    "guarded_product": (lambda r: (~jnp.isnan(r) * 1.0 * (r < 1)).sum(), []),
    "infinite": (lambda r: jnp.where(jnp.isinf(r) | jnp.isnan(r), 0.0, r).sum(), []),
    "nan_aware": (lambda r: jnp.nanmedian(jnp.append(r, 1.0)) + jnp.fmax(r[0], 0.0), []),
}


def test_nan_fails_exactly_the_results_that_depend_on_it():
    def analyse(data):
        roots = {f"root{index}": jnp.sqrt(data[index]) for index in range(3)}
        return roots | {name: case(jnp.sqrt(data)) for name, (case, _) in NAN_CASES.items()}

    study = run_study(draw_normal, analyse)
    roots = np.concatenate([study[f"root{index}"] for index in range(3)]).T
    for name, (case, indices) in NAN_CASES.items():
        assert_array_equal(study.failures[name][0], np.isnan(roots[:, indices]).any(1), name)
        if "loop" in name or name in ("mapped", "carried", "branch"):
            assert_array_equal(study[name][0], jax.vmap(case)(roots), name)


def test_each_measure_counts_its_own_failures():
    def analyse(data):
        low, high = -jnp.sqrt(data[0]), jnp.sqrt(data[1])
        return {"low": low, "high": high, "pvalue": jnp.exp(low), "z": data[2], "z_failed": False}

    with pytest.warns(jd.FitWarning, match=r"Of 60 replicates.* 'low' in \d+, 'high' in \d+"):
        study = jd.study(
            lambda key, n: draw_normal(key), lambda data, n: analyse(data), {"n": 3}, replicates=60
        )
    low, high, pvalue, z = (study[name][0] for name in study.names[:4])
    is_complete = ~np.isnan(low + high)
    for table, name, values in [
        (study.bias("z", 0), "bias", z),
        (study.bias("z", "high"), "bias", (z - high)[~np.isnan(high)]),
        (study.coverage("low", "high", 0.5), "coverage", high[is_complete] >= 0.5),
        (study.rejection_rate(alpha=0.5), "rejection_rate", pvalue[~np.isnan(low)] <= 0.5),
    ]:
        assert_allclose(table[name], values.mean())
        assert table["failed"][0] == 60 - len(values)
    assert_allclose(study.rmse("low", 0)["rmse"], np.nanmean(low**2) ** 0.5)
    summary, table = study.summary().iloc[0], study.table()
    assert_allclose(summary[["low", "z", "z_failed"]], [np.nanmean(low), z.mean(), 0])
    counts = summary[["failed", "low_failed", "z_failed_"]].tolist()
    assert counts == [(~is_complete).sum(), np.isnan(low).sum(), 0]
    assert_array_equal(table["high_failed"], np.isnan(high))
    assert_array_equal(table["failed"], ~is_complete)
    for measure, expected in [("z", []), ("low", [f"{np.isnan(low).sum()} failed replicates"])]:
        ax = Figure().add_subplot()
        plot.study(study, measure, ax=ax)
        remark = ax.get_title("right")
        assert [remark.removesuffix(" are left out")] == (expected or [""])


def test_explicit_failure_drops_every_result():
    study = run_study(draw_normal, lambda d: {"a": d[0], "b": d[1] > 0, "failed": d[0] > 0})
    for name in study.names:
        assert_array_equal(study.failures[name], study["a"] > 0)


def draw_counts(key):
    """Two data sets of two groups, in which a group of zeros separates a Poisson fit."""
    return 1.0 * jax.random.bernoulli(key, 0.5, (2, 4))


def fit_counts(y, **options):
    return jd.fit(jd.Model(GROUP, y, "poisson"), **options)


def describe_groups(counts):
    sums = counts.reshape(4, 2).sum(1)
    return {f"sum{index}": sums[index] for index in range(4)}


def get_empty_groups(study):
    return [study[f"sum{index}"] == 0 for index in range(4)]


@pytest.mark.slow
def test_separation_fails_only_the_results_of_diverging_coefficients():
    def analyse(counts):
        fit = fit_counts(counts[0])
        return describe_groups(counts) | {
            "slope": fit.coef[1],
            "intercept": fit.coef[0],
            "intercept_pvalue": fit.pvalues[0],
            "is_significant": (fit.pvalues < 0.05)[1],
            "deviance": fit.deviance,
            "converged": fit.converged,
            "fallback": jnp.where(fit.converged, fit.coef, 0.0)[1],
            "branch": lax.cond(fit.converged, lambda: fit.coef[1], lambda: 0.0),
            "guarded": fit.converged & (fit.coef[1] > 0),
        }

    study = run_study(draw_counts, analyse)
    is_first_empty, is_second_empty, *_ = get_empty_groups(study)
    for name in ("slope", "is_significant"):
        assert_array_equal(study.failures[name], is_first_empty | is_second_empty)
    for name in ("intercept", "intercept_pvalue"):
        assert_array_equal(study.failures[name], is_first_empty)
    for name in ("deviance", "converged", "fallback", "branch", "guarded"):
        assert not study.failures[name].any(), name
    expected = np.log(study["sum0"][~is_first_empty] / 2).mean()
    assert_allclose(study.summary()["intercept"], expected, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fit_slopes",
    [
        lambda counts: fit_counts(counts).coef[:, 1],
        lambda counts: fit_counts(counts).predict(np.ones((1, 1)), kind="link")[:, 0],
        lambda counts: jax.vmap(fit_counts)(counts).coef[:, 1],
        lambda counts: jax.jit(lambda y: lax.map(fit_counts, y))(counts).coef[:, 1],
        lambda counts: jax.vmap(jax.grad(lambda y: fit_counts(y).coef[1]))(counts)[:, 0],
    ],
)
def test_members_of_a_batch_or_loop_fail_separately(fit_slopes):
    def analyse(counts):
        slopes = fit_slopes(counts)
        return describe_groups(counts) | {"first": slopes[0], "total": slopes.sum()}

    study = run_study(draw_counts, analyse)
    is_empty = get_empty_groups(study)
    assert_array_equal(study.failures["first"], np.any(is_empty[:2], 0))
    assert_array_equal(study.failures["total"], np.any(is_empty, 0))


@pytest.mark.slow
def test_firth_and_likelihood_ratio_keep_the_separated_replicates():
    def generate(key):
        return jax.random.bernoulli(key, np.repeat([0.3, 0.7], 4))

    def analyse(y):
        model = jd.Model(np.repeat([0.0, 1.0], 4)[:, None], y, "binomial")
        fit, firth = jd.fit(model), jd.fit(model, firth=True)
        return {
            "ml": fit.coef[1],
            "firth": firth.coef[1],
            "fallback": jnp.where(fit.converged, fit.coef, firth.coef)[1],
            "pvalue": jd.lr_test(fit.null, fit).pvalue,
            "first": y[:4].sum(),
            "second": y[4:].sum(),
        }

    study = run_study(generate, analyse, replicates=200)
    successes = np.concatenate([study["first"], study["second"]])
    # In a saturated model Firth's estimate adds a half to each count.
    firth = np.diff(np.log((successes + 0.5) / (4.5 - successes)), axis=0)
    assert_allclose(study.bias("firth", 0)["bias"], firth.mean(), rtol=1e-6)
    assert_array_equal(study.failures["ml"][0], (successes % 4 == 0).any(0))
    assert not any(study.failures[name].any() for name in ("firth", "fallback", "pvalue"))


@pytest.mark.slow
def test_selections_and_paths_fail_by_their_status():
    def generate(key):
        data = jax.random.normal(key, (12, 3))
        # A negative weight makes the data invalid.
        return data, jnp.where(data[0, 0] > 1, -1.0, jnp.ones(12))

    def analyse(sample):
        data, weights = sample
        model = jd.Model(data[:, :2], data[:, 2], weights=weights)
        selection, path = jd.stepwise(model), jd.lasso_path(model, lambdas=[0.1])
        return {
            "is_invalid": weights[0] < 0,
            "selected": selection.selected[0],
            "coef": selection.fit.coef[1],
            "positive": selection.selected[0] & (selection.fit.coef[1] > 0),
            "df": path.df[0],
            "nonzero": (path.coef != 0).sum(),
        }

    study = run_study(generate, analyse)
    assert study["is_invalid"].any()
    for name in ("selected", "positive", "df", "nonzero"):
        assert_array_equal(study.failures[name], study["is_invalid"], name)
    assert_array_equal(study.failures["coef"], ~study["selected"])


@pytest.mark.slow
def test_missing_rows_and_explicit_flags_fail_nothing():
    def analyse(counts):
        fit = fit_counts((1 + counts[0]).at[0].set(jnp.nan))
        return {"slope": fit.coef[1], "pvalue": fit.pvalues[1], "aic": fit.aic}

    def keep_separated(counts):
        return {"slope": fit_counts(counts[0]).coef[1], "failed": False}

    for function in (analyse, keep_separated):
        assert not jd.study(draw_counts, function, {}, replicates=60).failed.any()


def test_ranks_of_values_with_a_nan_fail():
    def generate(key, n):
        return jax.random.normal(key, (n,))

    def analyse(data, n):
        values = data.at[1].set(jnp.where(data[0] > 0, jnp.nan, data[1]))
        return {
            "first": data[0],
            "argsort": jnp.argsort(values)[0],
            "top_k": jax.lax.top_k(values, 2)[1][1],
            "handled": jnp.argsort(jnp.nan_to_num(values))[0],
            "median": jnp.nanmedian(values),
        }

    with pytest.warns(jd.FitWarning):
        study = jd.study(generate, analyse, {"n": [4]}, replicates=30)
    for name in ("argsort", "top_k"):
        assert_array_equal(study.failures[name], study["first"] > 0)
    assert not (study.failures["handled"] | study.failures["median"]).any()


def test_matrix_operations_do_not_spread_failures_across_a_batch():
    def generate(key, n):
        return jax.random.normal(key, (n,))

    def analyse(data, n):
        counts = jnp.sqrt(data.at[0].set(1.0)) < 1
        matrices = (1.0 + counts)[:, None, None] * jnp.eye(2)
        values = jnp.linalg.eigh(matrices)[0] + jnp.linalg.cholesky(matrices)[:, 0]
        return {"second": data[1], "intact": values[0, 0], "affected": values[1, 0]}

    with pytest.warns(jd.FitWarning):
        study = jd.study(generate, analyse, {"n": [4]}, replicates=30)
    assert_array_equal(study.failures["affected"], study["second"] < 0)
    assert not study.failures["intact"].any()
