"""On the CPU, the backward rounds dk and dv to the dtype while it sums them.

SDPA picks this back end by itself for bfloat16 with enable_gqa. A GPU runs another kernel.
"""

import sys

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

q = torch.zeros(1, 32, 4096, 16, dtype=torch.bfloat16)
k, v = q.new_zeros(1, 1, 1, 16), q.new_zeros(1, 1, 1, 16).requires_grad_()
with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
    out = scaled_dot_product_attention(q, k, v, enable_gqa=True)
(dv,) = torch.autograd.grad(out, v, torch.ones_like(out))
got, right = dv.max().item(), 32 * 4096
print(f"with one key and dO = 1, dv is {got}; right is the number of rows, {right}")
sys.exit(int(abs(got / right - 1) > 0.02))
