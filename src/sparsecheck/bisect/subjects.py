"""What a bisect tries under each release: a case, a search or a command.

`observe` runs in a process whose children import that release. It is given the clean launches that
are wanted, or None while the failure's rate is still to be measured.
"""

import itertools
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from sparsecheck.bisect.doubts import caveat_on, compile_trial, doubt_about, settings_for
from sparsecheck.bisect.observation import Found, Observation
from sparsecheck.bisect.repetition import survey, until_failure
from sparsecheck.files.case_file import SavedCase
from sparsecheck.impls.emulation.provenance import COMPILE_ONLY, compiles_only
from sparsecheck.properties.diagnosis import find_causes
from sparsecheck.properties.generate.races import CONFIRMING_LAUNCHES
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.properties.search.timed import COMPILE_RATIO
from sparsecheck.properties.search.trial import Trial, run_saved, run_trial
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run.reproducer import standalone_script
from sparsecheck.run.results import OutputFolder
from sparsecheck.run.session import Settings, check_kernel
from sparsecheck.run.summary import Summary
from sparsecheck.run.workers.isolation import IsolatedRunner
from sparsecheck.spec.errors import UnavailableError
from sparsecheck.spec.verdict import Backend, Status, in_brief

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
        settings = settings_for(self.saved.kernel, self.settings)
        with settings.open(self.saved.kernel) as runner:
            recipe = replace(self.saved.recipe, conventions=runner.capabilities.conventions)
            if compiles_only():
                return _observed(runner, compile_trial(runner, recipe))
            # One launch cannot tell a race from a wrong result.
            on_gpu = CONFIRMING_LAUNCHES["cuda"] if runner.device == "cuda" else 1
            batch = max(self.saved.launches, self.repeats, on_gpu)

            def attempt() -> Observation:
                trial = run_saved(runner, self.saved, batch)
                if doubt := doubt_about(trial, runner.ref, settings):
                    raise UnavailableError(doubt)
                return _observed(runner, trial)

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
            hunt = replace(self, settings=settings_for(self.ref, self.settings))
            return hunt._compile_plan(folder) if compiles_only() else hunt._search(folder)

    def _search(self, folder: OutputFolder) -> Observation:
        summary = Summary(self.ref)
        check_kernel(summary, replace(self.settings, tries_edits=False), folder)
        found, doubts = [], []
        for finding in summary.findings:
            if doubt := doubt_about(finding.trial, self.ref, self.settings):
                doubts.append(doubt)
            else:
                causes = tuple(map(str, finding.diagnosis.causes))
                found.append(_found(finding.trial, finding.case_file, causes))
        if not (found or summary.judged) and summary.statuses[Status.REFUSED]:
            found += self._refusal(folder)
        if not found and (doubts or not summary.judged):
            raise UnavailableError([*doubts, *summary.gaps.values(), "no case was judged"][0])
        backend = next(iter(summary.backends), Backend(""))
        gaps = (f"{summary.statuses[s]:,} {s}: {in_brief(why)}" for s, why in summary.gaps.items())
        caveat = "; ".join(filter(None, (caveat_on(backend), *gaps)))
        return Observation(
            launches=summary.judged, ran_on=str(backend), found=tuple(found), caveat=caveat
        )

    def _refusal(self, folder: OutputFolder) -> Iterator[Found]:
        """To `check`, refusing all is no finding. Here it may be a compiler that has broken."""
        with self.settings.open(self.ref) as runner:
            trial = run_trial(runner, next(self._plainest(runner, runner.device)))
        is_refused = trial.verdict.status is Status.REFUSED
        if is_refused and not doubt_about(trial, self.ref, self.settings):
            yield _found(trial, folder.save_case(self.ref, trial), ())

    def _plainest(self, runner: IsolatedRunner, device: str) -> Iterator[Recipe]:
        """One case of each specialisation."""
        effort, seed = EFFORT[device], self.settings.seed
        for specialisation in plan_specialisations(runner.capabilities.forward, effort, seed):
            yield draw_recipes(runner.capabilities, specialisation, effort, 1, seed)[0]

    def _compile_plan(self, folder: OutputFolder) -> Observation:
        """The plainest case of each specialisation, for as long as a search would compile."""
        seconds, tried = 0.0, 0
        found: dict[str, Found] = {}
        gaps: list[str] = []
        with self.settings.open(self.ref) as runner:
            for recipe in self._plainest(runner, "cuda"):
                trial = compile_trial(runner, recipe)
                if trial.verdict.status is Status.NOT_RUN:
                    gaps.append(trial.verdict.detail)
                    continue
                tried, seconds = tried + 1, seconds + trial.compile_seconds
                if trial.verdict.status is not Status.PASS and trial.symptom not in found:
                    found[trial.symptom] = _found(trial, folder.save_case(self.ref, trial), ())
                if seconds >= COMPILE_RATIO * self.settings.budget:
                    break
        if gaps and not tried:
            raise UnavailableError(gaps[0])
        caveat = f"{len(gaps):,} not run: {in_brief(gaps[0])}" if gaps else ""
        return Observation(
            launches=tried, ran_on=COMPILE_ONLY, found=tuple(found.values()), caveat=caveat
        )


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


def _observed(runner: IsolatedRunner, trial: Trial) -> Observation:
    verdict = trial.verdict
    if verdict.status is Status.NOT_RUN:
        raise UnavailableError(verdict.detail)
    seen = Observation(launches=verdict.launches, ran_on=str(verdict.backend))
    if verdict.status is Status.PASS:
        return replace(seen, caveat=caveat_on(verdict.backend))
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
