"""All of NSA, from our other Triton kernels. `presets.signatures` has the arguments."""

import torch
import triton
from torch import Tensor

from sparsecheck.impls.presets.general import AttentionArguments
from sparsecheck.impls.presets.signatures import FullNsaArguments, TopkArguments, takes
from sparsecheck.impls.triton.compression import Blocks, block_means, cut_into_blocks
from sparsecheck.impls.triton.compression_kernels import importance_kernel
from sparsecheck.impls.triton.function import triton_nsa
from sparsecheck.impls.triton.general import attend_from
from sparsecheck.impls.triton.operands import operands
from sparsecheck.impls.triton.ranges import Sequences, locate_queries
from sparsecheck.impls.triton.sizes import ROWS, padded
from sparsecheck.impls.triton.topk import SHORT_ROWS, best_columns

RANKED_BLOCKS = 64  # in one tile of importances


@takes(FullNsaArguments)
def triton_nsa_full(x: FullNsaArguments) -> dict[str, Tensor]:
    sequences = locate_queries(x.cu_seqlens_q, x.cu_seqlens_k, len(x.q))
    blocks = cut_into_blocks(sequences.k_starts, x.block_size)
    k_cmp, v_cmp = block_means(x.k, blocks), block_means(x.v, blocks)
    o_cmp, lse = attend_from(
        _among_means(sequences, blocks, x.block_size),
        AttentionArguments(x.q, k_cmp, v_cmp, x.cu_seqlens_q, x.scale),
    )
    indices = _select_blocks(x, sequences, blocks, k_cmp.detach(), lse.detach())
    o_slc, _ = triton_nsa(
        *(x.q, x.k, x.v, indices),
        block_size=x.block_size,
        scale=x.scale,
        cu_seqlens=(sequences.q_starts, sequences.k_starts),
    )
    stages = {"k_cmp": k_cmp, "v_cmp": v_cmp, "indices": indices, "o_cmp": o_cmp, "o_slc": o_slc}
    out = _gated(x.g_cmp, o_cmp) + _gated(x.g_slc, o_slc)
    if x.window is not None:
        if x.g_swa is None:
            raise ValueError(f"g_swa is None; expected a gate for the window of {x.window}")
        window = AttentionArguments(x.q, x.k, x.v, x.cu_seqlens_q, x.scale, window=x.window)
        stages["o_swa"], _ = attend_from(sequences, window)
        out = out + _gated(x.g_swa, stages["o_swa"])
    return stages | {"out": out.to(x.q.dtype)}


def _among_means(sequences: Sequences, blocks: Blocks, block_size: int) -> Sequences:
    """A query sits at the mean of the last block that ends at or before it."""
    complete = (sequences.positions + 1).clamp(min=0) // block_size
    return sequences._replace(k_starts=blocks.starts, positions=complete - 1)


def _select_blocks(
    x: FullNsaArguments, sequences: Sequences, blocks: Blocks, k_cmp: Tensor, lse: Tensor
) -> Tensor:
    """The most important blocks of each token and KV head: [query tokens, Hkv, top_k]."""
    q, k_cmp = operands(x.q.detach(), k_cmp)
    (tokens, heads, head_dim), kv_heads = q.shape, k_cmp.shape[1]
    importance = lse.new_empty(tokens * kv_heads, blocks.most)
    tiles = triton.cdiv(int(sequences.q_starts.diff().max()), ROWS)
    if importance.numel():
        programs = (len(sequences.q_starts) - 1) * kv_heads * tiles
        with torch.cuda.device_of(q):
            importance_kernel[(programs, triton.cdiv(blocks.most, RANKED_BLOCKS))](
                *(q, k_cmp, lse, importance, sequences.q_starts, sequences.k_starts),
                *(blocks.starts, float(x.scale), kv_heads, heads // kv_heads, blocks.most),
                *(x.block_size, tiles, head_dim, padded(head_dim), RANKED_BLOCKS, ROWS),
                num_stages=2,
            )
    candidates = (sequences.positions // x.block_size + 1).repeat_interleave(kv_heads)
    ranking = TopkArguments(importance, torch.zeros_like(candidates), candidates, x.top_k)
    return best_columns(ranking, SHORT_ROWS).view(tokens, kv_heads, x.top_k)


def _gated(gate: Tensor, branch: Tensor) -> Tensor:
    return gate.float()[..., None] * branch.float()
