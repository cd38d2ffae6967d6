"""What each command does, once its flags are read. Each returns the exit status."""

import functools
import importlib.util
from dataclasses import replace
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from sparsecheck import display
from sparsecheck.properties.trial import run_trial
from sparsecheck.results import OutputFolder
from sparsecheck.session import Settings, Summary, check_kernel, exit_status
from sparsecheck.spec.case_file import read_case
from sparsecheck.spec.catalogue import BUILT_IN
from sparsecheck.spec.conventions import CONVENTION_CHOICES
from sparsecheck.spec.dimensions import DIMENSIONS, format_options
from sparsecheck.spec.kernel import KernelRef
from sparsecheck.spec.verdict import Status

INTERRUPTED = 130


def check(refs: list[KernelRef], settings: Settings, out: Path) -> int:
    console, folder = Console(), OutputFolder(out, settings.seed)
    summaries: list[Summary] = []
    try:
        for ref in refs:
            summaries.append(Summary(ref))
            on_finding = functools.partial(display.print_finding, console, ref.name)
            with display.progress_bar(console, summaries[-1], settings.budget) as redraw:
                check_kernel(summaries[-1], settings, folder, redraw, on_finding)
    except KeyboardInterrupt:
        console.print("Interrupted. The results so far are kept.")
        return INTERRUPTED
    finally:
        # Also after a later kernel's bad input: what was checked before it still counts.
        if any(summary.statuses or summary.gaps for summary in summaries):
            display.print_summaries(console, summaries)
    return exit_status(summaries)


def replay(case_file: Path, changes: KernelRef, settings: Settings, out: Path | None) -> int:
    """An empty name in `changes` keeps the file's kernel."""
    saved = read_case(case_file)
    ref = KernelRef(
        changes.name or saved.kernel.name,
        changes.like or saved.kernel.like,
        saved.kernel.domain | changes.domain,
        saved.kernel.conventions | changes.conventions,
    )
    with settings.open(ref) as runner:
        trial = run_trial(runner, replace(saved.recipe, conventions=runner.claims.conventions))
    if out is not None:
        OutputFolder(out, settings.seed).record(ref, trial)
    display.print_trial(Console(), ref.name, trial)
    if trial.is_finding(runner.claims):
        return 1
    return 0 if trial.verdict.status is Status.PASS else 3


def list_names() -> int:
    kernels = _table("kernel", "what it is", "here")
    for name, kernel in BUILT_IN.items():
        is_installed = importlib.util.find_spec(kernel.package) is not None
        kernels.add_row(name, kernel.summary, "installed" if is_installed else "not installed")
    domain = _table("--domain key", "meaning", "default", "also")
    for key, dimension in DIMENSIONS.items():
        others = tuple(word for word in dimension.words if word not in dimension.default)
        texts = (format_options(o).replace(",", ", ") for o in (dimension.default, others))
        domain.add_row(key, dimension.meaning, *texts)
    conventions = _table("--convention key", "default", "also")
    for key, (default, *alternatives) in CONVENTION_CHOICES.items():
        conventions.add_row(key, default, ", ".join(alternatives))
    Console().print(kernels, domain, conventions)
    return 0


def _table(key: str, *headers: str) -> Table:
    return Table(Column(key, no_wrap=True), *headers, box=box.SIMPLE_HEAD, pad_edge=False)
