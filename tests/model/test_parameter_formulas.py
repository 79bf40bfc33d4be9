"""`formulas=`, censoring, per-row columns and class responses: arrays, names and invalid input."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jaxdev as jd
from jaxdev.inference.new_rows import encode_new_rows
from jaxdev.model.predictors import select_terms

TABLE = pd.DataFrame(
    {
        "y": [1.0, 2, 4, 3, 6, 5],
        "x": [0.0, 1, 2, 3, 4, 5],
        "z": [3.0, 1, 4, 1, 5, 9],
        "g": list("abcabc"),
        "event": [1, 0, 1, 1, 0, 1],
    }
)
X = TABLE[["x"]].to_numpy()
SHIFTED = jd.family(lambda y, mu, lower: -((y - lower - mu) ** 2), columns=["lower"])


def build_model(formula, family="gaussian", changes=None, **options):
    return jd.Model.from_formula(formula, TABLE.assign(**changes or {}), family, **options)


def test_a_parameter_has_its_own_columns_terms_and_margins():
    model = build_model("y ~ x * z", formulas={"scale": "scale ~ g + x"})
    scale_names = ["scale~Intercept", "scale~g[T.b]", "scale~g[T.c]", "scale~x"]
    assert model.names == ["Intercept", "x", "z", "x:z", *scale_names]
    assert model.terms == ["x", "z", "x:z", "scale~g", "scale~x"]
    assert [term.columns for term in model.layout.terms[3:]] == [(5, 6), (7,)]
    assert model.layout.terms[-1].factors == {"scale~x"}
    assert model.description.endswith("y ~ x * z, scale ~ g + x")
    assert_array_equal(model.data.X[:, 3:], np.c_[TABLE.g == "b", TABLE.g == "c", TABLE.x])
    restored = pickle.loads(pickle.dumps(model))
    assert_array_equal(encode_new_rows(restored, TABLE[::-1], None).X, model.data.X[::-1])


def test_parameters_are_in_the_order_of_aux():
    model = build_model("y ~ 1", jd.Hurdle("gamma"), formulas={"zero": "~ x", "shape": "~ 0 + z"})
    assert model.names == ["Intercept", "shape~z", "zero~Intercept", "zero~x"]
    assert_array_equal(model.data.X, TABLE[["z", "x"]])


def test_a_dot_in_a_parameter_formula_skips_the_response():
    model = build_model("Surv(y, event) ~ 1", formulas={"scale": "~ ."}, weights="z")
    assert model.terms == ["scale~x", "scale~g"]


def test_a_row_that_any_formula_lacks_leaves_all_of_them():
    changes = {"z": [3, 1, np.nan, 1, 5, np.nan], "event": [np.nan, 0, 1, 1, 0, 1]}
    model = build_model("Surv(y, event) ~ g", changes=changes, formulas={"scale": "~ z"})
    assert model.names == ["Intercept", "g[T.b]", "scale~Intercept", "scale~z"]
    assert_array_equal(model.layout.origin.rows, [1, 3, 4])
    assert_array_equal(model.data.columns["censored"], [1, 0, 1])


def test_columns_and_offsets_follow_their_rows_into_groups():
    model = build_model("y ~ x", SHIFTED, columns={"lower": "z"}, by="g")
    assert_array_equal(model[1].data.columns["lower"], [1, 5])
    model = build_model("y ~ x", formulas={"scale": "~ offset(2 * z)"}, by="g")
    assert_array_equal(model[2].data.list_offsets(model.family)[1], [8, 18])


def test_censoring_codes_have_batch_axes_and_may_be_traced():
    model = jax.eval_shape(lambda codes: jd.Model(X, TABLE.y, censored=codes), np.zeros((3, 6)))
    assert model.batch_shape == (3,)
    codes = np.array([[0, 1, 0, 0, -1, 0], [2] * 6])
    assert_array_equal(jd.Model(X, TABLE.y, censored=codes)[0].data.columns["censored"], codes[0])


@pytest.mark.parametrize(
    "event", [TABLE.event, TABLE.event == 1, TABLE.event + 1, ["TRUE", "FALSE", "TRUE"] * 2]
)
def test_events_are_read_in_each_coding(event):
    model = build_model("Surv(y, event) ~ x", changes={"event": event})
    assert_array_equal(model.data.columns["censored"], 1 - TABLE.event)
    assert_array_equal(model.data.y, TABLE.y)


@pytest.mark.parametrize(
    ("column", "classes", "codes"),
    [
        (list("cabcab"), ["a", "b", "c"], [2, 0, 1] * 2),
        ([10.0, 2, 5, 10, 2, np.nan], [2, 5, 10], [2, 0, 1, 2, 0]),
        (pd.Categorical(list("cabcab"), list("xcyba")), ["c", "b", "a"], [0, 2, 1] * 2),
    ],
)
def test_classes_follow_the_levels_that_occur(column, classes, codes):
    model = build_model("y ~ x", "multinomial", {"y": column})
    assert model.classes == classes
    assert model.names == [f"{k}~{name}" for k in classes[1:] for name in ("Intercept", "x")]
    assert model.layout.column_names == ("x",)
    assert_array_equal(model.data.y, codes)


def test_arrays_may_hold_levels_and_n_classes_keeps_an_empty_one():
    assert jd.Model(X, list("cabcab"), "multinomial").classes == ["a", "b", "c"]
    levels = pd.Categorical(list("cabcab"), list("abcd"))
    assert jd.Model(X, levels, jd.Multinomial(4)).classes == ["a", "b", "c", "d"]


def test_an_ordinal_model_has_contrasts_and_no_intercept():
    model = build_model("y ~ g + x", "ordinal")
    assert model.names == ["g[T.b]", "g[T.c]", "x"]
    assert [term.columns for term in model.layout.terms] == [(0, 1), (2,)]
    assert jd.Model(X, [0, 1, 2] * 2, "ordinal").names == ["x1"]
    with pytest.warns(jd.FitWarning, match="alphabetical order: high, low, medium"):
        build_model("y ~ x", "ordinal", {"y": ["low", "medium", "high"] * 2})


def test_selected_terms_keep_their_predictors():
    model = build_model("y ~ g + x", formulas={"scale": "~ x + z"})
    layout, column_mask = select_terms(model.layout, [False, True, False, True])
    expected = build_model("y ~ x", formulas={"scale": "~ z"})
    assert layout.origin.formula_spec.describe() == "y ~ x, scale ~ z"
    for name in ("names", "terms", "blocks"):
        assert getattr(layout, name) == getattr(expected.layout, name)
    assert_array_equal(model.data.X[:, column_mask], expected.data.X)
    new = encode_new_rows(model.replace(layout=layout), TABLE[["x", "z"]], None)
    assert_array_equal(new.X, expected.data.X)


@pytest.mark.parametrize(
    ("formula", "family", "changes", "options", "message"),
    [
        ("y ~ x", "gaussian", {}, {"formulas": {"sigma": "~ z"}}, "`sigma` is not a.* scale"),
        ("y ~ x", "gaussian", {}, {"formulas": "~ z"}, "`formulas` must map"),
        ("y ~ x", "gaussian", {}, {"formulas": {"scale": "y ~ z"}}, "like '~ z', not 'y ~ z'"),
        ("y ~ x", "gaussian", {}, {"formulas": {"scale": "~ y"}}, "`y`, which is the response"),
        ("y ~ x", "gaussian", {}, {"formulas": {"scale": "~ zz"}}, "Unknown column 'zz'"),
        ("y ~ 1", "gaussian", {}, {"formulas": {"scale": "~ log(x)"}}, r"scale~log\(x\)`.* row 0"),
        ("y ~ x", "gaussian", {}, {"censored": "z"}, "`z` must be 0 .* row 0 .* holds 3"),
        ("y ~ x", "poisson", {}, {"censored": "event"}, "continuous family"),
        ("Surv(y, event) ~ x", "gaussian", {}, {"censored": 0}, "not by both"),
        ("Surv(x, event) ~ z", "weibull", {}, {}, r"`Surv\(x, event\)` must be a positive.* row 0"),
        ("Surv(y, x) ~ z", "gaussian", {}, {}, r"`Surv\(y, x\)` must be coded.* row 2"),
        ("Surv(y, g) ~ z", "gaussian", {}, {}, "status == 'dead'"),
        ("Surv(x, y, event) ~ z", "gaussian", {}, {}, "takes a time and an event"),
        ("g ~ x", "multinomial", {"g": "a"}, {}, "`g` has only one class: row 0 .* 'a'"),
        ("g ~ x", "ordinal", {}, {"weights": [0, 1, 0, 0, 1, 0]}, "one class: row 1 .* 'b'"),
        ("g ~ 0 + x", "ordinal", {}, {}, "cannot remove the intercept"),
        ("y ~ x", jd.Multinomial(3), {}, {}, "`y` has 6 classes"),
        ("y ~ x", "ordinal", {"y": [1, 2, np.inf] * 2}, {}, "`y` must be finite, but row 2"),
        ("y ~ x", SHIFTED, {}, {}, "needs the per-row array"),
        (
            "y ~ x",
            SHIFTED,
            {"z": np.inf},
            {"columns": {"lower": "z"}},
            "`z` must be finite.* row 0",
        ),
        ("y ~ x", "gaussian", {}, {"columns": {"lower": "z"}}, "'lower', which .* does not read"),
        ("y ~ x", "gaussian", {}, {"columns": {"weights": "z"}}, "another argument"),
    ],
)
def test_invalid_input_names_its_cause(formula, family, changes, options, message):
    with pytest.raises(ValueError, match=message):
        build_model(formula, family, changes, **options)


@pytest.mark.parametrize("family", ["multinomial", jd.Multinomial(3), "ordinal"])
def test_arrays_of_one_class_are_rejected(family):
    with pytest.raises(jd.DataError, match=r"`y` has only one class: row 1 .* holds 2"):
        jd.Model(X, [np.nan] + [2] * 5, family)


def test_a_per_row_aux_array_is_not_a_batch_axis():
    def create_family(lower):
        return jd.family(lambda y, mu, lower: -((y - lower - mu) ** 2), aux={"lower": lower})

    with pytest.raises(jd.DataError, match=r"columns=\['lower'\]"):
        jd.Model(X, TABLE.y, create_family(X[:, 0]))
    assert jd.Model(X, TABLE.y, create_family(X)).batch_shape == (6, 1)
