"""How long a user waits for whole commands, by the wall clock."""

import subprocess
import sys
import time
from pathlib import Path

from sparsecheck.bench.figures import Figure, at_most, wrong
from sparsecheck.bench.stopwatch import median_milliseconds
from sparsecheck.bench.surroundings import empty_caches, in_checkout, in_upstream, require_gpu
from sparsecheck.run.folders import FINDINGS, RESULTS
from sparsecheck.spec.errors import UnavailableError

_SPARSECHECK = sys.executable, "-m", "sparsecheck"
_POLL_SECONDS = 0.1


def help_text() -> list[Figure]:
    command = [*_SPARSECHECK, "--help"]
    taken = median_milliseconds(lambda: subprocess.run(command, capture_output=True, check=True), 7)
    return [at_most("sparsecheck --help", taken / 1000, 0.3, "s")]


def first_finding() -> list[Figure]:
    in_upstream("deepseek_nsa/example_tilelang_nsa_decode.py")
    found, shrunk = seconds_to_finding(f"{in_checkout('examples/tilelang_nsa.py')}:decode")
    return [
        at_most("first finding in the NSA decode example, cold", found, 30, "s"),
        at_most("  shrunk and diagnosed", shrunk, 90, "s"),
    ]


def seconds_to_finding(*arguments: str) -> tuple[float, float]:
    """Until `check` saves a failing case, and until it records the finding."""
    with empty_caches() as (out, environment), (out / "log").open("w") as log:
        started, command = time.monotonic(), [*_SPARSECHECK, "check", *arguments, "--out", str(out)]
        with subprocess.Popen(command, cwd=out, env=environment, stdout=log, stderr=log) as check:

            def seconds_until(pattern: str) -> float:
                while not any(out.glob(pattern)):
                    if check.poll() is not None and not any(out.glob(pattern)):
                        raise UnavailableError(f"nothing was found: {_last_line(out / 'log')}")
                    time.sleep(_POLL_SECONDS)
                return time.monotonic() - started

            try:
                return seconds_until("cases/*.json"), seconds_until(FINDINGS)
            finally:
                check.kill()  # its worker dies with it


def ci_profile() -> list[Figure]:
    require_gpu()
    job = in_checkout("ci/gpu-job")
    figures: list[Figure] = []
    with empty_caches() as (folder, environment):
        for name, goal in (("cold", 360), ("warm", 120)):
            settings = {"PYTHON": sys.executable, "OUT": str(folder / name)}
            started, measure = time.monotonic(), f"ci/gpu-job ci, {name}"
            run = subprocess.run(
                [job, "ci"], env=environment | settings, capture_output=True, text=True, check=False
            )
            if run.returncode:
                figures.append(wrong(measure, (run.stdout + run.stderr)[-2000:]))
                continue
            seconds = time.monotonic() - started
            checks = (folder / name / RESULTS).read_bytes().count(b"\n")
            figures.append(at_most(f"{measure}: {checks:,} checks", seconds, goal, "s"))
    return figures


def _last_line(path: Path) -> str:
    return path.read_text(errors="replace").strip().rpartition("\n")[2]
