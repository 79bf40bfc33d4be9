"""Unordered classes, with a linear predictor for each class but the first."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.design.assembly import assemble_rank_one
from jaxdev.families.categorical import Categorical
from jaxdev.likelihood.family import AuxValues, PredictorSpec, ResponseMoments
from jaxdev.numerics.special import log


class Multinomial(Categorical):
    """Responses coded 0 to `n_classes` - 1, each with its log odds against class 0.

    By default `n_classes` is one more than the largest code, and the code 0 must occur. Traced
    responses need it given.

    >>> import jaxdev as jd
    >>> X, y = [[0.0]] * 4 + [[1.0]] * 4, [0, 1, 2, 2, 0, 0, 1, 2]
    >>> jd.fit(jd.Model(X, y, "multinomial")).names
    ['1~Intercept', '1~x1', '2~Intercept', '2~x1']
    """

    name = "multinomial"
    mean_range = (0.0, 1.0)
    unsupported_options = ("offset",)
    canonical_link = "logit"

    def __init__(self, n_classes: int | None = None) -> None:
        super().__init__(n_classes)

    @property
    def predictors(self) -> tuple[PredictorSpec, ...]:
        return tuple(PredictorSpec(str(k), self.link) for k in range(1, self.n_classes or 0))

    def _get_logits(self, eta: Array) -> Array:
        """The log odds of every class, the first included."""
        eta = eta[None] if self.n_classes == 2 else eta
        return jnp.pad(eta, [(1, 0)] + [(0, 0)] * (eta.ndim - 1))

    def log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        logits = self._get_logits(eta)
        is_observed = y == self.get_codes(logits.ndim - 1)
        # Differences from the observed class keep the derivatives accurate at probabilities near 1.
        gaps = logits - jnp.where(is_observed, logits, 0.0).sum(0)
        return -jax.nn.logsumexp(jnp.where(is_observed, 0.0, gaps), axis=0)

    def compute_class_probabilities(self, eta: Array, aux: AuxValues) -> Array:
        return jax.nn.softmax(self._get_logits(eta), axis=0)

    def sum_derivatives(
        self, obs: Any, eta: Array, coordinates: Array, is_exact: bool
    ) -> tuple[Array, Array, Array]:
        logits, is_observed = self._get_logits(eta), obs.y == self.get_codes(1)
        gaps = logits - jax.lax.stop_gradient(logits.max(0))
        odds = jnp.exp(gaps)
        total = odds.sum(0)
        probabilities = odds / total
        # 1 - p cancels only in a class that holds most of the probability.
        is_dominant = probabilities > 0.75
        rest = jnp.where(is_dominant, 0.0, probabilities).sum(0)
        complements = jnp.where(is_dominant, rest, 1 - probabilities)
        losses = log(total) - jnp.where(is_observed, gaps, 0.0).sum(0)
        scores = jnp.where(is_observed, -complements, probabilities)
        terms = scores[1:], (probabilities * complements)[1:], probabilities[1:]
        return obs.weigh(losses).sum(), *assemble_rank_one(obs.design, *terms, obs.weigh(1.0))

    def initialize_predictors(self, y: Array, weight: Array, moments: ResponseMoments) -> Array:
        # Near equal probabilities, the regression of these logits is a Newton step.
        logits = min(self.n_classes or 0, 5.0) * (y == self.get_codes(jnp.ndim(y)))
        eta = 1.0 * (logits[1:] - logits[0])
        return eta[0] if self.n_classes == 2 else eta

    def __repr__(self) -> str:
        return f"Multinomial(n_classes={self.n_classes})"
