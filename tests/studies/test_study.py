"""Studies against theory and against loops, their keys, and their errors."""

import io
import math
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from example_study import FAILURE_WARNING, generate, run_example
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import special, stats
from tqdm import tqdm

import jaxdev as jd
from jaxdev.execution import replicates, workers
from jaxdev.execution.workarounds import inverse_erf

pytestmark = pytest.mark.filterwarnings(f"ignore:{FAILURE_WARNING}")


def test_measures_and_their_errors_match_theory():
    def analyse_interval(data, n, shift):
        mean, half_width = data.mean(), 1.959964 / n**0.5
        pvalue = jax.scipy.stats.norm.sf(mean * n**0.5)
        return {
            "biased": mean + 0.3,
            "lower": mean - half_width,
            "upper": mean + half_width,
            "pvalue": pvalue,
        }

    count = 20_000
    study = jd.study(generate, analyse_interval, {"n": 4, "shift": [0, 1.0]}, replicates=count)
    power = stats.norm.sf(stats.norm.isf(0.1) - np.array([0, 2]))
    for table, name, value, variance in [
        (study.summary(), "biased", np.array([0.3, 1.3]), 0.25),
        (study.bias("biased", "shift"), "bias", 0.3, 0.25),
        (study.bias("upper", truth=lambda n, shift: shift + 1), "bias", -0.02, 0.25),
        (study.rmse("biased", "shift"), "rmse", 0.34**0.5, (2 / 16 + 0.09) / (4 * 0.34)),
        (study.coverage("lower", "upper", "shift"), "coverage", 0.95, 0.95 * 0.05),
        (study.rejection_rate(alpha=0.1), "rejection_rate", power, power * (1 - power)),
    ]:
        error = np.sqrt(variance / count)
        assert (abs(table[name] - value) < 3.5 * error).all(), name
        assert_allclose(table[f"{name}_mcse"], error, rtol=0.05)
    assert_allclose(study.bias("upper", "lower")["bias"], 1.959964)
    with pytest.raises(ValueError, match="Did you mean 'biased'"):
        study.bias("based", 0)
    with pytest.raises(ValueError, match="does not hold p-values"):
        study.rejection_rate("lower")
    with pytest.raises(ValueError, match="lower end first"):
        study.coverage("upper", "lower", "shift")


def test_any_replicate_can_be_regenerated():
    study = run_example()
    table = study.table()
    names = ["z", "root", "positive", "reject"]
    flags = [f"{name}_failed" for name in names]
    assert list(table) == ["n", "shift", "replicate", *names, "failed", *flags]
    assert table["z"].nunique() == len(table) == 15_000
    for row in table.iloc[[0, 7777, -1]].itertuples():
        data = np.asarray(study.data(row.replicate, shift=row.shift, n=6.0))
        assert_allclose(row.z, data.sum() / 6**0.5, rtol=1e-12)
        assert row.positive == (data > 0).sum()
    with pytest.raises(ValueError, match=r"no cell \(n=6\)"):
        study.data(0, n=6)
    with pytest.raises(ValueError, match=r"exactly, as in \(n=6, shift=0.5\)"):
        study.data(0, n=6, shift=0.7 - 0.2)


def test_replicate_keys_match_recorded_values():
    key = run_example(replicates=8, key=3).key(7, n=6, shift=0.5)
    assert jax.random.key_data(key).tolist() == [90294864, 2166060616]


def test_results_depend_only_on_key_cell_and_index(monkeypatch):
    expected = run_example()["z"]
    assert_array_equal(
        run_example({"shift": [1, 7.0, 0], "n": 6}, replicates=3)["z"][::2], expected[::-2, :3]
    )
    assert_array_equal(run_example(key=jax.random.key(0))["z"], expected)
    assert not np.isin(run_example(key=1)["z"], expected).any()
    with ThreadPoolExecutor(3) as pool:
        assert_array_equal(run_example(executor=pool)["z"], expected)
    monkeypatch.setattr(replicates, "TARGET_BATCH_SECONDS", 0.0)
    assert_array_equal(run_example()["z"], expected)


def make_polars_table(rows):
    return pytest.importorskip("polars").DataFrame(rows)


@pytest.mark.parametrize("table", [list, pd.DataFrame, make_polars_table])
def test_a_table_lists_cells(table):
    study = run_example(table([{"n": 6, "shift": 1.0}, {"n": 6, "shift": 0.0}]))
    assert_frame_equal(study.summary(), run_example().summary().iloc[[2, 0]].reset_index(drop=True))


def test_cells_are_plain_python_and_share_compiled_code(compilations):
    def generate_draws(key, size, scale, kind, weights):
        data = jax.random.uniform(key, (int(size),))
        if isinstance(scale, float) and scale > 0:
            data = math.sqrt(scale) * data
        return data + jnp.array(weights).sum() + {"low": 0.0, "high": 10.0}[kind]

    def analyse_maximum(data, **cell):
        return {"top": data.max(), "rows": len(data)}

    grid = {"size": [2.0, 3], "scale": [0.0, 4.0], "kind": ["low"], "weights": [(1.0, 2.0)]}
    assert jd.study(generate_draws, analyse_maximum, grid, replicates=9)["rows"][:, 0].tolist() == [
        2,
        2,
        3,
        3,
    ]
    with compilations() as compiled:
        grid = {"size": [3], "scale": [9.0, 16.0], "kind": ["high"], "weights": [[5.0, 0.0]]}
        summary = jd.study(generate_draws, analyse_maximum, grid, replicates=3000).summary()
    assert not compiled
    assert_allclose(summary["top"], 15 + 0.75 * np.array([3, 4]), atol=0.05)


def test_a_changed_variable_changes_the_results():
    def analyse_scaled(data, **cell):
        return {"z": factor * data[0]}

    results = []
    for factor in (1.0, 2.0):  # noqa: B007
        results.append(jd.study(generate, analyse_scaled, {"n": 1, "shift": 0}, replicates=5)["z"])
    assert_array_equal(2 * results[0], results[1])


def test_failures_are_kept_and_counted():
    study = run_example()
    assert_array_equal(study.failed, study["z"] < -2)
    table, summary = study.table(), study.summary()
    assert summary["failed"].tolist() == (study["z"] < -2).sum(1).tolist()
    assert summary["failed"][0] > 50
    for name in ("z", "root"):
        expected = table.groupby("shift")[name].agg(["mean", "sem"])
        assert_allclose(summary[[name, f"{name}_mcse"]], expected)
    assert f"{study.failed.sum()} failed" in repr(study)


def test_a_comparison_with_nan_or_a_flag_fails_the_replicate():
    def analyse_with_flag(data, shift, **cell):
        return {"reject": ~(jnp.sqrt(data[0]) < 1), "failed": data[1] > 1}

    study = jd.study(generate, analyse_with_flag, {"n": 6, "shift": [0, -50]}, replicates=20)
    data = np.array([study.data(k, n=6, shift=0) for k in range(20)])
    assert_array_equal(study.failed[0], (data[:, 0] < 0) | (data[:, 1] > 1))
    assert study.summary()["failed"][1] == 20
    assert np.isnan(study.summary()["reject"][1])


def test_fits_match_statsmodels():
    x = np.linspace(-1, 1, 12)[:, None]

    def analyse_slope(y):
        fit = jd.fit(jd.Model(x, y, "poisson"))
        return {"slope": fit.coef[1], "pvalue": fit.pvalues[1], "failed": ~fit.converged}

    def generate_counts(key):
        return jnp.floor(jax.random.uniform(key, (12,)) * (6 + 3 * x[:, 0]))

    study = jd.study(generate_counts, analyse_slope, {}, replicates=700)
    assert not study.failed.any()
    for k in (0, 699):
        reference = sm.GLM(np.array(study.data(k)), sm.add_constant(x), sm.families.Poisson())
        reference = reference.fit(tol=1e-12)
        actual = study["slope"][0, k], study["pvalue"][0, k]
        assert_allclose(actual, (reference.params[1], reference.pvalues[1]), rtol=1e-6)


def test_batched_linear_algebra_matches_numpy():
    def analyse_spectrum(data):
        gram = data.mT @ data
        return {"top": jnp.linalg.eigvalsh(gram).max(), "sum": jnp.linalg.solve(gram, gram).sum()}

    study = jd.study(
        lambda key: jax.random.uniform(key, (2, 30, 20)), analyse_spectrum, {}, replicates=2100
    )
    largest = np.linalg.svd(np.array(study.data(2099)), compute_uv=False).max()
    assert_allclose(study["top"][0, -1], largest**2)
    assert_allclose(study["sum"], 40)


def test_callback_runs_once_per_replicate():
    calls = []

    def compute_trimmed_mean(data):
        calls.append(data)
        return stats.trim_mean(np.asarray(data), 0.2)

    def analyse_with_callback(data, **cell):
        return {
            "mean": jax.pure_callback(compute_trimmed_mean, jax.ShapeDtypeStruct((), float), data)
        }

    study = jd.study(generate, analyse_with_callback, {"n": 6, "shift": 0}, replicates=5)
    assert len(calls) == 5
    assert_allclose(study["mean"][0, 4], np.sort(study.data(4, n=6, shift=0))[1:-1].mean())


def test_random_bits_match_jax():
    def generate_draws(key):
        return {
            "wide": jax.random.bits(key, (3, 5), np.uint64)[2, 1] >> 1,
            "narrow": jax.random.bits(key, (7,), np.uint32)[5],
            "byte": jax.random.bits(key, (7,), np.uint8)[5],
            "split": jax.vmap(jax.random.bits)(jax.random.split(key))[1] >> 1,
            "empty": jax.random.normal(key, (0,)).sum(),
        }

    study = jd.study(generate_draws, lambda data: data, {}, replicates=3)
    assert {name: study[name][0, 2] for name in study.names} == study.data(2)


def test_inverse_erf_matches_scipy():
    x = np.r_[np.linspace(-1, 1, 2001), 1 - 2.0 ** -np.arange(1, 54), 1e-300, 2, np.nan]
    assert_allclose(jax.jit(inverse_erf)(x), special.erfinv(x), rtol=2e-15)


def test_progress_shows_the_remaining_time(monkeypatch):
    bars = []

    def create_bar(**options):
        bars.append(tqdm(**options, file=io.StringIO(), disable=False, mininterval=0))
        return bars[-1]

    monkeypatch.setattr("tqdm.tqdm", create_bar)
    monkeypatch.setattr(workers, "PROGRESS_DELAY_SECONDS", 0.0)
    run_example(progress=False)
    assert not bars
    run_example()
    assert re.search(r"k/15\.0k \[\d\d:\d\d<\d\d:\d\d", bars[0].fp.getvalue())


@pytest.mark.parametrize(
    ("analyse", "message"),
    [
        (lambda d: {"a": np.median(d)}, r"`analyse` cannot be traced.*\(n=6, shift=0.0\)"),
        (lambda d: {"a": 1 if d[0] > 0 else 0}, "jnp.where rather than `if`"),
        (lambda d: {"a": float(d[0])}, r"without float\(\)"),
        (lambda d: {"a": d[d > 0].sum()}, "zero weights rather than dropping rows"),
        (lambda d: {"a": stats.ttest_1samp(d, 0).pvalue}, "rather than NumPy, SciPy"),
        (lambda d: {"a": jd.glm("y ~ 1", {"y": d}).aic}, "rather than a formula"),
        (lambda d: d[0], "must return a dict of numbers.*returns one array"),
        (lambda d: None, "must return a dict of numbers"),
        (lambda d: {"a": d}, r"'a' has shape \(6,\)"),
        (lambda d: {"a": "yes"}, "'a' is of type str"),
        (lambda d: {"a": 1j * d[0]}, "'a' is of type complex"),
        (lambda d: {"n": d[0]}, "named 'n'. Rename"),
        (lambda d: {"a": d[0], "a_mcse": d[1]}, "named 'a_mcse'. Rename"),
        (lambda d: {"a": d[0] + np.random.default_rng().normal()}, "Draw with jax.random"),
    ],
)
def test_invalid_analyse_raises_an_actionable_error(analyse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jd.study(generate, lambda data, **_: analyse(data), {"n": 6, "shift": 0.0}, replicates=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"n": [6]}}, r"generate\(key, n=...\).*'shift'"),
        ({"grid": {"n": [], "shift": 0}}, "no values for 'n'"),
        ({"grid": {"n": [6, 6.0], "shift": 0}}, "in the grid twice"),
        ({"grid": {"n": 6, "shift": [jd.Poisson()]}}, "List a name"),
        ({"grid": [{"n": 6, "shift": 0}, {"n": 6}]}, "same names"),
        ({"grid": 6}, "dict of lists"),
        ({"replicates": 0}, "`replicates` must be"),
        ({"replicates": 2.5}, "`replicates` must be"),
        ({"replicates": 10**13}, "replicates=10,000,000,000,000 in each of 3 cells needs"),
        ({"grid": {"n": range(10**12), "shift": 0}}, "grid of 1,000,000,000,000 cells needs"),
        ({"grid": {"n": range(10**4), "shift": range(10**5)}}, "grid of 1,000,000,000 cells"),
        ({"key": "a"}, "`key` must be"),
        ({"checkpoint": True}, "path of a directory"),
        ({"executor": 4}, "`executor` must be"),
        ({"mesh": jax.devices}, "`mesh` must be"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_example(**options)


def test_results_must_have_the_same_names_in_every_cell():
    with pytest.raises(ValueError, match="same names in every cell"):
        jd.study(
            generate, lambda d, n, shift: {f"a{n}": 1}, {"n": [1, 2], "shift": 0}, replicates=1
        )


def test_memory_beyond_the_results_is_bounded():
    run_example(replicates=1)
    tracemalloc.start()
    study = run_example(replicates=300_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * sum(leaf.nbytes for leaf in jax.tree.leaves(study))
