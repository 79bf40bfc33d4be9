"""Find the genes whose expression differs between two groups of four samples.

All 20,000 genes share one design, and each sample's sequencing depth is an offset.
"""

import numpy as np

import jaxdev as jd

rng = np.random.default_rng(0)
gene_count, treated = 20_000, np.repeat([0.0, 1.0], 4)
log_depth = rng.normal(0, 0.3, len(treated))
is_changed = rng.random(gene_count) < 0.1
effect = is_changed * rng.choice([-1.0, 1.0], gene_count)
base_mean = np.exp(rng.normal(4.5, 1.2, gene_count))
theta = (np.exp(rng.normal(0, 0.5, gene_count)) / (0.08 + 1 / base_mean))[:, None]
mean = base_mean[:, None] * np.exp(log_depth + effect[:, None] * treated)
counts = rng.negative_binomial(theta, theta / (theta + mean))

model = jd.Model(treated[:, None], counts, "negative_binomial", offset=log_depth, names=["treated"])
fits = jd.fit(model)
print(fits.summary())

# Eight samples estimate a gene's theta poorly, so the moderated test pools it over all genes.
print(f"\n{'':<16}{'size at 5%':>12}{'genes found':>13}{'of them false':>15}")
for test in (jd.lr_test, jd.moderated_test):
    p = test(jd.null_model(fits), fits).pvalue
    is_discovery = jd.adjust_pvalues(p, "bh") < 0.05
    size, false_discovery_rate = np.mean(p[~is_changed] < 0.05), np.mean(~is_changed[is_discovery])
    print(f"{test.__name__:<16}{size:>12.1%}{is_discovery.sum():>13,}{false_discovery_rate:>15.1%}")
