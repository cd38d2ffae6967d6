"""Every operator as dense masked attention, in float32, through autograd."""

from sparsecheck.impls.dense.decode import torch_decode
from sparsecheck.impls.dense.masks import torch_mask1d, torch_mask2d
from sparsecheck.impls.dense.nsa import torch_nsa
from sparsecheck.impls.dense.pooling import torch_pooling

__all__ = ["torch_decode", "torch_mask1d", "torch_mask2d", "torch_nsa", "torch_pooling"]
