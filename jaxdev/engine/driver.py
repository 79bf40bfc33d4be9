"""Fit every member of a batch: all on the fast path, then the rest on the fallback path."""

import math
from dataclasses import replace

import jax

from jaxdev import execution
from jaxdev.arrays import Array, get_namespace
from jaxdev.design.basis import Basis, compute_orthonormal_basis
from jaxdev.design.dense import DenseDesign, select_fused_design
from jaxdev.engine import float32_phase
from jaxdev.engine.deferral import make_deferrable
from jaxdev.engine.derivatives import linearize_fit
from jaxdev.engine.pipeline import fit_member
from jaxdev.engine.problem import (
    Estimate,
    FitOptions,
    FitProblem,
    KernelConfig,
    count_estimate_elements,
)
from jaxdev.engine.status import Status
from jaxdev.engine.strategy import get_strategy_type
from jaxdev.execution import Block, Members, Rows, absorb_vmap, map_members
from jaxdev.likelihood import observations
from jaxdev.numerics.autodiff import attach_implicit_rule

DEFAULT_TOL = 1e-8
DEFAULT_MAX_ITER = 200
# Sharing pays once a few members use the products of columns, while those stay small.
_MIN_SHARING_MEMBER_COUNT = 16
_MAX_SHARED_PRODUCT_COUNT = 2**21


def can_share_products(members: Members) -> bool:
    """Whether the members have one design, whose columns' pairwise products are worth keeping."""
    X = members.columns.X
    return (
        members.segments is None
        and members.is_shared(X)
        and math.prod(members.shape) >= _MIN_SHARING_MEMBER_COUNT
        and members.row_count * (X.shape[-1] + 1) ** 2 <= 2 * _MAX_SHARED_PRODUCT_COUNT
    )


def _split_active_mask(members: Members) -> tuple[Members, Array | None]:
    """Separate the mask of members to fit, so that fits with and without one share their code."""
    problem: FitProblem = members.batched_args
    if problem.is_active is None:
        return members, None
    unmasked = replace(members, batched_args=problem._replace(is_active=None))
    active_mask = get_namespace(problem.is_active).broadcast_to(problem.is_active, members.shape)
    return unmasked if unmasked.shape == members.shape else members, active_mask


def _compute_shared_basis(rows: Rows, free: Array, config: KernelConfig) -> Basis:
    """The orthonormal basis of a design, before any response is known."""
    rows = rows.map(_mask_design, config)
    summary = rows.sum(observations.summarize_rows)
    return compute_orthonormal_basis(rows, summary, free, config.intercept)


def _mask_design(block: Block, config: KernelConfig) -> observations.MaskedObservations:
    return observations.mask_observations(block, None, intercept=config.intercept)


def _run_fast_path(members: Members, options: FitOptions, where: Array | None) -> Estimate:
    problem: FitProblem = members.batched_args
    members = replace(members, has_few_passes=True)
    has_float32_phase = members.has_gpu_kernel and float32_phase.is_applicable(problem.family)
    config = replace(options.config, has_float32_phase=has_float32_phase)
    has_plain_design = not (config.blocks or problem.family.has_implied_intercept)
    if can_share_products(members) and members.is_shared(problem.free) and has_plain_design:
        columns = observations.Observations(members.columns.X)
        design = Members(columns, problem.free_coef, None, members.batch_ndim)
        basis = map_members(_compute_shared_basis, design, config)
        members = replace(
            members,
            batched_args=problem._replace(basis=basis),
            has_private_columns=False,
            optimization_level=execution.OptimizationLevel.FULL,
        )
        config = replace(config, is_shared=True, design_type=DenseDesign)
    return map_members(fit_member, members, options._replace(config=config), where=where)


def fit_members(members: Members, options: FitOptions) -> Estimate:
    """The estimates of `members`, whose `batched_args` are a `FitProblem`."""
    members, active_mask = _split_active_mask(replace(members, has_private_columns=True))
    config, strategy = options.config, get_strategy_type(members.batched_args.family)
    result_size = count_estimate_elements(members.batched_args.free.shape[-1])
    has_gpu_kernel = members.has_gpu_kernel and not config.blocks
    members = replace(members, has_gpu_kernel=has_gpu_kernel, device_result_size=result_size)
    if members.has_fused_sums:
        sizes = [b.size for b in config.blocks] or [members.columns.X.shape[-1] + config.intercept]
        design_types = {select_fused_design(size, is_on_gpu=has_gpu_kernel) for size in sizes}
        design_type = design_types.pop() if len(design_types) == 1 else DenseDesign
        options = options._replace(config=replace(config, design_type=design_type))
    fallback_options = options._replace(config=replace(options.config, is_fallback=True))
    # These solvers keep per-row state, which a streamed pass cannot hold.
    needs_all_rows = config.optimizer is not None or strategy.needs_all_rows
    if strategy.regroups_members:
        members = execution.enable_regrouping(members)

    def run_fallback_path(where: Array | None, into: Estimate | None) -> Estimate:
        arguments = fit_member, members, fallback_options
        single_block = needs_all_rows or strategy.fallback_needs_all_rows
        return map_members(*arguments, where=where, into=into, single_block=single_block)

    if needs_all_rows or members.batched_args.family.is_multimodal:
        return run_fallback_path(active_mask, None)
    return execution.run_with_fallback(
        _run_fast_path(members, options, active_mask),
        lambda estimate: estimate.status == Status.NOT_CONVERGED.value,
        run_fallback_path,
        where=active_mask,
    )


#: `fit_members` under a caller's transformation.
fit_members_traced = jax.jit(
    attach_implicit_rule(absorb_vmap(make_deferrable(fit_members)), linearize_fit)
)
