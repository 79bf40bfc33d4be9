"""Newton steps on a float32 copy of the design, which give the float64 search its start.

On a GPU such a pass reads half the bytes. It needs no line search either, because its result is
used only if it converges. The float64 search then judges convergence, usually in one evaluation.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxdev.arrays import Array
from jaxdev.engine.problem import FitContext
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.objective import evaluate_objective
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.solvers import newton

_MAX_STEPS = 8
# A step squares the decrement, so the next one is below the default tolerance.
_TOLERANCE = 1e-4


class _Iterate(NamedTuple):
    point: Array
    #: That of the step to `point`, in units of log-likelihood.
    decrement: Array
    step_count: Array


def is_applicable(family: Family) -> bool:
    """Whether the maximum takes several steps, and does not depend on the start."""
    return family.is_log_concave and not (family.auxiliary_parameters or family.is_least_squares)


def improve_start(
    obs: MaskedObservations, state: newton.State, settings: newton.Settings, context: FitContext
) -> newton.State:
    """A search's first `state`, with its trial point near the maximum if the steps converge."""
    obs = obs._replace(design=obs.design.round_to_float32())
    max_steps = jnp.where(
        newton.is_running(state), jnp.minimum(settings.max_iter - 1, _MAX_STEPS), 0
    )

    def is_active(iterate: _Iterate) -> Array:
        return (iterate.decrement > _TOLERANCE) & (iterate.step_count < max_steps)

    def take_step(iterate: _Iterate) -> _Iterate:
        arguments = iterate.point, False, context.family, context.summary.nobs
        _, gradient, hessian, scale = evaluate_objective(obs, *arguments)
        gradient = jnp.where(settings.free, gradient, 0.0)
        direction = settings.linear_solver(hessian, -gradient, settings.free).direction
        decrement = -(gradient * direction).sum() / (scale + settings.scale)
        return _Iterate(iterate.point + direction, decrement, iterate.step_count + 1)

    start = _Iterate(state.trial, jnp.full((), jnp.inf), state.iterations)
    point, decrement, step_count = lax.while_loop(is_active, take_step, start)
    is_converged = (decrement <= _TOLERANCE) & jnp.isfinite(point).all()
    trial = jnp.where(is_converged, point, state.trial)
    iterations = jnp.where(is_converged, step_count, state.iterations)
    return state._replace(trial=trial, direction=trial - state.point, iterations=iterations)
