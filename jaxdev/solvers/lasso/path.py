"""Solve an elastic-net problem at decreasing lambdas, one window of them per iteration.

An iteration chooses a working set of columns, solves its window on those, and checks every column.
The path advances past the lambdas that are optimal. If none is, the window shrinks to one lambda,
and the iterations become the steps of a damped Newton method.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdev.arrays import Array, divide_safely, select_tree
from jaxdev.solvers.lasso import proximal
from jaxdev.solvers.lasso.proximal import PathConfig, Points, Problem, Window, WindowResult
from jaxdev.solvers.newton import Outcome

_MAX_ATTEMPTS = 100
_MIN_DAMPING = 1e-14
# A window's smallest lambda over its largest, unless the Hessian is constant.
_MIN_WINDOW_RATIO = 0.25
# The next working set is used once the support exceeds this fraction of the current one.
_MAX_SUPPORT_FRACTION = 0.65
# Under continuation, a lambda over its predecessor.
_MIN_CONTINUATION_RATIO = 0.5


class NullFit(NamedTuple):
    """A summary of the fit of the unpenalised columns alone."""

    max_gradient: Array
    #: The largest ratio of a column's gradient to its entry in `PathRequest.factors`.
    lambda_max: Array
    is_unbounded: Array


class PathRequest(NamedTuple):
    """The lambdas to solve at, with the start and the tolerance."""

    lambdas: Array
    #: Whether `lambdas` are multiples of `NullFit.lambda_max`.
    is_relative: Array
    #: `l1`, or a substitute for it under a ridge penalty; 0 for the unpenalised columns.
    factors: Array
    #: The violation allowed in each column is `tol * lambda * tol_scales`.
    tol: Array
    tol_scales: Array
    start: Array
    #: If None, it is computed first, and `start` must be 0 in the penalised columns.
    null_fit: NullFit | None
    is_valid: Array
    #: Whether to solve at intermediate lambdas. With more columns than rows, a large decrease of
    #: lambda passes through singular supports.
    use_continuation: Array
    #: Whether to recompute a given `null_fit`, if that is decided at run time.
    needs_null_fit: Array | None = None


class Path(NamedTuple):
    """The solutions. From the first lambda that fails, they are NaN."""

    lambdas: Array
    coef: Array
    #: The predictors, of a design with fewer rows than columns; else empty.
    eta: Array
    outcome: Array
    null_fit: NullFit
    null_coef: Array


class _State(NamedTuple):
    path: Path
    #: The index of the first unsolved lambda; -1 for the null fit.
    position: Array
    #: The last solution, or the latest attempt at the next one, as one row.
    current: Points
    #: The point before `current`, and the lambdas of both, for extrapolation.
    previous: Points
    recent_lambdas: Array
    #: The last lambda solved, which may be an intermediate one.
    last_lambda: Array
    window_size: Array
    attempt_count: Array
    damping: Array


def solve_path(problem: Problem, request: PathRequest, config: PathConfig) -> Path:
    """Every solution satisfies the optimality conditions to `request.tol`, or to rounding."""
    lambda_count, zero = len(request.lambdas), jnp.zeros((), int)
    is_wide = problem.hessian is None and config.row_count < config.column_count
    start = problem.evaluate_loss(request.start[None])
    null_fit = request.null_fit or NullFit(jnp.zeros(()), jnp.zeros(()), jnp.zeros((), bool))
    needs_null_fit = request.needs_null_fit
    # The extra rows let a whole window be stored at any position.
    capacity = lambda_count + config.window_size
    coef = jnp.zeros((capacity, config.column_count))
    eta, outcome = jnp.zeros((capacity, config.row_count * is_wide)), jnp.zeros(capacity, jnp.int32)
    is_feasible = request.is_valid & jnp.isfinite(start.loss[0])
    state = _State(
        path=Path(request.lambdas, coef, eta, outcome, null_fit, request.start),
        position=zero - (request.null_fit is None if needs_null_fit is None else needs_null_fit),
        current=start,
        previous=start,
        recent_lambdas=jnp.full(2, jnp.nan),
        last_lambda=divide_safely(abs(start.gradient[0]), request.factors, 0.0).max(),
        window_size=zero + config.window_size,
        attempt_count=jnp.where(is_feasible, zero, _MAX_ATTEMPTS),
        damping=jnp.full((), _MIN_DAMPING),
    )
    scores = _differentiate_rows(problem, start)[1]
    solver = _Solver(problem, request, config, abs(scores).sum() if config.has_asymptote else 0.0)

    def is_active(state: _State) -> Array:
        return (state.position < lambda_count) & (state.attempt_count < _MAX_ATTEMPTS)

    path, position, *_ = lax.while_loop(is_active, solver.advance_path, state)
    is_solved = jnp.arange(lambda_count) < position
    return path._replace(
        lambdas=jnp.where(request.is_relative & (position < 0), jnp.nan, path.lambdas),
        coef=jnp.where(is_solved[:, None], path.coef[:lambda_count], jnp.nan),
        eta=path.eta[:lambda_count],
        outcome=jnp.where(is_solved, path.outcome[:lambda_count], Outcome.FAILED.value),
    )


def _differentiate_rows(problem: Problem, points: Points) -> tuple[Array, Array, Array]:
    """The row derivatives that bound the rounding error: at b = 0, if there is a `hessian`."""
    eta = points.eta if problem.hessian is None else problem.offset[None]
    return problem.differentiate_loss(eta)


@dataclass(frozen=True)
class _Solver:
    """The constants of the iteration."""

    problem: Problem
    request: PathRequest
    config: PathConfig
    loss_scale: Array

    def advance_path(self, state: _State) -> _State:
        """Solve one window, and advance past its leading optimal lambdas."""
        problem, size, current = self.problem, self.config.window_size, state.current
        losses, scores, curvatures = (a[0] for a in _differentiate_rows(problem, current))
        max_eta = abs(problem.offset) + abs(current.coef).sum() + self.config.has_asymptote
        gradient_error = 2e-15 * (abs(scores) + abs(curvatures) * max_eta).sum()
        window, count, is_intermediate = self._choose_window(state, gradient_error)
        loss_error = 1e-13 * (abs(losses) + abs(scores) * max_eta).sum()
        loss_error += 1e-13 * abs(current.loss[0])
        result = self._solve_window(state, window, scores, curvatures, loss_error)
        is_done = problem.is_optimal(result.points, window) | result.is_unbounded
        done_count = jnp.where(is_done & (jnp.arange(size) < count), size, jnp.arange(size)).min()
        is_null, has_advanced = state.position < 0, done_count > 0
        last = jnp.maximum(done_count - 1, 0)
        point = jax.tree.map(lambda a: a[last][None], result.points)
        path = self._store_window(state, result, point, gradient_error, has_advanced)
        lam = jnp.where(is_null, path.null_fit.lambda_max, window.lambdas[last])
        recent_lambdas = jnp.stack([state.recent_lambdas[1], lam])
        doubled_size = jnp.minimum(2 * state.window_size, size)
        next_size = jnp.maximum(jnp.where(done_count == count, doubled_size, done_count), 1)
        higher_damping = jnp.clip(30 * state.damping, 1e-6, 1.0)
        lower_damping = jnp.maximum(state.damping / 30, _MIN_DAMPING)
        return _State(
            path=path,
            position=state.position + jnp.where(is_intermediate, 0, done_count),
            current=point,
            previous=current,
            recent_lambdas=jnp.where(has_advanced, recent_lambdas, jnp.nan),
            last_lambda=jnp.where(has_advanced, lam, state.last_lambda),
            window_size=jnp.where(is_null, state.window_size, next_size),
            attempt_count=jnp.where(has_advanced, 0, state.attempt_count + 1),
            damping=jnp.where(result.needs_damping & ~has_advanced, higher_damping, lower_damping),
        )

    def _choose_window(self, state: _State, gradient_error: Array) -> tuple[Window, Array, Array]:
        """The next lambdas, padded with the last; their count; whether they are intermediate."""
        request, null_fit, is_null = self.request, state.path.null_fit, state.position < 0
        indices, last = jnp.arange(self.config.window_size), len(request.lambdas) - 1
        lambdas = state.path.lambdas[jnp.clip(state.position + indices, 0, last)]
        is_used = (indices < state.window_size) & (state.position + indices <= last)
        if not (self.config.is_least_squares and self.config.is_lasso):
            is_used &= lambdas >= _MIN_WINDOW_RATIO * lambdas[0]
        min_ratio = request.use_continuation * _MIN_CONTINUATION_RATIO
        min_lambdas = min_ratio * jnp.append(state.last_lambda, lambdas[:-1])
        is_too_small = (lambdas < min_lambdas) & (lambdas > 0)
        is_intermediate = is_too_small[0] & ~is_null
        is_used &= is_too_small.cumsum() == 0
        count = jnp.where(is_null | is_intermediate, 1, is_used.sum())
        lambdas = jnp.where(is_intermediate, min_lambdas[0], lambdas)
        lambdas = jnp.where(is_null, 0.0, lambdas[jnp.minimum(indices, count - 1)])
        max_gradient = jnp.where(is_null, abs(state.current.gradient).max(), null_fit.max_gradient)
        floor = gradient_error + 1e-13 * max_gradient
        floor += 1e-9 * null_fit.is_unbounded * self.loss_scale
        tolerance = jnp.maximum(request.tol * lambdas[:, None] * request.tol_scales[None], floor)
        is_excluded = is_null & (request.factors > 0)
        window = Window(lambdas, jnp.where(is_excluded[None], jnp.inf, tolerance))
        return window, count, is_intermediate

    def _store_window(
        self, state: _State, result: WindowResult, point: Points, error: Array, has_advanced: Array
    ) -> Path:
        """Write `result` into the path. `error` is the rounding error of the gradient."""
        path, request, position = state.path, self.request, jnp.maximum(state.position, 0)
        is_unbounded = result.is_unbounded | path.null_fit.is_unbounded
        outcome = jnp.where(is_unbounded, Outcome.UNBOUNDED.value, Outcome.OPTIMAL.value)
        coef, eta = result.points.coef, result.points.eta[:, : path.eta.shape[1]]
        coef, eta, outcome = jax.tree.map(
            lambda array, rows: lax.dynamic_update_slice_in_dim(array, rows, position, 0),
            (path.coef, path.eta, path.outcome),
            (coef, eta, outcome.astype(jnp.int32)),
        )
        path = path._replace(coef=coef, eta=eta, outcome=outcome)
        if request.null_fit is not None and request.needs_null_fit is None:
            return path
        gradient = abs(point.gradient[0])
        gradient = jnp.where((gradient > error) & (request.factors > 0), gradient, 0.0)
        lambda_max = (gradient / jnp.where(request.factors > 0, request.factors, 1.0)).max()
        lambdas = request.lambdas * jnp.where(request.is_relative, lambda_max, 1.0)
        lambdas, null_fit, coef = select_tree(
            (state.position < 0) & has_advanced,
            (lambdas, NullFit(gradient.max(), lambda_max, result.is_unbounded[0]), point.coef[0]),
            (path.lambdas, path.null_fit, path.null_coef),
        )
        return path._replace(lambdas=lambdas, null_fit=null_fit, null_coef=coef)

    def _solve_window(
        self, state: _State, window: Window, scores: Array, curvatures: Array, loss_error: Array
    ) -> WindowResult:
        """Newton steps on the smallest sufficient working set, or else gradient steps."""
        problem, config, lambdas = self.problem, self.config, window.lambdas
        start = jax.tree.map(lambda a: jnp.repeat(a, len(lambdas), 0), state.current)
        mean_lambda, weights = jnp.sqrt(lambdas[0]) * jnp.sqrt(lambdas[-1]), curvatures
        if not config.is_least_squares:
            weights = self._predict_curvatures(state, mean_lambda, curvatures)
        min_decrease = 1e-10 * self.loss_scale if config.has_asymptote else -jnp.inf
        is_exact = config.is_least_squares and config.is_lasso
        max_iterations = 3 if is_exact else jnp.where(lambdas[0] == lambdas[-1], 6, 20)
        rule = proximal.StoppingRule(max_iterations, loss_error, min_decrease)

        def run_newton(problem: Problem, start: Points, window: Window) -> WindowResult:
            hessian = problem.compute_hessian(start.eta[0], scores, weights, mean_lambda)
            return proximal.minimize_proximal_newton(problem, start, window, hessian, rule)

        def solve_working_set(size: int) -> WindowResult:
            if size == config.column_count:
                return run_newton(problem, start, window)
            columns = self._choose_working_set(state, window, size)
            result = run_newton(
                problem.select_columns(columns),
                start._replace(coef=start.coef[:, columns], gradient=start.gradient[:, columns]),
                window._replace(tolerance=window.tolerance[:, columns]),
            )
            coef = jnp.zeros_like(start.coef).at[:, columns].set(result.points.coef)
            gradient = problem.design.rmatvec(problem.differentiate_loss(result.points.eta)[1])
            return result._replace(points=result.points._replace(coef=coef, gradient=gradient))

        initial = WindowResult(start, jnp.zeros(len(lambdas), bool), jnp.zeros((), bool))
        support_size = jnp.count_nonzero(state.current.coef)
        is_full = support_size > _MAX_SUPPORT_FRACTION * jnp.array(config.set_sizes)

        def run_gradient_steps() -> WindowResult:
            # Under vmap every branch runs, so an infinite tolerance ends this one if it is unused.
            masked = window._replace(tolerance=jnp.where(is_full[-1], window.tolerance, jnp.inf))
            curvature = abs(curvatures).sum() + 1e-300
            points = proximal.minimize_proximal_gradient(problem, start, masked, curvature)
            return initial._replace(points=points)

        branches: list[Callable[[], WindowResult]] = [lambda: initial]
        branches += [functools.partial(solve_working_set, size) for size in config.set_sizes]
        branches += [run_gradient_steps] * config.can_overflow
        is_solved = problem.is_optimal(start, window).all()
        return lax.switch(jnp.where(is_solved, 0, 1 + is_full.sum()), branches)

    def _predict_curvatures(self, state: _State, lam: Array, fallback: Array) -> Array:
        """The rows' curvatures at predictors extrapolated to `lam`, with a positive floor."""
        previous_lambda, current_lambda = state.recent_lambdas
        factor = jnp.log(current_lambda / lam) / jnp.log(previous_lambda / current_lambda)
        factor = jnp.where(jnp.isfinite(factor), jnp.clip(factor, 0.0, 1.5), 0.0)
        eta = state.current.eta + factor * (state.current.eta - state.previous.eta)
        losses, scores, curvatures = self.problem.differentiate_loss(eta)
        weights = jnp.where(jnp.isfinite(losses + curvatures).all(), curvatures[0], fallback)
        is_used = (abs(scores[0]) > 0) | (weights != 0)
        mean_weight = abs(weights).sum() / jnp.maximum(is_used.sum(), 1)
        mean_weight = jnp.where(mean_weight > 0, mean_weight, jnp.nanmean(abs(scores)))
        return jnp.where(is_used, jnp.maximum(weights, state.damping * mean_weight), 0.0)

    def _choose_working_set(self, state: _State, window: Window, size: int) -> Array:
        """The support, and the columns whose extrapolated gradients are nearest their bounds."""
        previous_lambda, current_lambda = state.recent_lambdas
        factor = (current_lambda - window.lambdas[-1]) / (previous_lambda - current_lambda)
        factor = jnp.where(jnp.isfinite(factor), jnp.clip(factor, 0.0, 1.0), 0.0)
        gradient = state.current.gradient[0]
        next_gradient = gradient + factor * (gradient - state.previous.gradient[0])
        bounds = window.lambdas[-1] * self.problem.l1 + window.tolerance[-1]
        priority = (abs(gradient) + 2 * abs(next_gradient)) / (bounds + 1e-300)
        priority = jnp.where(state.current.coef[0] != 0, jnp.inf, jnp.minimum(priority, 1e30))
        # XLA has a fast partial sort for float32 only.
        return jnp.sort(lax.top_k(priority.astype(jnp.float32), size)[1])
