"""Every family as a SciPy distribution, with true data and a likelihood that SciPy maximises."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy import special as jax_special
from jax.scipy import stats as jax_stats
from scipy import optimize, special, stats
from scipy.special import expit
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

import jaxdev as jd

ROW_COUNT, TRIALS = 200, 12
#: From a parameter's predictor or coordinate to its value, and back. The default is the logarithm.
TRANSFORMS = {
    "zero": (expit, special.logit),
    "lapse": (lambda eta: expit(eta) / 2, lambda lapse: special.logit(2 * lapse)),
    "thresholds": (np.asarray, np.asarray),
}


def get_transform(name):
    return TRANSFORMS.get(name, (np.exp, np.log))


def compute_log_density(distribution, y):
    return (getattr(distribution, "logpmf", None) or distribution.logpdf)(y)


class ZeroModified:
    """`base` with structural zeros, or if `is_hurdle` with `zero` as its whole mass at 0."""

    def __init__(self, base, zero, is_hurdle):
        self.base, self.zero, self.removed = base, zero, is_hurdle * base.cdf(0)
        self.factor = (1 - zero) / (1 - self.removed)

    def cdf(self, y):
        return np.where(y < 0, 0, self.zero + self.factor * (self.base.cdf(y) - self.removed))

    def logpdf(self, y):
        positive = np.log(self.factor) + compute_log_density(self.base, np.where(y > 0, y, 1))
        return np.where(y > 0, positive, np.log(self.cdf(0 * y)))

    def ppf(self, q):
        level = np.maximum((q - self.zero) / self.factor + self.removed, 1e-9)
        return np.where(q <= self.zero, 0, self.base.ppf(level))


class Classes:
    """The codes 0 to 2, from the (rows, 2) probabilities of at most 0 and at most 1."""

    def __init__(self, cumulative):
        self.cumulative = np.pad(cumulative, ((0, 0), (1, 1)), constant_values=(0, 1))

    def cdf(self, y):
        return self.cumulative[np.arange(len(self.cumulative)), np.floor(y).astype(int) + 1]

    def logpdf(self, y):
        return np.log(self.cdf(y) - self.cdf(y - 1))

    def ppf(self, q):
        return (q[:, None] > self.cumulative[:, 1:]).sum(1)


@dataclass(frozen=True)
class Case:
    """A family, and `distribution(eta, **parameters)`, whose true values are `aux`."""

    family: object
    distribution: Callable
    aux: dict = field(default_factory=dict)
    #: The parameter that has the formula `~ z`.
    predicted: str | None = None
    is_censored: bool = False
    options: dict = field(default_factory=dict)
    #: Whether tests follow R's conventions, such as Pearson's dispersion, and not the likelihood.
    is_approximate: bool = False
    main_count: int = 1
    has_intercept: bool = True

    def vary(self, **changes):
        return Case(**vars(self) | {"is_approximate": False} | changes)


def make_negative_binomial(eta, theta):
    return stats.nbinom(theta, theta / (theta + np.exp(eta)))


def make_gamma(eta, shape):
    return stats.gamma(shape, scale=np.exp(eta) / shape)


def make_multinomial(eta):
    return Classes(special.softmax(np.pad(eta.T, ((0, 0), (1, 0))), 1).cumsum(1)[:, :2])


def make_truncated(eta, scale, lower):
    return stats.truncnorm((lower - eta) / scale, np.inf, eta, scale)


def compute_truncated_log_prob(y, mu, lower, scale):
    return jax_stats.norm.logpdf(y, mu, scale) - jax_special.log_ndtr((mu - lower) / scale)


def compute_geometric_log_prob(y, mu):
    return y * jnp.log(mu) - (y + 1) * jnp.log1p(mu)


COUNTS, SCALE = {"trials": TRIALS}, {"scale": 0.6}
CASES = {
    "gaussian": Case("gaussian", stats.norm, SCALE),
    "gamma": Case(jd.Gamma(link="log"), make_gamma, {"shape": 4.0}),
    "inverse_gaussian": Case(
        jd.InverseGaussian(link="log"),
        lambda eta, dispersion: stats.invgauss(np.exp(eta) * dispersion, scale=1 / dispersion),
        {"dispersion": 0.05},
    ),
    "negative_binomial": Case("negative_binomial", make_negative_binomial, {"theta": 2.0}),
    "laplace": Case("laplace", stats.laplace, SCALE),
    "quantile": Case(
        jd.Quantile(0.3),
        lambda eta, scale: stats.laplace_asymmetric((3 / 7) ** 0.5, eta, scale / 0.84**0.5),
        SCALE,
    ),
}
CASES = {name: case.vary(is_approximate=True) for name, case in CASES.items()} | {
    "poisson": Case("poisson", lambda eta: stats.poisson(np.exp(eta))),
    "binomial": Case("binomial", lambda eta: stats.binom(TRIALS, expit(eta)), options=COUNTS),
    "beta": Case(
        "beta",
        lambda eta, precision: stats.beta(precision * expit(eta), precision * expit(-eta)),
        {"precision": 12.0},
    ),
    "student_t": Case(jd.StudentT(df=5), lambda eta, scale: stats.t(5, eta, scale), SCALE),
    "custom": Case(
        jd.family(compute_geometric_log_prob, link="log"), lambda eta: stats.nbinom(1, expit(-eta))
    ),
    "custom_columns": Case(
        jd.family(
            compute_truncated_log_prob,
            link="identity",
            aux={"scale": jd.positive(1.0)},
            columns=["lower"],
        ),
        make_truncated,
        SCALE,
        options={"columns": {"lower": "lower"}},
    ),
    "zero_inflated": Case(
        jd.ZeroInflated("poisson"),
        lambda eta, zero: ZeroModified(stats.poisson(np.exp(eta)), zero, False),
        {"zero": 0.3},
    ),
    "hurdle": Case(
        jd.Hurdle("negative_binomial"),
        lambda eta, theta, zero: ZeroModified(make_negative_binomial(eta, theta), zero, True),
        {"theta": 3.0, "zero": 0.3},
    ),
    "hurdle_gamma": Case(
        jd.Hurdle(jd.Gamma(link="log")),
        lambda eta, shape, zero: ZeroModified(make_gamma(eta, shape), zero, True),
        {"shape": 4.0, "zero": 0.3},
    ),
    "beta_binomial": Case(
        "beta_binomial",
        lambda eta, precision: stats.betabinom(
            TRIALS, precision * expit(eta), precision * expit(-eta)
        ),
        {"precision": 5.0},
        options=COUNTS,
    ),
    "multinomial": Case("multinomial", make_multinomial, main_count=2),
    "ordinal": Case(
        "ordinal",
        lambda eta, thresholds: Classes(expit(thresholds - eta[:, None])),
        {"thresholds": np.array([-0.5, 0.8])},
        has_intercept=False,
    ),
    "weibull": Case(
        "weibull", lambda eta, scale: stats.weibull_min(1 / scale, scale=np.exp(eta)), SCALE
    ),
    "lognormal": Case("lognormal", lambda eta, scale: stats.lognorm(scale, 0, np.exp(eta)), SCALE),
    "loglogistic": Case(
        "loglogistic", lambda eta, scale: stats.fisk(1 / scale, scale=np.exp(eta)), SCALE
    ),
}
PREDICTED = {
    "gaussian": "scale",
    "negative_binomial": "theta",
    "beta": "precision",
    "custom_columns": "scale",
    "zero_inflated": "zero",
    "hurdle_gamma": "shape",
    "beta_binomial": "precision",
}
CASES |= {f"{name}-{key}": CASES[name].vary(predicted=key) for name, key in PREDICTED.items()}
CASES |= {
    f"{name}-censored": CASES[name].vary(is_censored=True) for name in ("gaussian", "weibull")
}
CASES["lognormal-scale-censored"] = CASES["lognormal"].vary(predicted="scale", is_censored=True)


class Reference:
    """A case's data and fits. A point holds the coefficients, then the transformed `aux`."""

    def __init__(self, case):
        self.case, rng = case, np.random.default_rng(1)
        self.data = data = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["a", "b", "z"])
        data["lower"], data["censored"] = rng.uniform(-1, 1, ROW_COUNT), 0
        self.constants = {name: a for name, a in case.aux.items() if name != case.predicted}
        coef = [1.0, 0.4, 0.15][not case.has_intercept :] * case.main_count
        if case.predicted:
            coef += [get_transform(case.predicted)[1](case.aux[case.predicted]), 0.3]
        truth = self.make_distribution(self.encode_point(coef, case.aux))
        data["y"] = truth.ppf(rng.uniform(size=ROW_COUNT))
        if case.is_censored:
            low, high = data["y"].quantile([0.1, 0.75])
            data["censored"] = 1 * (data["y"] > high) - (data["y"] < low)
            data["y"] = data["y"].clip(low, high)

    def make_model(self, terms, data=None):
        case, options = self.case, dict(self.case.options)
        if case.predicted:
            options["formulas"] = {case.predicted: "~ z"}
        if case.is_censored:
            options["censored"] = "censored"
        data = self.data if data is None else data
        return jd.Model.from_formula(f"y ~ {terms}", data, case.family, **options)

    @cached_property
    def fit(self):
        return jd.fit(self.make_model("a + b"))

    @cached_property
    def small_fit(self):
        return jd.fit(self.make_model("a"))

    def get_indices(self, column):
        """The coefficients of a column of the main design."""
        names = self.fit.names
        return [k for k, name in enumerate(names) if name.split("~")[-1] == column]

    def encode_point(self, coef, aux):
        return np.hstack([coef, *(get_transform(name)[1](aux[name]) for name in self.constants)])

    def get_point(self, fit):
        """The estimate of `fit`, with 0 for the columns that it lacks."""
        coef = dict(zip(fit.names, fit.coef, strict=True))
        return self.encode_point([coef.get(name, 0.0) for name in self.fit.names], fit.aux)

    @cached_property
    def point(self):
        return self.get_point(self.fit)

    def make_distribution(self, point):
        case, data, values = self.case, self.data, {}
        X = np.c_[np.ones(ROW_COUNT), data[["a", "b"]]][:, not case.has_intercept :]
        coef, rest = np.split(point, [X.shape[1] * case.main_count])
        if case.predicted:
            predictor, rest = rest[0] + rest[1] * data["z"].to_numpy(), rest[2:]
            values[case.predicted] = get_transform(case.predicted)[0](predictor)
        for name, true_value in self.constants.items():
            coordinates, rest = np.split(rest, [np.size(true_value)])
            values[name] = get_transform(name)[0](coordinates)
        values |= {name: data[name].to_numpy() for name in case.options.get("columns", ())}
        return case.distribution((coef.reshape(case.main_count, -1) @ X.T).squeeze(), **values)

    def compute_logliks(self, point, y=None):
        y = self.data["y"].to_numpy() if y is None else y
        distribution, censored = self.make_distribution(point), self.data["censored"].to_numpy()
        values = compute_log_density(distribution, y)
        if self.case.is_censored:
            tails = np.where(censored > 0, distribution.logsf(y), distribution.logcdf(y))
            return np.where(censored == 0, values, tails)
        return values

    def compute_loglik(self, point):
        return self.compute_logliks(point).sum()

    def compute_scores(self, point):
        return approx_fprime(point, self.compute_logliks, 1e-5, centered=True)

    def compute_information(self, point):
        return -approx_hess3(point, self.compute_loglik, 1e-3)

    def compute_gain(self, start, held=(), y=None, frequency=1.0):
        """The log-likelihood's maximum over the indices not `held`, less its value at `start`."""
        free = np.delete(np.eye(len(start)), list(held), 0)

        def compute_loss(shift):
            with np.errstate(all="ignore"):
                return -(frequency * self.compute_logliks(start + shift @ free, y)).mean()

        zeros, is_smooth = np.zeros(len(free)), self.fit.family.is_smooth
        method = "BFGS" if is_smooth else "Nelder-Mead"
        result = optimize.minimize(compute_loss, zeros, method=method, tol=1e-6)
        return ROW_COUNT * (compute_loss(zeros) - result.fun)

    def compute_ratio(self, indices, value=0.0):
        """The likelihood-ratio statistic for holding these coefficients at `value`."""
        start = self.point.copy()
        start[indices] = value
        maximum = self.compute_loglik(start) + self.compute_gain(start, indices)
        return 2 * (self.compute_loglik(self.point) - maximum)

    def compute_tails(self, y):
        """P(Y < y) and P(Y <= y) at the estimate."""
        distribution = self.make_distribution(self.point)
        return distribution.cdf(y - 1e-9), distribution.cdf(y)
