"""Spend a time budget on generated cases. The seed decides their order, and the clock how many."""

import itertools
import time
from collections import deque
from collections.abc import Hashable, Iterator

from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.properties.search.lanes import BATCHES_AHEAD, Lanes
from sparsecheck.properties.search.trial import Trial
from sparsecheck.properties.search.visit import RELATION_EVERY, Visit
from sparsecheck.recipes.kernel import Capabilities, Runner
from sparsecheck.spec.profiles import WHOLE, Shard

COMPILE_RATIO = 1.5  # times the budget that compiling may add to it
# The cases of a visit, in each lap over one choice of specialisations. Then others are chosen.
_LAPS = 16, 32, 32, 32, 32, 32
_INTERPRETED = 4  # times fewer, so that a slow kernel still gets several specialisations
_STRESSED_FIRST, _STRESS_EVERY = 2, 32  # visits
_MOST_PASSED_OVER = 1000  # visits in a row, after which nothing is left that the kernel takes
_COSTLY_RELATION_EVERY = 16  # where a property's variants need compiles of their own


class Search:
    """Iterate for trials. Compiling, and whatever the caller does between trials, is not timed."""

    def __init__(
        self,
        runner: Runner,
        budget: float,
        seed: int,
        shard: Shard = WHOLE,
        capabilities: Capabilities | None = None,
        lanes: Lanes | None = None,
    ) -> None:
        """`capabilities` may be narrower than the kernel's own."""
        self.spent, self.budget = 0.0, budget
        self.capabilities, self._lanes = capabilities or runner.capabilities, lanes or Lanes(runner)
        self._rest, self._next = self._visits(runner.device, seed, shard), deque[Visit]()
        self._unsupported: set[Hashable] = set()
        self._visit: Visit | None = None  # that is being taken
        self._judged = 0
        self._waited = self._worked = self._compiling = self._compiling_each = 0.0

    def __iter__(self) -> Iterator[Trial]:
        resumed = time.monotonic()
        for trial in self._trials():
            self._count(trial, time.monotonic() - resumed)
            is_last = self._is_spent()
            yield trial
            if is_last:
                break
            resumed = time.monotonic()
        for visit in self._begun():  # a slow case before them is no reason to lose these
            yield from self._lanes.settled(self._lanes.done_ahead(visit))

    def upcoming(self) -> list[Visit]:
        wanted = max(0, BATCHES_AHEAD * self._lanes.jobs - len(self._next))
        self._next.extend(itertools.islice(self._rest, wanted))
        return [visit for visit in self._next if visit.key not in self._unsupported]

    def _count(self, trial: Trial, waited: float) -> None:
        self._judged += trial.verdict.status.is_judged
        self._waited += waited
        self._compiling += trial.compile_seconds
        self._worked += trial.seconds / self._lanes.jobs
        self._compiling_each += trial.compile_seconds / self._lanes.jobs

    def _is_spent(self) -> bool:
        """What lanes have done ahead of time counts as much as what was waited for."""
        ahead = [each.trial for visit in self._begun() for each in self._lanes.done_ahead(visit)]
        worked = self._worked + sum(trial.seconds for trial in ahead) / self._lanes.jobs
        compiling = sum(trial.compile_seconds for trial in ahead) / self._lanes.jobs
        self.spent = max(
            self.spent,
            self._waited - self._compiling,
            worked - self._compiling_each - compiling,
            max(self._waited, worked) / (1 + COMPILE_RATIO),
        )
        return self._judged > 0 and self.spent >= self.budget

    def _begun(self) -> list[Visit]:
        return [visit for visit in (self._visit, *self._next) if visit]

    def _trials(self) -> Iterator[Trial]:
        passed_over = 0
        while passed_over < _MOST_PASSED_OVER:
            visit = self._visit = self._next.popleft() if self._next else next(self._rest)
            if not self._judged and visit.cases > _LAPS[0]:
                return  # a whole lap was refused
            before = self._judged
            if visit.key not in self._unsupported:
                yield from self._lanes.trials(visit, self._is_spent)
            if self._is_spent():
                return
            if self._judged == before:
                self._unsupported.add(visit.key)
            passed_over = 0 if self._judged > before else passed_over + 1

    def _visits(self, device: str, seed: int, shard: Shard) -> Iterator[Visit]:
        domain, numbers = self.capabilities.forward, itertools.count()
        every = _COSTLY_RELATION_EVERY if "length" in domain["static"] else RELATION_EVERY
        for choice in itertools.count(seed * 1000):
            plan = plan_specialisations(domain, EFFORT[device], choice)
            positions = shard.positions(max(len(plan), shard.shards))
            for (lap, cases), position in itertools.product(enumerate(_LAPS), positions):
                number, specialisation = next(numbers), plan[position % len(plan)]
                is_due = number < _STRESSED_FIRST or number % _STRESS_EVERY == 0
                yield Visit(
                    self.capabilities,
                    specialisation,
                    cases,
                    seed=(choice * 10 + lap) * 10_000 + position,
                    has_race=is_due and device == "cuda",
                    relation_every=every,
                    number=number,
                    interpreted_cases=cases // _INTERPRETED,
                )
