"""Models from arrays, tables and formulas, and errors that name the cause of invalid input."""

import decimal
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxdev as jd


@pytest.fixture
def table(rng):
    frame = pd.DataFrame(
        {"x": rng.normal(size=60), "k": rng.integers(1, 4, 60), "g": np.tile(list("cab"), 20)}
    )
    return frame.assign(
        y=frame.x + rng.normal(size=60), site=np.repeat(["p", "q", "r"], [8, 37, 15])
    )


def convert_to_polars(columns):
    return pytest.importorskip("polars").DataFrame(columns)


@pytest.mark.parametrize("convert", [dict, pd.DataFrame, convert_to_polars, pa.table])
def test_every_kind_of_table_gives_the_same_fit(convert, table):
    columns = table.to_dict("list")
    columns["g"][4], columns["k"][9], columns["g"][5], columns["g"][7] = None, None, " ", " a "
    columns["x"] = [decimal.Decimal(f"{value:.6f}") for value in columns["x"]]
    fit = jd.glm("y ~ x + g + C(k)", convert(columns))
    expected = smf.ols("y ~ x + g + C(k)", table.drop([4, 5, 9]).round({"x": 6})).fit()
    assert fit.names[:4] == ["Intercept", "x", "g[T.b]", "g[T.c]"]
    assert_allclose(np.sort(fit.coef), np.sort(expected.params), rtol=1e-9)
    assert (fit.nobs, fit.n_dropped, fit.model.terms) == (57, 3, ["x", "g", "C(k)"])


def test_declared_levels_keep_their_order(table):
    pl = pytest.importorskip("polars")
    ordered = table.assign(g=pd.Categorical(table.g, ["c", "z", "a", "b"]))
    enum = pl.from_pandas(table).with_columns(pl.col("g").cast(pl.Enum(["c", "z", "a", "b"])))
    for data in (ordered, pa.table(ordered), enum):
        assert jd.Model.from_formula("y ~ g", data).names == ["Intercept", "g[T.a]", "g[T.b]"]


def test_formulas_resolve_quoted_names_and_the_callers_constants(table):
    shift = 3.0  # noqa: F841 - the formula reads it
    data = table.rename(columns={"x": "body mass"}).assign(k=(table.k * 50_000).astype("int32"))
    model = jd.Model.from_formula("y ~ I(`body mass` - shift) + I(k**2)", data.set_axis([0] * 60))
    assert_allclose(model.data.X, np.column_stack([table.x - 3, (table.k * 5e4) ** 2]))
    assert jd.Model.from_formula("y ~ .", table, weights="k", by="site").terms == ["x", "g"]


def test_binomial_responses_agree(table):
    data = table.assign(ok=table.y > 0, word=np.where(table.y > 0, "yes", "no"))
    for formula in ("ok ~ x", "word ~ x", "I(y > 0) ~ x", "cbind(ok, 1 - ok) ~ x"):
        assert_allclose(jd.Model.from_formula(formula, data, "binomial").data.y, data.ok)
    assert_allclose(jd.Model(data[["x"]], data.word, "binomial").data.y, data.ok)


def test_prediction_repeats_transforms_and_offsets(table):
    fit = jd.glm("y ~ poly(x, 3) + g + offset(np.log(k))", table)
    new = table.iloc[[7, 3, 3]].assign(x=lambda t: t.x.mask([False, False, True]))
    assert_allclose(fit.predict(new), [*fit.fitted[[7, 3]], np.nan])
    assert_allclose(fit.predict(new, offset=0), fit.predict(new) - np.log(new.k))
    with pytest.raises(jd.DataError, match=r"`g` holds the level 'new' in row 0"):
        fit.predict(new.assign(g="new"))
    with pytest.raises(jd.DataError, match="`x` is text"):
        fit.predict(new.assign(x="1,5"))
    with pytest.raises(jd.DataError, match="offset"):
        jd.glm("y ~ poly(x, 3) + g", table, offset=np.ones(60)).predict(new)


def test_rows_of_zero_weight_add_no_levels(table):
    weights = 1.0 * (table.g != "a")
    model = jd.Model.from_formula("y ~ center(x) + g", table, weights=weights)
    assert model.names == ["Intercept", "center(x)", "g[T.c]"]
    assert_allclose(
        model.data.X[table.g == "b", 0], (table.x - table.x[weights > 0].mean())[table.g == "b"]
    )


def test_by_fits_uneven_groups_in_sorted_order(table):
    data = table.sample(frac=1, random_state=0)
    data.loc[data.site == "r", "y"] = np.nan
    with pytest.warns(jd.FitWarning, match="1 with invalid data"):
        fits = jd.glm("y ~ x", data, by="site")
    assert (fits.model.groups, fits.n_dropped.tolist()) == (["p", "q", "r"], [0, 0, 15])
    for i, site in enumerate("pq"):
        expected = smf.ols("y ~ x", data[data.site == site]).fit()
        assert_allclose(fits.table().loc[site, "se"], expected.bse)
        assert_allclose(
            [fits.loglik[i], fits.null_deviance[i]], [expected.llf, expected.centered_tss]
        )
        assert_allclose(fits[i].fitted, expected.fittedvalues)
    assert np.isnan(fits.fitted).sum(1).tolist() == [29, 0, 37]
    assert "INVALID_DATA" in fits[2].summary()
    assert jd.Model.from_formula("y ~ x", table, by=["site", "g"]).groups[1] == ("p", "b")


@pytest.mark.parametrize(
    ("formula", "absent_level", "changed_names"),
    [
        ("y ~ g", "a", "Intercept, g[T.b], g[T.c]"),
        ("y ~ g", "b", None),
        ("y ~ C(g, contr.sum)", "c", "Intercept, C(g, contr.sum)[S.a], C(g, contr.sum)[S.b]"),
        ("y ~ I(g != 'a') + I(g == 'b')", "a", "Intercept, I(g != 'a')"),
    ],
)
def test_a_level_absent_from_a_group_is_reported_and_not_predicted(
    table, formula, absent_level, changed_names
):
    data, new = table[(table.site != "p") | (table.g != absent_level)], {"g": list("abc")}
    with pytest.warns(jd.FitWarning, match="1 with aliased") as caught:
        fits = jd.glm(formula, data, by="site")
    message = str(caught[0].message)
    assert (
        f"{changed_names} have another meaning in: p." in message
        if changed_names
        else "\n" not in message
    )
    assert ["another meaning" in fits[i].summary() for i in (0, 1)] == [bool(changed_names), False]
    means = data.groupby(["site", "g"]).y.mean().unstack()
    assert_allclose(fits.predict(new), means)
    assert_allclose(fits.predict_interval(new).mean(-1), means)
    assert_allclose(fits[0].predict(new), means.loc["p"])


def test_an_invalid_group_has_no_baselines_to_warn_of(table):
    data = table[(table.site != "p") | (table.g != "a")]
    with pytest.warns(jd.FitWarning, match="1 with invalid data") as caught:
        jd.glm("y ~ g", data.assign(y=data.y.where(data.site != "p", np.inf)), by="site")
    assert "another meaning" not in str(caught[0].message)


def test_new_rows_are_matched_by_level_and_by_name(table):
    fit = jd.glm("y ~ k", table.assign(k=pd.Categorical(table.k)))
    assert_allclose(fit.predict({"k": [1, 2, 3]}), table.groupby("k").y.mean())
    X = table[["x", "k"]].set_axis(["x1", "x2"], axis=1)
    fit = jd.fit(jd.Model(X, table.y))
    assert_allclose(fit.predict(X[["x2", "x1"]]), fit.fitted)


def test_boolean_sums_and_frequencies_follow_r(table):
    data = table.assign(a=table.x > 0, b=table.y > 0, word=np.where(table.y > 0, "Yes", "no"))
    model = jd.Model.from_formula("word ~ I(a + b)", data, "binomial")
    assert_allclose([model.data.y, model.data.X[:, 0]], [data.b, 1 * data.a + data.b])
    weighted = jd.Model.from_formula("y ~ scale(x)", table, frequency="k")
    repeated = jd.Model.from_formula("y ~ scale(x)", table.loc[table.index.repeat(table.k)])
    assert_allclose(np.repeat(weighted.data.X, table.k, 0), repeated.data.X)


X = np.arange(8.0).reshape(4, 2)
Y = np.array([1.0, 0, 2, 3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": Y}, r"x\[:, None\]"),
        ({"y": Y[:3]}, "4 rows"),
        ({"y": Y[:, None]}, "last axis"),
        ({"X": np.ones((3, 4, 2)), "y": np.ones((2, 4))}, "do not broadcast"),
        ({"X": X[:0], "y": Y[:0]}, "empty"),
        ({"y": np.ones((0, 4))}, "empty"),
        ({"y": Y * np.nan}, "empty"),
        ({"X": np.where(X == 5, np.inf, X)}, "`x2` must be finite, but row 2"),
        ({"X": [[np.inf, -np.inf], *X[1:]]}, "`x1` must be finite"),
        ({"offset": [0, 0, 0, -np.inf]}, "`offset` must be finite, but row 3"),
        ({"weights": [1, -1, 1, 1]}, "`weights` must be zero or more, but row 1"),
        ({"y": -Y, "family": "poisson"}, "zero or more"),
        ({"family": "gamma"}, "positive.*row 1"),
        ({"family": "binomial"}, "`trials`"),
        ({"y": Y / 4, "family": "binomial"}, "`weights`"),
        ({"y": Y / 4, "family": "binomial", "trials": 4}, "whole count"),
        ({"family": "binomial", "trials": 2}, "holds 3 of 2 trials"),
        ({"family": "poisson", "trials": 3}, "binomial"),
        ({"y": list("abab")}, "must hold numbers"),
        ({"y": Y * 1j}, "complex"),
        ({"names": ["a"]}, "2 columns"),
        ({"family": "poison"}, "Did you mean 'poisson'"),
    ],
)
def test_invalid_arrays_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        jd.Model(**{"X": X, "y": Y} | arguments)


@pytest.mark.parametrize(
    ("formula", "changes", "message"),
    [
        ("y ~ X", {}, "Unknown column 'X'. Did you mean 'x'"),
        ("y ~ np.log(dose)", {}, "Unknown column 'dose'"),
        ("y ~ I(k^2)", {}, "not a power"),
        ("y ~ x +", {}, "Cannot read"),
        ("x + k", {}, "response ~ predictors"),
        ("y ~ np.log(x - 9)", {}, r"`np.log\(x - 9\)` is undefined in row 0"),
        ("y ~ np.log(k * 0)", {}, "must be finite"),
        ("g ~ x", {}, "`g` must hold numbers"),
        ("cbind(k, k) ~ x", {}, "binomial"),
        ("y ~ g", {"g": ["1,5", "2,5"] * 30}, "`g` is text, but mostly numbers"),
        ("y ~ g", {"g": ["Yes", "no", "yes"] * 20}, "letter case"),
        ("y ~ g", {"g": pd.date_range("2020", periods=60)}, "dates"),
        ("y ~ g", {"g": "a"}, "`g` has only one level"),
        ("y ~ x", {"x": np.nan}, "`x` has no values"),
    ],
)
def test_invalid_formulas_and_columns_are_rejected(formula, changes, message, table):
    with pytest.raises(jd.DataError, match=message):
        jd.glm(formula, table.assign(**changes))


@pytest.mark.parametrize(
    "option", [{"tol": -1}, {"max_iter": 0}, {"start": [1.0]}, {"solver": "irls"}, {"wieghts": "k"}]
)
def test_invalid_options_are_rejected(option, table):
    with pytest.raises(ValueError, match=next(iter(option))):
        jd.glm("y ~ x", table, **option)


def test_calls_need_64_bit_mode():
    model = jd.Model(X, Y)
    with jax.enable_x64(False), pytest.raises(ValueError, match="64-bit"):
        jd.fit(model)


ARRAY_SCRIPT = """
import sys
import jaxdev as jd

X, y = [[0.0], [1.0], [2.0], [3.0]], [1, 0, 1, 1]
jd.Model(X, y, "binomial", weights=[1, 2, 1, 1]), jd.Model(X, y, designs={"scale": X})
fit = jd.fit(jd.Model(X, y))
fit.coef, fit.se, fit.pvalues
print(*{"pandas", "formulaic", "narwhals", "optax", "tqdm"} & set(sys.modules))
"""


def test_fitting_arrays_imports_no_table_or_optional_library():
    result = subprocess.run([sys.executable, "-c", ARRAY_SCRIPT], capture_output=True, check=True)
    assert result.stdout.strip() == b""


@pytest.mark.parametrize("trials", [None, 1])
def test_the_padding_of_observers_with_single_trials_is_absent(trials, monkeypatch):
    monkeypatch.setattr(sys.modules[jd.psychometric.__module__], "fit", lambda model: model)
    model = jd.psychometric([[1, 2], [1, 2, 3]], [[0, 1], [0, 1, 1]], trials)
    assert model.data.is_absent().sum(1).tolist() == [1, 0]
