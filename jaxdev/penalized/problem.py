"""From the arguments of `lasso_path` to each member's problem over standardised columns."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdev import arrays
from jaxdev.arrays import Array, divide_safely, expand_batch_dims, get_namespace, is_traced
from jaxdev.design.block import BlockSpec
from jaxdev.design.scaling import BlockScaling, ColumnScaling, compute_scaling, split_scaling
from jaxdev.engine.status import has_finite_maximum, has_maximum
from jaxdev.errors import require_count
from jaxdev.execution import Block
from jaxdev.inference.estimation import estimate_model
from jaxdev.inference.members import get_max_row_count
from jaxdev.likelihood.family import AuxValues, Family, ResponseMoments
from jaxdev.likelihood.observations import MaskedObservations, mask_observations
from jaxdev.memory import require_memory
from jaxdev.model import Model, inputs
from jaxdev.results.fit import Fit
from jaxdev.selection.submodel import detach_model, find_slopes, mask_incomplete_rows
from jaxdev.solvers.lasso.path import NullFit, PathRequest
from jaxdev.solvers.lasso.proximal import PathConfig, Problem

#: glmnet's rule: the path of a ridge penalty starts where that of this `l1_ratio` would.
MIN_L1_RATIO = 1e-3
# glmnet's last lambda over the first, with fewer rows than columns and with more.
_WIDE_RATIO, _TALL_RATIO = 1e-2, 1e-4
DEFAULT_TOL = 1e-8
DEFAULT_LAMBDA_COUNT = 100
# A search from many starts would take far longer than the path on more columns than this.
_MAX_MULTISTART_COLUMNS = 100
_FLOAT_BYTES = 8

#: A description of the valid values, and an elementwise test for them.
Domain = tuple[str, Callable[[Array], Array]]
NONNEGATIVE: Domain = ("finite and zero or more", lambda a: (a >= 0) & (a < np.inf))
_L1_RATIOS: Domain = ("between 0 (ridge) and 1 (LASSO)", lambda a: (a >= 0) & (a <= 1))
_FRACTIONS: Domain = ("strictly between 0 and 1", lambda a: (a > 0) & (a < 1))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Penalty:
    """All that defines the objective beside the model and lambda. Arrays have the batch axes."""

    l1_ratio: Array
    #: One per slope, before rescaling.
    factors: Array
    tol: Array
    standardize: Array
    #: Starts from the null fit: the coordinates of its `aux`, and its intercepts. NaN if unknown.
    null_aux: Array
    null_intercepts: Array
    #: The maximum-likelihood coefficients and coordinates, if the family has several maxima.
    full_fit: tuple[Array, Array] | None
    #: The design of each predictor.
    blocks: tuple[BlockSpec, ...] = field(metadata={"static": True})
    #: Whether `l1_ratio` is known to be 1.
    is_lasso: bool = field(metadata={"static": True})

    @property
    def is_intercept(self) -> Array:
        """A mask over the coefficients."""
        return np.concatenate([np.arange(spec.size) < spec.has_intercept for spec in self.blocks])

    def insert_intercepts(self, slopes: Array, intercepts: Array = 0.0) -> Array:
        """One value for each coefficient, from one for each slope and for each intercept."""
        indices = np.flatnonzero(self.is_intercept)
        values = jnp.concatenate([jnp.broadcast_to(intercepts, indices.shape), slopes])
        return values[np.argsort(np.argsort(~self.is_intercept, kind="stable"))]

    def is_valid(self) -> Array:
        """Whether one member's values are in range; under `jit` nothing else checks them."""
        is_valid = ((self.factors >= 0) & jnp.isfinite(self.factors)).all() & (self.tol > 0)
        return is_valid & (self.factors.sum() > 0) & (self.l1_ratio >= 0) & (self.l1_ratio <= 1)


class Grid(NamedTuple):
    """The lambdas of one member, and any warm start."""

    #: Lambdas; if `is_relative`, the powers of `ratio` that multiply `NullFit.lambda_max`.
    values: Array
    is_relative: Array
    #: NaN for the default.
    ratio: Array
    #: From an earlier path: coefficients on the data's scale, and its null fit.
    start: Array | None = None
    null_fit: NullFit | None = None
    #: The remaining fields serve a family with estimated `aux`. These coordinates go with `start`.
    start_aux: Array | None = None
    #: For each lambda, whether the coefficients are solved at the null model's `aux`.
    is_aux_fixed: Array | None = None
    #: If given, lambda is multiplied by the information relative to the null model's, which makes
    #: the solution's norm continuous in lambda. The product is the lambda that is reported.
    is_rescaled: Array | None = None


class Task(NamedTuple):
    """One member's inputs beside its rows."""

    family: Family
    penalty: Penalty
    grid: Grid


class RowLoss(NamedTuple):
    """The data that define each row's term of the objective.

    The `eta` of several predictors is their concatenation.
    """

    family: Family
    y: Array
    #: They sum to 1.
    weights: Array
    #: The family's per-row columns.
    columns: AuxValues
    #: The coordinates of `aux`, where a method gets None.
    null_aux: Array
    #: Predictors inside the domain, for the rows of zero weight.
    padding_eta: Array

    def get_arguments(self, coordinates: Array | None, eta: Array) -> tuple[Array, ...]:
        """The `y`, `eta` and `aux` that the family's methods take."""
        family, is_used = self.family, self.weights > 0
        aux = family.decode_aux(self.null_aux if coordinates is None else coordinates)
        padding = self.padding_eta
        if len(family.predictors) > 1:
            eta, is_used, padding = eta.reshape(-1, len(self.y)), is_used[None], padding[:, None]
        return self.y, jnp.where(is_used, eta, padding), aux | self.columns

    def compute_losses(self, coordinates: Array | None, eta: Array) -> Array:
        """The weighted negative log-likelihoods at unit dispersion, less terms in `y` alone."""
        log_probs = self.family.unnormalized_log_prob(*self.get_arguments(coordinates, eta))
        return jnp.where(self.weights > 0, -self.weights * log_probs, 0.0)

    def compute_deviance(self, coordinates: Array | None, eta: Array) -> Array:
        """The weighted mean deviance."""
        deviances = self.family.deviance(*self.get_arguments(coordinates, eta))
        mean = jnp.where(self.weights > 0, deviances, 0.0) @ self.weights
        return jnp.maximum(mean, 0.0) if self.family.has_deviance else mean

    def compute_information(self, coordinates: Array) -> Array:
        """The mean curvature of the loss at predictors near the responses."""
        family, y = self.family, self.y
        moments = ResponseMoments(self.weights @ y, self.weights @ jnp.square(y))
        eta = family.initialize_predictors(y, 1.0, moments)
        eta = jnp.where(jnp.isfinite(eta), eta, jnp.asarray(self.padding_eta)[..., None])
        values = family.compute_start_weight(*self.get_arguments(coordinates, eta))
        return jnp.where(jnp.isfinite(values), values, 0.0) @ self.weights


class WorkingProblem(NamedTuple):
    """One member in working coordinates."""

    problem: Problem
    request: PathRequest
    rows: RowLoss
    scaling: ColumnScaling | BlockScaling


def mask_rows(block: Block, family: Family) -> MaskedObservations:
    """The observations of a block. Row norms replace X, which reveals NaN without copying it."""
    norms = abs(lax.stop_gradient(block.columns.X)).sum(1, keepdims=True)
    block = block._replace(columns=block.columns._replace(X=norms))
    return mask_observations(block, family, intercept=False)


def build_problem(X: Array, obs: MaskedObservations, weights: Array, task: Task) -> WorkingProblem:
    """Rows of zero `weights` do not enter the objective, but stay in the design for prediction."""
    family, penalty, grid = task
    row_count, weights = (weights > 0).sum(), divide_safely(weights, weights.sum(), 0.0)
    has_intercept = penalty.blocks[0].has_intercept
    columns = compute_scaling(X, obs.is_present, weights, has_intercept)
    columns = columns._replace(is_centered=has_intercept or family.has_implied_intercept)
    # Only an observed row is sure to have a finite density in a custom family.
    y, row_columns = jax.tree.map(
        lambda a: jnp.where(obs.is_present, a, a[jnp.argmax(weights)]), (obs.y, obs.columns)
    )
    offset = jnp.broadcast_to(obs.offset, weights.shape)
    if family.is_least_squares:
        # The rounding error of a large mean would exceed the gradients at the end of the path.
        shift = lax.stop_gradient(weights @ (y - offset)) * has_intercept
        y, offset = y - offset - shift, jnp.zeros_like(offset)
        columns = columns._replace(response_shift=shift)
    scaling: ColumnScaling | BlockScaling = columns
    if len(penalty.blocks) == 1:
        eta, intercepts = lax.stop_gradient(_initialize_intercept(y, offset, weights, family))
    else:
        scaling = split_scaling(columns, penalty.blocks)
        moments = ResponseMoments(weights @ y, weights @ jnp.square(y))
        eta = lax.stop_gradient(family.initialize_predictors(moments.mean, row_count, moments))
        intercepts = eta[np.array([spec.has_intercept for spec in penalty.blocks])]
        offset = jnp.pad(offset, (0, (len(eta) - 1) * len(offset)))
    intercepts = jnp.where(jnp.isnan(penalty.null_intercepts), intercepts, penalty.null_intercepts)
    rows = RowLoss(family, y, weights, row_columns, penalty.null_aux, eta)

    units = jnp.where(penalty.standardize, 1.0, 1 / scaling.scales)
    factors = divide_safely(penalty.factors * len(units), penalty.factors.sum(), 0.0)
    l1 = penalty.insert_intercepts(penalty.l1_ratio * factors * units)
    l2 = penalty.insert_intercepts((1 - penalty.l1_ratio) * factors * units**2)
    loss = jax.tree_util.Partial(RowLoss.compute_losses, rows, None)
    problem = Problem(scaling.make_design(X, obs.is_present), offset, loss, l1, l2)

    default_ratio = jnp.where(obs.mask(obs.frequency).sum() < X.shape[1], _WIDE_RATIO, _TALL_RATIO)
    ratio = jnp.where(jnp.isnan(grid.ratio), default_ratio, grid.ratio)
    lambdas = jnp.where(grid.is_relative, ratio ** (grid.values * grid.is_relative), grid.values)
    has_valid_grid = ((lambdas >= 0) & jnp.isfinite(lambdas)).all() & (ratio > 0) & (ratio < 1)
    request = PathRequest(
        lambdas=lambdas,
        is_relative=grid.is_relative,
        factors=penalty.insert_intercepts(
            jnp.maximum(penalty.l1_ratio, MIN_L1_RATIO) * factors * units
        ),
        tol=penalty.tol,
        tol_scales=penalty.insert_intercepts(
            jnp.where(factors > 0, units, units.min()), units.min()
        ),
        start=penalty.insert_intercepts(jnp.zeros_like(units), intercepts),
        null_fit=grid.null_fit,
        is_valid=(row_count > 0) & ~obs.is_invalid.any() & penalty.is_valid() & has_valid_grid,
        use_continuation=penalty.is_lasso & (row_count * len(penalty.blocks) <= len(l1)),
    )
    return WorkingProblem(problem, request, rows, scaling)


def _initialize_intercept(
    y: Array, offset: Array, weights: Array, family: Family
) -> tuple[Array, Array]:
    """A predictor near the mean response, and a matching intercept inside the domain.

    Unlike `compute_constant_fit`, it prefers the mean itself. Without an offset that is the null
    fit of an exponential family, so the path needs no iteration to find its first lambda.
    """
    average, (low, high) = weights @ y, family.mean_range
    means = jnp.stack([average, family.initialize_mean(average, 1.0, average), abs(average), 0.5])
    candidates = family.link.compute_predictor(means)
    eta = candidates[jnp.argmax(jnp.isfinite(candidates) & (means > low) & (means < high))]
    if not family.has_finite_bounds:
        return eta, eta - weights @ offset
    # The domain boundary is at a predictor of 0.
    sign = jnp.where(eta < 0, -1.0, 1.0)
    return eta, eta - sign * jnp.where(weights > 0, sign * offset, jnp.inf).min()


def validate_option(value: Any, name: str, domain: Domain, model: Model, ndim: int = 0) -> Array:
    """`value` with the model's batch axes before its `ndim` axes. The kernel checks a tracer."""
    array = inputs.read_numbers(value, name)
    if not is_traced(array):
        array = np.asarray(array, dtype=float)
        if (invalid := array[~domain[1](array)]).size:
            raise ValueError(f"`{name}` must be {domain[0]}, but holds {invalid[0]:g}.")
    actual, expected = array.shape[: max(array.ndim - ndim, 0)], model.batch_shape
    size_pairs = zip(actual[::-1], expected[::-1], strict=False)
    if len(actual) > len(expected) or any(a not in (1, b) for a, b in size_pairs):
        form = "one vector" if ndim else "one number"
        form += f", or one for each member of the batch {expected}" if expected else ""
        raise ValueError(f"`{name}` has shape {array.shape}, but must be {form}.")
    return expand_batch_dims(array, ndim, model.rank)


def validate_model(source: Any) -> Model:
    """The model of `source`, which needs slopes and a smooth log-likelihood."""
    model = source.model if isinstance(source, Fit) else source
    if not isinstance(model, Model):
        raise TypeError(f"The LASSO takes a jd.Model or a Fit, not {type(model).__name__}.")
    if not model.family.is_smooth:
        raise ValueError(
            f"The LASSO needs a smooth log-likelihood, and that of the {model.family.name} family "
            "has a kink. For a robust path, use the Huber or the Student t family."
        )
    if model.family.takes_trials and model.family.auxiliary_parameters:
        raise ValueError(
            "A LASSO path begins at the null model, and a constant does not determine a guess or "
            "a lapse rate. Give the rates as numbers."
        )
    if model.included_mask is not None:
        raise ValueError("The LASSO needs a batch whose members all have the same columns.")
    if model.data.X.shape[-1] == 0:
        raise ValueError("The model has no columns to penalise.")
    return model


def make_penalty(model: Model, l1_ratio: Any, factors: Any, standardize: Any, tol: Any) -> Penalty:
    """The validated `Penalty`."""
    slope_count = len(find_slopes(model))
    factors = np.ones(slope_count) if factors is None else factors
    factors = validate_option(factors, "penalty_factor", NONNEGATIVE, model, ndim=1)
    if factors.shape[-1] != slope_count:
        raise ValueError(
            f"`penalty_factor` has {factors.shape[-1]} entries, but needs one for each of the "
            f"{slope_count} columns of all predictors, without intercepts."
        )
    if not is_traced(factors) and not factors.any(-1).all():
        raise ValueError("`penalty_factor` is all zeros, so nothing is penalised. Use jd.fit.")
    if not isinstance(standardize, bool | np.bool_):
        raise ValueError(f"`standardize` must be True or False, not {standardize!r}.")
    l1_ratio = validate_option(l1_ratio, "l1_ratio", _L1_RATIOS, model)
    tol = validate_option(DEFAULT_TOL if tol is None else tol, "tol", _FRACTIONS, model)
    standardize = np.full((1,) * model.rank, standardize)
    is_lasso = not is_traced(l1_ratio) and bool((l1_ratio == 1).all())
    starts = *_estimate_null_fit(model), _estimate_full_fit(model)
    return Penalty(
        l1_ratio, factors, tol, standardize, *starts, model.layout.predictor_blocks, is_lasso
    )


def select_slopes(model: Model, is_kept: Array) -> Model:
    """The model with its intercepts and the slopes in the mask `is_kept`, on the same rows."""
    data, layout = mask_incomplete_rows(model).data, model.layout
    is_slope = layout.coefficient_columns >= 0
    is_kept = is_kept & is_slope
    names = tuple(itertools.compress(layout.names, is_kept | ~is_slope))
    ends = np.cumsum(np.append(False, is_kept))[np.cumsum([0, *(b.size for b in layout.blocks)])]
    blocks = tuple(
        replace(spec, start=int(start), stop=int(stop))
        for spec, (start, stop) in zip(layout.blocks, itertools.pairwise(ends), strict=True)
    )
    data = data._replace(X=data.X[..., layout.coefficient_columns[is_kept]])
    return model.replace(data=data, layout=replace(layout, names=names, terms=(), blocks=blocks))


def _estimate_null_fit(model: Model) -> tuple[Array, Array]:
    """The null model's `aux` coordinates and intercepts, unless the solver finds them itself."""
    if not (model.family.auxiliary_parameters or model.layout.blocks):
        starts = np.empty(0), np.full(int(model.intercept), np.nan)
        return expand_batch_dims(starts[0], 1, model.rank), expand_batch_dims(
            starts[1], 1, model.rank
        )
    fit = estimate_model(detach_model(select_slopes(model, np.False_)))
    aux = get_namespace(fit).where(has_maximum(fit.status)[..., None], fit.aux_coordinates, np.nan)
    return aux, fit.coef


def _estimate_full_fit(model: Model) -> tuple[Array, Array] | None:
    """The highest of the likelihood's maxima, at which the path must end; NaN if it has none."""
    (row_count, column_count), family = model.data.X.shape[-2:], model.family
    is_affordable = column_count <= _MAX_MULTISTART_COLUMNS
    can_saturate = len(model.names) + family.aux_count >= row_count
    if not (family.is_multimodal and family.auxiliary_parameters and is_affordable) or can_saturate:
        return None
    fit = estimate_model(detach_model(model))
    xp = get_namespace(fit)
    parameters = xp.nan_to_num(fit.coef), fit.aux_coordinates
    nans = tuple(xp.full_like(values, np.nan) for values in parameters)
    return arrays.select_tree_by_mask(has_finite_maximum(xp.asarray(fit.status)), parameters, nans)


def make_absolute_grid(lambdas: Array) -> Grid:
    """The `Grid` of decreasing lambdas that have the batch axes."""
    shape = (1,) * (lambdas.ndim - 1)
    return Grid(lambdas, np.full(shape, False), np.full(shape, np.nan))


def make_grid(model: Model, lambdas: Any, n_lambdas: Any, min_ratio: Any) -> Grid:
    """The validated `Grid`."""
    require_path_memory(model, lambdas, n_lambdas)
    if lambdas is not None:
        if min_ratio is not None:
            raise ValueError("Give `lambdas` or `lambda_min_ratio`, not both.")
        lambdas = validate_option(lambdas, "lambdas", NONNEGATIVE, model, ndim=1)
        if lambdas.shape[-1] == 0:
            raise ValueError("`lambdas` is empty.")
        return make_absolute_grid(get_namespace(lambdas).sort(lambdas, axis=-1)[..., ::-1])
    shape = (1,) * model.rank
    ratio = np.full(shape, np.nan)
    if min_ratio is not None:
        ratio = validate_option(min_ratio, "lambda_min_ratio", _FRACTIONS, model)
    powers = expand_batch_dims(np.linspace(0, 1, int(n_lambdas)), 1, model.rank)
    return Grid(powers, np.full(shape, True), ratio)


def require_path_memory(model: Model, lambdas: Any, n_lambdas: Any, fold_count: int = 0) -> None:
    """Raise a `DataError` unless the results and one member's working arrays fit in memory."""
    lambda_count = require_count("n_lambdas", n_lambdas)
    if lambdas is not None:
        lambda_count = (np.shape(inputs.read_numbers(lambdas, "lambdas")) or (1,))[-1]
    member_count = math.prod(model.batch_shape)
    row_count, width = get_max_row_count(model), len(model.names)
    config = PathConfig(row_count, width, lambda_count, model.family.is_least_squares)
    design_size = row_count * (width if config.is_quadratic else 2 * width + 4 * config.window_size)
    solver_size = 4 * width * (lambda_count + 2 * config.window_size)
    result_size = 2 * member_count * lambda_count * (width + 3 + 3 * fold_count)
    description = f"A LASSO path of {row_count:,} x {width:,} at {lambda_count:,} lambdas"
    description += f", with {fold_count:,} folds," if fold_count else ""
    description += f" for {member_count:,} members" if model.batch_shape else ""
    remedy = f"Reduce `n_lambdas`{', `folds`' if fold_count else ''} or the size of the data."
    require_memory(_FLOAT_BYTES * (design_size + solver_size + result_size), description, remedy)
