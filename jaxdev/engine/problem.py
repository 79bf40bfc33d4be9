"""The inputs and the result of one member's fit."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxdev.arrays import Array, fetch_fields_on_access, get_namespace
from jaxdev.design.basis import Basis
from jaxdev.design.block import BlockSpec
from jaxdev.design.dense import DenseDesign
from jaxdev.engine.status import Status
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import DataSummary
from jaxdev.solvers import newton


@jax.tree_util.register_static
@dataclass(frozen=True)
class KernelConfig:
    """The static choices that determine the compiled code."""

    intercept: bool
    #: The columns of each linear predictor, if there are several.
    blocks: tuple[BlockSpec, ...] = ()
    is_fallback: bool = False
    #: Whether the members share one design, whose basis is `FitProblem.basis`.
    is_shared: bool = False
    design_type: type[DenseDesign] = DenseDesign
    #: Whether the search starts with steps on a float32 copy of the design.
    has_float32_phase: bool = False
    #: An optax optimizer to use instead of Newton's method.
    optimizer: Any = None


class FitProblem(NamedTuple):
    """One member's inputs beside its rows."""

    family: Family
    #: Which coefficients, then auxiliary parameters, are estimated. The rest keep their starts.
    free: Array
    #: Starting coefficients. Without them the start is automatic, and those not free are 0.
    coef: Array | None
    #: Starting coordinates of the auxiliary parameters; NaN for the automatic start.
    aux_coordinates: Array
    basis: Basis | None = None
    #: Whether the member is fitted at all.
    is_active: Array | None = None

    @property
    def free_coef(self) -> Array:
        """`free`, without the auxiliary parameters."""
        return self.free[..., : self.free.shape[-1] - self.aux_coordinates.shape[-1]]


class FitOptions(NamedTuple):
    """What all members share."""

    config: KernelConfig
    tol: Array
    max_iter: Array


class FitContext(NamedTuple):
    """What stays constant during one member's search."""

    family: Family
    basis: Basis
    summary: DataSummary


class FitSums(NamedTuple):
    """Sums over the rows at the estimate."""

    deviance: Array
    pearson: Array
    information: Array
    #: NaN while it depends on a dispersion that is not yet known.
    saturated_loglik: Array
    #: The number of rows whose predictors lie on the boundary of the domain.
    boundary_row_count: Array = 0.0


class SolverResult(NamedTuple):
    """The end of a search, with the coordinates and the data summary that it used."""

    state: newton.State
    basis: Basis
    summary: DataSummary
    #: The parameters that were searched over.
    is_searched: Array
    held_coef: Array | None
    #: The coefficients that were to be estimated, aliased ones included.
    free_coef: Array
    is_flat: Array = False
    #: The sums at `state.point`, if the last pass computed them.
    sums: FitSums | None = None
    #: The maximum-likelihood dispersion, if only its derivative is needed.
    known_dispersion: Array = None
    #: That of `newton.Settings`, in a family that `has_general_limits`.
    predictor_scale: Array = None


@fetch_fields_on_access
class Estimate(NamedTuple):
    """One member's results. Everything else in a `Fit` follows from these.

    Those of a large batch stay on the GPU that computed them, each until its attribute is read.
    """

    #: NaN where aliased.
    coef: Array
    #: R with R R' the inverse information of `coef` and `aux_coordinates`, at unit dispersion.
    inverse_cholesky_factor: Array
    #: The unconstrained coordinates of the auxiliary parameters.
    aux_coordinates: Array
    #: The values of all estimated parameters beside the coefficients, by name.
    aux: dict[str, Array]
    #: The maximum-likelihood dispersion, or 1.
    ml_dispersion: Array
    deviance: Array
    pearson: Array
    saturated_loglik: Array
    nobs: Array
    missing_count: Array
    rank: Array
    status: Array
    iterations: Array
    #: The sum of the weights, with trials and frequencies.
    total_weight: Array
    #: Under separation, the coefficients that have no finite estimate or no standard error.
    is_diverging: Array
    #: Whether some row's predictor lies on the boundary of the domain.
    is_on_boundary: Array


def count_estimate_elements(parameter_count: int) -> int:
    """About how many numbers one member's `Estimate` holds."""
    return parameter_count * (parameter_count + 2) + 16


def invalidate_members(estimate: Estimate, is_invalid: Array) -> Estimate:
    """`estimate` with NaN results and the status `INVALID_DATA` where `is_invalid`."""
    xp = get_namespace(estimate, is_invalid)
    is_invalid = xp.asarray(is_invalid)

    def fill_nan(values: Array) -> Array:
        mask = is_invalid.reshape(is_invalid.shape + (1,) * (xp.ndim(values) - is_invalid.ndim))
        return xp.where(mask, xp.nan, values).astype(float)

    return jax.tree.map(fill_nan, estimate)._replace(
        nobs=estimate.nobs,
        missing_count=estimate.missing_count,
        rank=xp.where(is_invalid, 0, estimate.rank),
        status=xp.where(is_invalid, Status.INVALID_DATA.value, estimate.status),
        iterations=estimate.iterations,
        is_diverging=estimate.is_diverging & ~is_invalid[..., None],
        is_on_boundary=estimate.is_on_boundary & ~is_invalid,
    )
