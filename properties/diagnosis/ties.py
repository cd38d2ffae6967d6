"""Keep a tie short enough to read."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from sparsecheck.properties.diagnosis.matches import Causes
from sparsecheck.properties.diagnosis.suspects import without_sizes
from sparsecheck.properties.faults import Cause

MOST_TIED = 4


def thinned(causes: Causes) -> Causes:
    """The first of a family, which is its plainest, stands for the others."""
    sizes = _families(causes, lambda cause: cause._replace(text=without_sizes(cause)))
    few = tuple(first._replace(other_sizes=bool(more)) for first, *more in sizes)
    if len(causes) <= MOST_TIED:
        return few
    return tuple(first for first, *_ in _families(few, lambda cause: cause.id))


def _families(causes: Causes, key: Callable[[Cause], Hashable]) -> list[list[Cause]]:
    families = defaultdict(list)
    for cause in causes:
        families[key(cause)].append(cause)
    return list(families.values())
