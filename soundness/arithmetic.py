"""Two arithmetics for the same formulas: doubles, and 60 digits to confirm a wrong verdict."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mpmath
import numpy as np
from scipy import special

Array = Any
Function = Callable[..., Array]


@dataclass(frozen=True)
class Arithmetic:
    """Elementwise functions. A logarithm is -inf at 0 and below."""

    #: The step of a finite difference, as a fraction of `Point.predictor_unit`.
    step: float
    convert: Function
    exp: Function
    expm1: Function
    log: Function
    log1p: Function
    log_gamma: Function
    log_beta: Function
    log_ndtr: Function
    arctan2: Function
    #: exp(-x) times Bessel's I1.
    i1e: Function


DOUBLE = Arithmetic(
    step=2.0**-10,
    convert=lambda x: np.asarray(x, float),
    exp=np.exp,
    expm1=np.expm1,
    log=lambda x: np.log(np.maximum(x, 0)),
    log1p=lambda x: np.log1p(np.maximum(x, -1)),
    log_gamma=special.gammaln,
    log_beta=special.betaln,
    log_ndtr=special.log_ndtr,
    arctan2=np.arctan2,
    i1e=special.i1e,
)

#: The context of `EXACT`.
mp = mpmath.mp.clone()
mp.dps = 60


def _vectorize(function: Function, argument_count: int = 1) -> Function:
    return np.frompyfunc(function, argument_count, 1)


EXACT = Arithmetic(
    step=2.0**-40,
    convert=_vectorize(mp.mpf),
    # An exponential of an exponential would not fit in memory.
    exp=_vectorize(lambda x: mp.exp(min(x, 1e3))),
    expm1=_vectorize(lambda x: mp.expm1(min(x, 1e3))),
    log=_vectorize(lambda x: mp.log(max(x, 0))),
    log1p=_vectorize(lambda x: mp.log1p(max(x, -1))),
    log_gamma=_vectorize(lambda x: mp.loggamma(x) if x > 0 else mp.inf),
    log_beta=_vectorize(lambda a, b: mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b), 2),
    log_ndtr=_vectorize(lambda x: mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))),
    arctan2=_vectorize(mp.atan2, 2),
    i1e=_vectorize(lambda x: mp.besseli(1, x) * mp.exp(-x)),
)
