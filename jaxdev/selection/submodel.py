"""Which sets of a model's terms are submodels, and how one is fitted on the same rows.

A term's columns are added or dropped together, and an interaction requires its main effects.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxdev.arrays import Array, get_namespace, is_traced
from jaxdev.engine.problem import invalidate_members
from jaxdev.engine.status import mark_estimate
from jaxdev.errors import describe_unknown_name
from jaxdev.inference.estimation import estimate_model
from jaxdev.model import Model
from jaxdev.model.layout import Layout
from jaxdev.model.predictors import select_terms
from jaxdev.results.fit import Fit


def get_full_model(source: Model | Fit) -> Model:
    """The model of `source`, which must have terms to select from."""
    model = source.model if isinstance(source, Fit) else source
    if not isinstance(model, Model):
        raise TypeError(
            f"Selection takes a jd.Model or a Fit, not {type(model).__name__}. For a formula, "
            "use jd.Model.from_formula."
        )
    if model.included_mask is not None:
        raise ValueError("These members each have their own terms. Select from the full model.")
    if not model.terms:
        raise ValueError("The model has no terms to select from.")
    return model


def detach_model(model: Model) -> Model:
    """`model` without gradients: a search needs none, and its loops cannot be transposed."""
    return jax.lax.stop_gradient(model) if is_traced(model) else model


def find_slopes(model: Model) -> Array:
    """The indices of the coefficients that are not intercepts."""
    return np.flatnonzero(model.layout.coefficient_columns >= 0)


class Scope(NamedTuple):
    """A model's terms as index arrays, whose rows are padded with one past the last index."""

    #: Each term's slopes, and each slope's term. With one predictor, slopes are columns of `X`.
    columns: Array
    column_terms: Array
    #: The terms that each term requires, and those that require it, directly or not.
    parents: Array
    children: Array
    is_kept: Array

    @classmethod
    def from_model(cls, model: Model, keep: str | Iterable[str] = ()) -> Self:
        """The scope in which the terms in `keep`, and their parents, are never dropped."""
        terms, parents = model.layout.terms, _find_parents(model.layout)
        children: list[list[int]] = [[] for _ in terms]
        slope_indices = (np.cumsum(model.layout.coefficient_columns >= 0) - 1).tolist()
        column_terms = np.empty(len(find_slopes(model)), np.int32)
        columns = [[slope_indices[column] for column in term.columns] for term in terms]
        for index, term_parents in enumerate(parents):
            column_terms[columns[index]] = index
            for parent in term_parents:
                children[parent].append(index)
        scope = cls(
            _pad_rows(columns, len(column_terms), min_width=1),
            column_terms,
            _pad_rows([sorted(term_parents) for term_parents in parents], len(terms)),
            _pad_rows(children, len(terms)),
            _parse_kept_terms(keep, model),
        )
        return scope._replace(is_kept=scope.add_parents(scope.is_kept))

    @property
    def widths(self) -> Array:
        """Each term's number of columns."""
        return (self.columns < len(self.column_terms)).sum(-1)

    def find_addable(self, selected: Array) -> Array:
        """The terms that may be added to `selected`, a mask of shape (..., terms)."""
        return ~selected & ~_gather_any(~selected, self.parents)

    def find_droppable(self, selected: Array) -> Array:
        """The terms that may be dropped from `selected`."""
        is_kept = get_namespace(self.is_kept).broadcast_to(self.is_kept, selected.shape)
        return selected & ~_gather_any(selected, self.children) & ~is_kept

    def add_parents(self, selected: Array) -> Array:
        """`selected`, with every term that its terms require."""
        return selected | _gather_any(selected, self.children)


def append_zero(values: Array) -> Array:
    """`values` with a 0 appended to the last axis, which a `Scope`'s padding then indexes."""
    xp = get_namespace(values)
    return xp.concatenate([values, xp.zeros((*values.shape[:-1], 1), values.dtype)], -1)


def _gather_any(mask: Array, terms: Array) -> Array:
    return get_namespace(mask, terms).take(append_zero(mask), terms, -1).any(-1)


def _pad_rows(rows: Sequence[Sequence[int]], padding: int, min_width: int = 0) -> Array:
    width = max(min_width, *map(len, rows))
    return np.array([[*row, *[padding] * (width - len(row))] for row in rows], np.int32)


def _parse_kept_terms(keep: Any, model: Model) -> Array:
    if not isinstance(keep, Iterable):
        raise TypeError(f"`keep` takes the names of terms, not {keep!r}.")
    terms = model.layout.terms
    index_by_name = {term.name: index for index, term in enumerate(terms)}
    index_by_factors = {term.factors: index for index, term in enumerate(terms)}
    is_kept = np.zeros(len(terms), bool)
    for name in [keep] if isinstance(keep, str) else keep:
        factors = frozenset(part.strip() for part in str(name).split(":"))
        index = index_by_name.get(name, index_by_factors.get(factors))
        if index is not None:
            is_kept[index] = True
        elif not (model.intercept and name == "Intercept"):
            raise ValueError("In `keep`: " + describe_unknown_name("term", name, index_by_name))
    return is_kept


def get_categorical_factors(layout: Layout) -> frozenset[str]:
    """The formula's factors that have levels."""
    if layout.origin is None:
        return frozenset()
    return frozenset(factor.expr for factor in layout.origin.formula_spec.design.factor_contrasts)


def _iterate_unions(fixed: frozenset[str], optional: frozenset[str]) -> Iterator[frozenset[str]]:
    """The union of `fixed` with each subset of `optional`."""
    for count in range(len(optional) + 1):
        yield from map(fixed.union, itertools.combinations(optional, count))


def _find_coding_dependencies(layout: Layout) -> dict[int, set[int]]:
    """For each term, the other terms that span the columns which its contrast coding omits.

    In `y ~ 0 + a + b` the columns of `a` span the constant, so `b` lacks a level without `a`.
    """
    dependencies: dict[int, set[int]] = defaultdict(set)
    if layout.origin is None:
        return dependencies
    categorical, owners = get_categorical_factors(layout), {}
    structure = [row for row in layout.origin.formula_spec.design.structure if row.term.degree > 0]
    for index, (term, row) in enumerate(zip(layout.terms, structure, strict=False)):
        for part in row.scoped_terms:
            factors = frozenset(scoped.factor.expr for scoped in part.factors)
            full_rank = categorical & {s.factor.expr for s in part.factors if not s.reduced}
            owners.update(dict.fromkeys(_iterate_unions(factors - full_rank, full_rank), index))
        spans = _iterate_unions(term.factors - categorical, term.factors & categorical)
        dependencies[index] = {owners[span] for span in spans if span in owners}
    return dependencies


def _find_parents(layout: Layout) -> list[set[int]]:
    dependencies = _find_coding_dependencies(layout)
    indices = {term.factors: index for index, term in enumerate(layout.terms)}
    parents: list[set[int]] = []
    # A formula lists its terms by degree, so parents come first.
    for index, term in enumerate(layout.terms):
        margins = {indices.get(part, index) for part in _iterate_unions(frozenset(), term.factors)}
        direct = (margins | dependencies[index]) - {index}
        parents.append(direct.union(*(parents[parent] for parent in direct)))
    return parents


def insert_intercepts(model: Model, slopes: Array, fill_value: bool = True) -> Array:
    """A mask over the coefficients, from one over the slopes."""
    xp, is_slope = get_namespace(slopes), model.layout.coefficient_columns >= 0
    padded = xp.concatenate([xp.full((*slopes.shape[:-1], 1), fill_value), slopes], -1)
    return xp.take(padded, np.cumsum(is_slope) * is_slope, -1)


def mask_incomplete_rows(model: Model, missing_count: Array = 1) -> Model:
    """`model` with incomplete rows marked in the response, so that they stay out of submodels."""
    if not is_traced(missing_count) and not np.any(missing_count):
        return model
    return model.replace(
        data=model.to_members(None, allows_blocks=True).columns.mask_incomplete_responses()
    )


def fit_submodel(model: Model, selected: Array, is_invalid: Array) -> Fit:
    """The fit of the `selected` terms, which is NaN for members that are `is_invalid`.

    One model loses the other columns. In a batch or a trace, shapes are fixed, so they are masked.
    """
    columns = get_namespace(selected).take(selected, Scope.from_model(model).column_terms, -1)
    if model.batch_shape or is_traced(model, selected):
        model = model.replace(included_mask=insert_intercepts(model, columns))
    else:
        model = mask_incomplete_rows(model)
        layout, columns = select_terms(model.layout, list(selected))
        data = model.data._replace(X=np.asarray(model.data.X)[:, columns])
        model = model.replace(data=data, layout=layout)
    estimate = estimate_model(model)
    if is_traced(is_invalid) or np.any(is_invalid):
        estimate = invalidate_members(estimate, is_invalid)
    return Fit(model, mark_estimate(estimate))
