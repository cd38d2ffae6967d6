"""Which keys each query sees."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from sparsecheck.spec.arrays import Flags, Integers, first_index
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.registry import gathered
from sparsecheck.spec.span import Span


class KeyRanges(NamedTuple):
    """What the queries of one sequence see, in those heads that share a selection.

    Each slot shows the keys from its start to its stop, counted from the sequence's first.
    """

    starts: Integers  # [Tq, width]; -1 where a slot shows no key
    stops: Integers  # [Tq, width]; the start itself where a slot shows no new key
    counts_repeats: bool  # a block that two slots name is attended twice
    heads: slice  # within the GQA group
    is_aligned: bool = True  # slots start at blocks, in descending order. Else none overlap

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
        opened, closed = (
            np.bincount(edges.ravel() + 1, minlength=k_len + 2)
            for edges in (self.starts, self.stops)
        )
        return self.members * np.cumsum(opened - closed)[1:-1]


def key_ranges(case: Case, span: Span, kv_head: int) -> Iterator[KeyRanges]:
    """One for the whole group, or one for each query head."""
    return _special_key_ranges().get(case.op, _block_key_ranges)(case, span, kv_head)


def in_range(case: Case) -> Flags:
    """[query tokens, key tokens], for an operator that is given each row's range."""
    keys = np.arange(case.keys)
    flags: Flags = (case.extras["starts"][:, None] <= keys) & (keys < case.extras["ends"][:, None])
    return flags


@functools.cache
def _special_key_ranges() -> dict[str, Callable[[Case, Span, int], Iterator[KeyRanges]]]:
    return gathered(f"{__package__}.operators", "KEY_RANGES")


def _block_key_ranges(case: Case, span: Span, kv_head: int) -> Iterator[KeyRanges]:
    window = case.options.get("window")
    lists, size = case.list_heads // case.kv_heads, case.selection.block_size
    members, last_key = case.group // lists, last_keys(case, span)[:, None]
    for number in range(lists):
        list_head = kv_head * lists + number
        blocks = np.sort(_visible_blocks(case, span, list_head, last_key))[:, ::-1]
        is_repeat = (np.diff(blocks, axis=1, prepend=-1) == 0) & (blocks >= 0)
        if case.conventions.duplicates == "undefined" and is_repeat.any():
            token, slot = first_index(is_repeat)
            raise InputError(
                f"block_indices names block {blocks[token, slot]} twice at token "
                f"{span.queries.start + token}, KV head {list_head}; expected distinct "
                'blocks, or a declared convention: Conventions(duplicates="once") or "twice"'
            )
        first_key = blocks * size - span.origin
        starts = np.where(blocks < 0, -1, np.maximum(first_key, 0))
        stops = np.minimum(first_key + size, last_key + 1)
        stops = np.where((blocks < 0) | is_repeat, starts, stops)
        if window:
            starts = np.maximum(starts, _positions(case, span)[:, None] + 1 - window)
            starts, stops = (np.where(starts < stops, edges, -1) for edges in (starts, stops))
        heads = slice(number * members, (number + 1) * members)
        yield KeyRanges(starts, stops, case.conventions.duplicates == "twice", heads, not window)


def _positions(case: Case, span: Span) -> Integers:
    shift = span.k_len - span.q_len if case.conventions.alignment == "bottom-right" else 0
    return np.arange(span.q_len) + shift


def last_keys(case: Case, span: Span) -> Integers:
    """The last that each query [Tq] may see."""
    size, conventions = case.selection.block_size, case.conventions
    position = _positions(case, span)
    if case.causal:
        last_key = position
    elif lookahead := case.options.get("lookahead"):
        last_key = position + lookahead
    elif conventions.non_causal == "skips-future-blocks":
        last_key = (position // size + 1) * size - 1
    else:
        last_key = np.full(span.q_len, span.k_len)
    return np.minimum(last_key, span.k_len - 1)


def _visible_blocks(case: Case, span: Span, head: int, last_key: Integers) -> Integers:
    """Block ids [Tq, width], -1 where a slot shows no key. last_key: [Tq, 1]."""
    selection = case.selection
    blocks = selection.indices[span.queries, head]
    first = span.origin // selection.block_size
    last = (span.origin + last_key) // selection.block_size
    shown = (blocks >= first) & (blocks <= last) & (last_key >= 0)
    if isinstance(selection.counts, np.ndarray):
        shown &= np.arange(selection.width) < selection.counts[span.queries, head, None]
    elif selection.counts is not None:
        shown &= np.arange(selection.width) < selection.counts
    return np.where(shown, blocks, -1)
