"""Spend a time budget on generated cases, spread over signatures."""

import itertools
import time
from collections.abc import Hashable, Iterator
from dataclasses import replace

from sparsecheck.properties.signatures import Signature, plan_signatures
from sparsecheck.properties.sizes import EFFORT
from sparsecheck.properties.strategies import draw_recipes
from sparsecheck.properties.trial import Trial, run_trial
from sparsecheck.spec.kernel import Claims, Runner
from sparsecheck.spec.recipe import Recipe
from sparsecheck.spec.verdict import Status

COMPILE_RATIO = 4  # seconds of compiling that a second of searching pays for
_FIRST_VISIT = 8  # cases for each signature in the first pass over a plan
_VISITS = 12  # a slow kernel gets about this many signatures
_BATCH = 24
_UNSUPPORTED = Status.REFUSED, Status.NOT_RUN


class Search:
    """Iterate for trials. Compiling, and whatever the caller does between trials, is not timed."""

    def __init__(self, runner: Runner, budget: float, seed: int) -> None:
        self.spent = 0.0
        self._runner, self._budget, self._seed = runner, budget, seed
        self._effort = EFFORT[runner.device]
        self._seen: set[Recipe] = set()
        self._unsupported: set[Hashable] = set()
        self._forward_only: set[Hashable] = set()
        self._compiling = 0.0
        self._judged = 0

    def __iter__(self) -> Iterator[Trial]:
        resumed = time.monotonic()
        for trial in self._trials():
            self.spent += time.monotonic() - resumed - trial.compile_seconds
            self._compiling += trial.compile_seconds
            self._judged += trial.verdict.status not in _UNSUPPORTED
            yield trial
            if self._judged and self.spent >= self._budget:
                return
            resumed = time.monotonic()

    def _trials(self) -> Iterator[Trial]:
        for lap in itertools.count():
            before = len(self._seen)
            seed = self._seed * 1000 + lap
            plan = plan_signatures(self._runner.claims.forward, self._effort, seed)
            for position, signature in enumerate(plan):
                if _key(signature) not in self._unsupported:
                    yield from self._visit(signature, _FIRST_VISIT << lap, seed * 1000 + position)
            if not self._judged or len(self._seen) == before:
                return

    def _visit(self, signature: Signature, cases: int, seed: int) -> Iterator[Trial]:
        started, compiled_before = self.spent, self._compiling
        claims, accepted = self._runner.claims, False
        if _key(signature) in self._forward_only:
            claims = replace(claims, backward=None)
        for done, (recipe, plainest) in enumerate(self._fresh(claims, signature, seed), start=1):
            if _key(signature) in self._forward_only:
                recipe = replace(recipe, grad_values=None)
            trial = run_trial(self._runner, recipe)
            yield trial
            if trial.verdict.status in _UNSUPPORTED and not accepted:
                yield from self._probe(signature, plainest)
                if _key(signature) in self._unsupported:
                    return
            accepted = True
            searched = self.spent - started
            has_paid = searched * COMPILE_RATIO >= self._compiling - compiled_before
            if has_paid and (done >= cases or searched >= self._budget / _VISITS):
                return

    def _probe(self, signature: Signature, plainest: Recipe) -> Iterator[Trial]:
        """After a refusal: is it the signature, only its backward, or only that case?"""
        for recipe in dict.fromkeys((plainest, replace(plainest, grad_values=None))):
            trial = run_trial(self._runner, recipe)
            if recipe not in self._seen:
                self._seen.add(recipe)
                yield trial
            if trial.verdict.status not in _UNSUPPORTED:
                if recipe != plainest:
                    self._forward_only.add(_key(signature))
                return
        self._unsupported.add(_key(signature))

    def _fresh(
        self, claims: Claims, signature: Signature, seed: int
    ) -> Iterator[tuple[Recipe, Recipe]]:
        """Recipes not tried before, each with the signature's plainest."""
        for batch in itertools.count():
            size = _BATCH << min(batch, 3)
            plainest, *others = draw_recipes(
                claims, signature, self._effort, size, seed * 1000 + batch
            )
            fresh = [recipe for recipe in (*others, plainest) if recipe not in self._seen]
            if not fresh:
                return
            for recipe in fresh:
                self._seen.add(recipe)
                yield recipe, plainest


def _key(signature: Signature) -> Hashable:
    return tuple(signature.items())
