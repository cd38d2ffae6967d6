"""A block's keys are summed in their own dtype, so a mean loses bits, and in float16 can overflow.

The gate pools K with it in the model's dtype: see attn_gate_training.py.
"""

import sys

import torch
from seer_attn.kernels.varlen.pooling_varlen import avgpool_varlen

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.full((64, 1, 64), 1100, dtype=torch.float16, device=device)
offsets = torch.tensor([0, 64], dtype=torch.int32, device=device)
mean = avgpool_varlen(x, offsets, 64, 64)[0, 0, 0, 0].item()
print(f"the mean of 64 values of 1100 is {mean}")
sys.exit(int(not abs(mean - 1100) < 2))
