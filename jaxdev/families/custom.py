"""`jd.family`: a family from one row's log-density."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, is_traced
from jaxdev.errors import require_x64
from jaxdev.execution.closures import SCALAR_TYPE, Closure
from jaxdev.families.custom_search import CustomStrategy
from jaxdev.likelihood.constraints import Constraint
from jaxdev.likelihood.family import AuxValues, ColumnSpec, Family, Tails
from jaxdev.likelihood.links import BaseLink
from jaxdev.numerics import streams
from jaxdev.numerics.autodiff import compute_derivatives

# The model's own per-row arrays, which a family finds beside its parameters and columns.
_OPTION_NAMES = ("trials", "weights", "censored")
_RESERVED_COLUMN_NAMES = (*_OPTION_NAMES, "X", "y", "frequency", "offset", "columns")
_COLUMN_PADDING = 0.5


def _apply_function(
    names: tuple[str, ...], function: Callable[..., Array], *arguments: Array
) -> Array:
    """`function`, with its last arguments passed by their `names`."""
    count = len(arguments) - len(names)
    return function(*arguments[:count], **dict(zip(names, arguments[count:], strict=True)))


def _apply_sampler(
    names: tuple[str, ...], sample: Callable[..., Array], key_bits: Array, *arguments: Array
) -> Array:
    with jax.numpy_dtype_promotion("standard"):
        key = streams.to_jax_keys(key_bits)
    return jnp.asarray(_apply_function(names, sample, key, *arguments), float)


class CustomFamily(Family):
    """The family that `jd.family` returns."""

    name = "custom"
    is_custom = True
    leaf_names = ("fixed", "functions")
    may_peak_at_response = True
    finds_global_maximum = False
    #: The user's functions, by the names of the arguments of `jd.family`.
    functions: dict[str, Closure]
    #: Parameters that the user fixed.
    fixed: AuxValues
    #: The name, start and bounds of each estimated parameter. A vector's start is a tuple.
    estimated_parameters: tuple[tuple[str, Any, float, float], ...]
    aux_names: tuple[str, ...]

    @property
    def auxiliary_parameters(self) -> dict[str, Constraint]:
        return {
            name: Constraint(np.array(init) if isinstance(init, tuple) else init, low, high)
            for name, init, low, high in self.estimated_parameters
        }

    @property
    def fixed_parameters(self) -> AuxValues:
        return self.fixed

    def _evaluate(self, function_name: str, eta: Array, aux: AuxValues, *first: Array) -> Array:
        """The user's function of (`first`, mu, columns, parameters), in each row."""
        function, constraints = self.functions[function_name], self.auxiliary_parameters
        names = [*(column.name for column in self.columns), *self.aux_names]
        values = {name: jnp.asarray(aux[name], float) for name in names}
        # Constants stay outside the vectorised call, so that their terms are computed once.
        is_vector = {name: name in constraints and constraints[name].shape for name in names}
        row_values = {name: a for name, a in values.items() if a.ndim and not is_vector[name]}
        row_logs = {name: aux[f"{name}~log"] for name in row_values if f"{name}~log" in aux}
        row = first, self.link.mean(eta), self.link.log_mean(eta), row_values, row_logs
        leaves, structure = jax.tree.flatten(row)

        def evaluate_row(*scalars: Array) -> Array:
            first, mean, log_mean, row_values, row_logs = jax.tree.unflatten(structure, scalars)
            logs = {id(mean): log_mean} | {id(row_values[k]): a for k, a in row_logs.items()}
            return function(*first, mean, *(values | row_values).values(), logs=logs)

        return jnp.vectorize(evaluate_row)(*leaves)

    def log_prob(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return self._evaluate("log_prob", eta, aux, y)

    @property
    def has_custom_mean(self) -> bool:  # type: ignore[override]
        return "mean" in self.functions

    def mean(self, eta: Array, aux: AuxValues) -> Array:
        return self._evaluate("mean", eta, aux) if self.has_custom_mean else self.link.mean(eta)

    def compute_information(self, eta: Array, aux: AuxValues) -> Array:
        """The curvature at y = mean, interpolated between integers if only those have a density."""
        mean = self.link.mean(eta)
        integer = jnp.floor(mean)
        responses = mean, integer, integer + 1
        at_mean, below, above = (self._compute_curvature(y, eta, aux) for y in responses)
        has_density = jnp.isfinite(self.log_prob(mean, eta, aux))
        return jnp.where(has_density, at_mean, below + (mean - integer) * (above - below))

    def _compute_curvature(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        return -compute_derivatives(lambda at: self.log_prob(y, at, aux), eta)[2]

    def compute_start_weight(self, y: Array, eta: Array, aux: AuxValues) -> Array:
        # Where no mean equals `y`, a scale that starts too small can make the curvature enormous.
        responses = jnp.stack([y, self.link.mean(eta)])
        at_y, at_mean = abs(self._compute_curvature(responses, jnp.stack([eta, eta]), aux))
        return jnp.where(at_mean > 0, jnp.fmin(at_y, at_mean), at_y)

    def initialize_mean(self, y: Array, weight: Array, average: Array) -> Array:
        low, high = self.link.mean_range or (0.0, math.inf)
        if low == -math.inf:
            return y
        margin = jnp.where(average > low, jnp.minimum(average - low, min(high / 2, 1.0)), 0.5) / 2
        return jnp.where(y <= low, low + margin, jnp.where(y >= high, high - 0.25, y))

    def get_fit_strategy(self) -> Any:
        return CustomStrategy if self.estimated_parameters else None

    @property
    def has_log_tails(self) -> bool:
        return "log_cdf" in self.functions

    def log_tails(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Tails:
        lower = self._evaluate("log_cdf", eta, aux, y)
        if "log_sf" in self.functions:
            upper = self._evaluate("log_sf", eta, aux, y)
        else:
            # An unused tail of 0 must not have a NaN derivative.
            is_certain = lower > -1e-300
            upper = jnp.log(-jnp.expm1(jnp.where(is_certain, -1.0, lower)))
            upper = jnp.where(is_certain, -jnp.inf, upper)
        if not self.is_discrete:
            return lower, upper
        return jnp.where(y < 0, -jnp.inf, lower), jnp.where(y < 0, 0.0, upper)

    def get_preceding_response(self, y: Array, weight: Array, aux: AuxValues) -> Array:
        return y - 1 if self.is_discrete else y

    @property
    def can_sample(self) -> bool:
        return "sample" in self.functions

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        # The user's sampler cannot divide its variance by a weight.
        is_valid = jnp.isfinite(self.link.mean(eta)) & (weight == 1)
        # A rejection sampler might never terminate on a NaN.
        eta = jnp.where(is_valid, eta, self.link.compute_predictor(jnp.array(0.5)))
        return jnp.where(is_valid, self._evaluate("sample", eta, aux, key), jnp.nan)

    def __repr__(self) -> str:
        name = self.functions["log_prob"].program.name
        columns = f", columns={[column.name for column in self.columns]}" * bool(self.columns)
        return f"family({name}, link={self.link.name!r}, aux={list(self.aux_names)}{columns})"


def _validate_names(aux: Mapping[str, Any], columns: tuple[str, ...]) -> None:
    for name in columns:
        if not isinstance(name, str) or name in (*aux, *_RESERVED_COLUMN_NAMES):
            raise ValueError(
                f"`columns` has {name!r}, but must list names other than those in `aux` and "
                f"{', '.join(_RESERVED_COLUMN_NAMES)}."
            )
    for name in aux.keys() & _OPTION_NAMES:
        raise ValueError(f"`aux` has {name!r}, which is a model's per-row option. Rename it.")


def _freeze_start(name: str, constraint: Constraint) -> float | tuple[float, ...]:
    if is_traced(constraint.init) or len(constraint.shape) > 1 or not constraint.size:
        raise ValueError(
            f"The start of `{name}` must be one concrete number, or a vector of them. For other "
            "shapes, use jd.mle."
        )
    return tuple(map(float, constraint.init)) if constraint.shape else float(constraint.init)


def _trace_function(name: str, function: Any, types: dict[str, Any]) -> Closure:
    """The closure of the argument `name` of `jd.family`, whose keywords have these `types`."""
    first = {"mean": (), "sample": ("key",)}.get(name, ("y",))
    try:
        inspect.signature(function).bind(*first, "mu", **types)
    except TypeError as error:
        signature = ", ".join([*first, "mu", *types])
        raise ValueError(f"`{name}` must be a function of ({signature}): {error}.") from None
    apply = functools.partial(_apply_sampler if name == "sample" else _apply_function, tuple(types))
    first_types = (
        jax.ShapeDtypeStruct((), np.uint64) if k == "key" else SCALAR_TYPE for k in first
    )
    return Closure.from_function(function, name, apply, *first_types, SCALAR_TYPE, *types.values())


def family(
    log_prob: Callable[..., Array],
    link: str | BaseLink = "log",
    aux: Mapping[str, Any] | None = None,
    *,
    columns: Sequence[str] = (),
    mean: Callable[..., Array] | None = None,
    sample: Callable[..., Array] | None = None,
    log_cdf: Callable[..., Array] | None = None,
    log_sf: Callable[..., Array] | None = None,
    discrete: bool = False,
) -> CustomFamily:
    """A family from `log_prob(y, mu, **aux)`, one row's log-density with all its constants.

    Each entry of `aux` is a constraint such as `jd.positive(1.0)`, to be estimated, or a number
    to be held fixed. A constraint's start may be a vector. `columns` names per-row arrays that the
    model supplies. Every function receives both as keywords.

    `mean(mu, ...)` is what `predict` gives in place of `mu`. `sample(key, mu, ...)` draws one
    response. `log_cdf(y, mu, ...)` adds censoring and quantiles, and `log_sf` can give the upper
    tail more accurately. `discrete` says that the responses are counts.

    >>> import jax.numpy as jnp, jaxdev as jd
    >>> exponential = jd.family(lambda y, mu: -jnp.log(mu) - y / mu, link="log")
    >>> jd.glm("y ~ 1", {"y": [1.0, 2.0, 6.0]}, exponential).fitted.round(6)
    array([3., 3., 3.])
    """
    require_x64()
    aux, columns = dict(aux or {}), (columns,) if isinstance(columns, str) else tuple(columns)
    _validate_names(aux, columns)
    if log_sf is not None and log_cdf is None:
        raise ValueError("`log_sf` needs `log_cdf` too.")
    estimated = {name: value for name, value in aux.items() if isinstance(value, Constraint)}
    parameters = tuple((k, _freeze_start(k, c), c.low, c.high) for k, c in estimated.items())
    types = dict.fromkeys([*columns, *aux], SCALAR_TYPE)
    types |= {name: jax.ShapeDtypeStruct(c.shape, np.float64) for name, c in estimated.items()}
    optional = {"mean": mean, "sample": sample, "log_cdf": log_cdf, "log_sf": log_sf}
    functions = {"log_prob": log_prob} | {k: f for k, f in optional.items() if f is not None}
    custom_family = CustomFamily(link)
    custom_family._set_fields(
        functions={name: _trace_function(name, f, types) for name, f in functions.items()},
        fixed={
            name: value if is_traced(value) else np.array(value, float)
            for name, value in aux.items()
            if name not in estimated
        },
        estimated_parameters=parameters,
        aux_names=tuple(aux),
        columns=tuple(ColumnSpec(name, _COLUMN_PADDING, True) for name in columns),
        is_discrete=bool(discrete),
    )
    return custom_family
