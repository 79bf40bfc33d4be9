"""How many subjects does a logistic regression need to detect an effect?

The power of the Wald test at 5%, by simulation, beside its large-sample approximation.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import jaxdev as jd

SIZES = [50, 100, 200]


def generate(key, n, effect):
    # Rows of weight 0 are absent. With one shape for every n, all cells share one compilation.
    x_key, y_key = jax.random.split(key)
    x = jax.random.normal(x_key, (max(SIZES),))
    y = jax.random.bernoulli(y_key, jax.nn.sigmoid(effect * x))
    return jd.Model(x[:, None], y, "binomial", weights=jnp.arange(len(x)) < n)


def analyse(model, **cell):
    fit = jd.fit(model)
    return {"pvalue": fit.pvalues[1], "failed": ~fit.converged}


def approximate_power(n, effect):
    x, weights = special.roots_hermitenorm(40)
    information = np.average(x**2 * stats.logistic.pdf(effect * x), weights=weights)
    z = effect * np.sqrt(n * information)
    return stats.norm.sf(1.96 - z) + stats.norm.cdf(-1.96 - z)


grid = {"n": SIZES, "effect": [0.0, 0.2, 0.4, 0.6, 0.8]}
study = jd.study(generate, analyse, grid, replicates=2000)
power = study.rejection_rate("pvalue", alpha=0.05)
power["approximation"] = [approximate_power(**cell) for cell in study.cells]
print(power.round(3).to_string(index=False))
