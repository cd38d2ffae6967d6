"""Find the one expression in a Triton kernel's source whose change makes the kernel right."""

import itertools
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from sparsecheck.properties.diagnosis.experiments import Experiments
from sparsecheck.properties.diagnosis.fresh import FreshCases
from sparsecheck.properties.search.trial import Trial, run_trial
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run.lines import may_be_triton
from sparsecheck.run.repairs.bench import Bench, EditedRunner, Witness
from sparsecheck.run.repairs.edit import Edit
from sparsecheck.run.repairs.examination import Examination, NoProofError
from sparsecheck.run.repairs.ranking import Candidate
from sparsecheck.run.repairs.screening import Screening
from sparsecheck.run.timeline import note
from sparsecheck.run.workers.isolation import IsolatedRunner
from sparsecheck.run.workers.process import WorkerLostError
from sparsecheck.spec.errors import InputError, UnavailableError
from sparsecheck.spec.verdict import Status

_NEIGHBOURS, _FRESH = 4, 6  # witnesses
_SLOWEST_WITNESS = 0.6  # seconds
_RIVALS = 30  # an edit that is less likely than a proven one by this factor is no rival
_MOST_EDITS = 3
_MOST_EXAMINED = 3  # on one line
_CANNOT_RUN = InputError, UnavailableError, WorkerLostError  # a GPU's kernel may not even load


def find_edits(
    runner: IsolatedRunner, failure: Trial, passed: Sequence[Recipe], seconds: float, jobs: int
) -> tuple[Edit, ...]:
    """Each is proven, and lies on a line of its own. The kernel has `passed` those near by."""
    with suppress(NoProofError, *_CANNOT_RUN), closing(Bench(runner.ref)) as bench:
        own = bench.witness(failure.recipe, failure.recipe.rounding)
        if own is None or own.passes:
            return ()
        started = time.monotonic()
        fresh = FreshCases(Experiments(runner, failure), failure.recipe, [])
        fresh.stay_below(failure.recipe)
        recipes = iter(fresh)
        near = itertools.chain(
            _with_plain_values(runner, failure.recipe),
            passed[-_NEIGHBOURS:],
            (recipe for recipe, _ in itertools.islice(recipes, _FRESH)),
        )
        witnesses = [own, *_witnesses(bench, own, near, started + seconds / 8)]
        unseen = itertools.chain(itertools.islice(recipes, 4), fresh.assorted(), recipes)
        examination = Examination(bench, failure, witnesses, unseen)
        screening = Screening(bench.candidates(witnesses), witnesses, started + seconds)
        with closing(screening.survivors(bench, runner.ref, jobs - 1)) as survivors:
            edits = _proven(survivors, screening, examination, seconds)
        note(f"{screening.tried:,} edits were tried")
        return edits if any(map(examination.is_placed, edits)) else ()
    return ()


def _proven(
    survivors: Iterator[Candidate], screening: Screening, examination: Examination, seconds: float
) -> tuple[Edit, ...]:
    """The screening gets back the time that an examination takes, up to half of `seconds`."""
    edits, examined, latest = dict[str, Edit](), Counter[str](), screening.deadline + seconds / 2
    for candidate in survivors:
        place, paused = candidate.edit.place, time.monotonic()
        if len(edits) == _MOST_EDITS or paused > latest + seconds / 4:
            break
        examined[place] += 1
        is_due = place not in edits and examined[place] <= _MOST_EXAMINED
        if is_due and examination.bears_out(candidate):
            if not edits:  # its rivals always get their time
                screening.least_chance = candidate.chance / _RIVALS
                screening.deadline, latest = paused + seconds / 4, time.monotonic() + seconds / 2
            edits[place] = candidate.edit
        screening.deadline = min(screening.deadline + time.monotonic() - paused, latest)
    return tuple(edits.values())


def cures(runner: IsolatedRunner, edit: Edit, failure: Trial) -> bool:
    """Whether another failure shows in the interpreter too, and goes with the edit."""
    with suppress(*_CANNOT_RUN), closing(Bench(runner.ref)) as bench:
        before, after = (
            run_trial(EditedRunner(bench, each), failure.recipe, relation=failure.relation)
            for each in (None, edit)
        )
        return before.verdict.status is Status.WRONG and after.verdict.status is Status.PASS
    return False


def can_be_tried(runner: IsolatedRunner, failure: Trial) -> bool:
    verdict = failure.verdict
    is_small = not (verdict.is_large or verdict.sampled or failure.recipe.copies > 1)
    return verdict.status is Status.WRONG and is_small and may_be_triton(runner, failure)


def _with_plain_values(runner: IsolatedRunner, recipe: Recipe) -> Iterator[Recipe]:
    """If one passes, the fault is not in an integer, since those are the same."""
    for family in ("zero-q", "normal"):
        plainer = replace(recipe, values=family)
        if plainer != recipe and not runner.capabilities.violations(plainer):
            yield plainer


def _witnesses(
    bench: Bench, own: Witness, recipes: Iterable[Recipe], deadline: float
) -> list[Witness]:
    """Those that fail come first, since they refute most edits."""
    timely: Iterator[Recipe] = itertools.takewhile(lambda _: time.monotonic() < deadline, recipes)
    made = filter(None, (bench.witness(recipe, own.recipe.rounding) for recipe in timely))
    quick = (each for each in made if each.seconds < max(_SLOWEST_WITNESS, 1.5 * own.seconds))
    return sorted(quick, key=lambda each: (each.passes, each.seconds))
