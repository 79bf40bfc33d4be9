"""Wilks' theorem: as n grows, the likelihood-ratio statistic approaches chi-square.

Neither of two predictors has an effect, so the limit has 2 degrees of freedom: a mean of 2, and
rejection 5% of the time. For a linear model the exact distribution is known too, as a check.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxdev as jd

SIZES = np.array([6, 10, 20, 40, 160])


def generate(key, n):
    # Rows of weight 0 are absent. With one shape for every n, all cells share one compilation.
    data = jax.random.normal(key, (SIZES.max(), 3))
    return jd.Model(data[:, :2], data[:, 2], weights=jnp.arange(len(data)) < n)


def analyse(model, n):
    fit = jd.fit(model)
    test = jd.lr_test(jd.null_model(fit), fit)
    return {"statistic": test.statistic, "rejects": test.pvalue <= 0.05}


study = jd.study(generate, analyse, {"n": SIZES}, replicates=10_000)
table = study.summary().drop(columns="replicates")
# The statistic is chi-square times n / (n - 3).
table["exact_rejects"] = 0.05 ** ((SIZES - 3) / SIZES)
table["distance_to_chi2"] = [
    stats.kstest(s, stats.chi2(2).cdf).statistic for s in study["statistic"]
]
print(table.round(3).to_string(index=False))
