"""`LassoSolution`, and what it shares with a path: log-likelihoods, predictions and reports."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdev import arrays
from jaxdev.arrays import Array, PyTree, as_result, get_namespace, is_traced
from jaxdev.engine.dispersion import estimate_dispersion, sum_saturated_loglik
from jaxdev.engine.problem import Estimate, KernelConfig
from jaxdev.engine.status import (
    Status,
    as_status,
    describe_problems,
    emit_fit_warning,
    has_finite_maximum,
    has_maximum,
    mark_validity,
)
from jaxdev.errors import require_choice
from jaxdev.execution import Block, Rows, StaticFunction, TracedRows, map_members
from jaxdev.inference import prediction
from jaxdev.inference.estimation import estimate_model
from jaxdev.inference.fitted import InformationCriteria, make_member_columns
from jaxdev.inference.new_rows import resolve_prediction_rows
from jaxdev.inference.prediction import PREDICTIONS, RowParameters
from jaxdev.likelihood.observations import mask_observations
from jaxdev.memory import require_memory
from jaxdev.model import Model
from jaxdev.penalized.implicit import fill_nan
from jaxdev.penalized.kernel import PathOverview, Solutions, TraceMode, map_blocks, map_solutions
from jaxdev.penalized.problem import Penalty, select_slopes
from jaxdev.selection.result import build_frequency_view
from jaxdev.selection.submodel import find_slopes
from jaxdev.views import View, Viewable

if TYPE_CHECKING:
    import pandas as pd

_REASONS = {
    Status.NOT_CONVERGED: (
        "No solution was found at {}, so the results from there on are NaN. The "
        "optimum may lie on the boundary of the link's domain, or no lambda may give the bound."
    ),
    Status.SEPARATED: (
        "From {} on, the columns that are not penalised separate the data: their "
        "coefficients have no finite value, and the deviance is the limiting one."
    ),
    Status.INVALID_DATA: "The data are impossible or empty, so every result is NaN.",
}
_COLLAPSED_SCALE = (
    "From {} on, the objective has no minimum, because the model can fit rows exactly and its "
    "scale tends to 0. These solutions are SEPARATED, and their coefficients are optimal at the "
    "null model's `aux`."
)


def _compute_block_logliks(block: Block, inputs: PyTree, mode: TraceMode) -> tuple[Array, Array]:
    """For each solution, the log-likelihood and the dispersion that maximises it."""
    family, penalty, coef, aux_rows = inputs
    blocks = penalty.blocks if len(penalty.blocks) > 1 else ()
    obs = mask_observations(block, family, intercept=penalty.blocks[0].has_intercept, blocks=blocks)
    constant_rows = mask_observations(*lax.stop_gradient((block, family)), intercept=False)
    nobs, valid_index = obs.mask(obs.frequency).sum(), jnp.argmax(obs.is_present)
    obs = obs._replace(y=jnp.where(obs.is_present, obs.y, obs.y[valid_index]))

    def compute_loglik(solution: tuple[Array, Array]) -> tuple[Array, Array]:
        eta, coordinates = obs.design.matvec(solution[0]) + obs.offset, solution[1]
        eta = jnp.where(
            jnp.broadcast_to(obs.is_present, eta.shape), eta, eta[..., valid_index, None]
        )
        aux, dispersion = family.decode_aux(coordinates) | obs.columns, jnp.ones(())
        if family.has_direct_log_prob:
            logliks = family.weighted_log_prob(obs.y, eta, obs.prior_weight, dispersion, aux)
            return obs.mask(obs.frequency * logliks).sum(), dispersion
        deviance, estimate = obs.weigh(family.deviance(obs.y, eta, aux)).sum(), dispersion
        if family.dispersion_name:
            # At its maximum, the log-likelihood's derivative through the dispersion is 0.
            args = family, coordinates, deviance, nobs
            estimate = estimate_dispersion(TracedRows(constant_rows), *lax.stop_gradient(args))
            dispersion = estimate
            if mode.is_differentiable:
                estimate = estimate_dispersion(TracedRows(obs), *args, known=dispersion)
        loglik = sum_saturated_loglik(obs, dispersion, family, coordinates)
        loglik -= arrays.divide_safely(deviance / 2, dispersion)
        return jnp.where(dispersion == 0, jnp.inf, loglik), family.convert_dispersion(estimate)

    has_failed = jnp.isnan(coef).any(1)
    solutions = jax.tree.map(
        lambda a: jnp.where(has_failed[:, None], lax.stop_gradient(a[:1]), a), (coef, aux_rows)
    )
    logliks, dispersions = map_solutions(compute_loglik, solutions, len(obs.y))
    source = coef.sum(1) if mode.is_differentiable else None
    logliks = fill_nan(has_failed | (not family.has_likelihood), logliks, source)
    return logliks, fill_nan(has_failed, dispersions, source)


def _predict_block(
    block: Block, parameters: RowParameters, function: StaticFunction, config: KernelConfig
) -> Array:
    def predict_solution(coef: Array, coordinates: Array) -> Array:
        solution = parameters._replace(coef=coef, aux_coordinates=coordinates)
        values = function(block, solution, config)
        is_data = jnp.expand_dims(block.is_data, range(1, values.ndim))
        return jnp.where(is_data, values, jnp.nan)

    return jax.vmap(predict_solution, out_axes=1)(parameters.coef, parameters.aux_coordinates)


def _predict_rows(rows: Rows, parameters: RowParameters, shared_args: PyTree) -> Array:
    return rows.collect(_predict_block, parameters, *shared_args)


def _refit_support(model: Model, coef: Array) -> Estimate:
    """The maximum-likelihood fit of each member's non-zero slopes; the others are exactly 0."""
    xp, is_intercept = get_namespace(model, coef), model.layout.coefficient_columns < 0
    support = (abs(coef) > 0) | xp.broadcast_to(is_intercept, coef.shape)
    # A wide design has too many columns to fit under a mask.
    is_kept = np.ones_like(is_intercept)
    if not is_traced(support):
        is_kept = support.reshape(-1, len(is_kept)).any(0)
    kept_indices = np.flatnonzero(is_kept)
    padding = [(0, 0)] * model.rank + [(0, model.family.coordinate_count)]
    free = xp.pad(support[..., kept_indices], padding, constant_values=True)
    fit = estimate_model(select_slopes(model, is_kept), free=free)
    # Every other column reads the 0 that is appended.
    indices = np.full(coef.shape[-1], len(kept_indices))
    indices[kept_indices] = np.arange(len(kept_indices))
    coef = xp.pad(fit.coef, [(0, 0)] * model.rank + [(0, 1)])[..., indices]
    # That a psychometric curve is `FLAT` matters only to its threshold.
    status = xp.where(has_finite_maximum(fit.status), Status.CONVERGED.value, fit.status)
    return fit._replace(coef=xp.where(xp.isnan(coef), 0.0, coef), status=status)


def warn_of_failures(solutions: Solutions) -> None:
    """Emit one warning for all failures. The lambdas are the last axis of `solutions.status`."""
    status, lambdas, is_aux_fixed = solutions.status, solutions.lambdas, solutions.is_aux_fixed
    if is_traced(status) or not status.any():
        return

    def format_lambda(index: int) -> str:
        return "the start" if np.isnan(lambdas[index]) else f"lambda = {lambdas[index]:.4g}"

    first = (status != Status.CONVERGED).argmax(-1)
    if status.ndim > 1:
        first_status = np.take_along_axis(status, first[..., None], -1)[..., 0]
        counts = describe_problems(first_status, np.zeros(1, bool), ()).partition(" See")[0]
        message = f"{counts} `status` says from which lambda."
    elif is_aux_fixed is not None and is_aux_fixed[first] and status[first] == Status.SEPARATED:
        message = _COLLAPSED_SCALE.format(format_lambda(first))
        for index in np.flatnonzero(status == Status.NOT_CONVERGED)[:1]:
            message += " " + _REASONS[Status.NOT_CONVERGED].format(format_lambda(index))
    else:
        message = _REASONS[Status(status[first])].format(format_lambda(first))
    emit_fit_warning(message)


def describe_failures(result: "PenalizedResult") -> list[str]:
    """The notes of a view: one sentence if any solution has not converged."""
    count, total = np.count_nonzero(~result.converged), np.size(result.converged)
    return [f"{count:,} of {total:,} solutions did not converge; see `status`."] if count else []


def make_table(result: Any, title: str, labels: Array, columns: dict[str, Array]) -> "pd.DataFrame":
    """`columns`, each (..., k), indexed by member and by the k `labels`."""
    import pandas as pd  # noqa: PLC0415 - slow to import

    arrays.require_concrete("A table", result)
    shape = np.shape(next(iter(columns.values())))
    frame = pd.DataFrame({name: np.ravel(values) for name, values in columns.items()})
    if "status" in frame:
        categories = pd.Index([status.name for status in Status])
        frame["status"] = pd.Categorical.from_codes(frame["status"], categories)
    index: dict[str, Array] = {title: np.broadcast_to(labels, shape).ravel()}
    if result.batch_shape:
        members = make_member_columns(result).items()
        index = {name: pd.Index(values).repeat(shape[-1]) for name, values in members} | index
    return frame.set_index([pd.Index(values, name=name) for name, values in index.items()])


def mark_failures(has_failed: Array, solution: Solutions, status: Array) -> Solutions:
    """One solution per member, with NaN results and `status` where `has_failed`."""
    xp = get_namespace(has_failed, solution, status)
    values = solution.coef, solution.deviance, solution.aux
    coef, deviance, aux = jax.tree.map(lambda a: fill_nan(has_failed, a, a), values)
    status = xp.where(has_failed, status, solution.status).astype(np.int32)
    return solution._replace(coef=coef, deviance=deviance, aux=aux, status=status)


def compute_norm(coef: Array, overview: PathOverview) -> Array:
    """The L1 norm that a bound limits, of one solution per member or of a path of them."""
    scales = overview.penalty_scales
    scales = scales if coef.ndim == scales.ndim else scales[..., None, :]
    return (abs(coef) * scales).sum(-1)


@dataclass(frozen=True, eq=False, repr=False)
class PenalizedResult(InformationCriteria, Viewable):
    """What a path and one solution share. A path's arrays have its lambdas after the batch axes."""

    model: Model
    penalty: Penalty
    solutions: Solutions
    overview: PathOverview
    _is_path: ClassVar[bool]

    @property
    def names(self) -> list[str]:
        """The coefficients' names."""
        return self.model.names

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch; () for one model."""
        return np.shape(self.overview.nobs)

    @property
    def coef(self) -> Array:
        """The coefficients on the data's scale, intercept first. Zeros are exact."""
        return self._mark_result(self.solutions.coef, has_finite_maximum)

    @property
    def status(self) -> Array:
        """A `Status`, or an integer array of them."""
        return as_status(self.solutions.status)

    @property
    def converged(self) -> Array:
        """Whether the optimality conditions hold at a finite solution."""
        return as_result(self.solutions.status == Status.CONVERGED.value)

    @property
    def bound(self) -> Array:
        """The sum of the absolute slopes, of the standardised columns if `standardize`."""
        norm = compute_norm(self.solutions.coef, self.overview)
        return self._mark_result(norm, has_finite_maximum)

    @property
    def df(self) -> Array:
        """The number of non-zero slopes."""
        slopes = self.solutions.coef[..., find_slopes(self.model)]
        return self._mark_result((abs(slopes) > 0).sum(-1), has_maximum)

    @property
    def selected(self) -> Array:
        """For each of the model's terms, whether any of its coefficients is non-zero."""
        coef, terms = self.solutions.coef, self.model.layout.terms
        width = max(len(term.columns) for term in terms)
        columns = np.array([np.resize(term.columns, width) for term in terms])
        return self._mark_result((abs(coef) > 0)[..., columns].any(-1), has_maximum)

    @property
    def deviance(self) -> Array:
        """R's unscaled deviance, at each solution's own `aux`."""
        return as_result(self.solutions.deviance)

    @property
    def loglik(self) -> Array:
        """The log-likelihood with all constants, at each solution's own `aux`."""
        return as_result(self._compute_logliks()[0])

    @property
    def aux(self) -> dict[str, Array]:
        """As `Fit.aux`: the maximum-likelihood estimates given each solution's coefficients."""
        family, xp, coordinates = self.model.family, get_namespace(self), self.solutions.aux
        values = {
            name: value[..., None] if self._is_path else value
            for name, value in family.reported_parameters.items()
        }
        if coordinates is not None:
            start = 0
            for name, constraint in family.auxiliary_parameters.items():
                part, start = (
                    coordinates[..., start:][..., : constraint.size],
                    start + constraint.size,
                )
                decode = jnp.vectorize(constraint.decode_coordinate, signature="(k)->(k)")
                values[name] = (
                    decode(part) if constraint.shape else constraint.decode_coordinate(part[..., 0])
                )
        if family.dispersion_name:
            values[family.dispersion_name] = self._compute_logliks()[1]
        shape = np.shape(self.solutions.status)
        return {
            name: self._mark_result(
                xp.broadcast_to(value, shape + np.shape(value)[len(shape) :]), has_finite_maximum
            )
            for name, value in values.items()
        }

    @arrays.cache_method
    def _compute_logliks(self) -> tuple[Array, ...]:
        coef, model = self._coef_rows, self.model
        inputs = model.row_family, self.penalty, coef, self._aux_rows
        members = model.to_members(inputs, allows_blocks=True)
        results = map_blocks(_compute_block_logliks, members, coef.shape[-2])
        return tuple(values if self._is_path else values[..., 0] for values in results)

    @property
    def nobs(self) -> Array:
        """The rows that count, each as often as its frequency says."""
        nobs, xp = self.overview.nobs, get_namespace(self.overview)
        nobs = nobs.astype(np.int64) if self.model.data.frequency is None else nobs
        nobs = nobs[..., None] if self._is_path else nobs
        return as_result(xp.broadcast_to(nobs, np.shape(self.solutions.status)))

    @property
    def n_params(self) -> Array:
        """`df`, plus the intercepts and the estimated `aux`."""
        return as_result(
            self.df + int(self.penalty.is_intercept.sum()) + self.model.family.aux_count
        )

    @property
    def _coef_rows(self) -> Array:
        return self.solutions.coef if self._is_path else self.solutions.coef[..., None, :]

    @property
    def _aux_rows(self) -> Array:
        coef, aux = self._coef_rows, self.solutions.aux
        return coef[..., :0] if aux is None else aux.reshape(*coef.shape[:-1], -1)

    def predict(self, new: Any = None, *, kind: str = "response", offset: Any = None) -> Array:
        """As `Fit.predict`. A path gives (..., lambdas, rows)."""
        require_choice("kind", kind, PREDICTIONS)
        model, coef = self.model, self._coef_rows
        parameters = RowParameters(model.row_family, coef, self._aux_rows)
        rows = resolve_prediction_rows(model, new, offset)
        members = prediction.make_row_members(model, parameters, rows, coef.shape[:-2])
        size = math.prod(members.shape) * coef.shape[-2] * members.row_count
        require_memory(8 * size, f"An array of {size:,} predictions", "Predict from one solution.")
        shared_args = StaticFunction(PREDICTIONS[kind]), model.kernel_config
        values = map_members(_predict_rows, members, shared_args, per_row=True)
        values = values.swapaxes(axis := len(members.shape), axis + 1)
        return self._mark_result(
            values if self._is_path else values.squeeze(axis), has_finite_maximum
        )

    def _mark_result(self, values: Array, is_valid: Callable[[Array], Array]) -> Array:
        """`values` as a result, which a study counts where `is_valid(status)`."""
        return as_result(mark_validity(values, is_valid(self.solutions.status)))

    def __getitem__(self, key: Any) -> Self:
        """One member of a batch, or several, by NumPy's indexing."""
        fields = self.penalty, self.solutions, self.overview
        return type(self)(self.model[key], *arrays.index_members(fields, self.batch_shape, key))

    def __repr__(self) -> str:
        title, status, lambdas = type(self).__name__, self.solutions.status, self.solutions.lambdas
        if is_traced(self) or not hasattr(status, "shape"):
            return f"<{title}: traced>"
        heading = f"<{title}: {self.model.family!r}, {len(self.names)} coefficients"
        counts = f"{np.sum(self.converged):,} of {np.size(status):,} solutions converged"
        if self.batch_shape:
            return f"{heading}; batch {self.batch_shape}, {counts}>"
        if np.ndim(status):
            return f"{heading}; lambda {lambdas[0]:.4g} to {lambdas[-1]:.4g}, {counts}>"
        return f"{heading}; lambda {lambdas:.4g}, df {self.df}, {self.status.name}>"

    def _wrap_solution(self, solution: Solutions) -> "LassoSolution":
        """Another solution of the same problem, with a warning if it failed."""
        warn_of_failures(jax.tree.map(lambda leaf: leaf[..., None], solution))
        return LassoSolution(self.model, self.penalty, solution, self.overview)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class LassoSolution(PenalizedResult):
    """The solution at one lambda, for one model or for each member of a batch."""

    _is_path = False

    @property
    def lam(self) -> Array:
        """The lambda at which this is the solution."""
        return as_result(self.solutions.lambdas)

    @property
    def terms(self) -> list[str]:
        """The names of the selected terms, for one model."""
        if self.batch_shape:
            raise ValueError("Each member has its own terms: use `selected`, or pick one member.")
        return list(itertools.compress(self.model.terms, self.selected))

    def relaxed(self) -> "LassoSolution":
        """The unpenalised maximum-likelihood refit of the non-zero slopes. Its `lam` is 0.

        It has no standard errors, which selection invalidates; see `jd.split_inference`.
        """
        old, fit = self.solutions, _refit_support(self.model, self.solutions.coef)
        status = get_namespace(old, fit).where(has_maximum(old.status), fit.status, old.status)
        new = Solutions(0 * old.lambdas, fit.coef, fit.deviance, status)
        if old.aux is not None:
            new = new._replace(aux=fit.aux_coordinates, is_aux_fixed=np.zeros(status.shape, bool))
        return self._wrap_solution(mark_failures(~has_maximum(status), new, status))

    def table(self) -> "pd.DataFrame":
        """One row per coefficient, and in a batch per member and coefficient."""
        return make_table(self, "name", self.names, {"coef": self.coef})

    def _create_view(self) -> View:
        """The coefficients that are not 0, or how often a batch selected each term."""
        title, notes = f"LASSO solution of the {self.model.description}", describe_failures(self)
        if self.batch_shape:
            return build_frequency_view(title, self, notes)
        properties = {
            "Lambda": f"{self.lam:.5g}",
            "Slopes": f"{self.df} of {len(find_slopes(self.model)):,} are not 0",
            "Deviance": f"{self.deviance:.5g}",
        }
        for name in self.model.family.auxiliary_parameters:
            properties[name] = ", ".join(f"{value:.5g}" for value in np.ravel(self.aux[name]))
        names = list(itertools.compress(self.names, self.coef != 0))
        return View(title, names, {"coef": self.coef[self.coef != 0]}, properties, notes)
