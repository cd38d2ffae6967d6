"""MInference's pattern of columns and diagonals."""

from typing import Any

import numpy as np

from sparsecheck.properties import relations
from sparsecheck.properties.facts import Facts
from sparsecheck.properties.faults.heads import run_heads
from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import fault
from sparsecheck.properties.operators.hints import SearchHints
from sparsecheck.properties.relations import Variation, stored_otherwise
from sparsecheck.properties.triggers import ATTENDING, COMMON, PACKED, Triggers, some_of, without
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.arrays import Flags, Integers
from sparsecheck.spec.case import Case

LINES, _OPS = "columns and diagonals", ("vertical-slash",)


class _Lines(HeadModel):
    """diagonals: [n]; columns: [K]; slashes: [T, K]."""

    def pattern(self) -> Any:
        sequence = self.stage("line_sequence", self.span.queries.start // self.span.q_len)
        own = sequence, self.stage("line_head", self.number)
        self.diagonals = self.stage("diagonals", self.case.extras["diagonals"][own])
        self.columns = np.isin(self.keys, self.stage("columns", self.case.extras["columns"][own]))
        is_literal = self.case.conventions.slashes == "literal"
        self.slashes = self.stage("slashes", self.literal() if is_literal else self._tiled())
        return self.slashes | self.columns

    def literal(self) -> Flags:
        return np.isin(np.arange(self.span.q_len)[:, None] - self.keys, self.diagonals)

    def _tiled(self) -> Flags:
        shown = np.zeros((len(self.keys) // self.size, len(self.keys)), dtype=bool)
        for tile, row in enumerate(shown, start=1):
            for last in np.sort(tile * self.size - 1 - self.diagonals):
                if last >= 0 and not row[last]:
                    first = max(last + 1 - self.size, np.flatnonzero(row).max(initial=-1) + 1)
                    row[first : first + self.size] = True
        return shown[np.arange(self.span.q_len) // self.size]


@fault(LINES, "slashes", "a diagonal shows only its own keys, not its tiles", ops=_OPS)
def literal_diagonals(slashes: Any, at: _Lines) -> Any:
    return at.literal()


@fault(LINES, "slashes", "a diagonal's tiles are widened to whole key blocks", ops=_OPS)
def aligned_tiles(slashes: Any, at: _Lines) -> Any:
    return slashes.reshape(len(slashes), -1, at.size).any(axis=2).repeat(at.size, axis=1)


@fault(LINES, "diagonals", "the diagonals lie one key too far back", ops=_OPS)
def diagonals_shifted(diagonals: Any, at: _Lines) -> Any:
    return diagonals + (diagonals > 0)


@fault(LINES, "diagonals", "the diagonals are taken to be sorted", ops=_OPS)
def assumes_sorted_diagonals(diagonals: Any, at: _Lines) -> Any:
    return np.minimum.accumulate(diagonals)


@fault(LINES, "columns", "the columns past the last whole tile of 16 are skipped", ops=_OPS)
def drops_ragged_columns(columns: Any, at: _Lines) -> Any:
    return np.sort(columns)[: len(columns) // 16 * 16]


@fault(LINES, "copies", "a column inside a diagonal's tile counts twice", ops=_OPS)
def column_counts_twice(copies: Any, at: _Lines) -> Any:
    return copies * (1 + (at.slashes & at.columns))


@fault(LINES, "line_head", "a group shares the lists of its first head", ops=_OPS)
def lines_shared_by_a_group(head: Any, at: _Lines) -> Any:
    return head - head % at.case.group


@fault(LINES, "line_sequence", "every sequence uses the lists of the first", ops=_OPS)
def first_sequence_lines(sequence: Any, at: _Lines) -> Any:
    return 0


def line_order(recipe: Recipe, case: Case) -> Variation | None:
    is_ascending = recipe.encoding.order == "ascending"
    return stored_otherwise(recipe, order="descending" if is_ascending else "ascending")


def _gaps(facts: Facts) -> Integers:
    """Between the first head's neighbouring diagonals."""
    return np.diff(np.sort(facts.case.extras["diagonals"][0, 0]))


_TRIGGERS: Triggers = {
    "diagonals that share a tile": lambda f: (_gaps(f) < f.size).any(),
    "diagonals that are tiles apart": lambda f: (_gaps(f) > 2 * f.size).any(),
    "only the main diagonal": lambda f: not _gaps(f).size,
    "a column outside every tile": lambda f: (np.diff(f.mask[-1] * 1, n=2) == -2).any(),
    "more columns than a block": lambda f: f.case.extras["columns"].shape[2] > f.size,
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
        model=lambda case, run: run_heads(case, run, _Lines),
        stretches=(1, 1, 2),
        usual={"columns": 33, "diagonals": 3},
        favourites={"diagonals": (2, 3, 4)},
    )
}
