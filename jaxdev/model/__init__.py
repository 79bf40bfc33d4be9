"""`Model`: validated data from arrays, tables and formulas."""

from jaxdev.likelihood.observations import Observations
from jaxdev.model.model import Model

__all__ = ["Model", "Observations"]
