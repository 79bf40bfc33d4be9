"""Reverse-mode derivatives for elementwise functions that contain `while` loops."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, PyTree
from jaxdev.configuration import custom_jvp


def use_forward_derivatives(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function`, whose partial derivatives of every order are taken in forward mode."""
    wrapped = custom_jvp(function)

    def compute_partials(indices: list[int], *args: Array) -> tuple[PyTree, list[PyTree]]:
        def evaluate(*perturbed: Array) -> PyTree:
            return function(
                *(dict(enumerate(args)) | dict(zip(indices, perturbed, strict=True))).values()
            )

        def differentiate(direction: Array) -> tuple[PyTree, PyTree]:
            tangents = [jnp.full_like(args[k], direction[i]) for i, k in enumerate(indices)]
            return jax.jvp(evaluate, [args[k] for k in indices], tangents)

        if len(indices) == 1:
            value, partial = differentiate([1.0])
            return value, [partial]
        # All directions share one copy of each loop.
        value, partials = jax.vmap(differentiate, out_axes=(None, 0))(np.eye(len(indices)))
        return value, [jax.tree.map(lambda a, i=i: a[i], partials) for i in range(len(indices))]

    def compute_jvp(args: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[PyTree, PyTree]:
        zero = jax.custom_derivatives.SymbolicZero
        indices = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, zero)]
        evaluate = use_forward_derivatives(functools.partial(compute_partials, indices))
        value, partials = evaluate(*args)
        return value, jax.tree.map(
            lambda *leaves: sum(a * tangents[k] for k, a in zip(indices, leaves, strict=True)),
            *partials,
        )

    wrapped.defjvp(compute_jvp, symbolic_zeros=True)
    return wrapped
