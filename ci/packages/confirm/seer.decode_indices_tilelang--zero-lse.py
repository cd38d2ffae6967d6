"""A split whose LSE is exactly 0 is taken for empty, so one key with a logit of 0 gives NaN.

Its own test draws cache lengths from 1 on.
"""

import logging
import sys

import tilelang
import torch
from seer_attn.kernels.varlen.tilelang_sparse_gqa_decode_varlen_indice import flashattn

logging.disable(logging.INFO)  # TileLang's
device = "cuda" if torch.cuda.is_available() else "cpu"
kernel = tilelang.compile(flashattn(1, 4, 1, 64, 64)(32, 64, 1, 1, 128, 32, 1), out_idx=[-1])
q = torch.zeros(1, 4, 64, dtype=torch.float16, device=device)
k = v = q.new_ones(1, 32, 1, 64)
lengths = torch.ones(1, dtype=torch.int32, device=device)
scratch = torch.empty(1, 4, 1, device=device), torch.empty(1, 4, 1, 64, device=device)
out = kernel(q, k, v, torch.zeros_like(lengths).view(1, 1, 1), lengths, *scratch)
print(f"out is {out[0, 0, 0].item()}; the only key's value is 1")
sys.exit(int(not (out == 1).all()))
