"""Run a command of ours again under NVIDIA's compute-sanitizer."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from sparsecheck.spec.errors import UnavailableError

_PREFIX = "========="
_LINES_SHOWN = 8


def sanitize(arguments: list[str]) -> tuple[int, list[str]]:
    """The command's exit status, and the start of what memcheck found."""
    tool = shutil.which("compute-sanitizer")
    if tool is None:
        raise UnavailableError("--sanitize needs compute-sanitizer, from the CUDA toolkit")
    # Both guard bands and torch's pooled memory would make an overrun look legal.
    environment = {"SPARSECHECK_NO_GUARDS": "1", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        options = "--tool=memcheck", "--target-processes=all", "--report-api-errors=no"
        command = [tool, *options, "--show-backtrace=no", f"--log-file={log}", sys.executable]
        run = subprocess.run(
            [*command, "-m", "sparsecheck", *arguments], env=os.environ | environment, check=False
        )
        report = log.read_text(errors="replace") if log.exists() else ""
    lines = [line.removeprefix(_PREFIX).strip() for line in report.splitlines()]
    start = next((n for n, line in enumerate(lines) if line.startswith("Invalid ")), None)
    if start is not None:
        return run.returncode, [line for line in lines[start : start + _LINES_SHOWN] if line]
    if not report or "not supported" in report:
        raise UnavailableError(f"compute-sanitizer did not run: {report.strip() or 'no report'}")
    return run.returncode, []
