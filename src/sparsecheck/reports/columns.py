"""Which results a table of shares has, so that none is too wide to read."""

from collections.abc import Collection, Iterable

from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.tensors import GRADIENTS, OUTPUTS

Names = tuple[str, ...]
_MOST_COLUMNS, _MOST_LETTERS = 8, 42  # the latter in its headings


def table_columns(ops: Iterable[str], judged: Collection[str]) -> list[tuple[Names, set[str]]]:
    """The results and the operators of each table. A feature's results need to be `judged`."""
    wanted = set(ops)
    groups: list[set[str]] = []
    for op in [*(op for op in OPERATORS if op in wanted), *sorted(wanted - OPERATORS.keys())]:
        roomy = (group for group in groups if _fits(_results([*group, op], judged)))
        if group := next(roomy, None):
            group.add(op)
        else:
            groups.append({op})
    return [(part, group) for group in groups for part in _in_halves(_results(group, judged))]


def _results(ops: Iterable[str], judged: Collection[str]) -> Names:
    """An operator from a newer release may have any."""
    had: set[str] = set()
    for operator in map(OPERATORS.get, ops):
        had |= {*operator.tensors, *set(judged) & {*operator.results}} if operator else {*OUTPUTS}
    return tuple(name for name in OUTPUTS if name in had)


def _fits(names: Names) -> bool:
    return len(names) <= _MOST_COLUMNS and len("".join(names)) <= _MOST_LETTERS


def _in_halves(names: Names) -> list[Names]:
    """A wide table is cut where any gradients begin."""
    if _fits(names):
        return [names]
    if set(names).isdisjoint(GRADIENTS):
        return [names[: len(names) // 2], names[len(names) // 2 :]]
    return [tuple(n for n in names if (n in GRADIENTS) == later) for later in (False, True)]
