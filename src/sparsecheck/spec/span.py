"""Sequences lie end to end on one token axis."""

from collections.abc import Iterator
from typing import NamedTuple

from sparsecheck.spec.cache import Cache


class Span(NamedTuple):
    """Where one sequence lies on the token axis."""

    queries: slice
    keys: slice
    q_len: int
    k_len: int
    origin: int = 0  # key j lies in block (origin + j) // block size

    def blocks(self, size: int) -> range:
        """The ids of those that hold a key."""
        first = self.origin // size
        return range(first, -(-(self.origin + self.k_len) // size) if self.k_len else first)


def spans(q_lens: tuple[int, ...], k_lens: tuple[int, ...], cache: Cache | None) -> Iterator[Span]:
    q_start = k_start = 0
    for q_len, k_len in zip(q_lens, k_lens, strict=True):
        queries, keys = slice(q_start, q_start + q_len), slice(k_start, k_start + k_len)
        yield Span(queries, keys, q_len, k_len, cache.origin(k_len) if cache else 0)
        q_start, k_start = queries.stop, keys.stop
