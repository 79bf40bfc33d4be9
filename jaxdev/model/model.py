"""`Model`: data and a family, for one fit or a batch."""

import functools
import sys
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import FrozenInstanceError, replace
from typing import Any, Self

import jax
import numpy as np

from jaxdev import arrays
from jaxdev.arrays import Array, PyTree, expand_batch_dims, get_namespace, is_traced
from jaxdev.engine.problem import KernelConfig
from jaxdev.errors import DataError, require_x64
from jaxdev.execution import Members, Segments
from jaxdev.families import as_family
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import Observations
from jaxdev.model import inputs, predictors, validation
from jaxdev.model.layout import Layout
from jaxdev.model.validation import borrow_array, is_borrowed, require_unchanged
from jaxdev.views import View, Viewable


def _slice_member_range(array: Array, shape: tuple[int, ...], key: Any) -> Array:
    """A range of the first axis of `array` that holds the members at `key`."""
    if is_traced(key) or len(array) == 1:
        return array
    indices = np.broadcast_to(np.indices(shape, sparse=True)[0], shape)[key]
    return array[indices.min(initial=len(array)) : indices.max(initial=0) + 1]


def get_caller_scope() -> Mapping[str, Any]:
    """The variables of the frame that called this function's caller."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == "jaxdev.configuration":
        frame = frame.f_back
    return ChainMap(dict(frame.f_locals), frame.f_globals)


@jax.tree_util.register_pytree_node_class
class Model(Viewable):
    """Data and a family: one model, or a batch of them.

    `X` is (..., n, p), and `y` and the other per-row arrays are (..., n). Leading axes are batch
    axes and broadcast, so one `X` serves many `y` without being copied.

    `trials` makes a binomial `y` a count of successes. `weights` are R's prior weights, and
    `frequency` counts repeated rows. A row with 0 in any of the three is absent, and a row with
    a NaN is dropped. Impossible data raise `DataError`; in a batch they mark only their member.

    `censored` is 0 (observed), 1 (the value is at least `y`) or -1 (at most `y`). `columns` holds
    the per-row arrays that a custom family declares. A categorical `y` holds the codes 0 to K - 1,
    or levels.

    `designs={"scale": Z}` gives an auxiliary parameter a linear predictor, of the columns `Z` and
    an intercept. If only one of `X` and `Z` has batch axes, the other is copied for each member.

    >>> import jaxdev as jd
    >>> jd.Model([[0.0], [1.0], [2.0]], [[1, 2, 5], [0, 3, 4]], "poisson").batch_shape
    (2,)
    """

    data: Observations
    family: Family
    layout: Layout
    #: In a batch of submodels, the coefficients that each member has, (..., p). Else None.
    included_mask: Array | None = None
    #: Whether the model came from a constructor, and not from another model.
    _is_original: bool = False

    def __init__(
        self,
        X: Any,
        y: Any,
        family: str | Family = "gaussian",
        *,
        trials: Any = None,
        weights: Any = None,
        frequency: Any = None,
        offset: Any = None,
        censored: Any = None,
        columns: Mapping[str, Any] | None = None,
        intercept: bool = True,
        names: Sequence[str] | None = None,
        designs: Mapping[str, Any] | None = None,
    ) -> None:
        require_x64()
        designs = inputs.read_mapping(designs, "designs", '{"scale": Z}')
        family = as_family(family, designs, is_censored=censored is not None)
        options = inputs.collect_row_options(
            columns, trials=trials, weights=weights, frequency=frequency, offset=offset,
            censored=censored,
        )  # fmt: skip
        row_index = inputs.find_row_index(X, {"y": y, **options})
        X, headers = inputs.read_design(X)
        row_count, column_count = X.shape[-2:]
        if row_count == 0:
            raise DataError("The data are empty: `X` has no rows.")
        vectors = {name: inputs.read_row_values(a, name, row_count) for name, a in options.items()}
        classes = success_level = None
        if family.is_categorical:
            y, family, classes = inputs.read_class_response(y, vectors, row_count, family)
        else:
            is_binary = family.takes_trials
            y, success_level = inputs.read_response(y, vectors, row_count, binary=is_binary)
            family = family.specialize_to_response(y)
        names = headers if names is None else names
        intercept = bool(intercept) and not family.has_implied_intercept
        layout = inputs.create_array_layout(column_count, names, intercept)
        layout = replace(layout, success_level=success_level, row_index=row_index, classes=classes)
        data = Observations(X, y).replace_arrays(**vectors)
        data, layout = predictors.combine_designs(data, layout, family, designs)
        self._initialize(data, family, layout)

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        family: str | Family = "gaussian",
        *,
        trials: Any = None,
        weights: Any = None,
        frequency: Any = None,
        offset: Any = None,
        censored: Any = None,
        columns: Mapping[str, Any] | None = None,
        formulas: Mapping[str, str] | None = None,
        by: str | Sequence[str] | None = None,
        scope: Mapping[str, Any] | None = None,
    ) -> Self:
        """A model from a pandas, polars or pyarrow table, or a dict of columns.

        Formulas are formulaic's, plus `cbind(successes, failures)`, `Surv(time, event)` and
        `offset(...)`. A formula is Python code, and is run; it finds constants and functions in
        `scope`, by default the caller's variables. `formulas={"scale": "~ z"}` gives an auxiliary
        parameter a linear predictor. The per-row options and `columns` take a column name or an
        array. `by` makes a batch of one model per group, in the order of `groups`.
        """
        from jaxdev.model.formula_reader import read_formula  # noqa: PLC0415 - pandas is slow to import

        formulas = inputs.read_mapping(formulas, "formulas", '{"scale": "~ z"}')
        options = inputs.collect_row_options(
            columns, trials=trials, weights=weights, frequency=frequency, offset=offset,
            censored=censored,
        )  # fmt: skip
        scope = get_caller_scope() if scope is None else scope
        # Only the parsed formula tells whether the response is censored.
        compose = functools.partial(as_family, family)
        return cls.from_parts(*read_formula(formula, formulas, data, compose, options, by, scope))

    @classmethod
    def from_parts(cls, data: Observations, family: Family, layout: Layout) -> Self:
        """A model of arrays that are already numbers. Errors use the layout's `labels`."""
        require_x64()
        model = object.__new__(cls)
        model._initialize(data, family, layout)
        return model

    def _initialize(self, data: Observations, family: Family, layout: Layout) -> None:
        validation.require_declared_arrays(data, family)
        shape = inputs.compute_batch_shape(data, family.batched_parameters)
        if (
            getattr(family, "needs_trials", False)
            and data.trials is None
            and data.weights is not None
        ):
            # As in the binomial, the weights of proportions are their trials.
            data = data._replace(y=data.y * data.weights, trials=data.weights, weights=None)
            labels = {"trials" if k == "weights" else k: v for k, v in layout.labels.items()}
            layout = replace(layout, labels=labels)
        if layout.origin is not None and layout.origin.segments is not None:
            groups = layout.origin.segments.size.shape
            if shape not in ((), groups):
                raise DataError(f"The family's parameters have shape {shape}, the groups {groups}.")
            shape = groups
        batch_ndim = len(shape)
        # A formula's arrays are new, so the caller cannot modify them.
        data = jax.tree.map(borrow_array, data) if layout.origin is None else data
        vectors = {k: expand_batch_dims(a, 1, batch_ndim) for k, a in data.get_vectors().items()}
        data = Observations(expand_batch_dims(data.X, 2, batch_ndim)).replace_arrays(**vectors)
        family = jax.tree.map(lambda leaf: expand_batch_dims(leaf, 0, batch_ndim), family)
        vars(self).update(data=data, family=family, layout=layout, _is_original=True)
        if batch_ndim == 0 and not is_traced(data):
            validation.validate_rows(data, self.row_family, layout)
            if family.is_categorical:
                validation.require_several_classes(data, layout)

    def replace(self, **parts: Any) -> Self:
        """A copy with another `data`, `family` or `layout`, which are not checked."""
        model = object.__new__(type(self))
        vars(model).update(vars(self) | parts, _is_original=False)
        return model

    def to_least_squares(self, data: Observations) -> Self:
        """The Gaussian model of other `data` with the same columns."""
        return self.replace(data=data, family=as_family("gaussian"))

    @property
    def names(self) -> list[str]:
        """The coefficients' names, with the intercept first."""
        return list(self.layout.names)

    @property
    def terms(self) -> list[str]:
        """The terms' names, without the intercept."""
        return [term.name for term in self.layout.terms]

    @property
    def intercept(self) -> bool:
        """Whether the first coefficient is an intercept."""
        return self.layout.intercept

    @property
    def description(self) -> str:
        """The family, the link and any formula, in words."""
        origin = self.layout.origin
        formula = f": {origin.formula_spec.describe()}" if origin and self.terms else ""
        return f"{self.family.name} family, {self.family.link.name} link{formula}"

    @property
    def classes(self) -> list[Any] | None:
        """The classes of a categorical response, in the order of their codes. Else None."""
        return None if self.layout.classes is None else list(self.layout.classes)

    @property
    def groups(self) -> Any:
        """With `by`, each member's group: a value, or a tuple for several columns. Else None."""
        origin = self.layout.origin
        return None if origin is None or origin.groups is None else origin.groups.tolist()

    @property
    def segments(self) -> Segments | None:
        """With `by`, the start and size of each member's range of rows."""
        return None if self.layout.origin is None else self.layout.origin.segments

    @property
    def rank(self) -> int:
        """The number of batch axes."""
        return int(self.data.X.ndim) - 2

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch; () for one model."""
        return Members(self.data, (self.family, self.included_mask), self.segments, self.rank).shape

    @property
    def row_family(self) -> Family:
        """The family, specialised to single trials if there are no trials or weights."""
        has_single_trials = self.data.trials is None and self.data.weights is None
        return self.family.specialize_single_trials() if has_single_trials else self.family

    @property
    def coefficient_mask(self) -> Array:
        """The coefficients that each member has, as a mask with `rank` batch axes."""
        all_true = np.ones((1,) * self.rank + (len(self.layout.names),), bool)
        return all_true if self.included_mask is None else self.included_mask

    def find_aliased(self, coef: Array) -> Array:
        """A mask of the coefficients that are NaN although the model includes them."""
        is_nan = get_namespace(coef).isnan(coef)
        return is_nan if self.included_mask is None else is_nan & self.included_mask

    @property
    def kernel_config(self) -> KernelConfig:
        """The static arguments from which a kernel builds this model's design."""
        return KernelConfig(self.intercept, self.layout.blocks)

    def require_single_predictor(self, operation: str = "This operation") -> None:
        """Raise a `ValueError` if the model has several linear predictors."""
        if self.layout.blocks:
            raise ValueError(
                f"{operation} needs a model with one linear predictor, but this "
                f"{self.family.name} model has {len(self.layout.blocks)}."
            )

    def to_members(
        self, batched_args: PyTree, mesh: Any = None, *, allows_blocks: bool = False
    ) -> Members:
        """The data as `map_members` takes it, with `batched_args` that have the batch axes.

        A caller sets `allows_blocks` if its kernel builds the design from `kernel_config`.
        """
        if not allows_blocks:
            self.require_single_predictor()
        require_x64()
        require_unchanged(self.data, may_spot_check=self._is_original)
        return Members(self.data, batched_args, self.segments, self.rank, mesh=mesh)

    def __getitem__(self, key: Any) -> Self:
        """One member of a batch, or several, by NumPy's indexing."""
        shape, layout = self.batch_shape, self.layout
        if not shape:
            raise TypeError("This is a single model, not a batch, so it has no members.")
        parts = self.data, self.family, self.included_mask
        data, family, included_mask = arrays.index_members(parts, shape, key)
        for full, selected in zip(*map(jax.tree.leaves, (self.data, data)), strict=True):
            # A copy has no checksums, so its source is verified now.
            if is_borrowed(full) and not is_borrowed(selected):
                require_unchanged(_slice_member_range(full, shape, key))
        if (origin := layout.origin) is not None and origin.segments is not None:
            origin = origin.map_groups(lambda values: values[key])
            start, size = segments = Segments(*map(np.asarray, origin.segments or ()))
            origin = replace(origin, segments=segments)
            leading = (1,) * size.ndim
            data = jax.tree.map(lambda a: a.reshape(leading + a.shape[self.rank :]), self.data)
            if size.ndim == 0:
                data, rows = jax.tree.map(lambda a: a[start : start + size], (data, origin.rows))
                origin = replace(origin, rows=rows, groups=None, segments=None)
            layout = replace(layout, origin=origin)
        return self.replace(data=data, family=family, layout=layout, included_mask=included_mask)

    def __getstate__(self) -> dict[str, Any]:
        require_unchanged(self.data)
        return vars(self)

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"a Model is immutable; cannot set {name!r}")

    def _create_view(self) -> View:
        layout = self.layout
        properties = {"Rows": f"{self.data.X.shape[-2]:,}", "Batch": str(self.batch_shape or "no")}
        properties["Given"] = ", ".join(layout.labels.get(k, k) for k in self.data.get_vectors())
        columns = {"columns": [len(term.columns) for term in layout.terms]}
        return View(f"Model: {self.description}", self.terms, columns, properties)

    def __repr__(self) -> str:
        batch = f", batch {self.batch_shape}" if self.batch_shape else ""
        size = f"{self.data.X.shape[-2]} rows, {len(self.names)} coefficients"
        return f"<Model: {self.family!r}, {size}{batch}>"

    def tree_flatten(self) -> tuple[tuple[Any, ...], Layout]:
        # The caller's `jit` copies the arrays, and the copies have no checksums.
        if any(map(is_borrowed, jax.tree.leaves(self.data))) and _is_flattened_by_caller():
            require_unchanged(self.data)
        return (self.data, self.family, self.included_mask), self.layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, children: tuple[Any, ...]) -> Self:
        parts = dict(zip(("data", "family", "included_mask"), children, strict=True))
        return object.__new__(cls).replace(layout=layout, **parts)


def _is_flattened_by_caller() -> bool:
    """Whether `tree_flatten` was reached through JAX from code outside jaxdev."""
    frame = sys._getframe(2)
    while (package := frame.f_globals.get("__name__", "").split(".")[0]) == "jax" and frame.f_back:
        frame = frame.f_back
    return package != "jaxdev"


def append_model_axis(model: Model) -> Model:
    """`model` with a last batch axis of length 1. Nothing is copied."""
    layout, origin = model.layout, model.layout.origin
    if origin is not None and origin.segments is not None:
        origin = origin.map_groups(lambda values: values[..., None])
        layout = replace(layout, origin=origin)
    return arrays.append_batch_axis(model, model.rank).replace(layout=layout)
