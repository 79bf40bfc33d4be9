"""Fit one member: mask its rows, choose a basis, initialise, solve, and compute the statistics.

The fast path centres the columns and allows a few steps. It reports convergence only with a
well-conditioned Hessian, and leaves every other member to the fallback path. That orthonormalises
the design, finds aliased columns, and follows a maximum to the domain's boundary or to infinity.
"""

from dataclasses import replace

import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.design.basis import change_basis, compute_centered_basis, compute_orthonormal_basis
from jaxdev.design.block import BlockSpec
from jaxdev.design.dense import ColumnDesign, InPlaceDesign
from jaxdev.engine import barrier, divergence, implied_intercept, initialization, quasi_newton
from jaxdev.engine.problem import Estimate, FitOptions, FitProblem, KernelConfig, SolverResult
from jaxdev.engine.statistics import compute_fit_statistics
from jaxdev.engine.strategy import get_strategy_type
from jaxdev.execution import Block, Rows
from jaxdev.likelihood import observations
from jaxdev.likelihood.observations import DataSummary, MaskedObservations


def prepare_rows(block: Block, problem: FitProblem, config: KernelConfig) -> MaskedObservations:
    """Mask the rows, and move the coefficients that are held into the offset."""
    obs = observations.mask_observations(
        block,
        problem.family,
        intercept=config.intercept,
        is_shared=config.is_shared,
        design_type=config.design_type,
        blocks=config.blocks,
    )
    if problem.coef is None:
        return obs
    held = obs.design.matvec(jnp.where(problem.free_coef, 0.0, problem.coef))
    start = obs.design.matvec(jnp.where(problem.free_coef, problem.coef, 0.0))
    return obs._replace(offset=obs.offset + obs.mask(held), start_predictor=start)


def _get_blocks(problem: FitProblem, config: KernelConfig) -> tuple[BlockSpec, ...]:
    """The columns of each predictor, even if there is only one."""
    column_count = len(problem.free_coef) - config.intercept
    return config.blocks or (BlockSpec(0, column_count, config.intercept),)


def _summarize_member(
    rows: Rows, problem: FitProblem, config: KernelConfig
) -> tuple[Rows, DataSummary]:
    """The prepared rows and their summary. Streamed rows are read in place where that is safe."""
    needs_copy = config.is_fallback or config.is_shared
    if rows.streamed_row_count and not (needs_copy or config.design_type is ColumnDesign):
        in_place = rows.map(prepare_rows, problem, replace(config, design_type=InPlaceDesign))
        summary = quasi_newton.summarize_in_place(in_place, _get_blocks(problem, config))
        if summary is not None:
            return in_place, summary
    prepared = rows.map(prepare_rows, problem, config)
    return prepared, prepared.sum(observations.summarize_rows)


def fit_member(rows: Rows, problem: FitProblem, options: FitOptions) -> Estimate:
    """The kernel that `map_members` runs."""
    config, family = options.config, problem.family
    strategy_type = get_strategy_type(family)
    original, summary = _summarize_member(rows, problem, config)
    has_free_thresholds = None
    if family.has_implied_intercept:
        problem, has_free_thresholds = original.call(implied_intercept.prepare_thresholds, problem)
    columns = summary, problem.free_coef, config.intercept, config.blocks, has_free_thresholds
    if config.is_fallback:
        basis = compute_orthonormal_basis(original, *columns)
    else:
        basis = problem.basis or original.call(compute_centered_basis, *columns)
    rows = original.map(change_basis, basis)
    if not (config.is_fallback or rows.streamed_row_count):
        rows = rows.map(MaskedObservations.cache_float32)

    defaults = rows.call(initialization.compute_defaults, summary, problem)

    def regress(start_rows: Rows) -> tuple[Array, initialization.Start]:
        if config.is_shared:
            fraction = summary.row_count / basis.row_count
            equations = start_rows.sum(initialization.project_start, family, defaults, fraction)
        else:
            equations = start_rows.sum(initialization.sum_start_equations, family, *defaults)
        inputs = equations, basis, summary, *defaults, config
        return equations[0], rows.call(initialization.solve_start_equations, *inputs)

    stride = 1
    if not (config.is_fallback or config.is_shared):
        size = max(block.size for block in _get_blocks(problem, config))
        stride = quasi_newton.choose_subsample_stride(rows, size)
    unit = strategy_type.find_response_unit(rows, family) if config.is_fallback else None
    gram, start = regress(strategy_type.get_start_rows(rows.subsample(stride), unit))
    if stride > 1 and not start.is_valid:
        # The subsample may have missed a rare level.
        stride, (gram, start) = 1, regress(rows)
    basis, (constant, _) = start.basis, defaults
    arguments = basis, summary, constant.eta, problem, options
    settings = rows.call(initialization.make_solver_settings, *arguments)
    if unit is not None:
        settings = settings._replace(scale=settings.scale * unit)
    if config.is_fallback:
        rows = original.map(change_basis, basis)
        if not rows.streamed_row_count:
            rows = rows.map(MaskedObservations.cache_products)

    strategy = strategy_type(rows, family, basis, summary, config)
    search_inputs = start, problem, strategy.context, config.is_fallback
    state, limits = initialization.initialize_search(rows, *search_inputs)
    settings, predictor_scale = settings._replace(**limits), None
    if family.has_general_limits:
        settings = divergence.set_natural_units(rows, state.trial, settings, strategy.context)
        predictor_scale = settings.predictor_scale
    state, sums, is_flat, free = strategy.run(state, settings, stride, gram)
    if family.is_censored:
        state = divergence.detect_saturation(rows, state, settings, family)
    free = settings.free if free is None else free
    if config.is_fallback and barrier.has_boundary_at_zero(family):
        state, summary = barrier.compute_margin(original, rows, state, strategy.context)
    fields = state, basis, summary, free, problem.coef, problem.free_coef, is_flat, sums
    result = SolverResult(*fields, predictor_scale=predictor_scale)
    estimate = compute_fit_statistics(rows, result, family, config.is_fallback)
    if family.has_implied_intercept:
        return rows.call(implied_intercept.restore_thresholds, estimate, basis, family)
    return estimate
