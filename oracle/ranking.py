"""A top-k choice has many right answers, so it is judged by validity."""

from typing import NamedTuple

import numpy as np

from sparsecheck.spec.arrays import Flags, Floats, Integers


class Ranking(NamedTuple):
    """The candidates of each list. A negative index is padding."""

    scores: Floats  # [rows, heads, candidates]; NaN for one that may not be chosen
    tolerances: Floats  # likewise: how far a right kernel's score may lie from it
    pad_score: float = -np.inf  # padding may take the place of a candidate that is worth no more

    def best(self, count: int) -> Integers:
        """[rows, heads, count], the best first."""
        order = (-self._with_pads(self.scores, np.nan, count)).argsort(kind="stable")[..., :count]
        return np.where(np.isnan(self.scores_of(order)), -1, order)

    def scores_of(self, indices: Integers) -> Floats:
        """NaN for an index that names no candidate."""
        return np.take_along_axis(self._with_pads(self.scores, np.nan), self._slots(indices), 2)

    def best_left_out(self, indices: Integers) -> tuple[Integers, Floats, Floats]:
        """[rows, heads, 1]: the candidate that is surest to be good, its score and tolerance."""
        least = self._with_pads(self.scores - self.tolerances, np.nan)
        np.put_along_axis(least, self._slots(indices), np.nan, axis=2)
        least[np.isnan(least)] = -np.inf
        which = least.argmax(axis=2, keepdims=True)
        is_any = np.take_along_axis(least, which, 2) > -np.inf
        return which, np.where(is_any, self.scores_of(which), -np.inf), self._tolerances_of(which)

    def shares(self, indices: Integers) -> Floats:
        """For each slot: by how many tolerances a candidate that was left out beats it."""
        _, left_out, its_tolerance = self.best_left_out(indices)
        own = np.where(indices < 0, self.pad_score, self.scores_of(indices))
        with np.errstate(divide="ignore", invalid="ignore"):
            lead = (left_out - own) / (its_tolerance + self._tolerances_of(indices))
        return np.where(
            np.isnan(own) | repeats(indices), np.inf, np.where(left_out > own, lead, 0.0)
        )

    def why_invalid(self, indices: Integers, row: int, head: int, slot: int) -> str:
        index, own = indices[row, head, slot], self.scores_of(indices)[row, head, slot]
        if index >= 0 and np.isnan(own):
            return "which is out of range"
        if repeats(indices)[row, head, slot]:
            return "which the list names twice"
        left_out, score, _ = (each[row, head, 0] for each in self.best_left_out(indices))
        mine = "which is padding" if index < 0 else f"which {self._worth(own)}"
        return f"{mine}; {left_out} is left out, and {self._worth(score)}"

    def _worth(self, score: float) -> str:
        return "is forced" if score == np.inf and self.pad_score == 0 else f"scores {score:.9g}"

    def contested(self, count: int) -> Flags:
        """[rows, heads, candidates]: all that a list may hold, where several lists are right."""
        best, most = self.best(count), self.scores + self.tolerances
        least = np.where(best < 0, np.inf, self.scores_of(best) - self._tolerances_of(best))
        bar = least.min(axis=2, keepdims=True)
        may_be_in: Flags = most >= bar
        is_open = (may_be_in.sum(axis=2, keepdims=True) > count) | (bar <= self.pad_score)
        may_be_in &= is_open
        return may_be_in

    def _tolerances_of(self, indices: Integers) -> Floats:
        return np.take_along_axis(self._with_pads(self.tolerances, 0.0), self._slots(indices), 2)

    def _slots(self, indices: Integers) -> Integers:
        candidates = self.scores.shape[2]
        return np.where((indices < 0) | (indices >= candidates), candidates, indices)

    @staticmethod
    def _with_pads(values: Floats, fill: float, count: int = 1) -> Floats:
        return np.pad(values, [(0, 0), (0, 0), (0, count)], constant_values=fill)


def repeats(indices: Integers) -> Flags:
    """The slots whose candidate an earlier slot of the list names too."""
    order = indices.argsort(kind="stable")
    is_repeat = np.diff(np.take_along_axis(indices, order, axis=-1), prepend=-1) == 0
    flags: Flags = np.empty_like(is_repeat)
    np.put_along_axis(flags, order, is_repeat, axis=-1)
    flags &= indices >= 0
    return flags
