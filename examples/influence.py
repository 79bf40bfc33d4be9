"""The influence of each row on a slope: its derivative in that row's weight."""

import jax
import numpy as np

import jaxdev as jd

rng = np.random.default_rng(4)
n = 60
X = rng.normal(size=(n, 1))
y = rng.poisson(np.exp(1 + 0.4 * X[:, 0]))
X[7], y[7] = 1.5, 20


def fit_slope(weights):
    return jd.fit(jd.Model(X, y, "poisson", weights=weights)).coef[..., 1]


full_slope, influence = jax.jit(jax.value_and_grad(fit_slope))(np.ones(n))
# Every leave-one-out refit, as one batch, shows how good the first-order answer is.
refits = fit_slope(1 - np.eye(n))
print(f"The slope is {full_slope:.3f}. Without each of the most influential rows it becomes:")
for row in np.argsort(-abs(np.asarray(influence)))[:3]:
    print(
        f"  row {row:2}: {float(full_slope) - float(influence[row]):.3f} by the derivative, "
        f"{refits[row]:.3f} by refitting"
    )
