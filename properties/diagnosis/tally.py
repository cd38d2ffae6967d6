"""What the fresh cases that bore a lineup out add up to."""

from collections import Counter

from sparsecheck.properties.diagnosis.observations import Observation
from sparsecheck.properties.diagnosis.suspects import Suspect
from sparsecheck.properties.diagnosis.worth import Worth, worth_of
from sparsecheck.properties.faults.dead_memory import DEAD_MEMORY
from sparsecheck.properties.faults.tensor_variants import RESULT_ZERO

FAILURES, PASSES = 8, 4  # that are wanted
_ENOUGH = 4  # of worth
_FAINT = 3  # failures that prove a suspect, if it gives their errors closely
# Zeros themselves bear out the first. The second was seen to pass with finite dead memory.
_PROVEN_BY_BLANKS = RESULT_ZERO, DEAD_MEMORY.id


class Tally:
    def __init__(self) -> None:
        self.worths: Counter[Worth] = Counter()
        self._faint: list[Observation] = []  # the first few whose errors are many but faint

    def add(self, seen: Observation) -> None:
        if len(self._faint) <= _FAINT and seen.evidence and seen.evidence.is_widely_faint():
            self._faint.append(seen)
        else:
            self.worths[worth_of(seen.evidence)] += 1

    @property
    def has_values(self) -> bool:
        return Worth.VALUES * self.worths[Worth.VALUES] >= _ENOUGH

    @property
    def has_many_values(self) -> bool:
        return self.worths[Worth.VALUES] >= _ENOUGH

    @property
    def has_passes(self) -> bool:
        return self.worths[Worth.NONE] >= PASSES

    def is_settled(self, is_far: bool) -> bool:
        failures = self.worths[Worth.VALUES] + self.worths[Worth.PATTERN]
        return failures >= FAILURES or (is_far and self.has_values)

    def wants(self, worth: Worth, is_far: bool) -> bool:
        is_settled = self.is_settled(is_far)
        return {
            Worth.NONE: not self.has_passes and not is_far,
            Worth.BLANK: self.worths[Worth.BLANK] < _ENOUGH and not is_settled,
            Worth.PATTERN: not is_settled,
            Worth.VALUES: not (is_settled and self.has_values),
        }[worth]

    def proves(self, suspect: Suspect, failure: Observation) -> bool:
        enough = _ENOUGH * (1 + suspect.cause.any_tile)  # it picks its tile anew for many cases
        if Worth.VALUES * self.worths[Worth.VALUES] >= enough:
            return True
        if len(self._faint) >= _FAINT and not suspect.path:
            return all(seen.is_closely_explained_by(suspect) for seen in self._faint)
        if suspect.path or not failure.has_the_nans_of(suspect):
            return False  # it has been excused something, so only values count
        points = sum(worth * count for worth, count in self.worths.items() if worth > 0)
        blanks = self.worths[Worth.BLANK] * (suspect.cause.id in _PROVEN_BY_BLANKS)
        return points + blanks >= enough
