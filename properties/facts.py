"""What a case's own tensors show, worked out once for all triggers."""

from functools import cached_property

import numpy as np

from sparsecheck.oracle.blas import one_blas_thread
from sparsecheck.oracle.visibility import key_ranges
from sparsecheck.spec.arrays import Flags, Floats, Integers
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.case import Case

_MOST_PAIRS = 2**22  # past that, the triggers that need a mask are not looked for


class Facts:
    def __init__(self, case: Case) -> None:
        self.case, self.problem, self.layout = case, case.problem, case.layout
        self.size, self.spans = self.problem.block_size, list(self.problem.sequences())
        self.longest = max(self.spans, key=lambda span: span.q_len * span.k_len)
        self.pairs = list(zip(self.problem.q_lens, self.problem.k_lens, strict=True))

    @property
    def attention(self) -> Attention:
        return self.case.attention

    @cached_property
    def lists(self) -> "Lists":
        return Lists(self.case)

    @cached_property
    def mask(self) -> Flags:
        """[Tq, Tk] of the longest sequence's first head."""
        if not 0 < self.longest.q_len * self.longest.k_len <= _MOST_PAIRS:
            raise NoMaskError
        ranges = next(key_ranges(self.attention, self.longest, 0))
        edges = np.zeros((self.longest.q_len, self.longest.k_len + 1), dtype=np.int8)
        tokens, slots = np.nonzero(ranges.stops > ranges.starts)
        edges[tokens, ranges.starts[tokens, slots]] += 1
        edges[tokens, ranges.stops[tokens, slots]] -= 1
        return edges[:, :-1].cumsum(axis=1, dtype=np.int8) > 0

    @cached_property
    def logits(self) -> Floats:
        """Of the longest sequence's first head, NaN where not visible."""
        q, k = self.attention.q[self.longest.queries, 0], self.attention.k[self.longest.keys, 0]
        with one_blas_thread():
            return np.where(self.mask, self.attention.scale * (q @ k.T), np.nan)

    @cached_property
    def steps(self) -> Floats:
        """How the block maximum moves from one key block to the next."""
        return np.diff(np.fmax.reduceat(self.logits, self._starts, axis=1), axis=1)

    @cached_property
    def selected(self) -> Flags:
        """[Tq, blocks] of the longest sequence's first head."""
        return self.mask[:, self._starts]

    @cached_property
    def _starts(self) -> Integers:
        """The first key of each of that sequence's blocks."""
        places = self.size * np.array(self.longest.blocks(self.size), dtype=np.int64)
        starts: Integers = np.maximum(places - self.longest.origin, 0)
        return starts

    def dead_keys(self) -> Floats:
        dead = np.repeat(
            ~self.selected.any(axis=0), np.diff(self._starts, append=self.longest.k_len)
        )
        return self.attention.k[self.longest.keys, 0][dead]


class Lists:
    """The slots [query tokens, list heads, width] of the blocks that a kernel goes through."""

    def __init__(self, case: Case) -> None:
        blocks, problem = case.visited_blocks(), case.problem
        self.ids, self.width, self.has_one_count = (
            blocks.indices,
            blocks.width,
            isinstance(blocks.counts, int),
        )
        counts = blocks.width if blocks.counts is None else blocks.counts
        self.counts = np.broadcast_to(counts, self.ids.shape[:2])
        self.counted = np.arange(blocks.width) < self.counts[..., None]
        ends = [span.blocks(blocks.size).stop for span in problem.sequences()]
        self.in_range = (self.ids >= 0) & (
            self.ids < np.repeat(ends, problem.q_lens)[:, None, None]
        )
        self.live, self.pads = self.in_range & self.counted, self.ids[~self.in_range & self.counted]

    def neighbours(self, compare: np.ufunc) -> bool:
        both = self.live[..., :-1] & self.live[..., 1:]
        return bool((both & compare(self.ids[..., :-1], self.ids[..., 1:])).any())


class NoMaskError(Exception):
    pass
