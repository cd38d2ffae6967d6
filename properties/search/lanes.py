"""Cases run in batches, and their trials are taken in an order that the seed alone decides.

A batch knows nothing of any other, so it gives the same trials wherever and whenever it runs.
Lanes may then work ahead of the one that is being taken, and change nothing but the time.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from sparsecheck.properties.search.posing import habits_of
from sparsecheck.properties.search.trial import Trial, confirmed, run_trial
from sparsecheck.recipes.kernel import ONCE, Launch, Repeats, Runner
from sparsecheck.spec.case import Case
from sparsecheck.spec.verdict import Result, Status

BATCHES_AHEAD = 8  # for each lane: enough to go on while the heaviest case runs


class Batch(ABC):
    """Cases of one specialisation. It is known by its identity, and may cross processes."""

    key: Hashable  # equal for batches that need the same compile
    is_heavy = False
    has_race = False  # a case that needs its GPU alone
    memory = 0  # bytes of the host's, if they are worth counting

    @abstractmethod
    def trials(self, runner: Runner) -> Iterator[Trial]: ...


class Outcome(NamedTuple):
    trial: Trial
    gradients: frozenset[str]  # that the kernel has given in this batch
    withheld: frozenset[str]  # results that this case had room for, and did not get
    launching: float  # seconds of the trial's that were spent waiting for the kernel


def outcomes_of(batch: Batch, runner: Runner) -> Iterator[Outcome]:
    stranger, resumed = _Stranger(runner), time.monotonic()
    for trial in batch.trials(stranger):
        trial = replace(trial, seconds=time.monotonic() - resumed)
        gradients = frozenset(habits_of(stranger).gradients)
        yield Outcome(trial, gradients, frozenset(stranger.withheld), stranger.launching)
        stranger.withheld, stranger.launching = set(), 0.0
        resumed = time.monotonic()


class Lanes:
    """One lane, which is the `runner` itself. The harness has a subclass with more."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.jobs = runner, 1
        self.upcoming: Callable[[], Iterable[Batch]] = tuple  # what will be asked for, in order

    def trials(
        self, batch: Batch, is_enough: Callable[[], bool] = lambda: False
    ) -> Iterator[Trial]:
        """It stops waiting for them once what the other lanes have done `is_enough`."""
        return self.settled(self._outcomes(batch, is_enough))

    def settled(self, outcomes: Iterable[Outcome]) -> Iterator[Trial]:
        """What depends on earlier batches is settled here, where they have all been seen."""
        given = habits_of(self.runner).gradients
        for first, gradients, withheld, _ in outcomes:
            given |= gradients
            trial = first
            if first.verdict.status is Status.PASS and withheld & given:
                trial = run_trial(self.runner, first.recipe, first.verdict.launches, first.relation)
            yield replace(confirmed(self.runner, trial), seconds=first.seconds)

    def done_ahead(self, batch: Batch) -> list[Outcome]:
        """What has come of it so far, and has not been taken."""
        return []

    def dismiss(self) -> bool:
        """Leave the machine to the `runner` until the next batch. Says if any lane had to go."""
        return False

    def _outcomes(self, batch: Batch, is_enough: Callable[[], bool]) -> Iterator[Outcome]:
        return outcomes_of(batch, self.runner)


class _Stranger:
    """The same kernel, with none of its habits known."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self.capabilities, self.device = runner, runner.capabilities, runner.device
        self.withheld: set[str] = set()
        self.launching = 0.0

    def launch(
        self, case: Case, specialisation: Hashable = None, repeats: Repeats = ONCE
    ) -> Launch:
        started = time.monotonic()
        launch = self._runner.launch(case, specialisation, repeats)
        self.launching += time.monotonic() - started
        if isinstance(launch.outcome, Result):
            self.withheld |= set(case.results) - launch.outcome.tensors.keys()
        return launch
