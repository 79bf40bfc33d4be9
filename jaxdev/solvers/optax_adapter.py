"""Minimisation with any optax optimizer, under the convergence test of Newton's method."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdev.arrays import Array, PyTree, is_traced, select_tree
from jaxdev.configuration import apply_settings, get_settings
from jaxdev.errors import require_choice
from jaxdev.execution.closures import SCALAR_TYPE, trace_function
from jaxdev.execution.jaxprs import compute_digest
from jaxdev.numerics.linalg import compute_inverse_cholesky, restrict_matrix
from jaxdev.solvers import newton

OPTAX_MAX_ITER = 10_000
# Each check costs a Hessian.
_MAX_CHECKS = 30


@dataclass(frozen=True)
class Optimizer:
    """An optax optimizer, compared by `key`, which identifies what it computes."""

    transformation: Any = field(compare=False)
    key: Hashable


def _identify_optimizer(solver: Any, parameter_count: int) -> Hashable:
    """Trace one step, since a schedule may read a variable that has changed since the last fit."""
    import optax  # noqa: PLC0415 - slow to import

    def take_step(position: Array, gradient: Array, value: Array) -> PyTree:
        update = optax.with_extra_args_support(solver).update
        extras = {"value": value, "grad": gradient, "value_fn": jnp.sum}
        # As in a fit, the optimizer runs under the standard promotion rules.
        with apply_settings(get_settings()):
            return update(gradient, solver.init(position), position, **extras)

    vector = jax.ShapeDtypeStruct((parameter_count,), float)
    try:
        program, constants, _ = trace_function(take_step, vector, vector, SCALAR_TYPE)
    except (TypeError, ValueError):
        # It needs another `parameter_count`, or it fails again in the fit.
        return object()
    return object() if is_traced(constants) else (program, compute_digest(*constants))


def as_optimizer(solver: Any, parameter_count: int = 1) -> Optimizer | None:
    """The optimizer that `solver` means, or None for Newton's method."""
    if hasattr(solver, "init") and hasattr(solver, "update"):
        return Optimizer(solver, _identify_optimizer(solver, parameter_count))
    if solver is None:
        return None
    if not isinstance(solver, str):
        raise ValueError(
            '`solver` must be "newton", "lbfgs" or an optax optimizer such as '
            f"optax.adam(0.1); got {solver!r}."
        )
    require_choice("solver", solver, ["newton", "lbfgs"])
    if solver == "newton":
        return None
    import optax  # noqa: PLC0415 - slow to import

    return Optimizer(optax.lbfgs(), solver)


class _Iterate(NamedTuple):
    position: Array
    value: Array
    gradient: Array
    optimizer_state: PyTree
    #: A factor on the optimizer's updates, which is halved after one leaves the domain.
    step_size: Array
    iterations: Array


class _Checkpoint(NamedTuple):
    """An iterate, with the result of Newton's convergence test there."""

    iterate: _Iterate
    state: newton.State
    evaluation: newton.Evaluation
    check_count: Array


def minimize_with_optax(
    evaluate: Callable[[Array, Array], newton.Evaluation],
    optimizer: Any,
    state: newton.State,
    settings: newton.Settings,
    *,
    whiten: bool = False,
    divisor: Array = 1.0,
    adapt: Callable[[Array, newton.Evaluation], newton.Settings] | None = None,
) -> newton.State:
    """Step until the estimated Newton decrement is small, then test the exact one, and repeat.

    With `whiten`, the optimizer sees coordinates in which the Hessian is about the identity and
    the optimum about one unit away. Otherwise it sees the objective over `divisor`. `adapt` gives
    the settings of the convergence test at a point.
    """
    import optax  # noqa: PLC0415 - slow to import

    optimizer = optax.with_extra_args_support(optimizer.transformation)

    def invert_hessian(hessian: Array) -> Array:
        return compute_inverse_cholesky(restrict_matrix(hessian, settings.free)).matrix

    origin = jnp.where(evaluate(state.trial, True).value <= state.value, state.trial, state.point)
    first = evaluate(origin, True)
    basis = jnp.diag(settings.free.astype(float))
    if whiten:
        factor = invert_hessian(first.hessian) * settings.free[:, None]
        first_decrement = jnp.square(first.gradient @ factor).sum()
        divisor = first_decrement + 1e-8 * (first.scale + settings.scale) + 1e-200
        basis = factor * jnp.sqrt(divisor)

    def compute_objective(position: Array) -> Array:
        # This uses the gradient from `evaluate`, since reverse mode could reach a masked NaN.
        constant = jax.lax.stop_gradient(position)
        value, gradient, *_ = evaluate(origin + basis @ constant, False)
        value = jnp.where(jnp.isfinite(value), value - first.value, jnp.inf)
        return (value + jnp.nan_to_num(gradient @ basis) @ (position - constant)) / divisor

    def make_iterate(position: Array, *other_fields: PyTree) -> _Iterate:
        value, gradient = jax.value_and_grad(compute_objective)(position)
        return _Iterate(position, value, gradient, *other_fields)

    def take_step(iterate: _Iterate) -> _Iterate:
        position, value, gradient, optimizer_state, step_size, iterations = iterate
        extras = {"value": value, "grad": gradient, "value_fn": compute_objective}
        update, optimizer_state = optimizer.update(gradient, optimizer_state, position, **extras)
        position, next_size = position + step_size * update, jnp.minimum(1.1 * step_size, 1.0)
        trial = make_iterate(position, optimizer_state, next_size, iterations + 1)
        retry = iterate._replace(step_size=step_size / 2, iterations=iterations + 1)
        return select_tree(jnp.isfinite(trial.value), trial, retry)

    def run_until_check(checkpoint: _Checkpoint) -> _Checkpoint:
        iterate, _, evaluation, check_count = checkpoint
        metric = invert_hessian(basis.T @ evaluation.hessian @ basis) * divisor

        def estimate_decrement(iterate: _Iterate) -> Array:
            return jnp.square(iterate.gradient @ metric).sum()

        def needs_step(iterate: _Iterate) -> Array:
            can_step = (iterate.iterations < settings.max_iter) & (iterate.step_size > 1e-12)
            return can_step & (estimate_decrement(iterate) > threshold)

        decrement = estimate_decrement(iterate)
        tolerance = settings.tol * (evaluation.scale + settings.scale)
        # The Hessian of a distant point gives a poor estimate, which limits the reduction.
        threshold = jnp.maximum(jnp.minimum(tolerance, decrement / 10) / 2, decrement * 1e-6)
        iterate = jax.lax.while_loop(needs_step, take_step, iterate)
        point = origin + basis @ iterate.position
        evaluation = evaluate(point, False)
        local_settings = settings if adapt is None else adapt(point, evaluation)
        initial = newton.initialize_state(point, point, jnp.inf, newton.is_running(state))
        result = newton.advance_state(initial, evaluation, local_settings)
        return _Checkpoint(iterate, result, evaluation, check_count + 1)

    def is_running(checkpoint: _Checkpoint) -> Array:
        iterate, result, _, check_count = checkpoint
        is_within_limits = (iterate.iterations < settings.max_iter) & (check_count < _MAX_CHECKS)
        return newton.is_running(result) & is_within_limits

    position = jnp.zeros_like(origin)
    iterate = make_iterate(position, optimizer.init(position), jnp.ones(()), state.iterations)
    last = jax.lax.while_loop(is_running, run_until_check, _Checkpoint(iterate, state, first, 0))
    result = newton.fail_if(newton.is_running(last.state), last.state)
    return result._replace(iterations=last.iterate.iterations)
