"""A hidden key's logit is only lowered by a million, so past that a query sees the future.

The function sets no limit on its values, and the kernel that it simulates masks with -inf.
"""

import sys

import torch
from seer_attn.kernels.varlen.block_sparse_attn_varlen_gqa_simulate import (
    block_1d_gqa_sparse_attn_varlen_sim_func,
)

device = "cuda" if torch.cuda.is_available() else "cpu"
q = torch.full((2, 1, 64), 400, dtype=torch.float16, device=device)
k, v = torch.zeros_like(q), torch.zeros_like(q)
k[0], v[0] = -400, 1
offsets = torch.tensor([0, 2], dtype=torch.int32, device=device)
mask = torch.ones(1, 1, 2, 1, dtype=torch.bool, device=device)
out = block_1d_gqa_sparse_attn_varlen_sim_func(q, k, v, offsets, offsets, 2, 0.125, mask, 64)
print(f"the first query gives {out[0, 0, 0].item()}; its only key's value is 1")
sys.exit(int(out[0, 0, 0] != 1))
