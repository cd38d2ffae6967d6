"""Without causality, keys past the window of a tile's first query count in Z but not in out.

`TritonAttentionBackend` declares both `supports_non_causal` and `supports_sliding_window`, and
`compute_kv_seq_mask` has a branch for the two together.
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

    q, k = torch.zeros(8, 1, 32).half(), torch.zeros(1, 48, 1, 32).half()
    out = torch.empty_like(q)
    unified_attention(
        q=q,
        k=k,
        v=torch.ones_like(k),
        out=out,
        cu_seqlens_q=ints(0, 8),
        max_seqlen_q=8,
        seqused_k=ints(8),
        max_seqlen_k=8,
        softmax_scale=1.0,
        causal=False,
        window_size=(6, 6),
        block_table=ints(0)[None],
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
    )
    print(f"out falls to {out.min():.3f}; every value is 1, so out is 1")
    return not torch.allclose(out, torch.ones_like(out), atol=0.01)


if __name__ == "__main__":
    sys.exit(main())
