"""Models whose auxiliary parameters are thresholds, which absorb any constant in the predictor.

The search runs on centred columns, as it does with an intercept. The thresholds then differ from
the user's by the predictor at the columns' means.
"""

import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.design.basis import Basis
from jaxdev.engine.problem import Estimate, FitProblem
from jaxdev.engine.status import Status
from jaxdev.likelihood.family import Family

#: Stands for an infinite threshold. Even the cauchit's tail beyond it is rounding error.
INFINITE_THRESHOLD = 1e16


def is_infinite(thresholds: Array) -> Array:
    """Whether each of `thresholds` is `INFINITE_THRESHOLD` or its negative, after any shift."""
    return abs(thresholds) > INFINITE_THRESHOLD / 2


def prepare_thresholds(problem: FitProblem) -> tuple[FitProblem, Array]:
    """Whether all thresholds are free, and `problem`, in that case without starts for them.

    Starts from the class frequencies suit the centred columns, and are never out of order.
    """
    is_free = problem.free[len(problem.free_coef) :].all()
    coordinates = jnp.where(is_free, jnp.nan, problem.aux_coordinates)
    return problem._replace(aux_coordinates=coordinates), is_free


def restore_thresholds(estimate: Estimate, basis: Basis, family: Family) -> Estimate:
    """`estimate` for the user's columns. An infinite threshold makes it separated."""
    size, shift = len(basis.shift), jnp.where(basis.is_kept, basis.shift, 0.0)
    center = (shift * jnp.where(basis.is_kept, estimate.coef, 0.0)).sum()
    coordinates, factor = estimate.aux_coordinates + center, estimate.inverse_cholesky_factor
    factor = factor.at[size:].add((shift[:, None] * factor[:size]).sum(0))
    values = family.decode_aux(coordinates)
    aux = {name: values[name] for name in estimate.aux}
    has_limit = is_infinite(jnp.hstack(list(aux.values()))).any()
    is_separated = has_limit & (estimate.status == Status.CONVERGED.value)
    status = jnp.where(is_separated, Status.SEPARATED.value, estimate.status)
    return estimate._replace(
        aux_coordinates=coordinates, aux=aux, inverse_cholesky_factor=factor, status=status
    )
