"""What the queries see under lists of columns and diagonals. docs/operators.md has the rule."""

import numpy as np

from sparsecheck.spec.arrays import Integers
from sparsecheck.spec.masks import Lines
from sparsecheck.spec.span import Span


def line_slots(lines: Lines, span: Span, head: int) -> tuple[Integers, Integers]:
    """Starts and stops [Tq, diagonals + columns] that do not overlap; -1 where a slot is idle."""
    columns, diagonals = lines.columns[span.number, head], lines.diagonals[span.number, head]
    tokens = np.arange(span.q_len)
    if lines.is_literal:
        firsts, length = tokens[:, None] - diagonals, 1
    else:
        length = lines.size
        firsts = _key_tiles(diagonals, span.q_len, length)[tokens // length]
    behind = columns[:, None] - firsts[:, None]
    is_covered = ((behind >= 0) & (behind < length) & (firsts[:, None] >= 0)).any(axis=2)
    starts = np.hstack([firsts, np.where(is_covered, -1, columns)])
    lengths = np.repeat([length, 1], [len(diagonals), len(columns)])
    return starts.clip(-1), np.where(starts >= 0, starts + lengths, -1)


def _key_tiles(diagonals: Integers, tokens: int, size: int) -> Integers:
    """[query tiles, diagonals]: the first key of the tile that each adds, or -1."""
    ends = np.arange(0, tokens, size) + size
    firsts, reach = np.full((len(ends), len(diagonals)), -1), np.full(len(ends), -size)
    for slot, diagonal in enumerate(np.sort(diagonals)[::-1]):
        needed = np.maximum(ends - diagonal, size)
        adds = (diagonal < ends) & (needed > reach)
        firsts[adds, slot] = np.maximum(reach, needed - size)[adds]
        reach[adds] = firsts[adds, slot] + size
    return firsts
