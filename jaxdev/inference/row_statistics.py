"""Per-row quantities at a fit's estimate: scores, information, leverage and quantile residuals."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev import arrays
from jaxdev.arrays import (
    Array,
    PyTree,
    as_result,
    divide_safely,
    get_namespace,
    is_traced,
    select_tree,
)
from jaxdev.design.basis import Basis, compute_orthonormal_basis
from jaxdev.engine.driver import can_share_products
from jaxdev.engine.problem import KernelConfig
from jaxdev.engine.status import has_maximum
from jaxdev.execution import Block, Rows, StaticFunction, map_members
from jaxdev.inference import estimability, prediction
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.members import get_max_row_count, make_member_keys, map_member_chunks
from jaxdev.inference.prediction import RowParameters, compute_linear_predictor, get_row_parameters
from jaxdev.likelihood import objective
from jaxdev.likelihood.family import AuxValues, Family, Tails
from jaxdev.likelihood.objective import WeightedRows, compute_weighted_rows, invert_gram
from jaxdev.likelihood.observations import MaskedObservations, summarize_rows
from jaxdev.model import Model
from jaxdev.numerics import autodiff, streams, tails

# The ratio of a squared pivot to its variance, below which over 5 of 16 digits cancel.
_MIN_PIVOT_FRACTION = 1e-10
#: A row whose leverage is above this is fitted exactly, whatever its response.
FULL_LEVERAGE = 1 - 1e-10


class FittedBlock(NamedTuple):
    """A block of rows at one member's estimate."""

    obs: MaskedObservations
    eta: Array
    parameters: RowParameters
    block: Block

    @property
    def family(self) -> Family:
        return self.parameters.family

    @property
    def aux(self) -> AuxValues:
        """The auxiliary parameters and the per-row columns."""
        return self.parameters.aux | self.obs.columns

    def compute_deviance(self) -> Array:
        """This block's contribution to the deviance."""
        return self.obs.weigh(self.family.deviance(self.obs.y, self.eta, self.aux)).sum()

    def compute_logliks(self, dispersion: Array) -> Array:
        """The log-likelihood of one observation in each row."""
        obs, aux = self.obs, self.aux
        logliks = self.family.weighted_log_prob(obs.y, self.eta, obs.prior_weight, dispersion, aux)
        return obs.mask(logliks)

    def compute_loss_gradients(self) -> list[Array]:
        """The derivatives of each row's unweighted loss in each predictor and coordinate."""
        loss = objective.make_row_loss(self.obs, self.family)
        etas = [self.eta] if len(self.family.predictors) == 1 else list(self.eta)
        return autodiff.compute_row_derivatives(loss, *etas, *self.parameters.aux_coordinates)[1]

    def sum_coefficient_scores(self, scores: Sequence[Array]) -> Array:
        """The coefficients' scores, from `scores` whose first entries are the predictors'."""
        pairs = zip(self.obs.design.blocks, scores, strict=False)
        return jnp.concatenate([design.rmatvec(score) for design, score in pairs])

    def compute_score_matrix(self) -> Array:
        """One observation's score in each coefficient and auxiliary coordinate, as (n, p + k)."""
        scores, designs = self.compute_scores(), self.obs.design.blocks
        parts = (scores[k][:, None] * design.to_matrix() for k, design in enumerate(designs))
        return jnp.concatenate([*parts, scores[len(designs) :].T], 1)

    def compute_scores(self) -> Array:
        """One observation's score in each predictor and auxiliary coordinate, by column."""
        obs, y = self.obs, self.obs.y
        scores = jnp.stack([obs.mask(-obs.precision * g) for g in self.compute_loss_gradients()])
        if self.family.is_smooth:
            return scores
        # Where y = eta the loss has no derivative, and rounding would choose the score's sign.
        is_nonzero = obs.is_present & (y != 0)
        log_magnitudes = jnp.log(jnp.where(is_nonzero, abs(y), 1.0))
        # A response of 0 has no magnitude, so its tolerance uses the others' geometric mean.
        typical = jnp.exp(log_magnitudes.sum() / jnp.maximum(is_nonzero.sum(dtype=float), 1.0))
        return scores * (abs(y - self.eta) > 1e-9 * jnp.where(is_nonzero, abs(y), typical))[None]

    def compute_weighted_rows(self, basis: Basis) -> WeightedRows:
        """The rows in `basis`, with their working weights."""
        return compute_weighted_rows(self.obs, basis, self.eta, self.family, self.aux)

    def fill_uncounted(self, values: Array, absent_value: float) -> Array:
        """`values` in the counted rows, `absent_value` in absent ones, and NaN in the rest."""
        is_absent = self.block.is_data & self.block.columns.is_absent()
        return jnp.where(self.obs.is_present, values, jnp.where(is_absent, absent_value, jnp.nan))


def make_fitted_block(block: Block, parameters: RowParameters, config: KernelConfig) -> FittedBlock:
    """`block` at the estimate in `parameters`."""
    obs = estimability.mask_block(block, parameters.family, config)
    return FittedBlock(obs, compute_linear_predictor(block, parameters, config), parameters, block)


def _estimate_kernel(
    rows: Rows, parameters: RowParameters, shared_args: tuple[StaticFunction, KernelConfig]
) -> PyTree:
    kernel, config = shared_args
    return kernel(rows.map(make_fitted_block, parameters, config), parameters.extra)


def map_at_estimate(
    fit: FittedModel, kernel: Callable[[Rows, Any], PyTree], extra: Any = None, **options: Any
) -> PyTree:
    """`map_members` of `kernel(rows, extra)`, where each block of `rows` is a `FittedBlock`."""
    members = fit.model.to_members(get_row_parameters(fit, extra), allows_blocks=True)
    is_shared = not fit.model.layout.blocks and can_share_products(members)
    config = replace(fit.model.kernel_config, is_shared=is_shared)
    members = replace(members, has_private_columns=not config.is_shared)
    return map_members(_estimate_kernel, members, (StaticFunction(kernel), config), **options)


def _sum_kernel(rows: Rows, extra: PyTree) -> PyTree:
    return rows.sum(extra[0].function, *extra[1:])


def sum_rows(fit: FittedModel, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """For each member, the sum of `function(fitted_block, *args)` over its blocks."""
    return map_at_estimate(fit, _sum_kernel, (StaticFunction(function), *args))


def _collect_kernel(rows: Rows, extra: PyTree) -> PyTree:
    return rows.collect(extra[0].function, *extra[1:])


def collect_rows(fit: FittedModel, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """For each member, the per-row results of `function(fitted_block, *args)`."""
    return map_at_estimate(fit, _collect_kernel, (StaticFunction(function), *args), per_row=True)


def _basis_kernel(rows: Rows, batched_args: tuple[Family, Array], config: KernelConfig) -> Basis:
    family, column_mask = batched_args
    rows = rows.map(estimability.mask_block, family, config)
    summary = rows.sum(summarize_rows)
    return compute_orthonormal_basis(rows, summary, column_mask, config.intercept, config.blocks)


def compute_model_basis(model: Model) -> Basis:
    """Each member's orthonormal basis, over its counted rows."""
    members = model.to_members((model.row_family, model.coefficient_mask), allows_blocks=True)
    return map_members(_basis_kernel, members, model.kernel_config)


def get_coefficient_factor(fit: FittedModel) -> Array:
    """The coefficients' block of the inverse Cholesky factor of the information."""
    return fit.estimate.inverse_cholesky_factor[..., : len(fit.names), : len(fit.names)]


def is_well_conditioned(fit: FittedModel) -> Array:
    """The converged members whose design times their coefficient factor loses few digits.

    The factor is triangular, so collinear or uncentred columns give it a small diagonal.
    """
    factor = get_coefficient_factor(fit)
    with np.errstate(all="ignore"):
        variances = np.einsum("...ij,...ij->...i", factor, factor)
        fractions = np.square(np.diagonal(factor, 0, -2, -1)) / variances
    is_accurate = (fractions > _MIN_PIVOT_FRACTION) & (variances > 1e-200)
    return fit.converged & (is_accurate | np.isnan(fit.coef)).all(-1)


def choose_basis(fit: FittedModel) -> Basis:
    """A basis that conditions X' W X: the fit's factor, if every member is well conditioned."""
    if is_traced(fit) or (has_maximum(fit.estimate.status) & ~is_well_conditioned(fit)).any():
        return compute_model_basis(fit.model)
    factor, is_kept = get_coefficient_factor(fit), ~np.isnan(fit.estimate.coef)
    shape = is_kept.shape
    return Basis(np.zeros(shape), factor, is_kept, np.ones(shape), fit.estimate.nobs)


def _compute_gram(fitted: FittedBlock, basis: Basis, added_weight: Array) -> Array:
    rows = fitted.compute_weighted_rows(basis)
    return rows._replace(weights=rows.weights + fitted.obs.mask(added_weight)).compute_gram()


def compute_hat_factor(rows: Rows, basis: Basis, added_weight: Array = 0.0) -> Array:
    """R with R R' the inverse of X' W X in `basis`, with `added_weight` added to each weight."""
    return rows.call(invert_gram, rows.sum(_compute_gram, basis, added_weight), basis)


def _sum_log_diagonal(factor: Array) -> Array:
    return jnp.log(jnp.diagonal(factor)).sum()


def _log_determinant_kernel(rows: Rows, extra: tuple[Basis, Array]) -> Array:
    return rows.call(_sum_log_diagonal, compute_hat_factor(rows, *extra))


def compute_log_determinant(fit: FittedModel, basis: Basis, added_weight: float = 0.0) -> Array:
    """The log-determinant of X' W X, up to a constant that depends on `basis` alone."""
    extra = basis, arrays.expand_batch_dims(added_weight, 0, fit.model.rank)
    return -2 * map_at_estimate(fit, _log_determinant_kernel, extra)


def _compute_block_leverages(fitted: FittedBlock, basis: Basis, hat_factor: Array) -> Array:
    leverages = fitted.compute_weighted_rows(basis).compute_leverage(hat_factor)
    return fitted.fill_uncounted(jnp.minimum(leverages, 1.0), 0.0)


def _leverage_kernel(rows: Rows, basis: Basis) -> Array:
    return rows.collect(_compute_block_leverages, basis, compute_hat_factor(rows, basis))


def describe_model_without_leverage(model: Model) -> str | None:
    """The subject of an error message; None if `model` has working weights, and so leverages."""
    if model.family.has_working_weights:
        return None
    qualifier = "censored " * model.family.is_censored
    suffix = " with several predictors" * bool(model.layout.blocks)
    return f"This {qualifier}{model.family.name} model{suffix}"


def compute_leverages(fit: FittedModel) -> Array:
    """See `Fit.leverage`."""
    if subject := describe_model_without_leverage(fit.model):
        raise ValueError(
            f"{subject} has no hat matrix, and so no leverage or Cook's distance. To find "
            'outliers, use residuals("quantile").'
        )
    values = map_at_estimate(fit, _leverage_kernel, choose_basis(fit), per_row=True)
    is_valid = has_maximum(fit.estimate.status)[..., None]
    return as_result(get_namespace(values, is_valid).where(is_valid, values, np.nan))


def compute_cooks_distance(fit: FittedModel) -> Array:
    """See `Fit.cooks_distance`."""
    h, pearson = compute_leverages(fit), prediction.compute_residuals(fit, "pearson")
    xp = get_namespace(h, pearson)
    scale = xp.where(h < FULL_LEVERAGE, (1 - h) ** 2, 0.0) * (fit.dispersion * fit.rank)[..., None]
    return as_result(divide_safely(pearson**2 * h, scale))


def _compute_cdf_inputs(fitted: FittedBlock, key: Array) -> tuple[Array, ...]:
    obs, mean = fitted.obs, fitted.family.predict_response(fitted.eta, fitted.aux)
    jitter = streams.uniform(key, fitted.block.row_index)
    inputs = (obs.y, mean, obs.prior_weight, obs.columns.get("trials", 1.0), jitter)
    return tuple(fitted.fill_uncounted(values, jnp.nan) for values in inputs)


def _compute_left_tails(family: Family, arguments: PyTree, right_tails: Tails) -> Tails:
    """P(Y < y) and P(Y >= y), given the `arguments` of `family.cdf` and its result."""
    y, mean, weight, dispersion, aux = arguments
    if (previous := family.get_preceding_response(y, weight, aux)) is y:
        return right_tails
    arguments = previous, mean, weight, dispersion, aux
    if is_traced(y):
        return family.cdf(*arguments)
    lower, upper = map(np.array, right_tails)
    if (is_discrete := previous < y).any():
        discrete_arguments = jax.tree.map(lambda a: a[is_discrete], arguments)
        lower[is_discrete], upper[is_discrete] = family.cdf(*discrete_arguments)
    return lower, upper


def _randomize_tails(left_tails: Tails, right_tails: Tails, jitter: Array) -> Array:
    """The normal score of a uniform point between P(Y < y) and P(Y <= y)."""
    pairs = zip(left_tails, right_tails, strict=True)
    lower, upper = (left + jitter * (right - left) for left, right in pairs)
    xp = get_namespace(lower, upper)
    return xp.where(lower < upper, 1, -1) * tails.normal_quantile(xp.minimum(lower, upper))


def _compute_block_tails(fitted: FittedBlock, key: Array, dispersion: Array) -> PyTree:
    """The arguments of `_randomize_tails`. A censored row spans the tail that it lies in."""
    family, obs, aux = fitted.family, fitted.obs, fitted.aux

    def compute_tails(y: Array) -> Tails:
        lower, upper = family.log_tails(y, fitted.eta, obs.prior_weight, dispersion, aux)
        return jnp.exp(lower), jnp.exp(upper)

    previous, right = (
        family.get_preceding_response(obs.y, obs.prior_weight, aux),
        compute_tails(obs.y),
    )
    left = right if previous is obs.y else compute_tails(previous)
    if (censored := aux.get("censored")) is not None:
        left = select_tree(censored < 0, (0.0, 1.0), left)
        right = select_tree(censored > 0, (1.0, 0.0), right)
    jitter = streams.uniform(key, fitted.block.row_index) + 0 * dispersion
    return left, right, fitted.fill_uncounted(jitter, jnp.nan)


def _compute_normal_scores(fit: FittedModel, keys: Array) -> Array:
    if not fit.family.has_eager_cdf:
        inputs = collect_rows(fit, _compute_block_tails, keys, get_sampling_dispersion(fit))
        with np.errstate(all="ignore"):
            return _randomize_tails(*inputs)
    family, has_trials = fit.model.row_family, fit.model.data.trials is not None
    aux = family.fixed_parameters | fit.estimate.aux
    inputs = collect_rows(fit, _compute_cdf_inputs, keys)
    scalars = (get_sampling_dispersion(fit), *aux.values())
    xp = get_namespace(inputs, scalars)

    def transform_to_normal(*operands: Array) -> Array:
        y, mean, weight, trials, jitter, dispersion, *values = operands
        row_aux = dict(zip(aux, values, strict=True)) | ({"trials": trials} if has_trials else {})
        arguments = y, mean, weight, dispersion, row_aux
        right = family.cdf(*arguments)
        score = _randomize_tails(_compute_left_tails(family, arguments, right), right, jitter)
        return xp.where(xp.isnan(dispersion), np.nan, score)

    columns = (xp.asarray(value, float)[..., None] for value in scalars)
    operands = xp.broadcast_arrays(*(xp.asarray(a, float) for a in inputs), *columns)
    if xp is np:
        with np.errstate(all="ignore"):
            return transform_to_normal(*operands)
    scores = jax.jit(transform_to_normal)(*jax.lax.stop_gradient(operands))
    return autodiff.mark_unknown_derivative(scores, inputs)


def compute_quantile_residuals(fit: FittedModel, key: Any) -> Array:
    """Dunn and Smyth's (1996) residuals, which are standard normal under a true model."""
    if not fit.family.has_cdf:
        raise ValueError(
            f"Quantile residuals need a distribution function, which {fit.family!r} does not have."
        )
    # The stream differs from those of `simulate`, whose draws might be the data.
    keys = streams.split(make_member_keys(key, fit.batch_shape), -2)
    if fit.model.segments is not None:
        return as_result(_compute_normal_scores(fit, keys))
    size = 16 * get_max_row_count(fit.model)
    return as_result(map_member_chunks(_compute_normal_scores, fit, keys, values_per_member=size))


def get_sampling_dispersion(fit: FittedModel) -> Array:
    """The dispersion of the fitted distribution; NaN where the fit failed.

    It is the estimate that the standard errors use: Pearson's, in every family that has one.
    """
    dispersion = fit.dispersion if fit.family.has_dispersion else fit.estimate.ml_dispersion
    return get_namespace(fit).where(has_maximum(fit.estimate.status), dispersion, np.nan)
