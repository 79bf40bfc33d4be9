"""The result of a simulation study, and its measures with their Monte Carlo standard errors.

The formulas are those of Morris, White and Crowther (2019), with the delta method for the RMSE.
"""

import functools
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxdev.arrays import Array, PyTree, divide_safely
from jaxdev.errors import require_choice, require_fraction
from jaxdev.studies import grid
from jaxdev.studies.grid import Grid, format_cell
from jaxdev.studies.replicate import CallContext, digest_generator
from jaxdev.views import View, Viewable, truncate_text

#: A number, the name of a grid's column or of a result, or a function of the cell's values.
Truth = float | str | Callable[..., float]
#: From the index of a cell, its values.
CellValues = Callable[[int], Array]
#: From one cell's values, a measure and its Monte Carlo standard error.
Measure = Callable[[Array], tuple[float, float]]


def _compute_mean(values: Array) -> tuple[float, float]:
    """The mean of one cell's values; for booleans, the proportion that is true."""
    count = len(values)
    with np.errstate(invalid="ignore", over="ignore"):
        average = values.mean() if count else np.nan
        if count < 2:
            return average, np.nan
        variance = average * (1 - average) if values.dtype == bool else values.var(ddof=1)
        return average, np.sqrt(variance / count)


def _compute_rmse(errors: Array) -> tuple[float, float]:
    """The RMSE of one cell's errors."""
    with np.errstate(invalid="ignore", over="ignore"):
        square, error = _compute_mean(np.square(errors))
        return np.sqrt(square), float(divide_safely(error, 2 * np.sqrt(square), error))


def _tabulate_measure(
    name: str, get_values: CellValues, failed: Array, measure: Measure
) -> dict[str, Array]:
    """The columns `name` and `<name>_mcse`, over each cell's replicates that are not `failed`."""
    pairs = [measure(get_values(cell)[~mask]) for cell, mask in enumerate(failed)]
    return dict(zip([name, f"{name}_mcse"], np.transpose(pairs), strict=True))


@dataclass(frozen=True)
class DataSource:
    """What a study needs to generate its data again."""

    generate: Callable[..., PyTree]
    context: CallContext
    #: For each cell, the `digest_generator` at the time of the study.
    digests: tuple[str, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Study(Viewable):
    """Every replicate's results.

    The tables of measures have a row for each cell: its values, its counts of `replicates` and of
    `failed` ones, and each measure beside its Monte Carlo standard error `<measure>_mcse`. A
    measure leaves out only the replicates in which a result that it uses has failed.
    """

    #: For each of `names`, an array of shape (cells, replicates).
    arrays: tuple[Array, ...]
    #: Whether any result of each replicate failed, (cells, replicates).
    failed: Array
    #: For each of `names`, whether that result failed, (cells, replicates).
    failures: dict[str, Array]
    #: The results that `analyse` returns.
    names: tuple[str, ...] = field(metadata={"static": True})
    #: The grid's columns.
    factors: tuple[str, ...] = field(metadata={"static": True})
    _grid: Grid = field(metadata={"static": True})
    _root_key: int = field(metadata={"static": True})
    _source: DataSource = field(metadata={"static": True})

    @property
    def cells(self) -> list[dict[str, Any]]:
        """Each cell's values."""
        return [dict(cell) for cell in self._grid.rows]

    @property
    def replicates(self) -> int:
        """The number of replicates in each cell."""
        return int(self.failed.shape[1])

    def __getitem__(self, name: str) -> Array:
        """One result, of shape (cells, replicates)."""
        require_choice("result", name, self.names)
        return self.arrays[self.names.index(name)]

    def table(self) -> Any:
        """A DataFrame with a row for each cell and replicate, the failed ones included.

        `<name>_failed` says whether that result failed, and `failed` whether any did.
        """
        import pandas as pd  # noqa: PLC0415 - slow to import

        cells = self._build_frame({})
        columns = {name: cells[name].array.repeat(self.replicates) for name in self.factors}
        columns["replicate"] = np.tile(np.arange(self.replicates), len(cells))
        columns |= {name: self[name].flatten() for name in self.names}
        columns["failed"] = self.failed.flatten()
        columns |= {self._get_failure_column(n): self.failures[n].flatten() for n in self.names}
        return pd.DataFrame(columns, copy=False)

    def summary(self) -> Any:
        """The mean of every result in each cell, and the count `<name>_failed` that it leaves out.

        `failed` counts the replicates in which any result failed.
        """
        columns = {"replicates": self.replicates, "failed": self.failed.sum(1)}
        for name in self.names:
            failed = self.failures[name]
            columns |= _tabulate_measure(name, self[name].__getitem__, failed, _compute_mean)
            columns[self._get_failure_column(name)] = failed.sum(1)
        return self._build_frame(columns)

    def bias(self, estimate: str, truth: Truth) -> Any:
        """The mean of the result `estimate` less `truth`, in each cell."""
        return self._tabulate("bias", self._get_errors(estimate, truth), estimate, truth)

    def rmse(self, estimate: str, truth: Truth) -> Any:
        """The root mean squared error of the result `estimate`, in each cell."""
        errors = self._get_errors(estimate, truth)
        return self._tabulate("rmse", errors, estimate, truth, measure=_compute_rmse)

    def coverage(self, lower: str, upper: str, truth: Truth) -> Any:
        """Each cell's proportion of intervals from `lower` to `upper` that contain `truth`."""
        low, high, target = self[lower], self[upper], self._evaluate_truth(truth)
        if (low > high).any() and not (low < high).any():
            raise ValueError(f"{lower!r} lies above {upper!r}. Name the lower end first.")

        def is_covered(k: int) -> Array:
            return (low[k] <= target[k]) & (target[k] <= high[k])

        return self._tabulate("coverage", is_covered, lower, upper, truth)

    def rejection_rate(self, pvalue: str = "pvalue", alpha: float = 0.05) -> Any:
        """The proportion of the p-values that are at most `alpha`, in each cell."""
        require_fraction("alpha", alpha, 0.05)
        values = self[pvalue]
        if values.dtype == bool or (((values < 0) | (values > 1)) & ~self.failures[pvalue]).any():
            raise ValueError(
                f"{pvalue!r} does not hold p-values. The rate of a true-or-false result is its "
                "mean in summary()."
            )
        return self._tabulate("rejection_rate", lambda k: values[k] <= alpha, pvalue)

    def key(self, replicate: int, /, **cell: Any) -> Array:
        """The JAX key that `generate` got for one replicate of a cell."""
        if not isinstance(replicate, numbers.Integral) or not 0 <= replicate < self.replicates:
            raise ValueError(
                f"The replicates are numbered 0 to {self.replicates - 1}; got {replicate!r}."
            )
        values = self._grid.rows[self._grid.find_index(cell)]
        return grid.derive_replicate_key(grid.derive_cell_key(self._root_key, values), replicate)

    def data(self, replicate: int, /, **cell: Any) -> PyTree:
        """One replicate's data, generated again outside `jit`, as in `study.data(7, n=50)`.

        It raises a `ValueError` if a value that `generate` reads has changed since the study ran.
        """
        key, index = self.key(replicate, **cell), self._grid.find_index(cell)
        source, values = self._source, self._grid.rows[index]
        if digest_generator(source.generate, source.context, values) != source.digests[index]:
            raise ValueError(
                f"`generate` no longer computes what it did in the cell {format_cell(values)}: a "
                "variable or file that it reads, or a library, has changed since the study ran. "
                "Undo the change, or call `generate` yourself with `study.key(...)`."
            )
        with source.context.enter_user_code():
            return source.generate(key, **values)

    def _create_view(self) -> View:
        title = f"Study of {len(self.failed):,} cells: means and Monte Carlo standard errors"
        return View.from_frame(title, self.summary())

    def __repr__(self) -> str:
        names = truncate_text(", ".join(self.names))
        return (
            f"<Study: {len(self.failed):,} cells of {self.replicates:,} replicates, "
            f"{np.count_nonzero(self.failed):,} failed; results {names}>"
        )

    def _evaluate_truth(self, truth: Truth) -> Array:
        if isinstance(truth, str):
            require_choice("truth", truth, self.factors + self.names)
            if truth in self.names:
                return self[truth]
            values = [cell[truth] for cell in self.cells]
        else:
            values = [truth(**cell) if callable(truth) else truth for cell in self.cells]
        if any(np.ndim(v) or np.asarray(v).dtype.kind not in "biuf" or v != v for v in values):
            raise ValueError(f"`truth` must give one number for each cell, but gives {values[:5]}.")
        return np.asarray(values, float)

    def _get_errors(self, estimate: str, truth: Truth) -> CellValues:
        values, target = self[estimate], self._evaluate_truth(truth)
        return lambda k: np.subtract(values[k], target[k], dtype=float)

    def _get_failure_column(self, name: str) -> str:
        return grid.get_failure_column(name, self.factors + self.names)

    def _tabulate(
        self, name: str, get_values: CellValues, *inputs: Truth, measure: Measure = _compute_mean
    ) -> Any:
        """The table of one measure, over the replicates in which none of its `inputs` failed."""
        names = [key for key in inputs if isinstance(key, str) and key in self.names]
        failed = functools.reduce(np.logical_or, (self.failures[key] for key in names))
        columns = _tabulate_measure(name, get_values, failed, measure)
        return self._build_frame({"replicates": self.replicates, "failed": failed.sum(1)} | columns)

    def _build_frame(self, columns: Mapping[str, Array]) -> Any:
        import pandas as pd  # noqa: PLC0415 - slow to import

        rows = self._grid.rows
        factors = {key: [grid.convert_to_python(row[key]) for row in rows] for key in self.factors}
        for name in factors.keys() & columns.keys():
            raise ValueError(f"This table needs the name {name!r}. Rename the grid's column.")
        return pd.DataFrame({**factors, **columns}, index=range(len(rows)))
