"""What a worker on the CPU does for the search. Each takes its runner last."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

from sparsecheck.recipes.kernel import Launch, Repeats, Runner
from sparsecheck.run.repairs.containment import contained, limited_to
from sparsecheck.run.repairs.edit import Edit
from sparsecheck.run.repairs.ranking import Candidate, rank
from sparsecheck.run.repairs.recording import Record, Recorder
from sparsecheck.run.repairs.swapping import functions_of, kernel_files, swapped
from sparsecheck.run.stopping import TimeLimit
from sparsecheck.spec.case import Case
from sparsecheck.spec.sites import Line
from sparsecheck.spec.verdict import Backend, Status

_warm: list[Runner] = []


class Attempt(NamedTuple):
    launch: Launch
    seconds: float  # of the processor
    lines: frozenset[Line] = frozenset()  # of the kernel that ran, if it was traced


def attempt(
    case: Case,
    repeats: Repeats,
    edit: Edit | None,
    seconds: float,
    is_traced: bool,
    runner: Runner,
) -> Attempt:
    _warm_up(runner, case)
    started = time.process_time()
    with ExitStack() as stack:
        lines = stack.enter_context(_lines_run()) if is_traced else ()
        if edit:
            stack.enter_context(swapped(edit.routine, edit.routine.parse(edit)))
        try:
            with contained(is_edited=bool(edit)), limited_to(seconds):
                launch = runner.launch(case, repeats=repeats)
        except TimeLimit:
            launch = Launch(Status.HANG, Backend("cpu"))
    return Attempt(launch, time.process_time() - started, frozenset(lines))


def candidates(failing: Sequence[Case], passing: Sequence[Case], runner: Runner) -> list[Candidate]:
    _warm_up(runner, failing[0])
    recorder = Recorder([routine for file in kernel_files() for routine in functions_of(file)])

    def recorded(case: Case) -> Record:
        runner.launch(case)
        return recorder.take()

    with recorder.installed(), contained(is_edited=False):
        failed, passed = ([recorded(case) for case in cases] for cases in (failing, passing))
    return rank(recorder.sites, failed, passed)


def _warm_up(runner: Runner, case: Case) -> None:
    """A first launch imports the kernel's files. Other workers need the other cores."""
    if runner not in _warm:
        import torch

        _warm.append(runner)
        threadpool_limits(1)
        torch.set_num_threads(1)
        with contained(is_edited=False):
            runner.launch(case)


@contextmanager
def _lines_run() -> Iterator[set[Line]]:
    files, lines = kernel_files(), set[Line]()

    def note(frame: FrameType, event: str, _: Any) -> Any:
        if frame.f_code.co_filename not in files:
            return None
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return note

    earlier = sys.gettrace()
    sys.settrace(note)
    try:
        yield lines
    finally:
        sys.settrace(earlier)
