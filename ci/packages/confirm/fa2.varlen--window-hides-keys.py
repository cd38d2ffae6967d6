"""With more queries than keys, a window without a right edge hides keys from the first queries.

Its docstring has an example of 5 queries and 2 keys, and -1 means no edge. The C++ entry point
replaces a missing right edge by the number of keys, where it needs the number of queries.
"""

import sys

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

device = "cuda" if torch.cuda.is_available() else "cpu"
q = torch.zeros(8, 1, 64, dtype=torch.float16, device=device)
k, v = q[:2], torch.ones_like(q[:2])
of_q, of_k = (torch.tensor([0, len(x)], dtype=torch.int32, device=device) for x in (q, k))
out = flash_attn_varlen_func(q, k, v, 8, of_q, 2, of_k, window_size=[1, -1], fa_version=2)
got = out[:, 0, 0].tolist()
print(f"out is {got}; every query sees a key, whose value is 1")
sys.exit(got != [1.0] * 8)
