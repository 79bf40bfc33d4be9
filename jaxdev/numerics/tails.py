"""Tail probabilities and quantiles: from SciPy for eager arrays, and in JAX under a trace.

SciPy needs no compilation, but compiled code could reach it only through a callback to the host.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, PyTree, is_traced
from jaxdev.configuration import custom_jvp
from jaxdev.errors import require_fraction
from jaxdev.numerics.incomplete_beta import (
    INFINITE_SHAPE,
    compute_log_tails,
    compute_logit_log_density,
    invert_tails,
)
from jaxdev.numerics.special import evaluate_polynomial

Function = Callable[..., Array]

_UNDERFLOW = 1e-280
_RELATIVE_STEP = 5e-4
# Above this statistic x, the logarithm of a chi-square's tail is -x / 2 to rounding error.
_MIN_LINEAR_STATISTIC = 1e40
_MIN_ERFCX_SERIES_ARGUMENT = 10.0
_ERFCX_SERIES = tuple((-1) ** k * math.prod(range(1, 2 * k, 2)) for k in range(13))


def require_level(level: float) -> None:
    """Raise a `ValueError` unless `level` is a probability."""
    if not is_traced(level):
        require_fraction("level", level, 0.95)


def get_special_namespace(*trees: PyTree) -> Any:
    """`jax.scipy.special` for tracers, else `scipy.special`."""
    if is_traced(*trees):
        return jax.scipy.special
    from scipy import special  # noqa: PLC0415 - slow to import

    return special


def _trace_with(traced_function: Function) -> Callable[[Function], Function]:
    """Decorate a function of SciPy's `special` and NumPy arrays with its version for tracers."""

    def decorate(eager_function: Function) -> Function:
        @functools.wraps(eager_function)
        def dispatch(*arrays: Array) -> Array:
            if is_traced(arrays):
                return traced_function(*arrays)
            with np.errstate(all="ignore"):
                arrays = np.broadcast_arrays(*(np.asarray(a, dtype=float) for a in arrays))
                return eager_function(get_special_namespace(), *arrays)

        return dispatch

    return decorate


def _broadcast_operands(*arrays: Array) -> list[Array]:
    """Floats that are scalars or of one shape, by which a study recognises an elementwise loop."""
    shape = jnp.broadcast_shapes(*map(jnp.shape, arrays))
    floats = (jnp.asarray(a, float) for a in arrays)
    return [jnp.broadcast_to(a, shape) if a.ndim else a for a in floats]


def _differentiate_numerically(function: Function, index: int, *inputs: Array) -> Array:
    """The derivative in a positive input, to about ten digits, by Richardson's extrapolation."""
    before, x, after = inputs[:index], inputs[index], inputs[index + 1 :]
    steps = _RELATIVE_STEP * np.array([1.0, -1.0, 2.0, -2.0])
    values = jax.vmap(lambda step: function(*before, x * (1 + step), *after))(steps)
    return (8 * (values[0] - values[1]) - (values[2] - values[3])) / (12 * _RELATIVE_STEP * x)


def _attach_derivatives(function: Function, derivative: Function) -> Function:
    """`function(first, *df)`, whose derivative in `first` is `derivative(result, first, *df)`."""
    differentiable = custom_jvp(jax.jit(function))

    def differentiate(inputs: PyTree, tangents: PyTree) -> tuple[Array, Array]:
        value = differentiable(*inputs)
        output_tangent = jnp.zeros_like(value)
        for index, tangent in enumerate(tangents):
            if isinstance(tangent, jax.custom_derivatives.SymbolicZero):
                continue
            if index:
                partial = _differentiate_numerically(differentiable, index, *inputs)
            else:
                partial = derivative(value, *inputs)
            # A failed member's NaN must not reach data that other members share.
            output_tangent += jnp.where(jnp.isfinite(partial), partial, 0.0) * tangent
        return value, output_tangent

    differentiable.defjvp(differentiate, symbolic_zeros=True)
    return lambda *arrays: differentiable(*_broadcast_operands(*arrays))


def _convert_to_shape(df: Array) -> Array:
    return jnp.minimum(df / 2, INFINITE_SHAPE)


def _compute_f_log_density(statistic: Array, df1: Array, df2: Array) -> Array:
    a, b = df1 / 2, _convert_to_shape(df2)
    return compute_logit_log_density(a, b, a * statistic, b) - jnp.log(statistic)


def _compute_chi2_log_density(x: Array, df: Array) -> Array:
    return compute_logit_log_density(df / 2, INFINITE_SHAPE, x / 2, INFINITE_SHAPE) - jnp.log(x)


def _compute_t_density(t: Array, df: Array) -> Array:
    return abs(t) * jnp.exp(_compute_f_log_density(t * t, 1.0, df))


def _compute_normal_density(z: Array) -> Array:
    return jnp.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def _compute_log_ratio_tail(numerator: Array, df1: Array, df2: Array) -> Array:
    """log P(df1 F > numerator), which is a chi-square's tail if `df2` is infinite."""
    u, b = jnp.maximum(numerator, 0.0) / 2, _convert_to_shape(df2)
    log_tail = compute_log_tails(df1 / 2, b, u, b)[1]
    return jnp.where((df2 == jnp.inf) & (df1 > 0) & (u > _MIN_LINEAR_STATISTIC), -u, log_tail)


def _is_known_infinite(df: Array) -> bool:
    return not is_traced(df) and bool(np.isposinf(df).all())


_trace_normal_cdf = _attach_derivatives(
    lambda z: jax.lax.erfc(-z * math.sqrt(0.5)) / 2, lambda _, z: _compute_normal_density(z)
)
_trace_normal_quantile = _attach_derivatives(
    jax.scipy.special.ndtri, lambda z, _: 1 / _compute_normal_density(z)
)
_trace_t_tail = _attach_derivatives(
    lambda t, df: jnp.exp(_compute_log_ratio_tail(t * t, 1.0, df)),
    lambda _, t, df: -2 * jnp.sign(t) * _compute_t_density(t, df),
)
_trace_t_quantile = _attach_derivatives(
    lambda level, df: jnp.sqrt(invert_tails(0.5, _convert_to_shape(df), level, 1 - level)),
    lambda t, _, df: 0.5 / _compute_t_density(t, df),
)
_trace_log_chi2_tail = _attach_derivatives(
    lambda x, df: _compute_log_ratio_tail(x, df, np.inf),
    lambda log_tail, x, df: -jnp.exp(_compute_chi2_log_density(x, df) - log_tail),
)
_trace_log_f_tail = _attach_derivatives(
    lambda f, df1, df2: _compute_log_ratio_tail(f * df1, df1, df2),
    lambda log_tail, f, *df: -jnp.exp(_compute_f_log_density(f, *df) - log_tail),
)
_trace_chi2_quantile = _attach_derivatives(
    lambda tail, df: df * invert_tails(df / 2, INFINITE_SHAPE, 1 - tail, tail),
    lambda x, _, df: -jnp.exp(-_compute_chi2_log_density(x, df)),
)


def _trace_two_sided_tail(statistic: Array, df: Array) -> Array:
    if _is_known_infinite(df):
        return 2 * _trace_normal_cdf(np.zeros(np.shape(df)) - abs(statistic))
    return _trace_t_tail(statistic, df)


def _trace_beta_tails(a: Array, b: Array, x: Array) -> tuple[Array, Array]:
    log_lower, log_upper, _ = compute_log_tails(*_broadcast_operands(a, b, x, 1 - x))
    return jnp.exp(log_lower), jnp.exp(log_upper)


def _trace_gamma_tails(a: Array, x: Array) -> tuple[Array, Array]:
    operands = _broadcast_operands(a, INFINITE_SHAPE, x, INFINITE_SHAPE)
    log_lower, log_upper, _ = compute_log_tails(*operands)
    return jnp.exp(log_lower), jnp.exp(log_upper)


def _trace_erfcx(x: Array) -> Array:
    # JAX's own gives 0 where erfc(x) has underflowed and exp(x^2) has not yet overflowed.
    series = evaluate_polynomial(0.5 / (x * x), _ERFCX_SERIES) / (x * math.sqrt(math.pi))
    return jnp.where(x > _MIN_ERFCX_SERIES_ARGUMENT, series, jnp.exp(x * x) * jax.lax.erfc(x))


@_trace_with(_trace_erfcx)
def compute_erfcx(special: Any, x: Array) -> Array:
    """exp(x^2) erfc(x)."""
    return special.erfcx(x)


@_trace_with(_trace_beta_tails)
def compute_beta_tails(special: Any, a: Array, b: Array, x: Array) -> tuple[Array, Array]:
    """The regularised incomplete beta function and its complement, without cancellation."""
    lower = special.betainc(a, b, x)
    upper = np.array(1 - lower)
    # SciPy's complement is ten times as slow, so it serves only where subtraction would cancel.
    is_small = upper < 0.01
    upper[is_small] = special.betaincc(a[is_small], b[is_small], x[is_small])
    return lower, upper


@_trace_with(_trace_gamma_tails)
def compute_gamma_tails(special: Any, a: Array, x: Array) -> tuple[Array, Array]:
    """The regularised incomplete gamma function and its complement, without cancellation."""
    return special.gammainc(a, x), special.gammaincc(a, x)


@_trace_with(_trace_two_sided_tail)
def two_sided_tail(special: Any, statistic: Array, df: Array) -> Array:
    """P(|T| > |statistic|) for Student's t; the normal if `df` is infinite."""
    if np.isinf(df).all():
        return 2 * special.ndtr(-abs(statistic))
    return 2 * special.stdtr(df, -abs(statistic))


@_trace_with(_trace_t_quantile)
def critical_value(special: Any, level: Array, df: Array) -> Array:
    """The t with P(|T| < t) = `level`; the normal's if `df` is infinite."""
    tail = (1 - level) / 2
    return -np.where(np.isinf(df), special.ndtri(tail), special.stdtrit(df, tail))


@_trace_with(_trace_log_chi2_tail)
def log_chi2_tail(special: Any, statistic: Array, df: Array) -> Array:
    """log P(chi-square > statistic), finite where the probability underflows."""
    a, x = np.where(df > 0, df, np.nan) / 2, np.maximum(statistic, 0) / 2
    # One degree of freedom is the commonest case, and much faster as a normal tail.
    tail = special.erfc(np.sqrt(x)) if np.all(a == 0.5) else special.gammaincc(a, x)
    result = np.array(np.log(tail))
    is_near_one = tail > 0.999
    result[is_near_one] = np.log1p(-special.gammainc(a[is_near_one], x[is_near_one]))
    is_underflow = (tail < _UNDERFLOW) & np.isfinite(x)
    if is_underflow.any():
        a, x = a[is_underflow], x[is_underflow]
        # Legendre's continued fraction (DLMF 8.9.2, contracted), which converges fast here.
        fraction = np.zeros_like(x)
        for k in range(40, 0, -1):
            fraction = k * (a - k) / (x + 2 * k + 1 - a + fraction)
        result[is_underflow] = a * np.log(x) - x - special.gammaln(a) - np.log(x + 1 - a + fraction)
    return result


@_trace_with(_trace_log_f_tail)
def log_f_tail(special: Any, statistic: Array, df1: Array, df2: Array) -> Array:
    """log P(F > statistic), finite where the probability underflows. `df2` may be infinite."""
    a, b = np.where(df2 > 0, df2, np.nan) / 2, np.where(df1 > 0, df1, np.nan) / 2
    odds = np.maximum(statistic, 0) * b / a
    tail = special.fdtrc(2 * b, 2 * a, np.maximum(statistic, 0))
    result = np.where(tail > 0.999, np.log1p(-special.fdtr(2 * b, 2 * a, statistic)), np.log(tail))
    is_underflow = (tail < _UNDERFLOW) & np.isfinite(odds)
    if is_underflow.any():
        a, b, odds = a[is_underflow], b[is_underflow], odds[is_underflow]
        # The incomplete beta function's continued fraction (DLMF 8.17.22).
        x, fraction = 1 / (1 + odds), np.zeros_like(a)
        for m in range(60, -1, -1):
            fraction = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1) * (1 + fraction))
            if m:
                fraction = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m) * (1 + fraction))
        log_powers = -a * np.log1p(odds) - b * np.log1p(1 / odds)
        log_prefactor = log_powers - np.log(a) - special.betaln(a, b)
        result[is_underflow] = log_prefactor - np.log1p(fraction)
    return np.where(np.isinf(df2), log_chi2_tail(statistic * df1, df1), result)


@_trace_with(_trace_chi2_quantile)
def chi2_quantile(special: Any, tail: Array, df: Array) -> Array:
    """The value that a chi-square exceeds with probability `tail`."""
    return special.chdtri(df, tail)


@_trace_with(_trace_normal_quantile)
def normal_quantile(special: Any, probability: Array) -> Array:
    """The inverse of `normal_cdf`."""
    return special.ndtri(probability)


@_trace_with(_trace_normal_cdf)
def normal_cdf(special: Any, z: Array) -> Array:
    """P(Z < z) for a standard normal."""
    return special.ndtr(z)
