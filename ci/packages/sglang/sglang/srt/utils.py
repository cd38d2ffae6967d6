"""Stands in for SGLang's questions about the platform."""

from sglang.kernels.arch import current_arch


def is_hip() -> bool:
    return False


is_gfx95_supported = is_gfx1250_supported = is_hip


def get_device_core_count(_device: int = 0) -> int:
    return current_arch().num_sms
