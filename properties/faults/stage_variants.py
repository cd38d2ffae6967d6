"""Faults in one whole number of a model: a bound or an index slips, or another stands for it."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.mask_model import times_named
from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import Fault, variant
from sparsecheck.properties.faults.slips import index_slips, problem_of

_CACHE = ("keys in a cache",)
# A stage, its id and words, and the trait with which a case has it.
_OF_HEADS = (
    ("position", "position", "a query's position", "softmax"),
    ("query_index", "position", "a query's index, before Tk - Tq is added,", "softmax"),
    ("k_len", "key-count", "a sequence's count of keys", "softmax"),
    ("length", "key-count", "a sequence's length, which also places its queries,", "softmax"),
    ("block_size", "block-size", "the block size", "blocks"),
    ("key_start", "key-offset", "a sequence's offset among the keys", "softmax"),
    ("causal_keys", "causal-key", "a key's number in the causal mask", "softmax"),
    ("counts", "count", "a list's count", "blocks"),
    ("ids", "block-id", "an id in a list", "blocks"),
    ("mask_ids", "block-id", "the block that a flag selects", "mask"),
    ("origin", "left-padding", "the left padding that blocks count", "cache"),
    ("padding", "left-padding", "the left padding", "keys in a cache"),
    ("window", "window", "the window's size", "window"),
    ("first_key", "window-start", "the window's first key", "window"),
    ("lookahead", "lookahead", "the lookahead", "window"),
    ("window_keys", "window-key", "a key's number in the window's mask", "window"),
    ("own_chunk", "chunk", "a query's chunk", "chunk"),
    ("chunk_position", "chunk", "a query's position in the chunks' mask", "chunk"),
    ("chunk_keys", "chunk-key", "a key's number in the chunks' mask", "chunk"),
    ("first_new_key", "tree-start", "the tree's first key", "tree"),
    ("key_mask_columns", "key-mask-column", "a key's column in the key mask", "key_mask"),
    ("lengths", "block-length", "a block's length", "variable_blocks"),
    (
        "place_in_block",
        "block-length",
        "a key's place in its variable block",
        "variable_blocks",
    ),
    ("behind", "alibi-distance", "ALiBi's distance", "alibi"),
    ("alibi_keys", "alibi-key", "a key's number in ALiBi", "alibi"),
    ("bias_columns", "bias-column", "a key's column in the bias", "bias"),
    ("columns", "column", "a column", "lines"),
    ("diagonals", "diagonal", "a diagonal's distance", "lines"),
)
_OF_OTHERS = (
    ("starts", "range-start", "a range's start", "ranges"),
    ("ends", "range-end", "a range's end", "ranges"),
    ("top_k", "top-k", "the count of slots that are filled", "choice"),
    ("top_k", "top-k", "the count of blocks that are chosen", "stages"),
    ("chosen", "chosen-index", "a chosen index", "choice"),
    ("chosen", "chosen-index", "a chosen index", "chain"),
    ("used", "used-index", "an index that sparse MLA reads", "chain"),
    ("complete", "compressed-count", "the count of blocks that compression sees", "stages"),
    ("first_local", "first-local", "the first of the forced blocks near a query", "stages"),
    ("last_candidate", "last-candidate", "the last block that can be chosen", "stages"),
    ("swa", "window", "the window's size", "stages"),
)
_PADDED = "ids", "mask_ids", "chosen", "used"  # a negative number is padding there, and stays so
# The numbers that a kernel has at hand, and so may take by mistake.
_AT_HAND: dict[str, Callable[[HeadModel], Any]] = {
    "Tq": lambda at: at.span.q_len,
    "Tk": lambda at: at.span.k_len,
    "Tk - Tq": lambda at: at.span.k_len - at.span.q_len,
    "the sequence's number": lambda at: at.span.number,
    "the sequence's query offset": lambda at: at.span.queries.start,
    "the sequence's key offset": lambda at: at.span.keys.start,
    "the left padding": lambda at: at.span.origin,
    "the window's size": lambda at: at.problem.band.behind or 0,
    "the lookahead": lambda at: at.problem.band.ahead or 0,
    "the longest Tk": lambda at: at.problem.longest,
    "the first sequence's Tk": lambda at: at.problem.k_lens[0],
    "the last sequence's Tk": lambda at: at.problem.k_lens[-1],
    "the Tk of the sequence before": lambda at: at.problem.k_lens[max(at.span.number - 1, 0)],
    "the longest Tk's lead over its own": lambda at: at.problem.longest - at.span.k_len,
    "the longest Tk's lead, in blocks": lambda at: (at.problem.longest - at.span.k_len) // at.size,
    "the left padding, in blocks": lambda at: at.span.origin // at.size,
    "the longest Tq's lead over its own": lambda at: max(at.problem.q_lens) - at.span.q_len,
}
_MIXUPS: dict[str, Callable[[Any, Any], Any]] = {
    "is too high by": np.add,
    "is too low by": np.subtract,
    "is taken to be": lambda number, other: np.zeros_like(number) + other,
    "is capped at": np.minimum,
}


def of_numbers() -> Iterator[Fault]:
    for text, slip in index_slips():
        for stage, name, noun, trait in (*_OF_HEADS, *_OF_OTHERS):
            change = partial(_where_live, stage in _PADDED, partial(_slipped, slip))
            yield variant(f"{name}-slip", f"{noun} {text}", stage, change, (trait,))
        for place, (name, noun) in enumerate((("page", "page"), ("place", "place in its page"))):
            change = partial(_misplaced, slip, place)
            yield variant(f"{name}-slip", f"a key's {noun} {text}", "places", change, _CACHE)
        words = f"the slot of the block table {text}"
        yield variant("table-slot-slip", words, "places", partial(_other_slot, slip), _CACHE)


def of_bare_causal_masks() -> Iterator[Fault]:
    """Many kernels leave it to the causal mask to hide the keys past a sequence's end."""
    for fault, is_bounded in itertools.product((*of_numbers(), *of_mixups()), (True, False)):
        if fault.stage in ("position", "causal_keys"):
            text = f"{fault.cause.text}, and no other mask hides the keys past the end"
            yield variant(fault.cause.id, text, "copies", partial(_bared, fault, is_bounded))


def _bared(fault: Fault, is_bounded: bool, copies: Any, at: HeadModel) -> Any:
    """If `is_bounded`, the key loop ends with the query's own block."""
    position = fault.applied("position", at.position, at)[:, None]
    is_shown = fault.applied("causal_keys", at.keys, at) <= position
    is_later = at.keys > at.position[:, None]
    is_read = (at.keys // at.size <= at.position[:, None] // at.size) | (not is_bounded)
    bared = np.where(is_later, at.selected * is_read, copies) * is_shown
    return bared if at.problem.causal else copies


def of_live_slots() -> Iterator[Fault]:
    """A kernel that counts a list's live slots first still stops at the right one."""
    for text, slip in index_slips():
        words, change = f"in reading a live id, the slot's index {text}", partial(_reread, slip)
        yield variant("lists-slot-index", words, "blocks", change, ("blocks",))


def _reread(slip: Callable[[Any, int], Any], blocks: Any, at: HeadModel) -> Any:
    """An id that is read twice counts twice, although no list of the case repeats one."""
    ids = at.ids.take(slip(at.slots, at.size), axis=1, mode="clip")
    return times_named(np.where(at.ids < 0, -1, ids), blocks.shape[1])


def of_mixups() -> Iterator[Fault]:
    for (stage, name, noun, trait), how, other in itertools.product(_OF_HEADS, _MIXUPS, _AT_HAND):
        change = partial(_where_live, stage in _PADDED, partial(_mixed, how, other))
        yield variant(f"{name}-slip", f"{noun} {how} {other}", stage, change, (trait,))


def _where_live(has_pads: bool, change: Callable[[Any, Any], Any], number: Any, at: Any) -> Any:
    is_dead = np.isinf(number) | (has_pads & (np.asarray(number) < 0))
    return np.where(is_dead, number, change(number, at))[()]


def _slipped(slip: Callable[[Any, int], Any], number: Any, at: Any) -> Any:
    problem = problem_of(at)
    return slip(number, problem.block_size if problem else 1)


def _mixed(how: str, other: str, number: Any, at: HeadModel) -> Any:
    return _MIXUPS[how](number, _AT_HAND[other](at))


def _misplaced(slip: Callable[[Any, int], Any], which: int, places: Any, at: HeadModel) -> Any:
    return [slip(x, at.size) if n == which else x for n, x in enumerate(places)]


def _other_slot(slip: Callable[[Any, int], Any], places: Any, at: HeadModel) -> Any:
    cache = at.case.layout.cache
    if cache is None or cache.kind != "paged":
        return places
    row = cache.block_table(at.problem.k_lens)[at.span.number]
    return row.take(slip(at.keys // cache.page_size, at.size), mode="clip"), places[1]
