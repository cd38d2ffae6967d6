"""The term that all logits of one row share in a softmax's gradient."""

import torch
from torch import Tensor


def row_delta(out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor) -> Tensor:
    """dO · out less the LSE's gradient, as float32 [query tokens, Hq]."""
    delta = (grad_out.float() * out.float()).sum(dim=2) - grad_lse
    # An empty row has no gradient, whatever arrives for its LSE of -inf.
    return delta.masked_fill(lse == -torch.inf, 0.0).contiguous()
