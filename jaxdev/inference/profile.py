"""Profile-likelihood intervals.

All searches of a call advance together, as one batch of fits. Each applies a safeguarded secant
method to the root of the likelihood-ratio statistic, which is nearly linear in the parameter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxdev import arrays
from jaxdev.arrays import Array, as_result, get_namespace, is_traced
from jaxdev.design.block import get_first_indices
from jaxdev.engine.status import Status, emit_fit_warning
from jaxdev.errors import require_choice
from jaxdev.execution import run_with_fallback
from jaxdev.inference import constrained_refit, row_statistics, wald
from jaxdev.inference.constrained_refit import compute_objective, refit_constrained
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.members import append_fit_axis, map_member_chunks
from jaxdev.inference.sandwich import RobustFittedModel, require_model_based
from jaxdev.numerics import tails

_MAX_STEPS = 60
_ROOT_TOLERANCE = 1e-6
_MAX_GROWTH_FACTOR = 4.0
_PLATEAU_TOLERANCE = 1e-6
# A failed fit within this factor of the last successful distance no longer bounds the search.
_SKIP_FACTOR = 1.05


class ProfilePoint(NamedTuple):
    """A point of each profile."""

    distance: Array
    #: The root of the likelihood-ratio statistic; NaN where the fit failed.
    root_deviance: Array
    #: The profiled quantity.
    value: Array
    #: A vector from which the caller derives the next fit's start.
    warm_start: Array


class _SecantState(NamedTuple):
    trial: Array
    #: The furthest point below the target, and the distance of the nearest one that is not.
    inner: ProfilePoint
    outer: Array
    has_outer_failed: Array
    #: The last point whose fit succeeded.
    last: ProfilePoint
    limit: Array
    is_active: Array
    step_count: Array


def compute_root_deviance(statistic: Array) -> Array:
    """The signed root. It is negative where a profile finds a better optimum than the estimate."""
    xp = get_namespace(statistic)
    return xp.sign(statistic) * xp.sqrt(abs(statistic))


def find_profile_limit(
    target: Array,
    evaluate: Callable[[Array, Array, Array], ProfilePoint],
    origin: ProfilePoint,
    initial_distance: Array,
    *,
    has_finite_bounds: bool = False,
    is_separated: Array = False,
    plateau_distance: Array = 0.0,
) -> Array:
    """The value at which each profile's root deviance reaches `target`; infinite if it never does.

    `evaluate(distance, warm_start, is_active)` fits the active searches. `initial_distance` is NaN
    where there is no profile. A profile that is flat beyond `plateau_distance` is taken to stay so.
    """

    @np.errstate(all="ignore")
    def take_step(state: _SecantState) -> _SecantState:
        new = evaluate(state.trial, state.last.warm_start, state.is_active)
        xp, last, previous = get_namespace(state, new), state.last, state.inner
        root, step_count = new.root_deviance, state.step_count
        is_below = root < target
        inner = arrays.select_tree_by_mask(is_below, new, previous)
        outer = xp.where(is_below, state.outer, new.distance)
        has_failed = xp.where(is_below, state.has_outer_failed, xp.isnan(root))
        if not has_finite_bounds:
            # Without a domain boundary, a failed fit says nothing of the points beyond it.
            outer = xp.where(has_failed & (outer < _SKIP_FACTOR * inner.distance), np.inf, outer)
        fraction = (target - root) / (root - last.root_deviance)
        secant = new.distance + fraction * (new.distance - last.distance)
        is_bracketed = xp.isfinite(outer)
        bound = xp.where(is_bracketed, outer, _MAX_GROWTH_FACTOR * inner.distance)
        # After 8 steps every other one bisects, since the secant converges slowly on a plateau.
        use_secant = (secant > inner.distance) & (secant < bound)
        use_secant &= (step_count < 8) | (step_count % 2 > 0)
        safe_trial = xp.where(is_bracketed, (inner.distance + outer) / 2, bound)

        is_converged = abs(root - target) < _ROOT_TOLERANCE
        correction = xp.where(abs(fraction) < 1, fraction, 0.0) * (new.value - last.value)
        is_far = (previous.distance > plateau_distance) & (new.distance >= 3 * previous.distance)
        is_constant = abs(root**2 - previous.root_deviance**2) < _PLATEAU_TOLERANCE
        is_flat = is_below & ~is_bracketed & is_far & is_constant
        change = new.value - previous.value
        # Under separation, a profile that is still 0 as the value moves away from 0 stays so.
        is_flat |= is_separated & (root**2 < _PLATEAU_TOLERANCE) & (new.value * change > 0)
        is_unbounded = abs(change) > 1e-3 * previous.distance
        asymptote = xp.where(is_unbounded, xp.sign(change) * np.inf, new.value)
        is_collapsed = outer - inner.distance < 1e-9 * inner.distance
        limit = xp.where(is_flat, asymptote, xp.where(is_collapsed, inner.value, np.nan))
        limit = xp.where(is_converged, new.value + correction, limit)
        limit = xp.where(state.is_active, limit, state.limit)
        trial = xp.where(use_secant, secant, safe_trial)
        last = arrays.select_tree_by_mask(xp.isnan(root), last, new)
        is_active = state.is_active & ~(is_converged | is_flat | is_collapsed)
        return _SecantState(trial, inner, outer, has_failed, last, limit, is_active, step_count + 1)

    def is_running(state: _SecantState) -> Array:
        return state.is_active.any() & (state.step_count < _MAX_STEPS)

    xp, trial = get_namespace(target, origin, initial_distance), initial_distance
    is_active = (trial > 0) & xp.isfinite(trial) & xp.isfinite(target)
    zeros, zero = xp.zeros(trial.shape), xp.zeros((), int)
    origin = ProfilePoint(zeros, zeros, origin.value + zeros, origin.warm_start + zeros[..., None])
    limit = xp.where(trial == 0, origin.value, np.nan)
    state = _SecantState(trial, origin, zeros + np.inf, zeros > 0, origin, limit, is_active, zero)
    return arrays.run_while_loop(is_running, take_step, state).limit


def find_penalized_limits(
    search: Callable[[Array, Array, Array | None], Any],
    value: Array,
    se: Array,
    critical: Array,
    size: int,
) -> Array:
    """`find_profile_limit` by a `search(target, start, where)` in `size` whitened coordinates.

    The last axis of `value` has two entries for each quantity: its lower and its upper limit.
    """
    sides = np.resize([-1.0, 1.0], (1,) * (value.ndim - 1) + value.shape[-1:])
    optimum = search(value, get_namespace(value, critical).zeros((*value.shape, size)), None)

    def evaluate(distance: Array, start: Array, is_active: Array) -> ProfilePoint:
        solution = search(value + sides * distance, start, is_active)
        root_deviance = compute_root_deviance(2 * (solution.loss - optimum.loss))
        return ProfilePoint(distance, root_deviance, solution.value, solution.point)

    origin = ProfilePoint(0.0, 0.0, value, optimum.point)
    return find_profile_limit(critical, evaluate, origin, critical * se)


def warn_of_missing_limits(interval: Array, is_expected: Array) -> None:
    """Warn if a profile gave no limit where one `is_expected`."""
    if not is_traced(interval) and (count := (np.isnan(interval) & is_expected[..., None]).sum()):
        emit_fit_warning(
            f"The profile could not be followed to {count:,} interval ends, which are NaN."
        )


def compute_confint(fit: FittedModel, level: float, method: str | None) -> Array:
    """See `Fit.confint`."""
    fit.require_inference()
    tails.require_level(level)
    if method is None:
        is_robust = isinstance(fit, RobustFittedModel)
        method = "profile" if constrained_refit.has_objective(fit) and not is_robust else "wald"
    require_choice("method", method, ["profile", "wald"])
    critical = fit.compute_critical_value(level)
    wald_interval = wald.make_wald_interval(fit.coef, critical[..., None] * fit.se)
    if method == "wald":
        return wald_interval
    require_model_based(fit, "A profile interval")
    constrained_refit.require_objective(fit, "A profile interval")
    if fit.family.is_least_squares or not fit.names:
        return wald_interval
    critical = get_namespace(critical).broadcast_to(critical, fit.batch_shape)
    size, xp = 4 * (len(fit.names) + 3) ** 3, get_namespace(fit, critical)
    interval = map_member_chunks(_profile_coefficients, fit, critical, values_per_member=size)
    warn_of_missing_limits(interval, xp.isfinite(fit.nominal_se + critical[..., None]))
    return as_result(interval)


def _compute_initial_distances(fit: FittedModel, critical: Array) -> Array:
    """Wald's half-widths, bounded where separation has made them huge."""
    xp, half_widths = get_namespace(fit), critical[..., None] * fit.nominal_se
    is_separated = fit.estimate.status[..., None] == Status.SEPARATED.value
    if xp is np and not is_separated.any():
        return half_widths
    basis = row_statistics.compute_model_basis(fit.model)
    first_indices = get_first_indices(fit.model.layout.predictor_blocks)
    is_first = np.arange(len(fit.names))[:, None] == first_indices
    matrix = basis.matrix - is_first @ (basis.shift[..., None] * basis.matrix)
    # The change of a coefficient that moves a typical row's predictor by 1.
    unit = xp.sqrt(xp.square(matrix).sum(-1) * basis.row_count[..., None])
    return xp.where(is_separated, xp.minimum(half_widths, abs(fit.coef) + 3 * unit), half_widths)


def make_profile_search(
    fit: FittedModel, held_mask: Array
) -> Callable[[Array, Array], tuple[Array, Array]]:
    """`search(start, is_active)`, which refits all but the coefficient in each row of `held_mask`.

    It returns the shifts of the coefficients from the fit's, and the likelihood-ratio statistics.
    """
    xp, fits = get_namespace(fit), append_fit_axis(fit)
    minimum = compute_objective(fit)[..., None]
    is_estimated = ~xp.isnan(fits.coef)
    coef = xp.where(is_estimated, fits.coef, 0.0)
    # In a small sample, Pearson's dispersion and t allow for the uncertainty of `aux` instead.
    hold_aux = xp.isfinite(fits.reference_df) if fit.family.small_sample_df else False

    def search(start: Array, is_active: Array) -> tuple[Array, Array]:
        def refit_members(mask: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
            refits = refit_constrained(fits, is_estimated & ~held_mask, start, hold_aux, mask)
            xp = get_namespace(refits)
            shifts = xp.where(mask[..., None], refits.coef - coef, results[0])
            return shifts, xp.where(mask, compute_objective(refits) - minimum, results[1])

        results: tuple[Array, Array] = np.nan, np.nan
        if not is_traced(fit, start) and constrained_refit.has_fast_path(fit, hold_aux=False):
            factor = constrained_refit.get_whitening_factor(fit)
            normals, _ = constrained_refit.normalize_constraints(factor, fit.coef)
            shifts = np.where(is_active[..., None], start - coef, np.nan)
            results = constrained_refit.solve_constrained(fit, normals, held_mask, shifts)
        shifts, increases = run_with_fallback(
            results, lambda results: np.isnan(results[1]), refit_members, where=is_active
        )
        return shifts, constrained_refit.scale_by_dispersion(increases, fits)

    return search


def _profile_coefficients(fit: FittedModel, critical: Array) -> Array:
    """One search for each coefficient and side, along a new batch axis."""
    xp, size = get_namespace(fit, critical), len(fit.names)
    held_mask = np.repeat(np.eye(size, dtype=bool), 2, axis=0)
    sides, search = np.tile([-1.0, 1.0], size), make_profile_search(fit, held_mask)
    coef, center = xp.where(xp.isnan(fit.coef), 0.0, fit.coef), xp.repeat(fit.coef, 2, -1)

    def evaluate(distance: Array, direction: Array, is_active: Array) -> ProfilePoint:
        value = center + sides * distance
        start = coef[..., None, :] + distance[..., None] * direction
        shifts, statistic = search(xp.where(held_mask, value[..., None], start), is_active)
        # The next refit starts on the line from the estimate through this one.
        direction = xp.where(xp.isnan(shifts), direction, shifts / distance[..., None])
        return ProfilePoint(distance, compute_root_deviance(statistic), value, direction)

    with np.errstate(all="ignore"):
        se = fit.nominal_se[..., None]
        directions = xp.nan_to_num(fit.cov_root / se @ fit.cov_root.mT / se)
        distances = xp.repeat(_compute_initial_distances(fit, critical), 2, -1)
    origin = ProfilePoint(0.0, 0.0, center, xp.repeat(directions, 2, -2) * sides[:, None])
    is_separated = fit.estimate.status[..., None] == Status.SEPARATED.value
    options = {"has_finite_bounds": fit.family.has_finite_bounds, "is_separated": is_separated}
    limits = find_profile_limit(critical[..., None], evaluate, origin, distances, **options)
    return limits.reshape(*fit.batch_shape, size, 2)
