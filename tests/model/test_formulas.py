"""Formulas mean what they do in R and formulaic, and keep that meaning after fitting."""

import functools
import math
import pickle
import types

import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix
from numpy.testing import assert_allclose, assert_array_equal

import jaxdev as jd
from jaxdev.inference.new_rows import encode_new_rows
from jaxdev.model import formula_spec

TABLE = pd.DataFrame(
    {
        "y": [1.0, 3, 2, np.nan, 5, 4, 8, 6, 9, np.nan],
        "x": [4.0, 1, 7, 2, 9, 3, 8, 5, 6, 20],
        "g": list("abcabcabca"),
        "f": [1, 3, 2, 1, 4, 1, 2, 5, 1, 2],
    }
)
IS_COMPLETE = TABLE.y.notna()
EXPONENT = 1


def build_model(formula, data=TABLE, family="gaussian", scope=None, **options):
    return jd.Model.from_formula(formula, data, family, scope={"pd": pd} | (scope or {}), **options)


def predict_design(model, new):
    return encode_new_rows(model, new, None).X


@pytest.mark.parametrize(
    "term", ["C(pd.cut(x, [0, 4, 8]))", "pd.cut(x, [0, 4, 8])", "np.where(x > 8, None, x > 4)"]
)
def test_a_missing_computed_level_drops_its_row(term):
    model = build_model(f"y ~ C({term})" if "where" in term else f"y ~ {term}")
    assert_array_equal(model.data.X[:, 0], TABLE.x[IS_COMPLETE & (TABLE.x <= 8)] > 4)
    assert model.layout.origin.dropped_count == 3
    assert_array_equal(predict_design(model, {"x": [9, 5, 1]}), [[np.nan], [1], [0]])


def test_a_missing_computed_response_is_dropped():
    model = build_model("pd.cut(x, [0, 4, 8]) ~ 1", family="binomial")
    assert_array_equal(model.data.y, TABLE.x[TABLE.x <= 8] > 4)
    assert model.layout.success_level == "(4, 8]"


@pytest.mark.parametrize(
    ("response", "expected"),
    [("ok", "wrong"), ("C(ok, levels=['wrong', 'correct'])", "correct"), ("I(x > 4)", None)],
)
def test_the_success_level_is_recorded(response, expected):
    data = TABLE.assign(ok=np.where(TABLE.x > 4, "correct", "wrong"))
    model = build_model(f"{response} ~ f", data, "binomial", by="g")
    assert pickle.loads(pickle.dumps(model[0])).layout.success_level == expected
    assert jd.Model(data[["x"]], data.ok, "binomial").layout.success_level == "wrong"


@pytest.mark.parametrize(
    "name",
    [
        *["1", "0", "Intercept", "log", "C", "I", "scale", "np", "pd", "yield", "log(x)", "x:f"],
        *["dose (\u00b5g)", "\u00b5g", "m\u00b2", "\u4f53\u91cd", "e\u0301", "it's"],
    ],
)
def test_any_header_names_its_column(name):
    values = TABLE.x**2 + 1
    data = TABLE[["y", "x", "f"]].assign(**{name: values})
    terms = f"`{name}` + log(x) + I(scale(np.log(`{name}`))) + C(pd.cut(x, [0, 4, 20])) + x:f"
    model = build_model(f"y ~ {terms}", data)
    logs = np.log(values)
    expected = [
        values,
        np.log(data.x),
        (logs - logs.mean()) / logs.std(),
        data.x > 4,
        data.x * data.f,
    ]
    assert_allclose(model.data.X.T, np.array(expected)[:, IS_COMPLETE])
    assert_allclose(predict_design(model, data).T, expected)
    assert model.intercept
    assert len(set(model.names)) == 6
    assert_array_equal(build_model("y ~ .", data).data.X[:, 2], values[IS_COMPLETE])
    assert_array_equal(build_model(f"y ~ 0 + `{name}`", data).data.X[:, 0], values[IS_COMPLETE])
    assert build_model(f"log(`{name}`) ~ .", data).terms == ["y", "x", "f"]


def test_similar_names_remain_distinct():
    names = ["a b", "a.b", "\u00b5", "\u03bc"]
    data = {name: np.arange(4.0) ** power for power, name in enumerate(names, 1)} | {"y": range(4)}
    model = build_model("y ~ center(`a b`) + center(`a.b`) + center(\u00b5) + center(\u03bc)", data)
    assert_allclose(predict_design(model, dict.fromkeys(names, 0)), [[-1.5, -3.5, -9, -24.5]])


def test_the_callers_functions_replace_built_in_ones():
    scope = {"scale": lambda x: x / 10, "C": lambda x: x + 273, "log": np.log10, "exp": math.exp}
    model = build_model("y ~ scale(x) + C(x) + log(x) + exp(x) + I(x * I)", scope=scope | {"I": 2})
    assert_allclose(predict_design(model, {"x": 100}), [[10, 373, 2, math.exp(100), 200]])


@pytest.mark.parametrize("dtype", [object, "category"])
@pytest.mark.parametrize("term", ["g.map(dose)", "log(g.map(dose))", "g.apply(lambda v: dose[v])"])
def test_text_mapped_to_numbers_is_numeric(term, dtype):
    dose = {"a": 1, "b": 2, "c": 7}
    model = build_model(f"y ~ {term}", TABLE.astype({"g": dtype}), scope={"dose": dose})
    transform = np.log if "log" in term else np.asarray
    assert_allclose(model.data.X[:, 0], transform(TABLE.g[IS_COMPLETE].map(dose)))
    assert_allclose(predict_design(model, {"g": ["c"]}), transform([[7]]))


def test_new_rows_take_the_declared_order_of_levels():
    data = TABLE.assign(g=pd.Categorical(TABLE.g, list("cab"), ordered=True))
    model = build_model("y ~ I(g.cat.codes) + I(g > 'c')", data)
    assert_array_equal(predict_design(model, {"g": ["b", "c"]}), [[2, 1], [0, 0]])


# R: attr(terms(y ~ x %in% g), "term.labels"), and so on.
@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("x %in% g", ["g:x"]),
        ("g + x %in% g", ["g", "g:x"]),
        ("x %in% (g + f)", ["g:f:x"]),
        ("f * x %in% g", ["f", "g:x", "f:g:x"]),
    ],
)
def test_nesting_adds_no_main_effect(right, expected):
    assert build_model(f"y ~ {right}").terms == expected


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("lag(x)", TABLE.x.shift()),
        ("lag(y)", TABLE.y.shift()),
        ("x.diff()", TABLE.x.diff()),
        ("np.cumsum(x)", TABLE.x.cumsum()),
        ("I(x - x[0])", TABLE.x - 4),
        ("x.rank()", TABLE.x.rank()),
        ("x.duplicated()", 0 * TABLE.x),
        ("I(x - x.mean())", TABLE.x - 6.5),
        ("{x.groupby(g).shift()}", TABLE.groupby("g").x.shift()),
        ("{x.groupby(g).rolling(2).sum().droplevel(0)}", TABLE.x + TABLE.x.shift(3)),
    ],
)
def test_expressions_see_the_rows_that_are_dropped(term, expected):
    model = build_model(f"y ~ {term}")
    assert_allclose(model.data.X[:, 0], expected[IS_COMPLETE].dropna())
    with pytest.raises(jd.DataError, match="depends on the other rows"):
        predict_design(model, TABLE)


def test_order_dependent_terms_accept_weights_but_not_frequency():
    weighted = build_model("y ~ x.cumsum()", weights=TABLE.f - 1)
    assert_allclose(weighted.data.X[:, 0], TABLE.x.cumsum()[IS_COMPLETE])
    grouped = build_model("y ~ {x.groupby(g).cumsum()}", by="g")
    assert_allclose(grouped[1].data.X[:, 0], [1, 10, 15])
    for options, message in [({"by": "g"}, "across the groups"), ({"frequency": "f"}, "order")]:
        with pytest.raises(jd.DataError, match=message):
            build_model("y ~ x.cumsum()", **options)
    with pytest.raises(jd.DataError, match="must be whole"):
        build_model("y ~ x.rank()", frequency=TABLE.f / 2)


def test_new_rows_cannot_move_a_statistic_that_fitting_did_not_expose():
    model = build_model("y ~ x.clip(upper=9 * x.median())")
    assert_array_equal(predict_design(model, {"x": [3.0]}), [[3]])
    with pytest.raises(jd.DataError, match="depends on the other rows"):
        predict_design(model, {"x": np.zeros(50)})


def test_an_expression_may_fill_missing_values():
    model = build_model("x ~ y.fillna(0) + y.isna()")
    assert_array_equal(model.data.X.T, [TABLE.y.fillna(0), ~IS_COMPLETE])
    assert_array_equal(predict_design(model, {"y": [None]}), [[0, 1]])


@pytest.mark.parametrize(
    "right",
    [
        "bs(x, df=5) + scale(x)",
        "cr(x, df=3, constraints='center') + cc(x, df=3)",
        "0 + poly(x, 2):C(g, contr.sum) + standardize(x) + poly(f, 2, raw=True)",
        "bs(x, df=4, include_intercept=True) + 2:x + C(g, levels=['c', 'b', 'a'])",
    ],
)
def test_transforms_agree_with_formulaic_when_rows_are_dropped(right, monkeypatch):
    monkeypatch.setattr(formula_spec, "_ENCODED_BLOCK_SIZE", 40)
    model, expected = build_model(f"y ~ {right}"), model_matrix(f"y ~ {right}", TABLE).rhs
    assert model.names == list(expected.columns)
    assert_allclose(model.data.X, expected.to_numpy()[:, model.intercept :], atol=1e-13)


# R: predict(ns(x, df = 3), 6), and so on.
@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("ns(x, df=3)", [0.0255976099, 0.6214851339, -0.3371412233]),
        ("ns(np.maximum(x, 5), df=3)", [-0.2484230718, 0.6740947514, -0.3577136489]),
        ("bs(np.maximum(x, 5), df=5)", [0.1428571429, 0.7891848265, 0.0668499747, 0.001108056, 0]),
        ("ns(np.minimum(x, 6.5), df=3)", [0.4189299376, 0.3033992987, 0.2504387187]),
        ("bs(x, knots=[8, 3])", [0.0326530612, 0.6562456562, 0.2924161615, 0.0186851211, 0]),
    ],
)
def test_knots_are_those_of_r(term, expected):
    assert_allclose(predict_design(build_model(f"y ~ {term}"), {"x": 6}), [expected], atol=1e-9)


@pytest.mark.parametrize(
    "term",
    [
        "ns(x, df=4) + bs(x, df=6) + poly(x, 3) + scale(x) + cr(x, df=3, constraints='center')",
        "x.rank() + I(x - x.mean()) + ns(x, knots=np.quantile(x, [0.3, 0.6]))",
    ],
)
def test_frequency_is_repetition(term):
    weighted = build_model(f"y ~ {term}", frequency="f")
    repeated = build_model(f"y ~ {term}", TABLE.loc[TABLE.index.repeat(TABLE.f)])
    assert_allclose(
        np.repeat(weighted.data.X, TABLE.f[IS_COMPLETE], 0), repeated.data.X, atol=1e-13
    )


def test_frequency_of_any_size_sets_knots_and_centers():
    frequency, mean = TABLE.f * 1e12, np.average(TABLE.x, weights=TABLE.f)
    X = build_model("y ~ center(x) + poly(x, 1) + ns(x, df=3)", frequency=frequency).data.X
    centered = TABLE.x - mean
    assert_allclose(X[:, 0], centered[IS_COMPLETE])
    assert_allclose(X[:, 1], centered[IS_COMPLETE] / np.sqrt(frequency @ centered**2))
    assert_allclose(X[:, 2:], build_model("y ~ ns(x, knots=[5, 8])").data.X)


def raise_to_global_exponent(x):
    return x**EXPONENT


def test_predictions_keep_the_variables_of_the_fit(monkeypatch):
    cap, settings, shifts = 50, types.SimpleNamespace(factor=2), np.array([1.0])

    def clip(x):
        return np.minimum(x, cap) * settings.factor

    scope = {
        "clip": np.vectorize(clip),
        "power": functools.partial(raise_to_global_exponent),
        "shifts": shifts,
    }
    model = build_model("y ~ clip(x) + power(x) + I(x + shifts[0])", scope=scope)
    cap, settings.factor, shifts[0] = 60, 3, 5
    monkeypatch.setitem(globals(), "EXPONENT", 2)
    for copy in (model, pickle.loads(pickle.dumps(model))):
        assert_array_equal(predict_design(copy, {"x": [100.0]}), [[100, 100, 101]])


def test_a_change_outside_the_snapshot_is_rejected(tmp_path):
    path = tmp_path / "exponent.txt"
    path.write_text("1")
    model = build_model("y ~ power(x)", scope={"power": lambda x: x ** int(path.read_text())})
    path.write_text("2")
    with pytest.raises(jd.DataError, match="no longer gives the values"):
        predict_design(model, {"x": [2.0]})


@pytest.mark.parametrize("right", ["a", "C(a) + x", "b * c * d"])
def test_a_design_above_the_memory_limit_is_rejected(right, monkeypatch):
    monkeypatch.setattr("jaxdev.memory.get_memory_limit", lambda: 2**30)
    rows = np.arange(200_000)
    data = {"y": rows, "x": rows, "a": pd.Categorical(rows % 20_000)}
    data |= {
        name: pd.Categorical(rows % size) for name, size in zip("bcd", (97, 89, 83), strict=True)
    }
    with pytest.raises(jd.DataError, match=r"dense design of 200,000 x .* widest term"):
        build_model(f"y ~ {right}", data)


def test_a_prediction_above_the_memory_limit_is_rejected(monkeypatch):
    model = build_model("y ~ g * x")
    monkeypatch.setattr("jaxdev.memory.get_memory_limit", lambda: 2**20)
    with pytest.raises(jd.DataError, match="dense design of 100,000 x 6"):
        predict_design(model, {"g": "a", "x": np.zeros(100_000)})
