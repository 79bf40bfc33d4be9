"""Where a search starts: R's weighted least squares, and a constant fit to fall back on."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.design.basis import Basis
from jaxdev.design.block import expand_to_coefficients
from jaxdev.engine.problem import FitContext, FitOptions, FitProblem, KernelConfig
from jaxdev.execution import Rows
from jaxdev.likelihood.family import Family, ResponseMoments
from jaxdev.likelihood.objective import compute_loss, split_point
from jaxdev.likelihood.observations import DataSummary, MaskedObservations
from jaxdev.numerics.linalg import compute_inverse_cholesky, multiply_small, restrict_matrix
from jaxdev.solvers import newton

_FAST_PATH_MAX_EVALUATIONS = 12
_FAST_PATH_MIN_PIVOT = 1e-8
# In the unconstrained coordinate, such as log(theta).
_MAX_AUXILIARY_STEP = 2.0


class ConstantFit(NamedTuple):
    """Predictors that fit the mean response, and the intercepts that give them."""

    moments: ResponseMoments
    eta: Array
    intercept: Array


class Start(NamedTuple):
    """The basis of a search, and two points in it."""

    basis: Basis
    point: Array
    #: The constant fit, towards which an infeasible `point` is shortened.
    fallback: Array
    #: Whether the search is worth running.
    is_valid: Array
    #: With several predictors, the coefficients that make each nearest to 1.
    unit_coef: Array | None = None


def compute_constant_fit(summary: DataSummary, family: Family) -> ConstantFit:
    """A constant fit that lies inside the domain, whatever the offset."""
    average, offset = summary.mean_response, summary.offset_sum / summary.row_count
    moments = ResponseMoments(average, summary.response_squares / summary.weight_sum)
    if len(family.predictors) > 1:
        eta = family.initialize_predictors(average, summary.weight_sum, moments)
        return ConstantFit(moments, eta, eta.at[0].add(-offset))
    mean = family.initialize_mean(average, summary.weight_sum, average)
    means = jnp.stack([mean, abs(mean), jnp.full_like(mean, 0.5)])
    candidates = family.link.compute_predictor(means)
    eta = candidates[jnp.argmax(jnp.isfinite(candidates))]
    if family.has_two_bounds:
        # The midpoint of the domain leaves the widest margin for the offsets.
        eta = jnp.full_like(eta, 0.5)
    elif family.has_finite_bounds:
        # The boundary is at a predictor of 0, and |offset - mean offset| <= max_deviation.
        max_deviation = jnp.sqrt(abs(summary.offset_squares - summary.row_count * offset**2))
        offset -= jnp.sign(eta) * max_deviation
    return ConstantFit(moments, eta, eta - offset)


def _linearize_near_response(
    obs: MaskedObservations, family: Family, constant: ConstantFit, aux_coordinates: Array
) -> tuple[Array, ...]:
    """A predictor near each response, with the information and the score there."""

    def linearize(y: Array, precision: Array, columns: dict[str, Array]) -> tuple[Array, ...]:
        aux = family.decode_aux(aux_coordinates) | columns
        eta = family.initialize_predictors(y, precision, constant.moments)
        eta = jnp.where(jnp.isfinite(eta), eta, constant.eta[..., None])
        information = family.compute_start_weight(y, eta, aux)
        if family.uses_observed_information or not family.is_smooth:
            # A scoring step is unreliable here, so the start is a regression of `eta` itself.
            return eta, jnp.where(jnp.isfinite(information), information, 0.0), 0.0
        ones = jnp.ones_like(eta)
        _, score = jax.jvp(lambda at: family.unnormalized_log_prob(y, at, aux), (eta,), (ones,))
        return eta, information, score

    if not family.is_binary:
        return linearize(obs.y, obs.precision, obs.columns)
    pairs = linearize(jnp.arange(2.0), 1.0, {})
    return jax.tree.map(lambda pair: jnp.where(obs.y > 0, pair[1], pair[0]), pairs)


def sum_start_equations(
    obs: MaskedObservations, family: Family, constant: ConstantFit, aux_coordinates: Array
) -> tuple[Array, Array]:
    """Normal equations whose two solutions are the start and a predictor of 1.

    The start is one scoring step from means near the data, or the one that the user gave.
    """
    eta, information, score = _linearize_near_response(obs, family, constant, aux_coordinates)
    target = information * (eta - obs.offset) + score
    if obs.start_predictor is not None:
        target = information * obs.start_predictor
    weights = obs.weigh(information)
    return obs.design.compute_moments(weights, obs.weigh(target), weights, use_float32=True)


def project_start(
    obs: MaskedObservations,
    family: Family,
    defaults: tuple[ConstantFit, Array],
    row_fraction: Array,
) -> tuple[None, Array]:
    """The same two points without weights, which an orthonormal design gives with no solve.

    `row_fraction` is the fraction of the design's rows that this member has.
    """
    constant, aux_coordinates = defaults
    eta, information, score = _linearize_near_response(obs, family, constant, aux_coordinates)
    # The predictor near one trial is biased towards 0, and that near a count is not.
    target = eta - obs.offset + (score / information if family.takes_trials else 0.0)
    target = constant.intercept + obs.mask(target - constant.intercept) / row_fraction
    target = target if obs.start_predictor is None else obs.start_predictor
    return None, jnp.stack([obs.design.rmatvec(target), obs.design.rmatvec(jnp.ones(len(eta)))])


def solve_start_equations(
    equations: tuple[Array, Array],
    basis: Basis,
    summary: DataSummary,
    constant: ConstantFit,
    aux_coordinates: Array,
    config: KernelConfig,
) -> Start:
    """The `Start`. The last right-hand side belongs to the constant fit, and may follow several."""
    gram, sums = equations
    points = jnp.where(basis.is_kept, sums, 0.0)
    is_valid = (summary.row_count > 0) & (summary.invalid_count == 0)
    if config.is_shared:
        # A column may be aliased in the basis only because of rows that this member lacks.
        is_valid &= (summary.row_count == basis.row_count) | basis.is_kept.all()
    else:
        factor, pivots = compute_inverse_cholesky(restrict_matrix(gram, basis.is_kept))
        points = multiply_small(points, factor)
        if config.is_fallback:
            # Orthonormal under the starting weights, which may span many orders of magnitude.
            norms = jnp.linalg.norm(factor, axis=0)
            basis = basis._replace(matrix=basis.matrix @ factor, column_norms=norms)
        else:
            points = multiply_small(points, factor.T)
            is_valid &= (pivots > _FAST_PATH_MIN_PIVOT).all()
    intercepts = constant.intercept if basis.blocks else [constant.intercept]
    fallback = points[-1] * expand_to_coefficients(intercepts, basis.blocks)
    point, fallback = (jnp.append(coef, aux_coordinates) for coef in (points[0], fallback))
    return Start(basis, point, fallback, is_valid, points[-1] if basis.blocks else None)


def make_solver_settings(
    basis: Basis, summary: DataSummary, eta: Array, problem: FitProblem, options: FitOptions
) -> newton.Settings:
    """The scales and limits of a search in `basis`, given the constant fit's `eta`."""
    family, aux_count = problem.family, len(problem.aux_coordinates)
    norms = jnp.where(basis.is_kept & (basis.column_norms > 0), basis.column_norms, 1.0)
    etas = eta if basis.blocks else [eta]
    inverse_units, magnitudes = [], []
    for predictor, eta in zip(family.predictors, etas, strict=True):
        unit = predictor.link.get_predictor_unit(eta)
        inverse_units.append(1 / unit if predictor.link.has_asymptote else 0.0)
        magnitudes.append(jnp.sqrt(summary.row_count) * (unit + abs(eta)))
    magnitudes[0] += jnp.sqrt(summary.offset_squares)

    def append_auxiliary(coefficient_values: Array, auxiliary_value: float) -> Array:
        values = jnp.broadcast_to(coefficient_values, norms.shape)
        return jnp.append(values, jnp.full(aux_count, auxiliary_value))

    max_evaluations = _FAST_PATH_MAX_EVALUATIONS * (1 + 2 * (aux_count + (len(etas) > 1)))
    if options.config.is_fallback:
        max_evaluations = 10 * options.max_iter + 60
    predictor_scale = norms * expand_to_coefficients(inverse_units, basis.blocks)
    return newton.Settings(
        free=jnp.append(basis.is_kept, problem.free[len(norms) :]),
        predictor_scale=append_auxiliary(predictor_scale, 0.0),
        magnitude=append_auxiliary(expand_to_coefficients(magnitudes, basis.blocks) / norms, 1.0),
        max_step=append_auxiliary(jnp.inf, _MAX_AUXILIARY_STEP),
        scale=jnp.zeros(()) if family.has_dispersion else jnp.minimum(summary.mean_weight, 1.0),
        tol=options.tol,
        max_iter=options.max_iter,
        max_evaluations=jnp.asarray(max_evaluations),
    )


def _sum_aux_statistics(obs: MaskedObservations, point: Array, family: Family) -> list[Array]:
    """Weighted sums of the family's `compute_aux_statistics` at `point`."""
    statistics = family.compute_aux_statistics(obs.y, split_point(obs, point)[0])
    return [obs.weigh(values).sum() for values in statistics]


def to_auxiliary_coordinates(family: Family, values: dict[str, Array]) -> Array:
    """The unconstrained coordinates of the auxiliary parameters with these `values`."""
    constraints = family.auxiliary_parameters.items()
    coordinates = [constraint.encode_value(values[name]) for name, constraint in constraints]
    return jnp.hstack(coordinates) if any(map(jnp.ndim, coordinates)) else jnp.array(coordinates)


def fill_auxiliary_start(family: Family, given: Array) -> Array:
    """The `given` coordinates, and where those are NaN the family's default starts."""
    defaults = {name: constraint.init for name, constraint in family.auxiliary_parameters.items()}
    return jnp.where(jnp.isnan(given), to_auxiliary_coordinates(family, defaults), given)


def compute_defaults(summary: DataSummary, problem: FitProblem) -> tuple[ConstantFit, Array]:
    """The constant fit and the auxiliary coordinates that the start's regression uses."""
    constant = compute_constant_fit(summary, problem.family)
    return constant, fill_auxiliary_start(problem.family, problem.aux_coordinates)


def _initialize_auxiliary(
    points: tuple[Array, ...], sums: list[Array], weight_sum: Array, family: Family, given: Array
) -> tuple[list[Array], Array, Array]:
    """`points` with auxiliary parameters that suit the data, and the lower and upper limits."""
    means = [total / weight_sum for total in sums]
    guess = to_auxiliary_coordinates(family, family.initialize_aux(*means))
    guess = jnp.where(jnp.isnan(given) & jnp.isfinite(guess), guess, given)
    coordinates = fill_auxiliary_start(family, guess)
    size, limits = len(points[0]) - len(given), family.get_aux_limits(*means)
    names = [None] * size + [name for name, _ in family.iterate_coordinates()]
    lower, upper = jnp.array([limits.get(name or "", (-jnp.inf, jnp.inf)) for name in names]).T
    return [point.at[size:].set(coordinates) for point in points], lower, upper


def set_constant_predictors(
    point: Array, unit_coef: Array, values: dict[str, Array], context: FitContext
) -> Array:
    """`point`, with constant predictors for the parameters that have a finite start in `values`."""
    etas = [
        spec.link.compute_predictor(jnp.asarray(values[spec.name], float))
        if spec.has_own_design and spec.name in values
        else jnp.nan
        for spec in context.family.predictors
    ]
    coef, size = unit_coef * expand_to_coefficients(etas, context.basis.blocks), len(unit_coef)
    return point.at[:size].set(jnp.where(jnp.isfinite(coef), coef, point[:size]))


def _initialize_predicted(start: Start, sums: list[Array], context: FitContext) -> list[Array]:
    """The start and the fallback, with predicted parameters that suit the data."""
    values = context.family.initialize_aux(*(total / context.summary.weight_sum for total in sums))
    points = start.point, start.fallback
    return [set_constant_predictors(point, start.unit_coef, values, context) for point in points]


def initialize_search(
    rows: Rows, start: Start, problem: FitProblem, context: FitContext, is_fallback: bool
) -> tuple[newton.State, dict[str, Array]]:
    """The first state of a search, and the fields of `newton.Settings` that limit `aux`."""
    family, point, fallback, limits = context.family, start.point, start.fallback, {}

    def fit_auxiliary(*points: Array) -> tuple[list[Array], Array, Array]:
        sums = rows.sum(_sum_aux_statistics, points[0], family)
        arguments = points, sums, context.summary.weight_sum, family, problem.aux_coordinates
        return rows.call(_initialize_auxiliary, *arguments)

    if any(spec.has_own_design for spec in family.predictors):
        sums = rows.sum(_sum_aux_statistics, point, family)
        automatic_point, fallback = rows.call(_initialize_predicted, start, sums, context)
        point = automatic_point if problem.coef is None else point
    if family.auxiliary_parameters:
        (point, fallback), lower, upper = fit_auxiliary(point, fallback)
        limits = {"lower_limit": lower, "upper_limit": upper}
        if family.may_have_pole:
            (fallback,), _, _ = fit_auxiliary(fallback)
    # A start beyond a link's pole leads to a maximum that is worse than a constant.
    is_compared = is_fallback or family.may_have_pole
    value = rows.sum(compute_loss, fallback, family) if is_compared else jnp.inf
    return rows.call(newton.initialize_state, point, fallback, value, start.is_valid), limits
