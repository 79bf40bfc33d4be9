"""Derivatives of a fit with respect to its data, from the optimum alone.

The score g is zero at the estimate, so a change of the data moves the estimate by -H^-1 dg, with
the observed Hessian H. That step has the value 0 and the right derivative, and every other result
is recomputed after it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.design.basis import Basis, change_basis
from jaxdev.design.block import get_predictor_indices
from jaxdev.engine import barrier
from jaxdev.engine.firth_objective import DesignPair, compute_adjustment
from jaxdev.engine.problem import Estimate, FitOptions, FitProblem, KernelConfig, SolverResult
from jaxdev.engine.statistics import compute_fit_statistics
from jaxdev.engine.status import has_finite_maximum, has_maximum
from jaxdev.engine.strategy import get_strategy_type
from jaxdev.execution import Block, Members, Rows, TracedRows, map_members
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.objective import evaluate_objective
from jaxdev.likelihood.observations import MaskedObservations, mask_observations, summarize_rows
from jaxdev.numerics.autodiff import attach_implicit_derivative, stop_gradient_unless
from jaxdev.numerics.linalg import compute_inverse_cholesky, restrict_matrix
from jaxdev.solvers import newton

# Beyond this, the products in a derivative could overflow.
_MAX_ZERO_WEIGHT_DEVIANCE = 1e50


class _Solution(NamedTuple):
    problem: FitProblem
    estimate: Estimate
    #: The columns that enter Firth's adjustment; None for maximum likelihood.
    firth_mask: Array | None
    inverse_hessian: Array = None


class _LocalProblem(NamedTuple):
    """A member's problem in coordinates that are centred on its estimate."""

    obs: MaskedObservations
    family: Family
    basis: Basis
    point: Array
    is_searched: Array
    #: The rows in the user's columns.
    original: MaskedObservations


def _mask_rows(block: Block, family: Family, config: KernelConfig) -> MaskedObservations:
    return mask_observations(block, family, intercept=config.intercept, blocks=config.blocks)


def _include_zero_weight_rows(
    block: Block, family: Family, estimate: Estimate, config: KernelConfig
) -> tuple[Block, Array | None]:
    """Make valid rows of weight or frequency 0 count, and give the multipliers that cancel them.

    No value changes, but those weights get their one-sided derivatives.
    """
    data = block.columns
    weights = {k: a for k, a in data.get_vectors().items() if k in ("weights", "frequency")}
    if not weights:
        return block, None
    included = data._replace(**{name: jnp.where(a == 0, 1.0, a) for name, a in weights.items()})
    obs = _mask_rows(block._replace(columns=included), family, config)
    eta = obs.offset + obs.design.matvec(jnp.nan_to_num(estimate.coef))
    aux = family.decode_aux(estimate.aux_coordinates) | obs.columns
    # A row may lie outside the domain, since it had no part in the search.
    deviance = family.deviance(obs.y, eta, aux)
    is_included = data.is_absent() & obs.is_present & (deviance < _MAX_ZERO_WEIGHT_DEVIANCE)
    ones = {name: jnp.where(is_included, 1.0, a) for name, a in weights.items()}
    multipliers = math.prod(jnp.where(is_included, a, 1.0) for a in weights.values())
    return block._replace(columns=data._replace(**ones)), multipliers


def _make_local_problem(block: Block, solution: _Solution, config: KernelConfig) -> _LocalProblem:
    problem, estimate = solution.problem, solution.estimate
    is_usable = has_maximum(estimate.status)
    parameters = problem.family, problem.coef, problem.aux_coordinates
    family, held_coef, held_aux = stop_gradient_unless(is_usable, parameters)
    block, multipliers = _include_zero_weight_rows(block, family, estimate, config)
    is_present = is_usable & _mask_rows(block, family, config).is_present
    masks = {1: is_present, 2: is_present[:, None]}
    data = jax.tree.map(lambda a: jnp.where(masks[a.ndim], a, 1.0), block.columns)
    obs = _mask_rows(block._replace(columns=data, is_data=is_present), family, config)
    if multipliers is not None:
        obs = obs._replace(frequency=obs.frequency * multipliers)

    size = len(estimate.coef)
    is_kept = problem.free_coef & ~jnp.isnan(estimate.coef)
    held_coef = 0.0 if held_coef is None else jnp.where(problem.free_coef, 0.0, held_coef)
    # Rows that do not count get a predictor at which every derivative is finite.
    fitted = obs.offset + obs.design.matvec(jnp.where(is_kept, estimate.coef, held_coef))
    placeholder = jax.lax.stop_gradient(family.link.compute_predictor(jnp.array(0.5)))
    eta = jnp.where(is_present, fitted, placeholder)
    mask = is_kept[:, None] & is_kept[None]
    if config.blocks:
        predictors = get_predictor_indices(config.blocks)
        mask &= predictors[:, None] == predictors[None]
    factor = jax.lax.stop_gradient(estimate.inverse_cholesky_factor[:size, :size])
    matrix, row_count = jnp.where(mask, factor, 0.0), is_present.sum()
    basis = Basis(jnp.zeros(size), matrix, is_kept, jnp.ones(size), row_count)
    free_aux = problem.free[size:]
    coordinates = jnp.where(free_aux | jnp.isnan(held_aux), estimate.aux_coordinates, held_aux)
    point = jnp.append(jnp.zeros(size), jnp.where(is_usable, coordinates, 0.0))
    centered = change_basis(obs._replace(offset=eta), basis)
    return _LocalProblem(centered, family, basis, point, jnp.append(is_kept, free_aux), obs)


def _compute_equations(local: _LocalProblem) -> tuple[Array, ...]:
    """The estimating equations, and their Jacobian in the parameters."""
    obs, family = local.obs, local.family
    if barrier.can_reach_boundary(family):
        return barrier.compute_equations(obs, local.point, family, local.basis)
    return get_strategy_type(family).compute_equations(obs, local.point, family)


def _compute_firth_score(
    point: Array, local: _LocalProblem, firth_mask: Array, config: KernelConfig
) -> Array:
    gradient = evaluate_objective(local.obs, point, False, local.family, 1.0).gradient
    block = DesignPair(local.original, local.obs)
    return gradient - compute_adjustment(block, point, local.family, firth_mask, config.intercept)


def _invert_firth_jacobian(local: _LocalProblem, firth_mask: Array, config: KernelConfig) -> Array:
    """The Jacobian is not symmetric, but near enough to the identity for normal equations."""
    _, jacobian_product = jax.linearize(
        lambda point: _compute_firth_score(point, local, firth_mask, config), local.point
    )
    transposed = jax.lax.map(jacobian_product, jnp.eye(len(local.point)))
    transposed = restrict_matrix(transposed, local.is_searched)
    factor = compute_inverse_cholesky(transposed @ transposed.T).matrix
    return factor @ factor.T @ transposed


def _find_differentiable(estimate: Estimate) -> Array:
    """The coefficients, then the auxiliary parameters, that have a finite estimate."""
    is_finite = has_maximum(estimate.status) & ~estimate.is_diverging & ~jnp.isnan(estimate.coef)
    has_aux = has_finite_maximum(estimate.status) | is_finite.any()
    return jnp.append(is_finite, jnp.full(len(estimate.aux_coordinates), has_aux))


def _compute_inverse_hessian(rows: Rows, solution: _Solution, config: KernelConfig) -> Array:
    local = rows.sum(_make_local_problem, solution, config)
    if solution.firth_mask is None:
        hessian = restrict_matrix(_compute_equations(local)[1], local.is_searched)
        factor = compute_inverse_cholesky(hessian).matrix
        inverse = factor @ factor.T
    else:
        inverse = _invert_firth_jacobian(local, solution.firth_mask, config)
    has_derivative = local.is_searched & _find_differentiable(solution.estimate).any()
    return jnp.where(has_derivative[:, None] & has_derivative[None], inverse, 0.0)


def _recompute_estimate(block: Block, solution: _Solution, config: KernelConfig) -> Estimate:
    local, estimate = _make_local_problem(block, solution, config), solution.estimate
    if solution.firth_mask is None:
        score = _compute_equations(local)[0]
    else:
        score = _compute_firth_score(local.point, local, solution.firth_mask, config)
    score = jnp.where(local.is_searched, score, 0.0)
    point = attach_implicit_derivative(local.point, score, lambda r: solution.inverse_hessian @ r)
    state = newton.initialize_state(point, point, 0.0, True)
    state, problem = state._replace(outcome=newton.Outcome.OPTIMAL.value), solution.problem
    summary, rows = summarize_rows(local.obs), TracedRows(local.obs)
    fields = state, local.basis, summary, local.is_searched, problem.coef, problem.free_coef
    result = SolverResult(*fields, known_dispersion=estimate.ml_dispersion)
    recomputed = compute_fit_statistics(rows, result, local.family, True)
    factor = recomputed.inverse_cholesky_factor
    factor = stop_gradient_unless(_find_differentiable(estimate)[: len(factor), None], factor)
    return recomputed._replace(inverse_cholesky_factor=factor)


def _recompute_member(rows: Rows, solution: _Solution, config: KernelConfig) -> Estimate:
    # Recomputing in the backward pass keeps a batch's memory to that of one chunk.
    return rows.sum(jax.checkpoint(_recompute_estimate), solution, config)


def linearize_fit(
    members: Members, options: FitOptions, estimate: Estimate, firth_mask: Array | None = None
) -> Callable[[Members], Estimate]:
    """A function of the data that equals `estimate` at `members`, and has its derivative there.

    `firth_mask` marks the columns of Firth's adjustment, if `estimate` is Firth's.
    """
    config = KernelConfig(options.config.intercept, options.config.blocks)
    solution = _Solution(members.batched_args, estimate, firth_mask)
    inverse = map_members(_compute_inverse_hessian, replace(members, batched_args=solution), config)

    def recompute(perturbed: Members) -> Estimate:
        arguments = _Solution(perturbed.batched_args, estimate, firth_mask, inverse)
        return map_members(_recompute_member, replace(perturbed, batched_args=arguments), config)

    return recompute
