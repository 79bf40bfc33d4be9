"""What a family declares: its predictors, constant parameters and per-row columns."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, is_traced
from jaxdev.likelihood.constraints import Constraint
from jaxdev.likelihood.links import BaseLink, Link, as_link
from jaxdev.numerics.special import log, log1p

#: The auxiliary and fixed parameters, and the per-row columns that were given, by name.
AuxValues = dict[str, Array]


class PredictorSpec(NamedTuple):
    """A distribution parameter that is a linear function of a design, through a link."""

    name: str
    link: BaseLink
    #: Whether the design is `designs[name]` of the model. Otherwise it is `X`.
    has_own_design: bool = False


class ColumnSpec(NamedTuple):
    """A per-row array that a family reads from `aux`."""

    name: str
    #: A valid value, for the rows that do not count.
    padding_value: float
    is_required: bool = False


def validate_fixed_parameter(
    value: Any, name: str, low: float = 0.0, high: float = math.inf
) -> Array:
    """A parameter that the user fixed, as floats between `low` and `high`; None stays None."""
    if value is None or is_traced(value):
        return value
    array = np.array(value)
    is_numeric = array.dtype.kind in "iuf"
    if not (is_numeric and np.all((array > low) & ((array < high) | (high == math.inf)))):
        is_positive = (low, high) == (0, math.inf)
        expected = "positive" if is_positive else f"between {low:g} and {high:g}, exclusive"
        raise ValueError(f"`{name}` must be a number that is {expected}; got {value!r}.")
    # The formulas cannot compute with infinity.
    array = np.minimum(array.astype(float), 1e20)
    return array if array.ndim else float(array)


def format_parameter(value: Any) -> str:
    """A parameter as a `repr` shows it: by its shape, if it is a long array."""
    return f"<shape {np.shape(value)}>" if np.size(value) > 4 else str(value)


def decode_predictor(spec: PredictorSpec, eta: Array) -> AuxValues:
    """The entries of `aux` for a parameter that has the predictor `eta`."""
    log_value, log_complement = spec.link.log_probabilities(eta)
    suffixes = {"": spec.link.mean(eta), "~": eta, "~log": log_value, "~log1m": log_complement}
    return {spec.name + suffix: values for suffix, values in suffixes.items()}


def compute_log_parameter(aux: AuxValues, name: str) -> Array:
    """log(aux[name]), directly from the parameter's predictor if it has one."""
    key = f"{name}~log"
    return aux[key] if key in aux else log(jnp.asarray(aux[name], float))


def compute_log_complement(aux: AuxValues, name: str) -> Array:
    """log(1 - aux[name]), directly from the parameter's predictor if it has one."""
    key = f"{name}~log1m"
    return aux[key] if key in aux else log1p(-jnp.asarray(aux[name], float))


class Parameterization:
    """The first layer of `Family`.

    It is an immutable pytree: `leaf_names` and a custom link hold arrays; the rest is static.
    """

    name: ClassVar[str]
    default_link: ClassVar[str]
    leaf_names: ClassVar[tuple[str, ...]] = ()
    columns: ClassVar[tuple[ColumnSpec, ...]] = ()
    #: The model's per-row options that have no meaning for this family.
    unsupported_options: ClassVar[tuple[str, ...]] = ()
    #: The name under which `fit.aux` reports the dispersion's maximum-likelihood estimate.
    dispersion_name: ClassVar[str | None] = None

    link: BaseLink

    def __init__(self, link: str | BaseLink | None = None) -> None:
        self._set_fields(link=as_link(self.default_link if link is None else link))

    @property
    def predictors(self) -> tuple[PredictorSpec, ...]:
        """The parameters that have a linear predictor."""
        return (PredictorSpec("mean", self.link),)

    @property
    def auxiliary_parameters(self) -> dict[str, Constraint]:
        """The constant parameters that are estimated jointly with the coefficients."""
        return {}

    @property
    def fixed_parameters(self) -> AuxValues:
        """The constant parameters that the user fixed."""
        estimated = self.auxiliary_parameters
        return {name: getattr(self, name) for name in self.leaf_names if name not in estimated}

    @property
    def reported_parameters(self) -> AuxValues:
        """The fixed parameters that `fit.aux` shows: those that could have been estimated."""
        return self.fixed_parameters

    @property
    def batched_parameters(self) -> AuxValues:
        """Each leaf by name: the fixed parameters, and what custom functions closed over."""
        leaves = jax.tree.leaves([getattr(self, k, None) for k in ("link", "functions")])
        return self.fixed_parameters | {f"closure value {k}": a for k, a in enumerate(leaves)}

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The scalar parameters beside the mean, whether predicted, estimated or fixed."""
        predicted = [spec.name for spec in self.predictors if spec.has_own_design]
        estimated = [name for name, bounds in self.auxiliary_parameters.items() if not bounds.shape]
        names = *predicted, *estimated, self.dispersion_name, *self.reported_parameters
        return tuple(filter(None, names))

    @property
    def coordinate_count(self) -> int:
        """The number of unconstrained coordinates of the auxiliary parameters."""
        return sum(constraint.size for constraint in self.auxiliary_parameters.values())

    @property
    def coordinate_names(self) -> list[str]:
        """A name for each coordinate, such as `theta` or `thresholds[0]`."""
        return [
            f"{name}[{index}]" if constraint.shape else name
            for name, constraint in self.auxiliary_parameters.items()
            for index in range(constraint.size)
        ]

    def iterate_coordinates(self) -> Iterator[tuple[str, Constraint]]:
        """For each coordinate, the name and the constraint of its parameter."""
        for name, constraint in self.auxiliary_parameters.items():
            yield from [(name, constraint)] * constraint.size

    @property
    def aux_count(self) -> int:
        """How many parameters are estimated beside the coefficients, a dispersion included."""
        return self.coordinate_count + (self.dispersion_name is not None)

    @property
    def takes_trials(self) -> bool:
        """Whether the response is a count of successes in `trials`."""
        return any(column.name == "trials" for column in self.columns)

    def decode_aux(self, coordinates: Array) -> AuxValues:
        """All constant parameters, given the unconstrained coordinates of the estimated ones."""
        values, start = dict(self.fixed_parameters), 0
        for name, constraint in self.auxiliary_parameters.items():
            stop = start + constraint.size
            part = jnp.asarray(coordinates[start:stop]) if constraint.shape else coordinates[start]
            values[name], start = constraint.decode_coordinate(part), stop
        return values

    def get_parameter(self, name: str, eta: Array, aux: AuxValues) -> Array:
        """One of `parameter_names`, for each row."""
        for index, spec in enumerate(self.predictors):
            if spec.has_own_design and spec.name == name:
                return spec.link.mean(eta[index])
        return aux[name] + jnp.zeros_like(self.get_first_predictor(eta))

    def get_first_predictor(self, eta: Array) -> Array:
        """The predictor whose link is `link`."""
        return eta if len(self.predictors) == 1 else eta[0]

    # Pytree

    def _set_fields(self, **fields: Any) -> None:
        self.__dict__.update(fields)

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(f"a family is immutable; cannot set {name!r}")

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Array], tuple[tuple[str, Any], ...]]:
        has_custom_link = isinstance(vars(self).get("link"), Link)
        names = (*self.leaf_names, "link") if has_custom_link else self.leaf_names
        static = sorted(item for item in vars(self).items() if item[0] not in names)
        return [getattr(self, name) for name in names], tuple(static)

    @classmethod
    def _unflatten(cls, static: tuple[tuple[str, Any], ...], leaves: Any) -> Self:
        family = object.__new__(cls)
        names = (*cls.leaf_names, "link")
        family._set_fields(**dict(static), **dict(zip(names, leaves, strict=False)))
        return family

    def __eq__(self, other: object) -> bool:
        structures: list[object] = [jax.tree.structure(family) for family in (self, other)]
        leaves = jax.tree.leaves(self), jax.tree.leaves(other)
        return structures[0] == structures[1] and all(map(np.array_equal, *leaves))

    def __hash__(self) -> int:
        return hash((type(self), self.link))

    def __repr__(self) -> str:
        fields = [f"{name}={format_parameter(getattr(self, name))}" for name in self.leaf_names]
        link = f"link={self.link.name!r}"
        return f"{type(self).__name__}({', '.join([*fields, link])})"
