"""A study uses the current values of all that it reads, and its checkpoint detects a change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdev as jd
from jaxdev.execution import replicates
from jaxdev.execution.replicates import ReplicateRunner

FLOAT = jax.ShapeDtypeStruct((), float)


def draw_uniform(key):
    return jax.random.uniform(key)


def run_study(function, replicates=5, **options):
    def analyse(value):
        return {"draw": value, "result": function(value)}

    return jd.study(draw_uniform, analyse, {}, replicates=replicates, **options)


def test_helpers_that_jax_caches_read_current_values():
    def scale(value):
        return (factors * value).sum()

    def step(_, value):
        return scale(value)

    rule = jax.custom_jvp(lambda value: value)
    rule.defjvp(lambda primals, tangents: (primals[0], scale(tangents[0])))
    jitted, gradient = jax.jit(scale), jax.jit(jax.grad(rule))
    for factors in (np.array([1.0, 2.0]), np.array([1.0, 4.0])):
        for function in (
            jitted,
            lambda value: jax.lax.fori_loop(0, 1, step, value),
            lambda value: gradient(value) * value,
        ):
            study = run_study(function)
            assert_allclose(study["result"], factors.sum() * study["draw"])


def test_random_bits_follow_the_configuration(tmp_path):
    def draw_again(value):
        return jax.random.uniform(jax.random.key((1000 * value).astype(int)), (3,))[2]

    results = []
    for context in (
        jax.threefry_partitionable(True),
        jax.threefry_partitionable(False),
        jax.default_prng_impl("rbg"),
    ):
        with context:
            study = run_study(draw_again, checkpoint=None if results else tmp_path)
            if results:
                with pytest.raises(ValueError, match="different study"):
                    run_study(draw_again, checkpoint=tmp_path)
            if len(results) < 2:
                assert study["result"][0, 4] == draw_again(jnp.asarray(study["draw"][0, 4]))
        assert study.data(4) == study["draw"][0, 4]
        results.append(study["result"][0, 4])
    assert len(set(results)) == 3


@pytest.mark.parametrize("kind", ["number", "array", "jit", "closure", "callback"])
def test_checkpoint_detects_a_file_that_changes_one_late_replicate(tmp_path, monkeypatch, kind):
    def read_limit():
        return float((tmp_path / "limit.txt").read_text())

    def clip_in_closure(value):
        limit = read_limit()
        return jax.pure_callback(lambda a: np.minimum(a, limit), FLOAT, value)

    clip = {
        "number": lambda value: jnp.minimum(value, read_limit()),
        "array": lambda value: jnp.minimum(value, np.array([2.0, read_limit()])).min(),
        "jit": jax.jit(lambda value: jnp.minimum(value, np.array([2.0, read_limit()])).min()),
        "closure": clip_in_closure,
        "callback": lambda v: jax.pure_callback(lambda a: np.minimum(a, read_limit()), FLOAT, v),
    }[kind]
    # The sample that is always checked then ends before the largest draw.
    monkeypatch.setattr(replicates, "get_chunk_size", lambda *_: 1)
    options = {"replicates": 200, "checkpoint": tmp_path / "study"}
    (tmp_path / "limit.txt").write_text("2")
    draws = run_study(clip, **options)["draw"][0]
    assert draws.argmax() >= 8
    (path,) = options["checkpoint"].iterdir()
    stored = path.read_bytes()

    (tmp_path / "limit.txt").write_text(str(np.sort(draws)[-2]))
    with pytest.raises(ValueError, match=f"different study: replicate {draws.argmax()} "):
        run_study(clip, **options | {"replicates": 300})
    assert [path.read_bytes() for path in options["checkpoint"].iterdir()] == [stored]

    (tmp_path / "limit.txt").write_text("2")
    spans, compute = [], ReplicateRunner.run
    monkeypatch.setattr(
        ReplicateRunner, "run", lambda self, span: spans.append(span) or compute(self, span)
    )
    assert_array_equal(run_study(clip, **options)["result"][0], draws)
    assert sum(map(len, spans)) <= 8


def test_data_are_not_regenerated_with_changed_variables():
    def generate(key):
        return shift + jax.random.uniform(key)

    shift = 1.0
    study = jd.study(generate, lambda value: {"value": value}, {}, replicates=2)
    assert study.data(1) == study["value"][0, 1]
    shift = 2.0
    with pytest.raises(ValueError, match="`generate` no longer computes"):
        study.data(1)
