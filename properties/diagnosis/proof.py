"""Hold the suspects that reproduce a failure to their predictions on fresh cases."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from sparsecheck.properties.diagnosis.confined import for_some_keys, in_one_region
from sparsecheck.properties.diagnosis.confinement import PATHS
from sparsecheck.properties.diagnosis.evidence import Evidence, evidence_of, pairs_of
from sparsecheck.properties.diagnosis.experiments import SECONDS, Experiments
from sparsecheck.properties.diagnosis.fitting import fitted_suspects
from sparsecheck.properties.diagnosis.fresh import NEAR, FreshCases
from sparsecheck.properties.diagnosis.grading import Grade, dimmed, sharpened
from sparsecheck.properties.diagnosis.lineup import Lineup
from sparsecheck.properties.diagnosis.matches import Causes, is_worth_modelling, plain_causes
from sparsecheck.properties.diagnosis.observations import Observation
from sparsecheck.properties.diagnosis.predictions import Predictions
from sparsecheck.properties.diagnosis.scratch import unwritten_scratch
from sparsecheck.properties.diagnosis.suspects import (
    OTHER_KINDS,
    Suspect,
    common_suspects,
    other_suspects,
    with_any_tile,
    with_own_splits,
)
from sparsecheck.properties.diagnosis.tally import FAILURES, PASSES, Tally
from sparsecheck.properties.diagnosis.ties import MOST_TIED, thinned
from sparsecheck.properties.diagnosis.worth import Worth, forecast, worth_of
from sparsecheck.properties.faults.tensor_variants import RESULT_ZERO
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.value_families import EXTREME_FAMILIES
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.verdict import Status

Suspects = Callable[[], Iterable[Suspect]]
Ranks = tuple[list[Suspect], ...]  # one is named only if none of an earlier rank is proven
_LAUNCHES = 24  # for one kind of suspect
_CROSS_SECONDS = 6.0
_EARLIER_PASSES = 30  # the latest, which lie nearest to the failure
_PLAIN_KINDS = 2
_NEAR_KINDS = 3


class Proof:
    """`tamed` is the failure without the extremes that it does not need."""

    def __init__(
        self, experiments: Experiments, failure: Evidence, tamed: Trial, larger: list[Recipe]
    ) -> None:
        self._hidden: list[Observation] = []  # failures to explain, but for side effects
        finite = evidence_of(tamed) if _is_dead_nan(failure) else None
        if finite and finite.is_finite() and finite.in_backward == failure.in_backward:
            self._hidden, failure = [Observation.of_failure(failure)], finite
        self._experiments, self._evidence = experiments, failure
        self._failure, self._in_backward = Observation.of_failure(failure), failure.in_backward
        self._start = _generated(tamed.recipe, failure.in_backward)
        self._fresh = FreshCases(experiments, self._start, larger, _grade(failure, self._start))
        self._earlier = [tamed, *experiments.passed[: -_EARLIER_PASSES - 1 : -1]]
        self._seen: list[Observation] = []
        self._launched: set[Observation] = set()  # of those, the fresh ones
        self._set_aside: list[Observation] = []  # by the last test, although they show values
        self._refuted: list[list[Suspect]] = []  # of each kind
        self._standing: list[Suspect] = []  # neither refuted nor proven

    def causes(self) -> Causes:
        if self._evidence.is_poison():
            return self._without_a_model(plain_causes)
        causes = self._without_a_model(partial(unwritten_scratch, self._experiments))
        if not causes and is_worth_modelling(self._evidence):
            causes = self._best_proven()
        if len(causes) > MOST_TIED:
            return ()
        return causes or self._without_a_model(plain_causes)

    def _best_proven(self) -> Causes:
        """A failure that was set aside may be no second fault, but more of a rarer one."""
        kinds = enumerate(self._kinds())
        for number, suspects in kinds:
            if causes := self._proven(suspects):
                self._hidden += self._set_aside
                more = max(0, _NEAR_KINDS - 1 - number) if self._set_aside else 0
                rarer = (self._proven(each) for _, each in itertools.islice(kinds, more))
                return next(filter(None, rarer), causes)
        return ()

    def _kinds(self) -> Iterator[Suspects]:
        """The suspects that assume the least are tried first."""
        others = (partial(other_suspects, n) for n in OTHER_KINDS)
        whole: list[Suspects] = [common_suspects, *others, self._fitted]
        yield from (*whole, self._with_any_tile)
        yield from (partial(self._on_one_path, n) for n in range(len(whole)))
        yield from [with_own_splits] * self._picks_its_splits()
        yield from (partial(for_some_keys, self._evidence), self._in_one_region)
        if self._turn_to_a_larger_failure():
            yield from whole[:_NEAR_KINDS]

    def _picks_its_splits(self) -> bool:
        counts = self._experiments.capabilities.forward["splits"]
        return bool(self._evidence.case.layout.cache) and max(counts) == 1

    def _turn_to_a_larger_failure(self) -> bool:
        """The smallest may show only a fault's side effects. Its cause must still strike there."""
        fresh = (s for s in self._seen if s in self._launched and "indices" not in s.owed)
        telling = [seen for seen in fresh if worth_of(seen.evidence) is Worth.VALUES]
        if telling:
            self._hidden, self._failure = [*self._hidden, self._failure], telling[0].lenient
            self._launched.remove(telling[0])
        return bool(telling)

    def _proven(self, suspects: Suspects) -> Causes:
        lineup = Lineup(self._failure, suspects(), self._hidden)
        self._refuted.append(lineup.suspects)
        self._hear_all(lineup)
        if not (own := lineup.suspects):
            return ()
        # A case that parts a common fault from a rarer one tests both.
        rarer = list(other_suspects(0)) if suspects is common_suspects else []
        ranks = self._standing, own, rarer
        lineup = Lineup(self._failure, itertools.chain(*ranks), self._hidden)
        tally = self._hear_all(lineup)
        self._seek_more_than_zeros(lineup, tally)
        self._test(lineup, tally, ranks)
        self._cross_examine(lineup, tally)
        self._standing = _plainest(lineup.suspects, ranks)
        proven = (suspect for suspect in lineup.suspects if tally.proves(suspect, self._failure))
        causes = thinned(lineup.causes(_plainest(proven, ranks)))
        # A crowd that so many values cannot part says one thing in many ways.
        return causes[:MOST_TIED] if tally.has_many_values else causes

    def _with_any_tile(self) -> list[Suspect]:
        return list(with_any_tile(itertools.chain(*self._refuted)))

    def _on_one_path(self, kind: int) -> list[Suspect]:
        """Only a path that the kernel was seen to pass without can be a fault's own."""
        passed = [seen.predictions.case for seen in self._seen if seen.evidence is None]
        paths = [text for text, holds in PATHS.items() if not all(map(holds, passed))]
        return [suspect._replace(path=path) for suspect in self._refuted[kind] for path in paths]

    def _in_one_region(self) -> Iterator[Suspect]:
        failures = [seen.evidence for seen in (self._failure, *self._seen) if seen.evidence]
        return in_one_region(failures, itertools.chain(*self._refuted[:_PLAIN_KINDS]))

    def _hear_all(self, lineup: Lineup) -> Tally:
        tally = Tally()
        for seen in itertools.takewhile(lambda _: lineup.suspects, self._observations()):
            if lineup.hear(seen) and seen in self._launched:
                tally.add(seen)
        return tally

    def _observations(self) -> Iterator[Observation]:
        yield from list(self._seen)
        while self._earlier:
            if seen := Observation.of(self._earlier.pop(0), self._in_backward):
                self._seen.append(seen)
                yield seen

    def _seek_more_than_zeros(self, lineup: Lineup, tally: Tally) -> None:
        """A kernel that drops a partial tile gives only zeros in every case that is smaller."""
        if any(suspect.cause.id == RESULT_ZERO for suspect in lineup.suspects):
            self._experiments.begin_stage()
            for recipe in self._fresh.enlarged():
                self._hear_fresh(recipe, False, lineup, tally)

    def _test(self, lineup: Lineup, tally: Tally, ranks: Ranks) -> None:
        """Launch the cases on which the suspects differ, fail or pass."""
        self._experiments.begin_stage()
        launches, self._set_aside = 0, []
        for number, (recipe, is_far) in enumerate(self._fresh):
            has_passed = tally.has_passes or number > NEAR // 3
            is_done = tally.is_settled(is_far) and tally.has_values and has_passed
            is_spent = launches >= _LAUNCHES or self._experiments.is_over
            tied = lineup.suspects if number < NEAR // 2 else _plainest(lineup.suspects, ranks)
            if (is_done and len({s.claim for s in tied}) == 1) or not lineup.suspects or is_spent:
                break
            worth, splits = forecast(Predictions(build_case(recipe)), lineup)
            if splits or tally.wants(worth, is_far):
                launches += 1
                self._hear_fresh(recipe, is_far, lineup, tally)

    def _cross_examine(self, lineup: Lineup, tally: Tally) -> None:
        """A fault that no suspect models may differ from them all on cases where they agree."""
        deadline = time.monotonic() + _CROSS_SECONDS
        for recipe, is_far in self._fresh.assorted():
            if not (lineup.suspects and tally.has_values) or time.monotonic() > deadline:
                break
            self._hear_fresh(recipe, is_far, lineup, tally)

    def _hear_fresh(self, recipe: Recipe, is_far: bool, lineup: Lineup, tally: Tally) -> None:
        # Under other values candidates may tie, and a kernel is free to break a tie its own way.
        is_far |= "indices" in lineup.owed and recipe.values != self._start.values
        if seen := self._launch(recipe, is_kept=not is_far):
            if lineup.hear(seen, may_be_another=is_far and tally.has_values):
                tally.add(seen)
            elif worth_of(seen.evidence) is Worth.VALUES:
                self._set_aside.append(seen)

    def _launch(self, recipe: Recipe, *, is_kept: bool = True) -> Observation | None:
        started, trial = time.monotonic(), self._experiments.trial(recipe)
        self._fresh.report(recipe, bool(trial and trial.verdict.status is not Status.CRASH))
        if trial and time.monotonic() - started - trial.compile_seconds > SECONDS / FAILURES / 2:
            self._fresh.stay_below(recipe)
        seen = Observation.of(trial, self._in_backward) if trial else None
        if seen and is_kept:
            self._seen.append(seen)
            self._launched.add(seen)
        return seen

    def _fitted(self) -> Iterator[Suspect]:
        """On a tiny case any number fits, so a larger one is sought."""
        self._experiments.begin_stage()
        launched = (self._launch(recipe) for recipe, _ in itertools.islice(self._fresh, PASSES))
        for seen in itertools.chain(list(self._seen[::-1]), launched, [self._failure]):
            evidence = seen and seen.evidence
            if seen and evidence and evidence.is_clear() and evidence.is_finite():
                is_larger = pairs_of(evidence.recipe) > pairs_of(self._evidence.recipe)
                if is_larger or seen is self._failure:
                    return fitted_suspects(seen)
        return iter(())

    def _without_a_model(self, causes_of: Callable[[Evidence], Causes]) -> Causes:
        """Such a cause must hold in every fresh failure, and in two that are clear."""
        self._experiments.begin_stage()
        causes, clear = causes_of(self._evidence), 0
        again = (replace(self._start, seed=self._start.seed + n) for n in (1000, 1001))
        varied = (recipe for recipe, _ in itertools.islice(self._fresh, FAILURES))
        for recipe in itertools.chain(varied, again) if causes else ():
            evidence = evidence_of(self._experiments.trial(recipe))
            if evidence and evidence.is_finite() == self._evidence.is_finite():
                causes = tuple(cause for cause in causes_of(evidence) if cause in causes)
                clear += evidence.is_clear()
        return causes if clear >= 2 else ()


def _plainest(suspects: Iterable[Suspect], ranks: Ranks) -> list[Suspect]:
    left = set(suspects)
    return next(filter(None, ([each for each in rank if each in left] for rank in ranks)), [])


def _grade(failure: Evidence, start: Recipe) -> Grade | None:
    """Only where nothing else tells, since a model is unsure at the very size where NaN sets in."""
    grades = {
        Worth.NONE: sharpened,
        Worth.BLANK: dimmed if start.values in EXTREME_FAMILIES else None,
    }
    return grades.get(worth_of(failure)) if isinstance(failure.case.problem, Attention) else None


def _is_dead_nan(failure: Evidence) -> bool:
    is_nan = not (failure.is_finite() or failure.is_poison())
    return is_nan and failure.recipe.encoding.dead_memory == "nan"


def _generated(recipe: Recipe, in_backward: bool) -> Recipe:
    """With drawn values in place of any saved tensors."""
    if recipe.tensors is not None:
        scale = None if recipe.scale == recipe.head_dim**-0.5 else recipe.scale
        recipe = replace(recipe, tensors=None, scale=scale, picks=recipe.encoding.width)
    return recipe if in_backward else replace(recipe, grad_values=None)
