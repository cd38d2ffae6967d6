"""Explain a failure: where it is wrong, which keys it saw, what it needs and what causes it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from sparsecheck.properties.diagnosis.evidence import evidence_of
from sparsecheck.properties.diagnosis.experiments import Experiments
from sparsecheck.properties.diagnosis.inference import infer, infer_for_a_race
from sparsecheck.properties.diagnosis.matches import (
    Causes,
    clear_causes,
    find_causes,
    still_explain,
)
from sparsecheck.properties.diagnosis.measuring import measurements
from sparsecheck.properties.diagnosis.needs import needed_shapes
from sparsecheck.properties.diagnosis.patterns import describe_pattern
from sparsecheck.properties.diagnosis.pictures import Picture
from sparsecheck.properties.diagnosis.probe import probe_keys
from sparsecheck.properties.diagnosis.proof import Proof
from sparsecheck.properties.diagnosis.study import study_failure, tame
from sparsecheck.properties.faults import Cause
from sparsecheck.properties.search.shrinking import shrink
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.kernel import Runner
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.verdict import Status

__all__ = ["Diagnosis", "diagnose", "find_causes", "investigate"]

NOT_DIAGNOSED = "no pattern or cause is sought in a case too large to judge whole"


@dataclass(frozen=True)
class Diagnosis:
    pattern: str = ""
    keys: str = ""
    causes: Causes = ()  # each has predicted fresh cases; several mean that they tie
    needs: tuple[str, ...] = ()  # without any one of these, the case passes
    inferred: Cause | None = None  # by a controlled experiment, where no model matches
    refuted: Causes = ()  # they reproduce the smallest case but are not proven, and not shown
    mask: Picture | None = None
    measured: tuple[str, ...] = ()  # what experiments showed, where no model matches
    edits: Causes = ()  # each makes the kernel pass, where no model matches
    neighbours: tuple[Recipe, ...] = ()  # that passed in shrinking, the nearest last

    @property
    def matches(self) -> Causes:
        return self.causes or self.edits

    @property
    def explanations(self) -> Causes:
        return (*self.matches, self.inferred) if self.inferred else self.matches


def investigate(
    runner: Runner, found: Trial, seconds: float, earlier: Iterable[Diagnosis] = ()
) -> tuple[Trial, Diagnosis]:
    """Shrink a failure without drifting to another fault, such as an `earlier` one. Explain it."""
    steps, passed, first = [found], list[Trial](), evidence_of(found)
    causes, named = clear_causes(first), (cause for each in earlier for cause in each.causes)
    others = tuple(cause for cause in named if not still_explain(first, (cause,)))

    def keeps_its_cause(trial: Trial) -> bool:
        evidence = evidence_of(trial) if causes or others else None
        if (causes and not still_explain(evidence, causes)) or still_explain(evidence, others):
            return False
        steps.append(trial)
        return True

    smallest = shrink(runner, found, seconds, keeps_its_cause, passed.append)
    neighbours = tuple(trial.recipe for trial in passed)
    return smallest, replace(diagnose(runner, steps, passed), neighbours=neighbours)


def diagnose(runner: Runner, steps: Sequence[Trial], passed: Sequence[Trial] = ()) -> Diagnosis:
    """`steps` lead from the case as found, which shows a pattern best, to the smallest."""
    smallest, recipe, status = steps[-1], steps[-1].recipe, steps[-1].verdict.status
    if smallest.verdict.is_large:
        return Diagnosis(pattern=NOT_DIAGNOSED)
    experiments, is_drawn = Experiments(runner, *steps, *passed), recipe.tensors is None
    if recipe.copies > 1 or status not in (Status.WRONG, Status.CRASH, Status.FLAKY):
        return Diagnosis("" if status is Status.FLAKY else _pattern(steps))  # launches are huge
    if status is Status.FLAKY or _strikes_elsewhere(experiments, smallest):
        # A race has no place. One launch would show one all the same.
        return Diagnosis(inferred=infer_for_a_race(experiments, recipe) if is_drawn else None)

    keys, mask = probe_keys(experiments, smallest)
    tamed, needs = tame(experiments, smallest) if is_drawn else (smallest, [])
    causes: Causes = ()
    if evidence := evidence_of(smallest):
        causes = Proof(experiments, evidence, tamed, [step.recipe for step in steps]).causes()
    proven = {cause.id for cause in causes}
    refuted = tuple(cause for cause in find_causes(smallest) if cause.id not in proven)
    seen = Diagnosis(_pattern(steps), keys, causes, refuted=refuted, mask=mask)
    if causes or not is_drawn:
        return seen

    experiments.begin_stage()
    study = study_failure(experiments, tamed, needs + needed_shapes(experiments, tamed))
    inferred, measured = infer(experiments, study), measurements(experiments, study)
    return replace(seen, needs=tuple(study.needs), inferred=inferred, measured=measured)


def _strikes_elsewhere(experiments: Experiments, failure: Trial) -> bool:
    """Whether a second launch leaves most of the wrong elements right."""
    first = evidence_of(failure)
    if first is None or not first.is_clear() or not (again := experiments.trial(failure.recipe)):
        return False
    name, second = first.failing[0], evidence_of(again)
    if second is None or name not in second.wrong:
        return again.verdict.status is not Status.CRASH
    return bool(2 * (first.wrong[name] & second.wrong[name]).sum() < first.wrong[name].sum())


def _pattern(steps: Sequence[Trial]) -> str:
    shown, found = describe_pattern(steps[-1]), describe_pattern(steps[0])
    return f"{found} (before shrinking)" if found not in (shown, "") else found
