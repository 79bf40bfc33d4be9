"""Whole scripts, from starting Python to the last result: with an empty cache, and run again."""

import compileall
import functools
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import jaxdev
from benchmarks.harness import (
    IS_FIRST_CALL_RUN,
    MissingPeerError,
    Timing,
    register_job,
    run_benchmark,
)

ANALYSIS = """
import numpy as np, pandas as pd
rng = np.random.default_rng(0)
data = pd.DataFrame({"a": rng.normal(size=500), "b": rng.normal(size=500)})
data["g"] = rng.choice(["low", "mid", "high"], 500)
data["y"] = rng.negative_binomial(3, 3 / (3 + np.exp(1 + data.a / 2)))
formulas = ["y ~ a", "y ~ a + b", "y ~ a + b + g", "y ~ a * g + b"]
"""
JAXDEV_ANALYSIS = """
import jaxdev as jd
fits = [jd.glm(formula, data, "poisson") for formula in formulas]
fits[-1].summary()
theta = jd.glm(formulas[2], data, "negative_binomial").aux["theta"]
print(*(fit.aic for fit in fits), *fits[1].robust("HC0").se, theta)
"""
STATSMODELS_ANALYSIS = """
import statsmodels.api as sm
models = [sm.formula.glm(formula, data, family=sm.families.Poisson()) for formula in formulas]
fits = [model.fit() for model in models]
str(fits[-1].summary())
alpha = sm.formula.negativebinomial(formulas[2], data).fit(disp=0).params["alpha"]
print(*(fit.aic for fit in fits), *models[1].fit(cov_type="HC0").bse, 1 / alpha)
"""
BATCH = """
import numpy as np
rng = np.random.default_rng(0)
X = rng.standard_normal((20_000, 200, 5))
Y = 1.0 * (rng.logistic(size=(20_000, 200)) < 0.3 + X @ np.resize([1, -1], 5) / 5**0.5)
"""
JAXDEV_BATCH = """
import jaxdev as jd
print(*jd.fit(jd.Model(X, Y, "binomial")).coef.mean(0))
"""
GLMAX_BATCH = """
import jax
jax.config.update("jax_enable_x64", True)
import glmax
design, family = np.concatenate([np.ones((20_000, 200, 1)), X], -1), glmax.Binomial()
fit_one = lambda pair: glmax.fit(family, *pair).params.beta
fit_all = jax.jit(lambda *data: jax.lax.map(fit_one, data, batch_size=256))
print(*np.asarray(fit_all(design, Y)).mean(0))
"""


def time_script(code, cache_directory):
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"JAXDEV_CACHE_DIR": cache_directory},
        capture_output=True,
        text=True,
        check=False,
    )
    if "ModuleNotFoundError" in process.stderr:
        raise MissingPeerError
    if process.returncode:
        raise RuntimeError(process.stderr)
    return Timing(time.perf_counter() - start_time, np.array(process.stdout.split(), float))


def select_fastest(timings):
    return min(timings, key=lambda timing: timing.seconds)


def compare_scripts(title, code, peer_name, peer_code, targets):
    """Two rows, each the best of three runs. `targets` holds their (must, goal) pairs."""
    if IS_FIRST_CALL_RUN:
        return
    # An installed package has its bytecode, as the peers do.
    compileall.compile_dir(os.path.dirname(jaxdev.__file__), quiet=2)
    runs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as directory:
            runs.append((time_script(code, directory), time_script(code, directory)))
    time_peer = functools.cache(
        lambda: select_fastest(time_script(peer_code, "") for _ in range(3))
    )
    labels = "empty cache", "run again"
    for label, timings, (must, goal) in zip(labels, zip(*runs, strict=True), targets, strict=True):
        timing, peers = select_fastest(timings), {peer_name: time_peer}
        yield run_benchmark(
            f"{title}, {label}", timing, peers, must=must, goal=goal, tolerance=1e-3
        )


@register_job
def analysis_script():
    title = "a script: four Poisson formulas, summary, sandwich, negative binomial"
    code, peer_code = ANALYSIS + JAXDEV_ANALYSIS, ANALYSIS + STATSMODELS_ANALYSIS
    yield from compare_scripts(title, code, "statsmodels", peer_code, [(0.35, 0.7), (0.7, 1)])


@register_job
def batch_script():
    title = "a script: 20,000 logistic fits, 200 x 5"
    code, peer_code = BATCH + JAXDEV_BATCH, BATCH + GLMAX_BATCH
    yield from compare_scripts(title, code, "glmax", peer_code, [(1.3, 2), (2, 3)])
