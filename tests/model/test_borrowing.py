"""A change to any value of a large array, which a model uses in place, is an error."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jaxdev as jd
from jaxdev.arrays import is_traced
from jaxdev.execution.transfers import allocate_aligned
from jaxdev.model import inputs, validation

LAYOUTS = {
    "contiguous": lambda array: array,
    "fortran": np.asfortranarray,
    "columns": lambda array: array[:, 1:],
    "reversed": lambda array: array[::-2],
    "float32": lambda array: array.astype(np.float32)[1:],
    "int8": lambda array: (10 * np.nan_to_num(array)).astype(np.int8),
}


@pytest.fixture(autouse=True)
def _use_small_blocks(monkeypatch):
    monkeypatch.setattr(inputs, "COPY_LIMIT_BYTES", 1000)
    monkeypatch.setattr(validation, "_BLOCK_BYTES", 8 * 1021 * 3)


def assert_rejected(function, *args):
    with pytest.raises(jd.DataError, match="has been changed"):
        function(*args)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_edit_is_detected(layout, rng):
    X = rng.normal(size=(9001, 5))
    X[::7, 2] = np.nan
    X = LAYOUTS[layout](X)
    model, original = jd.Model(X, np.zeros(len(X))), X.copy()
    assert np.shares_memory(model.data.X, X)
    for row in (0, 1234, len(X) - 2):
        pair = [row, row + 1]
        for edited in (X[pair[::-1]], -X[pair], X[pair] + np.eye(2, X.shape[1], dtype=X.dtype)):
            model.to_members(None)
            X[pair] = edited
            assert_rejected(model.to_members, None)
            X[pair] = original[pair]


def test_unused_columns_of_the_same_memory_may_change(rng):
    table = rng.normal(size=(500, 3))
    model = jd.Model(table[:, 1:], np.zeros(500))
    table[:, 0] = 0
    assert_array_equal(model.replace().to_members(None).columns.X, table[:, 1:])


def test_derived_models_are_checked(rng):
    X, y = rng.normal(size=(40, 500, 2)), rng.normal(size=500)
    model = jd.Model(X, y)
    member, unaffected, mapped = model[30], model[0], jax.tree.map(lambda leaf: leaf, model)
    X[30, 7, 1] = np.nextafter(X[30, 7, 1], np.inf)
    for derived in (member, mapped, model.replace(), model[25:]):
        assert_rejected(derived.to_members, None)
    assert_rejected(model.__getitem__, np.array([29, 30]))
    assert_rejected(pickle.dumps, model)
    assert_array_equal(unaffected.to_members(None).columns.X, X[0])
    y[3] = 0
    assert_rejected(unaffected.to_members, None)


def test_a_refilled_buffer_is_rejected_at_its_first_use(rng):
    X = rng.normal(size=(500, 2))
    model = jd.Model(X, np.zeros(500))
    X[:] = 1
    assert_rejected(jd.fit, model)


def test_a_new_model_is_read_once_for_its_checksums(rng, monkeypatch):
    X, y, sizes = rng.normal(size=(4, 50_000, 2)), np.zeros(50_000, bool), []
    monkeypatch.setattr(validation, "_compute_checksum", lambda block: sizes.append(block.nbytes))
    model = jd.Model(X, y)
    assert not is_traced(model)
    model.to_members(None)
    assert sum(sizes) < 1.1 * (X.nbytes + y.nbytes)


def test_pandas_memory_is_checked_or_copied(rng):
    table = pd.DataFrame(rng.normal(size=(500, 3)), columns=["x", "y", "w"]).abs()
    from_arrays = jd.Model(table[["x"]], table.y)
    from_formula = jd.Model.from_formula("y ~ x + offset(w)", table, weights="w")
    expected = jax.tree.map(np.copy, from_formula.data)
    from_arrays.to_members(None)
    table.iloc[7] = 0.5
    jax.tree.map(assert_array_equal, from_formula.to_members(None).columns, expected)
    if from_arrays.data.y[7] == 0.5:
        assert_rejected(from_arrays.to_members, None)


def test_jit_outputs_do_not_alias_the_input():
    # JAX reads an aligned array in place.
    X = allocate_aligned((500, 2))
    model = jd.Model(X, np.zeros(500))
    identity = jax.jit(lambda model: model)
    outputs = jax.block_until_ready([identity(model), jax.jit(lambda: model)()])
    X[7] = 1
    assert_rejected(identity, model)
    for output in outputs:
        assert not np.asarray(output.data.X).any()
