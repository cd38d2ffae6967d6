"""The adapters for PyTorch's flex_attention, on each operator that it can serve."""

import functools
from typing import Any

import torch
from torch.nn.attention.flex_attention import flex_attention as pytorch_flex

from sparsecheck.impls.adapter.adapters import Adapter, adapter
from sparsecheck.impls.packages.flex_call import attend
from sparsecheck.recipes.catalogue import OUR_CONVENTIONS, OUR_DOMAINS, OUR_MODS
from sparsecheck.recipes.domain import override

_ON_GPU = torch.cuda.is_available()
_STATIC = "dtype,head_dim,value_dim,group,kv_heads,scale"
_LIMITS = {
    "dead_memory": "plain,junk",  # a tile that is masked only in part is loaded whole
    "static": _STATIC,
}
_USUAL_DIMS = {"head_dim": "16..128:8", "value_dim": "same,16..128:8"}
_ONE_SPLIT = {"splits": 1}  # flex decides for itself how to divide the keys


def _adapter(op: str, **limits: Any) -> Adapter:
    domain = override(OUR_DOMAINS[op], _LIMITS | limits)
    call = functools.partial(attend, pytorch_flex)
    # PyTorch has no backward for it on the CPU.
    return adapter(domain, backward=_ON_GPU, conventions=OUR_CONVENTIONS)(call)


flex_nsa = _adapter("nsa", **_USUAL_DIMS)
flex_mask1d = _adapter("mask1d", **_USUAL_DIMS)
flex_mask2d = _adapter("mask2d", **_USUAL_DIMS)
flex_decode = _adapter("decode", **_USUAL_DIMS, **_ONE_SPLIT)
flex_attention = _adapter(
    "attention", **_ONE_SPLIT, **OUR_MODS, static=f"{_STATIC},mask_mod,score_mod"
)
