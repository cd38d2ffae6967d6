"""Check one kernel: run its plan, search, record every trial, and shrink and save what fails."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from sparsecheck.files.known_failures import KnownFailure
from sparsecheck.properties.diagnosis import investigate
from sparsecheck.properties.diagnosis.findings import Excuses, Finding
from sparsecheck.properties.diagnosis.triage import Triage
from sparsecheck.properties.generate.large import (
    is_large_case,
    large_recipes,
    long_context_within,
)
from sparsecheck.properties.planning.examination import Examination
from sparsecheck.properties.planning.forecast import Forecast
from sparsecheck.properties.search.lanes import Batch, Lanes
from sparsecheck.properties.search.posing import NO_GRADIENTS
from sparsecheck.properties.search.quota import Quota
from sparsecheck.properties.search.shrinking import SHRINK_SECONDS
from sparsecheck.properties.search.timed import Search
from sparsecheck.properties.search.trial import Trial, run_saved, run_trial
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.run.lines import point_at
from sparsecheck.run.repairs import Repairs
from sparsecheck.run.reproducer import replaying_script, standalone_script
from sparsecheck.run.results import OutputFolder
from sparsecheck.run.stopping import TimeLimit
from sparsecheck.run.summary import Summary
from sparsecheck.run.timeline import note
from sparsecheck.run.workers.crew import Crew
from sparsecheck.run.workers.isolation import IsolatedRunner, Sandbox
from sparsecheck.run.workers.room import default_jobs
from sparsecheck.spec.coverage import Coverage
from sparsecheck.spec.errors import UnavailableError
from sparsecheck.spec.profiles import WHOLE, Profile, Shard
from sparsecheck.spec.verdict import Status, Verdict

OUT_OF_TIME = "--max-time ended the run"
_UNFINISHED = "the check did not finish"
_EDITS_FOR_BUDGET = 2  # a search for an edit gets that many times --budget


@dataclass(frozen=True)
class Settings:
    device: str | None = None
    budget: float = 30.0
    seed: int = 0
    timeout: float | None = None
    compile_timeout: float | None = None
    known: tuple[KnownFailure, ...] = ()
    large: bool = False
    profile: Profile | None = None  # fixed counts, in place of the budget
    shard: Shard = WHOLE
    jobs: int | None = 1  # None is as many as the machine has room for
    sandbox: Sandbox | None = None  # one that outlives this check
    searches_until: float = math.inf  # on the monotonic clock; later kernels need their plans
    tries_edits: bool = True

    @contextmanager
    def open(self, ref: KernelRef) -> Iterator[IsolatedRunner]:
        """By default in a worker of its own, so that no kernel can spoil another's verdicts."""
        if self.sandbox:
            yield self.sandbox.runner(ref)
            return
        with Sandbox(self.device, self.timeout, self.compile_timeout) as sandbox:
            yield sandbox.runner(ref)

    @contextmanager
    def lanes_for(self, runner: IsolatedRunner) -> Iterator[Lanes]:
        jobs = self.jobs or default_jobs(runner.device)
        note(f"{runner.ref.label} is loaded; jobs: {jobs}")
        if jobs == 1:
            yield Lanes(runner)
            return
        with closing(Crew(runner, jobs, self.timeout, self.compile_timeout)) as crew:
            crew.start()  # while the plan is packed
            yield crew


def check_kernel(
    summary: Summary,
    settings: Settings,
    folder: OutputFolder,
    on_progress: Callable[[], None] = lambda: None,
    on_finding: Callable[[Finding], None] = lambda finding: None,
) -> None:
    """Fills in `summary` as it goes, so that a run that is stopped can still be reported."""
    ref = summary.ref
    summary.coverage = Coverage(gaps=(_UNFINISHED,))
    try:
        with settings.open(ref) as runner, settings.lanes_for(runner) as lanes:
            _Check(runner, lanes, summary, settings, folder, on_progress, on_finding).run()
        note("all workers have stopped")
    except UnavailableError as error:
        summary.gaps[Status.NOT_RUN] = str(error)
        folder.record_gap(ref, str(error))


@dataclass
class _Check:
    isolated: IsolatedRunner
    lanes: Lanes
    summary: Summary
    settings: Settings
    folder: OutputFolder
    on_progress: Callable[[], None]
    on_finding: Callable[[Finding], None]

    def __post_init__(self) -> None:
        self.runner, settings = self.lanes.runner, self.settings
        self._examination = Examination(self.runner, settings.profile, settings.shard, self.lanes)
        self._generated: Search | Quota | None = None
        self.lanes.upcoming = self._upcoming
        note("the plan is packed")
        self._owes_more = True  # than the random search, which a pass can do without
        self._seconds_after_finding = 0.0
        self._excuses = Excuses(k for k in settings.known if k.kernel == self.summary.ref.label)
        self._triage = Triage(self.runner, self.summary.findings, self._investigate, self._excuses)
        seconds = _EDITS_FOR_BUDGET * settings.budget * settings.tries_edits
        self._repairs = Repairs(self.isolated, self.summary.findings, seconds, self.lanes.jobs)
        self._recorded: dict[Finding, tuple[list[str], KnownFailure | None, int]] = {}

    def run(self) -> None:
        self._cover(cut_short := _UNFINISHED)  # in case the process is killed
        try:
            self._take(self._examination.watched(self._saved()), are_shrunk=True)
            cut_short = self._plan() or self._search()
        except TimeLimit:
            cut_short = OUT_OF_TIME if self._owes_more else ""
            raise
        finally:
            self._cover(cut_short)
            if self.summary.coverage.is_whole and self.settings.shard == WHOLE:
                self.summary.stale = self._excuses.unused  # else the rest may meet them

    def _upcoming(self) -> Iterator[Batch]:
        yield from self._examination.batches
        if self.settings.profile or self.settings.budget:
            yield from self._next_search().upcoming()

    def _next_search(self) -> Search | Quota:
        """Lanes start on it during the plan. If that narrows the domain, they start anew."""
        settings, capabilities = self.settings, self._examination.capabilities
        if self._generated is None or self._generated.capabilities is not capabilities:
            terms = settings.seed, settings.shard, capabilities
            self._generated = (
                Quota(self.lanes, settings.profile, *terms)
                if settings.profile
                else Search(self.runner, settings.budget, *terms, self.lanes)
            )
        return self._generated

    def _cover(self, cut_short: str) -> None:
        self.summary.coverage = self._examination.coverage(cut_short)
        ref = replace(self.summary.ref, op=self.runner.capabilities.forward.op)
        self.folder.record_coverage(ref, self.summary.coverage)

    @property
    def _is_large(self) -> bool:
        profile, is_first_shard = self.settings.profile, self.settings.shard.number == 1
        of_profile = bool(profile and profile.large and self.runner.device == "cuda")
        return is_first_shard and (self.settings.large or of_profile)

    def _saved(self) -> Iterator[Trial]:
        """They have failed before. Missing gradients show only beside other cases."""
        capabilities, is_first_shard = self.runner.capabilities, self.settings.shard.number == 1
        for saved in list(self.folder.saved_cases(self.isolated.ref)) if is_first_shard else ():
            recipe = replace(saved.recipe, conventions=capabilities.conventions)
            is_due = self._is_large or not is_large_case(recipe)
            if is_due and not capabilities.violations(recipe) and saved.finding != NO_GRADIENTS:
                yield run_saved(self.runner, saved)

    def _plan(self) -> str:
        """Says why, if it is left unfinished."""
        examination, progress, settings = self._examination, self.summary.progress, self.settings
        forecast, resumed = Forecast(self.runner.capabilities), time.monotonic()
        self._show("plan", planned=len(examination.queue))
        for trial in examination.planned():
            seconds = time.monotonic() - resumed
            # With a finding the verdict stands, and more are sought only for the search's time.
            self._seconds_after_finding += seconds * self._has_failed
            forecast.add(trial)
            self._add(trial)
            if self._has_failed and self._is_spent:
                return "the plan was left after a finding"
            progress.done += 1
            left = forecast.seconds_for(examination.queue) / self.lanes.jobs
            progress.seconds_left = left + settings.budget
            self._show("plan", planned=progress.done + len(examination.queue) - 1)
            resumed = time.monotonic()
        note(f"the plan is over, after {self.summary.statuses.total():,} cases")
        if self._is_large:
            self._show("large cases")
            self._run_large()
        return ""

    @property
    def _has_failed(self) -> bool:
        return bool(self.summary.unexpected) and not self._excuses.could_pass(self.summary.findings)

    @property
    def _is_spent(self) -> bool:
        return not self.settings.profile and self._seconds_after_finding >= self.settings.budget

    def _run_large(self) -> None:
        self.lanes.dismiss()  # these take most of a GPU's memory
        recipes = list(large_recipes(self._examination.capabilities))
        emulated = next((backend for backend in self.summary.backends if backend.emulator), None)
        if (long := long_context_within(self._examination.capabilities)) and emulated:
            self._add(Trial(long, Verdict(Status.NOT_RUN, emulated, "a long context needs a GPU")))
        elif long:
            recipes.append(long)
        self._take(self._examination.watched(run_trial(self.runner, r) for r in recipes))

    def _search(self) -> str:
        settings, progress, search = self.settings, self.summary.progress, self._next_search()
        budget = settings.budget - self._seconds_after_finding
        self.lanes.upcoming = search.upcoming
        self._show("searching")
        if isinstance(search, Quota):
            progress.seconds_left = None
            self._take(self._examination.watched(search))
        elif budget > 0:
            self._owes_more, search.budget = False, budget
            for trial in self._examination.watched(search):
                self._add(trial)
                progress.seconds_left = max(0.0, budget - search.spent)
                self._show("searching")
                if time.monotonic() > settings.searches_until:
                    break
        self._owes_more = False
        note(f"the search is over, after {self.summary.statuses.total():,} cases in all")
        return ""

    def _take(self, trials: Iterator[Trial], *, are_shrunk: bool = False) -> None:
        for trial in trials:
            self._add(trial, is_shrunk=are_shrunk)
            self.on_progress()

    def _show(self, activity: str, planned: int | None = None) -> None:
        self.summary.progress.activity = activity
        self.summary.progress.planned = planned or self.summary.progress.planned
        self.on_progress()

    def _add(self, trial: Trial, *, is_shrunk: bool = False) -> None:
        self.folder.record(self.summary.ref, trial, of_a_check=True)
        self.summary.add(trial, self.runner.capabilities)
        if not trial.is_finding(self.runner.capabilities):
            return
        activity = self.summary.progress.activity
        self._show(f"examining: {trial.symptom}")
        try:
            self._triage.add(trial, is_shrunk=is_shrunk)
            self._place_other_symptoms()
        finally:
            self.summary.progress.activity = activity
            for finding in self.summary.findings:
                self._record(finding)

    def _investigate(self, finding: Finding) -> None:
        ref, folder, found = self.summary.ref, self.folder, finding.trial
        self._show(f"shrinking: {found.symptom}")
        finding.case_file = folder.save_case(ref, found)
        try:
            seconds = min(SHRINK_SECONDS, max(5.0, self.settings.budget))
            earlier = [each.diagnosis for each in self.summary.findings]
            finding.trial, finding.diagnosis = investigate(self.runner, found, seconds, earlier)
            if not finding.twin_among(self.summary.findings):
                self._show(f"trying edits: {found.symptom}")
                self._repairs.explain(finding, is_listed=self._excuses.lists(finding))
            unshrunk, twin = finding.case_file, finding.twin_among(self.summary.findings)
            finding.case_file = twin.case_file if twin else folder.save_case(ref, finding.trial)
            if unshrunk not in [other.case_file for other in self.summary.findings]:
                folder.discard(unshrunk)
            if twin:
                return
            script = standalone_script(self.isolated, finding.trial)
            script = script or replaying_script(folder.read(finding.case_file))
            finding.script = folder.write(f"{finding.case_file.stem}.py", script)
            finding.where = point_at(self.isolated, finding.trial)
        finally:  # as it was found, if the run is stopped meanwhile
            if not finding.twin_among(self.summary.findings):
                self._record(finding, found)

    def _place_other_symptoms(self) -> None:
        for finding in self.summary.findings:
            while finding.others:
                symptom, trial = finding.others.popitem()
                lines = (
                    line for line in point_at(self.isolated, trial) if line not in finding.where
                )
                finding.where_else += [f"as {symptom}: {line}" for line in lines]

    def _record(self, finding: Finding, found: Trial | None = None) -> None:
        """When it is new, and when it has gained a symptom or a line."""
        ref = self.summary.ref
        self._excuses.apply(finding)
        state = finding.symptoms, finding.expected, len(finding.where_else)
        earlier, self._recorded[finding] = self._recorded.get(finding), state
        if earlier is None:
            if not finding.case_file.name:
                finding.case_file = self.folder.save_case(ref, finding.trial)
            self.folder.record_finding(ref, finding, found)
            self.on_finding(finding)
        elif earlier != state:
            self.folder.record_symptoms(ref, finding)
            if earlier[1] and not finding.expected:
                self.on_finding(finding)
