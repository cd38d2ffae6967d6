"""The forward ignores a block_counts that is an int, and attends every slot of the list.

Its docstring gives block_counts as a tensor or an int, the number of selected blocks.
"""

import sys

import torch
from fla.ops.nsa import parallel_nsa

device = "cuda" if torch.cuda.is_available() else "cpu"
q = torch.zeros(1, 1, 16, 32, dtype=torch.float16, device=device)
k, v = q.new_zeros(2, 1, 64, 1, 32)
v[:, 32:] = 1
lists = torch.tensor([[[[0, 1]]]], dtype=torch.int32, device=device)
out = parallel_nsa(q, k, v, block_indices=lists, block_counts=1, block_size=32)
print(f"out is {out.max().item()}; the one block that counts has only values of 0")
sys.exit(int(out.any()))
