"""Every operator in Triton. Without a GPU they run in Triton's interpreter."""

import os
import sys

import torch

# Triton reads this once, as it is imported.
if not torch.cuda.is_available() and "triton" not in sys.modules:
    os.environ.setdefault("TRITON_INTERPRET", "1")

from sparsecheck.impls.triton.decode import triton_decode
from sparsecheck.impls.triton.function import triton_nsa
from sparsecheck.impls.triton.masks import triton_mask1d, triton_mask2d, triton_simulate
from sparsecheck.impls.triton.pooling import triton_pooling

__all__ = [
    "triton_decode",
    "triton_mask1d",
    "triton_mask2d",
    "triton_nsa",
    "triton_pooling",
    "triton_simulate",
]
