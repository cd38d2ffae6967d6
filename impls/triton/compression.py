"""Mean-pool keys or values by block, with gradients."""

import itertools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.triton.compression_kernels import (
    block_mean_gradient_kernel,
    block_mean_kernel,
)
from sparsecheck.impls.triton.operands import operands

KEYS, CHANNELS = 32, 128  # in one tile


class Blocks(NamedTuple):
    """The blocks of all sequences, one after another. A sequence's last may be short."""

    bounds: Tensor  # [blocks + 1], int32: each one's first packed key
    starts: Tensor  # [sequences + 1], int32: each one's first block
    most: int  # in one sequence


def cut_into_blocks(k_starts: Tensor, block_size: int) -> Blocks:
    offsets = k_starts.tolist()
    firsts = [range(start, end, block_size) for start, end in itertools.pairwise(offsets)]
    return Blocks(
        bounds=k_starts.new_tensor([*itertools.chain(*firsts), offsets[-1]]),
        starts=k_starts.new_tensor([*itertools.accumulate(map(len, firsts), initial=0)]),
        most=max(map(len, firsts)),
    )


def block_means(tokens: Tensor, blocks: Blocks) -> Tensor:
    """[key tokens, Hkv, channels] to [blocks, Hkv, channels], in the same dtype."""
    with torch.cuda.device_of(tokens):
        means: Tensor = _Means.apply(*operands(tokens), blocks.bounds)  # type: ignore[no-untyped-call]
    return means.to(tokens.dtype)


class _Means(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, bounds: Tensor) -> Tensor:
        means = tokens.new_empty(len(bounds) - 1, *tokens.shape[1:])
        _over_blocks(block_mean_kernel, tokens, means, bounds)
        ctx.bounds, ctx.shape = bounds, tokens.shape
        return means

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_means: Tensor) -> tuple[Tensor, None]:
        grad_tokens = grad_means.new_empty(ctx.shape)
        _over_blocks(block_mean_gradient_kernel, grad_tokens, dense(grad_means), ctx.bounds)
        return grad_tokens, None


def _over_blocks(kernel: Any, tokens: Tensor, means: Tensor, bounds: Tensor) -> None:
    blocks, width = means.flatten(1).shape
    if blocks:
        kernel[(blocks, triton.cdiv(width, CHANNELS))](tokens, means, bounds, width, KEYS, CHANNELS)
