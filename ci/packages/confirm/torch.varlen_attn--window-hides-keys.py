"""With more queries than keys, a window without a right edge hides keys from the first queries.

Its docstring has separate lengths for queries and keys, and -1 for no edge. FlashAttention 2,
from which its kernel comes, has the same fault.
"""

import sys

import torch
from torch.nn.attention.varlen import varlen_attn

q = torch.zeros(8, 1, 64, dtype=torch.float16, device="cuda")
k, v = q[:2], torch.ones_like(q[:2])
of_q, of_k = (torch.tensor([0, len(x)], dtype=torch.int32, device="cuda") for x in (q, k))
got = varlen_attn(q, k, v, of_q, of_k, 8, 2, window_size=(1, -1))[:, 0, 0].tolist()
print(f"out is {got}; every query sees a key, whose value is 1")
sys.exit(got != [1.0] * 8)
