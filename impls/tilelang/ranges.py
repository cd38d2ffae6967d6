"""The tables of attention in which each query sees one *range* of keys.

A range is a first key and an end, counted over all sequences. Neither falls from one query to the
next, so the queries that see a key are a range too. No table waits for the GPU.
"""

import torch
from torch import Tensor

from sparsecheck.impls.tilelang.config import TILE


def locate_tokens(starts: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its number in that."""
    token = torch.arange(tokens, device=starts.device)
    sequence = torch.bucketize(token, starts[1:].long().contiguous(), right=True)
    return sequence, token - starts[sequence]


def locate_queries(q_starts: Tensor, k_starts: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    """Each query's sequence, and its position among that sequence's keys."""
    sequence, number = locate_tokens(q_starts, queries)
    return sequence, number + (k_starts.diff() - q_starts.diff())[sequence]


def band_ranges(
    k_starts: Tensor,
    sequence: Tensor,
    position: Tensor,
    lookahead: int | None,
    window: int | None = None,
    chunk: int | None = None,
) -> Tensor:
    """[queries, 2]: the keys p - window < j <= p + lookahead in p's chunk. None sets no limit."""
    keys = k_starts.diff()[sequence].long()
    first = torch.zeros_like(keys) if window is None else position - window + 1
    end = keys if lookahead is None else position + lookahead + 1
    if chunk is not None:
        chunk_start = position // chunk * chunk
        first, end = first.maximum(chunk_start), end.minimum(chunk_start + chunk)
    numbers = torch.stack([first, end.maximum(first)], dim=1).clamp(min=0).minimum(keys[:, None])
    return (k_starts[sequence, None] + numbers).int()


def clipped_ranges(starts: Tensor, ends: Tensor, keys: int) -> Tensor:
    """[rows, 2] from a caller's ranges, which may be in any order but must not leave the keys."""
    return torch.stack([starts, ends.maximum(starts)], dim=1).clamp(0, keys).int()


def cut_sequences(starts: Tensor, size: int, pieces: int) -> tuple[Tensor, Tensor]:
    """The first token of each piece of `size`, and how many it holds. Spare pieces hold none."""
    counts = (starts.diff() + size - 1) // size
    ends, piece = counts.cumsum(0), torch.arange(pieces, device=starts.device)
    sequence = torch.bucketize(piece, ends[:-1], right=True)
    first = starts[sequence] + (piece - (ends - counts)[sequence]) * size
    return first, (starts[1:][sequence] - first).clamp(0, size)


def tiles_of(starts: Tensor, ranges: Tensor) -> Tensor:
    """[tiles, 4]: the first token, how many, and the range that covers all of theirs."""
    first, held = cut_sequences(starts, TILE, len(ranges) // TILE + len(starts) - 1)
    first = first.clamp(max=len(ranges) - 1)
    begin, end = ranges[first, 0], ranges[first + held - 1, 1]
    return torch.stack([first, held, begin, end.where(held > 0, begin)], dim=1).int()


def inverted(ranges: Tensor, keys: int) -> Tensor:
    """[keys, 2]: the range of queries that see each key."""
    key = torch.arange(keys, dtype=torch.int32, device=ranges.device)
    have_begun, have_ended = (torch.bucketize(key, x, right=True) for x in ranges.T.contiguous())
    return torch.stack([have_ended, have_begun], dim=1)
