"""A stray comma in reduce_kernel puts a pointer in a tuple, so Triton 3.6 compiles no forward.

Its requirements.txt asks for Triton 3.4 or later.
"""

import sys

import torch
from fsa.ops.FSA_topk_sparse_attention import FSA_topk_sparse_attention
from triton.errors import TritonError

device = "cuda" if torch.cuda.is_available() else "cpu"
q = k = v = torch.ones(64, 1, 64, dtype=torch.float16, device=device)
first_block = torch.zeros(1, 64, 1, dtype=torch.int32, device=device)
offsets = torch.tensor([0, 64], dtype=torch.int32, device=device)
try:
    out = FSA_topk_sparse_attention(q, k, v, first_block, 64, offsets)
except TritonError as error:
    print(f"it raised {str(error).splitlines()[-1]}; right is an out of 1")
    sys.exit(1)
print(f"out is {out.max().item()}; right is 1")
