"""Textbook log-densities, named after their distributions, which share no code with jaxdev's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from soundness.arithmetic import Arithmetic, Array

HUBER_K = 1.345
_HUBER_NORMALIZER = (
    math.sqrt(2 * math.pi) * special.erf(HUBER_K / math.sqrt(2))
    + 2 * math.exp(-(HUBER_K**2) / 2) / HUBER_K
)


def _softplus(ops: Arithmetic, x: Array) -> Array:
    return np.maximum(x, 0) + ops.log1p(ops.exp(-abs(x)))


def _log_gumbel(ops: Arithmetic, x: Array) -> Array:
    return np.where(x < -200, x, ops.log(-ops.expm1(-ops.exp(x))))


_MEANS: dict[str, Callable[[Arithmetic, Array], Array]] = {
    "identity": lambda ops, eta: eta,
    "sqrt": lambda ops, eta: eta * eta,
    "inverse": lambda ops, eta: 1 / eta,
    "inverse_squared": lambda ops, eta: ops.exp(-ops.log(eta) / 2),
    "softplus": _softplus,
}
_LOG_MEANS: dict[str, Callable[[Arithmetic, Array], Array]] = {
    "log": lambda ops, eta: eta,
    "logit": lambda ops, eta: -_softplus(ops, -eta),
    "probit": lambda ops, eta: ops.log_ndtr(eta),
    "cauchit": lambda ops, eta: ops.log(ops.arctan2(1, -eta) / math.pi),
    "cloglog": _log_gumbel,
    "loglog": lambda ops, eta: -ops.exp(-eta),
}
#: The link that gives 1 - mean at -eta.
_COMPLEMENT_LINKS = {name: name for name in ("logit", "probit", "cauchit")} | {
    "cloglog": "loglog",
    "loglog": "cloglog",
}


@dataclass(frozen=True)
class Mean:
    """The means at a predictor. The formulas extend beyond the boundary where a row allows it."""

    ops: Arithmetic
    link: str
    eta: Array

    @cached_property
    def value(self) -> Array:
        return (
            _MEANS[self.link](self.ops, self.eta) if self.link in _MEANS else self.ops.exp(self.log)
        )

    @cached_property
    def log(self) -> Array:
        if self.link in _MEANS:
            return self.ops.log(self.value)
        return _LOG_MEANS[self.link](self.ops, self.eta)

    @cached_property
    def log_complement(self) -> Array:
        """log(1 - mean)."""
        if self.link in _COMPLEMENT_LINKS:
            return _LOG_MEANS[_COMPLEMENT_LINKS[self.link]](self.ops, -self.eta)
        return self.ops.log(-self.ops.expm1(self.eta) if self.link == "log" else 1 - self.value)


def _multiply_log(factor: Array, logarithm: Array) -> Array:
    return factor * np.where(factor == 0, 0, logarithm)


def _compute_binomial_log_prob(
    ops: Arithmetic, y: Array, w: Array, log_p: Array, log_q: Array
) -> Array:
    log_coefficient = -ops.log1p(w) - ops.log_beta(w * y + 1, w * (1 - y) + 1)
    return np.where((y > 0) & (y < 1), log_coefficient, 0) + w * (
        _multiply_log(y, log_p) + _multiply_log(1 - y, log_q)
    )


def binomial(ops: Arithmetic, y: Array, w: Array, mean: Mean) -> Array:
    return _compute_binomial_log_prob(ops, y, w, mean.log, mean.log_complement)


def psychometric(
    ops: Arithmetic, y: Array, w: Array, mean: Mean, guess: Array, lapse: Array
) -> Array:
    amplitude = 1 - guess - lapse
    p, q = guess + amplitude * mean.value, lapse + amplitude * ops.exp(mean.log_complement)
    return _compute_binomial_log_prob(ops, y, w, ops.log(p), ops.log(q))


def poisson(ops: Arithmetic, y: Array, w: Array, mean: Mean) -> Array:
    return w * (_multiply_log(y, mean.log) - mean.value - ops.log_gamma(y + 1))


def negative_binomial(ops: Arithmetic, y: Array, w: Array, mean: Mean, theta: Array) -> Array:
    log_coefficient = -ops.log_beta(theta, y + 1) - ops.log(theta + y)
    shrinkage = (theta + y) * ops.log1p(mean.value / theta)
    return w * (log_coefficient + _multiply_log(y, mean.log - ops.log(theta)) - shrinkage)


def gaussian(ops: Arithmetic, y: Array, w: Array, mean: Mean, scale: Array) -> Array:
    return -(w * ((y - mean.value) / scale) ** 2 + ops.log(2 * math.pi * scale**2 / w)) / 2


def gamma(ops: Arithmetic, y: Array, w: Array, mean: Mean, shape: Array) -> Array:
    log_z = ops.log(w * shape * y) - mean.log
    return w * shape * log_z - ops.exp(log_z) - ops.log_gamma(w * shape) - ops.log(y)


def inverse_gaussian(ops: Arithmetic, y: Array, w: Array, mean: Mean, dispersion: Array) -> Array:
    squares = w * (y * ops.exp(-mean.log) - 1) ** 2 / (dispersion * y)
    return -(squares + ops.log(2 * math.pi * dispersion * y**3 / w)) / 2


def tweedie(ops: Arithmetic, y: Array, w: Array, mean: Mean, dispersion: Array) -> Array:
    """At power 1.5 the gamma draws are exponential, and the series is a Bessel function."""
    rate, sqrt_mean, sqrt_y = (
        2 * w / dispersion,
        ops.exp(mean.log / 2),
        np.where(y > 0, y, 1) ** 0.5,
    )
    log_normalizer = ops.log(rate / sqrt_y * ops.i1e(2 * rate * sqrt_y))
    squared_distance = (sqrt_mean - sqrt_y) ** 2 * ops.exp(-mean.log / 2)
    return np.where(y > 0, log_normalizer - rate * squared_distance, -rate * sqrt_mean)


def beta(ops: Arithmetic, y: Array, w: Array, mean: Mean, precision: Array) -> Array:
    a, b = precision * mean.value, precision * ops.exp(mean.log_complement)
    return w * ((a - 1) * ops.log(y) + (b - 1) * ops.log1p(-y) - ops.log_beta(a, b))


def laplace(ops: Arithmetic, y: Array, w: Array, mean: Mean, scale: Array) -> Array:
    return ops.log(w / (2 * scale)) - w * abs(y - mean.value) / scale


def student_t(ops: Arithmetic, y: Array, w: Array, mean: Mean, scale: Array, df: Array) -> Array:
    log_normalizer = -ops.log_beta(df / 2, 0.5) - ops.log(df) / 2 - ops.log(scale)
    return w * (log_normalizer - (df + 1) / 2 * ops.log1p(((y - mean.value) / scale) ** 2 / df))


def huber(ops: Arithmetic, y: Array, w: Array, mean: Mean, scale: Array) -> Array:
    z = abs(y - mean.value) / scale
    loss = np.where(z < HUBER_K, z * z / 2, HUBER_K * (z - HUBER_K / 2))
    return -w * (loss + ops.log(scale * _HUBER_NORMALIZER))


def weibull(ops: Arithmetic, y: Array, w: Array, mean: Mean, shape: Array) -> Array:
    z = shape * (ops.log(y) - mean.log)
    return w * (ops.log(shape / y) + z - ops.exp(z))
