"""Stands in for SGLang's description of the GPU. Without one, kernels take Hopper's tiles."""

from typing import NamedTuple

import torch


class _Arch(NamedTuple):
    capability: tuple[int, int] = 9, 0
    num_sms: int = 132

    def is_sm(self, *version: int) -> bool:
        return self.capability[: len(version)] == version

    def is_sm_at_least(self, *version: int) -> bool:
        return self.capability >= version


def current_arch() -> _Arch:
    if not torch.cuda.is_available():
        return _Arch()
    gpu = torch.cuda.get_device_properties()
    return _Arch((gpu.major, gpu.minor), gpu.multi_processor_count)
