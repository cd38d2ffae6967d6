"""Faults over a cache: finding its keys, placing its queries, and splitting and merging."""

from typing import Any

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import SPLITS, Cause, fault
from sparsecheck.spec.case import Case

CACHES, APPENDING = "caches", "appending"
QUERIES, MIXED = "several queries", "mixed batches"
_RULES = "even", "rounded up", "proportional", "in turn"
DIVISIONS = *_RULES, *(f"own {rule}" for rule in _RULES)
_DECODE, _CACHED, _SPLIT = ("cache", "blocks"), ("keys in a cache",), ("splits",)
_ZERO_IS_EMPTY = Cause("zero-lse-split-is-empty", "a split whose LSE is 0 is taken for empty")


@fault(
    CACHES, "origin", "blocks are counted from the first key, not the cache's start", needs=_DECODE
)
def blocks_from_first_key(origin: Any, at: HeadModel) -> Any:
    return 0


@fault(CACHES, "origin", "the left padding is rounded down to whole blocks", needs=_DECODE)
def origin_rounds_down(origin: Any, at: HeadModel) -> Any:
    return origin - origin % at.size


@fault(CACHES, "exists", "the block in which the left padding ends is dropped", needs=_DECODE)
def drops_first_partial_block(exists: Any, at: HeadModel) -> Any:
    return exists & (at.keys >= -at.origin % at.size)


@fault(SPLITS, "copies", "the slots left over by the division into splits are lost", needs=_DECODE)
def drops_remainder(copies: Any, at: HeadModel) -> Any:
    slot, slots, splits = key_slots(at)
    return copies * (slot < slots // splits * splits)


@fault(SPLITS, "out", "the splits are averaged, not weighted by their LSEs", needs=_DECODE)
def splits_averaged(out: Any, at: HeadModel) -> Any:
    outs, lses = split_parts(at)
    return merged(outs, np.where(np.isinf(lses), lses, 0))


@fault(SPLITS, "out", "the splits' LSEs are in base 2, and merged as natural", needs=_DECODE)
def split_lse_in_base_two(out: Any, at: HeadModel) -> Any:
    outs, lses = split_parts(at)
    return merged(outs, lses / np.log(2))


@fault(SPLITS, "out", "an empty split counts with an LSE of 0", needs=_DECODE)
def empty_split_counts(out: Any, at: HeadModel) -> Any:
    outs, lses = split_parts(at)
    return merged(outs, np.where(np.isinf(lses), 0, lses))


@fault(SPLITS, "out", "an empty split gives NaN, which survives the merge", needs=_DECODE)
def empty_split_is_nan(out: Any, at: HeadModel) -> Any:
    return np.where(np.isinf(split_parts(at)[1]).any(axis=0), np.nan, out)


@fault(SPLITS, "out", _ZERO_IS_EMPTY, needs=_DECODE)
def zero_lse_split_dropped(out: Any, at: HeadModel) -> Any:
    outs, lses = split_parts(at)
    return merged(outs, np.where(lses == 0, -np.inf, lses))


@fault(SPLITS, "out", _ZERO_IS_EMPTY, needs=_DECODE)
def zero_lse_row_is_nan(out: Any, at: HeadModel) -> Any:
    lses = split_parts(at)[1]
    none_is_left = ((lses == 0) | np.isinf(lses)).all(axis=0)
    return np.where(none_is_left, np.nan, zero_lse_split_dropped(out, at))


@fault(SPLITS, "lse", "the LSE is that of the largest split", needs=_DECODE)
def lse_of_one_split(lse: Any, at: HeadModel) -> Any:
    return split_parts(at)[1].max(axis=0)


@fault(SPLITS, "out", "a split that only later queries see gives the first NaN", needs=_SPLIT)
def hidden_split_is_nan(out: Any, at: HeadModel) -> Any:
    is_empty = np.isinf(split_parts(at)[1])
    is_hidden = (is_empty & ~is_empty.all(axis=2, keepdims=True)).any(axis=0)
    return np.where(is_hidden & ~at.empty, np.nan, out)


@fault(SPLITS, "out", "every query's splits are weighted by the last query's LSEs", needs=_SPLIT)
def splits_weighted_by_last_query(out: Any, at: HeadModel) -> Any:
    outs, lses = split_parts(at)
    return merged(outs, lses[:, :, -1:])


@fault(SPLITS, "copies", "the splits end at the first query's last key", needs=_SPLIT)
def splits_end_at_first_query(copies: Any, at: HeadModel) -> Any:
    is_split = at.case.layout.splits > 1
    return copies * (at.keys // at.size <= at.last_key[0] // at.size) if is_split else copies


@fault(CACHES, "places", "every sequence uses the first one's pages", needs=_CACHED)
def pages_of_first_sequence(places: Any, at: HeadModel) -> Any:
    cache = at.case.layout.cache
    if cache is None or cache.kind != "paged":
        return places
    table = cache.block_table(at.problem.k_lens)
    return table[0].take(at.keys // cache.page_size, mode="clip"), places[1]


@fault(CACHES, "places", "the pages of a sequence are taken to follow its first", needs=_CACHED)
def pages_in_order(places: Any, at: HeadModel) -> Any:
    pages, within = places
    return pages[0] + np.cumsum(np.diff(pages, prepend=pages[0]) != 0), within


@fault(CACHES, "places", "a key's place in its page is found with & (size - 1)", needs=_CACHED)
def page_size_is_a_power(places: Any, at: HeadModel) -> Any:
    cache = at.case.layout.cache
    return (places[0], at.keys & cache.page_size - 1) if cache and cache.kind == "paged" else places


@fault(
    CACHES, "position", "the last query sits at the cache's end, not the last key", needs=_CACHED
)
def queries_at_capacity(position: Any, at: HeadModel) -> Any:
    return position + at.case.capacity - at.span.origin - at.span.k_len


@fault(QUERIES, "position", "all queries over a cache sit at its last key", needs=_CACHED)
def queries_share_a_position(position: Any, at: HeadModel) -> Any:
    return np.full_like(position, position[-1])


@fault(QUERIES, "position", "the first query over a cache sits at its last key", needs=_CACHED)
def queries_follow_the_cache(position: Any, at: HeadModel) -> Any:
    return position + at.span.q_len - 1


@fault(QUERIES, "out", "of up to eight queries over a cache, only four are run", needs=_CACHED)
def four_queries_only(out: Any, at: HeadModel) -> Any:
    return out * (np.arange(at.span.q_len) < 4)[:, None] if at.span.q_len <= 8 else out


@fault(MIXED, "position", "positions count from the batch's most queries", needs=_CACHED)
def positions_from_most_queries(position: Any, at: HeadModel) -> Any:
    return position - (max(at.problem.q_lens) - at.span.q_len)


@fault(MIXED, "out", "a decoding sequence beside a prefill is left out", needs=_CACHED)
def decode_beside_prefill_dropped(out: Any, at: HeadModel) -> Any:
    return 0 * out if at.span.q_len == 1 and max(at.problem.q_lens) > 8 else out


@fault(MIXED, "last_key", "a batch that begins by decoding has no causal mask", needs=_CACHED)
def first_sequence_picks_the_path(last_key: Any, at: HeadModel) -> Any:
    return np.full_like(last_key, len(at.keys)) if at.problem.q_lens[0] == 1 else last_key


@fault(APPENDING, "exists", "the new keys are stored, and not attended", needs=("append",))
def new_keys_not_attended(exists: Any, at: HeadModel) -> Any:
    return at.keys < at.span.k_len - at.span.q_len * at.problem.appends


@fault(APPENDING, "appended", "new keys are stored for the first KV head only", needs=("append",))
def appends_first_head(new: Any, case: Case) -> Any:
    return np.where(np.arange(new.shape[1])[:, None] == 0, new, case.layout.fill)


def key_slots(at: HeadModel) -> tuple[Any, int, int]:
    """Each key's slot [Tq or 1, K], the slots, and the splits. A mask has a slot for each block."""
    block, splits = (at.origin + at.keys) // at.size, at.case.layout.splits
    if at.case.has_lists:
        return (at.ids[..., None] == block).argmax(axis=1), at.blocks.width, splits
    return block[None], at.case.most_blocks, splits


def split_of_keys(at: HeadModel) -> Any:
    """[Tq or 1, K]. Without lists, a kernel may divide the cache's blocks, or its own keys."""
    (slot, slots, splits), division = key_slots(at), at.walk.division
    if not at.case.has_lists and division.startswith("own "):
        own = at.span.blocks(at.size)
        slot, slots = slot - own.start, len(own)
        if tile := at.walk.tile:
            slot, slots = at.keys[None] // tile, -(-at.span.k_len // tile)
    counts = np.arange(1, splits + 1)
    ends = {
        "even": slots // splits * counts + np.minimum(counts, slots % splits),
        "rounded up": -(-slots // splits) * counts,
        "proportional": slots * counts // splits,
    }.get(division.removeprefix("own "))
    return slot % splits if ends is None else np.searchsorted(ends, slot, "right")


def split_parts(at: HeadModel) -> tuple[Any, Any]:
    """outs [splits, G, Tq, Dv] and LSEs [splits, G, Tq, 1]."""
    is_own = split_of_keys(at) == np.arange(at.case.layout.splits)[:, None, None]
    logits = np.where(is_own[:, None], at.logits, -np.inf) + np.log(np.maximum(at.copies, 1.0))
    lses = np.logaddexp.reduce(logits, axis=3, keepdims=True)
    return np.exp(logits - np.where(np.isinf(lses), 0, lses)) @ at.v, lses


def merged(outs: Any, lses: Any) -> Any:
    whole = np.logaddexp.reduce(lses, axis=0)
    return (np.exp(lses - np.where(np.isinf(whole), 0, whole)) * outs).sum(axis=0)
