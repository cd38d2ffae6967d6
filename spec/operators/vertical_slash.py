"""MInference's pattern of columns and diagonals."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sparsecheck.spec.arrays import Integers
from sparsecheck.spec.key import by_name, counts
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.operators.base import (
    NO_CHOICE,
    NO_LISTS,
    SHAPES,
    TENSORS,
    Extras,
    Input,
    Operator,
)
from sparsecheck.spec.patterns import PATTERNS

if TYPE_CHECKING:
    from sparsecheck.spec.case import Span
    from sparsecheck.spec.recipe import Recipe


def _lines(recipe: "Recipe", spans: Sequence["Span"]) -> Extras:
    """Each is [sequences, Hq, count]. Diagonal 0 is always listed, as MInference forces it."""
    length = max(recipe.k_lens)
    shape = len(spans), recipe.kv_heads * recipe.group, length

    def listed(name: str, own: int, forced: int) -> Integers:
        noise, numbers = Noise(recipe.seed, name), np.arange(length)
        ranks = PATTERNS[recipe.pattern](noise.uniform(*shape), numbers, np.array(own))
        ranks = np.where(numbers < forced, -np.inf, ranks)
        best = np.sort(ranks.argsort(kind="stable")[..., : recipe.option(name)])
        keys = {"ascending": best, "descending": -best, "shuffled": noise.uniform(*best.shape)}
        return np.take_along_axis(best, keys[recipe.encoding.order].argsort(kind="stable"), axis=2)

    return {"columns": listed("columns", length - 1, 0), "diagonals": listed("diagonals", 0, 1)}


OPTIONS = by_name(
    counts("columns", "keys that every query sees", (1, 2, 3, 5, 8, 16, 17, 33, 64), usual=5),
    counts(
        *("diagonals", "distances at which every query sees a key", (1, 2, 3, 4, 5, 8, 16, 64)),
        usual=2,
    ),
)
INPUTS = dict.fromkeys(OPTIONS, Input("sequences"))
OPERATORS = {
    "vertical-slash": Operator(
        "lists of columns and diagonals for each query head",
        TENSORS[:2],
        selects="all",
        per_query_head=True,
        options=tuple(OPTIONS),
        fixed={key: value for key, value in NO_LISTS.items() if key != "order"}
        | NO_CHOICE
        | {"width": 1, "queries": "same", "causal": True, "layout": "batched"},
        defaults={"block_size": 64, "static": SHAPES},
        inputs=tuple(INPUTS),
        extras=_lines,
    )
}
