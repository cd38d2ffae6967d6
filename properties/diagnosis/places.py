"""Describe a set of (query, key) pairs by the narrowest conditions that hold for all of them."""

from collections.abc import Iterable, Iterator

import numpy as np

from sparsecheck.properties.diagnosis.pairs import Pairs
from sparsecheck.properties.facts import Lists
from sparsecheck.spec.arrays import Flags, Integers
from sparsecheck.spec.case import Case

Condition = tuple[str, Flags]
_TILES = (64, 32, 16, 128)
_TERMS = 2
_WORTH_SAYING = 0.3  # the share of the other pairs that a condition must rule out


def narrowest(chosen: Flags, among: Flags, conditions: Iterable[Condition]) -> list[str]:
    """Of conditions that do equally well, the first wins."""
    holding = [(text, flags) for text, flags in conditions if not (chosen & ~flags).any()]
    others, terms = among & ~chosen, list[str]()
    while holding and others.any() and len(terms) < _TERMS:
        text, flags = min(holding, key=lambda condition: int((others & condition[1]).sum()))
        if (others & flags).sum() > (1 - _WORTH_SAYING) * others.sum():
            break
        others = others & flags
        terms.append(text)
    return terms


class Places:
    """Facts about every pair, as arrays that broadcast to [Tq, Hq, Tk]."""

    def __init__(self, case: Case, pairs: Pairs) -> None:
        problem = self._problem = pairs.problem
        self._due, self._size, self.has_lists = pairs.due > 0, problem.block_size, case.has_lists
        q_lens, k_lens = np.array(problem.q_lens), np.array(problem.k_lens)
        spans = list(problem.sequences())
        self.sequence = np.repeat(np.arange(len(q_lens)), q_lens)[:, None, None]
        self.owner = np.repeat(np.arange(len(k_lens)), k_lens)
        self.token = np.concatenate([np.arange(n) for n in q_lens])[:, None, None]
        self.key = np.concatenate([np.arange(n) for n in k_lens])
        self.q_len, self.k_len = q_lens[self.sequence], k_lens[self.sequence]
        self.position = np.concatenate([span.positions for span in spans])[:, None, None]
        origins = np.array([span.origin for span in spans])
        self.head = np.arange(problem.heads)[:, None]
        self.block = (origins[self.owner] + self.key) // self._size
        self.own = self.owner == self.sequence
        self.reachable = self.own & ((self.key <= self.position) | (not problem.causal))

        lists, sharing = Lists(case), problem.heads // problem.list_heads
        self._ids = lists.ids.repeat(sharing, axis=1)
        self._counted, self._live = (x.repeat(sharing, axis=1) for x in (lists.counted, lists.live))
        self.selected = self._named_by(self._live) > 0

    def _named_by(self, slots: Flags) -> Integers:
        """How many of the given slots [Tq, Hq, width] name each key's block."""
        blocks = np.arange(self.block.max(initial=0) + 1)
        by_block = (slots[..., None] & (self._ids[..., None] == blocks)).sum(axis=2)
        return np.asarray(by_block[..., self.block] * self.own)

    def unwanted_keys(self) -> Iterator[Condition]:
        """For pairs that a query should not see. The general come first, and so win a tie."""
        yield "keys of other sequences", ~self.own
        future = self.selected & (self.key > self.position)
        own_block = self.block == self.position // self._size
        yield "keys after the query", future
        yield "keys after the query in its own block", future & own_block
        yield "the key just after the query", future & (self.key == self.position + 1)
        unselected = self.reachable & ~self.selected
        yield "unselected blocks", unselected
        yield "unselected blocks, also after the query", self.own & ~self.selected
        yield "blocks named behind the count", unselected & (self._named_by(~self._counted) > 0)
        yield "block 0 where it is not selected", unselected & (self.block == 0)
        is_last = self.block == (self.k_len - 1) // self._size
        yield "the last block where it is not selected", unselected & is_last
        yield "its own block where that is not selected", unselected & own_block
        spill = unselected & (self.key >= self._size) & np.roll(self.selected, self._size, axis=2)
        for keys in (1, self._size // 3, self._size // 2):
            yield "keys just past a selected block", spill & (self.key % self._size < keys)
        for shared in self._seen_by_neighbours():
            yield "blocks that only other queries in its tile select", unselected & shared
        by_any_head = self.selected.any(axis=1, keepdims=True)
        yield "blocks that only another KV head selects", unselected & by_any_head

    def _seen_by_neighbours(self) -> Iterator[Flags]:
        problem = self._problem
        kv_head = self.sequence * problem.kv_heads + self.head // problem.group
        in_reach = self.selected & (self.block * self._size <= self.position) | self._due
        for number in (self.token * problem.group + self.head % problem.group, self.token):
            for rows in _TILES:
                tile = (number // rows * (kv_head.max() + 1) + kv_head)[..., 0]
                union = np.zeros((tile.max() + 1, len(self.key)), dtype=bool)
                np.logical_or.at(union, tile, in_reach)
                yield union[tile]

    def wanted_keys(self, chosen: Flags) -> Iterator[Condition]:
        """For pairs that a query should see."""
        within, last_block = self.key % self._size, (self.k_len - 1) // self._size
        yield "the key at the query's position", self.key == self.position
        yield "the sequence's last key", self.key == self.k_len - 1
        yield "the last key of a block", within == self._size - 1
        yield "the first key of a block", within == 0
        yield "block 0", self.block == 0
        yield "the ragged last block", self.key >= self.k_len // self._size * self._size
        yield "the last block", self.block == last_block
        yield "the query's own block", self.block == self.position // self._size
        yield "keys after the query", self.key > self.position
        yield "blocks after the query", self.block * self._size > self.position
        yield from _from_on("a block's keys from {} on", within, chosen, step=8)
        yield from _from_on("blocks from {} on", self.block, chosen)
        for text, slots in self._slots() if self.has_lists else ():
            yield text, self._named_by(slots & self._live) > 0
        yield "a block that its list names twice", self._named_by(self._live) > 1

    def _slots(self) -> Iterator[Condition]:
        slot, live = np.arange(self._ids.shape[2]), self._live
        yield "the block in the first slot", slot == 0
        yield "the last block in a list", live.cumsum(axis=2) == live.sum(axis=2, keepdims=True)
        for first in (8, 4, 2, 1):
            yield f"blocks in slots from {first} on", slot >= first
        yield "blocks listed behind padding", (~live).cumsum(axis=2) > 0
        highest = np.maximum.accumulate(np.where(live, self._ids, -1), axis=2)
        yield "blocks listed behind one after the query", highest * self._size > self.position
        yield "blocks listed behind a higher one", self._ids < highest

    def offset_rows(self) -> Iterator[Condition]:
        """The rows in which a missing offset shows."""
        yield "in sequences after the first", self.sequence > 0
        yield "in KV heads after the first", self.head >= self._problem.group
        yield "after the first token", self.token > 0

    def rows(self, chosen: Flags, *, as_readers: bool) -> Iterator[Condition]:
        """`as_readers` adds a row's rank among those that see a block, as dk and dv gather them."""
        problem = self._problem
        member = self.head % problem.group
        yield from self.offset_rows()
        yield "in rows that should see no key", self._due.sum(axis=2)[..., None] == 0
        yield "for the last token", self.token == self.q_len - 1
        yield "for the first token", self.token == 0
        yield "for the first token of a block", self.position % self._size == 0
        yield "for the last token of a block", self.position % self._size == self._size - 1
        yield from _from_on("for heads from {} on in a group", member, chosen)
        yield "for the last head of a group", member == problem.group - 1
        yield "for all but the last head of a group", member < problem.group - 1
        rankings = {"rows": (self.token * problem.group + member, self.q_len * problem.group)}
        if as_readers:
            rank, readers = self._readers()
            rankings["rows that select a block"] = rank, readers
            yield "for the last row that selects a block", rank == readers - 1
            yield "for the last token that selects a block", rank >= readers - problem.group
            yield "for the first token that selects a block", rank < problem.group
            yield "for all but the first token that selects a block", rank >= problem.group
        for noun, (number, count) in rankings.items():
            for size in _TILES:
                yield f"in the last, partial tile of the {noun}", number >= count // size * size
                yield f"in all but the last tile of the {noun}", number < (count - 1) // size * size
                yield f"past the first {size} {noun}", number >= size
            yield f"past the first 1/G of the {noun}", number >= count // problem.group
        yield from _from_on("for tokens from {} on", self.token, chosen)

    def _readers(self) -> tuple[Integers, Integers]:
        problem, (queries, heads, keys) = self._problem, self._due.shape
        sees_block = self._due[..., np.arange(keys) - self.key % self._size]
        by_head = sees_block.reshape(queries, problem.kv_heads, problem.group, keys).swapaxes(0, 1)
        rank = by_head.reshape(problem.kv_heads, -1, keys).cumsum(axis=1).reshape(by_head.shape) - 1
        readers = by_head.sum(axis=(1, 2)).repeat(problem.group, axis=0)
        return rank.swapaxes(0, 1).reshape(queries, heads, keys), readers


def _from_on(text: str, values: Integers, chosen: Flags, step: int = 0) -> Iterator[Condition]:
    """A round threshold: a multiple of `step`, or else a power of two."""
    least = int(np.broadcast_to(values, chosen.shape)[chosen].min())
    if first := least // step * step if step else 1 << least.bit_length() >> 1:
        yield text.format(first), values >= first
