"""Links: the mean as a function of the linear predictor, with its logarithms."""

import math
from collections.abc import Callable
from dataclasses import FrozenInstanceError, dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

from jaxdev.arrays import Array
from jaxdev.configuration import custom_jvp
from jaxdev.errors import require_choice
from jaxdev.execution.closures import SCALAR_TYPE, Closure
from jaxdev.numerics.special import LOG_2PI, evaluate_polynomial, log, log1p

Pair = tuple[Array, Array]


@dataclass(frozen=True)
class BaseLink:
    """The interface of a link. Outside the link's domain the mean is NaN."""

    name: ClassVar[str]
    #: The means that a finite predictor gives; None if that is not known.
    mean_range: ClassVar[tuple[float, float] | None] = (0.0, 1.0)
    #: Whether the mean has a finite limit as the predictor diverges, so that data can be separated.
    has_asymptote: ClassVar[bool] = True
    #: Whether the predictor itself must be positive.
    needs_positive_predictor: ClassVar[bool] = False

    def mean(self, eta: Array) -> Array:
        """The inverse link."""
        return jnp.exp(self.log_mean(eta))

    def compute_predictor(self, mean: Array) -> Array:
        """The link. It only supplies starts, and is not finite where no predictor gives `mean`."""
        raise NotImplementedError

    def log_mean(self, eta: Array) -> Array:
        """log(mean), which stays finite where the mean would underflow."""
        return self.log_probabilities(eta)[0]

    def log_probabilities(self, eta: Array) -> Pair:
        """log(mean) and log(1 - mean)."""
        mean = self.mean(eta)
        return log(mean), log1p(-mean)

    def probabilities(self, eta: Array) -> Pair:
        """The mean and 1 - mean, each with full relative accuracy."""
        log_p, log_q = self.log_probabilities(eta)
        return jnp.exp(log_p), jnp.exp(log_q)

    def mean_derivative(self, eta: Array) -> Array:
        """The derivative of the mean."""
        return jax.jvp(self.mean, (eta,), (jnp.ones_like(eta),))[1]

    def get_predictor_unit(self, eta: Array) -> Array:
        """A change of the predictor, near `eta`, that changes the mean materially."""
        return 1 + abs(eta) / 100

    def __repr__(self) -> str:
        return repr(self.name)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def tree_flatten(self) -> tuple[tuple[Closure, ...], None]:
        """Only a custom link has leaves: the traced values that it closed over."""
        return tuple(vars(self).values()), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Closure, ...]) -> Self:
        link = object.__new__(cls)
        vars(link).update(zip(["inverse"], children, strict=False))
        return link


class Identity(BaseLink):
    name = "identity"
    mean_range = (-math.inf, math.inf)
    has_asymptote = False

    def mean(self, eta: Array) -> Array:
        return eta

    def compute_predictor(self, mean: Array) -> Array:
        return mean

    def get_predictor_unit(self, eta: Array) -> Array:
        return abs(eta)


class Log(BaseLink):
    name = "log"
    mean_range = (0.0, math.inf)

    def compute_predictor(self, mean: Array) -> Array:
        return log(mean)

    def log_probabilities(self, eta: Array) -> Pair:
        return eta, log(-jnp.expm1(eta))


@custom_jvp
def _compute_logistic(eta: Array) -> Pair:
    tail = jnp.exp(-abs(eta))
    large = 1 / (1 + tail)
    small = tail * large
    return jnp.where(eta > 0, large, small), jnp.where(eta > 0, small, large)


@_compute_logistic.defjvp
def _differentiate_logistic(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Pair, Pair]:
    p, q = _compute_logistic(*primals)
    tangent = p * q * tangents[0]
    return (p, q), (tangent, -tangent)


@custom_jvp
def _compute_log_logistic(eta: Array) -> Pair:
    log_sum = log1p(jnp.exp(-abs(eta)))
    return jnp.where(eta > 0, 0.0, eta) - log_sum, jnp.where(eta > 0, -eta, 0.0) - log_sum


@_compute_log_logistic.defjvp
def _differentiate_log_logistic(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Pair, Pair]:
    # Differentiating through `abs` would lose the curvature at zero, and its accuracy in the tails.
    p, q = _compute_logistic(*primals)
    return _compute_log_logistic(*primals), (q * tangents[0], -p * tangents[0])


class Logit(BaseLink):
    name = "logit"

    def mean(self, eta: Array) -> Array:
        return _compute_logistic(eta)[0]

    def compute_predictor(self, mean: Array) -> Array:
        return log(mean / (1 - mean))

    def log_probabilities(self, eta: Array) -> Pair:
        return _compute_log_logistic(eta)

    def probabilities(self, eta: Array) -> Pair:
        return _compute_logistic(eta)


def _reflect_tail(eta: Array, compute_tail: Callable[[Array], Pair]) -> Pair:
    """Both tails of a symmetric distribution. `compute_tail` gives the upper and its complement."""
    is_upper = eta >= 0
    tail, complement = compute_tail(jnp.where(is_upper, eta, -eta))
    return jnp.where(is_upper, complement, tail), jnp.where(is_upper, tail, complement)


def _compute_normal_tail(z: Array) -> Pair:
    is_far = z > 20
    tail = 0.5 * jax.lax.erfc(z * math.sqrt(0.5))
    # The series of Mills' ratio is used long before the tail's square underflows in a derivative.
    x = jnp.where(is_far, z, 20.0)
    mills = evaluate_polynomial(1 / (x * x), (1, -1, 3, -15, 105, -945, 10395, -135135)) / x
    log_tail = log(jnp.where(is_far, mills, tail)) - jnp.where(is_far, 0.5 * (x * x + LOG_2PI), 0.0)
    return log_tail, log1p(-tail)


class Probit(BaseLink):
    name = "probit"

    def mean(self, eta: Array) -> Array:
        return 0.5 * jax.lax.erfc(-eta * math.sqrt(0.5))

    def compute_predictor(self, mean: Array) -> Array:
        return ndtri(mean)

    def log_probabilities(self, eta: Array) -> Pair:
        return _reflect_tail(eta, _compute_normal_tail)

    def probabilities(self, eta: Array) -> Pair:
        return _reflect_tail(eta, lambda z: (self.mean(-z), 1 - self.mean(-z)))


def _compute_cauchy_tail(z: Array) -> Pair:
    tail = jnp.arctan2(1.0, z) / math.pi
    return log(tail), log1p(-tail)


class Cauchit(BaseLink):
    name = "cauchit"

    def mean(self, eta: Array) -> Array:
        return jnp.arctan2(1.0, -eta) / math.pi

    def compute_predictor(self, mean: Array) -> Array:
        return jnp.tan(math.pi * (mean - 0.5))

    def log_probabilities(self, eta: Array) -> Pair:
        return _reflect_tail(eta, _compute_cauchy_tail)


def _compute_log_gumbel(eta: Array) -> Pair:
    """The log-probabilities of 1 - exp(-exp(eta))."""
    # Above 300 the complement is 0 anyway, and products of derivatives stay finite.
    rate = jnp.exp(jnp.where(eta > 300, 300.0, eta))
    is_small = rate < 0.01
    series = eta + rate * evaluate_polynomial(rate, (-1 / 2, 1 / 24, 0, -1 / 2880))
    return jnp.where(is_small, series, log1p(-jnp.exp(-jnp.where(is_small, 1.0, rate)))), -rate


class CLogLog(BaseLink):
    name = "cloglog"

    def compute_predictor(self, mean: Array) -> Array:
        return log(-log1p(-mean))

    def log_probabilities(self, eta: Array) -> Pair:
        return _compute_log_gumbel(eta)


class LogLog(BaseLink):
    name = "loglog"

    def compute_predictor(self, mean: Array) -> Array:
        return -log(-log(mean))

    def log_probabilities(self, eta: Array) -> Pair:
        return _compute_log_gumbel(-eta)[::-1]


class Inverse(Identity):
    name = "inverse"
    has_asymptote = True

    def mean(self, eta: Array) -> Array:
        return 1 / eta

    def compute_predictor(self, mean: Array) -> Array:
        return 1 / mean


class InverseSquared(Inverse):
    name = "inverse_squared"
    mean_range = (0.0, math.inf)
    needs_positive_predictor = True

    def mean(self, eta: Array) -> Array:
        return 1 / jnp.sqrt(eta)

    def compute_predictor(self, mean: Array) -> Array:
        return jnp.where(mean > 0, 1 / (mean * mean), jnp.nan)


class Sqrt(Identity):
    name = "sqrt"
    mean_range = (0.0, math.inf)
    needs_positive_predictor = True

    def mean(self, eta: Array) -> Array:
        return jnp.where(eta >= 0, eta * eta, jnp.nan)

    def compute_predictor(self, mean: Array) -> Array:
        return jnp.sqrt(mean)


class Softplus(BaseLink):
    name = "softplus"
    mean_range = (0.0, math.inf)

    def mean(self, eta: Array) -> Array:
        return -_compute_log_logistic(eta)[1]

    def compute_predictor(self, mean: Array) -> Array:
        return mean + log(-jnp.expm1(-mean))

    def log_mean(self, eta: Array) -> Array:
        is_small = eta < -36
        return jnp.where(is_small, eta, log(self.mean(jnp.where(is_small, 0.0, eta))))

    def log_probabilities(self, eta: Array) -> Pair:
        return self.log_mean(eta), log1p(-self.mean(eta))

    def get_predictor_unit(self, eta: Array) -> Array:
        # However large the other means are, one that vanishes does so over about one unit.
        return 1 + 1e-9 * abs(eta)


def _apply_inverse(inverse: Callable[[Array], Array], eta: Array) -> Array:
    return jnp.asarray(inverse(eta), float)


class Link(BaseLink):
    """A link given by its inverse: a monotone JAX function from one predictor to one mean.

    The function is traced once, with the values that its variables have now. They may be tracers.

    >>> import jax.numpy as jnp, jaxdev as jd
    >>> family = jd.Poisson(link=jd.Link(lambda eta: jnp.exp2(eta)))
    """

    name = "custom"
    mean_range = None
    inverse: Closure

    def __init__(self, inverse: Callable[[Array], Array]) -> None:
        if not callable(inverse):
            raise ValueError("jd.Link takes the inverse link: a function from predictor to mean.")
        closure = Closure.from_function(inverse, "inverse", _apply_inverse, SCALAR_TYPE)
        vars(self)["inverse"] = closure

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Link) and self.inverse == other.inverse

    def __hash__(self) -> int:
        return hash(self.inverse)

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"a Link is immutable; cannot set {name!r}")

    def __repr__(self) -> str:
        return f"Link({self.inverse.program.name})"

    def mean(self, eta: Array) -> Array:
        return jnp.vectorize(self.inverse)(jnp.asarray(eta, float))

    def compute_predictor(self, mean: Array) -> Array:
        # Bisection has a derivative of 0, so the root is differentiated implicitly.
        link, fixed_mean = jax.lax.stop_gradient((self, mean))
        root = link._find_root(fixed_mean)
        is_found = ~jnp.isnan(root)
        root = jax.lax.custom_root(
            lambda eta: self.mean(eta) - mean,
            jnp.where(is_found, root, 1.0),
            lambda _, eta: eta,
            lambda linear, tangent: tangent / linear(jnp.ones_like(tangent)),
        )
        return jnp.where(is_found, root, jnp.nan)

    def _find_root(self, mean: Array) -> Array:
        # Bisect in asinh(eta), on the positive side first: many links have a pole at zero.
        epsilon, at_one = 1e-12, self.mean(1.0)
        is_increasing = self.mean(1.5) > self.mean(0.5)
        near_zero = self.mean(epsilon)
        is_positive = (mean > jnp.where(jnp.isnan(near_zero), at_one, near_zero)) == is_increasing

        def bisect_bracket(_: Array, bracket: Pair) -> Pair:
            low, high = bracket
            middle = (low + high) / 2
            value = self.mean(jnp.sinh(middle))
            is_above = jnp.where(jnp.isnan(value), middle > 0, (value > mean) == is_increasing)
            return jnp.where(is_above, low, middle), jnp.where(is_above, middle, high)

        bracket = jnp.where(is_positive, 0.0, -40.0), jnp.where(is_positive, 40.0, epsilon)
        low, high = jax.lax.fori_loop(0, 64, bisect_bracket, bracket)
        eta = jnp.sinh((low + high) / 2)
        value, derivative = self.mean(eta), self.mean_derivative(eta)
        is_root = abs(value - mean) <= 1e-6 * abs(mean) + 1e-12
        return jnp.where(is_root & (abs(derivative * (1 + abs(eta))) > 1e-12), eta, jnp.nan)


LINKS: dict[str, BaseLink] = {
    link.name: link()
    for link in (
        Identity, Log, Logit, Probit, CLogLog, LogLog, Cauchit,
        Inverse, InverseSquared, Sqrt, Softplus,
    )
}  # fmt: skip


def as_link(link: str | BaseLink) -> BaseLink:
    """The link of that name, or the link itself."""
    if isinstance(link, BaseLink):
        return link
    name = link.lower() if isinstance(link, str) else link
    require_choice("link", name, LINKS)
    return LINKS[name]


@dataclass(frozen=True, repr=False)
class RangeLink(BaseLink):
    """The logit between two finite bounds, or the logarithm of the distance from one."""

    name = "range"
    mean_range = None
    low: float
    high: float

    def mean(self, eta: Array) -> Array:
        if math.isinf(self.high - self.low):
            return self.low + jnp.exp(eta) if self.high == math.inf else self.high - jnp.exp(eta)
        return self.low + (self.high - self.low) * _compute_logistic(eta)[0]

    def compute_predictor(self, mean: Array) -> Array:
        if math.isinf(self.high - self.low):
            return log(mean - self.low if self.high == math.inf else self.high - mean)
        return log((mean - self.low) / (self.high - mean))

    def tree_flatten(self) -> tuple[tuple[()], Any]:
        return (), (self.low, self.high)

    @classmethod
    def tree_unflatten(cls, bounds: Any, children: Any) -> Self:
        return cls(*bounds)


def get_range_link(low: float, high: float) -> BaseLink:
    """The link of a parameter that lies between these bounds."""
    for name in ("identity", "log", "logit"):
        if LINKS[name].mean_range == (low, high):
            return LINKS[name]
    return RangeLink(low, high)


def compute_sigmoid_fraction(level: Array, aux: dict[str, Array]) -> Array:
    """The sigmoid's value at which a success curve has the probability `level`; 0.5 for NaN."""
    low, is_middle = aux.get("guess", 0.0), jnp.isnan(level)
    fraction = (jnp.where(is_middle, 0.5, level) - low) / (1 - low - aux.get("lapse", 0.0))
    return jnp.where(is_middle, 0.5, fraction)
