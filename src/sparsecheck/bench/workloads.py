"""The calls that are timed. Their inputs are normal values, made on the device."""

import functools
import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsecheck.bench.clock import Call
from sparsecheck.bench.shapes import (
    BLOCK,
    CACHE,
    DECODE_BATCH,
    DECODE_SPLITS,
    DENSITY,
    DIM,
    GROUP,
    KV_HEADS,
    LATENT,
    MLA_HEADS,
    MLA_KEYS,
    MLA_QUERIES,
    PAGE,
    PICKS,
    ROPE,
    TOP_K,
)

_SCALE = DIM**-0.5
_TOKENS_AT_ONCE = 2**15
_FLASH_MLA = "vllm.third_party.flashmla.flash_mla_interface"
_MLA_SCALE = (LATENT + ROPE) ** -0.5
_MLA_OPERATIONS = 2 * MLA_HEADS * (2 * LATENT + ROPE)  # for a token and a key


class Work(NamedTuple):
    call: Call
    amount: int  # operations, or bytes where memory is the bound, of selected blocks alone


def nsa_inputs(tokens: int, group: int = GROUP, device: str = "cuda") -> list[Tensor]:
    """q, k, v, dO and lists of the first, the previous and the own block, and others at random."""
    shapes = [(1, tokens, KV_HEADS * g, DIM) for g in (group, 1, 1, group)]
    operands, blocks = _normal(*shapes, device=device), torch.arange(tokens // BLOCK, device=device)
    lists = []
    for its_tokens in torch.arange(tokens, device=device).split(_TOKENS_AT_ONCE):
        own = its_tokens[:, None, None] // BLOCK
        ranks = torch.rand(1, len(own), KV_HEADS, len(blocks), device=device)
        ranks = ranks + ((blocks == 0) | (blocks >= own - 1)) - 3 * (blocks > own)
        indices = ranks.topk(PICKS).indices.sort().values
        lists.append(indices.where(indices <= own, -1).int())
    return [*operands, torch.cat(lists, dim=1)]


def nsa(kernel: str, tokens: int, group: int = GROUP, *, backward: bool = False) -> Work:
    q, k, v, grad_out, indices = nsa_inputs(tokens, group)
    if kernel == "fla":
        function = importlib.import_module("fla.ops.nsa.parallel").parallel_nsa
        options = {"block_counts": PICKS}
    else:
        function, options = _ours(kernel, "nsa"), {}
    leaves = [tensor.requires_grad_(backward) for tensor in (q, k, v)]

    def call() -> object:
        result = function(*leaves, block_indices=indices, block_size=BLOCK, scale=_SCALE, **options)
        out = result if kernel == "fla" else result[0]
        return torch.autograd.grad(out, leaves, grad_out) if backward else out

    products = 7 if backward else 2  # the backward needs five, whatever a kernel repeats
    return Work(call, products * 2 * int((indices >= 0).sum()) * group * BLOCK * DIM)


def mask2d(kernel: str, tokens: int, flex_stages: int = 3) -> Work:
    """Each row of tiles selects its diagonal one, and others at random up to the density."""
    q, k, v = _normal(*[(tokens, KV_HEADS * g, DIM) for g in (GROUP, 1, 1)])
    rows = tokens // BLOCK
    diagonal = torch.eye(rows, dtype=torch.bool, device=q.device)
    chance = (DENSITY * (rows + 1) - 2) / (rows - 1)
    below = (torch.rand(1, q.shape[1], rows, rows, device=q.device) < chance).tril(-1)
    mask = below | diagonal
    if kernel == "flex":
        call = _flex(q, k, v, diagonal.expand_as(mask), below, flex_stages)
    else:
        bounds = torch.tensor([0, tokens], dtype=torch.int32, device=q.device)
        arguments = q, k, v, bounds, bounds, tokens, _SCALE, mask, BLOCK
        call = functools.partial(_ours(kernel, "mask2d"), *arguments)
    return Work(call, 4 * int(mask.sum()) * BLOCK * BLOCK * DIM)


def decode(kernel: str) -> Work:
    cache = DECODE_BATCH, CACHE, KV_HEADS, DIM
    q, k, v = _normal((DECODE_BATCH, KV_HEADS * GROUP, DIM), cache, cache)
    ranks = torch.rand(DECODE_BATCH, KV_HEADS, CACHE // BLOCK, device=q.device)
    indices = ranks.topk(round(DENSITY * CACHE / BLOCK)).indices.sort().values.int()
    lengths = indices.new_full((DECODE_BATCH,), CACHE)
    arguments = q, k, v, lengths, BLOCK, _SCALE, indices
    call = functools.partial(_ours(kernel, "decode"), *arguments, num_splits=DECODE_SPLITS)
    return Work(call, 2 * indices.numel() * BLOCK * DIM * k.element_size())


def sparse_mla(kernel: str) -> Work:
    q, kv = _latents((MLA_QUERIES, MLA_HEADS), (MLA_KEYS, 1))
    indices = torch.rand(MLA_QUERIES, 1, MLA_KEYS, device=q.device).topk(TOP_K).indices.int()
    if kernel == "flashmla":
        function = importlib.import_module(_FLASH_MLA).flash_mla_sparse_fwd
        call = functools.partial(function, q, kv, indices, _MLA_SCALE, LATENT)
    else:
        bounds = (indices.new_tensor([0, len(tokens)]) for tokens in (q, kv))
        arguments = q, kv, indices, *bounds, LATENT, _MLA_SCALE
        call = functools.partial(_ours(kernel, "sparse_mla"), *arguments, causal=False)
    return Work(call, indices.numel() * _MLA_OPERATIONS)


def mla_decode(kernel: str) -> Work:
    """FlashMLA keeps its schedule from call to call, as it would from layer to layer."""
    q, kv = _latents((DECODE_BATCH, MLA_HEADS), (DECODE_BATCH * MLA_KEYS // PAGE, PAGE, 1))
    table = torch.randperm(len(kv), device=q.device).int().view(DECODE_BATCH, -1)
    lengths = table.new_full((DECODE_BATCH,), MLA_KEYS)
    if kernel == "flashmla":
        module = importlib.import_module(_FLASH_MLA)
        arguments = q[:, None], kv, table, lengths, LATENT, module.get_mla_metadata()[0]
        call = functools.partial(
            module.flash_mla_with_kvcache, *arguments, softmax_scale=_MLA_SCALE
        )
    else:
        call = functools.partial(
            _ours(kernel, "mla_decode"), q, kv, lengths, LATENT, _MLA_SCALE, table
        )
    return Work(call, DECODE_BATCH * MLA_KEYS * _MLA_OPERATIONS)


def matrix_product() -> Work:
    left, right = (matrix.bfloat16() for matrix in _normal((8192, 8192), (8192, 8192)))
    return Work(lambda: left @ right, 2 * len(left) ** 3)


def copy() -> Work:
    """Bytes read and bytes written both count."""
    source, target = _normal((2**29,), (2**29,))
    return Work(lambda: target.copy_(source), 2 * source.nbytes)


def _flex(q: Tensor, k: Tensor, v: Tensor, partial: Tensor, full: Tensor, stages: int) -> Call:
    """At its best: its own layout, lists made beforehand, and no masking below the diagonal."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    def lists(mask: Tensor) -> tuple[Tensor, Tensor]:
        return mask.sum(dim=3).int(), mask.byte().argsort(dim=3, descending=True, stable=True).int()

    block_mask = BlockMask.from_kv_blocks(
        *lists(partial), *lists(full), BLOCK_SIZE=BLOCK, mask_mod=lambda b, h, i, j: j <= i
    )
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return functools.partial(
        compiled,
        *(tensor.transpose(0, 1)[None].contiguous() for tensor in (q, k, v)),
        block_mask=block_mask,
        enable_gqa=True,
        kernel_options={"BLOCK_M": BLOCK, "BLOCK_N": BLOCK, "num_warps": 4, "num_stages": stages},
    )


def _ours(kernel: str, op: str) -> Any:
    return getattr(importlib.import_module(f"sparsecheck.impls.{kernel}"), f"{kernel}_{op}")


def _latents(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [x.bfloat16() for x in _normal(*((*shape, LATENT + ROPE) for shape in shapes))]


def _normal(*shapes: tuple[int, ...], device: str = "cuda") -> list[Tensor]:
    torch.manual_seed(0)  # every kernel gets the same inputs
    return [torch.randn(shape, dtype=torch.float16, device=device) for shape in shapes]
