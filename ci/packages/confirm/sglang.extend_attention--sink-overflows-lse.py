"""A sink about 89 above every logit gives an LSE of inf.

`extend_attention_fwd` takes `sinks` and `lse_extend` with no limit on either, and SGLang's Triton
back end passes both in one call.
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
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

    zeros, lse = torch.zeros(1, 1, 32).half(), torch.empty(1, 1)
    extend_attention_fwd(
        q_extend=zeros,
        k_extend=zeros,
        v_extend=zeros,
        o_extend=torch.empty_like(zeros),
        k_buffer=zeros,
        v_buffer=zeros,
        qo_indptr=ints(0, 1),
        kv_indptr=ints(0, 0),
        kv_indices=ints(0),
        custom_mask=None,
        is_causal=True,
        mask_indptr=None,
        max_len_extend=1,
        k_scale=1.0,
        v_scale=1.0,
        sinks=torch.tensor([100.0]),
        lse_extend=lse,
    )
    print(f"the LSE is {lse.item()}; of a logit of 0 and a sink of 100, it is 100")
    return not abs(lse.item() - 100) < 0.01


if __name__ == "__main__":
    sys.exit(main())
