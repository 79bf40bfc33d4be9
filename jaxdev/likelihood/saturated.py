"""Find each row's saturated log-density numerically, for families that have no formula for it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdev.arrays import Array, PyTree, select_tree
from jaxdev.configuration import custom_jvp
from jaxdev.numerics.autodiff import compute_derivatives, compute_sparse_jvp

_MAX_ITERATIONS = 100
# At an interior maximum, the Newton step is below this fraction of the link's unit.
_INTERIOR_STEP = 1e-3


class _RowProblem(NamedTuple):
    family: Any
    y: Array
    aux: dict[str, Array]

    def log_prob(self, eta: Array) -> Array:
        return self.family.log_prob(self.y, eta, self.aux)


class _TrustRegionState(NamedTuple):
    eta: Array
    value: Array
    score: Array
    step: Array
    radius: Array
    iteration: Array


def compute_max_log_prob(family: Any, y: Array, eta: Array, aux: dict[str, Array]) -> Array:
    """The maximum of each row's `family.log_prob` over its predictor, whose fit is `eta`."""
    problem = _RowProblem(family, y, aux)
    constant_problem, fitted = jax.lax.stop_gradient((problem, eta))
    best, value = _find_maximum(constant_problem, fitted)
    return _attach_value_derivative(problem, _attach_derivative(problem, best, fitted), value)


@custom_jvp
def _attach_value_derivative(problem: _RowProblem, best: Array, value: Array) -> Array:
    """`value`, which equals `problem.log_prob(best)`."""
    return value


def _differentiate_value(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    return compute_sparse_jvp(lambda at: at[0].log_prob(at[1]), primals[:2], tangents[:2])


_attach_value_derivative.defjvp(_differentiate_value, symbolic_zeros=True)


@custom_jvp
def _attach_derivative(problem: _RowProblem, best: Array, fitted: Array) -> Array:
    return best


def _differentiate_maximum(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    problem, _, fitted = primals
    best = _attach_derivative(*primals)
    # A supremum at infinity, or on the boundary of the domain, has a derivative of 0.
    score, curvature = jax.lax.stop_gradient(compute_derivatives(problem.log_prob, best)[1:])
    unit = problem.family.link.get_predictor_unit(best)
    is_interior = abs(score) < -curvature * _INTERIOR_STEP * unit
    eta = jnp.where(is_interior, best, fitted)
    (_, curvature), (score_tangent, _) = compute_sparse_jvp(
        lambda perturbed: compute_derivatives(perturbed.log_prob, eta)[1:], problem, tangents[0]
    )
    tangent = score_tangent / jnp.where(is_interior, -curvature, 1.0)
    return best, jnp.where(is_interior, tangent, 0.0)


_attach_derivative.defjvp(_differentiate_maximum, symbolic_zeros=True)


def _compute_newton_step(score: Array, curvature: Array) -> Array:
    return jnp.where(curvature < 0, -score / curvature, score * jnp.inf)


def _exceeds_rounding(step: Array, score: Array, value: Array) -> Array:
    return step * score > 1e-14 * (1 + abs(value))


def _find_maximum(problem: _RowProblem, fitted: Array) -> tuple[Array, Array]:
    """The best predictors, and their log-densities."""
    # A response on an end of the link's range, such as a count of 0, starts far in that direction.
    low, high = problem.family.link.mean_range or (-jnp.inf, jnp.inf)
    start = problem.family.link.compute_predictor(jnp.clip(problem.y, low + 1e-17, high - 1e-16))
    if not problem.family.may_peak_at_response:
        return _run_trust_region(problem, start, fitted)
    value, score, curvature = compute_derivatives(problem.log_prob, start)
    is_maximum = value >= problem.log_prob(fitted)
    is_maximum &= ~_exceeds_rounding(_compute_newton_step(score, curvature), score, value)
    # XLA vectorises a sum of numbers, but not `all`.
    is_done = jnp.where(is_maximum, 0.0, 1.0).sum() == 0
    start, value = (jnp.broadcast_to(a, is_maximum.shape) for a in (start, value))

    def search(state: PyTree) -> PyTree:
        # Unless `y` depends on the state, XLA computes its terms even if the loop never runs.
        unhoisted = problem._replace(y=jnp.where(state[1], jnp.nan, problem.y))
        return _run_trust_region(unhoisted, state[0][0], fitted), jnp.array(True)

    # Under `vmap` a `cond` runs both branches, while a loop runs only if some member needs it.
    return jax.lax.while_loop(lambda state: ~state[1], search, ((start, value), is_done))[0]


def _run_trust_region(problem: _RowProblem, start: Array, fitted: Array) -> tuple[Array, Array]:
    """Newton's method within a trust radius for all rows, from the better of two predictors.

    The first two iterations evaluate those, so that the density is traced only once.
    """

    def take_step(state: _TrustRegionState) -> _TrustRegionState:
        is_initial = state.iteration < 2
        trial = jnp.where(state.iteration == 0, start, fitted)
        trial = jnp.where(is_initial, trial, state.eta + state.step)
        value, score, curvature = compute_derivatives(problem.log_prob, trial)
        is_better = (value > state.value) & (is_initial | (state.step != 0))
        radius = jnp.maximum(state.radius, jnp.where(is_initial, 0.0, 2 * abs(state.step)))
        step = jnp.clip(_compute_newton_step(score, curvature), -radius, radius)
        accepted = _TrustRegionState(trial, value, score, step, radius, None)
        step = jnp.where(is_initial, state.step, state.step / 4)
        radius = jnp.where(is_initial, state.radius, abs(step))
        rejected = state._replace(step=step, radius=radius, iteration=None)
        new = select_tree(is_better, accepted, rejected)
        step = jnp.where(_exceeds_rounding(new.step, new.score, new.value), new.step, 0.0)
        return new._replace(step=step, iteration=state.iteration + 1)

    def is_active(state: _TrustRegionState) -> Array:
        has_step = (state.step != 0).any()
        return (state.iteration < 2) | (has_step & (state.iteration <= _MAX_ITERATIONS))

    distance = jnp.where(jnp.isfinite(start), abs(start - fitted), 0.0)
    radius = distance + problem.family.link.get_predictor_unit(fitted)
    zeros = jnp.zeros(jnp.broadcast_shapes(*map(jnp.shape, (radius, *problem.aux.values()))))
    initial = _TrustRegionState(fitted + zeros, zeros - jnp.inf, zeros, zeros, radius + zeros, 0)
    last = jax.lax.while_loop(is_active, take_step, initial)
    return last.eta, last.value
