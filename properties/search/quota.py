"""A profile's fixed number of cases, in place of a time budget."""

from collections import deque
from collections.abc import Iterator

from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.properties.search.lanes import Lanes
from sparsecheck.properties.search.trial import Trial
from sparsecheck.properties.search.visit import Visit
from sparsecheck.recipes.kernel import Capabilities
from sparsecheck.spec.profiles import Profile, Shard


class Quota:
    """Iterate for trials. No visit depends on another, so the shards add up to the whole."""

    def __init__(
        self, lanes: Lanes, profile: Profile, seed: int, shard: Shard, capabilities: Capabilities
    ) -> None:
        self._lanes, self.capabilities, device = lanes, capabilities, lanes.runner.device
        plan = plan_specialisations(capabilities.forward, EFFORT[device], seed * 1000)
        visits = max(profile.parts, len(plan) * profile.all_specialisations)
        self._next = deque(
            Visit(
                capabilities,
                plan[position % len(plan)],
                profile.cases[device],
                seed * 1000 + position,
                has_race=device == "cuda" and position < profile.stressed,
                number=position,
            )
            for position in shard.positions(visits)
        )

    def __iter__(self) -> Iterator[Trial]:
        while self._next:
            yield from self._lanes.trials(self._next.popleft())

    def upcoming(self) -> list[Visit]:
        return list(self._next)
