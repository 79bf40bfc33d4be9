"""What the multinomial and ordinal families share: responses that are class codes."""

import copy
from typing import Self

import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, is_traced
from jaxdev.errors import DataError, require_count
from jaxdev.likelihood.family import AuxValues, Family
from jaxdev.likelihood.links import BaseLink, Pair
from jaxdev.numerics import streams

#: A larger code is more likely a measurement than a class.
MAX_CLASS_COUNT = 100


class Categorical(Family):
    """Responses coded 0 to `n_classes` - 1. A subclass supplies `compute_class_probabilities`."""

    default_link = "logit"
    is_categorical = is_discrete = True
    has_working_weights = False
    n_classes: int | None

    def __init__(self, n_classes: int | None, link: str | BaseLink | None = None) -> None:
        super().__init__(link)
        if n_classes is not None:
            n_classes = require_count("n_classes", n_classes)
            if not 2 <= n_classes <= MAX_CLASS_COUNT:
                raise ValueError(
                    f"`n_classes` must be between 2 and {MAX_CLASS_COUNT}, not {n_classes}."
                )
        self._set_fields(n_classes=n_classes)

    @property
    def support_description(self) -> str:  # type: ignore[override]
        max_code = (self.n_classes or 1) - 1
        return f"a class code from 0 to {max_code}, of at most {MAX_CLASS_COUNT} classes"

    def specialize_to_response(self, y: Array) -> Self:
        if self.n_classes is not None:
            return self
        if is_traced(y):
            raise ValueError(f"A traced response needs jd.{type(self).__name__}(n_classes=...).")
        values = np.asarray(y)
        with np.errstate(invalid="ignore"):
            codes = values.astype(np.uint8)
        is_code = (codes == values) & (codes < MAX_CLASS_COUNT)
        class_count = 1 + int((codes * is_code).max(initial=0))
        if class_count < 2:
            raise DataError(
                f"A response of the {self.name} family has the codes 0 to K - 1 of at least 2 "
                f"classes, but `y` has no code from 1 to {MAX_CLASS_COUNT - 1}."
            )
        if not (values == 0).any():
            raise DataError(
                "The code 0 never occurs in `y`, so the first class would be empty. Code the "
                "classes 0 to K - 1: if they are coded 1 to K, pass `y - 1`."
            )
        family = copy.copy(self)
        family._set_fields(n_classes=class_count)
        return family

    def is_valid_response(self, y: Array) -> Array:
        return (y >= 0) & (y < self.n_classes) & (y == y.round())

    def get_codes(self, row_ndim: int) -> Array:
        """The codes along a first axis, before `row_ndim` axes of length 1."""
        return np.arange(float(self.n_classes or 0)).reshape(-1, *[1] * row_ndim)

    def compute_class_probabilities(self, eta: Array, aux: AuxValues) -> Array:
        """The probabilities, with the classes on the first axis."""
        raise NotImplementedError

    def predict_response(self, eta: Array, aux: AuxValues) -> Array:
        return jnp.moveaxis(self.compute_class_probabilities(eta, aux), 0, -1)

    def mean(self, eta: Array, aux: AuxValues) -> Array:
        """The expected code."""
        return self.predict_response(eta, aux) @ self.get_codes(0)

    def variance(self, eta: Array, aux: AuxValues) -> Array:
        deviations = self.get_codes(0) - self.mean(eta, aux)[..., None]
        return (self.predict_response(eta, aux) * deviations**2).sum(-1)

    def deviance(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return -2 * self.log_prob(y, eta, aux)

    def compute_start_weight(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return jnp.ones_like(y)

    def get_preceding_response(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        return y - 1

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        cumulative = jnp.cumsum(self.predict_response(eta, aux), -1)
        is_above = streams.uniform(key)[..., None] * cumulative[..., -1:] > cumulative[..., :-1]
        is_valid = (weight == 1) & ~jnp.isnan(cumulative[..., -1])
        return jnp.where(is_valid, is_above.sum(-1, dtype=float), jnp.nan)

    def log_tails(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Pair:
        probabilities = self.predict_response(eta, aux)
        is_above = self.get_codes(0) > jnp.asarray(y)[..., None]
        lower, upper = ((probabilities * mask).sum(-1) for mask in (~is_above, is_above))
        return jnp.log(lower / (lower + upper)), jnp.log(upper / (lower + upper))
