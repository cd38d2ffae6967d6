"""Workers on other machines, played by two socket servers on loopback."""

import contextlib
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT
from support.cli import plain, results, run
from support.processes import wait_until
from support.suites import outcomes, run_pytest


@pytest.fixture
def remote(tmp_path):
    """xdist's arguments for them. Each has a checkout of its own."""
    arguments = ["--dist", "load"]
    with contextlib.ExitStack() as servers:
        for checkout in (tmp_path / "first", tmp_path / "second"):
            shutil.copytree(ROOT / "tests", checkout / "tests")
            shutil.copy(ROOT / "pyproject.toml", checkout)
            log = checkout / "server.log"
            with socket.create_server(("127.0.0.1", 0)) as free:
                address = f"127.0.0.1:{free.getsockname()[1]}"
            command = sys.executable, "-u", "-m", "execnet.script.socketserver", address
            output = servers.enter_context(log.open("w"))
            server = servers.enter_context(subprocess.Popen(command, stdout=output))
            servers.callback(server.kill)
            wait_until(lambda log=log: "Entering Accept loop" in log.read_text())
            arguments += ["--tx", f"socket={address}//chdir={checkout}"]
        yield arguments


def test_the_suite_through_two_socket_workers_equals_a_single_run(remote, tmp_path):
    suite = (
        "-otestpaths=tests/crosscheck/test_implementations.py",
        "--sparsecheck-profile=smoke",
        "--cases=4",
    )
    alone = {"cwd": ROOT, "OMP_NUM_THREADS": "1"}  # as in a worker: threads change the last bits
    single = run_pytest(*suite, f"--sparsecheck-out={tmp_path / 'single'}", **alone)
    spread = run_pytest(*suite, *remote, "-v", f"--sparsecheck-out={tmp_path / 'spread'}", cwd=ROOT)
    assert (single.returncode, spread.returncode) == (0, 0), single.stdout + spread.stdout
    assert "[gw0]" in spread.stdout
    assert "[gw1]" in spread.stdout
    assert outcomes(tmp_path / "spread") == outcomes(tmp_path / "single")
    lines = results(tmp_path / "spread")
    assert len(lines) > 10
    assert len({line["run"]["started"] for line in lines}) == 1


def test_a_remote_finding_reaches_the_controller_with_its_files(remote, tmp_path):
    kernel = plain("sees_one_key_ahead")
    test = f"def test_it(check_kernel): check_kernel({kernel!r}, like='nsa', domain={{'group': 1}})"
    for machine in ("first", "second"):
        (tmp_path / machine / "test_mine.py").write_text(test)
    only_that = "-otestpaths=test_mine.py", "--sparsecheck-profile=smoke", "-k", "part1"
    suite = run_pytest(
        *remote, *only_that, f"--sparsecheck-out={tmp_path}/sparsecheck-out", cwd=ROOT
    )
    (case_file,) = Path(tmp_path, "sparsecheck-out", "cases").glob("*.json")
    assert f"sparsecheck replay {case_file}" in suite.stdout
    assert case_file.with_suffix(".py").exists()
    assert run("replay", case_file).exit_code == 1
