"""Thread safety, interrupts and memory leaks."""

import gc
import signal
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose, assert_array_equal

import jaxdev as jd
from jaxdev.execution import compilation, eager, workers


def simulate_counts(rng, *batch_shape):
    X = rng.normal(size=(*batch_shape, 30, 2))
    return X, rng.poisson(np.exp(1 + X[..., 0] / 2)).astype(float)


def fit_formula(X, y, family="poisson"):
    return jd.glm("y ~ a + b", {"a": X[:, 0], "b": X[:, 1], "y": y}, family)


def fit_arrays(X, y, family="poisson"):
    return jd.fit(jd.Model(X, y, family))


@pytest.mark.slow
def test_concurrent_fits_equal_sequential_fits(rng):
    jobs = [
        (fit_arrays, simulate_counts(rng, 4321)),
        (fit_arrays, simulate_counts(rng)),
        (fit_formula, simulate_counts(rng)),
    ]
    jobs = [
        (fit_function, X, rng.permuted(y, axis=-1))
        for _ in range(8)
        for fit_function, (X, y) in jobs
    ]

    def run_job(job):
        fit = job[0](*job[1:])
        return fit.coef, fit.se, fit.fitted

    with ThreadPoolExecutor(6) as pool:
        concurrent = list(pool.map(run_job, jobs))
    for job, actual in zip(jobs, concurrent, strict=True):
        jax.tree.map(assert_array_equal, actual, run_job(job))


def test_concurrent_formulas_leave_the_warning_filters_unchanged():
    first_inside, second_inside, first_done = (threading.Event() for _ in range(3))

    def read_formula(arrived, awaited):
        def pause(x):
            arrived.set()
            # The wait times out if a lock serialises the threads.
            awaited.wait(0.2)
            return x

        data = {"x": [1.0, 2.0, 3.0], "y": [1.0, 3.0, 2.0]}
        jd.Model.from_formula("y ~ pause(x)", data, scope={"pause": pause})

    read_formula(threading.Event(), threading.Event())
    before = list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(read_formula, first_inside, second_inside)
        first_inside.wait()
        second = pool.submit(read_formula, second_inside, first_done)
        first.result()
        first_done.set()
        second.result()
    assert warnings.filters == before


@pytest.mark.parametrize("threads", [1, 2])
def test_an_interrupt_cancels_the_rest_of_a_batch(threads, rng, monkeypatch):
    X, Y = simulate_counts(rng, 4321)
    expected = fit_arrays(X, Y).coef
    started_calls, interrupted, call_original = [], threading.Event(), compilation.call_compiled

    def raise_interrupt(*_):
        interrupted.set()
        raise KeyboardInterrupt

    def record_call(*args, **options):
        started_calls.append(None)
        if len(started_calls) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if len(started_calls) >= 3:
            interrupted.wait(60)
        return call_original(*args, **options)

    large_model = jd.Model(X, np.broadcast_to(Y, (50, *Y.shape)), "poisson")
    previous_handler = signal.signal(signal.SIGINT, raise_interrupt)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(eager, "call_compiled", record_call)
            patch.setattr(workers, "get_core_count", lambda: threads)
            with pytest.raises(KeyboardInterrupt):
                jd.fit(large_model)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert len(started_calls) <= 3 + 2 * threads
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("jaxdev_")]
    assert_array_equal(fit_arrays(X, Y).coef, expected)


def create_custom_poisson():
    def log_prob(y, mu):
        return stats.poisson.logpmf(y, mu)

    return jd.family(log_prob, sample=lambda key, mu: jax.random.poisson(key, mu, ()))


def test_repeated_calls_neither_recompile_nor_leak(rng, compilations):
    def analyze():
        X, y = simulate_counts(rng)
        contrast = rng.normal(size=3)
        fit, custom_fit = fit_formula(X, y), fit_arrays(X, y, create_custom_poisson())
        assert_allclose(
            jd.derived(fit, lambda b: b @ contrast).estimate, custom_fit.coef @ contrast
        )
        return [weakref.ref(part) for part in (X, y, contrast, fit, custom_fit)]

    def count_objects_after(call_count):
        references = [ref for _ in range(call_count) for ref in analyze()]
        gc.collect()
        assert not any(ref() is not None for ref in references)
        del references
        return len(gc.get_objects())

    analyze()
    with compilations() as events:
        before, after = count_objects_after(10), count_objects_after(50)
    assert not events
    assert after - before < 50


def test_functions_with_different_constants_do_not_share_a_program(rng):
    fit = fit_arrays(*simulate_counts(rng))
    for table in rng.normal(size=(2, 3)):
        jitted = jax.jit(lambda b, table=table: jnp.dot(b, table))
        for function in (lambda b, jitted=jitted: jitted(b), lambda b, k=table[0]: k * b[0]):
            assert_allclose(jd.derived(fit, function).estimate, function(fit.coef))
