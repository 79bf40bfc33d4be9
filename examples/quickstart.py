"""Fit one detection experiment and test its deviance, then fit 100,000 repeats of it at once."""

import time

import numpy as np

import jaxdev as jd

data = {"x": [0.2, 0.4, 0.6, 0.8, 1.0], "k": [10, 26, 73, 94, 97], "n": [100] * 5}
fit = jd.glm("cbind(k, n - k) ~ x", data, "binomial")
print(fit.summary())
test = jd.goodness_of_fit(fit, method="chi2")
print(f"\nDeviance test: {test.statistic:.4f} on {test.df} df, p = {test.pvalue:.4f}")

repeat_count = 100_000
X = np.array(data["x"])[:, None]
K = np.random.default_rng(0).binomial(100, fit.fitted, size=(repeat_count, 5))
print(f"\n{repeat_count:,} simulated repeats of the experiment, fitted in one call:")
for call in ("first call, which compiles", "second call"):
    start_time = time.perf_counter()
    fits = jd.fit(jd.Model(X, K, "binomial", trials=100))
    seconds = time.perf_counter() - start_time
    print(f"  {call}: {seconds:.2f} s, {repeat_count / seconds:,.0f} fits per second")
rate = np.mean(jd.goodness_of_fit(fits, method="chi2").pvalue < 0.05)
print(f"  at the 5% level, the deviance test rejects this true model {rate:.1%} of the time")
