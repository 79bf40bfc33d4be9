"""A model's per-row arrays, and the rules that say which rows count and which are invalid.

The rules work on NumPy arrays, to describe a violation, and inside a kernel, to mark a member.
"""

import functools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jaxdev.arrays import Array, divide_safely, get_namespace
from jaxdev.design.block import BlockDesign, BlockSpec
from jaxdev.design.dense import DenseDesign, Design
from jaxdev.execution import Block
from jaxdev.likelihood.family import AuxValues, Family

MULTIPLIERS = ("trials", "weights", "frequency")
_VECTOR_FIELDS = ("y", *MULTIPLIERS, "offset")
# R's tolerance for a whole number of successes.
_INTEGER_TOLERANCE = 1e-3
# A response that every family allows.
_PLACEHOLDER_RESPONSE = 0.5


def describe_single_class(name: str, level: object, row: int) -> str:
    """The message for a categorical response that does not vary."""
    return (
        f"The response `{name}` has only one class: row {row} (counting from 0) holds {level!r}, "
        "and so does every other row that counts."
    )


def get_offset_key(parameter: str) -> str:
    """The key in `Observations.columns` of the offset in this parameter's formula."""
    return f"{parameter}~offset"


class Observations(NamedTuple):
    """`X` is (..., n, p), without the intercept. The others are (..., n), or None."""

    X: Array
    y: Array = None
    trials: Array = None
    weights: Array = None
    frequency: Array = None
    offset: Array = None
    #: The other per-row arrays that a family reads, such as `censored`, by name.
    columns: dict[str, Array] | None = None

    def get_vectors(self) -> dict[str, Array]:
        """The arrays that were given, apart from `X`, with the `columns` among them."""
        fields = {name: a for name in _VECTOR_FIELDS if (a := getattr(self, name)) is not None}
        return fields | (self.columns or {})

    def replace_arrays(self, **arrays: Array) -> "Observations":
        """`_replace`, in which a name that is no field is one of the `columns`."""
        fields = {name: arrays.pop(name) for name in self._fields if name in arrays}
        columns = (fields.get("columns", self.columns) or {}) | arrays
        fields["columns"] = {k: a for k, a in columns.items() if a is not None} or None
        return self._replace(**fields)

    def list_offsets(self, family: Family) -> list[Array | None]:
        """The offset of each of the family's predictors; None where it has none."""
        keys = (get_offset_key(predictor.name) for predictor in family.predictors[1:])
        return [self.offset, *map((self.columns or {}).get, keys)]

    def is_absent(self) -> Array:
        """Rows of zero weight, frequency or trials."""
        zeros = (a == 0 for name, a in self.get_vectors().items() if name in MULTIPLIERS)
        return functools.reduce(operator.or_, zeros, get_namespace(self).zeros((), bool))

    def is_missing(self, row_norms: Array) -> Array:
        """Rows that hold a NaN. `row_norms` are the L1 norms of the rows of `X`."""
        xp = get_namespace(self, row_norms)
        nans = (xp.isnan(a) for a in (row_norms, *self.get_vectors().values()))
        return functools.reduce(operator.or_, nans)

    def mask_incomplete_responses(self) -> "Observations":
        """A copy with `y` NaN in rows with a missing column, so that submodels drop them too."""
        xp = get_namespace(self)
        is_incomplete = xp.isnan(self.X.max(axis=-1, initial=0))
        return self._replace(y=xp.where(is_incomplete, xp.nan, self.y))

    def get_response(self) -> Array:
        """`y`, as a proportion where there are trials."""
        return self.y if self.trials is None else divide_safely(self.y, self.trials)

    def find_violations(self, row_norms: Array, family: Family) -> Iterator[tuple[str, str, Array]]:
        """For each rule: the array it concerns, what that must be, and the rows that violate it."""
        xp = get_namespace(self, row_norms)
        for name, values in {"X": row_norms, **self.get_vectors()}.items():
            yield name, "finite", xp.isinf(values)
            if name in MULTIPLIERS:
                yield name, "zero or more", values < 0
            elif name == "censored":
                rule = "0 (observed), 1 (at least `y`) or -1 (at most `y`)"
                yield name, rule, (values != 0) & (abs(values) != 1)
        support = f"{family.support_description} (family {family.name})"
        yield "y", support, ~family.is_valid_response(self.get_response())
        if self.trials is not None and family.has_likelihood:
            for name in ("y", "trials"):
                values = getattr(self, name)
                rule = "a whole count; give proportions with `weights`, or use quasibinomial"
                yield name, rule, abs(values - xp.round(values)) > _INTEGER_TOLERANCE


class MaskedObservations(NamedTuple):
    """A block of rows in which those that do not count hold valid placeholders.

    An array that was not given is a scalar.
    """

    design: Design
    #: The response; a proportion where there are trials.
    y: Array
    offset: Array
    prior_weight: Array
    #: Those of the family's `columns` that were given.
    columns: AuxValues
    frequency: Array
    is_present: Array
    is_missing: Array
    is_invalid: Array
    row_index: Array
    #: What the free coefficients of a given start add to the predictor.
    start_predictor: Array | None = None

    @property
    def precision(self) -> Array:
        """What divides one observation's variance."""
        trials = self.columns.get("trials")
        return self.prior_weight if trials is None else self.prior_weight * trials

    def mask(self, values: Array) -> Array:
        """`values`, with 0 in the rows that do not count."""
        return jnp.where(self.is_present, values, 0.0)

    def weigh(self, values: Array) -> Array:
        """Each row's term in a weighted sum of unit-weight `values`."""
        return self.mask(self.frequency * self.precision * values)

    def cache_products(self) -> "MaskedObservations":
        """See `Design.cache_products`."""
        return self._replace(design=self.design.cache_products())

    def cache_float32(self) -> "MaskedObservations":
        """`cache_products`, for Hessians that may be computed in float32."""
        return self._replace(design=self.design.cache_products(use_float32=True))


def mask_observations(
    block: Block,
    family: Family | None,
    *,
    intercept: bool,
    is_shared: bool = False,
    design_type: type[DenseDesign] = DenseDesign,
    blocks: tuple[BlockSpec, ...] = (),
) -> MaskedObservations:
    """Decide which rows count. If `is_shared`, the design stays the same for every member."""
    data: Observations = block.columns
    design: Design
    if blocks:
        design = BlockDesign.from_array(data.X, blocks, design_type)
    else:
        design = design_type.from_array(data.X, intercept=intercept, is_shared=is_shared)
    row_norms = design.compute_row_norms()
    is_given = block.is_data & ~data.is_absent()
    is_missing = is_given & data.is_missing(row_norms)
    violations = [jnp.isinf(row_norms)]
    if family is not None:
        violations = [rule[2] for rule in data.find_violations(row_norms, family)]
    is_invalid = is_given & ~is_missing & functools.reduce(operator.or_, violations)
    is_present = is_given & ~is_missing & ~is_invalid

    def fill(values: Array | None, padding: float) -> Array:
        return padding if values is None else jnp.where(is_present, values, padding)

    offset, vectors = fill(data.offset, 0.0), data.get_vectors()
    offsets = data.list_offsets(family) if blocks and family else []
    if any(values is not None for values in offsets):
        offset = jnp.stack(jnp.broadcast_arrays(*(fill(values, 0.0) for values in offsets)))
    specs = family.columns if family else ()
    row_mask = block.is_data & jnp.isfinite(row_norms) if is_shared else is_present
    return MaskedObservations(
        design=design.mask_rows(row_mask),
        y=fill(None if data.y is None else data.get_response(), _PLACEHOLDER_RESPONSE),
        offset=offset,
        prior_weight=fill(data.weights, 1.0),
        columns={
            c.name: fill(vectors[c.name], c.padding_value) for c in specs if c.name in vectors
        },
        frequency=fill(data.frequency, 1.0),
        is_present=is_present,
        is_missing=is_missing,
        is_invalid=is_invalid,
        row_index=block.row_index,
    )


class DataSummary(NamedTuple):
    """Sums over the rows that count, and the numbers of those that do not."""

    row_count: Array
    missing_count: Array
    invalid_count: Array
    nobs: Array
    weight_sum: Array
    response_sum: Array
    response_squares: Array
    offset_sum: Array
    offset_squares: Array
    column_sums: Array
    column_abs_sums: Array
    column_squares: Array
    #: How far the fitted predictors must move to lie inside the domain despite rounding.
    boundary_margin: Array | None = None

    @property
    def mean_response(self) -> Array:
        """The weighted mean of the responses."""
        return self.response_sum / self.weight_sum

    @property
    def mean_weight(self) -> Array:
        """The mean weight of a row, with trials and frequencies."""
        return self.weight_sum / self.row_count


def summarize_rows(obs: MaskedObservations) -> DataSummary:
    """This block's contribution to the `DataSummary`."""
    weighted_response = obs.weigh(obs.y)
    return DataSummary(
        obs.mask(1.0).sum(),
        obs.is_missing.sum(dtype=float),
        obs.is_invalid.sum(dtype=float),
        obs.mask(obs.frequency).sum(),
        obs.weigh(1.0).sum(),
        weighted_response.sum(),
        (weighted_response * obs.y).sum(),
        jnp.sum(obs.offset),
        jnp.sum(jnp.square(obs.offset)),
        *obs.design.compute_column_sums(),
    )
