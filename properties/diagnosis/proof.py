"""Hold the suspects that reproduce a failure to their predictions on fresh cases."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from sparsecheck.properties.diagnosis.confined import for_some_keys, in_one_region
from sparsecheck.properties.diagnosis.confinement import PATHS
from sparsecheck.properties.diagnosis.evidence import (
    Evidence,
    evidence_of,
    pairs_of,
)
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
from sparsecheck.properties.diagnosis.worth import Worth, forecast, worth_of
from sparsecheck.properties.faults.tensor_variants import RESULT_ZERO
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.value_families import EXTREME_FAMILIES
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.verdict import Status

Suspects = Callable[[], Iterable[Suspect]]
MOST_TIED = 4
_ENOUGH = 4  # of worth, summed over fresh cases
_FAILURES, _PASSES, _LAUNCHES = 8, 4, 24  # fresh ones: wanted, wanted, and at the most
_FAINT = 3  # fresh failures that prove a suspect, if it gives their errors closely
_EARLIER_PASSES = 30  # the latest, which lie nearest to the failure
_PLAIN_KINDS = 2


class Proof:
    """`tamed` is the failure without the extremes that it does not need."""

    def __init__(
        self, experiments: Experiments, failure: Evidence, tamed: Trial, larger: list[Recipe]
    ) -> None:
        self._seen: list[Observation] = []
        self._refuted: list[list[Suspect]] = []  # of each kind
        finite = evidence_of(tamed) if _is_dead_nan(failure) else None
        if finite and finite.is_finite() and finite.in_backward == failure.in_backward:
            # The NaN only covers the values that tell most. Their cause must explain its rows.
            failure.nan_hides_values = True
            self._seen, failure = [Observation.of_failure(failure)], finite
        self._experiments, self._evidence = experiments, failure
        self._failure, self._in_backward = Observation.of_failure(failure), failure.in_backward
        self._start = _generated(tamed.recipe, failure.in_backward)
        self._fresh = FreshCases(experiments, self._start, larger, _grade(failure, self._start))
        self._earlier = [tamed, *experiments.passed[: -_EARLIER_PASSES - 1 : -1]]

    def causes(self) -> Causes:
        """The suspects that assume the least are tried first."""
        if self._evidence.is_poison():
            return self._without_a_model(plain_causes)
        if causes := self._without_a_model(partial(unwritten_scratch, self._experiments)):
            return causes
        others = (partial(other_suspects, n) for n in OTHER_KINDS)
        kinds: list[Suspects] = [common_suspects, *others, self._fitted]
        kinds += [self._with_any_tile, *(partial(self._on_one_path, n) for n in range(len(kinds)))]
        kinds += [with_own_splits] * self._picks_its_splits()
        kinds += [partial(for_some_keys, self._evidence), self._in_one_region]
        for suspects in kinds:
            if is_worth_modelling(self._evidence) and (causes := self._proven(suspects)):
                return few if len(few := _few(causes)) <= MOST_TIED else ()
        return self._without_a_model(plain_causes)

    def _picks_its_splits(self) -> bool:
        counts = self._experiments.capabilities.forward["splits"]
        return bool(self._evidence.case.layout.cache) and max(counts) == 1

    def _proven(self, suspects: Suspects) -> Causes:
        lineup = Lineup(self._failure, suspects())
        self._refuted.append(lineup.suspects)
        for seen in self._observations():
            if not lineup.suspects:
                return ()
            if not lineup.hear(seen) and seen.evidence and seen.evidence.nan_hides_values:
                return ()
        worths, faint = self._test(lineup)
        points = sum(worth * count for worth, count in worths.items() if worth > 0)
        with_blanks = points + worths[Worth.BLANK]

        def is_proven(suspect: Suspect) -> bool:
            if Worth.VALUES * worths[Worth.VALUES] >= _ENOUGH:
                return True
            if len(faint) >= _FAINT and not suspect.path:
                return all(seen.is_closely_explained_by(suspect) for seen in faint)
            if suspect.path or not self._failure.has_the_nans_of(suspect):
                return False  # it has been excused something, so only values count
            # That a result is 0 is itself borne out by zeros.
            return (with_blanks if suspect.cause.id == RESULT_ZERO else points) >= _ENOUGH

        causes = lineup.causes(filter(is_proven, lineup.suspects))
        # A crowd that so many values cannot part says one thing in many ways.
        return causes if worths[Worth.VALUES] < _ENOUGH else _few(causes)[:MOST_TIED]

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

    def _observations(self) -> Iterator[Observation]:
        yield from list(self._seen)
        while self._earlier:
            if seen := Observation.of(self._earlier.pop(0), self._in_backward):
                self._seen.append(seen)
                yield seen

    def _test(self, lineup: Lineup) -> tuple[Counter[Worth], list[Observation]]:
        """Launch the cases on which the suspects differ, fail or pass.

        Gives what each showed, and apart from those the first few whose errors are many but faint.
        """
        self._experiments.begin_stage()
        worths: Counter[Worth] = Counter()
        launches, faint = 0, list[Observation]()
        for number, (recipe, is_far) in enumerate(self._fresh):
            failures = worths[Worth.VALUES] + worths[Worth.PATTERN]
            has_values = Worth.VALUES * worths[Worth.VALUES] >= _ENOUGH
            is_settled = failures >= _FAILURES or (is_far and has_values)
            has_passed = worths[Worth.NONE] >= _PASSES or number > NEAR // 3
            is_done = is_settled and has_values and has_passed and not lineup.has_rivals
            if is_done or not lineup.suspects or launches >= _LAUNCHES or self._experiments.is_over:
                break
            worth, splits = forecast(Predictions(build_case(recipe)), lineup)
            is_wanted = {
                Worth.NONE: worths[Worth.NONE] < _PASSES and not is_far,
                Worth.BLANK: worths[Worth.BLANK] < _ENOUGH and not is_settled,
                Worth.PATTERN: not is_settled,
                Worth.VALUES: not (is_settled and has_values),
            }[worth]
            if splits or is_wanted:
                launches += 1
                seen = self._launch(recipe, is_kept=not is_far)
                if seen and lineup.hear(seen, may_be_another=is_far and has_values):
                    if len(faint) <= _FAINT and seen.evidence and seen.evidence.is_widely_faint():
                        faint.append(seen)
                    else:
                        worths[worth_of(seen.evidence)] += 1
        return worths, faint

    def _launch(self, recipe: Recipe, *, is_kept: bool = True) -> Observation | None:
        started, trial = time.monotonic(), self._experiments.trial(recipe)
        self._fresh.report(recipe, bool(trial and trial.verdict.status is not Status.CRASH))
        if trial and time.monotonic() - started - trial.compile_seconds > SECONDS / _FAILURES / 2:
            self._fresh.stay_below(recipe)
        seen = Observation.of(trial, self._in_backward) if trial else None
        self._seen += [seen] if seen and is_kept else []
        return seen

    def _fitted(self) -> Iterator[Suspect]:
        """On a tiny case any number fits, so a larger one is sought."""
        self._experiments.begin_stage()
        launched = (self._launch(recipe) for recipe, _ in itertools.islice(self._fresh, _PASSES))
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
        varied = (recipe for recipe, _ in itertools.islice(self._fresh, _FAILURES))
        for recipe in itertools.chain(varied, again) if causes else ():
            evidence = evidence_of(self._experiments.trial(recipe))
            if evidence and evidence.is_finite() == self._evidence.is_finite():
                causes = tuple(cause for cause in causes_of(evidence) if cause in causes)
                clear += evidence.is_clear()
        return causes if clear >= 2 else ()


def _few(causes: Causes) -> Causes:
    """In a crowded tie the first of a family, which is its plainest, stands for the others."""
    firsts = tuple({cause.id: cause for cause in reversed(causes)}.values())[::-1]
    return causes if len(causes) <= MOST_TIED else firsts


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
