"""Seeded batches of hard problems. Rows of weight 0 pad them all to one shape."""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

import jaxdev as jd
from soundness.arithmetic import Array
from soundness.cases import Case
from soundness.responses import draw_magnitudes, mix_members

MAX_ROW_COUNT = 24


class Problems(NamedTuple):
    """A batch, or one of its members."""

    X: Array
    y: Array
    weights: Array
    offset: Array

    def get_member(self, index: int) -> "Problems":
        """One problem, without its padding."""
        rows = self.weights[index] > 0
        X = self.X[index] if self.X.ndim == 3 else self.X
        return Problems(X[rows], *(part[index][rows] for part in self[1:]))

    def build_model(self, case: Case) -> jd.Model:
        return jd.Model(self.X, self.y, case.family, weights=self.weights, offset=self.offset)


def draw_designs(rng: Generator, count: int, columns: int, row_count: int = MAX_ROW_COUNT) -> Array:
    """Columns of size about 1: with outliers, ties, a rare level, or a near or exact copy."""
    shape = (count, row_count, columns)
    X = mix_members(rng, 0.2, rng.standard_t(1.5, shape), rng.normal(size=shape))
    X = mix_members(rng, 0.2, np.round(X), X)
    if columns > 1:
        X[..., 0] = mix_members(rng, 0.25, rng.random(shape[:2]) < 0.2, X[..., 0])
        perturbation = mix_members(rng, 0.9, draw_magnitudes(rng, X, -7, -1), 0)
        X[..., 2] = mix_members(rng, 0.25, X[..., 1] + perturbation * X[..., 2], X[..., 2])
    return X


def _draw_weights(rng: Generator, like: Array) -> Array:
    row_weights = mix_members(rng, 0.3, 10 ** rng.uniform(-3, 3, like.shape), 1.0)
    rows = mix_members(
        rng, 0.25, *rng.integers([[[2]], [[8]]], [[[8]], [[MAX_ROW_COUNT + 1]]], (2, len(like), 1))
    )
    return (
        row_weights
        * mix_members(rng, 0.15, draw_magnitudes(rng, like, -6, 6), 1)
        * (np.arange(MAX_ROW_COUNT) < rows)
    )


def _draw_offsets(rng: Generator, case: Case, y: Array) -> Array:
    """Offsets on the scale of the link, often about a level that the intercept must cancel."""
    size = abs(y).mean(1, keepdims=True)
    size = np.where(size > 0, size, 1.0)
    power = {"identity": 1, "sqrt": 0.5, "inverse": -1, "inverse_squared": -2}.get(case.link, 0)
    spread = rng.normal(size=y.shape) * draw_magnitudes(rng, y, -2, 0.5)
    if case.link == "identity" and len(case.boundaries) == 2:
        # Offsets that span more than 1 may leave no feasible coefficients.
        spread = np.clip(spread, -0.4, 0.4)
    level = mix_members(rng, 0.3, rng.normal(size=size.shape) * 30, 0)
    return mix_members(rng, 0.25, (spread + level) * size**power, 0)


def perturb_starts(coef: Array, seed: int = 0) -> Array:
    """Starts that are at an earlier answer, near it, at 0, or far off on either side."""
    rng = np.random.default_rng(seed)
    factor = rng.choice([1, 1, 1, 0, 0.5, 3, 30, -1], (len(coef), 1))
    jitter = mix_members(
        rng, 0.5, rng.normal(size=coef.shape) * draw_magnitudes(rng, coef, -8, 0), 0
    )
    return coef * factor * (1 + jitter)


def generate_problems(case: Case, count: int, seed: int = 0) -> Problems:
    """`count` problems that depend only on the case's name, `count` and `seed`."""
    rng = np.random.default_rng([seed, zlib.crc32(case.name.encode())])
    columns = 1 if isinstance(case.family, jd.Psychometric) else 3
    X = draw_designs(rng, 1 if case.is_shared else count, columns)
    slopes = rng.normal(size=(count, columns))
    slopes *= draw_magnitudes(rng, slopes, -1, 0.7)
    eta = (np.clip(X, -4, 4) * slopes[:, None]).sum(-1) + rng.normal(size=(count, 1))
    y, trials = case.draw(rng, eta)
    per_column = (len(X), 1, columns)
    X = (X + rng.choice([0, 0, 100], per_column)) * 10 ** rng.uniform(-8, 8, per_column)
    weights = _draw_weights(rng, y)
    # Firth's adjustment is for weights that count observations.
    weights = trials * (np.ceil(weights) if case.is_firth else weights)
    return Problems(X[0] if case.is_shared else X, y, weights, _draw_offsets(rng, case, y))
