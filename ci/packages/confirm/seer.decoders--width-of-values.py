"""V is taken to be as wide as K: further channels are never computed, and fewer are overrun.

Each function sizes its buffers by V's channels, and its own test takes --dim_v beside --dim.
"""

import sys
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from seer_attn.kernels.varlen import block_sparse_flash_decode_varlen_indice as by_indices
from seer_attn.kernels.varlen import block_sparse_flash_decode_varlen_mask as by_mask
from seer_attn.kernels.varlen import flash_decode_varlen_left_pad_max_v2 as dense
from seer_attn.kernels.varlen import triton_sparse_gqa_decode_varlen_indice as benchmarked

device = "cuda" if torch.cuda.is_available() else "cpu"
lengths = torch.tensor([16], dtype=torch.int32, device=device)
first = torch.zeros_like(lengths).view(1, 1, 1)
DECODERS: dict[Callable[..., torch.Tensor], tuple[object, ...]] = {
    by_indices.block_sparse_flash_decode_gqa_indice: (16, 1, first),
    benchmarked.block_sparse_flash_decode_gqa_indice_triton: (16, 1, first),
    by_mask.block_sparse_flash_decode_gqa_mask: (16, first == 0),
    dense.flash_decode_leftpad: (),
}


def shows_the_fault(decode: Callable[..., torch.Tensor]) -> bool:
    def out(channels_of_k: int, channels_of_v: int) -> torch.Tensor:
        q = torch.ones(1, 1, channels_of_k, dtype=torch.float16, device=device)
        k, v = q.new_ones(1, 16, 1, channels_of_k), q.new_full((1, 16, 1, channels_of_v), 3)
        return decode(q, k, v, lengths, *DECODERS[decode], 16).flatten()

    def empty(*shape: Any, **options: Any) -> torch.Tensor:
        return room[:64].view(*shape) if shape == ((1, 1, 1, 64),) else allocate(*shape, **options)

    room, allocate = torch.full((128,), torch.nan, dtype=torch.float16, device=device), torch.empty
    wrong = int((out(64, 128) != 3).sum())
    with patch("torch.empty", empty):
        out(128, 64)
    stray = int((~room[64:].isnan()).sum())
    print(f"{decode.__name__}: {wrong} of 128 channels are wrong; of 64, {stray} more are written")
    return bool(wrong and stray)


sys.exit(int(all(list(map(shows_the_fault, DECODERS)))))
