"""How far a check has come, and the time left: a bar on a terminal, or lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from sparsecheck.reports.report import count
from sparsecheck.reports.terminal import plain, print_text
from sparsecheck.run.summary import Summary

_LOG_EVERY = 30.0  # seconds


@contextmanager
def progress_shown(console: Console, summary: Summary) -> Iterator[Callable[[], None]]:
    """Yields a function that redraws it from the summary."""
    name = TextColumn("{task.description}", markup=False)
    state = TextColumn("{task.fields[state]}", markup=False)
    columns = name, BarColumn(bar_width=20), TimeElapsedColumn(), state
    began = logged = time.monotonic()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(plain(summary.ref.label).plain, total=None, state="starting")

        def redraw() -> None:
            nonlocal logged
            elapsed, left = time.monotonic() - began, summary.progress.seconds_left
            total = None if left is None else elapsed + left
            bar.update(task, completed=elapsed, total=total, state=describe_progress(summary))
            if not console.is_terminal and time.monotonic() - logged >= _LOG_EVERY:
                logged = time.monotonic()
                print_text(
                    Console(stderr=True), f"{summary.ref.label}: {describe_progress(summary)}"
                )

        yield redraw


def describe_progress(summary: Summary) -> str:
    progress = summary.progress
    doing = f"{progress.activity}, {count(summary.statuses.total(), 'case')}"
    if progress.activity == "plan":
        doing = f"plan, {progress.done:,} of {count(progress.planned, 'case')}"
    if progress.seconds_left is None:
        return doing
    minutes, seconds = divmod(round(progress.seconds_left), 60)
    return f"{doing}, about {minutes}:{seconds:02} left"
