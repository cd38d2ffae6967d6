"""How many lanes the machine has room for, and the GPU of each."""

import contextlib
import math
import os
from pathlib import Path

import psutil

from sparsecheck.run.workers.gpus import visible_gpus, worker_slots
from sparsecheck.spec.errors import invalid
from sparsecheck.spec.memory import memory_limit

BYTES_FOR_A_LANE = {"cuda": 3 * 2**29, "cpu": 2**30}  # its two processes, on light cases
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_SAMPLE_SECONDS = 0.1


def default_jobs(device: str) -> int:
    """SPARSECHECK_JOBS, or one in an xdist worker, or else what is free."""
    if given := os.environ.get("SPARSECHECK_JOBS", "").strip():
        if not given.isdecimal() or not int(given):
            raise invalid("SPARSECHECK_JOBS", given, "1 or more")
        return int(given)
    if "PYTEST_XDIST_WORKER" in os.environ:
        return 1
    most = max(1, min(_free_cores(), memory_limit() // BYTES_FOR_A_LANE[device]))
    return len(gpus_for(most, device)) or most


def gpus_for(lanes: int, device: str) -> list[str]:
    """A selector for each lane that fits. Another model of GPU might give other findings."""
    gpus = visible_gpus() if device == "cuda" else []
    return worker_slots([gpu for gpu in gpus if gpu.name == gpus[0].name], lanes)


def _free_cores() -> int:
    busy = psutil.cpu_percent(_SAMPLE_SECONDS, percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(busy))
    free = round(len(ours) - sum(busy[core] for core in ours if core < len(busy)) / 100)
    with contextlib.suppress(OSError, ValueError):  # "max" is no limit
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        free = min(free, math.ceil(quota / period))
    return free
