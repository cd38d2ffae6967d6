"""Keys that a two-way range shows from before the window count in Z but not in out.

`compute_kv_seq_mask` documents the mask as `(causal AND window) OR mm_prefix`, so that ranges
"override" the window. It takes a range that is longer than the window.
"""

import os
import sys

import torch

if torch.cuda.is_available():
    torch.set_default_device("cuda")
else:
    os.environ["TRITON_INTERPRET"] = "1"


def ints(*values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


def main() -> bool:
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    q, k = torch.zeros(48, 1, 32).half(), torch.zeros(1, 48, 1, 32).half()
    out = torch.empty_like(q)
    unified_attention(
        q=q,
        k=k,
        v=torch.ones_like(k),
        out=out,
        cu_seqlens_q=ints(0, 48),
        max_seqlen_q=48,
        seqused_k=ints(48),
        max_seqlen_k=48,
        softmax_scale=1.0,
        causal=True,
        window_size=(7, 0),
        block_table=ints(0)[None],
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        mm_prefix_range=ints(0, 47).view(1, 1, 2),
    )
    print(f"out falls to {out.min():.3f}; every value is 1, so out is 1")
    return not torch.allclose(out, torch.ones_like(out), atol=0.01)


if __name__ == "__main__":
    sys.exit(main())
