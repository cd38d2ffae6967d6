"""Tell a kernel's distinct failures apart."""

from dataclasses import dataclass, field
from pathlib import Path

from sparsecheck.files.known_failures import KnownFailure
from sparsecheck.properties.diagnosis import Diagnosis
from sparsecheck.properties.diagnosis.evidence import evidence_of
from sparsecheck.properties.diagnosis.matches import clear_causes, still_explain
from sparsecheck.properties.search.trial import Trial

# So many failures of a symptom, and the first in each specialisation, may have their own cause.
_EXAMINED = 12


@dataclass
class Finding:
    trial: Trial
    case_file: Path
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    script: Path | None = None
    cases: int = 1
    expected: KnownFailure | None = None


def same_finding(
    findings: list[Finding], trial: Trial, in_new_specialisation: bool
) -> Finding | None:
    """The finding that a failure repeats. It is new if its symptom is, or if its cause is."""
    alike = [finding for finding in findings if finding.trial.symptom == trial.symptom]
    is_examined = in_new_specialisation or sum(finding.cases for finding in alike) < _EXAMINED
    if not alike or not is_examined:
        return next(iter(alike), None)
    evidence = evidence_of(trial)
    for finding in alike:
        matches = *finding.diagnosis.causes, *finding.diagnosis.refuted
        if still_explain(evidence, matches):
            return finding
    return None if clear_causes(evidence) else alike[0]
