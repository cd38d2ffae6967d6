"""Sequences lie end to end on one token axis."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparsecheck.spec.arrays import Flags, Integers

Lengths = tuple[int, ...]


class Span(NamedTuple):
    """Where one sequence lies on the token axis."""

    number: int
    queries: slice
    keys: slice
    q_len: int
    k_len: int
    origin: int  # key j lies in block (origin + j) // block size
    shift: int  # query i is token i + shift
    stride: int = 1  # tokens that a key stands for

    @property
    def positions(self) -> Integers:
        """[Tq]: the last key whose tokens do not come after the query."""
        return (np.arange(self.q_len) + self.shift + 1) // self.stride - 1

    def blocks(self, size: int) -> range:
        """The ids of those that hold a key."""
        first = self.origin // size
        return range(first, -(-(self.origin + self.k_len) // size) if self.k_len else first)


def spans(
    q_lens: Lengths,
    k_lens: Lengths,
    origins: Lengths = (),
    is_top_left: bool = False,
    key_stride: int | None = None,
    query_offset: int | None = None,
) -> Iterator[Span]:
    stride, offset = key_stride or 1, 0 if is_top_left and query_offset is None else query_offset
    q_start = k_start = 0
    for number, (q_len, k_len) in enumerate(zip(q_lens, k_lens, strict=True)):
        queries, keys = slice(q_start, q_start + q_len), slice(k_start, k_start + k_len)
        origin = origins[number] if origins else 0
        shift = stride * k_len - q_len if offset is None else offset
        yield Span(number, queries, keys, q_len, k_len, origin, shift, stride)
        q_start, k_start = queries.stop, keys.stop


def last_keys(q_lens: Lengths, k_lens: Lengths) -> Flags:
    """[key tokens]: those that are the queries' own."""
    from_the_end = np.repeat(np.cumsum(k_lens), k_lens) - np.arange(sum(k_lens))
    flags: Flags = from_the_end <= np.repeat(q_lens, k_lens)
    return flags
