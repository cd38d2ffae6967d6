"""The `watch` command, and `replay` of a case that it saved. Each returns the exit status."""

import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from sparsecheck.files.case_file import SavedCase
from sparsecheck.properties.diagnosis.findings import Finding
from sparsecheck.properties.search.trial import run_saved
from sparsecheck.reports import terminal
from sparsecheck.reports.merging import gather_ranks
from sparsecheck.reports.writing import report_on_run
from sparsecheck.run.reproducer import replaying_script, standalone_script
from sparsecheck.run.results import OutputFolder
from sparsecheck.run.runs import FINISHED, INTERRUPTED, begin_run, end_run, now
from sparsecheck.run.session import Settings
from sparsecheck.run.stopping import INTERRUPTED_STATUS
from sparsecheck.spec.errors import InputError, invalid
from sparsecheck.spec.verdict import Status
from sparsecheck.watching.on_import import environment_for
from sparsecheck.watching.orders import Orders
from sparsecheck.watching.shrinking import investigate_call

_GRACE = 5.0  # seconds for a command to end by itself: Ctrl-C has reached it too


def watch(orders: Orders, command: list[str]) -> int:
    from sparsecheck.watching.dialects import dialect_of  # it imports torch

    dialect_of(orders.like)
    out, started = Path(orders.out), now()
    orders = replace(orders, function=_findable(orders, command), out=str(out.resolve()))
    begin_run(out, started)
    how = "could not start its command"
    try:
        how = _run(command, environment_for(replace(orders, started=started)))
    finally:
        gather_ranks(out, started)
        end_run(out, started, how)
        report = report_on_run(out, started, has_plots=how != INTERRUPTED, owes_all_shares=True)
    console = Console()
    if not report.tally.kernels:
        terminal.print_text(console, f"No call of {orders.function} was seen.")
    terminal.print_report(console, report, out)
    return INTERRUPTED_STATUS if how == INTERRUPTED else report.exit_status


def _findable(orders: Orders, command: list[str]) -> str:
    """From any folder. A process is watched from when it imports the function."""
    file = Path(orders.source).expanduser().resolve()
    is_the_script = file.suffix == ".py" and any(Path(word).resolve() == file for word in command)
    if is_the_script or orders.source == "__main__":
        raise InputError(
            f"{orders.name} is in the script itself; expected a function that it imports, "
            f'or `with sparsecheck.watch("__main__:{orders.name}", ...)` in the script'
        )
    if not orders.source.endswith(".py"):
        return orders.function
    if not file.is_file():
        raise invalid("path", orders.source, "an existing .py file")
    return f"{file}:{orders.name}"


def _run(command: list[str], environment: dict[str, str]) -> str:
    """How the run ended."""
    try:
        process = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise invalid("the command", command[0], f"a program ({error.strerror})") from None
    try:
        status = process.wait()
    except KeyboardInterrupt:
        try:
            process.wait(_GRACE)
        except subprocess.TimeoutExpired:
            process.terminate()
            process.wait()
        return INTERRUPTED
    return f"was ended by its command, with status {status}" if status else FINISHED


def replay(saved: SavedCase, settings: Settings, folder: OutputFolder | None) -> int:
    """A call is as large as its model made it, so it is shrunk too."""
    ref, console = saved.kernel, Console()
    with settings.open(ref) as runner:
        found = run_saved(runner, saved)
        terminal.print_trial(console, ref.label, found)
        terminal.print_lines(console, "from", [str(saved.origin)])
        if folder:
            folder.record(ref, found, origin=saved.origin)
        if not found.is_finding(runner.capabilities):
            return 0 if found.verdict.status is Status.PASS else 3
        smallest, diagnosis = investigate_call(runner, found, settings.budget)
        script = standalone_script(runner, smallest) if folder else None
    if smallest.recipe != found.recipe:
        terminal.print_trial(console, "shrunk", smallest)
    terminal.print_diagnosis(console, diagnosis)
    if folder is None:
        terminal.print_lines(console, "to keep", ["add --out DIR, for its case file and a script"])
        return 1
    file = folder.save_case(ref, smallest)
    written = folder.write(f"{file.stem}.py", script or replaying_script(folder.read(file)))
    folder.record_finding(ref, Finding(smallest, file, diagnosis, written), found, saved.origin)
    terminal.print_lines(console, "replay", [f"sparsecheck replay {shlex.quote(str(file))}"])
    terminal.print_lines(console, "script", [str(written)])
    return 1
