"""Which releases to try next, and where the edges lie. Pure functions of the marks so far.

Releases are positions in a list, oldest first. None marks one that has not been tried.
"""

import itertools
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple


class Mark(StrEnum):
    GOOD = "good"
    BAD = "bad"
    SKIP = "skipped"


Marks = Sequence[Mark | None]


class Edge(NamedTuple):
    """Two releases that differ. The change came after `before`, and no later than `after`."""

    before: int
    after: int
    is_break: bool  # or a fix


def next_to_try(marks: Marks, *, sweep: bool = False, ends_first: bool = True) -> list[int]:
    """Releases that can be tried at the same time. None are left once the answer is known."""
    if (ends := untried_ends(marks)) and (ends_first or not sweep):
        return ends
    untried = [position for position, mark in enumerate(marks) if mark is None]
    if sweep:
        return untried
    for edge in edges(marks):
        if inside := [position for position in untried if edge.before < position < edge.after]:
            return [inside[len(inside) // 2]]
    return []


def untried_ends(marks: Marks) -> list[int]:
    """An end that is skipped gives way to its neighbour."""
    usable = [position for position, mark in enumerate(marks) if mark is not Mark.SKIP]
    return [position for position in sorted({*usable[:1], *usable[-1:]}) if marks[position] is None]


def edges(marks: Marks) -> list[Edge]:
    decided = [position for position, mark in enumerate(marks) if mark in (Mark.GOOD, Mark.BAD)]
    return [
        Edge(before, after, is_break=marks[after] is Mark.BAD)
        for before, after in itertools.pairwise(decided)
        if marks[before] is not marks[after]
    ]
