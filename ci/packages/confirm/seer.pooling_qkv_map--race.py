"""Row maxima are stored and loaded again without a barrier, so launches on one input differ.

The inputs are plain normal values, in sequences of one tile.
"""

import sys

import torch
from seer_attn.kernels.varlen.attn_pooling_qkv_varlen_1d import attn_pooling_qkv_varlen

torch.set_default_device("cuda")
torch.manual_seed(0)
q, k = (torch.randn(256 * 64, heads, 64).bfloat16() for heads in (24, 1))
offsets = 64 * torch.arange(257, dtype=torch.int32)
maps = torch.stack([attn_pooling_qkv_varlen(q, k, k, offsets, 64, 0.125)[1] for _ in range(101)])
is_off = (maps - maps.median(dim=0).values).abs().flatten(1) > 0.1
print(f"in {is_off.any(dim=1).sum()} of 101 launches, probabilities are over 0.1 from their median")
print(f"that is {is_off.sum():,} of {is_off.numel():,} elements; none should be")
sys.exit(bool(is_off.any()))
