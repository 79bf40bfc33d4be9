"""Draw a fitted curve, a test of its fit and a LASSO path into overview.png."""

import matplotlib.pyplot as plt
import numpy as np

import jaxdev as jd
from jaxdev import plot

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 12))
y = 2 * X[:, 0] - X[:, 3] + X[:, 7] / 2 + 2 * rng.normal(size=120)
dose = np.linspace(0, 4, 30)
deaths = rng.binomial(4, 1 / (1 + np.exp(2 - dose)))

fit = jd.glm("deaths ~ dose", {"dose": dose, "deaths": deaths}, "binomial", trials=4)
cv = jd.lasso_cv(jd.Model(X, y))

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
plot.curve(fit, ax=left)
plot.deviance(fit, ax=middle).margins(y=0.35)
plot.lasso_cv(cv, ax=right)
figure.savefig("overview.png", dpi=90)
print(f"Wrote overview.png. The deviance is {fit.deviance:.1f} on {fit.df_resid} df.")
