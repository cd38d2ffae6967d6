"""Each block's largest logit is rounded to bfloat16 before exp, so a probability can pass 1.

The error is up to 13% at logits of 32 to 64, and grows. The map is the gate's target.
"""

import sys

import torch
from seer_attn.kernels.varlen.attn_pooling_kernel_varlen import attn_pooling_qk_varlen
from seer_attn.kernels.varlen.attn_pooling_qkv_varlen_1d import attn_pooling_qkv_varlen

device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = torch.bfloat16 if device == "cuda" else torch.float32  # the interpreter has no bfloat16
q, k = torch.zeros(2, 1, 1, 64, dtype=dtype, device=device)
q[..., 0], k[..., 0] = 23, 23.25  # a logit of 66.84, between two bfloat16 values
offsets = torch.tensor([0, 1], dtype=torch.int32, device=device)
probabilities = [
    attn_pooling_qk_varlen(q, k, offsets, 1, 0.125)[1][0].item(),
    attn_pooling_qkv_varlen(q, k, k, offsets, 1, 0.125)[1].item(),
]
print(f"the two functions give the only key {probabilities}; right is 1")
sys.exit(int(all(abs(probability - 1) > 0.02 for probability in probabilities)))
