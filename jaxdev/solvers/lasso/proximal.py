"""An elastic-net problem, and proximal Newton and gradient iterations for a window of lambdas."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdev.arrays import Array, select_tree_by_mask
from jaxdev.design.assembly import assemble_derivatives
from jaxdev.design.gram import PanelDesign
from jaxdev.numerics.autodiff import compute_derivatives, compute_row_derivatives
from jaxdev.numerics.linalg import compute_inverse_cholesky
from jaxdev.solvers.lasso import homotopy

# The tableau of this many columns takes 128 MiB.
_MAX_WORKING_SET_SIZE = 4096
_MAX_INITIAL_SET_SIZE = 448
_MAX_QUADRATIC_COLUMNS = 2048
_WINDOW_SIZE, _QUADRATIC_WINDOW_SIZE = 12, 128
_MAX_WINDOW_ELEMENTS = 2**21
# Towards a minimum at infinity the decrease tends to 0 while the predictor step stays near 1.
_MIN_DIVERGENT_STEP = 0.1
_STEPS_PER_CHECK = 15
_MAX_CHECKS = 100
# Relative to the diagonal. It separates a singular Hessian from an indefinite one.
_JITTER = 1e-9


class Points(NamedTuple):
    """Coefficients with the loss and its gradient there. Each row belongs to one lambda."""

    coef: Array
    #: The predictors; empty if the problem has a `hessian`.
    eta: Array
    gradient: Array
    loss: Array


class Window(NamedTuple):
    """Lambdas that are solved together, and the violation allowed for each lambda and column."""

    lambdas: Array
    tolerance: Array


class Problem(NamedTuple):
    """Minimise sum(loss(design @ b + offset)) + lam * (l1 @ |b| + l2 @ b**2 / 2).

    The methods take one row of coefficients or predictors per lambda.
    """

    design: PanelDesign
    offset: Array
    #: Each row's loss as a function of its predictor: a `jax.tree_util.Partial`.
    loss: Callable[[Array], Array]
    l1: Array
    l2: Array
    #: If given, the loss is b' hessian b / 2 + linear' b plus a constant, and no row is read.
    hessian: Array | None = None
    linear: Array = None

    def select_columns(self, indices: Array) -> "Problem":
        """The problem with every other coefficient fixed at 0."""
        design = self.design.select_columns(indices)
        return self._replace(design=design, l1=self.l1[indices], l2=self.l2[indices])

    def compute_eta(self, coef: Array) -> Array:
        """The linear predictors."""
        return self.design.matvec(coef) + self.offset[None]

    def differentiate_loss(self, eta: Array) -> tuple[Array, Array, Array]:
        """The rows' losses, with their first and second derivatives."""
        if (count := self.design.predictor_count) == 1:
            return jax.vmap(lambda row: compute_derivatives(self.loss, row))(eta)
        losses, scores, curvatures = jax.vmap(self._differentiate_jointly)(eta)
        diagonal = jnp.hstack([curvatures[:, k, k] for k in range(count)])
        return jnp.tile(losses / count, count), scores.reshape(eta.shape), diagonal

    def _differentiate_jointly(self, eta: Array) -> tuple[Array, Array, Array]:
        """The derivatives of each row's loss in all of its predictors, for one lambda."""
        etas = eta.reshape(self.design.predictor_count, -1)
        losses, scores, curvatures = compute_row_derivatives(
            lambda *parts: self.loss(jnp.concatenate(parts)), *etas
        )
        return losses, jnp.array(scores), jnp.array(curvatures)

    def compute_penalty(self, coef: Array, lambdas: Array) -> Array:
        """The elastic-net penalty."""
        return lambdas * (abs(coef) @ self.l1 + jnp.square(coef) @ self.l2 / 2)

    def evaluate_loss(self, coef: Array) -> Points:
        """The loss and its gradient, from two matrix products for all rows of `coef`."""
        if self.hessian is not None:
            gradient = coef @ self.hessian + self.linear[None]
            loss = (coef * (gradient + self.linear[None])).sum(1) / 2
            return Points(coef, coef[:, :0], gradient, loss)
        eta = self.compute_eta(coef)
        losses, scores, _ = self.differentiate_loss(eta)
        return Points(coef, eta, self.design.rmatvec(scores), losses.sum(1))

    def compute_hessian(self, eta: Array, scores: Array, curvatures: Array, lam: Array) -> Array:
        """The Hessian of the loss and the ridge term, from the rows' derivatives near `eta`.

        With several predictors it is the exact one at `eta`, if that is positive semidefinite or
        the design `is_signed`. Otherwise it is block-diagonal.
        """

        def assemble(weights: Array) -> Array:
            return assemble_derivatives(self.design.blocks, [scores], [[weights]])[1]

        ridge = jnp.diag(lam * self.l2)
        if (count := self.design.predictor_count) == 1:
            return ridge + (assemble(curvatures) if self.hessian is None else self.hessian)
        exact = ridge + assemble(self._differentiate_jointly(eta)[2])
        if self.design.is_signed:
            return exact
        jitter = _JITTER * jnp.diag(abs(jnp.diagonal(exact)))
        is_convex = (compute_inverse_cholesky(exact + jitter).pivots >= 0).all()
        diagonal = jnp.eye(count)[..., None] * curvatures.reshape(1, count, -1)
        return lax.cond(is_convex, lambda: exact, lambda: ridge + assemble(diagonal))

    def compute_smooth_gradient(self, points: Points, lambdas: Array) -> Array:
        """The gradient of the loss and the ridge term."""
        return points.gradient + lambdas[:, None] * self.l2[None] * points.coef

    def is_optimal(self, points: Points, window: Window) -> Array:
        """Whether each point satisfies its Karush-Kuhn-Tucker conditions."""
        gradient = self.compute_smooth_gradient(points, window.lambdas)
        bounds = window.lambdas[:, None] * self.l1[None]
        active_violation = abs(gradient + bounds * jnp.sign(points.coef))
        violation = jnp.where(points.coef != 0, active_violation, abs(gradient) - bounds)
        return (violation <= window.tolerance).all(1) & jnp.isfinite(points.loss)


@jax.tree_util.register_static
@dataclass(frozen=True)
class PathConfig:
    """What is known of a problem when its solver is compiled."""

    row_count: int
    column_count: int
    lambda_count: int
    is_least_squares: bool
    #: Whether there is no ridge term.
    is_lasso: bool = False
    #: Whether the loss can have a finite limit as a predictor diverges.
    has_asymptote: bool = False

    @property
    def _required_size(self) -> int:
        # A LASSO's support has at most one column per row, and only least squares comes close to
        # that. The margin holds candidates.
        margin = 64 + self.is_least_squares * self.row_count // 4
        lasso_size = 32 * -(-(self.row_count + margin) // 32)
        return lasso_size if self.is_lasso else max(2 * self.row_count, 512)

    @property
    def max_set_size(self) -> int:
        """The size of the largest working set."""
        size = self._required_size
        size = self.column_count if self.column_count <= 1.25 * size else size
        return min(size, _MAX_WORKING_SET_SIZE)

    @property
    def can_overflow(self) -> bool:
        """Whether the support can exceed `max_set_size`, which requires gradient steps."""
        is_sufficient = self.is_lasso and self.max_set_size == self._required_size
        return self.max_set_size < self.column_count and not is_sufficient

    @property
    def is_quadratic(self) -> bool:
        """Whether one Hessian of all columns serves the whole path."""
        is_small = self.max_set_size == self.column_count <= _MAX_QUADRATIC_COLUMNS
        return self.is_least_squares and is_small

    @property
    def set_sizes(self) -> list[int]:
        """The increasing sizes of working sets. Each is compiled separately, so there are few."""
        sizes = [self.max_set_size]
        while not self.is_quadratic and sizes[0] > _MAX_INITIAL_SET_SIZE:
            sizes.insert(0, 32 * -(-sizes[0] // 80))
        return sizes

    @property
    def window_size(self) -> int:
        """The number of lambdas that are solved together."""
        size = min(_WINDOW_SIZE, max(_MAX_WINDOW_ELEMENTS // self.row_count, 4))
        if self.is_quadratic:
            # Without a ridge term, one tableau serves every lambda.
            size = _QUADRATIC_WINDOW_SIZE if self.is_lasso else _WINDOW_SIZE
        return min(size, self.lambda_count)


class StoppingRule(NamedTuple):
    """The limits of the proximal Newton iteration."""

    max_iterations: Array
    #: The rounding error of the objective.
    rounding_error: Array
    #: A long step with a smaller decrease is diverging; negative if the loss has no asymptote.
    min_decrease: Array


class WindowResult(NamedTuple):
    """The iterate of each lambda."""

    points: Points
    is_unbounded: Array
    #: Whether the first step of the first lambda was rejected.
    needs_damping: Array


class _NewtonState(NamedTuple):
    result: WindowResult
    is_optimal: Array
    #: Each lambda's multiple of the shared Hessian.
    hessian_scale: Array
    iteration: Array


def minimize_proximal_newton(
    problem: Problem, start: Points, window: Window, hessian: Array, rule: StoppingRule
) -> WindowResult:
    """Improve `start`, which is the same point in every row, for each lambda of the window.

    Each step minimises its quadratic model exactly, so correlated columns cost nothing extra. The
    lambdas share `hessian`, and each scales it by the curvature along its own last step.
    """
    lambdas = window.lambdas
    tableau = homotopy.build_tableau(hessian, start.coef[0])

    def is_active(state: _NewtonState) -> Array:
        is_done = state.is_optimal | state.result.is_unbounded
        return ~is_done.all() & (state.iteration < rule.max_iterations)

    def take_step(state: _NewtonState) -> _NewtonState:
        (old, is_unbounded, needs_damping), was_optimal, scale, iteration = state
        gradient = problem.compute_smooth_gradient(old, lambdas) / scale[:, None]
        slack = window.tolerance / (2 * scale[:, None])
        coef = homotopy.solve_chain(tableau, old.coef, gradient, lambdas / scale, problem.l1, slack)
        new = problem.evaluate_loss(coef)
        old_penalty, new_penalty = (problem.compute_penalty(b, lambdas) for b in (old.coef, coef))
        decrease = old.loss - new.loss + (old_penalty - new_penalty)
        is_optimal, is_done = problem.is_optimal(new, window), was_optimal | is_unbounded
        is_descent = (decrease >= -rule.rounding_error) | is_optimal
        is_accepted = is_descent & jnp.isfinite(decrease) & ~is_done

        step = coef - old.coef
        gradient_change = new.gradient - old.gradient + lambdas[:, None] * problem.l2[None] * step
        ratio = (step * gradient_change).sum(1) / (step * (step @ hessian)).sum(1)
        ratio = jnp.where(jnp.isfinite(ratio), ratio, jnp.where(is_accepted, scale, 8 * scale))
        accepted_scale = jnp.clip(ratio, scale / 8, scale * 8)
        rejected_scale = jnp.clip(ratio, scale * 2, scale * 30)
        scale = jnp.where(is_done, scale, jnp.where(is_accepted, accepted_scale, rejected_scale))
        is_long = (abs(new.eta - old.eta) > _MIN_DIVERGENT_STEP * (1 + abs(new.eta) / 100)).any(1)
        is_unbounded |= is_accepted & is_long & (lambdas == 0) & (decrease < rule.min_decrease)
        needs_damping = jnp.where(iteration == 0, (~is_accepted & ~is_done)[0], needs_damping)
        points = select_tree_by_mask(is_accepted, new, old)
        result = WindowResult(points, is_unbounded, needs_damping)
        is_optimal = jnp.where(is_accepted, is_optimal, was_optimal)
        return _NewtonState(result, is_optimal, scale, iteration + 1)

    false, is_optimal = jnp.zeros(len(lambdas), bool), problem.is_optimal(start, window)
    result = WindowResult(start, false, false[0])
    state = _NewtonState(result, is_optimal, jnp.ones(len(lambdas)), jnp.zeros((), int))
    return lax.while_loop(is_active, take_step, state).result


class _Point(NamedTuple):
    coef: Array
    eta: Array


class _GradientState(NamedTuple):
    point: _Point
    previous: _Point
    steps_since_restart: Array
    #: An estimate of the gradient's Lipschitz constant.
    curvature: Array


def minimize_proximal_gradient(
    problem: Problem, start: Points, window: Window, initial_curvature: Array
) -> Points:
    """FISTA with adaptive restarts, for supports too large to factor, as in a wide ridge path."""
    lambdas = window.lambdas[:, None]
    Carry = tuple[_GradientState, Points, Array]

    def take_step(_: Array, state: _GradientState) -> _GradientState:
        point, previous, step_count, curvature = state
        momentum, step_size = (step_count / (step_count + 3))[:, None], 1 / curvature[:, None]
        trial = _Point(*(a + momentum * (a - b) for a, b in zip(point, previous, strict=True)))
        scores = problem.differentiate_loss(trial.eta)[1]
        target = trial.coef - step_size * problem.design.rmatvec(scores)
        magnitude = jnp.maximum(abs(target) - step_size * lambdas * problem.l1[None], 0.0)
        coef = jnp.sign(target) * magnitude / (1 + step_size * lambdas * problem.l2[None])
        new = _Point(coef, problem.compute_eta(coef))
        losses, new_scores, _ = problem.differentiate_loss(new.eta)
        # Differences of scores stay accurate after those of losses are lost in rounding.
        step_curvature = ((new_scores - scores) * (new.eta - trial.eta)).sum(1)
        max_curvature = curvature * jnp.square(coef - trial.coef).sum(1)
        is_feasible = jnp.isfinite(losses.sum(1))
        is_accepted = is_feasible & (step_curvature <= max_curvature)
        is_ascent = ((trial.coef - coef) * (coef - point.coef)).sum(1) > 0
        point, previous = select_tree_by_mask(is_accepted, (new, point), (point, previous))
        step_count = jnp.where(is_ascent | ~is_feasible, 0.0, step_count + is_accepted)
        curvature *= jnp.where(is_accepted, 0.97, 2.0)
        return _GradientState(point, previous, step_count, curvature)

    def is_active(carry: Carry) -> Array:
        return ~problem.is_optimal(carry[1], window).all() & (carry[2] < _MAX_CHECKS)

    def run_steps(carry: Carry) -> Carry:
        state, points, check_count = carry
        state = lax.fori_loop(0, _STEPS_PER_CHECK, take_step, state)
        is_optimal = problem.is_optimal(points, window)
        points = select_tree_by_mask(is_optimal, points, problem.evaluate_loss(state.point.coef))
        return state, points, check_count + 1

    point, ones = _Point(start.coef, start.eta), jnp.ones(len(lambdas))
    state = _GradientState(point, point, 0 * ones, initial_curvature * ones)
    return lax.while_loop(is_active, run_steps, (state, start, jnp.zeros((), int)))[1]
