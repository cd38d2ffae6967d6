"""Generated cases of one specialisation, which their seed alone decides."""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

from sparsecheck.impls.emulation.provenance import INTERPRETER
from sparsecheck.properties.generate.races import STRESS_LAUNCHES, stress_recipe
from sparsecheck.properties.generate.sizes import EFFORT, INTERPRETED_EFFORT, Effort
from sparsecheck.properties.generate.specialisations import Specialisation
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.properties.operators import RELATIONS_OF
from sparsecheck.properties.search.lanes import Batch
from sparsecheck.properties.search.trial import Trial, run_trial
from sparsecheck.recipes.kernel import Capabilities, Runner
from sparsecheck.recipes.recipe import Recipe

RELATION_EVERY = 4
_STRESS_AFTER = 2  # cases; small ones find most faults sooner
_OPENERS = 4  # drawn, of which the smallest runs


@dataclass(eq=False)
class Visit(Batch):
    capabilities: Capabilities  # may be narrower than the kernel's own
    specialisation: Specialisation
    cases: int
    seed: int
    has_race: bool = False
    relation_every: int = RELATION_EVERY
    number: int = 0  # among its like; each starts at another property
    interpreted_cases: int | None = None  # in place of `cases`

    def __post_init__(self) -> None:
        self.key = tuple(self.specialisation.items())

    def __str__(self) -> str:
        sizes = " ".join(f"{key}={value}" for key, value in self.specialisation.items())
        return f"search{', with a race' * self.has_race}: {sizes}"

    def trials(self, runner: Runner) -> Iterator[Trial]:
        # Nothing is known yet of how slow the kernel is.
        plainest, *small = self._drawn(self.capabilities, INTERPRETED_EFFORT, _OPENERS + 1, 0)
        yield (opener := run_trial(runner, min(small or [plainest], key=_rows)))
        taken = (
            plainest if opener.verdict.status.is_judged else (yield from _probe(runner, plainest))
        )
        if taken is None:
            return
        capabilities = self.capabilities
        if taken != plainest:
            capabilities = replace(capabilities, backward=None)
        is_slow = opener.verdict.backend.emulator == INTERPRETER
        effort = INTERPRETED_EFFORT if is_slow else EFFORT[runner.device]
        cases = (is_slow and self.interpreted_cases) or self.cases
        _, *recipes = self._drawn(capabilities, effort, cases, 1)
        relations = self._relations(cases)
        for done, (recipe, relation) in enumerate(zip(recipes, relations, strict=False), 2):
            yield run_trial(runner, recipe, 1, relation)
            if done == _STRESS_AFTER and self.has_race:
                stress = stress_recipe(capabilities, self.specialisation, taken)
                yield run_trial(runner, stress, STRESS_LAUNCHES)

    def _drawn(
        self, capabilities: Capabilities, effort: Effort, count: int, draw: int
    ) -> list[Recipe]:
        return draw_recipes(capabilities, self.specialisation, effort, count, 2 * self.seed + draw)

    def _relations(self, cases: int) -> Iterator[str | None]:
        """For each case after the first. Every few also check a property, each in turn."""
        names, every = [*RELATIONS_OF[self.capabilities.forward.op]], self.relation_every
        for place in itertools.count(self.number * cases + 2):
            yield None if place % every else names[(place // every - 1) % len(names)]


def _probe(runner: Runner, plainest: Recipe) -> Generator[Trial, None, Recipe | None]:
    """After a refusal: is it the specialisation, only its backward, or only that case?"""
    for recipe in dict.fromkeys((plainest, replace(plainest, grad_values=None))):
        yield (trial := run_trial(runner, recipe))
        if trial.verdict.status.is_judged:
            return recipe
    return None


def _rows(recipe: Recipe) -> int:
    return sum(recipe.q_lens) * recipe.group * recipe.kv_heads
