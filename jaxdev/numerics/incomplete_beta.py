"""The regularised incomplete beta function and its inverse in JAX; the gamma's are their limits.

JAX's own lose digits at large shapes, and have no logarithm. The functions here take the point x
as the ratio of two nonnegative numbers, x / (1 - x) = u / v, so that neither x nor 1 - x cancels.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxdev.arrays import Array
from jaxdev.numerics.special import evaluate_polynomial, log, log1p, log_near_one, log_poisson_peak

#: Stands for an infinite shape. It is a power of 2, so that a division by it is exact.
INFINITE_SHAPE = 2.0**200

# Within _CENTRAL_RADIUS standard deviations of the mean, the continued fraction needs about
# 5 variance^(1/3) terms. Above _MAX_VARIANCE, Edgeworth's series replaces it there.
_CENTRAL_RADIUS, _MAX_VARIANCE, _MAX_TERMS = 0.2, 1e10, 30_000
_FRACTION_TOLERANCE = 2e-17
_MAX_NEWTON_STEPS, _NEWTON_TOLERANCE = 50, 1e-10
# (e - log(1 + e)) / e^2 in powers of e, to rounding error for |e| < _SERIES_RADIUS.
_SERIES_RADIUS, _DIVERGENCE_SERIES = 0.01, tuple((-1) ** k / (k + 2) for k in range(8))
# (Phi(w) - 1/2) / (w phi(w)) in powers of w^2.
_NORMAL_SERIES = (1, 1 / 3, 1 / 15, 1 / 105, 1 / 945, 1 / 10395)


def _compute_gap(a: Array, b: Array, u: Array, v: Array) -> Array:
    """a - (a + b) x, which is 0 at the mean."""
    return a * (v / (u + v)) - b * (u / (u + v))


def compute_logit_log_density(a: Array, b: Array, u: Array, v: Array) -> Array:
    """log(x^a (1 - x)^b / B(a, b)), the log-density of logit(x), in Loader's (2000) form."""
    peaks = log_poisson_peak(jnp.stack(jnp.broadcast_arrays(a, b, a + b)))
    log_constant = peaks[0] + peaks[1] - peaks[2] + log(a * (b / (a + b)))
    gap, scale = _compute_gap(a, b, u, v), (a + b) / (u + v)

    def compute_divergence(shape: Array, part: Array, excess: Array) -> Array:
        is_close = abs(excess) < _SERIES_RADIUS
        small = jnp.where(is_close, excess, 0.0)
        series = small * small * evaluate_polynomial(small, _DIVERGENCE_SERIES)
        ratio = jnp.where(abs(excess) < 0.5, 1 + excess, part / shape * scale)
        return shape * jnp.where(is_close, series, excess - log_near_one(ratio, excess))

    return log_constant - compute_divergence(a, u, -gap / a) - compute_divergence(b, v, gap / b)


def _evaluate_fraction(a: Array, b: Array, x: Array, gap: Array, is_active: Array) -> Array:
    """DiDonato and Morris's (1992) continued fraction, by Steed's method; NaN at _MAX_TERMS.

    The lower tail is the density of logit(x) over it. An element stops changing once it has
    converged, so its value does not depend on the others.
    """

    def is_running(carry: tuple[Array, ...]) -> Array:
        return (carry[0] < _MAX_TERMS) & (abs(carry[2]) > 0).any()

    def add_term(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        n, ratio, term, total = carry
        inverse = 1 / (a + (2 * n - 1))
        factor = n * (b - n) * x * inverse
        numerator = (a + (n - 1)) * inverse * factor * ((a + b + (n - 1)) * x)
        denominator = n + factor + (a + n) / (a + (2 * n + 1)) * (gap + 1 + n * (2 - x))
        next_ratio = 1 / (denominator + numerator * ratio)
        term = term * numerator * next_ratio * jnp.where(n == 1, 1.0, -ratio)
        is_negligible = abs(term) < _FRACTION_TOLERANCE * total
        return n + 1, next_ratio, jnp.where(is_negligible, 0.0, term), total + term

    first = a / (a + 1) * (gap + 1)
    start = 1.0, jnp.zeros_like(first), jnp.where(is_active, 1.0, 0.0), first
    _, _, term, total = lax.while_loop(is_running, add_term, start)
    return jnp.where(term == 0, total, jnp.nan)


@jax.jit
def compute_log_tails(a: Array, b: Array, u: Array, v: Array) -> tuple[Array, Array, Array]:
    """The logarithms of the lower tail, of the upper tail and of the density of logit(x)."""
    # Scaling an infinite ratio to 1 / 0 keeps x defined.
    u, v = jnp.where(u == jnp.inf, 1.0, u), jnp.where(u == jnp.inf, 0.0, v)
    a, b = jnp.where(a > 0, a, jnp.nan), jnp.where(b > 0, b, jnp.nan)
    log_density, gap = compute_logit_log_density(a, b, u, v), _compute_gap(a, b, u, v)
    # The fraction converges fast for the lower tail where x < (a + 1) / (a + b + 2).
    is_lower = gap > (u - v) / (u + v)
    a, b = jnp.where(is_lower, a, b), jnp.where(is_lower, b, a)
    x, gap = jnp.where(is_lower, u, v) / (u + v), jnp.where(is_lower, gap, -gap)

    variance = a * (b / (a + b))
    inverse_deviation = lax.rsqrt(variance)
    w, skewness = gap * inverse_deviation, 2 * (b - a) / (a + b) * inverse_deviation
    is_central = (variance > _MAX_VARIANCE) & (w < _CENTRAL_RADIUS)
    series = w * evaluate_polynomial(w * w, _NORMAL_SERIES) + skewness / 6 * (w * w - 1)
    central_tail = 0.5 - jnp.exp(-w * w / 2) / math.sqrt(2 * math.pi) * series

    fraction = _evaluate_fraction(a, b, x, gap, ~is_central)
    logarithm = log(jnp.where(is_central, central_tail, fraction))
    near = jnp.minimum(jnp.where(is_central, logarithm, log_density - logarithm), 0.0)
    far = log1p(-jnp.exp(near))
    return jnp.where(is_lower, near, far), jnp.where(is_lower, far, near), log_density


@jax.jit
def invert_tails(a: Array, b: Array, lower: Array, upper: Array) -> Array:
    """The f at which (u, v) = (a f, b) has the tails `lower` and `upper`, whose sum is 1.

    Both tails are log-concave in log(f), so Newton's method converges from any start.
    """
    a, b, lower, upper = jnp.broadcast_arrays(a, b, lower, upper)
    is_upper, target = upper < lower, jnp.log(jnp.minimum(lower, upper))
    sign = jnp.where(is_upper, 1.0, -1.0)

    def is_running(carry: tuple[Array, ...]) -> Array:
        return (carry[0] < _MAX_NEWTON_STEPS) & carry[2].any()

    def take_step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, f, is_active = carry
        log_lower, log_upper, log_density = compute_log_tails(a, b, a * f, b)
        log_tail = jnp.where(is_upper, log_upper, log_lower)
        step = sign * (log_tail - target) * jnp.exp(log_tail - log_density)
        f = jnp.where(is_active, f * jnp.exp(step), f)
        is_moving = (abs(step) > _NEWTON_TOLERANCE) & (f > 0) & (f < jnp.inf)
        return count + 1, f, is_active & is_moving

    # Chernoff's bound for the gamma distribution avoids an overshoot into its exponential tail.
    exponent = -target / jnp.where(is_upper, a, b)
    spread = jnp.sqrt(-2 * target * (1 / a + 1 / b))
    bound = 1 + spread + exponent
    start = 0, jnp.where(is_upper, bound, 1 / bound), target > -jnp.inf
    _, f, is_active = lax.while_loop(is_running, take_step, start)
    f = jnp.where((target == -jnp.inf) & (a > 0) & (b > 0), jnp.where(is_upper, jnp.inf, 0.0), f)
    return jnp.where(is_active, jnp.nan, f)
