"""Choose what is judged of a case that is too large to judge whole."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sparsecheck.oracle.visibility import KeyRanges, key_ranges
from sparsecheck.spec import sample as limits
from sparsecheck.spec.arrays import Flags, Integers
from sparsecheck.spec.boundary_tokens import spread_tokens
from sparsecheck.spec.case import Case
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.sample import Sample
from sparsecheck.spec.span import Span

_FEWEST_ROWS = 16
_FOR_ROWS = 0.25  # of the pairs; the rest go to the readers of sampled keys


def can_be_sampled(case: Case) -> bool:
    return case.operator.attends and "sinks" not in case.extras  # all rows feed a sink


def most_pairs(case: Case) -> int:
    """A bound from the sizes alone, for a case that cannot be sampled."""
    window, ahead = case.options.get("window"), case.options.get("lookahead")
    seen = keys = np.array(case.k_lens)
    if case.op == "nsa-full":
        size = case.selection.block_size
        seen = np.minimum(keys, keys // size + case.top_k * size + (window or 0))
    elif window and (case.causal or ahead):
        seen = np.minimum(keys, window + (ahead or 0))
    return case.heads * int(seen @ case.q_lens)


def sampled_if_large(case: Case, max_pairs: float | None = None) -> Case:
    """With a sample of about `max_pairs`, if it has more. A decode's rows are all boundaries."""
    max_pairs = limits.MAX_PAIRS if max_pairs is None else max_pairs
    least = limits.PAIRS_PER_CHANNEL * (case.head_dim + case.value_dim)
    most = max(least, *case.k_lens, 0)
    if not can_be_sampled(case) or len(case.q) * case.heads * most <= max_pairs:
        return case
    by_row = np.zeros((len(case.q), case.heads), dtype=np.int64)
    for span, kv_head, ranges in _every_ranges(case):
        group = by_row[span.queries, kv_head * case.group : (kv_head + 1) * case.group]
        group[:, ranges.heads] = _pairs_of_rows(ranges, case.query_block)[:, None]
    by_unit = len(case.q), case.kv_heads, case.group
    pairs = np.maximum(by_row, least).reshape(by_unit).sum(axis=2)
    if pairs.sum() <= max_pairs:
        return case

    empty = by_row == 0
    idle = np.ones_like(empty) if case.grad_out is None else empty | ~case.grad_out.any(axis=2)
    active = ~idle.reshape(by_unit).all(axis=2)
    queries = _choose_queries(case, pairs, active, max_pairs)
    if queries.all():
        return case
    keys = ~_read_by(case, active & ~queries)
    return replace(case, sample=Sample(queries, keys, empty, idle))


def _pairs_of_rows(ranges: KeyRanges, query_block: int) -> Integers:
    """[Tq]. Few rows cost as much as `_FEWEST_ROWS` that share their list, or as dense ones."""
    factor = max(1, _FEWEST_ROWS // (ranges.members * query_block))
    pairs: Integers = np.minimum(factor * ranges.keys_seen(), ranges.stops.max(axis=1, initial=0))
    return pairs


def _choose_queries(case: Case, pairs: Integers, active: Flags, max_pairs: float) -> Flags:
    """pairs, active: [query tokens, Hkv]. dk and dv need every active unit that reads the key."""
    for_rows, needed = _FOR_ROWS * max_pairs, pairs[active].sum()
    if needed <= max_pairs:
        for_keys, for_rows = active, max(0, for_rows - needed)
    else:
        for_keys = active & _readers_of_blocks(case, pairs * active, max_pairs - for_rows)
    count = int(len(pairs) * for_rows / pairs.sum())
    spread = spread_tokens(case.q_lens, case.k_lens, case.selection.block_size, count, seed=0)
    return for_keys | spread[:, None]


def _readers_of_blocks(case: Case, pairs: Integers, allowed: float) -> Flags:
    """The units [query tokens, Hkv] that read some key blocks, each of which fits in turn."""
    costs = np.zeros((len(case.k), case.kv_heads))  # of each block, at its first key
    for span, kv_head, ranges in _every_ranges(case):
        tokens, slots = np.nonzero(ranges.stops > ranges.starts)
        weights = pairs[span.queries, kv_head][tokens]
        costs[span.keys, kv_head] += np.bincount(ranges.starts[tokens, slots], weights, span.k_len)

    # The longest sequence's last and first blocks lead.
    ranks = Noise(0, "key blocks").uniform(*costs.shape)
    longest = max(case.sequences(), key=lambda span: costs[span.keys].sum()).keys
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
    if not chosen.any():  # dk and dv are never left unjudged
        chosen.flat[blocks[costs.flat[blocks].argmin()]] = True

    readers = np.zeros(pairs.shape, dtype=bool)
    for span, kv_head, ranges in _every_ranges(case):
        starts = np.flatnonzero(chosen[span.keys, kv_head])
        readers[span.queries, kv_head] |= np.isin(ranges.starts, starts).any(axis=1)
    return readers


def _read_by(case: Case, units: Flags) -> Flags:
    """The keys [key tokens, Hkv] that any of those units [query tokens, Hkv] sees."""
    read = np.zeros((len(case.k), case.kv_heads), dtype=bool)
    for span, kv_head, ranges in _every_ranges(case) if units.any() else ():
        read[span.keys, kv_head] |= ranges.of(units[span.queries, kv_head]).readers(span.k_len) > 0
    return read


def _every_ranges(case: Case) -> Iterator[tuple[Span, int, KeyRanges]]:
    for span in case.sequences():
        for kv_head in range(case.kv_heads):
            for ranges in key_ranges(case, span, kv_head):
                yield span, kv_head, ranges
