"""The base of the families that are built from another family."""

import operator
from typing import Any, Self

from jaxdev.arrays import Array
from jaxdev.likelihood.family import Family

_DELEGATED_NAMES = (
    # Declarations
    "name", "link", "columns", "unsupported_options", "predictors", "auxiliary_parameters",
    "fixed_parameters", "reported_parameters", "batched_parameters", "mean_range",
    "has_boundary_responses", "support_description", "is_binary", "is_discrete", "is_categorical",
    "is_censored", "is_custom", "is_smooth", "is_multimodal", "has_costly_rows", "has_log_design",
    "has_implied_intercept", "has_custom_mean", "transform_design",
    # Distribution
    "log_prob", "is_valid_response", "has_density", "mean", "variance", "compute_information",
    "sample", "can_sample", "log_tails", "has_log_tails", "has_cdf", "get_preceding_response",
    # Start
    "initialize_mean", "initialize_predictors", "compute_start_weight", "compute_aux_statistics",
    "initialize_aux", "get_aux_limits",
)  # fmt: skip


class FamilyWrapper(Family):
    """A family that takes from its `base` every member in `_DELEGATED_NAMES` that it lacks.

    It is defined by its `log_prob`, and uses the observed information of all parameters.
    """

    leaf_names: tuple[str, ...] = ("base",)  # type: ignore[misc]
    has_deviance = has_working_weights = finds_global_maximum = False
    has_general_limits = True
    base: Family

    def __init__(self, base: Family) -> None:
        self._set_fields(base=base)

    def replace_base(self, base: Family) -> Self:
        """The same wrapper around another family."""
        wrapper = object.__new__(type(self))
        wrapper._set_fields(**vars(self) | {"base": base})
        return wrapper

    def specialize_to_response(self, y: Array) -> Family:
        return self.replace_base(self.base.specialize_to_response(y))

    def specialize_single_trials(self) -> Family:
        return self.replace_base(self.base.specialize_single_trials())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base!r})"


class ModelWrapper(FamilyWrapper):
    """A wrapper that a model adds for its options, and that the user does not name."""

    @property
    def user_family(self) -> Family:
        return self.base.user_family

    @property
    def is_multimodal(self) -> bool:  # type: ignore[override]
        # One of a custom family's parameters can stop on a plateau, unless its own search runs.
        return self.base.is_multimodal or (self.is_custom and self.user_family.coordinate_count > 1)

    def is_boundary_case(self, other: Family) -> bool:
        return self.base.is_boundary_case(other.user_family)

    def __repr__(self) -> str:
        return repr(self.base)


def _delegate_to_base(name: str) -> Any:
    return property(operator.attrgetter(f"base.{name}"))


for _name in _DELEGATED_NAMES:
    setattr(FamilyWrapper, _name, _delegate_to_base(_name))
for _name in ("predict_response", "quantile", "modify_curvature"):
    setattr(ModelWrapper, _name, _delegate_to_base(_name))
