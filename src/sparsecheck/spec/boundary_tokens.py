"""Query tokens spread over a case, with its boundaries always among them.

A recipe's `grad_tokens` are chosen here, so a released choice never changes.
"""

import numpy as np

from sparsecheck.spec.arrays import Flags, Integers
from sparsecheck.spec.noise import Noise

_TILES = 16, 32, 64, 128, 256  # of queries, as kernels usually have them


def spread_tokens(
    q_lens: tuple[int, ...], k_lens: tuple[int, ...], block_size: int, count: int, seed: int
) -> Flags:
    """[query tokens]: one from each of `count` equal stretches, and both sides of each edge."""
    total, starts = sum(q_lens), np.cumsum([0, *q_lens])
    if count >= total:
        return np.ones(total, dtype=bool)
    longest = max(range(len(q_lens)), key=lambda number: (q_lens[number], number))
    inside = _edges_in(q_lens[longest], k_lens[longest], block_size)
    edges = np.concatenate([starts, starts[longest] + inside, _doublings(_TILES[0], total)])

    bounds = np.arange(count + 1) * total // max(1, count)
    drawn = bounds[:-1] + Noise(seed, "tokens").below(np.diff(bounds), count)
    sequence = np.searchsorted(starts, drawn, side="right") - 1
    in_block = (drawn - starts[sequence] + np.subtract(k_lens, q_lens)[sequence]) % block_size
    # A quarter each move to the first and the last token of their block.
    drawn[1::4] -= in_block[1::4]
    drawn[3::4] += block_size - 1 - in_block[3::4]

    chosen = np.zeros(total, dtype=bool)
    chosen[np.concatenate([edges - 1, edges, drawn]).clip(0, total - 1)] = True
    return chosen


def _edges_in(q_len: int, k_len: int, block_size: int) -> Integers:
    """Where its last tile and block start, and those whose number is a power of two."""
    tiles = [*_doublings(_TILES[0], q_len), *((q_len - 1) // tile * tile for tile in _TILES)]
    blocks = np.array([*_doublings(block_size, k_len), (k_len - 1) // block_size * block_size])
    return np.concatenate([tiles, blocks, blocks - (k_len - q_len)]).clip(0, q_len)


def _doublings(first: int, limit: int) -> Integers:
    return first * 2 ** np.arange((limit // first).bit_length())
