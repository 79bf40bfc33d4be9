"""Encode the rows to predict as the `X`, offset and per-row columns that a model was fitted on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdev.arrays import Array, get_namespace
from jaxdev.errors import DataError, require_choice
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import Observations, get_offset_key
from jaxdev.model import Model, inputs, predictors


class PredictionRows(NamedTuple):
    """Rows to predict, in which an input that was not given is NaN."""

    #: None for the model's own rows.
    data: Observations | None
    #: An error message for each such input, by its name: "X", a parameter's or an array's.
    omitted: dict[str, str]

    def require_inputs(self, optional: Sequence[str] = ()) -> Observations | None:
        """`data`, or a `DataError` if an input is omitted that is not `optional`."""
        for name, message in self.omitted.items():
            if name not in optional:
                raise DataError(message)
        return self.data


def has_plain_mean(family: Family) -> bool:
    """Whether a prediction is a monotone function of one predictor, and of no per-row column."""
    return not (family.has_general_limits or family.has_custom_mean)


def _read_array_columns(
    new: Any,
    names: Sequence[str],
    all_names: Sequence[str],
    label: str,
    transform: Callable[[Array], Array] = lambda X: X,
) -> Array:
    """The columns `names` of `new`, which may hold `all_names` if the model is a submodel."""
    names, all_names = list(names), list(all_names or names)
    keys = new if isinstance(new, dict) else ()
    new_names = getattr(new, "column_names", getattr(new, "columns", keys))
    has_default_names = all_names == [f"x{k + 1}" for k in range(len(all_names))]
    is_by_name = not has_default_names or set(names) <= set(new_names)
    if len(all_names) == 1 and not inputs.is_table(new) and np.ndim(new) == 1:
        new = inputs.read_numbers(new, "new")[:, None]
    X = transform(inputs.read_design(new, names if is_by_name else None, name=label)[0])
    if X.shape[-1] == len(all_names) > len(names):
        X = X[..., np.flatnonzero(np.isin(all_names, names))]
    if names and X.shape[-1] != len(names):
        raise DataError(
            f"The new `{label}` has {X.shape[-1]} columns, but the model's has {len(names)}."
        )
    return X if names else X[..., :0]


def _split_column_names(names: Sequence[str], parameters: Sequence[str]) -> dict[str, list[str]]:
    """The names of the columns of `X` and of each parameter's design, without their prefixes."""
    result: dict[str, list[str]] = {key: [] for key in ("X", *parameters)}
    for name in names:
        prefix, _, rest = name.partition("~")
        key, name = (prefix, rest) if rest and prefix in parameters else ("X", name)  # noqa: PLW2901
        result[key].append(name)
    return result


def _get_design_widths(model: Model) -> dict[str, int]:
    """The column counts of the main design, as "X", and of each parameter's."""
    pairs = zip(model.family.predictors, model.layout.predictor_blocks, strict=True)
    return {p.name if p.has_own_design else "X": block.stop - block.start for p, block in pairs}


def _encode_arrays(model: Model, given: dict[str, Any]) -> tuple[dict[str, Array], dict[str, str]]:
    """The designs that were `given` for a model without a formula, and messages for the others."""
    layout, parameters = model.layout, predictors.list_design_names(model.family)
    names = _split_column_names(layout.column_names, parameters)
    all_names = _split_column_names(layout.parent_column_names or (), parameters)
    designs, omitted = {}, {}
    for key in names:
        label = "X" if key == "X" else f"designs[{key!r}]"
        if given.get(key) is not None:
            transform = [model.family.transform_design] * (key == "X")
            designs[key] = _read_array_columns(
                given[key], names[key], all_names[key], label, *transform
            )
        elif names[key]:
            argument = "`new`" if key == "X" else f"`designs={{{key!r}: ...}}`"
            omitted[key] = f"New rows lack the columns of `{label}`. Pass them as {argument}."
    row_counts = {design.shape[-2] for design in designs.values()}
    if len(row_counts) > 1:
        raise DataError(f"`new` and `designs` differ in their row counts: {sorted(row_counts)}.")
    return designs, omitted


def _encode_table(model: Model, table: Any) -> tuple[dict[str, Array], dict[str, str]]:
    """The designs whose variables `table` has, and messages for the others."""
    assert model.layout.origin is not None
    main, designs = model.layout.origin.formula_spec, {}
    omitted: dict[str, str] = {}
    specs = {"X": main} | main.parameters
    for key, width in _get_design_widths(model).items():
        if main.parameters and (message := specs[key].describe_absent_column(table)):
            omitted |= {key: message} if width or specs[key].parsed.offsets else {}
        else:
            designs[key] = specs[key].encode_design(table)[:, :width]
    return designs, omitted


def _read_vector(value: Any, name: str, row_count: int) -> Array:
    """`inputs.read_row_values`, in which a last axis of length 1 stands for every row."""
    array = inputs.read_numbers(value, name)
    if array.shape[-1:] in ((), (1,)):
        array = get_namespace(array).broadcast_to(array, (*array.shape[:-1], row_count))
    return inputs.read_row_values(array, name, row_count)


def _read_table(new: Any) -> Any:
    from jaxdev.model import tables  # noqa: PLC0415 - pandas is slow to import

    return tables.Table(tables.broadcast_scalars(new))


def _encode_new_rows(
    model: Model, new: Any, designs: dict[str, Any], options: dict[str, Any], names: list[str]
) -> PredictionRows:
    """`names` are the per-row arrays to read, if the model has them, beside the `options`."""
    origin, table, family = model.layout.origin, None, model.family
    if origin is None:
        matrices, omitted = _encode_arrays(model, designs | {"X": new})
        row_count = next(iter(matrices.values())).shape[-2]
    else:
        matrices, omitted = _encode_table(model, table := _read_table(new))
        row_count, spec = table.row_count, origin.formula_spec
        if "offset" not in options and not spec.has_offset_array and "X" not in omitted:
            options = options | {"offset": spec.encode_offset(table)}
        for key, part in spec.parameters.items():
            if part.parsed.offsets:
                offset = np.nan if key in omitted else part.encode_offset(table)
                options = options | {get_offset_key(key): offset}
    for key, width in _get_design_widths(model).items():
        if key not in matrices:
            matrices[key] = np.broadcast_to(np.nan, (row_count, width))

    vectors, fitted = {}, model.data.get_vectors()
    for name in dict.fromkeys(["offset", *names, *options]):
        value, label = options.get(name), model.layout.labels.get(name)
        if value is None and table is not None and name != "offset" and label and label in table:
            value = label
        if isinstance(value, str) and table is not None:
            value = table.get_column(value)
        if value is not None:
            vectors[name] = _read_vector(value, name, row_count)
        elif name in fitted and name != "weights":
            vectors[name], omitted[name] = np.full(row_count, np.nan), _describe_omitted(name)
    X = matrices.pop("X")
    others = {f"designs[{key!r}]": matrices[key] for key in predictors.list_design_names(family)}
    data = predictors.append_columns(Observations(X).replace_arrays(**vectors), others)
    return PredictionRows(data, omitted)


def _describe_omitted(name: str) -> str:
    if name == "offset":
        return (
            "The model has an offset, so new rows need one too: pass `offset=`, or offset=0 for "
            "none."
        )
    argument = "trials=" if name == "trials" else f"columns={{{name!r}: ...}}"
    return f"The model has `{name}`, so new rows need them too: pass `{argument}`."


def read_prediction_rows(
    model: Model,
    new: Any,
    designs: Mapping[str, Any] | None = None,
    columns: Mapping[str, Any] | None = None,
    **options: Any,
) -> PredictionRows:
    """The rows that the arguments of `Fit.predict` stand for. `options` are per-row arrays."""
    family = model.family
    designs = inputs.read_mapping(designs, "designs", '{"scale": Z}')
    designs = {name: design for name, design in designs.items() if design is not None}
    options = inputs.collect_row_options(columns, **options)
    if designs and model.layout.origin is not None:
        raise ValueError("A formula model takes no `designs`: it reads them from `new`.")
    for name in designs:
        require_choice("design", name, predictors.list_design_names(family))
    known = {"y", "offset", "weights", *(column.name for column in family.columns)}
    for name in options.keys() - known.difference(family.unsupported_options):
        raise DataError(f"{family!r} takes no `{name}`.")
    if new is not None or designs:
        names = ["weights", *(c.name for c in family.columns if c.name != "censored")]
        return _encode_new_rows(model, new, designs, options, names)
    if not options:
        return PredictionRows(None, {})
    if model.segments is not None:
        raise ValueError(f"With `by`, pass the new data along with the new `{min(options)}`.")
    data = model.to_members(None, allows_blocks=True).columns._replace(y=None, frequency=None)
    vectors = {k: _read_vector(a, k, data.X.shape[-2]) for k, a in options.items()}
    return PredictionRows(data.replace_arrays(**vectors), {})


def resolve_prediction_rows(model: Model, new: Any, offset: Any) -> Observations | None:
    """The complete rows to predict means for; None for the model's own."""
    if new is None or not has_plain_mean(model.family):
        return read_prediction_rows(model, new, offset=offset).require_inputs(optional=["trials"])
    options = {} if offset is None else {"offset": offset}
    return _encode_new_rows(model, new, {}, options, []).require_inputs()


def encode_new_rows(model: Model, new: Any, offset: Any) -> Observations:
    """The design and offset of new data. A given `offset` replaces the model's whole offset."""
    data = resolve_prediction_rows(model, new, offset)
    assert data is not None
    return data
