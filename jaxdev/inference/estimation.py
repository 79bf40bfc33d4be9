"""The estimates of a `Model`: maximum likelihood, Firth's, and that of its null model."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, expand_batch_dims, get_namespace, is_traced
from jaxdev.design.block import BlockSpec
from jaxdev.engine.driver import DEFAULT_MAX_ITER, DEFAULT_TOL, fit_members, fit_members_traced
from jaxdev.engine.firth import FirthOptions, fit_firth_members, fit_firth_members_traced
from jaxdev.engine.firth_objective import Curvature
from jaxdev.engine.initialization import ConstantFit, compute_constant_fit, fill_auxiliary_start
from jaxdev.engine.padding import fit_padded, get_paddable_width, select_coefficients
from jaxdev.engine.pipeline import prepare_rows
from jaxdev.engine.problem import (
    Estimate,
    FitOptions,
    FitProblem,
    KernelConfig,
    count_estimate_elements,
    invalidate_members,
)
from jaxdev.engine.status import Status
from jaxdev.errors import DataError
from jaxdev.execution import Members, Rows, enable_fused_sums, map_members
from jaxdev.execution.planning import count_padding_columns
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import MaskedObservations, summarize_rows
from jaxdev.memory import require_memory
from jaxdev.model import Model

# The exact Jacobian is used up to this many columns, and beyond while n p^2 is below the limit.
_MAX_EXACT_COLUMNS = 8
_MAX_EXACT_PRODUCTS = 2**20
# The p x p matrices that one search holds at once.
_WORKING_MATRIX_COUNT = 16
# Up to this many design entries, a masked refit costs less than compiling the null model's fit.
_MAX_MASKED_REFIT_ENTRIES = 2**23
_MAX_UNIDENTIFIED_COLUMNS = 1000


def estimate_model(
    model: Model,
    *,
    free: Array | None = None,
    coef: Array | None = None,
    aux_coordinates: Array | None = None,
    where: Array | None = None,
    tol: Array = DEFAULT_TOL,
    max_iter: Array = DEFAULT_MAX_ITER,
    optimizer: Any = None,
    mesh: Any = None,
) -> Estimate:
    """Maximise the likelihood over the parameters that are `free`; see `FitProblem`.

    `free`, `coef` and `aux_coordinates` have one core axis, and broadcast against the model's
    batch. With `where`, a mask that is not all false, the other members' results are arbitrary.
    A coefficient that the model does not include is NaN, as an aliased one is.
    """
    require_fit_memory(model)
    aux_count = model.family.coordinate_count
    free = np.ones(len(model.layout.names) + aux_count, bool) if free is None else free
    aux_coordinates = np.full(aux_count, np.nan) if aux_coordinates is None else aux_coordinates
    if model.included_mask is not None:
        free, coef = _restrict_to_included(model.included_mask, free, coef)
    parts = jax.tree.map(
        lambda part: expand_batch_dims(part, 1, model.rank), (free, coef, aux_coordinates)
    )
    problem = FitProblem(model.row_family, *parts)._replace(is_active=where)
    members = model.to_members(problem, mesh, allows_blocks=True)
    options = FitOptions(replace(model.kernel_config, optimizer=optimizer), tol, max_iter)
    if not model.family.has_costly_rows:
        members = enable_fused_sums(members, options)
    if is_traced(members, options):
        estimate = fit_members_traced(members.pad_segments(), options)
    else:
        estimate = _fit_with_padded_columns(members, options)
    if model.included_mask is None:
        return estimate
    return estimate._replace(
        coef=get_namespace(estimate).where(model.included_mask, estimate.coef, np.nan)
    )


def _fit_with_padded_columns(members: Members, options: FitOptions) -> Estimate:
    """`fit_members`. One small model gets columns of zeros, so that all such share their code."""
    width = get_paddable_width(members, options)
    if width is None or not (padding := count_padding_columns(members, width)):
        return fit_members(members, options)
    return fit_padded(fit_members, padding, members, options)


def require_fit_memory(model: Model) -> None:
    """Raise a `DataError` unless the results and the Hessians of a fit can be held in memory."""
    size, member_count = len(model.layout.names), math.prod(model.batch_shape)
    parameter_count = size + model.family.coordinate_count
    result_count = member_count * count_estimate_elements(parameter_count)
    require_memory(
        8 * (result_count + _WORKING_MATRIX_COUNT * size**2),
        f"Fitting {size:,} coefficients" + f" in {member_count:,} models" * (member_count > 1),
        "Fit fewer columns or fewer models at a time, or use jd.lasso_path.",
    )


def _restrict_to_included(
    included: Array, free: Array, coef: Array | None
) -> tuple[Array, Array | None]:
    """`free` and `coef`, with the coefficients that are not `included` held at 0."""
    xp = get_namespace(included, free, coef)
    aux_count = np.shape(free)[-1] - included.shape[-1]
    aux_mask = np.ones((*included.shape[:-1], aux_count), bool)
    free = xp.concatenate([included, aux_mask], -1) & free
    return free, None if coef is None else xp.where(included, coef, 0.0)


def _evaluate_at_constant_fit(
    obs: MaskedObservations, family: Family, constant: ConstantFit
) -> Array:
    coordinates = jnp.full(family.coordinate_count, jnp.nan)
    aux = family.decode_aux(fill_auxiliary_start(family, coordinates)) | obs.columns
    eta = jnp.zeros_like(obs.y) + constant.intercept + obs.offset
    return obs.mask(family.unnormalized_log_prob(obs.y, eta, aux))


def _collect_log_densities(rows: Rows, family: Family, config: KernelConfig) -> Array:
    rows = rows.map(prepare_rows, FitProblem(family, None, None, None), config)
    constant = rows.call(compute_constant_fit, rows.sum(summarize_rows), family)
    return rows.collect(_evaluate_at_constant_fit, family, constant)


def require_finite_density(model: Model) -> None:
    """Raise a `DataError` that names a row whose log-density is not finite at the start."""
    if not model.family.has_direct_log_prob or model.layout.blocks:
        return
    members, origin = model.to_members(model.family), model.layout.origin
    values = map_members(
        _collect_log_densities, members, KernelConfig(model.intercept), per_row=True
    )
    for row in np.flatnonzero(~np.isfinite(values))[:1]:
        raise DataError(
            f"The log-density is not finite at the start: it is {values[row]} in row "
            f"{row if origin is None else origin.rows[row]} (counting from 0), where the response "
            f"is {model.data.y[row]:g}. Check that the family allows this response, that the link "
            "keeps `mu` in range, and the starts in `aux`."
        )


def estimate_firth(
    model: Model,
    *,
    free: Array | None = None,
    coef: Array | None = None,
    where: Array | None = None,
    tol: Array = DEFAULT_TOL,
    max_iter: Array = DEFAULT_MAX_ITER,
    mesh: Any = None,
) -> Estimate:
    """As `estimate_model`. The penalty is that of all columns, whichever are `free`."""
    model.require_single_predictor("firth=True")
    family = model.row_family
    has_nuisance_parameter = family.aux_count or family.has_dispersion
    if has_nuisance_parameter or family.uses_observed_information or family.is_multimodal:
        raise ValueError(
            "Firth's estimate is for the binomial and Poisson families, and the negative binomial "
            f"with a fixed theta; not for {family!r}."
        )
    included = model.coefficient_mask
    free, coef, aux_coordinates = jax.tree.map(
        lambda part: expand_batch_dims(part, 1, model.rank),
        (included if free is None else free, coef, np.empty(0)),
    )
    members = model.to_members(
        (FitProblem(family, free & included, coef, aux_coordinates), included), mesh
    )
    options = FitOptions(KernelConfig(model.intercept, is_fallback=True), tol, max_iter)
    size = len(model.names)
    is_exact = size <= _MAX_EXACT_COLUMNS or members.row_count * size**2 <= _MAX_EXACT_PRODUCTS
    shared = FirthOptions(options, Curvature(is_exact), where)
    members = replace(members, has_private_columns=True)
    if is_traced(members, shared):
        estimate = fit_firth_members_traced(members.pad_segments(), shared)
    else:
        estimate = fit_firth_members(members, shared)
    return estimate._replace(coef=get_namespace(estimate).where(included, estimate.coef, np.nan))


def find_intercept_indices(model: Model) -> Array:
    """The index of each linear predictor's intercept among the coefficients."""
    blocks = model.layout.blocks or [BlockSpec(0, 0, model.intercept)]
    starts = np.cumsum([0] + [block.size for block in blocks[:-1]])
    return starts[[block.has_intercept for block in blocks]]


def _make_null_model(model: Model, estimate: Estimate, intercepts: Array) -> Model:
    """The model with no columns but the `intercepts`, on exactly the rows that the fit used."""
    data = model.to_members(None, allows_blocks=True).columns
    if is_traced(model, estimate) or estimate.missing_count.any():
        data = data.mask_incomplete_responses()
    X = np.empty((1,) * model.rank + (data.X.shape[-2], 0))
    batch_shape = model.replace(data=data._replace(X=X)).batch_shape
    if model.segments is None and batch_shape != model.batch_shape:
        X = np.empty((*data.X.shape[:-1], 0))
    names = tuple(model.layout.names[index] for index in intercepts)
    blocks = tuple(replace(block, start=0, stop=0) for block in model.layout.blocks)
    layout = replace(model.layout, names=names, terms=(), blocks=blocks)
    included = None if model.included_mask is None else model.included_mask[..., intercepts]
    return model.replace(data=data._replace(X=X), layout=layout, included_mask=included)


def fit_null(model: Model, full: Estimate, *, hold_aux: bool = False) -> tuple[Model, Estimate]:
    """The null model and its estimate. A member that is invalid in `full` is so here too."""
    intercepts, size, X = find_intercept_indices(model), len(model.names), model.data.X
    null = _make_null_model(model, full, intercepts)
    entry_count = X.size if model.segments else math.prod(model.batch_shape + X.shape[-2:])
    is_masked = entry_count <= _MAX_MASKED_REFIT_ENTRIES and not is_traced(model, full)
    free = np.isin(np.arange(size), intercepts) if is_masked else np.ones(len(intercepts), bool)
    estimate = estimate_model(
        model if is_masked else null,
        free=np.append(free, np.full(model.family.coordinate_count, not hold_aux)),
        aux_coordinates=full.aux_coordinates if hold_aux else None,
    )
    estimate = select_coefficients(estimate, intercepts) if is_masked else estimate
    estimate = estimate._replace(nobs=full.nobs)
    return null, invalidate_members(estimate, full.status == Status.INVALID_DATA.value)


def require_identifiable(model: Model) -> None:
    """Refuse a design so wide that finding its aliased columns would take minutes."""
    row_count, column_count = model.data.X.shape[-2:]
    if column_count > max(row_count, _MAX_UNIDENTIFIED_COLUMNS):
        raise DataError(
            f"The design has {column_count:,} columns but only {row_count:,} rows, so most "
            f"coefficients have no estimate. Above {_MAX_UNIDENTIFIED_COLUMNS:,} columns, a fit "
            "needs at least as many rows. Use jd.lasso_path, or check whether `X` is transposed."
        )
