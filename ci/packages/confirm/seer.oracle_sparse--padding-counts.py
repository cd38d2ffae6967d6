"""Left padding that ends inside a block counts in the pooled map, as keys with a logit of 0.

The reference in its own file masks the padding, and attn_gate_inf.py gives it padded batches.
"""

import sys

import torch
from seer_attn.kernels.varlen.oracle_sparse import oracle_sparse

device = "cuda" if torch.cuda.is_available() else "cpu"
q = torch.zeros(2, 1, 64, dtype=torch.float16, device=device)
lengths = torch.tensor([64, 16], dtype=torch.int32, device=device)
pooled = oracle_sparse(q, q.new_ones(2, 64, 1, 64), lengths, block_size=64).flatten()
print(f"over 64 and 16 equal keys it gives {pooled.tolist()}; right is {(1 / lengths).tolist()}")
sys.exit(int((pooled * lengths - 1).abs().max() > 0.01))
