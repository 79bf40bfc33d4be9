"""Selection by brute force, with every candidate fitted from scratch by NumPy or statsmodels."""

import functools
import itertools

import numpy as np
import statsmodels.api as sm
from scipy import stats


class ReferenceSearch:
    """`terms` maps each name to its columns; `a:b` needs `a` and `b`."""

    def __init__(self, terms, y, family=None, *, weights=None, offset=0.0, intercept=True):
        self.terms, self.y, self.family = terms, np.asarray(y, float), family
        self.weights = np.ones(len(y)) if weights is None else weights
        self.offset, self.intercept = offset + np.zeros(len(y)), intercept
        self.fit = functools.cache(self._fit)

    @classmethod
    def from_arrays(cls, X, y, family=None, **options):
        return cls({f"x{k + 1}": X[:, [k]] for k in range(X.shape[1])}, y, family, **options)

    def _fit(self, names):
        """The log-likelihood, deviance and rank."""
        row_count, sqrt_weights = len(self.y), np.sqrt(self.weights)[:, None]
        X = np.column_stack(
            [np.ones((row_count, int(self.intercept))), *(self.terms[a] for a in names)]
        )
        basis, values, _ = np.linalg.svd(
            sqrt_weights * X / (1e-300 + abs(X).max(0)), full_matrices=False
        )
        basis = basis[:, values > 1e-12]
        if self.family is not None:
            fit = sm.GLM(self.y, basis, self.family, offset=self.offset).fit(tol=1e-11)
            return fit.llf, fit.deviance, basis.shape[1]
        target = sqrt_weights[:, 0] * (self.y - self.offset)
        rss = np.square(target - basis @ (basis.T @ target)).sum()
        return (
            np.log(sqrt_weights).sum() - row_count / 2 * (np.log(2 * np.pi * rss / row_count) + 1),
            rss,
            basis.shape[1],
        )

    def compute_score(self, names, criterion):
        loglik, _, rank = self.fit(frozenset(names))
        row_count, k = len(self.y), rank + (self.family is None)
        if criterion == "aicc":
            return (
                2 * k * row_count / (row_count - k - 1) - 2 * loglik
                if row_count > k + 1
                else np.inf
            )
        return k * {"aic": 2, "bic": np.log(row_count)}[criterion] - 2 * loglik

    def compute_pvalue(self, first, second, *, dispersion):
        reduced, full = (self.fit(terms) for terms in sorted([first, second], key=len))
        reduction, df = reduced[1] - full[1], full[2] - reduced[2]
        if not dispersion:
            return stats.chi2.sf(reduction, df)
        df_resid = len(self.y) - full[2]
        return stats.f.sf(reduction / df / (full[1] / df_resid), df, df_resid)

    def is_model(self, names):
        return all(set(name.split(":")) <= set(names) for name in names)

    def sort_terms(self, names):
        return [name for name in self.terms if name in names]

    def _list_moves(self, current, direction, keep):
        drops = [a for a in self.sort_terms(current) if a not in keep and direction != "forward"]
        adds = [a for a in self.terms if a not in current and direction != "backward"]
        return ([a for a in part if self.is_model(current ^ {a})] for part in (drops, adds))

    def run_stepwise(self, criterion, direction, keep=(), max_steps=np.inf):
        """R's `step`: the terms at the end, and those that moved."""
        current, path = frozenset(keep if direction == "forward" else self.terms), []
        while len(path) < max_steps:
            drops, adds = self._list_moves(current, direction, keep)
            aliased = [a for a in drops if self.fit(current - {a})[2] == self.fit(current)[2]]
            scores = {
                a: round(self.compute_score(current ^ {a}, criterion), 8) for a in drops + adds
            }
            best = aliased[-1] if aliased else min(scores, key=scores.get, default=None)
            if not aliased and (
                best is None or scores[best] > self.compute_score(current, criterion) - 1e-7
            ):
                break
            current ^= {best}
            path.append(best)
        return self.sort_terms(current), path

    def run_pvalue_stepwise(self, direction, *, dispersion, alpha=0.05):
        current = frozenset(() if direction == "forward" else self.terms)
        while True:
            drops, adds = self._list_moves(current, direction, ())
            pvalues = {
                a: self.compute_pvalue(current, current ^ {a}, dispersion=dispersion)
                for a in drops + adds
            }
            moves = sorted((a for a in drops if pvalues[a] > alpha), key=pvalues.get, reverse=True)
            moves += sorted((a for a in adds if pvalues[a] < alpha), key=pvalues.get)
            if not moves:
                return self.sort_terms(current)
            current ^= {moves[0]}

    def list_best_subsets(self, criterion, max_size=None, keep=(), per_size=1):
        """The best (score, terms) of each size."""
        rows = []
        for size in range(len(keep), 1 + (len(self.terms) if max_size is None else max_size)):
            models = filter(self.is_model, itertools.combinations(self.terms, size))
            scored = [
                (self.compute_score(a, criterion), list(a)) for a in models if set(keep) <= set(a)
            ]
            rows += sorted(scored, key=lambda row: round(row[0], 7))[:per_size]
        return rows


def simulate_regression(rng, batch_shape=(), row_count=60, column_count=6):
    """Correlated columns, with small or zero coefficients."""
    X = rng.normal(size=(*batch_shape, row_count, column_count)) + 0.7 * rng.normal(
        size=(*batch_shape, row_count, 1)
    )
    eta = X @ np.resize([0.6, 0.0, -0.3, 0.0, 0.15, 0.0], column_count)
    return X, eta, eta + rng.normal(size=eta.shape)


FORMULA = "y ~ x + g + z + w + x:g + x:z"


def simulate_experiment(rng, row_count=120):
    """A table for `FORMULA` with its predictor as `eta`, and the columns of its terms."""
    x, z, w = rng.normal(size=(3, row_count))
    g = rng.permutation(np.arange(row_count) % 3)
    dummies = np.eye(3)[g][:, 1:]
    terms = {"x": x, "g": dummies, "z": z, "w": w, "x:g": x[:, None] * dummies, "x:z": x * z}
    eta = 0.3 * x * (g == 2) + 0.2 * z + 0.1 * x * z
    table = {"x": x, "g": np.array(list("abc"))[g], "z": z, "w": w, "eta": eta}
    return table | {"y": eta + rng.normal(size=row_count)}, terms
