"""The GPUs that this process may use, from nvidia-smi. Asking torch would cost a CUDA context."""

import os
import subprocess
from typing import NamedTuple

GIB_FOR_A_WORKER = 4.0  # a CUDA context, and the largest case outside the large tier
_FIELDS = "index", "uuid", "name", "driver_version", "memory.free"


class Gpu(NamedTuple):
    selector: str  # its entry in CUDA_VISIBLE_DEVICES
    name: str = ""
    driver: str = ""
    free_gib: float | None = None  # unknown for a MIG slice


def visible_gpus() -> list[Gpu]:
    query = f"--query-gpu={','.join(_FIELDS)}", "--format=csv,noheader,nounits"
    rows = [line.split(", ") for line in tool_output("nvidia-smi", *query).splitlines()]
    by_index = {
        index: Gpu(uuid, name, driver, int(free) / 1024 if free.isdecimal() else None)
        for index, uuid, name, driver, free in (row for row in rows if len(row) == len(_FIELDS))
    }
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return list(by_index.values())
    visible = []
    for selector in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        by_uuid = (gpu for gpu in by_index.values() if gpu.selector.startswith(selector or "?"))
        gpu = by_index.get(selector) or next(by_uuid, None)
        if gpu is None and not selector.startswith("MIG-"):
            break  # CUDA ignores everything from the first entry that names no GPU
        visible.append((gpu or Gpu(selector))._replace(selector=selector))
    return visible


def worker_slots(gpus: list[Gpu], most: int, gib_each: float = GIB_FOR_A_WORKER) -> list[str]:
    """A selector for each worker that fits, up to `most`, taking the GPUs in turn."""
    rooms = {g.selector: most if g.free_gib is None else g.free_gib // gib_each for g in gpus}
    slots = [selector for turn in range(most) for selector, room in rooms.items() if turn < room]
    roomiest = sorted(gpus, key=lambda gpu: gpu.free_gib or 0.0)[-1:]
    return slots[:most] or [gpu.selector for gpu in roomiest]


def tool_output(*command: str) -> str:
    """Empty if the tool is missing or fails."""
    try:
        run = subprocess.run(command, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return run.stdout.decode(errors="replace").strip()
