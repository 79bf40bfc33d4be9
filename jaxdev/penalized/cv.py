"""`lasso_cv`: assign rows to folds, and score each fold's path on the rows that it holds out."""

import functools
import inspect
import math
import numbers
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdev import arrays
from jaxdev.arrays import Array, PyTree, divide_safely, expand_batch_dims, get_namespace, is_traced
from jaxdev.engine.status import Status, emit_fit_warning, has_maximum
from jaxdev.errors import require_choice
from jaxdev.execution import Block, vmap_sequentially
from jaxdev.inference.members import get_max_row_count
from jaxdev.model import Model
from jaxdev.model.model import append_model_axis
from jaxdev.numerics import samplers, streams
from jaxdev.penalized import problem
from jaxdev.penalized.kernel import TraceMode, map_blocks, solve_member
from jaxdev.penalized.path import LassoPath, lasso_path
from jaxdev.penalized.result import LassoSolution, describe_failures, make_table
from jaxdev.results.fit import Fit
from jaxdev.selection.refit import find_sandwich_spec
from jaxdev.views import View, Viewable

if TYPE_CHECKING:
    import pandas as pd

# Up to the last of these totals, repeats get the same folds that they would get as separate rows.
_ENUMERATED_TOTALS = (2**11, 2**15)
_MAX_BISECTIONS = 128
_PATH_OPTIONS = inspect.getfullargspec(lasso_path).kwonlyargs
# With fewer rows per fold, cv.glmnet takes the variance of the rows instead of that of the folds.
_MIN_ROWS_PER_FOLD = 3
_MIN_FOLD_CAPACITY = 256


class Folds(NamedTuple):
    """Either a fold's number for each row, or a key from which to assign the rows at random."""

    fold_count: int
    #: With a `key`, these are the clusters to keep whole, or None.
    labels: Array | None
    key: Array | None

    @property
    def is_clustered(self) -> bool:
        """Whether the key assigns clusters instead of rows."""
        return self.key is not None and self.labels is not None


def _count_repeats(frequency: Array) -> Array:
    """The number of equal observations that a row of positive `frequency` stands for."""
    xp = get_namespace(frequency)
    return xp.maximum(xp.round(frequency), 1.0)


def _make_folds(model: Model, folds: Any, key: Any, cluster_codes: Array | None) -> Folds:
    """The validated `Folds`."""
    if is_traced(folds):
        raise ValueError("`folds` sets the shape of the batch, so it cannot be traced.")
    if not hasattr(folds, "__len__") or getattr(folds, "ndim", 1) == 0:
        max_folds, frequency = model.data.X.shape[-2], model.data.frequency
        if is_traced(frequency):
            max_folds = math.inf
        elif frequency is not None:
            repeats = _count_repeats(np.nan_to_num(np.asarray(frequency), posinf=1.0))
            max_folds = max(int(repeats.sum(-1).max()), max_folds)
        if not isinstance(folds, numbers.Integral) or not 2 <= int(folds) <= max_folds:
            raise ValueError(
                f"`folds` must be a whole number from 2 to the number of rows ({max_folds}), or "
                f"one label per row, not {folds!r}."
            )
        if cluster_codes is not None:
            cluster_codes = expand_batch_dims(cluster_codes, 1, model.rank)
        return Folds(int(folds), cluster_codes, streams.make_root_key(key))
    from jaxdev.model.labels import encode_labels  # noqa: PLC0415 - pandas is slow to import

    labels = encode_labels(model, folds, "folds")
    if labels.max() == 0:
        raise ValueError("`folds` has only one label, so no rows are left to fit.")
    if cluster_codes is not None and not is_traced(cluster_codes, model):
        _warn_of_split_clusters(model, labels, cluster_codes)
    return Folds(int(labels.max()) + 1, expand_batch_dims(labels, 1, model.rank), None)


def _warn_of_split_clusters(model: Model, labels: Array, cluster_codes: Array) -> None:
    is_unused = model.data.is_absent() | np.isnan(model.data.y)
    is_used = ~is_unused.reshape(-1, len(labels)).all(0)
    pairs = np.unique(np.stack([np.ravel(cluster_codes), labels])[:, is_used], axis=1)
    if split_count := np.count_nonzero(np.bincount(pairs[0]) > 1):
        emit_fit_warning(
            f"The labels in `folds` split {split_count:,} of the fit's clusters, so `mean` may be "
            "too low. A count of folds keeps each cluster whole."
        )


class Fold(NamedTuple):
    """Fold number `fold_index` of `fold_count`. `key` is None if labels define the folds."""

    key: Array
    fold_index: Array
    fold_count: Array


def count_test_repeats(repeats: Array, labels: Array, fold: Fold, *, has_frequency: bool) -> Array:
    """How many of each row's `repeats` are in the fold. `labels` is that of `Folds`."""
    if fold.key is None:
        return repeats * (labels == fold.fold_index).astype(float)
    if labels is not None:
        return jnp.where(_select_clusters(repeats > 0, labels, fold), repeats, 0.0)
    if has_frequency:
        return vmap_sequentially(_select_repeats)(repeats, fold)
    return _select_rows(repeats > 0, fold).astype(float)


def _select_rows(is_present: Array, fold: Fold) -> Array:
    """Which of the rows that are present are in the fold. Fold sizes differ by at most 1."""
    draws = streams.uniform(fold.key, jnp.cumsum(is_present))
    ranks = jnp.argsort(jnp.argsort(jnp.where(is_present, draws, 2.0)))
    return is_present & (ranks % fold.fold_count == fold.fold_index)


def _select_clusters(is_present: Array, codes: Array, fold: Fold) -> Array:
    """`_select_rows` of the clusters that have a row present, for each row."""
    absent_code = codes.max() + 1
    codes = jnp.where(is_present, codes, absent_code)
    clusters, indices = jnp.unique_inverse(codes, size=len(codes), fill_value=absent_code)
    return is_present & _select_rows(clusters != absent_code, fold)[indices]


def _select_repeats(counts: Array, fold: Fold) -> Array:
    """How many of each row's `counts` repeats are in the fold, as `_select_rows` would give."""
    capacities = [len(counts), *(total for total in _ENUMERATED_TOTALS if total > len(counts))]
    methods = [functools.partial(_enumerate_repeats, capacity) for capacity in capacities]
    # The choice of bisection must not depend on how far the rows are padded.
    is_enumerated = (counts.sum() <= _ENUMERATED_TOTALS[-1]) | (counts.max() <= 1)
    index = jnp.where(is_enumerated, (counts.sum() > jnp.array(capacities)).sum(), len(methods))
    return lax.switch(index, [*methods, _bisect_repeats], counts, fold)


def _enumerate_repeats(capacity: int, counts: Array, fold: Fold) -> Array:
    ends = jnp.cumsum(counts).astype(int)
    is_selected = _select_rows(jnp.arange(capacity) < ends[-1], fold)
    return jnp.diff(jnp.pad(jnp.cumsum(is_selected), (1, 0))[ends], prepend=0).astype(float)


def _bisect_repeats(counts: Array, fold: Fold) -> Array:
    """The fold is a range of ranks in a random order of all repeats, which is never built."""
    size, remainder = jnp.divmod(counts.sum(), fold.fold_count.astype(float))
    indices = fold.fold_index + jnp.arange(2.0)
    ends = indices * size + jnp.minimum(indices, remainder)
    lower, upper = lax.map(lambda end: _count_leading_repeats(counts, end, fold.key), ends)
    return upper - lower


def _count_leading_repeats(counts: Array, rank: Array, key: Array) -> Array:
    """Each row's repeats among the first `rank`: a multivariate hypergeometric draw.

    Each repeat has a uniform position, and each bisection of the interval that holds `rank` reveals
    one more bit of those. Keys follow the intervals, so all ranks see the same order.
    """
    row_numbers, log_half = jnp.cumsum(counts > 0), jnp.log(0.5)

    def is_active(state: tuple[Array, ...]) -> Array:
        lower_counts, interval_counts, _, depth = state
        deficit = rank - lower_counts.sum()
        return (deficit > 0) & (deficit < interval_counts.sum()) & (depth < _MAX_BISECTIONS)

    def bisect(state: tuple[Array, ...]) -> tuple[Array, ...]:
        lower_counts, interval_counts, key, depth = state
        keys = streams.split(streams.split(key, 2), row_numbers)
        left_counts = samplers.binomial(keys, interval_counts, log_half, log_half)
        is_right = (lower_counts + left_counts).sum() <= rank
        interval_counts = jnp.where(is_right, interval_counts - left_counts, left_counts)
        lower_counts += jnp.where(is_right, left_counts, 0.0)
        return lower_counts, interval_counts, streams.split(key, is_right), depth + 1

    start = jnp.zeros_like(counts), counts, key, jnp.zeros((), int)
    lower_counts, interval_counts, *_ = lax.while_loop(is_active, bisect, start)
    return lower_counts + jnp.where(lower_counts.sum() < rank, interval_counts, 0.0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class LassoCV(Viewable):
    """A path of all the rows, and its cross-validated deviance."""

    #: The solutions of all the rows.
    path: LassoPath
    #: The held-out deviance per unit of weight, (..., L); -2 loglik where `aux` is estimated.
    mean: Array
    #: Its standard error.
    se: Array

    @property
    def lambdas(self) -> Array:
        """The path's lambdas."""
        return self.path.lambdas

    @property
    def lambda_min(self) -> Array:
        """The lambda of the lowest `mean`."""
        return self.best("min").lam

    @property
    def lambda_1se(self) -> Array:
        """The largest lambda whose `mean` is within one standard error of the lowest."""
        return self.best("1se").lam

    def best(self, rule: str = "min") -> LassoSolution:
        """The solution of all the rows at `lambda_min` (`"min"`) or `lambda_1se` (`"1se"`)."""
        require_choice("rule", rule, ["min", "1se"])
        xp = get_namespace(self)
        mean = xp.where(xp.isfinite(self.mean) & has_maximum(self.path.status), self.mean, np.nan)
        if rule == "min":
            return self.path.lowest(mean)
        lowest = xp.argmin(xp.where(xp.isnan(mean), np.inf, mean), axis=-1, keepdims=True)
        limit = xp.take_along_axis(mean + self.se, lowest, -1)
        return self.path.lowest(xp.where(mean <= limit, 0.0, np.nan))

    def table(self) -> "pd.DataFrame":
        """One row per lambda, and in a batch per member and lambda."""
        columns = {"df": self.path.df, "mean": self.mean, "se": self.se}
        return make_table(self.path, "lambda", self.lambdas, columns)

    def __getitem__(self, key: Any) -> "LassoCV":
        """One member of a batch, or several, by NumPy's indexing."""
        parts = arrays.index_members((self.mean, self.se), self.path.batch_shape, key)
        return LassoCV(self.path[key], *parts)

    def _create_view(self) -> View:
        """The two usual choices of lambda."""
        path, lambdas = self.path, {rule: self.best(rule).lam for rule in ("min", "1se")}
        title = f"Cross-validated LASSO of the {path.model.description}"
        notes = describe_failures(path)
        if path.batch_shape:
            values = {f"lambda_{rule}": lam for rule, lam in lambdas.items()}
            properties = {"Batch": str(path.batch_shape)}
            return View.from_batch(title, values, properties=properties, notes=notes)
        indices = [np.argmax(self.lambdas == lam) for lam in lambdas.values()]
        columns = {"lambda": list(lambdas.values()), "df": path.df[indices]}
        columns |= {"mean": self.mean[indices], "se": self.se[indices]}
        return View(title, list(lambdas), columns, notes=notes)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.mean) != 1:
            return f"<LassoCV of {self.path!r}>"
        return f"<LassoCV: lambda_min {self.lambda_min:.4g}, lambda_1se {self.lambda_1se:.4g}>"


def lasso_cv(model: Model | Fit, *, folds: Any = 10, key: Any = 0, **path_options: Any) -> LassoCV:
    """Choose lambda by cross-validated deviance, with the conventions of `cv.glmnet`.

    `folds` is a count, to which `key` assigns the rows at random, or one label per row. A count
    splits a row's `frequency` as it would split repeated rows, and keeps the clusters of a robust
    fit whole. Each fold standardises its own rows, estimates its own `aux`, and is solved at the
    lambdas of the path of all rows. `path_options` are those of `lasso_path`. Where a fold has no
    solution, `mean` is NaN and is not chosen.

    >>> import jaxdev as jd, numpy as np
    >>> X = np.random.default_rng(0).normal(size=(60, 5))
    >>> jd.lasso_cv(jd.Model(X[:, :4], 3 * X[:, 1] + X[:, 4])).best("1se").terms
    ['x2']
    """
    source, model = model, problem.validate_model(model)
    sandwich = find_sandwich_spec(source)
    cluster_codes = None if sandwich is None else sandwich.get_cluster_codes(model)
    for name in path_options:
        require_choice("option", name, _PATH_OPTIONS)
    folds = _make_folds(model, folds, key, cluster_codes)
    n_lambdas = path_options.get("n_lambdas", problem.DEFAULT_LAMBDA_COUNT)
    problem.require_path_memory(model, path_options.get("lambdas"), n_lambdas, folds.fold_count)
    path = lasso_path(model, **path_options)
    scores = _score_folds(path, folds)
    if not is_traced(scores):
        _check_folds(path, scores, is_count=folds.labels is None)
    with np.errstate(invalid="ignore"):
        mean, se = _compute_mean_and_se(scores, folds.is_clustered)
    return LassoCV(path, arrays.as_result(mean), arrays.as_result(se))


class _FoldScores(NamedTuple):
    """Sums over the test rows of one fold."""

    #: Of the losses and of their squares, weighted, at each lambda.
    loss: Array
    squared_loss: Array
    weight: Array
    #: The number of observations, with each repeat of a row.
    nobs: Array
    status: Array


def _score_fold(block: Block, inputs: PyTree, mode: TraceMode) -> _FoldScores:
    # `test_buffer` is an empty array, whose static length bounds the number of test rows.
    (data, labels), (task, fold, test_buffer) = block.columns, inputs
    train = test = obs = problem.mask_rows(block._replace(columns=data), task.family)
    repeats = obs.mask(_count_repeats(lax.stop_gradient(jnp.asarray(obs.frequency))))
    counts = count_test_repeats(repeats, labels, fold, has_frequency=data.frequency is not None)
    if data.frequency is not None:
        train = obs._replace(frequency=obs.frequency * divide_safely(repeats - counts, repeats, 0))
        test = obs._replace(frequency=obs.frequency * divide_safely(counts, repeats, 0))
    path = solve_member(data.X, train, counts < repeats, task, mode)
    member, rows, test_count = path.member, path.member.rows, jnp.count_nonzero(counts)
    indices = jnp.nonzero(counts, size=min(len(test_buffer), len(counts)))[0]
    is_test = jnp.arange(len(indices)) < test_count
    weights, family = jnp.where(is_test, test.weigh(1.0)[indices], 0.0), task.family
    y, columns = jax.tree.map(lambda values: values[indices], (rows.y, rows.columns))
    rows = rows._replace(y=y, weights=weights, columns=columns)

    def sum_losses(aux: Array | None, eta: Array) -> Array:
        arguments = rows.get_arguments(aux, eta)
        if family.auxiliary_parameters:
            # Deviances are not comparable if `aux` differs between lambdas and folds.
            # `weights` include the columns that the density accounts for itself.
            divisor = columns.get("trials", 1.0) * columns.get("weights", 1.0)
            losses = -2 * family.log_prob(*arguments) / divisor
        else:
            losses = family.compute_validation_loss(*arguments)
        # A prediction outside the domain has an infinite loss.
        losses = jnp.where(is_test, jnp.where(jnp.isnan(losses), jnp.inf, losses), 0.0)
        return jnp.stack([losses @ weights, jnp.square(losses) @ weights])

    design = member.scaling.make_design(data.X[indices], is_test)
    offset = member.problem.offset.reshape(-1, len(counts))[:, indices].ravel()
    sums = path.map_predictors(sum_losses, design, offset)
    loss, squared_loss = jnp.where(test_count > 0, sums, 0.0).T
    status = jnp.where(test_count > 0, path.status, Status.CONVERGED.value)
    return _FoldScores(loss, squared_loss, weights.sum(), counts.sum(), status)


def _compute_fold_capacity(folds: Folds, model: Model) -> int:
    """A bound on the rows of one fold, coarse enough to serve other data without compiling."""
    max_rows: float = get_max_row_count(model)
    if folds.key is None and folds.labels is not None:
        max_rows = np.bincount(np.ravel(folds.labels)).max()
    elif not folds.is_clustered and model.data.frequency is None:
        max_rows /= folds.fold_count
    return 4 ** math.ceil(math.log(max(max_rows, _MIN_FOLD_CAPACITY), 4))


def _score_folds(path: LassoPath, folds: Folds) -> _FoldScores:
    """All folds of all members as one batch, whose last axis holds the folds."""
    model, solutions, shape = path.model, path.solutions, (1,) * (path.model.rank + 1)
    # Each lambda must define the same objective in the folds as on the path.
    grid = problem.make_absolute_grid(solutions.lambdas)
    grid = grid._replace(is_aux_fixed=solutions.is_aux_fixed)
    task = problem.Task(model.row_family, path.penalty, grid)
    task, labels = arrays.append_batch_axis((task, folds.labels), model.rank)
    key = None if folds.key is None else folds.key.reshape(shape)
    fold_indices = expand_batch_dims(np.arange(folds.fold_count), 0, len(shape))
    fold = Fold(key, fold_indices, np.full(shape, folds.fold_count))
    test_buffer = np.empty((*shape, _compute_fold_capacity(folds, model), 0))
    members = append_model_axis(model).to_members((task, fold, test_buffer), allows_blocks=True)
    members = replace(members, columns=(members.columns, labels))
    return map_blocks(_score_fold, members, path.lambdas.shape[-1])


def _check_folds(path: LassoPath, scores: _FoldScores, *, is_count: bool) -> None:
    nonempty_count, fold_count = np.count_nonzero(scores.nobs, axis=-1), scores.nobs.shape[-1]
    if not path.batch_shape and nonempty_count < (fold_count if is_count else 2):
        raise ValueError(
            f"The {scores.nobs.sum():.0f} rows that count fill only {nonempty_count} of the "
            f"{fold_count} folds."
        )
    has_failed = (scores.status != Status.CONVERGED).any(-2) & path.converged
    if has_failed.any():
        members = f" of {has_failed.any(-1).sum():,} members" if path.batch_shape else ""
        emit_fit_warning(
            f"At {has_failed.sum():,} lambdas{members}, a fold is separated or has no solution. "
            "Without a solution, `mean` is NaN."
        )


def _compute_mean_and_se(scores: _FoldScores, is_clustered: bool) -> tuple[Array, Array]:
    xp, weight = get_namespace(scores), scores.weight[..., None]
    nobs, fold_count = (a.sum(-1, keepdims=True) for a in (scores.nobs, xp.sign(scores.nobs)))
    mean, mean_square = (divide_safely(a.sum(-2), weight.sum(-2)) for a in scores[:2])
    deviations = divide_safely(scores.loss, weight, 0.0) - mean[..., None, :]
    squares = (weight * deviations**2).sum(-2)
    fold_variance = divide_safely(squares, weight.sum(-2) * (fold_count - 1))
    row_variance = divide_safely(mean_square - mean**2, nobs - 1)
    # The rows of a cluster are not independent.
    use_rows = nobs < _MIN_ROWS_PER_FOLD * fold_count * (not is_clustered)
    return mean, xp.sqrt(xp.maximum(xp.where(use_rows, row_variance, fold_variance), 0.0))
