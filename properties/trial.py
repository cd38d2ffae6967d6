"""One recipe, built, launched and judged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sparsecheck.oracle import evaluate
from sparsecheck.properties.pass_rule import judge
from sparsecheck.spec.build import build_case
from sparsecheck.spec.domain import compile_key
from sparsecheck.spec.kernel import Claims, Runner
from sparsecheck.spec.recipe import Recipe
from sparsecheck.spec.verdict import Status, Verdict


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    verdict: Verdict
    compile_seconds: float = 0.0

    def is_finding(self, claims: Claims) -> bool:
        if self.verdict.status is Status.REFUSED:
            return claims.declared
        return self.verdict.status not in (Status.PASS, Status.NOT_RUN)

    @property
    def symptom(self) -> str:
        """A short name that failures with one cause tend to share."""
        for name, comparison in self.verdict.comparisons.items():
            if comparison.failed:
                return f"{'wrong' if math.isfinite(comparison.got) else 'non-finite'} {name}"
        if self.verdict.status is Status.WRONG:
            return "wrong shape"
        cause = self.verdict.detail.partition(":")[0]
        is_exception = self.verdict.status in (Status.CRASH, Status.REFUSED)
        return f"{self.verdict.status} ({cause})" if is_exception else str(self.verdict.status)


def run_trial(runner: Runner, recipe: Recipe) -> Trial:
    return cross_check([runner], recipe)[0]


def cross_check(runners: Sequence[Runner], recipe: Recipe) -> list[Trial]:
    """One case on several kernels, which share one evaluation of the oracle."""
    case = build_case(recipe)
    truth = evaluate(case) if len(runners) > 1 else None
    trials = []
    for runner in runners:
        signature = compile_key(runner.claims.forward, recipe), recipe.grad_values is not None
        launch = runner.launch(case, signature)
        trials.append(Trial(recipe, judge(case, launch, truth), launch.compile_seconds))
    return trials
