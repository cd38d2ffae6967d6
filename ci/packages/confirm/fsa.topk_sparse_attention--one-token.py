"""A sequence of one token raises, where a tensor is assigned a view of itself.

Its docstring takes any cu_seqlens, as FlashAttention's varlen function does.
"""

import sys

import torch
from fsa.ops.FSA_topk_sparse_attention import FSA_topk_sparse_attention

device = "cuda" if torch.cuda.is_available() else "cpu"
q = k = v = torch.ones(1, 1, 64, dtype=torch.float16, device=device)
first_block = torch.zeros(1, 1, 1, dtype=torch.int32, device=device)
offsets = torch.tensor([0, 1], dtype=torch.int32, device=device)
try:
    out = FSA_topk_sparse_attention(q, k, v, first_block, 64, offsets)
except RuntimeError as error:
    print(f"it raised {error}; right is the only value, 1")
    sys.exit(1)
print(f"out is {out.max().item()}; right is 1")
