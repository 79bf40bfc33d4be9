"""Join the designs of several linear predictors into one `X`, and select terms from a layout."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, as_result, get_namespace, is_on_accelerator, require_same_order
from jaxdev.design.block import BlockSpec
from jaxdev.errors import DataError
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import Observations
from jaxdev.memory import require_memory
from jaxdev.model import inputs
from jaxdev.model.layout import Layout, Term


def combine_layouts(main: Layout, family: Family, parameters: Mapping[str, Layout]) -> Layout:
    """The layout of every predictor, where `X` has `main`'s columns and then each parameter's."""
    if len(family.predictors) == 1:
        return main
    labels = [spec.name for spec in family.predictors if not spec.has_own_design]
    if main.classes is not None and len(labels) > 1:
        labels = list(map(str, main.classes[1:]))
    elif len(labels) == 1 or labels[0] == "mean":
        labels[0] = ""
    prefixes = (label and f"{label}~" for label in labels)
    names: list[str] = []
    terms: dict[tuple[str, str], Term] = {}
    blocks, column_count = [], main.column_count
    for predictor in family.predictors:
        if predictor.has_own_design:
            part, start = parameters[predictor.name], column_count
            prefix = term_prefix = f"{predictor.name}~"
            column_count += part.column_count
        else:
            part, start, prefix, term_prefix = main, 0, next(prefixes), ""
        for name, columns, factors in part.terms:
            # A term of `main` has coefficients in every predictor that uses it.
            empty = Term(term_prefix + name, (), frozenset(term_prefix + f for f in factors))
            term = terms.get((term_prefix, name), empty)
            indices = term.columns + tuple(len(names) + column for column in columns)
            terms[term_prefix, name] = term._replace(columns=indices)
        names += [prefix + name for name in part.names]
        blocks.append(BlockSpec(start, start + part.column_count, part.intercept))
    inputs.require_unique_names(names)
    return replace(main, names=tuple(names), terms=tuple(terms.values()), blocks=tuple(blocks))


def list_design_names(family: Family) -> list[str]:
    """The parameters that have designs of their own, in the order of their columns in `X`."""
    return [predictor.name for predictor in family.predictors if predictor.has_own_design]


def combine_designs(
    data: Observations, layout: Layout, family: Family, designs: Mapping[str, Any]
) -> tuple[Observations, Layout]:
    """`data` with the columns of `designs` appended to `X`, and the layout of every predictor."""
    row_count, row_index = data.X.shape[-2], layout.row_index
    matrices, layouts = {}, {}
    for name in list_design_names(family):
        label = f"designs[{name!r}]"
        if (index := inputs.find_row_index(designs[name], {})) is not None:
            row_index = row_index or index
            require_same_order(row_index.labels, index.labels.to_series(), label)
        matrices[label], headers = inputs.read_design(designs[name], name=label)
        length, column_count = matrices[label].shape[-2:]
        if length != row_count:
            raise DataError(f"`{label}` has {length} rows, but `X` has {row_count}.")
        layouts[name] = inputs.create_array_layout(column_count, headers, True, check_names=False)
    layout = combine_layouts(replace(layout, row_index=row_index), family, layouts)
    return append_columns(data, matrices), layout


def append_columns(data: Observations, designs: dict[str, Array]) -> Observations:
    """`data` with the `designs`, which errors name by their keys, appended to `X`."""
    if not designs:
        return data
    batch_axes = {label: np.broadcast_to(0, a.shape[:-2]) for label, a in designs.items()}
    inputs.compute_batch_shape(data, batch_axes)
    matrices = [data.X, *designs.values()]
    shape = np.broadcast_shapes(*(array.shape[:-1] for array in matrices))
    is_on_device = any(map(is_on_accelerator, matrices))
    if not is_on_device:
        full_shape = (*shape, sum(array.shape[-1] for array in matrices))
        require_memory(
            math.prod(full_shape) * np.result_type(*(array.dtype for array in matrices)).itemsize,
            f"Joining `X` and `designs` into one array of shape {full_shape}",
            "If either has batch axes, the other is copied for each member. Split the batch.",
        )
    xp = jnp if is_on_device else get_namespace(matrices)
    X = xp.concatenate([xp.broadcast_to(a, (*shape, a.shape[-1])) for a in matrices], -1)
    return data._replace(X=X if is_on_device else as_result(X))


def select_terms(layout: Layout, is_selected: Sequence[bool]) -> tuple[Layout, Array]:
    """The layout of the selected terms, and a mask of the columns of `X` that it uses.

    New rows then need only the variables of those terms.
    """
    is_kept = np.ones(len(layout.names), bool)
    for term, flag in zip(layout.terms, is_selected, strict=True):
        is_kept[list(term.columns)] = flag
    column_mask = np.isin(np.arange(layout.column_count), layout.coefficient_columns[is_kept])
    indices = (np.cumsum(is_kept) - 1).tolist()
    terms = tuple(
        term._replace(columns=tuple(indices[column] for column in term.columns))
        for term in itertools.compress(layout.terms, is_selected)
    )
    ends = np.cumsum(np.append(False, column_mask)).tolist()
    blocks = tuple(replace(b, start=ends[b.start], stop=ends[b.stop]) for b in layout.blocks)
    if (origin := layout.origin) is not None:
        origin = replace(origin, formula_spec=origin.formula_spec.select_terms(iter(is_selected)))
    selected = replace(
        layout,
        names=tuple(itertools.compress(layout.names, is_kept)),
        terms=terms,
        blocks=blocks,
        origin=origin,
        parent_column_names=layout.parent_column_names or layout.column_names,
    )
    return selected, column_mask
