"""A model's static metadata: coefficient names, terms and the source of its rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np

from jaxdev.arrays import Array
from jaxdev.design.block import BlockSpec
from jaxdev.execution import Segments

if TYPE_CHECKING:  # The module imports pandas, which is slow.
    from jaxdev.model.formula_spec import FormulaSpec


class Term(NamedTuple):
    """Columns that enter and leave a model together. `columns` index the coefficients."""

    name: str
    columns: tuple[int, ...]
    factors: frozenset[str]


@dataclass(frozen=True, eq=False)
class TableOrigin:
    """The table from which a formula model was built."""

    formula_spec: "FormulaSpec"
    table_row_count: int
    #: The table position of each of the model's rows.
    rows: Array
    #: The number of rows dropped for missing values, by member.
    dropped_count: Array
    #: The number of rows dropped for a missing value in `by`.
    ungrouped_count: int = 0
    by: tuple[str, ...] = ()
    groups: Any = None
    segments: Segments | None = None
    #: The table's pandas index, if it has one.
    index: Any = None

    def map_groups(self, function: Callable[[Array], Array]) -> Self:
        """A copy in which `function` is applied to each array that has one entry per group."""
        arrays = self.dropped_count, self.groups, self.segments
        counts, groups, segments = jax.tree.map(function, arrays)
        return replace(self, dropped_count=counts, groups=groups, segments=segments)


@dataclass(frozen=True, eq=False)
class RowIndex:
    """A pandas index that is hashable and compares by value, as a pytree's static part must."""

    labels: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowIndex) and bool(self.labels.equals(other.labels))

    def __hash__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Layout:
    """The static part of a `Model`."""

    names: tuple[str, ...]
    intercept: bool
    terms: tuple[Term, ...]
    origin: TableOrigin | None = None
    #: The user's names for `y`, `weights` and the other per-row arrays.
    labels: dict[str, str] = field(default_factory=dict, compare=False)
    #: For a submodel, the names of all columns of the parent model's `X`.
    parent_column_names: tuple[str, ...] | None = None
    #: The level that is coded 1, if the response is text or categorical.
    success_level: str | None = None
    #: The pandas index of the arrays, for a model without an `origin`.
    row_index: RowIndex | None = None
    #: With several linear predictors, the columns of `X` that each uses.
    blocks: tuple[BlockSpec, ...] = ()
    #: The classes of a categorical response, in the order of their codes.
    classes: tuple[Any, ...] | None = None

    @property
    def column_count(self) -> int:
        """The number of columns of `X`."""
        if self.blocks:
            return max(block.stop for block in self.blocks)
        return len(self.names) - self.intercept

    @property
    def predictor_blocks(self) -> tuple[BlockSpec, ...]:
        """`blocks`, or the one block of a single predictor."""
        return self.blocks or (BlockSpec(0, self.column_count, self.intercept),)

    @property
    def coefficient_columns(self) -> Array:
        """The column of `X` that each coefficient multiplies; -1 for an intercept."""
        parts = ([-1] * b.has_intercept + [*range(b.start, b.stop)] for b in self.predictor_blocks)
        return np.array([column for part in parts for column in part], int)

    @property
    def column_names(self) -> tuple[str, ...]:
        """The names of the columns of `X`, which carry a parameter's prefix but no class's."""
        prefix = f"{self.classes[1]}~" if self.classes and self.blocks else ""
        columns, first_indices = np.unique(self.coefficient_columns, return_index=True)
        return tuple(self.names[k].removeprefix(prefix) for k in first_indices[columns >= 0])

    @property
    def index(self) -> Any:
        """The pandas index of the table or the arrays, or None."""
        if self.origin is not None:
            return self.origin.index
        return None if self.row_index is None else self.row_index.labels
