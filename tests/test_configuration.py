"""JAX's scoped and global settings, and forked workers."""

import contextlib
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdev as jd
from jaxdev.arrays import call_on_host
from jaxdev.execution import call_compiled, workers

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 2))
Y = 1.0 * RNG.poisson(np.exp(1 + X[:, 0] / 2))
NONSTANDARD_SETTINGS = {
    "numpy_rank_promotion": "raise",
    "numpy_dtype_promotion": "strict",
    "disable_jit": True,
    "default_matmul_precision": "BF16_BF16_F32",
}


@contextlib.contextmanager
def set_globally(**options):
    previous = {name: getattr(jax.config, f"jax_{name}") for name in options}
    try:
        for name, value in options.items():
            jax.config.update(f"jax_{name}", value)
        yield
    finally:
        for name, value in previous.items():
            jax.config.update(f"jax_{name}", value)


@contextlib.contextmanager
def set_locally(**options):
    with contextlib.ExitStack() as stack:
        for name, value in options.items():
            stack.enter_context(getattr(jax, name)(value))
        yield


def compute_normal_loglik(mean, y):
    return -((y - mean) ** 2) / 2


def sum_outer_product(x):
    return (x[:, None] * jnp.arange(3)) @ jnp.ones(3)


@pytest.mark.parametrize("configure", [set_globally, set_locally])
def test_worker_threads_compile_in_float64(configure, monkeypatch):
    monkeypatch.setattr(workers, "get_core_count", lambda: 2)
    tasks = [np.full(2, 1 + 1e-12), np.full(3, 1 + 2e-12)]
    with set_globally(enable_x64=False), jax.enable_x64(True), configure(**NONSTANDARD_SETTINGS):
        results = list(
            workers.map_parallel(lambda x: call_compiled(sum_outer_product, x), tasks, "cpu")
        )
    assert_allclose(np.concatenate(results), 3 * np.concatenate(tasks), rtol=1e-15)


def test_compiled_code_is_keyed_on_the_random_configuration():
    def draw(seed):
        return jax.random.uniform(jax.random.key(seed), (3,))

    for options in ({}, {"threefry_partitionable": False}, {"default_prng_impl": "rbg"}):
        with set_locally(**options):
            assert_allclose(call_compiled(draw, 1), draw(1))


def test_host_callbacks_stay_float64_in_a_scoped_mode():
    statistics = np.array([0.3, 1 + 1e-9, 30.0])
    with set_globally(enable_x64=False), jax.enable_x64(True):
        result_type = jax.ShapeDtypeStruct(statistics.shape, float)
        actual = np.asarray(jax.jit(lambda z: call_on_host(np.sqrt, result_type, z))(statistics))
    assert_allclose(actual, np.sqrt(statistics), rtol=1e-14)


def test_results_are_float64_or_an_error_without_x64():
    fit = jd.mle(compute_normal_loglik, 0.0, Y)
    with jax.enable_x64(False):
        assert_allclose(fit.se, 30**-0.5, rtol=1e-14)
        for call in (fit.confint, lambda: jax.jit(lambda fit: fit.se)(fit)):
            with pytest.raises(ValueError, match="64-bit"):
                call()


def test_a_users_function_keeps_the_callers_settings():
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        jd.mle(lambda b, X: -((X - b) ** 2).sum(1), np.zeros(2), X)


def test_entry_points_can_be_pickled():
    assert pickle.loads(pickle.dumps((jd.fit, jd.Fit.predict))) == (jd.fit, jd.Fit.predict)


def analyze_fit(y):
    fit = jd.fit(jd.Model(X, y, "poisson"))
    return fit.coef[1] + fit.pvalues[2] + fit.bic + jd.mle(compute_normal_loglik, 0.0, y).aic


@pytest.mark.slow
def test_derivative_rules_use_the_standard_settings():
    def differentiate(function):
        return jax.vmap(jax.grad(jax.jit(function)))(np.stack([Y, Y[::-1]]))

    with set_locally(numpy_rank_promotion="raise", numpy_dtype_promotion="strict"):
        actual = differentiate(analyze_fit)
    step = 1e-5 * np.eye(30)[3]
    assert_allclose(actual[0, 3], (analyze_fit(Y + step) - analyze_fit(Y - step)) / 2e-5, rtol=1e-5)


FORK_SCRIPT = """
import multiprocessing, sys
import jax

def fit_mean(_):
    import jaxdev as jd
    try:
        return round(float(jd.mle(lambda b, y: -(y - b) ** 2, 0.0, [1.0, 3.0]).params), 6)
    except RuntimeError as error:
        return "spawn" in str(error)

def run_forked(function):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function, (-1,)).get(timeout=100)

import jaxdev
before = run_forked(fit_mean)
jax.numpy.zeros(1) + 1
print(before, run_forked(fit_mean), run_forked(abs))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_fork_is_refused_only_after_the_backend_has_started():
    command = [sys.executable, "-c", FORK_SCRIPT]
    output = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True)
    assert output.stdout.split() == ["2.0", "True", "1"]
