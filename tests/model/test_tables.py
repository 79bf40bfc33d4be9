"""Tables of every library give the same model, or an error that names the cause."""

import datetime as dt
import decimal
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
from formulaic import model_matrix
from numpy.testing import assert_allclose, assert_array_equal

import jaxdev as jd
from jaxdev.inference.new_rows import encode_new_rows
from jaxdev.model.labels import encode_labels

build_model = jd.Model.from_formula
Y = np.arange(7.0)


def import_polars():
    return pytest.importorskip("polars")


def convert_to_every_library(table):
    repeated_index = np.arange(len(table))[::-1] // 2
    return [
        table,
        import_polars().from_arrow(table),
        table.to_pandas().set_axis(repeated_index),
        table.to_pandas(types_mapper=pd.ArrowDtype),
        table.to_pydict(),
    ]


def read_with_every_library(text):
    readers = (pd.read_csv, import_polars().read_csv, pyarrow.csv.read_csv)
    return [read(io.BytesIO(text.encode())) for read in readers]


def create_column_with_null(low, middle, high, arrow_type=None):
    return pa.array([middle, low, high, None, low, high, middle], arrow_type)


@pytest.mark.parametrize(
    "column",
    [
        create_column_with_null(1, 2, 10, pa.int8()),
        create_column_with_null(*map(decimal.Decimal, ["0.10", "1.25", "2.00"])),
        create_column_with_null("a", "b", "c", pa.string_view()),
        create_column_with_null(b"a", b"b", b"c"),
        create_column_with_null(*(dt.date(2024, 1, day) for day in (1, 2, 3))),
        create_column_with_null(
            *(dt.datetime(2024, 1, day) for day in (1, 2, 3)), pa.timestamp("ns")
        ),
        create_column_with_null(0, 3600, 2 * 10**7, pa.timestamp("s", "Europe/Berlin")),
        create_column_with_null(*map(dt.timedelta, (1, 2, 3))),
    ],
    ids=lambda column: str(column.type),
)
def test_labels_of_every_type_agree_across_libraries(column):
    table = pa.table({"y": Y, "the label": column})
    tables, codes = convert_to_every_library(table), np.array([1, 0, 2, 0, 2, 1])
    models = [build_model("y ~ C(`the label`)", data) for data in tables]
    for model, data in zip(models, tables, strict=True):
        assert model.names == models[0].names
        assert_array_equal(model.data.X, np.eye(3)[codes, 1:])
        assert_array_equal(encode_labels(model, data["the label"], "cluster"), codes)
        assert_array_equal(build_model("y ~ 1", data, by="the label").data.y, [[1, 4, 0, 6, 2, 5]])
        for new in convert_to_every_library(table.slice(2, 1)):
            assert_array_equal(encode_new_rows(model, new, None).X, [[0, 1]])


def test_long_identifiers_with_a_null_remain_distinct():
    table = pa.table({"y": Y, "id": create_column_with_null(2**60, 2**60 + 1, 2**60 + 2)})
    arrow, polars, as_floats, arrow_backed, lists = convert_to_every_library(table)
    for data in (arrow, polars, arrow_backed, lists):
        assert build_model("y ~ 1", data, by="id").groups == [2**60, 2**60 + 1, 2**60 + 2]
    with pytest.raises(jd.DataError, match="lost their last digits"):
        build_model("y ~ 1", as_floats, by="id")


def test_dictionaries_are_sorted_unless_an_order_was_chosen():
    strings = create_column_with_null("a", "b", "c ").dictionary_encode()
    encoded = pa.table({"y": Y, "g": strings})
    for data in (
        encoded,
        import_polars().from_arrow(encoded),
        encoded.to_pandas(types_mapper=pd.ArrowDtype),
    ):
        assert build_model("y ~ g", data).names[1:] == ["g[T.b]", "g[T.c]"]
    assert build_model("y ~ g", pa.table(encoded.to_pandas())).names[1:] == ["g[T.a]", "g[T.c]"]
    X = Y[:3, None]
    answers = pa.array(["yes", "no", None]).dictionary_encode()
    assert_array_equal(jd.Model(X, answers, "binomial").data.y, [1, 0, np.nan])
    with pytest.raises(jd.DataError, match="could be the success"):
        jd.Model(X, pa.array(["well", "ill", "ill"]).dictionary_encode(), "binomial")


def test_a_spreadsheets_file_gives_the_clean_model():
    rows = ["\ufeffok , body mass,arm,smoker,,", "yes,1.5,a,TRUE,,", "no,2.5, b,false ,,"]
    rows += ["no,3,,TRUE,,", "yes,4,b ,True,,", "no,5,a,FALSE,,", ",,,,,", ",,,,,"]
    for data in read_with_every_library("\r\n".join(rows)):
        model = build_model("ok ~ .", data, "binomial")
        assert model.names == ["Intercept", "body mass", "arm[T.b]", "smoker"]
        assert_array_equal(model.data.X, [[1.5, 0, 1], [2.5, 1, 0], [4, 1, 1], [5, 0, 0]])
        assert_array_equal(model.data.y, [1, 0, 1, 0])


@pytest.mark.parametrize("mark", ["NA", "#N/A", "-"])
def test_a_missing_value_marker_never_becomes_a_level(mark):
    tables = read_with_every_library(f"y,g\n1,a\n2,b\n3,{mark}\n4,a\n")
    if mark != "-":
        assert build_model("y ~ g", tables.pop(0)).names == ["Intercept", "g[T.b]"]
    for data in tables:
        for formula, by in [("y ~ g", None), ("y ~ C(g)", None), ("y ~ 1", "g")]:
            with pytest.raises(jd.DataError, match=f"`g`, row 2 .* '{mark}', which may mean"):
                build_model(formula, data, by=by)
        with pytest.raises(jd.DataError, match="`folds`, row 2"):
            jd.lasso_cv(build_model("y ~ I(y**2)", data), folds=data["g"])
    declared = build_model("y ~ g", {"y": Y[:2], "g": pd.Categorical(["b", mark], ["b", mark])})
    assert_array_equal(encode_new_rows(declared, {"g": [mark]}, None).X, [[1]])


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("2024-01-{}", "dates"),
        ("{}/01/2024", "dates"),
        ("{}.1.24", "dates"),
        ("{}-Jan-24", "dates"),
        ("Monday, January {}, 2024", "dates"),
        ("2024-01-{}T09:30:00+01:00", "dates"),
        ("20{}-03", "dates"),
        ("9:{} PM", "dates"),
        ("{} days 00:00:00", "dates"),
        ("{}%", "mostly numbers"),
        ("1\u202f0{},5", "mostly numbers"),
        ("($1,0{})", "mostly numbers"),
        ("P{}", "identifiers"),
    ],
)
def test_dates_numbers_and_identifiers_as_text_are_rejected(pattern, message):
    data = {"y": np.arange(22.0), "v": [pattern.format(k) for k in range(10, 32)]}
    with pytest.raises(jd.DataError, match=f"`v` .*{message}"):
        build_model("y ~ v", data)
    assert len(build_model("y ~ C(v)", data).names) == 22


@pytest.mark.parametrize(
    "levels", [["+", "-"], ["10-19", "20-29"], ["May", "June"], ["None", "Na"], ["1st", "2nd"]]
)
def test_levels_that_resemble_dates_or_markers_are_accepted(levels):
    assert build_model("y ~ g", {"y": Y[:4], "g": levels * 2}).names[1] == f"g[T.{max(levels)}]"


def test_dot_excludes_the_index_and_rejects_identifiers():
    data = pd.DataFrame({"y": Y, "x": Y**2}, index=[3, 1, 4, 0, 5, 9, 2])
    assert build_model("y ~ .", pa.table(data)).terms == ["x"]
    for saved in read_with_every_library(data.to_csv()):
        with pytest.raises(jd.DataError, match="no header"):
            build_model("y ~ .", saved)
    assert build_model("y ~ . - `Unnamed: 0`", pd.read_csv(io.StringIO(data.to_csv()))).terms == [
        "x"
    ]
    repeated = {"y": np.arange(90.0), "id": [f"P{k // 3}" for k in range(90)]}
    assert len(build_model("y ~ id", repeated).names) == 30
    with pytest.raises(jd.DataError, match="identifiers"):
        build_model("y ~ .", repeated)


def test_an_index_in_another_order_is_refused():
    data = pd.DataFrame({"y": Y, "x": Y**2, "w": Y + 1})
    shuffled = data.iloc[::-1]
    assert_array_equal(build_model("y ~ x", shuffled, weights=shuffled.w).data.weights, shuffled.w)
    for call in (
        lambda: build_model("y ~ x", shuffled, weights=data.w),
        lambda: build_model("y ~ x", {"y": data.y, "x": shuffled.x}),
        lambda: jd.Model(shuffled[["x"]], data.y),
        lambda: jd.Model(Y[:, None], shuffled.y, weights=data.w),
    ):
        with pytest.raises(jd.DataError, match="another order"):
            call()


def test_groups_of_several_columns_ignore_the_index():
    data = pd.DataFrame({"y": Y[:4], "g": list("abab"), "k": [2, 2, 1, 1]}, index=[3, 0, 1, 2])
    model = build_model("y ~ 1", data, by=["g", "k"])
    assert model.groups == [("a", 1), ("a", 2), ("b", 1), ("b", 2)]
    assert_array_equal(model.data.y, [[2, 0, 3, 1]])


def test_absent_rows_may_hold_any_string():
    data = {"ok": ["no", "yes", "refused", "no"], "g": ["a", "b", "?", "a"], "w": [1, 2, 0, 1]}
    from_table = build_model("ok ~ g", data, "binomial", weights="w")
    from_arrays = jd.Model(Y[:4, None], data["ok"], "binomial", weights=data["w"])
    for model in (from_table, from_arrays):
        assert_array_equal(model.data.y, [0, 1, np.nan, 0])
    assert_array_equal(encode_labels(from_table, ["q", "p", None, "q"], "cluster"), [1, 0, 0, 1])


@pytest.mark.parametrize("right", ["x + g + b + h", "0 + x + g + h", "1", "0 + b"])
def test_additive_designs_match_formulaic(right):
    data = pd.DataFrame({"y": Y, "x": Y**2, "b": Y > 2})
    data = data.assign(
        g=pd.Categorical(list("cabbacc")), h=pd.Categorical(list("uvuvuvv"), [*"vu"])
    )
    model, expected = build_model(f"y ~ {right}", data), model_matrix(right, data)
    assert model.names == list(expected.columns)
    assert_array_equal(model.data.X, expected.to_numpy(float)[:, model.intercept :])
    assert_array_equal(encode_new_rows(model, data[4:5], None).X, model.data.X[4:5])


CURVE = {"y": Y, "x": [1.0, 2, 4, 5, 7, 8, 12], "g": list("abcabca")}


# R: predict(ns(x, df = 3), 15), and so on.
@pytest.mark.parametrize(
    ("term", "x", "expected"),
    [
        ("ns(x, df=3)", 15.0, [-0.887596899225, 0.507751937984, 1.379844961240]),
        ("ns(x, knots=[5])", 3.0, [0.299716517388, -0.173059083858]),
        ("bs(x, df=4)", 6.0, [0.255017709563, 0.491819868443, 0.250246970099, 0.002915451895]),
        ("poly(x, 2)", 15.0, [1.018402109750, 1.870087183769]),
        ("scale(x)", 15.0, [(15 - 39 / 7) / np.std(CURVE["x"], ddof=1)]),
        ("exp10(x)", 2.0, [100]),
        ("np.where(x > 4, x, 0)", 6.0, [6]),
        ("C(g, contr.sum)", 0.0, [-1, -1]),
        ("C(g, contr.helmert)", 0.0, [0, 2]),
    ],
)
def test_one_new_row_is_transformed_as_in_r(term, x, expected):
    model = build_model(f"y ~ {term}", CURVE)
    assert_allclose(encode_new_rows(model, {"x": x, "g": "c"}, None).X, [expected], atol=1e-11)


@pytest.mark.parametrize("term", ["I(x - x.mean())", "I(x > np.median(x))", "offset(x / max(x))"])
def test_expressions_of_a_whole_column_do_not_predict(term):
    with pytest.raises(jd.DataError, match="depends on the other rows"):
        encode_new_rows(build_model(f"y ~ g + {term}", CURVE), CURVE, None)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ poly(x, 7)", "distinct values"),
        ("y ~ a b", "`a b` in backticks"),
        ("y ~ log(a.b)", "`a.b` in backticks"),
        ("y ~ log(yield)", "Q\\('yield'\\)"),
        ("y ~ factor(g)", "Use C"),
        ("y ~ C(one)", "only one level"),
    ],
)
def test_misleading_formulas_are_rejected(formula, message):
    with pytest.raises(jd.DataError, match=message):
        build_model(formula, CURVE | {"a b": Y, "a.b": Y**2, "yield": Y, "one": [1] * 7})


def test_psychometric_errors_use_the_callers_names():
    with pytest.raises(jd.DataError, match=r"`k` must be .* holds 7 of 5 trials"):
        jd.psychometric([1, 2, 3], [1, 7, 4], 5)
    with pytest.raises(jd.DataError, match="`n` must be zero or more"):
        jd.psychometric([1, 2, 3], [1, 2, 4], [5, -5, 5])
