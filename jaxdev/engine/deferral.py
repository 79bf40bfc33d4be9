"""Let the trace of a study record a fit without tracing it; see `execution/deferred.py`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdev.engine.padding import fit_padded, get_paddable_width
from jaxdev.engine.problem import Estimate, FitOptions
from jaxdev.execution import Members
from jaxdev.execution.deferred import DeferrableSolver


def get_estimate_types(members: Members, _: FitOptions) -> Estimate:
    """The shape and dtype of each array in the estimates of `members`."""
    problem = members.batched_args
    family, parameter_count = problem.family, problem.free.shape[-1]
    aux_count = problem.aux_coordinates.shape[-1]
    size = parameter_count - aux_count
    has_aux_information = family.uses_observed_information or family.uses_joint_information
    factor_size = parameter_count if has_aux_information else size

    def make_type(*shape: int, dtype: Any = np.float64) -> Any:
        return jax.ShapeDtypeStruct((*members.shape, *shape), dtype)

    aux = {name: make_type(*bounds.shape) for name, bounds in family.auxiliary_parameters.items()}
    aux |= {family.dispersion_name: make_type()} if family.dispersion_name else {}
    return Estimate(*[make_type()] * len(Estimate._fields))._replace(
        coef=make_type(size),
        inverse_cholesky_factor=make_type(factor_size, factor_size),
        aux_coordinates=make_type(aux_count),
        aux=aux,
        missing_count=make_type(dtype=np.int32),
        rank=make_type(dtype=np.int32),
        status=make_type(dtype=np.int32),
        iterations=make_type(dtype=np.int32),
        is_diverging=make_type(size, dtype=bool),
        is_on_boundary=make_type(dtype=bool),
    )


def make_deferrable(fit: Callable[[Members, FitOptions], Estimate]) -> Callable[..., Estimate]:
    """`fit`, for use within a trace."""
    return DeferrableSolver(fit, get_estimate_types, get_paddable_width, fit_padded).call
