"""`FittedLikelihood`: a maximum of a user's log-likelihood, as the input of inference."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, PyTree, as_result, get_namespace, index_members, is_traced
from jaxdev.engine.status import Status, as_status
from jaxdev.execution import Members, Rows, map_members, workarounds
from jaxdev.inference.data_hashes import ArraySpec, HashedArray, HashedResult
from jaxdev.inference.fitted import InformationCriteria
from jaxdev.inference.mle_estimation import (
    Inputs,
    Method,
    Optimum,
    Parameterization,
    compute_row_logliks,
    make_members,
)
from jaxdev.inference.sandwich import (
    Clusters,
    compute_meat_scale,
    compute_square_root,
    describe_sandwich,
)
from jaxdev.model.validation import require_unchanged
from jaxdev.numerics import tails

_STATIC = {"static": True}
Result = TypeVar("Result", bound="FittedLikelihood")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class FittedLikelihood(InformationCriteria, HashedResult):
    """A log-likelihood with its data and its maximum. `MLE` adds the public methods."""

    optimum: Optimum
    inputs: Inputs
    #: None after unpickling.
    method: Method | None = field(metadata=_STATIC)
    arrays: tuple[ArraySpec, ...] = field(metadata=_STATIC)
    parameters: Parameterization = field(metadata=_STATIC)
    row_count: float = field(metadata=_STATIC)
    #: What replaces `optimum.inverse_cholesky_factor` in a robust fit.
    sandwich_factor: Array = None
    sandwich_kind: str | None = field(default=None, metadata=_STATIC)
    clusters: Clusters | None = field(default=None, metadata=_STATIC)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch; () for one fit."""
        return np.shape(self.optimum.status)

    @property
    def names(self) -> list[str]:
        """A name for each number in `params`, in the order of `cov`."""
        return self.parameters.names

    @property
    def params(self) -> PyTree:
        """The estimates, in the structure of `init`."""
        return self.parameters.unflatten(self.optimum.values)

    @property
    def coef(self) -> Array:
        """The numbers in `params` as one vector, in the order of `names`."""
        return as_result(self.optimum.values)

    @property
    def coordinate_factor(self) -> Array:
        """R with R R' the covariance of the unconstrained coordinates."""
        is_robust = self.sandwich_kind is not None
        return self.sandwich_factor if is_robust else self.optimum.inverse_cholesky_factor

    @property
    def cov_root(self) -> Array:
        """R with `cov` = R R'."""
        return as_result(self.coordinate_factor * self.optimum.derivatives[..., None])

    @property
    def cov(self) -> Array:
        """The covariance of all the numbers in `params`."""
        return as_result(self.cov_root @ self.cov_root.swapaxes(-1, -2))

    @property
    def _coordinate_se(self) -> Array:
        factor = self.coordinate_factor
        return get_namespace(factor).linalg.norm(factor, axis=-1)

    @property
    def _flat_se(self) -> Array:
        return self._coordinate_se * abs(self.optimum.derivatives)

    @property
    def se(self) -> PyTree:
        """The standard errors, in the structure of `init`; NaN unless converged."""
        return self.parameters.unflatten(self._flat_se)

    @property
    def status(self) -> Array:
        """A `Status`, or an integer array of them."""
        return as_status(self.optimum.status)

    @property
    def converged(self) -> Array:
        """Whether the estimate is a finite maximum that the data determine."""
        return as_result(self.optimum.status == Status.CONVERGED.value)

    @property
    def iterations(self) -> Array:
        """The number of steps taken."""
        return as_result(self.optimum.iterations)

    @property
    def loglik(self) -> Array:
        """The maximum of `log_lik`, summed over its values."""
        return as_result(self.optimum.loglik)

    @property
    def n_params(self) -> Array:
        """How many numbers `params` holds."""
        return as_result(np.full(self.batch_shape, len(self.names)))

    @property
    def nobs(self) -> Array:
        """The number of values that `log_lik` returns, or of rows in `data`; else NaN."""
        return as_result(np.full(self.batch_shape, self.row_count))

    @property
    def cluster_count(self) -> int | None:
        """The number of clusters of a clustered covariance; else None."""
        return None if self.clusters is None else int(self.clusters.codes.max()) + 1

    @property
    def covariance_name(self) -> str:
        """The sandwich that errors, tests and intervals use; empty for the observed information."""
        if self.sandwich_kind is None:
            return ""
        return describe_sandwich(self.sandwich_kind, self.uses_t, self.cluster_count)

    @property
    def uses_t(self) -> bool:
        """Whether Wald tests refer to t and F, as they do with clusters."""
        return self.clusters is not None

    @property
    def reference_df(self) -> Array:
        """The degrees of freedom of `statistics`; infinite for z values."""
        return np.float64((self.cluster_count or np.inf) - 1)

    @property
    def _flat_statistics(self) -> Array:
        with np.errstate(all="ignore"):
            ratios = self.coef / self._flat_se
        return get_namespace(ratios).where(self.parameters.is_zero_interior, ratios, np.nan)

    @property
    def _flat_pvalues(self) -> Array:
        return tails.two_sided_tail(self._flat_statistics, self.reference_df)

    @property
    def statistics(self) -> PyTree:
        """`params / se`, in the structure of `init`; NaN where `pvalues` are."""
        return self.parameters.unflatten(self._flat_statistics)

    @property
    def pvalues(self) -> PyTree:
        """Two-sided Wald p-values, in the structure of `init`.

        They test for 0, so they are NaN unless 0 is strictly inside a parameter's range.
        """
        return self.parameters.unflatten(self._flat_pvalues)

    def get_hashed_arrays(self) -> list[HashedArray]:
        return list(map(HashedArray, self.arrays, self.optimum.hashes))

    def __getitem__(self, key: Any) -> Self:
        """One member of a batch, or several."""
        if not self.batch_shape:
            raise TypeError("This is a single fit, not a batch, so it has no members.")
        # A copy of a borrowed array has no checksums.
        require_unchanged(self.inputs)
        return index_members(self, self.batch_shape, key)


def require_method(fit: FittedLikelihood) -> Method:
    """`fit.method`, or a `ValueError` if pickling has removed it."""
    if fit.method is None:
        raise ValueError(
            "A pickled result of jd.mle has no `log_lik`, which this operation evaluates. Call "
            "jd.mle again, with `init=fit.params` for a quick start."
        )
    return fit.method


def require_row_values(fit: FittedLikelihood, operation: str) -> int:
    """The number of rows, or a `ValueError` if `log_lik` returns a total."""
    shape = require_method(fit).program.shape
    if math.prod(shape) < 2:
        raise ValueError(f"{operation} needs a `log_lik` that returns one value per row.")
    return shape[0]


def make_likelihood_members(fit: FittedLikelihood, batched_args: PyTree) -> Members:
    """A batch of `batched_args`, whose kernel differentiates `fit`'s log-likelihood."""
    require_unchanged(fit.inputs)
    workspace_size = 4 * int(np.nan_to_num(fit.row_count, nan=1)) * (len(fit.names) + 1)
    return make_members(batched_args, len(fit.batch_shape), workspace_size)


def map_likelihood(
    fit: FittedLikelihood,
    kernel: Callable[[Rows, Any, Any], PyTree],
    extra: PyTree = None,
    shared: PyTree = None,
    where: Array | None = None,
) -> PyTree:
    """`map_members` of `kernel(rows, (inputs, optimum, extra), (method, shared))`."""
    method, batched_args = require_method(fit), (fit.inputs, fit.optimum, extra)
    if is_traced(batched_args):
        method = replace(method, program=workarounds.guard_program(method.program))
    members = make_likelihood_members(fit, batched_args)
    return map_members(kernel, members, (method, shared), where=where)


def _row_loglik_kernel(_: Rows, batched_args: PyTree, shared_args: PyTree) -> Array:
    return compute_row_logliks(batched_args[0], shared_args[0], batched_args[1].point)


def collect_row_logliks(fit: FittedLikelihood) -> Array:
    """Each row's log-likelihood at the estimate, (..., n)."""
    return map_likelihood(fit, _row_loglik_kernel)


def _compute_whitened_scores(inputs: Inputs, optimum: Optimum, method: Method) -> Array:
    jacobian = jax.jacfwd(compute_row_logliks, 2)(inputs, method, optimum.point)
    return jacobian @ optimum.inverse_cholesky_factor


def _score_kernel(_: Rows, batched_args: PyTree, shared_args: PyTree) -> Array:
    return _compute_whitened_scores(batched_args[0], batched_args[1], shared_args[0])


def collect_row_scores(fit: FittedLikelihood) -> Array:
    """Each row's score in coordinates of unit information, (..., n, p)."""
    return map_likelihood(fit, _score_kernel)


def _meat_kernel(_: Rows, batched_args: PyTree, shared_args: PyTree) -> Array:
    (inputs, optimum, _extra), (method, codes) = batched_args, shared_args
    scores = _compute_whitened_scores(inputs, optimum, method)
    if inputs.frequency is not None:
        # m copies of a score s add m s s' to the meat, as one score of sqrt(m) s does.
        counts = inputs.frequency[:, None]
        scores = jnp.where(counts > 0, jnp.sqrt(counts) * scores, 0.0)
    if codes is not None:
        scores = jax.ops.segment_sum(scores, codes, len(codes))
    return scores.T @ scores


def attach_sandwich(fit: Result, kind: str, clusters: Clusters | None) -> Result:
    """`fit` with the sandwich `"HC0"` or `"HC1"`, by the conventions of `Fit.robust`."""
    meat = map_likelihood(fit, _meat_kernel, shared=clusters and clusters.codes)
    fit = replace(fit, sandwich_kind=kind, clusters=clusters)
    count, df = fit.cluster_count, fit.row_count - len(fit.names)
    meat = meat * compute_meat_scale(kind, fit.row_count, df, count)
    factor = fit.optimum.inverse_cholesky_factor @ compute_square_root(meat)
    return replace(fit, sandwich_factor=factor)
