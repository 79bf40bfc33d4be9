"""LASSO and elastic-net paths, and their cross-validation."""

from jaxdev.penalized.cv import LassoCV, lasso_cv
from jaxdev.penalized.path import LassoPath, lasso_path
from jaxdev.penalized.result import LassoSolution

__all__ = ["LassoCV", "LassoPath", "LassoSolution", "lasso_cv", "lasso_path"]
