"""Where V has more channels than K, those past K's are never computed.

The function sizes its output by V's channels, and its own test takes --dim_v beside --dim.
"""

import sys

import torch
from seer_attn.kernels.varlen.flash_decode_varlen_left_pad_max_v2 import flash_decode_leftpad

device = "cuda" if torch.cuda.is_available() else "cpu"
q = torch.ones(1, 1, 64, dtype=torch.float16, device=device)
k, v = q.new_ones(1, 16, 1, 64), q.new_full((1, 16, 1, 128), 3)
lengths = torch.tensor([16], dtype=torch.int32, device=device)
out = flash_decode_leftpad(q, k, v, lengths, 16).flatten()
print(f"channels 63 and 64 are {out[63:65].tolist()}; every value is 3, so both should be")
sys.exit(int(not (out == 3).all()))
