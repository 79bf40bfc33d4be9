"""Find a family by its name. The package's `__init__` registers the built-in ones."""

import re

from jaxdev.errors import require_choice
from jaxdev.likelihood.family import Family

FAMILIES: dict[str, type[Family]] = {}


def find_family(family: str | Family | type[Family]) -> Family:
    """The family that a name, class or instance stands for."""
    if isinstance(family, Family):
        return family
    if isinstance(family, type) and issubclass(family, Family):
        return family()
    name = re.sub("[. ]", "_", family.lower()) if isinstance(family, str) else family
    require_choice("family", name, FAMILIES)
    return FAMILIES[name]()
