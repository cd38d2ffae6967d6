"""DeepSeek V3.2's fp8 scoring of keys."""

from typing import NamedTuple

from torch import Tensor


class IndexerArguments(NamedTuple):
    """Our functions return float32 logits [queries, keys], which are -inf outside a row's range."""

    q: Tensor  # [queries, heads, D], float8_e4m3fn
    k: Tensor  # [keys, D], float8_e4m3fn
    k_scale: Tensor  # [keys], float32
    weights: Tensor  # [queries, heads], float32
    starts: Tensor  # [queries]: the first key of each range
    ends: Tensor  # [queries]: past its last; the start itself if it is empty
