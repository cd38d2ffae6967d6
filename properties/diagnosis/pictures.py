"""Small pictures of a failure, as rows of digits. A large one keeps the worst of each cell."""

from dataclasses import dataclass

import numpy as np

from sparsecheck.oracle import evaluate
from sparsecheck.properties.judge.pass_rule import measure
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.build import build_case
from sparsecheck.spec.arrays import Flags, Integers

# A digit of an error map counts the steps that its share of the tolerance is above.
SHARE_STEPS = (0.0, 0.25, 1.0, 10.0, 100.0, float(np.finfo(np.float64).max))
UNSEEN, RIGHT, MISSED, EXTRA = range(4)  # the digits of a mask
_MOST_ROWS, _MOST_COLUMNS = 96, 192


@dataclass(frozen=True)
class Picture:
    title: str
    height: int  # before any cells were joined
    width: int
    rows: tuple[str, ...]


def error_map(trial: Trial) -> Picture | None:
    """[heads, tokens] of the first wrong tensor. Sequences lie end to end."""
    name = next((n for n, c in trial.verdict.comparisons.items() if c.is_wrong), None)
    if name is None or trial.result is None:
        return None
    case = build_case(trial.recipe)
    shares = measure(case, name, evaluate(case), trial.result)[0]
    worst = shares.reshape(*shares.shape[:2], -1).max(axis=2)
    return _picture(name, np.searchsorted(SHARE_STEPS, worst.T))


def mask_picture(title: str, due: Flags, attended: Flags) -> Picture:
    """due, attended: [queries, keys]."""
    kinds = [attended & ~due, due & ~attended, due]
    return _picture(title, np.select(kinds, [EXTRA, MISSED, RIGHT], UNSEEN))


def _picture(title: str, digits: Integers) -> Picture:
    height, width = digits.shape
    for axis, most in enumerate((_MOST_ROWS, _MOST_COLUMNS)):
        length = digits.shape[axis]
        starts = np.arange(min(length, most)) * length // min(length, most)
        digits = np.maximum.reduceat(digits, starts, axis=axis)
    return Picture(title, height, width, tuple("".join(map(str, row)) for row in digits))
