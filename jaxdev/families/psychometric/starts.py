"""The starts of a psychometric search, and the closed-form fits of a step and of a constant.

A level is a distinct value of the predictor. The pilot is the point that the starts derive from.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array
from jaxdev.families.psychometric.curve import PsychometricCurve
from jaxdev.likelihood.family import AuxValues
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics import streams
from jaxdev.numerics.linalg import compute_inverse_cholesky, restrict_matrix
from jaxdev.numerics.special import log, multiply_log

#: An intercept and a slope. More coefficients mean several conditions, and form one vector.
MAX_SCALAR_COEFFICIENTS = 2
#: The number of starts that every member tries, and the start that is nearest to the best step.
MIN_START_COUNT, STEEPEST_START_INDEX = 5, 2
# The rank of a step function and a steepness, from 0 (the pilot's slope) to 1 (almost the step).
# They are ordered by how often they find, in simulations, a maximum that the earlier ones miss.
_SMOOTHED_STEP_STARTS = (
    (0, 1.0), (0, 0.7), (1, 0.25), (2, 1.0), (0, 0.25),
    (0, 0.5), (1, 0.7), (2, 0.5), (3, 0.25), (3, 0.5),
)  # fmt: skip
_STEP_COUNT = 1 + max(rank for rank, _ in _SMOOTHED_STEP_STARTS)
# A factor on the pilot's predictor, and the fraction of its range at which each rate starts.
_SCALED_STARTS = ((2.2, 0.3), (3.5, 1.0))
# A curve that is pinned near a level can have a maximum at any steepness.
_PINNED_STARTS = tuple((4.0**power, 0.6) for power in range(1, 9))
_RANDOM_STARTS_PER_COLUMN, _MAX_RANDOM_STARTS = 4, 32
# At a rate of 0, one outlying response would dominate the first step from a steep start.
_MIN_RATE_FRACTION = 0.06
# The sigmoid's distance from its asymptotes at the steepest start, and at a step function.
_START_TAIL, _SATURATED_TAIL = 0.01, 1e-14
_MAX_LOCATIONS, _MAX_COMPARISONS = 512, 2**22
# Predictors that differ by rounding error are one level.
_LEVEL_TOLERANCE = 1e-11


class StepFits(NamedTuple):
    """Step functions that jump at one level, and take an intermediate value at that level."""

    #: The negative log-likelihood, less constants.
    loss: Array
    location: Array
    #: 1 if the function increases with the predictor, and else -1.
    sign: Array
    #: The intermediate value, as a fraction of the jump.
    height: Array
    #: The distances to the adjacent levels on the function's lower and upper side.
    gap_below: Array
    gap_above: Array
    rates: AuxValues


def _count_outcomes(obs: MaskedObservations) -> Array:
    """Successes and failures, as (2, rows)."""
    return jnp.stack([obs.weigh(obs.y), obs.weigh(1 - obs.y)])


def _compute_binomial_loss(counts: Array, probability: Array) -> Array:
    """The negative log-likelihood of events and non-events, less constants."""
    probability += jnp.zeros_like(counts[0])
    event_loss = -multiply_log(counts[0], log(probability))
    return event_loss - multiply_log(counts[1], log(1 - probability))


def _estimate_probability(counts: Array, low: Array, high: Array) -> Array:
    """The maximum-likelihood probability between `low` and `high`."""
    return jnp.clip(counts[0] / (counts[0] + counts[1] + 1e-300), low, high)


def _select_locations(obs: MaskedObservations, eta: Array) -> Array:
    """Every row's predictor, or a systematic sample of them if there are many rows."""
    size = min(_MAX_LOCATIONS, max(_MAX_COMPARISONS // len(eta), 16))
    if len(eta) <= size:
        return eta
    stride = (obs.mask(obs.row_index).max() + 1) / size
    return eta[(jnp.arange(size) * jnp.maximum(stride, 1)).astype(int)]


def _find_smallest_losses(losses: Array) -> Array:
    """The indices of the `_STEP_COUNT` smallest distinct losses."""
    losses, floor, indices = jnp.minimum(losses, 1e300), jnp.array(-jnp.inf), []
    for _ in range(_STEP_COUNT):
        remaining = jnp.where(losses > floor, losses, jnp.inf)
        indices.append(remaining.argmin())
        floor = remaining.min() + 1e-9
    return jnp.stack(indices)


def _fit_steps(
    obs: MaskedObservations, eta: Array, family: PsychometricCurve, held_rates: Array, free: Array
) -> StepFits:
    """The best step functions of either sign, each with its optimal `free` rates."""
    locations, counts = _select_locations(obs, eta), _count_outcomes(obs)
    gaps = eta[None] - locations[:, None]
    left, level, right = (
        jnp.stack([(mask * part[None]).sum(-1) for part in counts])
        for mask in (
            gaps < -_LEVEL_TOLERANCE,
            abs(gaps) <= _LEVEL_TOLERANCE,
            gaps > _LEVEL_TOLERANCE,
        )
    )
    # The last axis has the increasing steps, then the decreasing ones. Guesses are the successes
    # below a step, and lapses are the failures above it.
    events = {"guess": jnp.hstack([left, right]), "lapse": jnp.hstack([right, left])[::-1]}
    rates, level = family.merge_rates(held_rates), jnp.hstack([level, level])
    for k, (name, constraint) in enumerate(family.auxiliary_parameters.items()):
        estimate = _estimate_probability(events[name], constraint.low, constraint.high)
        rates[name] = jnp.where(free[k], estimate, rates[name])
    low, high = family.get_asymptotes(rates)
    middle = _estimate_probability(level, low, high)
    loss = _compute_binomial_loss(level, middle)
    loss += sum(_compute_binomial_loss(events[name], rates[name]) for name in events)

    best = _find_smallest_losses(loss)
    location = jnp.hstack([locations, locations])[best]
    sign = jnp.where(best < len(locations), 1.0, -1.0)
    signed_gaps = sign[:, None] * (eta[None] - location[:, None])
    gap_below, gap_above = (
        jnp.where(obs.is_present[None] & (gap > _LEVEL_TOLERANCE), gap, jnp.inf).min(-1)
        for gap in (-signed_gaps, signed_gaps)
    )
    height = ((middle - low) / (high - low))[best]
    estimates = {name: rates[name][best] for name in family.auxiliary_parameters}
    return StepFits(loss[best], location, sign, height, gap_below, gap_above, estimates)


class StartGenerator:
    """Derives points (working coefficients, then rates) from the predictor of a `pilot` point."""

    def __init__(
        self, obs: MaskedObservations, family: PsychometricCurve, free: Array, pilot: Array
    ) -> None:
        self.obs, self.family, self.pilot = obs, family, pilot
        size, weights = obs.design.size, obs.weigh(1.0)
        self.free_coef, self.free_rates, self.rates = free[:size], free[size:], pilot[size:]
        gram = restrict_matrix(obs.design.compute_gram(weights), self.free_coef)
        self.factor = compute_inverse_cholesky(gram).matrix
        # A pilot with a slope of exactly 0 would have only one level.
        self.eta = obs.design.matvec(pilot[:size] + 1e-6 * self.free_coef) + obs.offset
        bounds = [(rate.low, rate.high) for rate in family.auxiliary_parameters.values()]
        self.min_rates, self.max_rates = np.reshape(bounds, (-1, 2)).T
        self.normalized_weights = weights / weights.sum()
        self.min_slope = jnp.maximum(1.0, 1 / self._compute_std(self.eta))
        self.steps = _fit_steps(obs, self.eta, family, self.rates, self.free_rates)
        targets = jnp.ones(len(self.eta)), self.eta, obs.offset
        self.projections = [self._regress_on_design(values) for values in targets]

    def _subtract_mean(self, values: Array) -> Array:
        return values - self.normalized_weights @ values

    def _compute_std(self, values: Array) -> Array:
        return jnp.sqrt(self.normalized_weights @ self._subtract_mean(values) ** 2) + 1e-9

    def _interpolate_rates(self, fractions: Array) -> Array:
        return self.min_rates + fractions * (self.max_rates - self.min_rates)

    def _regress_on_design(self, values: Array) -> Array:
        sums = self.obs.design.rmatvec(self.obs.weigh(values))
        return self.factor @ (jnp.where(self.free_coef, sums, 0.0) @ self.factor)

    def _make_point(self, coef: Array, rates: Array) -> Array:
        return jnp.append(coef, jnp.where(self.free_rates, rates, self.rates))

    def _rescale_pilot(self, value: Array, slope: Array, location: Array, rates: Array) -> Array:
        """The point whose predictor is closest to `value + slope * (eta - location)`."""
        one, eta, offset = self.projections
        return self._make_point(value * one + slope * (eta - location * one) - offset, rates)

    def _smooth_step(self, rank: Array, steepness: Array, tail: float = _START_TAIL) -> Array:
        """At `steepness` 1, the levels adjacent to the step are within `tail` of the asymptotes."""
        step = jax.tree.map(lambda values: values[rank], self.steps)
        fractions = jnp.stack([tail, jnp.clip(step.height, 5 * tail, 1 - 5 * tail), 1 - tail])
        low, middle, high = self.family.link.compute_predictor(fractions)
        max_slope = jnp.maximum((middle - low) / step.gap_below, (high - middle) / step.gap_above)
        ratio = jnp.maximum(max_slope / self.min_slope, 2.0)
        slope = step.sign * self.min_slope * jnp.exp(steepness * log(ratio))
        rates = jnp.array(list(step.rates.values()))
        if tail > _SATURATED_TAIL:
            rates = jnp.maximum(rates, self._interpolate_rates(_MIN_RATE_FRACTION))
        return self._rescale_pilot(middle, slope, step.location, rates)

    def _perturb_pilot(self, key: Array) -> Array:
        """The pilot, scaled and shifted by random amounts that differ between conditions."""
        obs, size = self.obs, len(self.free_coef)
        draws = streams.uniform(key, jnp.arange(2 * size + len(self.rates)))

        def make_perturbation(uniforms: Array) -> Array:
            values = self._subtract_mean(obs.design.matvec(self.factor @ (uniforms - 0.5) ** 3))
            return values / self._compute_std(values)

        gain, shift = make_perturbation(draws[:size]), make_perturbation(draws[size : 2 * size])
        eta = jnp.exp(0.5 + jnp.clip(gain, -1.5, 1.5)) * (self.eta + 0.7 * shift)
        rates = self._interpolate_rates(draws[2 * size :])
        return self._make_point(self._regress_on_design(eta - obs.offset), rates)

    def generate_starts(self, seed: Array) -> Array:
        """The pilot and the starts that derive from it, as the rows of a matrix."""
        ranks, steepness = (np.array(part) for part in zip(*_SMOOTHED_STEP_STARTS, strict=True))
        smoothed_steps = jax.vmap(self._smooth_step)(ranks, steepness)
        factors, fractions = np.transpose(_SCALED_STARTS + _PINNED_STARTS * self.family.is_pinned)
        rates = jax.vmap(self._interpolate_rates)(fractions)
        scaled = jax.vmap(self._rescale_pilot, (None, 0, None, 0))(0.0, factors, 0.0, rates)
        points = [self.pilot[None], scaled[:1], smoothed_steps, scaled[1:]]
        if (size := len(self.free_coef)) > MAX_SCALAR_COEFFICIENTS:
            count = min(_RANDOM_STARTS_PER_COLUMN * size, _MAX_RANDOM_STARTS)
            keys = streams.split(streams.split(np.uint64(0), seed), jnp.arange(count))
            points.append(jax.vmap(self._perturb_pilot)(keys))
        return jnp.concatenate(points)

    def fit_step(self) -> tuple[Array, Array]:
        """A curve that equals the best step function up to rounding, and that function's loss."""
        return self._smooth_step(0, 1.0, _SATURATED_TAIL), self.steps.loss[0]

    def fit_constant(self) -> tuple[Array, Array, Array]:
        """The best constant curve, its loss, and whether it lies on an asymptote."""
        family, counts = self.family, _count_outcomes(self.obs).sum(1)
        rates = jnp.where(self.free_rates, self.min_rates, self.rates)
        low, high = family.get_asymptotes(family.merge_rates(rates))
        mean = _estimate_probability(counts, low, high)
        height = jnp.clip((mean - low) / (high - low), _SATURATED_TAIL, 1 - _SATURATED_TAIL)
        point = self._rescale_pilot(family.link.compute_predictor(height), 0.0, 0.0, rates)
        return point, _compute_binomial_loss(counts, mean), (mean <= low) | (mean >= high)
