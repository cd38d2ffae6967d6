"""Check one kernel: search, record every trial, and shrink and save what fails."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from sparsecheck.isolation import COMPILE_TIMEOUT, IsolatedRunner, Sandbox
from sparsecheck.properties.diagnosis import investigate
from sparsecheck.properties.findings import Finding, same_finding
from sparsecheck.properties.large import is_of_large_tier, large_recipes, long_context_within
from sparsecheck.properties.quota import profile_trials
from sparsecheck.properties.search import Search
from sparsecheck.properties.shrinking import SHRINK_SECONDS
from sparsecheck.properties.trial import Trial, run_trial
from sparsecheck.reproducer import reproducer
from sparsecheck.results import OutputFolder
from sparsecheck.spec.domain import compile_key
from sparsecheck.spec.errors import UnavailableError
from sparsecheck.spec.kernel import Claims, KernelRef
from sparsecheck.spec.known_failures import KnownFailure
from sparsecheck.spec.profiles import WHOLE, Profile, Shard
from sparsecheck.spec.verdict import Backend, SampleSize, Status, Verdict

INTERRUPTED = 130  # the exit status after Ctrl-C


@dataclass(frozen=True)
class Settings:
    device: str | None = None
    budget: float = 30.0
    seed: int = 0
    timeout: float | None = None
    compile_timeout: float = COMPILE_TIMEOUT
    known: tuple[KnownFailure, ...] = ()
    large: bool = False
    profile: Profile | None = None  # fixed counts, in place of the budget
    shard: Shard = WHOLE
    sandbox: Sandbox | None = None  # one that outlives this check

    @contextmanager
    def open(self, ref: KernelRef) -> Iterator[IsolatedRunner]:
        """By default in a worker of its own, so that no kernel can spoil another's verdicts."""
        if self.sandbox:
            yield self.sandbox.runner(ref)
            return
        with Sandbox(self.device, self.timeout, self.compile_timeout) as sandbox:
            yield sandbox.runner(ref)


@dataclass
class Summary:
    """What is known of one kernel so far."""

    ref: KernelRef
    statuses: Counter[Status] = field(default_factory=Counter)
    backends: Counter[Backend] = field(default_factory=Counter)
    worst: dict[str, float] = field(default_factory=dict)
    signatures: set[Hashable] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)
    stale: list[KnownFailure] = field(default_factory=list)  # listed, and no longer failing
    relations: Counter[str] = field(default_factory=Counter)
    gaps: dict[Status, str] = field(default_factory=dict)  # the first reason for each
    samples: list[SampleSize] = field(default_factory=list)
    undecided: int = 0  # cases in which a near-tie left elements without a budget
    ops: set[str] = field(default_factory=set)
    spent: float = 0.0
    activity: str = "starting"

    @property
    def judged(self) -> int:
        return self.statuses.total() - self.statuses[Status.REFUSED] - self.statuses[Status.NOT_RUN]

    @property
    def off_the_gpu(self) -> str:
        """Why some case did not run on a GPU, if any did not."""
        emulated = (f"it ran on {b}" for b in self.backends if b.emulator or b.device == "cpu")
        nothing = "" if self.judged else "no case was judged"
        return self.gaps.get(Status.NOT_RUN) or next(emulated, nothing)

    def add(self, trial: Trial, claims: Claims) -> None:
        verdict = trial.verdict
        self.statuses[verdict.status] += 1
        self.ops.add(trial.recipe.op)
        if verdict.status in (Status.REFUSED, Status.NOT_RUN):
            self.gaps.setdefault(verdict.status, verdict.detail)
            return
        self.backends[verdict.backend] += 1
        self.samples += [verdict.sampled] if verdict.sampled else []
        self.undecided += any(comparison.undecided for comparison in verdict.comparisons.values())
        self.relations.update([trial.relation] if trial.relation else [])
        self.signatures.add(compile_key(claims.forward, trial.recipe))
        for name, comparison in verdict.comparisons.items():
            self.worst[name] = max(comparison.share, self.worst.get(name, 0.0))


def check_kernel(
    summary: Summary,
    settings: Settings,
    folder: OutputFolder,
    on_progress: Callable[[], None] = lambda: None,
    on_finding: Callable[[Finding], None] = lambda finding: None,
) -> None:
    """Fills in `summary` as it goes, so that an interrupted run can still be reported."""
    ref = summary.ref
    try:
        with settings.open(ref) as runner:
            summary.activity = "compiling"
            on_progress()
            for trial in _trials(runner, settings, folder, summary):
                folder.record(ref, trial)
                summary.add(trial, runner.claims)
                if trial.is_finding(runner.claims):
                    if earlier := same_finding(summary.findings, trial):
                        earlier.cases += 1
                    else:
                        summary.activity = f"shrinking: {trial.symptom}"
                        on_progress()
                        _investigate(runner, trial, summary, settings, folder, on_finding)
                summary.activity = "searching"
                on_progress()
    except UnavailableError as error:
        summary.gaps[Status.NOT_RUN] = str(error)
        folder.record_gap(ref, str(error))
    if summary.judged and settings.shard == WHOLE:  # another shard may meet the rest
        met = {finding.expected for finding in summary.findings}
        summary.stale = [k for k in settings.known if k.kernel == ref.label and k not in met]


def _trials(
    runner: IsolatedRunner, settings: Settings, folder: OutputFolder, summary: Summary
) -> Iterator[Trial]:
    """Saved cases first, since they have failed before, then new ones."""
    is_first_shard, profile = settings.shard.number == 1, settings.profile
    is_large = settings.large or bool(profile and profile.large and runner.device == "cuda")
    for saved in list(folder.saved_cases(runner.ref)) if is_first_shard else ():
        recipe = replace(saved.recipe, conventions=runner.claims.conventions)
        if not runner.claims.violations(recipe) and (is_large or not is_of_large_tier(recipe)):
            yield run_trial(runner, recipe, saved.launches, saved.relation)
    if profile:
        yield from profile_trials(runner, profile, settings.seed, settings.shard)
    else:
        search = Search(runner, settings.budget, settings.seed, settings.shard)
        for trial in search:
            summary.spent = search.spent
            yield trial
    if is_large and is_first_shard:
        yield from (run_trial(runner, recipe) for recipe in large_recipes(runner.claims))
        yield from _long_context(runner, summary)


def _long_context(runner: IsolatedRunner, summary: Summary) -> Iterator[Trial]:
    if recipe := long_context_within(runner.claims):
        if emulated := next((backend for backend in summary.backends if backend.emulator), None):
            yield Trial(recipe, Verdict(Status.NOT_RUN, emulated, "a long context needs a GPU"))
        else:
            yield run_trial(runner, recipe)


def _investigate(
    runner: IsolatedRunner,
    found: Trial,
    summary: Summary,
    settings: Settings,
    folder: OutputFolder,
    on_finding: Callable[[Finding], None],
) -> None:
    ref = summary.ref
    # Saved at once, in case shrinking is interrupted.
    finding = Finding(found, folder.save_case(ref, found))
    summary.findings.append(finding)
    seconds = min(SHRINK_SECONDS, max(5.0, settings.budget))
    finding.trial, finding.diagnosis = investigate(runner, found, seconds)
    unshrunk, finding.case_file = finding.case_file, folder.save_case(ref, finding.trial)
    if unshrunk not in [other.case_file for other in summary.findings]:
        folder.discard(unshrunk)
    if script := reproducer(ref, finding.trial, is_adapter=runner.claims.declared):
        finding.script = folder.write(f"{finding.case_file.stem}.py", script)
    known = (
        k
        for k in settings.known
        if k.matches(ref.label, found.symptom, finding.diagnosis.explanations)
    )
    finding.expected = next(known, None)
    folder.record_finding(ref, finding, found)
    on_finding(finding)


def exit_status(summaries: list[Summary], *, requires_gpu: bool = False) -> int:
    if any(not finding.expected for summary in summaries for finding in summary.findings):
        return 1
    if requires_gpu and any(summary.off_the_gpu for summary in summaries):
        return 3
    return 0 if any(summary.judged for summary in summaries) else 3
