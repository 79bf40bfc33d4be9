"""`designs=` and multinomial models: the combined array, its names and invalid input."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jaxdev as jd

X = np.arange(8.0).reshape(4, 2)
Y = np.array([1.0, 0, 2, 1])
Z = np.array([[3.0], [1], [4], [2]])
FRAME = pd.DataFrame({"a": X[:, 0], "z": Z[:, 0]})


def test_a_design_is_appended_under_prefixed_names():
    model = jd.Model(X, Y, intercept=False, designs={"scale": FRAME[["z"]]})
    assert model.names == ["x1", "x2", "scale~Intercept", "scale~z"]
    assert [term.columns for term in model.layout.terms] == [(0,), (1,), (3,)]
    assert model.terms == ["x1", "x2", "scale~z"]
    assert model.layout.index.equals(FRAME.index)
    assert_array_equal(model.data.X, np.hstack([X, Z]))
    assert not model.data.X.flags.writeable
    assert jd.Model(X, Y, designs={"scale": Z[:, :0]}).names[-1] == "scale~Intercept"


def test_a_multinomial_term_has_a_coefficient_for_each_class():
    model = jd.Model(X, Y, "multinomial")
    assert model.terms == ["x1", "x2"]
    assert [term.columns for term in model.layout.terms] == [(1, 4), (2, 5)]
    with pytest.raises(jd.DataError, match="`x2` must be finite, but row 2"):
        jd.Model(np.where(X == 5, np.inf, X), Y, "multinomial")


@pytest.mark.parametrize("designs", [Z, [Z], "scale", FRAME, {0: Z, "scale": Z}])
def test_designs_must_be_a_mapping_of_names(designs):
    with pytest.raises(ValueError, match="`designs` must map"):
        jd.Model(X, Y, designs=designs)


@pytest.mark.parametrize(
    ("design", "arguments", "message"),
    [
        (Z[:, 0], {}, r"`designs\['scale'\]` must have shape"),
        (None, {}, r"`designs\['scale'\]` must have shape"),
        (Z[:3], {}, "has 3 rows, but `X` has 4"),
        (np.where(Z == 4, np.inf, Z), {}, "`scale~x1` must be finite, but row 2"),
        (Z, {"X": np.where(X == 5, np.inf, X), "intercept": False}, "`x2` must be finite"),
        (Z * np.nan, {}, "every row has a missing value"),
        ({"g": list("abab")}, {}, "`g` must hold numbers"),
        (FRAME[::-1], {"X": FRAME}, "another order"),
        ({"z": FRAME.z[::-1]}, {"y": FRAME.a}, "another order"),
        (FRAME[["z", "z"]], {}, "several columns named `z`"),
        ({"Intercept": Y}, {}, r"'scale~Intercept'. Rename a column\.$"),
        (Z, {"names": ["a", "scale~x1"]}, "the name 'scale~x1'"),
        (np.ones((3, 4, 1)), {"X": np.ones((2, 4, 2))}, r"`X` \(2,\), `designs.*` \(3,\)"),
        (np.ones((3, 4, 1)), {"y": np.ones((2, 4))}, r"`y` \(2,\), `designs.*` \(3,\)"),
    ],
)
def test_an_invalid_design_is_rejected(design, arguments, message):
    with pytest.raises(jd.DataError, match=message):
        jd.Model(**{"X": X, "y": Y} | arguments, designs={"scale": design})


def test_a_traced_design_is_broadcast_with_a_concrete_one():
    model = jax.eval_shape(lambda Z: jd.Model(X, Y, designs={"scale": Z}), np.ones((3, 4, 1)))
    assert model.data.X.shape == (3, 4, 3)


def test_copying_a_shared_design_above_the_memory_limit_is_rejected(monkeypatch):
    monkeypatch.setattr("jaxdev.memory.get_memory_limit", lambda: 2**20)
    shared, responses = np.ones((100, 50)), np.ones((100, 100))
    assert jd.Model(shared, responses, designs={"scale": shared}).data.X.shape == (1, 100, 100)
    with pytest.raises(jd.DataError, match=r"shape \(100, 100, 51\).* copied for each member"):
        jd.Model(shared, responses, designs={"scale": responses[..., None]})
