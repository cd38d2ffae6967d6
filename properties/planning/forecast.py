"""How long the rest of a plan will take, from the cases so far."""

import statistics
from collections.abc import Hashable, Iterable

from sparsecheck.properties.planning.packing import Planned, cost_of
from sparsecheck.properties.planning.points import point_of
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.domain import compile_key
from sparsecheck.recipes.kernel import Capabilities

_LEAST_COST = 0.3  # below it, a case takes as long whatever its size


class Forecast:
    def __init__(self, capabilities: Capabilities) -> None:
        self._domain = capabilities.forward
        self._compiles: dict[Hashable, float] = {}
        self._seconds = self._cost = 0.0

    def add(self, trial: Trial) -> None:
        self._compiles.setdefault(compile_key(self._domain, trial.recipe), trial.compile_seconds)
        if not trial.compile_seconds:
            self._seconds += trial.seconds
            self._cost += max(
                _LEAST_COST, cost_of(point_of(trial.recipe, self._domain), self._domain)
            )

    def seconds_for(self, cases: Iterable[Planned]) -> float:
        """In one lane."""
        left = list(cases)
        new = {
            compile_key(self._domain, planned.recipe) for planned in left
        } - self._compiles.keys()
        compiling = len(new) * statistics.fmean(self._compiles.values() or [0.0])
        cost = sum(max(_LEAST_COST, planned.cost) for planned in left)
        return compiling + (cost * self._seconds / self._cost if self._cost else 0.0)
