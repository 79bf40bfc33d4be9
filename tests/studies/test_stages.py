"""A study compiles its fits as separate stages, and calls them rarely from Python."""

import collections
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from example_study import FAILURE_WARNING, run_example
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxdev as jd
from jaxdev import arrays
from jaxdev.engine import driver
from jaxdev.execution import disk_cache, replicates, stages
from jaxdev.execution.deferred import DeferredCall, defer_solvers
from jaxdev.families import FAMILIES

pytestmark = pytest.mark.filterwarnings(f"ignore:{FAILURE_WARNING}")


@pytest.fixture
def stage_calls(monkeypatch):
    """The stage of each call from Python, with the shapes of its inputs."""
    calls, call_compiled = [], replicates.call_compiled

    def record_call(function, batch, stage, shared, args, **options):
        calls.append((stage, tuple(array.shape for array in args[0])))
        return call_compiled(function, batch, stage, shared, args, **options)

    monkeypatch.setattr(replicates, "call_compiled", record_call)
    return calls


def count_fit_programs(stage_calls):
    fit_stages = (stage for stage, _ in set(stage_calls) if isinstance(stage.body, DeferredCall))
    return collections.Counter("fallback" if stage.is_fallback else "fast" for stage in fit_stages)


def generate_regression(key, aliased_fraction=0.0):
    data_key, flag_key = jax.random.split(key)
    data = jax.random.uniform(data_key, (12, 4))
    is_aliased = jax.random.uniform(flag_key) < aliased_fraction
    return data[:, :3].at[:, 2].set(jnp.where(is_aliased, data[:, 0], data[:, 2])), data[:, 3]


def solve_least_squares(X, y):
    """The coefficients, their standard errors and the deviance, by NumPy."""
    design, y = np.c_[np.ones(len(X)), X], np.asarray(y)
    coef, _, rank, _ = np.linalg.lstsq(design, y)
    deviance = np.square(y - design @ coef).sum()
    variances = np.diag(np.linalg.pinv(design.T @ design)) * deviance / (len(y) - rank)
    return coef, np.sqrt(variances), deviance


def analyse_nested_fits(data, **_):
    X, y = data
    fits = {width: jd.fit(jd.Model(X[:, :width], y)) for width in (1, 2, 3)}
    results = {"rank": fits[3].rank, "coef": fits[1].coef[1], "se": fits[2].se[2]}
    return results | {f"deviance{width}": fit.deviance for width, fit in fits.items()}


def run_nested_study(aliased_fraction, replicate_count=1500, **options):
    grid = {"aliased_fraction": aliased_fraction}
    return jd.study(
        generate_regression, analyse_nested_fits, grid, replicates=replicate_count, **options
    )


def test_nested_fits_share_one_fast_path_and_need_no_fallback(stage_calls):
    study = run_nested_study(0.0)
    assert count_fit_programs(stage_calls) == {"fast": 1}
    X, y = study.data(1499, aliased_fraction=0.0)
    expected = {width: solve_least_squares(X[:, :width], y) for width in (1, 2, 3)}
    assert_allclose(study["coef"][0, -1], expected[1][0][1])
    assert_allclose(study["se"][0, -1], expected[2][1][2])
    for width, (*_, deviance) in expected.items():
        assert_allclose(study[f"deviance{width}"][0, -1], deviance)


@pytest.mark.slow
def test_a_fallback_changes_no_bit_of_another_replicate(stage_calls, monkeypatch):
    study = run_nested_study(0.001, 3000)
    assert count_fit_programs(stage_calls) == {"fast": 1, "fallback": 1}
    is_aliased = study["rank"][0] == 3
    assert 0 < is_aliased.sum() < 6
    assert not study.failed.any()
    X, y = study.data(int(is_aliased.argmax()), aliased_fraction=0.001)
    assert_allclose(study["deviance3"][0, is_aliased.argmax()], solve_least_squares(X, y)[2])
    monkeypatch.setattr(replicates, "TARGET_BATCH_SECONDS", 0.0)
    with ThreadPoolExecutor(3) as pool:
        for count in (1, 700, 3000):
            other = run_nested_study(0.001, count, executor=pool)
            for name in study.names:
                assert_array_equal(other[name], study[name][:, :count])


def test_an_edited_analysis_neither_traces_nor_compiles_its_fits(monkeypatch):
    def analyse_difference(data):
        results = analyse_nested_fits(data)
        return {"difference": results["deviance1"] - results["deviance2"] + results["rank"]}

    run_nested_study(0.0, 1)
    monkeypatch.setattr(driver, "map_members", None)
    assert not jd.study(generate_regression, analyse_difference, {}, replicates=1).failed.any()


def test_a_checkpoint_depends_on_the_code_of_a_deferred_fit(monkeypatch):
    def trace_fit():
        jax.clear_caches()
        with defer_solvers():
            return str(jax.make_jaxpr(lambda y: jd.fit(jd.Model(np.eye(3), y)).coef)(np.ones(3)))

    original = trace_fit()
    assert trace_fit() == original
    monkeypatch.setattr(disk_cache, "_compute_source_digest", lambda: "another release")
    assert trace_fit() != original


def fit_family(name, y):
    X = np.eye(5)[:, :2]
    if name == "psychometric":
        return jd.psychometric(X[:, 0], y, np.full(5, 9), lapse=(0.0, 0.1))
    if name == "gaussian_scale":
        return jd.fit(jd.Model(X, y, designs={"scale": X}))
    family = {"multinomial": jd.Multinomial(3), "ordinal": jd.Ordinal(n_classes=3)}.get(name, name)
    return jd.fit(jd.Model(X, y, family, trials=9 if name == "beta_binomial" else None))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, "psychometric", "gaussian_scale"])
def test_declared_result_types_match_the_trace(name):
    def fit(y):
        return fit_family(name, y).estimate

    with defer_solvers():
        declared = jax.eval_shape(lambda y: fit(y), np.ones((2, 5)))  # noqa: PLW0108
    assert declared == jax.eval_shape(fit, np.ones((2, 5)))


@pytest.mark.slow
def test_fits_under_transformations_match_least_squares():
    def analyse(data):
        X, y = data

        def compute_deviance(y, **options):
            return jd.fit(jd.Model(X, y), **options).deviance

        doubled, key = jnp.stack([y, 2 * y]), jax.random.key((1000 * y[0]).astype(int))
        fit = jd.fit(jd.Model(X, y))
        noise = jax.random.uniform(jax.random.fold_in(key, fit.rank))
        return {
            "jit": jax.jit(compute_deviance)(y),
            "vmap": jax.vmap(compute_deviance)(doubled)[1] / 4,
            "tol": jax.vmap(lambda tol: compute_deviance(y, tol=tol))(jnp.array([1e-8, 1e-9]))[1],
            "scan": lax.map(compute_deviance, doubled)[1] / 4,
            "cond": lax.cond(y[0] < 2, compute_deviance, jnp.sum, y),
            "grad": jax.grad(lambda scale: compute_deviance(scale * y))(1.0) / 2,
            "chained": compute_deviance(y + noise * fit.coef[1] * X[:, 0]),
        }

    def generate(key):
        return generate_regression(key, 0.5)

    study = jd.study(generate, analyse, {}, replicates=8)
    expected = [solve_least_squares(*study.data(index))[2] for index in range(8)]
    assert not study.failed.any()
    for name in study.names:
        assert_allclose(study[name][0], expected, err_msg=name)


@pytest.mark.slow
def test_gpu_stages_lower_for_cuda_without_cpu_workarounds(monkeypatch):
    def export_stage(function, *args, **_):
        exported = jax.export.export(jax.jit(lambda: function(*args)), platforms=["cuda"])()
        texts.append(exported.mlir_module())
        (stage,) = (arg for arg in args if isinstance(arg, stages.Stage))
        if isinstance(stage.body, DeferredCall) and not stage.is_fallback:
            assert stage.body.unflatten(args[-1][0])[0].has_gpu_kernel
        return [jnp.ones(each.shape, each.dtype) for each in exported.out_avals]

    def analyse(data):
        fits = (jd.fit(jd.Model(data[:, :width], data[:, 3] > 0, "binomial")) for width in (2, 3))
        return {"pvalue": jd.lr_test(*fits).pvalue}

    texts = []
    monkeypatch.setattr(arrays, "HOST_PLATFORMS", ())
    monkeypatch.setattr(stages, "call_rewritten_for_cpu", None)
    monkeypatch.setattr(replicates, "_GPU_CHUNK_LIMITS", (2**25, 32))
    monkeypatch.setattr(replicates, "_MAX_BATCH_CHUNKS", 1)
    monkeypatch.setattr(replicates, "call_compiled", export_stage)
    jd.study(lambda key: jax.random.normal(key, (13, 4)), analyse, {}, replicates=1)
    # The stages are generation, both paths of both fits, and the test.
    assert len(texts) == 6
    assert not any("callback" in text or "lapack" in text for text in texts)


def test_effects_keep_a_study_in_one_stage(stage_calls):
    def analyse(data):
        jax.debug.callback(values.append, data)
        return {"value": data}

    values = []
    study = jd.study(jax.random.uniform, analyse, {}, replicates=3)
    jax.effects_barrier()
    assert_array_equal(np.sort(values), np.sort(study["value"][0]))
    assert len(set(stage_calls)) == 1


def test_calls_from_python_grow_to_the_capacity_of_a_batch(stage_calls, monkeypatch):
    monkeypatch.setattr(replicates, "TARGET_BATCH_SECONDS", 1e6)
    monkeypatch.setattr(replicates.workers, "get_core_count", lambda: 2)
    run_example({"n": 6, "shift": 0.0}, replicates=1_000_000)
    # Four short calls are timed first, and the last few are smaller so that both threads finish.
    assert len(stage_calls) <= 25


def test_every_worker_gets_a_part_of_the_last_replicates():
    runner = replicates.ReplicateRunner(*replicates.TracedFunction.trace(lambda k: [k], 0))
    splitter = replicates.TaskSplitter([runner], target_seconds=1.0)
    splitter.worker_count, chunk_size = 16, runner.chunk_size
    splitter.record_duration(0, range(8 * chunk_size), 1.0, max_size=10**9)
    spans = [span for _, span in splitter.split([(0, range(5, 400 * chunk_size))])]
    assert [span.start for span in spans[1:]] == [span.stop for span in spans[:-1]]
    assert (spans[0], spans[-1].stop) == (range(5, 8 * chunk_size), 400 * chunk_size)
    assert max(map(len, spans[-16:])) <= 2 * chunk_size
