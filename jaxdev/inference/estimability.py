"""Which linear functions of the coefficients the data determine, and which have a Wald error.

Aliased columns, separation and a maximum on the domain's boundary each invalidate a subspace of
the coefficients. A function is unaffected if it has no component in that subspace.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, get_namespace, is_traced
from jaxdev.design.basis import Basis, change_basis, compute_orthonormal_basis
from jaxdev.engine.barrier import can_reach_boundary, compute_typical_predictor, find_active_rows
from jaxdev.engine.problem import Estimate, KernelConfig
from jaxdev.engine.status import Status
from jaxdev.engine.strategy import get_strategy_type
from jaxdev.execution import Block, Members, Rows, StaticFunction, absorb_vmap, map_members
from jaxdev.likelihood import objective, observations
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import DataSummary, MaskedObservations, mask_observations
from jaxdev.model import Model

# A row's distance from the row space, as fractions of the dependent column's centred norm, of its
# whole norm (ten times `ALIAS_TOLERANCE`), and of the terms that cancel in its dependence.
_CENTERED_TOLERANCE, _NORM_TOLERANCE, _CANCELLATION_TOLERANCE = 1e-7, 1e-10, 1e-13
# In the link's unit. At the end of a separated search, diverging predictors have errors above 1e5.
_DIVERGING_STANDARD_ERROR = 1e3
_BOUNDARY_CORRELATION_TOLERANCE = 1e-9


class Condition(NamedTuple):
    """A row vector c is rejected where norm(c @ defect) > norm(c @ reference).

    Both are (..., p, k), and scale with the columns' units, so that the test does not.
    """

    defect: Array
    reference: Array


def satisfies_conditions(conditions: Sequence[Condition], vectors: Array) -> Array:
    """Whether each row of `vectors`, (..., rows, p), passes all `conditions`, as (..., rows)."""
    xp, is_valid = get_namespace(conditions, vectors), np.ones(np.shape(vectors)[:-1], bool)
    for condition in conditions:
        with np.errstate(all="ignore"):
            defect, reference = (xp.square(vectors @ part).sum(-1) for part in condition)
        is_valid = is_valid & ~(defect > reference)
    return is_valid


class _Inputs(NamedTuple):
    """One member's inputs beside its rows."""

    family: Family
    #: 0 where it is not estimated.
    coef: Array
    aux_coordinates: Array
    cov_root: Array
    is_estimated: Array
    is_included: Array
    #: Whether the member is aliased, separated or on the boundary, according to the kernel.
    is_affected: Array


_Kernel = Callable[[Rows, _Inputs, KernelConfig], Condition]


def mask_block(block: Block, family: Family, config: KernelConfig) -> MaskedObservations:
    """`mask_observations` with the options of `config`."""
    intercept, is_shared, blocks = config.intercept, config.is_shared, config.blocks
    return mask_observations(block, family, intercept=intercept, is_shared=is_shared, blocks=blocks)


def _project_on_basis(obs: MaskedObservations, basis: Basis, vectors: Array) -> Array:
    return change_basis(obs, basis).design.to_matrix().T @ (obs.design.to_matrix() @ vectors)


def _select_dependent_columns(basis: Basis, candidates: Array) -> Array:
    return jnp.diag(1.0 * (candidates & ~basis.is_kept))


def _subtract_projection(vectors: Array, projection: Array, basis: Basis) -> Array:
    return vectors - basis.to_coefficients(projection)


def _scale_null_vectors(vectors: Array, basis: Basis, summary: DataSummary) -> Condition:
    norms = summary.column_abs_sums / jnp.sqrt(summary.row_count)
    centered_squares = summary.column_squares - summary.column_sums**2 / summary.row_count
    tolerance = (
        _CENTERED_TOLERANCE * jnp.fmin(jnp.sqrt(abs(centered_squares)), norms)
        + _NORM_TOLERANCE * norms
        + _CANCELLATION_TOLERANCE * norms @ abs(vectors)
    )
    # A column of zeros has no unit, so any non-zero multiple of its coefficient is rejected.
    defect = vectors / jnp.where(norms > 0, tolerance, 1e-100)
    return Condition(defect, basis.to_coefficients(jnp.eye(len(vectors))))


def _find_null_space(rows: Rows, free: Array, candidates: Array, config: KernelConfig) -> Condition:
    """Reject the combinations by which the `free` columns reproduce other `candidates`."""
    summary = rows.sum(observations.summarize_rows)
    basis = compute_orthonormal_basis(rows, summary, free, config.intercept, config.blocks)
    vectors = rows.call(_select_dependent_columns, basis, candidates)
    # Collinear columns make one projection inaccurate, so it is refined once.
    for _ in range(2):
        projection = rows.sum(_project_on_basis, basis, vectors)
        vectors = rows.call(_subtract_projection, vectors, projection, basis)
    return rows.call(_scale_null_vectors, vectors, basis, summary)


def _find_alias_space(rows: Rows, inputs: _Inputs, config: KernelConfig) -> Condition:
    rows = rows.map(mask_block, inputs.family, config)
    return _find_null_space(rows, inputs.is_estimated, inputs.is_included, config)


def _drop_diverging_rows(block: Block, inputs: _Inputs, config: KernelConfig) -> MaskedObservations:
    obs = mask_block(block, inputs.family, config)
    unit = inputs.family.link.get_predictor_unit(obs.design.matvec(inputs.coef) + obs.offset)
    errors = jnp.linalg.norm(obs.design.to_matrix() @ inputs.cov_root, axis=1)
    is_present = obs.is_present & (errors < _DIVERGING_STANDARD_ERROR * unit)
    return obs._replace(design=obs.design.mask_rows(is_present), is_present=is_present)


def _reject_all_if_empty(condition: Condition) -> Condition:
    is_empty = ~(condition.defect != 0).any() | jnp.isnan(condition.defect).any()
    defect = jnp.where(is_empty, jnp.eye(len(condition.defect)), condition.defect)
    return Condition(defect, jnp.where(is_empty, 0.0, condition.reference))


def _rescale_root(inputs: _Inputs, count_unit: Array) -> _Inputs:
    return inputs._replace(cov_root=inputs.cov_root * jnp.sqrt(count_unit))


def _find_separation_space(rows: Rows, inputs: _Inputs, config: KernelConfig) -> Condition:
    masked_rows = rows.map(mask_block, inputs.family, config)
    count_unit = get_strategy_type(inputs.family).find_response_unit(masked_rows, inputs.family)
    if count_unit is not None:
        inputs = rows.call(_rescale_root, inputs, count_unit)
    rows = rows.map(_drop_diverging_rows, inputs, config)
    condition = _find_null_space(rows, inputs.is_estimated, inputs.is_estimated, config)
    # If no predictor diverges, a scale has collapsed to 0, which invalidates every standard error.
    return rows.call(_reject_all_if_empty, condition)


def _sum_boundary_grams(
    obs: MaskedObservations, inputs: _Inputs, basis: Basis, summary: DataSummary
) -> tuple[Array, Array]:
    """The information of the interior rows, and that of the active ones at a typical weight."""
    family, aux = inputs.family, inputs.family.decode_aux(inputs.aux_coordinates)
    eta = obs.design.matvec(inputs.coef) + obs.offset
    is_active = find_active_rows(obs, eta, family, aux)
    typical_eta = jnp.full_like(eta, compute_typical_predictor(summary, family))
    eta = jnp.where(is_active, typical_eta, eta)
    weighted_rows = objective.compute_weighted_rows(obs, basis, eta, family, aux)
    active_rows = weighted_rows._replace(weights=is_active * weighted_rows.weights)
    return weighted_rows.compute_gram(), active_rows.compute_gram()


def _reject_correlated(grams: tuple[Array, Array], basis: Basis) -> Condition:
    root = objective.invert_gram(grams[0], basis)
    reference = basis.to_coefficients(root)
    defect = reference @ (root.T @ grams[1] @ root) / _BOUNDARY_CORRELATION_TOLERANCE
    return Condition(defect, reference)


def _find_boundary_space(rows: Rows, inputs: _Inputs, config: KernelConfig) -> Condition:
    rows = rows.map(mask_block, inputs.family, config)
    summary = rows.sum(observations.summarize_rows)
    basis = compute_orthonormal_basis(rows, summary, inputs.is_estimated, config.intercept)
    grams = rows.sum(_sum_boundary_grams, inputs, basis, summary)
    return rows.call(_reject_correlated, grams, basis)


def _map_affected(members: Members, shared: tuple[StaticFunction, KernelConfig]) -> Condition:
    xp, size = get_namespace(members), members.batched_args.coef.shape[-1]
    zeros = Condition(*(xp.zeros((*members.shape, size, size)) for _ in Condition._fields))
    where = xp.broadcast_to(members.batched_args.is_affected, members.shape)
    return map_members(shared[0].function, members, shared[1], where=where, into=zeros)


# Under `vmap` too, only the affected members run.
_map_affected_traced = jax.jit(absorb_vmap(_map_affected))


def _find_conditions(
    model: Model, estimate: Estimate, cov_root: Array, kernel: _Kernel, is_affected: Array
) -> list[Condition]:
    """`kernel`'s condition in the members that are affected; no condition if none is."""
    xp = get_namespace(model, estimate)
    if not model.names or (xp is np and not is_affected.any()):
        return []
    is_estimated = ~xp.isnan(estimate.coef)
    # Rows with small weights have large standard errors without diverging.
    weight = xp.minimum(estimate.total_weight / xp.maximum(estimate.nobs, 1e-300), 1.0)
    root = cov_root * xp.sqrt(weight)[..., None, None]
    point = xp.where(is_estimated, estimate.coef, 0.0), estimate.aux_coordinates
    masks = is_estimated, model.coefficient_mask, is_affected
    members = model.to_members(_Inputs(model.row_family, *point, root, *masks), allows_blocks=True)
    shared = StaticFunction(kernel), model.kernel_config
    if is_traced(members):
        return [_map_affected_traced(jax.lax.stop_gradient(members.pad_segments()), shared)]
    return [_map_affected(members, shared)]


def _reject_coefficients(mask: Array) -> list[Condition]:
    """Reject every vector that involves a coefficient in `mask`, (..., p).

    With several predictors this replaces the exact subspace, which it contains.
    """
    defect = mask[..., None] * np.eye(mask.shape[-1])
    return [Condition(defect, 0 * defect)] if is_traced(mask) or mask.any() else []


def _prepend_intercept(model: Model, estimate: Estimate) -> tuple[Model, Estimate]:
    xp, widths = get_namespace(model, estimate), [(0, 0)] * model.rank + [(1, 0)]
    layout = replace(model.layout, names=("Intercept", *model.names), intercept=True)
    included = xp.pad(model.coefficient_mask, widths, constant_values=True)
    estimate = estimate._replace(coef=xp.pad(estimate.coef, widths))
    return model.replace(layout=layout, included_mask=included), estimate


def find_alias_conditions(model: Model, estimate: Estimate, cov_root: Array) -> list[Condition]:
    """Reject the vectors outside the row space of the rows that count.

    An implied intercept takes the first entry of those vectors.
    """
    if model.family.has_implied_intercept:
        model, estimate = _prepend_intercept(model, estimate)
    is_valid = estimate.status != Status.INVALID_DATA.value
    is_aliased = model.find_aliased(estimate.coef).any(-1) & is_valid
    return _find_conditions(model, estimate, cov_root, _find_alias_space, is_aliased)


def find_separation_conditions(
    model: Model, estimate: Estimate, cov_root: Array
) -> list[Condition]:
    """Reject the vectors that involve a direction along which the estimate diverges."""
    if model.family.has_general_limits:
        return _reject_coefficients(estimate.is_diverging)
    is_separated = estimate.status == Status.SEPARATED.value
    return _find_conditions(model, estimate, cov_root, _find_separation_space, is_separated)


def find_boundary_conditions(model: Model, estimate: Estimate, cov_root: Array) -> list[Condition]:
    """Reject the vectors that are correlated with a predictor that lies on the boundary.

    The information treats such a predictor as known exactly, so their Wald errors are too small.
    """
    if not can_reach_boundary(model.family):
        return []
    is_on_boundary = estimate.is_on_boundary
    if model.family.has_general_limits:
        return _reject_coefficients(is_on_boundary[..., None] & model.coefficient_mask)
    return _find_conditions(model, estimate, cov_root, _find_boundary_space, is_on_boundary)
