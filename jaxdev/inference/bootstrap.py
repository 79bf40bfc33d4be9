"""The parametric, pairs and cluster bootstraps."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, overload

import jax
import numpy as np

from jaxdev.arrays import Array, as_result, get_namespace, is_traced
from jaxdev.engine.problem import Estimate
from jaxdev.engine.status import Status, emit_fit_warning, has_finite_maximum, has_maximum
from jaxdev.errors import require_choice, require_count
from jaxdev.inference import comparability, estimation, members, resampling, sandwich, simulation
from jaxdev.inference.fitted import FittedModel, find_determined_coefficients
from jaxdev.inference.mle_bootstrap import LikelihoodBootstrap, bootstrap_likelihood
from jaxdev.inference.mle_fitted import FittedLikelihood
from jaxdev.inference.resampling import SamplingUnits, Statistic
from jaxdev.inference.sandwich import RobustFittedModel
from jaxdev.model import Model
from jaxdev.numerics import tails
from jaxdev.views import View, Viewable

# A statistic that changes by less than this fraction of its magnitude changes by rounding alone.
_SENSITIVITY_TOLERANCE = 1e-7
# Each unit is absent from about 37% of draws, so 200 draws show whether a statistic needs it.
_SCREENED_DRAWS, _MIN_DRAWS_WITHOUT_UNIT = 200, 5


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Viewable):
    """Refits to resampled data. The data are not stored, but drawn again when they are needed."""

    #: The original fit, on the rows from which the draws are made.
    fit: FittedModel
    refits: Estimate
    #: The coefficients that each refit determines, (..., draws, p).
    is_determined: Array
    keys: Array
    #: None in a parametric bootstrap.
    units: SamplingUnits | None
    #: `"parametric"`, `"pairs"` or `"cluster"`.
    kind: str = field(metadata={"static": True})
    #: The `kind` of the refits' sandwich; None if their covariance is the family's own.
    sandwich_kind: str | None = field(metadata={"static": True})
    #: The codes are (n,), or (..., n) with `by`.
    clusters: sandwich.Clusters | None = field(metadata={"static": True})

    @property
    def draws(self) -> int:
        """The number of refits of each member."""
        return int(self.refits.status.shape[-1])

    @property
    def fits(self) -> FittedModel:
        """All refits with their data, as a batch of shape (..., draws)."""
        row_count, chunk = members.get_max_row_count(self.fit.model), slice(0, self.draws)
        resampling.require_draw_memory(self.keys.size, self.draws, 4 * row_count)
        return self._attach_sandwich(self._get_refits(chunk), chunk)

    @property
    def usable(self) -> Array:
        """The refits that converged and lost no column, (..., draws). Every interval uses these."""
        return as_result(_find_complete_refits(self.fit, self.refits))

    @property
    def failed(self) -> Array:
        """The count of each member's refits that are not `usable`, where some statistic is NaN."""
        return as_result((~self.usable).sum(-1))

    def replicates(self, statistic: Statistic | None = None) -> Array:
        """`statistic` of each refit, (..., draws, *its shape); NaN where it is not determined.

        `statistic` takes a single `Fit`, and defaults to the coefficients.
        """
        if statistic is None:
            xp = get_namespace(self)
            return as_result(xp.where(self.is_determined, self.refits.coef, np.nan))
        if not callable(statistic):
            raise TypeError("`statistic` must be a function of a Fit. Pass a level as `level=`.")
        original = self._attach_sandwich(members.append_fit_axis(self.fit), None)
        shape = resampling.find_value_shape(statistic, original)
        errors: list[Exception] = []
        evaluate = functools.partial(self._evaluate_chunk, statistic, shape, errors)
        values, changes = self._map_draws(evaluate, 4 * math.prod(shape))
        resampling.warn_of_statistic_errors(errors)
        xp, axis = get_namespace(values), self.fit.model.rank
        if not is_traced(changes) and not changes.any():
            return as_result(values)
        typical = resampling.compute_typical_magnitude(xp.moveaxis(values, axis, -1))
        magnitude = xp.where(xp.isfinite(values), abs(values), 0.0) + xp.moveaxis(typical, -1, axis)
        return as_result(xp.where(changes <= _SENSITIVITY_TOLERANCE * magnitude, values, np.nan))

    def confint(
        self, statistic: Statistic | None = None, level: float = 0.95, method: str = "percentile"
    ) -> Array:
        """`"percentile"` or `"bca"` intervals of `statistic`, as (..., *its shape, 2)."""
        tails.require_level(level)
        require_choice("method", method, ["percentile", "bca"])
        fit, axis, values = self.fit, self.fit.model.rank, self.replicates(statistic)
        xp = get_namespace(values, level)
        values = xp.moveaxis(values, axis, -1)
        levels, shape = resampling.compute_tail_levels(values, level), values.shape[axis:-1]
        if method == "bca":
            original = fit.coef[..., None, :]
            if statistic is not None:
                fits = self._attach_sandwich(members.append_fit_axis(fit), None)
                is_valid = has_maximum(fits.estimate.status)
                original, _ = resampling.evaluate_statistic(statistic, fits, is_valid, shape)
            # The regression of each component has its own copies of the scores.
            size = (2 * math.prod(shape) + 1) * (len(fit.names) + 2)
            scores = self._map_draws(self._compute_scores, size)
            scores = xp.expand_dims(scores, tuple(range(axis, values.ndim - 1)))
            original = xp.moveaxis(original, axis, -1)
            levels = resampling.compute_bca_levels(levels, values, original, scores)
        limits = resampling.compute_quantiles(values, levels)
        return as_result(xp.where(self._depends_on_one_unit(values)[..., None], np.nan, limits))

    def _create_view(self) -> View:
        fit = self.fit
        title = f"{self.kind.capitalize()} bootstrap of the {fit.model.description}"
        properties = {"Draws": f"{self.draws:,}", "Failed": f"{np.sum(self.failed):,}"}
        if fit.batch_shape:
            return View(title, properties={"Batch": str(fit.batch_shape)} | properties)
        if self.kind == "cluster" and self.units is not None:
            properties["Clusters"] = f"{self.units.unit_count:,.0f}"
        lower, upper = self.confint().T
        columns = {"coef": fit.coef, "2.5%": lower, "97.5%": upper}
        if self.failed:
            columns["draws used"] = self.is_determined.sum(0)
        return View(title, fit.names, columns, properties)

    def __repr__(self) -> str:
        return resampling.describe_bootstrap(self)

    def make_draw_model(self, chunk: slice) -> Model:
        """The model of a `chunk` of the draws."""
        return _draw_model(self.fit, self.units, self.keys, chunk)

    def _map_draws(self, function: Callable[[slice], Any], result_size: int) -> Any:
        return resampling.map_draw_chunks(function, self.fit, self.keys, self.draws, result_size)

    def _compute_scores(self, chunk: slice) -> Array:
        return resampling.compute_draw_scores(self.fit, self.make_draw_model(chunk))

    def _get_refits(self, chunk: slice) -> FittedModel:
        index = (slice(None),) * self.fit.model.rank + (chunk,)
        estimate = jax.tree.map(lambda a: a[index], self.refits)
        return self.fit.with_estimate(self.make_draw_model(chunk), estimate)

    def _attach_sandwich(self, fits: FittedModel, chunk: slice | None) -> FittedModel:
        """`fits` with any sandwich. They are the refits of `chunk`, or if None the original."""
        if (kind := self.sandwich_kind) is None:
            return fits
        if self.units is None or self.clusters is None:
            return sandwich.compute_sandwich(fits, kind, None)
        multiplicities = np.ones((*fits.batch_shape, members.get_max_row_count(fits.model)))
        if chunk is not None:
            multiplicities = resampling.draw_multiplicities(self.fit, self.units, self.keys, chunk)
        codes, unit_count = self.clusters.codes, self.units.unit_count
        return sandwich.compute_resampled_sandwich(fits, kind, codes, multiplicities, unit_count)

    def _evaluate_chunk(
        self, statistic: Statistic, shape: tuple[int, ...], errors: list[Exception], chunk: slice
    ) -> tuple[Array, Array]:
        """The values, and how far they move with the coefficients that are not determined."""
        refits = self._get_refits(chunk)
        fits, is_valid = self._attach_sandwich(refits, chunk), has_maximum(refits.estimate.status)
        values, new_errors = resampling.evaluate_statistic(statistic, fits, is_valid, shape)
        errors.extend(new_errors)
        xp, value_axes = get_namespace(values), (..., *[None] * (values.ndim - is_valid.ndim))
        changes = xp.zeros(values.shape)
        is_partial = is_valid & ~_find_complete_refits(self.fit, refits.estimate)
        if is_traced(is_partial) or is_partial.any():
            refits = _exclude_original_aliases(self.fit, refits)
            shift = resampling.find_undetermined_shift(refits, self.fit.model)
            changes = resampling.measure_sensitivity(statistic, fits, values, shift, is_partial)
            # If no coefficient is determined, then neither is anything that was stored with them.
            is_determined = self.is_determined[..., chunk, :].any(-1)
            changes = xp.where(is_determined[value_axes], changes, np.nan)
            changes = xp.where(is_partial[value_axes], changes, 0.0)
        return xp.where(is_valid[value_axes], values, np.nan), changes

    def _depends_on_one_unit(self, values: Array) -> Array:
        """Whether `values`, (..., draws), are NaN in every draw that lacks some row or cluster.

        The other draws all contain that unit, so their variance omits its contribution.
        """
        xp, units, draws = get_namespace(values), self.units, min(self.draws, _SCREENED_DRAWS)
        is_known = ~xp.isnan(values[..., :draws])
        if units is None or (xp is np and (is_known == is_known[..., :1]).all()):
            return np.zeros(values.shape[:-1], bool)
        is_known = is_known.reshape(*self.fit.batch_shape, -1, draws).astype(float)

        def count_absences(chunk: slice) -> tuple[Array, Array]:
            multiplicities = resampling.draw_multiplicities(self.fit, units, self.keys, chunk)
            is_absent = xp.where(multiplicities == 0, 1.0, 0.0)
            known_counts = is_known[..., chunk] @ is_absent
            return is_absent.sum(-2)[..., None, None, :], (known_counts > 0)[..., None, :, :]

        counts, has_known = resampling.map_draw_chunks(count_absences, self.fit, self.keys, draws)
        is_required = (counts.sum(-3) >= _MIN_DRAWS_WITHOUT_UNIT) & ~has_known.any(-3)
        return is_required.any(-1).reshape(values.shape[:-1])


def _find_complete_refits(fit: FittedModel, refits: Estimate) -> Array:
    return has_finite_maximum(refits.status) & (refits.rank >= fit.estimate.rank[..., None])


def _exclude_original_aliases(fit: FittedModel, refits: FittedModel) -> FittedModel:
    """`refits` without the columns that are aliased in `fit`, which leave the others determined."""
    included = ~get_namespace(fit).isnan(fit.estimate.coef)[..., None, :]
    return members.replace_model(refits, refits.model.replace(included_mask=included))


def _draw_model(fit: FittedModel, units: SamplingUnits | None, keys: Array, chunk: slice) -> Model:
    if units is None:
        return simulation.simulate_model(fit, keys, chunk)
    return resampling.resample_model(fit, units, keys, chunk)


def _refit_with_fixed_aux(fit: FittedModel, model: Model) -> FittedModel:
    """Refits that hold `aux` at `fit`'s, as its standard errors do, and report it as NaN."""
    size, aux = len(fit.names), fit.estimate.aux_coordinates[..., None, :]
    free = np.arange(size + aux.shape[-1]) < size
    estimate = estimation.estimate_model(model, free=free, aux_coordinates=aux)
    nan_aux = jax.tree.map(lambda a: a * np.nan, estimate.aux)
    return fit.with_estimate(model, estimate._replace(aux=nan_aux))


def _resolve_kind(fit: FittedModel, kind: str | None) -> str:
    if kind is None:
        draws_rows = isinstance(fit, RobustFittedModel) or fit.family.is_censored
        kind = "pairs" if draws_rows else "parametric"
    require_choice("kind", kind, ["parametric", "pairs", "cluster"])
    if kind == "cluster" and not fit.is_clustered:
        raise ValueError('kind="cluster" needs clusters: pass fit.robust(cluster=labels).')
    if kind == "parametric" and fit.is_clustered:
        raise ValueError(
            "A parametric bootstrap draws independent rows, and would ignore the clusters. Omit "
            "`kind` to resample whole clusters, or pass the original fit."
        )
    return "cluster" if fit.is_clustered else kind


def run_bootstrap(fit: FittedModel, kind: str | None, draws: int, key: Any) -> Bootstrap:
    """`jd.bootstrap` without its warnings."""
    kind = _resolve_kind(comparability.require_testable(fit), kind)
    draws, sandwich_kind, codes, units = require_count("draws", draws), None, None, None
    if isinstance(fit, RobustFittedModel):
        codes = members.densify_vector(fit.model, fit.cluster_codes) if fit.is_clustered else None
        sandwich_kind = fit.kind
    fit, keys = sandwich.get_model_based_fit(fit), members.make_member_keys(key, fit.batch_shape)
    refit: Callable[[FittedModel, Model], FittedModel] = resampling.refit_draws
    if kind == "parametric":
        model = fit.model
        simulation.require_data_distribution(model)
        # The negative binomial's weighted likelihood is a distribution for a given theta alone.
        needs_aux = simulation.has_likelihood_weights(model) and not fit.family.has_direct_log_prob
        if needs_aux and not simulation.can_expand_weights(model):
            fit, refit = members.expand_frequencies(fit), _refit_with_fixed_aux
        else:
            fit = simulation.make_sampling_rows(fit)
    else:
        fit, units = resampling.find_sampling_units(fit, codes)
    # `refit_draws` rejects a draw with fewer rows than `nobs`, but clusters may differ in size.
    min_row_count = fit.estimate.nobs * (kind != "cluster")
    template = fit.with_estimate(fit.model, fit.estimate._replace(nobs=min_row_count))

    def refit_chunk(chunk: slice) -> tuple[Estimate, Array]:
        refits = refit(template, _draw_model(fit, units, keys, chunk))
        return refits.estimate, find_determined_coefficients(_exclude_original_aliases(fit, refits))

    result_size = (len(fit.names) + fit.family.coordinate_count + 1) ** 2 + 8
    refits, is_determined = resampling.map_draw_chunks(refit_chunk, fit, keys, draws, result_size)
    clusters = None if codes is None else sandwich.Clusters(codes)
    return Bootstrap(fit, refits, is_determined, keys, units, kind, sandwich_kind, clusters)


@overload
def bootstrap(
    fit: FittedModel, *, draws: int = ..., kind: str | None = ..., key: Any = ...
) -> Bootstrap: ...
@overload
def bootstrap(
    fit: FittedLikelihood, *, draws: int = ..., kind: str | None = ..., key: Any = ...
) -> LikelihoodBootstrap: ...
def bootstrap(
    fit: FittedModel | FittedLikelihood, *, draws: int = 1999, kind: str | None = None, key: Any = 0
) -> Bootstrap | LikelihoodBootstrap:
    """Refit to `draws` new data sets, as one batch. The result depends on `key` alone.

    `"parametric"`, the default, draws responses from the fit. `"pairs"` draws rows with
    replacement, and is the default for a robust fit; a clustered one draws whole clusters. Refits
    that fail, are separated or lose a column are counted in `failed`, with a warning. A result of
    `jd.mle` or a censored fit has no parametric bootstrap, so its rows are drawn.

    >>> import jaxdev as jd
    >>> data = {"x": [0.2, 0.4, 0.6, 0.8, 1.0], "k": [10, 26, 73, 94, 97]}
    >>> fit = jd.glm("k ~ x", data, "binomial", trials=100)
    >>> jd.bootstrap(fit).confint(lambda f: -f.coef[0] / f.coef[1]).round(2)
    array([0.47, 0.53])
    """
    if isinstance(fit, FittedLikelihood):
        return bootstrap_likelihood(fit, kind, draws, key)
    result = run_bootstrap(fit, kind, draws, key)
    if is_traced(result):
        return result
    is_valid = has_maximum(fit.estimate.status)
    if (fit.estimate.is_on_boundary & is_valid).any():
        emit_fit_warning(
            "The maximum lies on the boundary of the domain, where bootstrap intervals are too "
            "narrow. Use the profile intervals of `confint`."
        )
    separated_count = ((result.refits.status == Status.SEPARATED).sum(-1) * is_valid).sum()
    if failed_count := (result.failed * is_valid).sum():
        has_firth = not (fit.family.is_multimodal or fit.family.uses_observed_information)
        remedy = ", which firth=True avoids" * has_firth
        hint = f" {separated_count:,} are separated{remedy}." if separated_count else ""
        emit_fit_warning(
            f"{failed_count:,} of {draws * np.sum(is_valid):,} bootstrap refits failed to "
            f"determine every coefficient.{hint} An interval omits the refits that do not "
            "determine its statistic, and is NaN if that depends on a single row or cluster."
        )
    return result
