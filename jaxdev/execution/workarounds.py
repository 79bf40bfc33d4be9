"""Rewrite the operations of a user's function that XLA runs slowly or miscompiles on a CPU."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdev.arrays import Array
from jaxdev.execution.closures import Program
from jaxdev.execution.jaxprs import Operation, evaluate_jaxpr, rewrite_jaxpr
from jaxdev.numerics.compatibility import IS_OLD_JAX, MISCOMPILED_PRIMITIVES, generate_threefry_bits
from jaxdev.numerics.special import evaluate_polynomial, log
from jaxdev.numerics.streams import to_jax_keys

# With z = (6.25 - log(1 - x^2)) ** -0.5, this polynomial in 8 (z - 0.275) is z erfinv(x) / x. It
# interpolates 80-digit values at Chebyshev's nodes.
_COEFFICIENTS = (
    0.6805531749115024, -0.31066129380256047, -0.09195068172749916,
    0.017422939282702242, 0.06328671015452891, 0.05052767168996851,
    -0.02237540619427077, -0.06644699055648057, -0.01256467673680454,
    0.05823467637592785, 0.033078557567924535, -0.038247138540675914,
    -0.03853698910025048, 0.015228866866333759, 0.032682293566589415,
    0.00449134514908963, -0.020979745995242195, -0.017032711257430003,
    0.008348429056320918, 0.021275434334593526, 0.0019936913142502687,
    -0.01876598326000769, -0.008535213913342025, 0.012755926996002441,
    0.011015086536193732, -0.0066058308007925825, -0.010113576554188734,
    0.0023780915911133286, 0.007241761152419368, -0.0003985011010956633,
    -0.004052623716586393, -0.00012336580575872714, 0.0017164521157578688,
    0.00010404262422648842, -0.0005167989198290995, -2.9687812062031513e-05,
    9.831112980538659e-05, 3.381883153169983e-06, -8.858322423427933e-06,
)  # fmt: skip

_LAPACK_PRIMITIVES = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"),
    *("ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"),
}


def _map_matrices(operation: Operation, batch_shape: tuple[int, ...], *operands: Array) -> Any:
    """A loop over the batch. A batched LAPACK call can deadlock XLA's thread pool."""
    flat = [a.reshape(math.prod(batch_shape), *a.shape[len(batch_shape) :]) for a in operands]
    results = lax.map(lambda inputs: operation.primitive.bind(*inputs, **operation.params), flat)
    return jax.tree.map(lambda a: a.reshape(batch_shape + a.shape[1:]), results)


def _materialize(function: Callable[[Array], Array], x: Array) -> Array:
    """`function(x)` in a branch, so that XLA does not fuse a copy of it into each consumer."""
    first, result_type = x.ravel()[0], jax.eval_shape(function, x)
    tautology = (first < 2) | ~(first < 1)
    return lax.cond(tautology, function, lambda _: jnp.zeros_like(result_type), x)


def _is_supported_threefry(operation: Operation) -> bool:
    return (
        operation.input_types[0].dtype == jax.eval_shape(to_jax_keys, np.uint64(0)).dtype
        and operation.is_partitionable
        and operation.params.keys() == {"bit_width", "shape"}
        and operation.params["bit_width"] >= 32
        and 0 < operation.output_types[0].size < 2**32
    )


def _find_replacement(operation: Operation) -> Callable[..., Any] | None:
    name, types = operation.name, operation.input_types
    if name == "erf_inv" and types[0].dtype == "float64" and types[0].size:
        return lambda x: _materialize(inverse_erf, x.ravel()).reshape(x.shape)
    if name == "random_bits" and IS_OLD_JAX and _is_supported_threefry(operation):
        generate_bits = functools.partial(generate_threefry_bits, **operation.params)
        return lambda keys: _materialize(generate_bits, jax.random.key_data(keys))
    if name in _LAPACK_PRIMITIVES:
        batch_shape = types[0].shape[: -1 if name == "tridiagonal_solve" else -2]
        if math.prod(batch_shape) > 1:
            return functools.partial(_map_matrices, operation, batch_shape)
    return None


def _rewrite_for_cpu(operation: Operation) -> Operation:
    if (function := _find_replacement(operation)) is None:
        return operation.rewrite_bodies(_rewrite_for_cpu)
    return operation.replace_with(jax.jit(function))


def call_rewritten_for_cpu(function: Callable[..., list[Array]], *args: Array) -> list[Array]:
    """`function(*args)` within a trace, which must not be differentiated or batched afterwards."""
    return evaluate_jaxpr(rewrite_jaxpr(jax.make_jaxpr(function)(*args), _rewrite_for_cpu), *args)


def _prevent_fusion(array: Array) -> Array:
    """The identity, in every derivative too. XLA removes `optimization_barrier` before it fuses."""
    if not (jnp.ndim(array) and jnp.issubdtype(array.dtype, jnp.floating)):
        return array
    limits = jnp.finfo(array.dtype)  # type: ignore[no-untyped-call]

    def apply_barrier(value: Array) -> Array:
        return lax.reduce_precision(value, limits.nexp, limits.nmant)

    if jax.default_backend() == "cpu":
        return apply_barrier(array)
    # The device of a caller's `jit` is not known until it is lowered.
    return lax.platform_dependent(array, cpu=apply_barrier, default=lambda value: value)


def _guard_operation(operation: Operation) -> Operation:
    def evaluate_unfused(*inputs: Array) -> list[Array]:
        return list(map(_prevent_fusion, operation.evaluate(list(map(_prevent_fusion, inputs)))))

    if operation.name in MISCOMPILED_PRIMITIVES:
        return operation.replace_with(jax.jit(evaluate_unfused))
    return operation.rewrite_bodies(_guard_operation)


def guard_program(program: Program) -> Program:
    """`program` for a caller's `jit`, with the `MISCOMPILED_PRIMITIVES` left unfused on a CPU.

    jaxdev's compiler options disable the faulty fusions, but a caller's `jit` has XLA's defaults.
    """
    if not MISCOMPILED_PRIMITIVES:
        return program
    jaxpr = rewrite_jaxpr(program.jaxpr, _guard_operation)
    return replace(program, jaxpr=jaxpr, rule_keys=(*program.rule_keys, "unfused"))


def inverse_erf(x: Array) -> Array:
    """erfinv(x), to within a few units in the last place."""
    root = jnp.sqrt(6.25 - log((1 - x) * (1 + x)))
    z = 8 / root - 2.2
    # Four chains of products keep the processor busy, where one would make it wait.
    square = z * z
    a, b, c, d = (evaluate_polynomial(square * square, _COEFFICIENTS[k::4]) for k in range(4))
    # At x = 1 the root is infinite, and the polynomial is outside its range and negative.
    return x * root * abs(a + z * (b + z * (c + z * d)))
