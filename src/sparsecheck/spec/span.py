"""Sequences lie end to end on one token axis."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparsecheck.spec.arrays import Integers

Lengths = tuple[int, ...]


class Span(NamedTuple):
    """Where one sequence lies on the token axis."""

    number: int
    queries: slice
    keys: slice
    q_len: int
    k_len: int
    origin: int  # key j lies in block (origin + j) // block size
    shift: int  # query i sits at key i + shift

    @property
    def positions(self) -> Integers:
        """[Tq]"""
        return np.arange(self.q_len) + self.shift

    def blocks(self, size: int) -> range:
        """The ids of those that hold a key."""
        first = self.origin // size
        return range(first, -(-(self.origin + self.k_len) // size) if self.k_len else first)


def spans(
    q_lens: Lengths, k_lens: Lengths, origins: Lengths = (), is_top_left: bool = False
) -> Iterator[Span]:
    q_start = k_start = 0
    for number, (q_len, k_len) in enumerate(zip(q_lens, k_lens, strict=True)):
        queries, keys = slice(q_start, q_start + q_len), slice(k_start, k_start + k_len)
        origin, shift = origins[number] if origins else 0, 0 if is_top_left else k_len - q_len
        yield Span(number, queries, keys, q_len, k_len, origin, shift)
        q_start, k_start = queries.stop, keys.stop
