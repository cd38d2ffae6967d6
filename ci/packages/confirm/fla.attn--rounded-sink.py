"""A sink is multiplied by log₂e in its own dtype, so in bf16 its weight is off by whole percents.

Its docstring asks for no dtype, and takes the sinks from GPT-OSS. A float32 sink is right.
"""

import logging
import math
import sys

import torch
from fla.ops.attn.parallel import parallel_attn

logging.disable(logging.INFO)  # TileLang's
q = torch.zeros(1, 16, 1, 64, dtype=torch.bfloat16, device="cuda")
bf16, float32 = (
    parallel_attn(q, q, q + 1, sink_bias=q.new_full((1,), 6, dtype=dtype))[0, 0, 0, 0].item()
    for dtype in (torch.bfloat16, torch.float32)
)
right = 1 / (1 + math.exp(6))
print(
    f"with a sink of 6, out is off by {bf16 / right - 1:.1%}, and {float32 / right - 1:.1%}", end=""
)
print(" if the sink is float32")
sys.exit(abs(bf16 / right - 1) > 0.01 > abs(float32 / right - 1))
