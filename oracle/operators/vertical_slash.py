"""What the queries see under lists of columns and diagonals. docs/operators.md has the rule."""

from collections.abc import Iterator

import numpy as np

from sparsecheck.oracle.visibility import KeyRanges
from sparsecheck.spec.arrays import Integers
from sparsecheck.spec.case import Case
from sparsecheck.spec.span import Span


def line_key_ranges(case: Case, span: Span, kv_head: int) -> Iterator[KeyRanges]:
    if not span.q_len:
        return
    sequence, size = span.queries.start // span.q_len, case.selection.block_size
    tokens = np.arange(span.q_len)[:, None]
    for member in range(case.group):
        head = kv_head * case.group + member
        columns, diagonals = (case.extras[n][sequence, head] for n in ("columns", "diagonals"))
        if case.conventions.slashes == "literal":
            firsts, length = tokens - diagonals, 1
        else:
            firsts, length = _key_tiles(diagonals, span.q_len, size)[tokens[:, 0] // size], size
        behind = columns[:, None] - firsts[:, None]
        is_covered = ((behind >= 0) & (behind < length) & (firsts[:, None] >= 0)).any(axis=2)
        starts = np.hstack([firsts, np.where(is_covered, -1, columns)])
        lengths = np.repeat([length, 1], [len(diagonals), len(columns)])
        is_shown = (starts >= 0) & (starts <= tokens)
        stops = np.where(is_shown, np.minimum(starts + lengths, tokens + 1), -1)
        heads = slice(member, member + 1)
        yield KeyRanges(np.where(is_shown, starts, -1), stops, False, heads, is_aligned=False)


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


KEY_RANGES = {"vertical-slash": line_key_ranges}
