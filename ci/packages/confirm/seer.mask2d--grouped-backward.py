"""With grouped heads, the backward takes a query head's number for its KV head's.

So it also writes past dk and dv. The forward takes groups, and its own test has 32 heads over 4.
"""

import sys

import torch
from seer_attn.kernels.varlen.block_sparse_attn_varlen_2d import block_2d_sparse_attn_varlen_func

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
q, k, v = (torch.randn(65, heads, 64, device=device).half().requires_grad_() for heads in (2, 1, 1))
offsets = torch.tensor([0, 64], dtype=torch.int32, device=device)  # a 65th takes the overrun
mask = torch.ones(1, 2, 1, 1, dtype=torch.bool, device=device)
out = block_2d_sparse_attn_varlen_func(q, k, v, offsets, offsets, 64, 0.125, mask, 64)
(dv,) = torch.autograd.grad(out, v, torch.ones_like(out))
total = dv[:64, 0, 0].float().sum().item()
print(f"with dO = 1, a channel of dv sums to {total:.1f}; 128 rows of weights sum to 128")
sys.exit(int(not abs(total - 128) < 1))
