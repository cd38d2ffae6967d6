"""Left padding that ends inside a block counts in the softmax, as keys with a logit of 0.

SeerAttention's models decode every padded batch with it, at any length: see attention_forward.py.
"""

import sys

import torch
from seer_attn.kernels.varlen.flash_decode_varlen_left_pad_max_v2 import flash_decode_leftpad

device = "cuda" if torch.cuda.is_available() else "cpu"
q = torch.zeros(2, 1, 64, dtype=torch.float16, device=device)
k = v = q.new_ones(2, 64, 1, 64)
lengths = torch.tensor([64, 16], dtype=torch.int32, device=device)
out = flash_decode_leftpad(q, k, v, lengths, block_size=64)[:, 0, 0]
print(f"with 64 and 16 keys, out is {out.tolist()}; every value is 1, so both should be")
sys.exit(int((out - 1).abs().max() > 0.01))
