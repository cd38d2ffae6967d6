"""Stands in for vLLM's optional import of Triton."""

import triton
import triton.language as tl

__all__ = ["tl", "triton"]
