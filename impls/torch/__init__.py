"""Every operator as dense masked attention, in float32, through autograd."""

from sparsecheck.impls.torch.dsa import torch_dsa
from sparsecheck.impls.torch.general import torch_attention, torch_merge
from sparsecheck.impls.torch.nsa import torch_nsa
from sparsecheck.impls.torch.nsa_full import torch_nsa_full
from sparsecheck.impls.torch.pooling import torch_pooling
from sparsecheck.impls.torch.ranges import torch_indexer, torch_topk

__all__ = [
    "torch_attention",
    "torch_dsa",
    "torch_indexer",
    "torch_merge",
    "torch_nsa",
    "torch_nsa_full",
    "torch_pooling",
    "torch_topk",
]
