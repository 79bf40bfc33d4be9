"""One value per row: fitted means, predictions and residuals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, as_result, expand_batch_dims, get_namespace, is_traced
from jaxdev.design.block import BlockDesign, BlockSpec
from jaxdev.design.dense import DenseDesign
from jaxdev.engine.problem import KernelConfig
from jaxdev.engine.statistics import compute_squared_pearson
from jaxdev.engine.status import Status
from jaxdev.errors import require_choice, require_x64
from jaxdev.execution import Block, Members, Rows, StaticFunction, map_members
from jaxdev.inference.estimability import Condition, mask_block, satisfies_conditions
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.new_rows import has_plain_mean, read_prediction_rows, resolve_prediction_rows
from jaxdev.likelihood.family import AuxValues, Family
from jaxdev.likelihood.observations import Observations
from jaxdev.model import Model, inputs
from jaxdev.numerics.compatibility import MAX_SAFE_PRODUCT_ROWS


class RowParameters(NamedTuple):
    """What a per-row function needs of one member's fit."""

    family: Family
    #: 0 where aliased, and NaN throughout an invalid member.
    coef: Array
    aux_coordinates: Array
    extra: Any = None

    @property
    def aux(self) -> AuxValues:
        """All auxiliary parameters."""
        return self.family.decode_aux(self.aux_coordinates)


RowFunction = Callable[[Block, RowParameters, KernelConfig], Array]


def get_row_parameters(fit: FittedModel, extra: Any = None) -> RowParameters:
    """The `RowParameters` of every member."""
    estimate, xp = fit.estimate, get_namespace(fit.estimate)
    is_aliased = xp.isnan(estimate.coef) & (estimate.status != Status.INVALID_DATA.value)[..., None]
    coef = xp.where(is_aliased, 0.0, estimate.coef)
    return RowParameters(fit.model.row_family, coef, estimate.aux_coordinates, extra)


def make_prediction_design(X: Array, config: KernelConfig, *, shared: bool = False) -> DenseDesign:
    """The design of rows to predict, whose products a caller's `jit` may go on to sum."""
    design = DenseDesign.from_array(X, intercept=config.intercept, is_shared=shared)
    if config.intercept or design.axes != "pn" or len(X) <= MAX_SAFE_PRODUCT_ROWS:
        return design
    # With no intercept to add, XLA would fold the transposition into the product.
    return replace(design, values=jax.lax.optimization_barrier(design.values))


def make_block_design(X: Array, config: KernelConfig) -> BlockDesign:
    """The design of each predictor, with 0 for NaN so that one cannot spoil another's gradient."""
    specs = config.blocks or (BlockSpec(0, X.shape[1], config.intercept),)
    filled = jnp.where(jnp.isnan(X), 0.0, X)
    designs = (
        make_prediction_design(filled[:, spec.start : spec.stop], KernelConfig(spec.has_intercept))
        for spec in specs
    )
    return BlockDesign(X, tuple(designs))


def compute_linear_predictor(
    block: Block, parameters: RowParameters, config: KernelConfig
) -> Array:
    """The linear predictor, also in rows that did not count. Several are (predictors, rows)."""
    X, offset = block.columns.X, block.columns.offset
    if not config.blocks:
        eta = make_prediction_design(X, config).matvec(parameters.coef)
        return eta if offset is None else eta + offset
    eta = make_block_design(X, config).matvec(parameters.coef)
    is_missing = jnp.stack([jnp.isnan(X[:, b.start : b.stop]).any(1) for b in config.blocks])
    for index, values in enumerate(block.columns.list_offsets(parameters.family)):
        eta = eta if values is None else eta.at[index].add(values)
    return jnp.where(is_missing, jnp.nan, eta)


def compute_estimable_predictor(
    block: Block, parameters: RowParameters, config: KernelConfig, conditions: list[Condition]
) -> Array:
    """`compute_linear_predictor`, with NaN where a design vector fails the `conditions`."""
    eta = compute_linear_predictor(block, parameters, config)
    if not conditions:
        return eta
    vectors = make_block_design(block.columns.X, config).to_matrix()
    if parameters.family.has_implied_intercept:
        vectors = jnp.pad(vectors, ((0, 0), (1, 0)), constant_values=1.0)
    return jnp.where(satisfies_conditions(conditions, vectors).reshape(eta.shape), eta, jnp.nan)


def get_row_aux(block: Block, parameters: RowParameters) -> AuxValues:
    """The auxiliary parameters, and those of the family's per-row columns that `block` has."""
    vectors, columns = block.columns.get_vectors(), parameters.family.columns
    return parameters.aux | {c.name: vectors[c.name] for c in columns if c.name in vectors}


def _select_main_predictors(eta: Array, family: Family) -> Array:
    """The predictors of the main design: (rows,), or a multinomial's (rows, classes - 1)."""
    count = sum(not predictor.has_own_design for predictor in family.predictors)
    return family.get_first_predictor(eta) if count == 1 else eta[:count].T


def _compute_link(block: Block, parameters: RowParameters, config: KernelConfig) -> Array:
    eta = compute_linear_predictor(block, parameters, config)
    return _select_main_predictors(eta, parameters.family)


def _compute_mean(block: Block, parameters: RowParameters, config: KernelConfig) -> Array:
    eta = compute_linear_predictor(block, parameters, config)
    return parameters.family.predict_response(eta, get_row_aux(block, parameters))


def _compute_response_residual(
    block: Block, parameters: RowParameters, config: KernelConfig
) -> Array:
    return block.columns.get_response() - _compute_mean(block, parameters, config)


def _make_residual_function(compute_squares: Callable[..., Array]) -> RowFunction:
    """The residual that is the signed square root of `compute_squares(obs, eta, family, aux)`."""

    def compute_residual(block: Block, parameters: RowParameters, config: KernelConfig) -> Array:
        family = parameters.family
        obs = mask_block(block, family, replace(config, is_shared=True))
        eta, aux = compute_linear_predictor(block, parameters, config), parameters.aux | obs.columns
        squares = obs.precision * compute_squares(obs, eta, family, aux)
        magnitude = jnp.sqrt(jnp.maximum(squares, 0.0))
        # A survival family's deviance is least at exp(eta), which is not its mean.
        is_pearson = compute_squares is compute_squared_pearson
        center = family.mean(eta, aux) if is_pearson else family.predict_response(eta, aux)
        value = jnp.where(obs.y < center, -1.0, 1.0) * magnitude
        return jnp.where(obs.is_present, value, jnp.where(block.columns.is_absent(), 0.0, jnp.nan))

    return compute_residual


PREDICTIONS: dict[str, RowFunction] = {"response": _compute_mean, "link": _compute_link}
_RESIDUALS: dict[str, RowFunction] = {
    "deviance": _make_residual_function(
        lambda obs, eta, family, aux: family.deviance(obs.y, eta, aux)
    ),
    "pearson": _make_residual_function(compute_squared_pearson),
    "response": _compute_response_residual,
}


@dataclass(frozen=True)
class _PredictionFunction:
    """A `RowFunction` whose `extra` holds the alias conditions and any profiled dispersion."""

    kind: str

    def __call__(self, block: Block, parameters: RowParameters, config: KernelConfig) -> Array:
        (conditions, profiled), family = parameters.extra, parameters.family
        eta = compute_estimable_predictor(block, parameters, config, conditions)
        aux = get_row_aux(block, parameters)
        if self.kind == "link":
            return _select_main_predictors(eta, family)
        if self.kind == "response":
            return family.predict_response(eta, aux)
        return family.get_parameter(self.kind, eta, profiled | aux)


def _evaluate_rows(
    block: Block, parameters: RowParameters, function: StaticFunction, config: KernelConfig
) -> Array:
    is_valid = block.is_data & ~jnp.isnan(parameters.coef).any()
    return jnp.where(is_valid, function(block, parameters, config).T, jnp.nan).T


def _collect_rows(
    rows: Rows, parameters: RowParameters, shared: tuple[StaticFunction, KernelConfig]
) -> Array:
    return rows.collect(_evaluate_rows, parameters, *shared)


def make_row_members(
    model: Model, parameters: RowParameters, new: Observations | None, shape: tuple[int, ...]
) -> Members:
    """A batch of `parameters`, of this `shape`, on the model's own rows or on `new` ones."""
    require_x64()
    if new is None:
        return model.to_members(parameters, allows_blocks=True)
    ndim = len(inputs.compute_batch_shape(new, {"the fit": np.broadcast_to(0.0, shape)}))
    vectors = {name: expand_batch_dims(a, 1, ndim) for name, a in new.get_vectors().items()}
    new = Observations(expand_batch_dims(new.X, 2, ndim)).replace_arrays(**vectors)
    parameters = jax.tree.map(
        lambda a: expand_batch_dims(a, np.ndim(a) - model.rank, ndim), parameters
    )
    return Members(new, parameters, None, ndim)


def map_rows(
    fit: FittedModel,
    function: RowFunction,
    new: Observations | None = None,
    extra: Any = None,
    *,
    family: Family | None = None,
) -> Array:
    """`function` on the fit's own rows or on `new` ones, as (..., rows)."""
    model, parameters = fit.model, get_row_parameters(fit, extra)
    parameters = parameters._replace(family=family or parameters.family)
    members = make_row_members(model, parameters, new, fit.batch_shape)
    if 0 in members.shape and not (model.layout.blocks or model.family.is_categorical):
        return as_result(np.empty((*members.shape, members.row_count)))
    shared = StaticFunction(function), model.kernel_config
    return as_result(map_members(_collect_rows, members, shared, per_row=True))


def map_given_rows(
    fit: FittedModel,
    function: RowFunction,
    extra: Any,
    kind: str,
    new: Any,
    options: dict[str, Any],
) -> Array:
    """`map_rows` on rows that may lack the inputs on which this `kind` does not depend."""
    rows = read_prediction_rows(fit.model, new, **options)
    required = ["X", "offset"] if kind in PREDICTIONS else [kind]
    rows.require_inputs(optional=[name for name in rows.omitted if name not in required])
    values = map_rows(fit, function, rows.data, extra)
    # An omitted input is NaN, so it makes every value NaN that depends on it.
    if rows.omitted and not is_traced(values) and np.isnan(values).all() and fit.converged.any():
        rows.require_inputs()
    return values


def _mark_valid_rows(block: Block, parameters: RowParameters, config: KernelConfig) -> Array:
    """1 in the rows that satisfy the conditions, and NaN in the others."""
    if config.blocks:
        eta = compute_estimable_predictor(block, parameters, config, parameters.extra)
        return 1 + 0 * eta.sum(0)
    vectors = make_prediction_design(block.columns.X, config, shared=True).values.T
    return jnp.where(satisfies_conditions(parameters.extra, vectors), 1.0, jnp.nan)


def mask_invalid_rows(
    fit: FittedModel, conditions: list[Condition], new: Observations | None, values: Array
) -> Array:
    """`values`, (..., rows), with NaN in the rows whose design vectors fail the `conditions`."""
    if not conditions:
        return values
    marks = map_rows(fit, _mark_valid_rows, new, conditions)
    xp = get_namespace(marks, values)
    return as_result(xp.where(xp.isnan(marks), np.nan, values))


def predict(fit: FittedModel, new: Any = None, kind: str = "response", **options: Any) -> Array:
    """See `Fit.predict`."""
    require_choice("kind", kind, [*PREDICTIONS, *fit.family.parameter_names])
    conditions, offset = fit.row_space_conditions, options.get("offset")
    has_other_options = any(options[name] is not None for name in options.keys() - {"offset"})
    if kind in PREDICTIONS and has_plain_mean(fit.family) and not has_other_options:
        rows = resolve_prediction_rows(fit.model, new, offset)
        return mask_invalid_rows(fit, conditions, rows, map_rows(fit, PREDICTIONS[kind], rows))
    profiled = {k: a for k, a in fit.estimate.aux.items() if k == fit.family.dispersion_name}
    extra = conditions, profiled
    return map_given_rows(fit, _PredictionFunction(kind), extra, kind, new, options)


def _require_residuals(family: Family, kind: str) -> None:
    if family.is_categorical:
        reason = "classes are not numbers"
    elif family.is_censored:
        reason = "a censored response is only a bound"
    elif kind == "deviance" and not family.has_deviance:
        reason = "the model has no saturated counterpart"
    else:
        return
    kinds = ["quantile"] * family.has_cdf
    kinds += ["pearson", "response"] * (not (family.is_categorical or family.is_censored))
    advice = f" Use the kind {' or '.join(map(repr, kinds))}." if kinds else ""
    raise ValueError(f"This {family.name} fit has no {kind} residuals, since {reason}.{advice}")


def compute_residuals(fit: FittedModel, kind: str) -> Array:
    """See `Fit.residuals`."""
    require_choice("kind", kind, [*_RESIDUALS, "quantile"])
    _require_residuals(fit.family, kind)
    values = map_rows(fit, _RESIDUALS[kind])
    # Only these residuals are also computed for absent rows, which may lie outside the row space.
    return mask_invalid_rows(fit, fit.alias_conditions if kind == "response" else [], None, values)
