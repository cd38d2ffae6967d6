"""Every operator as dense masked attention, in float32, through autograd."""

from sparsecheck.impls.torch.nsa_full import torch_nsa_full
from sparsecheck.impls.torch.operators import (
    torch_decode,
    torch_dense,
    torch_mask1d,
    torch_mask2d,
    torch_mla_decode,
    torch_nsa,
    torch_sparse_mla,
    torch_vertical_slash,
)
from sparsecheck.impls.torch.pooling import torch_pooling
from sparsecheck.impls.torch.ranges import torch_indexer, torch_topk

__all__ = [
    "torch_decode",
    "torch_dense",
    "torch_indexer",
    "torch_mask1d",
    "torch_mask2d",
    "torch_mla_decode",
    "torch_nsa",
    "torch_nsa_full",
    "torch_pooling",
    "torch_sparse_mla",
    "torch_topk",
    "torch_vertical_slash",
]
