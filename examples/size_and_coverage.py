"""Is a 5% test wrong 5% of the time, and does a 95% interval cover 95% of the time?

Each output row simulates many data sets and treats them as one batch. The defaults are quick; pass
numbers of rows, data sets and bootstrap draws for more, as in `size_and_coverage.py 2000 1000 99`.
"""

import sys
import warnings

import numpy as np
from scipy.special import expit

import jaxdev as jd

counts = [int(argument) for argument in sys.argv[1:] if argument.isdigit()]
row_count, data_set_count, draws = counts if len(counts) == 3 else (64, 1000, 99)
warnings.filterwarnings("ignore", "Of .* separated", jd.FitWarning)
rng = np.random.default_rng(0)
x = np.linspace(-1.7, 1.7, row_count)

# True models first, then a missing quadratic term, then overdispersion.
scenario = np.repeat([0, 1, 2], [data_set_count, data_set_count // 10, data_set_count // 10])
quadratic_term = (scenario == 1)[:, None] * 0.8 * (1 - x**2)
noise = (scenario == 2)[:, None] * rng.normal(size=(len(scenario), row_count))


def print_rejection_rates(title, fits):
    chi2_rejects = jd.goodness_of_fit(fits, method="chi2").pvalue <= 0.05
    default_rejects = jd.goodness_of_fit(fits, draws=draws).pvalue <= 0.05
    rates = [
        chi2_rejects[scenario == 0].mean(),
        *(default_rejects[scenario == k].mean() for k in range(3)),
    ]
    print(f"{title:<22}" + "".join(f"{rate:>15.1%}" for rate in rates))


print(f"Rejections at 5%, with {row_count} rows. The last three columns are the default test.")
titles = ["true: chi2", "true", "quadratic", "overdispersed"]
print(" " * 22 + "".join(f"{title:>15}" for title in titles))
for trials in (1, 2, 5, 50):
    y = rng.binomial(trials, expit(x - 0.5 + quadratic_term + noise))
    print_rejection_rates(
        f"binomial, {trials} trials", jd.fit(jd.Model(x[:, None], y, "binomial", trials=trials))
    )
for mean in (0.5, 2, 7, 50):
    y = rng.poisson(mean * np.exp(0.4 * x + quadratic_term + 0.7 * noise))
    fits = jd.fit(jd.Model(x[:, None], y, "poisson"))
    print_rejection_rates(f"Poisson, mean {mean}", fits)

y = rng.poisson(0.5 * np.exp(0.4 * x), (len(scenario), row_count))
fits = jd.fit(jd.Model(x[:, None], y, "poisson"))
print("\nCoverage of 95% intervals for the slope, with Poisson means near 0.5")
for method in ("wald", "profile"):
    lower, upper = fits.confint(method=method)[:, 1].T
    print(f"{method:<22}{np.mean((lower < 0.4) & (upper > 0.4)):>15.1%}")
