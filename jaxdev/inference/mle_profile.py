"""Functions of the parameters of `jd.mle`: their delta-method errors and profile intervals."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, PyTree, append_batch_axis, get_namespace, prepend_batch_axes
from jaxdev.execution import Rows, map_members
from jaxdev.execution.closures import Program
from jaxdev.inference import joint_likelihood, profile
from jaxdev.inference.joint_likelihood import Solution
from jaxdev.inference.mle_estimation import Parameterization, evaluate_loss, make_loss, make_members
from jaxdev.inference.mle_fitted import FittedLikelihood, map_likelihood
from jaxdev.inference.sandwich import require_model_based
from jaxdev.numerics import tails
from jaxdev.solvers import newton


class ParameterFunction(NamedTuple):
    """A function of the unconstrained coordinates: `program` of the parameters, or the identity."""

    parameters: Parameterization
    program: Program | None = None

    def __call__(self, point: Array, constants: PyTree) -> Array:
        if self.program is None:
            return point
        return self.program(constants, self.parameters.unflatten(self.parameters.constrain(point)))


def _delta_kernel(_: Rows, batched_args: PyTree, function: ParameterFunction) -> PyTree:
    point, factor, constants = batched_args
    gradient = jax.jacrev(lambda at: function(at, constants))(point)
    return function(point, constants), jnp.linalg.norm(gradient @ factor, axis=-1)


def linearize_function(
    fit: FittedLikelihood, function: ParameterFunction, constants: PyTree
) -> tuple[Array, Array]:
    """The value of `function` and its standard error, which is NaN unless `fit` converged."""
    ndim = len(fit.batch_shape)
    batched_args = fit.optimum.point, fit.coordinate_factor, prepend_batch_axes(constants, ndim)
    return map_members(_delta_kernel, make_members(batched_args, ndim), function)


def _penalized_kernel(_: Rows, batched_args: PyTree, shared_args: PyTree) -> Solution:
    """The minimum of the loss plus the penalty of `joint_likelihood`."""
    inputs, optimum, (constants, index, target, se, start) = batched_args
    method, function = shared_args
    loss = make_loss(inputs, method)

    def get_coordinates(point: Array) -> Array:
        return optimum.point + optimum.inverse_cholesky_factor @ point

    def compute_value(point: Array) -> Array:
        return function(get_coordinates(point), constants).ravel()[index]

    def take_step(state: newton.State) -> newton.State:
        evaluation = evaluate_loss(lambda point: loss(get_coordinates(point)), state.trial)
        penalty = joint_likelihood.evaluate_quadratic_penalty(
            lambda at: (compute_value(at) - target) / se, state.trial, state.use_modified_hessian
        )
        total = newton.Evaluation(*map(jnp.add, evaluation, penalty))
        return newton.advance_state(state, total, settings)

    free = np.ones(len(start), bool)
    state, settings = joint_likelihood.initialize_penalized_search(start, free, se > 0)
    state = jax.lax.while_loop(newton.is_running, take_step, state)
    is_optimal = state.outcome == newton.Outcome.OPTIMAL
    value = jnp.where(is_optimal, loss(get_coordinates(state.point)), jnp.nan)
    return Solution(state.point, value, compute_value(state.point))


def profile_function(
    fit: FittedLikelihood, function: ParameterFunction, constants: PyTree, level: Array
) -> Array:
    """The profile interval of each value of `function`, along a last axis."""
    require_model_based(fit, "A profile interval")
    shape, (estimate, errors) = fit.batch_shape, linearize_function(fit, function, constants)
    xp, fits = get_namespace(estimate, level), append_batch_axis(fit, len(shape))
    value, se = (xp.repeat(a.reshape(*shape, -1), 2, -1) for a in (estimate, errors))
    index = prepend_batch_axes(np.arange(value.shape[-1]) // 2, len(shape))
    shared = prepend_batch_axes(constants, len(shape) + 1), index

    def search(target: Array, start: Array, where: Array | None) -> Solution:
        extra = *shared, target, se, start
        return map_likelihood(fits, _penalized_kernel, extra, function, where)

    critical = tails.critical_value(level, np.inf) + xp.zeros(value.shape)
    limits = profile.find_penalized_limits(search, value, se, critical, len(fit.names))
    interval = limits.reshape(*estimate.shape, 2)
    profile.warn_of_missing_limits(interval, xp.isfinite(estimate + errors) & (errors > 0))
    return interval


def profile_coordinates(fit: FittedLikelihood, level: Array) -> Array:
    """The profile interval of each unconstrained coordinate, (..., p, 2)."""
    return profile_function(fit, ParameterFunction(fit.parameters), (), level)
