"""Refits with some coefficients held fixed, and the increase of the objective that this causes.

`refit_constrained` runs the whole estimator. `solve_constrained` is its fast path for a concave
likelihood, whose constrained maximum lies near the estimate. In coordinates where the estimate's
information is the identity, gradient steps of Barzilai and Borwein's (1988) length converge in a
few passes. They need no Hessian, and all of a member's searches share each pass over its rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, divide_safely, get_namespace, is_traced
from jaxdev.engine.problem import Estimate
from jaxdev.execution import Rows
from jaxdev.inference import row_statistics
from jaxdev.inference.comparability import is_maximal
from jaxdev.inference.estimation import estimate_firth, estimate_model
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.row_statistics import FittedBlock, get_coefficient_factor, map_at_estimate

_MAX_SEQUENTIAL_REFITS = 16
# A thousandth of a fit's tolerance, since the information may be smaller than at the estimate.
_GRADIENT_TOLERANCE = 1e-11
_DEVIANCE_TOLERANCE = 1e-8
_MAX_PASSES = 60
_MAX_CONCURRENT_SEARCHES = 32


def has_objective(fit: FittedModel) -> bool:
    """Whether `fit` maximises a likelihood, with or without a penalty."""
    return not fit.is_firth or fit.family.has_canonical_link


def require_objective(fit: FittedModel, operation: str) -> None:
    """Raise a `ValueError` unless `fit` has an objective that `operation` can profile."""
    if not has_objective(fit):
        raise ValueError(
            f"{operation} needs a penalised likelihood, which Firth's estimate maximises only "
            "under the canonical link. Use jd.wald_test or a Wald interval."
        )


def require_maximum_likelihood(fit: object, operation: str) -> None:
    """Raise a `ValueError` for Firth's estimate."""
    if isinstance(fit, FittedModel) and fit.is_firth:
        raise ValueError(
            f"{operation} needs maximum-likelihood fits. With firth=True, jd.drop1, jd.anova and "
            "confint use the penalised likelihood."
        )


def compute_objective(fit: FittedModel) -> Array:
    """What `fit` minimises, in units of deviance; NaN where it has not found that minimum."""
    with np.errstate(all="ignore"):
        family = fit.family
        uses_deviance = family.has_dispersion or (family.has_deviance and not family.aux_count)
        value = fit.deviance if uses_deviance else -2 * fit.loglik
        if fit.is_firth:
            basis = row_statistics.compute_model_basis(fit.model)
            value = value - row_statistics.compute_log_determinant(fit, basis)
    return get_namespace(value).where(is_maximal(fit), value, np.nan)


def scale_by_dispersion(change: Array, fit: FittedModel) -> Array:
    """A `change` of the objective as a likelihood-ratio statistic."""
    if not fit.family.has_dispersion:
        return change
    xp, is_infinite = get_namespace(change, fit), (fit.dispersion == 0) & (change > 0)
    return xp.where(is_infinite, np.inf, divide_safely(change, fit.dispersion))


def refit_constrained(
    fit: FittedModel, free: Array, coef: Array | None, hold_aux: Array, where: Array
) -> FittedModel:
    """Refit the `free` coefficients, along the batch axis that `append_fit_axis` gave `fit`.

    The others are `coef`, or 0. Outside `where` the results are undefined. `hold_aux` is a bool,
    or a mask of `fit`'s batch shape.
    """
    shape = np.shape(where)
    if is_traced(fit, coef, where) or not math.prod(shape) == shape[-1] <= _MAX_SEQUENTIAL_REFITS:
        return fit.with_estimate(fit.model, _estimate_constrained(fit, free, coef, hold_aux, where))
    # One at a time, they need at most a single fit's code, which compiles far faster.
    member, size = fit[(0,) * len(shape)], free.shape[-1]
    masks, starts = jax.tree.map(lambda a: a.reshape(-1, size), (free, coef))
    indices, is_held = np.flatnonzero(where), bool(np.any(hold_aux))
    estimates = [
        _estimate_constrained(member, masks[k], None if coef is None else starts[k], is_held, None)
        for k in indices
    ]
    nearest = np.searchsorted(indices, np.arange(shape[-1])).clip(max=len(indices) - 1)
    estimate = jax.tree.map(lambda *leaves: np.stack(leaves)[nearest.reshape(shape)], *estimates)
    return fit.with_estimate(fit.model, estimate)


def _estimate_constrained(
    fit: FittedModel, free: Array, coef: Array | None, hold_aux: Array, where: Array | None
) -> Estimate:
    if fit.is_firth:
        return estimate_firth(fit.model, free=free, coef=coef, where=where)
    xp, aux = get_namespace(free, hold_aux), fit.estimate.aux_coordinates
    is_held = xp.asarray(hold_aux)[..., None]
    shape = np.broadcast_shapes(free.shape[:-1], is_held.shape[:-1])
    free_aux = xp.broadcast_to(~is_held, (*shape, aux.shape[-1]))
    free = xp.concatenate([xp.broadcast_to(free, (*shape, free.shape[-1])), free_aux], -1)
    aux = None if hold_aux is False else get_namespace(aux, is_held).where(is_held, aux, np.nan)
    return estimate_model(fit.model, free=free, coef=coef, aux_coordinates=aux, where=where)


def has_fast_path(fit: FittedModel, *, hold_aux: bool) -> bool:
    """Whether `solve_constrained` applies: the objective is concave in all free parameters."""
    has_free_aux = fit.family.auxiliary_parameters and not hold_aux
    is_concave = fit.family.is_log_concave and fit.family.has_deviance
    return is_concave and not (fit.is_firth or has_free_aux)


def get_whitening_factor(fit: FittedModel) -> Array:
    """R with R R' the coefficients' inverse information; the identity where the fit failed."""
    identity = np.eye(len(fit.names))
    return np.where(fit.converged[..., None, None], get_coefficient_factor(fit), identity)


def normalize_constraints(
    factor: Array, values: Array, blocks: Sequence[Sequence[int]] = ()
) -> tuple[Array, Array]:
    """The equations `factor @ z = values`, with rows of unit length.

    Within each of the `blocks`, a row is made orthogonal to those that are listed before it.
    """
    norms = np.hypot.reduce(factor, axis=-1)
    rows, values = divide_safely(factor, norms[..., None], 0.0), divide_safely(values, norms, 0.0)
    for block in (list(block) for block in blocks if len(block) > 1):
        q, r = np.linalg.qr(rows[..., block, :].mT)
        rows[..., block, :] = q.mT
        for k, j in enumerate(block):
            partial_sum = (r[..., :k, k] * values[..., block[:k]]).sum(-1)
            with np.errstate(all="ignore"):
                values[..., j] = (values[..., j] - partial_sum) / r[..., k, k]
    return rows, values


class _Searches(NamedTuple):
    """One member's searches, each a row of `held_mask` and of `start`."""

    factor: Array
    normals: Array
    tol: Array
    held_mask: Array
    #: Changes of the coefficients; NaN for no search.
    start: Array


class _State(NamedTuple):
    point: Array
    #: The score at `point` in whitened coordinates, projected onto the free directions.
    gradient: Array
    #: An upper bound on what `point` adds to a convex deviance, given its score.
    max_increase: Array
    #: The multiple of `gradient` that leads to `trial`.
    step_size: Array
    trial: Array
    is_active: Array
    pass_count: Array
    is_running: Array


def _shift_predictor(fitted: FittedBlock, shift: Array) -> FittedBlock:
    return fitted._replace(eta=fitted.eta + fitted.obs.design.matvec(shift))


def _sum_scores(fitted: FittedBlock, shifts: Array) -> Array:
    def compute_score(shift: Array) -> Array:
        gradients = _shift_predictor(fitted, shift).compute_loss_gradients()
        return -fitted.sum_coefficient_scores(list(map(fitted.obs.weigh, gradients)))

    return jax.vmap(compute_score)(shifts)


def _sum_deviances(fitted: FittedBlock, shifts: Array) -> Array:
    return jax.vmap(lambda shift: _shift_predictor(fitted, shift).compute_deviance())(shifts)


def _advance_searches(state: _State, scores: Array, searches: _Searches) -> _State:
    factor, normals, tol, held_mask, _ = searches
    gradient = scores @ factor
    gradient -= jnp.where(held_mask, gradient @ normals.T, 0.0) @ normals
    # The directional derivatives along the step, at `point` and at `trial`.
    initial, final = (state.gradient * state.gradient).sum(1), (state.gradient * gradient).sum(1)
    is_first = state.pass_count == 0
    # On a quadratic, a step with final <= -initial does not improve the objective.
    is_accepted = state.is_active & (is_first | (final > -initial))
    secant = jnp.nan_to_num(jnp.where(final >= initial, 2.0, initial / (initial - final)))
    step_size = state.step_size * jnp.where(is_first, 1.0, jnp.clip(secant, 0.1, 10.0))
    point = jnp.where(is_accepted[:, None], state.trial, state.point)
    gradient = jnp.where(is_accepted[:, None], gradient, state.gradient)
    bound = jnp.where(is_accepted, -2 * (scores * point).sum(1), state.max_increase)
    trial = point + jnp.where(held_mask, 0.0, step_size[:, None] * gradient @ factor.T)
    is_active = state.is_active & (jnp.square(gradient).sum(1) > tol)
    pass_count = state.pass_count + 1
    is_running = is_active.any() & (pass_count < _MAX_PASSES)
    return _State(point, gradient, bound, step_size, trial, is_active, pass_count, is_running)


def _search_kernel(rows: Rows, searches: _Searches) -> tuple[Array, ...]:
    def run_pass(state: _State) -> _State:
        return rows.call(_advance_searches, state, rows.sum(_sum_scores, state.trial), searches)

    start, ones = searches.start, np.ones(len(searches.start))
    state = _State(start, np.zeros(start.shape), ones, ones, start, ones > 0, np.int64(0), np.True_)
    state = rows.while_loop(lambda state: state.is_running, run_pass, state)
    return state.point, state.gradient, state.max_increase, rows.sum(_sum_deviances, state.point)


def solve_constrained(
    fit: FittedModel, normals: Array, held_mask: Array, start: Array
) -> tuple[Array, Array]:
    """For each row of `held_mask`, the optimal shift of the coefficients and the deviance it adds.

    The shifts begin at `start`, (..., searches, p), and the held ones stay there. The `normals`,
    from `normalize_constraints`, must be orthonormal wherever they are held together. The added
    deviance is NaN where the start is, and where the search did not end at a maximum.
    """
    # The width depends on the coefficient count alone, so every caller shares the compiled code.
    width, search_count = min(len(fit.names), _MAX_CONCURRENT_SEARCHES), len(held_mask)
    padding = ((0, -search_count % width), (0, 0))
    start = np.where(row_statistics.is_well_conditioned(fit)[..., None, None], start, np.nan)
    start = np.pad(start, ((0, 0),) * fit.model.rank + padding, constant_values=np.nan)
    held_mask = np.pad(held_mask, padding)[(None,) * fit.model.rank]
    factor, tol = get_whitening_factor(fit), np.asarray(_GRADIENT_TOLERANCE * fit.dispersion)
    shifts, increases = np.full(start.shape, np.nan), np.full(start.shape[:-1], np.nan)
    for first in range(0, search_count, width):
        chunk = slice(first, first + width)
        is_active = ~np.isnan(start[..., chunk, :]).any(-1)
        if not is_active.any():
            continue
        searches = _Searches(factor, normals, tol, held_mask[..., chunk, :], start[..., chunk, :])
        results = map_at_estimate(fit, _search_kernel, searches, where=is_active.any(-1))
        shifts[..., chunk, :], gradients, max_increases, deviances = results
        with np.errstate(all="ignore"):
            is_optimal = is_active & (np.square(gradients).sum(-1) <= tol[..., None])
            increase = deviances - fit.deviance[..., None]
            # A link is clipped at extreme predictors, where a zero score is not a maximum.
            rounding_error = _DEVIANCE_TOLERANCE * (fit.deviance + fit.dispersion)[..., None]
            is_optimal &= increase <= max_increases + rounding_error
            increases[..., chunk] = np.where(is_optimal, increase, np.nan)
    return shifts[..., :search_count, :], increases[..., :search_count]
