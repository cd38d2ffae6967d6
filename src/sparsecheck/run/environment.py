"""What a result depends on besides the kernel and the case. It imports no tensor framework."""

import contextlib
import functools
import platform
import re
import subprocess
from importlib import metadata

from sparsecheck.run.workers.gpus import visible_gpus

_PACKAGES = "sparsecheck", "torch", "triton", "tilelang", "apache-tvm-ffi", "fla-core", "numpy"


@functools.cache
def describe_environment() -> dict[str, str]:
    """Whatever is absent is left out."""
    gpus = visible_gpus()
    nvcc = re.search(r"V(\d[\d.]+)", _tool_output("nvcc", "--version"))
    facts = {
        "GPU": ", ".join(dict.fromkeys(gpu.name for gpu in gpus if gpu.name)),
        "driver": next((gpu.driver for gpu in gpus), ""),
        "nvcc": nvcc[1] if nvcc else "",
        "system": " ".join((platform.system(), platform.machine(), *platform.libc_ver())).strip(),
        "Python": platform.python_version(),
    }
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    facts["commit"] = _tool_output("git", "describe", "--always", "--dirty", "--exclude=*")
    return {key: value for key, value in facts.items() if value}


def _tool_output(*command: str) -> str:
    """Empty if the tool is missing or fails."""
    try:
        run = subprocess.run(command, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return run.stdout.decode(errors="replace").strip()
