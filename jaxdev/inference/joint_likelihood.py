"""The likelihood in all parameters, and the profile of a function of them by a quadratic penalty.

A minimum of the loss plus any function of a quantity has the least loss among the points with that
value of the quantity. So it lies on the profile, and no nonlinear constraint need be solved.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, PyTree, get_namespace, prepend_batch_axes
from jaxdev.engine.dispersion import sum_saturated_loglik
from jaxdev.engine.problem import KernelConfig
from jaxdev.engine.strategy import get_strategy_type
from jaxdev.execution import Block, Rows, map_members
from jaxdev.inference.estimability import mask_block
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.row_statistics import FittedBlock, map_at_estimate
from jaxdev.likelihood import objective
from jaxdev.likelihood.family import AuxValues, Family
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics.autodiff import compute_derivatives
from jaxdev.numerics.linalg import compute_inverse_cholesky, restrict_matrix
from jaxdev.solvers import newton

# The penalty's curvature relative to the likelihood's, which keeps the minimum near the target.
_PENALTY_WEIGHT = 16.0
_MAX_STEP_NORM = 100.0


class Quantity(Protocol):
    """A function of one member's parameters, which is a static pytree."""

    #: Whether an aliased coefficient counts as 0, since the caller knows what is determined.
    allows_aliased: ClassVar[bool]

    @property
    def uses_aux(self) -> bool:
        """Whether it depends on more than the coefficients."""

    def __call__(self, coef: Array, aux: AuxValues, arguments: PyTree, /) -> Array: ...


class JointCoordinates(NamedTuple):
    """Coordinates in which the estimate is 0 and its covariance is the identity."""

    #: The coefficients, the auxiliary coordinates, and the logarithm of the dispersion.
    center: Array
    factor: Array
    is_aliased: Array
    #: What a quantity takes beside the parameters.
    arguments: PyTree = ()

    def evaluate_quantity(self, quantity: Quantity, point: Array, family: Family) -> Array:
        """`quantity` at `point`."""
        parameters = self.center + self.factor @ point
        size = len(parameters) - family.coordinate_count - 1
        aux = family.decode_aux(parameters[size:-1])
        if family.dispersion_name:
            aux[family.dispersion_name] = family.convert_dispersion(jnp.exp(parameters[-1]))
        return quantity(parameters[:size], aux, self.arguments)


def _compute_aux_hessian(fitted: FittedBlock, dispersion: Array) -> Array:
    def compute_loss(point: Array) -> Array:
        shifted = fitted._replace(parameters=fitted.parameters._replace(aux_coordinates=point[:-1]))
        return -(fitted.obs.frequency * shifted.compute_logliks(jnp.exp(point[-1]))).sum()

    point = jnp.append(fitted.parameters.aux_coordinates, jnp.log(dispersion))
    return jax.jacfwd(jax.jacfwd(compute_loss))(point)


def _invert_aux_hessian(hessian: Array, free: Array) -> Array:
    # A parameter on a bound of its range has no curvature, and counts as known.
    free &= jnp.diagonal(hessian) > 1e-6
    return compute_inverse_cholesky(restrict_matrix(hessian, free)).matrix * free[:, None]


def _aux_factor_kernel(rows: Rows, extra: tuple[Array, Array]) -> Array:
    dispersion, free = extra
    return rows.call(_invert_aux_hessian, rows.sum(_compute_aux_hessian, dispersion), free)


def make_joint_coordinates(
    fit: FittedModel, arguments: PyTree, *, with_aux: bool
) -> JointCoordinates:
    """Parameters that `fit.cov` does not cover are orthogonal to those that it does."""
    estimate, family, xp = fit.estimate, fit.family, get_namespace(fit)
    size, covered_count = len(fit.names), estimate.inverse_cholesky_factor.shape[-1]
    total, no_padding = size + family.coordinate_count + 1, [(0, 0)] * fit.model.rank
    factor = estimate.inverse_cholesky_factor * xp.sqrt(fit.dispersion)[..., None, None]
    factor = xp.pad(factor, no_padding + [(0, total - covered_count)] * 2)
    has_dispersion = family.dispersion_name is not None
    free = np.append(np.arange(size, total - 1) >= covered_count, has_dispersion)
    if with_aux and free.any():
        extra = (estimate.ml_dispersion, free[(None,) * fit.model.rank])
        aux_factor = map_at_estimate(fit, _aux_factor_kernel, extra)
        factor += xp.pad(aux_factor, no_padding + [(size, 0)] * 2)
    with np.errstate(divide="ignore"):
        log_dispersion = xp.log(estimate.ml_dispersion)[..., None]
    center = xp.concatenate([estimate.coef, estimate.aux_coordinates, log_dispersion], -1)
    is_aliased, arguments = xp.isnan(center), prepend_batch_axes(arguments, fit.model.rank)
    return JointCoordinates(xp.where(is_aliased, 0.0, center), factor, is_aliased, arguments)


class _Problem(NamedTuple):
    """The loss, plus a penalty on the distance of a quantity from `target` in units of `se`."""

    family: Family
    joint: JointCoordinates
    #: Which of the quantity's values is penalised.
    index: Array
    target: Array
    se: Array
    start: Array
    #: The dispersion to hold; NaN if it is free.
    dispersion: Array


class Solution(NamedTuple):
    """A point on the profile of the quantity. `loss` is NaN if the search failed."""

    point: Array
    loss: Array
    value: Array


def _whiten_block(block: Block, problem: _Problem, config: KernelConfig) -> MaskedObservations:
    obs, (center, factor, *_) = mask_block(block, problem.family, config), problem.joint
    size = obs.design.size
    design = obs.design
    # The factor mixes the coefficients of several predictors, whose designs stay separate.
    if not config.blocks:
        design = design.transform(jnp.zeros(size), factor[:size, :size])
    return obs._replace(offset=obs.offset + obs.design.matvec(center[:size]), design=design)


def _evaluate_loss(
    obs: MaskedObservations, point: Array, use_modified_hessian: Array, problem: _Problem
) -> newton.Evaluation:
    """This block's contribution to the negative log-likelihood, with its derivatives in `point`."""
    family, (center, factor, *_), size = problem.family, problem.joint, obs.design.size
    # A single predictor's design already contains the coefficients' block of the factor.
    is_single = len(family.predictors) == 1
    jacobian = factor.at[:size, :size].set(jnp.eye(size)) if is_single else factor
    inner = center.at[:size].set(0.0) + jacobian @ point
    evaluation = objective.evaluate_objective(obs, inner[:-1], use_modified_hessian, family, 1.0)
    loss, gradient, hessian, _ = evaluation
    if not (family.has_dispersion or family.dispersion_name):
        gradient, hessian = jnp.append(gradient, 0.0), jnp.pad(hessian, (0, 1))
    else:
        eta, aux = objective.split_point(obs, inner[:-1])
        is_held = ~jnp.isnan(problem.dispersion)
        dispersion = jnp.where(is_held, problem.dispersion, jnp.exp(inner[-1]))
        half_deviance = obs.weigh(family.deviance(obs.y, eta, family.decode_aux(aux))).sum() / 2
        derivatives = compute_derivatives(
            lambda log: sum_saturated_loglik(obs, jnp.exp(log), family, aux), inner[-1]
        )
        saturated, first, second = (jnp.where(is_held, 0.0, part) for part in derivatives)
        border = jnp.where(use_modified_hessian, 0.0, -gradient)[:, None]
        corner = jnp.full((1, 1), half_deviance - second * dispersion)
        loss = half_deviance / dispersion - saturated
        gradient = jnp.append(gradient, -half_deviance - first * dispersion) / dispersion
        hessian = jnp.block([[hessian, border], [border.T, corner]]) / dispersion
    hessian = jacobian.T @ hessian @ jacobian
    return newton.Evaluation(loss, gradient @ jacobian, hessian, jnp.zeros(()))


def _compute_loss(obs: MaskedObservations, point: Array, problem: _Problem) -> Array:
    return _evaluate_loss(obs, point, False, problem).value


def _compute_value(point: Array, problem: _Problem, quantity: Quantity) -> Array:
    return problem.joint.evaluate_quantity(quantity, point, problem.family).ravel()[problem.index]


def _evaluate_penalty(
    problem: _Problem, quantity: Quantity, point: Array, use_modified_hessian: Array
) -> newton.Evaluation:
    def compute_residual(point: Array) -> Array:
        return (_compute_value(point, problem, quantity) - problem.target) / problem.se

    return evaluate_quadratic_penalty(compute_residual, point, use_modified_hessian)


def evaluate_quadratic_penalty(
    compute_residual: Callable[[Array], Array], point: Array, use_modified_hessian: Array
) -> newton.Evaluation:
    """The penalty on a quantity's distance from its target, which is in standard errors."""
    residual, gradient = jax.value_and_grad(compute_residual)(point)
    # The modified Hessian is Gauss and Newton's.
    hessian = jax.hessian(compute_residual)(point)
    curvature = jnp.where(use_modified_hessian, 0.0, residual * hessian)
    terms = residual**2 / 2, residual * gradient, jnp.outer(gradient, gradient) + curvature, 0.0
    return newton.Evaluation(*(_PENALTY_WEIGHT * term for term in terms))


def _initialize_search(problem: _Problem) -> tuple[newton.State, newton.Settings]:
    free = jnp.diagonal(problem.joint.factor) != 0
    free = free.at[-1].set(free[-1] & jnp.isnan(problem.dispersion))
    return initialize_penalized_search(problem.start, free, problem.se > 0)


def initialize_penalized_search(start: Array, free: Array, is_valid: Array) -> newton.SearchStart:
    """The state and settings of a search in coordinates of unit covariance."""
    state = newton.initialize_state(start, start, jnp.inf, is_valid)
    return state, newton.make_default_settings(free, tol=1e-10, max_step=_MAX_STEP_NORM)


def _make_solution(
    state: newton.State, loss: Array, problem: _Problem, quantity: Quantity
) -> Solution:
    loss = jnp.where(state.outcome == newton.Outcome.OPTIMAL, loss, jnp.nan)
    return Solution(state.point, loss, _compute_value(state.point, problem, quantity))


def _compute_penalty(problem: _Problem, quantity: Quantity, point: Array, aux: AuxValues) -> Array:
    size, (center, factor, _, arguments) = len(point), problem.joint
    value = quantity(center[:size] + factor[:size, :size] @ point, aux, arguments).ravel()
    return _PENALTY_WEIGHT * jnp.square((value[problem.index] - problem.target) / problem.se) / 2


def _has_own_search(family: Family) -> bool:
    return len(family.predictors) == 1 and get_strategy_type(family).solve_penalized is not None


def _solve_by_strategy(obs: MaskedObservations, problem: _Problem, quantity: Quantity) -> Solution:
    """The family's own search, which handles bounded parameters and several maxima."""
    family, (state, settings) = problem.family, _initialize_search(problem)
    center = problem.joint.center.at[: obs.design.size].set(0.0)[:-1]
    state = state._replace(trial=center + state.trial[:-1])
    column_norms = jnp.sqrt(obs.design.compute_column_sums()[2])
    settings = settings._replace(free=settings.free[:-1], predictor_scale=column_norms)
    penalty = jax.tree_util.Partial(_compute_penalty, problem, quantity)
    state, _ = get_strategy_type(family).solve_penalized(obs, state, settings, family, penalty)
    point = jnp.append(state.point - center, 0.0)
    loss = objective.compute_loss(obs, state.point, family)
    loss = jnp.where(state.outcome == newton.Outcome.FAILED, jnp.nan, loss)
    return Solution(point, loss, _compute_value(point, problem, quantity))


def _penalized_kernel(
    rows: Rows, problem: _Problem, shared_args: tuple[Quantity, KernelConfig]
) -> Solution:
    quantity, config = shared_args
    rows = rows.map(_whiten_block, problem, config)
    if _has_own_search(problem.family):
        return rows.sum(_solve_by_strategy, problem, quantity)
    state, settings = rows.call(_initialize_search, problem)
    penalty = jax.tree_util.Partial(_evaluate_penalty, problem, quantity)
    state = objective.run_newton(rows, _evaluate_loss, state, settings, problem, penalty=penalty)
    loss = rows.sum(_compute_loss, state.point, problem)
    return rows.call(_make_solution, state, loss, problem, quantity)


def make_penalized_search(
    fit: FittedModel, joint: JointCoordinates, quantity: Quantity, se: Array, uses_dispersion: Array
) -> Callable[[Array, Array, Array | None], Solution]:
    """`search(target, start, where)`, with two members on the last axis for each quantity."""
    model, xp = fit.model, get_namespace(fit, se)
    index = (np.arange(se.shape[-1]) // 2).reshape((1,) * (se.ndim - 1) + (-1,))
    dispersion = xp.where(uses_dispersion | (not fit.family.has_dispersion), np.nan, fit.dispersion)
    is_coef = np.arange(joint.center.shape[-1]) < len(fit.names)
    factor = xp.where(is_coef[:, None] & ~is_coef, 0.0, joint.factor)
    # A strategy's search takes all of a member's rows as one block.
    if is_single_block := _has_own_search(model.family):
        is_aux = np.append(~is_coef[:-1], False)
        factor = xp.where(is_aux[:, None], np.diag(is_aux), factor)
    joint, shared_args = joint._replace(factor=factor), (quantity, model.kernel_config)

    def search(target: Array, start: Array, where: Array | None) -> Solution:
        problem = _Problem(model.row_family, joint, index, target, se, start, dispersion)
        members = replace(model.to_members(problem, allows_blocks=True), has_private_columns=True)
        return map_members(
            _penalized_kernel, members, shared_args, where=where, single_block=is_single_block
        )

    return search
