"""Whether an edit that cures the witnesses has undone the fault, or only hides it."""

import functools
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sparsecheck.properties.search.trial import Trial, run_trial
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run.repairs.bench import Bench, EditedRunner, Witness
from sparsecheck.run.repairs.edit import Edit
from sparsecheck.run.repairs.ranking import Candidate
from sparsecheck.spec.sites import Line
from sparsecheck.spec.verdict import Status

_CURED, _CASES = 4, 16  # fresh cases that must have failed, and that are run in all
_LEAST_CURED, _LEAST_CASES = 3, 6  # once the time is up
_SECONDS = 12.0  # for the unedited kernel's launches


class NoProofError(Exception):
    """Too few fresh cases fail for any edit to be proven."""


class _Fresh(NamedTuple):
    trial: Trial  # of the unedited kernel
    is_far: bool


class Examination:
    """Its cases took no part in choosing the edit."""

    def __init__(
        self,
        bench: Bench,
        failure: Trial,
        witnesses: Sequence[Witness],
        recipes: Iterator[tuple[Recipe, bool]],
    ) -> None:
        self._bench, self._failure, self._witnesses = bench, failure, witnesses
        self._recipes, self._unedited = recipes, EditedRunner(bench, None)

    @functools.cached_property
    def _fresh(self) -> list[_Fresh]:
        deadline, fresh, failures = time.monotonic() + _SECONDS, list[_Fresh](), 0
        for recipe, is_far in self._recipes:
            trial = run_trial(self._unedited, recipe)
            is_wrong = trial.verdict.status is Status.WRONG
            if is_wrong or trial.verdict.status is Status.PASS:
                fresh.append(_Fresh(trial, is_far))
            failures += is_wrong
            late = (time.monotonic() - deadline) / _SECONDS
            cured, cases = (_LEAST_CURED, _LEAST_CASES) if late > 0 else (_CURED, _CASES)
            if failures >= cured and len(fresh) >= cases:
                return sorted(fresh, key=lambda each: each.trial.verdict.status is Status.PASS)
            if late > 1:
                break
        raise NoProofError

    def bears_out(self, candidate: Candidate) -> bool:
        edit = candidate.edit
        if not self._keeps_every_path(edit) or (candidate.leaps and not self._is_pinned(edit)):
            return False
        edited, cured = EditedRunner(self._bench, edit), 0
        for before, is_far in (_Fresh(self._failure, False), *self._fresh):
            after = run_trial(edited, before.recipe)
            if after.verdict.status is Status.PASS:
                cured += before.verdict.status is not Status.PASS
            elif not (is_far and self._is_another_fault(before, after)):
                return False
        return cured > _LEAST_CURED

    def is_placed(self, edit: Edit) -> bool:
        """If its variable can go altogether, the mistake may lie where that gets its value."""
        return not (edit.variable and self._cures_the_witnesses(edit._replace(is_everywhere=True)))

    def _is_another_fault(self, before: Trial, after: Trial) -> bool:
        """Far cases have other features and extreme values, on which few real kernels are right."""
        is_untouched = before.verdict.detail == after.verdict.detail
        return before.symptom == after.symptom != self._failure.symptom and is_untouched

    def _is_pinned(self, edit: Edit) -> bool:
        """One split, or a loop that skips nothing, hides a fault. So does more of the same."""
        neighbours = (
            edit._replace(new=f.format(edit.new)) for f in ("2 * ({}) + 1", "(({}) - 1) // 2")
        )
        return not any(map(self._cures_the_witnesses, neighbours))

    def _cures_the_witnesses(self, edit: Edit) -> bool:
        return all(self._bench.passes(edit, witness) for witness in self._witnesses)

    def _keeps_every_path(self, edit: Edit) -> bool:
        """Or it has only turned off the one that holds the fault."""
        own = {(edit.routine.file, line) for line in range(edit.span.line, edit.span.end_line + 1)}
        return self._unedited_lines - own <= self._lines_run(edit)

    @functools.cached_property
    def _unedited_lines(self) -> set[Line]:
        return self._lines_run(None)

    def _lines_run(self, edit: Edit | None) -> set[Line]:
        attempts = (self._bench.attempt(w.case, edit, is_traced=True) for w in self._witnesses)
        return {line for attempt in attempts for line in attempt.lines}
