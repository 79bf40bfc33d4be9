"""A quasi-Newton search for a tall member, which computes few full Hessians.

A subsample, or else the start's regression, gives a Hessian. With BFGS updates it serves for steps
on all rows, which cost a fraction of a Newton step, and an exact Hessian serves for the last.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdev.arrays import Array, divide_safely
from jaxdev.design.block import BlockSpec
from jaxdev.engine.problem import FitContext, FitSums
from jaxdev.engine.statistics import compute_fit_sums
from jaxdev.execution import Rows
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.objective import evaluate_objective, run_newton
from jaxdev.likelihood.observations import DataSummary, MaskedObservations, summarize_rows
from jaxdev.solvers import newton

_ROWS_PER_COEFFICIENT = 600
_MIN_SUBSAMPLE_ROWS = 30_000
# Below this many columns a Hessian costs little more than a gradient.
_MIN_REUSE_COLUMNS = 16
# A stale Hessian is kept while each step multiplies the decrement by at most this.
_MAX_CONTRACTION = 0.05
# A decrement below which the Hessian is nearly constant.
_CONSTANT_HESSIAN_DECREMENT = 0.1
# Decrements below which a step changes no standard error: of common effects, and of rare levels.
_SUBSAMPLE_TOLERANCE = 1e-8
_FULL_TOLERANCE = 1e-13
# A Hessian of this many columns costs about as much as a pass without one.
_COLUMNS_PER_PASS = 25


def choose_subsample_stride(rows: Rows, coefficient_count: int) -> int:
    """The stride of a subsample of the rows; 1 if a subsample would save no time."""
    subsample_size = max(_ROWS_PER_COEFFICIENT * coefficient_count, _MIN_SUBSAMPLE_ROWS)
    stride = rows.streamed_row_count // subsample_size
    # A prime stride is not in phase with the pattern of a balanced experiment.
    return max(prime for prime in (1, 7, 11, 13, 17, 19, 31, 61, 127) if prime <= max(stride, 1))


def _summarize_without_columns(obs: MaskedObservations) -> DataSummary:
    return summarize_rows(obs)._replace(column_sums=None, column_squares=None)


def summarize_in_place(rows: Rows, blocks: Sequence[BlockSpec]) -> DataSummary | None:
    """The summary of rows read in place; None if a column is not finite or far from centred.

    The columns' sums only set coordinates, so a subsample's suffice. A value outside it that is not
    finite makes the search fail, which leaves the member to the fallback path.
    """
    stride = choose_subsample_stride(rows, max(block.size for block in blocks))
    partial = rows.subsample(stride).sum(summarize_rows)
    is_slope = np.concatenate([np.arange(block.size) >= block.has_intercept for block in blocks])
    with np.errstate(all="ignore"):
        mean_squares = np.square(partial.column_sums[is_slope]) / partial.row_count
        squares = partial.column_squares[is_slope]
        if not np.all(np.isfinite(squares) & (mean_squares < 1e4 * (squares - mean_squares))):
            return None
    summary = rows.sum(_summarize_without_columns)
    ratio = summary.row_count / partial.row_count
    sums, squares = ratio * partial.column_sums, ratio * partial.column_squares
    return summary._replace(column_sums=sums, column_squares=squares)


def _evaluate_without_hessian(obs: MaskedObservations, *args: Array) -> newton.Evaluation:
    return evaluate_objective(obs, *args)._replace(hessian=None)


def _evaluate_with_sums(
    obs: MaskedObservations, point: Array, use_modified_hessian: Array, family: Family, nobs: Array
) -> tuple[newton.Evaluation, FitSums]:
    evaluation = _evaluate_without_hessian(obs, point, use_modified_hessian, family, nobs)
    return evaluation, compute_fit_sums(obs, point, family)


def reuses_hessians(rows: Rows, coefficient_count: int) -> bool:
    """Whether a pass without a Hessian is much cheaper than one with."""
    return bool(rows.streamed_row_count) and coefficient_count >= _MIN_REUSE_COLUMNS


class WarmStart(NamedTuple):
    """A state to search from, and an estimate of the Hessian there if there is one."""

    state: newton.State
    hessian: Array | None
    #: The decrement below which a step changes no standard error.
    tolerance: float = _FULL_TOLERANCE


def solve_subsample(
    rows: Rows, stride: int, state: newton.State, settings: newton.Settings, context: FitContext
) -> WarmStart:
    """The maximum of one row in `stride`, or `state` if those rows have none."""
    subsample, family, nobs = rows.subsample(stride), context.family, context.summary.nobs
    loose = settings._replace(tol=np.float64(1.0), predictor_scale=settings.predictor_scale / 100)
    result = run_newton(subsample, evaluate_objective, state, loose, family, nobs / stride)
    if result.outcome != newton.Outcome.OPTIMAL:
        return WarmStart(state, None)
    hessian = subsample.sum(evaluate_objective, result.point, False, family, nobs).hessian
    state = subsample.call(newton.initialize_state, result.point, state.point, np.inf, True)
    # If the subsample has a maximum, no rare level is left whose weights still change.
    return WarmStart(state, stride * hessian, _SUBSAMPLE_TOLERANCE)


def _update_bfgs(hessian: Array, step: Array, gradient_change: Array) -> Array:
    """The BFGS update, from the `gradient_change` over a `step`."""
    with np.errstate(all="ignore"):
        predicted_change = hessian @ step
        if not np.inf > step @ gradient_change > 0.1 * (step @ predicted_change) > 0:
            return hessian
        added = np.outer(gradient_change, gradient_change) / (step @ gradient_change)
        removed = np.outer(predicted_change, predicted_change) / (step @ predicted_change)
        return hessian + added - removed


def _needs_new_hessian(decrement: float, previous: float, cost: float, is_required: bool) -> bool:
    """Whether a Hessian is worth `cost` passes, given the last two decrements of a stale one."""
    if not decrement < previous:
        return True
    if decrement <= 0 or previous == np.inf:
        return False
    remaining_passes = math.log(_FULL_TOLERANCE / decrement) / math.log(decrement / previous)
    if decrement * decrement < _CONSTANT_HESSIAN_DECREMENT * previous:
        return is_required or remaining_passes > cost + 1
    return decrement > _MAX_CONTRACTION * previous and remaining_passes > 3 * cost


def minimize_quasi_newton(
    rows: Rows, start: WarmStart, settings: newton.Settings, context: FitContext
) -> tuple[newton.State, FitSums | None]:
    """Search on all rows. The sums at the estimate come too, if the last pass could take them."""
    state, hessian, tolerance = start
    family, nobs, size = context.family, context.summary.nobs, len(state.point)
    # The information among the sums is then the exact Hessian.
    is_canonical = family.has_canonical_link and not family.auxiliary_parameters
    previous = predicted_decrement = decrement = np.inf
    is_close, sums, last_gradient = False, None, None
    while newton.is_running(state):
        is_current = hessian is None or not reuses_hessians(rows, size)
        arguments = state.trial, state.use_modified_hessian, family, nobs
        is_last = predicted_decrement <= min(tolerance, settings.tol) and (is_close or is_canonical)
        if is_last and not is_current:
            evaluation, sums = rows.sum(_evaluate_with_sums, *arguments)
            if is_canonical:
                evaluation, is_current = evaluation._replace(hessian=sums.information), True
        else:
            evaluate = evaluate_objective if is_current else _evaluate_without_hessian
            evaluation, sums = rows.sum(evaluate, *arguments), None
        if is_current:
            hessian = evaluation.hessian
        elif last_gradient is not None:
            step = state.trial - state.point
            hessian = _update_bfgs(hessian, step, evaluation.gradient - last_gradient)
            # `max_evaluations` counts Newton steps only.
            state = state._replace(evaluations=state.evaluations - 1)
        # Only a Hessian of all rows, taken near the maximum, may end the search.
        tol = settings.tol if is_current or is_close else np.float64(0.0)
        evaluation = evaluation._replace(hessian=hessian)
        state = rows.call(newton.advance_state, state, evaluation, settings._replace(tol=tol))
        decrement = float(divide_safely(state.decrement, evaluation.scale + settings.scale, 0.0))
        if is_current:
            is_close = decrement < _CONSTANT_HESSIAN_DECREMENT
            predicted_decrement = decrement * decrement * size / nobs
        else:
            has_rate = 0 < previous < np.inf
            predicted_decrement = 2 * decrement * (decrement / previous) if has_rate else np.inf
            cost, is_required = size / _COLUMNS_PER_PASS, not (is_close or is_canonical)
            if _needs_new_hessian(decrement, previous, cost, is_required):
                hessian = None
        if state.backtracks or state.use_modified_hessian:
            hessian = None
        previous, last_gradient = decrement, evaluation.gradient
    return state, sums if decrement <= 10 * tolerance else None
