"""Linear predictors for a family's auxiliary parameters."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.families.predicted_search import PredictedStrategy
from jaxdev.families.wrapper import ModelWrapper
from jaxdev.likelihood.constraints import Constraint
from jaxdev.likelihood.family import AuxValues, Family, PredictorSpec, ResponseMoments, Tails
from jaxdev.likelihood.links import get_range_link
from jaxdev.likelihood.parameters import decode_predictor


def _require_estimated_scalar(family: Family, name: str) -> None:
    estimated = family.auxiliary_parameters
    known = [key for key, constraint in estimated.items() if not constraint.shape]
    if name in known:
        return
    reason = f"is not a parameter of the {family.name} family"
    if name in estimated or name in family.fixed_parameters:
        reason = f"is {'a vector' if name in estimated else 'fixed'} in {family!r}"
    choices = f"Choose from: {', '.join(known)}." if known else "Only its mean can have one."
    raise ValueError(f"`{name}` {reason}, so it cannot have a formula or a design. {choices}")


class Predicted(ModelWrapper):
    """The base, with one predictor for each of `predicted_names` after its own."""

    predicted_names: tuple[str, ...]

    def __init__(self, base: Family, names: Collection[str]) -> None:
        for name in names:
            _require_estimated_scalar(base, name)
        super().__init__(base)
        self._set_fields(predicted_names=tuple(k for k in base.auxiliary_parameters if k in names))

    @property
    def _added_predictors(self) -> tuple[PredictorSpec, ...]:
        constraints = self.base.auxiliary_parameters
        return tuple(
            PredictorSpec(name, get_range_link(constraints[name].low, constraints[name].high), True)
            for name in self.predicted_names
        )

    @property
    def predictors(self) -> tuple[PredictorSpec, ...]:
        return self.base.predictors + self._added_predictors

    @property
    def auxiliary_parameters(self) -> dict[str, Constraint]:
        constraints = self.base.auxiliary_parameters.items()
        return {name: bounds for name, bounds in constraints if name not in self.predicted_names}

    def _get_base_predictors(self, eta: Array) -> Array:
        count = len(self.base.predictors)
        return eta[0] if count == 1 else eta[:count]

    def _split(self, eta: Array, aux: AuxValues) -> tuple[Array, AuxValues]:
        """The base's `eta` and `aux`."""
        for index, spec in enumerate(self._added_predictors, len(self.base.predictors)):
            aux = aux | decode_predictor(spec, eta[index])
        return self._get_base_predictors(eta), aux

    def log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return self.base.log_prob(y, *self._split(eta, aux))

    def unnormalized_log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return self.base.unnormalized_log_prob(y, *self._split(eta, aux))

    def mean(self, eta: Array, aux: AuxValues) -> Array:
        return self.base.mean(*self._split(eta, aux))

    def predict_response(self, eta: Array, aux: AuxValues) -> Array:
        return self.base.predict_response(*self._split(eta, aux))

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        return self.base.variance(*self._split(eta, aux))

    def compute_information(self, eta: Array, aux: AuxValues) -> Array:
        """The information in the first predictor."""
        return self.base.compute_information(*self._split(eta, aux))

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        eta, aux = self._split(eta, aux)
        return self.base.sample(key, eta, weight, dispersion, aux)

    def log_tails(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Tails:
        eta, aux = self._split(eta, aux)
        return self.base.log_tails(y, eta, weight, dispersion, aux)

    def quantile(
        self, q: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        eta, aux = self._split(eta, aux)
        return self.base.quantile(q, eta, weight, dispersion, aux)

    def initialize_predictors(self, y: Array, weight: Array, moments: ResponseMoments) -> Array:
        """The added predictors are at their `init`, until `initialize_aux` improves on that."""
        eta, constraints = (
            self.base.initialize_predictors(y, weight, moments),
            self.base.auxiliary_parameters,
        )
        etas = [eta] if len(self.base.predictors) == 1 else list(eta)
        for spec in self._added_predictors:
            initial = spec.link.compute_predictor(jnp.asarray(constraints[spec.name].init, float))
            etas.append(jnp.full_like(etas[0], initial))
        return jnp.stack(etas)

    def compute_start_weight(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return self.base.compute_start_weight(y, *self._split(eta, aux))

    def compute_aux_statistics(self, y: Array, eta: Array) -> tuple[Array, ...]:
        return self.base.compute_aux_statistics(y, self._get_base_predictors(eta))

    def modify_curvature(
        self, y: Array, eta: Array, aux: AuxValues, observed: Array, use_modified_hessian: Array
    ) -> Array:
        return self.base.modify_curvature(y, *self._split(eta, aux), observed, use_modified_hessian)

    def get_fit_strategy(self) -> Any:
        return self.base.get_predicted_strategy() or PredictedStrategy
