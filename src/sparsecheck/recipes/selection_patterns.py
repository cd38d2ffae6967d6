"""Named ways for queries to choose key blocks.

A pattern ranks the blocks, lowest first. Case files name these, so a released one never changes.
"""

from collections.abc import Callable

import numpy as np

from sparsecheck.spec.arrays import Floats, Integers

# (uniform draws [Tq, Hkv, blocks], block ids [blocks], each query's own block [Tq, 1, 1]) -> ranks
Pattern = Callable[[Floats, Integers, Integers], Floats]


def _random(draws: Floats, blocks: Integers, own: Integers) -> Floats:
    return draws


def _nsa(draws: Floats, blocks: Integers, own: Integers) -> Floats:
    """The first, current and previous block, then any: every query selects block 0."""
    ranks: Floats = draws - 3.0 * (blocks == 0) - 2.0 * (blocks == own) - (blocks == own - 1)
    return ranks


def _local(draws: Floats, blocks: Integers, own: Integers) -> Floats:
    ranks: Floats = draws + np.abs(blocks - own)
    return ranks


def _earliest(draws: Floats, blocks: Integers, own: Integers) -> Floats:
    """Leaves the late blocks unselected."""
    return draws + blocks


def _shared(draws: Floats, blocks: Integers, own: Integers) -> Floats:
    """One ranking for all queries of a head: leaves unselected blocks anywhere."""
    return np.broadcast_to(draws[:1], draws.shape)


PATTERNS: dict[str, Pattern] = {
    "random": _random,
    "nsa": _nsa,
    "local": _local,
    "earliest": _earliest,
    "shared": _shared,
}
FROM_FIRST_ROW = ("shared",)  # the others treat each query by itself
