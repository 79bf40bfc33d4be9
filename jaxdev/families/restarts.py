"""Searches for likelihoods that can have several maxima.

The fast path runs one search, and accepts it only if the data determine every parameter well. The
fallback path runs a sequence of searches, and keeps the best.
"""

import enum
from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, select_tree
from jaxdev.design.basis import Basis
from jaxdev.design.block import get_predictor_indices
from jaxdev.engine.problem import FitContext
from jaxdev.engine.statistics import compute_fit_sums
from jaxdev.engine.strategy import FitStrategy, SearchResult
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.objective import invert_gram
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.solvers import newton
from jaxdev.solvers.newton import Outcome

#: The largest mean variance of a predictor, or of a log dispersion, that the fast path accepts.
_MAX_VARIANCE = 0.25
# In units of log-likelihood. Maxima that differ by less are the same.
_VALUE_TOLERANCE = 1e-6
#: A negative binomial's theta or a beta-binomial's precision that leaves little overdispersion.
_LARGE_PRECISION = 1e8
_PRECISION_NAMES = ("theta", "precision")


class Origin(enum.IntEnum):
    """The point from which a restart takes the parameters that it does not set."""

    DEFAULT_START = 0
    #: The result of the last search that held parameters.
    HELD_RESULT = 1
    BEST_RESULT = 2


class Restart(NamedTuple):
    """One search. It starts at `values` where `is_set`, and otherwise at its `origin`."""

    origin: Array
    values: Array
    is_set: Array
    #: Whether the parameters that are set stay fixed. The result then only starts later searches.
    is_held: Array = False
    #: Whether the coefficients may take steps of any length, as a step function needs.
    is_unlimited: Array = False


class ParameterIndex(NamedTuple):
    """Finds a parameter's coordinates in a point, whether it is constant or has a predictor."""

    context: FitContext
    #: The inverse Cholesky factor of the unweighted Gram matrix.
    factor: Array
    #: The coefficients that make every predictor 1.
    unit_coef: Array

    def get_mask(self, name: str) -> Array:
        """Which coordinates belong to the parameter `name`."""
        return np.array([owner == name for owner in _get_owners(self.context)])

    def pad_coefficients(self, coef: Array) -> Array:
        """The point with these coefficients, and auxiliary coordinates of 0."""
        return jnp.pad(coef, (0, len(_get_owners(self.context)) - len(coef)))

    def set_constant(self, origin: Origin, name: str, value: Array) -> Restart:
        """The search from `origin`, with the parameter `name` at `value` in every row."""
        family, mask = self.context.family, self.get_mask(name)
        if name in family.auxiliary_parameters:
            coordinate = family.auxiliary_parameters[name].encode_value(value)
            return Restart(origin, mask * coordinate, mask)
        (link,) = (spec.link for spec in family.predictors if spec.name == name)
        eta = link.compute_predictor(jnp.asarray(value))
        return Restart(origin, self.pad_coefficients(self.unit_coef * eta), mask)


def _get_owners(context: FitContext) -> list[str]:
    """The name of the parameter that each coordinate of a point belongs to."""
    family, basis, _ = context
    indices = get_predictor_indices(basis.blocks) if basis.blocks else [0] * len(basis.is_kept)
    return [family.predictors[k].name for k in indices] + list(family.auxiliary_parameters)


def find_parameters(family: Family, names: Collection[str]) -> list[str]:
    """Those of `names` that `family` estimates, as constants or through predictors."""
    estimated = [*(spec.name for spec in family.predictors), *family.auxiliary_parameters]
    return [name for name in estimated if name in names]


class _Progress(NamedTuple):
    best: newton.State
    held_result: newton.State
    search_index: Array


class RestartStrategy(FitStrategy[Any]):
    """Searches again from the fit without overdispersion, near which a second maximum can lie."""

    def list_restarts(self, parameters: ParameterIndex) -> list[Restart]:
        """The searches after the first, in order."""
        restarts = []
        for name in find_parameters(self.family, _PRECISION_NAMES):
            held = parameters.set_constant(Origin.DEFAULT_START, name, _LARGE_PRECISION)
            # From a smaller value the search can still go either way.
            free = parameters.set_constant(Origin.HELD_RESULT, name, _LARGE_PRECISION**0.5)
            restarts += [held._replace(is_held=True), free]
        return restarts

    def solve(self, state: newton.State, settings: newton.Settings) -> SearchResult:
        if self.config.optimizer is not None or not self.config.is_fallback:
            return super().solve(state, settings)
        restarts = self.list_restarts(self.index_parameters())
        return SearchResult(self.run_searches(state, settings, restarts)[0])

    def index_parameters(self) -> ParameterIndex:
        """The `ParameterIndex` of this member."""
        gram, sums = self.rows.sum(_sum_design_moments)
        return ParameterIndex(self.context, *self.rows.call(_invert_design, gram, sums, self.basis))

    def run_searches(
        self, state: newton.State, settings: newton.Settings, restarts: list[Restart]
    ) -> tuple[newton.State, newton.State]:
        """The best result from `state` and the `restarts`, and the last held result."""
        rows, zeros = self.rows, np.zeros(len(state.trial))
        restarts = [Restart(Origin.DEFAULT_START, zeros, zeros > 0), *restarts]
        table = Restart(*map(jnp.array, zip(*restarts, strict=True)))

        def run_search(progress: _Progress) -> _Progress:
            result = self.solve_local(*rows.call(_start_search, progress, table, state, settings))
            return rows.call(_record_result, progress, table, result, settings.scale)

        first = _Progress(state, state, np.int32(0))
        last = rows.while_loop(lambda at: at.search_index < len(restarts), run_search, first)
        return last.best, last.held_result

    def run(
        self, state: newton.State, settings: newton.Settings, stride: int, gram: Array
    ) -> SearchResult:
        rows, result = self.rows, super().run(state, settings, stride, gram)
        if self.config.is_fallback:
            return result
        sums = result.sums or rows.sum(compute_fit_sums, result.state.point, self.family)
        inputs = sums.information, rows.sum(_sum_design_moments)[0], settings.free, self.context
        return result._replace(state=rows.call(_reject_ambiguous, result.state, *inputs), sums=sums)


def _sum_design_moments(obs: MaskedObservations) -> tuple[Array, Array]:
    return obs.design.compute_moments(obs.mask(1.0), obs.mask(1.0))


def _invert_design(gram: Array, column_sums: Array, basis: Basis) -> tuple[Array, Array]:
    factor = jnp.where(basis.is_kept, invert_gram(gram, basis), 0.0)
    return factor, factor @ (column_sums[0] @ factor)


def _reject_ambiguous(
    state: newton.State, information: Array, gram: Array, free: Array, context: FitContext
) -> newton.State:
    """`state`, failed if some parameter is so uncertain that another maximum may be higher."""
    family, basis, summary = context
    owners, size = np.array(_get_owners(context)), len(gram)
    factor = invert_gram(information, basis._replace(is_kept=free))
    factor = jnp.where(free[:, None], factor, 0.0)
    covariance = (factor[:, None] * factor[None]).sum(-1)
    # A predictor's terms add up to the mean over the rows of its variance.
    terms = [(covariance[:size, :size] * gram).sum(1) / summary.row_count]
    for index, constraint in enumerate(family.auxiliary_parameters.values(), size):
        coordinate = state.point[index]
        # A coordinate between 0 and 1 is measured relative to its distance from those bounds.
        is_closed = np.isfinite(constraint.low) and np.isfinite(constraint.high)
        unit = abs(coordinate - jnp.round(coordinate)) / 2 if is_closed else 1.0
        terms.append(jnp.where(free[index], covariance[index, index] / unit**2, 0.0)[None])
    variances = (np.unique(owners)[:, None] == owners) @ jnp.concatenate(terms)
    # Large weights shrink the variances, but leave the maxima where they are.
    is_determined = variances.max() * summary.mean_weight < _MAX_VARIANCE
    return newton.fail_if(~is_determined, state)


def _start_search(
    progress: _Progress, table: Restart, default: newton.State, settings: newton.Settings
) -> newton.SearchStart:
    """The first state and the settings of the next search."""
    restart, free = Restart(*(column[progress.search_index] for column in table)), settings.free
    origins = jnp.stack([default.trial, progress.held_result.point, progress.best.point])
    start = jnp.where(free & restart.is_set, restart.values, origins[restart.origin])
    state = newton.initialize_state(start, start, jnp.inf, newton.is_running(default))
    state = select_tree(progress.search_index == 0, default, state)
    # Only coefficients have a predictor scale.
    is_unlimited = restart.is_unlimited & (settings.predictor_scale > 0)
    max_step = jnp.where(is_unlimited, jnp.inf, settings.max_step)
    free &= ~(restart.is_set & restart.is_held)
    return state, settings._replace(free=free, max_step=max_step)


def _record_result(
    progress: _Progress, table: Restart, result: newton.State, scale: Array
) -> _Progress:
    best, is_held = progress.best, table.is_held[progress.search_index]
    tolerance = _VALUE_TOLERANCE * scale + 1e-12 * abs(result.value)
    # A failed search that is higher than every maximum shows that none of them is the best.
    has_failed = best.outcome == Outcome.FAILED
    replaces_failure = has_failed & (result.outcome != Outcome.FAILED)
    is_better = result.value < best.value + jnp.where(replaces_failure, tolerance, -tolerance)
    best = select_tree((progress.search_index == 0) | (is_better & ~is_held), result, best)
    held_result = select_tree(is_held, result, progress.held_result)
    return _Progress(best, held_result, progress.search_index + 1)
