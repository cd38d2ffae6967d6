"""Every operator in Triton. Without a GPU they run in Triton's interpreter."""

import os
import sys

import torch

# Triton reads this once, as it is imported.
if not torch.cuda.is_available() and "triton" not in sys.modules:
    os.environ.setdefault("TRITON_INTERPRET", "1")

from sparsecheck.impls.triton.decode import triton_decode
from sparsecheck.impls.triton.dense import triton_dense
from sparsecheck.impls.triton.dsa import triton_dsa
from sparsecheck.impls.triton.function import triton_nsa
from sparsecheck.impls.triton.general import triton_attention
from sparsecheck.impls.triton.indexer import triton_indexer
from sparsecheck.impls.triton.masks import triton_mask1d, triton_mask2d, triton_simulate
from sparsecheck.impls.triton.merge import triton_merge
from sparsecheck.impls.triton.mla import triton_mla_decode, triton_sparse_mla
from sparsecheck.impls.triton.nsa_full import triton_nsa_full
from sparsecheck.impls.triton.pooling import triton_pooling
from sparsecheck.impls.triton.topk import triton_topk
from sparsecheck.impls.triton.vertical_slash import triton_vertical_slash

__all__ = [
    "triton_attention",
    "triton_decode",
    "triton_dense",
    "triton_dsa",
    "triton_indexer",
    "triton_mask1d",
    "triton_mask2d",
    "triton_merge",
    "triton_mla_decode",
    "triton_nsa",
    "triton_nsa_full",
    "triton_pooling",
    "triton_simulate",
    "triton_sparse_mla",
    "triton_topk",
    "triton_vertical_slash",
]
