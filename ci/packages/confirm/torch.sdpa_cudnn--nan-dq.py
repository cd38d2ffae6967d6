"""Where Tk is 64 past a multiple of 128, a row with a very negative LSE gets a dq of NaN.

SDPA takes any lengths and values, and its other back ends give a finite gradient here.
"""

import sys

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
q = torch.full((1, 1, 64, 64), 4, dtype=torch.float16, device=device, requires_grad=True)
k, v = torch.full_like(q, -4).requires_grad_(), torch.randn_like(q).requires_grad_()
with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
    out = scaled_dot_product_attention(q, k, v)
(dq,) = torch.autograd.grad(out, q, torch.randn_like(out))
print(f"with all logits -128, {dq.isnan().sum()} elements of dq are NaN; none should be")
sys.exit(int(dq.isnan().any()))
