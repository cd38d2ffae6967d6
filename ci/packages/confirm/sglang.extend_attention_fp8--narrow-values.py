"""With `bf16_dot`, an fp8 cache and V much narrower than K, the prefix's values come out wrong.

It sizes V apart from K, and its docstring gives `bf16_dot` no limit on either. Triton's
interpreter gets it right, so the fault arises in compiling it, here with Triton 3.6.
"""

import sys

import torch
from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

torch.set_default_device("cuda")
torch.manual_seed(0)


def ints(*values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


def error(channels_of_k: int, channels_of_v: int) -> float:
    """Of one query that sees its own key and the last of 20 cached ones."""
    q = torch.randn(1, 1, channels_of_k).bfloat16()
    k, v = (torch.randn(21, 1, n).to(torch.float8_e4m3fn) for n in (channels_of_k, channels_of_v))
    out = q.new_empty(1, 1, channels_of_v)
    extend_attention_fwd(
        *(q, k[20:].bfloat16(), v[20:].bfloat16(), out, k, v),
        *(ints(0, 1), ints(0, 20), torch.arange(20), None, True, None, 1, 1.0, 1.0),
        sm_scale=0.1,
        sliding_window_size=1,
        window_kv_offsets=ints(0),
        lse_extend=torch.empty(1, 1),
        bf16_dot=True,
    )
    right = (0.1 * k[19:, 0].float() @ q[0, 0].float()).softmax(0) @ v[19:, 0].float()
    return round((out[0, 0] - right).abs().max().item(), 3)


errors = {sizes: error(*sizes) for sizes in ((80, 24), (128, 32), (80, 80))}
print(f"the largest error in out, by the channels of K and V: {errors}")
sys.exit(errors[80, 24] > 0.1 > errors[80, 80])
