"""Missing values inside an expression, against columns computed by hand under R's rules."""

import numpy as np
import pandas as pd
import pytest

import jaxdev as jd
from jaxdev.model.tables import Table

rng = np.random.default_rng(5)
TABLE = pd.DataFrame(rng.normal(size=(30, 3)), columns=["y", "x", "z"])
TABLE["g"] = np.resize(["a", "b", "c"], 30)
TABLE.loc[[4, 11], "x"] = np.nan
TABLE.loc[7, "g"] = None
x, z, g = TABLE.x, TABLE.z, TABLE.g


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(x.diff() > 0)", (x.diff() > 0).where(x.diff().notna())),
        ("C(lag(x) > 0)", (x.shift() > 0).where(x.shift().notna())),
        ("np.where(z.diff().gt(0), 'up', 'down')", (z.diff() > 0).where(z.index > 0)),
        ("I(g != g.shift())", pd.Series(1, g.index).mask(g.index.isin([0, 7, 8]))),
        ("I(g.map({'a': 1, 'b': 5}) > 2)", g.map({"a": 0, "b": 1})),
        ("I(pd.cut(z, [-1, 0, 9], labels=['l', 'h']) == 'h')", (z > 0).where(z > -1)),
        ("I((z > 0) & (np.log(z) < 0))", (z > 0) & (z < 1)),
        ("np.where(x.isna(), 2, x > 0)", (1 * (x > 0)).mask(x.isna(), 2)),
        ("I(center(z) * x)", (z - z.mean()) * x),
        ("I((z > z.median()) * x)", (z > z.median()) * x),
        ("I(center(x > 0) * z)", ((x > 0) - (x.dropna() > 0).mean()).where(x.notna()) * z),
    ],
)
def test_expression_follows_r_on_missing_operands(term, expected):
    model = jd.Model.from_formula(f"y ~ {term}", TABLE)
    np.testing.assert_allclose(model.data.X[:, 0], expected.dropna().astype(float))
    np.testing.assert_array_equal(model.data.y, TABLE.y[expected.notna()])


def test_comparison_with_a_missing_level_is_nan_on_new_rows():
    model = jd.Model.from_formula("y ~ I(g.map({'a': 1, 'b': 5}) > 2)", TABLE)
    design = model.layout.origin.formula_spec.encode_design(Table({"g": ["b", "c", "a"]}))
    np.testing.assert_array_equal(design[:, 0], [1, np.nan, 0])


@pytest.mark.parametrize("frequency", [1 / 30, 1e-4])
def test_equal_fractional_frequencies_give_the_unweighted_knots_and_scale(frequency):
    formula = "y ~ ns(z, 4) + scale(z)"
    model = jd.Model.from_formula(formula, TABLE, frequency=np.full(30, frequency))
    expected = jd.Model.from_formula(formula, TABLE).data.X
    np.testing.assert_allclose(model.data.X, expected, atol=1e-12)
