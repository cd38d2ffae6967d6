"""For a sequence without keys, the LSE goes to where a batch would have it, and its own is unset.

Its source has a branch for a sequence without keys, and its docstring gives the LSE as
[heads, all queries]. That branch alone ignores `unpadded_lse`.
"""

import sys

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

torch.set_default_device("cuda")
q, page = torch.zeros(2, 2, 8).half(), torch.zeros(1, 16, 2, 8).half()
offsets = torch.arange(3, dtype=torch.int32)
_, lse = flash_attn_varlen_func(
    *(q, page, page, 1, offsets, 1),
    seqused_k=offsets[:2],
    block_table=torch.zeros(2, 1, dtype=torch.int32),
    return_softmax_lse=True,
    fa_version=2,
)
right = [[torch.inf, 0.0]] * 2
print(f"over no key and one, the two heads' LSEs are {lse.tolist()}; right is {right}")
sys.exit(lse.tolist() != right)
