"""Stands in for vLLM's optional import of Triton."""

import math

import triton
import triton.language as tl
import triton.language.extra.libdevice as tldevice

__all__ = ["LOG2E", "LOGE2", "tl", "tldevice", "triton"]

LOG2E, LOGE2 = math.log2(math.e), math.log(2)


def use_tensor_descriptor(*_tensors: object) -> bool:
    return False


tensor_descriptor_compatible = use_tensor_descriptor
