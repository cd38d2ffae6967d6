"""Explain a failure: where it is wrong, which keys it saw, what it needs and what causes it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from sparsecheck.properties.diagnosis.evidence import Evidence, evidence_of
from sparsecheck.properties.diagnosis.experiments import Experiments
from sparsecheck.properties.diagnosis.inference import DEAD_MEMORY, infer, reads_dead_memory
from sparsecheck.properties.diagnosis.matches import (
    UNWRITTEN,
    Causes,
    clear_causes,
    find_causes,
    still_explain,
    would_fail,
)
from sparsecheck.properties.diagnosis.needs import needed_shapes
from sparsecheck.properties.diagnosis.patterns import describe_pattern
from sparsecheck.properties.diagnosis.pictures import Picture
from sparsecheck.properties.diagnosis.probe import probe_keys
from sparsecheck.properties.diagnosis.study import Study, study_failure
from sparsecheck.properties.faults import Cause
from sparsecheck.properties.search.shrinking import shrink
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.kernel import Runner
from sparsecheck.spec.verdict import Status

__all__ = ["Diagnosis", "diagnose", "find_causes", "investigate"]

_MOST_CAUSES = 3
NOT_DIAGNOSED = "no pattern or cause is sought in a case too large to judge whole"


@dataclass(frozen=True)
class Diagnosis:
    pattern: str = ""
    keys: str = ""
    causes: Causes = ()  # each reproduces the output; several mean that they tie
    needs: tuple[str, ...] = ()  # without any one of these, the case passes
    inferred: Cause | None = None  # by experiment, where no match fits every failing case
    refuted: Causes = ()  # they reproduce the smallest case by chance, and are not shown
    mask: Picture | None = None

    @property
    def explanations(self) -> Causes:
        return (*self.causes, self.inferred) if self.inferred else self.causes


def investigate(runner: Runner, found: Trial, seconds: float) -> tuple[Trial, Diagnosis]:
    """Shrink a failure without drifting to another fault, and explain it."""
    steps, causes = [found], clear_causes(evidence_of(found))

    def keeps_its_cause(trial: Trial) -> bool:
        if causes and not still_explain(evidence_of(trial), causes):
            return False
        steps.append(trial)
        return True

    return shrink(runner, found, seconds, keeps_its_cause), diagnose(runner, steps)


def diagnose(runner: Runner, steps: Sequence[Trial]) -> Diagnosis:
    """`steps` lead from the case as found, which shows a pattern best, to the smallest."""
    smallest, recipe, status = steps[-1], steps[-1].recipe, steps[-1].verdict.status
    if smallest.verdict.is_large:
        return Diagnosis(pattern=NOT_DIAGNOSED)
    experiments = Experiments(runner, smallest)
    matches, fits_all = _narrowed(find_causes(smallest), map(evidence_of, steps[-2::-1]))
    keys, mask = probe_keys(experiments, smallest)
    seen = Diagnosis(_pattern(steps), keys, matches[:_MOST_CAUSES], mask=mask)
    if recipe.tensors is not None or recipe.copies > 1:
        return seen  # there is no recipe to vary, or each launch is huge
    if status is Status.FLAKY:
        return replace(
            seen, inferred=DEAD_MEMORY if reads_dead_memory(experiments, recipe) else None
        )
    if status not in (Status.WRONG, Status.CRASH):
        return seen

    study = study_failure(experiments, smallest)
    fitting, fits_tamed = _fitting(matches, smallest, study)
    # A fault that only some shapes reach is real all the same, if ordinary values show it.
    is_shown = study.large and fits_tamed and not study.needs_extremes

    def surviving() -> Causes:
        """A cause must also predict the experiments that have passed so far."""
        predicted = tuple(cause for cause in fitting if not would_fail(cause, experiments.passed))
        return predicted or (fitting if is_shown else ())

    causes = surviving()
    if not (causes and fits_all and fits_tamed):
        study.needs.extend(needed_shapes(experiments, study.tamed))
        causes = surviving()
        inferred = infer(experiments, study, doubted=matches)
        inferred = None if inferred in causes else inferred
        seen = replace(seen, needs=tuple(study.needs), inferred=inferred)
    refuted = tuple(cause for cause in matches if cause not in causes)
    return replace(seen, causes=causes[:_MOST_CAUSES], refuted=refuted)


def _pattern(steps: Sequence[Trial]) -> str:
    shown = describe_pattern(steps[-1])
    if steps[-1].verdict.status is Status.FLAKY:
        # A race strikes elsewhere each time, so only the launch that is shown can be described.
        return shown and f"in that launch, {shown}"
    found = describe_pattern(steps[0])
    return f"{found} (before shrinking)" if found not in (shown, "") else found


def _narrowed(causes: Causes, others: Iterable[Evidence | None]) -> tuple[Causes, bool]:
    """Many faults agree on a tiny case. Break the tie, and say if a cause fits all other cases."""
    fits_all = True
    for evidence in filter(None, others if causes else ()):
        remaining = still_explain(evidence, causes)
        causes, fits_all = remaining or causes, fits_all and bool(remaining)
    return causes, fits_all


def _fitting(matches: Causes, smallest: Trial, study: Study) -> tuple[Causes, bool]:
    """The matches that the study's failures leave, and whether the tamed one bears them out."""
    remaining = still_explain(study.small, matches) if study.small else matches
    # With another symptom the tamed case may show a second fault, unless NaN had only hidden this.
    is_same_fault = (
        study.tamed.symptom == smallest.symptom or smallest.recipe.encoding.dead_memory == "nan"
    )
    if matches and not remaining and not is_same_fault:
        return matches, matches == (UNWRITTEN,)
    if study.large and remaining != (UNWRITTEN,):
        remaining = still_explain(study.large, remaining)
    return remaining, True
