"""The GPUs that this process may use, from NVML. Asking torch would cost a CUDA context."""

import contextlib
import os
from typing import NamedTuple

GIB_FOR_A_WORKER = 4.0  # a CUDA context, and the largest case outside the large cases


class Gpu(NamedTuple):
    selector: str  # its entry in CUDA_VISIBLE_DEVICES
    name: str = ""
    driver: str = ""
    free_gib: float | None = None  # unknown for a MIG slice


def visible_gpus() -> list[Gpu]:
    by_index = {str(index): gpu for index, gpu in enumerate(_installed_gpus())}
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


def _installed_gpus() -> list[Gpu]:
    """Empty without a working driver."""
    import pynvml  # here, since the pytest plugin loads this module in every suite

    def describe(device: object) -> Gpu:
        uuid, name = pynvml.nvmlDeviceGetUUID(device), pynvml.nvmlDeviceGetName(device)
        free_gib = None
        with contextlib.suppress(pynvml.NVMLError):  # refused under MIG, or with unified memory
            free_gib = pynvml.nvmlDeviceGetMemoryInfo(device).free / 2**30
        return Gpu(uuid, name, pynvml.nvmlSystemGetDriverVersion(), free_gib)

    try:
        pynvml.nvmlInit()
        try:
            indices = range(pynvml.nvmlDeviceGetCount())
            return [describe(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in indices]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []
