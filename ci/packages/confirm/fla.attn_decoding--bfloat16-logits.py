"""In bf16, q · k is summed in bf16, so keys whose logits differ by 1 get equal weights.

Its source widens q to float32 for that reason, but only if q is fp16. Its layers pass it either.
"""

import sys

import torch
from fla.ops.attn.decoding import attn_decoding_one_step

q = torch.ones(1, 1, 1, 64, dtype=torch.bfloat16, device="cuda")
k, v = q.new_zeros(1, 2, 1, 64), q.new_zeros(1, 2, 1, 64)
k[0, :, 0, 0], k[0, 1, 0, 1], v[0, 1] = 256, 1, 1  # the logits are 256 and 257
bounds = torch.tensor([0, 2], dtype=torch.int32, device="cuda")
bf16, fp16 = (
    attn_decoding_one_step(*(x.to(dtype) for x in (q, k, v)), scale=1.0, cu_seqlens=bounds).max()
    for dtype in (torch.bfloat16, torch.float16)
)
print(f"out is {bf16:.3f}, and {fp16:.3f} in fp16; right is e / (1 + e) = 0.731")
sys.exit(int(abs(bf16 - 0.731) > 0.05))
