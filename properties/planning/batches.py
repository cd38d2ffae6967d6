"""A plan, cut into batches that lanes can run side by side."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sparsecheck.properties.describe import describe_recipe
from sparsecheck.properties.planning.packing import Planned
from sparsecheck.properties.planning.schedule import HEAVY
from sparsecheck.properties.search.lanes import Batch
from sparsecheck.properties.search.trial import Trial, run_trial
from sparsecheck.recipes.build import bytes_to_judge
from sparsecheck.recipes.domain import Domain, compile_key
from sparsecheck.recipes.kernel import Runner
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.memory import memory_shortfall
from sparsecheck.spec.verdict import Backend, Status, Verdict

_MOST_CASES = 12  # each batch measures the kernel's style anew


@dataclass(eq=False)
class PlannedBatch(Batch):
    cases: tuple[Planned, ...]
    key: object
    primer: Recipe | None = None  # it runs first, so that the style is measured on a light case

    def __post_init__(self) -> None:
        self.has_race = any(planned.launches > 1 for planned in self.cases)
        self.is_heavy = self.cases[0].cost >= HEAVY and not self.has_race
        self.memory = bytes_to_judge(self.cases[0].recipe) * self.is_heavy

    def __str__(self) -> str:
        kind = "heavy" if self.is_heavy else "a race" if self.has_race else "from"
        return f"plan, {kind}: {describe_recipe(self.cases[0].recipe)}"

    def trials(self, runner: Runner) -> Iterator[Trial]:
        if self.primer:
            yield run_trial(runner, self.primer)
        for recipe, _, _, launches in self.cases:
            if shortfall := memory_shortfall("the case", bytes_to_judge(recipe)):
                yield Trial(recipe, Verdict(Status.NOT_RUN, Backend(runner.device), shortfall))
            else:
                yield run_trial(runner, recipe, launches)


def batches_of(
    cases: Sequence[Planned], domain: Domain, others: Sequence[Planned]
) -> Iterator[PlannedBatch]:
    """In the same order. A heavy case has a batch to itself, with a primer from among `others`."""
    for (key, is_light), group in itertools.groupby(
        cases, lambda planned: (compile_key(domain, planned.recipe), planned.cost < HEAVY)
    ):
        while some := tuple(itertools.islice(group, _MOST_CASES if is_light else 1)):
            yield PlannedBatch(some, key, None if is_light else _primer(some[0], domain, others))


def _primer(heavy: Planned, domain: Domain, others: Sequence[Planned]) -> Recipe | None:
    def path(recipe: Recipe) -> object:
        return compile_key(domain, recipe), recipe.grad_values is None, max(recipe.q_lens) == 1

    alike = (p for p in others if p.cost < HEAVY and path(p.recipe) == path(heavy.recipe))
    nearest = min(alike, key=lambda p: (p.recipe.scale != heavy.recipe.scale, p.cost), default=None)
    return replace(nearest.recipe, seed=heavy.recipe.seed) if nearest else None
