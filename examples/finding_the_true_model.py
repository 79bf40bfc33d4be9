"""How often AIC, AICc and BIC select exactly the true terms, as the sample grows.

Three of eight columns have an effect. BIC selects them with a probability that tends to 1. AIC and
AICc do not: each of the five null columns enters with probability 16% at any large sample size.
"""

import numpy as np

import jaxdev as jd

replicates, max_row_count = 1_000, 400
slopes = np.array([1.0, 0.6, 0.4, 0, 0, 0, 0, 0])
criteria = ("aic", "aicc", "bic")

rng = np.random.default_rng(0)
X = rng.normal(size=(replicates, max_row_count, len(slopes)))
Y = X @ slopes + rng.normal(size=(replicates, max_row_count))

# Each sample size is a member too: a frequency of 0 excludes a row.
sizes = np.array([15, 25, 50, 100, 200, 400])
model = jd.Model(X, Y, frequency=np.arange(max_row_count) < sizes[:, None, None])
recovery_rates = [
    (jd.best_subset(model, criterion=criterion).selected == (slopes != 0)).all(-1).mean(-1)
    for criterion in criteria
]

print(f"Fraction of {replicates:,} data sets in which the best subset is the true model")
print(f"{'rows':>6}" + "".join(f"{criterion:>8}" for criterion in criteria))
for size, fractions in zip(sizes, np.transpose(recovery_rates), strict=True):
    print(f"{size:>6}" + "".join(f"{fraction:>8.1%}" for fraction in fractions))
