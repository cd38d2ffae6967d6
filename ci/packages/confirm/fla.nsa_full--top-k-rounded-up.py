"""Its own selection attends block_counts rounded up to a power of two: 4 blocks for 3.

Its docstring gives block_counts as the number of selected blocks, with no limit.
"""

import sys

import torch
from fla.ops.nsa import parallel_nsa

device = "cuda" if torch.cuda.is_available() else "cpu"
q = torch.zeros(1, 1, 16, 32, dtype=torch.float16, device=device)
k, v = q.new_zeros(2, 1, 128, 1, 32)
v[:, 32:64] = 1  # the first block and the last two are always chosen, and this is the other
gate = q.new_ones(1, 1, 16)
out = parallel_nsa(q, k, v, g_cmp=0 * gate, g_slc=gate, block_counts=3, block_size=32)
print(f"out is {out.max().item()}; the three chosen blocks have only values of 0")
sys.exit(int(out.any()))
