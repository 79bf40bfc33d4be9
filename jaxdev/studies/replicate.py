"""Trace one replicate of a cell, and validate what the user's two functions do."""

import contextlib
import inspect
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev import configuration
from jaxdev.arrays import Array, PyTree
from jaxdev.configuration import Settings, apply_settings, get_option, get_settings
from jaxdev.execution import allow_fused_sums_in_trace
from jaxdev.execution.deferred import defer_solvers
from jaxdev.execution.jaxprs import TracedFunction, compute_digest
from jaxdev.studies import grid
from jaxdev.studies.failures import add_failure_flags, contains_fits
from jaxdev.studies.grid import Cell, format_cell

_TRACING_ADVICE = (
    "A replicate's data are JAX tracers: use jax.numpy and jax.random rather than NumPy, SciPy, "
    "math or pandas, jnp.where rather than `if`, zero weights rather than dropping rows, and "
    "jd.Model(X, y) rather than a formula. Return values as they are, without float(), bool() or "
    ".item(). Other code can run inside jax.pure_callback."
)


class TracedReplicate(NamedTuple):
    """One cell's replicate: `program` maps `(*constants, index)` to the `columns`."""

    program: TracedFunction
    constants: list[Array]
    #: The results' names, without "failed", in the order that `analyse` gave.
    names: tuple[str, ...]
    #: A hash of all that is computed, apart from what callbacks do.
    digest: str
    has_fits: bool

    @property
    def columns(self) -> list[str]:
        """The keys of the results and of their failure flags, in the program's own order."""
        return grid.list_stored_keys(sorted(self.names))

    @property
    def dtypes(self) -> dict[str, Any]:
        """The type of each result."""
        types = self.program.output_types
        return {name: each.dtype for name, each in zip(self.columns, types, strict=True)}


def _list_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


@contextlib.contextmanager
def _explain_errors(name: str, cell: Cell) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        tracing_errors = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
        if any(isinstance(e, tracing_errors) or "Tracer" in str(e) for e in _list_causes(error)):
            raise TypeError(
                f"`{name}` cannot be traced by JAX, in the cell {format_cell(cell)}: "
                f"{str(error).splitlines()[0]}\n{_TRACING_ADVICE}"
            ) from error
        error.add_note(f"Raised by `{name}` in the cell {format_cell(cell)}. {_TRACING_ADVICE}")
        raise


def _validate_result(name: Any, value: Any, cell: Cell) -> Array:
    reserved = (*cell, "replicate", "replicates")
    is_valid = isinstance(name, str) and name not in reserved
    if not is_valid or name.endswith("_mcse") or name.startswith(grid.FAILURE_PREFIX):
        raise ValueError(
            f"`analyse` returns a result named {name!r}. Rename it: a name must be a string other "
            f"than {reserved}, and must not end in '_mcse' or start with {grid.FAILURE_PREFIX!r}."
        )
    is_numeric = isinstance(value, jax.Array | np.ndarray | np.generic | int | float)
    if not is_numeric or getattr(getattr(value, "dtype", np.dtype(int)), "kind", "?") not in "biuf":
        kind = getattr(value, "dtype", type(value).__name__)
        raise TypeError(
            f"`analyse` must return a dict of real numbers, but {name!r} is of type {kind}. Return "
            "each number that you need under its own name, as in {'slope': fit.coef[1]}."
        )
    if np.shape(value):
        raise ValueError(
            f"`analyse` must return one number under each name, but {name!r} has shape "
            f"{np.shape(value)}. Reduce it to a scalar, or give each element a name of its own."
        )
    value = jnp.asarray(value)
    return value.astype({"b": bool, "f": float}.get(value.dtype.kind, int))


def _validate_results(results: Any, cell: Cell) -> dict[str, Array]:
    if not isinstance(results, Mapping) or not results:
        kind = "an empty dict" if isinstance(results, Mapping) else type(results).__name__
        raise TypeError(
            "`analyse` must return a dict of numbers, such as {'pvalue': test.pvalue}, but returns "
            f"{'one array' if isinstance(results, jax.Array) else kind}."
        )
    return {name: _validate_result(name, value, cell) for name, value in results.items()}


def _get_caller_settings() -> Settings:
    with configuration.restore_caller_settings():
        return tuple((name, get_option(name)) for name, _ in get_settings())


@dataclass(frozen=True)
class CallContext:
    """The JAX configuration of one call of `study`, for any thread or process to apply."""

    library_settings: Settings = field(default_factory=get_settings)
    caller_settings: Settings = field(default_factory=_get_caller_settings)
    #: JAX caches the traces of jitted helpers with old values of their variables, for each scope.
    scope_id: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False)

    @contextlib.contextmanager
    def enter_user_code(self) -> Iterator[None]:
        """The context for `generate` and `analyse`."""
        with apply_settings(self.caller_settings), configuration.trace_scope(self.scope_id):
            yield


def digest_generator(generate: Callable[..., PyTree], context: CallContext, cell: Cell) -> str:
    """A hash of what `generate` computes in `cell`, with the current values of its variables."""

    def generate_arrays(cell_key: Array) -> list[Array]:
        key = grid.derive_replicate_key(cell_key, 0)
        with context.enter_user_code():
            leaves = jax.tree.leaves(generate(key, **cell))
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array | float | int)]

    with allow_fused_sums_in_trace(), defer_solvers(), apply_settings(context.library_settings):
        program, constants = TracedFunction.trace(generate_arrays, np.uint64(0))
    return compute_digest(program.fingerprint.digest, *constants)


@dataclass(frozen=True)
class StudySpec:
    """All that determines a replicate, apart from its cell and index."""

    generate: Callable[..., Any]
    analyse: Callable[..., Any]
    #: The study's key, as a 64-bit integer.
    root_key: int
    context: CallContext = field(default_factory=CallContext)

    def require_parameters(self, cell: Cell) -> None:
        """Raise a `TypeError` unless both functions can be called with the cell's values."""
        for name, first_parameter in (("generate", "key"), ("analyse", "data")):
            try:
                inspect.signature(getattr(self, name)).bind(None, **cell)
            except TypeError as error:
                arguments = ", ".join([first_parameter, *(f"{column}=..." for column in cell)])
                raise TypeError(
                    f"`{name}` must be a function that can be called as {name}({arguments}): "
                    f"{error}. End its parameters with **cell to ignore some of the grid's."
                ) from None

    def trace(self, cell: Cell) -> TracedReplicate:
        """Both functions run again, so they see the current values of their variables."""
        names: list[str] = []
        has_failed_flag = False

        def compute_replicate(index: Array) -> list[Array]:
            nonlocal has_failed_flag
            key = grid.derive_replicate_key(grid.derive_cell_key(self.root_key, cell), index)
            with _explain_errors("generate", cell), self.context.enter_user_code():
                data = self.generate(key, **cell)
            if data is None:
                raise TypeError("`generate` returns None. It must return one replicate's data.")
            with _explain_errors("analyse", cell), self.context.enter_user_code():
                results = self.analyse(data, **cell)
            results = _validate_results(results, cell)
            has_failed_flag = "failed" in results
            failed = results.pop("failed", jnp.asarray(False))
            names.extend(results)
            return [*map(results.get, sorted(results)), failed]

        with allow_fused_sums_in_trace(), defer_solvers():
            program, constants = TracedFunction.trace(compute_replicate, np.int64(0))
        has_fits = contains_fits(program)
        uses_marks = has_fits and not has_failed_flag
        # The option changes the random bits without changing the trace.
        options = str((uses_marks, get_option("threefry_partitionable")))
        digest = compute_digest(program.fingerprint.digest, options, *sorted(names), *constants)
        program, leading = add_failure_flags(program, get_settings(), uses_marks=uses_marks)
        return TracedReplicate(program, [*leading, *constants], tuple(names), digest, has_fits)

    def require_deterministic(self, cell: Cell, traced: TracedReplicate) -> None:
        """Raise a `ValueError` if random numbers come from anywhere but the key."""
        if self.trace(cell).digest != traced.digest:
            raise ValueError(
                "`generate` or `analyse` computes something else each time that it is called, in "
                f"the cell {format_cell(cell)}. They are traced once, so numbers from np.random or "
                "random would be the same in every replicate. Draw with jax.random, from the key."
            )
