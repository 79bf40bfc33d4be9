"""Select terms from pure noise, and count how often their 95% intervals cover the true slope of 0.

A term is selected because its estimate is far from 0, so intervals from the same rows miss too
often. Intervals from held-out rows attain their nominal coverage.
"""

import numpy as np

import jaxdev as jd

replicates, row_count, column_count = 4_000, 100, 10
rng = np.random.default_rng(0)
model = jd.Model(
    rng.normal(size=(replicates, row_count, column_count)), rng.normal(size=(replicates, row_count))
)

fits = {
    "same rows": jd.stepwise(model).naive_fit,
    "split rows": jd.split_inference(model, jd.stepwise, key=1),
}
print(f"Stepwise by AIC on {replicates:,} data sets of noise, {row_count} x {column_count}")
for name, fit in fits.items():
    # Terms that a member did not select have no interval.
    lower, upper = np.moveaxis(fit.confint(0.95, method="wald")[:, 1:], -1, 0)
    interval_count = np.isfinite(lower).sum()
    coverage = ((lower < 0) & (upper > 0)).sum() / interval_count
    print(f"{name:>12}: {coverage:.1%} of {interval_count:,} intervals cover")
