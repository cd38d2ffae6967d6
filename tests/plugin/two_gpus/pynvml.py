"""Stands in for NVML on a machine with two GPUs."""

from types import SimpleNamespace

_DEVICES = (
    SimpleNamespace(uuid="GPU-aaa", free=13 * 2**30),
    SimpleNamespace(uuid="GPU-bbb", free=5 * 2**30),
)


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlShutdown():
    pass


def nvmlSystemGetDriverVersion():
    return "580.1"


def nvmlDeviceGetCount():
    return len(_DEVICES)


def nvmlDeviceGetHandleByIndex(index):
    return _DEVICES[index]


def nvmlDeviceGetUUID(device):
    return device.uuid


def nvmlDeviceGetName(device):
    return "NVIDIA H100"


def nvmlDeviceGetMemoryInfo(device):
    return device
