"""Every main program, traced as for a GPU, lowers for CUDA with nothing that needs the host."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxdev as jd
from jaxdev import arrays
from jaxdev.execution import compilation, planning

GPU_CALL_PREFIXES = ("cu", "Sharding", "mhlo.", "stablehlo.")


@pytest.fixture(autouse=True)
def _accelerator(monkeypatch):
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(arrays, "HOST_PLATFORMS", ())


def export_for_cuda(function, *types):
    """The module's text, after checking it. `jax.export` itself rejects a host callback."""
    module = jax.export.export(jax.jit(function), platforms=["cuda"])(*types).mlir_module()
    targets = set(re.findall(r"custom_call @([\w.]+)", module))
    assert all(target.startswith(GPU_CALL_PREFIXES) for target in targets), targets
    # At any lower precision a GPU would round a float32 product's operands to TF32.
    for product in re.findall(r"dot_general.*xf32>.*", module):
        assert "precision = [HIGHEST, HIGHEST]" in product
    return module


def make_types(*shapes):
    return [jax.ShapeDtypeStruct(shape, float) for shape in shapes]


def test_a_host_callback_is_detected():
    with pytest.raises((NotImplementedError, ValueError), match=r"callback|lowering platform"):
        export_for_cuda(lambda x: jax.pure_callback(abs, x, x), *make_types((3,)))


def test_a_batch_has_fused_float32_and_float64_sums():
    """Under `jit` the program holds the fallback path too."""
    module = export_for_cuda(
        lambda X, y: jd.fit(jd.Model(X, y, "binomial")).coef, *make_types((64, 50, 2), (64, 50))
    )
    # Six entries of the Hessian, and three of the gradient.
    for dtype in ("f32", "f64"):
        assert re.search(rf":9 = stablehlo.reduce.*x{dtype}>", module)


ANALYSES = {
    "shared design": ((50, 10), lambda model: jd.fit(model).pvalues),
    "wide designs": ((64, 200, 70), lambda model: jd.fit(model).se),
    "LASSO": ((64, 50, 10), lambda model: jd.lasso_path(model).coef),
    "stepwise": ((64, 50, 4), lambda model: jd.stepwise(model).fit.coef),
    "bootstrap": ((64, 50, 2), lambda model: jd.bootstrap(jd.fit(model), draws=99).confint()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ANALYSES)
def test_a_traced_analysis_lowers_for_cuda(name):
    shape, analyze = ANALYSES[name]
    types = make_types(shape, (64, shape[-2]))
    export_for_cuda(lambda X, y: analyze(jd.Model(X, y, "poisson")), *types)


@pytest.fixture
def exported_names(monkeypatch):
    """Exports each program that jaxdev compiles, and collects the names of their functions."""
    keys, names, compile_program = set(), set(), compilation._compile

    def export_and_compile(key):
        if key not in keys:
            keys.add(key)
            names.add(key.function.__name__)
            export_for_cuda(
                lambda *leaves: jax.tree.leaves(key.function(*key.structure.unflatten(leaves))),
                *(jax.ShapeDtypeStruct(*each[:2]) for each in key.input_types),
            )
        return compile_program(key)

    monkeypatch.setattr(compilation, "_compile", export_and_compile)
    return names


@pytest.mark.slow
def test_a_tall_fit_lowers_for_cuda(rng, exported_names, monkeypatch):
    monkeypatch.setattr(planning, "_GPU_BLOCK_ELEMENTS", 2**14)
    X = rng.normal(size=(5_000, 30))
    assert jd.fit(jd.Model(X, rng.poisson(1, len(X)), "poisson")).converged
    assert "_sum_pass" in exported_names


@pytest.mark.slow
def test_best_subsets_lower_for_cuda(rng, exported_names):
    """Branch and bound runs in NumPy, so only an eager search has no host callback."""
    jd.best_subset(jd.Model(rng.normal(size=(4, 50, 4)), rng.normal(size=(4, 50))))
    assert exported_names


@pytest.mark.slow
def test_a_study_with_p_values_lowers_for_cuda(exported_names):
    def generate(key, slope):
        x, noise = jax.random.normal(key, (2, 20))
        return x[:, None], slope * x + noise

    def analyze(data, slope):
        fit = jd.fit(jd.Model(*data))
        return {"pvalue": fit.pvalues[1], "width": jnp.diff(fit.confint(method="wald")[1])[0]}

    jd.study(generate, analyze, {"slope": [0.0]}, replicates=10)
    assert exported_names
