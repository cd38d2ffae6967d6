"""Spend a time budget on generated cases, spread over specialisations."""

import itertools
import time
from collections.abc import Hashable, Iterator
from dataclasses import replace

from sparsecheck.impls.emulation.provenance import INTERPRETER
from sparsecheck.properties.generate.races import STRESS_LAUNCHES, stress_recipe
from sparsecheck.properties.generate.sizes import EFFORT, INTERPRETED_EFFORT
from sparsecheck.properties.generate.specialisations import Specialisation, plan_specialisations
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.properties.operators import RELATIONS_OF
from sparsecheck.properties.search.trial import Trial, confirmed, run_trial
from sparsecheck.recipes.kernel import Capabilities, Runner
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.profiles import WHOLE, Shard

COMPILE_RATIO = 2  # seconds of compiling that a second of searching pays for
_FIRST_VISIT = 8  # cases for each specialisation in the first pass over a plan
_VISITS = 12  # a slow kernel gets about this many specialisations
_BATCH = 24
_RELATION_EVERY = 4
_STRESS_AFTER = 2  # cases of a visit; small ones find most faults sooner
_STRESSED_FIRST = 2
_STRESS_EVERY = 20.0  # seconds


class Search:
    """Iterate for trials. Compiling, and whatever the caller does between trials, is not timed."""

    def __init__(
        self,
        runner: Runner,
        budget: float,
        seed: int,
        shard: Shard = WHOLE,
        capabilities: Capabilities | None = None,
    ) -> None:
        """`claims` may be narrower than the kernel's own."""
        self.spent, self._capabilities = 0.0, capabilities or runner.capabilities
        self._runner, self._budget, self._seed, self._shard = runner, budget, seed, shard
        self._effort = EFFORT[runner.device]
        self._seen: set[Recipe] = set()
        self._unsupported: set[Hashable] = set()
        self._forward_only: set[Hashable] = set()
        self._compiling = 0.0
        self._judged = self._stressed = 0
        self._relations = itertools.cycle(RELATIONS_OF[runner.capabilities.forward.op])

    def __iter__(self) -> Iterator[Trial]:
        resumed = time.monotonic()
        for trial in self._trials():
            self.spent += time.monotonic() - resumed - trial.compile_seconds
            self._compiling += trial.compile_seconds
            self._judged += trial.verdict.status.is_judged
            if trial.verdict.backend.emulator == INTERPRETER:
                self._effort = INTERPRETED_EFFORT
            yield trial
            if self._judged and self.spent >= self._budget:
                return
            resumed = time.monotonic()

    def _trials(self) -> Iterator[Trial]:
        for lap in itertools.count():
            before = len(self._seen)
            seed = self._seed * 1000 + lap
            plan = plan_specialisations(self._capabilities.forward, self._effort, seed)
            for position in self._shard.positions(max(len(plan), self._shard.shards)):
                specialisation = plan[position % len(plan)]
                if _key(specialisation) not in self._unsupported:
                    yield from self._visit(
                        specialisation, _FIRST_VISIT << lap, seed * 1000 + position
                    )
            if not self._judged or len(self._seen) == before:
                return

    def _visit(self, specialisation: Specialisation, cases: int, seed: int) -> Iterator[Trial]:
        started, compiled_before = self.spent, self._compiling
        capabilities, accepted = self._capabilities, False
        if _key(specialisation) in self._forward_only:
            capabilities = replace(capabilities, backward=None)
        for done, (recipe, plainest) in enumerate(
            self._fresh(capabilities, specialisation, seed), start=1
        ):
            if _key(specialisation) in self._forward_only:
                recipe = replace(recipe, grad_values=None)
            trial = confirmed(
                self._runner, run_trial(self._runner, recipe, 1, self._next_relation())
            )
            yield trial
            if not (trial.verdict.status.is_judged or accepted):
                yield from self._probe(specialisation, plainest)
                if _key(specialisation) in self._unsupported:
                    return
            accepted = True
            searched = self.spent - started
            has_paid = self._pays_for(searched, self._compiling - compiled_before)
            if has_paid and (done >= cases or searched >= self._budget / _VISITS):
                return
            if done == _STRESS_AFTER:
                yield from self._stress(specialisation, plainest)

    def _pays_for(self, searched: float, compiling: float) -> bool:
        return compiling <= COMPILE_RATIO * searched

    def _is_stress_due(self) -> bool:
        """For the first few specialisations, and then for a share of the time."""
        return self._stressed < _STRESSED_FIRST or self._stressed * _STRESS_EVERY < self.spent

    def _next_relation(self) -> str | None:
        """Every few cases also check a property, each in turn."""
        is_due = len(self._seen) % _RELATION_EVERY == 0
        # A property's variants may need compiles of their own, which must be paid for too.
        is_affordable = self._pays_for(self.spent, self._compiling)
        return next(self._relations) if is_due and is_affordable else None

    def _stress(self, specialisation: Specialisation, plainest: Recipe) -> Iterator[Trial]:
        if self._runner.device != "cuda" or not self._is_stress_due():
            return
        if _key(specialisation) in self._forward_only:
            plainest = replace(plainest, grad_values=None)
        recipe = stress_recipe(self._capabilities, specialisation, plainest)
        if recipe not in self._seen:
            self._seen.add(recipe)
            self._stressed += 1
            yield run_trial(self._runner, recipe, STRESS_LAUNCHES)

    def _probe(self, specialisation: Specialisation, plainest: Recipe) -> Iterator[Trial]:
        """After a refusal: is it the specialisation, only its backward, or only that case?"""
        for recipe in dict.fromkeys((plainest, replace(plainest, grad_values=None))):
            trial = run_trial(self._runner, recipe)
            if recipe not in self._seen:
                self._seen.add(recipe)
                yield trial
            if trial.verdict.status.is_judged:
                if recipe != plainest:
                    self._forward_only.add(_key(specialisation))
                return
        self._unsupported.add(_key(specialisation))

    def _fresh(
        self, capabilities: Capabilities, specialisation: Specialisation, seed: int
    ) -> Iterator[tuple[Recipe, Recipe]]:
        """Recipes not tried before, each with the specialisation's plainest."""
        for batch in itertools.count():
            size, effort = _BATCH << min(batch, 3), self._effort
            plainest, *others = draw_recipes(
                capabilities, specialisation, effort, size, seed * 1000 + batch
            )
            fresh = [recipe for recipe in (*others, plainest) if recipe not in self._seen]
            if not fresh:
                return
            if not self._seen:  # nothing is known yet of how slow the kernel is
                fresh.insert(0, fresh.pop(fresh.index(min(fresh[:6], key=_rows))))
            for recipe in fresh:
                self._seen.add(recipe)
                yield recipe, plainest
                if self._effort != effort:
                    break


def _rows(recipe: Recipe) -> int:
    return sum(recipe.q_lens) * recipe.group * recipe.kv_heads


def _key(specialisation: Specialisation) -> Hashable:
    return tuple(specialisation.items())
