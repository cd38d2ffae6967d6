"""Stands in for vLLM's optional import of Triton, and the two constants beside it."""

import math

import triton
import triton.language as tl

LOG2E, LOGE2 = math.log2(math.e), math.log(2)

__all__ = ["LOG2E", "LOGE2", "tl", "triton"]
