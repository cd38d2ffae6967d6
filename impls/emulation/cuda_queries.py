"""What a kernel's wrapper asks of its GPU before a launch. The answers are an H100's."""

from types import SimpleNamespace
from typing import Any

import torch

_MULTIPROCESSORS, _REGISTERS, _WARP = 132, 65_536, 32
# A small GPU's. A CPU tensor has no device index, and a wrapper that cannot look its device up
# assumes little. With more, it would choose other tiles than it does where it asks for device 0.
_SHARED_BYTES = 101_376


class _Answers(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"only a real GPU has {name}")


def answer_for_torch() -> None:
    """`torch.cuda.is_available()` stays false, and no tensor is a CUDA tensor."""

    def select_nothing(self: Any, device: Any) -> None:
        self.idx = self.prev_idx = -1

    properties = _Answers(
        name="CPU",
        major=9,
        minor=0,
        multi_processor_count=_MULTIPROCESSORS,
        shared_memory_per_block_optin=_SHARED_BYTES,
        regs_per_multiprocessor=_REGISTERS,
        warp_size=_WARP,
    )
    cuda: Any = torch.cuda
    cuda.device.__init__ = select_nothing
    vars(torch.cpu).setdefault("device", cuda.device)  # for those that go by Triton's target
    cuda.current_device = lambda: 0
    cuda.synchronize = lambda device=None: None
    cuda.get_device_properties = lambda device=None: properties  # the name and capability too


def triton_driver(target: Any) -> SimpleNamespace:
    properties = {
        "multiprocessor_count": _MULTIPROCESSORS,
        "max_shared_mem": _SHARED_BYTES,
        "max_num_regs": _REGISTERS,
        "warpSize": _WARP,
    }
    return _Answers(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device=None: 0,
        get_active_torch_device=lambda: torch.device("cpu"),
        utils=_Answers(get_device_properties=lambda device: properties),
    )
