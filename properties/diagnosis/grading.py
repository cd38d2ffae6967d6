"""Cases whose rows have logits of many sizes, for a failure that is all NaN or barely wrong.

Many faults give NaN under extreme logits, but each sets in at its own size. A rounding shows its
values below that size, and above the ordinary one.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.stored_tensors import recipe_holding
from sparsecheck.spec.arrays import Floats

Grade = Callable[[Floats], Floats]  # a row's factor, of a uniform number below 1


def dimmed(chance: Floats) -> Floats:
    """A quarter each: rows change their sign, stay, shrink a little, or shrink by far."""
    size = np.exp2(np.interp(chance, [2 / 4, 3 / 4, 1], [0, -1, -14]))
    return np.where(chance < 1 / 4, -size, size)


def sharpened(chance: Floats) -> Floats:
    return 64**chance


def graded(recipe: Recipe, grade: Grade) -> Recipe:
    case = build_case(recipe := recipe.stored(dead_memory="plain"))
    q, precision = case.attention.q, case.problem.precision
    chance = np.random.default_rng(recipe.seed).random((*q.shape[:2], 1))
    q = precision.round((q * grade(chance)).clip(-precision.largest, precision.largest))
    return replace(recipe, tensors=recipe_holding(case.having(q=q.astype(np.float32))).tensors)
