"""Masks say which keys a query sees. They are values, and hold no code that applies them.

Each implementation decodes them for itself, so that no masking code is shared.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sparsecheck.spec.arrays import Flags, Integers, first_index
from sparsecheck.spec.errors import invalid, require_integer
from sparsecheck.spec.mods import Mod
from sparsecheck.spec.span import Span


@dataclass(frozen=True)
class Band:
    """A query at p sees key j if p - behind < j <= p + ahead. None sets no limit."""

    behind: int | None = None
    ahead: int | None = None


CAUSAL = Band(ahead=0)


@dataclass(frozen=True)
class BlockCausal:
    """A query sees no block that starts after it."""

    size: int


@dataclass(frozen=True, eq=False)
class Lines:
    """For each sequence and query head: keys that all queries see, and distances behind them."""

    columns: Integers = field(repr=False)  # [sequences, Hq, columns]
    diagonals: Integers = field(repr=False)  # [sequences, Hq, diagonals]
    size: int  # of the tiles that a diagonal shows
    is_literal: bool = False  # it shows only its own keys


@dataclass(frozen=True, eq=False)
class Blocks:
    """The key blocks that each query token selects, as the lists that a kernel receives.

    indices: [tokens, Hkv or Hq, width]. Ids count from the start of the sequence, or of its cache.
        An id whose block holds none of its keys is padding.
    counts: [tokens, those heads], one int or None. Slots from the count on are ignored.
    """

    indices: Integers = field(repr=False)
    size: int
    counts: Integers | int | None = field(default=None, repr=False)
    query_block: int = 1  # tokens that share a list, counted from their sequence's first query
    duplicates: str = "undefined"  # or a block that a list names twice counts "once" or "twice"

    def __post_init__(self) -> None:
        require_integer("block_size", self.size, 1)
        if self.indices.ndim != 3:
            raise invalid("block_indices.shape", self.indices.shape, "(tokens, Hkv, width)")
        if isinstance(self.counts, np.ndarray):
            if self.counts.shape != self.indices.shape[:2]:
                raise invalid("block_counts.shape", self.counts.shape, str(self.indices.shape[:2]))
            if (self.counts < 0).any():
                token, head = first_index(self.counts < 0)
                field = f"block_counts at token {token}, KV head {head}"
                raise invalid(field, int(self.counts[token, head]), "a count of at least 0")
        elif self.counts is not None:
            require_integer("block_counts", self.counts, 0)

    @property
    def width(self) -> int:
        return int(self.indices.shape[2])


@dataclass(frozen=True)
class Chunks:
    """A query at p sees key j if j // size == p // size."""

    size: int


@dataclass(frozen=True, eq=False)
class Tree:
    """Which of the queries' own keys, the last of a sequence, each sees. It sees all earlier."""

    flags: Flags = field(repr=False)  # [sequences, the most queries, the most queries]


@dataclass(frozen=True, eq=False)
class KeyMask:
    flags: Flags = field(repr=False)  # [sequences, Hkv, the most keys]


@dataclass(frozen=True, eq=False)
class BlockLengths:
    """Only the first so many places of each block count."""

    lengths: Integers = field(repr=False)  # [sequences, blocks]


@dataclass(frozen=True)
class MaskFn:
    mod: Mod


Mask = Band | BlockCausal | Blocks | Lines | Chunks | Tree | KeyMask | BlockLengths | MaskFn


def every_block(sequences: Sequence[Span], heads: int, size: int) -> Blocks:
    blocks = max([1, *(span.blocks(size).stop for span in sequences)])
    tokens = sum(span.q_len for span in sequences)
    return Blocks(np.broadcast_to(np.arange(blocks), (tokens, heads, blocks)), size)


def lists_of_mask(mask: Flags, sequences: Sequence[Span], size: int, step: int) -> Blocks:
    """mask: [sequences, heads, rows, key blocks], with a row for every `step` queries."""
    rows = max((-(-span.q_len // step) for span in sequences), default=0)
    blocks = max((span.blocks(size).stop for span in sequences if span.k_len), default=0)
    if mask.shape[2] < rows or mask.shape[3] < blocks:
        expected = f"at least {rows} and {blocks}, for blocks of {size}"
        raise invalid("the number of block_mask's rows and blocks", mask.shape[2:], expected)
    live = np.zeros_like(mask)
    for number, span in enumerate(sequences):
        ids = span.blocks(size)
        its_own = np.s_[number, :, : -(-span.q_len // step), ids.start : ids.stop]
        live[its_own] = mask[its_own]
    counts = live.sum(axis=3, keepdims=True)
    is_filled = np.arange(max(1, counts.max(initial=0))) < counts
    lists = np.full(is_filled.shape, -1)
    lists[is_filled] = np.flatnonzero(live) % max(1, mask.shape[3])
    by_token = [lists[n][:, np.arange(span.q_len) // step] for n, span in enumerate(sequences)]
    return Blocks(np.concatenate(by_token, axis=1).swapaxes(0, 1), size, query_block=step)
