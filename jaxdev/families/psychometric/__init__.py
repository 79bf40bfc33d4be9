"""`jd.Psychometric` and its variants. `curve` has the likelihood, and `search` maximises it."""

import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, get_namespace, is_traced
from jaxdev.errors import require_choice
from jaxdev.families.counts import Bernoulli
from jaxdev.families.psychometric.curve import (
    LOG_ZERO,
    MIN_PROBABILITY,
    RATE_NAMES,
    PsychometricCurve,
)
from jaxdev.families.psychometric.search import PsychometricStrategy
from jaxdev.likelihood.constraints import ClosedConstraint, Constraint
from jaxdev.likelihood.family import AuxValues, Family, format_parameter
from jaxdev.likelihood.links import Pair, compute_sigmoid_fraction
from jaxdev.numerics.special import log

SIGMOIDS = {"logistic": "logit", "normal": "probit", "gumbel": "cloglog", "weibull": "cloglog"}


def _validate_rate(rate: Any, name: str) -> Any:
    """A fixed rate as floats, or an estimated one as a constraint that includes its bounds."""
    if isinstance(rate, Constraint):
        if not 0 <= rate.low < rate.high <= 1:
            raise ValueError(
                f"The bounds of `{name}` must lie between 0 and 1; got {rate.low:g} and "
                f"{rate.high:g}. Try jd.bounded(0.02, 0.0, 0.1)."
            )
        if is_traced(rate) or np.ndim(rate.init):
            raise ValueError(f"The start of `{name}` must be one concrete number.")
        return ClosedConstraint(float(rate.init), rate.low, rate.high)
    if is_traced(rate):
        return rate
    array = np.array(rate)
    if array.dtype.kind not in "iuf" or not np.all((array >= 0) & (array < 1)):
        raise ValueError(
            f"`{name}` must be a probability of at least 0 and below 1, or jd.bounded(start, low, "
            f"high) to estimate it; got {rate!r}."
        )
    return array.astype(float) if array.ndim else float(array)


class Psychometric(PsychometricCurve):
    """Successes in trials, with P = guess + (1 - guess - lapse) * sigmoid(predictor).

    `sigmoid` is `"logistic"`, `"normal"` or `"gumbel"`, which is 1 - exp(-exp(z)). Each rate is a
    number, or `jd.bounded(start, low, high)` to estimate it; the estimate may lie on a bound. With
    m alternatives, `guess` is 1 / m.

    >>> import jaxdev as jd
    >>> jd.Psychometric("normal", guess=0.5, lapse=jd.bounded(0.02, 0.0, 0.1))
    Psychometric(sigmoid='normal', guess=0.5, lapse=bounded(0.02, 0, 0.1))
    """

    can_pin_curve = True

    def __init__(self, sigmoid: str = "logistic", guess: Any = 0.0, lapse: Any = 0.0) -> None:
        sigmoid = sigmoid.lower() if isinstance(sigmoid, str) else sigmoid
        require_choice("sigmoid", sigmoid, SIGMOIDS)
        if sigmoid == "weibull" and not isinstance(self, Weibull):
            raise ValueError(
                'The Weibull is the gumbel in log x. Use sigmoid="gumbel" with log(x) in the '
                "formula, or call jd.psychometric."
            )
        super().__init__(SIGMOIDS[sigmoid])
        rates = {"guess": _validate_rate(guess, "guess"), "lapse": _validate_rate(lapse, "lapse")}
        estimated = {name: rate for name, rate in rates.items() if isinstance(rate, Constraint)}
        total = sum(rate.high if name in estimated else rate for name, rate in rates.items())
        if not is_traced(total) and np.any(total > 1 if estimated else total >= 1):
            raise ValueError(
                f"`guess` and `lapse` can add up to {np.max(total):g}, which leaves no room "
                "between the asymptotes. The sum of their upper bounds must not exceed 1."
            )
        self._set_fields(
            sigmoid=sigmoid,
            _estimated_rates=tuple(estimated.items()),
            _zero_rates=tuple(
                k for k, v in rates.items() if isinstance(v, numbers.Real) and v == 0
            ),
            **rates | dict.fromkeys(estimated),
        )

    def get_fit_strategy(self) -> Any:
        return PsychometricStrategy

    def specialize_single_trials(self) -> Family:
        family = object.__new__(_BernoulliPsychometric)
        family._set_fields(**vars(self))
        return family

    def pin_curve(self, level: Array) -> Family:
        family = object.__new__(_PinnedPsychometric)
        family._set_fields(**vars(self), level=level)
        return family

    def __repr__(self) -> str:
        rates = self.fixed_parameters | self.auxiliary_parameters
        fields = ", ".join(f"{name}={format_parameter(rates[name])}" for name in RATE_NAMES)
        return f"Psychometric(sigmoid={self.sigmoid!r}, {fields})"


class _BernoulliPsychometric(Psychometric, Bernoulli):
    """One trial in each row."""

    def observed_log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        if self._zero_rates:
            return self.unnormalized_log_prob(y, eta, aux)
        # Only the observed outcome's probability needs a logarithm.
        floor = jnp.where(y > 0, aux["guess"], aux["lapse"])
        fraction = jnp.where(y > 0, *self.link.probabilities(eta))
        return log(floor + (1 - aux["guess"] - aux["lapse"]) * fraction + MIN_PROBABILITY)


class Weibull(Psychometric):
    """The gumbel on the logarithm of the stimulus, which `jd.psychometric` takes."""

    has_log_design = True

    def transform_design(self, X: Array) -> Array:
        xp = get_namespace(X)
        with np.errstate(divide="ignore"):
            return xp.where(X == 0, LOG_ZERO, xp.log(xp.maximum(xp.where(X == 0, 1.0, X), 0.0)))


class _PinnedPsychometric(Psychometric):
    """The curve that has the probability `level` where the predictor is 0, whatever its rates."""

    leaf_names = (*RATE_NAMES, "level")
    is_pinned = True
    level: Array

    def _shift_predictor(self, eta: Array, aux: AuxValues) -> Array:
        return eta + self.link.compute_predictor(compute_sigmoid_fraction(self.level, aux))

    def log_probabilities(self, eta: Array, aux: AuxValues) -> Pair:
        return super().log_probabilities(self._shift_predictor(eta, aux), aux)

    def mean(self, eta: Array, aux: AuxValues) -> Array:
        return super().mean(self._shift_predictor(eta, aux), aux)

    def specialize_single_trials(self) -> Family:
        return self
