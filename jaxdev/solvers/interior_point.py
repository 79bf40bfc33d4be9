"""Least absolute deviations, by a primal-dual interior-point method and an exact last step.

Each residual is `positive - negative`, both above 0, and has a dual value within 1 of `tilt`, which
is stored as its slacks from the two bounds. Steps are Mehrotra's predictor and corrector; for this
use of them see Portnoy and Koenker (1997).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.design.dense import Design
from jaxdev.numerics.linalg import compute_inverse_cholesky, restrict_matrix
from jaxdev.numerics.special import log
from jaxdev.solvers import newton

_FRACTION_TO_BOUNDARY = 0.9995
# The duality gap that ends the search, per unit of `tol`, as a fraction of a typical residual.
_GAP_TOLERANCE = 1e-4
# Added to each row's inverse weight, as a fraction of a typical residual. Without it the weights of
# exactly fitted rows grow until rounding hides an edge along which the loss decreases slowly.
_REGULARIZATION = 1e-7
_DUAL_FEASIBILITY_TOLERANCE = 1e-10


class _Iterate(NamedTuple):
    coef: Array
    positive: Array
    negative: Array
    upper_slack: Array
    lower_slack: Array

    @property
    def inverse_weights(self) -> Array:
        return self.positive / self.upper_slack + self.negative / self.lower_slack

    @property
    def duality_gaps(self) -> Array:
        return (self.positive * self.upper_slack + self.negative * self.lower_slack) / 2


class _State(NamedTuple):
    iterate: _Iterate
    typical_residual: Array
    is_optimal: Array
    iterations: Array


class _LinearProgram(NamedTuple):
    design: Design
    target: Array
    weights: Array
    free: Array
    tilt: Array

    def compute_dual(self, iterate: _Iterate) -> Array:
        return (iterate.lower_slack - iterate.upper_slack) / 2 + self.tilt

    def compute_mean(self, values: Array) -> Array:
        return (self.weights * values).sum() / self.weights.sum()

    def rmatvec(self, values: Array) -> Array:
        return jnp.where(self.free, self.design.rmatvec(self.weights * values), 0.0)

    def make_solver(self, row_weights: Array) -> Callable[[Array], Array]:
        """Weighted least squares, for several right-hand sides."""
        gram = self.design.compute_gram(self.weights * row_weights)
        factor = compute_inverse_cholesky(restrict_matrix(gram, self.free)).matrix
        return lambda vector: factor @ (self.rmatvec(vector) @ factor)

    def compute_step_size(self, *ratios: Array) -> Array:
        """The ratio test: a full step would cover these `ratios` of the distances to the bounds."""
        row_ratios = jnp.where(self.weights > 0, jnp.maximum(*ratios), 0.0)
        return _FRACTION_TO_BOUNDARY / row_ratios.max(initial=_FRACTION_TO_BOUNDARY)


def _take_step(problem: _LinearProgram, state: _State, min_gap: Array) -> _Iterate:
    coef, positive, negative, upper_slack, lower_slack = current = state.iterate
    row_weights = 1 / (current.inverse_weights + _REGULARIZATION * state.typical_residual)
    solve, is_present = problem.make_solver(row_weights), problem.weights > 0
    infeasibility = problem.target - problem.design.matvec(coef) - positive + negative

    def step_towards(upper_product: Array, lower_product: Array) -> tuple[_Iterate, Array, Array]:
        """A feasible step towards positive * upper_slack = `upper_product`, and likewise below."""
        positive_step = upper_product / upper_slack - positive
        negative_step = lower_product / lower_slack - negative
        residual = infeasibility + negative_step - positive_step
        coef_step = solve(problem.compute_dual(current) + row_weights * residual)
        dual_step = is_present * row_weights * (residual - problem.design.matvec(coef_step))
        positive_step = is_present * (positive_step + positive * dual_step / upper_slack)
        negative_step = is_present * (negative_step - negative * dual_step / lower_slack)
        size = problem.compute_step_size(-positive_step / positive, -negative_step / negative)
        dual_size = problem.compute_step_size(dual_step / upper_slack, -dual_step / lower_slack)
        iterate = _Iterate(
            coef + size * coef_step,
            positive + size * positive_step,
            negative + size * negative_step,
            upper_slack - dual_size * dual_step,
            lower_slack + dual_size * dual_step,
        )
        return iterate, positive_step * dual_step, -negative_step * dual_step

    prediction, upper_error, lower_error = step_towards(0.0, 0.0)
    gap, predicted_gap = (problem.compute_mean(a.duality_gaps) for a in (current, prediction))
    target_gap = jnp.maximum(gap * (predicted_gap / gap) ** 3, min_gap)
    return step_towards(target_gap + upper_error, target_gap + lower_error)[0]


def _polish_solution(problem: _LinearProgram, iterate: _Iterate) -> Array:
    """Interpolate the rows that the optimum fits exactly, which now have nearly all the weight."""
    coef, row_weights = iterate.coef, 1 / iterate.inverse_weights
    residual = problem.target - problem.design.matvec(coef)
    step = problem.make_solver(row_weights)(row_weights * residual)
    change = problem.design.matvec(step)
    increase = problem.compute_mean(abs(residual - change) - abs(residual) - problem.tilt * change)
    return jnp.where(increase <= problem.compute_mean(iterate.duality_gaps), coef + step, coef)


def minimize_absolute_residuals(
    design: Design,
    target: Array,
    weights: Array,
    state: newton.State,
    settings: newton.Settings,
    tilt: Array = 0.0,
) -> newton.State:
    """Minimise sum(weights * (|r| + tilt * r)) with r = target - design coef."""
    problem = _LinearProgram(design, target, weights, settings.free, tilt)
    residual = target - design.matvec(state.trial)
    scale = problem.compute_mean(abs(residual)) + 1e-100
    floor, tolerance = 1e-6 * abs(target) + 1e-9 * scale, _GAP_TOLERANCE * settings.tol

    def advance_state(current: _State) -> _State:
        iterate = _take_step(problem, current, tolerance * current.typical_residual / 10)
        # A geometric mean, since one outlier must not loosen the tolerance for the other rows.
        typical = jnp.exp(problem.compute_mean(log(iterate.positive + iterate.negative + floor)))
        max_violation = _DUAL_FEASIBILITY_TOLERANCE * jnp.sqrt(weights.sum())
        is_optimal = (abs(problem.rmatvec(problem.compute_dual(iterate))) <= max_violation).all()
        is_optimal &= problem.compute_mean(iterate.duality_gaps) <= tolerance * typical
        return _State(iterate, typical, is_optimal, current.iterations + 1)

    def is_running(current: _State) -> Array:
        is_active = newton.is_running(state) & (current.iterations < settings.max_iter)
        return is_active & ~current.is_optimal & (current.typical_residual > 0)

    ones = jnp.ones_like(target)
    positive, negative = jnp.maximum(residual, 0) + scale / 2, jnp.maximum(-residual, 0) + scale / 2
    start = _Iterate(state.trial, positive, negative, ones + tilt, ones - tilt)
    initial = _State(start, scale, False, state.iterations)
    end = jax.lax.while_loop(is_running, advance_state, initial)
    outcome = jnp.where(end.is_optimal, newton.Outcome.OPTIMAL.value, newton.Outcome.FAILED.value)
    point = _polish_solution(problem, end.iterate)
    return state._replace(point=point, iterations=end.iterations, outcome=outcome)
