"""Row-wise derivatives, implicit derivatives, and derivatives that are marked undefined."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdev.arrays import Array, PyTree, is_traced
from jaxdev.configuration import custom_jvp

# One trace serves more arguments than this. XLA keeps its products with tangents of 0.
_MAX_PAIRWISE_ARGUMENTS = 3


def attach_derivative(
    function: Callable[..., Array], compute_tangent: Callable[[Array, Any, Any], Array]
) -> Callable[..., Array]:
    """`function`, whose tangent is `compute_tangent(result, arguments, their tangents)`."""
    wrapped = custom_jvp(functools.partial(function))

    @wrapped.defjvp
    def differentiate(arguments: PyTree, tangents: PyTree) -> tuple[Array, Array]:
        result = wrapped(*arguments)
        return result, compute_tangent(result, arguments, tangents)

    return wrapped


def mark_unknown_derivative(value: Array, source: PyTree) -> Array:
    """`value`, whose derivative in `source` is unknown: NaN, where JAX would give a silent 0."""
    if not is_traced(source):
        return value

    def propagate_nan(result: Array, _: Any, tangents: PyTree) -> Array:
        sums = [t.sum() for t in jax.tree.leaves(tangents) if t.dtype != jax.dtypes.float0]
        return jnp.full_like(result, jnp.nan) * sum(sums)

    return attach_derivative(lambda value, _: value, propagate_nan)(value, source)


@custom_jvp
def _zero_with_nan_derivative(array: Array) -> Array:
    # Under `vmap` the result must have the batch axes of its tangent.
    return jnp.where(False, array, 0.0)


@_zero_with_nan_derivative.defjvp
def _replace_nonzero_tangents(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    def solve(_: Any, tangent: Array) -> Array:
        return jnp.where(tangent == 0, tangent, jnp.nan)

    # A product with NaN would make NaN of a zero tangent too. `solve` is also the transpose.
    tangent = jax.lax.custom_linear_solve(lambda x: x, tangents[0], solve, solve)
    return _zero_with_nan_derivative(*primals), tangent


def mark_undefined_derivative(value: Array, source: PyTree, is_undefined: Array) -> Array:
    """`value`, whose derivative in `source` is NaN if the scalar `is_undefined` is true.

    A zero tangent or cotangent stays 0, so other members of a batch keep their derivatives.
    """
    leaves = [a for a in jax.tree.leaves(source) if jnp.issubdtype(a.dtype, jnp.floating)]
    zero = sum((_zero_with_nan_derivative(leaf).sum() for leaf in leaves), 0.0)
    return value + _zero_with_nan_derivative(jnp.where(is_undefined, zero, jnp.zeros_like(value)))


def compute_derivatives(function: Callable[[Array], Array], x: Array) -> tuple[Array, Array, Array]:
    """The value and first two derivatives of an elementwise function."""
    ones = jnp.ones_like(x)
    (value, first), (_, second) = jax.jvp(
        lambda at: jax.jvp(function, (at,), (ones,)), (x,), (ones,)
    )
    return value, first, second


def _differentiate_pairwise(
    loss: Callable[..., Array], *args: Array
) -> tuple[Array, list[Array], list[list[Array]]]:
    """One trace for each pair of arguments, in which the others have no tangent at all."""

    def differentiate(function: Callable[..., PyTree], k: int, *at: Array) -> PyTree:
        ones = jnp.ones_like(at[k])
        return jax.jvp(lambda x: function(*at[:k], x, *at[k + 1 :]), (at[k],), (ones,))

    scores, curvatures = list(args), [list(args) for _ in args]
    for i in range(len(args)):
        for j in range(i + 1):
            compute_score = functools.partial(differentiate, loss, i)
            (value, scores[i]), (_, curvature) = differentiate(compute_score, j, *args)
            curvatures[i][j] = curvatures[j][i] = curvature
    return value, scores, curvatures


def compute_row_derivatives(
    loss: Callable[..., Array], *args: Array
) -> tuple[Array, list[Array], list[list[Array]]]:
    """An elementwise `loss` with its first and second derivatives."""
    if len(args) <= _MAX_PAIRWISE_ARGUMENTS:
        return _differentiate_pairwise(loss, *args)
    units = [[jnp.full_like(a, j == k) for j, a in enumerate(args)] for k in range(len(args))]

    def compute_scores(*at: Array) -> tuple[list[Array], Array]:
        value, jacobian_product = jax.linearize(loss, *at)
        return [jacobian_product(*unit) for unit in units], value

    scores, jacobian_product, value = jax.linearize(compute_scores, *args, has_aux=True)
    return value, scores, [jacobian_product(*unit) for unit in units]


def stop_gradient_unless(condition: Array, tree: PyTree) -> PyTree:
    """`tree`, with no derivative, not even a NaN, passing where `condition` fails."""
    return jax.tree.map(lambda a: jnp.where(condition, a, jax.lax.stop_gradient(a)), tree)


def attach_implicit_derivative(
    solution: Array, residual: Array, solve: Callable[[Array], Array]
) -> Array:
    """`solution`, with the derivative that the implicit function theorem gives it.

    `residual` is the value of the equations at the constant `solution`, as a function of the data.
    `solve` applies the inverse of their Jacobian. The step has the value 0.
    """
    return solution - solve(residual - jax.lax.stop_gradient(residual))


def compute_sparse_jvp(
    function: Callable[[PyTree], PyTree], primal: PyTree, tangent: PyTree
) -> tuple[PyTree, PyTree]:
    """`jax.jvp` in the leaves whose tangent is not a `SymbolicZero`.

    A materialised zero would give NaN where a partial derivative is infinite.
    """
    leaves, structure = jax.tree.flatten(primal)
    tangents = {
        index: leaf
        for index, leaf in enumerate(jax.tree.leaves(tangent))
        if not isinstance(leaf, jax.custom_derivatives.SymbolicZero)
    }

    def evaluate(perturbed: dict[int, Array]) -> PyTree:
        merged = dict(enumerate(leaves)) | perturbed
        return function(jax.tree.unflatten(structure, merged.values()))

    return jax.jvp(evaluate, ({index: leaves[index] for index in tangents},), (tangents,))


def attach_implicit_rule(
    solve: Callable[[PyTree, PyTree], PyTree],
    make_local_solve: Callable[[PyTree, PyTree, PyTree], Callable[[PyTree], PyTree]],
) -> Callable[[PyTree, PyTree], PyTree]:
    """`solve(data, options)`, whose iterations are never differentiated.

    Its derivative in `data` is that of the function `make_local_solve(data, options, solution)`.
    """
    wrapped = custom_jvp(functools.partial(solve))

    def differentiate(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        solution = wrapped(*primals)
        local_solve = make_local_solve(primals[0], primals[1], solution)
        return solution, compute_sparse_jvp(local_solve, primals[0], tangents[0])[1]

    wrapped.defjvp(differentiate, symbolic_zeros=True)
    return wrapped
