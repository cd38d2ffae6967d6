"""Every operator as dense masked attention, in float32, through autograd."""

from sparsecheck.impls.dense.decode import torch_decode
from sparsecheck.impls.dense.masks import torch_mask1d, torch_mask2d
from sparsecheck.impls.dense.mla import torch_mla_decode, torch_sparse_mla
from sparsecheck.impls.dense.nsa import torch_nsa
from sparsecheck.impls.dense.nsa_full import torch_nsa_full
from sparsecheck.impls.dense.pooling import torch_pooling
from sparsecheck.impls.dense.ranges import torch_indexer, torch_topk
from sparsecheck.impls.dense.vertical_slash import torch_vertical_slash
from sparsecheck.impls.dense.windowed import torch_dense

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
