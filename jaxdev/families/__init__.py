"""The built-in families, and the composition of the family that a model computes with."""

from collections.abc import Collection

from jaxdev.families.beta_binomial import BetaBinomial
from jaxdev.families.censored import Censored
from jaxdev.families.continuous import Beta, Gamma, Gaussian, InverseGaussian
from jaxdev.families.counts import Binomial, Poisson, QuasiBinomial, QuasiPoisson
from jaxdev.families.free_dispersion import with_free_dispersion
from jaxdev.families.lookup import FAMILIES, find_family
from jaxdev.families.multinomial import Multinomial
from jaxdev.families.negative_binomial import NegativeBinomial
from jaxdev.families.ordinal import Ordinal
from jaxdev.families.predicted import Predicted
from jaxdev.families.quantile import Laplace
from jaxdev.families.robust import Huber
from jaxdev.families.student_t import StudentT
from jaxdev.families.survival import LogLogistic, LogNormal, Weibull
from jaxdev.families.tweedie import Tweedie
from jaxdev.likelihood.family import Family

__all__ = ["FAMILIES", "as_family"]

FAMILIES |= {
    family.name: family
    for family in (
        Gaussian, Binomial, Poisson, Gamma, InverseGaussian, QuasiBinomial, QuasiPoisson,
        NegativeBinomial, Tweedie, Beta, Laplace, StudentT, Huber, Multinomial,
        Weibull, LogNormal, LogLogistic, BetaBinomial, Ordinal,
    )
}  # fmt: skip


def as_family(
    family: str | Family | type[Family],
    predicted: Collection[str] = (),
    *,
    is_censored: bool = False,
) -> Family:
    """The family that a name, class or instance stands for, as a model computes with it.

    It reads the column `censored` if `is_censored`, and the `predicted` parameters have predictors.
    """
    family = find_family(family).user_family
    required = [spec.name for spec in family.predictors if spec.has_own_design]
    if not set(required) <= set(predicted):
        raise ValueError(f"{family!r} needs `designs` with the keys {required}.")
    predicted = [name for name in predicted if name not in required]
    if predicted or is_censored:
        family = with_free_dispersion(family)
    family = Censored(family) if is_censored else family
    return Predicted(family, predicted) if predicted else family
