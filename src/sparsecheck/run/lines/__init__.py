"""Point at the kernel's line that strayed or made a NaN, or at the region never written."""

from contextlib import AbstractContextManager, nullcontext, suppress

from sparsecheck.impls.emulation.provenance import INTERPRETER
from sparsecheck.properties.search.posing import specialisation_of
from sparsecheck.properties.search.trial import Trial
from sparsecheck.run.lines.failure import WrongValues, failure_of
from sparsecheck.run.lines.interpreted import Tracing
from sparsecheck.run.lines.sanitized import sanitized_lines
from sparsecheck.run.lines.unwritten import unwritten_region
from sparsecheck.run.workers.isolation import IsolatedRunner, Sandbox
from sparsecheck.spec.errors import InputError, UnavailableError
from sparsecheck.spec.verdict import Status

_MOST_LINES = 3


def point_at(runner: IsolatedRunner, trial: Trial) -> tuple[str, ...]:
    """Sentences for a finding. There are none unless an experiment bears them out."""
    if (failure := failure_of(trial)) is None:
        return ()
    region = unwritten_region(failure) if isinstance(failure, WrongValues) else ""
    lines: list[str] = []
    # A kernel for a GPU may not even load without one.
    with suppress(TimeoutError, InputError, UnavailableError):
        if may_be_triton(runner, trial):
            with _on_the_cpu(runner) as sandbox:
                for line in Tracing(sandbox, runner.ref).lines(failure):
                    lines.append(line)  # each stands, even if the time runs out
    if runner.device == "cuda" and not lines and not region:
        with suppress(UnavailableError):
            lines += sanitized_lines(runner, failure, specialisation_of(runner, trial.recipe))
    lines = list(dict.fromkeys(lines))[:_MOST_LINES]
    return (*lines, region) if region else tuple(lines)


def may_be_triton(runner: IsolatedRunner, trial: Trial) -> bool:
    if runner.device == "cpu" and trial.verdict.status is not Status.CRASH:
        return trial.verdict.backend.emulator == INTERPRETER
    return runner.sandbox.has_imported(runner.ref, "triton")


def _on_the_cpu(runner: IsolatedRunner) -> AbstractContextManager[Sandbox]:
    return nullcontext(runner.sandbox) if runner.device == "cpu" else Sandbox("cpu")
