"""Adjusts what mkdocstrings reads, for the reference page."""

import itertools
import re

import griffe

EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
# Members that other layers use, and users do not.
INTERNAL = {
    "Selection": {"sandwich"},
    "Bootstrap": {"clusters", "make_draw_model", "sandwich_kind", "units"},
    "FittedModel": {
        "with_estimate",
        "alias_conditions",
        "compute_critical_value",
        "covariance_conditions",
        "get_robust_type",
        "has_null_deviance",
        "is_clustered",
        "is_firth",
        "nominal_se",
        "require_inference",
        "separation_conditions",
        "uses_t",
        "wald_conditions",
        "withholding_reason",
    },
    "Model": {
        "find_aliased",
        "coefficient_mask",
        "from_parts",
        "included_mask",
        "kernel_config",
        "to_members",
        "replace",
        "require_single_predictor",
        "row_family",
        "segments",
        "to_least_squares",
    },
}


class TidyReference(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Fence the examples, which Markdown would take for quotations."""
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_attribute_instance(self, *, attr, agent, **_):
        """Take the `#:` comment above a field for its docstring."""
        above = map(str.strip, agent.code.splitlines()[: attr.lineno - 1][::-1])
        lines = [line[3:] for line in itertools.takewhile(lambda a: a.startswith("#: "), above)]
        if lines:
            attr.docstring = griffe.Docstring(" ".join(lines[::-1]), parent=attr)

    def on_class_members(self, *, cls, **_):
        """Leave out what is internal, such as a family's methods, which only the solvers call."""
        for name in INTERNAL.get(cls.name, ()):
            cls.members[name].docstring = None
        if cls.path.startswith(("jaxdev.families.", "jaxdev.likelihood.")):
            for name in cls.members.keys() - {"__init__"}:
                del cls.members[name]
