"""The pairs and cluster bootstraps of `jd.mle`, which weight each row's log-likelihood."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxdev.arrays import (
    Array,
    PyTree,
    append_batch_axis,
    as_result,
    expand_batch_dims,
    get_namespace,
    is_traced,
)
from jaxdev.engine.driver import DEFAULT_MAX_ITER, DEFAULT_TOL
from jaxdev.engine.status import Status, emit_fit_warning
from jaxdev.errors import require_choice, require_count
from jaxdev.execution.planning import map_partitions
from jaxdev.inference import members, mle_fitted, resampling
from jaxdev.inference.mle_estimation import Optimum, Options, solve_members
from jaxdev.inference.mle_fitted import FittedLikelihood
from jaxdev.inference.resampling import SamplingUnits, Statistic
from jaxdev.numerics import tails
from jaxdev.views import View, Viewable


def _draw_counts(fit: FittedLikelihood, keys: Array, chunk: slice) -> Array:
    """How often each draw contains each row, (..., draws, n). A failed fit has no rows."""
    row_count, clusters = int(fit.row_count), fit.clusters
    unit_count = get_namespace(fit).where(fit.converged, fit.cluster_count or row_count, 0.0)
    codes = None if clusters is None else expand_batch_dims(clusters.codes, 1, keys.ndim)
    return resampling.draw_unit_counts(row_count, SamplingUnits(unit_count, codes), keys, chunk)


def _attach_counts(fit: FittedLikelihood, keys: Array, chunk: slice) -> FittedLikelihood:
    """`fit` with a last batch axis, along which its inputs are a `chunk` of the draws."""
    fits = append_batch_axis(fit, keys.ndim)
    return replace(fits, inputs=fits.inputs._replace(frequency=_draw_counts(fit, keys, chunk)))


def _map_draws(
    function: Callable[[slice], PyTree], fit: FittedLikelihood, keys: Array, draws: int
) -> PyTree:
    if is_traced(fit, keys):
        return function(slice(0, draws))
    size = 2 * int(fit.row_count) + 3 * (len(fit.names) + 3) ** 2
    return map_partitions(function, draws, keys.size * size, keys.ndim)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class LikelihoodBootstrap(Viewable):
    """A `Bootstrap` of `jd.mle`. By default, its results have the structure of `init`."""

    fit: FittedLikelihood
    refits: Optimum
    keys: Array

    @property
    def kind(self) -> str:
        """`"pairs"` or `"cluster"`."""
        return "pairs" if self.fit.clusters is None else "cluster"

    @property
    def draws(self) -> int:
        """The number of refits of each member."""
        return int(self.refits.status.shape[-1])

    @property
    def fits(self) -> FittedLikelihood:
        """All refits, as a batch of shape (..., draws)."""
        resampling.require_draw_memory(self.keys.size, self.draws, 4 * int(self.fit.row_count))
        return self._get_refits(slice(0, self.draws))

    @property
    def usable(self) -> Array:
        """The refits that converged, (..., draws). Every interval uses these."""
        return as_result(self.refits.status == Status.CONVERGED.value)

    @property
    def failed(self) -> Array:
        """The count of each member's refits that are not `usable`."""
        return as_result((~self.usable).sum(-1))

    def replicates(self, statistic: Statistic | None = None) -> PyTree:
        """`statistic` of each refit, (..., draws, *its shape), or by default `params`."""
        values = self._compute_replicates(statistic)
        return self.fit.parameters.unflatten(values) if statistic is None else as_result(values)

    def confint(
        self, statistic: Statistic | None = None, level: float = 0.95, method: str = "percentile"
    ) -> PyTree:
        """`"percentile"` or `"bca"` intervals of `statistic`, or by default of `params`."""
        limits = self._compute_limits(statistic, level, method)
        return self.fit.parameters.unflatten_axis(limits) if statistic is None else limits

    def _get_refits(self, chunk: slice) -> FittedLikelihood:
        index = (slice(None),) * self.keys.ndim + (chunk,)
        optimum = jax.tree.map(lambda a: a[index], self.refits)
        fits = replace(_attach_counts(self.fit, self.keys, chunk), optimum=optimum, arrays=())
        kind = fits.sandwich_kind
        return fits if kind is None else mle_fitted.attach_sandwich(fits, kind, fits.clusters)

    def _compute_replicates(self, statistic: Statistic | None) -> Array:
        values = self.refits.values
        if statistic is not None:
            if not callable(statistic):
                raise TypeError(
                    "`statistic` must be a function of a fit. Pass a level as `level=`."
                )
            shape = resampling.find_value_shape(statistic, self._get_original())
            errors: list[Exception] = []

            def evaluate_chunk(chunk: slice) -> Array:
                fits = self._get_refits(chunk)
                results = resampling.evaluate_statistic(statistic, fits, fits.converged, shape)
                errors.extend(results[1])
                return results[0]

            values = _map_draws(evaluate_chunk, self.fit, self.keys, self.draws)
            resampling.warn_of_statistic_errors(errors)
        is_usable = self.usable[(..., *[None] * (values.ndim - self.usable.ndim))]
        return get_namespace(values).where(is_usable, values, np.nan)

    def _get_original(self) -> FittedLikelihood:
        return append_batch_axis(self.fit, self.keys.ndim)

    def _compute_limits(self, statistic: Statistic | None, level: Array, method: str) -> Array:
        tails.require_level(level)
        require_choice("method", method, ["percentile", "bca"])
        values, fit, keys, axis = (
            self._compute_replicates(statistic),
            self.fit,
            self.keys,
            self.keys.ndim,
        )
        xp = get_namespace(values, level)
        values = xp.moveaxis(values, axis, -1)
        levels = resampling.compute_tail_levels(values, level)
        if method == "bca":
            fits, shape = self._get_original(), values.shape[axis:-1]
            original = fits.coef
            if statistic is not None:
                original, _ = resampling.evaluate_statistic(statistic, fits, fits.converged, shape)
            row_scores = mle_fitted.collect_row_scores(fit)
            scores = _map_draws(
                lambda chunk: _draw_counts(fit, keys, chunk) @ row_scores, fit, keys, self.draws
            )
            scores = xp.expand_dims(scores, tuple(range(axis, values.ndim - 1)))
            original = xp.moveaxis(original, axis, -1)
            levels = resampling.compute_bca_levels(levels, values, original, scores)
        return as_result(resampling.compute_quantiles(values, levels))

    def _create_view(self) -> View:
        fit, title = self.fit, f"{self.kind.capitalize()} bootstrap of a maximum likelihood"
        properties = {"Draws": f"{self.draws:,}", "Failed": f"{np.sum(self.failed):,}"}
        if fit.batch_shape:
            return View(title, properties={"Batch": str(fit.batch_shape)} | properties)
        lower, upper = self._compute_limits(None, 0.95, "percentile").T
        columns = {"estimate": fit.coef, "2.5%": lower, "97.5%": upper}
        return View(title, fit.names, columns, properties)

    def __repr__(self) -> str:
        return resampling.describe_bootstrap(self)


def bootstrap_likelihood(
    fit: FittedLikelihood, kind: str | None, draws: int, key: Any
) -> LikelihoodBootstrap:
    """`jd.bootstrap` of a result of `jd.mle`. Each refit starts at the estimate."""
    mle_fitted.require_row_values(fit, "The bootstrap")
    if kind == "parametric":
        raise ValueError('jd.mle has no sampler for a parametric bootstrap. Use kind="pairs".')
    require_choice("kind", kind or "pairs", ["pairs", "cluster"])
    if kind == "cluster" and fit.clusters is None:
        raise ValueError('kind="cluster" needs clusters: pass fit.robust(cluster=labels).')
    if fit.inputs.frequency is not None:
        raise ValueError("A bootstrap refit of jd.mle cannot be resampled again.")
    draws, keys = require_count("draws", draws), members.make_member_keys(key, fit.batch_shape)
    resampling.require_draw_memory(keys.size, draws, 2 * (len(fit.names) + 3) ** 2)
    method = replace(mle_fitted.require_method(fit), optimizer=None, arrays=())
    options = Options(method, DEFAULT_TOL, DEFAULT_MAX_ITER)

    def refit_chunk(chunk: slice) -> Optimum:
        fits = _attach_counts(fit, keys, chunk)
        inputs = fits.inputs._replace(init=jax.tree.leaves(fits.params))
        return solve_members(mle_fitted.make_likelihood_members(fits, inputs), options)

    result = LikelihoodBootstrap(fit, _map_draws(refit_chunk, fit, keys, draws), keys)
    if not is_traced(result) and (count := (result.failed * fit.converged).sum()):
        total = draws * np.sum(fit.converged)
        emit_fit_warning(f"{count:,} of {total:,} bootstrap refits failed, and are left out.")
    return result
