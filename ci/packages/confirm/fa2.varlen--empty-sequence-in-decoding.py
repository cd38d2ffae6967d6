"""A decoding batch with grouped heads raises if one of its sequences has no query.

Its docstring asks only for cumulative lengths, and the same batch is right with one KV head for
each query head. With max_seqlen_q = 1, it reshapes q as if every sequence had one token.
"""

import sys

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

device = "cuda" if torch.cuda.is_available() else "cpu"
q = torch.ones(2, 2, 64, dtype=torch.float16, device=device)
bounds = torch.tensor([0, 1, 1, 2], dtype=torch.int32, device=device)


def is_right(kv: torch.Tensor) -> bool:
    try:
        out = flash_attn_varlen_func(q, kv, kv, 1, bounds, 1, bounds, fa_version=2)
    except RuntimeError as error:
        print(
            f"{kv.shape[1]} KV heads: it raised {str(error).partition(' at ')[0]}; out should be 1"
        )
        return False
    print(f"{kv.shape[1]} KV heads: out is {out.unique().tolist()}, and should be 1")
    return torch.equal(out, q)


sys.exit(is_right(q) and not is_right(q[:, :1]))
