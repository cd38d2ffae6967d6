"""Explain findings by edits of the kernel's own source, and merge those that one edit cures."""

from dataclasses import dataclass, field, replace

from sparsecheck.properties.diagnosis.findings import Finding
from sparsecheck.run.repairs.edit import Edit
from sparsecheck.run.repairs.search import can_be_tried, cures, find_edits
from sparsecheck.run.workers.isolation import IsolatedRunner

_SEARCHES = 2  # in one check; beside many faults, no single edit makes fresh cases pass


@dataclass
class Repairs:
    runner: IsolatedRunner
    findings: list[Finding]
    seconds: float  # for each search
    jobs: int
    _searches: int = 0
    _proven: dict[Finding, Edit] = field(default_factory=dict)

    def explain(self, finding: Finding, *, is_listed: bool) -> None:
        """Gives a new finding its twin, or its edits. A known failure is not worth the time."""
        if not self.seconds or not can_be_tried(self.runner, finding.trial):
            return
        for earlier, edit in self._proven.items():
            if cures(self.runner, edit, finding.trial):
                finding.twin = earlier
                return
        if not (finding.diagnosis.causes or is_listed) and self._searches < _SEARCHES:
            self._searches += 1
            self._search(finding)

    def _search(self, finding: Finding) -> None:
        failure, neighbours = finding.trial, finding.diagnosis.neighbours
        if not (edits := find_edits(self.runner, failure, neighbours, self.seconds, self.jobs)):
            return
        finding.diagnosis = replace(finding.diagnosis, edits=tuple(edit.cause for edit in edits))
        earlier = (each for each in self.findings if each is not finding)
        tried = (each for each in earlier if can_be_tried(self.runner, each.trial))
        finding.twin = next((e for e in tried if cures(self.runner, edits[0], e.trial)), None)
        self._proven[finding.twin or finding] = edits[0]
        if finding.twin:  # which has been reported already
            finding.twin.where_else += map(str, finding.diagnosis.edits)
