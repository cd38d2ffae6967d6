"""The *range* of a query is the run of packed keys that it may see.

Neither end of a range lies before that of the query before, so a key's readers are a run too.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsecheck.impls.triton.operands import integers


class Sequences(NamedTuple):
    q_starts: Tensor  # [sequences + 1], int32
    k_starts: Tensor  # likewise
    of_query: Tensor  # [query tokens]: each one's sequence
    positions: Tensor  # [query tokens], int64: among its sequence's keys

    def query_numbers(self) -> Tensor:
        """[query tokens], int64: each one's index in its sequence."""
        token = torch.arange(len(self.of_query), device=self.of_query.device)
        return token - self.q_starts[self.of_query]


class Ranges(NamedTuple):
    firsts: Tensor  # [tokens], int32
    ends: Tensor  # likewise: past the last


def locate_queries(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, tokens: int) -> Sequences:
    """The last query of a sequence sits at its last key."""
    q_starts, k_starts = integers(cu_seqlens_q), integers(cu_seqlens_k)
    token = torch.arange(tokens, device=q_starts.device)
    sequence = torch.bucketize(token, q_starts[1:], right=True)
    positions = token - q_starts[sequence + 1] + k_starts.diff()[sequence]
    return Sequences(q_starts, k_starts, sequence, positions)


def key_ranges(sequences: Sequences, window: int | None, lookahead: int | None) -> Ranges:
    """A query at p sees key j if p - window < j <= p + lookahead. None is no limit."""
    start = sequences.k_starts[sequences.of_query]
    firsts, ends = start, sequences.k_starts[sequences.of_query + 1]
    if window is not None:
        firsts = ends.minimum(start + (sequences.positions - window + 1).clamp(min=0))
    if lookahead is not None:
        ends = ends.minimum(start + (sequences.positions + lookahead + 1).clamp(min=0))
    return Ranges(firsts.int(), ends.int())


def within_chunks(ranges: Ranges, sequences: Sequences, chunk: int) -> Ranges:
    """Narrows each range to the keys of its query's own chunk."""
    chunk_start = sequences.k_starts[sequences.of_query] + sequences.positions // chunk * chunk
    bounds = chunk_start, chunk_start + chunk
    return Ranges(*(bound.maximum(ranges.firsts).minimum(ranges.ends).int() for bound in bounds))


def reader_ranges(ranges: Ranges, keys: int) -> Ranges:
    """For each packed key, the packed queries that see it."""
    key = torch.arange(keys, dtype=torch.int32, device=ranges.firsts.device)
    return Ranges(
        firsts=torch.searchsorted(ranges.ends, key, right=True, out_int32=True),
        ends=torch.searchsorted(ranges.firsts, key, right=True, out_int32=True),
    )
