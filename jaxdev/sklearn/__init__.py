"""scikit-learn estimators on jaxdev's solvers. They need the extra `jaxdev[sklearn]`."""

from jaxdev.errors import require_extra

require_extra("sklearn", "sklearn", "scikit-learn")

from jaxdev.sklearn.estimators import (
    GLMClassifier,
    GLMRegressor,
    LassoClassifier,
    LassoCVClassifier,
    LassoCVRegressor,
    LassoRegressor,
)

__all__ = [
    "GLMClassifier",
    "GLMRegressor",
    "LassoCVClassifier",
    "LassoCVRegressor",
    "LassoClassifier",
    "LassoRegressor",
]
