"""With a group of 1, each term of q · k is formed in fp16, so one past 65,504 gives NaN.

`decode_attention_fwd` sets no limit on values, and is right on the same input with a group of 2.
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
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

    outs = []
    for group in (1, 2):
        q, k = torch.zeros(1, group, 32).half(), torch.zeros(1, 1, 32).half()
        q[..., 0] = k[..., 0] = 256
        out = torch.empty_like(q)
        decode_attention_fwd(
            q=q,
            k_buffer=k,
            v_buffer=torch.ones_like(k),
            o=out,
            kv_indptr=ints(0, 1),
            kv_indices=ints(0),
            attn_logits=torch.empty(1, group, 1, 32),
            attn_lse=torch.empty(1, group, 1),
            num_kv_splits=ints(1),
            max_kv_splits=1,
            sm_scale=32**-0.5,
            k_scale=1.0,
            v_scale=1.0,
        )
        outs.append(out[0, 0, 0].item())
    print(f"out is {outs[0]} with a group of 1, and {outs[1]} with 2; the only value is 1")
    return outs != [1, 1]


if __name__ == "__main__":
    sys.exit(main())
