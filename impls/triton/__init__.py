"""Selected-block attention in Triton. Without a GPU it runs in Triton's interpreter."""

import os
import sys

import torch

# Triton reads this once, as it is imported.
if not torch.cuda.is_available() and "triton" not in sys.modules:
    os.environ.setdefault("TRITON_INTERPRET", "1")

from sparsecheck.impls.triton.function import triton_nsa

__all__ = ["triton_nsa"]
