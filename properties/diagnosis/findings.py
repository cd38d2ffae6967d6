"""One fault of a kernel, and the known failures that excuse it."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from sparsecheck.files.known_failures import KnownFailure
from sparsecheck.properties.diagnosis import Diagnosis
from sparsecheck.properties.diagnosis.matches import UNWRITTEN
from sparsecheck.properties.search.trial import Trial


@dataclass(eq=False)
class Finding:
    trial: Trial
    case_file: Path = Path()
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    script: Path | None = None
    expected: KnownFailure | None = None
    unlisted: str = ""  # why an entry with its symptom does not excuse it
    where: tuple[str, ...] = ()  # in the kernel's source
    fault: str = ""  # a name that tells it from the check's other findings
    cases: Counter[str] = field(default_factory=Counter)  # by symptom
    others: dict[str, Trial] = field(default_factory=dict)  # of other symptoms, until placed
    where_else: list[str] = field(default_factory=list)  # for those
    twin: "Finding | None" = None  # an earlier one, if one edit of the kernel cures both

    @property
    def symptoms(self) -> list[str]:
        """Its own case's comes first."""
        return list(dict.fromkeys([self.trial.symptom, *self.cases]))

    def twin_among(self, findings: Iterable["Finding"]) -> "Finding | None":
        """Another with a proven cause in common. Many faults leave memory unwritten."""
        own = set(self.diagnosis.causes) - {UNWRITTEN}
        others = (each for each in findings if each is not self)
        alike = (each for each in others if own.intersection(each.diagnosis.causes))
        return self.twin or next(alike, None)

    @property
    def excuse(self) -> str:
        return (self.expected.reason or "listed as a known failure") if self.expected else ""

    @property
    def explanations(self) -> list[str]:
        return [*map(str, self.diagnosis.explanations), *self.diagnosis.measured]


class Excuses:
    """One kernel's known failures. Each serves one finding, so a second fault finds none left."""

    def __init__(self, entries: Iterable[KnownFailure] = ()) -> None:
        self._all = sorted(entries, key=lambda entry: not entry.cause)
        self.unused = list(self._all)
        self._taken: dict[Finding, dict[str, KnownFailure]] = defaultdict(dict)  # by symptom

    def could_pass(self, findings: list[Finding]) -> bool:
        """While an entry is left, a finding may yet show its symptom."""
        return bool(self.unused or (self._all and all(each.expected for each in findings)))

    def entry_for(self, finding: Finding, symptom: str) -> KnownFailure | None:
        return _first_fitting(self.unused, finding, [symptom])

    def lists(self, finding: Finding) -> bool:
        return bool(self.entry_for(finding, finding.trial.symptom))

    def apply(self, finding: Finding) -> None:
        """An entry for any of its symptoms excuses it, unless it competes for another."""
        taken = self._taken[finding]
        for symptom in finding.symptoms:
            if symptom not in taken and (entry := self.entry_for(finding, symptom)):
                taken[symptom] = entry
                self.unused.remove(entry)
        rest = [symptom for symptom in finding.symptoms if symptom not in taken]
        finding.expected, finding.unlisted = next(iter(taken.values()), None), ""
        if entry := _first_fitting(self._all, finding, rest):
            finding.expected = None
            finding.unlisted = f'"{entry.symptom}" is listed for another finding, and not for both'
        elif not taken and (entry := next((e for e in self.unused if e.names_any(rest)), None)):
            finding.unlisted = (
                f'"{entry.symptom}" is listed with the cause "{entry.cause}", which is not shown '
                "here. If this is that fault, change or remove the entry's cause"
            )
        elif self._all and not taken:
            finding.unlisted = "no entry has its symptom, and no model ties it to a listed one"


def _first_fitting(
    entries: list[KnownFailure], finding: Finding, symptoms: list[str]
) -> KnownFailure | None:
    pairs = itertools.product(entries, symptoms)
    return next((e for e, s in pairs if e.matches(e.kernel, s, finding.explanations)), None)
