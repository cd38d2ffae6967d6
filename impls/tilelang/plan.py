"""The small tables through which the general kernel learns a call's features at run time.

The band and chunks become one range of keys for each query, and what hides a key from all queries
becomes a cell of -1. The masks over pairs are left for the kernel to look up.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsecheck.impls.presets.general import AttentionArguments
from sparsecheck.impls.presets.mod_tables import Queries
from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.tilelang.ranges import band_ranges, inverted, locate_tokens
from sparsecheck.impls.tilelang.score_kernels import NO_SCORE_MOD
from sparsecheck.impls.tilelang.storage import Storage


class Tables(NamedTuple):
    """In the order in which the kernels take them. A mask that is not given has one element."""

    cells: Tensor  # [keys, Hkv]: the key's row in K and V as [cells, channels], or -1 if hidden
    # [keys, 6]: the range of queries that reach it, its sequence, its number in that, and its
    # columns in `blocks` and in `tree`, which are negative where that mask does not apply
    keys: Tensor
    queries: Tensor  # [queries, 2]: its position, and its row in `blocks`
    tree: Tensor  # [queries, Tq], uint8
    blocks: Tensor  # [rows, Hkv or Hq, blocks], uint8
    slopes: Tensor  # [sequences, Hq], float32, and 0 without ALiBi
    mod: Tensor  # shaped as the bias is, float32


class Plan(NamedTuple):
    tables: Tables
    ranges: Tensor  # [queries, 2], as `ranges` explains
    readers: Tensor  # [keys, 2], their inverse
    k_starts: Tensor  # [sequences + 1]
    queries: Queries
    mod_use: int = NO_SCORE_MOD

    def with_mod_table(self, use: int, table: Tensor) -> "Plan":
        return self._replace(tables=self.tables._replace(mod=table), mod_use=use)


def plan_attention(x: AttentionArguments, storage: Storage, position: Tensor | None) -> Plan:
    """There must be queries and keys. `position` [queries] overrides where the queries sit."""
    sequence, number = locate_tokens(x.cu_seqlens_q, len(x.q))
    if position is None:
        position = _positions(x, storage, sequence, number)
    lookahead = 0 if x.causal else x.lookahead
    ranges = band_ranges(storage.starts, sequence, position, lookahead, x.window, x.chunk)
    readers = inverted(ranges, len(storage.slot))
    tree, draft = _tree(x, storage, sequence, number)
    blocks, block_row, block = _blocks(x, storage, sequence, number)
    slopes = x.q.new_zeros(1) if x.alibi_slopes is None else x.alibi_slopes.detach()
    tables = (
        _cells(x, storage).int(),
        torch.column_stack([readers, storage.sequence, storage.number, block, draft]).int(),
        torch.column_stack([position, block_row]).int(),
        tree.bool().view(torch.uint8),
        blocks.bool().view(torch.uint8),
        slopes.float().expand(len(storage.starts) - 1, x.q.shape[1]),
        x.q.new_zeros(1, 1, 1, dtype=torch.float32),
    )
    queries = Queries(sequence, number, storage.starts.diff()[sequence])
    return Plan(Tables(*map(dense, tables)), ranges, readers, storage.starts, queries)


def _positions(x: AttentionArguments, storage: Storage, sequence: Tensor, number: Tensor) -> Tensor:
    stride = x.key_stride or 1
    to_the_end = stride * storage.starts.diff().long() - x.cu_seqlens_q.diff()
    offset = to_the_end[sequence] if x.query_offset is None else x.query_offset
    return (number + offset + 1) // stride - 1


def _cells(x: AttentionArguments, storage: Storage) -> Tensor:
    kv_heads = x.k.shape[-2]
    cells = storage.slot[:, None] * kv_heads + torch.arange(kv_heads, device=x.k.device)
    if x.key_mask is not None:
        cells = cells.where(x.key_mask[storage.sequence, :, storage.number].bool(), -1)
    if x.block_lengths is not None:
        length = x.block_lengths[storage.sequence, storage.place // x.block_size]
        cells = cells.where((storage.place % x.block_size < length)[:, None], -1)
    return cells


def _tree(
    x: AttentionArguments, storage: Storage, sequence: Tensor, number: Tensor
) -> tuple[Tensor, Tensor]:
    """The mask, and each key's column in it."""
    if x.tree_mask is None:
        return number.new_ones(1, 1), torch.full_like(storage.number, -1)
    earlier_keys = storage.starts.diff() - x.cu_seqlens_q.diff()
    return x.tree_mask[sequence, number], storage.number - earlier_keys[storage.sequence]


def _blocks(
    x: AttentionArguments, storage: Storage, sequence: Tensor, number: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The mask, each query's row in it, and each key's column."""
    token, block = torch.arange(len(x.q), device=x.q.device), storage.place // x.block_size
    if x.block_mask is not None:
        row = sequence * x.block_mask.shape[2] + number // x.query_block
        return x.block_mask.transpose(1, 2).flatten(0, 1), row, block
    if x.block_indices is not None:
        return _bitmap(x.block_indices.long(), x.block_counts, int(block.max()) + 1), token, block
    return number.new_ones(1, 1, 1), token, torch.full_like(block, -1)


def _bitmap(indices: Tensor, counts: Tensor | int | None, blocks: int) -> Tensor:
    """[queries, heads, blocks + 1] from [queries, heads, slots]. Padding marks the last column."""
    is_padding = (indices < 0) | (indices >= blocks)
    if counts is not None:
        slot = torch.arange(indices.shape[2], device=indices.device)
        is_padding |= slot >= (counts[..., None] if isinstance(counts, Tensor) else counts)
    bitmap = is_padding.new_zeros(*indices.shape[:2], blocks + 1)
    return bitmap.scatter_(2, indices.masked_fill(is_padding, blocks), True)
