"""The search for the maximum of a user's log-likelihood over a pytree of parameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, PyTree, as_result, get_namespace, is_traced
from jaxdev.engine.status import Status, describe_problems
from jaxdev.execution import Members, Rows, absorb_vmap, map_members, workarounds
from jaxdev.execution.closures import Program
from jaxdev.inference.data_hashes import ArraySpec, hash_columns
from jaxdev.likelihood.constraints import Constraint
from jaxdev.likelihood.family import AUXILIARY_COORDINATE_RANGE
from jaxdev.numerics import autodiff
from jaxdev.numerics.autodiff import attach_implicit_derivative, attach_implicit_rule
from jaxdev.numerics.linalg import PIVOT_FLOOR, compute_inverse_cholesky
from jaxdev.solvers import newton, optax_adapter


@jax.tree_util.register_static
@dataclass(frozen=True)
class Parameterization:
    """The structure of the parameters, and each leaf's shape and range."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    constraints: tuple[Constraint, ...]
    paths: tuple[str, ...]

    @classmethod
    def from_init(cls, init: PyTree) -> tuple["Parameterization", list[Array]]:
        """The parameterisation of `init`, and the start of each leaf."""
        pairs, structure = jax.tree.flatten_with_path(init, lambda a: isinstance(a, Constraint))
        leaves = [leaf if isinstance(leaf, Constraint) else Constraint(leaf) for _, leaf in pairs]
        starts = [get_namespace(leaf).asarray(leaf.init, dtype=float) for leaf in leaves]
        if not sum(start.size for start in starts):
            raise ValueError("`init` holds no parameters.")
        paths = (jax.tree_util.keystr(p, simple=True, separator=".") or "param" for p, _ in pairs)
        constraints = tuple(replace(leaf, init=None) for leaf in leaves)
        shapes = tuple(start.shape for start in starts)
        return cls(structure, shapes, constraints, tuple(paths)), starts

    @property
    def names(self) -> list[str]:
        """A name for each number."""
        return [
            path + (str(list(index)) if index else "")
            for path, shape in zip(self.paths, self.shapes, strict=True)
            for index in np.ndindex(shape)
        ]

    @property
    def is_bounded(self) -> Array:
        """Which numbers have a constraint."""
        sizes = [math.prod(shape) for shape in self.shapes]
        return np.repeat([constraint.is_bounded for constraint in self.constraints], sizes)

    @property
    def is_zero_interior(self) -> Array:
        """Which numbers have 0 strictly inside their range."""
        sizes = [math.prod(shape) for shape in self.shapes]
        return np.repeat([each.low < 0 < each.high for each in self.constraints], sizes)

    def _split(self, vector: Array) -> list[Array]:
        stops = np.cumsum([math.prod(shape) for shape in self.shapes])
        return get_namespace(vector).split(vector, stops[:-1], axis=-1)

    def unflatten(self, vector: Array) -> PyTree:
        """The pytree of a vector, with the vector's leading axes before each leaf's own."""
        parts = zip(self._split(vector), self.shapes, strict=True)
        leaves = [as_result(part.reshape(vector.shape[:-1] + shape)) for part, shape in parts]
        return self.structure.unflatten(leaves)

    def unflatten_axis(self, values: Array) -> PyTree:
        """`unflatten` of (..., parameters, k), whose last axis stays last in each leaf."""
        xp = get_namespace(values)
        tree = self.unflatten(xp.moveaxis(values, -1, 0))
        return jax.tree.map(lambda leaf: xp.moveaxis(leaf, 0, -1), tree)

    @property
    def leaf_types(self) -> PyTree:
        """The shapes of one member's parameters, for tracing."""
        return self.structure.unflatten(jax.ShapeDtypeStruct(s, np.float64) for s in self.shapes)

    def unconstrain(self, starts: list[Array]) -> Array:
        """The unconstrained vector of one value per leaf."""
        parts = zip(self.constraints, starts, strict=True)
        coordinates = [constraint.encode_value(start).ravel() for constraint, start in parts]
        return jnp.concatenate(coordinates)

    def constrain(self, point: Array) -> Array:
        """The parameters at unconstrained coordinates, as a vector."""
        parts = zip(self.constraints, self._split(point), strict=True)
        values = [constraint.decode_coordinate(part) for constraint, part in parts]
        return jnp.concatenate(values, axis=-1)


class Optimum(NamedTuple):
    """One member's results."""

    point: Array
    values: Array
    #: R with R R' the inverse observed information of `point`; NaN unless converged.
    inverse_cholesky_factor: Array
    #: The derivative of `values` in `point`.
    derivatives: Array
    loglik: Array
    status: Array
    iterations: Array
    #: The hashes of the columns of each array of the data; see `data_hashes`.
    hashes: Any = None

    def describe_status(self) -> str:
        """The warning text for one fit or a batch; empty if there is no problem."""
        return describe_problems(self.status, np.zeros((*self.status.shape, 0), bool), [])


@jax.tree_util.register_static
@dataclass(frozen=True)
class Method:
    """The static part of a problem."""

    program: Program
    parameters: Parameterization
    optimizer: Any
    arrays: tuple[ArraySpec, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        """A jaxpr cannot be pickled, and neither can a lambda, so a pickle holds None."""
        return type(None), ()

    def __deepcopy__(self, _: Any) -> Self:
        return self


class Options(NamedTuple):
    """What all members share."""

    method: Method
    tol: Array
    max_iter: Array


class Inputs(NamedTuple):
    """One member's inputs."""

    data: PyTree
    #: What the log-likelihood closed over.
    constants: list[Array]
    init: PyTree
    #: How many rows of `data` count, if it is padded.
    row_count: Array = None
    #: How often each row counts, in a resample.
    frequency: Array = None
    optimum: Optimum | None = None
    inverse_hessian: Array = None


def compute_row_logliks(inputs: Inputs, method: Method, point: Array) -> Array:
    """What `log_lik` returns at the unconstrained coordinates `point`."""
    params = method.parameters.unflatten(method.parameters.constrain(point))
    return method.program(inputs.constants, params, inputs.data)


def make_loss(inputs: Inputs, method: Method) -> Callable[[Array], Array]:
    """The negative log-likelihood, as a function of the unconstrained coordinates."""

    def compute_loss(point: Array) -> Array:
        values = compute_row_logliks(inputs, method, point)
        if inputs.frequency is not None:
            values = jnp.where(inputs.frequency > 0, inputs.frequency * values, 0.0)
        if inputs.row_count is not None:
            values = jnp.where(jnp.arange(len(values)) < inputs.row_count, values, 0.0)
        return -values.sum()

    return compute_loss


def evaluate_loss(loss: Callable[[Array], Array], point: Array) -> newton.Evaluation:
    """`loss` with its gradient and Hessian."""

    def compute_gradient(point: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(loss)(point)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jacfwd(compute_gradient, has_aux=True)(point)
    return newton.Evaluation(value, gradient, hessian, jnp.zeros(()))


def _make_optimum(
    point: Array, evaluation: newton.Evaluation, status: Array, iterations: Array, method: Method
) -> Optimum:
    is_converged, is_invalid = status == Status.CONVERGED.value, status == Status.INVALID_DATA.value
    hessian = autodiff.stop_gradient_unless(is_converged, evaluation.hessian)
    factor = jnp.where(is_converged, compute_inverse_cholesky(hessian).matrix, jnp.nan)
    values, derivatives = jax.jvp(method.parameters.constrain, (point,), (jnp.ones_like(point),))
    outputs = point, values, -evaluation.value
    point, values, loglik = (jnp.where(is_invalid, jnp.nan, a) for a in outputs)
    return Optimum(point, values, factor, derivatives, loglik, status, iterations)


def _maximize_member(_: Rows, inputs: Inputs, options: Options) -> Optimum:
    method = options.method
    loss, is_bounded = make_loss(inputs, method), method.parameters.is_bounded
    start = method.parameters.unconstrain(inputs.init)
    start_value = loss(start)
    settings = newton.Settings(
        free=np.ones(len(start), bool),
        predictor_scale=np.zeros(len(start)),
        magnitude=np.zeros(len(start)),
        max_step=np.where(is_bounded, 2.0, np.inf),
        scale=1.0,
        tol=options.tol,
        max_iter=options.max_iter,
        max_evaluations=10 * options.max_iter + 60,
        lower_limit=jnp.where(is_bounded, start - AUXILIARY_COORDINATE_RANGE, -jnp.inf),
        upper_limit=jnp.where(is_bounded, start + AUXILIARY_COORDINATE_RANGE, jnp.inf),
    )

    def adapt_settings(point: Array, evaluation: newton.Evaluation) -> newton.Settings:
        # A parameter has no known units, so its step is measured relative to its magnitude.
        size = abs(point) + 1e-6 / jnp.sqrt(abs(jnp.diagonal(evaluation.hessian)) + 1e-200)
        return settings._replace(predictor_scale=jnp.where(is_bounded, 0.0, 1 / size))

    def take_step(state: newton.State) -> newton.State:
        evaluation = evaluate_loss(loss, state.trial)
        return newton.advance_state(state, evaluation, adapt_settings(state.trial, evaluation))

    state = newton.initialize_state(start, start, jnp.inf, jnp.isfinite(start_value))
    if method.optimizer is None:
        state = jax.lax.while_loop(newton.is_running, take_step, state)
    else:
        shape = method.program.shape
        row_count = math.prod(shape) if shape else 1 + abs(start_value)
        state = optax_adapter.minimize_with_optax(
            lambda point, _: evaluate_loss(loss, point),
            method.optimizer,
            state,
            settings,
            divisor=row_count if inputs.row_count is None else inputs.row_count,
            adapt=adapt_settings,
        )
    evaluation = evaluate_loss(loss, state.point)
    is_identified = (compute_inverse_cholesky(evaluation.hessian).pivots > 10 * PIVOT_FLOOR).all()
    is_optimal = state.outcome == newton.Outcome.OPTIMAL
    is_converged = is_optimal & is_identified & jnp.isfinite(evaluation.value)
    # A non-identified direction is flat at once; a diverging one only after many steps.
    is_unbounded = state.outcome == newton.Outcome.UNBOUNDED
    is_separated = is_unbounded & ((state.flat_steps > 5) | (state.flat_steps == 0))
    conditions = [~jnp.isfinite(start_value), is_converged, is_separated]
    codes = [Status.INVALID_DATA.value, Status.CONVERGED.value, Status.SEPARATED.value]
    status = jnp.select(conditions, codes, Status.NOT_CONVERGED.value).astype(jnp.int32)
    optimum = _make_optimum(state.point, evaluation, status, state.iterations, method)
    return optimum._replace(hashes=hash_columns(method.arrays, inputs.constants, inputs.data))


def _solve_member_locally(_: Rows, inputs: Inputs, options: Options) -> Optimum:
    """The known `inputs.optimum`, as a differentiable function of the data."""
    known, method = inputs.optimum, options.method
    assert known is not None
    is_converged = known.status == Status.CONVERGED.value
    loss = make_loss(autodiff.stop_gradient_unless(is_converged, inputs), method)
    gradient = jax.grad(loss)(known.point)
    point = attach_implicit_derivative(known.point, gradient, lambda r: inputs.inverse_hessian @ r)
    evaluation = evaluate_loss(loss, point)
    result = _make_optimum(point, evaluation, known.status, known.iterations, method)
    result = autodiff.stop_gradient_unless(is_converged, result._replace(hashes=known.hashes))
    # Without a finite maximum the implicit function theorem does not apply.
    values, loglik = (
        autodiff.mark_undefined_derivative(value, (inputs.constants, inputs.data), ~is_converged)
        for value in (result.values, result.loglik)
    )
    return result._replace(values=values, loglik=loglik)


def _make_local_solve(_: Members, options: Options, optimum: Optimum) -> Callable[..., Optimum]:
    factor = jnp.nan_to_num(optimum.inverse_cholesky_factor)
    inverse_hessian = factor @ jnp.swapaxes(factor, -1, -2)

    def solve_locally(members: Members) -> Optimum:
        inputs = members.batched_args._replace(optimum=optimum, inverse_hessian=inverse_hessian)
        return map_members(_solve_member_locally, replace(members, batched_args=inputs), options)

    return solve_locally


def _solve_members(members: Members, options: Options) -> Optimum:
    return map_members(_maximize_member, members, options)


_solve_members_traced = jax.jit(
    attach_implicit_rule(absorb_vmap(_solve_members), _make_local_solve)
)


def guard_options(options: Options) -> Options:
    """`options` for use inside a caller's `jit`."""
    program = workarounds.guard_program(options.method.program)
    return options._replace(method=replace(options.method, program=program))


def solve_members(members: Members, options: Options) -> Optimum:
    """Each member's maximum, which is differentiable in `members.batched_args`, an `Inputs`."""
    if is_traced(members, options):
        return _solve_members_traced(members, guard_options(options))
    return _solve_members(members, options)


def make_members(batched_args: PyTree, batch_ndim: int, workspace_size: int = 0) -> Members:
    """A batch for a kernel that reads no `Rows`, since a log-likelihood takes its data whole."""
    columns = np.empty((1,) * batch_ndim + (1, 0))
    return Members(columns, batched_args, None, batch_ndim, workspace_size=workspace_size)
