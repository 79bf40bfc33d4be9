"""Least-squares fits that leave out rows of high leverage, as starts for a robust search.

With many columns, almost every random subset of rows contains an outlier. Each fit here begins with
a subset that is chosen by the design, and improves it by concentration steps, as the deterministic
MCD of Hubert, Rousseeuw and Verdonck (2012) does. The subsets are: all rows; those near the
columns' robust centres; and those with a low projection on a direction of high skewness, such as a
cluster of outliers causes. Smooth weights replace quantiles, which are not sums over rows.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array
from jaxdev.execution import Rows
from jaxdev.likelihood import objective
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics import streams
from jaxdev.numerics.linalg import compute_inverse_cholesky, restrict_matrix

#: All rows, central rows, and then skewed directions: from leverages, residuals and random rows.
START_COUNT = 8
_LOCATION_STEP_COUNT = 8
_POWER_STEP_COUNT = 5
_CONCENTRATION_STEP_COUNT = 4
# A column of ties has a scale of 0, and must not dominate the distance.
_MAX_SQUARED_SCORE = 100.0
# Trimmed rows still determine what the others cannot, such as a level that they lack.
_MIN_WEIGHT = 1e-7


class _Regression(NamedTuple):
    """A weighted least-squares fit of the linearised model."""

    step: Array
    #: R with R R' the inverse of the mean of x x'.
    factor: Array
    variance: Array


class _Subset(NamedTuple):
    """The quantities that select the rows of start `index`, in concentration step `step_index`."""

    index: Array
    step_index: Array
    location: tuple[Array, Array]
    direction: Array
    regression: _Regression


class _LinearizedRows(NamedTuple):
    """A block of rows, with the model linearised at the initial point."""

    obs: MaskedObservations
    #: The residual on the scale of the predictor, and its weight.
    residual: Array
    weight: Array


def _linearize_rows(obs: MaskedObservations, point: Array, family: Family) -> _LinearizedRows:
    eta, _ = objective.split_point(obs, point)
    derivative = family.link.mean_derivative(eta)
    residual = obs.mask((obs.y - family.link.mean(eta)) / derivative)
    return _LinearizedRows(obs, residual, obs.weigh(derivative**2))


def _sum_columns(block: _LinearizedRows, location: tuple[Array, Array]) -> Array:
    """Sums for one step towards each column's Cauchy location and squared scale."""
    obs, (center, variance) = block.obs, location
    is_present = obs.is_present[:, None]
    deviation = jnp.where(is_present, obs.design.X - center[None], 0.0)
    weights = jnp.where(is_present, 1 / (1 + deviation**2 / variance[None]), 0.0)
    return jnp.stack([(weights * term).sum(0) for term in (1.0, deviation, deviation**2)])


def _update_location(location: tuple[Array, Array], sums: Array) -> tuple[Array, Array]:
    shift, squares = sums[1] / sums[0], sums[2] / sums[0]
    return location[0] + shift, jnp.maximum(squares - shift**2, 1e-16 * squares + 1e-300)


def _compute_scores(block: _LinearizedRows, regression: _Regression) -> tuple[Array, Array]:
    """Each row's squared Mahalanobis distance in the design, and its squared residual score."""
    design = block.obs.design.to_matrix()
    residual = block.residual - design @ regression.step
    return jnp.square(design @ regression.factor).sum(1), residual**2 / regression.variance


def _compute_distances(block: _LinearizedRows, subset: _Subset) -> Array:
    obs, (center, variance) = block.obs, subset.location
    scores = jnp.square(obs.design.X - center[None]) / variance[None]
    central_distances = jnp.minimum(scores, _MAX_SQUARED_SCORE).sum(1)
    skewed_distances = jnp.exp(jnp.clip(4 * obs.design.matvec(subset.direction), -20, 20))
    initial = jnp.where(subset.index == 1, central_distances, skewed_distances)
    is_first = (subset.step_index == 0) & (subset.index > 0)
    distances = jnp.where(is_first, initial, sum(_compute_scores(block, subset.regression)))
    return jnp.where(distances > 1e-300, distances, 1e-300)


def _sum_log_distances(block: _LinearizedRows, subset: _Subset) -> Array:
    return block.obs.mask(jnp.log(_compute_distances(block, subset))).sum()


def _sum_moments(block: _LinearizedRows, trim_weights: Array = 1.0) -> tuple[Array, ...]:
    weights = block.obs.mask(block.weight * trim_weights)
    gram, sums = block.obs.design.compute_moments(weights, weights * block.residual)
    return gram, sums[0], (weights * block.residual**2).sum(), weights.sum()


def _sum_trimmed_moments(
    block: _LinearizedRows, subset: _Subset, mean_log: Array
) -> tuple[Array, ...]:
    """`_sum_moments` of the rows whose distance is below about its geometric mean."""
    ratio = _compute_distances(block, subset) / jnp.exp(mean_log)
    return _sum_moments(block, 1 / (1 + ratio**6) + _MIN_WEIGHT)


def _solve_regression(sums: tuple[Array, ...], free: Array) -> _Regression:
    gram, score, squares = (term / sums[3] for term in sums[:3])
    factor = compute_inverse_cholesky(restrict_matrix(gram, free)).matrix
    factor = jnp.where(free[:, None], factor, 0.0)
    whitened = score @ factor
    variance = jnp.maximum(squares - whitened @ whitened, 1e-14 * squares + 1e-300)
    return _Regression(factor @ whitened, factor, variance)


def _sum_skewness(block: _LinearizedRows, subset: _Subset, row_count: Array) -> Array:
    """Sums for the regression of the squared projections, or at first of a seed, on the design."""
    obs = block.obs
    draws = streams.uniform(streams.split(np.uint64(1), obs.row_index), subset.index)
    distance, residual = _compute_scores(block, subset.regression)
    random_seed = (1 + draws * row_count) ** -4
    seed = jnp.select([subset.index == 2, subset.index == 3], [distance, residual], random_seed)
    target = jnp.where(subset.step_index == 0, seed, obs.design.matvec(subset.direction) ** 2)
    weights = jnp.stack([obs.mask(block.weight * target), block.weight])
    return jnp.stack([jnp.append(obs.design.rmatvec(vector), vector.sum()) for vector in weights])


def _update_direction(subset: _Subset, sums: Array) -> _Subset:
    factor = subset.regression.factor
    whitened = (sums[0, :-1] - sums[1, :-1] * sums[0, -1] / sums[1, -1]) @ factor
    direction = factor @ whitened / (jnp.linalg.norm(whitened) + 1e-300)
    return subset._replace(direction=direction, step_index=subset.step_index + 1)


def _store_start(starts: Array, subset: _Subset) -> Array:
    return starts.at[subset.index, : len(subset.direction)].add(subset.regression.step)


def _repeat_point(point: Array) -> Array:
    return jnp.tile(point[None], (START_COUNT, 1))


def _count_rows(block: _LinearizedRows) -> tuple[Array, Array]:
    """The number of rows, and a zero for each of the user's columns."""
    return block.obs.mask(1.0).sum(), jnp.zeros(block.obs.design.X.shape[1])


def compute_trimmed_starts(rows: Rows, point: Array, free: Array, family: Family) -> Array:
    """`START_COUNT` points: `point`, with its `free` coefficients refitted to trimmed rows."""
    rows = rows.map(_linearize_rows, point, family)
    row_count, zeros = rows.sum(_count_rows)
    untrimmed_fit = rows.call(_solve_regression, rows.sum(_sum_moments), free)

    def update_location(carry: tuple[tuple[Array, Array], int]) -> tuple[tuple[Array, Array], int]:
        sums = rows.sum(_sum_columns, carry[0])
        return rows.call(_update_location, carry[0], sums), carry[1] + 1

    initial = (zeros, zeros + np.inf), 0
    location, _ = rows.while_loop(
        lambda carry: carry[1] < _LOCATION_STEP_COUNT, update_location, initial
    )

    def update_direction(subset: _Subset) -> _Subset:
        return rows.call(_update_direction, subset, rows.sum(_sum_skewness, subset, row_count))

    def concentrate_subset(subset: _Subset) -> _Subset:
        mean_log = rows.sum(_sum_log_distances, subset) / row_count
        sums = rows.sum(_sum_trimmed_moments, subset, mean_log)
        regression = rows.call(_solve_regression, sums, free)
        return subset._replace(regression=regression, step_index=subset.step_index + 1)

    def add_start(carry: tuple[Array, int]) -> tuple[Array, int]:
        starts, index = carry
        subset = _Subset(index, 0, location, 0 * untrimmed_fit.step, untrimmed_fit)
        subset = rows.while_loop(
            lambda at: (at.step_index < _POWER_STEP_COUNT) & (index > 1), update_direction, subset
        )
        subset = subset._replace(step_index=0)
        subset = rows.while_loop(
            lambda at: at.step_index < _CONCENTRATION_STEP_COUNT, concentrate_subset, subset
        )
        return rows.call(_store_start, starts, subset), index + 1

    starts = rows.call(_repeat_point, point)
    return rows.while_loop(lambda carry: carry[1] < START_COUNT, add_start, (starts, 0))[0]
