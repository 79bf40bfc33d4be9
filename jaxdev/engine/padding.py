"""Add columns of zeros to a fit, so that fits of different widths share their compiled code."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxdev.arrays import Array, get_namespace
from jaxdev.engine.problem import Estimate, FitOptions
from jaxdev.execution import Members


def get_paddable_width(members: Members, options: FitOptions) -> int | None:
    """The number of columns; None if the search chooses its starts or its steps by that number."""
    family, config = members.batched_args.family, options.config
    uses_size = family.is_multimodal or not family.is_smooth or config.optimizer
    return None if uses_size or config.blocks else members.columns.X.shape[-1]


def fit_padded(
    fit: Callable[[Members, FitOptions], Estimate],
    padding: int,
    members: Members,
    options: FitOptions,
) -> Estimate:
    """`fit(members, options)`, computed with `padding` more coefficients that are held at 0."""
    problem, data = members.batched_args, members.columns
    size = problem.free_coef.shape[-1]

    def insert_zeros(array: Array, index: int) -> Array:
        zeros = np.zeros((*array.shape[:-1], padding), array.dtype)
        return get_namespace(array).concatenate([array[..., :index], zeros, array[..., index:]], -1)

    coef = None if problem.coef is None else insert_zeros(problem.coef, size)
    problem = problem._replace(free=insert_zeros(problem.free, size), coef=coef)
    data = data._replace(X=insert_zeros(data.X, data.X.shape[-1]))
    estimate = fit(replace(members, columns=data, batched_args=problem), options)
    return select_coefficients(estimate, np.arange(size))


def select_coefficients(estimate: Estimate, indices: Array) -> Estimate:
    """`estimate` without the other coefficients, which were held at 0."""
    factor = estimate.inverse_cholesky_factor
    parameters = np.r_[indices, estimate.coef.shape[-1] : factor.shape[-1]]
    return estimate._replace(
        coef=estimate.coef[..., indices],
        inverse_cholesky_factor=factor[..., parameters[:, None], parameters],
        is_diverging=estimate.is_diverging[..., indices],
    )
