"""A formula rejects new rows once an attribute of the caller's module or class has changed."""

import pickle
import sys
import types

import numpy as np
import pytest

import jaxdev as jd
from jaxdev.model.tables import Table

TABLE = {"y": np.arange(6.0), "x": np.linspace(1, 5, 6)}
LIMIT = 10.0
config = types.ModuleType("config_of_formula")


class Settings:
    limit = 10.0
    call_count = 0

    def __call__(self, values):
        Settings.call_count += 1
        return np.minimum(values, LIMIT)

    def clip(self, values):
        return np.minimum(values, self.limit)


def clip_by_module(values):
    return np.minimum(values, config.limit)


settings = Settings()


def build_row(model):
    return model.layout.origin.formula_spec.encode_design(Table({"x": [50.0]}))


@pytest.mark.parametrize(
    "term",
    ["clip_by_module(x)", "settings(x)", "settings.clip(x)", "np.minimum(x, Settings.limit)"],
)
def test_changed_attribute_is_detected_beyond_the_fitted_rows(term, monkeypatch):
    monkeypatch.setattr(config, "limit", 10.0, raising=False)
    model = jd.Model.from_formula(f"y ~ {term}", TABLE)
    assert build_row(model) == build_row(pickle.loads(pickle.dumps(model))) == 10
    monkeypatch.setattr(config, "limit", 20.0)
    monkeypatch.setattr(Settings, "limit", 20.0)
    monkeypatch.setattr(sys.modules[__name__], "LIMIT", 20.0)
    with pytest.raises(jd.DataError, match="has changed"):
        build_row(model)
