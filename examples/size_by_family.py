"""How often does a 5% test reject a coefficient that is truly 0, in each of these families?

Each output row is one batch of data sets with 200 rows. `x` matters, and the tested column `noise`
does not. The arguments are a number of data sets (2,000), and the names of some families (all).
"""

import sys
import warnings

import numpy as np
from scipy.special import expit

import jaxdev as jd

counts = [int(argument) for argument in sys.argv[1:] if argument.isdigit()]
selected = [argument for argument in sys.argv[1:] if not argument.isdigit()]
shape = (counts[0] if counts else 2000, 200)
warnings.filterwarnings("ignore", "Of .* fits", jd.FitWarning)
x, noise, z = np.random.default_rng(0).normal(size=(3, shape[1]))
eta, by_z = 1 + 0.4 * x, z[:, None]


def draw_zeros(rng, y):
    return np.where(rng.random(shape) < expit(0.5 * z - 1), 0, y)


def draw_counts(rng, is_truncated=False):
    def draw():
        return rng.negative_binomial(3, 3 / (3 + np.exp(eta)), shape)

    y = draw()
    while is_truncated and (y == 0).any():
        y = np.where(y == 0, draw(), y)
    return y


def censor(rng, log_times, family):
    limits = rng.normal(2, 1, shape)
    times = np.exp(np.minimum(log_times, limits))
    return {"y": times, "family": family, "censored": log_times > limits}


def draw_beta(rng, precision):
    return rng.beta(precision * expit(eta - 1), precision * expit(1 - eta), shape)


def draw_tobit(rng):
    y = rng.normal(eta - 0.5, 1, shape)
    return {"y": np.maximum(y, 0), "family": "gaussian", "censored": -1 * (y < 0)}


def draw_classes(rng):
    utilities = np.stack([0 * x, 0.4 * x, 0.3 - 0.4 * x], -1)
    return np.argmax(utilities + rng.gumbel(size=(*shape, 3)), -1)


GENERATORS = {
    "gaussian_scale": lambda rng: {
        "y": rng.normal(eta, np.exp(0.3 * z), shape),
        "family": "gaussian",
        "designs": {"scale": by_z},
    },
    "beta_precision": lambda rng: {
        "y": draw_beta(rng, np.exp(2.5 + 0.3 * z)),
        "family": "beta",
        "designs": {"precision": by_z},
    },
    "zero_inflated_poisson": lambda rng: {
        "y": draw_zeros(rng, rng.poisson(np.exp(eta), shape)),
        "family": jd.ZeroInflated("poisson"),
        "designs": {"zero": by_z},
    },
    "zero_inflated_negative_binomial": lambda rng: {
        "y": draw_counts(rng) * (rng.random(shape) > 0.3),
        "family": jd.ZeroInflated("negative_binomial"),
    },
    "hurdle_negative_binomial": lambda rng: {
        "y": draw_zeros(rng, draw_counts(rng, is_truncated=True)),
        "family": jd.Hurdle("negative_binomial"),
        "designs": {"zero": by_z},
    },
    "hurdle_gamma": lambda rng: {
        "y": rng.gamma(3, np.exp(eta) / 3, shape) * (rng.random(shape) > 0.3),
        "family": jd.Hurdle(jd.Gamma(link="log")),
    },
    "beta_binomial": lambda rng: {
        "y": rng.binomial(12, draw_beta(rng, 5)),
        "family": "beta_binomial",
        "trials": 12,
    },
    "multinomial": lambda rng: {"y": draw_classes(rng), "family": "multinomial"},
    "ordinal": lambda rng: {
        "y": np.digitize(rng.logistic(eta, 1, shape), [0, 1, 2]),
        "family": "ordinal",
    },
    "quantile": lambda rng: {
        "y": eta + rng.exponential(1 / 0.25, shape) - rng.exponential(1 / 0.75, shape),
        "family": jd.Quantile(0.25),
    },
    "weibull": lambda rng: censor(rng, eta - 0.6 * rng.gumbel(size=shape), "weibull"),
    "lognormal": lambda rng: censor(rng, rng.normal(eta, 0.6, shape), "lognormal"),
    "loglogistic": lambda rng: censor(rng, rng.logistic(eta, 0.4, shape), "loglogistic"),
    "gaussian_censored": draw_tobit,
}

print(f"{'':<32}" + "".join(f"{title:>10}" for title in ("pvalues", "lr_test", "score", "no test")))
for seed, (name, generate) in enumerate(GENERATORS.items(), 1):
    if selected and name not in selected:
        continue
    options = generate(np.random.default_rng(seed))
    small, big = (jd.fit(jd.Model(X, **options)) for X in (x[:, None], np.c_[x, noise]))
    index = next(k for k, column in enumerate(big.names) if column.endswith("x2"))
    tests = jd.lr_test(small, big), jd.score_test(small, big)
    pvalues = np.stack([big.pvalues[:, index], *(test.pvalue for test in tests)])
    rates = (pvalues <= 0.05).sum(1) / np.isfinite(pvalues).sum(1)
    missing_count = np.isnan(pvalues).any(0).sum()
    print(
        f"{name:<32}" + "".join(f"{rate:>10.1%}" for rate in rates) + f"{missing_count:>10}",
        flush=True,
    )
