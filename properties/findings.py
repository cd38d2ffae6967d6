"""Tell a kernel's distinct failures apart."""

from dataclasses import dataclass, field
from pathlib import Path

from sparsecheck.properties.diagnosis import Diagnosis
from sparsecheck.properties.diagnosis.evidence import evidence_of
from sparsecheck.properties.diagnosis.rivals import clear_causes, still_explain
from sparsecheck.properties.trial import Trial
from sparsecheck.spec.known_failures import KnownFailure

_EXAMINED = 12  # failures of one symptom that are searched for a cause of their own


@dataclass
class Finding:
    trial: Trial
    case_file: Path
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    script: Path | None = None
    cases: int = 1
    expected: KnownFailure | None = None


def same_finding(findings: list[Finding], trial: Trial) -> Finding | None:
    """The finding that a failure repeats. It is new if its symptom is, or if its cause is."""
    alike = [finding for finding in findings if finding.trial.symptom == trial.symptom]
    if not alike or sum(finding.cases for finding in alike) >= _EXAMINED:
        return next(iter(alike), None)
    evidence = evidence_of(trial)
    for finding in alike:
        matches = *finding.diagnosis.causes, *finding.diagnosis.refuted
        if still_explain(evidence, matches):
            return finding
    return None if clear_causes(evidence) else alike[0]
