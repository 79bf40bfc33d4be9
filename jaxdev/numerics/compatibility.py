"""Every test of JAX's version, and the code that only an old JAX needs."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, is_accelerator

#: Before JAX 0.12, `log` and the threefry generator are slow on a CPU.
IS_OLD_JAX = jax.__version_info__ < (0, 12)

#: JAX 0.10.2 can miscompute sums of `few_rows @ X.T` if X has over 2**14 rows. Half is a margin.
MAX_SAFE_PRODUCT_ROWS = 2**13 if jax.__version__ == "0.10.2" else math.inf

#: The compiler option that selects XLA's legacy CPU code generator, in the releases that have it.
LEGACY_EMITTER_OPTION = ("xla_cpu_use_fusion_emitters", False)

#: Primitives whose fusions XLA's default options miscompile on a CPU: in JAX 0.10 a matrix product
#: fused into a sum, and in JAX 0.11 also a norm fused into two divisions.
MISCOMPILED_PRIMITIVES = {
    (0, 10): {"dot_general"},
    (0, 11): {"dot_general", "div", "sqrt", "rsqrt", "reduce_sum"},
}.get(jax.__version_info__[:2], set())

#: True while tracing a job that takes longer to compile than to run. It keys JAX's trace caches.
prefer_short_program = jax.make_user_context(False)

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = np.uint32(0x1BD11BDA)
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_ATANH_DEGREE = 9


def generate_threefry_bits(key_data: Array, *, bit_width: int, shape: tuple[int, ...]) -> Array:
    """`jax.random.bits` for fewer than 2**32 elements of 32 or 64 bits, with unrolled rounds.

    On a CPU an old JAX loops over the rounds, which XLA then cannot fuse. The cipher is
    Threefry-2x32 (Salmon, Moraes, Dror and Shaw, 2011), and an element's counter is its index.
    """
    first, second = jnp.split(key_data.reshape(-1, 2), 2, axis=1)
    schedule = (first, second, first ^ second ^ _THREEFRY_PARITY)
    a, b = first, second + jnp.arange(math.prod(shape), dtype=np.uint32)[None]
    for k in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(k - 1) % 2]:
            a = a + b
            b = a ^ ((b << rotation) | (b >> (32 - rotation)))
        a, b = a + schedule[k % 3], b + (schedule[(k + 1) % 3] + k)
    bits = a ^ b if bit_width == 32 else (a.astype(np.uint64) << 32) | b.astype(np.uint64)
    return bits.reshape(key_data.shape[:-1] + shape)


def has_slow_log() -> bool:
    """Whether XLA's float64 `log` is one library call per element, in a job where that counts."""
    return (
        IS_OLD_JAX and not prefer_short_program.value and not is_accelerator(jax.default_backend())
    )


def compute_polynomial_log(x: Array, excess: Array | None) -> Array:
    """Split x into 2^k (1 + f), and sum 2 atanh(f / (2 + f)). `excess` is an exact x - 1."""
    bits = jax.lax.bitcast_convert_type(x, jnp.int64)
    power = (bits - _SQRT_HALF_BITS) >> 52
    fraction = jax.lax.bitcast_convert_type(bits - (power << 52), jnp.float64) - 1
    if excess is not None:
        fraction = jax.lax.select(power == 0, excess.astype(float), fraction)
    ratio = fraction / (2 + fraction)
    square = ratio * ratio
    series: Array = 2 / (2 * _ATANH_DEGREE + 1)
    for k in reversed(range(_ATANH_DEGREE)):
        series = series * square + 2 / (2 * k + 1)
    value = jnp.where(x < jnp.inf, power.astype(jnp.int32) * math.log(2) + ratio * series, x)
    return jnp.where(x > 0, value, jnp.where(x == 0, -jnp.inf, jnp.nan))
