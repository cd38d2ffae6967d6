"""Stands in for vLLM's platform: an NVIDIA GPU, or none."""

import torch


class _Platform:
    def is_cuda(self) -> bool:
        return torch.cuda.is_available()

    is_cuda_alike = is_cuda

    def is_rocm(self) -> bool:
        return False

    def is_xpu(self) -> bool:
        return False

    def is_device_capability_family(self, capability: int) -> bool:
        return self.is_cuda() and torch.cuda.get_device_capability()[0] == capability // 10

    def has_device_capability(self, capability: int) -> bool:
        return self.is_cuda() and torch.cuda.get_device_capability() >= divmod(capability, 10)

    def is_arch_support_pdl(self) -> bool:
        return self.has_device_capability(90)

    def fp8_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn


current_platform = _Platform()
