"""Fit a psychometric function to arrays of stimuli and counts."""

import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from jaxdev.arrays import Array, get_namespace, is_on_accelerator, is_traced
from jaxdev.errors import DataError
from jaxdev.families.beta_binomial import BetaBinomial
from jaxdev.families.psychometric import Psychometric, Weibull
from jaxdev.likelihood.observations import Observations
from jaxdev.model import Model, inputs
from jaxdev.results.fit import Fit, fit


def _get_ragged_lengths(values: Any) -> list[int] | None:
    """Each observer's number of levels, if `values` lists observers and those numbers differ."""
    if not isinstance(values, list | tuple) or not all(np.ndim(row) == 1 for row in values):
        return None
    lengths = [len(row) for row in values]
    return lengths if len(set(lengths)) > 1 else None


def _pad_observers(x: Any, k: Any, n: Any) -> tuple[Array, Array, Array]:
    """Observers with different numbers of levels, padded with levels of 0 trials."""
    lengths = _get_ragged_lengths(x) or _get_ragged_lengths(k) or []
    is_level = np.arange(max(lengths)) < np.array(lengths)[:, None]
    arrays = {name: np.zeros(is_level.shape) for name in "xkn"}
    for name, values in {"x": x, "k": k, "n": 1 if n is None else n}.items():
        if name == "n" and np.isscalar(values):
            arrays[name][is_level] = values
        elif _get_ragged_lengths(values) == lengths:
            rows = [inputs.read_numbers(row, name, binary=name == "k") for row in values]
            arrays[name][is_level] = np.concatenate(rows)
        else:
            raise DataError(
                f"The observers have different numbers of levels, and `{name}` does not match "
                "them. Give `x`, `k` and `n` one array for each observer, of the same length."
            )
    return arrays["x"], arrays["k"], arrays["n"]


def _reject_text(k: Any) -> None:
    """Reject text: alphabetical order would code "wrong" and "miss" as successes."""
    if is_traced(k) or is_on_accelerator(k):
        return
    for part in k if isinstance(k, list | tuple) else [k]:
        values = np.asarray(part)
        for value in values.flat if values.dtype.kind in "OU" else ():
            if isinstance(value, str) and value.casefold() not in ("no", "yes", "false", "true"):
                raise DataError(
                    f"`k` holds text such as {str(value)!r}, which does not say what a success is. "
                    'Pass counts or booleans, as in response == "correct".'
                )


def _require_counts(k: Array, n: Any) -> None:
    """Check `k` here, since the family's messages name options that `psychometric` lacks."""
    if is_traced(k, n) or k.ndim > 1 or np.ndim(n) > 1:
        return
    values = np.where(n is not None and np.asarray(n) == 0, 0.0, k)
    if n is None and (values > 1).any():
        raise DataError(f"`k` holds counts up to {np.nanmax(values):g}, so pass the trials as `n`.")
    if ((values > 1e-6) & (values < 1 - 1e-6)).any():
        raise DataError("`k` holds proportions. Pass counts, np.round(k * n), and the trials `n`.")


def _require_nonnegative(x: Array, n: Any) -> None:
    """Check a shared `x`. In a batched `x`, a negative value invalidates only its member."""
    if is_traced(x, n) or x.ndim > 1:
        return
    trials = np.asarray(1 if n is None else n)
    is_present = (trials != 0).reshape(-1, trials.shape[-1] if trials.ndim else 1).all(0)
    if len(rows := np.flatnonzero((np.asarray(x) < 0) & is_present)):
        raise DataError(
            f"The Weibull takes the logarithm of the stimulus, so `x` cannot be negative, but row "
            f'{rows[0]} (counting from 0) holds {x[rows[0]]:g}. For decibels use sigmoid="gumbel".'
        )


def _mark_impossible_guesses(x: Array, k: Array, n: Any) -> Array:
    """With `guess` 0, a success at stimulus 0 has probability 0. In a batch it marks its member."""
    is_impossible = (x == 0) & (k > 0) & (n is None or n != 0)
    if not is_traced(is_impossible):
        if not is_impossible.any():
            return k
        if is_impossible.ndim == 1:
            raise DataError(
                f"Row {is_impossible.argmax()} (counting from 0) has successes at `x` = 0, where "
                "the Weibull equals `guess`, which is 0. Pass guess=jd.bounded(0.1, 0.0, 0.5)."
            )
    return get_namespace(is_impossible).where(is_impossible, np.inf, k)


def psychometric(
    x: Any,
    k: Any,
    n: Any = None,
    *,
    sigmoid: str = "logistic",
    guess: Any = 0.0,
    lapse: Any = 0.0,
    overdispersed: bool = False,
) -> Fit:
    """Fit P = guess + (1 - guess - lapse) * sigmoid(a + b x) to `k` successes in `n` trials.

    The arrays are (..., levels), with observers on the leading axes, or lists with one array for
    each observer. Without `n`, each entry is one trial. See `Psychometric` for the options;
    `"weibull"` is the gumbel in log x, so that `coef` is for the logarithm. If `overdispersed`,
    the counts are beta-binomial, as when an observer drifts between blocks.

    The result is the best of the likelihood's maxima. Data that a step fits best are `SEPARATED`,
    and those that a constant fits as well are `FLAT`; neither has a threshold.

    >>> import jaxdev as jd
    >>> x, k = [0.2, 0.4, 0.6, 0.8, 1.0], [10, 26, 73, 94, 97]
    >>> fit = jd.psychometric(x, k, 100, lapse=jd.bounded(0.02, 0.0, 0.1))
    >>> print(fit.threshold(0.5).round(3), fit.aux["lapse"].round(3))
    0.492 0.015
    """
    is_weibull = isinstance(sigmoid, str) and sigmoid.lower() == "weibull"
    family = (Weibull if is_weibull else Psychometric)(sigmoid, guess, lapse)
    _reject_text(k)
    row_index = inputs.find_row_index(None, {"x": x, "k": k, "n": n})
    # Without trials, a row needs the logarithm of one probability only.
    n = None if isinstance(n, numbers.Real) and n == 1 else n
    if _get_ragged_lengths(x) or _get_ragged_lengths(k):
        x, k, n = _pad_observers(x, k, n)
    x = inputs.read_numbers(x, "x")
    if x.ndim == 0:
        raise DataError("`x` must hold the stimulus of each level, but is one number.")
    k = inputs.read_row_values(k, "k", x.shape[-1], binary=True)
    n = None if n is None else inputs.read_row_values(n, "n", x.shape[-1])
    _require_counts(k, n)
    if is_weibull:
        _require_nonnegative(x, n)
    name = "log(x)" if is_weibull else "x"
    columns = family.transform_design(get_namespace(x).expand_dims(x, -1))
    if is_weibull and isinstance(guess, numbers.Real) and guess == 0:
        k = _mark_impossible_guesses(x, k, n)
    layout = inputs.create_array_layout(1, [name], True)
    layout = replace(layout, labels={"y": "k", "trials": "n"}, row_index=row_index)
    distribution = BetaBinomial(curve=family) if overdispersed else family
    return fit(Model.from_parts(Observations(columns, k, n), distribution, layout))
