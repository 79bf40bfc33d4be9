"""The negative log-likelihood with its gradient and Hessian, assembled from row derivatives.

A point holds the working coefficients of each predictor, then the unconstrained coordinates of the
auxiliary parameters. An auxiliary parameter is a predictor whose design is a constant.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from jaxdev.arrays import Array, PyTree
from jaxdev.design.assembly import assemble_derivatives
from jaxdev.design.basis import Basis, change_basis
from jaxdev.execution import Rows
from jaxdev.likelihood.family import AuxValues, Family
from jaxdev.likelihood.links import Pair
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics.autodiff import compute_row_derivatives
from jaxdev.numerics.linalg import compute_inverse_cholesky, restrict_matrix
from jaxdev.solvers import newton

#: A pytree that maps a point and `use_modified_hessian` to a term of the objective.
Penalty = Callable[[Array, Array], newton.Evaluation]


def split_point(obs: MaskedObservations, point: Array) -> tuple[Array, Array]:
    """The linear predictor at `point`, and the coordinates of its auxiliary parameters."""
    size = obs.design.size
    return obs.design.matvec(point[:size]) + obs.offset, point[size:]


def decode_point(obs: MaskedObservations, point: Array, family: Family) -> tuple[Array, AuxValues]:
    """The `eta` and `aux` that the family's methods take."""
    eta, coordinates = split_point(obs, point)
    return eta, family.decode_aux(coordinates) | obs.columns


def make_row_loss(obs: MaskedObservations, family: Family) -> Callable[..., Array]:
    """Each row's unweighted loss, as a function of each predictor and auxiliary coordinate."""
    count = len(family.predictors)

    def compute_row_loss(*arguments: Array) -> Array:
        eta = arguments[0] if count == 1 else jnp.stack(arguments[:count])
        aux = family.decode_aux(arguments[count:]) | obs.columns
        return -family.unnormalized_log_prob(obs.y, eta, aux)

    return compute_row_loss


def compute_loss(obs: MaskedObservations, point: Array, family: Family) -> Array:
    """This block's contribution to the objective's value."""
    eta, aux = decode_point(obs, point, family)
    return obs.weigh(-family.unnormalized_log_prob(obs.y, eta, aux)).sum()


def evaluate_objective(
    obs: MaskedObservations,
    point: Array,
    use_modified_hessian: Array,
    family: Family,
    nobs: Array,
    *,
    is_exact: bool = False,
) -> newton.Evaluation:
    """This block's contribution to the objective and its derivatives.

    Unless `is_exact`, the Hessian is only accurate enough for a search direction.
    """
    eta, coordinates = split_point(obs, point)
    if sums := family.sum_derivatives(obs, eta, coordinates, is_exact):
        return newton.Evaluation(*sums, jnp.zeros(()))
    count = len(family.predictors)
    inputs = *([eta] if count == 1 else eta), *coordinates
    losses, scores, curvatures = compute_row_derivatives(make_row_loss(obs, family), *inputs)
    aux = family.decode_aux(coordinates) | obs.columns
    if not is_exact:
        first = curvatures[0]
        first[0] = family.modify_curvature(obs.y, eta, aux, first[0], use_modified_hessian)
        for k, line in enumerate(curvatures[1:count], 1):
            line[k] = jnp.where(use_modified_hessian, abs(line[k]), line[k])
    arguments = obs.design.blocks, scores, curvatures, use_modified_hessian
    gradient, hessian = assemble_derivatives(*arguments, weigh=obs.weigh, use_float32=not is_exact)
    scale = jnp.zeros(())
    if family.has_dispersion:
        # The deviance, unlike Pearson's statistic, is robust to one badly fitted row.
        scale = obs.weigh(family.deviance(obs.y, eta, aux)).sum() / nobs
    return newton.Evaluation(obs.weigh(losses).sum(), gradient, hessian, scale)


def compute_exact_derivatives(obs: MaskedObservations, point: Array, family: Family) -> Pair:
    """This block's contribution to the gradient and to the observed information."""
    return evaluate_objective(obs, point, False, family, 1.0, is_exact=True)[1:3]


def _advance_penalized(
    state: newton.State, evaluation: newton.Evaluation, settings: newton.Settings, penalty: Penalty
) -> newton.State:
    term = penalty(state.trial, state.use_modified_hessian)
    total = newton.Evaluation(*map(jnp.add, evaluation, term))
    return newton.advance_state(state, total, settings)


def run_newton(
    rows: Rows,
    objective: Callable[..., newton.Evaluation],
    state: newton.State,
    settings: newton.Settings,
    *args: PyTree,
    penalty: Penalty | None = None,
) -> newton.State:
    """Minimise the sum of `objective(block, point, use_modified_hessian, *args)` and `penalty`."""

    def take_step(state: newton.State) -> newton.State:
        evaluation = rows.sum(objective, state.trial, state.use_modified_hessian, *args)
        if penalty is None:
            return rows.call(newton.advance_state, state, evaluation, settings)
        return rows.call(_advance_penalized, state, evaluation, settings, penalty)

    return rows.while_loop(newton.is_running, take_step, state)


class WeightedRows(NamedTuple):
    """Rows in a well-conditioned basis, with the working weights of R's IRLS."""

    obs: MaskedObservations
    weights: Array

    def compute_gram(self) -> Array:
        """This block's contribution to X' W X."""
        return self.obs.design.compute_gram(self.obs.frequency * self.weights)

    def compute_leverage(self, factor: Array) -> Array:
        """The leverage of one observation in each row, given `invert_gram` of the whole X' W X."""
        return self.weights * jnp.square(self.obs.design.to_matrix() @ factor).sum(1)


def compute_working_weights(
    obs: MaskedObservations, eta: Array, family: Family, aux: AuxValues
) -> Array:
    """One observation's information in each row; 0 where the mean has reached its bound."""
    weights = family.compute_weighted_information(eta, obs.precision, aux)
    return obs.mask(jnp.where(jnp.isfinite(weights), weights, 0.0))


def compute_weighted_rows(
    obs: MaskedObservations, basis: Basis, eta: Array, family: Family, aux: AuxValues
) -> WeightedRows:
    """`obs` in `basis`, with the working weights at `eta`."""
    return WeightedRows(change_basis(obs, basis), compute_working_weights(obs, eta, family, aux))


def invert_gram(gram: Array, basis: Basis) -> Array:
    """R with R R' the inverse of `gram`, over the columns that `basis` keeps."""
    return compute_inverse_cholesky(restrict_matrix(gram, basis.is_kept)).matrix
