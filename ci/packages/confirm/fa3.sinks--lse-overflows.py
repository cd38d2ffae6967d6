"""A sink far above every logit makes the LSE infinite.

Its docstring takes `s_aux` as learnable logits, with no bound on their size.
"""

import math
import sys

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

device = "cuda" if torch.cuda.is_available() else "cpu"
q = torch.zeros(1, 1, 64, dtype=torch.bfloat16, device=device)
bounds = torch.tensor([0, 1], dtype=torch.int32, device=device)
_, lse = flash_attn_varlen_func(
    q,
    q,
    q,
    1,
    bounds,
    1,
    bounds,
    s_aux=q.new_full((1,), 100),
    return_softmax_lse=True,
    fa_version=3,
)
print(f"the LSE is {lse.item()}; log(exp(0) + exp(100)) is 100")
sys.exit(not math.isclose(lse.item(), 100, rel_tol=1e-3))
