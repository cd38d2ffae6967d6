"""Launch one case under NVIDIA's compute-sanitizer, in a process of its own."""

import os
import pickle
import shutil
import subprocess
import sys

from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import UnavailableError

_TIMEOUT = 900.0  # instrumented kernels are tens of times slower
_PREFIX = "========="
_LAUNCHED = "sparsecheck launched the case"
_LINES_SHOWN = 6
_OPTIONS = (
    *("--tool", "memcheck", "--report-api-errors", "no", "--show-backtrace", "no"),
    *("--padding", "4096"),  # or an overrun would land in the next allocation, and look legal
)
# So would guard bands and torch's pooled memory.
_ENVIRONMENT = {"SPARSECHECK_NO_GUARDS": "1", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}


def sanitize(ref: KernelRef, case: Case) -> list[str]:
    """The start of what memcheck found. Raises UnavailableError unless it really watched."""
    tool = shutil.which("compute-sanitizer")
    if tool is None:
        raise UnavailableError("--sanitize needs compute-sanitizer, from the CUDA toolkit")
    try:
        run = subprocess.run(
            [tool, *_OPTIONS, sys.executable, "-P", "-m", __name__],
            input=pickle.dumps((ref, case)),
            env=os.environ | _ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_TIMEOUT,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"compute-sanitizer gave no result in {_TIMEOUT:g} s") from None
    output = run.stdout.decode(errors="replace")
    lines = [
        line[len(_PREFIX) :].strip() for line in output.splitlines() if line.startswith(_PREFIX)
    ]
    start = next((n for n, line in enumerate(lines) if line.startswith("Invalid ")), None)
    if start is not None:
        return [line for line in lines[start : start + _LINES_SHOWN] if line]
    if _LAUNCHED not in output or "ERROR SUMMARY: 0 errors" not in lines:
        raise UnavailableError(f"compute-sanitizer did not finish: {output.strip()[-1000:]}")
    return []


def _launch_from_stdin() -> None:
    from sparsecheck.impls.adapter.launching import DirectRunner
    from sparsecheck.impls.loading import load_kernel

    ref, case = pickle.load(sys.stdin.buffer)
    launch = DirectRunner(*load_kernel(ref), "cuda").launch(case)
    print(launch.detail or _LAUNCHED)


if __name__ == "__main__":
    _launch_from_stdin()
