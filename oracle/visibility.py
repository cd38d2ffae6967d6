"""Which keys each query sees."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparsecheck.oracle.lines import line_slots
from sparsecheck.oracle.thinning import differs_by_head, thinned, thins
from sparsecheck.spec.arrays import Flags, Integers, first_index
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.masks import BlockCausal, Blocks, Chunks, Lines
from sparsecheck.spec.span import Span


class KeyRanges(NamedTuple):
    """What the queries of one sequence see, in those heads that share a selection.

    Each slot shows the keys from its start to its stop, counted from the sequence's first.
    """

    starts: Integers  # [Tq, width]; -1 where a slot shows no key
    stops: Integers  # [Tq, width]; the start itself where a slot shows no new key
    counts_repeats: bool  # a block that two slots name is attended twice
    heads: slice  # within the GQA group
    is_aligned: bool = True  # slots start at blocks, in descending order

    @property
    def members(self) -> int:
        return int(self.heads.stop - self.heads.start)

    def keys_seen(self) -> Integers:
        """How many keys each query [Tq] sees."""
        counts: Integers = (self.stops - self.starts).sum(axis=1)
        return counts

    def of(self, tokens: Flags | Integers | slice) -> "KeyRanges":
        return self._replace(starts=self.starts[tokens], stops=self.stops[tokens])

    def readers(self, k_len: int) -> Integers:
        """How many rows see each key [Tk]."""
        return self.members * self.summed(k_len)

    def summed(self, k_len: int, weights: Integers | None = None) -> Integers:
        """For each key [Tk], the weights [Tq] of the queries that see it, or else their number."""
        by_slot = None if weights is None else weights.repeat(self.starts.shape[1])
        opened, closed = (
            np.bincount(edges.ravel() + 1, by_slot, minlength=k_len + 2)
            for edges in (self.starts, self.stops)
        )
        return np.cumsum(opened - closed, dtype=np.int64)[1:-1]


def key_ranges(problem: Attention, span: Span, kv_head: int) -> Iterator[KeyRanges]:
    """One for the whole group, or one for each query head."""
    by_head = differs_by_head(problem, span)
    is_thinned = by_head or thins(problem)
    for ranges in _unthinned(problem, span, kv_head, is_thinned):
        if not is_thinned:
            yield ranges
            continue
        slots, members = (ranges.starts, ranges.stops), 1 if by_head else ranges.members
        for first in range(ranges.heads.start, ranges.heads.stop, members):
            runs = thinned(problem, span, kv_head * problem.group + first, slots)
            yield KeyRanges(*runs, False, slice(first, first + members), is_aligned=False)


def every_ranges(problem: Attention) -> Iterator[tuple[Span, int, KeyRanges]]:
    for span in problem.sequences():
        for kv_head in range(problem.kv_heads):
            for ranges in key_ranges(problem, span, kv_head):
                yield span, kv_head, ranges


def rows_without_keys(problem: Attention) -> Flags:
    """[query tokens, Hq]"""
    flags = np.zeros((problem.queries, problem.kv_heads, problem.group), dtype=bool)
    for span, kv_head, ranges in every_ranges(problem):
        flags[span.queries, kv_head, ranges.heads] = (ranges.keys_seen() == 0)[:, None]
    return flags.reshape(problem.queries, problem.heads)


def _unthinned(
    problem: Attention, span: Span, kv_head: int, is_thinned: bool
) -> Iterator[KeyRanges]:
    blocks, lines = problem.mask(Blocks), problem.mask(Lines)
    first, end = (edge[:, None] for edge in _reach(problem, span))
    lists = problem.list_heads // problem.kv_heads
    members = problem.group // lists
    counts_repeats = blocks is not None and blocks.duplicates == "twice"
    for number in range(lists):
        head, heads = kv_head * lists + number, slice(number * members, (number + 1) * members)
        if blocks:
            starts, stops, is_repeat = _block_slots(blocks, span, head, end)
            if problem.band.behind is None and not (problem.mask(Chunks) or is_thinned):
                yield KeyRanges(starts, np.where(is_repeat, starts, stops), counts_repeats, heads)
                continue
            stops = stops if counts_repeats else np.where(is_repeat, starts, stops)
        else:
            starts, stops = line_slots(lines, span, head) if lines else (first, end)
        starts, stops = np.maximum(starts, first), np.minimum(stops, end)
        starts, stops = (np.where(starts < stops, edges, -1) for edges in (starts, stops))
        yield KeyRanges(starts, stops, counts_repeats, heads, is_aligned=False)


def _reach(problem: Attention, span: Span) -> tuple[Integers, Integers]:
    """[Tq] each: the first key that a query may see, and the end of those."""
    band, position = problem.band, span.positions
    first, end = np.zeros_like(position), np.full_like(position, span.k_len)
    if band.behind is not None:
        first = np.maximum(first, position + 1 - band.behind)
    if band.ahead is not None:
        end = np.minimum(end, position + 1 + band.ahead)
    if chunks := problem.mask(Chunks):
        start = position // chunks.size * chunks.size
        first, end = np.maximum(first, start), np.minimum(end, start + chunks.size)
    if by_block := problem.mask(BlockCausal):
        end = np.minimum(end, (position // by_block.size + 1) * by_block.size)
    return first, end


def _block_slots(
    blocks: Blocks, span: Span, head: int, end: Integers
) -> tuple[Integers, Integers, Flags]:
    """end: [Tq, 1]. Returns [Tq, width]: starts, stops, and the slots that repeat an earlier."""
    ids = blocks.indices[span.queries, head]
    first, last = span.origin // blocks.size, (span.origin + end - 1) // blocks.size
    shown = (ids >= first) & (ids <= last) & (end > 0)
    if isinstance(blocks.counts, np.ndarray):
        shown &= np.arange(blocks.width) < blocks.counts[span.queries, head, None]
    elif blocks.counts is not None:
        shown &= np.arange(blocks.width) < blocks.counts
    ids = np.sort(np.where(shown, ids, -1))[:, ::-1]
    is_repeat = (np.diff(ids, axis=1, prepend=-1) == 0) & (ids >= 0)
    if blocks.duplicates == "undefined" and is_repeat.any():
        token, slot = first_index(is_repeat)
        raise InputError(
            f"block_indices names block {ids[token, slot]} twice at token "
            f"{span.queries.start + token}, KV head {head}; expected distinct "
            'blocks, or a declared convention: Conventions(duplicates="once") or "twice"'
        )
    first_key = ids * blocks.size - span.origin
    starts = np.where(ids < 0, -1, np.maximum(first_key, 0))
    return starts, np.where(ids < 0, -1, np.minimum(first_key + blocks.size, end)), is_repeat
