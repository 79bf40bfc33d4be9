"""Sandwich covariances, which do not rely on the family's variance.

The meat is the cross-product of the rows' or the clusters' scores, whitened by the factor of the
fit's own covariance. HC2 and HC3 divide each score by a power of 1 - leverage. CR2 and CR3 multiply
each cluster's working residuals by that power of the matrix I - H, where H is the cluster's block
of the hat matrix (Bell and McCaffrey, 2002).
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev import arrays
from jaxdev.arrays import Array, PyTree, as_result, divide_safely, get_namespace, is_traced
from jaxdev.design.basis import Basis
from jaxdev.engine.problem import Estimate
from jaxdev.engine.status import emit_fit_warning, has_maximum
from jaxdev.errors import DataError, require_choice, require_members
from jaxdev.execution import Rows
from jaxdev.inference import members, row_statistics
from jaxdev.inference.estimability import Condition, satisfies_conditions
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.row_statistics import FittedBlock, compute_hat_factor, map_at_estimate
from jaxdev.model import Model

#: The power of 1 - leverage that divides a squared score.
LEVERAGE_POWERS = {"HC0": 0.0, "HC1": 0.0, "HC2": 1.0, "HC3": 2.0}
# A row within 1e-10 of leverage 1 has components of up to 1e-5 along the other directions.
_LEVERAGE_TOLERANCE = 3e-5
# As a fraction of the model-based standard error. Scores that cancel exactly leave about 1e-8.
_ZERO_ERROR_FRACTION = 1e-6
# As a fraction of the largest eigenvalue, which overdispersion can make huge.
_EIGENVALUE_TOLERANCE = 1e-14
# A trace needs a static bound. A cluster is drawn more often with probability below 1e-14.
_MAX_TRACED_MULTIPLICITY = 16


@dataclass(frozen=True, eq=False)
class Clusters:
    """Each row's cluster. It is static in a pytree, since the codes decide the shapes of sums."""

    codes: Array


def describe_sandwich(kind: str, is_clustered: bool, cluster_count: int | None) -> str:
    """The name of a covariance, with the `cluster_count` if that is given."""
    if not is_clustered:
        return f"robust {kind}"
    suffix = "" if cluster_count is None else f" ({cluster_count:,} clusters)"
    return f"cluster-robust CR{kind[-1]}{suffix}"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class RobustFittedModel(FittedModel):
    """A `Fit` whose `cov`, and all that follows from it, is a sandwich."""

    #: The fit with the family's own covariance.
    source: FittedModel
    #: The clusters that have rows in each member; None without clusters.
    cluster_count: Array | None
    #: Rejects what depends on a row or a cluster of leverage 1, if the `kind` is undefined there.
    leverage_condition: Condition | None
    #: `"HC0"` to `"HC3"`.
    kind: str = field(metadata={"static": True})
    clusters: Clusters | None = field(metadata={"static": True})

    @property
    def cluster_codes(self) -> Array | None:
        """The cluster of each of the model's rows; None without clusters."""
        return None if self.clusters is None else self.clusters.codes

    @property
    def covariance_name(self) -> str:
        has_count = not (is_traced(self.cluster_count) or self.batch_shape)
        count = self.cluster_count if has_count else None
        return describe_sandwich(self.kind, self.clusters is not None, count)

    @property
    @arrays.cache_method
    def covariance_conditions(self) -> list[Condition]:
        is_zero = Condition(_ZERO_ERROR_FRACTION * self.source.cov_root, self.cov_root)
        leverage = [] if self.leverage_condition is None else [self.leverage_condition]
        return [*self.source.covariance_conditions, is_zero, *leverage]

    @property
    def separation_conditions(self) -> list[Condition]:
        return self.source.separation_conditions

    @property
    def reference_df(self) -> Array:
        if self.cluster_count is None:
            return self.source.reference_df
        return as_result(self.cluster_count - 1.0)

    @property
    def uses_t(self) -> bool:
        return self.clusters is not None or self.source.uses_t

    @property
    def small_sample_dispersion(self) -> Array:
        return np.float64(1.0)

    @property
    def is_clustered(self) -> bool:
        return self.clusters is not None

    def with_estimate(self, model: Model, estimate: Estimate) -> FittedModel:
        return self.source.with_estimate(model, estimate)

    def __getitem__(self, key: Any) -> Self:
        source, clusters = self.source[key], self.clusters
        segments = self.model.segments
        if clusters is not None and segments is not None and source.model.segments is None:
            start, size = (int(part[key]) for part in segments)
            clusters = Clusters(clusters.codes[start : start + size])
        parts = self.estimate, self.cluster_count, self.leverage_condition
        estimate, count, condition = arrays.index_members(parts, self.batch_shape, key)
        return type(self)(source.model, estimate, source, count, condition, self.kind, clusters)


def get_model_based_fit(fit: FittedModel) -> FittedModel:
    """`fit` without its sandwich."""
    return fit.source if isinstance(fit, RobustFittedModel) else fit


def require_model_based(fit: object, operation: str) -> None:
    """Raise a `ValueError` if `operation` would silently ignore a sandwich."""
    if getattr(fit, "covariance_name", ""):
        raise ValueError(
            f"{operation} is based on the likelihood, and cannot use a robust covariance. Use "
            "jd.wald_test or a Wald interval, or pass the original fit."
        )


class _Meat(NamedTuple):
    #: The meat, or after `_factorize_sandwich` a factor of the whole covariance.
    matrix: Array
    cluster_count: Array | None
    #: Rejects what depends on a row or a cluster of leverage 1, whose residuals are always 0.
    leverage_condition: Condition | None


class _MeatInputs(NamedTuple):
    factor: Array
    basis: Basis
    power: Array


def _make_meat_inputs(fit: FittedModel, power: float) -> _MeatInputs:
    powers = arrays.expand_batch_dims(power, 0, fit.model.rank)
    factor = fit.estimate.inverse_cholesky_factor
    return _MeatInputs(factor, row_statistics.choose_basis(fit), powers)


def _whiten_scores(fitted: FittedBlock, factor: Array) -> Array:
    """One observation's score in each row, in coordinates of unit information, as (n, k)."""
    return fitted.compute_score_matrix()[:, : len(factor)] @ factor


def _sum_score_products(fitted: FittedBlock, factor: Array) -> Array:
    scores = _whiten_scores(fitted, factor)
    return scores.T @ (fitted.obs.mask(fitted.obs.frequency)[:, None] * scores)


def _make_leverage_condition(projector: Array, reference: Array) -> Condition:
    """`projector` is onto the directions of leverage 1, in the coordinates of `reference`."""
    return Condition(reference @ projector / _LEVERAGE_TOLERANCE, reference)


def _sum_row_products(fitted: FittedBlock, inputs: _MeatInputs, hat_factor: Array) -> PyTree:
    """The scores' cross-products, and those of the whitened rows of leverage 1."""
    weighted = fitted.compute_weighted_rows(inputs.basis)
    leverages = weighted.compute_leverage(hat_factor)
    is_exact = (leverages > row_statistics.FULL_LEVERAGE) & (inputs.power > 0)
    weights = fitted.obs.frequency / jnp.where(is_exact, 1.0, 1 - leverages) ** inputs.power
    scores = _whiten_scores(fitted, inputs.factor)
    design = weighted.obs.design.to_matrix() @ hat_factor
    exact_weights = jnp.where(is_exact, weighted.weights, 0.0)
    return scores.T @ (weights[:, None] * scores), design.T @ (exact_weights[:, None] * design)


def _meat_kernel(rows: Rows, inputs: _MeatInputs) -> tuple[Array, Array, Array]:
    hat_factor = compute_hat_factor(rows, inputs.basis)
    meat, projector = rows.sum(_sum_row_products, inputs, hat_factor)
    return meat, projector, rows.call(Basis.to_coefficients, inputs.basis, hat_factor)


def _compute_row_scores(fitted: FittedBlock, factor: Array) -> Array:
    """Each row's total score, and in a last column 1 if the row is counted."""
    scores = fitted.obs.mask(fitted.obs.frequency)[:, None] * _whiten_scores(fitted, factor)
    return jnp.column_stack([scores, fitted.obs.mask(1.0)])


def _compute_working_rows(fitted: FittedBlock, inputs: _MeatInputs, hat_factor: Array) -> PyTree:
    """The weighted least-squares problem at the estimate.

    Returns its orthonormal design, its residuals, and the whitened score of a unit residual.
    """
    obs, weighted = fitted.obs, fitted.compute_weighted_rows(inputs.basis)
    scales, design = jnp.sqrt(obs.frequency * weighted.weights), obs.design.to_matrix()
    orthonormal = scales[:, None] * (weighted.obs.design.to_matrix() @ hat_factor)
    residuals = divide_safely(obs.frequency * fitted.compute_scores()[0], scales, 0.0)[:, None]
    return orthonormal, residuals, scales[:, None] * (design @ inputs.factor[: design.shape[1]])


def _working_rows_kernel(rows: Rows, inputs: _MeatInputs) -> PyTree:
    return rows.collect(_compute_working_rows, inputs, compute_hat_factor(rows, inputs.basis))


def _bucket_clusters(codes: Array) -> Iterator[tuple[Array, Array]]:
    """Clusters within a factor 2 in size: padded row indices, (clusters, size), and their mask."""
    order = np.argsort(codes, kind="stable")
    _, starts, sizes = np.unique(codes[order], return_index=True, return_counts=True)
    buckets = np.ceil(np.log2(sizes))
    for bucket in np.unique(buckets):
        start, size = starts[buckets == bucket, None], sizes[buckets == bucket, None]
        offsets = np.arange(size.max())
        yield order[start + np.minimum(offsets, size - 1)], offsets < size


def _adjust_residuals(design: Array, residuals: Array, codes: Array, power: float) -> Array:
    """The part of each row of `design` that has leverage 1, and last what CR2 or CR3 adds to its
    residual. No two members share one of the `codes`.
    """
    xp, size = get_namespace(design, residuals), design.shape[-1]
    augmented = xp.concatenate([design, residuals], -1).reshape(codes.size, size + 1)
    results, indices = [], []
    for rows, row_mask in _bucket_clusters(codes.ravel()):
        blocks = xp.where(row_mask[..., None], augmented[rows], 0.0)
        vectors, singular_values, _ = xp.linalg.svd(blocks[..., :size], full_matrices=False)
        is_exact = singular_values[..., None] ** 2 > row_statistics.FULL_LEVERAGE
        factors = xp.where(is_exact, 1.0, 1 - singular_values[..., None] ** 2) ** (-power / 2) - 1
        projected = vectors.mT @ blocks
        scaled = [is_exact * projected[..., :size], factors * projected[..., size:]]
        results.append((vectors @ xp.concatenate(scaled, -1))[row_mask])
        indices.append(rows[row_mask])
    order = np.argsort(np.concatenate(indices))
    return xp.concatenate(results)[order].reshape(*codes.shape, size + 1)


def _compute_clustered_meat(fit: FittedModel, codes: Array, power: float) -> _Meat:
    factor = fit.estimate.inverse_cholesky_factor
    scores = row_statistics.collect_rows(fit, _compute_row_scores, factor)
    xp, code_count = get_namespace(scores), int(codes.max()) + 1
    codes = members.densify_vector(fit.model, codes)
    is_counted, condition = scores[..., -1:] > 0, None
    if power:
        inputs = _make_meat_inputs(fit, power)
        design, residuals, unit_scores = (
            xp.where(is_counted & xp.isfinite(values), values, 0.0)
            for values in map_at_estimate(fit, _working_rows_kernel, inputs, per_row=True)
        )
        flat_codes = members.flatten_indices(codes, scores.shape[:-2], code_count)
        adjusted = _adjust_residuals(design, residuals, flat_codes, power)
        padding = [(0, 0)] * (scores.ndim - 1) + [(0, 1)]
        scores = scores + xp.pad(adjusted[..., -1:] * unit_scores, padding)
        exact, reference = adjusted[..., :-1], map_at_estimate(fit, _meat_kernel, inputs)[2]
        condition = _make_leverage_condition(exact.mT @ exact, reference)
    sums = members.sum_rows_by_index(xp.where(is_counted, scores, 0.0), codes, code_count)
    return _Meat(sums[..., :-1].mT @ sums[..., :-1], (sums[..., -1] > 0).sum(-1), condition)


def compute_meat_scale(kind: str, nobs: Array, df: Array, cluster_count: Array | None) -> Array:
    """The small-sample factor of R's `vcovHC` and `vcovCL`, with `df` residual ones."""
    scale: Array = np.float64(1.0)
    if (count := cluster_count) is not None:
        scale = divide_safely(count - 1 if LEVERAGE_POWERS[kind] else count, count - 1)
    return scale * divide_safely(nobs - (count is not None), df) if kind == "HC1" else scale


def _compute_meat(fit: FittedModel, kind: str, codes: Array | None) -> _Meat:
    """The meat of this `kind`, with its small-sample factor."""
    power = LEVERAGE_POWERS[kind]
    if codes is None and not power:
        factor = fit.estimate.inverse_cholesky_factor
        meat = _Meat(row_statistics.sum_rows(fit, _sum_score_products, factor), None, None)
    elif codes is None:
        matrix, *directions = map_at_estimate(fit, _meat_kernel, _make_meat_inputs(fit, power))
        meat = _Meat(matrix, None, _make_leverage_condition(*directions))
    else:
        size = (12 if power else 3) * members.count_design_values(fit.model)
        size += fit.estimate.inverse_cholesky_factor.shape[-1] * int(codes.max())
        function = functools.partial(_compute_clustered_meat, codes=codes, power=power)
        meat = members.map_member_chunks(function, fit, values_per_member=size)
    scale = compute_meat_scale(kind, fit.nobs, fit.df_resid, meat.cluster_count)
    return meat._replace(matrix=meat.matrix * scale[..., None, None])


def compute_square_root(matrix: Array) -> Array:
    """R with R R' = `matrix`, which may be singular."""
    xp = get_namespace(matrix)
    is_finite = xp.isfinite(matrix).all((-1, -2), keepdims=True)
    values, vectors = xp.linalg.eigh(xp.where(is_finite, matrix, 0.0))
    is_zero = values <= _EIGENVALUE_TOLERANCE * abs(values[..., -1:])
    root = vectors * xp.where(is_zero, 0.0, xp.sqrt(xp.where(is_zero, 1.0, values)))[..., None, :]
    return xp.where(is_finite, root, np.nan)


def _attach_sandwich(
    fit: FittedModel, kind: str, codes: Array | None, meat: _Meat
) -> RobustFittedModel:
    """`fit` with `meat.matrix` as the factor of its covariance."""
    factor, cluster_count, condition = meat
    clusters = None if codes is None else Clusters(codes)
    estimate = fit.estimate._replace(inverse_cholesky_factor=factor)
    robust_type: type[RobustFittedModel] = fit.get_robust_type() or RobustFittedModel
    return robust_type(fit.model, estimate, fit, cluster_count, condition, kind, clusters)


def _factorize_sandwich(fit: FittedModel, kind: str, codes: Array | None) -> _Meat:
    """`_compute_meat`, with a factor of the whole sandwich as its matrix."""
    meat, cluster_count, condition = _compute_meat(fit, kind, codes)
    if fit.is_firth and condition is None:
        # These scores do not sum to 0, which would hide a variance that is zero by construction.
        condition = _compute_meat(fit, "HC2", codes).leverage_condition
    # A fit multiplies its factor by the root of the dispersion, which a sandwich does not have.
    meat = divide_safely(meat, fit.dispersion[..., None, None])
    factor = fit.estimate.inverse_cholesky_factor @ compute_square_root(meat)
    is_valid = has_maximum(fit.estimate.status)[..., None, None]
    return _Meat(get_namespace(factor).where(is_valid, factor, np.nan), cluster_count, condition)


def compute_sandwich(fit: FittedModel, kind: str, cluster_codes: Array | None) -> RobustFittedModel:
    """`fit` with a sandwich of this `kind`, without checks or warnings.

    `cluster_codes` has a non-negative integer for each of the model's rows.
    """
    fit = get_model_based_fit(fit)
    return _attach_sandwich(fit, kind, cluster_codes, _factorize_sandwich(fit, kind, cluster_codes))


def _factorize_resampled(
    refits: FittedModel, kind: str, codes: Array, multiplicities: Array, cluster_count: Array
) -> _Meat:
    xp, data = get_namespace(refits, multiplicities), refits.model.data
    frequency = 1.0 if data.frequency is None else data.frequency
    frequency = divide_safely(frequency, multiplicities, 0.0)
    if LEVERAGE_POWERS[kind]:
        # Each copy has its own leverage, and so needs rows of its own.
        count = _MAX_TRACED_MULTIPLICITY
        if not is_traced(multiplicities):
            count = max(int(multiplicities.max()), 1)
        fields = {name: xp.concatenate([a] * count, -1) for name, a in data.get_vectors().items()}
        copies = [xp.where(multiplicities > k, frequency, 0.0) for k in range(count)]
        fields["frequency"] = xp.concatenate(copies, -1)
        fields["X"] = xp.concatenate([data.X] * count, -2)
        codes = np.concatenate([codes + k * (codes.max() + 1) for k in range(count)])
    else:
        # m copies of a score s add m s s' to the meat, as one score of sqrt(m) s does.
        fields = {"frequency": frequency * xp.sqrt(multiplicities)}
    copied = members.replace_model(refits, members.replace_data(refits.model, **fields))
    factor, distinct_count, condition = _factorize_sandwich(copied, kind, codes)
    # The factor G / (G - 1) must count copies. With rows for each, `ratio` is 1.
    counts = xp.broadcast_to(cluster_count[..., None], refits.batch_shape)
    assert distinct_count is not None
    ratio = divide_safely(counts * (distinct_count - 1), (counts - 1) * distinct_count)
    return _Meat(factor * xp.sqrt(abs(ratio))[..., None, None], counts.astype(int), condition)


def compute_resampled_sandwich(
    refits: FittedModel, kind: str, codes: Array, multiplicities: Array, cluster_count: Array
) -> RobustFittedModel:
    """The sandwich of `refits`, (..., draws), in which a cluster drawn twice is two clusters.

    They contain each row's cluster `multiplicities` times. `codes` is (n,), or (..., n) with `by`.
    """
    shape, xp = codes.shape[:-1], get_namespace(refits, multiplicities)
    if shape:
        groups = (
            _factorize_resampled(refits[i], kind, codes[i], multiplicities[i], cluster_count[i])
            for i in np.ndindex(shape)
        )
        meat = jax.tree.map(lambda *a: xp.stack(a).reshape(shape + a[0].shape), *groups)
    else:
        meat = _factorize_resampled(refits, kind, codes, multiplicities, cluster_count)
    return _attach_sandwich(refits, kind, codes, meat)


def warn_of_undefined_errors(fit: RobustFittedModel) -> None:
    """Warn of coefficients that have a model-based error, but no robust one."""
    is_nan = np.isnan(fit.se) & np.isfinite(fit.source.se)
    if not is_nan.any():
        return
    unit, identity = "row" if fit.clusters is None else "cluster", np.eye(len(fit.names))
    cause = f"whose variance is zero by construction, as with one {unit} in each level of a factor"
    conditions = [] if fit.leverage_condition is None else [fit.leverage_condition]
    if (is_nan & ~satisfies_conditions(conditions, identity)).any():
        cause = f"that depend on a {unit} of leverage 1"
    emit_fit_warning(
        f"The {fit.covariance_name} covariance is undefined, and NaN, for coefficients {cause}."
    )


def require_kind(kind: str, subject: str | None) -> None:
    """Raise a `ValueError` unless `kind` is known and needs no leverage, if `subject` has none."""
    require_choice("kind", kind, LEVERAGE_POWERS)
    if subject is not None and LEVERAGE_POWERS[kind]:
        raise ValueError(f'{subject} has no leverage, which {kind} needs. Use "HC0" or "HC1".')


def encode_clusters(model: Model, cluster: Any) -> Array | None:
    """The code of each row's label in `cluster`; None if that is None."""
    if cluster is None:
        return None
    from jaxdev.model.labels import encode_labels  # noqa: PLC0415 - pandas is slow to import

    codes = encode_labels(model, cluster, "cluster")
    if not codes.any():
        raise DataError("A clustered covariance needs at least two clusters.")
    return codes


def make_robust_fit(fit: FittedModel, kind: str | None, cluster: Any) -> RobustFittedModel:
    """See `Fit.robust`."""
    fit.require_inference()
    require_members(fit.batch_shape)
    subject = row_statistics.describe_model_without_leverage(fit.model)
    if kind is None:
        kind = "HC3" if cluster is None and subject is None else "HC0"
    require_kind(kind, subject)
    if not fit.family.is_smooth:
        raise ValueError(
            f"The {fit.family.name} likelihood has no curvature, which a sandwich needs. "
            'Use jd.bootstrap(fit, kind="pairs").'
        )
    result = compute_sandwich(fit, kind, encode_clusters(fit.model, cluster))
    if not is_traced(result):
        warn_of_undefined_errors(result)
    return result
