"""Intervals for functions of a fit's parameters, by the delta method and by profiling."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev import arrays
from jaxdev.arrays import Array, PyTree, as_result, divide_safely, get_namespace, is_traced
from jaxdev.engine.status import Status, has_maximum
from jaxdev.errors import require_choice
from jaxdev.execution import Members, Rows, map_members
from jaxdev.execution.closures import Program, trace_function
from jaxdev.inference import (
    comparability,
    constrained_refit,
    joint_likelihood,
    mle_profile,
    profile,
    sandwich,
)
from jaxdev.inference.estimability import satisfies_conditions
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.joint_likelihood import JointCoordinates, Quantity, make_joint_coordinates
from jaxdev.inference.members import append_fit_axis, map_member_chunks
from jaxdev.inference.mle_fitted import FittedLikelihood
from jaxdev.inference.wald import make_wald_interval
from jaxdev.likelihood.constraints import ClosedConstraint
from jaxdev.likelihood.family import AuxValues, Family
from jaxdev.numerics import tails
from jaxdev.views import View, Viewable

# A step in the auxiliary coordinates, after which a parameter on its bound has a derivative.
_INTERIOR_STEP = 1e-3


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Derived(Viewable):
    """A function of the parameters. Arrays have the batch axes, then the function's own."""

    #: The function at the fit's parameters.
    estimate: Array
    #: By the delta method, whichever method gave the interval.
    se: Array
    #: The lower and upper limits, along a last axis.
    interval: Array
    #: `"delta"` or `"profile"`.
    method: str = field(metadata={"static": True})
    #: The fit's sandwich covariance; empty if it has none.
    covariance_name: str = field(default="", metadata={"static": True})

    def _create_view(self) -> View:
        properties = {"Covariance": self.covariance_name} if self.covariance_name else {}
        lower, upper = np.reshape(self.interval, (-1, 2)).T
        columns = {"estimate": np.ravel(self.estimate), "se": np.ravel(self.se)}
        columns |= {"lower": lower, "upper": upper}
        title = f"Derived, with {self.method} intervals"
        return View(title, range(len(lower)), columns, properties)

    def __repr__(self) -> str:
        suffix = self.covariance_name and f"; {self.covariance_name}"
        if is_traced(self) or np.ndim(self.estimate):
            return f"<Derived: shape {np.shape(self.estimate)}, {self.method} intervals{suffix}>"
        interval = f"{self.method} interval {self.interval[0]:.5g} to {self.interval[1]:.5g}"
        return f"<Derived: {self.estimate:.5g}, se {self.se:.5g}, {interval}{suffix}>"


@jax.tree_util.register_static
@dataclass(frozen=True)
class _TracedQuantity:
    """The user's function, whose `arguments` are the arrays that it closed over."""

    program: Program
    #: The auxiliary parameters that it takes.
    aux_names: tuple[str, ...]
    allows_aliased: ClassVar[bool] = False

    @property
    def uses_aux(self) -> bool:
        return bool(self.aux_names)

    def __call__(self, coef: Array, aux: AuxValues, arguments: PyTree) -> Array:
        values = (jnp.asarray(aux[name], float) for name in self.aux_names)
        return jnp.asarray(self.program(arguments, coef, *values))


def _trace_function(
    function: Callable[..., Array], *example_args: PyTree
) -> tuple[Program, PyTree]:
    try:
        program, constants, _ = trace_function(
            lambda *args: jnp.asarray(function(*args), dtype=float), *example_args
        )
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError("jd.derived differentiates `fn`, so write it with jax.numpy.") from error
    return program, tuple(constants)


def _trace_quantity(
    fit: FittedModel, function: Callable[..., Array]
) -> tuple[_TracedQuantity, PyTree]:
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    names = tuple(name for name in fit.aux if takes_all or name in parameters)

    def evaluate_member(coef: Array, values: list[Array]) -> Array:
        return function(coef, **dict(zip(names, values, strict=True)))

    values = [np.zeros(np.shape(fit.aux[name])[fit.model.rank :]) for name in names]
    program, constants = _trace_function(evaluate_member, np.zeros(len(fit.names)), values)
    return _TracedQuantity(program, names), constants


class _Linearization(NamedTuple):
    value: Array
    se: Array
    uses_dispersion: Array
    #: A step size for the profile, even if the quantity depends on a parameter on its bound.
    scale: Array
    coef_gradient: Array


def _linearize_member(
    joint: JointCoordinates, family: Family, quantity: Quantity
) -> _Linearization:
    """Each parameter has its own derivative, so that an aliased one's NaN does not propagate."""
    size, aux_count = len(joint.center), family.coordinate_count
    evaluate = joint._replace(factor=jnp.eye(size)).evaluate_quantity
    gradient = jax.jacrev(evaluate, 1)(quantity, jnp.zeros(size), family)
    is_used, factor = gradient != 0, jnp.nan_to_num(joint.factor)
    is_aliased = (is_used @ joint.is_aliased) & (not quantity.allows_aliased)
    has_no_error = is_aliased | (is_used @ jnp.isnan(joint.factor).any(1))
    se = scale = jnp.where(has_no_error, jnp.nan, jnp.linalg.norm(gradient @ factor, axis=-1))
    value = jnp.where(is_aliased, jnp.nan, evaluate(quantity, jnp.zeros(size), family))
    if any(isinstance(c, ClosedConstraint) for c in family.auxiliary_parameters.values()):
        interior = jnp.zeros(size).at[-1 - aux_count : -1].set(_INTERIOR_STEP)
        interior_gradient = jax.jacrev(evaluate, 1)(quantity, interior, family)
        scale = jnp.linalg.norm(interior_gradient @ factor, axis=-1) + 0 * se
        # The delta method would give a parameter on its bound a standard error of 0.
        se = jnp.where(se < 0.01 * scale, jnp.nan, se)
    return _Linearization(value, se, is_used[..., -1], scale, gradient[..., : -1 - aux_count])


def _delta_kernel(rows: Rows, batched_args: PyTree, quantity: Quantity) -> _Linearization:
    return rows.call(_linearize_member, *batched_args, quantity)


def _linearize_fit(fit: FittedModel, joint: JointCoordinates, quantity: Quantity) -> _Linearization:
    dummy_rows = np.zeros((1,) * (fit.model.rank + 1))
    members = Members(dummy_rows, (joint, fit.model.row_family), None, fit.model.rank)
    return map_members(_delta_kernel, members, quantity)


def _hold_diverging_directions(joint: JointCoordinates, fit: FittedModel) -> JointCoordinates:
    """`joint` without the coordinates that diverge, so that separated rows stay at their limits.

    The factor is triangular, so these are the columns that earlier ones span in the other rows.
    """
    xp, factor = get_namespace(joint, fit), joint.factor
    padding = [(0, 0)] * fit.model.rank + [(0, factor.shape[-1] - len(fit.names))]
    for condition in fit.separation_conditions:
        is_diverging = xp.pad((condition.defect != 0).any(-2), padding)
        factor = xp.where(is_diverging[..., None, :], 0.0, factor)
    return joint._replace(factor=factor)


def is_converged_or_separated(fit: FittedModel) -> Array:
    """The members in which a function that does not diverge has an estimate and an error."""
    return fit.converged | (fit.estimate.status == Status.SEPARATED.value)


def _profile_values(level: Array, quantity: Quantity, arguments: PyTree, fit: FittedModel) -> Array:
    """One search for each of the function's values and each side, along a new batch axis."""
    joint, shape = make_joint_coordinates(fit, arguments, with_aux=True), fit.batch_shape
    linear, xp = _linearize_fit(fit, joint, quantity), get_namespace(fit, level)
    value, _, uses_dispersion, se = (xp.repeat(a.reshape(*shape, -1), 2, -1) for a in linear[:4])
    fits = append_fit_axis(fit)
    critical = tails.critical_value(level, fit.reference_df)[..., None] + xp.zeros(value.shape)
    if fit.family.small_sample_df:
        # The auxiliary parameters are free, and act as a dispersion does.
        is_small = xp.isfinite(fits.reference_df)
        df = xp.where(is_small, fits.reference_df, 1.0)
        exact = xp.sqrt((df + fits.rank) * xp.log1p(divide_safely(critical**2, df)))
        critical = xp.where(is_small, exact, critical)
    if fit.family.has_dispersion:
        # With the dispersion free, this root deviance gives least squares its exact t interval.
        exact = xp.sqrt(fits.nobs * xp.log1p(divide_safely(critical**2, fits.df_resid)))
        critical = xp.where(uses_dispersion, exact, critical)
    joint = arrays.append_batch_axis(_hold_diverging_directions(joint, fit), len(shape))
    # Only a value with a finite estimate has a profile.
    gradients = linear.coef_gradient.reshape(*shape, value.shape[-1] // 2, -1)
    is_finite = xp.repeat(satisfies_conditions(fit.separation_conditions, gradients), 2, -1)
    has_profile = is_converged_or_separated(fit)[..., None] & is_finite & xp.isfinite(value)
    se = xp.where(has_profile, se, np.nan)
    search = joint_likelihood.make_penalized_search(fits, joint, quantity, se, uses_dispersion)
    limits = profile.find_penalized_limits(search, value, se, critical, joint.center.shape[-1])
    return limits.reshape(*linear.value.shape, 2)


def _derive_from_likelihood(
    fit: FittedLikelihood, fn: Callable[[PyTree], Array], level: Array, method: str
) -> Derived:
    program, constants = _trace_function(fn, fit.parameters.leaf_types)
    function = mle_profile.ParameterFunction(fit.parameters, program)
    value, se = mle_profile.linearize_function(fit, function, constants)
    if method == "delta":
        interval = make_wald_interval(value, tails.critical_value(level, fit.reference_df) * se)
    else:
        interval = mle_profile.profile_function(fit, function, constants, level)
    is_valid = comparability.is_maximal(fit).reshape(fit.batch_shape + (1,) * len(program.shape))
    value = get_namespace(value).where(is_valid, value, np.nan)
    return Derived(
        as_result(value), as_result(se), as_result(interval), method, fit.covariance_name
    )


def derived(
    fit: FittedModel | FittedLikelihood,
    fn: Callable[..., Array],
    *,
    level: float = 0.95,
    method: str = "delta",
) -> Derived:
    """Estimate `fn(coef, **aux)`, with an interval by the `"delta"` method or by `"profile"`.

    `fn` is written with `jax.numpy` for one member, and may return an array. It gets those `aux`
    that it names. `se` and the delta interval are NaN where `fn` depends on a direction of the
    coefficients that has no standard error. The profile is NaN where `fn` diverges. For a result
    of `jd.mle`, the function is `fn(params)`.

    >>> import jaxdev as jd
    >>> data = {"x": [0.2, 0.4, 0.6, 0.8, 1.0], "k": [10, 26, 73, 94, 97]}
    >>> fit = jd.glm("k ~ x", data, "binomial", trials=100)
    >>> jd.derived(fit, lambda b: -b[0] / b[1], method="profile").interval.round(3)
    array([0.465, 0.528])
    """
    tails.require_level(level)
    require_choice("method", method, ["delta", "profile"])
    if not callable(fn):
        raise TypeError("jd.derived takes a function fn(coef, **aux), or fn(params) for jd.mle.")
    if isinstance(fit, FittedLikelihood):
        return _derive_from_likelihood(fit, fn, level, method)
    quantity, arguments = _trace_quantity(comparability.require_testable(fit), fn)
    return estimate_quantity(fit, quantity, arguments, level, method)


def estimate_quantity(
    fit: FittedModel, quantity: Quantity, arguments: PyTree, level: Array, method: str
) -> Derived:
    """`jd.derived`, for a quantity that also takes `arguments`, which all members share."""
    joint = make_joint_coordinates(fit, arguments, with_aux=quantity.uses_aux)
    linear, xp = _linearize_fit(fit, joint, quantity), get_namespace(fit, level)

    def append_value_axes(values: Array) -> Array:
        values = xp.broadcast_to(values, fit.batch_shape)
        return values.reshape(values.shape + (1,) * (linear.value.ndim - values.ndim))

    value = xp.where(append_value_axes(has_maximum(fit.estimate.status)), linear.value, np.nan)
    value_count = math.prod(value.shape[fit.model.rank :])
    gradients = linear.coef_gradient.reshape(*fit.batch_shape, value_count, -1)
    has_error = satisfies_conditions(fit.wald_conditions, gradients).reshape(value.shape)
    is_valid = append_value_axes(is_converged_or_separated(fit))
    se = xp.where(is_valid & has_error, linear.se, np.nan)
    if method == "delta":
        critical = append_value_axes(fit.compute_critical_value(level))
        interval = make_wald_interval(value, critical * se)
    else:
        sandwich.require_model_based(fit, "A profile interval")
        constrained_refit.require_maximum_likelihood(fit, "The profile of a function")
        if not fit.family.is_smooth:
            raise ValueError(
                f"The {fit.family.name} likelihood is not smooth (it has kinks), so only its "
                "coefficients can be profiled. Use the delta method or jd.bootstrap."
            )
        size = 8 * value_count * (len(fit.names) + 3) ** 2
        function = functools.partial(_profile_values, level, quantity, arguments)
        interval = map_member_chunks(function, fit, values_per_member=size)
        profile.warn_of_missing_limits(interval, is_valid & xp.isfinite(linear.se + value))
    value, se, interval = map(as_result, (value, se, interval))
    return Derived(value, se, interval, method, fit.covariance_name)
