"""Rarer faults in which keys a query sees, where they are found, and what features do."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.arithmetic import beside_zero_keys, in_visited_blocks
from sparsecheck.properties.faults.fp8 import factors_of, rescaled
from sparsecheck.properties.faults.meetings import page_factors
from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import FAULTS, Fault, rare, variant
from sparsecheck.properties.faults.slips import KEY_TILES
from sparsecheck.spec.case import Case
from sparsecheck.spec.masks import Chunks, Lines

_CACHED = ("keys in a cache",)


@rare("copies", "the last block is filled up with copies of the last key")
def tail_repeats_last_key(copies: Any, at: HeadModel) -> Any:
    spare = (len(at.keys) - at.span.k_len) * (at.keys == at.span.k_len - 1)
    return copies * (1 + spare * (at.last_key[:, None] >= at.span.k_len - 1))


@rare("loaded", "keys past the end are read from the next sequence, and attended")
def tail_from_next_sequence(loaded: Any, at: HeadModel) -> Any:
    at.copies = np.where(at.exists, at.copies, at.selected * (at.keys <= at.last_key[:, None]))
    return at.copies.any(axis=0) & (at.span.keys.start + at.keys < at.problem.keys)


@rare("dq", "the zeros that pad K are not masked, so p overflows and dq is inf × 0")
def padded_keys_overflow(dq: Any, at: HeadModel) -> Any:
    is_read = (in_visited_blocks(at) * ~at.exists).any(axis=1)[:, None]
    lse = np.logaddexp.reduce(at.logits, axis=2, keepdims=True)
    return np.where(is_read & np.isinf(np.exp(-lse)) & ~np.isinf(lse), np.nan, dq)


@rare("ids", "an id past the last visible block selects that block", "blocks")
def large_ids_clamped(ids: Any, at: HeadModel) -> Any:
    return np.minimum(ids, np.minimum(at.last_key, at.span.k_len - 1)[:, None] // at.size)


@rare("copies", "every key of a padding slot is clamped to key 0, and attended", "blocks")
def padding_clamped_to_first_key(copies: Any, at: HeadModel) -> Any:
    return copies + at.size * (at.ids < 0).sum(axis=1, keepdims=True) * (at.keys == 0)


@rare("total", "a padding slot counts as keys of zeros", "blocks")
def padding_counts_as_zeros(total: Any, at: HeadModel) -> Any:
    return beside_zero_keys(at.size * (at.ids < 0).sum(axis=1, keepdims=True), total, at)


@rare("ids", "block 0 is not counted as live, so a list with it loses its last slot", "blocks")
def block_zero_not_counted(ids: Any, at: HeadModel) -> Any:
    is_seen = (ids > 0) & (ids * at.size <= at.last_key[:, None])
    return np.where(at.slots < is_seen.sum(axis=1, keepdims=True), ids, -1)


@rare("ids", "a list with holes is taken to end at its count of live slots", "blocks")
def live_count_for_length(ids: Any, at: HeadModel) -> Any:
    return np.where(at.slots < (ids >= 0).sum(axis=1, keepdims=True), ids, -1)


@rare("places", "a sequence's query offset stands for its row of the block table", *_CACHED)
def table_row_by_token(places: Any, at: HeadModel) -> Any:
    cache = at.case.layout.cache
    if cache is None or cache.kind != "paged":
        return places
    row = cache.block_table(at.problem.k_lens).take(at.span.queries.start, axis=0, mode="clip")
    return row.take(at.keys // cache.page_size, mode="clip"), places[1]


@rare("counts", "a count of 0 reads the first slot", "blocks")
def zero_count_reads_a_slot(counts: Any, at: HeadModel) -> Any:
    return np.maximum(counts, 1)


@rare("position", "Tk - Tq is taken for 0 where it is negative")
def offset_never_negative(position: Any, at: HeadModel) -> Any:
    return np.maximum(position, np.arange(at.span.q_len))


@rare("position", "Tk - Tq has the wrong sign")
def offset_negated(position: Any, at: HeadModel) -> Any:
    return 2 * np.arange(at.span.q_len) - position


@rare("position", "Tk - Tq is rounded down to whole blocks")
def offset_in_blocks(position: Any, at: HeadModel) -> Any:
    return position - at.span.shift % at.size


@rare("position", "every sequence has the first one's Tk - Tq")
def offset_of_first_sequence(position: Any, at: HeadModel) -> Any:
    return position - at.span.shift + next(at.problem.sequences()).shift


@rare("k_len", "every sequence has the first one's length")
def first_length(k_len: Any, at: HeadModel) -> Any:
    return at.problem.k_lens[0]


@rare("case", "the packed sequences are taken for one")
def sequences_joined(case: Case, at: None) -> Case:
    problem = case.attention
    is_plain = case.op == "dense" and len(problem.q_lens) > 1
    return case.having(q_lens=(problem.queries,), k_lens=(problem.keys,)) if is_plain else case


@rare("window", "the window is ignored", "window")
def window_ignored(window: Any, at: HeadModel) -> Any:
    return np.inf


@rare("lookahead", "the window has no end after the query", "window")
def lookahead_ignored(ahead: Any, at: HeadModel) -> Any:
    return np.inf


@rare("in_chunk", "chunks are ignored", "chunk")
def chunks_ignored(shown: Any, at: HeadModel) -> Any:
    return True


@rare("key_mask", "the key mask is ignored", "key_mask")
def key_mask_ignored(shown: Any, at: HeadModel) -> Any:
    return True


@rare("lengths", "the blocks' lengths are ignored", "variable_blocks")
def lengths_ignored(lengths: Any, at: HeadModel) -> Any:
    return at.size


@rare("lengths", "a block's length is looked up by its slot, not its id", "variable_blocks")
def length_by_slot(lengths: Any, at: HeadModel) -> Any:
    size = at.problem.block_size
    slots = (at.selected[:, ::size] > 0).cumsum(axis=1) - 1
    return at.lengths.take(slots[:, at.keys // size], mode="clip")


@rare("slopes", "ALiBi is ignored", "alibi")
def alibi_ignored(slopes: Any, at: HeadModel) -> Any:
    return 0 * slopes


@rare("bias", "the bias is ignored", "bias")
def bias_ignored(bias: Any, at: HeadModel) -> Any:
    return np.zeros_like(bias)


@rare("capped", "the cap gives tanh(s / c), without the factor c", "softcap")
def cap_without_factor(capped: Any, at: HeadModel) -> Any:
    return at.tanh


@rare("capped", "the cap gives c × tanh s, without the division by c", "softcap")
def cap_without_division(capped: Any, at: HeadModel) -> Any:
    return at.cap * np.tanh(at.plain)


@rare("capped", "logits are clipped at the cap, not bent by tanh", "softcap")
def cap_clips(capped: Any, at: HeadModel) -> Any:
    return at.plain.clip(-at.cap, at.cap)


@rare("cap_slope", "the cap's derivative is 1 - tanh, not 1 - tanh²", "softcap")
def cap_slope_unsquared(slope: Any, at: HeadModel) -> Any:
    return 1 - at.tanh


@rare("total", "the left padding in the first block counts as keys of zeros", "cache")
def left_padding_unmasked(total: Any, at: HeadModel) -> Any:
    return beside_zero_keys(at.origin % at.size * at.selected[:, :1], total, at)


@rare("places", "a left-padded cache is read from its start", *_CACHED)
def left_padding_ignored(places: Any, at: HeadModel) -> Any:
    return places[0], places[1] - at.span.origin


@rare("places", "the block table is not followed: a page's slot is taken for its id", *_CACHED)
def table_ignored(places: Any, at: HeadModel) -> Any:
    cache = at.case.layout.cache
    return (at.keys // cache.page_size, places[1]) if cache and cache.kind == "paged" else places


@rare("places", "a block's keys are all read from the page of its first", *_CACHED)
def one_page_for_a_block(places: Any, at: HeadModel) -> Any:
    return _one_page(at.size, places, at)


@rare("blocks", "it attends the blocks that are not selected", "blocks")
def selection_inverted(blocks: Any, at: HeadModel) -> Any:
    return blocks == 0


@rare("tree", "every query sees the tree's first key", "tree")
def tree_has_one_root(tree: Any, at: HeadModel) -> Any:
    return tree | (np.arange(tree.shape[1]) == 0)


@rare("dbias", "the bias's gradient is multiplied by the cap's derivative", "bias", "softcap")
def bias_gradient_capped(dbias: Any, at: HeadModel) -> Any:
    return dbias * at.slope


@rare("in_chunk", "chunks are counted from the batch's first key, not the sequence's", "chunk")
def chunks_from_batch_start(in_chunk: Any, at: HeadModel) -> Any:
    chunks, start = at.problem.mask(Chunks), at.span.keys.start
    assert chunks
    return (start + at.keys) // chunks.size == (start + at.position[:, None]) // chunks.size


def _spare_slots_repeat(tile: int, copies: Any, at: HeadModel) -> Any:
    is_last = at.ids[:, -1:] == (at.origin + at.keys) // at.size
    return copies + (copies > 0) * is_last * (-at.blocks.width % tile)


def _spare_slots_name_zero(tile: int, copies: Any, at: HeadModel) -> Any:
    is_first = (at.origin + at.keys < at.size) & at.exists & (at.keys <= at.last_key[:, None])
    return copies + is_first * (-at.blocks.width % tile)


def _spare_columns_name_zero(tile: int, copies: Any, at: HeadModel) -> Any:
    columns = (at.columns & ~at.slashes & (at.keys <= at.position[:, None])).sum(axis=1)
    return copies + (-columns[:, None] % tile) * (at.keys == 0)


def _padding_first(tile: int, out: Any, at: HeadModel) -> Any:
    ids = at.ids[:, : max(1, tile // at.size)]
    is_masked = (ids < 0) | (ids * at.size > at.last_key[:, None])
    return np.where(is_masked.all(axis=1, keepdims=True), np.nan, out)


def _spare_slots_count(tile: int, total: Any, at: HeadModel) -> Any:
    is_listed = at.columns & ~at.slashes if at.problem.mask(Lines) else at.selected > 0
    slots = (is_listed & (at.copies > 0)).sum(axis=1, keepdims=True)
    return beside_zero_keys(-slots % tile, total, at)


def of_keys_and_features() -> Iterator[Fault]:
    for slots in KEY_TILES:
        words = f"the slots that fill a list up to a tile of {slots} count as keys of zeros"
        for traits in (("lines",), ("latent", "blocks")):
            change = partial(_spare_slots_count, slots)
            yield variant("spare-slots-unmasked", words, "total", change, traits)
        words = f"slots past a list's end hold id 0, up to a tile of {slots}"
        change = partial(_spare_slots_name_zero, slots)
        yield variant("spare-slots-name-zero", words, "copies", change, ("blocks",))
        change = partial(_spare_columns_name_zero, slots)
        yield variant("spare-slots-name-zero", words, "copies", change, ("lines",))
        words = f"a list's wholly masked first tile of {slots} keys gives NaN, by -inf - -inf"
        change = partial(_padding_first, slots)
        yield variant("masked-tile-is-nan", words, "out", change, ("blocks",))
        words = f"slots past a list's end repeat its last one, up to a tile of {slots}"
        change = partial(_spare_slots_repeat, slots)
        yield variant("last-slot-fills-the-tile", words, "copies", change, ("blocks",))
    for tile in (*KEY_TILES, None):
        up_to = f"up to a tile of {tile or 'a block of'} keys"
        words = f"keys past the sequence's end count as zeros, {up_to}"
        yield variant("tail-unmasked", words, "total", partial(_zero_keys, tile, np.inf))
        if tile:  # the backward has no denominator
            yield variant("tail-unmasked", words, "k_len", partial(_whole_tiles, tile))
        words = f"one key past the sequence's end counts as zeros, {up_to}"
        yield variant("one-key-past-the-end", words, "total", partial(_zero_keys, tile, 1))
    for words, strides in _TABLE_STRIDES.items():
        yield variant("table-stride", words, "places", partial(_strided_table, strides), _CACHED)
    interleaved = FAULTS["heads-interleaved"].cause
    yield variant(interleaved.id, interleaved.text, "kv_head", _interleaved_with_own_lists)
    kept = variant(
        "", "", "owners", lambda owners, at: np.resize(at.heads // len(owners), len(owners))
    )
    yield FAULTS["heads-interleaved"]._replace(beside=kept)  # its shares still go to its own
    for name in ("k", "v"):
        for text, choose in _OTHER_SCALES.items():
            change = partial(_misscaled, name, choose)
            yield variant(
                f"{name}-fp8-scale", f"{name.upper()} takes {text}", name, change, ("fp8",)
            )
    for text, choose in _OTHER_SCALES.items():
        change = partial(_both_misscaled, choose)
        yield variant("kv-fp8-scale", f"K and V each take {text}", "kv", change, ("fp8",))
    for tile in KEY_TILES:
        words = f"a tile of {tile} keys is all read from the page of its first"
        yield variant("one-page-for-a-block", words, "places", partial(_one_page, tile), _CACHED)
        words = f"a tile of {tile} keys is taken to start a page"
        yield variant("one-page-for-a-block", words, "places", partial(_aligned, tile), _CACHED)


def _first_of_page_or_sequence(name: str, at: HeadModel) -> Any:
    cache = at.case.layout.cache
    is_paged = cache and cache.kind == "paged"
    return page_factors(name, at) if is_paged else factors_of(name, at)[at.rows[0], at.source]


_OTHER = {"k": "v", "v": "k"}
_OTHER_SCALES: dict[str, Callable[[str, HeadModel], Any]] = {
    "no scale": lambda name, at: 1.0,
    "its scale twice": lambda name, at: factors_of(name, at)[at.rows, at.source] ** 2,
    "its scale's inverse": lambda name, at: 1 / factors_of(name, at)[at.rows, at.source],
    "the scale of head 0": lambda name, at: factors_of(name, at)[at.rows, 0],
    "the scale of its page's first token": page_factors,
    "the first scale of its page, or else of its sequence": _first_of_page_or_sequence,
    "the scale of token 0": lambda name, at: factors_of(name, at)[0, at.source],
    "the first channels' scale": lambda name, at: factors_of(name, at)[at.rows, at.source, :1],
    "the other's scale": lambda name, at: factors_of(_OTHER[name], at)[at.rows, at.source, :1],
}


# Of a sequence and of a slot, given the block table's rows and columns.
_TABLE_STRIDES: dict[str, Callable[[int, int], tuple[int, int]]] = {
    "the block table's rows are taken to be one slot apart": lambda rows, slots: (1, 1),
    "the block table's rows are taken to be one slot shorter": lambda rows, slots: (slots - 1, 1),
    "the block table is read as [slots, sequences]": lambda rows, slots: (1, rows),
}


def _zero_keys(tile: int | None, most: float, total: Any, at: HeadModel) -> Any:
    """No causal mask hides them, as in a kernel for one query."""
    end, last = at.origin + at.span.k_len, at.span.k_len - 1
    spare = -(end % at.size if at.case.selection else at.span.k_len) % (tile or at.size)
    return beside_zero_keys(min(spare, most) * at.copies[:, last : last + 1], total, at)


def _whole_tiles(tile: int, k_len: Any, at: HeadModel) -> Any:
    return -(-k_len // tile) * tile


def _strided_table(strides: Any, places: Any, at: HeadModel) -> Any:
    cache = at.case.layout.cache
    if cache is None or cache.kind != "paged":
        return places
    table = cache.block_table(at.problem.k_lens)
    row, slot = strides(*table.shape)
    own = np.minimum(at.keys, at.span.k_len - 1) // cache.page_size
    return table.take(at.span.number * row + own * slot, mode="clip"), places[1]


def _interleaved_with_own_lists(kv_head: int, at: HeadModel) -> Any:
    return at.heads[0] % at.problem.kv_heads if len(at.heads) == 1 else kv_head


def _misscaled(name: str, choose: Any, values: Any, at: HeadModel) -> Any:
    return rescaled(name, values, choose(name, at), at)


def _both_misscaled(choose: Any, read: Any, at: HeadModel) -> Any:
    return [_misscaled(name, choose, x, at) for name, x in zip("kv", read, strict=True)]


def _one_page(tile: int, places: Any, at: HeadModel) -> Any:
    return places[0][at.keys // tile * tile], places[1]


def _aligned(tile: int, places: Any, at: HeadModel) -> Any:
    size = at.case.layout.cache.page_size if at.case.layout.cache else 1
    first = (at.keys // tile * tile // size + at.keys % tile // size) * size
    return places[0][first], places[1]
