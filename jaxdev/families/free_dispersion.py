"""A profiled dispersion as an ordinary auxiliary parameter."""

import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.families.wrapper import ModelWrapper
from jaxdev.likelihood.constraints import Constraint, positive
from jaxdev.likelihood.family import AuxValues, ColumnSpec, Family, Tails
from jaxdev.numerics.special import log

# Of the deviance at a relative error of 1. A smaller dispersion is rounding error.
_MIN_RELATIVE_DISPERSION = 1e-28


class FreeDispersion(ModelWrapper):
    """The base's distribution, whose dispersion is searched for jointly with the coefficients.

    Prior weights divide the dispersion, as in the base. The methods ignore a `dispersion` argument.
    """

    @property
    def columns(self) -> tuple[ColumnSpec, ...]:  # type: ignore[override]
        return (*self.base.columns, ColumnSpec("weights", 1.0))

    @property
    def _parameter_name(self) -> str:
        assert self.base.dispersion_name
        return self.base.dispersion_name

    @property
    def auxiliary_parameters(self) -> dict[str, Constraint]:
        return self.base.auxiliary_parameters | {self._parameter_name: positive(1.0)}

    def _get_dispersion(self, aux: AuxValues) -> Array:
        return aux[self._parameter_name] ** self.base.dispersion_exponent

    def log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        weight = jnp.asarray(aux.get("weights", 1.0))
        return self.base.weighted_log_prob(y, eta, weight, self._get_dispersion(aux), aux)

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        return self.base.variance(eta, aux) * self._get_dispersion(aux)

    def compute_information(self, eta: Array, aux: AuxValues) -> Array:
        return self.base.compute_information(eta, aux) / self._get_dispersion(aux)

    def compute_start_weight(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return self.compute_information(eta, aux)

    def modify_curvature(
        self, y: Array, eta: Array, aux: AuxValues, observed: Array, use_modified_hessian: Array
    ) -> Array:
        return jnp.where(use_modified_hessian, abs(observed), observed)

    def compute_aux_statistics(self, y: Array, eta: Array) -> tuple[Array, ...]:
        aux = self.base.fixed_parameters
        unit = jnp.square(self.base.mean(eta, aux)) / self.base.variance(eta, aux)
        return self.base.deviance(y, eta, aux), log(jnp.where(unit > 0, unit, 1.0))

    def initialize_aux(self, *means: Array) -> AuxValues:
        if not means:
            return {self._parameter_name: 1.0}
        minimum = _MIN_RELATIVE_DISPERSION * jnp.exp(means[1])
        dispersion = jnp.maximum(self.base.initialize_dispersion(means[0]), minimum)
        return {self._parameter_name: self.base.convert_dispersion(dispersion)}

    def get_aux_limits(self, *means: Array) -> dict[str, tuple[Array, Array]]:
        exponent = self.base.dispersion_exponent
        limit = (jnp.log(_MIN_RELATIVE_DISPERSION) + means[1] + 1) / exponent
        return {self._parameter_name: (limit, jnp.inf) if exponent > 0 else (-jnp.inf, limit)}

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        return self.base.sample(key, eta, weight, self._get_dispersion(aux), aux)

    def log_tails(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Tails:
        return self.base.log_tails(y, eta, weight, self._get_dispersion(aux), aux)

    def quantile(
        self, q: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        return self.base.quantile(q, eta, weight, self._get_dispersion(aux), aux)


def with_free_dispersion(family: Family) -> Family:
    """The same distribution, whose `log_prob` takes all of its parameters from `aux`."""
    if not family.has_likelihood:
        raise ValueError(f"The {family.name} family has no likelihood, which this model needs.")
    if not family.is_smooth:
        raise ValueError(
            f"The {family.name} family is fitted by linear programming, which allows neither "
            "censoring nor a second predictor. jd.Huber with a small `k` is a smooth substitute."
        )
    return FreeDispersion(family) if family.dispersion_name else family
