"""The masks that can hide any single key. n counts queries, of one sequence and query head."""

from collections.abc import Iterator

import numpy as np

from sparsecheck.oracle.scores import TileScores
from sparsecheck.spec.arrays import Flags, Integers
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.errors import invalid
from sparsecheck.spec.features import Bias, ScoreFn
from sparsecheck.spec.masks import BlockLengths, KeyMask, MaskFn, Tree
from sparsecheck.spec.span import Span

Slots = tuple[Integers, Integers]  # starts and stops, [n, width] each
_PAIRS_AT_ONCE = 2**20


def differs_by_head(problem: Attention, span: Span) -> bool:
    bias = problem.score(Bias)
    is_masking = bias is not None and (bias.table[span.queries] == -np.inf).any()
    return bool(is_masking or problem.mask(MaskFn) or problem.score(ScoreFn))


def thins(problem: Attention) -> bool:
    return any(isinstance(mask, Tree | KeyMask | BlockLengths) for mask in problem.masks)


def thinned(problem: Attention, span: Span, head: int, slots: Slots) -> Slots:
    """The runs of keys that are left. Where slots overlap, so do they."""
    step = max(1, _PAIRS_AT_ONCE // max(1, span.k_len))
    found = [np.zeros((3, 0), dtype=np.int64)]
    for first in range(0, span.q_len if span.k_len else 0, step):
        queries = np.arange(first, min(first + step, span.q_len))
        times = _times_shown(slots[0][queries], slots[1][queries], span.k_len)
        for flags in _flags(problem, span, head, queries):
            times *= flags
        if score := problem.score(ScoreFn):
            times *= _kept_by(score, problem, span, head, queries, is_seen=times > 0)
        for level in range(times.max()):
            rows, edges = np.nonzero(np.diff(times > level, prepend=False, append=False))
            found.append(np.stack([queries[rows[::2]], edges[::2], edges[1::2]]))
    runs = np.concatenate(found, axis=1)
    runs = runs[:, runs[0].argsort(kind="stable")]
    rows = runs[0]
    slot = np.arange(len(rows)) - rows.searchsorted(rows)
    both = np.full((2, span.q_len, 1 + slot.max(initial=0)), -1)
    both[:, rows, slot] = runs[1:]
    return both[0], both[1]


def _times_shown(starts: Integers, stops: Integers, keys: int) -> Integers:
    rows, slots = np.nonzero(stops > starts)
    steps = np.zeros((len(starts), keys + 1), dtype=np.int32)
    np.add.at(steps, (rows, starts[rows, slots]), 1)
    np.add.at(steps, (rows, stops[rows, slots]), -1)
    return steps[:, :-1].cumsum(axis=1, dtype=np.int32)


def _flags(problem: Attention, span: Span, head: int, queries: Integers) -> Iterator[Flags]:
    """Each broadcasts to [n, Tk]."""
    keys = np.arange(span.k_len)
    if tree := problem.mask(Tree):
        own = keys - (span.k_len - span.q_len)
        yield (own < 0) | tree.flags[span.number, queries[:, None], own.clip(0)]
    if by_key := problem.mask(KeyMask):
        yield by_key.flags[span.number, head // problem.group, : span.k_len]
    if sized := problem.mask(BlockLengths):
        blocks, within = np.divmod(span.origin + keys, problem.block_size)
        yield within < sized.lengths[span.number, blocks]
    if bias := problem.score(Bias):
        yield bias.table[span.queries.start + queries, head, : span.k_len] != -np.inf
    if mask := problem.mask(MaskFn):
        from sparsecheck.oracle.mods import shown_by  # here, since it imports torch

        yield shown_by(mask.mod, (span.number, np.full(len(queries), head), queries, keys))


def _kept_by(
    score: ScoreFn, problem: Attention, span: Span, head: int, queries: Integers, is_seen: Flags
) -> Flags:
    """[n, Tk]. It hides a key by giving -inf, which may depend on the logit."""
    from sparsecheck.oracle.mods import scored_by

    q, k = (
        problem.q[span.queries.start + queries, head],
        problem.k[span.keys, head // problem.group],
    )
    logits = problem.scale * (np.nan_to_num(q).astype(np.float64) @ np.nan_to_num(k).T)
    heads, keys = np.full(len(queries), head), np.arange(span.k_len)
    logits = TileScores(problem, span, queries, heads, keys).given_to(score, logits)
    (scored,) = scored_by(score.mod, (span.number, heads, queries, keys), logits, derivatives=0)
    if (is_undefined := is_seen & ~(scored < np.inf)).any():
        field = f"score_mod of the logit {logits[is_undefined][0]:.6g}"
        raise invalid(field, float(scored[is_undefined][0]), "a finite number or -inf")
    kept: Flags = scored != -np.inf
    return kept
