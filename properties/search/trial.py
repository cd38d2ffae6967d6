"""One recipe, built, launched and judged."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sparsecheck.files.case_file import SavedCase
from sparsecheck.properties.generate.races import CONFIRMING_LAUNCHES
from sparsecheck.properties.judge.pass_rule import disagreement
from sparsecheck.properties.judge.style_choice import judge_by_its_own_style
from sparsecheck.properties.operators import RELATIONS
from sparsecheck.properties.relations import Variation
from sparsecheck.properties.search.posing import NO_GRADIENTS, Posed, habits_of, specialisation_of
from sparsecheck.recipes.kernel import Capabilities, Launch, Runner
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.case import Case
from sparsecheck.spec.styles import PLAIN, Rounding
from sparsecheck.spec.tensors import TENSORS
from sparsecheck.spec.verdict import Result, Status, Verdict

_SIZES = re.compile(r"0x[0-9a-f]+|-?\d[\d,. ]*|b?f(?:p|loat)(?=\d)|BFloat16|Half")
_PLACE = re.compile(r"at \S+:\d+")


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    verdict: Verdict
    compile_seconds: float = 0.0
    result: Result | None = field(default=None, repr=False)  # of a failure that was judged whole
    relation: str | None = None  # the property that was checked besides the oracle
    seconds: float = 0.0  # that a lane spent on it, compiling included

    def is_finding(self, capabilities: Capabilities) -> bool:
        if self.verdict.status is Status.REFUSED:
            return capabilities.declared
        return self.verdict.status not in (Status.PASS, Status.NOT_RUN)

    @property
    def symptom(self) -> str:
        """A short name that failures with one cause tend to share."""
        status, cause = self.verdict.status, self.verdict.detail.partition(":")[0]
        if status in (Status.CRASH, Status.REFUSED):
            return f"{status} ({cause})"
        if status is not Status.WRONG:
            return str(status)
        for name, comparison in self.verdict.comparisons.items():
            if comparison.is_wrong:
                is_finite = math.isfinite(comparison.got)
                return f"{'wrong' if is_finite else 'non-finite'} {name}"
        return cause

    @property
    def error(self) -> str:
        """What a crash or a refusal said and where, less the sizes that it named."""
        if self.verdict.status not in (Status.CRASH, Status.REFUSED):
            return ""
        first, *_, last = 2 * (self.verdict.detail.splitlines() or [""])
        return " ".join((_SIZES.sub("", first), *_PLACE.findall(f"{first} {last}")[-1:]))


def run_trial(
    runner: Runner, recipe: Recipe, launches: int = 1, relation: str | None = None
) -> Trial:
    """A `relation` is checked only if the whole case passes and its variants lie in the domain."""
    posed = Posed(recipe)
    trial, launch = _launched(posed, runner, launches if relation is None else 1)
    if relation is None or posed.case.sample or trial.verdict.status is not Status.PASS:
        return trial
    variation = variation_in_domain(runner.capabilities, relation, recipe, posed.case)
    if variation is None:
        return trial

    assert isinstance(launch.outcome, Result)
    others, original = [], launch.outcome
    for sizes, variant in variation.variants:
        other = runner.launch(variant, specialisation_of(runner, sizes))
        trial = replace(trial, compile_seconds=trial.compile_seconds + other.compile_seconds)
        if isinstance(other.outcome, Status):
            verdict = Verdict(other.outcome, other.backend, other.detail)
            return replace(trial, verdict=verdict, relation=relation)
        if (original.tensors.keys() & variant.results) - other.outcome.tensors.keys():
            return trial  # the search meets that path by itself
        others.append((variant, other, other.outcome.tensors))
    combined = variation.combine(original.tensors, [tensors for _, _, tensors in others])
    truth = posed.truth(Rounding.parse(trial.recipe.rounding), original.tensors)
    if not (difference := disagreement(posed.case, truth, original, combined)):
        return replace(trial, relation=relation if combined else None)
    # A variant may take a path of another style, and a reference without one rounds nothing.
    verdicts = [judge_by_its_own_style(variant, other, threads=1) for variant, other, _ in others]
    styles = {verdict.rounding for verdict in verdicts} if verdicts else {str(PLAIN)}
    if all(v.status is Status.PASS for v in verdicts) and styles - {"", trial.recipe.rounding}:
        return trial
    verdict = replace(trial.verdict, status=Status.WRONG, detail=f"breaks {relation}: {difference}")
    return replace(trial, verdict=verdict, relation=relation)


def confirmed(runner: Runner, trial: Trial) -> Trial:
    """Launch a wrong result again: it may be a race."""
    seen = habits_of(runner).symptoms
    is_costly = runner.device == "cpu" and trial.symptom in seen
    if trial.verdict.status is not Status.WRONG or trial.result is None or is_costly:
        return trial
    seen.add(trial.symptom)
    again = run_trial(runner, trial.recipe, CONFIRMING_LAUNCHES[runner.device])
    if again.verdict.status is Status.PASS:
        launches = again.verdict.launches + 1
        detail = f"1 of {launches} launches differs from the rest\n{trial.verdict.detail}"
        flaky = replace(trial.verdict, status=Status.FLAKY, detail=detail)
        return replace(trial, verdict=replace(flaky, launches=launches, deviating=1))
    if again.verdict.status is Status.FLAKY:
        return replace(again, compile_seconds=trial.compile_seconds)
    return trial


def run_saved(runner: Runner, saved: SavedCase, launches: int | None = None) -> Trial:
    """Under the kernel's present conventions."""
    if saved.finding == NO_GRADIENTS:  # it gave them on another case
        habits_of(runner).gradients.update(TENSORS[2:])
    recipe = replace(saved.recipe, conventions=runner.capabilities.conventions)
    return run_trial(runner, recipe, launches or saved.launches, saved.relation)


def variation_in_domain(
    capabilities: Capabilities, relation: str, recipe: Recipe, case: Case
) -> Variation | None:
    variation = RELATIONS[relation](recipe, case)
    if variation is None or any(capabilities.violations(sizes) for sizes, _ in variation.variants):
        return None
    return variation


def cross_check(runners: Sequence[Runner], recipe: Recipe, launches: int = 1) -> list[Trial]:
    """One case on several kernels, which share one evaluation of the oracle."""
    posed = Posed(recipe)
    return [_launched(posed, runner, launches)[0] for runner in runners]


def _launched(posed: Posed, runner: Runner, launches: int) -> tuple[Trial, Launch]:
    launch, rounding, verdict = posed.judged_on(runner, launches)
    is_kept = verdict.status is not Status.PASS and verdict.comparisons and not verdict.is_large
    result = launch.outcome if is_kept and isinstance(launch.outcome, Result) else None
    recipe = replace(posed.recipe, rounding=str(rounding))
    return Trial(recipe, verdict, launch.compile_seconds, result), launch
