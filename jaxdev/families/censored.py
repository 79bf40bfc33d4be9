"""Responses that are known only to lie above or below a bound."""

from typing import Any

import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.families.predicted_search import PredictedStrategy
from jaxdev.families.wrapper import ModelWrapper
from jaxdev.likelihood.family import AuxValues, ColumnSpec, Family


class Censored(ModelWrapper):
    """The column `censored` is 0 (observed), 1 (at least `y`) or -1 (at most `y`).

    Only the likelihood differs from the base's: moments, tails and draws are uncensored.
    """

    is_censored = True

    def __init__(self, base: Family) -> None:
        if base.is_discrete or base.is_categorical or base.has_boundary_responses:
            raise ValueError(f"`censored` needs a continuous family, which {base!r} is not.")
        if not base.has_log_tails:
            hint = " Pass `log_cdf=` to jd.family." if base.is_custom else ""
            raise ValueError(f"`censored` needs a distribution function; {base!r} has none.{hint}")
        super().__init__(base)

    @property
    def columns(self) -> tuple[ColumnSpec, ...]:  # type: ignore[override]
        return (*self.base.columns, ColumnSpec("censored", 0.0))

    def log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        if "censored" not in aux:
            return self.base.log_prob(y, eta, aux)
        return self.base.censored_log_prob(y, eta, aux["censored"], aux)

    def has_density(self, y: Array, aux: AuxValues) -> Array:
        return aux.get("censored", 0.0) == 0

    def modify_curvature(
        self, y: Array, eta: Array, aux: AuxValues, observed: Array, use_modified_hessian: Array
    ) -> Array:
        curvature = self.base.modify_curvature(y, eta, aux, observed, use_modified_hessian)
        # A substitute that suits the density would hide a censored row's vanishing curvature.
        censored_curvature = jnp.where(use_modified_hessian, abs(observed), observed)
        return jnp.where(self.has_density(y, aux), curvature, censored_curvature)

    def get_fit_strategy(self) -> Any:
        return PredictedStrategy
