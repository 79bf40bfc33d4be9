"""Derivatives of a path, from the optimality conditions on each solution's fixed support.

Where a derivative does not exist or is not implemented, it is NaN.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve
from jax.scipy.sparse.linalg import cg

from jaxdev.arrays import Array, PyTree, divide_safely, get_namespace, is_traced, select_tree
from jaxdev.execution import vmap_sequentially
from jaxdev.numerics.autodiff import (
    attach_derivative,
    attach_implicit_derivative,
    attach_implicit_rule,
    mark_undefined_derivative,
)
from jaxdev.numerics.linalg import restrict_matrix
from jaxdev.penalized.problem import Task, WorkingProblem
from jaxdev.solvers.lasso.joint import JointPath, JointProblem
from jaxdev.solvers.lasso.path import Path, PathRequest
from jaxdev.solvers.lasso.proximal import PathConfig, Problem
from jaxdev.solvers.newton import Outcome

Operator = Callable[[Array], Array]
LocalSolve = Callable[[PyTree], Array]


def mark_undefined_rows(values: Array, is_undefined: Array, source: Array) -> Array:
    """`values`, whose derivative in `source` is NaN under a mask. Both have its leading axes.

    Unlike `mark_undefined_derivative`, each row depends on its own row of `source` only, and a NaN
    cotangent counts as 0, since it comes from a failed result that the caller has masked.
    """

    def replace_by_nan(_: Operator, tangent: Array) -> Array:
        return jnp.where(abs(tangent) > 0, jnp.nan, jnp.zeros_like(tangent))

    zero, mask = (
        lax.broadcast_in_dim(a, jnp.shape(values), range(jnp.ndim(a)))
        for a in (source - lax.stop_gradient(source), jnp.asarray(is_undefined))
    )
    # The solve is the public way to give one function both a tangent and a cotangent rule.
    zero = jnp.where(mask, zero, 0.0)
    zero = lax.custom_linear_solve(lambda a: a, zero, replace_by_nan, symmetric=True)
    return values + jnp.where(mask, zero, 0.0)


def fill_nan(mask: Array, values: Array, source: Array | None = None) -> Array:
    """`values` with NaN under a `mask` of the leading axes, also as the derivative in `source`."""
    xp = get_namespace(mask, values)
    expanded_mask = xp.reshape(mask, np.shape(mask) + (1,) * (np.ndim(values) - np.ndim(mask)))
    values = xp.where(expanded_mask, np.nan, values)
    return mark_undefined_rows(values, mask, source) if is_traced(source) else values


def limit_to_first_order(results: PyTree, inputs: PyTree) -> PyTree:
    """`results`, whose second derivatives in `inputs` are NaN."""
    tracers = [leaf for leaf in jax.tree.leaves(inputs) if is_traced(leaf)]
    one = mark_undefined_derivative(jnp.ones(()), tracers, True)
    limit = attach_derivative(lambda a, _: a, lambda _, args, tangents: tangents[0] * args[1])
    return jax.tree.map(
        lambda a: limit(a, one) if jnp.issubdtype(a.dtype, jnp.floating) else a, results
    )


def _compute_gradient(problem: Problem, coef: Array) -> Array:
    return problem.design.rmatvec(problem.differentiate_loss(problem.compute_eta(coef[None]))[1][0])


def _compute_lambda_max(problem: Problem, null_coef: Array, factors: Array) -> Array:
    return divide_safely(abs(_compute_gradient(problem, null_coef)), factors, 0.0).max()


def compute_probe(problem: Problem, coef: Array, lambdas: Array) -> Array:
    """For each lambda, a number that depends on every input: the `source` of a NaN derivative."""
    values = _compute_gradient(problem, coef) + problem.l1 + 2 * problem.l2
    # Irregular weights keep the tangents of different entries from cancelling.
    return values @ jnp.sqrt(jnp.arange(len(coef)) + 2.0) + lambdas


class _Root(NamedTuple):
    """A solution of the optimality conditions. Only its `is_free` entries have a derivative."""

    point: Array
    is_free: Array
    config: PathConfig


def _linearize_coef(inputs: tuple[Problem, Array], root: _Root, coef: Array) -> LocalSolve:
    """The coefficients as a function of a problem and a lambda near `inputs`."""
    (problem, lam), (_, is_free, config) = inputs, root

    def compute_residual(point: Array, problem: Problem, lam: Array) -> Array:
        penalty_gradient = problem.l1 * jnp.sign(coef) + problem.l2 * point
        return jnp.where(is_free, _compute_gradient(problem, point) + lam * penalty_gradient, 0.0)

    def multiply_hessian(vector: Array) -> Array:
        tangent = jnp.where(is_free, vector, 0.0)
        _, product = jax.jvp(lambda point: compute_residual(point, *inputs), (coef,), (tangent,))
        return jnp.where(is_free, product, vector)

    def solve_system(_: Operator, vector: Array) -> Array:
        if config.can_overflow:
            return cg(multiply_hessian, vector, tol=1e-11)[0]
        columns = jnp.argsort(~is_free)[: config.max_set_size]
        eta = problem.compute_eta(coef[None])
        _, scores, curvatures = problem.differentiate_loss(eta)
        signed = problem._replace(design=replace(problem.design, is_signed=True))
        hessian = signed.select_columns(columns).compute_hessian(
            eta[0], scores[0], curvatures[0], lam
        )
        hessian = restrict_matrix(hessian, is_free[columns])
        # Members are solved sequentially, since batched LAPACK calls can deadlock a CPU's threads.
        # The lambdas hide default arguments, which `vmap_sequentially` would trace.
        factorize = vmap_sequentially(lambda matrix: lu_factor(matrix))  # noqa: PLW0108
        substitute = vmap_sequentially(lambda lu, b: lu_solve(lu, b))  # noqa: PLW0108
        return vector.at[columns].set(substitute(factorize(hessian), vector[columns]))

    def solve(vector: Array) -> Array:
        step = lax.custom_linear_solve(multiply_hessian, vector, solve_system, symmetric=True)
        return jnp.where(is_free, step, 0.0)

    return lambda nearby: attach_implicit_derivative(coef, compute_residual(coef, *nearby), solve)


_attach_coef_derivative = attach_implicit_rule(lambda _, root: root.point, _linearize_coef)


def attach_path_derivatives(
    path: Path, member: WorkingProblem, config: PathConfig, task: Task, probe: Array
) -> Path:
    """`path`, whose `lambdas` and `coef` are functions of `member`."""
    problem, request, null_fit = member.problem, member.request, path.null_fit
    lambdas, is_optimal = request.lambdas, path.outcome == Outcome.OPTIMAL
    is_intercept = task.penalty.is_intercept

    def attach_row(row: tuple[Array, Array, Array]) -> Array:
        lam, coef, is_solved = row
        is_free = ((coef != 0) | is_intercept) & is_solved
        return _attach_coef_derivative((problem, lam), _Root(coef, is_free, config))

    if request.null_fit is None:
        has_null = ~null_fit.is_unbounded & ~jnp.isnan(path.lambdas[0])
        null_coef = attach_row((0.0, path.null_coef, has_null))
        estimate = _compute_lambda_max(problem, null_coef, request.factors)
        zero = jnp.where(has_null, estimate - lax.stop_gradient(estimate), 0.0)
        lambda_max = mark_undefined_rows(null_fit.lambda_max + zero, ~has_null, probe[0])
        lambdas = lambdas * jnp.where(request.is_relative, lambda_max, 1.0)
    # Checkpointing keeps the residuals of one lambda at a time in memory.
    rows = jnp.where(is_optimal, lambdas, 0.0), path.coef, is_optimal
    coef = mark_undefined_rows(lax.map(jax.checkpoint(attach_row), rows), ~is_optimal, probe)
    lambdas = fill_nan(jnp.isnan(path.lambdas), lambdas, probe)
    return path._replace(lambdas=lambdas, coef=coef, eta=path.eta[:, :0])


def _solve_coef(
    aux: Array, root: _Root, joint: JointProblem, lam: Array, base_information: Array | None
) -> Array:
    """The coefficients of `root`, as a function of `aux` and the other inputs."""
    if base_information is not None:
        lam = joint.rescale_lambda(lam, aux, base_information)
    return _attach_coef_derivative((joint.fix_aux(aux), lam), root)


def _linearize_aux(inputs: PyTree, roots: tuple[_Root, _Root], aux: Array) -> LocalSolve:
    """`aux` as a function of the `inputs` of `_solve_coef`, with the coefficients profiled out."""
    coef_root, (_, is_free, _) = roots

    def compute_residual(point: Array, joint: JointProblem, *rest: Array) -> Array:
        coef = _solve_coef(point, coef_root, joint, *rest)
        return jnp.where(is_free, jax.jacfwd(joint.compute_loss, 1)(coef, point), 0.0)

    inverse = jnp.linalg.inv(restrict_matrix(jax.jacfwd(compute_residual)(aux, *inputs), is_free))
    solve = functools.partial(jnp.matmul, inverse)
    return lambda nearby: attach_implicit_derivative(aux, compute_residual(aux, *nearby), solve)


_attach_aux_derivative = attach_implicit_rule(lambda _, roots: roots[1].point, _linearize_aux)


def attach_joint_derivatives(
    path: JointPath, joint: JointProblem, request: PathRequest, config: PathConfig, task: Task
) -> tuple[Array, Array, Array, Array]:
    """The solutions' `coef` and `aux`, the first lambda, and the null solution's `aux`."""
    null, solutions = path.null, path.solutions
    is_optimal = request.is_valid & (solutions.outcome == Outcome.OPTIMAL) & ~solutions.is_aux_fixed
    is_intercept = task.penalty.is_intercept

    def attach_row(row: tuple[Array, ...], base_information: Array = None) -> tuple[Array, Array]:
        lam, coef, aux, is_interior, is_solved = row
        coef_root = _Root(coef, ((coef != 0) | is_intercept) & is_solved, config)
        inputs = joint, lam, base_information
        aux = _attach_aux_derivative(
            inputs, (coef_root, _Root(aux, is_interior & is_solved, config))
        )
        return _solve_coef(aux, coef_root, *inputs), aux

    has_null = null.outcome == Outcome.OPTIMAL
    null_coef, null_aux = attach_row((0.0, *null.point[:2], null.is_interior, has_null))
    gradient_max = _compute_lambda_max(joint.fix_aux(null_aux), null_coef, request.factors)
    factor = jnp.where(has_null, _compute_lambda_factor(joint, path, gradient_max), 1.0)
    lambda_max = path.lambda_max * factor
    lambdas = request.lambdas * jnp.where(request.is_relative, lambda_max, 1.0)
    information = None if task.grid.is_rescaled is None else joint.information(null_aux)
    rows = jnp.where(is_optimal, lambdas, 0.0), *solutions[:2], solutions.is_interior, is_optimal
    coef, aux = lax.map(jax.checkpoint(lambda row: attach_row(row, information)), rows)
    return coef, aux, lambda_max, null_aux


def _compute_lambda_factor(joint: JointProblem, path: JointPath, gradient_max: Array) -> Array:
    """1, with the relative derivative of the first lambda."""
    has_candidate, null = ~jnp.isnan(path.candidate.loss), path.null.point
    coef, aux = select_tree(has_candidate, path.candidate[:2], null[:2])
    # Both points are minima, so by the envelope theorem the derivative can treat them as fixed.
    decrease = joint.compute_loss(null.coef, null.aux) - joint.compute_loss(coef, aux)
    crossing = divide_safely(decrease, joint.compute_penalty(coef), 0.0)
    lambda_max = jnp.where(has_candidate, crossing, gradient_max)
    return divide_safely(lambda_max, lax.stop_gradient(lambda_max), 1.0)
