"""How a fit ended, the warning that reports it, and the marks that record it in a trace."""

import enum
import inspect
import itertools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxdev.arrays import Array, PyTree, as_result, is_traced
from jaxdev.errors import FitWarning, abbreviate_list
from jaxdev.execution.jaxprs import Operation

_MARK_NAME = "jaxdev validity"


class Status(enum.IntEnum):
    """How a fit ended. A batch holds these as an integer array."""

    #: The estimate is a maximum.
    CONVERGED = 0
    #: The search ended without a maximum. Standard errors and tests are NaN.
    NOT_CONVERGED = 1
    #: The likelihood has no finite maximum. Fitted means and deviance are the limiting ones.
    SEPARATED = 2
    #: The member's data are impossible or empty, and its results are NaN.
    INVALID_DATA = 3
    #: A psychometric fit found its maximum, but AIC prefers a constant, so it has no threshold.
    FLAT = 4


_SINGLE_FIT_MESSAGES = {
    Status.NOT_CONVERGED: (
        "The fit did not converge. Try a larger `max_iter`, a `start` or another link."
    ),
    Status.SEPARATED: (
        "The data are separated: the likelihood has no finite maximum. Coefficients without a "
        "standard error mean nothing. Fitted means and deviance are the limiting ones."
    ),
    Status.INVALID_DATA: "The data are impossible or empty, so every result is NaN.",
    Status.FLAT: "The data are flat: AIC prefers a constant to this curve, so it has no threshold.",
}
_ALIASED_MESSAGE = "Columns that depend on earlier ones are aliased, and get NaN: {}."
_BATCH_LABELS = {
    Status.NOT_CONVERGED: "did not converge",
    Status.SEPARATED: "separated",
    Status.INVALID_DATA: "with invalid data",
    Status.FLAT: "flat",
}


def as_status(codes: Array) -> Array:
    """One code as a `Status`, and an array of them as it is."""
    status = as_result(codes)
    return Status(int(status)) if isinstance(status, np.integer) else status


def has_finite_maximum(status: Array) -> Array:
    """Whether the estimate is the maximum."""
    return (status == Status.CONVERGED.value) | (status == Status.FLAT.value)


def has_maximum(status: Array) -> Array:
    """Whether the log-likelihood is the maximum, or its limit under separation."""
    return has_finite_maximum(status) | (status == Status.SEPARATED.value)


def describe_problems(status: Array, is_aliased: Array, names: Sequence[str]) -> str:
    """What went wrong in one fit or in a batch; empty if nothing did."""
    is_aliased = is_aliased & (status != Status.INVALID_DATA)[..., None]
    if np.ndim(status) == 0:
        problems = [_SINGLE_FIT_MESSAGES[Status(int(status))]] if status != Status.CONVERGED else []
        if is_aliased.any():
            listed = abbreviate_list(list(itertools.compress(names, is_aliased)))
            problems.append(_ALIASED_MESSAGE.format(listed))
        return " ".join(problems)
    counts = {text: int(np.count_nonzero(status == code)) for code, text in _BATCH_LABELS.items()}
    counts["with aliased columns"] = int(is_aliased.any(-1).sum()) if is_aliased.any() else 0
    listed = ", ".join(f"{count:,} {text}" for text, count in counts.items() if count)
    return listed and f"Of {status.size:,} fits: {listed}. See `status` and `rank`."


def emit_fit_warning(message: str) -> None:
    """Issue a `FitWarning` at the user's own line, unless `message` is empty."""
    if not message:
        return
    package = str(Path(__file__).parent.parent)
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package + os.sep):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)


def mark_validity(values: Array, is_valid: Array, *, has_derivative: bool = True) -> Array:
    """`values`, marked invalid where `is_valid`, which has their leading axes, is false.

    A mark changes no value. `jd.study` reads it to fail the results that depend on an invalid one.
    Unless invalid values have a derivative, no tangent or cotangent passes them, not even a NaN.
    """
    if not is_traced(is_valid) and (has_derivative or not is_traced(values)):
        return values
    condition = jnp.expand_dims(is_valid, range(jnp.ndim(is_valid), jnp.ndim(values)))
    invalid_values = values if has_derivative else jax.lax.stop_gradient(values)
    return jnp.where(checkpoint_name(condition, _MARK_NAME), values, invalid_values)


def mark_estimate(estimate: PyTree) -> PyTree:
    """`estimate`, with its floating-point leaves marked according to `estimate.status`.

    Parameters, which have more axes than the status, need a finite maximum. The likelihood and
    other per-member statistics have a limit under separation, and so do the coefficients that do
    not diverge.
    """
    return _mark_traced_estimate(estimate) if is_traced(estimate) else estimate


@jax.jit
def _mark_traced_estimate(estimate: PyTree) -> PyTree:
    """Under `jit` it is traced once for each shape, not for each fit in each cell of a study."""
    status = estimate.status
    is_finite, is_maximum = has_finite_maximum(status), has_maximum(status)

    def mark_leaf(leaf: Array) -> Array:
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            return leaf
        return mark_validity(leaf, is_finite if jnp.ndim(leaf) > status.ndim else is_maximum)

    marked = jax.tree.map(mark_leaf, estimate)
    if not hasattr(estimate, "is_diverging"):
        return marked
    has_limit = is_maximum[..., None] & ~estimate.is_diverging
    # Any further rows of the factor belong to the auxiliary parameters.
    auxiliary_count = estimate.inverse_cholesky_factor.shape[-2] - has_limit.shape[-1]
    auxiliary_rows = jnp.repeat(is_finite[..., None], auxiliary_count, -1)
    is_row_valid = jnp.concatenate([has_limit, auxiliary_rows], -1)
    coef = mark_validity(estimate.coef, has_limit, has_derivative=False)
    factor = mark_validity(estimate.inverse_cholesky_factor, is_row_valid)
    return marked._replace(coef=coef, inverse_cholesky_factor=factor)


def is_validity_mark(operation: Operation) -> bool:
    """Whether the output of `operation` is the condition of a mark."""
    return operation.name == "name" and operation.params["name"] == _MARK_NAME
