"""A whole `check` by the wall clock, with empty compile caches and then again."""

import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from sparsecheck.bench.figures import Figure, at_most, wrong
from sparsecheck.bench.surroundings import empty_caches, require_gpu
from sparsecheck.run.folders import RESULTS
from sparsecheck.spec.verdict import Status

_COLD_GOAL, _WARM_GOAL, _CASES_GOAL = 120, 60, 2000  # with 16 cores
_POLL_SECONDS = 0.1


def default_check() -> list[Figure]:
    require_gpu()
    return cold_and_warm("triton")


def cold_and_warm(*arguments: str) -> list[Figure]:
    with empty_caches() as (folder, environment):
        return [
            *_timed("cold", arguments, folder, environment, _COLD_GOAL),
            *_timed("warm", arguments, folder, environment, _WARM_GOAL, _CASES_GOAL),
        ]


def _timed(
    name: str,
    arguments: tuple[str, ...],
    folder: Path,
    environment: dict[str, str],
    goal: float,
    least_cases: int | None = None,
) -> list[Figure]:
    out, log = folder / name, folder / f"{name}.log"
    results = out / RESULTS
    command = [sys.executable, "-m", "sparsecheck", "check", *arguments, f"--out={out}"]
    started, measure = time.monotonic(), f"check {arguments[0]}, {name}"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output) as run,
    ):
        while run.poll() is None and not (results.exists() and results.stat().st_size):
            time.sleep(_POLL_SECONDS)
        first_case = time.monotonic() - started
    seconds = time.monotonic() - started
    if run.returncode:  # only a pass has judged its whole plan
        detail = log.read_text(errors="replace")[-2000:]
        return [wrong(measure, f"no pass, after {seconds:.0f} s: {detail}")]
    statuses = Counter(json.loads(line)["verdict"] for line in results.read_bytes().splitlines())
    cases = Figure("  cases judged", f"{statuses[Status.PASS]:,}")
    if least_cases:
        cases = cases._replace(
            goal=f"{least_cases:,}", reached=statuses[Status.PASS] >= least_cases
        )
    return [
        at_most(f"{measure}: the plan finished", seconds, goal, "s"),
        cases,
        Figure("  until the first case", f"{first_case:.1f} s"),
    ]
