"""One recipe, built, launched and judged."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool

from sparsecheck.oracle import evaluate
from sparsecheck.oracle.sampling import sampled_if_large
from sparsecheck.properties.operators import RELATIONS
from sparsecheck.properties.pass_rule import between_launches, disagreement, judge
from sparsecheck.properties.relations import Variation
from sparsecheck.spec.build import build_case
from sparsecheck.spec.case import Case
from sparsecheck.spec.domain import compile_key
from sparsecheck.spec.kernel import ONCE, Claims, Launch, Repeats, Runner
from sparsecheck.spec.recipe import Recipe
from sparsecheck.spec.verdict import Result, Status, Verdict


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    verdict: Verdict
    compile_seconds: float = 0.0
    result: Result | None = field(default=None, repr=False)  # of a failure that was judged whole
    relation: str | None = None  # the property that was checked besides the oracle

    def is_finding(self, claims: Claims) -> bool:
        if self.verdict.status is Status.REFUSED:
            return claims.declared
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


def run_trial(
    runner: Runner, recipe: Recipe, launches: int = 1, relation: str | None = None
) -> Trial:
    """A `relation` is checked only if the whole case passes and its variants lie in the domain."""
    case = sampled_if_large(build_case(recipe))
    if relation is None or case.sample:
        return _launched_on([runner], recipe, case, launches)[0]
    launch, truth = runner.launch(case, signature_of(runner, recipe)), evaluate(case)
    verdict = judge(case, launch, truth)
    variation = variation_in_domain(runner.claims, relation, recipe, case)
    if verdict.status is not Status.PASS or variation is None:
        return _trial(recipe, verdict, launch)

    assert isinstance(launch.outcome, Result)
    results, compile_seconds = [], launch.compile_seconds
    for sizes, variant in variation.variants:
        other = runner.launch(variant, signature_of(runner, sizes))
        compile_seconds += other.compile_seconds
        if isinstance(other.outcome, Status):
            verdict = Verdict(other.outcome, other.backend, other.detail)
            return Trial(recipe, verdict, compile_seconds, relation=relation)
        results.append(other.outcome.tensors)
    combined = variation.combine(launch.outcome.tensors, results)
    if difference := disagreement(case, truth, launch.outcome, combined):
        verdict = replace(verdict, status=Status.WRONG, detail=f"breaks {relation}: {difference}")
    return Trial(recipe, verdict, compile_seconds, relation=relation if combined else None)


def variation_in_domain(
    claims: Claims, relation: str, recipe: Recipe, case: Case
) -> Variation | None:
    variation = RELATIONS[relation](recipe, case)
    if variation is None or any(claims.violations(sizes) for sizes, _ in variation.variants):
        return None
    return variation


def cross_check(runners: Sequence[Runner], recipe: Recipe, launches: int = 1) -> list[Trial]:
    """One case on several kernels, which share one evaluation of the oracle."""
    return _launched_on(runners, recipe, sampled_if_large(build_case(recipe)), launches)


def _launched_on(
    runners: Sequence[Runner], recipe: Recipe, case: Case, launches: int
) -> list[Trial]:
    is_repeated = launches > 1 or case.copies > 1
    if case.sample and len(runners) == 1 and not is_repeated:
        return [_overlapped(runners[0], recipe, case)]
    truth = evaluate(case) if len(runners) > 1 or is_repeated else None
    repeats = Repeats(launches, between_launches(case, truth)) if truth and is_repeated else ONCE
    trials = []
    for runner in runners:
        launch = runner.launch(case, signature_of(runner, recipe), repeats)
        verdict = judge(case, launch, truth, launches)
        trials.append(_trial(recipe, verdict, launch))
    return trials


def _overlapped(runner: Runner, recipe: Recipe, case: Case) -> Trial:
    """Sending a huge case takes long enough for much of its truth to be worked out meanwhile."""
    with ThreadPool(1) as pool:  # its thread does not hold up Ctrl-C
        pending = pool.apply_async(evaluate, (case,))
        launch = runner.launch(case, signature_of(runner, recipe))
        return _trial(recipe, judge(case, launch, pending.get()), launch)


def _trial(recipe: Recipe, verdict: Verdict, launch: Launch) -> Trial:
    is_kept = verdict.status is not Status.PASS and not verdict.sampled
    result = launch.outcome if is_kept and isinstance(launch.outcome, Result) else None
    return Trial(recipe, verdict, launch.compile_seconds, result)


def signature_of(runner: Runner, recipe: Recipe) -> Hashable:
    return compile_key(runner.claims.forward, recipe), recipe.grad_values is not None
