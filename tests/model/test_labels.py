"""A Series of clusters or folds is aligned with the model's rows by its index."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jaxdev as jd
from jaxdev.model.labels import encode_labels

TABLE = pd.DataFrame(
    {
        "y": [0, 1, np.nan, 3, 4, 5],
        "x": np.arange(6.0),
        "g": list("baabba"),
        "id": [2, 0, 1, 1, 0, 2],
    },
    index=[14, 11, 15, 10, 13, 12],
)
BUILDERS = {
    "formula": lambda: jd.Model.from_formula("y ~ x", TABLE),
    "groups": lambda: jd.Model.from_formula("y ~ x", TABLE, by="g"),
    "one group": lambda: jd.Model.from_formula("y ~ x", TABLE, by="g")[1],
    "frame": lambda: jd.Model(TABLE[["x"]], TABLE.y.to_numpy()),
    "response": lambda: jd.Model(np.ones((6, 1)), TABLE.y),
    "dict": lambda: jd.Model({"x": TABLE.x}, TABLE.y.to_numpy()),
    "member": lambda: jd.Model(TABLE[["x"]], [TABLE.y, TABLE.y])[1],
    "pickled": lambda: pickle.loads(pickle.dumps(jd.Model(TABLE[["x"]], TABLE.y))),
}


@pytest.mark.parametrize("kind", BUILDERS)
def test_labels_align_by_index(kind):
    model = BUILDERS[kind]()
    expected = encode_labels(model, TABLE.id.to_numpy(), "cluster")
    longer = pd.concat([pd.Series([7], [99]), TABLE.id])
    for labels in (TABLE.id.sort_index(), TABLE.dropna().id[::-1], longer):
        if len(labels) >= len(TABLE) or model.layout.origin is not None:
            assert_array_equal(encode_labels(model, labels, "cluster"), expected)
    assert_array_equal(encode_labels(model, TABLE.id.reset_index(drop=True), "cluster"), expected)


def test_ambiguous_indexes_are_refused():
    repeated = TABLE.set_axis([0, 0, 1, 1, 2, 2])
    with pytest.raises(jd.DataError, match="another order"):
        encode_labels(jd.Model(repeated[["x"]], repeated.y), repeated.id[::-1], "cluster")
    renumbered = TABLE.reset_index(drop=True)
    subset = renumbered[2:].reset_index(drop=True)
    with pytest.raises(jd.DataError, match="one label per row"):
        encode_labels(jd.Model(subset[["x"]], subset.y), renumbered.id, "cluster")


def test_jit_returns_each_models_own_index():
    identity = jax.jit(lambda model: model)
    for table in (TABLE, TABLE[::-1]):
        assert identity(jd.Model(table[["x"]], table.y)).layout.index.equals(table.index)
