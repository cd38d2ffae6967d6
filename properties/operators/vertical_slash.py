"""MInference's pattern of columns and diagonals."""

from typing import Any

import numpy as np

from sparsecheck.properties import relations
from sparsecheck.properties.facts import Facts
from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import fault
from sparsecheck.properties.operators.hints import SearchHints
from sparsecheck.properties.relations import Variation, stored_otherwise
from sparsecheck.properties.triggers import ATTENDING, COMMON, PACKED, Triggers, some_of, without
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.arrays import Integers
from sparsecheck.spec.case import Case

LINES, _NEEDS = "columns and diagonals", ("lines",)


@fault(LINES, "slashes", "a diagonal shows only its own keys, not its tiles", needs=_NEEDS)
def literal_diagonals(slashes: Any, at: HeadModel) -> Any:
    return at.literal()


@fault(LINES, "slashes", "a diagonal's tiles are widened to whole key blocks", needs=_NEEDS)
def aligned_tiles(slashes: Any, at: HeadModel) -> Any:
    return slashes.reshape(len(slashes), -1, at.size).any(axis=2).repeat(at.size, axis=1)


@fault(LINES, "diagonals", "the diagonals lie one key too far back", needs=_NEEDS)
def diagonals_shifted(diagonals: Any, at: HeadModel) -> Any:
    return diagonals + (diagonals > 0)


@fault(LINES, "diagonals", "the diagonals are taken to be sorted", needs=_NEEDS)
def assumes_sorted_diagonals(diagonals: Any, at: HeadModel) -> Any:
    return np.minimum.accumulate(diagonals)


@fault(LINES, "columns", "the columns past the last whole tile of 16 are skipped", needs=_NEEDS)
def drops_ragged_columns(columns: Any, at: HeadModel) -> Any:
    return np.sort(columns)[: len(columns) // 16 * 16]


@fault(LINES, "copies", "a column inside a diagonal's tile counts twice", needs=_NEEDS)
def column_counts_twice(copies: Any, at: HeadModel) -> Any:
    return copies * (1 + (at.slashes & at.columns))


@fault(LINES, "line_head", "a group shares the lists of its first head", needs=_NEEDS)
def lines_shared_by_a_group(head: Any, at: HeadModel) -> Any:
    return head - head % at.problem.group


@fault(LINES, "line_sequence", "every sequence uses the lists of the first", needs=_NEEDS)
def first_sequence_lines(sequence: Any, at: HeadModel) -> Any:
    return 0


def line_order(recipe: Recipe, case: Case) -> Variation | None:
    is_ascending = recipe.encoding.order == "ascending"
    return stored_otherwise(recipe, order="descending" if is_ascending else "ascending")


def _gaps(facts: Facts) -> Integers:
    """Between the first head's neighbouring diagonals."""
    return np.diff(np.sort(facts.problem.inputs()["diagonals"][0, 0]))


_TRIGGERS: Triggers = {
    "diagonals that share a tile": lambda f: (_gaps(f) < f.size).any(),
    "diagonals that are tiles apart": lambda f: (_gaps(f) > 2 * f.size).any(),
    "only the main diagonal": lambda f: not _gaps(f).size,
    "a column outside every tile": lambda f: (np.diff(f.mask[-1] * 1, n=2) == -2).any(),
    "more columns than a block": lambda f: f.problem.inputs()["columns"].shape[2] > f.size,
}
HINTS = {
    "vertical-slash": SearchHints(
        (
            *(line_order, relations.separate_sequences, relations.future_keys),
            *(relations.repeated_kv, relations.strides),
        ),
        without(COMMON, "unequal sequences")
        | some_of(ATTENDING | PACKED, "Dv differs from D", "Dv above 128", "a batch")
        | _TRIGGERS,
        stretches=(1, 1, 2),
        usual={"columns": 33, "diagonals": 3},
        favourites={"diagonals": (2, 3, 4)},
    )
}
