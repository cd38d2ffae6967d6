"""Choose what is judged of a problem that is too large to judge whole."""

from typing import TypeGuard

import numpy as np

from sparsecheck.oracle.visibility import KeyRanges, every_ranges
from sparsecheck.spec import sample as limits
from sparsecheck.spec.arrays import Flags, Integers
from sparsecheck.spec.attention import Attention, GatedNsa
from sparsecheck.spec.boundary_tokens import spread_tokens
from sparsecheck.spec.features import Bias
from sparsecheck.spec.masks import Blocks, MaskFn
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.problem import Merge, Problem
from sparsecheck.spec.sample import Sample

_FEWEST_ROWS = 16
_FOR_ROWS = 0.25  # of the pairs; the rest go to the readers of sampled keys


def can_be_sampled(problem: Problem) -> TypeGuard[Attention]:
    """All rows feed a sink, and the other tensors here are not kept by sampled rows."""
    if type(problem) is not Attention:
        return False
    whole = problem.sinks, problem.score(Bias), problem.grad_lse
    return all(each is None for each in whole) and not problem.appends


def most_pairs(problem: Problem) -> int:
    """A bound from the sizes alone, for a problem that cannot be sampled."""
    if isinstance(problem, Merge):
        return problem.partial_lse.size
    seen = keys = np.array(problem.k_lens)
    if isinstance(problem, GatedNsa):
        size = problem.block_size
        seen = np.minimum(keys, keys // size + problem.top_k * size + (problem.window or 0))
    elif isinstance(problem, Attention) and problem.band.behind and problem.band.ahead is not None:
        seen = np.minimum(keys, problem.band.behind + problem.band.ahead)
    return problem.heads * int(seen @ problem.q_lens)


def sample_of(problem: Problem, max_pairs: float | None = None) -> Sample | None:
    """About `max_pairs`, if it has more. A decode's rows are all boundaries."""
    max_pairs = limits.MAX_PAIRS if max_pairs is None else max_pairs
    least = limits.PAIRS_PER_CHANNEL * (problem.head_dim + problem.value_dim)
    if not can_be_sampled(problem):
        return None
    most, query_block = problem.longest, 1
    if blocks := problem.mask(Blocks):
        query_block = blocks.query_block
        if not (problem.mask(MaskFn) or problem.scores):  # these may part the heads
            members = problem.heads // problem.list_heads
            most = min(most, _factor(members, query_block) * blocks.width * blocks.size)
    if len(problem.q) * problem.heads * max(least, most) <= max_pairs:
        return None
    by_row = np.zeros((len(problem.q), problem.heads), dtype=np.int64)
    for span, kv_head, ranges in every_ranges(problem):
        group = by_row[span.queries, kv_head * problem.group : (kv_head + 1) * problem.group]
        group[:, ranges.heads] = _pairs_of_rows(ranges, query_block)[:, None]
    by_unit = len(problem.q), problem.kv_heads, problem.group
    pairs = np.maximum(by_row, least).reshape(by_unit).sum(axis=2)
    if pairs.sum() <= max_pairs:
        return None

    empty = by_row == 0
    idle = (
        np.ones_like(empty) if problem.grad_out is None else empty | ~problem.grad_out.any(axis=2)
    )
    active = ~idle.reshape(by_unit).all(axis=2)
    queries = _choose_queries(problem, pairs, active, max_pairs)
    if queries.all():
        return None
    keys = ~_read_by(problem, active & ~queries)
    return Sample(queries, keys, empty, idle)


def _factor(members: int, query_block: int) -> int:
    """Few rows cost as much as `_FEWEST_ROWS` that share their list."""
    return max(1, _FEWEST_ROWS // (members * query_block))


def _pairs_of_rows(ranges: KeyRanges, query_block: int) -> Integers:
    """[Tq], and no more than dense rows have."""
    factor = _factor(ranges.members, query_block)
    pairs: Integers = np.minimum(factor * ranges.keys_seen(), ranges.stops.max(axis=1, initial=0))
    return pairs


def _choose_queries(problem: Attention, pairs: Integers, active: Flags, max_pairs: float) -> Flags:
    """pairs, active: [query tokens, Hkv]. dk and dv need every active unit that reads the key."""
    for_rows, needed = _FOR_ROWS * max_pairs, pairs[active].sum()
    if needed <= max_pairs:
        for_keys, for_rows = active, max(0, for_rows - needed)
    else:
        for_keys = active & _readers_of_blocks(problem, pairs * active, max_pairs - for_rows)
    count = int(len(pairs) * for_rows / pairs.sum())
    spread = spread_tokens(problem.q_lens, problem.k_lens, problem.block_size, count, seed=0)
    return for_keys | spread[:, None]


def _readers_of_blocks(problem: Attention, pairs: Integers, allowed: float) -> Flags:
    """The units [query tokens, Hkv] that read some key blocks, each of which fits in turn."""
    costs = np.zeros((len(problem.k), problem.kv_heads))  # of each block, at its first key
    for span, kv_head, ranges in every_ranges(problem):
        is_first = np.diff((span.origin + np.arange(span.k_len)) // problem.block_size, prepend=-1)
        weights = pairs[span.queries, kv_head]
        costs[span.keys, kv_head] += is_first.clip(0, 1) * ranges.summed(span.k_len, weights)

    # The longest sequence's last and first blocks lead.
    ranks = Noise(0, "key blocks").uniform(*costs.shape)
    longest = max(problem.sequences(), key=lambda span: costs[span.keys].sum()).keys
    for its_ranks, its_costs in zip(ranks[longest].T, costs[longest].T, strict=True):
        read = np.flatnonzero(its_costs)
        its_ranks[read[:1]] -= 1
        its_ranks[read[-1:]] -= 2
    blocks = np.flatnonzero(costs)
    chosen = np.zeros(costs.shape, dtype=bool)
    for block in blocks[ranks.flat[blocks].argsort()]:
        if costs.flat[block] <= allowed:
            chosen.flat[block] = True
            allowed -= costs.flat[block]
    if len(blocks) and not chosen.any():  # dk and dv are never left unjudged
        chosen.flat[blocks[costs.flat[blocks].argmin()]] = True

    readers = np.zeros(pairs.shape, dtype=bool)
    for span, kv_head, ranges in every_ranges(problem):
        keys = np.flatnonzero(chosen[span.keys, kv_head])
        holds_one = keys.searchsorted(ranges.starts) < keys.searchsorted(ranges.stops)
        readers[span.queries, kv_head] |= holds_one.any(axis=1)
    return readers


def _read_by(problem: Attention, units: Flags) -> Flags:
    """The keys [key tokens, Hkv] that any of those units [query tokens, Hkv] sees."""
    read = np.zeros((len(problem.k), problem.kv_heads), dtype=bool)
    for span, kv_head, ranges in every_ranges(problem) if units.any() else ():
        read[span.keys, kv_head] |= ranges.of(units[span.queries, kv_head]).readers(span.k_len) > 0
    return read
