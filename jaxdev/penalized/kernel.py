"""Solve one member's path, and map that over a batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from jaxdev import execution
from jaxdev.arrays import Array, PyTree, is_traced
from jaxdev.design.gram import PanelDesign, compute_blockwise_moments
from jaxdev.design.scaling import ColumnScaling
from jaxdev.engine.initialization import fill_auxiliary_start
from jaxdev.engine.status import Status, has_maximum
from jaxdev.execution import Block, Members, OptimizationLevel, Rows, StaticFunction
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.model import Model
from jaxdev.numerics.autodiff import compute_derivatives
from jaxdev.penalized import implicit, problem
from jaxdev.penalized.implicit import fill_nan, mark_undefined_rows
from jaxdev.penalized.problem import RowLoss, Task, WorkingProblem
from jaxdev.solvers.lasso.joint import JointOptions, JointPath, JointProblem, solve_joint_path
from jaxdev.solvers.lasso.path import NullFit, Path, solve_path
from jaxdev.solvers.lasso.proximal import PathConfig
from jaxdev.solvers.newton import Outcome

# A difference that is this fraction of its terms keeps eleven digits.
_MIN_RELATIVE_DIFFERENCE = 1e-5
_MIN_OPTIMIZED_ELEMENTS = 2**21
_MAX_PREDICTOR_ELEMENTS = 2**21


@jax.tree_util.register_static
@dataclass(frozen=True)
class TraceMode:
    """Whether the caller may ask for derivatives."""

    is_differentiable: bool


class Solutions(NamedTuple):
    """The results at each lambda, on the data's scale."""

    lambdas: Array
    coef: Array
    deviance: Array
    status: Array
    #: The coordinates of the estimated `aux`, and `Grid.is_aux_fixed`; None without such `aux`.
    aux: Array | None = None
    is_aux_fixed: Array | None = None


class PathOverview(NamedTuple):
    """The results that hold for a whole path."""

    nobs: Array
    null_fit: NullFit
    #: Each coefficient's multiplier in the norm: its column's scale, 1, or 0 for an intercept.
    penalty_scales: Array


class WorkingPath(NamedTuple):
    """A path in working coordinates. Where it failed, `coef` and `aux` are the null fit's."""

    member: WorkingProblem
    lambdas: Array
    coef: Array
    #: The predictors, if the solver has kept them and no derivative is needed; else empty.
    eta: Array
    status: Array
    null_fit: NullFit
    #: `implicit.compute_probe`, if the caller may ask for derivatives.
    probe: Array | None
    aux: Array | None = None
    is_aux_fixed: Array | None = None

    def map_predictors(
        self, function: Callable[[Array, Array], Array], design: PanelDesign, offset: Array
    ) -> Array:
        """`function(aux, eta)` of each solution on some rows; NaN where there is no solution."""

        def evaluate_row(row: tuple[Array, Array]) -> Array:
            return function(row[1], design.matvec(row[0]) + offset)

        return self.mask_failures(map_solutions(evaluate_row, (self.coef, self.aux), len(offset)))

    def mask_failures(self, values: Array) -> Array:
        """`values`, with NaN in the rows that have no solution."""
        return fill_nan(~has_maximum(self.status), values, self.probe)


def map_solutions(function: Callable[..., PyTree], solutions: PyTree, row_count: int) -> PyTree:
    """`function` of each row of `solutions`, in batches that bound the predictors' memory."""
    size = min(max(_MAX_PREDICTOR_ELEMENTS // row_count, 1), len(solutions[0]))
    return lax.map(function, solutions, batch_size=size)


def _get_status(outcome: Array, is_valid: Array) -> Array:
    return jnp.select(
        [~is_valid, outcome == Outcome.FAILED, outcome == Outcome.UNBOUNDED],
        [Status.INVALID_DATA.value, Status.NOT_CONVERGED.value, Status.SEPARATED.value],
        Status.CONVERGED.value,
    ).astype(jnp.int32)


def solve_member(
    X: Array, obs: MaskedObservations, row_mask: Array, task: Task, mode: TraceMode
) -> WorkingPath:
    """The path of the rows in `row_mask`."""
    family, penalty, grid = task
    weights = jnp.where(row_mask, obs.weigh(1.0), 0.0)
    member = problem.build_problem(X, obs, weights, task)
    objective, request = lax.stop_gradient(member.problem), member.request
    # Lambdas with different `aux` cannot share a Hessian.
    lambda_count = 1 if family.auxiliary_parameters else len(grid.values)
    has_asymptote = any(spec.link.has_asymptote for spec in family.predictors)
    flags = family.is_least_squares, penalty.is_lasso, has_asymptote
    config = PathConfig(len(objective.offset), len(request.start), lambda_count, *flags)
    if family.auxiliary_parameters:
        return _solve_with_aux(member, config, task, weights.sum(), mode)
    if grid.start is not None:
        start = member.scaling.to_working_scale(grid.start)
        request = request._replace(start=jnp.where(jnp.isfinite(start).all(), start, request.start))
    if config.is_quadratic:
        _, scores, curvatures = compute_derivatives(objective.loss, objective.offset)
        moments = compute_blockwise_moments(member.scaling.make_design, X, curvatures, scores)
        hessian, linear = lax.stop_gradient(moments)
        objective = objective._replace(hessian=hessian, linear=linear)
    solve = execution.vmap_sequentially(solve_path)
    path: Path = solve(objective, lax.stop_gradient(request), config)

    status, has_failed = _get_status(path.outcome, request.is_valid), path.outcome == Outcome.FAILED
    path = path._replace(coef=jnp.where(has_failed[:, None], path.null_coef[None], path.coef))
    if mode.is_differentiable:
        probe = implicit.compute_probe(member.problem, path.null_coef, request.lambdas)
        path = implicit.attach_path_derivatives(path, member, config, task, probe)
    else:
        member, probe = member._replace(problem=objective), None
    return WorkingPath(member, path.lambdas, path.coef, path.eta, status, path.null_fit, probe)


def _shift_aux(member: WorkingProblem, aux: Array, coef: Array, sign: int) -> Array:
    """`aux`, for predictors that gain `sign` times what centring takes from those of `coef`."""
    family, scaling = member.rows.family, member.scaling
    if not (family.has_implied_intercept and isinstance(scaling, ColumnScaling)):
        return aux
    return aux + sign * scaling.compute_mean_predictor(coef)


def _make_joint_options(member: WorkingProblem, task: Task, total_weight: Array) -> JointOptions:
    family, penalty, grid = task
    is_aux_fixed = grid.is_aux_fixed

    def convert_start(coef: Array | None = None, aux: Array | None = None) -> tuple[Array, Array]:
        if coef is None:
            return jnp.nan * member.request.start, jnp.nan * penalty.null_aux
        return member.scaling.to_working_scale(coef), _shift_aux(member, aux, coef, -1)

    # Constant columns, which pad a design, have no coefficient to fit.
    column_count = jnp.count_nonzero(abs(member.problem.design.values).max(0))
    return JointOptions(
        start_aux=fill_auxiliary_start(family, penalty.null_aux),
        warm_start=convert_start(grid.start, grid.start_aux),
        alternative_start=convert_start(*penalty.full_fit or ()),
        is_aux_fixed=jnp.zeros(len(grid.values), bool) if is_aux_fixed is None else is_aux_fixed,
        is_rescaled=jnp.asarray(grid.is_rescaled is not None),
        can_saturate=column_count >= jnp.count_nonzero(member.rows.weights),
        is_sparse=penalty.l1_ratio >= problem.MIN_L1_RATIO,
        total_weight=total_weight,
    )


def _solve_with_aux(
    member: WorkingProblem, config: PathConfig, task: Task, total_weight: Array, mode: TraceMode
) -> WorkingPath:
    """Minimise the mean negative log-likelihood plus the penalty over `coef` and `aux`."""
    objective, request, rows, _ = member
    is_log_scale = jnp.array([c.is_bounded for _, c in task.family.iterate_coordinates()])
    functions = Partial(RowLoss.compute_losses, rows), Partial(RowLoss.compute_information, rows)
    joint = JointProblem(objective, *functions, is_log_scale)
    inputs = lax.stop_gradient((joint, request, _make_joint_options(member, task, total_weight)))
    path: JointPath = execution.vmap_sequentially(solve_joint_path)(*inputs, config)
    (coef, aux, outcome, _, is_aux_fixed), null = path.solutions, path.null
    status = _get_status(outcome, request.is_valid)
    status = jnp.where(is_aux_fixed & (outcome == Outcome.OPTIMAL), Status.SEPARATED.value, status)
    lambda_max, null_aux, probe = path.lambda_max, null.point.aux, None
    if mode.is_differentiable:
        probe = implicit.compute_probe(joint.fix_aux(null_aux), null.point.coef, request.lambdas)
        results = implicit.attach_joint_derivatives(path, joint, request, config, task)
        coef, aux, lambda_max, null_aux = results
        coef, aux = (mark_undefined_rows(a, status != Status.CONVERGED, probe) for a in (coef, aux))
        lambda_max = mark_undefined_rows(lambda_max, null.outcome != Outcome.OPTIMAL, probe[0])
    lambdas = request.lambdas * jnp.where(request.is_relative, lambda_max, 1.0)
    lambdas = fill_nan(request.is_relative & (null.outcome == Outcome.FAILED), lambdas, probe)
    if task.grid.is_rescaled is not None:
        lambdas = joint.rescale_lambda(lambdas, aux[0], joint.information(null_aux))
    eta = coef[:, :0]
    return WorkingPath(member, lambdas, coef, eta, status, null.null_fit, probe, aux, is_aux_fixed)


def _compute_mean_deviances(path: WorkingPath, X: Array, row_mask: Array) -> Array:
    """From the quadratic form where that is accurate, which avoids building the design."""
    objective, _, rows, scaling = path.member
    if path.eta.size:
        return path.mask_failures(jax.vmap(rows.compute_deviance)(None, path.eta))
    if objective.hessian is None:
        return path.map_predictors(rows.compute_deviance, objective.design, objective.offset)

    def compute_from_rows() -> Array:
        design = scaling.make_design(X, row_mask)
        return path.map_predictors(rows.compute_deviance, design, objective.offset)

    null_deviance = rows.compute_deviance(None, objective.offset)
    deviances = null_deviance + 2 * objective.evaluate_loss(path.coef).loss
    # Without an intercept the columns are not centred, so their norms exceed 1.
    norms = jnp.sqrt(jnp.diagonal(objective.hessian))
    max_terms = jnp.square(jnp.sqrt(null_deviance) + abs(path.coef) @ norms)
    is_accurate = (deviances > _MIN_RELATIVE_DIFFERENCE * max_terms).all()
    return lax.cond(is_accurate, lambda: path.mask_failures(deviances), compute_from_rows)


def _solve_block(block: Block, task: Task, mode: TraceMode) -> tuple[Solutions, PathOverview]:
    X, obs = block.columns.X, problem.mask_rows(block, task.family)
    path = solve_member(X, obs, obs.is_present, task, mode)
    coef, aux = path.member.scaling.to_data_scale(path.coef), path.aux
    if aux is not None:
        aux = jax.vmap(lambda *row: _shift_aux(path.member, row[0], row[1], 1))(aux, coef)
    coef, aux = jax.tree.map(path.mask_failures, (coef, aux))
    deviance = _compute_mean_deviances(path, X, obs.is_present) * obs.weigh(1.0).sum()
    scales = jnp.where(task.penalty.standardize, path.member.scaling.scales, 1.0)
    overview = PathOverview(
        obs.mask(obs.frequency).sum(), path.null_fit, task.penalty.insert_intercepts(scales)
    )
    return Solutions(path.lambdas, coef, deviance, path.status, aux, path.is_aux_fixed), overview


def _call_on_block(rows: Rows, args: PyTree, shared: tuple[StaticFunction, TraceMode]) -> PyTree:
    return rows.sum(shared[0], args, shared[1])


def _map_members(members: Members, shared_args: tuple[StaticFunction, TraceMode]) -> PyTree:
    # Paths spend their time in library products, so only a large design gains from optimisation.
    is_large = members.row_count * members.total_width >= _MIN_OPTIMIZED_ELEMENTS
    level = OptimizationLevel.FULL if is_large else OptimizationLevel.BASIC
    members = replace(members, optimization_level=level)
    return execution.map_members(_call_on_block, members, shared_args, single_block=True)


_map_traced_members = jax.jit(_map_members)


def map_blocks(function: Callable[..., PyTree], members: Members, lambda_count: int) -> PyTree:
    """`function(block, batched_args, mode)` of each member, with all its rows in one block."""
    width = members.total_width
    row_count = members.row_count if members.segments is None else members.segments.max_size
    members = replace(members, workspace_size=(row_count + width) * (width + lambda_count))
    shared_args = StaticFunction(function), TraceMode(is_traced(members))
    if not is_traced(members):
        return _map_members(members, shared_args)
    # Reverse mode strips the custom rules from a loop's body, so differentiating its result
    # again would give a wrong number.
    results = _map_traced_members(members.pad_segments(), shared_args)
    return implicit.limit_to_first_order(results, members)


def solve_members(model: Model, task: Task) -> tuple[Solutions, PathOverview]:
    """Every member's solutions on its grid."""
    return map_blocks(
        _solve_block, model.to_members(task, allows_blocks=True), task.grid.values.shape[-1]
    )
