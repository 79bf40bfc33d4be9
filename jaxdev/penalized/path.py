"""`lasso_path`, its result, and exact solutions at other lambdas or at a bound on the norm."""

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdev.arrays import Array, PyTree, as_result, divide_safely, get_namespace, run_while_loop
from jaxdev.engine.status import Status, has_maximum
from jaxdev.errors import require_choice
from jaxdev.model import Model
from jaxdev.numerics.autodiff import attach_implicit_derivative, attach_implicit_rule
from jaxdev.penalized import problem, result
from jaxdev.penalized.implicit import LocalSolve, fill_nan
from jaxdev.penalized.kernel import Solutions, solve_members
from jaxdev.penalized.problem import Task
from jaxdev.penalized.result import LassoSolution, PenalizedResult, compute_norm, mark_failures
from jaxdev.results.fit import Fit
from jaxdev.views import View, compute_percentiles

if TYPE_CHECKING:
    import pandas as pd

_MAX_LAMBDAS_SHOWN = 10
_BOUND_TOLERANCE = 1e-10
_MAX_ROOT_ITERATIONS = 100
# Below this fraction of `lambda_max`, the search for a bound tries a lambda of 0.
_MIN_RELATIVE_LAMBDA = 1e-9


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class LassoPath(PenalizedResult):
    """Solutions at decreasing lambdas; see `jd.lasso_path`."""

    _is_path = True

    @property
    def lambdas(self) -> Array:
        """The lambdas, (..., L), largest first."""
        return as_result(self.solutions.lambdas)

    def at(self, lam: Any = None, *, bound: Any = None) -> LassoSolution:
        """The exact solution at any `lam`, or the one whose absolute slopes sum to `bound`.

        Either is one number, or one per member. A bound that the unpenalised fit respects gives
        that fit.
        """
        if (lam is None) == (bound is None):
            raise ValueError("Give either `lam` or `bound`.")
        name, value = ("lam", lam) if bound is None else ("bound", bound)
        value = problem.validate_option(value, name, problem.NONNEGATIVE, self.model)
        solve = _solve_at_lambda if bound is None else _solve_at_bound
        return self._wrap_solution(solve(self, value))

    def best(self, criterion: str = "bic") -> LassoSolution:
        """The solution on the path with the lowest `"aic"`, `"aicc"` or `"bic"`.

        With as many parameters as rows, AIC and BIC can fall without limit towards the saturated
        end. The search then stops at AICc's choice, and at one parameter for every two rows.
        """
        require_choice("criterion", criterion, ["aic", "aicc", "bic"])
        family, xp = self.model.family, get_namespace(self)
        if not family.has_likelihood:
            raise ValueError(f"The {family.name} family has no likelihood, so use jd.lasso_cv.")
        nobs, order = self.nobs, np.arange(self.lambdas.shape[-1])
        limit = xp.argmin(xp.where(xp.isnan(self.aicc), np.inf, self.aicc), axis=-1)
        is_allowed = (order <= limit[..., None]) & ((2 * self.n_params <= nobs) | (self.df == 0))
        can_saturate = len(self.names) + family.aux_count >= nobs
        return self.lowest(xp.where(is_allowed | ~can_saturate, getattr(self, criterion), np.nan))

    def lowest(self, scores: Array) -> LassoSolution:
        """The solution with the lowest of `scores`, (..., L). Of ties it is the first."""
        xp = get_namespace(self, scores)
        is_nan = xp.isnan(scores)
        best = _take_solution(self.solutions, xp.argmin(xp.where(is_nan, np.inf, scores), axis=-1))
        status = xp.where(has_maximum(best.status), Status.NOT_CONVERGED.value, best.status)
        best = mark_failures(is_nan.all(-1), best, status)
        best = best._replace(lambdas=fill_nan(is_nan.all(-1), best.lambdas, best.lambdas))
        return LassoSolution(self.model, self.penalty, best, self.overview)

    def table(self) -> "pd.DataFrame":
        """One row per lambda, and in a batch per member and lambda."""
        names = ("df", "bound", "deviance", "loglik", "aic", "aicc", "bic", "status")
        columns = {name: getattr(self, name) for name in names}
        return result.make_table(self, "lambda", self.lambdas, columns)

    def _create_view(self) -> View:
        """Some of the lambdas, with a batch's medians at each."""
        count = self.lambdas.shape[-1]
        steps = np.linspace(0, count - 1, min(count, _MAX_LAMBDAS_SHOWN)).round().astype(int)
        coef = self.coef[..., steps, :][..., ~self.penalty.is_intercept]
        columns = {
            "lambda": self.lambdas[..., steps],
            "df": np.where(np.isnan(coef[..., 0]), np.nan, np.count_nonzero(coef, -1)),
            "deviance": self.deviance[..., steps],
        }
        for name, values in columns.items():
            values_by_step = {str(step): values[..., k] for k, step in enumerate(steps)}
            columns[name] = compute_percentiles(values_by_step)["median"]
        properties = {"Shown": f"{len(steps)} of {count:,} lambdas"}
        if self.batch_shape:
            properties["Shown"] += f", as medians over the batch {self.batch_shape}"
        title = f"LASSO path of the {self.model.description}"
        return View(title, steps.tolist(), columns, properties, result.describe_failures(self))


def lasso_path(
    model: Model | Fit,
    *,
    lambdas: Any = None,
    n_lambdas: int = problem.DEFAULT_LAMBDA_COUNT,
    lambda_min_ratio: Any = None,
    l1_ratio: Any = 1.0,
    penalty_factor: Any = None,
    standardize: bool = True,
    tol: Any = None,
) -> LassoPath:
    """The LASSO or elastic-net solutions of a model, or a batch, at decreasing lambdas.

    Each minimises `deviance / (2 * sum(weights)) + lam * sum(penalty_factor * (l1_ratio * |b| +
    (1 - l1_ratio) / 2 * b**2))`, where b holds the slopes of the standardised columns and
    `penalty_factor` is rescaled to sum to their number. Where the family has `aux` to estimate,
    such as theta, `-2 * loglik` replaces the deviance and is minimised over those too.

    By default `n_lambdas` lambdas fall geometrically from the one at which the first slope enters
    to `lambda_min_ratio` of that: 1e-4, or 1e-2 with fewer rows than columns. A solution has
    converged when it violates no optimality condition by more than `tol` (1e-8) times lambda.
    From the first lambda that fails, `status` says so, the results are NaN, and there is one
    `FitWarning`.

    >>> import jaxdev as jd
    >>> X, y = [[1, 1], [1, -1], [-1, 1], [-1, -1]], [7, 5, 1, -1]
    >>> jd.lasso_path(jd.Model(X, y), lambdas=[2.0, 0.5]).coef.round(9)
    array([[3. , 1. , 0. ],
           [3. , 2.5, 0.5]])
    """
    model = problem.validate_model(model)
    grid = problem.make_grid(model, lambdas, n_lambdas, lambda_min_ratio)
    penalty = problem.make_penalty(model, l1_ratio, penalty_factor, standardize, tol)
    path = LassoPath(model, penalty, *solve_members(model, Task(model.row_family, penalty, grid)))
    result.warn_of_failures(path.solutions)
    return path


def _take_solution(solutions: PyTree, index: Array) -> PyTree:
    """Each member's entry at its own `index` along the lambdas."""
    xp, axis = get_namespace(solutions, index), np.ndim(index)

    def take_leaf(leaf: Array) -> Array:
        indices = xp.reshape(index, np.shape(index) + (1,) * (leaf.ndim - axis))
        return xp.take_along_axis(leaf, indices, axis).squeeze(axis)

    return jax.tree.map(take_leaf, solutions)


def _solve_at_lambda(path: LassoPath, lam: Array, *, is_rescaled: bool = False) -> Solutions:
    """Solve at `lam`, which has the batch axes, starting from the path's solution above it."""
    solutions, xp = path.solutions, get_namespace(path, lam)
    is_above = (solutions.lambdas >= lam[..., None]) & has_maximum(solutions.status)
    start = _take_solution(solutions, xp.maximum(is_above.sum(-1) - 1, 0))
    grid = problem.make_absolute_grid(lam[..., None])
    if solutions.aux is None:
        grid = grid._replace(start=start.coef, null_fit=path.overview.null_fit)
    elif is_rescaled:
        grid = grid._replace(is_rescaled=np.ones((1,) * lam.ndim, bool))
    else:
        has_start = is_above.any(-1)
        is_aux_fixed = (xp.asarray(start.is_aux_fixed) & has_start)[..., None]
        coef = fill_nan(~has_start, start.coef)
        grid = grid._replace(start=coef, start_aux=start.aux, is_aux_fixed=is_aux_fixed)
    solutions = solve_members(path.model, Task(path.model.row_family, path.penalty, grid))[0]
    return _take_solution(solutions, np.zeros(path.batch_shape, int))


def _solve_at_bound(path: LassoPath, bound: Array) -> Solutions:
    """The solution whose norm is `bound`, or the unpenalised one if its norm is smaller."""
    xp = get_namespace(path, bound)
    tol = xp.minimum(path.penalty.tol, _BOUND_TOLERANCE)
    path = replace(path, penalty=replace(path.penalty, tol=tol))
    lam = _find_lambda(path, bound) if xp is np else _find_differentiable_lambda(path, bound)
    solution, excess = _compute_excess(path, lam, bound)
    is_valid = (bound >= 0) & (bound < np.inf)
    tolerance = 1e-7 * (bound + 1e-4 * xp.nan_to_num(path.bound).max(-1))
    has_failed = (xp.where(lam == 0, excess, abs(excess)) > tolerance) | ~is_valid
    status = xp.where(is_valid, Status.NOT_CONVERGED.value, Status.INVALID_DATA.value)
    return mark_failures(has_failed, solution, status)


def _compute_excess(path: LassoPath, lam: Array, bound: Array) -> tuple[Solutions, Array]:
    """The solution at `lam`, and its norm less `bound`."""
    # With estimated `aux`, the norm is continuous only in the rescaled lambda.
    solution = _solve_at_lambda(path, lam, is_rescaled=True)
    return solution, compute_norm(solution.coef, path.overview) - bound


def _linearize_lambda(inputs: tuple[LassoPath, Array], _: Array, lam: Array) -> LocalSolve:
    """The lambda at a bound, as a function of a path and a bound near `inputs`."""
    # Where the bound is inactive or 0, lambda does not depend on it.
    is_free = (lam > 0) & (inputs[1] > 0)

    def compute_residual(lam: Array, path: LassoPath, bound: Array) -> Array:
        return jnp.where(is_free, _compute_excess(path, lam, bound)[1], 0.0)

    slope = jax.jvp(lambda at: compute_residual(at, *inputs), (lam,), (jnp.ones_like(lam),))[1]
    solve = functools.partial(jnp.multiply, divide_safely(jnp.sign(slope), abs(slope), 0.0))
    return lambda nearby: attach_implicit_derivative(lam, compute_residual(lam, *nearby), solve)


def _find_differentiable_lambda(path: LassoPath, bound: Array) -> Array:
    lam = _find_lambda(*lax.stop_gradient((path, bound)))
    return attach_implicit_rule(lambda _, lam: lam, _linearize_lambda)((path, bound), lam)


class _Bracket(NamedTuple):
    """Lambdas whose norms less the bound are positive and not positive; NaN until one is found."""

    low: Array
    low_excess: Array
    high: Array
    high_excess: Array
    trial: Array
    last_sign: Array
    is_done: Array
    iteration: Array


def _find_lambda(path: LassoPath, bound: Array) -> Array:
    """The Illinois form of false position, which is exact once it is on one linear piece."""
    xp, lambda_max = get_namespace(path, bound), path.overview.null_fit.lambda_max
    excesses = path.bound - bound[..., None]
    if path.solutions.aux is not None:
        # The search is over rescaled lambdas, which the path's own do not bracket.
        excesses = excesses + np.nan
    # The leading lambdas that satisfy the bound, between two NaN entries for unknown ends.
    count = xp.cumprod(excesses <= 0, axis=-1).sum(-1)
    padding, lambdas = [(0, 0)] * count.ndim + [(1, 1)], path.solutions.lambdas + 0 * excesses
    ends = [xp.pad(values, padding, constant_values=np.nan) for values in (lambdas, excesses)]

    def choose_trial(bracket: _Bracket) -> _Bracket:
        low, low_excess, high, high_excess = bracket[:4]
        secant = high + (low - high) * divide_safely(-high_excess, low_excess - high_excess)
        is_positive = high > _MIN_RELATIVE_LAMBDA * lambda_max
        smaller = xp.where(is_positive, xp.minimum(high, lambda_max) / 10, 0.0)
        trial = xp.where(xp.isnan(low), smaller, secant)
        trial = xp.where(xp.isnan(high), xp.fmax(10 * low, lambda_max), trial)
        return bracket._replace(trial=xp.where(bracket.is_done, bracket.trial, trial))

    def is_active(bracket: _Bracket) -> Array:
        return ~bracket.is_done.all() & (bracket.iteration < _MAX_ROOT_ITERATIONS)

    def narrow_bracket(bracket: _Bracket) -> _Bracket:
        low, low_excess, high, high_excess, trial, last_sign, is_done, iteration = bracket
        excess = _compute_excess(path, trial, bound)[1]
        is_done |= ~(abs(excess) > _BOUND_TOLERANCE * bound) | ((trial == 0) & (excess < 0))
        is_done |= (high - low <= 1e-14 * high) | (trial > 1e15 * lambda_max)
        factor, is_low = xp.where(xp.sign(excess) == last_sign, 0.5, 1.0), excess > 0
        lower = xp.where(is_low, trial, low), xp.where(is_low, excess, factor * low_excess)
        upper = xp.where(is_low, high, trial), xp.where(is_low, factor * high_excess, excess)
        bracket = _Bracket(*lower, *upper, trial, xp.sign(excess), is_done, iteration + 1)
        return choose_trial(bracket)

    lower, upper = _take_solution(ends, count + 1), _take_solution(ends, count)
    zeros = xp.zeros(count.shape)
    bracket = _Bracket._make([*lower, *upper, zeros, zeros, zeros > 0, 0])
    return run_while_loop(is_active, narrow_bracket, choose_trial(bracket)).trial
