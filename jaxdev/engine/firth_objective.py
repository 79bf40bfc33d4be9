"""Firth's adjusted score and its Jacobian, with Jeffreys' penalised likelihood as merit function.

With leverages h and working weights w, the adjustment is X' (h * d log|dmean/deta|) / 2 (Kosmidis
and Firth, 2009), and the gradient of the penalty log det(X' W X) / 2 is X' (h * d log w) / 2. They
are equal under a canonical link. Under any other, the adjusted score is not a gradient.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array
from jaxdev.design.assembly import assemble_derivatives
from jaxdev.design.basis import Basis, change_basis, compute_orthonormal_basis
from jaxdev.design.dense import DenseDesign
from jaxdev.execution import TracedRows
from jaxdev.likelihood import objective
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import MaskedObservations, summarize_rows
from jaxdev.numerics.autodiff import compute_derivatives
from jaxdev.numerics.linalg import PIVOT_FLOOR, compute_inverse_cholesky, restrict_matrix
from jaxdev.solvers import newton

# The second derivative of the logarithm of a smaller working weight would overflow.
_MIN_INFORMATION = 1e-100


@jax.tree_util.register_static
@dataclass(frozen=True)
class Curvature:
    """Whether the Jacobian is exact, at a cost of n p^3, or a positive definite upper bound."""

    is_exact: bool


class DesignPair(NamedTuple):
    """A block of rows in the user's columns, and in the basis of the free columns."""

    original: MaskedObservations
    working: MaskedObservations


class RowTerms(NamedTuple):
    """Each row's working weight w, and derivatives in its linear predictor."""

    #: w divided by the row's prior weight.
    information: Array
    log_weight_gradient: Array
    #: The first and second derivatives of log|dmean/deta|.
    adjustment: Array
    adjustment_gradient: Array


class ScoreSums(NamedTuple):
    """Sums over the rows at one point."""

    #: The negative log-likelihood, without the penalty.
    loss: Array
    #: The negative adjusted score, and the part of it that is not the merit function's gradient.
    gradient: Array
    remainder: Array
    #: The Jacobian's terms in single rows, or the modified Hessian.
    hessian: Array
    #: Third moments of the design. Their inner products are the Jacobian's terms in pairs of rows.
    moments: Array | None


def has_known_bounds(family: Family) -> bool:
    """Whether the domain is known to end at a finite predictor, where the penalty is infinite."""
    return family.has_finite_bounds and family.link.mean_range is not None


def compute_information(family: Family, eta: Array) -> Array:
    """The working weight at unit prior weight."""
    derivative = family.link.mean_derivative(eta)
    if family.has_canonical_link:
        return derivative
    return derivative / family.variance(eta, family.fixed_parameters) * derivative


def compute_row_terms(obs: MaskedObservations, eta: Array, family: Family) -> RowTerms:
    """The `RowTerms`, with an information of 0 where the mean has reached the end of its range."""
    information = compute_information(family, jax.lax.stop_gradient(eta))
    is_informative = obs.is_present & (information > _MIN_INFORMATION) & (information < jnp.inf)
    eta = jnp.where(is_informative, eta, family.link.compute_predictor(jnp.array(0.5)))
    _, first, second = compute_derivatives(
        lambda at: jnp.log(abs(family.link.mean_derivative(at))), eta
    )
    information, derivative = jax.jvp(
        lambda at: compute_information(family, at), (eta,), (jnp.ones_like(eta),)
    )
    return RowTerms(
        jnp.where(is_informative, information, 0.0), derivative / information, first, second
    )


def compute_weights(block: DesignPair, point: Array, family: Family) -> Array:
    """The diagonal of W at `point`, with the prior weights."""
    eta, _ = objective.split_point(block.working, point)
    return block.original.weigh(compute_row_terms(block.original, eta, family).information)


def sum_information(block: DesignPair, point: Array, basis: Basis, family: Family) -> Array:
    """This block's contribution to X' W X, in `basis`."""
    design = change_basis(block.original, basis).design
    return design.compute_gram(compute_weights(block, point, family))


def whiten_basis(gram: Array, basis: Basis) -> tuple[Basis, Array]:
    """The basis in which `gram` is the identity, and the penalty up to a constant.

    The penalty is -inf if `gram` is singular.
    """
    factor, pivots = compute_inverse_cholesky(restrict_matrix(gram, basis.is_kept))
    matrix = basis.matrix @ factor
    penalty = -jnp.log(jnp.where(basis.is_kept, jnp.diagonal(matrix), 1.0)).sum()
    is_regular = (pivots > PIVOT_FLOOR).all()
    return basis._replace(matrix=matrix), jnp.where(is_regular, penalty, -jnp.inf)


def compute_predictor_variances(obs: MaskedObservations, whitened: Basis) -> Array:
    """Each row's x' (X' W X)^-1 x, the variance of its linear predictor."""
    return jnp.square(change_basis(obs, whitened).design.to_matrix()).sum(1)


def evaluate_score(
    block: DesignPair,
    state: newton.State,
    whitened: Basis,
    penalty_weight: Array,
    family: Family,
    curvature: Curvature,
) -> ScoreSums:
    """This block's contribution at `state.trial`. `penalty_weight` multiplies the adjustment."""
    obs = block.working
    eta, _ = objective.split_point(obs, state.trial)
    loss, first, second = compute_derivatives(objective.make_row_loss(obs, family), eta)
    terms = compute_row_terms(obs, eta, family)
    vectors = change_basis(block.original, whitened).design.to_matrix()
    # Half of the leverage per unit of prior weight, as `assemble_derivatives` applies the weights.
    half_leverage = penalty_weight / 2 * terms.information * jnp.square(vectors).sum(1)

    diagonal = abs(second) + half_leverage * abs(terms.adjustment_gradient)
    moments = None
    if curvature.is_exact:
        product = terms.adjustment_gradient + terms.adjustment * terms.log_weight_gradient
        diagonal = jnp.where(state.use_modified_hessian, diagonal, second - half_leverage * product)
        first_index, second_index = np.triu_indices(vectors.shape[1])
        pairs = vectors.T[first_index] * vectors.T[second_index]
        pairs *= np.where(first_index == second_index, 1.0, np.sqrt(2))[:, None]
        factors = [terms.adjustment] + [terms.log_weight_gradient] * (not family.has_canonical_link)
        design, weights = obs.design.to_matrix(), obs.weigh(terms.information)
        moments = jnp.stack([pairs @ (design * (weights * f)[:, None]) for f in factors])
    adjusted = first - half_leverage * terms.adjustment
    gradient, hessian = assemble_derivatives(
        [obs.design], [adjusted], [[diagonal]], weigh=obs.weigh
    )
    remainder = jnp.zeros_like(gradient)
    if not family.has_canonical_link:
        merit_term = 0.0 if has_known_bounds(family) else terms.log_weight_gradient
        remainder = obs.design.rmatvec(obs.weigh(half_leverage * (merit_term - terms.adjustment)))
    return ScoreSums(obs.weigh(loss).sum(), gradient, remainder, hessian, moments)


def compute_adjustment(
    block: DesignPair, point: Array, family: Family, columns: Array, has_intercept: bool
) -> Array:
    """The term that Firth's method subtracts from the loss gradient; `block` holds every row.

    It is differentiable in `point` and in the data.
    """
    original = block.original
    assert isinstance(original.design, DenseDesign)
    design = replace(original.design, values=jax.lax.stop_gradient(original.design.values))
    summary = jax.lax.stop_gradient(summarize_rows(original))
    constant_rows = TracedRows(original._replace(design=design))
    full_basis = compute_orthonormal_basis(constant_rows, summary, columns, has_intercept)
    whitened, _ = whiten_basis(sum_information(block, point, full_basis, family), full_basis)
    terms = compute_row_terms(original, objective.split_point(block.working, point)[0], family)
    leverages = compute_predictor_variances(original, whitened) * original.weigh(terms.information)
    return block.working.design.rmatvec(leverages * terms.adjustment / 2)
