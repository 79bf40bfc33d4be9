"""Generalised linear models from one log-likelihood: one fit or a million, on CPU or GPU.

Importing jaxdev turns on JAX's 64-bit mode, and by default turns off its preallocation of GPU
memory. It does nothing else.
"""

import jax

from jaxdev.configuration import disable_gpu_preallocation, wrap_public_functions
from jaxdev.engine.status import Status
from jaxdev.errors import DataError, FitWarning
from jaxdev.families.beta_binomial import BetaBinomial
from jaxdev.families.continuous import Beta, Gamma, Gaussian, InverseGaussian
from jaxdev.families.counts import Binomial, Poisson, QuasiBinomial, QuasiPoisson
from jaxdev.families.custom import family
from jaxdev.families.hurdle import Hurdle
from jaxdev.families.multinomial import Multinomial
from jaxdev.families.negative_binomial import NegativeBinomial
from jaxdev.families.ordinal import Ordinal
from jaxdev.families.psychometric import Psychometric
from jaxdev.families.quantile import Laplace, Quantile
from jaxdev.families.robust import Huber
from jaxdev.families.student_t import StudentT
from jaxdev.families.survival import LogLogistic, LogNormal, Weibull
from jaxdev.families.tweedie import Tweedie
from jaxdev.families.zero_inflated import ZeroInflated
from jaxdev.inference.bootstrap import Bootstrap, bootstrap
from jaxdev.inference.derived import Derived, derived
from jaxdev.inference.fitted import saturated_model
from jaxdev.inference.goodness_of_fit import goodness_of_fit
from jaxdev.inference.hypothesis_tests import f_test, lr_test, vuong_test
from jaxdev.inference.moderated import moderated_test
from jaxdev.inference.pvalues import TestResult, adjust_pvalues
from jaxdev.inference.score_test import score_test
from jaxdev.inference.tables import anova, compare, drop1
from jaxdev.inference.wald import wald_test
from jaxdev.likelihood.constraints import bounded, positive
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.links import Link
from jaxdev.model import Model
from jaxdev.penalized import LassoCV, LassoPath, LassoSolution, lasso_cv, lasso_path
from jaxdev.psychophysics.observers import psychometric
from jaxdev.results.fit import Fit, fit, glm, null_model
from jaxdev.results.mle import mle
from jaxdev.results.mle_result import MLE
from jaxdev.selection.result import Selection
from jaxdev.selection.splitting import split_inference
from jaxdev.selection.stepwise import stepwise
from jaxdev.selection.subsets import best_subset
from jaxdev.studies.files import read_checkpoint
from jaxdev.studies.result import Study
from jaxdev.studies.run import study
from jaxdev.version import __version__ as __version__

jax.config.update("jax_enable_x64", True)
disable_gpu_preallocation()

__all__ = [
    "MLE",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Bootstrap",
    "DataError",
    "Derived",
    "Family",
    "Fit",
    "FitWarning",
    "Gamma",
    "Gaussian",
    "Huber",
    "Hurdle",
    "InverseGaussian",
    "Laplace",
    "LassoCV",
    "LassoPath",
    "LassoSolution",
    "Link",
    "LogLogistic",
    "LogNormal",
    "Model",
    "Multinomial",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "Psychometric",
    "Quantile",
    "QuasiBinomial",
    "QuasiPoisson",
    "Selection",
    "Status",
    "StudentT",
    "Study",
    "TestResult",
    "Tweedie",
    "Weibull",
    "ZeroInflated",
    "adjust_pvalues",
    "anova",
    "best_subset",
    "bootstrap",
    "bounded",
    "compare",
    "derived",
    "drop1",
    "f_test",
    "family",
    "fit",
    "glm",
    "goodness_of_fit",
    "lasso_cv",
    "lasso_path",
    "lr_test",
    "mle",
    "moderated_test",
    "null_model",
    "positive",
    "psychometric",
    "read_checkpoint",
    "saturated_model",
    "score_test",
    "split_inference",
    "stepwise",
    "study",
    "vuong_test",
    "wald_test",
]
wrap_public_functions(globals())
