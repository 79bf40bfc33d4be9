"""The search for a psychometric curve whose counts are beta-binomial."""

import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array
from jaxdev.engine.strategy import SearchResult
from jaxdev.families.psychometric.curve import PsychometricCurve
from jaxdev.families.psychometric.search import PsychometricStrategy, find_best_curve
from jaxdev.families.restarts import Origin, Restart, RestartStrategy
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.solvers import newton

# A rate's coordinate is stationary on its bounds of 0 and 1, so a search starts this far inside.
_RATE_MARGIN = 0.05


class OverdispersedCurveStrategy(RestartStrategy):
    """Searches from the best binomial curve, which has several maxima, and from the usual start."""

    needs_all_rows = regroups_members = True
    optimizer_error = PsychometricStrategy.optimizer_error

    def solve(self, state: newton.State, settings: newton.Settings) -> SearchResult:
        size, parameters = len(self.basis.is_kept), self.index_parameters()
        start, is_flat = self.rows.sum(_find_binomial_start, state, settings, self.family.base)
        indices = np.arange(len(start))
        restarts = [
            *self.list_restarts(parameters),
            Restart(Origin.DEFAULT_START, state.trial, indices >= 0),
            # The last held result is the best constant.
            Restart(Origin.DEFAULT_START, 0.0 * start, (indices > 0) & (indices < size), True),
        ]
        first = newton.initialize_state(start, start, jnp.inf, newton.is_running(state))
        best, constant = self.run_searches(first, settings, restarts)
        slope_count = settings.free[:size].sum() - 1
        is_flat |= (constant.value - best.value < slope_count) & (slope_count > 0)
        return SearchResult(best, is_flat=is_flat)


def _find_binomial_start(
    obs: MaskedObservations,
    state: newton.State,
    settings: newton.Settings,
    curve: PsychometricCurve,
) -> tuple[Array, Array]:
    """`state.trial` with the best binomial curve, and whether that is flat."""
    size, start = obs.design.size, state.trial
    inputs = state._replace(trial=start[:-1]), settings._replace(free=settings.free[:-1])
    best, is_flat = find_best_curve(obs, *inputs, curve)
    rates = jnp.clip(best.point[size:], _RATE_MARGIN, 1 - _RATE_MARGIN)
    point = jnp.concatenate([best.point[:size], rates, start[-1:]])
    return jnp.where(settings.free, point, start), is_flat
