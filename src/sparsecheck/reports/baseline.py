"""Compare two runs on the cases that they share."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from sparsecheck.reports.reading import FAILURES, Row
from sparsecheck.spec.styles import Rounding
from sparsecheck.spec.verdict import Status

_FLOOR = 0.002  # of the tolerance: errors far below it may double without meaning anything
_LEAST_ELEMENTS = 64
_GROWTH = 1.1  # that the mean must clear, by three standard errors
_LEAST_SPREAD = 0.1  # of a logarithmic ratio, assumed where there are too few cases to tell
_LEAP, _LEAP_ELEMENTS = 2.0, 512  # growth that counts even in a single case
_SEVERITY = {Status.NOT_RUN: 0, Status.PASS: 1, Status.REFUSED: 2}  # any failure is 3


class Outcome(NamedTuple):
    started: str
    status: Status
    symptom: str
    dtype: str
    arithmetic: tuple[str, bool]  # the emulator, and whether float32 stood in
    rounding: str
    errors: dict[str, tuple[float, float | None, int]]  # the worst and RMS share, and the size


class Outcomes:
    """For each kernel and case, the worst outcome in the latest run that has it."""

    def __init__(self) -> None:
        self.cases: dict[str, dict[int, Outcome]] = defaultdict(dict)
        self.flaky: set[str] = set()

    def add(self, row: Row) -> None:
        if row.status is Status.FLAKY:
            self.flaky.add(row.kernel)
        cases = self.cases[row.kernel]
        if not row.recipe:
            return
        arithmetic = (row.backend.emulator, row.backend.stand_in) if row.backend else ("", False)
        errors = {
            name: (f.share, f.rms_share if f.sketch else None, f.size)
            for name, f in row.tensors.items()
        }
        outcome = Outcome(
            row.started, row.status, row.symptom, row.dtype, arithmetic, row.rounding, errors
        )
        cases[row.case] = max(cases.get(row.case, outcome), outcome, key=_precedence)


class Change(NamedTuple):
    kernel: str
    text: str


@dataclass
class Changes:
    shared: int = 0
    new_failures: list[Change] = field(default_factory=list)
    grown: list[Change] = field(default_factory=list)
    coarser: list[Change] = field(default_factory=list)
    unchecked: list[Change] = field(default_factory=list)  # where the baseline was
    fixed: list[Change] = field(default_factory=list)
    notes: list[Change] = field(default_factory=list)

    @property
    def regressions(self) -> list[Change]:
        return self.new_failures + self.grown + self.coarser

    @property
    def headline(self) -> str:
        if not self.shared and not self.regressions:
            return "Nothing was compared: no case was judged in both runs"
        number = len(self.regressions)
        if self.unchecked and not number:
            return "Not compared in full: less was judged than in the baseline"
        count = f"{number or 'No'} regression{'s' * (number > 1)}"
        return f"{count} in {self.shared:,} case{'s' * (self.shared > 1)} shared with the baseline"

    @property
    def rows(self) -> list[tuple[str, str, str]]:
        kinds = (
            ("new failure", self.new_failures),
            ("error grew", self.grown),
            ("coarser logits", self.coarser),
            ("not checked", self.unchecked),
            ("fixed", self.fixed),
            ("note", self.notes),
        )
        return [(kind, *change) for kind, changes in kinds for change in changes]


def compare_runs(before: Outcomes, after: Outcomes, known: Collection[tuple[str, str]]) -> Changes:
    """`known` holds each kernel and symptom that is listed as a known failure."""
    changes, names = Changes(), {name: name for name in after.cases}
    if len(before.cases) == len(after.cases) == 1:  # one kernel, perhaps under a new name
        names = dict(zip(after.cases, before.cases, strict=True))
    for kernel in sorted(before.cases.keys() - names.values()):
        changes.notes.append(Change(kernel, "only the baseline has this kernel"))
    for kernel, earlier_name in names.items():
        old, new = before.cases.get(earlier_name, {}), after.cases[kernel]
        pairs = [(old[case], outcome) for case, outcome in new.items() if case in old]
        pairs = [pair for pair in pairs if Status.NOT_RUN not in (pair[0].status, pair[1].status)]
        judged = sum(old.status.is_judged and new.status.is_judged for old, new in pairs)
        changes.shared += judged
        if any(outcome.status.is_judged for outcome in old.values()) and not judged:
            changes.unchecked.append(Change(kernel, "none of the baseline's cases was judged"))
        changes.coarser += [Change(kernel, text) for text in _coarsening(pairs)]
        races = earlier_name in before.flaky, kernel in after.flaky
        _compare_verdicts(changes, kernel, pairs, races, known)
        changes.grown += [Change(kernel, text) for text in _growth(pairs)]
        if max(len(old), len(new)) > len(pairs):
            text = f"{len(pairs):,} compared, of {len(old):,} cases before and {len(new):,} now"
            changes.notes.append(Change(kernel, text))
        unseen = {o.symptom for case, o in new.items() if case not in old and o.status in FAILURES}
        for symptom in sorted(unseen - {outcome.symptom for outcome in old.values()}):
            changes.notes.append(Change(kernel, f"{symptom}, in a case that the baseline lacks"))
    return changes


def _compare_verdicts(
    changes: Changes,
    kernel: str,
    pairs: list[tuple[Outcome, Outcome]],
    races: tuple[bool, bool],
    known: Collection[tuple[str, str]],
) -> None:
    broken, fixed = Counter[str](), Counter[str]()
    for old, new in pairs:
        # A race that both runs have strikes other cases each time.
        if all(races) and Status.FLAKY in (old.status, new.status):
            continue
        if (old.status is Status.PASS and new.status is not Status.PASS) or (
            old.status is Status.REFUSED and new.status in FAILURES
        ):
            broken[new.symptom] += 1
        elif old.status is not Status.PASS and new.status is Status.PASS:
            fixed[old.symptom] += 1
    for symptom, count in broken.items():
        is_known = (kernel, symptom) in known
        text = f"{symptom}{' (known)' * is_known} in {_cases(count)} that did not fail before"
        (changes.notes if is_known else changes.new_failures).append(Change(kernel, text))
    for symptom, count in fixed.items():
        changes.fixed.append(Change(kernel, f"{symptom} no longer shows in {_cases(count)}"))


def _coarsening(pairs: list[tuple[Outcome, Outcome]]) -> list[str]:
    """The tolerance follows the style, so a coarser one would otherwise pass unnoticed."""
    changed = Counter(
        (old.rounding, new.rounding)
        for old, new in pairs
        if old.status is new.status is Status.PASS and old.arithmetic == new.arithmetic
        if old.rounding and new.rounding and old.rounding != new.rounding
    )
    return [
        f"logits are formed as {new}, and were as {old}, in {_cases(count)}"
        for (old, new), count in changed.items()
        if Rounding.parse(new).coarseness > Rounding.parse(old).coarseness
    ]


def _growth(pairs: list[tuple[Outcome, Outcome]]) -> list[str]:
    """By the RMS error, which unlike the worst element hardly changes with the order of a sum."""
    ratios: dict[tuple[str, str], list[tuple[float, int]]] = defaultdict(list)
    for old, new in pairs:
        if old.status is new.status is Status.PASS and old.arithmetic == new.arithmetic:
            for name in sorted(old.errors.keys() & new.errors.keys()):
                (old_worst, was, size), (new_worst, now, _) = old.errors[name], new.errors[name]
                if was is None or now is None:  # older results have only the worst
                    was, now = old_worst, new_worst
                if size >= _LEAST_ELEMENTS:
                    ratios[new.dtype, name].append(
                        (math.log((now + _FLOOR) / (was + _FLOOR)), size)
                    )
    texts = []
    for (dtype, name), measured in ratios.items():
        logarithms = [ratio for ratio, _ in measured]
        mean, spread = statistics.fmean(logarithms), statistics.pstdev(logarithms)
        leaps = [r for r, size in measured if r > math.log(_LEAP) and size >= _LEAP_ELEMENTS]
        if mean - 3 * max(spread, _LEAST_SPREAD) / math.sqrt(len(measured)) > math.log(_GROWTH):
            growth = f"{math.exp(mean):.2f} times over {_cases(len(measured))}"
        elif leaps:
            share = f"{len(leaps):,} of {_cases(len(measured))}"
            growth = f"up to {math.exp(max(leaps)):.1f} times in {share}"
        else:
            continue
        texts.append(f"{name} in {dtype} grew {growth}, within its tolerance")
    return texts


def _precedence(outcome: Outcome) -> tuple[str, int]:
    return outcome.started, _SEVERITY.get(outcome.status, 3)


def _cases(count: int) -> str:
    return f"{count:,} case{'s' * (count != 1)}"
