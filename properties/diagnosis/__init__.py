"""Explain a failure: where it is wrong, which keys it saw, what it needs and what causes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparsecheck.properties.diagnosis.evidence import evidence_of
from sparsecheck.properties.diagnosis.inference import DEAD_MEMORY, infer, reads_dead_memory
from sparsecheck.properties.diagnosis.lab import Lab
from sparsecheck.properties.diagnosis.patterns import describe_pattern
from sparsecheck.properties.diagnosis.probe import probe_keys
from sparsecheck.properties.diagnosis.rivals import UNWRITTEN, find_causes, still_explain
from sparsecheck.properties.diagnosis.triggers import NAN, STRIDED, needed_shapes, tame
from sparsecheck.properties.shrinking import shrink
from sparsecheck.properties.trial import Trial
from sparsecheck.spec.kernel import Runner
from sparsecheck.spec.verdict import Status

__all__ = ["Diagnosis", "diagnose", "find_causes", "investigate"]

_MOST_CAUSES = 3


@dataclass(frozen=True)
class Diagnosis:
    pattern: str = ""
    keys: str = ""
    causes: tuple[str, ...] = ()  # each reproduces the output; several mean that they tie
    needs: tuple[str, ...] = ()  # without any one of these, the case passes
    inferred: str = ""  # from experiments, where no cause reproduces every failing case

    @property
    def explanations(self) -> tuple[str, ...]:
        return (*self.causes, self.inferred) if self.inferred else self.causes


def investigate(runner: Runner, found: Trial, seconds: float) -> tuple[Trial, Diagnosis]:
    """Shrink a failure without drifting to another fault, and explain it."""
    steps, causes = [found], find_causes(found)

    def keeps_its_cause(trial: Trial) -> bool:
        if causes and not still_explain(evidence_of(trial), causes):
            return False
        steps.append(trial)
        return True

    return shrink(runner, found, seconds, keeps_its_cause), diagnose(runner, steps)


def diagnose(runner: Runner, steps: Sequence[Trial]) -> Diagnosis:
    """`steps` lead from the case as found, which shows a pattern best, to the smallest."""
    smallest, recipe, status = steps[-1], steps[-1].recipe, steps[-1].verdict.status
    lab = Lab(runner, smallest)
    causes, is_settled = _narrowed(find_causes(smallest), steps[-2::-1])
    diagnosis = Diagnosis(
        describe_pattern(steps[0]), probe_keys(lab, smallest), causes[:_MOST_CAUSES]
    )
    if recipe.tensors is not None or recipe.copies > 1:
        return diagnosis  # there is no recipe to vary, or each launch is huge
    if status is Status.FLAKY:
        return replace(diagnosis, inferred=DEAD_MEMORY if reads_dead_memory(lab, recipe) else "")
    if status not in (Status.WRONG, Status.CRASH):
        return diagnosis

    tamed, needs = tame(lab, smallest)
    if NAN in needs or STRIDED in needs:
        # Many faults give the same NaN, but all others would fail in plainer storage too.
        causes = tuple(c for c in causes if c == UNWRITTEN or DEAD_MEMORY in c)
        is_settled &= bool(causes)
    if tamed is not smallest:
        causes, holds_when_tamed = _narrowed(causes, [tamed])
        is_settled &= holds_when_tamed
    diagnosis = replace(diagnosis, causes=causes[:_MOST_CAUSES])
    if is_settled:
        return diagnosis
    needs += needed_shapes(lab, tamed)
    inferred = infer(lab, tamed, needs, causes)
    inferred = "" if inferred in diagnosis.causes else inferred
    return replace(diagnosis, needs=tuple(needs), inferred=inferred)


def _narrowed(causes: tuple[str, ...], others: Sequence[Trial]) -> tuple[tuple[str, ...], bool]:
    """Many faults agree on a tiny case. Break the tie, and say if a cause fits all other cases."""
    is_settled = bool(causes)
    for trial in others:
        if causes and (evidence := evidence_of(trial)):
            remaining = still_explain(evidence, causes)
            causes, is_settled = remaining or causes, is_settled and bool(remaining)
    return causes, is_settled
