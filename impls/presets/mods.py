"""A `mask_mod` and a `score_mod` for the built-in kernels. Each uses every index."""

import torch
from torch import Tensor


def dilated(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    """The nearest keys, and one in three of the rest."""
    return ((q_idx - kv_idx).abs() < 5) | ((q_idx + 2 * kv_idx + h + b) % 3 == 0)


def tempered(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    """A bounded bend of the logit, a temperature for each head, and a relative bias."""
    return (score + torch.tanh(score)) / (2 + (h + b) % 3) + (q_idx - kv_idx) % 5 / 4
