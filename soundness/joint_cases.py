"""Families with several parameters in each row: their textbook densities and their problems.

A density takes the responses, the trials, and every parameter on the scale of its link.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import special

import jaxdev as jd
from jaxdev.likelihood.family import Family
from soundness import responses
from soundness.arithmetic import Array
from soundness.problems import draw_designs
from soundness.responses import draw_magnitudes, mix_members

MAX_ROW_COUNT = 96
CLASS_COUNT = 4
Density = Callable[..., Array]


def _compute_log_rising_ratio(count: Array, log_shape: Array) -> Array:
    """log(a (a + 1) ... (a + count - 1) / a^count), by Stirling's series at a large shape a."""
    shape = np.exp(np.clip(log_shape, -700, 600))
    direct = special.gammaln(count + shape) - special.gammaln(shape + 1) + (1 - count) * log_shape
    series = (count + shape - 0.5) * np.log1p(count / shape) - count
    series += (1 / (count + shape) - 1 / shape) / 12
    return np.where(count > 0, np.where(shape > 1e3, series, direct), 0.0)


def poisson(y: Array, trials: Array, eta: Array) -> Array:
    return y * eta - np.exp(eta) - special.gammaln(y + 1)


def negative_binomial(y: Array, trials: Array, eta: Array, log_theta: Array) -> Array:
    shrinkage = (y + np.exp(log_theta)) * np.logaddexp(0, eta - log_theta)
    return _compute_log_rising_ratio(y, log_theta) + y * eta - shrinkage - special.gammaln(y + 1)


def gamma(y: Array, trials: Array, eta: Array, log_shape: Array) -> Array:
    shape, log_z = np.exp(log_shape), np.log(y) - eta
    constant = shape * (log_shape - 1) - special.gammaln(shape)
    constant = np.where(
        shape > 1e4, (log_shape - np.log(2 * np.pi) - 1 / (6 * shape)) / 2, constant
    )
    return constant + shape * (log_z - np.expm1(log_z)) - np.log(y)


def beta_binomial(y: Array, trials: Array, eta: Array, log_precision: Array) -> Array:
    total = special.gammaln(trials + 1) - _compute_log_rising_ratio(trials, log_precision)
    for count, log_p in ((y, special.log_expit(eta)), (trials - y, special.log_expit(-eta))):
        ratio = _compute_log_rising_ratio(count, log_p + log_precision)
        total = total + count * log_p + ratio - special.gammaln(count + 1)
    return total


def inflate_zeros(base: Density) -> Density:
    def density(y: Array, trials: Array, *etas: Array) -> Array:
        counts = special.log_expit(-etas[-1]) + base(y, trials, *etas[:-1])
        return np.where(y == 0, np.logaddexp(special.log_expit(etas[-1]), counts), counts)

    return density


def add_hurdle(base: Density) -> Density:
    def density(y: Array, trials: Array, *etas: Array) -> Array:
        positive = special.log_expit(-etas[-1]) + base(np.where(y > 0, y, 1), trials, *etas[:-1])
        if base is not gamma:
            positive -= np.log(-np.expm1(base(0 * y, trials, *etas[:-1])))
        return np.where(y == 0, special.log_expit(etas[-1]), positive)

    return density


def multinomial(y: Array, trials: Array, *etas: Array) -> Array:
    logits = np.stack([0 * y, *etas])
    return np.choose(y.astype(int), logits) - special.logsumexp(logits, axis=0)


def cumulate(log_cdf: Callable[[Array], Array]) -> Density:
    """The ordinal density for a symmetric distribution."""

    def density(y: Array, trials: Array, eta: Array, *thresholds: Array) -> Array:
        # The thresholds about an empty class must not cross.
        limits = np.maximum.accumulate([eta - np.inf, *thresholds, eta + np.inf])
        lower, upper = (np.choose(y.astype(int) + k, limits) - eta for k in (0, 1))
        lower, upper = np.where(lower > -upper, [-upper, -lower], [lower, upper])
        return log_cdf(upper) + np.log(-np.expm1(log_cdf(lower) - log_cdf(upper)))

    return density


def _add_zeros(draw: responses.Draw) -> Callable[..., tuple[Array, Array]]:
    def draw_with_zeros(rng: Generator, eta: Array, zero_eta: Array) -> tuple[Array, Array]:
        probability = mix_members(rng, 0.75, special.expit(zero_eta - 1), 0)
        return np.where(rng.random(eta.shape) < probability, 0, draw(rng, eta)[0]), None

    return draw_with_zeros


def _draw_small_counts(rng: Generator, eta: Array) -> tuple[Array, Array]:
    shape = draw_magnitudes(rng, eta, -0.5, 3)
    mean = np.exp(np.clip(eta / 2, -4, 4)) * draw_magnitudes(rng, eta, -0.5, 2)
    return 1.0 * rng.poisson(mean * rng.gamma(shape, 1 / shape, eta.shape)), None


def _draw_successes(rng: Generator, eta: Array, precision_eta: Array) -> tuple[Array, Array]:
    trials = 1 + np.ceil(draw_magnitudes(rng, eta, 0, 3.5) * rng.random(eta.shape))
    probability = mix_members(rng, 0.7, responses.draw_proportions(rng, eta)[0], special.expit(eta))
    return 1.0 * rng.binomial(trials.astype(int), probability), trials


def _draw_classes(rng: Generator, eta: Array, other_eta: Array) -> tuple[Array, Array]:
    thresholds = 2 * rng.normal(size=(CLASS_COUNT - 1, len(eta), 1))
    noise = rng.logistic(size=eta.shape) * mix_members(
        rng, 0.2, draw_magnitudes(rng, eta, -2, 0), 1
    )
    return (eta + noise > thresholds).sum(0, dtype=float), None


@dataclass(frozen=True)
class JointCase:
    """One batch of problems."""

    family: Family
    density: Density
    draw: Callable[..., tuple[Array, Array]]
    #: The parameter that has a design of its own.
    predicted: str = ""

    @property
    def name(self) -> str:
        return f"{self.family.name}:{self.family.link.name}" + f":{self.predicted}" * bool(
            self.predicted
        )


class JointProblems(NamedTuple):
    """A batch, or one of its members. Rows of frequency 0 pad the members to one shape."""

    X: Array
    Z: Array
    y: Array
    frequency: Array
    trials: Array

    def get_member(self, index: int) -> "JointProblems":
        rows = self.frequency[index] > 0
        return JointProblems(*(part if part is None else part[index][rows] for part in self))

    def build_model(self, case: JointCase) -> jd.Model:
        designs = {case.predicted: self.Z} if case.predicted else None
        options = {"frequency": self.frequency, "trials": self.trials, "designs": designs}
        return jd.Model(self.X, self.y, case.family, **options)


def generate_joint_problems(case: JointCase, count: int, seed: int = 0) -> JointProblems:
    """`count` problems that depend only on the case's name, `count` and `seed`."""
    rng = np.random.default_rng([seed, zlib.crc32(case.name.encode())])
    X = draw_designs(rng, count, 3, MAX_ROW_COUNT)
    Z = mix_members(rng, 0.5, X[..., :2], rng.normal(size=(count, MAX_ROW_COUNT, 2)))

    def draw_predictor(design: Array) -> Array:
        slopes = rng.normal(size=(count, design.shape[-1]))
        slopes *= draw_magnitudes(rng, slopes, -1, 0.5)
        return (np.clip(design, -4, 4) * slopes[:, None]).sum(-1) + rng.normal(size=(count, 1))

    def rescale(design: Array) -> Array:
        shape = (count, 1, design.shape[-1])
        return (design + rng.choice([0, 0, 100], shape)) * 10 ** rng.uniform(-8, 8, shape)

    y, trials = case.draw(rng, draw_predictor(X), draw_predictor(Z))
    is_present = np.arange(MAX_ROW_COUNT) < draw_magnitudes(rng, y, 1, 2.2)
    frequency = mix_members(rng, 0.2, rng.integers(1, 20, y.shape), 1.0) * is_present
    return JointProblems(rescale(X), rescale(Z), y, frequency, trials)


def _build_cases() -> list[JointCase]:
    counts, amounts = _add_zeros(_draw_small_counts), _add_zeros(responses.draw_positive)
    table = [
        (jd.ZeroInflated("poisson"), inflate_zeros(poisson), counts, ("", "zero")),
        (
            jd.ZeroInflated("negative_binomial"),
            inflate_zeros(negative_binomial),
            counts,
            ("", "zero"),
        ),
        (jd.Hurdle("poisson"), add_hurdle(poisson), counts, ("zero",)),
        (jd.Hurdle("negative_binomial"), add_hurdle(negative_binomial), counts, ("",)),
        (jd.Hurdle("gamma"), add_hurdle(gamma), amounts, ("",)),
        (jd.BetaBinomial(), beta_binomial, _draw_successes, ("",)),
        (jd.Multinomial(CLASS_COUNT), multinomial, _draw_classes, ("",)),
        (jd.Ordinal("logit", CLASS_COUNT), cumulate(special.log_expit), _draw_classes, ("",)),
        (jd.Ordinal("probit", CLASS_COUNT), cumulate(special.log_ndtr), _draw_classes, ("",)),
    ]
    return [JointCase(*fields, predicted) for *fields, names in table for predicted in names]


JOINT_CASES = {case.name: case for case in _build_cases()}
