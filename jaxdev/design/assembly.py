"""The chain rule from derivatives in each row's predictors to derivatives in the parameters."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.design.block import RepeatedDesign
from jaxdev.design.dense import Design


def assemble_derivatives(
    designs: Sequence[Design],
    scores: list[Array],
    curvatures: list[list[Array]],
    use_modified_hessian: Array = False,
    *,
    weigh: Callable[[Array], Array] = lambda values: values,
    use_float32: bool = False,
) -> tuple[Array, Array]:
    """The gradient and Hessian, from each row's derivatives, to which `weigh` is applied.

    There is one score for each of the `designs`, then one for each auxiliary parameter. Only
    `curvatures[j][i]` with j >= i is read. The modified Hessian is block-diagonal, and positive in
    the auxiliary parameters.
    """
    auxiliary = range(len(designs), len(scores))
    gradients, borders, blocks = [], [], {}
    for i, design in enumerate(designs):
        vectors = [scores[i], *(curvatures[k][i] for k in auxiliary)]
        blocks[i, i], sums = design.compute_moments(
            weigh(curvatures[i][i]), *map(weigh, vectors), use_float32=use_float32
        )
        gradients.append(sums[0])
        borders.append(sums[1:])
        for j in range(i + 1, len(designs)):
            cross = design.compute_cross(designs[j], weigh(curvatures[j][i]))
            blocks[i, j] = jnp.where(use_modified_hessian, 0.0, cross)
            blocks[j, i] = blocks[i, j].T
    hessian = [[blocks[i, j] for j in range(len(designs))] for i in range(len(designs))]
    if auxiliary:
        gradients.append(jnp.stack([weigh(scores[k]).sum() for k in auxiliary]))
        terms = [[curvatures[max(i, j)][min(i, j)] for j in auxiliary] for i in auxiliary]
        corner = jnp.array([[weigh(term).sum() for term in line] for line in terms])
        corner = jnp.where(use_modified_hessian, jnp.diag(abs(jnp.diagonal(corner))), corner)
        borders = [jnp.where(use_modified_hessian, 0.0, border) for border in borders]
        hessian = [[*line, border.T] for line, border in zip(hessian, borders, strict=True)]
        hessian.append([*borders, corner])
    if len(hessian) == 1:
        return gradients[0], hessian[0][0]
    return jnp.concatenate(gradients), jnp.block(hessian)


def assemble_rank_one(
    design: Design, scores: Array, diagonal: Array, factors: Array, weights: Array
) -> tuple[Array, Array]:
    """The gradient and Hessian for predictors of equal size, in a program of linear size.

    The arrays have the predictors on their first axis. A row's curvature in predictor k is
    `diagonal[k]`, and that between k and another predictor j is `-factors[k] * factors[j]`.
    """
    count = len(scores)
    gradient = design.rmatvec(weights * (scores if count > 1 else scores[0]))
    if isinstance(design, RepeatedDesign):
        lines = ((diagonal[k : k + 1], -factors[k] * factors[k + 1 :]) for k in range(count))
        curvatures = jnp.concatenate([part for line in lines for part in line])
        return gradient, design.compute_pair_grams(weights * curvatures)
    columns = jnp.stack([block.to_matrix().T for block in design.blocks])
    _, size, row_count = columns.shape
    scaled = (columns * factors[:, None]).reshape(count * size, row_count)
    cross = jnp.inner(scaled * weights, scaled)
    grams = jnp.einsum("kpn,kqn->kpq", columns * (weights * diagonal)[:, None], columns)
    is_diagonal = jnp.eye(count, dtype=bool)[:, None, :, None]
    hessian = jnp.where(is_diagonal, grams[:, :, None], -cross.reshape(count, size, count, size))
    return gradient, hessian.reshape(cross.shape)
