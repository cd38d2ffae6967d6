"""Row maxima are stored and loaded again without a barrier, so launches on one input differ.

The inputs are plain normal values, in sequences of one tile.
"""

import sys

import torch
from seer_attn.kernels.varlen.attn_pooling_qkv_varlen_1d import attn_pooling_qkv_varlen

torch.set_default_device("cuda")
torch.manual_seed(0)
LAUNCHES = 2000
differing = {}
for sequences, length in (1, 64), (2, 191), (256, 64):
    q, k = (torch.randn(sequences * length, heads, 64).bfloat16() for heads in (24, 1))
    offsets = length * torch.arange(sequences + 1, dtype=torch.int32)
    maps = [attn_pooling_qkv_varlen(q, k, k, offsets, length, 0.125)[1] for _ in range(LAUNCHES)]
    usual = torch.stack(maps[:9]).median(dim=0).values
    differing[f"{sequences} × {length}"] = int(sum(((m - usual).abs() > 0.1).any() for m in maps))
print(f"launches of {LAUNCHES} with a probability off by over 0.1: {differing}")
sys.exit(any(differing.values()))
