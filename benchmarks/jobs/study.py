"""Studies: their speed against peers, compile time, serial fraction and memory."""

import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxdev as jd
from benchmarks import gpu_peers
from benchmarks.harness import (
    CORE_COUNT,
    IS_FIRST_CALL_RUN,
    format_duration,
    format_row,
    register_job,
    run_benchmark,
    time_call,
    time_r_code,
)
from benchmarks.jobs.gpu import register_gpu_job
from benchmarks.jobs.scaling import read_memory_bytes

EFFECTS = [0.0, 0.25, 0.5, 0.75]


def generate_logistic_data(key, effect):
    x_key, y_key = jax.random.split(key)
    X = jax.random.normal(x_key, (100, 3))
    return X, jax.random.bernoulli(y_key, jax.nn.sigmoid(X @ jnp.array([0.5, -0.5, effect])))


def run_last_column_test(data, effect):
    X, y = data
    reduced, full = (jd.fit(jd.Model(columns, y, "binomial")) for columns in (X[:, :2], X))
    return {"pvalue": jd.lr_test(reduced, full).pvalue}


def estimate_power(replicates, **options):
    arguments = generate_logistic_data, run_last_column_test, {"effect": EFFECTS}
    return jd.study(*arguments, replicates=replicates, **options).rejection_rate()["rejection_rate"]


@register_job
def power_study():
    """Each side draws its own data, so the powers agree to their Monte Carlo error."""
    replicates = 25_000
    code = f"""
        family <- binomial(); set.seed(1)
        deviance <- function(X, y) fastglmPure(X, y, family, method = 2)$deviance
        # timed
        sapply(effects, function(effect) mean(replicate({replicates}, {{
            X <- cbind(1, matrix(rnorm(300), 100))
            y <- as.numeric(runif(100) < plogis(X %*% c(0, 0.5, -0.5, effect)))
            pchisq(deviance(X[, 1:3], y) - deviance(X, y), 1, lower.tail = FALSE)
        }}) <= 0.05))
    """
    peers = {
        "fastglm": lambda: time_r_code(
            "fastglm", code, is_serial=True, repeat_count=1, effects=np.array(EFFECTS)
        )
    }
    title = "power study: 100,000 times generate, two logistic fits and a test, 100 x 3"
    timing = time_call(lambda: estimate_power(replicates))
    # Three standard errors of the difference between two rates near 0.5.
    yield run_benchmark(title, timing, peers, must=8, goal=50, tolerance=0.014)


def compute_plain_pvalue(key, effect):
    """One replicate of the power study, by plain Newton's method."""
    X, y = generate_logistic_data(key, effect)
    design, y = jnp.c_[jnp.ones(len(X)), X], y.astype(float)

    def compute_deviance(design):
        eta = design @ gpu_peers.fit_newton("binomial", design, y)
        return 2 * (jax.nn.softplus(eta) - y * eta).sum()

    statistic = compute_deviance(design[:, :-1]) - compute_deviance(design)
    return jax.scipy.special.erfc(jnp.sqrt(jnp.maximum(statistic, 0) / 2))


def benchmark_against_vmap(replicates):
    @jax.jit
    def compute_plain_power():
        keys = jax.random.split(jax.random.key(1), len(EFFECTS) * replicates)
        pvalues = jax.vmap(compute_plain_pvalue)(keys, jnp.repeat(jnp.array(EFFECTS), replicates))
        return (pvalues <= 0.05).reshape(len(EFFECTS), replicates).mean(1)

    title = f"power study: {len(EFFECTS) * replicates:,} replicates, 100 x 3"
    timing = time_call(lambda: estimate_power(replicates))
    peers = {"vmap": lambda: time_call(compute_plain_power)}
    # Four standard errors of the difference between two rates near 0.5.
    tolerance = 4 * (0.5 / replicates) ** 0.5
    return run_benchmark(title, timing, peers, must=1, goal=3, tolerance=tolerance)


@register_gpu_job
def gpu_power_study():
    yield benchmark_against_vmap(250_000)


@register_job
def nested_fits_study():
    """Compiling takes most of this study's time."""
    sizes, replicates = np.array([20, 100]), 10_000

    def generate(key, n):
        data = jax.random.normal(key, (n, 8))
        return data[:, :7], data[:, 0] + data[:, 7]

    def analyse(data, n):
        X, y = data
        fits = [jd.fit(jd.Model(X[:, :width], y)) for width in range(1, 8)]
        criteria = jnp.stack([fit.aic for fit in fits])
        return {"width": criteria.argmin() + 1, "prefers_largest": criteria[-1] < criteria[0]}

    def estimate_rates():
        study = jd.study(generate, analyse, {"n": sizes}, replicates=replicates)
        return study.summary()["prefers_largest"]

    timing = time_call(estimate_rates)
    # AIC prefers six null columns if their F statistic exceeds this value.
    expected = stats.f.sf(np.expm1(12 / sizes) * (sizes - 8) / 6, 6, sizes - 8)
    if not np.allclose(timing.answer, expected, rtol=0, atol=2 / replicates**0.5):
        raise AssertionError(f"The study finds the rates {timing.answer}, not {expected}.")
    title = "study: 20,000 times seven nested least-squares fits, at two sample sizes"
    yield run_benchmark(title, timing, {})


@register_job
def study_serial_fraction():
    """XLA computes on its own threads, so the CPU time of Python's bounds that under the GIL."""
    title = "power study: 1,000,000 replicates, time in Python's threads"
    if IS_FIRST_CALL_RUN or jax.default_backend() != "cpu":
        yield format_row(title)
        return

    def get_python_seconds():
        clocks = (time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate())
        return sum(map(time.clock_gettime, clocks))

    with ThreadPoolExecutor(CORE_COUNT) as pool:
        estimate_power(5_000, executor=pool)
        clocks = time.perf_counter, time.process_time, get_python_seconds
        starts = np.array([clock() for clock in clocks])
        estimate_power(250_000, executor=pool)
        seconds, total_seconds, python_seconds = np.array([clock() for clock in clocks]) - starts
    fraction = python_seconds / total_seconds
    remark = f"{fraction:.1%} of {total_seconds:.1f} CPU seconds" + " (over 3%)" * int(
        fraction > 0.03
    )
    yield format_row(title, "", format_duration(seconds), remark)


@register_job
def long_study():
    def generate(key, slope):
        x, noise = jax.random.normal(key, (2, 20))
        return x[:, None], slope * x + noise

    def analyze(data, slope):
        fit = jd.fit(jd.Model(*data))
        return {"estimate": fit.coef[1], "se": fit.se[1]}

    Path("/proc/self/clear_refs").write_text("5")
    initial_bytes, start_time = read_memory_bytes("VmRSS"), time.perf_counter()
    with tempfile.TemporaryDirectory() as work_directory:
        grid = {"slope": [0.0, 1.0]}
        study = jd.study(generate, analyze, grid, replicates=5_000_000, checkpoint=work_directory)
    seconds, bias = time.perf_counter() - start_time, study.bias("estimate", "slope")
    if not (abs(bias["bias"]) < 4 * bias["bias_mcse"]).all():
        raise AssertionError(f"Least squares is unbiased, but the study finds\n{bias}")
    result_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(study))
    extra_mebibytes = (read_memory_bytes("VmHWM") - initial_bytes - result_bytes) / 2**20
    title = "study with a checkpoint: 10,000,000 Gaussian fits, 20 x 1"
    yield format_row(
        title, format_duration(seconds), "", f"{extra_mebibytes:.0f} MiB beyond the results"
    )
