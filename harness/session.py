"""Check one kernel: search, record every trial, and shrink and save what fails."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from sparsecheck.isolation import COMPILE_TIMEOUT, IsolatedRunner, Sandbox
from sparsecheck.properties.search import Search
from sparsecheck.properties.shrinking import SHRINK_SECONDS, shrink
from sparsecheck.properties.trial import Trial
from sparsecheck.results import OutputFolder
from sparsecheck.spec.domain import compile_key
from sparsecheck.spec.errors import UnavailableError
from sparsecheck.spec.kernel import Claims, KernelRef
from sparsecheck.spec.verdict import Backend, Status


@dataclass(frozen=True)
class Settings:
    device: str | None = None
    budget: float = 30.0
    seed: int = 0
    timeout: float | None = None
    compile_timeout: float = COMPILE_TIMEOUT

    @contextmanager
    def open(self, ref: KernelRef) -> Iterator[IsolatedRunner]:
        """A worker of its own, so that no kernel can spoil another's verdicts."""
        with Sandbox(self.device, self.timeout, self.compile_timeout) as sandbox:
            yield sandbox.runner(ref)


@dataclass
class Finding:
    trial: Trial
    case_file: Path
    cases: int = 1  # generated cases with this symptom


@dataclass
class Summary:
    """What is known of one kernel so far."""

    ref: KernelRef
    statuses: Counter[Status] = field(default_factory=Counter)
    backends: Counter[Backend] = field(default_factory=Counter)
    worst: dict[str, float] = field(default_factory=dict)
    signatures: set[Hashable] = field(default_factory=set)
    findings: dict[str, Finding] = field(default_factory=dict)
    gaps: dict[Status, str] = field(default_factory=dict)  # the first reason for each
    spent: float = 0.0
    activity: str = "starting"

    @property
    def judged(self) -> int:
        return self.statuses.total() - self.statuses[Status.REFUSED] - self.statuses[Status.NOT_RUN]

    def add(self, trial: Trial, claims: Claims) -> None:
        verdict = trial.verdict
        self.statuses[verdict.status] += 1
        if verdict.status in (Status.REFUSED, Status.NOT_RUN):
            self.gaps.setdefault(verdict.status, verdict.detail)
            return
        self.backends[verdict.backend] += 1
        self.signatures.add(compile_key(claims.forward, trial.recipe))
        for name, comparison in verdict.comparisons.items():
            self.worst[name] = max(comparison.share, self.worst.get(name, 0.0))


def check_kernel(
    summary: Summary,
    settings: Settings,
    folder: OutputFolder,
    on_progress: Callable[[], None],
    on_finding: Callable[[Finding], None],
) -> None:
    """Fills in `summary` as it goes, so that an interrupted run can still be reported."""
    ref = summary.ref
    try:
        with settings.open(ref) as runner:
            search = Search(runner, settings.budget, settings.seed)
            summary.activity = "compiling"
            on_progress()
            for trial in search:
                folder.record(ref, trial)
                summary.add(trial, runner.claims)
                summary.spent, summary.activity = search.spent, "searching"
                if trial.is_finding(runner.claims) and trial.symptom in summary.findings:
                    summary.findings[trial.symptom].cases += 1
                elif trial.is_finding(runner.claims):
                    finding = Finding(trial, folder.save_case(ref, trial))
                    summary.findings[trial.symptom] = finding
                    summary.activity = f"shrinking: {trial.symptom}"
                    on_progress()
                    seconds = min(SHRINK_SECONDS, max(5.0, settings.budget))
                    _replace_case(finding, shrink(runner, trial, seconds), ref, folder)
                    on_finding(finding)
                on_progress()
    except UnavailableError as error:
        summary.gaps[Status.NOT_RUN] = str(error)
        folder.record_gap(ref, str(error))


def _replace_case(finding: Finding, shrunk: Trial, ref: KernelRef, folder: OutputFolder) -> None:
    """The first file was there in case shrinking was interrupted."""
    first = finding.case_file
    finding.trial, finding.case_file = shrunk, folder.save_case(ref, shrunk)
    if finding.case_file != first:
        first.unlink()


def exit_status(summaries: list[Summary]) -> int:
    if any(summary.findings for summary in summaries):
        return 1
    return 0 if any(summary.judged for summary in summaries) else 3
