"""The tables from which the general kernels read every feature at run time."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsecheck.impls.presets.general import AttentionArguments
from sparsecheck.impls.presets.packed import dense
from sparsecheck.impls.triton.operands import integers
from sparsecheck.impls.triton.ranges import Ranges, Sequences, key_ranges, within_chunks
from sparsecheck.impls.triton.storage import Layout, Pages, find_pages, layout_of, numbers_like


class Sizes(NamedTuple):
    """The kernels load these from memory: Triton specialises on any integer in a tuple.

    A table that is not given has a width of 0.
    """

    kv_heads: int
    group: int
    page_size: int
    pages: int  # for each sequence
    block_size: int
    block_heads: int  # Hkv or Hq
    block_mask_width: int
    block_lengths_width: int
    key_mask_width: int
    tree_mask_width: int
    slopes_width: int
    bias_width: int
    record_width: int
    derivatives_width: int


class Plan(NamedTuple):
    """One kernel argument. Each tensor is aligned and has one dtype, so it causes no compile."""

    sizes: Tensor  # `Sizes`
    q_starts: Tensor  # [sequences + 1]
    k_starts: Tensor  # likewise, as if the keys were packed
    positions: Tensor  # [query tokens]
    firsts: Tensor  # [query tokens]: of each one's range
    ends: Tensor
    page_table: Tensor  # [sequences, pages]
    paddings: Tensor  # [sequences]: the place of each one's first key
    k_layout: Layout
    v_layout: Layout
    block_mask: Tensor  # [query tokens, block heads, blocks]
    block_lengths: Tensor  # [sequences, blocks]
    key_mask: Tensor  # [sequences, Hkv, Tk]
    tree_mask: Tensor  # [sequences, Tq, Tq]
    slopes: Tensor  # [sequences, Hq]
    bias: Tensor  # [query tokens, Hq, Tk]
    record: Tensor  # likewise. `mod_tables` explains these two
    derivatives: Tensor
    scale: float
    softcap: float  # 0 for none


def make_plan(
    x: AttentionArguments,
    sequences: Sequences,
    most_keys: int,
    record: Tensor | None = None,
    derivatives: Tensor | None = None,
) -> Plan:
    def table(given: Tensor | None, dtype: torch.dtype) -> Tensor:
        return x.q.new_empty(1, 1, 0, dtype=dtype) if given is None else dense(given.to(dtype))

    heads, kv_heads, pages = x.q.shape[1], x.k.shape[-2], find_pages(x, sequences)
    slopes = None if x.alibi_slopes is None else x.alibi_slopes.expand(len(pages.table), heads)
    tables = {
        "block_mask": table(_block_mask(x, sequences, pages, most_keys), torch.bool),
        "block_lengths": table(x.block_lengths, torch.int32),
        "key_mask": table(x.key_mask, torch.bool),
        "tree_mask": table(x.tree_mask, torch.bool),
        "slopes": table(slopes, torch.float32),
        "bias": table(x.bias, torch.float32),
        "record": table(record, torch.float32),
        "derivatives": table(derivatives, torch.float32),
    }
    sizes = Sizes(
        kv_heads=kv_heads,
        group=heads // kv_heads,
        page_size=pages.size,
        pages=pages.table.shape[1],
        block_size=x.block_size,
        block_heads=tables["block_mask"].shape[1],
        **{f"{name}_width": each.shape[-1] for name, each in tables.items()},
    )
    ranges = _ranges(x, sequences)
    return Plan(
        sizes=numbers_like(x.q, sizes, torch.int32),
        q_starts=sequences.q_starts,
        k_starts=sequences.k_starts,
        positions=sequences.positions.int(),
        firsts=ranges.firsts,
        ends=ranges.ends,
        page_table=pages.table,
        paddings=pages.paddings,
        k_layout=layout_of(x.k, x.k_scale, x.scale_group),
        v_layout=layout_of(x.v, x.v_scale, x.scale_group),
        scale=float(x.scale),
        softcap=float(x.softcap or 0),
        **tables,
    )


def _ranges(x: AttentionArguments, sequences: Sequences) -> Ranges:
    ranges = key_ranges(sequences, x.window, lookahead=0 if x.causal else x.lookahead)
    return within_chunks(ranges, sequences, x.chunk) if x.chunk else ranges


def _block_mask(
    x: AttentionArguments, sequences: Sequences, pages: Pages, most_keys: int
) -> Tensor | None:
    """Either kind of selection, as flags [query tokens, Hkv or Hq, blocks]."""
    if x.block_mask is not None:
        return x.block_mask[sequences.of_query, :, sequences.query_numbers() // x.query_block]
    if x.block_indices is None:
        return None
    places = pages.capacity if x.left_padded else most_keys
    return _flag_listed(integers(x.block_indices), x.block_counts, -(-places // x.block_size))


def _flag_listed(ids: Tensor, counts: Tensor | int | None, blocks: int) -> Tensor:
    """ids: [query tokens, heads, slots]. Padding sets a spare flag after the last block's."""
    is_live = (ids >= 0) & (ids < blocks)
    if counts is not None:
        slot = torch.arange(ids.shape[2], device=ids.device)
        is_live &= slot < (counts[..., None] if isinstance(counts, Tensor) else counts)
    flags = ids.new_zeros(*ids.shape[:2], blocks + 1, dtype=torch.bool)
    return flags.scatter_(2, ids.where(is_live, blocks).long(), True)
