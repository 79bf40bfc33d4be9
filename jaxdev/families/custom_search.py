"""Starts for the auxiliary parameters of a custom family, in whatever units the data have."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, select_tree
from jaxdev.engine.initialization import fill_auxiliary_start
from jaxdev.engine.strategy import FitStrategy
from jaxdev.likelihood import objective
from jaxdev.likelihood.family import Family
from jaxdev.numerics.linalg import solve_symmetric
from jaxdev.solvers import newton

# An optimum is a collapsed scale if rounding the predictors costs this much per unit of weight.
_MAX_ROUNDING_ERROR = 1e-2
# The coordinate search's step, in the unconstrained coordinate, such as log(scale).
_STEP_SIZE, _MAX_STEPS = 2.0, 60
# A step must gain this much log-likelihood per unit of weight. That stops it on a plateau, such as
# that of a large df, before the density's rounding error can exceed the true gain.
_MIN_GAIN = 0.05
# The distances of the start, and of the search's limits, from the coordinate of the constant fit.
_MAX_START_DISTANCE, _MAX_DISTANCE = 12.0, 27.0
# The responses at which a density is tested for homogeneity.
_TEST_RESPONSES = np.array([0.15, 0.35, 0.8, 1.5, 2.5])


class _Candidate(NamedTuple):
    point: Array
    value: Array


class _CoordinateSearch(NamedTuple):
    """Rays from `origin` along each direction, with both signs. `best` becomes the next origin."""

    origin: _Candidate
    current: _Candidate
    best: _Candidate
    trial: Array
    ray_index: Array
    step_count: Array
    is_active: Array


def _initialize_search(point: Array) -> _CoordinateSearch:
    """The ray with index -1 only evaluates `point`."""
    origin, count = _Candidate(point, jnp.array(np.float64(np.inf))), jnp.zeros((), jnp.int32)
    return _CoordinateSearch(origin, origin, origin, point, count - 1, count, jnp.array(True))


def _compute_directions(family: Family, free: Array) -> Array:
    """A change of the response's units, if there are several parameters, and then each coordinate.

    The powers of the unit that the parameters carry solve Euler's equation for a homogeneous
    density, at a grid of responses and means. They are 0 if it has no solution.
    """
    count, size = family.coordinate_count, len(free)
    directions = jnp.eye(count, size, size - count)
    if count > 1:
        y, mean = (grid.ravel() for grid in np.meshgrid(_TEST_RESPONSES, _TEST_RESPONSES + 0.1))
        initial = fill_auxiliary_start(family, jnp.full(count, jnp.nan))

        def compute_log_densities(change: Array) -> Array:
            unit, aux = jnp.exp(change[0]), family.decode_aux(initial + change[1:])
            aux |= {column.name: column.padding_value for column in family.columns}
            eta = family.link.compute_predictor(unit * mean)
            return family.unnormalized_log_prob(unit * y, eta, aux) + change[0]

        jacobian = jax.jacfwd(compute_log_densities)(jnp.zeros(count + 1))
        gram = jacobian.T @ jacobian
        powers = -solve_symmetric(gram[1:, 1:], gram[0, 1:])[0]
        residual = jacobian[:, 0] + jacobian[:, 1:] @ powers
        powers = jnp.where(residual @ residual < 1e-6 * gram[0, 0], jnp.round(powers, 3), 0.0)
        directions = jnp.concatenate([(powers @ directions)[None], directions])
    return jnp.where(free[None], directions, 0.0)


def _advance_search(
    search: _CoordinateSearch, value: Array, directions: Array, weight: Array
) -> _CoordinateSearch:
    ray_count = 2 * len(directions)
    trial = _Candidate(search.trial, jnp.where(jnp.isfinite(value), value, jnp.inf))
    is_better = trial.value < search.current.value - _MIN_GAIN * weight
    current = select_tree(is_better, trial, search.current)
    best = select_tree(current.value < search.best.value, current, search.best)
    is_continuing = (is_better | jnp.isinf(current.value)) & (search.ray_index >= 0)
    is_continuing &= search.step_count < _MAX_STEPS

    ray_index = jnp.where(is_continuing, search.ray_index, search.ray_index + 1)
    is_round_over = ray_index == ray_count
    # After a ray of `_MAX_STEPS` the likelihood is unbounded, which Newton's method will report.
    distance = abs(best.point - search.origin.point).max()
    has_moved = (best.value < search.origin.value) & (distance < _STEP_SIZE * _MAX_STEPS)
    # The change of units is applied before any single coordinate is tried.
    updates_origin = is_round_over | (~is_continuing & (ray_index <= 2) & (ray_index != 1))
    origin = select_tree(updates_origin, best, search.origin)
    ray_index %= ray_count
    step = directions[ray_index // 2] * jnp.where(ray_index % 2 == 0, _STEP_SIZE, -_STEP_SIZE)
    return _CoordinateSearch(
        origin,
        select_tree(is_continuing, current, origin),
        best,
        jnp.where(is_continuing, search.trial, origin.point) + step,
        ray_index,
        jnp.where(is_continuing, search.step_count + 1, 0),
        ~is_round_over | has_moved,
    )


def _apply_start(
    start: newton.SearchStart, first: _Candidate, fallback: _Candidate, family: Family
) -> newton.SearchStart:
    """`start`, moved to the results of the coordinate searches and with wider limits."""
    state, settings = start
    size = len(first.point) - family.coordinate_count
    # A parameter without bounds has the data's units, in which no step is too long.
    is_unbounded = np.array(
        [False] * size + [not c.is_bounded for _, c in family.iterate_coordinates()]
    )
    best_point = jnp.where(jnp.isfinite(first.value), first.point, fallback.point)
    center = jnp.where(jnp.isfinite(fallback.value) & ~is_unbounded, fallback.point, best_point)
    # In an exact fit `best_point` has a scale at rounding error, where no Newton step is possible.
    best_point = jnp.clip(best_point, center - _MAX_START_DISTANCE, center + _MAX_START_DISTANCE)
    point = first.point.at[size:].set(best_point[size:])
    settings = settings._replace(
        lower_limit=jnp.minimum(settings.lower_limit, center - _MAX_DISTANCE),
        upper_limit=jnp.maximum(settings.upper_limit, center + _MAX_DISTANCE),
        max_step=jnp.where(is_unbounded, jnp.inf, settings.max_step),
    )
    return newton.initialize_state(point, *fallback, newton.is_running(state)), settings


class CustomStrategy(FitStrategy[Any]):
    """Brings the auxiliary parameters, whose `init` may suit other units, near their estimates.

    Many orders of magnitude away, a scale makes the density overflow, or is past the limit at
    which a search counts as unbounded. A coarse coordinate search therefore runs first.
    """

    def prepare(self, state: newton.State, settings: newton.Settings) -> newton.SearchStart:
        weight = self.summary.weight_sum
        settings = settings._replace(max_rounding_error=_MAX_ROUNDING_ERROR * weight)
        # Of several parameters, one that starts far from its estimate can stop on a plateau.
        if not self.config.is_fallback and self.family.coordinate_count == 1:
            return state, settings
        rows, family = self.rows, self.family
        directions = rows.call(_compute_directions, family, settings.free)

        def take_step(search: _CoordinateSearch) -> _CoordinateSearch:
            value = rows.sum(objective.compute_loss, search.trial, family)
            return rows.call(_advance_search, search, value, directions, weight)

        def run_search(point: Array) -> _Candidate:
            initial = rows.call(_initialize_search, point)
            return rows.while_loop(lambda search: search.is_active, take_step, initial).best

        first, fallback = run_search(state.trial), run_search(state.point)
        return rows.call(_apply_start, (state, settings), first, fallback, family)
