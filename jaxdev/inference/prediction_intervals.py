"""Delta-method intervals for predictions that depend on several predictors or on `aux`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, get_namespace
from jaxdev.engine.problem import KernelConfig
from jaxdev.engine.status import has_maximum
from jaxdev.errors import require_choice
from jaxdev.execution import Block
from jaxdev.inference import prediction, wald
from jaxdev.inference.estimability import satisfies_conditions
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.new_rows import has_plain_mean
from jaxdev.inference.prediction import RowParameters
from jaxdev.likelihood.family import AuxValues, Family
from jaxdev.model.predictors import list_design_names
from jaxdev.numerics import tails


def _transform_response(
    family: Family, eta: Array, aux: AuxValues
) -> tuple[Array, Callable[[Array], Array]]:
    """The prediction on a scale without bounds, and the inverse of that transformation."""
    values = family.predict_response(eta, aux)
    if family.is_categorical:
        # The sum of the other classes keeps its digits where 1 - p would not.
        others = values @ (1 - jnp.eye(values.shape[-1]))
        return jnp.log(values) - jnp.log(others), jax.nn.sigmoid
    lows, highs = zip(family.mean_range, family.link.mean_range or family.mean_range, strict=True)
    if max(lows) != 0:
        return values, lambda limits: limits
    if min(highs) == 1:
        return jnp.log(values) - jnp.log1p(-values), jax.nn.sigmoid
    return jnp.log(values), jnp.exp


@dataclass(frozen=True)
class _IntervalFunction:
    """A `RowFunction` for the limits of the response's prediction, or of one predictor's value."""

    predictor_index: int | None

    def __call__(self, block: Block, parameters: RowParameters, config: KernelConfig) -> Array:
        (alias_conditions, wald_conditions, factor), family = parameters.extra, parameters.family
        eta = prediction.compute_estimable_predictor(block, parameters, config, alias_conditions)
        designs = prediction.make_block_design(block.columns.X, config).blocks

        def transform(shift: Array) -> tuple[Array, Callable[[Array], Array]]:
            eta_shift, coordinate_shift = jnp.split(shift, [len(designs)])
            shifted = eta + (eta_shift[:, None] if config.blocks else eta_shift)
            if (index := self.predictor_index) is not None:
                return shifted[index], family.predictors[index].link.mean
            moved = parameters._replace(
                aux_coordinates=parameters.aux_coordinates + coordinate_shift
            )
            return _transform_response(family, shifted, prediction.get_row_aux(block, moved))

        origin = jnp.zeros(len(designs) + len(parameters.aux_coordinates))
        center, invert = transform(origin)
        # (classes, rows, predictors and coordinates), where only a categorical family has classes.
        jacobian = jnp.moveaxis(jax.jacfwd(lambda shift: transform(shift)[0])(origin), 0, -2)
        parts = [jacobian[..., k, None] * design.to_matrix() for k, design in enumerate(designs)]
        gradients = jnp.concatenate([*parts, jacobian[..., len(designs) :]], -1)
        is_valid = satisfies_conditions(wald_conditions, gradients[..., : len(parameters.coef)])
        half_width = jnp.where(is_valid, jnp.linalg.norm(gradients @ factor, axis=-1), jnp.nan).T
        ends = invert(center - half_width), invert(center + half_width)
        return jnp.stack([jnp.minimum(*ends), jnp.maximum(*ends)], -1)


def predict_interval(fit: FittedModel, new: Any, level: float, kind: str, **options: Any) -> Array:
    """See `Fit.predict_interval`."""
    family = fit.family
    require_choice("kind", kind, ["response", *list_design_names(family)])
    if has_plain_mean(family) and all(options[k] is None for k in {*options} - {"offset"}):
        return wald.compute_mean_interval(fit, new, level, options["offset"])
    fit.require_inference()
    tails.require_level(level)
    xp, estimate = get_namespace(fit, level), fit.estimate
    scale = fit.compute_critical_value(level) * xp.sqrt(fit.dispersion)
    scale = xp.where(has_maximum(estimate.status), scale, np.nan)
    factor = estimate.inverse_cholesky_factor * scale[..., None, None]
    names = [predictor.name for predictor in family.predictors]
    function = _IntervalFunction(None if kind == "response" else names.index(kind))
    extra = fit.row_space_conditions, fit.wald_conditions, factor
    return prediction.map_given_rows(fit, function, extra, kind, new, options)
