"""NSA's selected attention. Its faults are those that every operator is searched for."""

import numpy as np

from sparsecheck.properties import relations
from sparsecheck.properties.operators.hints import SearchHints
from sparsecheck.properties.triggers import LISTS, PREFILL, Triggers, not_a_power

_COUNTS_AND_REPEATS: Triggers = {
    "a count of 0": lambda f: (f.lists.counts == 0).any(),
    "a block named twice": lambda f: f.lists.neighbours(np.equal),
    "live ids behind a count": lambda f: (f.lists.in_range & ~f.lists.counted).any(),
    "an int count below the width": lambda f: (
        f.lists.has_one_count and (f.lists.in_range & ~f.lists.counted).any()
    ),
    "counts that are no power of two": lambda f: (
        not_a_power(f.lists.counts) & (f.lists.counts < f.lists.width)
    ).any(),
}
_RELATIONS = (
    *(relations.slot_order, relations.separate_sequences, relations.padding),
    *relations.OF_SELECTIONS,
)
HINTS = {"nsa": SearchHints(_RELATIONS, PREFILL | LISTS | _COUNTS_AND_REPEATS)}
