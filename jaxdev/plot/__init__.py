"""Plots of results, with matplotlib. They need the extra `jaxdev[plot]`.

Each function draws on `ax`, or on a new figure if that is None, and returns the axes.
"""

from jaxdev.errors import require_extra

require_extra("plot", "matplotlib", "matplotlib")

from jaxdev.plot.curves import curve, psychometric
from jaxdev.plot.diagnostics import deviance, influence, qq, residuals
from jaxdev.plot.estimates import coefficients, profile, study
from jaxdev.plot.selection import criteria, lasso_cv, lasso_path

__all__ = [
    "coefficients",
    "criteria",
    "curve",
    "deviance",
    "influence",
    "lasso_cv",
    "lasso_path",
    "profile",
    "psychometric",
    "qq",
    "residuals",
    "study",
]
