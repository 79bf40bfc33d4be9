"""The result of `jd.mle`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxdev.arrays import Array, PyTree, get_namespace, is_traced, require_concrete
from jaxdev.engine.status import Status
from jaxdev.errors import require_choice
from jaxdev.execution import call_compiled
from jaxdev.inference import mle_profile, sandwich
from jaxdev.inference.mle_estimation import Parameterization
from jaxdev.inference.mle_fitted import FittedLikelihood, attach_sandwich, require_row_values
from jaxdev.inference.tables import make_frame
from jaxdev.inference.wald import make_wald_interval
from jaxdev.model import Model
from jaxdev.numerics import tails
from jaxdev.results.display import describe_converged, format_view
from jaxdev.views import View, Viewable

if TYPE_CHECKING:
    import pandas as pd

_TITLE = "Maximum likelihood"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class MLE(FittedLikelihood, Viewable):
    """A maximised log-likelihood, or a batch of them. Errors are from the observed information."""

    def confint(self, level: float = 0.95, method: str = "wald") -> PyTree:
        """`"wald"` or `"profile"` intervals in the structure of `init`, along a last axis.

        They are formed on the unconstrained scale, such as the logarithm, and so stay in range.
        """
        tails.require_level(level)
        require_choice("method", method, ["wald", "profile"])
        if method == "profile":
            limits = mle_profile.profile_coordinates(self, level)
        else:
            half_width = tails.critical_value(level, self.reference_df) * self._coordinate_se
            limits = make_wald_interval(self.optimum.point, half_width)
        if is_traced(limits := limits.mT):
            limits = self.parameters.constrain(limits)
        else:
            limits = np.asarray(call_compiled(Parameterization.constrain, self.parameters, limits))
        # A parameter with only an upper bound decreases in its coordinate.
        xp, limits = get_namespace(limits), limits.mT
        is_reversed = self.optimum.derivatives[..., None] < 0
        return self.parameters.unflatten_axis(xp.where(is_reversed, limits[..., ::-1], limits))

    def robust(self, kind: str = "HC0", cluster: Any = None) -> "MLE":
        """This fit with the sandwich covariance `"HC0"` or `"HC1"`, as in `Fit.robust`.

        `log_lik` must return one value per row, and `cluster` has a label for each.
        """
        row_count = require_row_values(self, "A sandwich covariance")
        sandwich.require_kind(kind, "A result of jd.mle")
        rows = Model(np.empty((row_count, 0)), np.zeros(row_count))
        codes = sandwich.encode_clusters(rows, cluster)
        return attach_sandwich(self, kind, None if codes is None else sandwich.Clusters(codes))

    def summary(self) -> str:
        """The estimates and the criteria, as text. A batch is summarised."""
        return format_view(self._create_view())

    def _collect_columns(self) -> dict[str, Array]:
        columns = {"coef": self.coef, "se": self._flat_se}
        return columns | {"statistic": self._flat_statistics, "pvalue": self._flat_pvalues}

    def table(self) -> "pd.DataFrame":
        """One row per number in `params`, and in a batch per member and number."""
        require_concrete("A table", self.optimum)
        columns = self._collect_columns()
        if self.batch_shape:
            columns["status"] = np.array([code.name for code in Status])[self.status][..., None]
        frame = make_frame(columns, self.names, "name", self)
        frame.columns.name = self.covariance_name or None
        return frame

    def _create_view(self) -> View:
        optimum = jax.tree.map(np.asarray, self.optimum)
        notes = [optimum.describe_status()]
        if self.batch_shape:
            is_converged = np.asarray(self.converged)
            values = dict(zip(self.names, optimum.values[is_converged].T, strict=True))
            properties = describe_converged(is_converged)
            return View.from_batch(_TITLE, values, properties=properties, notes=notes)
        titles = "estimate", "se", "t" if self.uses_t else "z", "p-value"
        columns = dict(zip(titles, self._collect_columns().values(), strict=True))
        properties = {
            "Log-likelihood": f"{self.loglik:.2f}, AIC {self.aic:.2f}, BIC {self.bic:.2f}",
            "Status": f"{self.status.name} after {self.iterations} iterations",
        }
        if self.covariance_name:
            properties["Covariance"] = self.covariance_name
        return View(_TITLE, self.names, columns, properties, notes)

    def __repr__(self) -> str:
        if is_traced(self.optimum):
            return "<MLE: traced>"
        if self.batch_shape:
            return f"<MLE: batch {self.batch_shape}, {self.converged.sum():,} converged>"
        state = f"log-likelihood {self.loglik:.6g}, {self.status.name}"
        return f"<MLE: {len(self.names)} parameters, {state}>"
