"""The errors and warnings that users see."""

import difflib
import importlib.util
import numbers
from collections.abc import Iterable, Sequence

import jax


class DataError(ValueError):
    """The data cannot be modelled. The message names the column, the row and the cause."""


class FitWarning(UserWarning):
    """A fit did not converge, is separated, has aliased columns or holds invalid members."""


# Other libraries' names of families. By spelling alone, "normal" would suggest "binomial".
_SYNONYMS = {
    "normal": "gaussian",
    "linear": "gaussian",
    "logistic": "binomial",
    "bernoulli": "binomial",
    "negbin": "negative_binomial",
    "nb": "negative_binomial",
    "t": "student_t",
}


def describe_unknown_name(kind: str, name: object, choices: Iterable[str]) -> str:
    """The message for a name that is not among `choices`, with the nearest one suggested."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    given = str(name).lower()
    canonical = _SYNONYMS[given] if _SYNONYMS.get(given) in by_lowercase else given
    nearest = difflib.get_close_matches(canonical, by_lowercase, n=1)
    hint = f" Did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""
    listing = ", ".join(list(by_lowercase.values())[:20]) + ", ..." * (len(by_lowercase) > 20)
    return f"Unknown {kind} {name!r}.{hint} The choices are: {listing}."


def require_choice(kind: str, name: object, choices: Iterable[str]) -> None:
    """Raise a `ValueError` unless `name` is among `choices`."""
    choices = list(choices)
    if not isinstance(name, str) or name not in choices:
        raise ValueError(describe_unknown_name(kind, name, choices))


def require_count(name: str, value: object, minimum: int = 1) -> int:
    """The argument `name` as an int, or a `ValueError`."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"`{name}` must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def require_fraction(name: str, value: object, example: float) -> None:
    """Raise a `ValueError` unless the argument `name` lies strictly between 0 and 1."""
    if not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
        raise ValueError(f"`{name}` must lie between 0 and 1, as {example} does; got {value!r}.")


def abbreviate_list(names: Sequence[object], max_count: int = 10) -> str:
    """Names for a message, with a count of those that are left out."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(str, names[:max_count])) + suffix


def require_members(shape: tuple[int, ...]) -> None:
    """Raise a `DataError` for a batch of no members, such as a mask may select."""
    if 0 in shape:
        raise DataError(f"The batch is empty: its shape is {shape}.")


def require_x64() -> None:
    """Raise a `ValueError` if JAX would round the data to 32 bits."""
    if jax.dtypes.canonicalize_dtype(float) != "float64":
        raise ValueError(
            "jaxdev needs JAX's 64-bit mode, which has been turned off: float32 loses the small "
            "differences that tests compare. Call jax.config.update('jax_enable_x64', True)."
        )


def require_extra(extra: str, module: str, package: str) -> None:
    """Raise an error that gives the install command, unless `module` is installed."""
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f'jaxdev.{extra} needs {package}. Install it with: pip install "jaxdev[{extra}]"',
            name=module,
        )
