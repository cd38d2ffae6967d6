"""What a bisect tries under each release: a case, a search or a command.

`observe` runs in a process whose children import that release. It is given the clean launches that
are wanted, or None while the failure's rate is still to be measured.
"""

import itertools
import os
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from sparsecheck.bisect.observation import Found, Observation
from sparsecheck.bisect.repetition import survey, until_failure
from sparsecheck.files.case_file import SavedCase
from sparsecheck.impls.emulation.provenance import COMPILE_ONLY, compiles_only
from sparsecheck.properties.diagnosis import find_causes
from sparsecheck.properties.generate.races import CONFIRMING_LAUNCHES
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.properties.search.posing import specialisation_of
from sparsecheck.properties.search.timed import COMPILE_RATIO
from sparsecheck.properties.search.trial import Trial, run_saved
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run.reproducer import standalone_script
from sparsecheck.run.results import OutputFolder
from sparsecheck.run.session import Settings, check_kernel
from sparsecheck.run.summary import Summary
from sparsecheck.run.workers.isolation import IsolatedRunner
from sparsecheck.spec.errors import UnavailableError
from sparsecheck.spec.verdict import Status, Verdict

GIT_SKIP, GIT_ABORT = 125, 128  # exit statuses, as `git bisect run` reads them
_OUTPUT_TAIL = 1500  # bytes


class AbortError(Exception):
    """The command asked for the bisect to stop."""


@dataclass(frozen=True)
class Replay:
    saved: SavedCase  # its `finding`, if any, is the failure to follow
    settings: Settings
    repeats: int = 1

    def observe(self, launches: int | None) -> Observation:
        with self.settings.open(self.saved.kernel) as runner:
            recipe = replace(self.saved.recipe, conventions=runner.capabilities.conventions)
            if compiles_only():
                return _observed(runner, _compile(runner, recipe))
            # One launch cannot tell a race from a wrong result.
            on_gpu = CONFIRMING_LAUNCHES["cuda"] if runner.device == "cuda" else 1
            batch = max(self.saved.launches, self.repeats, on_gpu)

            def attempt() -> Observation:
                return _observed(runner, run_saved(runner, self.saved, batch))

            if launches is not None:
                return until_failure(attempt, launches)
            first = attempt()
            if Status.FLAKY not in (first.symptom, self.saved.finding):
                return first
            return survey(itertools.chain([first], iter(attempt, None)).__next__)


@dataclass(frozen=True)
class Hunt:
    """A fresh search. What it finds is then followed as cases, since a search does not repeat."""

    ref: KernelRef
    settings: Settings

    def observe(self, launches: int | None) -> Observation:
        with tempfile.TemporaryDirectory() as scratch:
            folder = OutputFolder(Path(scratch), self.settings.seed)
            return self._compile_plan(folder) if compiles_only() else self._search(folder)

    def _search(self, folder: OutputFolder) -> Observation:
        summary = Summary(self.ref)
        check_kernel(summary, self.settings, folder)
        found = tuple(
            _found(finding.trial, finding.case_file, tuple(map(str, finding.diagnosis.causes)))
            for finding in summary.findings
        )
        if not summary.judged and not found:
            raise UnavailableError(next(iter(summary.gaps.values()), "no case was judged"))
        ran_on = str(next(iter(summary.backends), ""))
        return Observation(launches=summary.judged, ran_on=ran_on, found=found)

    def _compile_plan(self, folder: OutputFolder) -> Observation:
        """The plainest case of each specialisation, for as long as a search would compile."""
        effort, seed, seconds, tried = EFFORT["cuda"], self.settings.seed, 0.0, 0
        found: dict[str, Found] = {}
        with self.settings.open(self.ref) as runner:
            for specialisation in plan_specialisations(runner.capabilities.forward, effort, seed):
                trial = _compile(
                    runner, draw_recipes(runner.capabilities, specialisation, effort, 1, seed)[0]
                )
                tried, seconds = tried + 1, seconds + trial.compile_seconds
                if _observed(runner, trial).symptom and trial.symptom not in found:
                    found[trial.symptom] = _found(trial, folder.save_case(self.ref, trial), ())
                if seconds >= COMPILE_RATIO * self.settings.budget:
                    break
        return Observation(launches=tried, ran_on=COMPILE_ONLY, found=tuple(found.values()))


@dataclass(frozen=True)
class Command:
    text: str
    timeout: float | None
    repeats: int = 1

    def observe(self, launches: int | None) -> Observation:
        if launches is None:
            return survey(self._run, self.repeats)
        return until_failure(self._run, max(launches, self.repeats))

    def _run(self) -> Observation:
        with tempfile.TemporaryFile() as log:
            try:
                status = subprocess.call(
                    self.text, shell=True, stdout=log, stderr=log, timeout=self.timeout
                )
            except subprocess.TimeoutExpired:
                detail = f"no result after {self.timeout:g} s"
                return Observation(symptom=Status.HANG, detail=detail, failures=1, launches=1)
            log.seek(max(0, log.seek(0, os.SEEK_END) - _OUTPUT_TAIL))
            detail = f"exit status {status}\n{log.read().decode(errors='replace')}".strip()
        if not 0 <= status < GIT_ABORT:
            raise AbortError(f"{detail}\nTo count a crash as bad, end the command with: || exit 1")
        if status == GIT_SKIP:
            return Observation(skipped=f"the command exits with {GIT_SKIP}")
        if status:
            return Observation(symptom="fails", detail=detail, failures=1, launches=1)
        return Observation(launches=1)


Subject = Replay | Hunt | Command


def replay_of(saved: SavedCase, settings: Settings, repeats: int, *, compile_only: bool) -> Replay:
    if compile_only:  # a failure at run time is then not the one to follow
        return Replay(replace(saved, finding=""), replace(settings, device="cpu"))
    return Replay(saved, settings, repeats)


def _compile(runner: IsolatedRunner, recipe: Recipe) -> Trial:
    """Nothing is executed, so any result is a pass."""
    launch = runner.launch(build_case(recipe), specialisation_of(runner, recipe))
    status = launch.outcome if isinstance(launch.outcome, Status) else Status.PASS
    if status is Status.PASS and launch.backend.emulator != COMPILE_ONLY:
        raise UnavailableError("it launches no TileLang or Triton kernel")
    return Trial(recipe, Verdict(status, launch.backend, launch.detail), launch.compile_seconds)


def _observed(runner: IsolatedRunner, trial: Trial) -> Observation:
    verdict = trial.verdict
    if verdict.status is Status.NOT_RUN:
        raise UnavailableError(verdict.detail)
    seen = Observation(launches=verdict.launches, ran_on=str(verdict.backend))
    if verdict.status is Status.PASS:
        return seen
    return replace(
        seen,
        symptom=trial.symptom,
        causes=tuple(map(str, find_causes(trial))),
        detail=verdict.detail,
        failures=verdict.deviating or verdict.launches,
        script=standalone_script(runner, trial) or "",
    )


def _found(trial: Trial, file: Path, causes: tuple[str, ...]) -> Found:
    return Found(trial.symptom, causes, file.name, file.read_text(encoding="utf-8"))
