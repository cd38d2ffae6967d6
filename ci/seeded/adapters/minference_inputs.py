"""What MInference's block-sparse and column kernels both take."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparsecheck import CaseView

# They have one KV head for each query head, and take any type but bf16 for fp16.
MINFERENCE_SIZES: dict[str, Any] = {
    "dtype": "fp16",
    "head_dim": (32, 64),
    "value_dim": "same",
    "group": 1,
    "kv_heads": "1..3",
    "length": "1..400",
    "sequences": "1..3",
    "strided": False,
}


def with_a_spare_tile(case: CaseView) -> list[Tensor]:
    """q, k and v, and the lengths. MInference's kernels point unused slots past a sequence."""
    t, spare = case.tensors("bhtd"), -case.q_len % case.block_size + case.block_size
    lengths = t.q.new_full((case.sequences,), case.q_len, dtype=torch.int32)
    return [*(pad(x, (0, 0, 0, spare)) for x in (t.q, t.k, t.v)), lengths]
