"""A case as the tables that flex's mask and score look up, with all sequences end to end.

A feature that is off has a table too, of neutral values, so that one compiled kernel serves all.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparsecheck.impls.adapter.view import CaseView, Tensors


class Tokens(NamedTuple):
    """The queries of a case, or its keys."""

    lengths: Tensor  # [sequences]
    sequence: Tensor  # [tokens]
    number: Tensor  # [tokens], within that sequence

    @classmethod
    def of(cls, lengths: Tensor) -> "Tokens":
        lengths = lengths.long()
        sequence, starts = torch.repeat_interleave(lengths), lengths.cumsum(0) - lengths
        every = torch.arange(len(sequence), device=lengths.device)
        return cls(lengths, sequence, every - starts[sequence])


class Lookup(NamedTuple):
    """A value for each pair: query i and key j have table[i, ..., column[j]]."""

    table: Tensor  # [queries, columns] or [queries, Hq, columns]
    column: Tensor  # [keys]


class Tables:
    def __init__(self, case: CaseView) -> None:
        t = case.tensors("thd")
        self._case, self._t = case, t
        self.queries, self.keys = map(Tokens.of, _lengths(t))
        # A key's number among the queries' own, which are the last. Earlier ones are negative.
        earlier = self.keys.lengths - self.queries.lengths
        self._among_new = self.keys.number - earlier[self.keys.sequence]
        self._place = self.keys.number
        if case.cache == "left":
            self._place = self._place + case.capacity - self.keys.lengths[self.keys.sequence]

    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as [tokens, heads, channels] in q's dtype. It stores any new keys."""
        t = self._t
        return t.q, self._read(t.k, t.k_new, t.k_scale), self._read(t.v, t.v_new, t.v_scale)

    def positions(self) -> Tensor:
        """[queries]: the last key that each has reached."""
        stride, offset = self._case.key_stride or 1, self._case.query_offset
        if offset is None:
            offset = (stride * self.keys.lengths - self.queries.lengths)[self.queries.sequence]
        positions: Tensor = (self.queries.number + offset + 1) // stride - 1
        return positions

    def reach(self) -> tuple[Tensor, Tensor]:
        """[queries] each: the first key that the band and the chunk leave, and the end of those."""
        case, at = self._case, self.positions()
        first, end = torch.zeros_like(at), self.keys.lengths[self.queries.sequence]
        if case.window:
            first = at + 1 - case.window
        if case.causal or case.lookahead:
            end = at + 1 + (0 if case.causal else case.lookahead)
        if case.chunk:
            start = at - at % case.chunk
            first, end = first.maximum(start), end.minimum(start + case.chunk)
        return first, end

    def kept(self) -> Tensor:
        """[keys, Hq]: false where a key is hidden from every query."""
        t, (_, owner, number), size = self._t, self.keys, self._case.block_size
        kept = number.new_ones(len(number), 1, dtype=torch.bool)
        if t.key_mask is not None:
            kept = t.key_mask[owner, :, number].bool()
        if t.block_lengths is not None:
            kept &= (self._place % size < t.block_lengths[owner, self._place // size])[:, None]
        return self._for_each_head(kept)

    def selected(self) -> Lookup:
        case, t, (_, sequence, token) = self._case, self._t, self.queries
        if t.block_mask is not None:
            rows = t.block_mask[:, :, None] if case.op == "decode" else t.block_mask
            table = rows[sequence, :, token // case.query_block]
        elif t.block_indices is not None:
            table = _named(t, -(-case.capacity // case.block_size))
        else:
            return self._constant(True, case.heads)
        return Lookup(self._for_each_head(table), self._place // case.block_size)

    def ancestors(self) -> Lookup:
        """The first column stands for all keys before the tree."""
        if self._t.tree_mask is None:
            return self._constant(True)
        rows = self._t.tree_mask[self.queries.sequence, self.queries.number].bool()
        return Lookup(pad(rows, (1, 0), value=True), (self._among_new + 1).clamp(min=0))

    def bias(self) -> Lookup:
        if self._t.bias is not None:
            return Lookup(self._t.bias.float(), self.keys.number)
        zeros = self._constant(0.0, self._case.heads)
        zeros.table.requires_grad_(self._t.q.requires_grad)  # as a real one would
        return zeros

    def slopes(self) -> Tensor:
        """[queries, Hq]"""
        given: Tensor | None = self._t.alibi_slopes
        slopes = torch.zeros(1, device=self._case.device) if given is None else given
        return slopes.expand(len(self.queries.lengths), self._case.heads)[self.queries.sequence]

    def _constant(self, value: float, *heads: int) -> Lookup:
        table = torch.full((len(self._t.q), *heads, 1), value, device=self._case.device)
        return Lookup(table, torch.zeros_like(self._place))

    def _for_each_head(self, table: Tensor) -> Tensor:
        return table.repeat_interleave(self._case.heads // table.shape[1], dim=1)

    def _read(self, stored: Tensor, new: Tensor | None, scales: Tensor | None) -> Tensor:
        if new is not None:
            page, slot = (index[self._among_new >= 0] for index in self._addresses())
            stored[page, slot] = new
        if self._case.fp8:
            stored = _widened(stored, scales, self._case.fp8).to(self._t.q.dtype)
        return stored[self._addresses()] if self._case.cache else stored

    def _addresses(self) -> tuple[Tensor, Tensor]:
        """[keys] each, on the first two axes of a cache."""
        table, size = self._t.block_table, self._t.k.shape[1]
        if table is None:
            return self.keys.sequence, self._place
        return table[self.keys.sequence, self._place // size].long(), self._place % size


def _lengths(t: Tensors) -> tuple[Tensor, Tensor]:
    """Of each sequence's queries, and of its keys with the new ones."""
    if t.cache_seqlens is None:
        assert t.cu_seqlens is not None and t.cu_seqlens_k is not None  # noqa: PT018 - in "thd"
        return t.cu_seqlens.diff(), t.cu_seqlens_k.diff()
    queries = torch.ones_like(t.cache_seqlens) if t.cu_seqlens is None else t.cu_seqlens.diff()
    return queries, t.cache_seqlens if t.k_new is None else t.cache_seqlens + queries


def _named(t: Tensors, blocks: int) -> Tensor:
    """Index lists as [queries, their heads, blocks]."""
    ids = t.block_indices
    if t.block_counts is not None:
        counts = torch.as_tensor(t.block_counts, device=ids.device)[..., None]
        ids = ids.where(torch.arange(ids.shape[2], device=ids.device) < counts, -1)
    return (ids[..., None] == torch.arange(blocks, device=ids.device)).any(dim=2)


def _widened(stored: Tensor, scales: Tensor | None, kind: int | str) -> Tensor:
    """In float32. `kind` is the domain's fp8: what has a scale, or so many channels."""
    if scales is not None and isinstance(kind, int):
        scales = scales[..., torch.arange(stored.shape[-1], device=stored.device) // kind]
    elif scales is not None and scales.ndim == 1:
        scales = scales.unsqueeze(1)
    return stored.float() if scales is None else stored.float() * scales
