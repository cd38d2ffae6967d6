"""Experiments on a failing kernel: inside its domain, and within a bound on time and compiles."""

import time

from sparsecheck.properties.search.posing import specialisation_of
from sparsecheck.properties.search.trial import Trial, run_trial
from sparsecheck.recipes.domain import compile_key
from sparsecheck.recipes.kernel import Runner
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.verdict import Result, Status

SECONDS = 60.0
COMPILES = 3
_UNDECIDED = Status.REFUSED, Status.NOT_RUN, Status.HANG


class Experiments:
    """An experiment that cannot be made, or that decides nothing, gives None."""

    def __init__(self, runner: Runner, failure: Trial) -> None:
        self._runner, self._domain = runner, runner.capabilities.forward
        self.passed: list[Trial] = []
        self._deadline = time.monotonic() + SECONDS
        self._compiled = {compile_key(self._domain, failure.recipe)}

    def trial(self, recipe: Recipe, relation: str | None = None) -> Trial | None:
        if self._runner.capabilities.violations(recipe) or time.monotonic() > self._deadline:
            return None
        if not self._is_compiled(recipe) and len(self._compiled) > COMPILES:
            return None
        self._compiled.add(compile_key(self._domain, recipe))
        trial = run_trial(self._runner, recipe, relation=relation)
        if trial.verdict.status is Status.PASS:
            self.passed.append(trial)
        return None if trial.verdict.status in _UNDECIDED else trial

    def fails(self, recipe: Recipe) -> bool | None:
        trial = self.trial(recipe)
        return None if trial is None else trial.verdict.status is not Status.PASS

    def launch(self, recipe: Recipe, case: Case) -> dict[str, Floats] | None:
        """`case` is the recipe's, with other values."""
        if time.monotonic() > self._deadline:
            return None
        outcome = self._runner.launch(case, specialisation_of(self._runner, recipe)).outcome
        return outcome.tensors if isinstance(outcome, Result) else None

    def _is_compiled(self, recipe: Recipe) -> bool:
        return compile_key(self._domain, recipe) in self._compiled

    def is_free(self, recipe: Recipe) -> bool:
        """In the domain, and needing no compile."""
        return self._is_compiled(recipe) and not self._runner.capabilities.violations(recipe)
