"""The default search for a maximum, and the methods through which a family changes it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from jaxdev.arrays import Array
from jaxdev.design.basis import Basis
from jaxdev.engine import barrier, divergence, float32_phase, quasi_newton, termination
from jaxdev.engine.problem import FitContext, FitSums, KernelConfig
from jaxdev.execution import Rows, StaticFunction
from jaxdev.likelihood.family import AuxValues, Family
from jaxdev.likelihood.objective import compute_exact_derivatives, evaluate_objective, run_newton
from jaxdev.likelihood.observations import DataSummary, MaskedObservations
from jaxdev.solvers import newton
from jaxdev.solvers.optax_adapter import minimize_with_optax

FamilyType = TypeVar("FamilyType", bound=Family)


class SearchResult(NamedTuple):
    """Where a search ended."""

    state: newton.State
    #: The sums at that point, if the last pass computed them.
    sums: FitSums | None = None
    is_flat: Array = False
    #: The parameters that were searched over, if the strategy held some.
    free: Array | None = None


@dataclass(frozen=True)
class FitStrategy(Generic[FamilyType]):
    """One member in its working basis. `Family.get_fit_strategy` names a subclass, if it needs one.

    `run` calls `prepare`, `solve` and `verify_outcome`, and `solve` calls `solve_local`.
    """

    rows: Rows
    family: FamilyType
    basis: Basis
    summary: DataSummary
    config: KernelConfig

    #: Whether `solve` needs all rows in one block, however many there are.
    needs_all_rows: ClassVar[bool] = False
    #: Whether it does so on the fallback path only.
    fallback_needs_all_rows: ClassVar[bool] = False
    #: Whether `solve` calls `execution.run_regrouping_loop`.
    regroups_members: ClassVar[bool] = False
    #: Whether a tall fit may take several steps with one Hessian.
    allows_stale_hessian: ClassVar[bool] = True
    #: Why the user cannot choose an optax solver; empty if they can.
    optimizer_error: ClassVar[str] = ""
    #: `(obs, state, settings, family, penalty) -> (state, is_flat)` for profiles, if Newton's
    #: method does not suffice. `penalty` takes the working coefficients and `aux`.
    solve_penalized: ClassVar[Any] = None

    @property
    def context(self) -> FitContext:
        """The family, basis and summary, as one argument for a pass over the rows."""
        return FitContext(self.family, self.basis, self.summary)

    @staticmethod
    def find_response_unit(rows: Rows, family: Any) -> Array | None:
        """A factor of at least 1 on the unit of log-likelihood in tolerances; None if always 1."""
        return None

    @staticmethod
    def get_start_rows(rows: Rows, response_unit: Array | None) -> Rows:
        """The rows whose regression gives the start."""
        return rows

    @staticmethod
    def sum_rounding_ratio(
        obs: MaskedObservations, eta: Array, aux: AuxValues, family: Any, error: Array, count: Array
    ) -> Array:
        """A sum that exceeds 1 if a rounding `error` in `count` predictors invalidates the fit."""
        return error * obs.mask(1 / (1 + abs(eta))).sum() / (termination.MAX_SCALE_ERROR * count)

    @staticmethod
    def compute_equations(obs: MaskedObservations, point: Array, family: Any) -> tuple[Array, ...]:
        """The equations that hold at the estimate and their Jacobian, for implicit derivatives."""
        return compute_exact_derivatives(obs, point, family)

    def prepare(self, state: newton.State, settings: newton.Settings) -> newton.SearchStart:
        """Adjust the start or the settings."""
        return state, settings

    def solve(self, state: newton.State, settings: newton.Settings) -> SearchResult:
        """Find the global maximum, from as many starts as the family needs."""
        return SearchResult(self.solve_local(state, settings))

    def solve_local(self, state: newton.State, settings: newton.Settings) -> newton.State:
        """Find the nearest maximum."""
        rows, family, nobs = self.rows, self.family, self.summary.nobs
        if self.config.optimizer is not None:
            return rows.sum(_run_optimizer, (state, settings), self.context, self.config.optimizer)
        if self.config.is_fallback and barrier.can_reach_boundary(family):
            return barrier.minimize_with_barrier(rows, state, settings, self.context)
        return run_newton(rows, evaluate_objective, state, settings, family, nobs)

    def verify_outcome(self, state: newton.State, settings: newton.Settings) -> newton.State:
        """On the fallback path, correct an outcome that the steps alone can misjudge."""
        if self.family.has_general_limits:
            state = divergence.detect_collapse(self.rows, state, settings, self.context)
            return divergence.verify_curvature(self.rows, state, settings, self.context)
        if not termination.can_separate(self.family):
            return state
        if self.family.link.name == "cauchit":
            # Its tails are so heavy that a limit needs huge coefficients.
            state, count_rows = self.verify_precision(state), termination.count_misclassified_rows
            return termination.reject_divergence_if_any(self.rows, state, count_rows)
        return termination.verify_separation(self.rows, state, self.context)

    def verify_precision(self, state: newton.State) -> newton.State:
        """`state`, failed if rounding its coefficients changes the likelihood materially."""
        sum_ratio = StaticFunction(self.sum_rounding_ratio)
        ratio = self.rows.sum(termination.sum_rounding_ratio, state, self.context, sum_ratio)
        return self.rows.call(termination.reject_imprecise, state, ratio, self.family)

    def run(
        self, state: newton.State, settings: newton.Settings, stride: int, gram: Array
    ) -> SearchResult:
        """Search from `state`, which a regression with this `gram` on one row in `stride` gave."""
        rows, family, context = self.rows, self.family, self.context
        state, settings = self.prepare(state, settings)
        may_reuse_hessian = self.allows_stale_hessian and not self.config.is_fallback
        if stride > 1:
            start = quasi_newton.solve_subsample(rows, stride, state, settings, context)
        elif may_reuse_hessian and quasi_newton.reuses_hessians(rows, len(self.basis.is_kept)):
            is_hessian = not (family.auxiliary_parameters or self.basis.blocks)
            start = quasi_newton.WarmStart(state, gram if is_hessian else None)
        else:
            if self.config.has_float32_phase and not rows.streamed_row_count:
                state = rows.sum(float32_phase.improve_start, state, settings, context)
            result = self.solve(state, settings)
            if not self.config.is_fallback:
                return result
            return result._replace(state=self.verify_outcome(result.state, settings))
        return SearchResult(*quasi_newton.minimize_quasi_newton(rows, start, settings, context))


def get_strategy_type(family: Family) -> type[FitStrategy[Any]]:
    """The strategy that fits `family`."""
    return family.get_fit_strategy() or FitStrategy


def _run_optimizer(
    obs: MaskedObservations, start: newton.SearchStart, context: FitContext, optimizer: Any
) -> newton.State:
    evaluate = partial(evaluate_objective, obs, family=context.family, nobs=context.summary.nobs)
    return minimize_with_optax(evaluate, optimizer, *start, whiten=True)
