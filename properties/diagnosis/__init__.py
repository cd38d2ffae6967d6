"""Explain a wrong result: where it is wrong, which keys it saw, and what reproduces it."""

from collections.abc import Sequence
from dataclasses import dataclass

from sparsecheck.properties.diagnosis.patterns import describe_pattern
from sparsecheck.properties.diagnosis.probe import probe_keys
from sparsecheck.properties.diagnosis.rivals import find_causes, still_explain
from sparsecheck.properties.diagnosis.storage import causes_in_storage
from sparsecheck.properties.shrinking import shrink
from sparsecheck.properties.trial import Trial
from sparsecheck.spec.kernel import Runner

__all__ = ["Diagnosis", "diagnose", "find_causes", "investigate"]

_MOST_CAUSES = 3


@dataclass(frozen=True)
class Diagnosis:
    pattern: str = ""
    keys: str = ""
    causes: tuple[str, ...] = ()  # each reproduces the output; several mean that they tie


def investigate(runner: Runner, found: Trial, seconds: float) -> tuple[Trial, Diagnosis]:
    """Shrink a failure without drifting to another fault, and explain it."""
    steps, causes = [found], find_causes(found)

    def keeps_its_cause(trial: Trial) -> bool:
        if causes and not still_explain(trial, causes):
            return False
        steps.append(trial)
        return True

    return shrink(runner, found, seconds, keeps_its_cause), diagnose(runner, steps)


def diagnose(runner: Runner, steps: Sequence[Trial]) -> Diagnosis:
    """`steps` lead from the case as found to the smallest.

    Many faults agree on a tiny case, so larger ones break the tie. Only they show a pattern, too.
    """
    causes = find_causes(steps[-1]) or causes_in_storage(runner, steps[-1])
    for trial in reversed(steps[:-1]):
        if len(causes) > 1:
            causes = still_explain(trial, causes) or causes
    return Diagnosis(
        describe_pattern(steps[0]), probe_keys(runner, steps[-1]), causes[:_MOST_CAUSES]
    )
