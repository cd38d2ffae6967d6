"""A profile's fixed number of cases, in place of a time budget."""

import math
from collections.abc import Iterator

from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import Specialisation, plan_specialisations
from sparsecheck.properties.search.timed import Search
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.kernel import Capabilities, Runner
from sparsecheck.spec.profiles import Profile, Shard


def profile_trials(
    runner: Runner, profile: Profile, seed: int, shard: Shard, capabilities: Capabilities
) -> Iterator[Trial]:
    """No visit depends on another or on the clock, so the shards add up to the whole."""
    plan = plan_specialisations(capabilities.forward, EFFORT[runner.device], seed * 1000)
    visits = max(profile.parts, len(plan) * profile.all_specialisations)
    for position in shard.positions(visits):
        visit = _Visit(runner, math.inf, seed * 1000 + position, capabilities=capabilities)
        visit.specialisation, visit.cases = plan[position % len(plan)], profile.cases[runner.device]
        visit.is_stressed = position < profile.stressed
        yield from visit


class _Visit(Search):
    specialisation: Specialisation
    cases: int
    is_stressed: bool

    def _trials(self) -> Iterator[Trial]:
        return self._visit(self.specialisation, self.cases, self._seed)

    def _pays_for(self, searched: float, compiling: float) -> bool:
        return True

    def _is_stress_due(self) -> bool:
        return self.is_stressed
