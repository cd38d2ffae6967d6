"""A run that does not reach its end leaves no green report, no process and no temporary folder."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import python
from support.cli import QUICK, plain, run
from support.processes import is_running, wait_until

PLANNED = *QUICK, "--budget", "0"
CHECK = "-m", "sparsecheck", "check"
SUITE = f"""
def test_it(check_kernel):
    check_kernel({plain("hangs_on_long_input")!r}, like="nsa", domain={{"length": "50..70"}})
"""


@pytest.fixture(autouse=True)
def in_a_folder_with_a_green_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sparsecheck-out").mkdir()
    for name in ("report.html", "report.md", "junit.xml"):
        Path("sparsecheck-out", name).write_text("60 cases passed")


def reports():
    return [
        Path("sparsecheck-out", n).read_text() for n in ("report.html", "report.md", "junit.xml")
    ]


def stopped_in_a_launch(arguments, number):
    """The exit status, once the kernel's process has gone too."""
    Path("temporary").mkdir()
    environment = os.environ | {"PID_FILE": "pid", "TMPDIR": str(Path("temporary").resolve())}
    environment = {k: v for k, v in environment.items() if not k.startswith("PYTEST_XDIST")}
    # As a CI script's job may be, and whether or not the tests run under nohup.
    in_the_background = "env", "--ignore-signal=INT", "--default-signal=HUP"
    command = *in_the_background, sys.executable, *arguments
    with subprocess.Popen(command, env=environment) as process:
        wait_until(lambda: Path("pid").exists() and Path("pid").read_text())
        process.send_signal(number)
    wait_until(lambda: not is_running(int(Path("pid").read_text())), seconds=10)
    return process.returncode


def worker_folders():
    return [path for path in Path("temporary").glob("sparsecheck-*") if "locks" not in path.name]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_acts_as_ctrl_c_does(number):
    assert stopped_in_a_launch((*CHECK, plain("hangs_on_long_input"), *PLANNED), number) == 130
    assert all("No verdict: the run was interrupted" in text for text in reports())
    assert worker_folders() == []
    assert run("report", "sparsecheck-out").exit_code == 3


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_so_it_does_in_pytest(workers):
    Path("test_mine.py").write_text(SUITE)
    arguments = "-m", "pytest", workers, "--sparsecheck-profile=smoke", "-p", "no:cacheprovider"
    assert stopped_in_a_launch(arguments, signal.SIGTERM) == pytest.ExitCode.INTERRUPTED
    assert all("No verdict: the run was interrupted" in text for text in reports())
    assert worker_folders() == []


def test_a_killed_run_says_so():
    arguments = plain("hangs_on_long_input"), *PLANNED
    stopped_in_a_launch((*CHECK, *arguments), signal.SIGKILL)
    assert all("was killed" in text and "passed" not in text for text in reports())
    merged = run("report", "sparsecheck-out")
    assert (merged.exit_code, "was killed" in merged.output) == (3, True)
    assert run("report", "sparsecheck-out", "--baseline", "sparsecheck-out").exit_code == 3


def test_a_finished_run_makes_up_for_one_that_an_error_ended():
    assert run("check", plain("right"), *PLANNED, "--device", "tpu").exit_code == 2
    assert run("report", "sparsecheck-out").exit_code == 3
    assert run("check", plain("right"), *PLANNED).exit_code == 0
    assert run("report", "sparsecheck-out").exit_code == 0


def test_an_error_after_a_pass_is_in_every_report():
    assert run("check", plain("right"), "missing.py:f", *PLANNED).exit_code == 2
    assert all("was ended by an error" in text and "missing.py" in text for text in reports())
    assert run("report", "sparsecheck-out").exit_code == 3


def test_the_time_limit_holds_in_the_middle_of_a_launch():
    began = time.monotonic()
    outcome = python(
        *CHECK, plain("hangs_on_long_input"), plain("right"), *PLANNED, "--max-time=30"
    )
    assert time.monotonic() - began < 30
    assert outcome.returncode == 3
    for text in (outcome.stdout, *reports()):
        assert text.count("--max-time ended the run") == 2
    assert "not reached" in outcome.stdout


def test_a_time_limit_that_only_shortens_the_search_leaves_a_pass():
    outcome = python(*CHECK, plain("right"), *QUICK, "--max-time=40")
    assert (outcome.returncode, "holds for" in outcome.stdout) == (0, True)
    assert "plan," in outcome.stderr or "searching," in outcome.stderr
    assert " left" in outcome.stderr
