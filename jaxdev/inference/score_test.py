"""Rao's score test of a fit against a larger model, which is not fitted."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, PyTree, get_namespace
from jaxdev.design.basis import Basis, change_basis
from jaxdev.engine.statistics import compute_joint_information
from jaxdev.engine.status import has_maximum
from jaxdev.execution import Block, Members, Rows, map_members
from jaxdev.inference import comparability, members, prediction, pvalues, row_statistics
from jaxdev.inference.comparability import require_testable
from jaxdev.inference.constrained_refit import require_maximum_likelihood, scale_by_dispersion
from jaxdev.inference.estimability import mask_block
from jaxdev.inference.estimation import require_fit_memory, require_identifiable
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.prediction import RowParameters
from jaxdev.inference.pvalues import TestResult
from jaxdev.inference.row_statistics import FittedBlock, map_at_estimate
from jaxdev.inference.sandwich import require_model_based
from jaxdev.likelihood.family import AuxValues, Family
from jaxdev.likelihood.objective import compute_exact_derivatives, evaluate_objective
from jaxdev.model import Model
from jaxdev.model.validation import require_unchanged
from jaxdev.numerics.linalg import compute_inverse_cholesky, restrict_matrix

# Of a Cholesky pivot to its diagonal entry. A smaller one is a direction without information.
_MIN_PIVOT = 1e-11
# An auxiliary parameter with less curvature is at a limit of its range, and counts as known.
_MIN_AUX_CURVATURE = 1e-6


class _ScoreSums(NamedTuple):
    score: Array
    #: The expected information, or in some families a multiple of it.
    information: Array
    #: The sums of the squared scores and of the working weights, whose ratio is that multiple.
    squared_score_sum: Array
    weight_sum: Array
    #: The observed information, for a density with no auxiliary parameters.
    hessian: Array | None


def _compute_score_sums(fitted: FittedBlock, basis: Basis) -> _ScoreSums:
    family, (obs, weights) = fitted.family, fitted.compute_weighted_rows(basis)
    obs, scores = obs.cache_products(), fitted.compute_scores()[0]
    centered, point = obs._replace(offset=obs.mask(fitted.eta)), jnp.zeros(obs.design.size)
    hessian = None
    if family.has_direct_log_prob and not family.auxiliary_parameters:
        hessian = evaluate_objective(centered, point, False, family, 1.0, is_exact=True).hessian
    information = obs.design.compute_gram(obs.frequency * weights)
    if family.uses_joint_information and family.auxiliary_parameters:
        point = jnp.append(point, fitted.parameters.aux_coordinates)
        information = compute_joint_information(centered, point, family)
    is_scaled = family.uses_observed_information
    squares, total = ((obs.frequency * a).sum() if is_scaled else 1.0 for a in (scores**2, weights))
    score = obs.design.rmatvec(obs.frequency * scores)
    return _ScoreSums(score, information, squares, total, hessian)


def _compute_quadratic_form(sums: _ScoreSums, basis: Basis) -> Array:
    # Auxiliary parameters that the information covers have a score of 0.
    padding = (0, len(sums.information) - len(sums.score))
    score, is_kept = jnp.pad(sums.score, padding), ~jnp.pad(~basis.is_kept, padding)
    factor, pivots = compute_inverse_cholesky(restrict_matrix(sums.information, is_kept))
    # A direction with no information, as under separation, has no score either.
    statistic = jnp.where(pivots > _MIN_PIVOT, jnp.square(score @ factor), 0.0).sum()
    statistic = statistic * sums.weight_sum / sums.squared_score_sum
    if sums.hessian is None:
        return statistic
    factor, pivots = compute_inverse_cholesky(restrict_matrix(sums.hessian, basis.is_kept))
    return jnp.where((pivots > _MIN_PIVOT).all(), jnp.square(sums.score @ factor).sum(), statistic)


def _score_statistic_kernel(rows: Rows, basis: Basis) -> Array:
    return rows.call(_compute_quadratic_form, rows.sum(_compute_score_sums, basis), basis)


class _JointInputs(NamedTuple):
    small: RowParameters
    #: The small fit's estimates beside its coefficients, a profiled dispersion included.
    estimates: AuxValues
    big_family: Family
    basis: Basis


def _embed_estimate(block: Block, inputs: _JointInputs, configs: PyTree) -> FittedBlock:
    """The big model's rows at the small fit's estimate, with its predictors as offsets."""
    small_block, big_block = (block._replace(columns=columns) for columns in block.columns)
    family, small_specs = inputs.big_family, inputs.small.family.predictors
    obs = change_basis(mask_block(big_block, family, configs[1]), inputs.basis)
    eta = prediction.compute_linear_predictor(small_block, inputs.small, configs[0])
    small_etas = dict(zip((spec.name for spec in small_specs), jnp.atleast_2d(eta), strict=True))
    aux = inputs.small.aux | inputs.estimates
    etas = [
        obs.mask(small_etas[name] if name in small_etas else link.compute_predictor(aux[name]))
        for name, link, *_ in family.predictors
    ]
    constraints = family.auxiliary_parameters.items()
    coordinates = jnp.hstack([np.zeros(0), *(c.encode_value(aux[name]) for name, c in constraints)])
    eta = etas[0] if len(etas) == 1 else jnp.stack(etas)
    parameters = RowParameters(family, jnp.zeros(obs.design.size), coordinates)
    return FittedBlock(obs._replace(offset=eta), eta, parameters, big_block)


def _sum_joint_derivatives(fitted: FittedBlock) -> tuple[Array, Array, Array]:
    """The gradient, the observed information, and the scores' cross-products."""
    obs, parameters, scores = fitted.obs, fitted.parameters, fitted.compute_score_matrix()
    point = jnp.append(parameters.coef, parameters.aux_coordinates)
    products = scores.T @ (obs.mask(obs.frequency)[:, None] * scores)
    return *compute_exact_derivatives(obs, point, fitted.family), products


def _compute_joint_quadratic_form(sums: PyTree, inputs: _JointInputs) -> Array:
    (gradient, hessian, products), size = sums, len(inputs.basis.is_kept)
    is_free = abs(jnp.diagonal(hessian)[size:]) > _MIN_AUX_CURVATURE
    if inputs.big_family.has_implied_intercept:
        # The explicit intercept takes the place of the first free threshold.
        is_free &= jnp.cumsum(is_free) > 1
    is_free = jnp.append(inputs.basis.is_kept, is_free)
    gradient = jnp.where(is_free, gradient, 0.0)
    factor, pivots = compute_inverse_cholesky(restrict_matrix(products, is_free))
    statistic = jnp.where(pivots > _MIN_PIVOT, jnp.square(gradient @ factor), 0.0).sum()
    factor, pivots = compute_inverse_cholesky(restrict_matrix(hessian, is_free))
    # Far from the big model's maximum, the observed information need not be positive definite.
    is_definite = ((pivots > _MIN_PIVOT) & (~is_free | (jnp.diagonal(hessian) > 0))).all()
    statistic = jnp.where(is_definite, jnp.square(gradient @ factor).sum(), statistic)
    return jnp.where(jnp.isfinite(hessian).all(), statistic, jnp.nan)


def _joint_statistic_kernel(rows: Rows, inputs: _JointInputs, configs: PyTree) -> Array:
    sums = rows.map(_embed_estimate, inputs, configs).sum(_sum_joint_derivatives)
    return rows.call(_compute_joint_quadratic_form, sums, inputs)


def _needs_joint_information(family: Family) -> bool:
    """Whether the information of the coefficients has no formula in working weights."""
    return not family.has_working_weights or any(column.is_required for column in family.columns)


def compute_score_basis(model: Model) -> tuple[Basis, Array]:
    """The basis that `compute_score_statistic` takes, and the rank of `model`."""
    basis = row_statistics.compute_model_basis(comparability.make_intercept_explicit(model))
    return basis, basis.is_kept.sum(-1) - int(model.family.has_implied_intercept)


def compute_score_statistic(fit: FittedModel, model: Model, basis: Basis) -> Array:
    """U' I^-1 U for the parameters of `model`, at `fit`. They have the same rows and no groups.

    Unless it needs the joint information, `model` has the fit's offset and begins with its columns.
    """
    if not _needs_joint_information(model.family):
        padding = [(0, 0)] * fit.model.rank + [(0, len(model.names) - len(fit.names))]
        coef = get_namespace(fit).pad(fit.estimate.coef, padding)
        extended = FittedModel(model, fit.estimate._replace(coef=coef))
        return scale_by_dispersion(map_at_estimate(extended, _score_statistic_kernel, basis), fit)
    model, columns = comparability.make_intercept_explicit(model), (fit.model.data, model.data)
    require_unchanged(columns)
    parameters = prediction.get_row_parameters(fit)
    inputs = _JointInputs(parameters, fit.estimate.aux, model.row_family, basis)
    batch = Members(columns, inputs, None, model.rank, has_private_columns=True)
    return map_members(
        _joint_statistic_kernel, batch, (fit.model.kernel_config, model.kernel_config)
    )


def _compute_score_and_df(small: FittedModel, big: Model) -> tuple[Array, Array]:
    model, big = members.align_rows(small.model, big)
    fit, (basis, rank) = FittedModel(model, small.estimate), compute_score_basis(big)
    if not _needs_joint_information(big.family):
        # The small model's predictor becomes an offset, at which the big one's coefficients are 0.
        big = members.replace_data(big, offset=prediction.predict(fit, kind="link"))
        big, zeros = big.replace(family=model.family), np.zeros((*fit.batch_shape, len(big.names)))
        fit = FittedModel(big, small.estimate._replace(coef=zeros))
    statistic, df = (
        compute_score_statistic(fit, big, basis),
        rank + big.family.aux_count - small.n_params,
    )
    return statistic, get_namespace(statistic, df).broadcast_to(df, statistic.shape)


def _require_same_distribution(small: Family, big: Family) -> None:
    is_nested = comparability.is_same_family(small, big)
    if _needs_joint_information(small) or _needs_joint_information(big):
        names = [{spec.name for spec in family.predictors} for family in (small, big)]
        is_nested &= (
            names[0] <= names[1] and comparability.count_boundary_parameters(small, big) == 0
        )
    if not is_nested:
        raise ValueError(
            f"The models are not nested for a score test: {small!r} and {big!r} differ, or the "
            "second lacks a formula of the first. Use jd.lr_test."
        )


def score_test(small: FittedModel, big_model: Model | FittedModel) -> TestResult:
    """Rao's test of `small` against a larger model, which need not be fitted.

    It uses `small`'s dispersion and `aux`, and the expected information. Where that has no formula,
    it is scaled to the scores' own variance, or is the observed one if no `aux` is estimated. A
    model without working weights, such as one with several predictors, uses the observed
    information of all its parameters.
    """
    big = big_model.model if isinstance(big_model, FittedModel) else big_model
    if not isinstance(big, Model):
        raise TypeError(f"Expected a Model, not {type(big).__name__}.")
    require_model_based(require_testable(small), "The score test")
    require_maximum_likelihood(small, "The score test")
    is_valid = comparability.require_same_rows(small, big) & has_maximum(small.estimate.status)
    _require_same_distribution(small.family, big.family)
    require_identifiable(big)
    require_fit_memory(big)
    size = members.count_design_values(small.model, big)
    statistic, df = members.map_member_chunks(
        _compute_score_and_df, small, big, values_per_member=size
    )
    comparability.require_more_parameters(df, is_valid)
    is_valid = comparability.require_nested_columns(small.model, big, is_valid)
    return pvalues.make_chi2_result("score", statistic, df, is_valid)
