"""A loss is a noise model, so AIC can choose one: a line, with 10% outliers."""

import numpy as np

import jaxdev as jd

rng = np.random.default_rng(1)
x = rng.uniform(0, 10, 120)
y = 2 + 0.5 * x + rng.normal(scale=0.4, size=120)
y[:12] += rng.normal(scale=8, size=12)

names = ("gaussian", "laplace", "student_t", "huber")
fits = {name: jd.glm("y ~ x", {"x": x, "y": y}, name) for name in names}
min_aic = min(fit.aic for fit in fits.values())
print("The true slope is 0.5.")
for name, fit in sorted(fits.items(), key=lambda item: item[1].aic):
    print(
        f"{name:>10}: slope {fit.coef[1]:.3f} +- {fit.se[1]:.3f}, AIC {fit.aic - min_aic:5.1f} "
        "above the best"
    )
