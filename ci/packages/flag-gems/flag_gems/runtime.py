"""Stands in for FlagGems' back ends, with the first configuration that it tries on NVIDIA's."""

from contextlib import nullcontext
from types import SimpleNamespace

import triton

torch_device_fn = SimpleNamespace(device=nullcontext)

_TILES = {
    "attention": {"BLOCK_M": 128, "BLOCK_N": 32, "PRE_LOAD_V": True},
    "attention_bwd": {"BLOCK_M1": 32, "BLOCK_N1": 128, "BLOCK_M2": 128, "BLOCK_N2": 32},
}


def get_tuned_config(name: str) -> list[triton.Config]:
    return [triton.Config(_TILES[name], num_warps=4, num_stages=2)]
