"""Wald tests of linear constraints, and Wald intervals for coefficients and means."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, as_result, divide_safely, get_namespace
from jaxdev.engine.problem import KernelConfig
from jaxdev.engine.status import has_maximum
from jaxdev.errors import describe_unknown_name
from jaxdev.execution import Block
from jaxdev.inference import estimability, prediction, pvalues
from jaxdev.inference.comparability import is_maximal, require_testable
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.mle_fitted import FittedLikelihood
from jaxdev.inference.new_rows import resolve_prediction_rows
from jaxdev.inference.prediction import RowParameters, compute_linear_predictor
from jaxdev.inference.pvalues import TestResult
from jaxdev.numerics import tails

# Few clusters give a singular covariance, whose null directions hold only rounding error.
_MIN_SINGULAR_VALUE = 1e-7


def _parse_constraints(text: str, names: Sequence[str]) -> tuple[Array, Array]:
    """The matrix and values of equations such as "x1 = x2, 2 * x3 = 1"."""
    from formulaic.errors import FormulaicError  # noqa: PLC0415 - slow to import
    from formulaic.utils.constraints import LinearConstraints  # noqa: PLC0415

    # Names may contain brackets, commas and operators, so the parser is given aliases.
    aliases = {name: f"_{k}_" for k, name in enumerate(names)}
    name_pattern = "|".join(re.escape(name) for name in sorted(names, key=len, reverse=True))
    pattern = rf"`?(?<![\w.])({name_pattern})(?![\w.])`?|(\d*\.?\d+[eE][-+]?\d+)|([^\W\d][\w.]*)"

    def replace_token(match: re.Match[str]) -> str:
        if match[3]:
            raise ValueError(describe_unknown_name("coefficient", match[3], names))
        return aliases[match[1]] if match[1] else np.format_float_positional(float(match[2]))

    spec = re.sub(pattern, replace_token, text).replace("==", "=").replace(";", ",")
    try:
        constraints = LinearConstraints.from_spec(spec, list(aliases.values()))
    except (FormulaicError, RuntimeError, KeyError, TypeError, ZeroDivisionError) as error:
        message = f"Cannot read {text!r} as linear equations, such as 'x1 = x2, x3 = 1'."
        raise ValueError(message) from error
    return constraints.constraint_matrix, constraints.constraint_values


def _resolve_constraints(spec: Any, value: Any, names: Sequence[str]) -> tuple[Array, Array]:
    """Independent rows of C and r, for C coef = r."""
    if isinstance(spec, list | tuple) and all(isinstance(item, str) for item in spec):
        spec = ", ".join(spec)
    matrix, values = _parse_constraints(spec, names) if isinstance(spec, str) else (spec, 0)
    matrix = np.atleast_2d(np.asarray(matrix, dtype=float))
    if matrix.ndim > 2 or matrix.shape[1] != len(names) or not np.isfinite(matrix).all():
        raise ValueError(
            f"The constraints have shape {matrix.shape}, but need {len(names)} finite columns: one "
            "for each coefficient, the intercept included."
        )
    if np.shape(value) not in ((), matrix.shape[:1]):
        raise ValueError(f"`value` must be a number, or one for each of {len(matrix)} constraints.")
    values = np.broadcast_to(np.add(values, value), len(matrix))
    unit_rows = divide_safely(matrix, np.linalg.norm(matrix, axis=1, keepdims=True), 0.0)
    independent: list[int] = []
    for row in range(len(matrix)):
        if np.linalg.matrix_rank(unit_rows[[*independent, row]]) > len(independent):
            independent.append(row)
    if not independent:
        raise ValueError("The constraints involve no coefficient.")
    solution = np.linalg.lstsq(matrix[independent], values[independent])[0]
    if not np.allclose(matrix @ solution, values, atol=1e-9 * abs(values).max()):
        raise ValueError("The constraints contradict each other.")
    return matrix[independent], values[independent]


def wald_test(
    fit: FittedModel | FittedLikelihood, constraints: Any, *, value: Any = 0.0
) -> TestResult:
    """Test `constraints @ coef = value` with the fit's covariance, which may be a robust one.

    `constraints` is a matrix, or text such as `"x1 = x2, x3 = 0"`. As with `pvalues`, the test is
    F where they use t, and else chi-square. It is NaN if a constraint involves an aliased
    coefficient, or has no standard error. `fit` may be a result of `jd.mle`.
    """
    if not isinstance(fit, FittedLikelihood):
        require_testable(fit)
    matrix, values = _resolve_constraints(constraints, value, fit.names)
    is_used, df = matrix.any(0), np.asarray(len(matrix))
    contrasts = fit.coef[..., is_used] @ matrix[:, is_used].T - values
    factor = matrix[:, is_used] @ fit.cov_root[..., is_used, :]
    statistic = compute_wald_statistic(contrasts, factor)
    is_valid, dispersion = is_maximal(fit), 1.0
    if isinstance(fit, FittedModel):
        is_valid = is_valid & estimability.satisfies_conditions(fit.wald_conditions, matrix).all(-1)
        dispersion = fit.wald_dispersion
    name = f"{fit.covariance_name} Wald".lstrip()
    if fit.uses_t:
        return pvalues.make_f_result(name, statistic / df, (df, fit.reference_df), is_valid)
    test = pvalues.make_chi2_result(name, statistic / dispersion, df, is_valid)
    return pvalues.adjust_small_sample(test, fit.reference_df, test.statistic)


def make_wald_interval(center: Array, half_width: Array) -> Array:
    """`center` minus and plus `half_width`, along a last axis."""
    xp = get_namespace(center, half_width)
    return as_result(xp.stack([center - half_width, center + half_width], -1))


def compute_wald_statistic(contrasts: Array, factor: Array) -> Array:
    """c' inverse(R R') c for `contrasts` (..., k) and `factor` (..., k, m); NaN if singular."""
    xp = get_namespace(contrasts, factor)
    norms = xp.linalg.norm(factor, axis=-1)
    is_valid = (xp.isfinite(contrasts + norms) & (norms > 0)).all(-1)
    norms = xp.where(is_valid[..., None], norms, 1.0)
    factor = xp.where(is_valid[..., None, None], factor / norms[..., None], 0.0)
    if contrasts.shape[-1] == 1:
        # A row of unit length is its own SVD, which saves a LAPACK call for each member.
        vectors, singular_values = xp.ones((*norms.shape, 1)), xp.ones(norms.shape)
    else:
        vectors, singular_values, _ = xp.linalg.svd(factor, full_matrices=False)
    is_valid &= singular_values[..., -1] > _MIN_SINGULAR_VALUE
    singular_values = xp.where(is_valid[..., None], singular_values, 1.0)
    whitened = ((contrasts / norms)[..., None] * vectors).sum(-2) / singular_values
    return xp.where(is_valid, xp.square(whitened).sum(-1), np.nan)


def _compute_mean_limit(block: Block, parameters: RowParameters, config: KernelConfig) -> Array:
    """The mean at one limit of the predictor's Wald interval."""
    (factor, side), data, family = parameters.extra, block.columns, parameters.family
    design = prediction.make_prediction_design(data.X, config, shared=True)
    half_width = jnp.linalg.norm(factor.T @ design.values, axis=0)

    def compute_mean(shift: Array) -> Array:
        offset = shift if data.offset is None else shift + data.offset
        shifted = block._replace(columns=data._replace(offset=offset))
        return prediction.PREDICTIONS["response"](shifted, parameters, config)

    sign = jnp.where(family.link.mean(1.5) > family.link.mean(0.5), side, -side)
    center, limit = compute_mean(0 * half_width), compute_mean(sign * half_width)
    # Beyond a pole or the domain boundary of the link, the limit is an end of `mean_range`.
    limit = jnp.where(side * (limit - center) >= -1e-12 * abs(center), limit, side * jnp.inf)
    return jnp.where(jnp.isnan(center), jnp.nan, jnp.clip(limit, *family.mean_range))


def _compute_odds_limit(block: Block, parameters: RowParameters, config: KernelConfig) -> Array:
    """The probability at one Wald limit of the log odds, which depend on estimated rates too."""
    (factor, side), family = parameters.extra, parameters.family

    def compute_log_odds(eta: Array, coordinates: Array) -> Array:
        log_p, log_q = family.log_probabilities(eta, family.decode_aux(coordinates))  # type: ignore[attr-defined]
        return log_p - log_q

    eta = compute_linear_predictor(block, parameters, config)
    differentiate = jax.vmap(jax.value_and_grad(compute_log_odds, (0, 1)), (0, None))
    log_odds, (eta_gradient, aux_gradient) = differentiate(eta, parameters.aux_coordinates)
    design = prediction.make_prediction_design(block.columns.X, config, shared=True)
    gradients = jnp.concatenate([eta_gradient[None] * design.values, aux_gradient.T])
    return jax.nn.sigmoid(log_odds + side * jnp.linalg.norm(factor.T @ gradients, axis=0))


def compute_mean_interval(fit: FittedModel, new: Any, level: float, offset: Any) -> Array:
    """See `Fit.predict_interval`."""
    fit.require_inference()
    tails.require_level(level)
    rows = resolve_prediction_rows(fit.model, new, offset)
    xp, critical = get_namespace(fit, level), fit.compute_critical_value(level)
    compute_limit, factor = _compute_odds_limit, fit.estimate.inverse_cholesky_factor
    if not (fit.family.uses_joint_information and factor.shape[-2] > len(fit.names)):
        compute_limit, factor = _compute_mean_limit, fit.cov_root
    factor = factor * xp.where(has_maximum(fit.estimate.status), critical, np.nan)[..., None, None]
    sides = (np.full((1,) * fit.model.rank, side) for side in (-1.0, 1.0))
    lower, upper = (prediction.map_rows(fit, compute_limit, rows, (factor, side)) for side in sides)
    conditions = fit.alias_conditions + fit.wald_conditions
    lower = prediction.mask_invalid_rows(fit, conditions, rows, lower)
    xp = get_namespace(lower, upper)
    return as_result(xp.stack([lower, xp.where(xp.isnan(lower), np.nan, upper)], -1))
