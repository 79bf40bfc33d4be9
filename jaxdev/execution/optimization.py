"""Choose how much to optimise a program, from the time that it is expected to run."""

from jaxdev.execution.compilation import OptimizationLevel
from jaxdev.execution.members import Members
from jaxdev.execution.planning import is_single_short_member

# Without optimisation, a kernel of few passes over this many elements takes about 2 ms.
_MAX_UNOPTIMIZED_ELEMENTS = 20 * 1024


def select_optimization_level(members: Members, row_count: int) -> OptimizationLevel:
    """The level for the kernel of `members`, each padded to `row_count`."""
    if not is_single_short_member(members, row_count):
        return members.optimization_level
    if members.has_few_passes and row_count * members.total_width <= _MAX_UNOPTIMIZED_ELEMENTS:
        return OptimizationLevel.MINIMAL
    return OptimizationLevel.BASIC
