"""Stands in for vLLM's questions about memory."""

import torch


def get_max_shared_memory_bytes() -> int:
    return int(torch.cuda.get_device_properties().shared_memory_per_block_optin)
