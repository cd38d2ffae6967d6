"""The first stages of the model kernel: which keys the queries of one head see."""

from typing import Any

import numpy as np

from sparsecheck.properties.faults.loop_variants import covered
from sparsecheck.properties.faults.registry import Fault
from sparsecheck.properties.faults.slips import Axis
from sparsecheck.spec.arrays import Flags, Integers
from sparsecheck.spec.case import Case
from sparsecheck.spec.masks import (
    Band,
    BlockCausal,
    BlockLengths,
    Chunks,
    KeyMask,
    Lines,
    Mask,
    Tree,
)
from sparsecheck.spec.span import Span


class MaskModel:
    """The heads that share one selection in one sequence. Keys run to whole blocks, K in all.

    ids: [Tq, S]; counts, position, last_key: [Tq]; copies, selected, is_shown, slashes: [Tq, K];
    exists, columns: [K].
    """

    def __init__(self, case: Case, span: Span, number: int, fault: Fault | None) -> None:
        self.case, self.span, self.number, self.fault = case, span, number, fault
        self.problem, self.blocks = case.attention, case.visited_blocks()
        self.size, self.slots = self.blocks.size, np.arange(self.blocks.width)
        self.keys = np.arange(-(-span.k_len // self.size) * self.size)
        self.own_head = number * self.problem.kv_heads // self.problem.list_heads
        self._select()

    def stage(self, name: str, value: Any) -> Any:
        return self.fault.applied(name, value, self) if self.fault else value

    def _select(self) -> None:
        span = self.span
        index = np.arange(span.q_len)
        length = self.stage("length", span.k_len)
        slip = length - span.k_len + self.stage("query_index", index) - index
        self.position = self.stage("position", span.positions + slip)
        last_key = self.position if self.problem.causal else np.full(span.q_len, len(self.keys))
        self.last_key = self.stage("last_key", last_key)
        tokens = np.arange(span.queries.start, span.queries.stop)
        size = max(1, self.stage("block_size", self.size))
        if self.case.has_lists:
            self.ids = self._read_lists(self.stage("tokens", tokens))
        else:
            if size != self.size and self.blocks.query_block > 1:
                tokens = tokens.take((tokens - tokens[0]) // size * self.size, mode="clip")
            rows, head = self.stage("mask_rows", tokens), self.stage("mask_head", self.number)
            self.ids = self.stage("mask_ids", self.blocks.indices[rows, head])
        self.padding = self.stage("padding", span.origin)
        self.origin = self.stage("origin", self.padding)
        block_of_key = np.maximum(self.origin + self.keys, 0) // size
        self.named = times_named(self.ids, block_of_key[-1] + 1)
        blocks = self.named if self.blocks.duplicates == "twice" else self.named > 0
        self.selected = self.stage("blocks", blocks)[:, block_of_key]
        self.exists = self.stage("exists", self.keys < self.stage("k_len", length))
        visible = self.exists & (self.stage("causal_keys", self.keys) <= self.last_key[:, None])
        for mask in self.problem.masks:
            visible &= self._shown_by(mask)
        self.is_shown = visible
        self.copies = self.stage("copies", self.selected * visible)

    def _shown_by(self, mask: Mask) -> Any:
        """[Tq, K]: what it allows beside the selected blocks and causality."""
        position = self.position[:, None]
        match mask:
            case Band() if mask.behind or mask.ahead:
                window = self.stage("window", mask.behind or np.inf)
                ahead = self.stage("lookahead", mask.ahead or np.inf)
                first = self.stage("first_key", self.position - window + 1)
                keys = self.stage("window_keys", self.keys)
                return (keys >= first[:, None]) & (keys <= position + ahead)
            case Chunks(size):
                own = self.stage("own_chunk", self.stage("chunk_position", position) // size)
                return self.stage("in_chunk", self.stage("chunk_keys", self.keys) // size == own)
            case Tree(flags):
                own = self.keys - self.stage("first_new_key", self.span.k_len - self.span.q_len)
                tree = self.stage("tree", flags[self.stage("tree_sequence", self.span.number)])
                return (own < 0) | tree[: self.span.q_len].take(own, axis=1, mode="clip")
            case KeyMask(flags):
                row = flags[self.stage("key_mask_row", (self.span.number, self.own_head))]
                columns = self.stage("key_mask_columns", self.keys)
                return self.stage("key_mask", row.take(columns, mode="clip"))
            case BlockLengths(lengths):
                self.lengths = lengths[self.stage("lengths_sequence", self.span.number)]
                blocks, within = np.divmod(self.origin + self.keys, self.problem.block_size)
                within = self.stage("place_in_block", within)
                return within < self.stage("lengths", self.lengths.take(blocks, mode="clip"))
            case BlockCausal(size):
                return self.keys // size <= position // size
            case Lines():
                own = (
                    self.stage("line_sequence", self.span.number),
                    self.stage("line_head", self.number),
                )
                self.diagonals = self._lines("diagonals", mask.diagonals[own])
                self.columns = np.isin(self.keys, self._lines("columns", mask.columns[own]))
                self.slashes = self.stage(
                    "slashes", self.literal() if mask.is_literal else self._tiled()
                )
                return self.slashes | self.columns
        return True

    def _lines(self, name: str, lines: Integers) -> Integers:
        lines = self.stage(name, lines)
        ranks = Axis(lines.argsort().argsort(), len(lines), self.problem)
        return np.extract(covered(self.fault, f"sorted_{name}", ranks), lines)

    def literal(self) -> Flags:
        """[Tq, K]: the diagonals' own keys."""
        return np.isin(np.arange(self.span.q_len)[:, None] - self.keys, self.diagonals)

    def _tiled(self) -> Flags:
        shown = np.zeros((len(self.keys) // self.size, len(self.keys)), dtype=bool)
        for tile, row in enumerate(shown, start=1):
            for last in np.sort(tile * self.size - 1 - self.diagonals):
                if last >= 0 and not row[last]:
                    first = max(last + 1 - self.size, np.flatnonzero(row).max(initial=-1) + 1)
                    row[first : first + self.size] = True
        return shown[np.arange(self.span.q_len) // self.size]

    def _read_lists(self, tokens: Integers) -> Integers:
        indices, width = self.blocks.indices, self.blocks.width
        head = self.stage("list_head", self.number)
        counts = width if self.blocks.counts is None else self.blocks.counts
        counts = np.broadcast_to(np.minimum(counts, width), indices.shape[:2])
        self.counts = self.stage("counts", counts[self.stage("count_rows", tokens), head])
        ids = self.stage("ids", indices[self.stage("list_rows", tokens), head])
        return np.where(self.slots < self.counts[:, None], ids, -1)


def times_named(ids: Integers, blocks: int) -> Integers:
    """[Tq, S] as [Tq, blocks]."""
    rows, slots = np.nonzero((ids >= 0) & (ids < blocks))
    counts = np.bincount(rows * blocks + ids[rows, slots], minlength=len(ids) * blocks)
    return counts.reshape(len(ids), blocks)
