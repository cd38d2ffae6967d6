"""What each token may see, from which the kernels' tables are made."""

from typing import Any

import torch
from torch import Tensor

from sparsecheck.impls.presets.packed import Packed


def reach_of_tokens(packed: Packed) -> Tensor:
    """[query tokens, 2]: the first key of the token's sequence, and how many keys it may see."""
    sequence = packed.sequence_of_token()
    first_key = packed.k_starts[sequence]
    reach = packed.k_starts[sequence + 1] - first_key
    if packed.causal:
        tokens = torch.arange(len(sequence), device=sequence.device)
        later_tokens = packed.q_starts[sequence + 1] - tokens - 1
        reach = (reach - later_tokens).clamp(min=0).int()
    return torch.stack([first_key, reach], dim=1)


def places_of_rows(rows: int, group: int, beside: Tensor) -> Tensor:
    """[parts, rows, 2]: each row's token in its tile, and its head. A large group takes parts."""
    places = [divmod(row, group) for row in range(-(-group // rows) * rows)]
    return on_device(places, beside).view(-1, rows, 2)


def on_device(values: list[Any], beside: Tensor) -> Tensor:
    """As int32. A blocking copy would wait for every kernel launched before it."""
    return torch.tensor(values, dtype=torch.int32).to(beside.device, non_blocking=True)
